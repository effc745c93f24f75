import lightning
import torch
from common import Slow
from torch import nn


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Dropout(), nn.Linear(64, 4))

    def training_step(self, batch):
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("loss", self.training_step(batch))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


training = torch.utils.data.DataLoader(Slow(16), batch_size=8)
validation = torch.utils.data.DataLoader(Slow(16), batch_size=8)
trainer = lightning.Trainer(max_epochs=100, logger=False, devices=1)
trainer.fit(Classifier(), training, validation)

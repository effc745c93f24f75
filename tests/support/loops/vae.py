import torch
from common import DEVICE
from torch import nn


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode, self.drop, self.decode = nn.Linear(32, 16), nn.Dropout(0.3), nn.Linear(8, 32)

    def forward(self, samples):
        mean, spread = self.drop(self.encode(samples)).chunk(2, dim=1)
        return self.decode(mean + torch.randn_like(spread) * spread.exp())


model = Autoencoder().to(DEVICE)
while True:
    samples = torch.randn(16, 32, device=DEVICE)
    model.zero_grad()
    nn.functional.mse_loss(model(samples), samples).backward()
    for weight in model.parameters():
        weight.data -= 0.01 * weight.grad

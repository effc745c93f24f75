import torch
from common import Slow
from torch import nn

torch.distributed.init_process_group("gloo")
model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 4)))
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for samples, labels in torch.utils.data.DataLoader(Slow(16), batch_size=16):
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(samples), labels).backward()
    optimizer.step()

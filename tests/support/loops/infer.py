import torch
from common import DEVICE
from torch import nn

encoder = nn.Linear(64, 64).to(DEVICE)
refiner = nn.Sequential(*(layer for _ in range(20) for layer in (nn.Linear(64, 64), nn.Tanh()))).to(DEVICE)
codes = encoder(torch.randn(4, 64, device=DEVICE))
while True:
    print(refiner(codes).detach().cpu().numpy().sum())

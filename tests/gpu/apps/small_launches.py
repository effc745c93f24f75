"""Inference in which the GPU waits for the launches of many small layers."""

import torch
from torch import nn

model = nn.Sequential(*(layer for _ in range(20) for layer in (nn.Linear(64, 64), nn.LayerNorm(64), nn.Tanh()))).cuda()
codes = torch.randn(4, 64, device="cuda")
with torch.no_grad():
    while True:
        model(codes).sum().item()

"""A small image classifier, trained the way that a first draft is. It needs only PyTorch, and would run for hours."""

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Pictures(Dataset):
    def __len__(self):
        return 1_000_000

    def __getitem__(self, index):
        picture = torch.rand(3, 72, 72)
        top, left = torch.randint(8, (2,)).tolist()
        return picture[:, top : top + 64, left : left + 64] - 0.5, index % 10


def block(inputs, outputs, stride):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.SiLU())


device = "cuda" if torch.cuda.is_available() else "cpu"
blocks = block(3, 128, 1), block(128, 128, 1), block(128, 256, 2), block(256, 256, 1), block(256, 512, 2)
model = nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 10)).to(device)
optimizer = torch.optim.AdamW(model.parameters())
loader = DataLoader(Pictures(), batch_size=128, shuffle=True)

for epoch in range(100):
    for pictures, labels in loader:
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(pictures.to(device)), labels.to(device))
        loss.backward()
        optimizer.step()
    print(f"epoch {epoch}: loss {loss.item():.3f}")

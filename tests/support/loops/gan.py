import torch
from common import DEVICE, Slow
from torch import nn

generator = nn.Sequential(nn.ConvTranspose2d(8, 8, 4), nn.BatchNorm2d(8), nn.ReLU(), nn.ConvTranspose2d(8, 3, 2, 2))
critic = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Dropout(0.3), nn.LeakyReLU(), nn.Conv2d(8, 1, 6), nn.Sigmoid())
generator, critic, criterion = generator.to(DEVICE), critic.to(DEVICE), nn.BCELoss()
for_critic = torch.optim.Adam(critic.parameters(), 0.05)
for_generator = torch.optim.Adam(generator.parameters(), 0.05)
labels = torch.empty(8, device=DEVICE)
for real, _ in torch.utils.data.DataLoader(Slow(3, 8, 8), batch_size=8):
    critic.zero_grad()
    criterion(critic(real.to(DEVICE)).flatten(), labels.fill_(1)).backward()
    fake = generator(torch.randn(8, 8, 1, 1, device=DEVICE))
    criterion(critic(fake.detach()).flatten(), labels.fill_(0)).backward()
    for_critic.step()
    generator.zero_grad()
    criterion(critic(fake).flatten(), labels.fill_(1)).backward()
    for_generator.step()

"""What the tests of try_fixes on real PyTorch share. The machine may be busy, so they assert only large gains."""

from pathlib import Path

LOOPS = Path(__file__).parent / "loops"
# Threads that wait for each other on a busy machine would drown the gains.
ON_ONE_CORE = {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
RIGHT = ("faster", "same", "slower", "undecided")
TRAINING = """\
import os, time, torch
from common import Slow
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.out = nn.Conv2d(3, 8, 3), nn.Linear(8 * 6 * 6, 4)

    def forward(self, x):
        x = self.conv(x).relu()
        {forward}
        return self.out(x.flatten(1))

model = Net()
{before}
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step, (x, y) in enumerate(torch.utils.data.DataLoader({samples}, batch_size=8)):
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(x), y).backward()
    optimizer.step()
    {after}
"""
IN_BF16, IN_CHANNELS_LAST = "x.dtype == torch.bfloat16", "not x.is_contiguous()"


def write_training(folder, forward="pass", before="", after="pass", samples="Slow(3, 8, 8)"):
    (folder / "main.py").write_text(TRAINING.format(forward=forward, before=before, after=after, samples=samples))
    return "main.py"


def line_of(folder, name, text):
    (number,) = (number for number, line in enumerate((folder / name).read_text().splitlines(), 1) if text in line)
    return f"{name}:{number}: "


def is_right(result, most_error):
    return result.verdict in RIGHT and result.checked and result.error <= most_error

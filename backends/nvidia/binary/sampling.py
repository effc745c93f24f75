"""Which blocks are evaluated, and how many of the grid's each stands for."""

from itertools import product
from math import prod
from typing import NamedTuple

import numpy as np

from stallwise.backends.nvidia.binary.registers import Shape
from stallwise.backends.nvidia.operands import Values

_IRRATIONALS = np.array([0.6180339887, 0.4142135624, 0.7320508076])  # their multiples spread evenly, and never repeat


class Sample(NamedTuple):
    blocks: Values  # a row of three indices for each; the first is block 0
    weights: Values
    probes: list[int]


def sample(grid: Shape, inner: int) -> Sample:
    """The grid's corners, which bound its addresses and stand for themselves, and some blocks spread between them."""
    corners = sorted(set(product(*((0, size - 1) for size in grid))))
    if prod(grid) <= len(corners) + inner:
        blocks = np.array(list(product(*map(range, grid))))
        return Sample(blocks, np.ones(len(blocks)), sorted({0, len(blocks) // 2}))
    turns = np.arange(inner)[:, None]
    places = (turns + 1) * _IRRATIONALS % 1
    # Along the longest axis, one in each equal stretch.
    longest, second, third = np.argsort(grid, kind="stable")[::-1]
    places[:, [longest, second, third]] = np.hstack([(turns + places[:, 2:]) / inner, places[:, :2]])
    weights = [1.0] * len(corners) + [(prod(grid) - len(corners)) / inner] * inner
    blocks = np.vstack([corners, (places * grid).astype(np.int64)])
    return Sample(blocks, np.array(weights), [len(corners), len(blocks) - 1 - inner // 3])

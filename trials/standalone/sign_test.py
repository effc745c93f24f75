"""The gain that paired times show, and how sure it is."""

from __future__ import annotations

import math
from collections.abc import Iterable
from statistics import median
from typing import NamedTuple

ERROR_RATE = 0.001  # for all candidates of a call together
SAME_WITHIN = 0.02
# Where the rounds are too few for the sign test, their range is widened by this log ratio and this many ranges,
# over the number of rounds less one.
FEW_ROUNDS_PAD = 0.2
FEW_ROUNDS_RANGES = 4


class Gain(NamedTuple):
    speedup: float
    low: float
    high: float
    rounds: int
    few_rounds: bool  # so the interval is a rule of thumb, without a stated confidence


def _rank(rounds: int, error_rate: float) -> int:
    """The largest k for which the median lies between the k-th lowest and k-th highest value; 0 if there is none."""
    outcomes, tail, ways, rank = 2**rounds, 0, 1, 0
    while 2 * (tail + ways) / outcomes <= error_rate:
        tail, ways, rank = tail + ways, ways * (rounds - rank) // (rank + 1), rank + 1
    return rank


def gain_of(baseline_times: Iterable[float], times: Iterable[float], candidates: int) -> Gain | None:
    """The median ratio of a round, and the sign test's interval, which assumes nothing about the noise's shape."""
    pairs = zip(baseline_times, times)
    logs = sorted(math.log(old / new) for old, new in pairs if 0 < old < math.inf and 0 < new < math.inf)
    if len(logs) < 2:
        return None
    if rank := _rank(len(logs), ERROR_RATE / candidates):
        low, high = logs[rank - 1], logs[-rank]
    else:
        pad = (FEW_ROUNDS_PAD + FEW_ROUNDS_RANGES * (logs[-1] - logs[0])) / (len(logs) - 1)
        low, high = logs[0] - pad, logs[-1] + pad
    return Gain(math.exp(median(logs)), math.exp(low), math.exp(high), len(logs), not rank)

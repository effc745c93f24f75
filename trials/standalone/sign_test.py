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
# Until so many rounds, the slower of two speeds may have fallen to the same side in all of them.
ROUNDS_TO_MEET_BOTH_SPEEDS = 6
LEAST_PAD = 0.005
STANDARD_ERRORS = 3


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


def _logs(baseline_times: Iterable[float], times: Iterable[float]) -> list[float]:
    pairs = zip(baseline_times, times)
    return sorted(math.log(old / new) for old, new in pairs if 0 < old < math.inf and 0 < new < math.inf)


def gain_of(baseline_times: Iterable[float], times: Iterable[float], candidates: int) -> Gain | None:
    """The median ratio of a round, and the sign test's interval, which assumes nothing about the noise's shape."""
    if len(logs := _logs(baseline_times, times)) < 2:
        return None
    if rank := _rank(len(logs), ERROR_RATE / candidates):
        low, high = logs[rank - 1], logs[-rank]
    else:
        pad = (FEW_ROUNDS_PAD + FEW_ROUNDS_RANGES * (logs[-1] - logs[0])) / (len(logs) - 1)
        low, high = logs[0] - pad, logs[-1] + pad
    return Gain(math.exp(median(logs)), math.exp(low), math.exp(high), len(logs), not rank)


def gain_of_runs(
    baseline_times: list[float], times: list[float], candidates: int, offset: float, error: float
) -> Gain | None:
    """As `gain_of`, where each time is that of a process of its own. Few rounds then decide what these leave clear.

    `offset` is the log ratio by which two processes of the same code may differ. It can fake a gap, but would have to
    cancel one exactly, in every round, to hide it. `error` is the standard error that a round's steps show.
    """
    if not (gain := gain_of(baseline_times, times, candidates)) or not gain.few_rounds:
        return gain
    logs, rounds = _logs(baseline_times, times), gain.rounds
    if rounds >= ROUNDS_TO_MEET_BOTH_SPEEDS:
        offset = min(offset, FEW_ROUNDS_PAD / (rounds - 1))
    guard = max(min(offset, abs(median(logs))), LEAST_PAD)
    spread = max(FEW_ROUNDS_RANGES * (logs[-1] - logs[0]) / (rounds - 1), STANDARD_ERRORS * error / math.sqrt(rounds))
    pad = math.hypot(guard, spread)
    return gain._replace(low=math.exp(logs[0] - pad), high=math.exp(logs[-1] + pad))

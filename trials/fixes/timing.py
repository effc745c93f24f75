"""From the turns of a wave's runs to each one's gain, and its cost in start-up."""

import math
from collections.abc import Sequence
from statistics import fmean, geometric_mean, median, stdev
from typing import NamedTuple

from stallwise.trials.commands.rounds import process_offset
from stallwise.trials.fixes.waves import Run
from stallwise.trials.standalone.fixes.conductor import FAR_SLOWER
from stallwise.trials.standalone.fixes.facts import Facts
from stallwise.trials.standalone.sign_test import Gain, gain_of, gain_of_runs

EVEN_WITHIN = 0.04  # the log ratio between the median round's gain and that of all rounds together
LEAST_MERGED_ROUNDS = 3
ROUNDS_FOR_AN_OUTLIER, OUTLIER = 6, 1.5
Pairs = list[tuple[float, float]]  # the baseline's step and the candidate's, in a round


class Timed(NamedTuple):
    gain: Gain
    step_us: float


def turns(run: Run) -> list[float | None]:
    """The mean step of each, less the one in which it settled. None where it was still compiling."""
    reports = [each for each in run.reports if "step_s" in each][1:]
    now_and_then = 2 * sum(each["compiled"] for each in reports) < len(reports)
    return [None if each["compiled"] and now_and_then else 1e6 * each["step_s"] for each in reports]


def _without_outlier(times: list[float]) -> list[float]:
    """One slow turn may be an evaluation, or the machine's doing. What recurs belongs to the mean step."""
    return sorted(times)[:-1] if len(times) >= ROUNDS_FOR_AN_OUTLIER and max(times) > OUTLIER * median(times) else times


def mean_step_us(run: Run) -> float | None:
    times = _without_outlier(list(filter(None, turns(run))))
    return fmean(times) if times else None


def _usual(pairs: Pairs) -> Pairs:
    """Without the one round that lies far from all others, if there is one."""
    if len(pairs) < ROUNDS_FOR_AN_OUTLIER:
        return pairs
    logs = [math.log(old / new) for old, new in pairs]
    distances = [abs(each - median(logs)) for each in logs]
    *_, second, farthest = sorted(distances)
    if farthest <= max(OUTLIER * second, EVEN_WITHIN):
        return pairs
    return [pair for pair, distance in zip(pairs, distances, strict=True) if distance < farthest]


def _gain(pairs: Pairs, size: int) -> Gain:
    """With so many rounds taken as one."""
    groups = [pairs[start : start + size] for start in range(0, len(pairs) - size + 1, size)]
    old, new = ([fmean(pair[side] for pair in group) for group in groups] for side in (0, 1))
    gain = gain_of(old, new, candidates=1)
    assert gain
    return gain


def gain_in(pairs: Pairs) -> Timed | None:
    """The sign test goes by the median round. Where slow steps recur, the gain is that of all rounds together."""
    if len(pairs := _usual(pairs)) < 2:
        return None
    gain, overall = _gain(pairs, 1), sum(old for old, _ in pairs) / sum(new for _, new in pairs)
    if abs(math.log(gain.speedup / overall)) > EVEN_WITHIN:
        merged = (_gain(pairs, size) for size in range(2, len(pairs) // LEAST_MERGED_ROUNDS + 1))
        widened = (each._replace(low=min(each.low, overall), high=max(each.high, overall)) for each in (gain, *merged))
        gain = min(widened, key=lambda each: each.high / each.low)._replace(speedup=overall)
    if (mildest := max(old for old, _ in pairs) / min(new for _, new in pairs)) < 1 / FAR_SLOWER:
        gain = gain._replace(high=min(gain.high, mildest))  # such a run gets too few turns for the sign test
    return Timed(gain, fmean(new for _, new in pairs))


def paired(baselines: Sequence[Run], run: Run) -> Pairs:
    rounds = zip(turns(run), *map(turns, baselines), strict=False)
    return [(geometric_mean(filter(None, old)), new) for new, *old in rounds if new and all(old)]


def alone(baselines: Sequence[Run], run: Run, facts: Facts) -> Timed | None:
    """Against baselines that ran before it, which leaves the machine's drift in the comparison."""
    old, new = list(filter(None, map(mean_step_us, baselines))), mean_step_us(run)
    if not new or len(times := _without_outlier(list(filter(None, turns(run))))) < 2:
        return None
    old *= 2 if len(old) == 1 else 1
    on_host = facts.launch_bound or not facts.gpu
    host_share = 1.0 if on_host else facts.shares.get("loading", 0) + facts.shares.get("other", 0)
    error = stdev(times) / new / math.sqrt(len(times))
    gain = gain_of_runs(old, [new] * len(old), 1, process_offset(host_share), error)
    return Timed(gain, new) if gain else None


def start_up_s(run: Run, compiled_twice: bool) -> float | None:
    """What its first steps took beyond their steady time. A model with dropout is compiled once more for the check."""
    if not run.turn or not (step_us := mean_step_us(run)):
        return None
    ready, step_s = run.reports[0], step_us / 1e6
    late_s = sum(each["step_s"] - step_s for each in run.reports if each.get("compiled")) * run.turn.steps
    parts_s = ready["first_s"], ready["warm_s"] - ready["warm_steps"] * step_s
    return float((max if compiled_twice else sum)(parts_s) + late_s)

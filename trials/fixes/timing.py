"""From the turns of a wave's runs to the pairs of times that a verdict rests on."""

import math
from collections.abc import Sequence
from statistics import fmean, geometric_mean, median

from stallwise.schemas.benchmark import RunNoise, Trial
from stallwise.trials.commands.rounds import process_offset
from stallwise.trials.fixes.waves import Run
from stallwise.trials.standalone.fixes.facts import Facts

EVEN_WITHIN = 0.04  # the log ratio between the median round's gain and that of all rounds together
LEAST_MERGED_ROUNDS = 4
ROUNDS_FOR_AN_OUTLIER = 6
Pairs = list[tuple[float, float]]  # the baseline's step and the candidate's, in a round


def turns(run: Run) -> list[float | None]:
    """The mean step of each, less the one in which it settled. None where it was still compiling."""
    reports = [each for each in run.reports if "step_s" in each][1:]
    now_and_then = 2 * sum(each["compiled"] for each in reports) < len(reports)
    return [None if each["compiled"] and now_and_then else 1e6 * each["step_s"] for each in reports]


def _without_outlier(times: list[float]) -> list[float]:
    """One slow turn may be an evaluation, or the machine's doing. What recurs belongs to the mean step."""
    return sorted(times)[:-1] if len(times) >= ROUNDS_FOR_AN_OUTLIER and max(times) > 1.5 * median(times) else times


def mean_step_us(run: Run) -> float | None:
    times = _without_outlier(list(filter(None, turns(run))))
    return fmean(times) if times else None


def _merged(pairs: Pairs, size: int) -> Pairs:
    groups = [pairs[start : start + size] for start in range(0, len(pairs) - size + 1, size)]
    return [(fmean(old for old, _ in group), fmean(new for _, new in group)) for group in groups]


def _is_even(pairs: Pairs) -> bool:
    overall = sum(old for old, _ in pairs) / sum(new for _, new in pairs)
    return abs(math.log(median(old / new for old, new in pairs) / overall)) <= EVEN_WITHIN


def even_rounds(pairs: Pairs) -> Pairs:
    """A verdict goes by the median round. Where slow steps recur, rounds are merged until that one has its share."""
    if len(pairs) >= ROUNDS_FOR_AN_OUTLIER and not _is_even(pairs):
        slowest = [max(pairs, key=lambda pair: pair[side]) for side in (0, 1)]
        for left_out in ([slowest[0]], [slowest[1]], slowest):
            if _is_even(rest := [pair for pair in pairs if pair not in left_out] or pairs):
                return rest
    merged = pairs
    for size in range(2, len(pairs) // LEAST_MERGED_ROUNDS + 1):
        merged = merged if _is_even(merged) else _merged(pairs, size)
    return merged


def in_turns(baselines: Sequence[Run], run: Run) -> Trial:
    rounds = zip(turns(run), *map(turns, baselines), strict=False)
    pairs = [(geometric_mean(filter(None, old)), new) for new, *old in rounds if new and all(old)]
    pairs = even_rounds(pairs) if pairs else pairs
    return Trial(baseline_times_us=[old for old, _ in pairs], times_us=[new for _, new in pairs])


def alone(baselines: Sequence[Run], run: Run, facts: Facts) -> Trial:
    """Against baselines that ran before it, which leaves the machine's drift in the comparison."""
    old, new = list(filter(None, map(mean_step_us, baselines))), mean_step_us(run)
    if not new or not old:
        return Trial()
    old *= 2 if len(old) == 1 else 1
    on_host = facts.launch_bound or not facts.gpu
    host_share = 1.0 if on_host else facts.shares.get("loading", 0) + facts.shares.get("other", 0)
    return Trial(baseline_times_us=old, times_us=[new] * len(old), noise=RunNoise(offset=process_offset(host_share)))


def start_up_s(run: Run, compiled_twice: bool) -> float | None:
    """What its first steps took beyond their steady time. A model with dropout is compiled once more for the check."""
    if not run.turn or not (step_us := mean_step_us(run)):
        return None
    ready, step_s = run.reports[0], step_us / 1e6
    late_s = sum(each["step_s"] - step_s for each in run.reports if each.get("compiled")) * run.turn.steps
    parts_s = ready["first_s"], ready["warm_s"] - ready["warm_steps"] * step_s
    return float((max if compiled_twice else sum)(parts_s) + late_s)

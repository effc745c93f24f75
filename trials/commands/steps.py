"""Two runs' steady steps, held against each other."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from stallwise.analysis.timeline.compare import BLOCKS, corresponding, gpu_time_by_kernel, step_gpu_us
from stallwise.analysis.timeline.scope import Scope

# Where steps are inferred, one at either end may pass for start-up on one side only.
STEPS_MISCOUNTED = 2
STEPS_MISCOUNTED_SHARE = 0.1


@dataclass(frozen=True)
class _Series:
    times_us: NDArray[np.float64]  # of its steady steps
    count: int  # with its warm-up
    gpu_us: float  # the GPU's work in a mean step
    busy_us: float  # likewise, where work that overlaps counts once


@dataclass(frozen=True)
class Steps:
    """Of one run."""

    step_us: float  # the mean, with its share of any other phase that both runs have
    count: int
    phases: int  # that `step_us` includes
    host_share: float  # of that time, in which the GPU is idle
    other_gpu_us: float  # the GPU's work beyond that of so many mean steps
    launches: int
    kernels: list[str]


@dataclass(frozen=True)
class Paired:
    old: Steps
    new: Steps
    error: float  # the standard error of their ratio, as a share of it

    @property
    def equally_many(self) -> bool:
        return _equally_many(self.old.count, self.new.count)

    @property
    def moved_us(self) -> float:
        """By how much the GPU's work outside the steps grew, for each step."""
        return (self.new.other_gpu_us - self.old.other_gpu_us) / self.old.count


def _equally_many(old: int, new: int) -> bool:
    return abs(old - new) <= max(1, min(STEPS_MISCOUNTED, STEPS_MISCOUNTED_SHARE * old))


def _series(scope: Scope) -> _Series:
    steps = scope.steps
    assert steps
    steady = steps.indices
    busy_us = scope.gpu.busy.within(steps.start_ns[steady], steps.end_ns[steady]).mean() / 1e3
    return _Series(steps.own_ns[steady] / 1e3, len(steps), float(step_gpu_us(steps).mean()), float(busy_us))


def _other_phases(scope: Scope) -> list[_Series]:
    """Such as the evaluation after each epoch, in the order in which they begin."""
    assert scope.phase
    others = [(each.steps.start_ns[0], each) for each in scope.phases if each.steps and each.name != scope.phase.name]
    return [_series(replace(scope, phase=phase)) for _, phase in sorted(others, key=lambda each: each[0])]


def _steps(scope: Scope, series: list[_Series], weights: list[float]) -> Steps:
    steps = scope.steps
    assert steps
    step_us = float(np.dot(weights, [each.times_us.mean() for each in series]))
    busy_us = float(np.dot(weights, [each.busy_us for each in series]))
    other_us = float(scope.work.op_ns.sum() / 1e3 - sum(each.count * each.gpu_us for each in series))
    kinds = scope.timeline.gpu_ops["kind"].take(steps.rows_of(steps.indices))
    launches = round(int((kinds == "kernel").sum()) / len(steps.indices))
    kernels = list(gpu_time_by_kernel(scope).index)
    return Steps(step_us, len(steps), len(series), max(1 - busy_us / step_us, 0), other_us, launches, kernels)


def _error(old: _Series, new: _Series) -> float:
    """By blocks, since a slow step's neighbours are slow too. What both runs do alike, block for block, is no noise."""
    if (blocks := min(BLOCKS, len(old.times_us), len(new.times_us))) < 2:
        return 0.0
    one, other = (np.array([part.mean() for part in np.array_split(each.times_us, blocks)]) for each in (old, new))
    return float(np.std(one / one.mean() - other / other.mean(), ddof=1) / np.sqrt(blocks))


def step_us_of(scope: Scope | None) -> float | None:
    return (scope.mean_step_us or None) if scope else None


def paired_steps(baseline: Scope | None, candidate: Scope | None) -> Paired | None:
    """Steps of the same size, if both have any."""
    if not (baseline and candidate and step_us_of(baseline) and step_us_of(candidate)):
        return None
    baseline, candidate = corresponding(baseline, candidate)
    old, new = [_series(baseline)], [_series(candidate)]
    old_others, new_others = _other_phases(baseline), _other_phases(candidate)
    if len(old_others) == len(new_others):
        for one, other in zip(old_others, new_others, strict=True):
            if _equally_many(one.count, other.count):
                old.append(one)
                new.append(other)
    weights = [each.count / old[0].count for each in old]
    shares = np.array(weights) * [each.times_us.mean() for each in old]
    error = float(np.linalg.norm(shares / shares.sum() * list(map(_error, old, new))))
    return Paired(_steps(baseline, old, weights), _steps(candidate, new, weights), error)

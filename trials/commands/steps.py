"""Whether two commands' steady steps can be held against each other."""

from dataclasses import dataclass

import numpy as np

from stallwise.analysis.timeline.compare import corresponding, gpu_time_by_kernel, step_gpu_us
from stallwise.analysis.timeline.scope import Scope

# Where steps are inferred, one at either end may pass for start-up on one side only.
STEPS_MISCOUNTED = 2
STEPS_MISCOUNTED_SHARE = 0.1


@dataclass(frozen=True)
class Steps:
    """Of one run."""

    step_us: float
    count: int
    other_gpu_us: float  # the GPU's work beyond that of so many typical steps
    launches: int
    kernels: list[str]


def steps_of(scope: Scope) -> Steps | None:
    if not (steps := scope.steps) or steps.step_us <= 0:
        return None
    other_us = float(scope.work.op_ns.sum() / 1e3 - len(steps) * np.median(step_gpu_us(steps)))
    kinds = scope.timeline.gpu_ops["kind"].take(steps.rows_of(steps.indices))
    launches = round(int((kinds == "kernel").sum()) / len(steps.indices))
    return Steps(steps.step_us, len(steps), other_us, launches, list(gpu_time_by_kernel(scope).index))


def paired_steps(baseline: Scope | None, candidate: Scope | None) -> tuple[Steps, Steps] | None:
    """Steps of the same size, if both have any."""
    if not (baseline and candidate):
        return None
    old, new = map(steps_of, corresponding(baseline, candidate))
    return (old, new) if old and new else None


def equally_many(old: Steps, new: Steps) -> bool:
    return abs(old.count - new.count) <= max(1, min(STEPS_MISCOUNTED, STEPS_MISCOUNTED_SHARE * old.count))


def moved_share(old: Steps, new: Steps) -> float:
    """How much of the time that the steps saved came back as GPU work outside them."""
    saved_us = (old.step_us - new.step_us) * old.count
    return (new.other_gpu_us - old.other_gpu_us) / saved_us if saved_us > 0 else 0.0

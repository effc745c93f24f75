"""When a program's faults happen."""

from collections.abc import Collection

import numpy as np

from stallwise.analysis.intervals import NEVER, Busy
from stallwise.analysis.timeline.findings.choice import Choice, choose
from stallwise.analysis.timeline.findings.diagnosis import RULES
from stallwise.analysis.timeline.findings.step import typical_step
from stallwise.analysis.timeline.scope import Scope
from stallwise.analysis.timeline.steps import Step
from stallwise.schemas.counters import Device

MAX_NEIGHBOURS = 12
MAX_NEIGHBOURS_OPS = 5_000_000  # each step that is examined costs a pass over the recording


def examined_steps(scope: Scope) -> list[Choice]:
    """The steps that the findings rest on, and the nearest ones that were recorded as the usual one was."""
    choices = choose(scope)
    if not (steps := scope.steps) or not (usual := choices[0].step):
        return choices
    taken = np.isin(steps.start_ns, [each.step.start_ns for each in choices if each.step])
    alike = steps.indices[(~taken & (steps.detailed == usual.detailed))[steps.indices]]
    count = min(MAX_NEIGHBOURS, MAX_NEIGHBOURS_OPS // len(scope.timeline.gpu_ops))
    nearest = alike[np.argsort(np.abs(steps.start_ns[alike] - usual.start_ns), kind="stable")[:count]]
    return choices + [Choice(steps.step(index), steps.own_ns[index] / 1e3) for index in nearest.tolist()]


def _part_of(scope: Scope, choice: Choice, windows: Busy | None) -> Choice | None:
    """Where nothing repeats, the one step is the whole recording, which may be huge."""
    if windows is None:
        return choice
    rows = choice.step.rows if choice.step else scope.work.rows
    starts, ends = (scope.timeline.gpu_ops[edge].to_numpy()[rows] for edge in ("start_ns", "end_ns"))
    if (inside := windows.holds(starts)).all() or not inside.any():
        return choice if inside.any() else None
    detailed = not choice.step or choice.step.detailed
    return Choice(Step(rows[inside], int(starts[inside].min()), int(ends[inside].max()), None, None, detailed), None)


def fault_stretches(
    device: Device, scope: Scope, causes: Collection[str], choices: list[Choice], windows: Busy | None
) -> dict[str, Busy]:
    """For each cause, the stretches that its rule points at in these steps, as far as they lie in the windows."""
    found = dict.fromkeys(causes, NEVER)
    for choice in filter(None, (_part_of(scope, each, windows) for each in choices if causes)):
        step = typical_step(device, scope, choice)
        for rule in RULES:
            if (candidate := rule(step)) and candidate.cause in found:
                found[candidate.cause] |= candidate.during
    return found

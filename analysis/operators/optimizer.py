"""Which GPU operations are the optimiser's."""

import numpy as np

from stallwise.analysis.intervals import Ints, Mask
from stallwise.analysis.timeline.activities import Activity, part_of_training
from stallwise.analysis.timeline.nesting import operator_of_ops
from stallwise.analysis.timeline.work import busy_of, chosen, looked_up, of_process
from stallwise.schemas.timeline import NO_ROW, Timeline

_STEP_RANGE = "Optimizer.step#"


def _of_origins(timeline: Timeline, column: str) -> Ints:
    return looked_up(timeline.calls[column].to_numpy(), timeline.gpu_ops["origin"].to_numpy())


def _in_step_range(timeline: Timeline, backward: Mask) -> Mask:
    """Where a closure runs the passes inside the range, only what follows them is the optimiser's."""
    found = np.zeros(len(backward), bool)
    launch_ns, processes = _of_origins(timeline, "start_ns"), timeline.gpu_ops["process"].to_numpy()
    ranges = chosen(timeline.ranges, timeline.ranges["name"].str.startswith(_STEP_RANGE, na=False))
    for process in ranges["process"].unique().tolist():
        own, steps = (processes == process) & (launch_ns != NO_ROW), of_process(ranges, process)
        times = np.sort(np.append(launch_ns[own & backward], np.iinfo(np.int64).min))
        last = times[np.searchsorted(times, steps["end_ns"].to_numpy(), "right") - 1]
        found |= own & busy_of(steps.assign(start_ns=np.maximum(steps["start_ns"], last))).holds(launch_ns)
    return found


def in_optimizer(timeline: Timeline, backward: Mask) -> Mask:
    """For each GPU operation."""
    stacks = _of_origins(timeline, "stack")
    of_operators = looked_up(timeline.operators["stack"].to_numpy(), operator_of_ops(timeline))
    told = part_of_training(timeline, np.where(stacks == NO_ROW, of_operators, stacks))
    by_range = _in_step_range(timeline, backward) & ~backward
    return np.where(told == 0, by_range, told == Activity.OPTIMIZER)

"""What the host was doing while the GPU had no work."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from stallwise.analysis.intervals import Busy, Ints
from stallwise.analysis.timeline.activities import Activity, of_stacks
from stallwise.analysis.timeline.frames import stack_of_calls, with_program_frame
from stallwise.analysis.timeline.modules import modules_of
from stallwise.analysis.timeline.scope import Scope
from stallwise.analysis.timeline.steps import Step
from stallwise.analysis.timeline.work import looked_up
from stallwise.schemas.timeline import NO_ROW


@dataclass(frozen=True)
class Gap:
    start_ns: int
    end_ns: int
    stack: int  # the one that the host was in for most of it; an index into Timeline.stacks, or NO_ROW
    call: int  # the row of `calls` that took at least half of it, or NO_ROW
    operator: int  # the row of `operators` that did, or NO_ROW
    next_op: int  # the row of gpu_ops that ended it


def _covering(table: pd.DataFrame, times: Ints) -> Ints:
    """For each time, the label of the row around it, among rows that do not overlap."""
    at = np.searchsorted(table["start_ns"].to_numpy(), times, "right") - 1
    at[looked_up(table["end_ns"].to_numpy(), at) <= times] = NO_ROW
    return looked_up(table.index.to_numpy(), at)


def _outermost(table: pd.DataFrame) -> pd.DataFrame:
    ends = table["end_ns"].to_numpy()
    return table[ends > np.append(np.iinfo(np.int64).min, np.maximum.accumulate(ends))[:-1]]


def _feeding_thread(scope: Scope) -> int:
    """The thread with Python stacks that launches most."""
    calls, spans = scope.timeline.calls, scope.timeline.host_spans
    with_stacks = spans["thread"][spans["process"] == scope.process]
    threads = calls["thread"].take(scope.work.call[scope.work.call != NO_ROW])
    ranked = threads[threads.isin(with_stacks.unique())].value_counts()
    return int(ranked.index[0] if len(ranked) else with_stacks.mode()[0] if len(with_stacks) else NO_ROW)


def idle_pieces(scope: Scope, windows: Busy) -> pd.DataFrame:
    """The idle time in some windows, cut wherever the host moved on, less pauses and waits for others.

    Columns: gap (a number), start_ns, end_ns, and stack, call, operator and next_op as in a Gap.
    """
    timeline = scope.timeline
    first, last = int(windows.starts[0]), int(windows.ends[-1])

    def nearby(table: pd.DataFrame, *columns: str) -> pd.DataFrame:
        near = (table["process"] == scope.process) & (table["end_ns"] > first) & (table["start_ns"] < last)
        return table.loc[near, ["start_ns", "end_ns", *columns]]

    idle = (scope.gpu.busy | windows.gaps(first, last) | scope.gpu.held_up).gaps(first, last)
    spans = nearby(timeline.host_spans, "thread")
    if not timeline.exact_lines:  # else they are samples, of one thread at a time
        spans = spans[spans["thread"] == _feeding_thread(scope)]
    calls, operators = _outermost(nearby(timeline.calls)), _outermost(nearby(timeline.operators))
    edges = [table[edge].to_numpy() for table in (spans, calls, operators) for edge in ("start_ns", "end_ns")]
    times = np.sort(np.concatenate([idle.starts, idle.ends, *edges]))
    kept = idle.within(times[:-1], times[1:]) > 0
    starts, ends = times[:-1][kept], times[1:][kept]

    sharing = np.flatnonzero(scope.gpu.sharing)
    next_op = looked_up(sharing, np.searchsorted(timeline.gpu_ops["start_ns"].to_numpy()[sharing], ends))
    call = _covering(calls, starts)
    stack = looked_up(stack_of_calls(timeline), call)
    sampled = looked_up(timeline.host_spans["stack"].to_numpy(), _covering(spans, starts))
    stack = np.where(stack == NO_ROW, sampled, stack)
    if not len(spans) or timeline.exact_lines:  # between samples, the host was on its way to the next launch
        launching = looked_up(stack_of_calls(timeline), looked_up(timeline.gpu_ops["call"].to_numpy(), next_op))
        stack = np.where(~with_program_frame(timeline, stack) & (launching != NO_ROW), launching, stack)
    gap = np.searchsorted(idle.starts, starts, "right") - 1
    columns = {"stack": stack, "call": call, "operator": _covering(operators, starts), "next_op": next_op}
    return pd.DataFrame({"gap": gap, "start_ns": starts, "end_ns": ends, **columns})


def host_modules(scope: Scope, pieces: pd.DataFrame) -> Ints:
    """For each of idle_pieces, the module that the host was in, or NO_ROW."""
    timeline, modules = scope.timeline, modules_of(scope.timeline)
    if not modules.paths:
        return np.full(len(pieces), NO_ROW)
    stacks, calls, operators = (pieces[name].to_numpy() for name in ("stack", "call", "operator"))
    own = np.flatnonzero(timeline.calls["process"].to_numpy() == scope.process)
    at = np.searchsorted(timeline.calls["start_ns"].to_numpy()[own], pieces["start_ns"].to_numpy(), "right")
    before, after = looked_up(own, at - 1), looked_up(own, at)
    # In a model's own Python, between two calls, it was in the module that holds both.
    pairs, codes = np.unique([looked_up(modules.of_calls, each) for each in (before, after)], False, True, axis=1)
    between = np.array([modules.around(*pair) for pair in pairs.T.tolist()], np.int64)[codes.ravel()]
    found = np.where(of_stacks(timeline, stacks) & Activity.MODULE, between, NO_ROW)
    on_its_way = np.where((stacks != NO_ROW) & (stacks == looked_up(stack_of_calls(timeline), after)), after, NO_ROW)
    codes, distinct = pd.factorize(stacks)
    traced = [NO_ROW if stack == NO_ROW else modules.in_stack(timeline.stacks[stack]) for stack in distinct.tolist()]
    for surer in (
        np.array(traced, np.int64)[codes],
        looked_up(modules.of_calls, np.where(calls == NO_ROW, on_its_way, calls)),
        looked_up(modules.of_operators, operators),
    ):
        found = np.where(surer == NO_ROW, found, surer)
    return found


def idle_gaps(scope: Scope, step: Step | None) -> list[Gap]:
    """The gaps of a step in order; for None, of the whole capture."""
    pieces = idle_pieces(scope, Busy(np.array([step.start_ns]), np.array([step.end_ns])) if step else scope.span)
    pieces["time"] = pieces["end_ns"] - pieces["start_ns"]
    gaps = pieces.groupby("gap").agg(start_ns=("start_ns", "min"), end_ns=("end_ns", "max"))
    for column, least_share in (("stack", 0.0), ("call", 0.5), ("operator", 0.5), ("next_op", 0.0)):
        times = pieces.groupby(["gap", column])["time"].sum().reset_index().sort_values("time", kind="stable")
        longest = times.drop_duplicates("gap", keep="last").set_index("gap").sort_index()
        gaps[column] = longest[column].where(
            longest["time"] >= least_share * (gaps["end_ns"] - gaps["start_ns"]), NO_ROW
        )
    return [Gap(*row) for row in gaps.to_numpy().tolist()]

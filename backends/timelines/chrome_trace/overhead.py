"""What torch.profiler adds to the host's time: costs fitted on one host, scaled by how fast the traced host is.

The fit is to four host-bound programs of tests/data/programs.tar.xz, each timed with and without the profiler
(PyTorch 2.11, `with_stack`, `record_shapes`). The two shares below are assumed, not fitted.
"""

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from stallwise.backends.timelines.joining import call_kind
from stallwise.schemas.timeline import NO_ROW, RANGE_COLUMNS, Overhead, Timeline, table_of

CALL_NS = 9000
OPERATOR_NS = 6500
HOST_SPAN_NS = 400
SHARE_WITHOUT_SHAPES = 0.6  # of an operator's cost
SHARE_FOR_QUERIES = 0.25  # of a call's cost, where there is no GPU work to record

# Stretches in which the host does much the same in any program, as they were on the fitted host.
OPERATOR_ENTRY_NS = 3500
SHORT_SPAN_NS = 400
LAUNCH_NS = 9000
QUICK_PERCENTILE = 10
MIN_SAMPLES = 3
# The fitted host is slow. A trace that looks slower still is mostly one whose code ran cold.
MAX_SLOWNESS = 1.0
USUAL_SLOWNESS = 0.3  # of the hosts in public traces

# profiler.step() ends one mark and begins the next. How far it reaches into each, over the time between the two:
STEP_REACH_BEFORE = 1.0
STEP_REACH_AFTER = 0.2
MAX_BETWEEN_MARKS_NS = 1_000_000  # a longer break is not that call alone


def _durations(table: pd.DataFrame) -> NDArray[np.int64]:
    durations: NDArray[np.int64] = table["end_ns"].to_numpy() - table["start_ns"].to_numpy()
    return durations


def _entries(operators: pd.DataFrame) -> NDArray[np.int64]:
    """From the start of an operator to that of the first one inside it."""
    parents, starts = operators["parent"].to_numpy(), operators["start_ns"].to_numpy()
    first = np.flatnonzero((parents != NO_ROW) & (parents == np.arange(len(parents)) - 1))
    entries: NDArray[np.int64] = starts[first] - starts[first - 1]
    return entries


def step_pauses(timeline: Timeline) -> pd.DataFrame:
    """The calls of profiler.step() in a trace without stacks, where they would pass for the program's own work."""
    marks = timeline.ranges[timeline.ranges["name"].str.startswith("ProfilerStep#", na=False)]
    ended, begun = marks["end_ns"].to_numpy()[:-1], marks["start_ns"].to_numpy()[1:]
    brief = (begun > ended) & (begun - ended < MAX_BETWEEN_MARKS_NS)
    if not brief.any():
        return table_of(RANGE_COLUMNS, None)
    between = (begun - ended)[brief]
    between = np.append(between, int(np.median(between)))  # no mark follows the last
    ended = np.append(ended[brief], marks["end_ns"].iloc[-1])
    thread = marks["thread"].iloc[0]
    records = pd.concat(
        table.loc[table["thread"] == thread, ["start_ns", "end_ns"]] for table in (timeline.operators, timeline.calls)
    )
    limits = np.iinfo(np.int64)
    edges = np.sort(np.append(records.to_numpy().ravel(), [limits.min, limits.max]))
    following = np.searchsorted(edges, ended, "right")
    starts = np.maximum(ended - (STEP_REACH_BEFORE * between).astype(np.int64), edges[following - 1])
    ends = np.minimum(ended + ((1 + STEP_REACH_AFTER) * between).astype(np.int64), edges[following])
    names = np.full(len(starts), "profiler.step", object)
    return table_of(
        RANGE_COLUMNS, {"start_ns": starts, "end_ns": ends, "name": names, "thread": np.full(len(starts), thread)}
    )


def torch_overhead(timeline: Timeline) -> Overhead:
    calls, operators = timeline.calls, timeline.operators
    name_ids, names = pd.factorize(calls["name"])
    kinds = np.array([call_kind(name) for name in names], object)[name_ids]
    gauges = [
        float(np.percentile(samples, QUICK_PERCENTILE)) / fitted
        for samples, fitted in (
            (_entries(operators), OPERATOR_ENTRY_NS),
            (_durations(timeline.host_spans), SHORT_SPAN_NS),
            (_durations(calls)[kinds == "launch"], LAUNCH_NS),
        )
        if len(samples) >= MIN_SAMPLES
    ]
    measured = [gauge for gauge in gauges if gauge > 0]  # whole microseconds are too coarse for the shortest
    slowness = min(float(np.median(measured)), MAX_SLOWNESS) if measured else USUAL_SLOWNESS
    call_share = float(np.where(kinds == "other", SHARE_FOR_QUERIES, 1).mean()) if len(calls) else 0.0
    operator_share = 1.0 if operators["inputs"].notna().any() else SHARE_WITHOUT_SHAPES
    return Overhead(
        per_call_ns=slowness * call_share * CALL_NS,
        per_operator_ns=slowness * operator_share * OPERATOR_NS if len(operators) else 0.0,
        per_host_span_ns=slowness * HOST_SPAN_NS if len(timeline.host_spans) else 0.0,
    )

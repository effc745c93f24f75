"""PyTorch's operators: their inputs, their nesting, and the forward operator of each backward one."""

from collections.abc import Sequence

import msgspec
import numpy as np
import pandas as pd
from numpy.typing import NDArray

from stallwise.backends.timelines.backward import with_wrapper, wrappers_among
from stallwise.backends.timelines.chrome_trace.document import Event
from stallwise.backends.timelines.chrome_trace.events import (
    Intervals,
    each_distinct,
    integers,
    nanoseconds,
    row_number,
)
from stallwise.backends.timelines.nesting import Nesting, Rows, pick
from stallwise.backends.timelines.operator_inputs import inputs_of
from stallwise.schemas.timeline import NO_ROW, OPERATOR_COLUMNS

_ABSENT = msgspec.Raw(b"")


class _Args(msgspec.Struct, gc=False):
    external_id: int | None = msgspec.field(default=None, name="External id")
    sequence: int | None = msgspec.field(default=None, name="Sequence number")
    forward_thread: int | None = msgspec.field(default=None, name="Fwd thread id")
    shapes: msgspec.Raw = msgspec.field(default=_ABSENT, name="Input Dims")
    old_shapes: msgspec.Raw = msgspec.field(default=_ABSENT, name="Input dims")
    dtypes: msgspec.Raw = msgspec.field(default=_ABSENT, name="Input type")
    strides: msgspec.Raw = msgspec.field(default=_ABSENT, name="Input Strides")
    values: msgspec.Raw = msgspec.field(default=_ABSENT, name="Concrete Inputs")


def _inputs(args: Sequence[_Args]) -> NDArray[np.object_]:
    texts = [
        (bytes(each.shapes or each.old_shapes), bytes(each.dtypes), bytes(each.strides), bytes(each.values))
        for each in args
    ]
    return each_distinct(texts, lambda lists: inputs_of(*lists))


class Operators:
    def __init__(self, events: Sequence[Event], flows: Sequence[Event]) -> None:
        intervals = Intervals(events)
        args = intervals.args(_Args)
        self.table = intervals.table(OPERATOR_COLUMNS, inputs=_inputs(args))
        self._external_ids = integers([each.external_id for each in args])
        self._nesting = Nesting(self.table)
        self.table["parent"] = self._nesting.parents
        self._is_wrapper = wrappers_among(self.table)
        forward = np.full(len(args), NO_ROW)
        for backward_rows, forward_rows in (self._by_sequence(args), self._by_flow(flows)):
            forward[with_wrapper(backward_rows, self._nesting.parents, self._is_wrapper)] = forward_rows
        self.table["forward"] = forward

    def _by_sequence(self, args: Sequence[_Args]) -> tuple[Rows, Rows]:
        """Operators carry their thread's next number until one takes it, so the last before the backward one did."""
        every = pd.DataFrame(
            {
                "row": np.arange(len(args)),
                "thread": self.table["thread"],
                "sequence": integers([each.sequence for each in args]),
                "origin": integers([each.forward_thread for each in args]),
            }
        )
        is_backward = self._is_wrapper | (every["origin"] > 0)
        backward = every.loc[(every["sequence"] >= 0) & is_backward, ["row", "sequence", "origin"]]
        if backward.empty:
            return integers([]), integers([])
        forward = every.loc[(every["sequence"] >= 0) & ~is_backward, ["row", "sequence", "thread"]]
        # PyTorch numbers the forward thread in its own way. It is the one that has most of the sequence numbers.
        shared = backward.drop(columns="row").drop_duplicates().merge(forward.drop(columns="row").drop_duplicates())
        threads = shared[["origin", "thread"]].value_counts().index.to_frame(index=False).drop_duplicates("origin")
        pairs = pd.merge_asof(
            backward.merge(threads).sort_values("row"),
            forward.assign(forward=forward["row"]),
            on="row",
            by=["sequence", "thread"],
        ).dropna()
        return pairs["row"].to_numpy(np.int64), pairs["forward"].to_numpy(np.int64)

    def _by_flow(self, flows: Sequence[Event]) -> tuple[Rows, Rows]:
        times = nanoseconds([flow.ts for flow in flows])
        threads = integers([row_number(flow.tid) for flow in flows])
        rows = self._nesting.around(pd.DataFrame({"thread": threads, "start_ns": times, "end_ns": times}))
        ends: dict[str, dict[int | str | None, int]] = {"s": {}, "f": {}}
        exact = pick(self.table["start_ns"].to_numpy(), rows) == times
        for flow, row, is_exact in zip(flows, rows.tolist(), exact.tolist(), strict=True):
            if is_exact and row != NO_ROW and flow.ph in ends:
                ends[flow.ph][flow.id] = row
        both = [key for key in ends["f"] if key in ends["s"]]
        return integers([ends["f"][key] for key in both]), integers([ends["s"][key] for key in both])

    def around(self, calls: pd.DataFrame) -> Rows:
        return self._nesting.around(calls)

    def true_threads(self, calls: pd.DataFrame, external_ids: Rows) -> Rows:
        """Some versions number a call's thread otherwise than its operator's. `External id` then leads to it.

        That id can also be a mere copy of the correlation id, so the operator must hold the call in time.
        """
        threads: Rows = calls["thread"].to_numpy()
        stray = ~np.isin(threads, self.table["thread"].unique()) & (external_ids > 0)
        stray &= external_ids != calls["correlation"].to_numpy()
        if not stray.any():
            return threads
        known = self.table[["start_ns", "end_ns", "thread"]].assign(key=self._external_ids).drop_duplicates("key")
        own = calls[["start_ns", "end_ns", "thread"]].assign(key=external_ids)[stray]
        pairs = own.merge(known, on="key", suffixes=("", "_of"))
        pairs = pairs[(pairs["start_ns_of"] <= pairs["start_ns"]) & (pairs["end_ns"] <= pairs["end_ns_of"])]
        meant = pairs.groupby("thread")["thread_of"].unique()
        renamed = {thread: found[0] for thread, found in meant.items() if len(found) == 1}
        threads = each_distinct(threads.tolist(), lambda thread: renamed.get(thread, thread)).astype(np.int64)
        by_key = pairs.drop_duplicates("key").set_index("key")["thread_of"]
        found_threads = by_key.reindex(external_ids, fill_value=NO_ROW).to_numpy()
        return np.where(stray & (found_threads != NO_ROW), found_threads, threads)

"""A process's GPU work in the order in which it was launched, which streams that interleave do not disturb."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from stallwise.analysis.intervals import Busy, Ints, Mask, spanned
from stallwise.analysis.launches.names import is_collective
from stallwise.schemas.timeline import NO_ROW, Timeline

LEAST_BATCH_BYTES = 1024


def busy_of(table: pd.DataFrame) -> Busy:
    """The union of a table's intervals."""
    starts = table["start_ns"].to_numpy()
    return Busy.covering(starts, table["end_ns"].to_numpy() - starts)


def chosen(table: pd.DataFrame, rows: ArrayLike) -> pd.DataFrame:
    """The rows for which a mask is true."""
    return table.take(np.flatnonzero(rows))


def of_process(table: pd.DataFrame, process: int) -> pd.DataFrame:
    own = table["process"].to_numpy() == process
    return table if own.all() else chosen(table, own)


def looked_up(values: Ints, rows: Ints) -> Ints:
    """The value at each row, and NO_ROW for NO_ROW."""
    return np.append(values, NO_ROW)[rows]


def objects_at(column: "pd.Series[Any]", rows: Ints) -> NDArray[np.object_]:
    """The object at each row, and None for NO_ROW."""
    return np.append(column.to_numpy(), np.array([None]))[rows]


def by_identity(objects: NDArray[np.object_]) -> tuple[list[Any], Ints]:
    """The distinct objects, and each row's place among them. Rows share large tuples, which are slow to hash."""
    _, firsts, codes = np.unique(np.fromiter(map(id, objects), np.int64, len(objects)), True, True)
    return objects[firsts].tolist(), codes


def hashed(values: Ints) -> Ints:
    """Spreads numbers over 64 bits, so that a sum of them, wrapping around, identifies its terms."""
    return pd.util.hash_array(values + 1).view(np.int64)


@dataclass(eq=False)
class Work:
    """Arrays have an entry for each submission: a launch, a copy, a set, or a whole replay of a graph."""

    timeline: Timeline
    process: int
    rows: Ints  # of gpu_ops, in launch order
    offsets: Ints  # where each submission begins in `rows`, and then their end

    @classmethod
    def of(cls, timeline: Timeline, process: int) -> "Work":
        rows = np.flatnonzero(timeline.gpu_ops["process"].to_numpy() == process)
        ids = timeline.gpu_ops["correlation"].to_numpy()[rows]
        opens = np.ones(len(rows) + 1, bool)
        if ids.max() > 0:  # some files give every operation the id 0
            known = ids > 0
            ids = ids[np.maximum.accumulate(np.where(known, np.arange(len(ids)), known.argmax()))]
            order = np.argsort(ids, kind="stable")
            rows, opens[1:-1] = rows[order], (np.diff(ids[order]) != 0) | ~known[order][1:]
        return cls(timeline, process, rows, np.flatnonzero(opens))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def _each(self, combine: np.ufunc, of_ops: Ints) -> Ints:
        return np.asarray(combine.reduceat(of_ops, self.offsets[:-1]))

    def _column(self, name: str) -> Ints:
        return np.asarray(self.timeline.gpu_ops[name].to_numpy()[self.rows])

    def _codes(self, name: str) -> Ints:
        return pd.factorize(self._column(name))[0].astype(np.int64)

    def rows_of(self, firsts: Ints, stops: Ints) -> Ints:
        """The rows of gpu_ops of some ranges of submissions."""
        return self.rows[spanned(self.offsets[firsts], self.offsets[stops])]

    @cached_property
    def _names(self) -> tuple[Ints, list[str]]:
        codes, names = pd.factorize(self._column("name"))
        return codes.astype(np.int64), list(map(str, names))

    @cached_property
    def kernel_of_ops(self) -> Ints:
        """For each of `rows`, a number for its kernel; NO_ROW for a copy, a set or a collective."""
        kinds = self._column("kind")
        computes = ((kinds == "kernel") | (kinds == "graph")) & ~self.ops_named(is_collective)
        return np.where(computes, self._names[0] + 1, NO_ROW)

    @cached_property
    def op_ns(self) -> Ints:
        """The duration of each of `rows`."""
        return self._column("end_ns") - self._column("start_ns")

    def ops_named(self, test: Callable[[str], object]) -> Mask:
        codes, names = self._names
        return np.array([*(bool(test(name)) for name in names), False])[codes]

    def named(self, pattern: re.Pattern[str]) -> Mask:
        return np.asarray(np.logical_or.reduceat(self.ops_named(pattern.search), self.offsets[:-1]))

    def kernels(self, submissions: Ints) -> set[int]:
        """Their distinct kernels, each of a graph's too."""
        ops = spanned(self.offsets[submissions], self.offsets[submissions + 1])
        return set(pd.unique(self.kernel_of_ops[ops]).tolist()) - {NO_ROW}

    @cached_property
    def start_ns(self) -> Ints:
        return self._each(np.minimum, self._column("start_ns"))

    @cached_property
    def end_ns(self) -> Ints:
        return self._each(np.maximum, self._column("end_ns"))

    @cached_property
    def call(self) -> Ints:
        return self._each(np.maximum, self._column("call"))

    @cached_property
    def launch_ns(self) -> Ints:
        """When its call began, or NO_ROW."""
        return looked_up(self.timeline.calls["start_ns"].to_numpy(), self.call)

    @cached_property
    def backlog(self) -> int:
        """How many of the first were launched before the recording began."""
        called = np.flatnonzero(self.call != NO_ROW)
        return int(called[0]) if self.timeline.detailed is None and len(called) else 0

    @cached_property
    def watched(self) -> Mask:
        """Launched while the host was recorded in full. Within a range, a bare call is kept at other times too."""
        if (stretches := self.timeline.detailed) is None:
            return np.asarray(self.call != NO_ROW)
        returned = looked_up(self.timeline.calls["end_ns"].to_numpy(), self.call)
        return busy_of(stretches[stretches["process"] == self.process]).within(self.launch_ns, returned) > 0

    @cached_property
    def identity(self) -> Ints:
        """Equal for the same kernel, the same kind of copy, or a graph of the same kernels, on the same GPU."""
        kinds = self._codes("direction") + (self._column("device") << 4)
        return self._each(np.add, hashed(hashed(self._names[0]) + kinds))

    @cached_property
    def detail(self) -> Ints:
        """Tells apart launches of one kernel, by their size and their Python stack."""
        stacks = looked_up(self.timeline.calls["stack"].to_numpy(), self.call)
        return hashed(self._each(np.add, hashed(self._codes("grid"))) + stacks)

    @cached_property
    def computes(self) -> Mask:
        kinds = self._column("kind")[self.offsets[:-1]]
        return np.asarray((kinds == "kernel") | (kinds == "graph") | (np.diff(self.offsets) > 1))

    @cached_property
    def kernel_ns(self) -> Ints:
        """The time for which each computes."""
        return self._each(np.add, self.op_ns * (self.kernel_of_ops != NO_ROW))

    @cached_property
    def reads_back(self) -> Mask:
        return np.asarray(self._column("direction")[self.offsets[1:] - 1] == "to_host")

    @cached_property
    def exchanges(self) -> Mask:
        """Reads something back, or uploads more than a few values."""
        uploads = self._column("direction")[self.offsets[:-1]] == "to_device"
        return np.asarray(self.reads_back | (uploads & (self._column("bytes")[self.offsets[:-1]] > LEAST_BATCH_BYTES)))

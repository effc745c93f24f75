"""Which interval lies inside which, on each thread. Tables have `thread`, `start_ns` and `end_ns`, of one process."""

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from stallwise.schemas.timeline import NO_ROW

Rows = NDArray[np.int64]
_THREAD_IDS = 1 << 32


def pick(values: Rows, rows: Rows) -> Rows:
    """The values at `rows`, and NO_ROW where the row is NO_ROW."""
    return np.append(values, NO_ROW)[rows]


def by_thread(table: pd.DataFrame) -> pd.DataFrame:
    """Processes in different containers can share thread ids."""
    return table[["start_ns", "end_ns"]].assign(thread=table["process"] * _THREAD_IDS + table["thread"])


class Nesting:
    """Of a table that is `in_order`. Of two equal intervals, the first is the outer."""

    def __init__(self, table: pd.DataFrame) -> None:
        self._start: Rows = table["start_ns"].to_numpy()
        self._end: Rows = table["end_ns"].to_numpy()
        threads = table["thread"].to_numpy()
        self._rows = _rows_by_thread(threads)
        self.parents = np.full(len(table), NO_ROW)
        for rows in self._rows.values():
            self.parents[rows[1:]] = rows[:-1]
        # Each row starts from the one before it. All climb at once, so a long run of siblings is crossed by doubling.
        self._climb(self.parents, self._end)

    def _climb(self, found: Rows, ends: Rows) -> None:
        pending = np.flatnonzero(found != NO_ROW)
        while len(pending := pending[self._end[found[pending]] < ends[pending]]):
            found[pending] = self.parents[found[pending]]
            pending = pending[found[pending] != NO_ROW]

    def around(self, table: pd.DataFrame) -> Rows:
        """For each interval of another table, the innermost row that holds it."""
        starts = table["start_ns"].to_numpy()
        found = np.full(len(table), NO_ROW)
        for thread, asked in _rows_by_thread(table["thread"].to_numpy()).items():
            if (rows := self._rows.get(thread)) is not None:
                found[asked] = pick(rows, np.searchsorted(self._start[rows], starts[asked], side="right") - 1)
        self._climb(found, table["end_ns"].to_numpy())
        return found

    def flattened(self) -> pd.DataFrame:
        """Stretches that do not overlap on a thread, in order, each with the innermost `row` that is open in it."""
        parts = [np.empty((3, 0), np.int64)]
        for thread, rows in self._rows.items():
            edges = np.sort(np.concatenate([self._start[rows], self._end[rows]]), kind="stable")
            parts.append(np.stack([np.full(len(edges) - 1, thread), edges[:-1], edges[1:]]))
        thread_ids, starts, ends = np.concatenate(parts, axis=1)
        stretches = pd.DataFrame({"thread": thread_ids, "start_ns": starts, "end_ns": ends})[ends > starts]
        stretches["row"] = self.around(stretches)
        covered: pd.DataFrame = stretches[stretches["row"] != NO_ROW]
        return covered.sort_values("start_ns", kind="stable", ignore_index=True)


def _rows_by_thread(threads: Rows) -> dict[int, Rows]:
    if not len(threads):
        return {}
    order = np.argsort(threads, kind="stable")
    return {int(threads[rows[0]]): rows for rows in np.split(order, np.flatnonzero(np.diff(threads[order])) + 1)}

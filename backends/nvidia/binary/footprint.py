"""How many distinct bytes a launch touches, from the addresses of its sampled blocks.

Accesses whose ranges of addresses overlap are taken to be of one array. An array has no more bytes than its range, and
no more than its blocks touch, each counted by itself.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from stallwise.backends.nvidia.binary.accesses import SECTOR_BYTES
from stallwise.backends.nvidia.meanings import in_warps
from stallwise.backends.nvidia.operands import Values

MAX_KEPT = 64  # executions of one instruction whose sectors are kept
_NOWHERE = np.iinfo(np.int64).max
_PROBE_SHIFT = 56  # above any sector's number


@dataclass
class _Reach:
    """Of one instruction. Bounds are in sectors, by sampled block."""

    low: Values
    high: Values  # the first that is not touched
    kept: list[Values] = field(default_factory=list)  # of the probed blocks, and tagged with their numbers
    requested: int = 0  # sectors in those executions, counted for each warp


@dataclass
class Touched:
    blocks: int
    probes: list[int]  # the blocks whose sectors are kept
    rows: dict[int, _Reach] = field(default_factory=dict)

    def add(self, row: int, addresses: Values, threads: Values) -> None:
        sectors, active = (addresses // SECTOR_BYTES).reshape(self.blocks, -1), threads.reshape(self.blocks, -1)
        low = sectors.min(axis=1, where=active, initial=_NOWHERE)
        high = sectors.max(axis=1, where=active, initial=-1) + 1
        reach = self.rows.setdefault(row, _Reach(low, high))
        reach.low, reach.high = np.minimum(reach.low, low), np.maximum(reach.high, high)
        if len(reach.kept) < MAX_KEPT:
            tags = np.arange(len(self.probes))[:, None] << _PROBE_SHIFT
            warps = np.sort(in_warps(np.where(active[self.probes], sectors[self.probes] | tags, -1)), axis=1)
            reach.kept.append(warps[np.diff(warps, axis=1, prepend=-1) > 0])
            reach.requested += len(reach.kept[-1])


def _covered(low: Values, high: Values) -> Values:
    """The length of the union of ranges, for each column."""
    order = np.argsort(low, axis=0)
    low, high = np.take_along_axis(low, order, 0), np.take_along_axis(high, order, 0)
    before = np.maximum.accumulate(np.vstack([np.zeros_like(high[:1]), high[:-1]]), axis=0)
    return np.asarray(np.maximum(high - np.maximum(low, before), 0).sum(axis=0))


@dataclass
class Footprint:
    touched: Touched
    blocks: Values  # the sampled ones' indices
    weights: Values  # how many blocks each stands for
    grid: Sequence[int]
    sectors: Values  # requested, by row and sampled block
    loop_of: Sequence[int | None]  # the innermost, by row
    stays: Values  # by row, how often a warp enters that loop
    allocations: Sequence[tuple[int, int]]

    def columns(self, groups: list[list[int]]) -> dict[str, Values]:
        """In bytes, by row. Each group of rows, such as the loads, is counted apart."""
        found: defaultdict[str, Values] = defaultdict(lambda: np.zeros(len(self.sectors)))
        for rows in groups:
            for array in self._arrays([row for row in rows if row in self.touched.rows]):
                self._count(array, found)
        return {name: values * SECTOR_BYTES for name, values in found.items()}

    def _arrays(self, rows: list[int]) -> Iterator[list[int]]:
        reaches, array, end = self.touched.rows, list[int](), 0
        for row in sorted(rows, key=lambda row: reaches[row].low.min()):
            if array and reaches[row].low.min() >= end:
                yield sorted(array)
                array = []
            array.append(row)
            end = max(end, reaches[row].high.max())
        if array:
            yield sorted(array)

    def _range(self, rows: list[int]) -> Values:
        reaches = [self.touched.rows[row] for row in rows]
        return _covered(np.array([each.low for each in reaches]), np.array([each.high for each in reaches]))

    def _kept(self, rows: list[int]) -> int:
        return len(np.unique(np.concatenate([each for row in rows for each in self.touched.rows[row].kept])))

    def _distinct(self, rows: list[int]) -> Values:
        """By block. The skipped trips are taken to return to their sectors as often as the evaluated ones do."""
        requested = sum(self.touched.rows[row].requested for row in rows)
        share = self._kept(rows) / requested if requested else 1.0
        return np.asarray(np.minimum(self.sectors[rows].sum(axis=0) * share, self._range(rows)))

    def _count(self, rows: list[int], found: defaultdict[str, Values]) -> None:
        walks: defaultdict[int | None, list[int]] = defaultdict(list)
        for row in rows:
            walks[self.loop_of[row]].append(row)
        each_walk = [self._distinct(walk) for walk in walks.values()]
        overlap = self._kept(rows) / max(sum(map(self._kept, walks.values())), 1) or 1.0
        in_blocks = np.minimum(np.maximum(sum(each_walk) * overlap, np.max(each_walk, axis=0)), self._range(rows))
        total = fresh = float(in_blocks @ self.weights)
        for walk, distinct in zip(walks.values(), each_walk, strict=True):
            own, requested = float(distinct @ self.weights), self.sectors[walk] @ self.weights
            shares = requested / max(requested.sum(), 1)
            found["block_bytes"][walk] = min(own, fresh) * shares
            found["again_bytes"][walk] = max(own - fresh, 0) * shares
            found["again_after_bytes"][walk] = own / self.weights.sum() / self.stays[walk]
            fresh = max(fresh - own, 0)
        sweeps = self._sweeps(rows)
        footprint = min(total / sweeps, self._extent(rows))
        shares = found["block_bytes"][rows] / max(total, 1)
        found["footprint_bytes"][rows] = footprint * shares
        found["resweep_bytes"][rows] = footprint * (sweeps - 1) * shares
        found["resweep_after_bytes"][rows] = footprint

    def _extent(self, rows: list[int]) -> float:
        low = min(self.touched.rows[row].low.min() for row in rows)
        high = max(self.touched.rows[row].high.max() for row in rows)
        spans = [(start // SECTOR_BYTES, -(-(start + size) // SECTOR_BYTES)) for start, size in self.allocations]
        # One instruction can reach several allocations, and then not what lies between them.
        if all(any(start <= end < stop for start, stop in spans) for end in (low, high - 1)):
            return float(sum(max(min(high, stop) - max(low, start), 0) for start, stop in set(spans)))
        return float(high - low)

    def _sweeps(self, rows: list[int]) -> int:
        """How many rows or layers of the grid touch the very same addresses, as block 0 and its twins tell."""
        bounds = np.array([(self.touched.rows[row].low, self.touched.rows[row].high) for row in rows])
        sweeps = 1
        for axis in (1, 2):
            twins = np.flatnonzero((self.blocks[:, axis] > 0) & ~np.delete(self.blocks, axis, 1).any(axis=1))
            if len(twins) and bounds[:, 1, 0].any() and (bounds[..., twins] == bounds[..., :1]).all():
                sweeps *= self.grid[axis]
        return sweeps

"""How many of a launch's DRAM bytes it needs. Every figure is an upper bound, so re-reads are never overstated."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from math import prod

import numpy as np

from stallwise.analysis.code.addresses import Address, addresses
from stallwise.analysis.code.cfg import flow
from stallwise.analysis.code.cost import Floats
from stallwise.analysis.diagnosis.context import KernelContext, Rows
from stallwise.analysis.findings.calibration import hardware, threshold
from stallwise.schemas.isa import BLOCK_INDICES

Pass = list[int]  # the rows of one walk over an array


@dataclass(eq=False)
class Traffic:
    context: KernelContext

    @cached_property
    def asked(self) -> Floats:
        """The bytes of each global access, had its lanes been adjacent."""
        return self.context.column("ideal_global_sectors") * self.context.traits.sector_bytes

    @cached_property
    def _all_counted(self) -> bool:
        """Bulk copies and textures move bytes that no instruction's sectors show, and SASS can be undecodable."""
        context = self.context
        unsized = (context.accesses("global") | context.accesses("texture")) & (context.access_bytes == 0)
        counted = not context.unknown("ideal_global_sectors")[context.accesses("global")].any()
        return (
            context.has("ideal_global_sectors")
            and counted
            and context.decoded
            and not context.executions[unsized].any()
        )

    @cached_property
    def addresses(self) -> dict[int, Address]:
        found = addresses(self.context.code) if self.context.code and self._all_counted else {}
        return {row: address for row, address in found.items() if self.asked[row]}

    @cached_property
    def _passes(self) -> list[list[Pass]]:
        """For each array. A pass starts where a load or a store returns to an address that one of its kind had."""
        context = self.context
        by_array: defaultdict[object, list[int]] = defaultdict(list)
        for row, address in self.addresses.items():
            by_array[address.array, context.ops[row].kind].append(row)
        return [self._split(rows) for rows in by_array.values()]

    def _split(self, rows: list[int]) -> list[Pass]:
        passes: list[Pass] = [[]]
        seen: dict[int, int] = {}
        for row in rows:
            earlier = seen.get(address := self.addresses[row].first)
            if earlier is not None and self._follows(earlier, row):
                passes.append([])
                seen = {}
            seen[address] = row
            passes[-1].append(row)
        return passes

    def _follows(self, earlier: int, row: int) -> bool:
        """The two arms of a branch can hold the same access, and each thread makes only one."""
        assert self.context.code
        graph = flow(self.context.code)
        return graph.leads_to(graph.block_of[earlier], graph.block_of[row])

    @cached_property
    def _reads_back(self) -> Rows:
        """Passes that load what the thread has just stored."""
        ops, rows = self.context.ops, np.zeros(len(self.context.ops), dtype=bool)
        stores = [(address.first, row) for row, address in self.addresses.items() if ops[row].kind == "store"]
        first_store = dict(reversed(stores))
        for one in (one for passes in self._passes for one in passes if ops[one[0]].kind == "load"):
            stored = first_store.get(self.addresses[one[0]].first, len(ops))
            rows[one] = stored < one[0] and self._follows(stored, one[0])
        return rows

    @cached_property
    def repeated(self) -> Rows:
        """Accesses in a further pass over an array: all passes but the largest."""
        rows = self._reads_back.copy()
        for passes in self._passes:
            fresh = [one for one in passes if not self._reads_back[one[0]]]
            for one in sorted(fresh, key=lambda one: -self.asked[one].sum())[1:]:
                rows[one] = True
        return rows

    @cached_property
    def sharing_blocks(self) -> Floats:
        """How many blocks make each load with the same addresses."""
        grid = [int(size) for size in (self.context.subject.grid or "").split(",") if size.isdecimal()]
        blocks = np.ones(len(self.context.ops))
        for row, address in self.addresses.items():
            if self.context.ops[row].kind == "load":
                sizes = zip(BLOCK_INDICES, grid, strict=False)
                blocks[row] = prod(size for axis, size in sizes if axis not in address.axes)
        return blocks

    @cached_property
    def coalesced_bytes(self) -> float | None:
        """DRAM traffic, less what is caused by local memory or by sectors that the lanes do not use."""
        context, counters, moved = self.context, self.context.counters, self.context.roofline.moved_bytes
        if moved is None:
            return None
        if context.has("ideal_global_sectors"):
            asked: float | None = float(self.asked.sum()) if self._all_counted else None
            wasted = context.column("global_sectors").sum() > context.column("ideal_global_sectors").sum()
        else:
            used = min(counters.load_efficiency_pct or 100, counters.store_efficiency_pct or 100, 100) / 100
            requested = counters.global_bytes or counters.l2_bytes
            asked, wasted = requested and requested * used, used < 1 - threshold.SLIGHT
        return min(moved, asked) if asked and (wasted or counters.local_bytes) else moved

    def _distinct(self, rows: Rows) -> float:
        return float((self.asked / self.sharing_blocks)[rows & ~self.repeated].sum()) if self._all_counted else np.inf

    @cached_property
    def needed_reads(self) -> float | None:
        """Each byte once: no more than was read, than the accesses can reach, or than is allocated."""
        counters = self.context.counters
        if counters.read_bytes is None:
            return counters.distinct_read_bytes
        distinct = self._distinct(self.context.accesses("global", "load", "atomic"))
        return min(counters.read_bytes, distinct, counters.distinct_read_bytes or counters.allocated_bytes or np.inf)

    @cached_property
    def needed_bytes(self) -> float | None:
        counters = self.context.counters
        if self.coalesced_bytes is None or self.needed_reads is None or counters.written_bytes is None:
            return self.coalesced_bytes
        distinct = self._distinct(self.context.accesses("global", "store", "atomic"))
        writes = min(counters.written_bytes, distinct, counters.allocated_bytes or np.inf)
        return min(self.coalesced_bytes, self.needed_reads + writes)

    def loads_per_value(self, loads: Rows) -> float:
        """How often these loads hand each needed byte to a lane."""
        return float(self.context.lane_bytes[loads].sum()) / self.needed_reads if self.needed_reads else 0.0

    def _share(self, part: float | None) -> float:
        moved = self.context.roofline.moved_bytes
        return (part or moved) / moved if moved else 1.0

    @property
    def coalesced_share(self) -> float:
        return self._share(self.coalesced_bytes)

    @property
    def needed_share(self) -> float:
        return self._share(self.needed_bytes)

    @property
    def footprint_known(self) -> bool:
        """The needed bytes account for all that is allocated, so none of them can be a re-read in disguise."""
        if self.context.counters.distinct_read_bytes is not None:
            return True
        allocated = self.context.counters.allocated_bytes
        return bool(allocated and allocated - hardware.RUNTIME_BYTES <= threshold.WASTE * (self.needed_bytes or 0))

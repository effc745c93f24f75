"""One launch as the rules see it: counters, and arrays by instruction that are empty when there is no code."""

from collections import defaultdict
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import get_args

import numpy as np
from numpy.typing import NDArray

from stallwise.analysis.code.blame import blame
from stallwise.analysis.code.cfg import loops
from stallwise.analysis.code.cost import Floats, collected, column
from stallwise.analysis.code.sites import Site, sites
from stallwise.analysis.findings.calibration import hardware, threshold
from stallwise.analysis.launches.selection import Subject, size_of
from stallwise.analysis.roofline.position import NO_OVERRIDES, Overrides, roofline_of
from stallwise.schemas.counters import Counters, StallKind
from stallwise.schemas.isa import Op, OpKind, Space
from stallwise.schemas.profile import Frame

Rows = NDArray[np.bool_]

ARITHMETIC: tuple[OpKind, ...] = ("fp16", "fp32", "fp64")
MEMORY_STALLS: tuple[StallKind, ...] = ("memory", "memory_queue", "drain")
ACCESSES: tuple[OpKind, ...] = ("load", "store", "atomic")


class KernelContext:
    def __init__(self, subject: Subject, source_root: Path | None, overrides: Overrides = NO_OVERRIDES) -> None:
        self.subject = subject
        self.source_root = source_root
        self.device = overrides.device(subject)
        self.traits = subject.device.traits
        self.code = subject.code
        self.counters = subject.counters or Counters()
        self.roofline = roofline_of(subject, overrides)
        self.time_us = subject.counted_us
        self.ops: list[Op] = self.code.ops if self.code else []
        self.sites: list[Site | None] = sites(self.code) if self.code else []
        self.blocks = size_of(subject.grid)
        self.threads = size_of(subject.block)
        self.wave_size = self.device.wave_size or self.traits.wave_size

    def column(self, name: str) -> Floats:
        return column(self.code, name) if self.code else np.zeros(0)

    def has(self, name: str) -> bool:
        return self.code is not None and collected(self.code, name)

    def unknown(self, name: str) -> Rows:
        return self.code.instructions[name].isna().to_numpy() if self.code else np.zeros(0, dtype=bool)

    def rows(self, test: Callable[[Op], bool]) -> Rows:
        return np.fromiter(map(test, self.ops), dtype=bool, count=len(self.ops))

    def of_kind(self, *kinds: OpKind) -> Rows:
        return self.rows(lambda op: op.kind in kinds)

    @cached_property
    def decoded(self) -> bool:
        """A profiler can count instructions that it cannot disassemble."""
        return any(op.opcode for op in self.ops)

    def accesses(self, space: Space, *kinds: OpKind) -> Rows:
        """A generic address counts as whichever memory it was seen to reach, and else as global."""
        generic = self.rows(lambda op: op.space == "generic")
        seen = {"shared": self.column("shared_passes") > 0, "local": self.column("local_sectors") > 0}
        reached = seen.get(space, ~(seen["shared"] | seen["local"]) & (space == "global"))
        return (self.rows(lambda op: op.space == space) | (generic & reached)) & self.of_kind(*kinds or ACCESSES)

    @cached_property
    def executions(self) -> Floats:
        """Where they were not counted, samples that issued are in proportion to them."""
        return self.column("executions" if self.has("executions") else "issued_samples")

    def executed(self, rows: Rows) -> float:
        """The share of all executed instructions."""
        return float(self.executions[rows].sum() / max(self.executions.sum(), 1))

    @cached_property
    def lanes(self) -> Floats:
        """Where they were not counted, all lanes."""
        unknown = self.unknown("active_lanes") & (self.executions > 0) if self.has("active_lanes") else True
        return np.where(unknown, self.wave_size, self.column("active_lanes"))

    @cached_property
    def access_bytes(self) -> Floats:
        return np.array([op.access_bytes or 0 for op in self.ops], dtype=float)

    @cached_property
    def lane_bytes(self) -> Floats:
        """All that each instruction hands to its lanes, or takes from them."""
        return self.executions * self.lanes * self.access_bytes

    @cached_property
    def l1_passes(self) -> Floats:
        """The cycles of L1 and shared memory that each instruction takes."""
        sectors = self.column("global_sectors") + self.column("local_sectors")
        return self.column("shared_passes") + sectors / hardware.SECTORS_PER_LINE

    @cached_property
    def _cost(self) -> float:
        """Zero when the code has no times to speak of."""
        total = float(blame(self.code).blamed.sum()) if self.code else 0.0
        return total if self.has("latency_cycles") or total >= threshold.MIN_SAMPLES else 0.0

    @property
    def timed_by_instruction(self) -> bool:
        return self._cost > 0

    @cached_property
    def blamed(self) -> Floats:
        """The share of wave time that each instruction caused."""
        return blame(self.code).blamed / self._cost if self.code and self._cost else np.zeros(len(self.ops))

    @property
    def blamed_or_run(self) -> Floats:
        """To rank instructions by, also those that no sample fell on."""
        return self.blamed + threshold.TRACE * self.executions / max(self.executions.sum(), 1)

    @cached_property
    def waits(self) -> dict[StallKind, Floats]:
        """The same, by kind of stall."""
        if self.code and self._cost:
            return {kind: times / self._cost for kind, times in blame(self.code).by_kind.items()}
        return {kind: np.zeros(len(self.ops)) for kind in get_args(StallKind)}

    def waiting(self, *kinds: StallKind) -> float:
        """The share of wave time in these stalls, from the instructions or else from counters."""
        if self._cost:
            return float(sum(self.waits[kind].sum() for kind in kinds))
        return sum(self.counters.stalls_pct.get(kind, 0) for kind in kinds) / 100

    @cached_property
    def in_loop(self) -> Rows:
        rows = np.zeros(len(self.ops), dtype=bool)
        for loop in self.loops:
            rows[loop.start : loop.stop] = True
        return rows

    def in_loop_with(self, kind: OpKind) -> Rows:
        rows, wanted = np.zeros(len(self.ops), dtype=bool), self.of_kind(kind) & (self.executions > 0)
        for loop in self.loops:
            rows[loop.start : loop.stop] |= wanted[loop.start : loop.stop].any()
        return rows

    @cached_property
    def loops(self) -> list[range]:
        return loops(self.code) if self.code else []

    def innermost_loop(self, row: int) -> slice | None:
        around = min((loop for loop in self.loops if row in loop), key=len, default=None)
        return None if around is None else slice(around.start, around.stop)

    @cached_property
    def lines(self) -> dict[Frame, list[int]]:
        rows = defaultdict(list)
        for row, site in enumerate(self.sites):
            if site and site.frame.line:
                rows[site.frame].append(row)
        return rows

    def pipe(self, *names: str) -> float:
        """How busy the busiest of these pipes was, from 0 to 1."""
        return max((share for name, share in self.counters.pipes_pct.items() if name in names), default=0) / 100

    @property
    def uses_matrix_units(self) -> bool:
        return max(self.pipe("matrix"), self.executed(self.of_kind("matrix"))) > threshold.TRACE

    @property
    def atomic_load(self) -> float:
        """While warps queue for memory and DRAM has room, the atomics are taken to meet at one address."""
        queues = self.waiting(*MEMORY_STALLS) >= threshold.MOST
        one_address = queues and (self.roofline.bandwidth_pct or 0) / 100 < threshold.BUSY
        return min(self.pipe("atomic") / (hardware.ONE_ADDRESS_ATOMIC_LOAD if one_address else 1), 1.0)

    @property
    def occupancy(self) -> float | None:
        """The share of wave slots in use while a unit has work."""
        if self.counters.occupancy_pct:
            return self.counters.occupancy_pct / 100
        residency = self.subject.trace.residency if self.subject.trace else None
        return residency.mean / residency.slots if residency and residency.slots else None

    @property
    def resident_blocks(self) -> int | None:
        """How many blocks the whole GPU holds at once."""
        if not self.counters.blocks_per_unit or not self.device.units:
            return None
        return self.device.units * min(self.counters.blocks_per_unit.values()) or None

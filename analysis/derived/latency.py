"""How long a wave that has the GPU to itself waits at each instruction."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from stallwise.analysis.code.cfg import loops
from stallwise.analysis.code.cost import Floats
from stallwise.analysis.derived.loads import Loads
from stallwise.analysis.findings.calibration import timing
from stallwise.schemas.counters import StallKind

DOUBLED_DEPTH = 3  # loops that hold more levels than this are walked once


class _Result(NamedTuple):
    ready: float
    row: int


class Latency:
    """Walks the code in address order, and each loop twice: as its first trip, and as all the others."""

    def __init__(self, loads: Loads) -> None:
        launch = self._launch = loads.launch
        self._loads, self._ops = loads, launch.code.ops
        self._runs, self._requests = launch.column("executions").tolist(), loads.requests.tolist()
        self.stalls: defaultdict[StallKind, Floats] = defaultdict(lambda: np.zeros(len(self._ops)))
        self.awaited_at: dict[int, int] = {}  # the row that first needs each row's result
        self._now = self._matrix_free = 0.0
        self._results: dict[str, _Result] = {}
        self._queues: defaultdict[str, list[_Result]] = defaultdict(list)
        self._misses = np.zeros(2)  # of L1 and of L2, among the loads that are under way together
        requested = np.maximum(loads.sectors * loads.sector_bytes, 1)
        unknown = launch.unknown("global_sectors")[:, None]
        self._missing = np.where(unknown, 1, np.stack([loads.l2_bytes, loads.dram_bytes], 1) / requested[:, None])
        self._matrix_cycles = loads.cycles["matrix"] * launch.units * timing.SCHEDULERS / np.maximum(self._runs, 1)
        for row, share in self._walk(range(len(self._ops)), loops(launch.code), 1.0):
            self._issue(row, share)

    def _walk(self, rows: range, inner: list[range], share: float) -> Iterator[tuple[int, float]]:
        """Each row that ran, with the share of its executions that this visit stands for."""
        done, entries = rows.start, self._launch.waves
        for loop in [*inner, range(rows.stop, rows.stop)]:
            if loop.start < done:
                continue
            for row in range(done, loop.start):
                if self._runs[row]:
                    entries = self._runs[row]
                    yield row, share
            nested = [each for each in inner if loop.start < each.start < loop.stop and each.stop <= loop.stop]
            first = min(entries / self._runs[loop.start], 1) if loop and self._runs[loop.start] else 1
            once = first == 1 or any(sum(each.start in other for other in nested) >= DOUBLED_DEPTH for each in nested)
            for part in ((1.0,) if once else (first, 1 - first)) if loop else ():
                yield from self._walk(loop, nested, share * part)
            done = loop.stop

    def _issue(self, row: int, share: float) -> None:
        op, runs = self._ops[row], self._runs[row]
        needed = [result for name in op.reads | op.writes if (result := self._results.pop(name, None))]
        for counter, left in op.waits if op.kind == "wait" else ():
            queue = self._queues[counter]
            needed += queue[: max(len(queue) - left, 0)]
            del queue[: max(len(queue) - left, 0)]
        for result in needed:
            self.awaited_at.setdefault(result.row, row)
        if needed and (last := max(needed)).ready > self._now:
            kind, made = self._ops[last.row].awaited_as, self._requests[last.row]
            self.stalls[kind][row] += (last.ready - self._now) * share * min(runs, made)
            # A row that few waves run hides little of the wait from the others.
            self._now += (last.ready - self._now) * min(runs / made, 1)
            self._results |= dict.fromkeys(self._ops[last.row].writes, last) if runs < made else {}
            self._misses *= kind != "memory"
        if op.kind in ("branch", "call", "return", "barrier"):
            cycles = timing.BARRIER_CYCLES if op.kind == "barrier" else timing.BRANCH_CYCLES
            self.stalls["barrier" if op.kind == "barrier" else "branch"][row] += cycles * share * runs
            self._now += cycles
        self._now += 1
        if self._requests[row]:
            self._start(row)

    def _start(self, row: int) -> None:
        op = self._ops[row]
        result = _Result(self._now + self._cycles(row), row)
        if not op.counters or op.kind != "matrix":  # an asynchronous product is awaited only by its counter
            self._results |= dict.fromkeys(op.writes, result)
        if op.closes:
            result = max([result, *self._queues.pop(op.closes, [])])
        for counter in op.counters if op.kind in ("load", "matrix", "wait") else ():
            self._queues[counter].append(result)

    def _cycles(self, row: int) -> float:
        op, launch = self._ops[row], self._launch
        if op.kind == "matrix":
            self._matrix_free = max(self._matrix_free, self._now) + self._matrix_cycles[row]
            return float(self._matrix_free - self._now + timing.SHORT_LATENCY)
        if op.awaited_as == "memory" and op.kind in ("load", "atomic"):
            self._misses = np.minimum(self._misses + self._missing[row], 1)
            l2, dram = (
                us * launch.clock_mhz for us in (launch.device.traits.cache_trip_us, launch.device.traits.dram_trip_us)
            )
            trip = timing.L1_LATENCY + self._misses @ (l2 - timing.L1_LATENCY, dram - l2)
            return float(trip + self._loads.cycles["l1"][row] * launch.units / self._requests[row])
        if op.kind == "fp64" and not (op.converts or op.special_unit):
            return timing.FP64_LATENCY
        if op.awaited_as == "shared_memory":
            return float(timing.SHORT_LATENCY + self._loads.cycles["l1"][row] * launch.units / self._requests[row])
        return timing.ARITHMETIC_LATENCY - 1

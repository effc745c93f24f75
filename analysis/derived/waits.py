"""The modelled stalls of a derived launch, which add up to the time that its waves spent on the GPU.

Latency comes first. What the duration leaves over is queueing for the busiest units, or else is left unexplained.
"""

from collections import defaultdict
from functools import cached_property

import numpy as np
import pandas as pd

from stallwise.analysis.code.cfg import loops
from stallwise.analysis.code.cost import Floats
from stallwise.analysis.derived.latency import Latency
from stallwise.analysis.derived.loads import Loads
from stallwise.analysis.findings.calibration import fit, timing
from stallwise.analysis.roofline.stop import RAMP_US
from stallwise.schemas.counters import StallKind

Stalls = dict[StallKind, Floats]
_SHARED_BY_THE_GPU = ("dram", "l2", "atomic")


class Waits:
    def __init__(self, loads: Loads) -> None:
        self.loads, self._launch = loads, loads.launch
        self._latency = Latency(loads)
        self._runs = self._launch.column("executions")
        self._rows = len(self._runs)
        self.cycles = 0.0  # for which the launch runs: by its duration, or else as modelled
        self._empty = 0.0  # cycles for which a resident block's room holds no wave
        self._stalls = self._settle()

    @property
    def kinds(self) -> list[StallKind]:
        return list(self._stalls)

    @property
    def stalls(self) -> pd.DataFrame:
        return pd.DataFrame(self._stalls, index=range(self._rows))

    @property
    def occupancy_pct(self) -> float | None:
        launch, held = self._launch, self._held(self._stalls)
        share = launch.resident * launch.waves / launch.blocks / launch.holds.waves
        return (
            100 * share * held / (held + self._empty) if launch.is_known and launch.counters.most_instructions else None
        )

    def _held(self, stalls: Stalls) -> float:
        return float(sum(each.sum() for each in stalls.values()) + self._runs.sum())

    @cached_property
    def _next_barrier(self) -> Floats:
        """The row of the barrier that waves reach next, or -1 if they only leave."""
        barriers = np.flatnonzero([op.kind == "barrier" for op in self._launch.code.ops] * self._runs)
        found = np.append(barriers, -1)[np.searchsorted(barriers, np.arange(self._rows))]
        for loop in loops(self._launch.code):
            if len(inside := barriers[(barriers >= loop.start) & (barriers < loop.stop)]):
                found[inside[-1] + 1 : loop.stop] = inside[0]
        return found

    def _with_stragglers(self, stalls: Stalls) -> tuple[Stalls, float]:
        """A block's other waves wait for its busiest at the next barrier, or leave their slots empty."""
        requests, own = self.loads.requests, sum(each for kind, each in stalls.items() if kind != "barrier")
        fewer = np.maximum(self._launch.column("slowest_requests") / np.maximum(requests, 1) - 1, 0)
        lag = (own + requests) * fewer + timing.LATE_WAVE * stalls.get("memory", 0) * (
            self._launch.waves > self._launch.blocks
        )
        ends = self._next_barrier.astype(np.int64)
        at_barriers = np.bincount(ends[ends >= 0], lag[ends >= 0], self._rows)
        barrier: Floats = stalls.get("barrier", 0.0) + at_barriers.astype(float)
        return {**stalls, "barrier": barrier}, float(lag[ends < 0].sum())

    def _queue_for(self, unit: str) -> Stalls:
        """Where waves are held while a unit is full."""
        cycles, found = self.loads.cycles[unit], defaultdict[StallKind, Floats](lambda: np.zeros(self._rows))
        for row in np.flatnonzero(cycles).tolist():
            op, user = self._launch.code.ops[row], self._latency.awaited_at.get(row)
            if unit in ("dram", "l2") and op.kind == "load" and user is not None:
                found["memory"][user] += cycles[row]
            elif unit == "issue" or (op.space is None and op.kind != "shuffle"):
                found["not_selected" if unit == "issue" else "pipe_busy"][row] += cycles[row]
            else:
                found["memory_queue" if op.awaited_as == "memory" else "shared_queue"][row] += cycles[row]
        return {kind: each / cycles.sum() for kind, each in found.items()}

    def _unexplained(self) -> Stalls:
        """It goes to what is unknown, and else to the latency that was modelled."""
        launch = self._launch
        ops, uncounted = launch.code.ops, launch.unknown("executions")
        unplaced = launch.unknown("global_sectors") | launch.unknown("shared_passes") | launch.unknown("local_sectors")
        weights = self._runs * unplaced * [launch.device.traits.wave_size if op.kind == "atomic" else 1 for op in ops]
        if uncounted.any():
            most = launch.counters.most_instructions
            each = 1.0 if most is None else (most - self._runs.sum()) / uncounted.sum()
            weights = weights * (most is not None) + np.where(uncounted, each, 0)
        if weights.any():
            return {"other": weights / weights.sum()}
        own: Stalls = {kind: each for kind, each in self._latency.stalls.items() if kind != "barrier"}
        own["other"] = self._runs
        return {kind: each / sum(each.sum() for each in own.values()) for kind, each in own.items()}

    def _settle(self) -> Stalls:
        launch, alone = self._launch, dict(self._latency.stalls)
        slots = launch.units * launch.busy_units * launch.resident * launch.waves / launch.blocks
        stalls, empty = self._with_stragglers(alone)
        gaps = timing.BLOCK_GAP_CYCLES * launch.waves * (launch.blocks > launch.units * launch.room)
        least = (self._held(stalls) + empty + gaps) / slots
        busy = {
            unit: rows.sum() / (1 if unit in _SHARED_BY_THE_GPU else launch.busy_units)
            for unit, rows in self.loads.cycles.items()
            if rows.any()
        }
        starts = launch.blocks * (launch.device.traits.block_start_cycles or 0) / launch.units
        if launch.time_us and launch.is_known:
            cycles = max(launch.time_us - RAMP_US, fit.LEAST_RUNNING * launch.time_us) * launch.clock_mhz
        else:
            cycles = float(np.linalg.norm([max(*busy.values(), starts), least], fit.OVERLAP))
        self.cycles = cycles
        if least > cycles:  # the caches are warmer than was assumed
            kept = max(1 - (least - cycles) * slots / max(np.sum(alone.get("memory", 0)), 1), fit.UNQUEUED_KEEPS)
            stalls, empty = self._with_stragglers(alone | {"memory": alone.get("memory", np.zeros(self._rows)) * kept})
            self._empty = empty + gaps
            return stalls

        def pull(load: float) -> float:
            return float(min(load, 1) ** timing.QUEUE_SHARPNESS)

        parts = [(pull(each / cycles), self._queue_for(unit)) for unit, each in busy.items()]
        parts.append((pull(fit.QUEUES_FORM), self._unexplained()))
        queued: defaultdict[StallKind, Floats] = defaultdict(lambda: np.zeros(self._rows))
        for weight, part in parts:
            for kind, each in part.items():
                queued[kind] += weight * each

        def with_queues(scale: float) -> tuple[Stalls, float]:
            found, empty = self._with_stragglers(
                {kind: alone.get(kind, 0) + scale * queued[kind] for kind in alone | queued}
            )
            return found, empty + gaps + scale * pull(starts / cycles)

        probe, probe_empty = with_queues(cycles * slots)
        growth = (self._held(probe) + probe_empty - least * slots) / (cycles * slots)
        stalls, self._empty = with_queues((cycles - least) * slots / growth)
        return dict(sorted(stalls.items()))

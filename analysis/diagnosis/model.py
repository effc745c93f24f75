"""How long a launch would take with some of its waste removed.

Time is held up by the busiest unit (its load) and by the waves' own waiting (their latency). Both are
fractions of today's time. A fix scales parts of each, and whichever is left greater is the next limit.
"""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from stallwise.analysis.code.cost import Floats
from stallwise.analysis.diagnosis.context import ACCESSES, KernelContext, Rows
from stallwise.analysis.diagnosis.dataflow import memory_round_trips
from stallwise.analysis.diagnosis.traffic import Traffic
from stallwise.analysis.findings.calibration import fit, hardware, threshold
from stallwise.analysis.roofline.position import OVER_PEAK_PCT
from stallwise.analysis.roofline.stop import ATTAINABLE_BANDWIDTH, RAMP_US
from stallwise.schemas.counters import StallKind
from stallwise.schemas.isa import OpKind

_PIPE_KINDS: dict[str, tuple[OpKind, ...]] = {
    "fp32": ("fp32",),
    "fp64": ("fp64",),
    "fp16": ("fp16", "convert"),
    "integer": ("integer", "move", "convert"),
    "special": ("special", "convert", "fp64"),
    "matrix": ("matrix",),
    "load_store": (*ACCESSES, "shuffle"),
    "atomic": ("atomic",),
    "vector": ("fp16", "fp32", "fp64", "integer", "convert", "special", "move"),
}
_SHARED_BY_THE_GPU = ("dram", "l2", "atomic", "block_starts")
# Stalls that end once no unit is full. Waits for memory and at barriers shrink; the others are latency at any load.
_QUEUES: tuple[StallKind, ...] = ("not_selected", "pipe_busy", "memory_queue", "shared_queue", "drain")


@dataclass
class FixEffect:
    """What a fix changes. Every factor is new over old."""

    work: Floats | float = 1.0  # executions, by instruction; their waits go with them
    waits: dict[StallKind, Floats | float] = field(default_factory=dict)
    loads: dict[str, float] = field(default_factory=dict)  # in place of what `work` would make of a unit's load
    waves: float = 1.0  # resident on the whole GPU
    units: float = 1.0  # at work
    queueing: float = 0.0  # how far today's waits are queues that the fault builds, where no load shows it
    least_us: float = 0.0

    def __and__(self, other: "FixEffect") -> "FixEffect":
        """Both fixes. Where they remove the same thing, it is removed once."""
        return FixEffect(
            work=np.minimum(self.work, other.work),
            waits={
                kind: np.minimum(self.waits.get(kind, np.inf), other.waits.get(kind, np.inf))
                for kind in self.waits | other.waits
            },
            loads={unit: min(self.loads.get(unit, 1), other.loads.get(unit, 1)) for unit in self.loads | other.loads},
            waves=max(self.waves, other.waves),
            units=max(self.units, other.units),
            queueing=max(self.queueing, other.queueing),
            least_us=max(self.least_us, other.least_us),
        )


class Model:
    def __init__(self, context: KernelContext) -> None:
        self._context = context
        self.traffic = Traffic(context)

    @cached_property
    def loads(self) -> dict[str, float]:
        """How busy each unit is while the kernel runs, from 0 to 1. Empty when that is unknown."""
        context, counters, time = self._context, self._context.counters, self._context.time_us
        dram = self._dram_pct
        if not time or dram is None or (counters.sm_throughput_pct is None and not counters.pipes_pct):
            return {}
        shares = {
            "dram": dram / ATTAINABLE_BANDWIDTH,
            "l2": counters.l2_throughput_pct,
            "l1": counters.l1_throughput_pct,
            "issue": counters.issue_pct if counters.pipes_pct else counters.sm_throughput_pct,
            **{str(pipe): share for pipe, share in counters.pipes_pct.items()},
        }
        if "atomic" in shares:
            shares["atomic"] = 100 * context.atomic_load
        if (
            (start_cycles := context.traits.block_start_cycles)
            and context.blocks
            and context.device.units
            and (clock := context.device.max_clock_mhz if counters.derived else counters.clock_mhz)
        ):
            shares["block_starts"] = 100 * context.blocks * start_cycles / (context.device.units * clock * time)
        return {unit: min(share / 100 / self._running, 1.0) for unit, share in shares.items() if share is not None}

    @property
    def _dram_pct(self) -> float | None:
        roofline, least = self._context.roofline, self._context.counters.least_dram_bytes
        if least is None or not (roofline.time_us and roofline.peak_gbps):
            return roofline.bandwidth_pct
        pct = 100 * least / roofline.time_us / roofline.peak_gbps / 1e3
        # More than DRAM can deliver has come from a warm L2.
        return pct / hardware.L2_OVER_DRAM if pct > OVER_PEAK_PCT else pct

    @property
    def _running(self) -> float:
        return max(1 - RAMP_US / self._context.time_us, fit.LEAST_RUNNING) if self._context.time_us else 1.0

    @property
    def busy_units(self) -> float:
        """The share of the units that have work, leaving the launch's start and end aside."""
        measured, time = self._context.counters.gpu_utilization_pct, self._context.time_us
        if measured and self._context.counters.derived:
            return measured / 100
        if measured and time:
            return min(measured / 100 / max(1 - fit.IDLE_AT_THE_ENDS_US / time, fit.LEAST_RUNNING), 1.0)
        blocks, units = self._context.blocks, self._context.device.units
        return min(blocks / units, 1.0) if blocks and units else 1.0

    @cached_property
    def fullest(self) -> float:
        """The load of the busiest unit, counting only the SMs that have work."""
        local = [
            load if unit in _SHARED_BY_THE_GPU else load / self.busy_units
            for unit, load in self.loads.items()
            if unit != "block_starts"
        ]
        return max(local, default=0)

    @property
    def congestion(self) -> float:
        """From 0, where waves wait for latency alone, to 1, where they queue for a full unit."""
        return float(np.clip((self.fullest - fit.QUEUES_FORM) / (fit.QUEUES_FULL - fit.QUEUES_FORM), 0, 1))

    @property
    def fill(self) -> float:
        """The share of the whole GPU's wave slots that is in use."""
        return (self._context.occupancy or 1) * self.busy_units

    @cached_property
    def round_trips(self) -> float:
        return memory_round_trips(self._context)

    @cached_property
    def _memory_latency(self) -> float:
        """By Little's law, the part of the time that global loads would take if they met no queue."""
        context, counters, device = self._context, self._context.counters, self._context.device
        if not (context.has("executions") and context.time_us and device.units and device.max_waves_per_unit):
            return fit.UNQUEUED_KEEPS * context.waiting("memory")
        resident = device.units * self.busy_units * device.max_waves_per_unit * (context.occupancy or 1)
        return self.round_trips * self.trip_us(counters.read_bytes) / resident / context.time_us

    def trip_us(self, dram_bytes: float | None) -> float:
        """Of a global load that meets no queue, if DRAM serves this much of what the loads ask for."""
        context, traits = self._context, self._context.traits
        is_load = context.accesses("global", "load")
        asked = float(self.traffic.asked[is_load].sum() or context.lane_bytes[is_load].sum())
        from_dram = min((dram_bytes or 0) / asked, 1.0) if asked else 1.0
        return traits.cache_trip_us + (traits.dram_trip_us - traits.cache_trip_us) * from_dram

    def _scaled(self, by_row: Floats, factor: Floats | float) -> float:
        """A factor averaged over instructions."""
        if isinstance(factor, float | int):
            return float(factor)
        return (
            float(by_row @ factor / by_row.sum())
            if by_row.sum()
            else self._scaled(self._context.executions + 1, factor)
        )

    def _latency(self, effect: FixEffect) -> float:
        context = self._context
        if not context.timed_by_instruction and not context.counters.stalls_pct:
            today = max(1 - max(self.loads.values()) ** fit.OVERLAP, 0) ** (1 / fit.OVERLAP)
            return float(today) * self._overall(effect)
        congestion = max(self.congestion, effect.queueing)
        memory = context.waiting("memory")
        # Reading a thread's index shares the queue of shared memory, and is all but free without it.
        shared_left = np.where(context.of_kind("move"), 0.0, fit.UNQUEUED_KEEPS) if context.code else fit.UNQUEUED_KEEPS
        # At a barrier, the wait for other waves' arithmetic is as long at any load.
        by_row = np.where(context.of_kind(*ACCESSES), fit.UNQUEUED_KEEPS, 1.0)
        barrier_left = by_row if context.timed_by_instruction else fit.UNQUEUED_KEEPS
        left = {
            **dict.fromkeys(_QUEUES, 0.0),
            "barrier": self._scaled(context.waits["barrier"], barrier_left),
            "memory": min(self._memory_latency / memory, 1.0) if memory else 1.0,
            "shared_memory": self._scaled(context.waits["shared_memory"], shared_left),
        }
        issuing = max(1 - context.waiting(*context.waits), 0)
        total = issuing * self._scaled(context.executions, effect.work)
        for kind, by_row in context.waits.items():
            kept = self._scaled(by_row, effect.work * effect.waits.get(kind, 1.0))
            total += context.waiting(kind) * kept * (1 - congestion * (1 - left.get(kind, 1.0)))
        return total

    def _overall(self, effect: FixEffect) -> float:
        """Without stall reasons, latency is taken to shrink with the work, the loads, and a queue that is removed."""
        kept = self._scaled(self._context.executions, effect.work * effect.waits.get("memory", 1.0))
        return kept * (1 - (1 - fit.UNQUEUED_KEEPS) * effect.queueing)

    def _load_factor(self, unit: str, effect: FixEffect) -> float:
        context = self._context
        if unit in effect.loads:
            return effect.loads[unit]
        if unit in ("dram", "l2", "block_starts"):
            return 1.0
        if unit == "l1":
            return self._scaled(context.l1_passes, effect.work) if context.l1_passes.any() else 1.0
        # Pipes also take some instructions of other kinds, such as integer multiplies on the FP32 pipe.
        own: Rows = (
            context.of_kind(*_PIPE_KINDS[unit]) if unit in _PIPE_KINDS else np.ones(len(context.ops), dtype=bool)
        )
        others = 0 if unit == "atomic" else threshold.SLIGHT
        return self._scaled(context.executions * np.where(own, 1, others), effect.work)

    def loads_after(self, effect: FixEffect) -> dict[str, float]:
        return {
            unit: load * self._load_factor(unit, effect) / (1 if unit in _SHARED_BY_THE_GPU else effect.units)
            for unit, load in self.loads.items()
        }

    def _time(self, effect: FixEffect) -> float:
        latency = self._latency(effect) / effect.units / (effect.waves / effect.units) ** fit.LATENCY_GROWTH
        return float(np.linalg.norm([max(self.loads_after(effect).values()), latency], fit.OVERLAP))

    def speedup(self, effect: FixEffect) -> float | None:
        """None where the capture supports no estimate."""
        time = self._context.time_us
        if not self.loads or not time or not (today := self._time(FixEffect())):
            return None
        left = max(self._time(effect) / today, *self.loads_after(effect).values())
        return max(time / max(time * (1 - self._running * (1 - left)), effect.least_us), 1.0)

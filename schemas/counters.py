"""Whole-launch figures in vendor-neutral names and units. None means not collected."""

from typing import Literal

from pydantic import BaseModel, ConfigDict

from stallwise.schemas.vendors import TRAITS, Traits, Vendor

Counts = Literal["measured", "derived"]
DataType = Literal["fp64", "fp32", "tf32", "fp16", "bf16", "fp8", "fp4", "int8", "int4"]
OccupancyLimiter = Literal["registers", "shared_memory", "block_size", "block_slots", "barriers"]
Pipe = Literal["fp32", "fp64", "fp16", "integer", "special", "matrix", "load_store", "atomic", "vector", "scalar"]
StallKind = Literal[
    "memory",  # awaiting a result from global, local or texture memory
    "shared_memory",  # awaiting shared memory (LDS), scalar loads or another short variable-latency unit
    "memory_queue",  # the path to global or local memory accepts no more
    "shared_queue",  # the path to shared memory and the special-function unit accepts no more
    "pipe_busy",
    "dependency",  # a fixed wait for an earlier arithmetic result
    "matrix",  # awaiting asynchronous matrix instructions
    "barrier",
    "fence",
    "branch",
    "instruction_fetch",
    "constant_miss",
    "not_selected",  # ready, but another wave was issued
    "drain",  # finished, with stores or atomics still under way
    "sleep",
    "other",
]


class FiniteModel(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, extra="forbid")


class Device(FiniteModel):
    """A GPU. A unit is an SM or a CU; a wave is a warp or a wavefront."""

    vendor: Vendor
    """Who made the GPU or the profiler."""
    name: str | None = None
    """The product's name."""
    device_id: int | None = None
    """The PCI device id, which tells the product where the name does not."""
    arch: str | None = None
    """The architecture, such as `sm_90` or `gfx942`."""
    units: int | None = None
    """SMs or CUs."""
    schedulers_per_unit: int | None = None
    """SM sub-partitions, or SIMDs, in each."""
    wave_size: int | None = None
    """Lanes in a warp or wavefront."""
    max_waves_per_unit: int | None = None
    """Warp slots in each SM or CU."""
    shared_bytes_per_unit: int | None = None
    """Shared memory (LDS) in each."""
    l2_bytes: int | None = None
    """The size of the L2 cache."""
    dies: int | None = None
    """Compute dies."""
    max_clock_mhz: float | None = None
    """The highest shader clock."""
    peak_gbps: float | None = None
    """The DRAM peak, only where the capture itself gives it."""

    @property
    def traits(self) -> Traits:
        return TRAITS[self.vendor]


class Work(FiniteModel):
    """Operations of one data type on one kind of unit. A fused multiply-add is two."""

    unit: Literal["vector", "matrix"]
    dtype: DataType
    operations: float
    peak_tflops: float | None = None  # dense, from the capture, at Counters.clock_mhz


class Counters(FiniteModel):
    """What was counted over one launch. A percentage is of the peak over the whole launch."""

    derived: bool = False  # not counted: worked out from the binary and its arguments, with modelled loads
    underived: list[str] = []  # what could not be worked out, with its place; loads are then the least they can be
    # Where a derived launch has no duration: a modelled one, and the figures that go with it. Only to find causes by.
    if_timed: "tuple[float, Counters] | None" = None
    clock_mhz: float | None = None
    peak_gbps: float | None = None  # at this launch's memory clock, where that was measured

    registers_per_thread: int | None = None
    scalar_registers: int | None = None
    shared_bytes_per_block: int | None = None
    scratch_bytes_per_thread: int | None = None
    blocks_per_unit: dict[OccupancyLimiter, int] = {}  # how many blocks each resource would let reside
    occupancy_limit_pct: float | None = None
    occupancy_pct: float | None = None  # of the wave slots, while a unit has work

    gpu_utilization_pct: float | None = None  # the share of the launch for which the average unit has work
    sm_throughput_pct: float | None = None
    dram_throughput_pct: float | None = None
    l2_throughput_pct: float | None = None
    l1_throughput_pct: float | None = None
    issue_pct: float | None = None
    pipes_pct: dict[Pipe, float] = {}

    read_bytes: float | None = None  # at DRAM
    written_bytes: float | None = None
    dram_bytes: float | None = None  # both together, for captures that do not tell them apart
    least_dram_bytes: float | None = None  # where some accesses are unknown, those of the others
    distinct_read_bytes: float | None = None  # each sector that the launch reads, once
    allocated_bytes: float | None = None  # all the memory that the launch could reach
    l2_bytes: float | None = None
    l1_bytes: float | None = None
    l2_hit_rate_pct: float | None = None
    load_efficiency_pct: float | None = None  # bytes that lanes use, of the bytes that global loads move
    store_efficiency_pct: float | None = None
    global_bytes: float | None = None  # moved by global loads and stores, and by local ones, at L1
    local_bytes: float | None = None
    shared_passes: float | None = None  # cycles of the shared memory (LDS) banks, conflicts included
    shared_conflict_passes: float | None = None

    work: list[Work] | None = None  # empty: counted, and there was none
    waves: float | None = None
    instructions: float | None = None  # per wave, not per lane
    most_instructions: float | None = None  # of a derived launch, if no loop depends on data
    active_lanes: float | None = None  # per instruction
    stalls_pct: dict[StallKind, float] = {}  # shares of wave time

    raw: dict[str, float | str] = {}  # by the vendor's names; to be quoted, never reasoned from
    doubt: str | None = None  # why these counts and the launch's duration cannot both be true
    suspect_zeros: list[str] = []  # names in `raw` that read 0 though the launch did such work; no figure uses them
    notes: list[str] = []  # caveats on these figures, shown with any answer that uses them

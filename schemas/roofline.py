"""Replies about how far a kernel is from the hardware's limits."""

from typing import Literal

from stallwise.schemas.counters import DataType, OccupancyLimiter, Pipe
from stallwise.schemas.program import Arithmetic
from stallwise.schemas.reply import Counted, PlottedReply, Reply, Row, omit_if_empty

Bottleneck = Literal["compute", "memory", "latency"]
WorkType = Literal[DataType, "mixed"]
# A pipe; a level of the memory system; instruction issue; or the SM as a whole, where its parts were not counted.
Limiter = Pipe | Literal["dram", "l2", "l1", "issue", "sm"]


class Metrics(Counted):
    """One launch. The first ten keys are always there; the others only where they were collected."""

    kernel: str
    """The kernel's short name, which `kernel_filter` takes."""
    gpu: str | None = None
    """The GPU's name, or else its architecture."""
    latency_us: float | None = None
    """The launch's duration, as the program ran it."""
    tflops: float | None = None
    """The rate of operations."""
    gbps: float | None = None
    """The rate of bytes."""
    occupancy_pct: float | None = None
    """Warp slots in use, while an SM or CU has work."""
    sm_throughput_pct: float | None = None
    """How busy the busiest part of the SM or CU is."""
    dram_throughput_pct: float | None = None
    """DRAM's traffic, of its peak."""
    bottleneck: Bottleneck | None = None
    """The side that is full, or `latency` where neither is."""
    roofline_pct: float | None = None
    """The share of the nearer roof."""
    limiter: Limiter | None = omit_if_empty()
    """The part of the GPU that is full, if one is."""
    limiter_pct: float | None = omit_if_empty()
    """How full it is."""
    counted_us: float | None = omit_if_empty()
    """The time that the rates are over, where it is not `latency_us`."""
    dtype: WorkType | None = omit_if_empty()
    """The data type of the work and of `peak_tflops`; `mixed` for several types or units."""
    arithmetic_intensity: float | None = omit_if_empty()
    """Operations per byte moved."""
    peak_tflops: float | None = omit_if_empty()
    """The dense compute peak."""
    peak_gbps: float | None = omit_if_empty()
    """The DRAM peak."""
    memcpy_gbps: float | None = omit_if_empty()
    """The rate of a measured copy of the same size."""
    l1_throughput_pct: float | None = omit_if_empty()
    """The traffic of L1 and shared memory, of its peak."""
    l2_throughput_pct: float | None = omit_if_empty()
    """L2's traffic, of its peak."""
    l2_hit_rate_pct: float | None = omit_if_empty()
    """Requests to L2 that hit."""
    load_efficiency_pct: float | None = omit_if_empty()
    """The bytes that lanes use, of those that global loads move."""
    gpu_utilization_pct: float | None = omit_if_empty()
    """The share of the launch for which the average SM or CU has work."""
    matrix_utilization_pct: float | None = omit_if_empty()
    """How busy the tensor or matrix cores are."""
    occupancy_limit_pct: float | None = omit_if_empty()
    """The occupancy that the kernel's resources allow."""
    occupancy_limiter: OccupancyLimiter | None = omit_if_empty()
    """The resource that sets that limit."""
    registers_per_thread: int | None = omit_if_empty()
    """Vector registers allocated to each thread."""
    shared_bytes_per_block: int | None = omit_if_empty()
    """Shared memory (LDS) allocated to each block."""
    grid: str | None = omit_if_empty()
    """Blocks, as `x,y,z`."""
    block: str | None = omit_if_empty()
    """Threads per block, as `x,y,z`."""


class WorkRow(Row):
    unit: Literal["vector", "matrix"]
    """Ordinary arithmetic pipes, or tensor and matrix cores."""
    dtype: DataType
    """The data type."""
    flops: float
    """Operations. A fused multiply-add is two."""
    peak_tflops: float | None = None
    """The dense compute peak."""
    peak_pct: float | None = None
    """The share of that peak."""


class CacheTraffic(Row):
    level: Literal["l2", "l1"]
    """The cache."""
    moved_bytes: float
    """Bytes read plus written."""
    gbps: float | None = None
    """The rate of bytes."""
    arithmetic_intensity: float | None = None
    """Operations per byte moved."""


class RooflinePoint(Row):
    """Where some work done in some time stands under the two roofs. Bytes are those at DRAM."""

    time_us: float | None = None
    """The time that the rates are over."""
    dtype: WorkType | None = None
    """The data type of the work and of `peak_tflops`; `mixed` for several types or units."""
    flops: float | None = None
    """Operations. A fused multiply-add is two."""
    moved_bytes: float | None = None
    """Bytes read plus written."""
    tflops: float | None = None
    """The rate of operations."""
    gbps: float | None = None
    """The rate of bytes."""
    arithmetic_intensity: float | None = None
    """Operations per byte moved."""
    peak_tflops: float | None = None
    """The dense compute peak."""
    peak_gbps: float | None = None
    """The DRAM peak."""
    ridge_intensity: float | None = None
    """The intensity at which the two roofs meet."""
    least_time_us: float | None = None
    """The time for the same operations and bytes on the nearer roof."""
    compute_pct: float | None = None
    """The share of the compute peak."""
    bandwidth_pct: float | None = None
    """The share of the DRAM peak."""
    roofline_pct: float | None = None
    """The share of the nearer roof."""
    bottleneck: Bottleneck | None = None
    """The side that is full, or `latency` where neither is."""
    peak_basis: str | None = None
    """Where the compute peak comes from, and the clock that it assumes."""


class Roofline(RooflinePoint):
    main_dtype: DataType | None = omit_if_empty()
    """In mixed work, the type that needs most time."""
    gpu: str | None = None
    """The GPU's name, or else its architecture."""
    read_bytes: float | None = None
    """Bytes read from DRAM."""
    written_bytes: float | None = None
    """Bytes written to DRAM. Writes still in L2 at the end are not counted."""
    limiter: Limiter | None = None
    """The part of the GPU that is full, if one is."""
    limiter_pct: float | None = None
    """How full it is."""
    memcpy_gbps: float | None = None
    """The rate of a measured copy of the same size."""
    memcpy_pct: float | None = None
    """`gbps` as a share of that copy."""
    work: list[WorkRow] | None = omit_if_empty()
    """The operations by unit and data type."""
    caches: list[CacheTraffic] | None = omit_if_empty()
    """The traffic at L2 and L1."""
    warnings: list[str] = []
    """What limits the trust in this reply, with remedies."""


class AlgorithmRoofline(RooflinePoint):
    """What the algorithm needs, by the user's expressions, beside what the hardware did."""

    flops_done_per_needed: float | None = None
    """Counted operations over those of `flops_expr`."""
    bytes_moved_per_needed: float | None = None
    """Counted bytes over those of `bytes_expr`."""


class RooflineReply(Arithmetic, Roofline, Counted, PlottedReply):
    launch: int | None = omit_if_empty()
    """The launch's index, which the argument `launch` takes."""
    algorithm: AlgorithmRoofline | None = omit_if_empty()
    """The roofline of the expressions, beside the counted one."""


class ReportReply(Counted, Reply):
    files: list[str] = []
    """The paths that were written."""
    metrics: Metrics | None = None
    """The figures of one launch."""

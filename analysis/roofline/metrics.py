"""The figures of one launch that are worth a first look."""

from stallwise.analysis.launches.selection import Subject
from stallwise.analysis.roofline import peaks
from stallwise.analysis.roofline.position import roofline_of
from stallwise.schemas.counters import Counters, OccupancyLimiter
from stallwise.schemas.roofline import Metrics, Roofline

_FROM_ROOFLINE = {
    "gpu", "tflops", "gbps", "bottleneck", "roofline_pct", "limiter", "limiter_pct", "dtype", "arithmetic_intensity",
    "peak_tflops", "peak_gbps", "memcpy_gbps",
}  # fmt: skip
_FROM_COUNTERS = {
    "occupancy_pct", "sm_throughput_pct", "l1_throughput_pct", "l2_throughput_pct", "l2_hit_rate_pct",
    "load_efficiency_pct", "gpu_utilization_pct", "occupancy_limit_pct", "registers_per_thread",
    "shared_bytes_per_block",
}  # fmt: skip


def occupancy_limiter(counters: Counters) -> OccupancyLimiter | None:
    """The resource that lets the fewest blocks reside, or None when all wave slots can be filled."""
    if not counters.blocks_per_unit or (counters.occupancy_limit_pct or 0) >= 100:
        return None
    limits = dict(counters.blocks_per_unit)
    if counters.shared_bytes_per_block == 0 and len(limits) > 1:  # the driver's own reserve is not the user's to cut
        limits.pop("shared_memory", None)
    return min(limits, key=limits.__getitem__)


def metrics_of(subject: Subject, roofline: Roofline | None = None) -> Metrics:
    """The caveats on these figures are the roofline's `warnings`."""
    roofline = roofline or roofline_of(subject)
    counters = subject.counters or Counters()
    stated_dram_pct, stated_gbps = counters.dram_throughput_pct, subject.device.peak_gbps
    if stated_gbps and not counters.peak_gbps and peaks.peak_gbps(subject.device) != stated_gbps:
        stated_dram_pct = None  # a partition's traffic over the whole GPU's peak
    return Metrics(
        kernel=subject.name,
        counts=subject.counts,
        latency_us=subject.duration_us or subject.counted_us,
        counted_us=subject.counted_us if subject.duration_us not in (None, subject.counted_us) else None,
        dram_throughput_pct=roofline.bandwidth_pct if stated_dram_pct is None else stated_dram_pct,
        matrix_utilization_pct=counters.pipes_pct.get("matrix"),
        occupancy_limiter=occupancy_limiter(counters),
        grid=subject.grid,
        block=subject.block,
        **roofline.model_dump(include=_FROM_ROOFLINE),
        **counters.model_dump(include=_FROM_COUNTERS),
    )

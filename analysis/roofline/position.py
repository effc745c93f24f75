"""How far a launch is from the compute and memory roofs, and which unit holds it back."""

from dataclasses import dataclass
from typing import Any, Literal

from stallwise.analysis.launches.selection import Subject
from stallwise.analysis.roofline import peaks
from stallwise.analysis.roofline.products import identified
from stallwise.schemas.counters import Counters, DataType, Device, Work
from stallwise.schemas.roofline import Bottleneck, CacheTraffic, Limiter, Roofline, RooflinePoint, WorkRow, WorkType
from stallwise.schemas.units import known, ratio
from stallwise.schemas.vendors import Traits

NEAR_ROOF_PCT = 60.0
FULL_UNIT_PCT = 70.0  # a cache or the issue stage passes 60% while it merely serves a kernel that waits
TIE_POINTS = 15.0  # units that pass the same work along are about equally busy
OVER_PEAK_PCT = 103.0  # counters from separate passes can pass 100 slightly
DURATION_GAP = 1.2
MIXED_SHARE = 0.05

MEMORY_UNITS: set[Limiter] = {"dram", "l2", "l1", "load_store", "atomic"}
ARITHMETIC_PIPES: set[Limiter] = {"matrix", "fp64", "fp32", "fp16"}
_DERIVED = "This GPU has no rating here, so its compute peak is derived from its own units and clock."
_UNIT_NAMES: dict[Limiter, str] = {
    "dram": "DRAM",
    "l2": "the L2 cache",
    "l1": "L1 and $shared_memory",
    "load_store": "the load/store pipe",
    "atomic": "the atomic unit",
    "matrix": "the $tensor_cores",
    "fp64": "the FP64 pipe",
    "fp32": "the FP32 pipe",
    "fp16": "the FP16 pipe",
    "integer": "the integer pipe",
    "special": "the special-function and conversion pipe",
    "vector": "the $vector_units",
    "scalar": "the scalar unit",
    "issue": "instruction issue",
    "sm": "the $SM",
}


@dataclass(frozen=True)
class Overrides:
    """What the user says, which overrides the capture and the ratings."""

    dtype: DataType | None = None
    peak_tflops: float | None = None
    peak_gbps: float | None = None
    gpu_model: str | None = None

    def device(self, subject: Subject) -> Device:
        return identified(subject.device, self.gpu_model) if self.gpu_model else subject.device


NO_OVERRIDES = Overrides()


def unit_name(limiter: Limiter, traits: Traits) -> str:
    return traits.say(_UNIT_NAMES[limiter])


def rates(
    flops: float | None, moved: float | None, time_us: float | None, peak_tflops: float | None, peak_gbps: float | None
) -> dict[str, Any]:
    """The fields of a RooflinePoint that follow from plain division."""
    tflops, gbps = ratio(flops, time_us, 1e-6), ratio(moved, time_us, 1e-3)
    on_roofs = [0.0 if flops == 0 else ratio(flops, peak_tflops, 1e-6), ratio(moved, peak_gbps, 1e-3)]
    return {
        "least_time_us": None if None in on_roofs else max(time or 0 for time in on_roofs),
        "time_us": time_us,
        "flops": flops,
        "moved_bytes": moved,
        "tflops": tflops,
        "gbps": gbps,
        "arithmetic_intensity": ratio(flops, moved),
        "peak_tflops": peak_tflops,
        "peak_gbps": peak_gbps,
        "ridge_intensity": ratio(peak_tflops, peak_gbps, 1e3),
        "compute_pct": 0.0 if flops == 0 else ratio(tflops, peak_tflops, 100),
        "bandwidth_pct": ratio(gbps, peak_gbps, 100),
    }


def moved_bytes(counters: Counters) -> float | None:
    """Read plus written, at DRAM."""
    if counters.read_bytes is None or counters.written_bytes is None:
        return counters.dram_bytes
    return counters.read_bytes + counters.written_bytes


def measured_clock(device: Device, counters: Counters) -> float | None:
    return counters.clock_mhz if device.traits.counts_clock else None


def _peak_of(work: Work, device: Device, counters: Counters) -> float | None:
    return work.peak_tflops or peaks.peak_tflops(device, work.unit, work.dtype, measured_clock(device, counters))


@dataclass(frozen=True)
class _ComputeRoof:
    main: Work | None = None  # the work that needs most time
    peak_tflops: float | None = None
    basis: str | None = None
    mixed: bool = False  # `main` is not nearly all of the work, so the peak is not that of its type

    @property
    def dtype(self) -> WorkType | None:
        return "mixed" if self.mixed else self.main.dtype if self.main else None


def _compute_roof(work: list[Work], device: Device, counters: Counters) -> _ComputeRoof:
    """For mixed work the roof is the rate of the whole mix when its slowest unit is full."""
    if not work:
        return _ComputeRoof()
    total = sum(each.operations for each in work)
    nearly_all = total * (1 - MIXED_SHARE)
    timed = [(each, each.operations / peak) for each in work if (peak := _peak_of(each, device, counters))]
    if sum(each.operations for each, _ in timed) < nearly_all:
        most = max(work, key=lambda each: each.operations)
        return _ComputeRoof(most, mixed=most.operations < nearly_all)
    main, longest = max(timed, key=lambda pair: pair[1])
    # Matrix work of all types queues for the same units; vector pipes run side by side.
    longest = max(longest, sum(time for each, time in timed if each.unit == "matrix"))
    if main.peak_tflops:
        clock = f" at the measured {counters.clock_mhz:.0f} MHz" if counters.clock_mhz else ""
        basis = f"the capture's {main.dtype} {main.unit} peak{clock}"
    else:
        basis = peaks.describe(device, main.unit, main.dtype, measured_clock(device, counters))
    if main.operations < nearly_all:
        return _ComputeRoof(main, total / longest, f"the most that this mixed work can reach, held by {basis}", True)
    return _ComputeRoof(main, _peak_of(main, device, counters), basis)


def _pipe_of(work: Work, device: Device) -> Limiter:
    if work.unit == "matrix":
        return "matrix"
    if not device.traits.separate_vector_pipes:
        return "vector"
    return "fp64" if work.dtype == "fp64" else "fp32" if work.dtype == "fp32" else "fp16"


def _busiest(roofs: dict[Limiter, float], counters: Counters) -> tuple[Limiter, float] | None:
    """The full unit, if there is one. Of those about equally full, the one that says most about the work."""
    pipes: dict[Limiter, float | None] = {pipe: share for pipe, share in counters.pipes_pct.items()}
    tiers: list[tuple[dict[Limiter, float], float]] = [
        (roofs, NEAR_ROOF_PCT),
        (known({**pipes, "l2": counters.l2_throughput_pct, "l1": counters.l1_throughput_pct}), FULL_UNIT_PCT),
        (known({"issue": counters.issue_pct}), FULL_UNIT_PCT),
        (known({"sm": counters.sm_throughput_pct}), FULL_UNIT_PCT if pipes else NEAR_ROOF_PCT),
    ]
    full = [
        (unit, tier[unit]) for tier, least in tiers if tier and tier[unit := max(tier, key=tier.__getitem__)] >= least
    ]
    most = max((min(share, 100) for _, share in full), default=0)
    return next(((unit, share) for unit, share in full if share >= most - TIE_POINTS), None)


def _bottleneck(limiter: Limiter | None, position: RooflinePoint, counters: Counters) -> Bottleneck | None:
    """Latency is what remains once both sides are known to have room."""
    if limiter:
        return "memory" if limiter in MEMORY_UNITS else "compute"
    compute_known = position.compute_pct is not None or counters.sm_throughput_pct is not None
    all_known = bool(counters.pipes_pct) and not counters.underived if counters.derived else compute_known
    return "latency" if all_known and position.bandwidth_pct is not None else None


def _roofline_pct(position: RooflinePoint, counters: Counters) -> float | None:
    """The nearer roof's share. With one share unknown, the other stands only if it must be the greater."""
    compute, bandwidth = position.compute_pct, position.bandwidth_pct
    if compute is not None and bandwidth is not None:
        return max(compute, bandwidth)
    if compute is not None:
        return compute if compute >= NEAR_ROOF_PCT else None
    most_compute = NEAR_ROOF_PCT if counters.sm_throughput_pct is None else counters.sm_throughput_pct
    return bandwidth if bandwidth is not None and bandwidth >= most_compute else None


def _chosen_work(counters: Counters, dtype: DataType | None, warnings: list[str]) -> list[Work] | None:
    if counters.work is None:
        return None
    work = [each for each in counters.work if each.operations > 0]
    chosen = [each for each in work if each.dtype == dtype]
    if dtype and not chosen:
        warnings.append(f"The kernel does no {dtype} arithmetic, so `dtype` was not applied to the counted FLOPs.")
    elif chosen and len(chosen) < len(work):
        warnings.append(f"Only {dtype} operations are counted here; leave `dtype` out to count all.")
    return chosen or work


def _work_rows(device: Device, counters: Counters, time_us: float | None) -> list[WorkRow]:
    rows = []
    for work in sorted(counters.work or [], key=lambda each: -each.operations):
        peak = _peak_of(work, device, counters)
        share = ratio(ratio(work.operations, time_us, 1e-6), peak, 100)
        rows.append(WorkRow(unit=work.unit, dtype=work.dtype, flops=work.operations, peak_tflops=peak, peak_pct=share))
    return rows


def _caches(counters: Counters, flops: float | None, time_us: float | None) -> list[CacheTraffic]:
    levels: dict[Literal["l2", "l1"], float | None] = {"l2": counters.l2_bytes, "l1": counters.l1_bytes}
    # Bulk copies pass L1 uncounted, which would make its intensity meaningless.
    least = (counters.read_bytes or 0) / 2
    return [
        CacheTraffic(
            level=level, moved_bytes=moved, gbps=ratio(moved, time_us, 1e-3), arithmetic_intensity=ratio(flops, moved)
        )
        for level, moved in levels.items()
        if moved and moved >= least
    ]


def _caveats(subject: Subject, position: RooflinePoint) -> list[str]:
    found = []
    counted, run = subject.counted_us, subject.duration_us
    if counted and run and max(counted / run, run / counted) > DURATION_GAP:
        cause = "as when the profiler empties caches that the program finds warm" if counted > run else "so it varies"
        found.append(
            f"The launch took {counted:.4g} us while counted and {run:.4g} us in the first run, {cause}. "
            "Rates and shares are over the counted time."
        )
    if (position.compute_pct or 0) > OVER_PEAK_PCT:
        found.append(
            f"{position.compute_pct:.0f}% of the compute peak: the peak is for too low a clock or another type."
        )
    if (position.bandwidth_pct or 0) > OVER_PEAK_PCT:
        found.append(
            f"{position.bandwidth_pct:.0f}% of the peak bandwidth: the peak is too low, or a cache behind L2 serves "
            "some of these bytes."
        )
    return found


def _shares_from_units(position: RooflinePoint, counters: Counters, traits: Traits) -> Limiter | None:
    """Fills in the shares that the profiler states itself where counts or peaks are missing. Names the pipe used."""
    if position.bandwidth_pct is None:
        position.bandwidth_pct = counters.dram_throughput_pct
    matrix_pct = counters.pipes_pct.get("matrix")
    others = [share for pipe, share in counters.pipes_pct.items() if pipe in ARITHMETIC_PIPES]
    if position.compute_pct is None and matrix_pct and matrix_pct >= max(others):
        position.compute_pct, position.peak_basis = (
            matrix_pct,
            traits.say("compute_pct is how busy the $tensor_cores were"),
        )
        return "matrix"
    return None


def _least_bandwidth_pct(position: RooflinePoint, counters: Counters) -> float | None:
    """Reads or writes alone can show that the DRAM is full."""
    if position.bandwidth_pct is not None:
        return position.bandwidth_pct
    one_way = counters.read_bytes or counters.written_bytes
    return ratio(ratio(one_way, position.time_us, 1e-3), position.peak_gbps, 100)


def roofline_of(subject: Subject, overrides: Overrides = NO_OVERRIDES) -> Roofline:
    """Whatever the capture does not tell is None."""
    device, counters = overrides.device(subject), subject.counters or Counters()
    warnings = list(counters.notes)
    work = _chosen_work(counters, overrides.dtype, warnings)
    roof = _compute_roof(work or [], device, counters)
    flops = None if work is None else sum(each.operations for each in work)
    peak_tflops = overrides.peak_tflops or roof.peak_tflops
    peak_gbps = overrides.peak_gbps or counters.peak_gbps or peaks.peak_gbps(device)
    position = RooflinePoint(
        **rates(flops, moved_bytes(counters), subject.counted_us, peak_tflops, peak_gbps),
        dtype=roof.dtype,
        peak_basis="peak_tflops as given" if overrides.peak_tflops else roof.basis,
    )
    pipe = _shares_from_units(position, counters, device.traits) or (roof.main and _pipe_of(roof.main, device))
    roofs = known({"dram": _least_bandwidth_pct(position, counters), **({pipe: position.compute_pct} if pipe else {})})
    limiter, limiter_pct = _busiest(roofs, counters) or (None, None)
    position.bottleneck = _bottleneck(limiter, position, counters)
    position.roofline_pct = _roofline_pct(position, counters)
    from_tables = roof.peak_tflops and roof.main and not (overrides.peak_tflops or roof.main.peak_tflops)
    if from_tables and peaks.is_derived(device):
        warnings.append(_DERIVED)
    if position.gbps and not (overrides.peak_gbps or counters.peak_gbps) and (caveat := peaks.bandwidth_caveat(device)):
        warnings.append(caveat)
    memcpy_gbps = subject.profile.memcpy_gbps.get(subject.kernel)
    return Roofline(
        **dict(position),
        main_dtype=roof.main.dtype if roof.main and roof.mixed else None,
        gpu=device.name or device.arch,
        read_bytes=counters.read_bytes,
        written_bytes=counters.written_bytes,
        limiter=limiter,
        limiter_pct=limiter_pct,
        memcpy_gbps=memcpy_gbps,
        memcpy_pct=ratio(position.gbps, memcpy_gbps, 100),
        work=_work_rows(device, counters, subject.counted_us),
        caches=_caches(counters, flops, subject.counted_us),
        warnings=warnings + _caveats(subject, position),
    )


def counted_in_own_run(subject: Subject) -> bool:
    """Then running the program again would ask the profiler for the same counters."""
    return subject.profile.collected is not None and subject.counters is not None


def missing_figures(subject: Subject, roofline: Roofline) -> list[str]:
    """What the roofline lacks, and how to get it."""
    found = []
    direction = "written" if roofline.read_bytes else "read" if roofline.written_bytes else "DRAM"
    counts = {"FLOPs": roofline.flops, f"{direction} bytes": roofline.moved_bytes, "duration": roofline.time_us}
    if lacking := [name for name, value in counts.items() if value is None]:
        profiler = f"`{subject.device.traits.counters_command}`"
        remedy = f"Let roofline run the program (`command`), collect them with {profiler}, or pass"
        if counted_in_own_run(subject):
            remedy = "The profiler did not count them here, so pass"
        if subject.counts == "derived":
            remedy = (
                "Give the launch its `duration_us`, or pass" if lacking == ["duration"] else "Use counters, or pass"
            )
        found.append(
            f"The capture gives no {' or '.join(lacking)} for this launch. {remedy} flops_expr and bytes_expr."
        )
    lacks_peak = roofline.flops and not roofline.peak_tflops
    if lacks_peak and not roofline.dtype:
        found.append("The compute peak depends on the data type. Pass `dtype`.")
    unrated = [row.dtype for row in roofline.work or [] if roofline.main_dtype and not row.peak_tflops]
    unknown = [f"{' or '.join(dict.fromkeys(unrated)) or roofline.dtype} peak"] if lacks_peak and roofline.dtype else []
    unknown += ["peak bandwidth"] if roofline.moved_bytes and not roofline.peak_gbps else []
    if unknown:
        found.append(
            f"No {' or '.join(unknown)} is known for {roofline.gpu or 'this GPU'}. "
            "Pass gpu_model, or peak_tflops and peak_gbps."
        )
    if roofline.memcpy_gbps is None and roofline.moved_bytes:
        found.append(
            "memcpy_gbps is null: no copy baseline was taken with this capture. On the GPU that it came from, "
            f"roofline(size_bytes={roofline.moved_bytes:.0f}) measures it."
        )
    return found

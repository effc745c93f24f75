"""AMD's counters in vendor-neutral terms."""

from collections.abc import Mapping, Set
from dataclasses import dataclass, replace
from typing import TypeVar

from stallwise.backends.amd.occupancy import occupancy
from stallwise.backends.amd.rocprof import traffic
from stallwise.backends.amd.rocprof.counts import Counts
from stallwise.backends.amd.rocprof.registers import FULL_OCCUPANCY_VGPRS, HALVED_ON, RDNA_SGPRS, Reading
from stallwise.schemas.counters import Counters, DataType, Device, Pipe, StallKind, Work
from stallwise.schemas.units import known, ratio

MIN_CLOCKED_US = 500  # below this, the cycles spent around a dispatch distort its clock
MAX_PLAUSIBLE_PCT = 115  # passes are separate runs, so a ratio of two counters can pass 100 a little
_VECTOR_TYPES: dict[str, DataType] = {"F16": "fp16", "F32": "fp32", "F64": "fp64"}
_MATRIX_TYPES: dict[str, DataType] = {**_VECTOR_TYPES, "BF16": "bf16", "I8": "int8"}
_NEWER_MATRIX_TYPES: dict[str, DataType] = {"F8": "fp8", "XF32": "tf32", "F6F4": "fp4"}
_FLOPS_PER_LANE = {"ADD": 1, "MUL": 1, "TRANS": 1, "FMA": 2}
_CDNA_LANES = 64
_OPERATIONS_PER_MOP = 512

K = TypeVar("K")


@dataclass(frozen=True)
class Dispatch:
    device: Device
    duration_us: float | None = None
    static_lds_only: bool = False
    registers: Reading = "whole"  # what the run's counts would mean on gfx950
    block_size: int | None = None
    vgprs: int | None = None
    agprs: int | None = None
    sgprs: int | None = None
    lds_bytes: int | None = None
    scratch_bytes: int | None = None
    wave_size: int | None = None


def _plausible_pct(part: float | None, whole: float | None, scale: float = 1) -> float | None:
    share = ratio(part, whole, 100 * scale)
    return min(share, 100.0) if share is not None and 0 <= share <= MAX_PLAUSIBLE_PCT else None


def _first(*values: float | None) -> float | None:
    return next((value for value in values if value is not None), None)


def _reported_resources(dispatch: Dispatch) -> Counters:
    device = dispatch.device
    if dispatch.wave_size in (32, 64):
        device = device.model_copy(update={"wave_size": dispatch.wave_size})
    vgprs = dispatch.vgprs or None
    # gfx908 reports its VGPRs a second time as AGPRs
    agprs = None if device.arch == "gfx908" else dispatch.agprs
    limits = occupancy(
        device,
        vgprs=vgprs,
        agprs=agprs,
        sgprs=dispatch.sgprs,
        lds_bytes=dispatch.lds_bytes,
        block_size=dispatch.block_size,
    )
    counters = Counters(
        registers_per_thread=vgprs and vgprs + (agprs or 0),
        scalar_registers=dispatch.sgprs or None,
        shared_bytes_per_block=dispatch.lds_bytes,
        scratch_bytes_per_thread=dispatch.scratch_bytes,
        blocks_per_unit=limits.blocks_per_unit,
        occupancy_limit_pct=limits.limit_pct,
    )
    if dispatch.static_lds_only and limits.limit_pct is not None:
        counters.notes.append(
            "rocprofv3's CSV leaves out LDS that is sized at launch, which would lower the occupancy limit."
        )
    return counters


def _resources(dispatch: Dispatch) -> Counters:
    reported, vgprs, arch = _reported_resources(dispatch), dispatch.vgprs, dispatch.device.arch
    if not vgprs or dispatch.registers == "whole":
        return reported
    could_be_halved = dispatch.registers == "halved" and dispatch.agprs == 0 and dispatch.sgprs != RDNA_SGPRS
    if not arch and could_be_halved and 2 * vgprs > FULL_OCCUPANCY_VGPRS:
        reported.notes.append(
            f"If the GPU is an MI350 or MI355, the kernel has {2 * vgprs} registers, not {vgprs}: older rocprofv3 "
            "halves them there. Keep agent_info.csv or sysinfo.csv beside the file."
        )
    if arch != HALVED_ON:
        return reported
    doubled = _reported_resources(replace(dispatch, vgprs=2 * vgprs))
    if dispatch.registers == "halved":
        doubled.notes.append(
            f"{2 * vgprs} registers, and the occupancy limit, are inferred from the {vgprs} in the file: the capture's "
            f"counts show a rocprofv3 that halves the registers of {arch}."
        )
        return doubled
    low, high = doubled.occupancy_limit_pct, reported.occupancy_limit_pct
    limits = "" if low == high or not (low and high) else f", for an occupancy limit of {high:.0f}% or {low:.0f}%"
    note = (
        f"A file's {vgprs} registers mean {vgprs} or {2 * vgprs}{limits}: older rocprofv3 halves them on {arch}, and "
        "that file has too few kernels to tell. Its JSON output lists enough."
    )
    reported.registers_per_thread, reported.blocks_per_unit = None, {}
    reported.occupancy_limit_pct = low if low == high else None
    reported.notes.append(note)
    return reported


def _die_cycles(counts: Counts, device: Device) -> float | None:
    """The files add up the dies."""
    active = counts.get("GRBM_GUI_ACTIVE")
    dies = device.dies or (None if (device.arch or "gfx94").startswith(traffic.MI300_AND_LATER) else 1)
    return active / dies if active and dies else None


def _launch_cycles(counts: Counts, dispatch: Dispatch) -> float | None:
    """The cycle counter also runs while counting starts and stops, so the duration caps it."""
    counted, clock = _die_cycles(counts, dispatch.device), dispatch.device.max_clock_mhz
    if dispatch.duration_us and clock:
        return min(counted or float("inf"), dispatch.duration_us * clock)
    dispatching = _plausible_pct(counts.get("GRBM_SPI_BUSY"), counts.get("GRBM_GUI_ACTIVE"))
    if counted and dispatching is not None and dispatching < 40:
        counts.notes.append("The cycle count is mostly the profiler's overhead, so no share of a peak comes from it.")
        return None
    return counted


def _clock_mhz(counts: Counts, dispatch: Dispatch) -> float | None:
    cycles, duration = _die_cycles(counts, dispatch.device), dispatch.duration_us
    if not cycles or not duration or duration < MIN_CLOCKED_US:
        return None
    return min(cycles / duration, dispatch.device.max_clock_mhz or float("inf"))


def _work(counts: Counts) -> list[Work] | None:
    vector = {
        f"SQ_INSTS_VALU_{operation}_{suffix}": (dtype, _CDNA_LANES * flops)
        for suffix, dtype in _VECTOR_TYPES.items()
        for operation, flops in _FLOPS_PER_LANE.items()
    }
    matrix = {f"SQ_INSTS_VALU_MFMA_MOPS_{suffix}": dtype for suffix, dtype in _MATRIX_TYPES.items()}
    newer = {f"SQ_INSTS_VALU_MFMA_MOPS_{suffix}": dtype for suffix, dtype in _NEWER_MATRIX_TYPES.items()}
    by_type = dict.fromkeys(_VECTOR_TYPES.values(), 0.0)
    for name, (dtype, flops) in vector.items():
        by_type[dtype] += flops * (counts.get(name) or 0)
    work = [Work(unit="vector", dtype=dtype, operations=total) for dtype, total in by_type.items() if total]
    for name, dtype in (matrix | newer).items():
        if mops := counts.get(name):
            work.append(Work(unit="matrix", dtype=dtype, operations=_OPERATIONS_PER_MOP * mops))
    expected = [*vector] if counts.get("SQ_INSTS_MFMA") == 0 else [*vector, *matrix]
    missing = [name for name in expected if counts.get(name) is None]
    if work and missing:
        counts.notes.append(f"Operations are a lower bound: {len(missing)} counters are missing, such as {missing[0]}.")
    if by_type["fp16"]:
        counts.notes.append("A packed FP16 instruction is counted as one operation a lane, though it does two.")
    return work if work or not missing else None


def _active_lanes(counts: Counts, wave_size: int | None) -> float | None:
    used = _first(
        _plausible_pct(counts.get("SQ_THREAD_CYCLES_VALU"), counts.get("SQ_ACTIVE_INST_VALU"), 1 / _CDNA_LANES),
        counts.get("VALUUTILIZATION"),
    )
    return None if used is None else used / 100 * (wave_size or _CDNA_LANES)


def _pipes(counts: Counts, unit_cycles: float | None) -> dict[Pipe, float]:
    memory = counts.total("SQ_ACTIVE_INST_LDS", "SQ_ACTIVE_INST_FLAT", "SQ_ACTIVE_INST_VMEM")
    pipes: dict[Pipe, float | None] = {
        "vector": _first(_plausible_pct(counts.get("SQ_ACTIVE_INST_VALU"), unit_cycles), counts.get("VALUBUSY")),
        "matrix": _first(
            _plausible_pct(counts.get("SQ_VALU_MFMA_BUSY_CYCLES"), unit_cycles, 1 / 4), counts.get("MFMAUTIL")
        ),
        "scalar": _first(_plausible_pct(counts.get("SQ_ACTIVE_INST_SCA"), unit_cycles), counts.get("SALUBUSY")),
        "load_store": _plausible_pct(memory, unit_cycles),
    }
    return known(pipes)


def _occupancy_plausible_pct(counts: Counts, device: Device, is_cdna: bool, unit_cycles: float | None) -> float | None:
    slots, wave_cycles = device.max_waves_per_unit, counts.get("SQ_WAVE_CYCLES")
    scale = (4 if is_cdna else 1) / slots if slots else None  # CDNA counts wave cycles in fours
    if scale and is_cdna and (while_busy := _plausible_pct(wave_cycles, counts.get("SQ_BUSY_CU_CYCLES"), scale)):
        return while_busy
    overall = _first(
        _plausible_pct(wave_cycles, unit_cycles, scale) if scale else None,
        _plausible_pct(counts.get("MEANOCCUPANCYPERCU"), slots),
        _plausible_pct(counts.get("OCCUPANCYPERCENT"), 100),
    )
    if overall is not None:
        counts.notes.append("Occupancy is averaged over all CUs and the whole launch, idle ones included.")
    return overall


def _stalls(counts: Counts) -> dict[StallKind, float]:
    """SQ_WAIT_ANY lumps memory, LDS and barriers together, so it means memory only in a kernel without LDS."""
    without_lds = counts.get("SQ_INSTS_LDS") == 0
    waiting = counts.get("SQ_WAIT_ANY")
    barrier = counts.get("SQ_WAIT_BARRIER")
    if waiting is not None:
        waiting = max(waiting - (barrier or 0), 0)
    cycles: dict[StallKind, float | None] = {
        "memory" if without_lds else "other": waiting,
        "barrier": barrier,
        "pipe_busy": counts.get("SQ_WAIT_INST_ANY"),
    }
    if not (whole := counts.get("SQ_WAVE_CYCLES")):
        return {}
    whole = max(whole, sum(known(cycles).values()))  # the parts come from other passes, which may have run longer
    return known({kind: _plausible_pct(count, whole) for kind, count in cycles.items()})


def _add_execution(counters: Counters, counts: Counts, dispatch: Dispatch, is_cdna: bool, cycles: float | None) -> None:
    device = dispatch.device
    unit_cycles = cycles * device.units if cycles and device.units else None
    counters.clock_mhz = _clock_mhz(counts, dispatch)
    counters.waves = counts.get("SQ_WAVES", "WAVEFRONTS")
    counters.instructions = counts.get("SQ_INSTS", "SQ_INSTS_ALL")
    counters.active_lanes = _active_lanes(counts, device.wave_size)
    counters.work = _work(counts)
    counters.stalls_pct = _stalls(counts)
    counters.occupancy_pct = _occupancy_plausible_pct(counts, device, is_cdna, unit_cycles)
    counters.gpu_utilization_pct = _plausible_pct(counts.get("SQ_BUSY_CU_CYCLES"), unit_cycles)
    counters.pipes_pct = _pipes(counts, unit_cycles)
    if "vector" in counters.pipes_pct or counters.pipes_pct.get("matrix"):
        counters.sm_throughput_pct = max(counters.pipes_pct.values())
    vector_work = any(work.unit == "vector" for work in counters.work or [])
    if vector_work and counters.active_lanes and counters.active_lanes < 0.9 * _CDNA_LANES:
        counts.notes.append(f"Vector operations assume 64 active lanes; {counters.active_lanes:.0f} were, on average.")


def _add_dram(counters: Counters, counts: Counts, dispatch: Dispatch) -> None:
    arch, peak = dispatch.device.arch or "", dispatch.device.peak_gbps
    counters.read_bytes = read = traffic.read_bytes(counts, arch)
    counters.written_bytes = written = traffic.written_bytes(counts, arch)
    if read is not None and written is not None and peak and dispatch.duration_us:
        counters.dram_throughput_pct = (read + written) / dispatch.duration_us / peak / 10
    if (read or written) and not arch.startswith("gfx90"):
        counts.notes.append("Bytes are counted as they leave L2; the Infinity Cache may serve some in place of DRAM.")


def _add_caches(counters: Counters, counts: Counts, device: Device, cycles: float | None) -> None:
    arch = device.arch or ""
    loaded, stored = traffic.l2_traffic(counts, arch)
    counters.l2_bytes = None if loaded is None or stored is None else loaded + stored
    counters.load_efficiency_pct = traffic.efficiency_pct(counts, "READ", loaded)
    counters.store_efficiency_pct = traffic.efficiency_pct(counts, "WRITE", stored)
    hit_rates = [
        _plausible_pct(counts.get(f"{l2}_HIT"), counts.total(f"{l2}_HIT", f"{l2}_MISS")) for l2 in ("TCC", "GL2C")
    ]
    counters.l2_hit_rate_pct = _first(*hit_rates, counts.get("L2CACHEHIT"))
    counters.shared_passes = counts.get("SQ_LDS_IDX_ACTIVE", "SQC_LDS_IDX_ACTIVE")
    counters.shared_conflict_passes = counts.get("SQ_LDS_BANK_CONFLICT", "SQC_LDS_BANK_CONFLICT")
    if cycles and device.units:
        # As on NVIDIA, the figure for L1 is that of the cache or of shared memory, whichever is busier.
        accesses = counts.get("TCP_TOTAL_CACHE_ACCESSES")
        cache, lds = (
            _plausible_pct(count, cycles * device.units) for count in (accesses, counts.get("SQ_LDS_IDX_ACTIVE"))
        )
        counters.l1_throughput_pct = max(cache or 0, lds or 0) if cache is not None or lds else None
        channels = 16 * (device.dies or 0) if arch.startswith(traffic.MI300_AND_LATER) else 32
        counters.l2_throughput_pct = _plausible_pct(counts.get("TCC_REQ"), cycles * channels)


def translate(dispatch: Dispatch, values: Mapping[str, float], working: Set[str] = frozenset()) -> Counters:
    """`values` are by AMD's names, summed over the hardware's instances. Without any, the resources are left."""
    counters = _resources(dispatch)
    if not values:
        return counters
    arch = dispatch.device.arch
    is_cdna = arch.startswith("gfx9") if arch else any(name.upper().startswith("TCC_") for name in values)
    counts = Counts(values, is_cdna, uses_lds=bool(dispatch.lds_bytes), working=working)
    cycles = _launch_cycles(counts, dispatch)
    _add_execution(counters, counts, dispatch, is_cdna, cycles)
    _add_dram(counters, counts, dispatch)
    _add_caches(counters, counts, dispatch.device, cycles)
    counters.raw, counters.suspect_zeros = counts.raw(), counts.suspect_zeros
    counters.notes = list(dict.fromkeys([*counts.notes, *counters.notes]))
    return counters

"""From one launch's ncu metrics to a Device and Counters."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import TypeVar

from stallwise.backends.nvidia.metrics.stalls import ISSUED, STALL_KINDS
from stallwise.backends.nvidia.metrics.tensor import tensor_busy_pct
from stallwise.backends.nvidia.metrics.values import ACTIVE, ELAPSED, Values, first, product
from stallwise.backends.nvidia.metrics.work import WARP_SIZE, ReadCode, count_work
from stallwise.schemas.counters import Counters, Device, OccupancyLimiter, Pipe, StallKind
from stallwise.schemas.units import known, ratio

SECTOR_BYTES = 32
MIN_SECONDS_FOR_CLOCK = 50e-6  # over a shorter launch the measured memory clock can be 20% off
MIN_PCT_FOR_PEAK = 2  # a smaller share is printed with too few digits to divide by
# What ncu records of every launch, whatever it was asked to count.
_ALWAYS_THERE = re.compile(
    r"(device|launch|profiler|numa|nvlink|c2clink)__|gpu__time_duration\.|sm(sp)?__maximum_warps|derived__pct_occupancy"
)
_INTEGRATED = {(7, 2), (8, 7), (10, 1), (11, 0), (12, 1)}  # Jetson Xavier, Orin and Thor, and GB10
_NO_DRAM_COUNTERS = (
    "This GPU shares the CPU's memory and has no DRAM counters, so its traffic is unknown and memory bandwidth may be "
    "the limit, whatever else is found. For a memory roof, pass bytes_expr to roofline."
)
_WARP_STATE = re.compile(r"smsp__average_warps_issue_stalled_(\w+)_per_issue_active\.ratio")
_L1_SECTORS = re.compile(r"l1tex__t_sectors_pipe_lsu_mem_(global|local)_op_(?:ld|st|atom|red)\.sum")
_LIMITERS: dict[OccupancyLimiter, str] = {
    "registers": "registers",
    "shared_memory": "shared_mem",
    "block_size": "warps",
    "block_slots": "blocks",
    "barriers": "barriers",
}

K = TypeVar("K")
V = TypeVar("V")


def _is_integrated(values: Values) -> bool:
    capability = tuple(values.whole(f"device__attribute_compute_capability_{part}") for part in ("major", "minor"))
    return bool(values.get("device__attribute_integrated")) or capability in _INTEGRATED


def _rated_gbps(values: Values) -> float | None:
    """The bus transfers on both edges of its clock, which is given in kHz."""
    if _is_integrated(values):  # GB10 gives its transfer rate as the clock, which would double the peak
        return None
    bits = values.get("device__attribute_global_memory_bus_width")
    return product(bits, 1 / 8, values.get("device__attribute_memory_clock_rate"), 2e-6) or None


def _dram_pct(values: Values) -> float | None:
    return values.get(f"gpu__dram_throughput.avg.{ELAPSED}", f"dram__throughput.avg.{ELAPSED}")


def _launch_peak_gbps(values: Values) -> float | None:
    """At the memory clock of this launch. A details page has no peak, but has a rate and its share of the peak."""
    if _rated_gbps(values) and (values.seconds or 0) < MIN_SECONDS_FOR_CLOCK:
        return None
    peak = product(values.get("dram__bytes.sum.peak_sustained"), values.get("dram__cycles_elapsed.avg.per_second"))
    if not peak and (share := _dram_pct(values) or 0) >= MIN_PCT_FOR_PEAK:
        peak = product(values.get("dram__bytes.sum.per_second"), 100 / share)
    return ratio(peak, 1e9) or None


def read_device(values: Mapping[str, float | str]) -> Device:
    launch = Values(values)

    def attribute(name: str) -> int | None:
        return launch.whole(f"device__attribute_{name}")

    name = values.get("device__attribute_display_name")
    major, minor = attribute("compute_capability_major"), attribute("compute_capability_minor")
    return Device(
        vendor="nvidia",
        name=name if isinstance(name, str) and name else None,
        arch=None if major is None or minor is None else f"sm_{major}{minor}",
        units=attribute("multiprocessor_count") or launch.whole("launch__sm_count"),
        schedulers_per_unit=attribute("num_schedulers_per_multiprocessor"),
        wave_size=WARP_SIZE,
        max_waves_per_unit=attribute("max_warps_per_multiprocessor"),
        shared_bytes_per_unit=attribute("max_shared_memory_per_multiprocessor"),
        l2_bytes=attribute("l2_cache_size"),
        max_clock_mhz=ratio(attribute("max_gpu_frequency_khz") or attribute("clock_rate"), 1e3),
        peak_gbps=_rated_gbps(launch),
    )


def _pipes_pct(values: Values) -> dict[Pipe, float]:
    atomic = "lts__d_atomic_input_cycles_active"
    pipes: dict[Pipe, float | None] = {
        "fp32": values.busy_pct("sm__pipe_fma_cycles_active", "sm__inst_executed_pipe_fma"),
        "fp64": values.busy_pct("sm__pipe_fp64_cycles_active", "sm__inst_executed_pipe_fp64"),
        "fp16": values.busy_pct("sm__inst_executed_pipe_fp16", "sm__inst_executed_pipe_fma_type_fp16"),
        "integer": values.busy_pct("sm__pipe_alu_cycles_active", "sm__inst_executed_pipe_alu"),
        "special": values.busy_pct("sm__inst_executed_pipe_xu"),
        "matrix": tensor_busy_pct(values),
        "load_store": values.busy_pct("sm__inst_executed_pipe_lsu"),
        # Atomics on one address all go to one L2 slice, which the average would hide.
        "atomic": values.get(f"{atomic}.max.{ELAPSED}", f"{atomic}.avg.{ELAPSED}"),
    }
    return known(pipes)


def _stalls_pct(values: Values) -> dict[StallKind, float]:
    """Shares of warp time. What is missing to 100 is the time spent issuing."""
    states = {match[1]: cycles for match, cycles in values.matching(_WARP_STATE)}
    whole = values.get("smsp__average_warp_latency_per_inst_issued.ratio") or 0
    if not whole and ISSUED not in states:  # a few states picked by hand have no known whole
        return {}
    whole = max(whole, sum(states.values()))
    shares: dict[StallKind, float] = defaultdict(float)
    for state, cycles in states.items():
        if state != ISSUED and whole:
            shares[STALL_KINDS.get(state, "other")] += 100 * cycles / whole
    return dict(shares)


def _efficiency_pct(values: Values, op: str) -> float | None:
    """ncu gives 0 for a kernel with no such access."""
    counter = f"smsp__sass_average_data_bytes_per_sector_mem_global_op_{op}"
    return values.get(f"{counter}.pct") or product(values.get(f"{counter}.ratio"), 100 / SECTOR_BYTES) or None


def _l1_bytes(values: Values) -> dict[str, float]:
    """By address space."""
    moved: dict[str, float] = defaultdict(float)
    for match, sectors in values.matching(_L1_SECTORS):
        moved[match[1]] += sectors * SECTOR_BYTES
    return dict(moved)


def _cache_bytes(values: Values, cache: str) -> float | None:
    return first(values.total(f"{cache}__t_bytes"), product(values.total(f"{cache}__t_sectors"), SECTOR_BYTES))


def _shared_passes(values: Values) -> tuple[float | None, float | None]:
    """All, and those lost to conflicts. The hardware's counters also count arbitration, so they come second."""
    passes, ideal = values.get("memory_l1_wavefronts_shared"), values.get("memory_l1_wavefronts_shared_ideal")
    if passes is not None and ideal is not None:
        return passes, max(passes - ideal, 0)
    return (
        values.total("l1tex__data_pipe_lsu_wavefronts_mem_shared"),
        values.total("l1tex__data_bank_conflicts_pipe_lsu_mem_shared"),
    )


def _shared_bytes_per_block(values: Values) -> int | None:
    parts = [values.whole(f"launch__shared_mem_per_block_{part}") for part in ("static", "dynamic")]
    known = [part for part in parts if part is not None]
    return sum(known) if known else values.whole("launch__shared_mem_per_block")


def _waves(values: Values) -> float | None:
    threads = values.get("launch__block_size")
    return product(values.get("launch__grid_size"), math.ceil(threads / WARP_SIZE)) if threads else None


def _issue_pct(values: Values) -> float | None:
    return first(*map(values.busy_pct, ("sm__issue_active", "smsp__issue_active", "sm__inst_issued")))


def only_timed(names: Iterable[str]) -> bool:
    return all(_ALWAYS_THERE.match(name) for name in names)


def translate(values: Mapping[str, float | str], read_code: ReadCode | None = None) -> Counters | None:
    """None for a launch that was only timed.

    `read_code` gives the launch's instructions. It is called only if the counters cannot settle the FLOPs.
    """
    if only_timed(values):
        return None
    launch = Values(values)
    has_dram = _dram_pct(launch) is not None or any(name.startswith("dram__bytes") for name in launch.numbers)
    notes = [_NO_DRAM_COUNTERS] if _is_integrated(launch) and not has_dram else []
    work = count_work(launch, read_code, notes)
    shared_passes, conflict_passes = _shared_passes(launch)
    l1_bytes = _l1_bytes(launch)
    blocks = {limiter: launch.whole(f"launch__occupancy_limit_{name}") for limiter, name in _LIMITERS.items()}
    return Counters(
        clock_mhz=ratio(launch.clock_hz, 1e6),
        peak_gbps=_launch_peak_gbps(launch),
        registers_per_thread=launch.whole("launch__registers_per_thread"),
        shared_bytes_per_block=_shared_bytes_per_block(launch),
        blocks_per_unit=known(blocks),
        occupancy_limit_pct=launch.get("sm__maximum_warps_per_active_cycle_pct"),
        occupancy_pct=launch.get(f"sm__warps_active.avg.{ACTIVE}"),
        gpu_utilization_pct=product(launch.active_share, 100),
        sm_throughput_pct=launch.busy_pct("sm__throughput"),
        dram_throughput_pct=_dram_pct(launch),
        l2_throughput_pct=launch.get(f"lts__throughput.avg.{ELAPSED}"),
        l1_throughput_pct=launch.busy_pct("l1tex__throughput"),
        issue_pct=_issue_pct(launch),
        pipes_pct=_pipes_pct(launch),
        read_bytes=first(launch.total("dram__bytes_read"), launch.total("dram__bytes_op_read")),
        written_bytes=first(launch.total("dram__bytes_write"), launch.total("dram__bytes_op_write")),
        dram_bytes=launch.total("dram__bytes"),
        allocated_bytes=launch.get("profiler__replayer_bytes_mem_accessible.max") or None,
        l2_bytes=_cache_bytes(launch, "lts"),
        l1_bytes=first(_cache_bytes(launch, "l1tex"), sum(l1_bytes.values()) if l1_bytes else None),
        l2_hit_rate_pct=launch.get("lts__t_sector_hit_rate.pct"),
        load_efficiency_pct=_efficiency_pct(launch, "ld"),
        store_efficiency_pct=_efficiency_pct(launch, "st"),
        global_bytes=l1_bytes.get("global"),
        local_bytes=l1_bytes.get("local"),
        shared_passes=shared_passes,
        shared_conflict_passes=conflict_passes,
        work=work,
        waves=_waves(launch),
        instructions=first(launch.total("smsp__inst_executed"), launch.total("sm__inst_executed")),
        active_lanes=launch.get("smsp__thread_inst_executed_per_inst_executed.ratio"),
        stalls_pct=_stalls_pct(launch),
        raw={name: value for name, value in values.items() if isinstance(value, str) or name in launch.numbers},
        notes=notes,
    )

"""From launches as any of ncu's formats gives them to a Profile."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import pandas as pd

from stallwise.backends.nvidia.formulas import formula
from stallwise.backends.nvidia.metrics.counters import SECTOR_BYTES, read_device, translate
from stallwise.backends.nvidia.metrics.stalls import STALL_KINDS
from stallwise.backends.nvidia.sass import decode
from stallwise.schemas.counters import Counters
from stallwise.schemas.errors import InputError
from stallwise.schemas.profile import Disassembly, Measurement, Profile, Sampling, instruction_table, launch_table
from stallwise.schemas.units import first_few

DURATION = "gpu__time_duration.sum"
PASSES = "profiler__replayer_passes"
INSTRUCTION_BYTES = 16
INSTRUCTION_METRICS = {  # by column; the later names are those of 2020
    "executions": ("inst_executed",),
    "lanes": ("thread_inst_executed_true",),
    "samples": ("smsp__pcsamp_sample_count",),
    "global_sectors": ("memory_l2_theoretical_sectors_global", "memory_l2_sectors_global"),
    "ideal_global_sectors": ("memory_l2_theoretical_sectors_global_ideal", "memory_l2_sectors_global_ideal"),
    "local_sectors": ("memory_l2_theoretical_sectors_local", "memory_l2_sectors_local"),
    "shared_passes": ("memory_l1_wavefronts_shared", "memory_l1_transactions_shared"),
    "ideal_shared_passes": ("memory_l1_wavefronts_shared_ideal", "memory_ideal_l1_transactions_shared"),
}
NO_PASSES = "it ran 0 replay passes, and then repeats an earlier launch's figures"
NAMES_SHOWN = 3
NEAR_BROADCAST_SECTORS = 2  # a request
MOSTLY_DISTINCT = 0.7  # of the bytes that lanes ask for; above it, the two counts may differ for other reasons
Values = Mapping[str, float | str]


@dataclass
class Launch:
    kernel: str
    duration_ns: float | None = None
    grid: str | None = None
    block: str | None = None
    process: float | None = None
    read_values: Callable[[], Values] = dict  # metrics by raw name, in base units
    in_depth: bool = False  # more was collected than its duration
    read_code: Callable[[], Disassembly | None] | None = None
    calls: float = 1  # more in a summary, whose figures are averages
    longest_ns: float | None = None  # in a summary
    unmeasured: str | None = None  # why the figures that it shows are not its own
    notes: list[str] = field(default_factory=list)


def _counters(launch: Launch) -> Counters | None:
    return translate(launch.read_values(), launch.read_code)


def _about_unmeasured(launches: list[Launch]) -> list[str]:
    kernels: dict[str, dict[str, None]] = {}
    for each in launches:
        if each.unmeasured:
            kernels.setdefault(each.unmeasured, {})[f"{each.kernel:.60}"] = None
    return [
        f"ncu did not measure launches of {first_few(list(names), NAMES_SHOWN)}: {why}. "
        "Their figures are not used; capture them again."
        for why, names in list(kernels.items())[:NAMES_SHOWN]
    ]


def _without_figures(launch: Launch) -> Launch:
    return replace(launch, duration_ns=None, longest_ns=None, in_depth=False, read_code=None)


def build_profile(path: Path, launches: list[Launch]) -> Profile:
    if not launches:
        raise InputError(f"{path} is from Nsight Compute but holds no launch. Check the capture's filters.")
    launches = [_without_figures(each) if each.unmeasured else each for each in launches]
    durations = [None if each.duration_ns is None else each.duration_ns / 1000 for each in launches]
    table = launch_table(
        kernel=[each.kernel for each in launches],
        duration_us=[mean and mean * each.calls for mean, each in zip(durations, launches, strict=True)],
        calls=[each.calls for each in launches],
        longest_us=[each.longest_ns and each.longest_ns / 1000 for each in launches],
        grid=[each.grid for each in launches],
        block=[each.block for each in launches],
        process=[each.process for each in launches],
    )
    measurements = [
        Measurement(each.kernel, row, durations[row], partial(_counters, each), each.read_code)
        for row, each in enumerate(launches)
        if each.in_depth or each.read_code
    ]
    notes = [*_about_unmeasured(launches), *dict.fromkeys(note for each in launches for note in each.notes)]
    if any(each.kernel == "graph" for each in launches):
        notes.append("`graph` is a whole CUDA graph. Capture with --graph-profiling node to see the kernels in it.")
    return Profile(read_device(launches[0].read_values()), table, measurements, notes=notes)


def without_repeats(columns: pd.DataFrame, bytes_per_sector: float | None) -> pd.DataFrame:
    """Lowers the ideal sectors of loads to the distinct bytes that they ask for.

    ncu's ideal counts an address once for each lane that asks for it. Its bytes per sector count it once, but only for
    all loads together, so the difference is spread over the loads that can hide it.
    """
    if not bytes_per_sector or not {"executions", "lanes", "global_sectors", "ideal_global_sectors"} <= {*columns}:
        return columns
    ops = [decode(text, None) for text in columns["isa"]]
    width = pd.Series([(op.access_bytes or 0) * (op.kind == "load" and bool(op.writes)) for op in ops], columns.index)
    sectors, runs = columns["global_sectors"] * (width > 0), columns["executions"]
    can_hide = sectors > NEAR_BROADCAST_SECTORS * runs
    asked = columns["lanes"] * width
    used = asked.clip(upper=sectors * SECTOR_BYTES)
    # Of the other loads, those whose lanes share are taken to use the least that they can, which overstates nothing.
    others = used.where(asked <= used, sectors * width)[~can_hide].sum()
    distinct = sectors.sum() * bytes_per_sector - others
    if not 0 < distinct < MOSTLY_DISTINCT * used[can_hide].sum():
        return columns
    ideal = columns["ideal_global_sectors"]
    lowered = (ideal * distinct / used[can_hide].sum()).clip(lower=runs).clip(upper=ideal)
    return columns.assign(ideal_global_sectors=ideal.where(~can_hide, lowered.round()))


def build_code(columns: pd.DataFrame, stalls: pd.DataFrame, interval: str | None = None) -> Disassembly:
    """`columns` has instruction columns and `lanes`, the thread-level executions; `stalls` a column per reason."""
    if "lanes" in columns and "executions" in columns:
        columns["active_lanes"] = columns["lanes"] / columns["executions"].where(columns["executions"] > 0)
    if "samples" not in columns and len(stalls.columns):  # 2020 gives only the count of each reason
        columns["samples"] = stalls.sum(axis="columns")
    sampled = "samples" in columns and columns["samples"].sum() > 0
    if sampled and "selected" in stalls:
        columns["issued_samples"] = stalls.pop("selected")
    if not sampled:
        columns = columns.drop(columns="samples", errors="ignore")
    return Disassembly(
        instruction_table(**{str(name): columns[name] for name in columns if name != "lanes"}),
        decode,
        complete=True,
        sampling=Sampling("warp_sampling", interval) if sampled else None,
        stalls=stalls if sampled and len(stalls.columns) else None,
        stall_kinds={str(reason): STALL_KINDS.get(str(reason), "other") for reason in stalls},
        formula=formula,
    )

"""Reads a folder that the injection library wrote."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import pandas as pd

from stallwise.backends.nvidia.cupti.files import (
    EVENTS_SUFFIX,
    FACTS_SUFFIX,
    RECORD_AGAIN,
    ProcessFiles,
    Type,
    numbered,
    processes_in,
    read_facts,
)
from stallwise.backends.nvidia.cupti.losses import CUT_SHORT, Losses, losses_of
from stallwise.backends.nvidia.cupti.operators import linked, why_no_operators
from stallwise.backends.nvidia.cupti.runs import RANKS_BY_GPU, check_one_run, given_ranks, ranks_by_gpu
from stallwise.backends.nvidia.cupti.tables import ProcessTables, Stacks
from stallwise.backends.timelines.folders import listed
from stallwise.backends.timelines.joining import in_order, profile_of
from stallwise.schemas.counters import Device
from stallwise.schemas.errors import DamagedError, InputError
from stallwise.schemas.profile import Profile
from stallwise.schemas.timeline import RANGE_COLUMNS, Overhead, Timeline, table_of

SCHEDULERS_PER_SM = 4
QUIET_LAUNCH_NS = 2300.0  # what recording a launch costs the host, as measured in docs/cupti.md
OPERATOR_NS = 650.0  # the same for an operator, beside the reading of its stack, which the collector times itself
TRANSFERS_PER_CLOCK = 2


def _processes(path: Path) -> list[ProcessFiles]:
    if path.is_dir():
        return processes_in(path)
    return [read_facts(path.with_suffix(FACTS_SUFFIX))] if path.suffix in (FACTS_SUFFIX, EVENTS_SUFFIX) else []


def _device(process: ProcessTables) -> Device:
    known = process.gpu
    memory_khz, bus_bits, clock_khz = known.get("memory_khz"), known.get("bus_bits"), known.get("clock_khz")
    threads, lanes = known.get("threads_per_sm"), known.get("warp_size")
    return Device(
        vendor="nvidia",
        name=process.texts.get(known.get("name", 0)),
        arch=f"sm_{known['major']}{known['minor']}" if "minor" in known else None,
        units=known.get("sms"),
        schedulers_per_unit=SCHEDULERS_PER_SM,
        wave_size=lanes,
        max_waves_per_unit=threads // lanes if threads and lanes else None,
        shared_bytes_per_unit=known.get("shared_bytes_per_sm"),
        l2_bytes=known.get("l2_bytes"),
        max_clock_mhz=clock_khz / 1e3 if clock_khz else None,
        peak_gbps=TRANSFERS_PER_CLOCK * memory_khz * bus_bits / 8e6 if memory_khz and bus_bits else None,
    )


def _which(paths: list[Path], total: int) -> str:
    names = f": {listed(paths, paths[0].parent)}" if len(paths) < total else ""
    return f" ({len(paths)} of {total} processes{names})" if total > 1 else ""


def _lost_its_facts(files: ProcessFiles) -> bool:
    """The format is written as the file is made, and the fact of a launch before any kernel."""
    if files.last("format") is None:
        return True
    if files.last("launched") or files.last("ended") is not None or not files.events_path.is_file():
        return False
    return bool((files.events()["type"] == Type.KERNEL).any())


def _limits(process: ProcessTables) -> Iterator[str]:
    files = process.files
    if version := files.last("unknown_python"):
        yield f"Python {version}'s frames cannot be read, so no call has a line. Use CPython 3.9 to 3.14."
    if files.last("no_sampling"):
        yield "The system forbids process_vm_readv, so host time and backward passes have no Python line."
    yield from why_no_operators(files, process.texts)
    if count := files.last("early_ranges"):
        yield f"Of the ranges that began before CUDA started, only the first {count:,} were recorded."
    if files.last("managed_memory"):
        yield (
            "The program uses managed memory. Moving its pages is not recorded as a copy: it counts as the time of the "
            "kernel or host line that touched them. Record with Nsight Systems to see it."
        )


def _notes(processes: list[ProcessTables], losses: list[Losses]) -> list[str]:
    notes: defaultdict[str, list[Path]] = defaultdict(list)
    for process, lost in zip(processes, losses, strict=True):
        for note in (*lost.notes, *_limits(process)):
            notes[note].append(process.files.path)
    said = [note + _which(paths, len(processes)) for note, paths in notes.items()]
    if dropped := sum(count for process in processes for (count,) in process.files.facts["dropped"]):
        said.append(f"CUPTI dropped {dropped} records, so some idle time was really work. {RECORD_AGAIN}")
    if untimed := sum(len(process.untimed) for process in processes if not process.files.last("limit_reached")):
        said.append(f"{untimed} kernels or copies are left out: they had not ended when the recording did.")
    return said


def _profile(path: Path, found: list[ProcessFiles]) -> Profile:
    stacks = Stacks()
    processes = [
        ProcessTables(files, process_id, stacks)
        for process_id, files in numbered(found).items()
        if files.last("launched")
    ]
    working = [process for process in processes if len(process.gpu_ops)]
    cut = [files.path for files in found if _lost_its_facts(files)]
    if cut and not working:
        raise InputError(f"{cut[0]} is empty or cut short, so its kernels have no names. Copy it again.")
    if not working and (stump := next((each for each in processes if each.lost_its_events), None)):
        raise InputError(f"{stump.files.events_path} is empty or cut short before any GPU work. Copy it again.")
    run_end_ns = max((process.last_ns for process in processes), default=0)
    losses = [losses_of(process, run_end_ns) for process in processes]
    if not working:
        why = next((note for lost in losses for note in lost.notes if note != CUT_SHORT), RECORD_AGAIN)
        raise InputError(f"{path} is a recording with no finished GPU work in it. {why}")
    notes = check_one_run(path, working) + _notes(processes, losses)
    if not (ranks := given_ranks(working)) and (ranks := ranks_by_gpu(working)):
        notes.append(RANKS_BY_GPU)

    def joined(table: str) -> pd.DataFrame:
        tables: list[pd.DataFrame] = [getattr(process, table) for process in working]
        return pd.concat(tables, ignore_index=True)

    def cost_ns(fact: str, unmeasured_ns: float = 0.0) -> float:
        costs = [cost for process in working if (cost := process.files.last(fact))]
        return fmean(costs) + unmeasured_ns if costs else 0.0

    calls = joined("calls")
    timeline = Timeline(
        gpu_ops=joined("gpu_ops"),
        calls=calls,
        operators=linked(joined("operators"), calls),
        ranges=in_order(joined("ranges")),
        host_spans=in_order(joined("host_spans")),
        detailed=in_order(joined("detailed")),
        pauses=in_order(joined("pauses")),
        stacks=stacks.all,
        exact_lines=True,
        ranks=ranks,
        lost=in_order(pd.concat([table_of(RANGE_COLUMNS), *(each for lost in losses for each in lost.stretches)])),
        overhead=Overhead(
            per_call_ns=cost_ns("call_cost_ns"),
            per_operator_ns=cost_ns("operator_cost_ns", OPERATOR_NS),
            per_quiet_launch_ns=QUIET_LAUNCH_NS,
        ),
    )
    device = _device(max(working, key=lambda process: len(process.gpu_ops)))
    symbols = {name: symbol for process in working for name, symbol in process.symbols.items()}
    if cut:
        notes.append(f"Left out the work of processes whose facts are empty or cut short: {listed(cut, path)}.")
    if unrecorded := sum(bool(files.facts["unavailable"]) and not files.last("launched") for files in found):
        notes.append(f"CUPTI could not be used in {unrecorded} of {len(found)} processes, whose work is missing.")
    return replace(profile_of(timeline, device, notes), symbols=symbols, files=[files.path for files in found])


def companions(path: Path) -> list[Path]:
    suffixes = {FACTS_SUFFIX, EVENTS_SUFFIX}
    return [path.with_suffix(other) for other in suffixes - {path.suffix}] if path.suffix in suffixes else []


def read(path: Path) -> Profile | None:
    if not (found := _processes(path)):
        return None
    try:
        return _profile(path, found)
    except (ValueError, TypeError, LookupError, OverflowError, RecursionError):
        raise DamagedError(f"{path} is a damaged recording: its facts do not fit together. {RECORD_AGAIN}") from None

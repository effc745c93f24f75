"""The CSV files of rocprofv3, legacy rocprof and rocprof-compute."""

import re
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np
import pandas as pd

from stallwise.backends.amd.agents import positive
from stallwise.backends.amd.rocprof.activity import copy_activity, host_activity
from stallwise.backends.amd.rocprof.integrity import (
    appended_note,
    check_times,
    cut_notes,
    runs_by_header,
    runs_by_time,
)
from stallwise.backends.amd.rocprof.runs import Run, Samples, by_process, dispatch_table, gather_counts
from stallwise.backends.amd.rocprof.samples import short_name
from stallwise.backends.csv_table import NoRowsError, RoundedError, Table
from stallwise.backends.text import Header, decimal_mark, parse_number, split_line
from stallwise.schemas.counters import Device
from stallwise.schemas.errors import InputError

SAMPLES_TIMED = 1000  # the first rows tell which run a table of samples is of
# Our name for a column, then its names in the tools and their versions.
_NUMBER_COLUMNS = {
    "dispatch": ("dispatch_id", "index"),
    "process": ("process_id", "pid"),
    "vgprs": ("vgpr_count", "arch_vgpr", "vgpr"),
    "agprs": ("accum_vgpr_count", "accum_vgpr"),
    "sgprs": ("sgpr_count", "sgpr"),
    "lds_bytes": ("lds_block_size", "lds_per_workgroup", "group_segment_size", "lds"),
    "scratch_bytes": ("scratch_size", "scratch_per_workitem", "private_segment_size", "scr"),
    "wave_size": ("wave_size",),
    "gpu": ("gpu-id", "gpu_id"),
    "stream": ("stream_id",),
    "correlation": ("correlation_id",),
}
_COLUMNS = {
    **_NUMBER_COLUMNS,
    "kernel": ("kernel_name", "kernelname"),
    "agent": ("agent_id",),
    "start": ("start_timestamp", "beginns"),
    "end": ("end_timestamp", "endns"),
    "queued": ("dispatchns",),
    "grid": ("grid_size", "grd"),
    "block": ("workgroup_size", "wgr"),
}
_GRID, _BLOCK = ([f"{name}_size_{axis}" for axis in "xyz"] for name in ("grid", "workgroup"))
_NOT_A_COUNTER = re.compile(
    r"(|kind|guid|tid|fbar|sig|obj|xcc_index|node|\w*[-_]id|queue.index|completens|duration(ns)?|unnamed.*)(_\d+)?"
)
_NOT_A_KERNEL = re.compile(
    r"(__)?hip[A-Z]\w*|hsa_\w+|nccl(?!Dev|Kernel)[A-Z]\w*|roc(Dec|Jpeg|tx)\w+|Copy(Host|Device)To(Host|Device)"
    r"|[A-Z_]+_API(_EXT)?|KERNEL_DISPATCH|(SCRATCH_)?MEMORY(_[A-Z_]+)?"
)
OTHER_STATISTICS = re.compile(r"(_api|domain|memory_copy|memory_allocation|\.(hip|hsa|copy|roctx))_stats\.csv$", re.I)


class NotKernelsError(InputError):
    """A table that says nothing of the GPU's work, and is no fault beside one that does."""


def _wide_counters(header: Header) -> list[str]:
    """The columns that hold counters, less a later pass's repeats and the channels of a counter that has a sum."""
    known = {name for names in _COLUMNS.values() for name in names} | {*_GRID, *_BLOCK}
    present = set(header.columns)

    def is_counter(name: str) -> bool:
        repeat, channel = re.fullmatch(r"(.+)[_.]\d+", name), re.fullmatch(r"(.+)\[\d+\]", name)
        if (repeat and repeat[1] in present) or (channel and f"{channel[1]}_sum" in present):
            return False
        return name not in known and not _NOT_A_COUNTER.fullmatch(name)

    return [name for name in dict.fromkeys(header.columns) if is_counter(name)]


def _agents(table: Table, column: str) -> Any:
    """`Agent 4` is a node id. `GPU 0`, the numbering by type, is not."""
    labels = table.texts(column, lambda text: text.lower().removeprefix("agent"))
    return np.array([parse_number(label) for label in labels.categories], dtype=float)[labels.codes]


def _agent_numbers(table: Table, column: str) -> Any:
    """In either numbering."""
    labels = table.texts(column, lambda text: re.sub(r"^\D+", "", text))
    return np.array([parse_number(label) for label in labels.categories], dtype=float)[labels.codes]


def _times(table: Table, found: dict[str, str], numbers: dict[str, Any], notes: list[str]) -> tuple[Any, Any] | None:
    """Where the timestamps were rounded, a column of durations goes into `numbers`."""
    if not {"start", "end"} <= found.keys():
        return None
    try:
        start, end = table.whole_numbers(found["start"]), table.whole_numbers(found["end"])
        queued = table.whole_numbers(found["queued"]) if "queued" in found else start
    except RoundedError as error:
        numbers["duration_ns"] = table.integers("durationns")
        lost = "only durations are known" if "durationns" in table.names else "its times are lost"
        notes.append(f"{error}, so {lost}. Pass the file as the profiler wrote it.")
        return None
    check_times(table.path, start, end)
    if np.mean((start < queued) & (queued < end)) > 0.5:
        notes.append(
            f"In {table.path.name} kernels begin before they were dispatched, so its times were not used. "
            "Legacy rocprof's times are wrong while it counts; take them from a run without counters."
        )
        return None
    return start, end


def _appended(run: Run, header: Header, table: Table, rows: pd.DataFrame) -> list[pd.DataFrame]:
    """The rows of each run in the file."""
    ids = rows[[name for name in ("process", "dispatch", "correlation", "counter") if name in rows]]
    numbers = runs_by_header(ids, table.headers)
    if not numbers[-1] and "counter" not in rows:
        numbers = runs_by_time(ids, rows["start"])
    if not numbers[-1]:
        return [rows]
    run.file_notes.append(appended_note(header, numbers[-1] + 1))
    return [own for _, own in rows.groupby(numbers)]


def read_dispatches(header: Header) -> list[Run]:
    """A kernel trace, or counters with a row (long) or a column (wide) for each."""
    present = set(header.columns)
    found = {ours: name for ours, names in _COLUMNS.items() for name in reversed(names) if name in present}
    is_long = {"counter_name", "counter_value"} <= present
    by_axis = {*_GRID, *_BLOCK} <= present
    if is_long:
        found.pop("correlation", None)  # only a timeline needs it
    wide = [] if is_long or by_axis else _wide_counters(header)
    wanted = [found["kernel"], *found.values(), *_GRID, *_BLOCK, "counter_name", "counter_value", "durationns", *wide]
    table = Table(header, wanted, unquoted="kernelname" if "kernelname" in present else None)

    run = Run(header.path, static_lds_only="lds_block_size" in present)
    numbers = {ours: table.integers(found[ours]) for ours in _NUMBER_COLUMNS if ours in found}
    if "agent" in found:
        numbers["agent"] = _agents(table, found["agent"])
        if np.isnan(numbers["agent"]).any():
            numbers.setdefault("gpu", _agent_numbers(table, found["agent"]))
    grid, block = (_GRID, _BLOCK) if by_axis else ([found.get("grid", "")], [found.get("block", "")])
    rows = dispatch_table(
        header.path,
        table.texts(found["kernel"]),
        numbers,
        _times(table, found, numbers, run.notes),
        grid=[table.integers(name) for name in grid],
        block=[table.integers(name) for name in block],
    )
    # A timestamp that was cut ends before it starts, which is refused.
    run.file_notes += cut_notes(header, set(table.names) - {found.get("end"), "durationns"})
    if is_long:
        table.check_fractions("counter_value")
        rows = rows.assign(counter=table.texts("counter_name"), value=table.numbers("counter_value"))
        runs = [
            each
            for own in _appended(run, header, table, rows)
            for each in by_process(
                run,
                *gather_counts(run, own.drop(columns=["counter", "value"]), own["counter"].array, own["value"].array),
            )
        ]
    else:
        spelled = dict(zip(header.columns, map(str.strip, split_line(header.text, header.separator)), strict=True))
        counts = {spelled[name]: table.numbers(name) for name in wide if not table.is_text(name)}
        by_row = pd.DataFrame(counts) if counts else None
        runs = [each for own in _appended(run, header, table, rows) for each in by_process(run, own, by_row)]
    run.file_notes += table.notes
    return runs


def _traced(header: Header, texts: list[str], numbers: dict[str, str]) -> tuple[Table, pd.DataFrame]:
    if "start_timestamp" not in header.columns:
        raise InputError(f"{header.path} lacks the column Start_Timestamp. Pass the file as the profiler wrote it.")
    numbers = {**numbers, "process": "process_id", "correlation": "correlation_id"}
    try:
        table = Table(header, [*texts, "start_timestamp", "end_timestamp", *numbers.values()])
        times = {edge: table.whole_numbers(f"{edge}_timestamp") for edge in ("start", "end")}
    except NoRowsError as error:
        raise NotKernelsError(str(error)) from None
    except RoundedError as error:
        raise InputError(f"{error}, so its times are lost. Pass the file as the profiler wrote it.") from None
    check_times(header.path, times["start"], times["end"])
    rows = pd.DataFrame({**times, **{ours: table.integers(theirs) for ours, theirs in numbers.items()}})
    if runs_by_header(rows[["process", "correlation"]], table.headers)[-1]:
        raise InputError(f"{header.path} holds several runs, appended to each other. Split it at its headers.")
    return table, rows


def read_calls(header: Header) -> list[Run]:
    """An API trace or a marker trace; `Domain` tells them apart."""
    table, rows = _traced(header, ["domain", "function"], {"thread": "thread_id"})
    rows = rows.assign(domain=table.texts("domain"), name=table.texts("function"))
    notes = cut_notes(header, ())
    return [Run(header.path, activity=host_activity(header.path, rows, notes), file_notes=notes)]


def read_copies(header: Header) -> list[Run]:
    agents = {"source": "source_agent_id", "destination": "destination_agent_id"}
    table, rows = _traced(header, ["direction", *agents.values()], {"stream": "stream_id", "bytes": "bytes"})
    direction = pd.Series(table.texts("direction", str.upper))
    rows = rows.assign(
        from_gpu=direction.str.contains("DEVICE_TO_"),
        to_gpu=direction.str.contains("_TO_DEVICE"),
        **{ours: _agent_numbers(table, theirs) for ours, theirs in agents.items()},
    )
    notes = cut_notes(header, ())
    return [Run(header.path, activity=copy_activity(header.path, rows, notes), file_notes=notes)]


def _missing_kernels(table: Table, times: Any) -> list[str]:
    """Each row has its share of the whole run, so the shares show what is gone."""
    with suppress(InputError):
        shares = table.numbers("percentage")
        are_shares = len(shares) > 1 and np.allclose(
            shares * times.sum(), times * shares.sum(), rtol=0.01, atol=0.01 * times.sum()
        )
        if are_shares and 1.01 < shares.sum() < 99:  # fractions of 1 are a spreadsheet's
            return [
                f"The kernels in {table.path} hold {shares.sum():.0f}% of their run's time, so it is cut short or "
                "rows were removed. Totals and shares cover only these kernels."
            ]
    return []


def read_statistics(header: Header) -> list[Run]:
    used = ["name", "calls", "totaldurationns", "maxns"]
    table = Table(header, [*used, "averagens", "percentage"], unquoted="name")  # fractions show the decimal mark
    names = table.texts("name")
    if OTHER_STATISTICS.search(header.path.name) or all(map(_NOT_A_KERNEL.fullmatch, names.categories)):
        raise NotKernelsError(
            f"{header.path} holds statistics of API calls or copies, such as {str(names[0])[:60]}, not of kernels. "
            "Pass the kernel_stats.csv or kernel_trace.csv of `rocprofv3 --kernel-trace --stats`."
        )
    numbers = {"calls": table.integers("calls"), "duration_ns": table.integers("totaldurationns")}
    if not ((numbers["calls"] >= 1) & (numbers["duration_ns"] >= 0)).all():
        raise InputError(f"{header.path} has a row without its calls or its total time. Copy or capture it again.")
    longest = table.numbers("maxns")
    numbers["longest_ns"] = np.where((longest > 0) & (longest <= numbers["duration_ns"]), longest, np.nan)
    rows = dispatch_table(header.path, names, numbers)
    is_sum = rows["kernel"].str.fullmatch("(grand )?total|sum", case=False) & (2 * rows["calls"] == rows["calls"].sum())
    run = Run(header.path, dispatches=rows[~is_sum].reset_index(drop=True), statistics=True)
    run.file_notes += [*table.notes, *(_missing_kernels(table, numbers["duration_ns"]) or cut_notes(header, used))]
    if (repeats := np.bincount(names.codes).max()) > 1:
        run.file_notes.append(appended_note(header, repeats))
    return [run]


def _active_lanes(table: Table) -> Any:
    """A spreadsheet keeps 15 digits of a mask, however it shows them."""
    with suppress(RoundedError):
        masks = table.whole_numbers("exec_mask")
        if not len(longest := masks[masks >= 10**19]) or (longest % 10**5).any():
            return np.bitwise_count(masks)
    table.notes.append(f"A spreadsheet has rounded column exec_mask of {table.path.name}, so active lanes are unknown.")
    return np.nan


def _first_times(header: Header) -> tuple[int, int] | None:
    rows = (dict(zip(header.columns, map(str.strip, row), strict=False)) for _, row in header.rows())
    stamps = [row.get("sample_timestamp", "") for row in islice(rows, SAMPLES_TIMED) if row.get("dispatch_id") != "0"]
    times = [int(stamp) for stamp in stamps if re.fullmatch(r"[1-9][0-9]{0,18}", stamp)]
    return (min(times), max(times)) if times else None


def read_samples(header: Header) -> list[Run]:
    stochastic = ["wave_issued_instruction", "instruction_type", "stall_reason"]
    table = Table(header, ["exec_mask", "dispatch_id", "instruction", "instruction_comment", *stochastic], tally=True)
    rows = pd.DataFrame(
        {
            "dispatch": table.integers("dispatch_id"),
            "isa": table.texts("instruction"),
            "comment": table.texts("instruction_comment"),
            "address": -1,
            "lanes": _active_lanes(table),
            "samples": table.tallies(),
        }
    )
    if rows["dispatch"].isna().any():
        raise InputError(f"{header.path} has a row without a dispatch id, which is no sample. Remove that row.")
    samples = Samples("host_trap", rows.assign(issued=False, type="", reason=""), _first_times(header))
    if set(stochastic) <= set(header.columns):
        samples.method = "stochastic"
        samples.rows["issued"] = table.numbers("wave_issued_instruction") > 0
        samples.rows["type"] = table.texts("instruction_type", short_name)
        samples.rows["reason"] = table.texts("stall_reason", short_name)
    notes = [*table.notes, *cut_notes(header, table.names)]
    if table.headers:
        notes.append(f"{header.path} repeats its header, as runs appended to each other do. All samples are added up.")
    return [Run(header.path, samples=samples, file_notes=notes)]


def read_system(header: Header) -> list[Run]:
    """rocprof-compute's sysinfo.csv. Only what it says about the GPU is kept."""
    row = next((row for _, row in header.rows() if any(cell.strip("- ") for cell in row)), [])
    if len(row) < len(header.columns):
        raise InputError(f"{header.path} is cut short. Copy it again.")
    fields = {name: cell.strip() for name, cell in zip(header.columns, row, strict=False)}
    dies, l2_kib = positive(fields, "num_xcd"), positive(fields, "gpu_l2", "l2")
    bandwidth = fields.get("hbm_bw") or fields.get("hbmbw") or ""
    device = Device(
        vendor="amd",
        name=re.sub(r"_A\d$", "", fields.get("gpu_model") or fields.get("name") or "").upper() or None,
        device_id=positive(fields, "gpu_chip_id", "chip_id"),
        arch=(fields.get("gpu_arch") or fields.get("gpu_soc") or "").lower() or None,
        units=positive(fields, "cu_per_gpu", "numcu"),
        schedulers_per_unit=positive(fields, "simd_per_cu", "numsimd"),
        wave_size=positive(fields, "wave_size", "wavesize"),
        max_waves_per_unit=positive(fields, "max_waves_per_cu", "maxwavespercu"),
        l2_bytes=l2_kib and l2_kib * 1024 * (dies or 1),
        dies=dies,
        max_clock_mhz=positive(fields, "max_sclk", "sclk"),
        peak_gbps=parse_number(bandwidth, decimal_mark(header.path, {bandwidth}, header.separator)) or None,
    )
    return [Run(header.path, devices={-1: device}, file_notes=cut_notes(header, ["num_xcd", "hbm_bw", "hbmbw"]))]

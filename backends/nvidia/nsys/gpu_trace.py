"""The CSV of `nsys stats --report cuda_gpu_trace`: GPU work, without the host's side."""

import re
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from stallwise.backends.csv_blocks import BLOCK_BYTES
from stallwise.backends.csv_table import RoundedError, Table
from stallwise.backends.nvidia.nsys.shapes import shape_texts
from stallwise.backends.text import MAX_CELL_CHARACTERS, Header
from stallwise.backends.timelines.folders import joined_runs_note
from stallwise.backends.timelines.joining import profile_of
from stallwise.backends.timelines.unmeasured import measured
from stallwise.schemas.counters import Device
from stallwise.schemas.errors import InputError
from stallwise.schemas.profile import Profile
from stallwise.schemas.timeline import GPU_OP_COLUMNS, NO_ROW, Direction, GpuOpKind, Timeline, table_of

SIGNATURE = frozenset({"corrid", "grdx", "strm", "name"})
MAX_RUNS = 16  # rows that were sorted go back in time far more often
_NANOSECONDS = {"ns": 1, "nsec": 1, "us": 1e3, "usec": 1e3, "µs": 1e3, "μs": 1e3}
_NANOSECONDS |= {"ms": 1e6, "msec": 1e6, "s": 1e9, "sec": 1e9}
_BYTES = {"b": 1, "kb": 1e3, "mb": 1e6, "gb": 1e9, "kib": 2**10, "mib": 2**20, "gib": 2**30}
_MAX_NS = 2.0**62
_GRID, _BLOCK = ([f"{name}{axis}" for axis in "xyz"] for name in ("grd", "blk"))
_KINDS: dict[GpuOpKind, str] = {"set": r"\[CUDA memset", "copy": r"\[CUDA .*memcpy", "graph": r"\[CUDA graph"}
_DIRECTIONS: dict[Direction, str] = {
    "to_device": r"Hto[DA]|Host-to-(Device|Array)",
    "to_host": r"[DA]toH|(Device|Array)-to-Host",
    "on_device": r"[DA]to[DA]|(Device|Array)-to-(Device|Array)",
    "peer": r"PtoP|Peer-to-Peer",
}
_IS_PAGEABLE = {"pageable": 1.0, "pinned": 0.0}
_DEVICE = r"(?P<name>.*?)\s*\((?P<number>\d{1,9})\)$"
_THOUSANDS = re.compile(r"\d{1,3}([.,]\d{3})*")
_OTHER_REPORT = re.compile(rb'\n"?(?:Processing \[|Generating SQLite|Time \(%\))', re.I)
_HEADER_AGAIN = re.compile(rb'\n"?Start \(', re.I)
_AGAIN = "Export it again with `nsys stats --report cuda_gpu_trace --format csv`, or pass the SQLite export."


def _with_unit(header: Header, quantity: str, units: dict[str, float]) -> tuple[str, float] | None:
    for column in header.columns:
        if (match := re.fullmatch(rf"{quantity}\s*\((.+)\)", column)) and match[1] in units:
            return column, units[match[1]]
    return None


def _whole_nanoseconds(table: Table, column: str, numbers: Any) -> Any:
    """Nanoseconds have no fraction, so 1.500 is a locale's way to write 1500."""
    try:
        whole = table.whole_numbers(column)
    except RoundedError as error:
        raise InputError(f"{error}, so its times are lost. {_AGAIN}") from None
    if not (numbers >= 1000).any() or (whole != np.nan_to_num(numbers)).any():
        texts = table.texts(column)
        if all(map(_THOUSANDS.fullmatch, texts[np.isfinite(numbers)].unique())):
            return np.array([float(re.sub(r"\D", "", text) or 0) for text in texts.categories])[texts.codes]
    return whole


def _nanoseconds(table: Table, column: str, scale: float) -> Any:
    """NO_ROW where a cell is empty or holds no possible time."""
    numbers = table.numbers(column)
    values = _whole_nanoseconds(table, column, numbers) if scale == 1 else np.rint(numbers * scale)
    is_usable = np.isfinite(numbers) & (values >= 0) & (values < _MAX_NS)
    return np.where(is_usable, np.where(is_usable, values, 0).astype(np.int64), NO_ROW)


def _classified(names: pd.Categorical, patterns: dict[Any, str], otherwise: str | None) -> Any:
    found = [
        next((key for key, pattern in patterns.items() if re.search(pattern, name, re.I)), otherwise)
        for name in names.categories
    ]
    return np.array(found, dtype=object)[names.codes]


def _has_below_header(header: Header, pattern: re.Pattern[bytes]) -> bool:
    with header.path.open("rb") as file:
        for _ in range(header.line):
            file.readline()
        while block := file.read(BLOCK_BYTES):
            if pattern.search(b"\n" + block + file.readline(MAX_CELL_CHARACTERS)):
                return True
    return False


def _joined(path: Path) -> InputError:
    return InputError(
        f"{path} holds several runs or reports, one below the other, and each run counts time from its own start. "
        f"Keep one in the file. {_AGAIN}"
    )


def _runs_apart(header: Header, ops: pd.DataFrame) -> tuple[pd.DataFrame, list[str]]:
    """nsys sorts its rows by time, and numbers each run's calls anew. A graph's kernels share their call."""
    parts = (ops["start_ns"].diff() < 0).cumsum()
    calls = ops[["device", "correlation", "name"]].assign(part=parts)[ops["correlation"] > 0]
    is_repeated = calls.duplicated(["device", "correlation"]).any()
    if (parts.any() or is_repeated) and _has_below_header(header, _HEADER_AGAIN):
        raise _joined(header.path)
    calls = calls.drop_duplicates()
    again = calls.duplicated(["device", "correlation", "name"]).groupby(calls["part"]).mean()
    if 1 < len(again) <= MAX_RUNS and (again.iloc[1:] > 0.5).all():
        # Each counts time from its own start, so they are put one after the other.
        offsets = parts.map(ops["end_ns"].groupby(parts).max().cumsum().shift(fill_value=0))
        ops = ops.assign(process=parts, start_ns=ops["start_ns"] + offsets, end_ns=ops["end_ns"] + offsets)
        return ops, [joined_runs_note(len(again))]
    if not calls.drop_duplicates(["device", "correlation", "part"]).duplicated(["device", "correlation"]).any():
        return ops, []
    return ops, [
        "The rows go back in time and repeat their calls' ids. Unless they were only sorted, the file joins several "
        "runs: totals add them up, and steps and idle time are wrong. Pass one run's own export."
    ]


def _check_last_name(path: Path, names: pd.Categorical) -> list[str]:
    """The name is the last cell, so a cut in it leaves the row as wide as the header."""
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - MAX_CELL_CHARACTERS))
        unended = file.read().replace(b"\r", b"\n").rpartition(b"\n")[2]
    last = str(names[-1])
    is_unique = (names == last).sum() == 1
    is_stump = is_unique and any(name.startswith(last) and name != last for name in names.categories)
    is_open = any(last.count(left) > last.count(right) for left, right in ("()", "[]"))
    if "" in names.categories or unended.count(b'"') % 2 or (unended and (is_stump or is_open)):
        raise InputError(f"{path} is cut short or damaged: a row's name is missing or incomplete. {_AGAIN}")
    if unended and is_unique and not unended.rstrip().endswith((b'"', b")", b"]")):
        return ["The file has no last line end, so it may be cut short inside its last kernel's name."]
    return []


def _ids(values: Any) -> Any:
    return np.nan_to_num(np.asarray(values, dtype=float), nan=NO_ROW).astype(np.int64)


def read_gpu_trace(header: Header) -> Profile:
    start, duration = (_with_unit(header, quantity, _NANOSECONDS) for quantity in ("start", "duration"))
    if not (start and duration and {"device", "srcmemkd", "dstmemkd"} <= set(header.columns)):
        raise InputError(f"{header.path} lacks its start, duration, device or memory columns, or their units. {_AGAIN}")
    size, scale = _with_unit(header, "bytes", _BYTES) or ("", 1)
    wanted = [start[0], duration[0], size, "name", "corrid", "strm", "device", "srcmemkd", "dstmemkd", *_GRID, *_BLOCK]
    wanted += [name for name in header.columns if name.startswith("stcsmem")]  # its 0.000 shows the decimal mark
    if _has_below_header(header, _OTHER_REPORT):
        raise _joined(header.path)
    table = Table(header, wanted)
    names = table.texts("name", lambda name: " ".join(name.split()))
    notes = _check_last_name(header.path, names)
    kind = _classified(names, _KINDS, "kernel")
    direction = np.where(kind == "copy", _classified(names, _DIRECTIONS, None), np.array(None))
    source, destination = (pd.Series(table.texts(side, str.lower), dtype=object) for side in ("srcmemkd", "dstmemkd"))
    labels = table.texts("device")
    gpus = pd.Series(labels.categories, dtype=object).str.extract(_DEVICE)
    starts, lengths = _nanoseconds(table, *start), _nanoseconds(table, *duration)
    is_managed = _classified(names, {"managed": "Unified"}, None) == "managed"
    sizes = np.rint(table.numbers(size) * scale)
    ops = {
        "start_ns": starts,
        "end_ns": starts + lengths,
        "process": np.zeros(len(table), dtype=np.int64),
        "kind": kind,
        "name": np.asarray(names, dtype=object),
        "device": _ids(gpus["number"])[labels.codes],
        "stream": _ids(table.numbers("strm")),
        "correlation": _ids(table.numbers("corrid")),
        "grid": shape_texts(pd.DataFrame({axis: table.numbers(axis) for axis in _GRID})),
        "block": shape_texts(pd.DataFrame({axis: table.numbers(axis) for axis in _BLOCK})),
        "bytes": np.where(sizes > 0, sizes, np.nan),  # a small copy is rounded to 0
        "direction": direction,
        "migration": np.where(kind == "copy", is_managed & ~(table.numbers("corrid") > 0), np.nan),
        "pageable": source.where(direction == "to_device", destination.where(direction == "to_host")).map(_IS_PAGEABLE),
    }
    work, unmeasured = measured(header.path, table_of(GPU_OP_COLUMNS, ops), starts == NO_ROW, exact=duration[1] == 1)
    work, of_runs = _runs_apart(header, work)
    notes += unmeasured.notes + of_runs
    if scale > 1 and (kind == "copy").any():
        notes.append("This CSV rounds the sizes of copies, and the smallest to nothing. The SQLite export is exact.")
    if max(start[1], duration[1]) > _NANOSECONDS["us"]:
        notes.append("This CSV rounds times to a coarse unit. Export it with `--timeunit ns` for exact ones.")
    if gpus["name"].nunique() > 1:
        notes.append("Kernels ran on different models of GPU; the one that ran the most is described.")
    name = gpus["name"].iloc[int(np.bincount(labels.codes).argmax())]
    device = Device(vendor="nvidia", name=name if isinstance(name, str) else None)
    profile = profile_of(Timeline(work), device, notes)
    unmeasured.add_to(profile)
    return profile

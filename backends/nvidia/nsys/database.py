"""The SQLite export of an Nsight Systems report."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from stallwise.backends.nvidia.nsys.devices import device_of, gpus_of
from stallwise.backends.nvidia.nsys.diagnostics import Diagnostics
from stallwise.backends.nvidia.nsys.nvtx import ranges_and_operators
from stallwise.backends.nvidia.nsys.shapes import shape_texts
from stallwise.backends.sqlite import Database, open_database
from stallwise.backends.timelines.folders import share_time
from stallwise.backends.timelines.joining import in_order
from stallwise.backends.timelines.nesting import Nesting, by_thread
from stallwise.backends.timelines.unmeasured import Unmeasured, measured
from stallwise.schemas.counters import Device
from stallwise.schemas.profile import UNKNOWN_KERNEL
from stallwise.schemas.timeline import (
    CALL_COLUMNS,
    GPU_OP_COLUMNS,
    HOST_SPAN_COLUMNS,
    NO_ROW,
    RANGE_COLUMNS,
    Direction,
    GpuOpKind,
    StackFrame,
    Timeline,
    table_of,
)

_ID_BITS = 24  # a global id holds a thread in its lowest bits, and a process in the next
_ID_MASK = (1 << _ID_BITS) - 1
_IDS_PER_QUERY = 10_000
_WORK = ["start", "end", "globalPid", "deviceId", "streamId", "correlationId"]
_HOST = ["start", "end", "globalTid"]
_GRID, _BLOCK = ([f"{name}{axis}" for axis in "XYZ"] for name in ("grid", "block"))
# By copyKind. CUDA arrays are on the device, and the last of each kind is a migration of managed memory.
_COPY_KINDS: dict[Direction, tuple[int, ...]] = {
    "to_device": (1, 3, 11),
    "to_host": (2, 4, 12),
    "on_device": (5, 6, 7, 8),
    "peer": (10, 13),
}
_DIRECTIONS = {number: direction for direction, numbers in _COPY_KINDS.items() for number in numbers}
_MIGRATIONS = (11, 12, 13)
_PREFETCH_BY_USER = 1  # a migrationCause
_IS_PAGEABLE = {0: 1.0, 1: 0.0}  # by srcKind or dstKind
_CLOSED_RANGES = "eventType IN (59, 60) AND `end` >= start"  # push and pop; start and end
_DOMAIN_NAMES = "eventType = 75"
# These mark their own calls, which would pass for the program's steps. Our collector leaves out the same.
_LIBRARY_DOMAIN = re.compile(
    "(?i:(lib)?(NCCL|NVSHMEM|CCCL|cuBLAS|cuDNN|cuFFT|cuSOLVER|cuSPARSE|cuTENSOR|TensorRT|DALI|cuDF|cuML|cuGraph|cuVS|RAFT|"
    "RMM|KvikIO))(?![a-z])"
)
_BLOCKING = re.compile(
    r"p?poll|p?select|epoll_p?wait2?|accept4?|recv(from|m?msg)?|readv?|futex|pthread_cond_\w*wait|sem_\w*wait|"
    r"(clock_nano|nano|u)?sleep"
)
MIN_BLOCKED_NS = 200_000


@dataclass(eq=False)
class Session:
    """One report. Its timeline is not yet joined, and counts from `epoch_ns`, a time since 1970."""

    timeline: Timeline
    device: Device
    symbols: dict[str, str]
    notes: list[str]
    epoch_ns: int | None
    unmeasured: Unmeasured = field(default_factory=Unmeasured)
    ranks_note: str | None = None  # where its ranks are inferred


def _texts(database: Database, ids: "pd.Series[int]", absent: str | None = None) -> Any:
    """Only the strings that are asked for are read: others hold the environment."""
    codes, wanted = pd.factorize(ids)
    found: dict[int, str] = {}
    for at in range(0, len(wanted), _IDS_PER_QUERY):
        among = ",".join(str(int(each)) for each in wanted[at : at + _IDS_PER_QUERY])
        rows = database.select("StringIds", ["id", "value"], f"id IN ({among})").dropna()
        found.update(zip(rows["id"], map(str, rows["value"]), strict=True))
    return np.array([found.get(each, absent) for each in wanted], dtype=object)[codes]


def _process(global_ids: "pd.Series[int]") -> Any:
    return (global_ids.to_numpy().clip(0) >> _ID_BITS) & _ID_MASK


def _host_columns(rows: pd.DataFrame) -> dict[str, Any]:
    ids = {"process": _process(rows["globalTid"]), "thread": rows["globalTid"].to_numpy() & _ID_MASK}
    return {"start_ns": rows["start"], "end_ns": rows["end"], **ids}


def _work(rows: pd.DataFrame, kind: GpuOpKind, **more: Any) -> pd.DataFrame:
    columns = {
        "start_ns": rows["start"],
        "end_ns": rows["end"],
        "process": _process(rows["globalPid"]),
        "kind": [kind] * len(rows),
        "device": rows["deviceId"],
        "stream": rows["streamId"],
        "correlation": rows["correlationId"].where(rows["correlationId"] > 0, NO_ROW),
    }
    if "bytes" in rows:
        columns["bytes"] = rows["bytes"].where(rows["bytes"] >= 0)
    return table_of(GPU_OP_COLUMNS, columns | more)


def _kernels(database: Database) -> tuple[pd.DataFrame, dict[str, str]]:
    """With their mangled names."""
    names = ["demangledName", "shortName", "mangledName"]
    rows = database.integers("CUPTI_ACTIVITY_KIND_KERNEL", [*_WORK, *names, *_GRID, *_BLOCK])
    ids = rows["demangledName"].where(rows["demangledName"] != NO_ROW, rows["shortName"])
    full = _texts(database, ids, UNKNOWN_KERNEL)
    symbols = {name: each for name, each in zip(full, _texts(database, rows["mangledName"]), strict=True) if each}
    return _work(rows, "kernel", name=full, grid=shape_texts(rows[_GRID]), block=shape_texts(rows[_BLOCK])), symbols


def _other_work(database: Database) -> Sequence[pd.DataFrame]:
    kinds = ["copyKind", "srcKind", "dstKind", "migrationCause"]
    copies = database.integers("CUPTI_ACTIVITY_KIND_MEMCPY", [*_WORK, "bytes", *kinds])
    is_managed = copies["copyKind"].isin(_MIGRATIONS)
    migration = is_managed & (copies["migrationCause"] != _PREFETCH_BY_USER)
    direction = pd.Series([_DIRECTIONS.get(kind) for kind in copies["copyKind"].tolist()], dtype=object)
    host_memory = copies["srcKind"].where(direction == "to_device", copies["dstKind"].where(direction == "to_host"))
    sets = database.integers("CUPTI_ACTIVITY_KIND_MEMSET", [*_WORK, "bytes"])
    graphs = database.integers("CUPTI_ACTIVITY_KIND_GRAPH_TRACE", [*_WORK, "graphId"])
    return (
        _work(
            copies,
            "copy",
            direction=direction,
            pageable=host_memory.map(_IS_PAGEABLE).mask(is_managed),
            migration=migration,
        ),
        _work(sets, "set"),
        _work(graphs, "graph", name=[f"CUDA graph {number}" for number in graphs["graphId"].tolist()]),
    )


def _calls(database: Database) -> pd.DataFrame:
    rows = database.integers("CUPTI_ACTIVITY_KIND_RUNTIME", [*_HOST, "correlationId", "nameId"], "`end` >= start")
    names = _texts(database, rows["nameId"], "(unknown call)")
    return table_of(CALL_COLUMNS, {**_host_columns(rows), "name": names, "correlation": rows["correlationId"]})


def _nvtx(database: Database, where: str) -> pd.DataFrame:
    rows = database.integers("NVTX_EVENTS", [*_HOST, "textId", "domainId"], where)
    texts = database.select("NVTX_EVENTS", ["text"], where)["text"].astype(object)
    names = np.where(texts.isna(), _texts(database, rows["textId"], ""), texts.map(str))
    return table_of(RANGE_COLUMNS, {**_host_columns(rows), "name": names}).assign(domain=rows["domainId"])


def _marked(database: Database) -> pd.DataFrame:
    """A range in a domain is `domain@name`. Each process numbers its domains in its own way."""
    ranges, domains = _nvtx(database, _CLOSED_RANGES), _nvtx(database, _DOMAIN_NAMES)
    keys = ["process", "domain"]
    domains = domains[domains["domain"] > 0].drop_duplicates(keys)
    domain = ranges[keys].merge(domains, how="left", on=keys)["name"]
    ranges.loc[domain.notna(), "name"] = domain.dropna() + "@" + ranges["name"][domain.notna()]
    return ranges[~domain.isin(list(filter(_LIBRARY_DOMAIN.match, domains["name"])))].drop(columns="domain")


def _blocked(database: Database, calls: pd.DataFrame) -> tuple[pd.DataFrame, list[tuple[StackFrame, ...]]]:
    """The system functions in which a thread that calls CUDA slept, other than within such a call."""
    rows = database.integers("OSRT_API", [*_HOST, "nameId"], f"`end` - start >= {MIN_BLOCKED_NS}")
    waits = table_of(RANGE_COLUMNS, {**_host_columns(rows), "name": _texts(database, rows["nameId"], "")})
    waits = waits[waits["name"].isin(list(filter(_BLOCKING.fullmatch, waits["name"].unique())))]
    if len(waits := in_order(waits.merge(calls[["process", "thread"]].drop_duplicates()))):
        waits = waits[Nesting(by_thread(in_order(calls))).around(by_thread(waits)) == NO_ROW]
        waits = waits[Nesting(by_thread(waits)).parents == NO_ROW]
    stacks, names = pd.factorize(waits["name"])
    spans = table_of(HOST_SPAN_COLUMNS, {**dict(waits.drop(columns="name")), "stack": stacks})
    return spans, [(StackFrame(None, None, name),) for name in names]


def _pauses(database: Database, calls: pd.DataFrame) -> pd.DataFrame:
    """What the profiler did on threads of its own held nothing up."""
    rows = database.integers("PROFILER_OVERHEAD", [*_HOST, "nameId"], "`end` > start")
    pauses = table_of(RANGE_COLUMNS, {**_host_columns(rows), "name": _texts(database, rows["nameId"], "profiler")})
    return in_order(pauses.merge(calls[["process", "thread"]].drop_duplicates()))


def _ranks(database: Database, ops: pd.DataFrame) -> tuple[dict[int, int], str | None]:
    """By process: as MPI says, or else inferred for processes that work at one time, each on a GPU of its own."""
    spans = ops.groupby("process").agg(start=("start_ns", "min"), end=("end_ns", "max"))
    if len(spans) < 2:
        return {}, None
    said = database.integers("MPI_RANKS", ["globalTid", "rank"])
    ranks = dict(zip(_process(said["globalTid"]).tolist(), said["rank"].tolist(), strict=True))
    if ranks.keys() >= set(spans.index):
        return {process: ranks[process] for process in spans.index.tolist()}, None
    gpus = gpus_of(database, ops)
    if gpus["device"].is_unique:
        numbers, order = gpus["device"].tolist(), "their GPUs"
    else:  # each sees only its own GPU
        numbers, order = list(range(len(gpus))), "their process ids"
    are_apart = gpus["device"].is_unique or (gpus["gpuId"].is_unique and gpus["gpuId"].notna().all())
    if not (are_apart and share_time(spans.to_numpy().tolist())):
        return {}, None
    note = f"The export names no ranks, so its {len(gpus)} processes are numbered by {order}."
    return dict(zip(gpus["process"].tolist(), numbers, strict=True)), note


def _session(database: Database, report: Path) -> Session:
    kernels, symbols = _kernels(database)
    ops = pd.concat([kernels, *_other_work(database)], ignore_index=True)
    ops, unmeasured = measured(report, ops, unset=(ops["start_ns"] == NO_ROW) | (ops["end_ns"] == 0))
    diagnostics = Diagnostics(database)
    notes = [*unmeasured.notes, *diagnostics.notes, *database.notes]
    if ops.empty:
        raise diagnostics.no_work(report, int(_calls(database)["name"].str.contains("Launch").sum()))
    if graphs := int((ops["kind"] == "graph").sum()):
        notes.append(
            f"{graphs} replays of CUDA graphs were recorded whole, so their kernels are not listed and the gaps inside "
            "them count as busy. Capture with `nsys profile --cuda-graph-trace=node` to see them."
        )
    calls = _calls(database)
    ranges, operators = ranges_and_operators(_marked(database), calls)
    if len(operators):
        notes.append("Every operator was marked with NVTX, which slows the host by an amount that is not known.")
    timeline = Timeline(ops, calls, operators, ranges, pauses=_pauses(database, calls))
    timeline.host_spans, timeline.stacks = _blocked(database, calls)
    if diagnostics.notes:
        timeline.lost = in_order(table_of(RANGE_COLUMNS, dict(diagnostics.lost(ops, calls))))
    timeline.ranks, ranks_note = _ranks(database, ops)
    epochs = database.integers("TARGET_INFO_SESSION_START_TIME", ["utcEpochNs"])["utcEpochNs"].tolist()
    epoch_ns = next((each for each in epochs if each > 0), None)
    return Session(timeline, device_of(database, ops, notes), symbols, notes, epoch_ns, unmeasured, ranks_note)


def read_database(path: Path, report: Path | None = None) -> Session | None:
    """None if the database is of another kind. `report` is the file that it was just exported from."""
    with open_database(path) as database:
        return _session(database, report or path) if database.columns("StringIds") else None

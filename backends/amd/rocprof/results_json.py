"""rocprofv3's results JSON. Only the fields declared here are built; the rest, command line included, is skipped."""

import codecs
import mmap
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pandas as pd

from stallwise.backends.amd.agents import agent_device
from stallwise.backends.amd.rocprof.activity import unused_notes
from stallwise.backends.amd.rocprof.json_activity import Copy, Correlation, Domain, Handle, Message, Region, activity_of
from stallwise.backends.amd.rocprof.json_samples import Count, Record, Sample, take_samples, tally, with_text
from stallwise.backends.amd.rocprof.registers import signs_in
from stallwise.backends.amd.rocprof.runs import Method, Run, Samples, by_process, dispatch_table, gather_counts
from stallwise.schemas.errors import DamagedError, InputError

TOP_KEY = "rocprofiler-sdk-tool"
MAX_JSON_BYTES = 16 << 30
_GPU = 2
_TOP = re.compile(rb'"%b"\s*:' % TOP_KEY.encode())
_NOT_FINITE = re.compile(rb'"value"\s*:\s*-?(?:NaN|Infinity)')  # a derived counter that divided by zero


class _Size(Record, frozen=True):
    x: Count
    y: Count
    z: Count


class _Launch(Record, frozen=True):
    agent_id: Handle
    kernel_id: int
    dispatch_id: Count
    workgroup_size: _Size
    grid_size: _Size
    group_segment_size: Count | None = None
    private_segment_size: Count | None = None


class _Dispatch(Record, frozen=True):
    dispatch_info: _Launch
    start_timestamp: Count = 0
    end_timestamp: Count = 0
    correlation_id: Correlation = Correlation()
    stream_id: Handle | None = None


class _Symbol(Record, frozen=True):
    kernel_id: int = 0
    kernel_name: str = ""
    formatted_kernel_name: str = ""
    arch_vgpr_count: Count | None = None
    accum_vgpr_count: Count | None = None
    sgpr_count: Count | None = None


class _Counter(Record, frozen=True):
    id: Handle
    name: str


class _Value(Record, frozen=True):
    counter_id: Handle
    value: float | None


class _Collection(Record, frozen=True):
    dispatch_data: _Dispatch
    records: list[_Value]


class _Unused(Record, frozen=True):
    """Records that are only named in a warning."""

    hsa_api: list[Record] = []
    rccl_api: list[Record] = []
    rocdecode_api: list[Record] = []
    rocjpeg_api: list[Record] = []
    scratch_memory: list[Record] = []
    memory_allocation: list[Record] = []


class _Buffers(_Unused, frozen=True):
    kernel_dispatch: list[_Dispatch] = []
    memory_copy: list[Copy] = []
    hip_api: list[Region] = []
    marker_api: list[Region] = []
    pc_sample_stochastic: list[Sample] | int = []  # a number is an index into the tallies of take_samples
    pc_sample_host_trap: list[Sample] | int = []


class _Callbacks(Record, frozen=True):
    counter_collection: list[_Collection] = []


class _Strings(Record, frozen=True):
    pc_sample_instructions: list[str] = []
    pc_sample_comments: list[str] = []
    buffer_records: list[Domain] = []
    marker_api: list[Message] = []


class _Metadata(Record, frozen=True):
    pid: Count | None = None


class _Process(Record, frozen=True):
    metadata: _Metadata = _Metadata()
    agents: list[dict[str, Any]] = []
    counters: list[_Counter] = []
    kernel_symbols: list[_Symbol] = []
    strings: _Strings = msgspec.field(default_factory=_Strings)
    buffer_records: _Buffers = msgspec.field(default_factory=_Buffers)
    callback_records: _Callbacks = msgspec.field(default_factory=_Callbacks)


class _Results(Record, frozen=True):
    processes: list[_Process] = msgspec.field(name=TOP_KEY)


def _parse(data: mmap.mmap) -> tuple[_Results, list[pd.DataFrame]]:
    document, tallies = take_samples(data) or (data, [])
    if _NOT_FINITE.search(document):
        document = _NOT_FINITE.sub(b'"value":null', document)
    start = len(codecs.BOM_UTF8) if data[:3] == codecs.BOM_UTF8 else 0
    with memoryview(document) as whole, whole[start:] as text:
        return msgspec.json.decode(text, type=_Results), tallies


def _decode(path: Path) -> tuple[_Results, list[pd.DataFrame]]:
    if path.stat().st_size > MAX_JSON_BYTES:
        raise InputError(f"{path} is over {MAX_JSON_BYTES >> 30} GiB. Capture a shorter run, or write CSV.")
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        try:
            return _parse(data)
        except RecursionError:
            cause = "is nested too deeply to be rocprofv3's results"
        except msgspec.ValidationError as error:
            cause = f"is not laid out as rocprofv3's results are ({error})"
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            if len(list(islice(_TOP.finditer(data), 2))) > 1:
                raise InputError(f"{path} holds several runs, appended to each other. Pass the file of one.") from None
            cause = f"is cut short or damaged ({error})"
    raise DamagedError(f"{path} {cause}. Copy or capture it again.")


def _dispatches(path: Path, process: _Process, records: list[_Dispatch], nodes: dict[int, int]) -> pd.DataFrame:
    by_id = {symbol.kernel_id: symbol for symbol in process.kernel_symbols}
    launches = [record.dispatch_info for record in records]
    symbols = [by_id.get(launch.kernel_id) or _Symbol() for launch in launches]
    numbers = {
        "dispatch": [launch.dispatch_id for launch in launches],
        "agent": [nodes.get(launch.agent_id.handle) for launch in launches],
        "stream": [record.stream_id and record.stream_id.handle for record in records],
        "correlation": [record.correlation_id.internal for record in records],
        "lds_bytes": [launch.group_segment_size for launch in launches],
        "scratch_bytes": [launch.private_segment_size for launch in launches],
        "vgprs": [symbol.arch_vgpr_count for symbol in symbols],
        "agprs": [symbol.accum_vgpr_count for symbol in symbols],
        "sgprs": [symbol.sgpr_count for symbol in symbols],
    }
    return dispatch_table(
        path,
        [symbol.formatted_kernel_name or symbol.kernel_name for symbol in symbols],
        numbers,
        ([record.start_timestamp for record in records], [record.end_timestamp for record in records]),
        grid=[[getattr(launch.grid_size, axis) for launch in launches] for axis in "xyz"],
        block=[[getattr(launch.workgroup_size, axis) for launch in launches] for axis in "xyz"],
    )


def _counted(run: Run, process: _Process, nodes: dict[int, int]) -> list[Run]:
    collections = process.callback_records.counter_collection
    values = [value for collection in collections for value in collection.records]
    if not values:
        return []
    names = {counter.id.handle: counter.name for counter in process.counters}
    counters = [names.get(value.counter_id.handle) for value in values]
    if None in counters:
        raise InputError(f"{run.path} has values of a counter that it does not name. Capture it again.")
    dispatches = _dispatches(run.path, process, [collection.dispatch_data for collection in collections], nodes)
    rows = dispatches.loc[dispatches.index.repeat([len(collection.records) for collection in collections])]
    numbers = np.array([value.value for value in values], dtype=float)
    return by_process(run, *gather_counts(run, rows, np.array(counters, dtype=object), numbers))


def _sampled(run: Run, process: _Process, tallies: list[pd.DataFrame]) -> Iterator[Run]:
    buffers, strings = process.buffer_records, process.strings
    by_method: dict[Method, list[Sample] | int] = {
        "stochastic": buffers.pc_sample_stochastic,
        "host_trap": buffers.pc_sample_host_trap,
    }
    for method, records in by_method.items():
        if isinstance(records, int) and records not in range(len(tallies)):
            raise InputError(f"{run.path} has a number where its samples belong. Capture it again.")
        if records != []:
            rows = tallies[records] if isinstance(records, int) else tally(records)
            rows = with_text(run.path, rows, strings.pc_sample_instructions, strings.pc_sample_comments)
            yield replace(run, samples=Samples(method, rows))


def _runs(path: Path, process: _Process, tallies: list[pd.DataFrame]) -> list[Run]:
    run = Run(path, "json", process=process.metadata.pid)
    nodes = {}
    for position, agent in enumerate(process.agents):
        node, identity = agent.get("logical_node_id"), agent.get("id")
        if agent.get("type") == _GPU and isinstance(identity, dict) and isinstance(identity.get("handle"), int):
            nodes[identity["handle"]] = node if isinstance(node, int) else position
            run.devices[nodes[identity["handle"]]] = agent_device(agent)
    if len({device.arch for device in run.devices.values()}) == 1:  # or else the symbols are of several kinds of GPU
        symbols = process.kernel_symbols
        run.register_signs = signs_in(
            [each.arch_vgpr_count for each in symbols], [each.accum_vgpr_count for each in symbols]
        )
    buffers = process.buffer_records
    run.file_notes += unused_notes(path, (kind for kind in _Unused.__struct_fields__ if getattr(buffers, kind)))
    runs = _counted(run, process, nodes)
    if buffers.kernel_dispatch:
        runs += by_process(run, _dispatches(path, process, buffers.kernel_dispatch, nodes))
    runs += _sampled(run, process, tallies)
    if buffers.memory_copy or buffers.hip_api or buffers.marker_api:
        regions, strings = [*buffers.hip_api, *buffers.marker_api], process.strings
        names = strings.buffer_records, strings.marker_api
        runs.append(
            replace(
                run,
                activity=activity_of(path, run.process, buffers.memory_copy, regions, nodes, *names, run.file_notes),
            )
        )
    return runs or [run]


def read_results(path: Path) -> list[Run]:
    results, tallies = _decode(path)
    return [run for process in results.processes for run in _runs(path, process, tallies)]

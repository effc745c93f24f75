"""The traces that torch.profiler exports, on CUDA and on ROCm."""

from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np
import pandas as pd

from stallwise.backends.timelines.chrome_trace.devices import device_of
from stallwise.backends.timelines.chrome_trace.document import DistributedInfo, Document, Event
from stallwise.backends.timelines.chrome_trace.events import (
    Intervals,
    Trace,
    direction_of,
    each_distinct,
    integers,
    objects,
    row_number,
    stretch,
)
from stallwise.backends.timelines.chrome_trace.operators import Operators
from stallwise.backends.timelines.chrome_trace.overhead import step_pauses, torch_overhead
from stallwise.backends.timelines.chrome_trace.python_frames import PythonFrames, torch_frame
from stallwise.backends.timelines.chrome_trace.recordings import CALLS, GPU_KINDS, WINDOW, Recording
from stallwise.backends.timelines.chrome_trace.untimed import Untimed
from stallwise.backends.timelines.joining import in_order
from stallwise.backends.timelines.merging import tables_of
from stallwise.schemas.timeline import (
    CALL_COLUMNS,
    GPU_OP_COLUMNS,
    NO_ROW,
    RANGE_COLUMNS,
    StackFrame,
    Timeline,
    table_of,
)

_OPERATORS = ("cpu_op", "operator")
_HOST = {*CALLS, *_OPERATORS, "user_annotation", "python_function", "overhead"}
_RANGES_AMONG_OPERATORS = ("ProfilerStep#", "Optimizer.", "enumerate(DataLoader)")  # before `user_annotation` existed
# CUPTI lists other overheads too, such as compiling and loading, but the program pays for those without a profiler.
_PROFILERS_OVERHEAD = ("Buffer Flush", "Instrumentation", "Resource", "Activity Buffer Request")
_FULL_BUFFER = b"Exceeded max GPU buffer count"
_PROFILER_FILE = "torch/profiler/profiler.py"
_GRID_IN_THREADS = ("hipExtModuleLaunchKernel", "hipHccModuleLaunchKernel")


class _GpuArgs(msgspec.Struct, gc=False):
    device: int | None = None
    stream: int | str | None = None
    correlation: int | None = None
    grid: tuple[int, ...] | None = None
    block: tuple[int, ...] | None = None
    bytes: float | None = None
    # PyTorch's cupti_monitor names every copy alike.
    copy_kind: str | int = msgspec.field(default="", name="copy kind")
    source_kind: str | int = msgspec.field(default="", name="src kind")
    destination_kind: str | int = msgspec.field(default="", name="dst kind")


class _CallArgs(msgspec.Struct, gc=False):
    correlation: int | None = None
    external_id: int | None = msgspec.field(default=None, name="External id")
    # ROCm may give these on the call alone.
    size: Any = None
    bytes: Any = None
    grid: tuple[int, ...] | None = None
    block: tuple[int, ...] | None = None


def _complete(categories: dict[str, list[Event]], *names: str) -> list[Event]:
    """Takes them out of `categories`, so that they are freed once they are a table."""
    return [event for name in names for event in categories.pop(name, ()) if event.ph == "X"]


def _kind_of(event: Event) -> str | None:
    category = (event.cat or "").lower()
    return "host" if category in _HOST else GPU_KINDS.get(category)


def _dimensions(sizes: tuple[int, ...] | None) -> str | None:
    return ",".join(map(str, sizes)) if sizes and all(sizes) else None


def _pageable(description: str) -> float:
    return 1.0 if "pageable" in description.lower() else 0.0 if "pinned" in description.lower() else np.nan


def _size(args: _CallArgs) -> float | None:
    text = str(args.size if args.bytes is None else args.bytes)
    return float(text) if text.isdecimal() else None


def _fill_from_hip_calls(args: list[_GpuArgs], calls: Intervals, call_args: list[_CallArgs]) -> None:
    by_id = {own.correlation: (name, own) for name, own in zip(calls.names, call_args, strict=True)}
    by_id.pop(None, None)
    for each in args:
        if (found := by_id.get(each.correlation)) is None:
            continue
        name, call = found
        each.grid, each.block = each.grid or call.grid, each.block or call.block
        if each.bytes is None and "Mem" in name:
            each.bytes = _size(call)
        if name in _GRID_IN_THREADS and each.grid and each.grid == call.grid and each.block and all(each.block):
            each.grid = tuple(-(-threads // size) for threads, size in zip(each.grid, each.block, strict=False))


def _gpu_ops(events: Sequence[Event], calls: Intervals, call_args: list[_CallArgs]) -> pd.DataFrame:
    work = Intervals(events)
    args = work.args(_GpuArgs)
    if any(name.startswith("hip") for name in set(calls.names)):
        _fill_from_hip_calls(args, calls, call_args)
    kinds = each_distinct([event.cat for event in work.events], lambda category: GPU_KINDS[category.lower()])
    copies = np.full(len(args), "", object)
    for row in np.flatnonzero(kinds == "copy").tolist():
        copies[row] = f"{work.names[row]} {args[row].copy_kind} {args[row].source_kind} {args[row].destination_kind}"
    pairs = list(zip(args, work.events, strict=True))
    devices = [event.pid if own.device is None else own.device for own, event in pairs]
    streams = [event.tid if own.stream is None else own.stream for own, event in pairs]
    return work.table(
        GPU_OP_COLUMNS,
        kind=kinds,
        device=each_distinct(devices, row_number).astype(np.int64),
        stream=each_distinct(streams, row_number).astype(np.int64),
        correlation=integers([each.correlation for each in args]),
        grid=each_distinct([each.grid for each in args], _dimensions),
        block=each_distinct([each.block for each in args], _dimensions),
        bytes=np.where(kinds == "kernel", np.nan, np.array([each.bytes for each in args], float)),
        direction=each_distinct(copies, direction_of),
        pageable=each_distinct(copies, _pageable).astype(float),
    )


def _is_profiler(frame: StackFrame) -> bool:
    return (frame.file or "").endswith(_PROFILER_FILE)


def _pauses(frames: PythonFrames, overheads: Sequence[Event]) -> pd.DataFrame:
    own = Intervals([event for event in overheads if event.name in _PROFILERS_OVERHEAD])
    in_python = frames.outermost(_is_profiler)
    names = objects([f"profiler.{torch_frame(name).function}" for name in in_python["name"]])
    in_python["name"] = pd.Series(names, dtype=object)
    # CUPTI's records name no thread.
    return in_order(pd.concat([in_python, own.table(RANGE_COLUMNS, thread=np.full(len(own.names), NO_ROW))]))


def _between_windows(windows: Sequence[Event]) -> pd.DataFrame:
    """Nothing was recorded between two recordings of one process that were appended."""
    own = Intervals([event for event in windows if event.name.startswith("PyTorch Profiler") and event.ts])
    ends, starts = np.maximum.accumulate(own.ends)[:-1], own.starts[1:]
    return table_of(RANGE_COLUMNS, {"start_ns": ends[ends < starts], "end_ns": starts[ends < starts]})


def _after_gpu_work(timeline: Timeline) -> pd.DataFrame:
    """From the end of the last GPU work to that of the last record."""
    start = timeline.gpu_ops["end_ns"].max()
    return stretch(start, max(table["end_ns"].max() for table in tables_of(timeline) if len(table)))


def read_kineto(recording: Recording, document: Document, untimed: Untimed) -> Trace | None:
    """None if no event is of Kineto's kinds. Otherwise it uses up the recording's events."""
    categories = recording.categories
    if categories.keys().isdisjoint({*GPU_KINDS, *CALLS, *_OPERATORS, "user_annotation", "python_function", WINDOW}):
        return None
    untimed.leave_out(_kind_of)
    recording.events.clear()
    categories.pop("ac2g", None)  # these flows only repeat the correlation ids
    frames = PythonFrames(_complete(categories, "python_function"), torch_frame)
    host = _complete(categories, *_OPERATORS)
    ranges = _complete(categories, "user_annotation")
    if marks := [event for event in host if event.name.startswith(_RANGES_AMONG_OPERATORS)]:
        ranges += marks
        host = [event for event in host if not event.name.startswith(_RANGES_AMONG_OPERATORS)]
    operators = Operators(host, categories["fwdbwd"] + categories["forward_backward"])
    first = next(iter(host or ranges), None)
    del host
    operators.table["stack"] = frames.stacks_at(operators.table)

    call_events = Intervals(_complete(categories, *CALLS))
    call_args = call_events.args(_CallArgs)
    calls = call_events.table(CALL_COLUMNS, correlation=integers([each.correlation for each in call_args]))
    calls["thread"] = operators.true_threads(calls, integers([each.external_id for each in call_args]))
    calls["operator"], calls["stack"] = operators.around(calls), frames.stacks_at(calls)
    for table in (operators.table, calls):
        table["module"] = frames.modules_of(table["stack"])

    timeline = Timeline(
        gpu_ops=_gpu_ops(_complete(categories, *GPU_KINDS), call_events, call_args),
        calls=calls,
        operators=operators.table,
        ranges=Intervals(ranges).table(RANGE_COLUMNS),
        host_spans=frames.host_spans(),
        stacks=frames.stacks,
        pauses=_pauses(frames, _complete(categories, "overhead")),
        lost=_between_windows(_complete(categories, WINDOW)),
    )
    if not frames.stacks and len(unseen := step_pauses(timeline)):
        timeline.pauses = in_order(pd.concat([timeline.pauses, unseen]))
    timeline.overhead = torch_overhead(timeline)
    notes = ["The file joins several recordings of one process, and lacks the time between."] * bool(len(timeline.lost))
    if _FULL_BUFFER in bytes(document.warnings) and len(timeline.gpu_ops):
        timeline.lost = in_order(pd.concat([timeline.lost, _after_gpu_work(timeline)]))
        notes.append("The profiler's buffer was full, so it stopped recording GPU work early. Trace fewer steps.")
    job = document.distributed_info or DistributedInfo()
    first = first or next(iter(call_events.events), None)
    return Trace(
        timeline,
        device_of(document.devices, timeline.gpu_ops, calls),
        int(document.base_time_nanoseconds),
        pid=row_number(first.pid) if first else None,
        rank=job.rank if job.rank is not None and job.rank >= 0 else None,
        world_size=job.world_size,
        notes=notes,
    )

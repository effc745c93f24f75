"""One process's events as the tables of a Timeline."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from stallwise.backends.nvidia.cupti.files import ProcessFiles, Type
from stallwise.backends.nvidia.cupti.operators import RECORDED_COLUMNS, inputs_of, module_paths
from stallwise.schemas.profile import UNKNOWN_KERNEL
from stallwise.schemas.timeline import (
    CALL_COLUMNS,
    GPU_OP_COLUMNS,
    HOST_SPAN_COLUMNS,
    NO_ROW,
    RANGE_COLUMNS,
    Direction,
    StackFrame,
    table_of,
)

Events = NDArray[np.void]
# By CUpti_ActivityMemcpyKind, in which arrays count as the device. Kind 9, host to host, is no GPU work.
_DIRECTIONS: dict[int, Direction] = {
    **dict.fromkeys((1, 3), "to_device"),
    **dict.fromkeys((2, 4), "to_host"),
    **dict.fromkeys((5, 6, 7, 8), "on_device"),
    10: "peer",
}
_HOST_TO_HOST = 9
_PAGEABLE, _PINNED = 1, 2  # CUpti_ActivityMemoryKind
_POLLING = 1  # beside a call's stack: the call stands for a loop of queries
_KINDS: dict[int, str] = {Type.KERNEL: "kernel", Type.COPY: "copy", Type.SET: "set"}


def _mapped(keys: NDArray[Any], value_of: Callable[[int], object]) -> NDArray[np.object_]:
    codes, distinct = pd.factorize(keys)
    return np.fromiter(map(value_of, distinct.tolist()), object, len(distinct))[codes]


def _shapes(sizes: NDArray[np.uint32], is_kernel: NDArray[np.bool_]) -> NDArray[np.object_]:
    x, y, z = sizes.astype(np.int64).T  # y and z are below 2^16
    texts = _mapped(x << 32 | y << 16 | z, lambda key: f"{key >> 32},{key >> 16 & 0xFFFF},{key & 0xFFFF}")
    texts[~is_kernel] = None
    return texts


class Stacks:
    """The distinct stacks of all processes. The library tells instructions apart, and we only lines."""

    def __init__(self) -> None:
        self._rows: dict[tuple[StackFrame, ...], int] = {}

    @property
    def all(self) -> list[tuple[StackFrame, ...]]:
        return list(self._rows)

    def row(self, stack: tuple[StackFrame, ...]) -> int:
        return self._rows.setdefault(stack, len(self._rows)) if stack else NO_ROW


class ProcessTables:
    def __init__(self, files: ProcessFiles, process_id: int, stacks: Stacks) -> None:
        self.files, self.id, self._stacks = files, process_id, stacks
        self.texts: dict[int, str] = {number: str(text) for number, text in files.facts["text"]}
        self._frames = {
            number: (caller, StackFrame(self.texts[file], int(line) or None, self.texts[function]))
            for number, caller, file, line, function in files.facts["stack"]
        }
        self._modules = module_paths(files, self.texts)
        self._full_names = self.texts | {symbol: self.texts[name] for symbol, name in files.facts["demangled"]}
        self.events = events = files.events()
        work = events[np.isin(events["type"], list(_KINDS))]
        work = work[(work["type"] != Type.COPY) | (work["detail"][:, 0] != _HOST_TO_HOST)]
        shortest_ns = work["type"] == Type.KERNEL
        timed = (work["start_ns"] > 0) & (work["end_ns"] - work["start_ns"] >= shortest_ns)
        self._work, self.untimed = work[timed], work["correlation"][~timed]
        self._clock_ns = int(files.last("clock") or 0)  # how far CUPTI's is ahead of the library's

    def _of(self, kind: Type) -> Events:
        return self.events.compress(self.events["type"] == kind)

    def _table(self, columns: Mapping[str, type], events: Events, ahead_ns: int = 0, **given: Any) -> pd.DataFrame:
        times = {name: events[name] - ahead_ns for name in ("start_ns", "end_ns")}
        thread = {"thread": events["lane"]} if "thread" in columns else {}
        return table_of(columns, {**times, "process": np.full(len(events), self.id), **thread, **given})

    def _stack_row(self, number: int) -> int:
        frames = []
        while number in self._frames:
            caller, frame = self._frames[number]
            frames.append(frame)
            number = min(caller, number - 1)
        return self._stacks.row(tuple(frames))

    def _names(self, events: Events) -> NDArray[np.object_]:
        return _mapped(events["name"], lambda number: self.texts.get(number, ""))

    @cached_property
    def _times(self) -> NDArray[np.int64]:
        on_gpu = np.isin(self.events["type"], [*_KINDS, Type.PAUSE])
        latest = np.maximum(self.events["start_ns"], self.events["end_ns"])
        return np.asarray((latest - on_gpu * self._clock_ns)[latest > 0])

    @property
    def first_ns(self) -> int:
        return int(self._times.min(initial=self.last_ns))

    @cached_property
    def last_ns(self) -> int:
        return int(self._times.max(initial=0))

    @cached_property
    def gpu(self) -> dict[str, Any]:
        """The index and the attributes of the one that did most of the work."""
        index = self.gpu_ops["device"].mode().iloc[0]
        return {"index": index} | {name: value for device, name, value in self.files.facts["device"] if device == index}

    @property
    def lost_its_events(self) -> bool:
        return bool(len(self.events) < (self.files.last("ended") or 0))

    @property
    def symbols(self) -> dict[str, str]:
        numbers = set(np.unique(self._work["name"]).tolist()) & self.texts.keys()
        return {self._full_names[number]: self.texts[number] for number in numbers}

    @cached_property
    def gpu_ops(self) -> pd.DataFrame:
        work, detail = self._work, self._work["detail"]
        is_kernel, is_copy = work["type"] == Type.KERNEL, work["type"] == Type.COPY
        names = _mapped(work["name"], lambda number: self._full_names.get(number, UNKNOWN_KERNEL))
        names[~is_kernel] = np.where(is_copy[~is_kernel], "Memcpy", "Memset")
        pageable, pinned = (is_copy & (detail[:, 1:3] == kind).any(axis=1) for kind in (_PAGEABLE, _PINNED))
        captured = np.where(is_kernel, work["bytes"].astype(np.int64), detail[:, 3])
        return self._table(
            GPU_OP_COLUMNS,
            work,
            self._clock_ns,
            kind=_mapped(work["type"], _KINDS.get),
            name=names,
            device=work["device"],
            stream=work["lane"],
            correlation=work["correlation"],
            captured=np.where(captured > 0, captured, NO_ROW),
            grid=_shapes(detail[:, :3], is_kernel),
            block=_shapes(detail[:, 3:], is_kernel),
            bytes=np.where(is_kernel, np.nan, work["bytes"]),
            direction=_mapped(detail[:, 0] * is_copy, _DIRECTIONS.get),
            pageable=np.where(pageable | pinned, pageable, np.nan),
        )

    @property
    def calls(self) -> pd.DataFrame:
        calls = self._of(Type.CALL)
        names = _mapped(calls["name"], lambda number: self.texts.get(number, "").lstrip("_"))
        stacks = _mapped(calls["detail"][:, 0], self._stack_row)
        kinds = _mapped(calls["detail"][:, 1], {_POLLING: "sync"}.get)
        modules = _mapped(calls["detail"][:, 2], self._modules.get)
        return self._table(
            CALL_COLUMNS, calls, name=names, kind=kinds, correlation=calls["correlation"], stack=stacks, module=modules
        )

    @property
    def operators(self) -> pd.DataFrame:
        operators = self._of(Type.OPERATOR)
        stacks, modules, inputs, threads, for_threads, _ = operators["detail"].T
        return self._table(
            RECORDED_COLUMNS,
            operators,
            name=self._names(operators),
            stack=_mapped(stacks, self._stack_row),
            module=_mapped(modules, self._modules.get),
            inputs=_mapped(inputs, lambda number: inputs_of(self.texts.get(number, "null"))),
            sequence=operators["bytes"].astype(np.int64) - 1,
            torch_thread=threads,
            for_thread=for_threads,
        )

    @property
    def due(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """The correlation of each launch that should have a record, and a time at which it had not yet been made."""
        lists = self._of(Type.DUE)
        distances = np.ascontiguousarray(lists["detail"]).view("<i2")
        rows, places = np.nonzero(np.arange(distances.shape[1]) < lists["name"][:, None])
        correlations = (lists["correlation"][rows].astype(np.int64) + distances[rows, places]) & 0xFFFFFFFF
        ran = ~np.isin(correlations, self._of(Type.REFUSED)["correlation"])
        return correlations[ran], lists["start_ns"][rows][ran]

    @property
    def host_spans(self) -> pd.DataFrame:
        spans = self._of(Type.HOST_SPAN)
        return self._table(HOST_SPAN_COLUMNS, spans, stack=_mapped(spans["detail"][:, 0], self._stack_row))

    @property
    def ranges(self) -> pd.DataFrame:
        """One that was never closed lasts to the end."""
        starts, ends = self._of(Type.RANGE_START), self._of(Type.RANGE_END)
        numbers, first = np.unique(ends["correlation"], return_index=True)
        rows = pd.Index(numbers).get_indexer(pd.Index(starts["correlation"]))
        starts["end_ns"] = np.append(ends["start_ns"][first], self.last_ns)[rows]
        return self._table(RANGE_COLUMNS, starts, name=self._names(starts))

    @property
    def detailed(self) -> pd.DataFrame:
        starts = self._of(Type.DETAIL_START)["start_ns"]
        ends = np.append(np.sort(self._of(Type.DETAIL_END)["start_ns"]), self.last_ns)
        return pd.DataFrame(
            {"start_ns": starts, "end_ns": ends[np.searchsorted(ends[:-1], starts)], "process": self.id}
        )

    @property
    def pauses(self) -> pd.DataFrame:
        """Those on other threads, such as the library's own, hold nothing up."""
        pauses = self._of(Type.PAUSE)
        pauses = pauses[np.isin(pauses["lane"], self._of(Type.CALL)["lane"]) & (pauses["end_ns"] > pauses["start_ns"])]
        return self._table(RANGE_COLUMNS, pauses, self._clock_ns, name=self._names(pauses))

"""Traced Python calls, as stacks."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from stallwise.backends.timelines.chrome_trace.document import Event
from stallwise.backends.timelines.chrome_trace.events import Intervals, objects
from stallwise.backends.timelines.nesting import Nesting, Rows, pick
from stallwise.schemas.timeline import (
    HOST_SPAN_COLUMNS,
    NO_ROW,
    RANGE_COLUMNS,
    Module,
    ModulePath,
    StackFrame,
    table_of,
)

MAX_STACK_FRAMES = 256  # the innermost are kept
_TORCH_FRAME = re.compile(r"(.*)\((\d{1,9})\): (.*)", re.S)
_TORCH_BUILT_IN = re.compile(r"<built-in (?:method|function) ([^\s>]*)")
_TORCH_MODULE = re.compile(r"nn\.Module: (.+?)(?:_\d+)?", re.S)  # the number counts the instances of its class


def torch_frame(name: str) -> StackFrame:
    if built_in := _TORCH_BUILT_IN.match(name):
        return StackFrame(None, None, built_in[1] or "<built-in>")
    if found := _TORCH_FRAME.fullmatch(name):
        return StackFrame(found[1].replace("\\", "/"), int(found[2]), found[3])
    return StackFrame(None, None, name.removeprefix("nn.Module: "))


class PythonFrames:
    def __init__(self, events: Sequence[Event], parse: Callable[[str], StackFrame]) -> None:
        intervals = Intervals(events)
        self._table = intervals.table(RANGE_COLUMNS)
        self._nesting = Nesting(self._table)
        name_ids, names = pd.factorize(intervals.names)
        ids: dict[StackFrame, int] = {}
        self._frame_ids = np.array([ids.setdefault(parse(name), len(ids)) for name in names], np.int64)[name_ids]
        self._frames = list(ids)
        modules = filter(None, map(_TORCH_MODULE.fullmatch, names))
        self._modules = {ids[parse(found[0])]: Module(None, found[1]) for found in modules}
        self._paths: list[ModulePath] = []  # for each stack
        self.stacks: list[tuple[StackFrame, ...]] = []
        self._stack_ids = self._number_stacks()

    def _number_stacks(self) -> Rows:
        known: dict[tuple[int, int], int] = {}
        ids = [NO_ROW] * (len(self._table) + 1)  # the last stands for no parent
        for row, (parent, frame) in enumerate(
            zip(self._nesting.parents.tolist(), self._frame_ids.tolist(), strict=True)
        ):
            outer = ids[parent]
            if (stack := known.get((outer, frame))) is None:
                stack = known[outer, frame] = len(self.stacks)
                callers = self.stacks[outer][: MAX_STACK_FRAMES - 1] if outer != NO_ROW else ()
                self.stacks.append((self._frames[frame], *callers))
                path, module = self._paths[outer] if outer != NO_ROW else (), self._modules.get(frame)
                self._paths.append((*path[: MAX_STACK_FRAMES - 1], module) if module else path)
            ids[row] = stack
        return np.array(ids[:-1], np.int64)

    def stacks_at(self, table: pd.DataFrame) -> Rows:
        return pick(self._stack_ids, self._nesting.around(table))

    def modules_of(self, stacks: "pd.Series[int]") -> "pd.Series[Any]":
        """The trace has no module's name, only its class."""
        paths = objects([*(path or None for path in self._paths), None])
        return pd.Series(paths[stacks.to_numpy()], dtype=object)

    def host_spans(self) -> pd.DataFrame:
        spans = self._nesting.flattened()
        given = {name: spans[name] for name in ("start_ns", "end_ns", "thread")}
        return table_of(HOST_SPAN_COLUMNS, given | {"stack": self._stack_ids[spans["row"].to_numpy()]})

    def outermost(self, is_wanted: Callable[[StackFrame], bool]) -> pd.DataFrame:
        """The calls of the wanted functions that are inside no other of them, with RANGE_COLUMNS."""
        wanted = np.array([is_wanted(frame) for frame in self._frames], bool)
        calls: pd.DataFrame = self._table[wanted[self._frame_ids]]
        return calls.take(np.flatnonzero(Nesting(calls).parents == NO_ROW)).reset_index(drop=True)

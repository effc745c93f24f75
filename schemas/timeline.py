"""What a program did over time: GPU work, and the host calls, operators and Python frames that it came from.

Times are whole nanoseconds on one clock. A column that names a row of another table holds NO_ROW where there is none.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd

NO_ROW = -1

GpuOpKind = Literal["kernel", "copy", "set", "graph"]  # a graph is a replay whose kernels were not recorded one by one
Direction = Literal["to_device", "to_host", "on_device", "peer"]
CallKind = Literal["launch", "graph_launch", "copy", "set", "sync", "allocate", "free", "load", "other"]

# Every column is always there. What was not collected is NO_ROW, NaN or None, by the column's type.
_INTERVAL: dict[str, type] = {"start_ns": int, "end_ns": int, "process": int}
GPU_OP_COLUMNS: dict[str, type] = {
    **_INTERVAL,
    "kind": object,  # a GpuOpKind
    "name": object,  # a kernel's full name
    "device": int,  # as its process numbers it
    "stream": int,
    "correlation": int,  # shared with its call, and by all work of one graph replay; rises within a process
    "call": int,  # a row of `calls`
    "captured": int,  # for the work of a graph's replay, the correlation of the call that was captured for it
    "origin": int,  # the row of `calls` whose operator and stack it has: the captured one if known, else `call`
    "launch": int,  # a kernel's row of Profile.launches
    "grid": object,  # blocks, as "x,y,z"
    "block": object,
    "bytes": float,  # of a copy or a set
    "direction": object,  # a copy's Direction
    "pageable": float,  # 1 if a copy's host memory is pageable, 0 if it is pinned
    "migration": float,  # 1 if the driver moved pages of managed memory by itself, so that no call belongs to it
}
CALL_COLUMNS: dict[str, type] = {
    **_INTERVAL,
    "thread": int,
    "name": object,  # of the CUDA or HIP function, without a version suffix
    "kind": object,  # a CallKind
    "correlation": int,
    "operator": int,  # the innermost row of `operators` around it
    "stack": int,  # an index into `stacks`
    "module": object,  # the ModulePath of the innermost module that it was made in
}
OPERATOR_COLUMNS: dict[str, type] = {
    **_INTERVAL,
    "thread": int,
    "name": object,  # such as aten::addmm
    "parent": int,  # the operator around it
    "forward": int,  # for an outermost backward operator, the one whose gradient it computes
    "stack": int,
    "inputs": object,  # a tuple with an Input for each, in the order of the operator's schema
    "module": object,  # the ModulePath of the innermost module that called it; a backward operator has none
}
RANGE_COLUMNS: dict[str, type] = {**_INTERVAL, "thread": int, "name": object}
HOST_SPAN_COLUMNS: dict[str, type] = {**_INTERVAL, "thread": int, "stack": int}


class StackFrame(NamedTuple):
    file: str | None  # None for a built-in function or a module's name
    line: int | None
    function: str  # its bare name


@dataclass(frozen=True)
class Tensor:
    shape: tuple[int, ...]
    dtype: str | None = None  # as Python names it after "torch.", such as bfloat16
    strides: tuple[int, ...] | None = None  # in elements; None also for a sparse tensor


Number = bool | int | float
Input = Tensor | tuple[Tensor, ...] | Number | tuple[Number, ...] | None  # None also for what was not recorded


def tensors_in(inputs: tuple[Input, ...] | None) -> Iterator[Tensor]:
    """Those in lists too."""
    flat = (each for given in inputs or () for each in (given if isinstance(given, tuple) else (given,)))
    return (each for each in flat if isinstance(each, Tensor))


class Module(NamedTuple):
    name: str | None  # in the module that holds it; None for an outermost one, and for one that nothing holds
    kind: str  # its class


ModulePath = tuple[Module, ...]  # outermost first, with containers such as a ModuleList


def table_of(columns: Mapping[str, type], given: Mapping[str, Any] | None = None) -> pd.DataFrame:
    """A table with all of `columns`, of which `given` fills some."""
    given = given or {}
    if unknown := given.keys() - columns.keys():
        raise KeyError(unknown)
    size = len(next(iter(given.values()), ()))
    missing: dict[type, Any] = {int: NO_ROW, float: np.nan, object: None}

    def column(name: str, kind: type) -> "pd.Series[Any]":
        values = given[name] if name in given else np.full(size, missing[kind])
        return pd.Series(values, dtype=kind).reset_index(drop=True)

    return pd.DataFrame({name: column(name, kind) for name, kind in columns.items()})


@dataclass(frozen=True)
class Overhead:
    """The host time that the profiler adds for each thing that it records; an estimate."""

    per_call_ns: float = 0.0
    per_operator_ns: float = 0.0
    per_host_span_ns: float = 0.0
    per_quiet_launch_ns: float = 0.0  # outside the detailed stretches, for recording the GPU work alone


@dataclass(eq=False)
class Timeline:
    """Each table is in order of `start_ns`, with rows numbered from 0. `process` tells all processes apart."""

    gpu_ops: pd.DataFrame
    calls: pd.DataFrame = field(default_factory=lambda: table_of(CALL_COLUMNS))
    operators: pd.DataFrame = field(default_factory=lambda: table_of(OPERATOR_COLUMNS))
    ranges: pd.DataFrame = field(default_factory=lambda: table_of(RANGE_COLUMNS))  # NVTX, ROCTx, ProfilerStep
    # Which Python stack each thread was in, traced or sampled. One thread's spans do not overlap.
    host_spans: pd.DataFrame = field(default_factory=lambda: table_of(HOST_SPAN_COLUMNS))
    stacks: list[tuple[StackFrame, ...]] = field(default_factory=list)  # each innermost first
    exact_lines: bool = False  # a frame's line is the one that was running, and not where its function begins
    ranks: dict[int, int] = field(default_factory=dict)  # by process
    # The stretches in which host activity was recorded: start_ns, end_ns and process. None means throughout.
    # Outside them only GPU work and ranges were, so the program ran at its own speed.
    detailed: pd.DataFrame | None = None
    # Stretches in which the profiler did work of its own on the program's threads, with RANGE_COLUMNS.
    pauses: pd.DataFrame = field(default_factory=lambda: table_of(RANGE_COLUMNS))
    overhead: Overhead = field(default_factory=Overhead)
    # Stretches in which the profiler is known to have lost GPU work, with RANGE_COLUMNS. A note says why.
    lost: pd.DataFrame = field(default_factory=lambda: table_of(RANGE_COLUMNS))
    load_ns: tuple[int, int] | None = None  # of a server: when the command that sent it requests began and ended
    # The stretch of the whole recording that a timeline stands for once a window has narrowed it. The host's tables
    # still cover all of the recording. None if it was not narrowed.
    window_ns: tuple[int, int] | None = None

    @property
    def traces_operators(self) -> bool:
        """As PyTorch's profiler does, for the steps that the program chose. Our collector records the whole run."""
        return self.detailed is None and not self.operators.empty

    @property
    def has_python_spans(self) -> bool:
        """nsys gives spans too, for the system functions in which a thread was blocked. Those have no file."""
        return len(self.host_spans) > 0 and any(frame.file for stack in self.stacks for frame in stack)

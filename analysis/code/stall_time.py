"""Each instruction's cost by kind of stall, at the place where it was spent."""

from typing import get_args

import numpy as np

from stallwise.analysis.caching import once_each
from stallwise.analysis.code.cost import Floats, collected, column, cost, is_drain
from stallwise.analysis.code.producers import counted_producers
from stallwise.schemas.counters import StallKind
from stallwise.schemas.isa import Op
from stallwise.schemas.profile import Disassembly

STALL_KINDS: tuple[StallKind, ...] = get_args(StallKind)


@once_each
def stall_time(code: Disassembly) -> dict[StallKind, Floats]:
    """Every kind is there. What is left of a row's cost is issue time, or of a kind that the capture cannot tell."""
    if code.stalls is None or collected(code, "latency_cycles"):
        return _inferred(code)
    kinds = _zeros(code)
    counts = ~is_drain(code)
    for reason in code.stalls.columns:
        kinds[code.stall_kinds.get(reason, "other")] += np.nan_to_num(code.stalls[reason].to_numpy(float)) * counts
    _name_waits(code, kinds)
    return kinds


@once_each
def plain_kinds(code: Disassembly) -> dict[StallKind, StallKind]:
    """What to call each kind. Special functions and index reads stall as shared memory does, in kernels with none."""
    names = {kind: kind for kind in STALL_KINDS}
    if code.complete and not any(op.space in ("shared", "generic") for op in code.ops):
        names |= {"shared_memory": "dependency", "shared_queue": "pipe_busy"}
    return names


def result_kind(op: Op) -> StallKind:
    """How a wait for its result shows. A scalar load shares a counter with shared memory, but is a trip to memory."""
    return "memory" if op.space == "constant" and op.counters else op.awaited_as


def _awaited(code: Disassembly, row: int) -> StallKind:
    """What a wait is for: by its counter, unless only trips to memory have raised that."""
    kind = code.ops[row].awaited_as
    producers = counted_producers(code).get(row) if kind == "shared_memory" and code.complete else None
    return "memory" if producers and all(result_kind(code.ops[each]) == "memory" for each in producers) else kind


def _name_waits(code: Disassembly, kinds: dict[StallKind, Floats]) -> None:
    """An explicit wait says what it is for. AMD has one reason for all counters; NVIDIA calls matrix waits barriers."""
    reported: dict[StallKind, StallKind] = {"shared_memory": "memory", "matrix": "barrier"}
    for row, op in enumerate(code.ops):
        if op.kind == "wait" and op.waits and (kind := _awaited(code, row)) in reported:
            kinds[kind][row] += kinds[reported[kind]][row]
            kinds[reported[kind]][row] = 0


def _zeros(code: Disassembly) -> dict[StallKind, Floats]:
    return {kind: np.zeros(len(code.instructions)) for kind in STALL_KINDS}


def _inferred(code: Disassembly) -> dict[StallKind, Floats]:
    """Traces and host-trap samples give no reason, but an instruction can be held up in only a few ways."""
    kinds = _zeros(code)
    spent = cost(code)
    refused = np.minimum(column(code, "stall_cycles"), spent)
    for row in np.flatnonzero(spent).tolist():
        op = code.ops[row]
        if kind := _waiting_kind(code, row):
            kinds[kind][row] = spent[row]
        else:
            kinds[_refusal_kind(op)][row] = refused[row]
    return kinds


def _waiting_kind(code: Disassembly, row: int) -> StallKind | None:
    """For instructions that do nothing but wait."""
    op = code.ops[row]
    if op.kind == "wait":
        return _awaited(code, row)
    if op.kind == "barrier":
        return "barrier"
    return op.idles_as


def _refusal_kind(op: Op) -> StallKind:
    """Why an instruction that was ready did not issue."""
    if op.awaited_as == "memory":
        return "memory_queue"
    if op.awaited_as == "shared_memory":
        return "shared_queue"
    if op.kind == "fence":
        return "fence"
    if op.kind in ("branch", "call", "return"):
        return "branch"
    return "other" if op.kind in ("other", "exit") else "pipe_busy"

"""How PyTorch's operators relate: which lie inside which, and which forward one a backward one is for."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from stallwise.analysis.caching import once_each
from stallwise.analysis.intervals import Ints, Mask
from stallwise.analysis.timeline.work import by_identity, looked_up, objects_at
from stallwise.schemas.timeline import NO_ROW, Input, Timeline, tensors_in

_BACKWARD = re.compile(r"^autograd::engine::|Backward\d*$")
_COMMUNICATES = re.compile(r"c10d::|[nr]ccl:|record_param_comms")
NEARLY_ALL = 0.8
MAX_ORDER = 3  # of a derivative


def named(timeline: Timeline, test: Callable[[str], object]) -> Mask:
    codes, names = pd.factorize(timeline.operators["name"].to_numpy())
    return np.array([*(bool(test(name)) for name in names), False])[codes]


def callable_operators(timeline: Timeline) -> Mask:
    """Those that a program can call, such as aten::linear, and not those that only wrap others."""
    return named(timeline, lambda name: "::" in name and "autograd::" not in name)


@once_each
def _columns(timeline: Timeline) -> list[NDArray[Any]]:
    """Looking one value up in a table is slow."""
    return [timeline.operators[column].to_numpy() for column in ("name", "inputs", "parent")]


def outwards_from(timeline: Timeline, row: int) -> list[tuple[str, tuple[Input, ...]]]:
    """The names and inputs of an operator and of those around it, innermost first."""
    (names, inputs, parents), found = _columns(timeline), []
    while row != NO_ROW:
        found.append((names[row], inputs[row] or ()))
        row = parents[row]
    return found


def enclosing(timeline: Timeline, wanted: Mask, outermost: bool) -> Ints:
    """For each operator, the outermost or the innermost wanted one among itself and those around it; or NO_ROW."""
    above = timeline.operators["parent"].to_numpy()
    found = np.where(wanted, np.arange(len(above)), NO_ROW)
    for _ in range(len(above).bit_length()):  # each round looks twice as far up
        higher = looked_up(found, above)
        found = np.where(higher != NO_ROW if outermost else found == NO_ROW, higher, found)
        if ((above := looked_up(above, above)) == NO_ROW).all():
            break
    return found


def _with_accumulations(timeline: Timeline) -> Ints:
    """The column `forward`. AccumulateGrad has none, but the engine runs it right after the node that feeds it."""
    operators = timeline.operators
    forward, parents = operators["forward"].to_numpy(copy=True), operators["parent"].to_numpy()
    nodes = np.flatnonzero(named(timeline, lambda name: name.startswith("autograd::engine::")))
    accumulates = named(timeline, lambda name: name.endswith("AccumulateGrad"))[nodes]
    siblings = [operators["process"].to_numpy()[nodes], operators["thread"].to_numpy()[nodes], parents[nodes]]
    feeding = pd.Series(forward[nodes]).mask(accumulates).groupby(siblings).ffill()
    forward[nodes] = feeding.fillna(NO_ROW).to_numpy(np.int64)
    return forward


@dataclass(frozen=True)
class Passes:
    """With an entry for each operator."""

    backward: Mask  # it runs in a backward pass, as recomputed forward work does too
    forward: Ints  # there, the operator whose gradient is being computed; else NO_ROW
    source: Ints  # the operator whose line and module it is charged to: itself, or a forward one


def _in_backward(timeline: Timeline) -> Mask:
    """All that the engine's own thread runs is, also where the recording began in the middle of a node."""
    operators = timeline.operators
    inside = enclosing(timeline, named(timeline, _BACKWARD.search), outermost=True) != NO_ROW
    threads, forward = operators.groupby(["process", "thread"]).ngroup().to_numpy(), operators["forward"].to_numpy()
    for_another = np.bincount(threads, (forward != NO_ROW) & (threads[forward] != threads)) > 0
    mostly = np.bincount(threads, inside) > NEARLY_ALL * np.bincount(threads)
    return np.asarray(inside | (for_another & mostly)[threads])


@once_each
def passes_of(timeline: Timeline) -> Passes:
    operators, forward = timeline.operators, _with_accumulations(timeline)
    # DDP reduces a whole bucket of gradients from the node that happens to fill it.
    shared = (forward != operators["forward"].to_numpy(), named(timeline, _COMMUNICATES.match))
    node = enclosing(timeline, forward != NO_ROW, outermost=False)
    for_bucket = np.append(shared[0], False)[node] & (enclosing(timeline, shared[1], outermost=False) != NO_ROW)
    forward = np.where(for_bucket, NO_ROW, looked_up(forward, node))
    is_own = (forward == NO_ROW) | operators["module"].notna().to_numpy()
    source = np.where(is_own, np.arange(len(forward)), forward)
    for _ in range(MAX_ORDER - 1):
        source = source[source]
    return Passes(_in_backward(timeline), forward, source)


def shape_keys(timeline: Timeline, operators: Ints) -> Ints:
    """Equal for operators whose tensors have the same shapes."""
    inputs, codes = by_identity(objects_at(timeline.operators["inputs"], operators))
    return np.array([hash(tuple(each.shape for each in tensors_in(own))) for own in inputs], np.int64)[codes]


def operator_of_ops(timeline: Timeline) -> Ints:
    """For each GPU operation, the innermost operator that launched it. A graph's replay has the captured one."""
    return looked_up(timeline.calls["operator"].to_numpy(), timeline.gpu_ops["origin"].to_numpy())

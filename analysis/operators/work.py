"""Each GPU operation's share of its operator's work, and the least time in which the GPU could do it."""

import re
from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from stallwise.analysis.intervals import Ints, Mask
from stallwise.analysis.operators.arguments import ONLY_A_SIZE, Cost
from stallwise.analysis.operators.formulas import cost_of, formula_of
from stallwise.analysis.operators.generated import generated_family
from stallwise.analysis.operators.kernels import family_of
from stallwise.analysis.operators.optimizer import in_optimizer
from stallwise.analysis.operators.roofs import MATRIX_FAMILIES, dtype_in_name, with_roofs
from stallwise.analysis.timeline.nesting import named, operator_of_ops, passes_of
from stallwise.analysis.timeline.work import looked_up
from stallwise.schemas.counters import Device
from stallwise.schemas.timeline import NO_ROW, Timeline

_TOLD_BY_KERNEL = ("elementwise", "reduction", "layout")  # for an operator that the table lacks
_SPARSE_KERNEL = re.compile(r"(cu|roc|hip)sparse|csrmm|csrmv|spmm", re.I)
_SHARED = ["flops", "bytes", "least_us"]


def _each(values: "pd.Series[Any]", convert: Callable[[str], object]) -> NDArray[np.object_]:
    """Converts each distinct name once. There is a None at the end, so that NO_ROW finds it."""
    codes, names = pd.factorize(values.to_numpy())
    return np.array([*map(convert, names), None], object).take(np.append(codes, NO_ROW))


def _costs(timeline: Timeline, rows: Ints, dtypes: Sequence[str | None]) -> list[Cost | None]:
    """Equal inputs share one object, so few operators need counting."""
    names, inputs = (timeline.operators[column].to_numpy()[rows].tolist() for column in ("name", "inputs"))
    keys = list(zip(names, map(id, inputs), dtypes, strict=True))
    known = {key: cost_of(key[0], own, key[2]) for key, own in dict(zip(keys, inputs, strict=True)).items()}
    return [known[key] for key in keys]


def _counted_at(timeline: Timeline, launchers: Ints, families: NDArray[np.object_]) -> Ints:
    """For each operator that launched work, the one whose formula covers it; or itself, if none does.

    A back end without a formula is covered by the operator of its family around it, such as aten::convolution. So is
    one that has a formula, if the one around it counts the same work for kernels of its own.
    """
    parents = timeline.operators["parent"].to_numpy()
    is_whole = (families[:-1] == families[parents]) & pd.Series(families[:-1]).isin(MATRIX_FAMILIES).to_numpy()
    parents = np.where(is_whole, parents, NO_ROW)
    rows, launchers = pd.factorize(launchers)
    found, tried = launchers.copy(), launchers.copy()
    is_counted = np.zeros(len(parents) + 1, bool)
    while len(pending := np.flatnonzero(tried != NO_ROW)):
        has_cost = np.array([cost is not None for cost in _costs(timeline, tried[pending], [None] * len(pending))])
        found[pending[has_cost]] = tried[pending[has_cost]]
        is_counted[tried[pending[has_cost]]] = True
        tried[pending] = np.where(has_cost, NO_ROW, parents[tried[pending]])
    above = found
    while ((above := looked_up(parents, above)) != NO_ROW).any():
        found = np.where(is_counted[above], above, found)
    return np.asarray(found[rows])


def _launchers(timeline: Timeline, is_generated: Mask) -> Ints:
    """The operator that launched each GPU operation. One that merely replays a graph or runs compiled code did not."""
    rows = operator_of_ops(timeline)
    is_replayed = np.append(timeline.calls["kind"] == "graph_launch", False)[timeline.gpu_ops["origin"].to_numpy()]
    is_own = np.append(named(timeline, generated_family), False)[rows]
    return np.where(is_replayed | (is_generated & ~is_own), NO_ROW, rows)


def _figures(timeline: Timeline, device: Device, counted: Ints, families: NDArray[np.object_]) -> pd.DataFrame:
    """For each GPU operation that is `counted` at an operator. A graph's operators run again in each replay."""
    ops = timeline.gpu_ops
    rows = np.flatnonzero(counted != NO_ROW)
    time_us = (ops["end_ns"] - ops["start_ns"]).to_numpy()[rows].clip(1) / 1e3
    replay = np.where(ops["origin"] == ops["call"], NO_ROW, ops["correlation"])[rows]
    run = pd.factorize(pd.factorize(replay)[0] * len(timeline.operators) + counted[rows])[0]
    # The main kernel is the longest, unless that only converts the layout for one that multiplies.
    order = np.lexsort((-time_us, _each(ops["name"], family_of)[rows] != "product", run))
    main = rows[order[np.flatnonzero(np.diff(run[order], prepend=-1))]]
    kernels = ops["name"].take(main).fillna("")
    costs = _costs(timeline, counted[main], _each(kernels, dtype_in_name)[:-1].tolist())
    # Older traces have no strides, by which a sparse tensor could be told from a dense one.
    is_sparse = np.bincount(run, _each(ops["name"], _SPARSE_KERNEL.search)[rows].astype(bool))
    costs = [None if sparse else cost for cost, sparse in zip(costs, is_sparse.tolist(), strict=True)]
    runs = pd.DataFrame(
        {
            "family": families[counted[main]],
            "kernel": kernels.to_numpy(),
            "time_us": np.bincount(run, time_us),
            "dtype": pd.Series([cost and cost.dtype for cost in costs], dtype=object),
            "flops": np.array([cost and cost.flops for cost in costs], float),
            "bytes": np.array([cost and cost.bytes for cost in costs], float),
        }
    )
    runs["dtype"] = runs["dtype"].mask(runs["dtype"].isin(ONLY_A_SIZE))
    figures = with_roofs(runs, device).take(run).set_index(rows)
    figures[_SHARED] = figures[_SHARED].mul(time_us / figures["time_us"], axis=0)
    return figures[[*_SHARED, "peak_tflops", "dtype", "precision"]].reindex(ops.index)


def _work(timeline: Timeline, device: Device) -> pd.DataFrame:
    ops = timeline.gpu_ops
    generated, by_kernel = _each(ops["name"], generated_family)[:-1], _each(ops["name"], family_of)[:-1]
    families = _each(timeline.operators["name"], lambda name: formula_of(name).family)
    operator = _counted_at(timeline, _launchers(timeline, pd.notna(generated)), families)
    own = families[operator]
    # DRAM is not what limits these.
    communicates = (by_kernel == "collective") | (own == "communication") | (ops["direction"] == "peer").to_numpy()
    with_host = ops["direction"].isin(["to_device", "to_host"]).to_numpy()
    figures = _figures(timeline, device, np.where(communicates | with_host, NO_ROW, operator), families)

    backward = np.append(passes_of(timeline).backward, False)[operator_of_ops(timeline)]
    choices: list[tuple[Mask, Any]] = [
        (communicates, "communication"),
        (with_host, "other"),
        (in_optimizer(timeline, backward), "optimizer"),
        (pd.notna(own), own),
        (pd.notna(generated), generated),
        ((operator != NO_ROW) & pd.Series(by_kernel).isin(_TOLD_BY_KERNEL).to_numpy(), by_kernel),
    ]
    family = np.select([when for when, _ in choices], [then for _, then in choices], "other")
    for column in ("dtype", "precision"):
        figures[column] = figures[column].astype(object).where(figures[column].notna(), None)
    return figures.assign(operator=operator, family=pd.Series(family, dtype=object), backward=backward)


_WORK: WeakKeyDictionary[Timeline, tuple[Device, pd.DataFrame]] = WeakKeyDictionary()


def work_of(timeline: Timeline, device: Device) -> pd.DataFrame:
    """One row for each row of gpu_ops. An operator's figures are shared among its GPU operations by their time.

    operator       the row of `operators` at which its work is counted, or NO_ROW
    family         an OperatorFamily
    backward       whether it is part of a backward pass
    flops, bytes   NaN without a formula. Bytes are those read and those written, and need the tensors' types too.
    least_us       its time at the roof, and never more than it took; NaN also where a peak is not known
    dtype          of its operands, as PyTorch names it, or None
    precision      the DataType in which it computed, such as tf32, or None
    peak_tflops    of that precision, on the units that it ran on
    """
    if timeline not in _WORK or _WORK[timeline][0] != device:
        _WORK[timeline] = device, _work(timeline, device)
    return _WORK[timeline][1]

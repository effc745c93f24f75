"""GPU time and idle time, charged to the calls in the user's code."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pandas as pd

from stallwise.analysis.intervals import Ints
from stallwise.analysis.timeline.charges import gpu_charges, idle_charges, kernel_names
from stallwise.analysis.timeline.frames import library_frame, library_line, user_frame
from stallwise.analysis.timeline.gaps import host_modules
from stallwise.analysis.timeline.modules import modules_of
from stallwise.analysis.timeline.nesting import callable_operators, enclosing, operator_of_ops, passes_of
from stallwise.analysis.timeline.scope import Scope
from stallwise.analysis.timeline.work import looked_up
from stallwise.schemas.program import CallSite
from stallwise.schemas.timeline import NO_ROW, StackFrame, Timeline
from stallwise.schemas.units import shorten

MOST_PCT, LEAST_PCT = 50, 5  # of a row's time: for its `operator`, and for one to be listed at all
OPERATORS_SHOWN = 3
LISTED_NAME_CHARACTERS = 60
MODEL_LINES = 3  # a library that launches work from so many lines runs a model or a loop, and is not just a helper
_BACKWARD_PREFIX = "autograd::engine::evaluate_function: "


class _Site(NamedTuple):
    frame: StackFrame | None
    library: StackFrame | None = None
    module: str | None = None


def _labels(timeline: Timeline, ops: Ints, operators: Ints) -> "pd.Series[str]":
    """The outermost operator that a program can call, such as aten::linear; or else the GPU operation, if any."""
    called = looked_up(enclosing(timeline, callable_operators(timeline), outermost=True), operators)
    called = np.where(called == NO_ROW, operators, called)
    labels = kernel_names(timeline, ops)
    labels[called != NO_ROW] = timeline.operators["name"].to_numpy()[called[called != NO_ROW]]
    return pd.Series(labels, dtype=object)


def _charges(scope: Scope) -> pd.DataFrame:
    """Summed by stack, module and the name of the operator."""
    timeline, work, idle = scope.timeline, gpu_charges(scope), idle_charges(scope)
    work = work.assign(
        operator=_labels(timeline, work.index.to_numpy(), work["operator"].to_numpy()).to_numpy(),
        backward_us=work["gpu_us"] * work["backward"],
        launches=work["count"] * (timeline.gpu_ops["kind"].to_numpy()[work.index] == "kernel"),
    )
    next_ops, stacks, operators = (idle[name].to_numpy() for name in ("next_op", "stack", "operator"))
    sources = looked_up(passes_of(timeline).source, operators)
    forward = looked_up(timeline.operators["stack"].to_numpy(), np.where(sources == operators, NO_ROW, sources))
    stacks = np.where(forward == NO_ROW, stacks, forward)
    unplaced = np.where(stacks == NO_ROW, next_ops, NO_ROW)
    operators = np.where(operators == NO_ROW, looked_up(operator_of_ops(timeline), unplaced), operators)
    idle = idle.assign(stack=stacks, operator=_labels(timeline, unplaced, operators), module=host_modules(scope, idle))
    figures = pd.concat([work, idle]).groupby(["stack", "module", "operator"])
    return figures[["gpu_us", "backward_us", "idle_us", "launches"]].sum().reset_index()


def _site(timeline: Timeline, stack: int) -> _Site:
    frame = user_frame(timeline, stack)
    return _Site(
        frame._replace(line=None) if frame and not timeline.exact_lines else frame, library_frame(timeline, stack)
    )


def _to_split(charges: pd.DataFrame, sites: list[_Site]) -> set[StackFrame | None]:
    """The lines that hide a whole model: a library's, or one of PyTorch's own layers that holds most GPU time."""
    lines: defaultdict[StackFrame | None, set[StackFrame | None]] = defaultdict(set)
    times: defaultdict[StackFrame | None, defaultdict[str | None, float]] = defaultdict(lambda: defaultdict(float))
    for site, gpu_us in zip(sites, charges["gpu_us"].tolist(), strict=True):
        if gpu_us and site.frame:
            lines[site.frame].add(site.library)
            times[site.frame][site.module] += gpu_us
    most_us = charges["gpu_us"].sum() * MOST_PCT / 100
    return {
        frame
        for frame, by_module in times.items()
        if len(lines[frame] - {None}) >= MODEL_LINES or (len(by_module) > 1 and sum(by_module.values()) > most_us)
    }


@dataclass
class _Row:
    gpu_us: float = 0.0
    backward_us: float = 0.0
    idle_us: float = 0.0
    launches: float = 0.0
    operators: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    modules: defaultdict[int, float] = field(default_factory=lambda: defaultdict(float))


def _call_site(site: _Site, row: _Row, module: str | None) -> CallSite:
    frame, total_us = site.frame, row.gpu_us + row.idle_us
    largest = sorted(row.operators.items(), key=lambda pair: -pair[1])[:OPERATORS_SHOWN]
    parts = [(name, 100 * time_us / total_us if total_us else 100.0) for name, time_us in largest]
    operator, share = parts.pop(0) if parts and parts[0][1] > MOST_PCT else (None, None)
    others: Counter[str] = Counter()  # long names may differ only in what is cut
    for name, part in parts:
        if part >= LEAST_PCT:
            others[shorten(name, LISTED_NAME_CHARACTERS)] += round(part)
    file, line, function = frame or (None, None, None)
    return CallSite(
        file=file,
        line_number=line,
        function=function,
        library_line=library_line(site.library) if site.library else None,
        module=module,
        covers="part" if site.library or site.module else "line" if line else "function" if frame else "operator",
        operator=operator,
        operator_pct=round(share) if share and frame else None,
        other_operators_pct=None if site.module else dict(others) or None,
        gpu_us=row.gpu_us,
        backward_us=row.backward_us or None,
        idle_us=row.idle_us,
        launches=round(row.launches),
    )


def call_sites(scope: Scope) -> list[CallSite]:
    """Of the analysed process, those that cost most first."""
    timeline, charges, modules = scope.timeline, _charges(scope), modules_of(scope.timeline)
    by_stack = {stack: _site(timeline, stack) for stack in charges["stack"].unique().tolist()}
    places = zip(charges["stack"].tolist(), modules.names[charges["module"]], strict=True)
    sites = [by_stack[stack]._replace(module=module) for stack, module in places]
    split = _to_split(charges, sites)
    rows: defaultdict[_Site | str, _Row] = defaultdict(_Row)
    for site, charge in zip(sites, charges.to_numpy().tolist(), strict=True):
        stack, module, label, gpu_us, backward_us, idle_us, launches = charge
        frame, operator = site.frame, label.removeprefix(_BACKWARD_PREFIX)
        if not (frame or operator) and stack != NO_ROW:  # such as a system function that blocked
            frame = timeline.stacks[stack][0]
        row = rows[site if frame in split else _Site(frame) if frame else operator]
        row.gpu_us += gpu_us
        row.backward_us += backward_us
        row.idle_us += idle_us
        row.launches += launches
        row.modules[module] += gpu_us + idle_us
        if operator:
            row.operators[operator] += gpu_us + idle_us
    found = [
        _call_site(site if isinstance(site, _Site) else _Site(None), row, modules.holding(row.modules))
        for site, row in rows.items()
    ]
    return sorted(found, key=lambda site: -(site.gpu_us + site.idle_us))

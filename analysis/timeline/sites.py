"""GPU time and idle time, charged to the calls in the user's code."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from stallwise.analysis.intervals import Busy, Ints, Mask
from stallwise.analysis.launches.names import short_names
from stallwise.analysis.timeline.frames import is_in_backward, stack_of_ops, user_frame
from stallwise.analysis.timeline.gaps import idle_pieces
from stallwise.analysis.timeline.scope import Scope
from stallwise.analysis.timeline.slow_steps import examples_of, kinds_of
from stallwise.analysis.timeline.wall_time import shares
from stallwise.analysis.timeline.work import chosen, looked_up
from stallwise.schemas.program import CallSite
from stallwise.schemas.timeline import NO_ROW, StackFrame, Timeline
from stallwise.schemas.units import shorten

MOST_PCT, LEAST_PCT = 50, 5  # of a row's time: for its `operator`, and for one to be listed at all
OPERATORS_SHOWN = 3
LISTED_NAME_CHARACTERS = 60
_BACKWARD_OPERATOR = re.compile(r"^autograd::engine::|Backward\d*$")
_BACKWARD_PREFIX = "autograd::engine::evaluate_function: "


def _outermost(timeline: Timeline, test: Callable[[str], object]) -> Ints:
    """For each operator, the outermost among itself and those around it whose name passes the test; or NO_ROW."""
    codes, names = pd.factorize(timeline.operators["name"].to_numpy())
    passes = np.array([*(bool(test(name)) for name in names), False])[codes]
    above = timeline.operators["parent"].to_numpy()
    found = np.where(passes, np.arange(len(above)), NO_ROW)
    for _ in range(len(above).bit_length()):  # each round looks twice as far up
        found = np.where((higher := looked_up(found, above)) == NO_ROW, found, higher)
        if ((above := looked_up(above, above)) == NO_ROW).all():
            break
    return found


def _called_operators(timeline: Timeline) -> Ints:
    """For each operator, the outermost one around it that a program can call, such as aten::linear; or itself."""
    found = _outermost(timeline, lambda name: "::" in name and "autograd::" not in name)
    return np.where(found == NO_ROW, np.arange(len(found)), found)


def _is_backward(timeline: Timeline, stacks: Ints, operators: Ints) -> Mask:
    inside = [stack for stack in pd.unique(stacks).tolist() if is_in_backward(timeline, stack)]
    by_operator = looked_up(_outermost(timeline, _BACKWARD_OPERATOR.search), operators) != NO_ROW
    return np.asarray(np.isin(stacks, inside) | by_operator)


def _labels(timeline: Timeline, ops: Ints, operators: Ints) -> "pd.Series[str]":
    """The operator's name, or else the GPU operation's; empty where there is neither."""
    names = timeline.gpu_ops["name"].to_numpy()[ops]
    codes, distinct = pd.factorize(np.where(pd.isna(names), timeline.gpu_ops["kind"].to_numpy()[ops], names))
    short = short_names(distinct)
    labels = np.array([*(short[name] for name in distinct), ""], object)[np.where(ops == NO_ROW, NO_ROW, codes)]
    called = looked_up(_called_operators(timeline), operators)
    labels[called != NO_ROW] = timeline.operators["name"].to_numpy()[called[called != NO_ROW]]
    return pd.Series(labels, dtype=object)


def _operators_of(timeline: Timeline, ops: Ints) -> Ints:
    return looked_up(timeline.calls["operator"].to_numpy(), looked_up(timeline.gpu_ops["call"].to_numpy(), ops))


def _recorded(scope: Scope) -> Mask:
    """For each row of gpu_ops. Whole steps, where there are any, because part of one would favour its own calls."""
    recorded, work = np.zeros(len(scope.timeline.gpu_ops), bool), scope.work
    if not scope.everything and (steps := scope.steps):
        recorded[steps.rows_of(steps.recorded)] = True
    else:
        recorded[work.rows] = np.repeat(work.watched, np.diff(work.offsets))
    return recorded


def _gpu_charges(scope: Scope) -> pd.DataFrame:
    """Work without host records is shared out as the same kernel's is where it has them."""
    timeline = scope.timeline
    in_scope, recorded = np.zeros(len(timeline.gpu_ops), bool), _recorded(scope)
    in_scope[scope.ops.index[scope.ops["process"] == scope.process]] = True
    rows = np.flatnonzero(in_scope | recorded)
    ops = timeline.gpu_ops.take(rows)
    stacks, operators = stack_of_ops(timeline)[rows], _operators_of(timeline, rows)
    charges = pd.DataFrame(
        {
            "stack": stacks,
            "operator": _labels(timeline, rows, operators),
            "backward": _is_backward(timeline, stacks, operators),
            "gpu_us": (ops["end_ns"] - ops["start_ns"]).to_numpy() / 1e3,
            "launches": (ops["kind"] == "kernel").to_numpy(float),
        }
    )
    if timeline.detailed is None:
        return charges
    kernel, recorded = pd.factorize(ops["name"].to_numpy())[0] + 1, recorded[rows]
    kept = recorded | (np.bincount(kernel, recorded)[kernel] == 0)
    for column in ("gpu_us", "launches"):
        values = charges[column].to_numpy()
        known, wanted = np.bincount(kernel, values * kept), np.bincount(kernel, values * in_scope[rows])
        charges[column] = values * (wanted / np.where(known > 0, known, 1))[kernel]
    return chosen(charges, kept & (np.bincount(kernel, in_scope[rows])[kernel] > 0))


def _idle_in(scope: Scope, windows: Busy, total_ns: float) -> pd.DataFrame:
    pieces = idle_pieces(scope, windows or scope.span)
    idle_ns = (pieces["end_ns"] - pieces["start_ns"]).to_numpy()
    next_ops, stacks, operators = (pieces[name].to_numpy() for name in ("next_op", "stack", "operator"))
    operators = np.where((operators == NO_ROW) & (stacks == NO_ROW), _operators_of(scope.timeline, next_ops), operators)
    labels = _labels(scope.timeline, np.where(stacks == NO_ROW, next_ops, NO_ROW), operators)
    scale = total_ns / max(idle_ns.sum(), 1)
    return pd.DataFrame({"stack": stacks, "operator": labels, "idle_us": idle_ns * scale / 1e3})


def _idle_charges(scope: Scope) -> pd.DataFrame:
    """Measured where the host was recorded, and scaled to the idle time of the steps of that kind."""
    idle_ns = 0.0 if scope.lacks_work else shares(scope)["host"] * scope.covered.wall_ns
    if scope.everything or not (steps := scope.steps) or scope.timeline.detailed is None:
        return _idle_in(scope, scope.covered.stretches, idle_ns)
    usual, *slow = kinds = kinds_of(steps)
    spare_ns = steps.own_ns - (scope.gpu.busy | scope.gpu.for_peers).within(steps.start_ns, steps.end_ns)
    parts = np.maximum([spare_ns[kind].sum() for kind in kinds], 1)
    recorded = steps.recorded[~np.isin(steps.recorded, np.concatenate(slow))] if slow else steps.recorded
    examples = [recorded if len(recorded) else usual, *(examples_of(steps, kind) for kind in slow)]
    return pd.concat(
        _idle_in(scope, steps.windows(each), idle_ns * part / parts.sum())
        for each, part in zip(examples, parts, strict=True)
    )


@dataclass
class _Row:
    gpu_us: float = 0.0
    backward_us: float = 0.0
    idle_us: float = 0.0
    launches: float = 0.0
    operators: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))


def _call_site(frame: StackFrame | None, row: _Row) -> CallSite:
    total_us = row.gpu_us + row.idle_us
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
        covers="line" if line else "function" if frame else "operator",
        operator=operator,
        operator_pct=round(share) if share and frame else None,
        other_operators_pct=dict(others) or None,
        gpu_us=row.gpu_us,
        backward_us=row.backward_us or None,
        idle_us=row.idle_us,
        launches=round(row.launches),
    )


def call_sites(scope: Scope) -> list[CallSite]:
    """Of the analysed process, those that cost most first."""
    timeline, work = scope.timeline, _gpu_charges(scope)
    work["backward_us"] = work["gpu_us"] * work.pop("backward")
    charges = pd.concat([work, _idle_charges(scope)]).groupby(["stack", "operator"]).sum().reset_index()
    frames = {stack: user_frame(timeline, stack) for stack in charges["stack"].unique().tolist()}
    rows: defaultdict[StackFrame | str, _Row] = defaultdict(_Row)
    columns = ["stack", "operator", "gpu_us", "backward_us", "idle_us", "launches"]
    for stack, label, gpu_us, backward_us, idle_us, launches in charges[columns].to_numpy().tolist():
        frame, operator = frames[stack], label.removeprefix(_BACKWARD_PREFIX)
        if not (frame or operator) and stack != NO_ROW:  # such as a system function that blocked
            frame = timeline.stacks[stack][0]
        row = rows[(frame if timeline.exact_lines else frame._replace(line=None)) if frame else operator]
        row.gpu_us += gpu_us
        row.backward_us += backward_us
        row.idle_us += idle_us
        row.launches += launches
        if operator:
            row.operators[operator] += gpu_us + idle_us
    sites = [_call_site(site if isinstance(site, StackFrame) else None, row) for site, row in rows.items()]
    return sorted(sites, key=lambda site: -(site.gpu_us + site.idle_us))

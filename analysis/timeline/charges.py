"""The scope's GPU time and idle time, carried by the work and the stretches whose host side was recorded."""

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from stallwise.analysis.caching import once_each
from stallwise.analysis.intervals import Busy, Ints, Mask
from stallwise.analysis.launches.names import short_names
from stallwise.analysis.timeline.frames import is_in_backward, stack_of_ops
from stallwise.analysis.timeline.gaps import idle_pieces
from stallwise.analysis.timeline.modules import module_of_ops
from stallwise.analysis.timeline.nesting import operator_of_ops, passes_of, shape_keys
from stallwise.analysis.timeline.scope import Scope
from stallwise.analysis.timeline.slow_steps import examples_of, kinds_of
from stallwise.analysis.timeline.wall_time import shares
from stallwise.analysis.timeline.work import hashed
from stallwise.schemas.timeline import NO_ROW, Timeline

Times = NDArray[np.float64]
NEARLY_ALL = 0.95
SAME_WORK = 1.25  # launches of a kernel whose mean times are within this factor are taken to have the same shapes


def kernel_names(timeline: Timeline, ops: Ints) -> NDArray[np.object_]:
    """The short name of each GPU operation, or else its kind; empty for NO_ROW."""
    names = timeline.gpu_ops["name"].to_numpy()[ops]
    codes, distinct = pd.factorize(np.where(pd.isna(names), timeline.gpu_ops["kind"].to_numpy()[ops], names))
    short = short_names(distinct)
    return np.array([*(short[name] for name in distinct), ""], object)[np.where(ops == NO_ROW, NO_ROW, codes)]


def _likenesses(scope: Scope) -> list[Ints]:
    """Keys that are equal for like work, the strictest first. One kernel can serve many lines and shapes."""
    ops, rows = scope.timeline.gpu_ops, scope.work.rows
    name, direction, grid, size = (
        pd.factorize(ops[column].to_numpy()[rows])[0].astype(np.int64)
        for column in ("name", "direction", "grid", "bytes")
    )
    kernel = hashed(hashed(name) + direction)
    after_the_same = hashed(kernel) + np.roll(kernel, 1)
    return [hashed(hashed(after_the_same) + grid) + size, after_the_same, kernel]


def _among(scope: Scope, rows: Ints) -> Mask:
    """In the order of the scope's work."""
    wanted = np.zeros(len(scope.timeline.gpu_ops), bool)
    wanted[rows] = True
    return wanted[scope.work.rows]


def _in_repeated_steps(scope: Scope, key: Ints) -> Mask:
    """The work of the steps that launch what the recorded ones do, if those all have the same shapes."""
    if not (steps := scope.steps) or not len(steps.recorded):
        return np.zeros(len(key), bool)
    operators = operator_of_ops(scope.timeline)
    shapes = [set(shape_keys(scope.timeline, operators[steps.rows_of(each)])) for each in steps.recorded[:, None]]
    is_known = np.isin(key, key[_among(scope, steps.rows_of(steps.recorded))])
    known = steps.turns.sums(np.logical_and.reduceat(is_known, scope.work.offsets[:-1]))
    is_steady = len(set.intersection(*shapes)) > NEARLY_ALL * np.median(list(map(len, shapes)))
    return _among(scope, steps.rows_of(np.flatnonzero(is_steady & (known > NEARLY_ALL * steps.turns.lengths))))


def _factors(kinds: Ints, own_us: Times, like: Ints, like_us: Times, repeated: Mask) -> tuple[Times, Times, Times]:
    """For each kind of example, how much more it stands for: in operations on the GPU, in time, and in work."""
    examples, examples_us = np.bincount(kinds), np.bincount(kinds, own_us).clip(1e-9)

    def shares(among: Mask) -> tuple[Times, Times]:
        count, time_us = (np.bincount(like, weights, len(examples)) for weights in (among, like_us * among))
        return count / examples, time_us / examples_us

    (by_count, by_time), (sure_count, sure_time) = shares(np.ones(len(like), bool)), shares(repeated)
    other_count, other_time = by_count - sure_count, by_time - sure_time
    is_same = (other_time < other_count * SAME_WORK) & (other_count < other_time * SAME_WORK)
    return by_count, by_time, sure_count + np.where(is_same, other_count, other_time)


def _stand_ins(scope: Scope) -> pd.DataFrame:
    """Work without host records is shared out as like work is where it has them.

    Whole steps are the better examples, because part of one would favour its own calls, and lacks its forward pass.
    """
    work, steps, ops = scope.work, scope.steps, scope.timeline.gpu_ops
    in_scope, times = _among(scope, scope.ops.index.to_numpy()), work.op_ns / 1e3
    count, time_factor, work_factor = (in_scope.astype(float) for _ in range(3))
    if scope.timeline.detailed is not None:
        watched = np.repeat(work.watched, np.diff(work.offsets)) & in_scope
        whole, in_steps = watched, watched
        if steps:
            whole, in_steps = (_among(scope, steps.rows_of(each)) for each in (steps.recorded, steps.indices))
        replayed = (ops["origin"] != ops["call"]).to_numpy()[work.rows]
        left = in_scope & ~(whole | replayed | (watched & ~in_steps))
        keys = _likenesses(scope)
        repeated = _in_repeated_steps(scope, keys[0])  # their times say nothing of their work, as on a shared GPU
        for key in keys:
            for examples in (np.flatnonzero(whole), np.flatnonzero(watched)):
                kinds, distinct = pd.factorize(key[examples])
                like = pd.Index(distinct).get_indexer(pd.Index(key[left]))
                served, like = np.flatnonzero(left)[like != NO_ROW], like[like != NO_ROW]
                factors = _factors(kinds, times[examples], like, times[served], repeated[served])
                for total, factor in zip((count, time_factor, work_factor), factors, strict=True):
                    total[served] -= 1
                    total[examples] += factor[kinds]
                left[served] = False
    columns = {"gpu_us": times * time_factor, "count": count, "work": work_factor}
    return pd.DataFrame(columns, work.rows)[count > 0]


@once_each
def gpu_charges(scope: Scope) -> pd.DataFrame:
    """The rows of gpu_ops that stand for all of the analysed process's work in scope, in launch order.

    Columns: gpu_us and count, the time and the number of operations that a row stands for; work, the factor on its
    operations and bytes; and its stack, operator, module and backward.
    """
    timeline, charges = scope.timeline, _stand_ins(scope)
    rows = charges.index.to_numpy()
    stacks, operators = stack_of_ops(timeline)[rows], operator_of_ops(timeline)[rows]
    inside = [stack for stack in pd.unique(stacks).tolist() if is_in_backward(timeline, stack)]
    backward = np.isin(stacks, inside) | np.append(passes_of(timeline).backward, False)[operators]
    return charges.assign(stack=stacks, operator=operators, module=module_of_ops(timeline)[rows], backward=backward)


def _idle_in(scope: Scope, windows: Busy, total_ns: float) -> pd.DataFrame:
    pieces = idle_pieces(scope, windows or scope.span)
    idle_ns = (pieces["end_ns"] - pieces["start_ns"]).to_numpy()
    return pieces.assign(idle_us=idle_ns * (total_ns / max(idle_ns.sum(), 1)) / 1e3)


@once_each
def idle_charges(scope: Scope) -> pd.DataFrame:
    """idle_pieces where the host was recorded, with idle_us scaled to the idle time of the steps of that kind."""
    idle_ns = 0.0 if scope.lacks_work else shares(scope)["host"] * scope.covered.wall_ns
    if scope.everything or not (steps := scope.steps) or scope.timeline.detailed is None:
        return _idle_in(scope, scope.covered.stretches, idle_ns)
    usual, *slow = kinds = kinds_of(steps)
    spare_ns = steps.own_ns - (scope.gpu.busy | scope.gpu.for_peers).within(steps.start_ns, steps.end_ns)
    parts = np.maximum([spare_ns[kind].sum() for kind in kinds], 1)
    recorded = steps.recorded[~np.isin(steps.recorded, np.concatenate(slow))] if slow else steps.recorded
    examples = [recorded if len(recorded) else usual, *(examples_of(steps, kind) for kind in slow)]
    return pd.concat(
        (
            _idle_in(scope, steps.windows(each), idle_ns * part / parts.sum())
            for each, part in zip(examples, parts, strict=True)
        ),
        ignore_index=True,
    )

"""GPU time by operator and shapes, and how much of it the hardware's limits would not need."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache, partial
from itertools import islice
from typing import Any

import numpy as np
import pandas as pd

from stallwise.analysis.intervals import Ints
from stallwise.analysis.operators.roofs import MATRIX_FAMILIES
from stallwise.analysis.timeline.arithmetic import SUMS, counted_work, figures_of
from stallwise.analysis.timeline.charges import kernel_names
from stallwise.analysis.timeline.frames import heaviest, library_frame, library_line, user_frame
from stallwise.analysis.timeline.modules import modules_of
from stallwise.analysis.timeline.nesting import callable_operators
from stallwise.analysis.timeline.scope import Scope
from stallwise.analysis.timeline.work import by_identity, hashed, objects_at
from stallwise.schemas.counters import Device
from stallwise.schemas.program import OperatorTime
from stallwise.schemas.timeline import NO_ROW, Input, Tensor, tensors_in

TENSORS_SHOWN = 4  # attention's backward takes a gradient, the queries, the keys and the values
Shapes = tuple[tuple[int | None, ...], ...]


def _tensors(inputs: tuple[Input, ...] | None) -> list[Tensor]:
    return list(islice((each for each in tensors_in(inputs) if each.shape), TENSORS_SHOWN))


def _steps_of(scope: Scope, ops: Ints) -> Ints:
    """The step of each GPU operation, or NO_ROW."""
    found = np.full(len(scope.timeline.gpu_ops), NO_ROW)
    if steps := scope.steps:
        for step in steps.recorded:
            found[steps.rows_of(np.array([step]))] = step
    return found[ops]


def _steady_shapes(shapes: list[Shapes], codes: Ints, steps: Ints) -> tuple[list[Shapes], Ints]:
    """With None for a size that passes, such as the length of a growing cache, so that an operator keeps one row."""
    seen: defaultdict[int | None, set[int]] = defaultdict(set)
    pairs = pd.DataFrame({"code": codes, "step": steps})[steps != NO_ROW].drop_duplicates()
    for code, step in pairs.to_numpy().tolist():
        for size in {size for shape in shapes[code] for size in shape}:
            seen[size].add(step)
    few = pairs["step"].nunique() / 2
    steady = [tuple(tuple(None if len(seen[size]) <= few else size for size in one) for one in each) for each in shapes]
    return shapes + steady, np.where(steps == NO_ROW, codes, codes + len(shapes))


def _in_common(shapes: Sequence[Shapes]) -> list[list[int | None]]:
    return [
        [sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*tensors, strict=True)]
        for tensors in zip(*shapes, strict=True)
    ]


def _keyed(scope: Scope, work: pd.DataFrame) -> tuple[pd.DataFrame, list[Shapes]]:
    """With the name, the row and the calls of each, and its shapes as an index into the list."""
    timeline, ops, operators = scope.timeline, work.index.to_numpy(), work["operator"].to_numpy()
    # An operator that only wraps compiled code or a user's kernel says less than the kernel's name.
    tells = np.append(callable_operators(timeline), False)[operators]
    tells |= work["counted_us"].to_numpy() > 0
    names = np.where(tells, objects_at(timeline.operators["name"], operators), kernel_names(timeline, ops))
    inputs, codes = by_identity(objects_at(timeline.operators["inputs"], np.where(tells, operators, NO_ROW)))
    tensors = list(map(_tensors, inputs))
    shapes: list[Shapes] = [tuple(each.shape for each in own) for own in tensors]
    # Where the capture has no types, a kernel's name may tell only their size, which is enough for counting bytes.
    given = np.array([next(filter(None, (each.dtype for each in own)), None) for own in tensors], object)[codes]
    is_sure = work["dtype"].notna() & (pd.notna(given) | work["family"].isin(MATRIX_FAMILIES))
    work = work.assign(dtype=work["dtype"].where(is_sure, given))
    steady, steady_codes = _steady_shapes(shapes, codes, _steps_of(scope, ops))
    alike = pd.factorize(pd.Series(steady, dtype=object))[0][steady_codes]
    origins, calls, correlations = (
        timeline.gpu_ops[name].to_numpy()[ops] for name in ("origin", "call", "correlation")
    )
    run = np.where(tells, hashed(operators) + np.where(origins == calls, 0, correlations), ops)
    run = pd.factorize(run)[0]
    work = work.assign(
        name=pd.Series(names, work.index, object), shapes=codes, calls=work["count"] / np.bincount(run)[run]
    )
    return work.assign(row=work.groupby(["name", "family", "dtype", alike], dropna=False).ngroup()), shapes


def _by_row(work: pd.DataFrame, column: str) -> defaultdict[int, dict[int, float]]:
    """For each row, the time of each value of a column."""
    found: defaultdict[int, dict[int, float]] = defaultdict(dict)
    for row, value, gpu_us in work.groupby(["row", column])["gpu_us"].sum().reset_index().itertuples(index=False):
        found[row][value] = gpu_us
    return found


def operator_rows(scope: Scope, device: Device) -> list[OperatorTime]:
    """Of the analysed process, those that lose most time first. Without an operator, a row is a kernel."""
    timeline, (work, shapes) = scope.timeline, _keyed(scope, counted_work(scope, device))
    stacks, modules, shape_codes = (_by_row(work, column) for column in ("stack", "module", "shapes"))
    users, libraries = cache(partial(user_frame, timeline)), cache(partial(library_frame, timeline))

    def row_of(sums: Any) -> OperatorTime:
        frame, _, own = heaviest(stacks[sums.Index], users)
        library, figures = heaviest(own, libraries)[0], figures_of(sums)
        return OperatorTime(
            operator=sums.name,
            family=sums.family,
            shapes=_in_common([shapes[code] for code in shape_codes[sums.Index]]) or None,
            dtype=sums.dtype if isinstance(sums.dtype, str) else None,
            calls=max(round(sums.calls), 1),
            **figures,
            lost_us=None if figures["roofline_pct"] is None else sums.gpu_us * (1 - figures["roofline_pct"] / 100),
            file=frame.file if frame else None,
            line_number=frame.line if frame and timeline.exact_lines else None,
            function=frame.function if frame and not timeline.exact_lines else None,
            library_line=library_line(library) if library else None,
            module=modules_of(timeline).holding(modules[sums.Index]),
        )

    groups = work.groupby("row")
    sums = groups[[*SUMS, "calls"]].sum(min_count=1).join(groups[["name", "family", "dtype"]].first())
    rows = map(row_of, sums.itertuples())
    return sorted(rows, key=lambda row: -(row.gpu_us if row.lost_us is None else row.lost_us))

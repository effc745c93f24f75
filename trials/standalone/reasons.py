"""The words for a result that differs from the baseline's, by which a candidate can be mended."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from stallwise.trials.standalone import arrays
from stallwise.trials.standalone.arrays import Spec
from stallwise.trials.standalone.errors import Pieces
from stallwise.trials.standalone.leaves import is_gradient

EXAMPLES = 16
TEXT_CHARS = 120
FEW = 0.1  # of the elements


class Offenders(NamedTuple):
    number: int
    places: list[int]  # the first few
    last: int
    nans: int


def kind_of(spec: Spec) -> str:
    if "library" in spec:
        return f"a {spec['type']} of {spec['dtype']} {spec['shape']} on the {'host' if spec['gpu'] is None else 'GPU'}"
    if "numbers" in spec:
        return repr(spec["numbers"][0]) if not spec["shape"] else f"{len(spec['numbers'])} numbers"
    return str(spec.get("text") or ("missing" if spec["type"] == "missing" else f"a {spec['type']}"))[:TEXT_CHARS]


def other_kind(path: str, got: Spec, expected: Spec) -> str:
    if is_gradient(path) and "library" not in got:
        return f"the baseline computes the gradient {path}, and it does not"
    return f"{path} is {kind_of(got)}, but the baseline's is {kind_of(expected)}"


def position(index: int, shape: list[int]) -> list[int]:
    return [index // math.prod(shape[axis + 1 :]) % size for axis, size in enumerate(shape)]


def offenders(got: Pieces, expected: Any, is_off: Callable[[slice], Any]) -> Offenders:
    number, places, last, nans = 0, list[int](), 0, 0
    for part in arrays.pieces(expected):
        mask = is_off(part)
        if len(found := arrays.functions_for(mask).where(mask)[0]):
            piece = arrays.computable(arrays.like(got(part), mask))
            number, last, nans = (
                number + len(found),
                part.start + int(found[-1]),
                nans + int((mask & (piece != piece)).sum()),
            )
            places += [part.start + each for each in found[: EXAMPLES - len(places)].tolist()]
    return Offenders(number, places, last, nans)


def element(pieces: Pieces, index: int) -> Any:
    return pieces(slice(index, index + 1))[0].item()


def where_it_differs(found: Offenders, got: Pieces, expected: Any, shape: list[int], largest: float) -> str:
    first = found.places[0]
    values = [element(each, first) for each in (got, expected.__getitem__)]
    theirs, ours = (str(value) if isinstance(value, int) else f"{value:.7g}" for value in values)
    if not shape:
        return f"{theirs}, expected {ours}"
    reason = (
        f"{found.number:,} of {len(expected):,} elements differ, the first at {position(first, shape)} "
        f"({theirs}, expected {ours}), the last at {position(found.last, shape)}"
    )
    reason += f"; {found.nans:,} are NaN" if found.nans else ""
    return reason + (f"; largest error {largest:.3g}" if largest else "")


def _named(index: int, at: list[int], shape: list[int], data_shape: list[int], axis: int | None) -> int | None:
    """The element of the data that an index at this position names: along an axis, or without one in all of it."""
    if axis is None:
        return index if 0 <= index < math.prod(data_shape) else None
    rest = data_shape[:axis] + data_shape[axis + 1 :]
    if not 0 <= index < data_shape[axis] or rest not in (shape, shape[:axis] + shape[axis + 1 :]):
        return None
    full = [*at[:axis], index, *at[axis + (shape != rest) :]]
    return sum(each * math.prod(data_shape[after + 1 :]) for after, each in enumerate(full))


def _are_ties(pairs: list[tuple[list[int], int, int]], shape: list[int], data_shape: list[int], values: Pieces) -> bool:
    def is_tie(at: list[int], indices: tuple[int, int], axis: int | None) -> bool:
        first, second = (_named(index, at, shape, data_shape, axis) for index in indices)
        return first is not None and second is not None and element(values, first) == element(values, second)

    axes = (*range(len(data_shape)), None)
    return any(all(is_tie(at, (theirs, ours), axis) for at, theirs, ours in pairs) for axis in axes)


def about_integers(
    found: Offenders,
    got: Pieces,
    expected: Any,
    shape: list[int],
    largest: float,
    data: Iterable[tuple[list[int], Pieces]],
) -> str:
    """`data` are the arrays that the integers may be indices of."""
    pairs = [(position(at, shape), element(got, at), element(expected.__getitem__, at)) for at in found.places]
    if isinstance(pairs[0][1], bool):
        return ""
    pairs = [(at, int(theirs), int(ours)) for at, theirs, ours in pairs]
    said = []
    if any(_are_ties(pairs, shape, data_shape, values) for data_shape, values in data):
        said.append("as indices they differ only among equal values, so break ties as the baseline does")
    if largest == 1 and shape and found.number <= max(1, FEW * len(expected)):
        said.append("these few differ by one, as after another rounding, which atol=1 would accept")
    return f". Integers are exact: {'; '.join(said)}" if said else ". Integers are exact"

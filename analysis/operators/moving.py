"""Formulas for copies and for indexing, which moves only the rows that it touches."""

import math

from stallwise.analysis.operators.arguments import (
    INDEX,
    Arguments,
    Cost,
    Count,
    broadcast,
    dense_bytes,
    elements,
    item_bytes,
    require,
    stored_bytes,
)
from stallwise.schemas.timeline import Tensor


def copy(args: Arguments) -> Cost:
    target, source = args.tensor(0), args.tensor(1)
    return Cost(0, stored_bytes(source), dense_bytes(target), target.dtype)


def concatenate(args: Arguments) -> Cost:
    parts = args.tensors(0)
    return Cost(0, stored_bytes(*parts), dense_bytes(*parts), parts[0].dtype)


def pad(args: Arguments) -> Cost:
    data, pads = args.tensor(0), args.integers(1)
    require(len(pads) % 2 == 0 and len(pads) <= 2 * len(data.shape))
    sizes = [size + sum(pads[2 * axis : 2 * axis + 2]) for axis, size in enumerate(reversed(data.shape))]
    require(min(sizes, default=0) > 0)
    return Cost(0, stored_bytes(data), math.prod(sizes) * item_bytes(data.dtype), data.dtype)


def _gathered(table: Tensor, count: int, *indices: Tensor) -> Cost:
    """A row that is picked twice need be read only once."""
    size = count * item_bytes(table.dtype)
    return Cost(0, min(size, stored_bytes(table)) + stored_bytes(*indices), size, table.dtype)


def _scattered(table: Tensor, count: int, read: float, adds: bool) -> Cost:
    touched = min(count, elements(table)) * item_bytes(table.dtype)
    return Cost(count * adds, read + touched * adds, touched, table.dtype)


def _slices(args: Arguments) -> int:
    """How many elements the index at position 2 picks along the axis at position 1."""
    table = args.tensor(0)
    axis = args.axis(1, table)
    return elements(args.tensor(2)) * math.prod(table.shape[:axis] + table.shape[axis + 1 :])


def index_select(args: Arguments) -> Cost:
    return _gathered(args.tensor(0), _slices(args), args.tensor(2, INDEX))


def gather(index: int) -> Count:
    return lambda args: _gathered(args.tensor(0), elements(args.tensor(index)), args.tensor(index, INDEX))


def scatter(adds: bool) -> Count:
    def count(args: Arguments) -> Cost:
        table, index, source = args.tensor(0), args.tensor(2, INDEX), args.optional(3)
        values = min(stored_bytes(source), elements(index) * item_bytes(table.dtype))
        return _scattered(table, elements(index), stored_bytes(index) + values, adds)

    return count


def index_update(adds: bool) -> Count:
    def count(args: Arguments) -> Cost:
        return _scattered(args.tensor(0), _slices(args), stored_bytes(args.tensor(2, INDEX), args.optional(3)), adds)

    return count


def _picked(args: Arguments) -> tuple[int, list[Tensor]]:
    """How many elements `table[indices]` has, and those indices that are not a `:`. A mask's count is on the GPU."""
    table, listed = args.tensor(0), args[1]
    if not isinstance(listed, tuple):
        listed = ()
    used = {axis: each for axis, each in enumerate(listed) if isinstance(each, Tensor) and each.dtype}
    require(used and len(listed) <= len(table.shape))
    require(all(each.dtype in (INDEX, "int32") for each in used.values()))
    rest = math.prod(size for axis, size in enumerate(table.shape) if axis not in used)
    return rest * math.prod(broadcast(*(each.shape for each in used.values()))), list(used.values())


def index(args: Arguments) -> Cost:
    count, indices = _picked(args)
    return _gathered(args.tensor(0), count, *indices)


def index_put(args: Arguments) -> Cost:
    count, indices = _picked(args)
    return _scattered(args.tensor(0), count, stored_bytes(args.tensor(2), *indices), args.flag(3))


def embedding_backward(args: Arguments) -> Cost:
    """Clearing the table's gradient is an operator of its own."""
    gradient, indices = args.tensor(0), args.tensor(1, INDEX)
    require(gradient.shape and args.integer(2) >= 0)
    written = min(elements(indices), args.integer(2)) * gradient.shape[-1] * item_bytes(gradient.dtype)
    return Cost(elements(gradient), stored_bytes(gradient, indices), written, gradient.dtype)


def embedding_bag(args: Arguments) -> Cost:
    table, indices, offsets = args.tensor(0), args.tensor(1, INDEX), args.tensor(2, INDEX)
    require(len(table.shape) == 2)
    picked = elements(indices) * table.shape[1]
    written = elements(offsets) * table.shape[1] * item_bytes(table.dtype)
    return Cost(picked, _gathered(table, picked, indices, offsets).read_bytes, written, table.dtype)

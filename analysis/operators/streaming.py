"""Formulas for operators that pass over their operands once: elementwise work, reductions, norms and optimisers.

Memory limits them, so their operations are a convention: one for each element, or a few for a norm.
"""

import math
from dataclasses import replace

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
    total,
)
from stallwise.schemas.timeline import Input, Tensor

# In the order in which PyTorch promotes them, each with the type that a Python number of that kind gives.
_KINDS = {"bool": "bool", "int": "int64", "float": "float32", "complex": "complex64"}


def _kind(dtype: str | None) -> int:
    return next((rank for rank, word in enumerate(_KINDS) if word in (dtype or "")), 0)


def _promoted(operands: list[Tensor]) -> str | None:
    """A tensor without dimensions, as which a Python number arrives, counts only if it is of a higher kind."""
    dtypes = {each.dtype for each in operands if each.shape} or {operands[0].dtype}
    widest = max(dtypes, key=lambda dtype: (_kind(dtype), item_bytes(dtype)))
    if widest is None or None in dtypes:
        return None
    if {"float16", "bfloat16"} <= dtypes and widest in ("float16", "bfloat16"):
        return "float32"
    highest = max(_kind(each.dtype) for each in operands)
    return list(_KINDS.values())[highest] if highest > _kind(widest) else widest


def elementwise(operands: int, result: str | None = None, mask: int | None = None, more_bytes: int = 0) -> Count:
    """The first arguments are broadcast, and a tensor after them is `out=`. It writes `more_bytes` an element too."""

    def count(args: Arguments) -> Cost:
        require(args[0] is not None and len(args.inputs) >= operands)
        values = args.present(*(position for position in range(operands) if position != mask))
        read = values if mask is None else [*values, args.tensor(mask, "bool")]
        require(values)
        size, dtype = math.prod(broadcast(*(each.shape for each in read))), _promoted(values)
        given = values[:1] if args.in_place else args.present(*range(operands, len(args.inputs)))
        written = item_bytes(given[0].dtype if given else result or dtype) + more_bytes
        return Cost(size, stored_bytes(*(each for each in read if each.shape or size == 1)), size * written, dtype)

    return count


def fill(args: Arguments) -> Cost:
    return Cost(0, 0, dense_bytes(args.tensor(0)), args.tensor(0).dtype)


def sequence(args: Arguments) -> Cost:
    """Such as arange. The tensor that it fills may have no size yet."""
    start, end, step = args.integer(0), args.integer(1), args.integer(2)
    require(step)
    return Cost(0, 0, max(-((start - end) // step), 0) * item_bytes(args.tensor(3).dtype), args.tensor(3).dtype)


def reduction(axes: int = 1, result: str | None = None) -> Count:
    """Over the axes at that position, which come with the flag `keepdim`; or over all, in an overload without it."""

    def count(args: Arguments) -> Cost:
        data, kept = args.tensor(0), 1
        if len(args.inputs) > axes + 1:
            args.first(bool)  # without it the scalars were not recorded
            chosen = args.integers(axes) if isinstance(args[axes], tuple) else ()
            chosen = (args.integer(axes),) if type(args[axes]) is int else chosen
            rank = max(len(data.shape), 1)
            require(all(-rank <= axis < rank for axis in chosen))
            gone = {axis % rank for axis in chosen} or set(range(rank))
            kept = math.prod(size for axis, size in enumerate(data.shape) if axis not in gone)
        return Cost(elements(data), stored_bytes(data), kept * item_bytes(result or data.dtype), data.dtype)

    return count


def passes(operations: int, reads: tuple[int, ...] = (0,), writes: tuple[int, ...] = (0,)) -> Count:
    """It reads the tensors at some positions, and writes results like others. The first read sets the operations."""

    def count(args: Arguments) -> Cost:
        data = args.tensor(reads[0])
        written = dense_bytes(*map(args.tensor, writes))
        return Cost(operations * elements(data), stored_bytes(*args.present(*reads)), written, data.dtype)

    return count


def softmax(args: Arguments) -> Cost:
    cost = passes(5)(args)
    return replace(cost, written_bytes=2 * cost.written_bytes) if args[2] is True else cost  # half_to_float


def norm_backward(args: Arguments) -> Cost:
    """A mask at the end, if there is one, says whether the data's gradient is wanted."""
    mask = args[-1]
    return passes(8, (0, 1), () if isinstance(mask, tuple) and mask[:1] == (False,) else (1,))(args)


def picked_loss(target: int) -> Count:
    """nll_loss touches one class for each target. Clearing the rest of its gradient is an operator of its own."""

    def count(args: Arguments) -> Cost:
        data, targets = args.tensor(target - 1), args.tensor(target, INDEX)
        return Cost(elements(targets), stored_bytes(targets), elements(targets) * item_bytes(data.dtype), data.dtype)

    return count


def pooling(rank: int, with_indices: bool) -> Count:
    def count(args: Arguments) -> Cost:
        data, window = args.tensor(0), args.integers(1, rank)
        steps, pads = args.integers(2, rank) if args[2] else window, args.integers(3, rank)
        gaps = args.integers(4, rank) if with_indices else (1,) * rank
        rounded = math.ceil if args.flag(5 if with_indices else 4) else math.floor
        require(len(data.shape) > rank and min(*steps, *window) > 0)
        axes = zip(data.shape[-rank:], window, steps, pads, gaps, strict=True)
        sizes = [rounded((size + 2 * pad - gap * (span - 1) - 1) / step) + 1 for size, span, step, pad, gap in axes]
        require(min(sizes) > 0)
        results = math.prod((*data.shape[:-rank], *sizes))
        written = results * (item_bytes(data.dtype) + with_indices * item_bytes(INDEX))
        return Cost(results * math.prod(window), stored_bytes(data), written, data.dtype)

    return count


def resized(sizes: int) -> Count:
    """The result's last dimensions are at that position, as in upsampling and adaptive pooling."""

    def count(args: Arguments) -> Cost:
        data, last = args.tensor(0), args.integers(sizes)
        require(0 < len(last) <= len(data.shape) and min(last) > 0)
        results = math.prod((*data.shape[: -len(last)], *last))
        return Cost(max(results, elements(data)), stored_bytes(data), results * item_bytes(data.dtype), data.dtype)

    return count


def for_each(single: Count) -> Count:
    """A _foreach operator does `single` to each position of its lists."""

    def count(args: Arguments) -> Cost:
        size = len(args.tensors(0))

        def spread(value: Input) -> tuple[Input, ...]:
            require(not isinstance(value, tuple) or len(value) == size)
            return value if isinstance(value, tuple) else (value,) * size

        # A lone tensor holds the scalars, and stays on the host or is tiny.
        columns = [spread(None if isinstance(value, Tensor) else value) for value in args.inputs]
        return total(single(replace(args, inputs=inputs)) for inputs in zip(*columns, strict=True))

    return count


def fused_update(operations: int, states: tuple[int, ...]) -> Count:
    """It reads the parameters, their gradients and the lists of states, and writes all but the gradients."""

    def count(args: Arguments) -> Cost:
        parameters = args.tensors(0)
        kept = dense_bytes(*parameters, *(each for state in states if args[state] for each in args.tensors(state)))
        size = sum(map(elements, parameters))
        return Cost(operations * size, kept + dense_bytes(*args.tensors(1)), kept, parameters[0].dtype)

    return count


def generated(ranges: int, slices: bool) -> Count:
    """A kernel of Inductor's is given each buffer once, with the results last, and then the `ranges` of its loops.

    Which buffers it both reads and writes is not recorded, so each counts once, and only the last as written.
    """

    def count(args: Arguments) -> Cost:
        buffers = args.present(*range(len(args.inputs)))
        require(buffers)
        largest = max(buffers, key=elements)
        if slices:  # of a buffer that is larger than its loops, it touches only a part
            require(elements(largest) <= math.prod(args.integer(-1 - each) for each in range(ranges)))
        return Cost(elements(largest), stored_bytes(*buffers[:-1]), stored_bytes(buffers[-1]), largest.dtype)

    return count

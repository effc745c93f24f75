"""Formulas for matrix products, recurrent layers and convolutions. A multiply-add is two operations."""

import math

from stallwise.analysis.operators.arguments import (
    Arguments,
    Cost,
    Count,
    dense_bytes,
    elements,
    item_bytes,
    require,
    stored_bytes,
)
from stallwise.schemas.timeline import Tensor

COMPLEX_MULTIPLY_ADDS = 4  # real ones in each


def _flops(multiply_adds: float, dtype: str | None) -> float:
    return 2 * multiply_adds * (COMPLEX_MULTIPLY_ADDS if (dtype or "").startswith("complex") else 1)


def product(first: int = 0, result: str | None = None, sums_batch: bool = False) -> Count:
    """Of the vectors, matrices or batches at `first` and after it. What comes before them is added."""

    def count(args: Arguments) -> Cost:
        left, right = args.tensor(first), args.tensor(first + 1)
        require(left.shape and right.shape)
        *rows, inner = left.shape
        *batch, depth, columns = right.shape if len(right.shape) > 1 else (*right.shape, 1)
        require(inner == depth and batch == rows[:-1])
        results = math.prod(rows[-1:] if sums_batch else rows) * columns
        added = args.optional(0) if first and args[first + 2] != 0 else None  # with beta = 0 it is not read
        packed = 2 if (left.dtype or "").endswith("_x2") else 1
        return Cost(
            _flops(elements(left) * packed * columns, left.dtype),
            stored_bytes(left, right, added),
            results * item_bytes(result or left.dtype),
            left.dtype,
        )

    return count


def linear(args: Arguments) -> Cost:
    """The rows of the weights are the result's columns."""
    left, weights = args.tensor(0), args.tensor(1)
    require(len(weights.shape) == 2 and left.shape[-1:] == weights.shape[1:])
    written = math.prod(left.shape[:-1]) * weights.shape[0] * item_bytes(left.dtype)
    return Cost(2 * elements(left) * weights.shape[0], stored_bytes(left, weights), written, left.dtype)


def grouped_product(args: Arguments) -> Cost:
    """A matrix among the operands is cut into groups. The groups are taken to fill it."""
    left, right = args.tensor(0), args.tensor(1)
    require({len(left.shape), len(right.shape)} <= {2, 3} and left.shape[-1] == right.shape[-2])
    (rows, inner), columns = left.shape[-2:], right.shape[-1]
    groups = 1
    if len(left.shape) == len(right.shape) == 3:
        groups = left.shape[0]
    results = groups * rows * columns
    if len(left.shape) == len(right.shape) == 2:  # the inner dimension is cut, and each group has a result
        offsets = [each for each in args.present(2, 4) if len(each.shape) == 1 and each.dtype == "int32"]
        require(offsets)
        results *= elements(offsets[0])
    read = stored_bytes(left, right)
    if len(left.shape) < len(right.shape) and rows < right.shape[0]:  # each row needs one group's matrix at most
        read -= stored_bytes(right) * (1 - rows / right.shape[0])
    return Cost(2 * groups * rows * inner * columns, read, results * max(item_bytes(left.dtype), 2), left.dtype)


def _recurrent(args: Arguments, passes: int) -> Cost:
    """Each token is multiplied by every weight matrix."""
    tokens, weights = args.tensor(0), args.tensors(1)
    require(tokens.shape)
    matrices = sum(elements(each) for each in weights if len(each.shape) == 2)
    flops = 2 * passes * math.prod(tokens.shape[:-1]) * matrices
    return Cost(flops, stored_bytes(tokens, *weights), dense_bytes(tokens), tokens.dtype)


def recurrent(args: Arguments) -> Cost:
    return _recurrent(args, 1)


def recurrent_backward(args: Arguments) -> Cost:
    """The gradient of the data always runs, and that of the weights if the mask's last entry asks for it."""
    return _recurrent(args, 1 + args.integers(-1, 4)[3])


def _convolved(data: Tensor, weight: Tensor, result: tuple[int, ...], transposed: bool) -> float:
    """Each weight meets every position of the result, or of the data if it is transposed."""
    batch, _, *positions = data.shape if transposed else result
    return _flops(batch * math.prod(positions) * elements(weight), data.dtype)


def convolution(
    stride: int, padding: int, dilation: int, groups: int, output_padding: int | None = None, flag: int | None = None
) -> Count:
    """By the positions of those arguments. It is transposed if it has `output_padding`, and the `flag` allows."""

    def count(args: Arguments) -> Cost:
        data, weight = args.tensor(0), args.tensor(1)
        require(len(data.shape) == len(weight.shape) > 2)
        rank, parts = len(data.shape) - 2, args.integer(groups)
        steps, pads, gaps = (args.integers(position, rank) for position in (stride, padding, dilation))
        spans = [gap * (size - 1) + 1 for gap, size in zip(gaps, weight.shape[2:], strict=True)]
        axes = list(zip(data.shape[2:], steps, pads, spans, strict=True))
        require(min(*steps, *gaps, parts) > 0)
        if output_padding is not None and (flag is None or args.flag(flag)):
            transposed, channels, taken = True, weight.shape[1] * parts, weight.shape[0]
            sizes = [(size - 1) * step - 2 * pad + span for size, step, pad, span in axes]
            sizes = [size + more for size, more in zip(sizes, args.integers(output_padding, rank), strict=True)]
        else:
            transposed, channels, taken = False, weight.shape[0], weight.shape[1] * parts
            sizes = [(size + 2 * pad - span) // step + 1 for size, step, pad, span in axes]
        require(min(sizes) > 0 and data.shape[1] == taken)
        result = (data.shape[0], channels, *sizes)
        read = stored_bytes(data) * (1 if transposed else _touched(weight, steps)) + stored_bytes(weight)
        written = math.prod(result) * item_bytes(data.dtype)
        return Cost(_convolved(data, weight, result, transposed), read, written, data.dtype)

    return count


def _touched(weight: Tensor, steps: tuple[int, ...]) -> float:
    """The share of the data that is read, which is less than all where the stride is larger than the filter."""
    return math.prod(min(size / step, 1) for size, step in zip(weight.shape[2:], steps, strict=True))


def convolution_backward(args: Arguments) -> Cost:
    """The bias's gradient is a sum, which is an operator of its own."""
    gradient, data, weight = args.tensor(0), args.tensor(1), args.tensor(2)
    require(len(gradient.shape) == len(data.shape) == len(weight.shape) > 2)
    for_data, for_weight, _ = args.integers(10, 3)
    transposed, steps = args.flag(7), args.integers(4, len(data.shape) - 2)
    require(min(steps) > 0)
    data_bytes = stored_bytes(data) * (1 if transposed else _touched(weight, steps))
    return Cost(
        (for_data + for_weight) * _convolved(data, weight, gradient.shape, transposed),
        stored_bytes(gradient) + for_data * stored_bytes(weight) + for_weight * data_bytes,
        for_data * dense_bytes(data) + for_weight * dense_bytes(weight),
        data.dtype,
    )

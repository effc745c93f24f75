"""Small changes to a round's inputs, which show how much the baseline's own rounding can move its answer."""

from __future__ import annotations

import functools
import importlib
import itertools
import math
import random
import sys
from array import array as packed
from contextlib import AbstractContextManager
from typing import Any

from stallwise.trials.standalone import arrays
from stallwise.trials.standalone.arguments import Change
from stallwise.trials.standalone.tolerances import FLOAT32, TF32, Precision, precision_of

LAST_PLACES = 16  # as far as another order of a long sum moves it
OTHER_ROUNDINGS = 2.0**-6  # enough to round anew in any type, and too little to change how large the errors are
OTHER_VALUES = 0.5
PATTERN = 4099  # elements: a prime, so that the pattern does not follow rows
_MANTISSA_BITS = 23
_CONVOLUTION_OPERANDS = {"aten.convolution.default": 2, "aten.convolution_backward.default": 3}  # the weight is last


def _is_data(array: Any) -> bool:
    """Whole numbers may be labels or a mask, and a single number a count."""
    if not precision_of(arrays.dtype_of(array)) or not array.shape or arrays.spec_of(array)["itemsize"] == 1:
        return False
    values = arrays.flat(array)
    sample = abs(arrays.computable(values[:: len(values) // PATTERN | 1]))
    return bool((sample % 1 > 0).any())


def _is_float32_matrix(array: Any) -> bool:
    return arrays.dtype_of(array) == "float32" and len(array.shape) >= 2


@functools.lru_cache(maxsize=128)
def _pattern(seed: int, size: float, length: int) -> packed[float]:
    """Drawing takes longer than a small baseline runs, and every round and candidate asks for the same seeds."""
    draw = random.Random(seed).uniform
    return packed("d", [1 + size * draw(-1, 1) for _ in range(length)])


def _scaled(array: Any, seed: int, size: float) -> Any:
    """Each element by a factor of its own, between 1 - size and 1 + size."""
    xp, values = arrays.functions_for(array), array.reshape(-1)
    pattern = _pattern(seed, size, min(len(values), PATTERN))
    if arrays.library_of(array) == "torch":
        dtype = array.real.dtype if array.is_complex() else array.dtype
        factors = xp.frombuffer(pattern, dtype=xp.float64).to(dtype).to(array.device)
    else:
        factors = xp.asarray(pattern.tolist(), dtype=array.real.dtype)
    whole = len(values) // len(pattern) * len(pattern)
    if arrays.library_of(array) == "jax":
        return array * xp.resize(factors, array.shape)
    rows, rest = values[:whole].reshape(-1, len(pattern)), values[whole:]
    rows *= factors
    rest *= factors[: len(rest)]
    return array


def rounded_anew(seed: int, size: float = OTHER_ROUNDINGS) -> Change:
    return lambda array: _scaled(array, seed + math.prod(array.shape), size) if _is_data(array) else array


def larger_matrices(array: Any) -> Any:
    """Those that `below_the_digits_of` changes, by enough to show in any type."""
    return rounded_anew(0)(array) * (1 + OTHER_ROUNDINGS) if _is_float32_matrix(array) else array


def in_last_places(number: int, precision: Precision, size: float | None = None) -> Change:
    """Tries come in opposite pairs, so that one of each crosses an edge that is near.

    Inputs of a coarser type than `precision` stay. By default each moves by some last places of its own type.
    """
    seeds = itertools.count(number // 2 << 20)

    def change(array: Any) -> Any:
        own = precision_of(arrays.dtype_of(array))
        if not own or own.epsilon > min(precision.epsilon, FLOAT32.epsilon) or not _is_data(array):
            return array
        return _scaled(array, next(seeds), (-1) ** number * (size or LAST_PLACES * own.epsilon))

    return change


def below_the_digits_of(precision: Precision, moved: list[bool]) -> Change:
    """Changes the float32 matrices so that they round to the same values of `precision`, in any mode of rounding."""
    low = (1 << (_MANTISSA_BITS + round(math.log2(precision.epsilon)) - 1)) - 1

    def change(array: Any) -> Any:
        if not _is_float32_matrix(array):
            return array
        bits = arrays.reinterpreted(array, "int32")
        has_more = ((bits & low) != 0) & (array == array)
        moved.append(bool(has_more.any()))
        return arrays.reinterpreted(arrays.functions_for(array).where(has_more, bits & ~low | 1, bits), "float32")

    return change


def cudnn_may_use_tf32() -> bool:
    """As it may by PyTorch's default."""
    if not (torch := sys.modules.get("torch")):
        return False
    cudnn = torch.backends.cudnn
    return bool(cudnn.conv.fp32_precision == "tf32" if hasattr(cudnn, "conv") else cudnn.allow_tf32)


def convolutions_in_tf32(rounded: list[bool]) -> AbstractContextManager[Any]:
    """Rounds the data of each float32 convolution that tensor cores could run, and notes that in `rounded`."""
    torch = sys.modules["torch"]
    dropped = _MANTISSA_BITS + round(math.log2(TF32.epsilon))

    def to_tf32(tensor: Any) -> Any:
        return ((tensor.view(torch.int32) + (1 << dropped - 1)) >> dropped << dropped).view(torch.float32)

    def dispatch(mode: Any, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operands = _CONVOLUTION_OPERANDS.get(str(function), 0)
        is_depthwise = operands and args[operands - 1].shape[1] == 1 < args[operands - 2].shape[1]
        if operands and args[0].dtype == torch.float32 and not is_depthwise:
            rounded.append(True)
            args = (*map(to_tf32, args[:operands]), *args[operands:])
        return function(*args, **(kwargs or {}))

    base = importlib.import_module("torch.utils._python_dispatch").TorchDispatchMode
    return type("InTf32", (base,), {"__torch_dispatch__": dispatch})()  # type: ignore[no-any-return]

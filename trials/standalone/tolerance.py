"""How far an output may be from the baseline's, and the words for one that is further."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from stallwise.trials.standalone.arrays import Spec, dense, namespace
else:
    from arrays import Spec, dense, namespace

# Above the error of another order of operations, and below one rounding to the next smaller type.
RELATIVE = {"float64": 1e-9, "float32": 3e-5, "float16": 5e-3, "bfloat16": 3e-2, "float8": 0.13}
EPSILON = {"float64": 2.0**-52, "float32": 2.0**-23}
TF32_RELATIVE = 2e-3
MOST_FOR_A_SUM = 1e-3
# The largest of many rounding errors, over their mean. It grows with a sum's length; fp16's would be thousands.
NOISE_FACTOR, MOST_NOISE_FACTOR = 30, 250
SAMPLE = 2048
GPU_CHUNK, HOST_CHUNK = 1 << 25, 1 << 18  # elements that are compared at a time


class Limit(NamedTuple):
    rtol: float
    atol: float


class Difference(NamedTuple):
    largest: float
    reason: str | None
    share: float = 1.0  # of the elements, that differ


def precision(dtype: str) -> str | None:
    """None for a type that is compared exactly."""
    dtype = {"complex64": "float32", "complex128": "float64", "float128": "float64"}.get(dtype, dtype)
    return next((name for name in RELATIVE if dtype.startswith(name)), None)


def governing_type(output: Spec, inputs: list[Spec]) -> str:
    """A wide result of narrow data, such as the Python float of an fp32 sum, was rounded in the narrow type."""
    types = [output["dtype"]]
    floats = [each for each in inputs if precision(each["dtype"]) not in (None, "float8")]
    if floats and precision(output["dtype"]) in EPSILON:
        types.append(max(floats, key=lambda each: math.prod(each["shape"]))["dtype"])
    return str(max(types, key=lambda name: RELATIVE.get(precision(name) or "", 0.0)))


def flat(array: Any, spec: Spec) -> Any:
    return dense(array, spec["library"]).reshape(-1)


def _widened(array: Any, spec: Spec) -> Any:
    if precision(spec["dtype"]) in EPSILON:
        return array
    return array.float() if spec["library"] == "torch" else array.astype("float32")


def sample(value: Any, spec: Spec) -> list[Any]:
    if "library" not in spec:
        return [spec["value"]]
    step = math.prod(spec["shape"]) // SAMPLE | 1  # odd, so that it does not stay in one column
    return list(flat(value, spec)[::step].tolist())


def scale_of(values: list[Any]) -> float:
    """A typical magnitude, which a mask's huge values do not inflate."""
    sizes = sorted(size for size in map(abs, values) if 0 < size < math.inf)
    return min(math.hypot(*sizes) / math.sqrt(len(sizes)), 10 * sizes[len(sizes) // 4]) if sizes else 0.0


def mean_change(first: list[Any], second: list[Any]) -> float:
    """Less the largest hundredth, which are jumps of a step function and not rounding."""
    changes = sorted(size for size in map(lambda a, b: abs(a - b), first, second) if size < math.inf)
    kept = changes[: len(changes) - len(changes) // 100]
    return sum(kept) / len(kept) if kept else 0.0


def default_limit(dtype: str, scale: float, noise: float, terms: int, uses_tf32: bool) -> Limit:
    """`noise` is the baseline's own mean rounding error, and `terms` how many values one element may sum."""
    if not (name := precision(dtype)):
        return Limit(0.0, 0.0)
    rtol = RELATIVE[name] + min(EPSILON.get(name, 0.0) * math.sqrt(terms), MOST_FOR_A_SUM)
    if uses_tf32:
        rtol, terms = max(rtol, TF32_RELATIVE), 1
    factor = min(max(NOISE_FACTOR, 3 * math.sqrt(terms)), MOST_NOISE_FACTOR)
    return Limit(rtol, max(rtol * scale, factor * noise))


def is_close(got: Any, expected: Any, limit: Limit) -> bool:
    if got == expected or (got != got and expected != expected):
        return True
    return bool(abs(got - expected) <= limit.atol + limit.rtol * abs(expected) < math.inf)


def _position(index: int, shape: list[int]) -> list[int]:
    return [index // math.prod(shape[axis + 1 :]) % size for axis, size in enumerate(shape)]


def _mismatches(got: Any, expected: Any, spec: Spec, limit: Limit) -> tuple[Any, float]:
    """A mask, or None if all is well, and the largest finite difference."""
    xp, is_float = namespace(spec["library"]), precision(spec["dtype"])
    if is_float and spec["itemsize"] == 1:
        got, expected = _widened(got, spec), _widened(expected, spec)
    differs = got != expected
    if not differs.any():
        return None, 0.0
    got, expected = _widened(got, spec), _widened(expected, spec)
    error = abs(got - expected)
    finite = error < math.inf
    if is_float or any(limit):
        both_nan = (got != got) & (expected != expected)
        differs = differs & ~((finite & (error <= abs(expected) * limit.rtol + limit.atol)) | both_nan)
    return differs if differs.any() else None, float(xp.where(finite, error, 0).max())


def compare(read: Callable[[int, int], Any], reference: Any, spec: Spec, limit: Limit) -> Difference:
    """`read(first, count)` gives part of the other array."""
    reference, total = flat(reference, spec), math.prod(spec["shape"])
    chunk = HOST_CHUNK if spec["gpu"] is None else GPU_CHUNK
    largest, wrong, nans, example, last = 0.0, 0, 0, "", 0
    for first in range(0, total, chunk):
        count = min(chunk, total - first)
        got, expected = read(first, count), reference if count == total else reference[first : first + count]
        mask, error = _mismatches(got, expected, spec, limit)
        largest = max(largest, error)
        if mask is None:
            continue
        places = namespace(spec["library"]).where(mask)[0]
        wrong, last = wrong + len(places), first + int(places[-1])
        nans += int((mask & (got != got)).sum())
        if not example:
            at = int(places[0])
            where = _position(first + at, spec["shape"])
            example = f"the first at {where} ({got[at].item():.7g}, expected {expected[at].item():.7g})"
    if not wrong:
        return Difference(largest, None)
    reason = f"{wrong:,} of {total:,} elements differ, {example}, the last at {_position(last, spec['shape'])}"
    reason += f"; {nans:,} are NaN" if nans else ""
    reason += f"; largest error {largest:.3g}" if nans < wrong else ""
    return Difference(largest, reason, wrong / total)

"""How far rounding may move a value of each precision. Functions and commands are held to the same figures."""

from __future__ import annotations

import math
from typing import NamedTuple


class Precision(NamedTuple):
    name: str
    epsilon: float  # the step from 1 to the next value
    least: float  # values below this may be flushed to zero, or have lost digits
    # Above the error of another order of operations, and below that of one rounding to the next smaller type.
    rtol: float
    loose_rtol: float  # where no exact answer shows which side's rounding made a difference
    planted: float  # a check that lets a relative error of this size pass is too blunt to count


FLOAT64 = Precision("float64", 2.0**-52, 2.0**-1022, 1e-10, 1e-9, 0.01)
FLOAT32 = Precision("float32", 2.0**-23, 2.0**-126, 1e-5, 1e-4, 0.01)
TF32 = Precision("TF32", 2.0**-10, 2.0**-126, 7e-4, 2e-3, 0.01)
FLOAT16 = Precision("float16", 2.0**-10, 2.0**-23, 1e-3, 3e-3, 0.02)
BFLOAT16 = Precision("bfloat16", 2.0**-7, 2.0**-126, 7e-3, 2e-2, 0.05)
FLOAT8 = Precision("float8", 2.0**-3, 2.0**-9, 0.06, 0.18, 0.3)

OWN_ERROR_FACTOR = 4  # a candidate may be this many times as far from the exact answer as the baseline is
MOST_FOR_A_SUM = 1e-3
PLANTED_UNDER_GIVEN = 0.1  # the caller's own tolerance may allow lower precision, but not anything at all
_ALIASES = {"complex32": "float16", "complex64": "float32", "complex128": "float64", "float128": "float64"}


def precision_of(dtype: str) -> Precision | None:
    """None for a type that is compared exactly."""
    name = _ALIASES.get(dtype, dtype)
    return next((each for each in (FLOAT64, FLOAT32, FLOAT16, BFLOAT16, FLOAT8) if name.startswith(each.name)), None)


def default_rtol(precision: Precision, terms: int = 1, has_exact: bool = False) -> float:
    """`terms` is how many values one element may sum. Narrow types are summed in float32."""
    for_the_sum = min(min(precision.epsilon, FLOAT32.epsilon) * math.sqrt(terms - 1), MOST_FOR_A_SUM)
    return (precision.rtol if has_exact else precision.loose_rtol) + for_the_sum

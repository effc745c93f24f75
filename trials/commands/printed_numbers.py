"""The numbers in a command's output, and whether another run's match them."""

import io
import re
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stallwise.schemas.benchmark import Tolerance
from stallwise.schemas.errors import InputError
from stallwise.schemas.units import clip
from stallwise.trials.standalone.timed_run import MAX_STDOUT_BYTES

MAX_ARRAY_BYTES = 512 << 20
TEXT_RTOL = 1e-4  # text does not tell its data type, so it is taken for float32
RTOL_BY_BYTES = {2: 1e-2, 4: 1e-4}
DOUBLE_RTOL = 1e-9
LEAST_VALUES_FOR_SCALE = 16  # fewer are likely unlike figures, such as a loss and a checksum
COARSEST_ROUNDING = 0.01  # of a value; a coarser last digit, as in 1.5, may not be rounded at all
QUOTED_CHARACTERS = 100
_NPY_MAGIC = b"\x93NUMPY"
# Digits in a name, as in sm_90 or v2, are no number.
_NUMBER = re.compile(
    r"[-+]?(?<![\w.])(?:(?:\d+(?P<point>\.\d*)?|(?P<fraction>\.\d+))(?:[ed](?P<power>[-+]?\d{1,3}))?"
    r"|(?P<special>nan|inf(?:inity)?)\b)",
    re.I | re.A,
)


@dataclass
class Numbers:
    values: NDArray[Any]
    text: str | None = None
    last_digit: NDArray[np.float64] | None = None  # of each printed number: its unit, or 0 for a whole number

    def place(self, index: int) -> str:
        if self.text is None:
            return f"index {[int(each) for each in np.unravel_index(index, self.values.shape)]}"
        start = next(islice(_NUMBER.finditer(self.text), index, None)).start()
        first = max(self.text.rfind("\n", 0, start) + 1, start - QUOTED_CHARACTERS // 2)
        line = clip(self.text[first : first + 2 * QUOTED_CHARACTERS].splitlines()[0].strip(), QUOTED_CHARACTERS)
        number = self.text.count("\n", 0, start) + 1
        return f"line {number} ({line!r})"

    @cached_property
    def scale(self) -> float:
        """The size of a typical value, by which one that should be about 0 is judged."""
        values = self.values if self.last_digit is None else self.values[self.last_digit > 0]
        sizes = np.abs(values[np.isfinite(values) & (values != 0)])
        return float(np.median(sizes)) if len(sizes) >= LEAST_VALUES_FOR_SCALE else 0.0


class Comparison(NamedTuple):
    max_error: float | None
    difference: str | None = None  # None if they match


def _from_text(text: str) -> Numbers:
    values, units = [], []
    for found in _NUMBER.finditer(text):
        values.append(float(found[0].lower().replace("d", "e")))
        decimals = len(found["point"] or found["fraction"] or ".") - 1
        whole = not (found["point"] or found["fraction"] or found["power"])
        units.append(0.0 if whole else float(f"1e{int(found['power'] or 0) - decimals}"))
    return Numbers(np.array(values), text, np.array(units))


def read_output(path: Path) -> bytes:
    with path.open("rb") as file:
        limit = MAX_ARRAY_BYTES if file.read(len(_NPY_MAGIC)) == _NPY_MAGIC else MAX_STDOUT_BYTES
    if path.stat().st_size > limit:
        raise InputError(f"The output is over the limit of {limit >> 20} MiB. Write a part of it, or its sums.")
    return path.read_bytes()


def numbers_in(data: bytes) -> Numbers:
    if not data.startswith(_NPY_MAGIC):
        if b"\0" in data:
            raise InputError("The output is neither UTF-8 text nor a .npy file. Write it as one of those.")
        return _from_text(data.decode("utf-8-sig", errors="replace").replace("\N{MINUS SIGN}", "-"))
    try:
        values = np.load(io.BytesIO(data), allow_pickle=False)
    except Exception as error:  # a damaged header raises whatever its parser does
        raise InputError(f"The .npy file cannot be read ({clip(str(error), 200)}). Write it whole.") from None
    if values.dtype.kind not in "biufc":
        raise InputError(f"The .npy file holds {clip(str(values.dtype), 80)}. Save an array of numbers.")
    return Numbers(np.atleast_1d(values))


def _allowed(expected: Numbers, got: Numbers, size: NDArray[np.float64], tolerance: Tolerance) -> NDArray[np.float64]:
    """Whole numbers must be equal, unless a tolerance was given."""
    rounding: Any = 0.0
    if expected.last_digit is not None and got.last_digit is not None:
        default = np.where((expected.last_digit > 0) | (got.last_digit > 0), TEXT_RTOL, 0)
        unit = np.minimum(expected.last_digit, got.last_digit)
        # Half a unit more, because the difference of two decimals is not exact in binary.
        rounding = np.where(unit <= COARSEST_ROUNDING * np.maximum(size, expected.scale), 1.5 * unit, 0)
    elif expected.values.dtype.kind in "fc":
        default = np.array(RTOL_BY_BYTES.get(expected.values.real.itemsize, DOUBLE_RTOL))
    else:
        default = np.array(0.0)
    rtol = default if tolerance.rtol is None else tolerance.rtol
    atol = rtol * expected.scale if tolerance.atol is None else tolerance.atol
    return np.asarray(np.maximum(atol + rtol * size, rounding))


def _form(numbers: Numbers) -> str:
    values = numbers.values
    return f"{values.dtype.name}{list(values.shape)}" if numbers.text is None else f"{values.size} number(s)"


def compare(expected: Numbers, got: Numbers, tolerance: Tolerance) -> Comparison:
    """NaN and infinity match only themselves."""
    if _form(got) != _form(expected):
        return Comparison(None, f"The output has {_form(got)}, where the baseline's has {_form(expected)}.")
    wide = np.complex128 if expected.values.dtype.kind == "c" else np.float64
    old, new = expected.values.ravel(), got.values.ravel()
    with np.errstate(all="ignore"):
        equal = (old == new) | (np.isnan(old) & np.isnan(new))
        error = np.where(equal, 0, np.abs(new.astype(wide) - old.astype(wide)))
        allowed = _allowed(expected, got, np.abs(old.astype(wide)), tolerance)
        wrong = ~equal & ~(np.isfinite(error) & (error <= allowed) & (allowed > 0))
    max_error = float(error.max(initial=0)) if np.isfinite(error).all() else None
    if not wrong.any():
        return Comparison(max_error)
    first = int(wrong.argmax())
    return Comparison(
        max_error,
        f"{int(wrong.sum())} of {wrong.size} number(s) differ, first at {got.place(first)}: "
        f"{new[first]:.10g}, where the baseline has {old[first]:.10g}.",
    )

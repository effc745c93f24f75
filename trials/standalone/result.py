"""One floating-point result of a candidate, and the limits that it is held to."""

from __future__ import annotations

import contextlib
import importlib
import math
import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

from stallwise.trials.standalone import arrays, reasons
from stallwise.trials.standalone.errors import Distance, Errors, Pieces, Reference
from stallwise.trials.standalone.leaves import describe
from stallwise.trials.standalone.tolerances import OWN_ERROR_FACTOR, PLANTED_UNDER_GIVEN, precision_of

FEW_ELEMENTS = 64  # so few say little about the size of their errors
WORST_ALLOWANCES = 1.5
MOST_FOR_ONE = 0.5  # of an element's size and scale; beyond this, one that was left out would pass
CANCELLED, CANCELLED_FACTOR = 100, 30  # an error so many times the exact value is all that is left of a zero
LOWER_PRECISION = 0.02  # a mean relative error up to which the cause is likely one of precision


class Limit(NamedTuple):
    """Of one band, in allowances."""

    worst: float
    total: float


def as_array(leaf: Any) -> Any:
    """Flat. Python's numbers become an array of whichever library there is, or None without one."""
    if arrays.library_of(leaf):
        return arrays.flat(leaf)
    return numbers_as_array(describe(leaf).get("numbers"))


def numbers_as_array(numbers: list[Any] | None) -> Any:
    if numbers is None:
        return None
    with contextlib.suppress(ImportError):
        return importlib.import_module("numpy").array(numbers, "float64")
    torch = sys.modules.get("torch")
    return torch and torch.tensor(numbers, dtype=torch.float64, device="cpu")


class Result:
    def __init__(self, path: str, shape: list[int], got: Pieces, reference: Reference, is_given: bool) -> None:
        """`is_given` means that the tolerance is the caller's own."""
        self.path, self.shape, self.got, self.is_given = path, shape, got, is_given
        self.baseline = reference.array
        self.hold_to(reference, "")
        self.largest = self.distance.largest

    def hold_to(self, reference: Reference, yardstick: str, own: list[Errors] | None = None) -> None:
        """`own` are the baseline's errors against the same reference."""
        self.reference, self.yardstick, self.own = reference, yardstick, own
        self.distance = reference.distance(self.got)

    @property
    def has_few(self) -> bool:
        return len(self.baseline) < FEW_ELEMENTS

    def relative(self, errors: Errors) -> float:
        return errors.relative(self.reference.tolerance)

    def _is_cancelled(self, index: int) -> bool:
        return bool(self.own and self.relative(self.own[index]) > CANCELLED)

    def limit(self, index: int) -> Limit:
        if self.is_given:
            return Limit(1.0, math.inf)
        own = self.own[index] if self.own else Errors()
        factor = CANCELLED_FACTOR if self._is_cancelled(index) else OWN_ERROR_FACTOR
        weight = self.distance.bands[index].weight
        worst = max(WORST_ALLOWANCES, factor * own.worst)
        # Such errors are jumps of a step function. Their sizes scatter too widely to set a limit by.
        is_jump = worst * self.reference.tolerance.rtol > MOST_FOR_ONE
        return Limit(math.inf if is_jump else worst, max(weight, factor * own.total))

    def _excess(self, distance: Distance, index: int) -> float:
        errors, limit = distance.bands[index], self.limit(index)
        over_total = errors.total / limit.total if limit.total else math.inf
        return max(
            errors.worst / limit.worst if limit.worst < math.inf else 0.0,
            over_total if errors.total > limit.total else 0.0,
        )

    @property
    def excess(self) -> float:
        """How many times its limit the error is."""
        each = (self._excess(self.distance, index) for index in range(len(self.distance.bands)))
        return math.inf if self.distance.not_finite else max(each)

    @property
    def passes(self) -> bool:
        return not self.excess > 1

    def why_blunt(self, autocast: Iterable[str]) -> str | None:
        """Plants an error in the reference itself, which the limits must catch in every band."""
        reference = self.reference
        if not (self.is_given or self.own or reference.slack):
            return None  # every type's own tolerance is below the error that would be planted
        precisions = (reference.tolerance.precision, *filter(None, map(precision_of, autocast)))
        size = PLANTED_UNDER_GIVEN if self.is_given else max(each.planted for each in precisions)
        planted = reference.distance(lambda part: arrays.computable(reference.array[part]) * (1 + size))
        for index, band in enumerate(reference.bands):
            if not band.scale or self._is_cancelled(index):
                continue
            is_mostly_excused = reference.slack and self.relative(planted.bands[index]) < size / 2
            if self._excess(planted, index) <= 1 or is_mostly_excused:
                error = f"An error of {size:.0%} in {self.path} would pass"
            elif self.limit(index).worst == math.inf:
                error = f"A wrong element in {self.path} would pass"
            else:
                continue
            if self.is_given:
                return (
                    f"{error}, where its values are about {band.scale:.1g}. Tighten rtol and atol, or leave them out."
                )
            return (
                f"{error}, because the baseline's own rounding moves it as much. "
                "Check the edit once in a wider type, or on inputs for which the baseline is more accurate."
            )
        return None

    def why_wrong(self, guesses_cause: bool = True) -> str:
        reference, bands = self.reference, range(len(self.distance.bands))

        def is_off(part: slice) -> Any:
            _, mask, found = reference.in_piece(self.got, part)
            for index, (errors, _) in enumerate(found):
                mask = mask | (errors > self.limit(index).worst)
            return mask

        found = reasons.offenders(self.got, reference.array, is_off)
        worst = max(bands, key=lambda index: self._excess(self.distance, index))
        mean = self.relative(self.distance.bands[worst])
        said = []
        if found.number:
            said.append(reasons.where_it_differs(found, self.got, self.baseline, self.shape, self.largest))
        is_widespread = self.distance.bands[worst].total > self.limit(worst).total
        if is_widespread and mean < math.inf:
            said.append(f"the mean relative error is {mean:.2g}")
        tolerance = reference.tolerance
        basis = f"rtol {tolerance.rtol:.2g}, atol {tolerance.absolute(reference.bands[worst]):.2g}"
        if self.own:
            own = self.relative(self.own[worst])
            basis = f"against the {self.yardstick} answer, from which the baseline errs by {own:.2g}"
        elif not self.is_given:
            basis = f"{tolerance.precision.name}'s tolerance: {basis}"
        reason = f"{self.path}: {'; '.join(said)} ({basis})"
        is_even = self.distance.bands[worst].worst * tolerance.rtol < 2 * LOWER_PRECISION
        if guesses_cause and is_widespread and mean < LOWER_PRECISION and not self.distance.not_finite and is_even:
            reason += ". So small an error suggests lower precision than the baseline's, or a term left out"
        return reason

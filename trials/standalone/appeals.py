"""Whether a result that is off the baseline's is right all the same. Each appeal costs more calls of the baseline."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import cached_property, partial
from statistics import median
from typing import Any

from stallwise.trials.standalone import arrays, perturbations
from stallwise.trials.standalone.arguments import Change, unchanged
from stallwise.trials.standalone.baseline import Baseline
from stallwise.trials.standalone.errors import Band, Distance, Errors, Pieces, Reference, Tolerance, bands_of
from stallwise.trials.standalone.leaves import Leaves
from stallwise.trials.standalone.limits import Limits
from stallwise.trials.standalone.result import CANCELLED, FEW_ELEMENTS, Result, as_array
from stallwise.trials.standalone.tolerances import (
    BFLOAT16,
    FLOAT32,
    FLOAT64,
    OWN_ERROR_FACTOR,
    TF32,
    Precision,
    precision_of,
)

LEAST_TRIES, MOST_TRIES, TRIES_S = 4, 16, 5.0
NEAR = 8  # times the limit, within which another sample of the baseline's error may be as large
EDGE_ROUNDINGS = 4
UNRELATED = 0.25  # a relative error from which two answers are not those of one computation
SAME_STREAM = 0.1  # of the distance between two seeds' answers
OTHER_SEEDS = 5
# Another draw is as far away as the baseline's own others, give or take this share and so many times their range.
ALIKE_WITHIN, ALIKE_RANGES, FEW_ALIKE_WITHIN = 0.1, 3, 10
SENSITIVE = 0.1  # the share of its elements that move when the inputs do


def _tries(results: list[Result]) -> Iterator[tuple[int, list[Result]]]:
    """For as long as some fail."""
    deadline = time.monotonic() + TRIES_S
    for number in range(MOST_TRIES):
        results = [result for result in results if not result.passes]
        if not results or (number >= LEAST_TRIES and time.monotonic() > deadline):
            return
        yield number, results


def _same_size(leaves: Leaves, path: str, baseline: Any) -> Any:
    """None unless that run has such an array too."""
    found = as_array(leaves.get(path))
    return found if found is not None and len(found) == len(baseline) else None


def total_difference(first: Pieces, second: Any) -> float:
    reference = Reference(second, [Band(0.0, math.inf, 0.0)], Tolerance(FLOAT32, 0.0, 1.0))
    return reference.distance(first).bands[0].total


def exact_beside(leaves: Leaves, path: str, baseline: Any) -> Any:
    """The wide answer at this path. Where the baseline's type cannot hold it, as with a mask, the baseline's stands."""
    if (exact := _same_size(leaves, path, baseline)) is None:
        return None
    xp, baseline = arrays.functions_for(exact), arrays.like(baseline, exact)
    if arrays.dtype_of(exact) == arrays.dtype_of(baseline):
        return None if arrays.are_equal(exact, baseline) else exact
    for part in arrays.pieces(exact):
        fits = abs(arrays.computable(arrays.cast(exact[part], arrays.dtype_of(baseline)))) < math.inf
        if not fits.all():
            exact = (
                arrays.copy_of(exact) if arrays.library_of(exact) == "numpy" and not exact.flags.writeable else exact
            )
            known = xp.where(fits, exact[part], arrays.cast(baseline[part], arrays.dtype_of(exact)))
            if arrays.library_of(exact) == "jax":
                exact = exact.at[part].set(known)
            else:
                exact[part] = known
    return exact


def _are_near(rounded: Any, wide: Any, tolerance: Tolerance) -> bool:
    if wide is None:
        return False
    return Reference(wide, bands_of(wide), tolerance).distance(rounded.__getitem__).relative(tolerance) < UNRELATED


class Appeals:
    """Of one round."""

    def __init__(self, baseline: Baseline, limits: Limits) -> None:
        self._baseline, self._limits = baseline, limits
        self._working_errors: list[float] = []  # of every result that was held against the exact answer

    def _is_related(self, result: Result, exact: Any, own: Distance, tolerance: Tolerance) -> bool:
        """A kernel that reads raw memory gives rubbish on wider inputs, and a wider type may draw other numbers."""
        baseline = self._baseline
        between_seeds = max(self._between_seeds.get(result.path, [0.0])) if baseline.draws else 0.0
        if between_seeds and total_difference(result.baseline.__getitem__, exact) > SAME_STREAM * between_seeds:
            return False
        if own.relative(tolerance) < UNRELATED:
            return True
        for path, leaf in baseline.answer.items():  # this result may be a zero, of which only rounding is left
            if self._limits.is_inexact(path):
                rounded = as_array(leaf)
                if _are_near(rounded, exact_beside(baseline.exact, path, rounded), tolerance):
                    return True
        with contextlib.suppress(Exception):  # or its few values are near zero by chance, on these inputs alone
            for seed in range(LEAST_TRIES if result.has_few else 0):
                change = perturbations.rounded_anew(seed, perturbations.OTHER_VALUES)
                rounded = arrays.copy_of(as_array(baseline.run(change)[result.path]))
                wide = as_array(baseline.run(change, dtype=baseline.yardsticks[0])[result.path])
                if _are_near(rounded, wide, tolerance):
                    return True
        return False

    def by_exact_answer(self, result: Result) -> None:
        """A small multiple of the baseline's own error is allowed. Without an exact answer, the type's tolerance is."""
        path, baseline, limits = result.path, result.baseline, self._limits
        is_narrow = limits.has_inputs_digits(baseline)
        if (exact := exact_beside(self._baseline.exact, path, baseline)) is not None:
            bands, yardstick = bands_of(exact), self._baseline.yardsticks[0]
            tolerance = limits.tolerance(path, has_exact=True)
            own = Reference(exact, bands, tolerance).distance(baseline.__getitem__)
            if (is_narrow or own.relative(tolerance) > tolerance.rtol) and limits.follow_inputs(path):
                tolerance = limits.tolerance(path, has_exact=True)
                own = Reference(exact, bands, tolerance).distance(baseline.__getitem__)
            result.hold_to(Reference(exact, bands, tolerance, also=baseline), yardstick)
            if result.passes and own.relative(tolerance) < CANCELLED:
                return
            if self._is_related(result, exact, own, tolerance):
                result.own = own.bands
                self._working_errors.append(self._working_error(result))
                return
        if is_narrow or exact is not None or not self._baseline.exact:  # else it widens its inputs itself
            limits.follow_inputs(path)
        result.hold_to(limits.reference(path, baseline, has_exact=False), "")

    def _sample_own_errors(self, results: list[Result], change: Change, permitted: AbstractContextManager[Any]) -> None:
        wide = self._baseline.run(change, dtype=self._baseline.yardsticks[0])
        with permitted:
            narrow = self._baseline.run(change)
        for result in results:
            rounded = _same_size(narrow, result.path, result.baseline)
            exact = None if rounded is None else exact_beside(wide, result.path, rounded)
            if exact is not None and result.own:
                known = result.reference
                sample = Reference(exact, known.bands, known.tolerance).distance(rounded.__getitem__).bands
                result.own = [
                    Errors(max(old.worst, sample[index].worst), max(old.total, sample[index].total), old.weight)
                    for index, old in enumerate(result.own)
                ]

    def by_more_samples(self, results: list[Result]) -> None:
        """The baseline's error on one input can be small by chance, above all in a single number.

        It can also be small by cuDNN's choice, which another layout or batch size changes.
        """

        def may_be_chance(result: Result) -> bool:
            is_narrow = max(map(result.relative, result.own or ())) > FLOAT32.rtol
            return result.has_few or is_narrow or result.excess < NEAR

        results = [result for result in results if result.own and not result.distance.not_finite]
        permitted: Callable[[], AbstractContextManager[Any]] = contextlib.nullcontext
        with contextlib.suppress(Exception):  # a baseline may refuse such inputs
            if results and self._baseline.exchange.gpu and perturbations.cudnn_may_use_tf32():
                rounded: list[bool] = []
                self._sample_own_errors(results, unchanged, perturbations.convolutions_in_tf32(rounded))
                permitted = partial(perturbations.convolutions_in_tf32, rounded) if rounded else permitted
        with contextlib.suppress(Exception):
            for number, failing in _tries(list(filter(may_be_chance, results))):
                self._sample_own_errors(failing, perturbations.rounded_anew(number << 40), permitted())

    def _narrower(self, results: list[Result], precision: Precision) -> list[Result]:
        moved: list[bool] = []
        answer = self._baseline.run(perturbations.below_the_digits_of(precision, moved))
        found = [(result, _same_size(answer, result.path, result.baseline)) for result in results]
        alike = [result for result, array in found if array is not None and arrays.are_equal(array, result.baseline)]
        if not (alike and any(moved)):
            return []
        answer = self._baseline.run(perturbations.larger_matrices)

        def is_sensitive(result: Result) -> bool:
            array = _same_size(answer, result.path, result.baseline)
            if array is None or int((array != result.baseline).sum()) < SENSITIVE * len(array):
                return False
            reference = self._limits.reference(result.path, result.baseline)
            return reference.distance(array.__getitem__).relative(reference.tolerance) > TF32.loose_rtol

        return list(filter(is_sensitive, alike))

    def by_working_precision(self, results: list[Result]) -> None:
        """A baseline that ignores its inputs' last digits computes in a narrower type, which no wider input changes."""
        results = [result for result in results if result.path not in self._limits.probed]
        self._limits.probed.update(result.path for result in results)
        for precision in (BFLOAT16, TF32):
            finer = [each for each in results if self._limits.precision(each.path).epsilon < precision.epsilon]
            with contextlib.suppress(Exception):
                for result in self._narrower(finer, precision) if finer else ():
                    self._limits.narrow_to(result.path, precision)
                    result.hold_to(self._limits.reference(result.path, result.baseline), "")
                    if not result.passes:
                        self.by_exact_answer(result)

    def by_last_places(self, results: list[Result]) -> None:
        """An element may be off by what the inputs' last digits move it: a sum that cancels, or a step at its edge."""
        has_wide_inputs = any(
            precision_of(slot["dtype"]) in (FLOAT32, FLOAT64) for slot in self._baseline.task["inputs"]
        )
        movable = [each for each in results if has_wide_inputs and not each.distance.not_finite]
        with contextlib.suppress(Exception):
            for number, failing in _tries(movable):
                coarsest = max((self._limits.precision(each.path) for each in failing), key=lambda each: each.epsilon)
                answer: Any = self._baseline.run(perturbations.in_last_places(number, coarsest))
                for result in failing:
                    if (moved := _same_size(answer, result.path, result.baseline)) is not None:
                        result.reference.allow(moved, result.baseline, OWN_ERROR_FACTOR)
                        result.hold_to(result.reference, result.yardstick, result.own)
                answer = moved = None  # before the next is made

    def _is_at_an_edge(self, results: list[Result], pair: list[Leaves]) -> bool:
        """Opposite moves of the inputs cancel in a smooth function, but not across a step."""
        for result in results:
            up, down = (exact_beside(answer, result.path, result.baseline) for answer in pair)
            if up is not None and down is not None:
                exact = result.reference.array
                bend = result.reference.distance(lambda part: up[part] + down[part] - exact[part]).bands  # noqa: B023
                limits = [result.limit(index).worst for index in range(len(bend))]
                if math.inf in limits or any(errors.worst > limits[index] for index, errors in enumerate(bend)):
                    return True
        return False

    def _working_error(self, result: Result) -> float:
        """The relative error of the arithmetic behind it. That of an update hides under the weight's own size."""
        stored = result.reference.tolerance.precision.epsilon / 2
        own = min(map(result.relative, result.own or ()))
        return max(stored, (own - stored) / (self._limits.change(result.path) or 1))

    def by_edges(self, results: list[Result]) -> None:
        """In a narrow type, one more rounding moves many values across a step, such as a ReLU's in a backward pass."""
        results = [each for each in results if each.own and not each.distance.not_finite]
        if not results or (rounding := median(self._working_errors)) < FLOAT32.rtol:
            return
        size, dtype = min(EDGE_ROUNDINGS * rounding, perturbations.OTHER_ROUNDINGS), self._baseline.yardsticks[0]

        def moved(number: int) -> Leaves:
            return self._baseline.run(dtype=dtype, then=perturbations.in_last_places(number, FLOAT32, size))

        with contextlib.suppress(Exception):
            if not self._is_at_an_edge(results, [moved(0), moved(1)]):
                return
            for number, failing in _tries(results):
                answer = moved(number)
                for result in failing:
                    if (other := exact_beside(answer, result.path, result.baseline)) is not None:
                        result.reference.allow(other, result.reference.array, OWN_ERROR_FACTOR)
                        result.hold_to(result.reference, result.yardstick, result.own)

    @cached_property
    def _between_seeds(self) -> dict[str, list[float]]:
        """How far the baseline's answers to other seeds are from this round's."""
        ours = {path: as_array(leaf) for path, leaf in self._baseline.keep_answer().items()}
        found: dict[str, list[float]] = {}
        for shift in range(1, OTHER_SEEDS + 1):
            answer = self._baseline.run(shift=shift)
            for path, array in ours.items():
                if array is not None and (other := _same_size(answer, path, array)) is not None:
                    found.setdefault(path, []).append(total_difference(other.__getitem__, array))
        return found

    def is_another_draw(self, path: str, got: Pieces, baseline: Any, is_known: bool) -> bool:
        """`is_known` means that another of its results has shown it to draw otherwise."""
        if not any(distances := self._between_seeds.get(path, [])):
            return False
        distance, low, high = total_difference(got, baseline), min(distances), max(distances)
        if is_known or len(baseline) < FEW_ELEMENTS:
            return distance <= FEW_ALIKE_WITHIN * high
        margin = ALIKE_WITHIN * high + ALIKE_RANGES * (high - low)
        return max(low - margin, low / FEW_ALIKE_WITHIN) <= distance <= high + margin

"""Whether the results of one call match the baseline's, and whether that proves anything."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from statistics import fmean, median, stdev
from typing import Any

from stallwise.trials.standalone import arrays, backward, reasons
from stallwise.trials.standalone.appeals import Appeals
from stallwise.trials.standalone.arguments import is_zero
from stallwise.trials.standalone.arrays import Spec
from stallwise.trials.standalone.baseline import Baseline
from stallwise.trials.standalone.errors import Pieces
from stallwise.trials.standalone.exchange import Slot, fits
from stallwise.trials.standalone.leaves import MISSING, is_gradient
from stallwise.trials.standalone.limits import Limits
from stallwise.trials.standalone.result import FEW_ELEMENTS, Result, as_array, numbers_as_array

UNRESOLVED = 0.25  # of an update, from which an error is too large to tell the update's own size
MOST_EXACT_FLOAT = 2**53
BIAS_ROUNDS, BIAS_STANDARD_ERRORS = 10, 10
MOST_SEARCHED = 8  # arrays, for the values that indices name
_DRAWS_OTHERWISE = (
    "It draws other random numbers than the baseline, so {} cannot be compared. "
    "Pass them in through `inputs`, or turn dropout off."
)


@dataclass
class Outcome:
    reason: str | None = None  # why it is wrong
    max_error: float = 0.0
    blunt: dict[str, str] = field(default_factory=dict)  # why this call proves nothing about a result, by path
    # The results that it draws in its own way. Each has, if it is small, its sum less the baseline's in every round.
    random: dict[str, list[float]] = field(default_factory=dict)


@dataclass
class Handed:
    """What a contestant reports of a call. Its arrays are in the exchange."""

    results: dict[str, Spec]
    changed: list[str]  # paths in its arguments
    draws: bool
    lacks: list[str]  # the baseline's own variables that it does not have


class Wrong(Exception):
    pass


class Check:
    """Of one call. `proved` are the results whose limits an earlier round has shown to be sharp."""

    def __init__(
        self, baseline: Baseline, limits: Limits, handed: Handed, proved: set[str], random: dict[str, list[float]]
    ) -> None:
        self._baseline, self._limits, self._handed, self._proved = baseline, limits, handed, proved
        self._slots: dict[str, Slot] = baseline.task["results"]
        self._appeals = Appeals(baseline, limits)
        self._outcome = Outcome(random=random)
        self._inexact: list[Result] = []

    def _pieces(self, path: str) -> Pieces:
        if "library" in (slot := self._slots[path]):
            return functools.partial(self._baseline.exchange.results.read, slot)
        return numbers_as_array(self._handed.results[path]["numbers"]).__getitem__  # type: ignore[no-any-return]

    def _data(self) -> Iterator[tuple[list[int], Pieces]]:
        largest = sorted(self._baseline.task["inputs"], key=arrays.size_of, reverse=True)[:MOST_SEARCHED]
        return ((slot["shape"], functools.partial(self._baseline.exchange.inputs.read, slot)) for slot in largest)

    def _is_random(self, path: str, expected: Any) -> bool:
        random, both_draw = self._outcome.random, self._baseline.draws and self._handed.draws
        is_known = any(math.prod(self._slots[each]["shape"]) >= FEW_ELEMENTS for each in random if each in self._slots)
        if both_draw and self._appeals.is_another_draw(path, self._pieces(path), expected, is_known):
            random[path] = []
        return path in random

    def _is_exact_answer(self, path: str, size: int) -> bool:
        """Wider arithmetic may settle a near tie otherwise."""
        got, exact = self._pieces(path), None if self._limits.is_given else as_array(self._baseline.exact.get(path))
        if exact is None or len(exact) != size:
            return False
        return all((arrays.like(got(part), exact) == exact[part]).all() for part in arrays.pieces(exact))

    def _compare_integers(self, path: str) -> None:
        got, expected = self._pieces(path), as_array(self._baseline.keep_answer()[path])
        xp, allowed, largest = arrays.functions_for(expected), math.floor(self._limits.atol or 0), 0.0

        def is_off(part: slice) -> Any:
            nonlocal largest
            theirs, ours = arrays.like(got(part), expected), expected[part]
            if arrays.dtype_of(ours) == "bool":
                return theirs != ours
            apart = abs(arrays.computable(xp.maximum(theirs, ours) - xp.minimum(theirs, ours)))
            largest = max(largest, float(apart.max()))
            return (theirs != ours) & ~((apart <= allowed) & (apart > 0))

        found = reasons.offenders(got, expected, is_off)
        self._outcome.max_error = max(self._outcome.max_error, largest)
        if not found.number:
            if allowed >= max(abs(int(expected.max())), 1):
                self._outcome.blunt[path] = f"With this atol, zeros would pass for {path}. Tighten it."
            return
        is_few = found.number <= max(1, reasons.FEW * len(expected))
        if not (is_few and self._is_exact_answer(path, len(expected))) and not self._is_random(path, expected):
            shape = self._slots[path]["shape"]
            where = reasons.where_it_differs(found, got, expected, shape, largest)
            raise Wrong(f"{path}: {where}{reasons.about_integers(found, got, expected, shape, largest, self._data())}")

    def _compare_plain(self, path: str, got: Spec, slot: Slot) -> None:
        if "digest" in slot and got["type"] == slot["type"]:
            if not slot["digest"] or got.get("digest") != slot["digest"]:
                self._outcome.blunt[path] = f"{path} is a {slot['type']}, which cannot be compared. Return its arrays."
        elif (
            got.get("text", got.get("numbers")) != slot.get("text", slot.get("numbers")) or got["type"] != slot["type"]
        ):
            raise Wrong(reasons.other_kind(path, got, slot))

    def _compare(self, path: str, slot: Slot) -> None:
        got, answer = self._handed.results.get(path, MISSING), self._baseline.answer
        is_array = fits(got, slot)
        has_numbers = "numbers" in slot and "numbers" in got and got["shape"] == slot["shape"]
        if is_gradient(path) and got.get("text") == "None" and is_zero(answer[path]):
            return
        if not is_array and not (has_numbers and as_array(answer[path]) is not None):
            if "library" in slot or "library" in got:
                raise Wrong(reasons.other_kind(path, got, slot))
            if has_numbers and self._limits.is_inexact(path):  # in an interpreter without any array library
                close = functools.partial(math.isclose, rel_tol=self._limits.tolerance(path, has_exact=False).rtol)
                got = slot if all(map(close, got["numbers"], slot["numbers"])) else got
            return self._compare_plain(path, got, slot)
        is_equal = (
            self._baseline.exchange.results.holds(slot, answer[path]) if is_array else got["numbers"] == slot["numbers"]
        )
        if not self._limits.is_inexact(path):
            if is_equal:
                return
            if not is_array and (path.startswith("len(") or max(map(abs, slot["numbers"])) >= MOST_EXACT_FLOAT):
                raise Wrong(reasons.other_kind(path, got, slot))
            self._compare_integers(path)
        elif not is_equal or (self._limits.is_given and path not in self._proved):
            reference = self._limits.reference(path, as_array(answer[path]))
            self._inexact.append(Result(path, slot["shape"], self._pieces(path), reference, self._limits.is_given))
            self._outcome.max_error = max(self._outcome.max_error, self._inexact[-1].largest)

    def _look_for_bias(self, path: str, slot: Slot) -> None:
        """One number cannot show whether it is another draw. Over the rounds, other draws fall on both sides."""
        got = self._handed.results.get(path, MISSING)
        if math.prod(slot["shape"]) >= FEW_ELEMENTS or got.get("shape") != slot["shape"] or got["type"] != slot["type"]:
            return
        expected, differences = as_array(self._baseline.answer[path]), self._outcome.random[path]
        theirs, ours = (sum(each.tolist()).real for each in (self._pieces(path)(slice(0, len(expected))), expected))
        if math.isfinite(ours) and not math.isfinite(theirs):
            raise Wrong(f"{path} is not finite")
        differences += [theirs - ours] if math.isfinite(ours) else []
        if (rounds := len(differences)) < BIAS_ROUNDS:
            return
        if abs(bias := fmean(differences)) > BIAS_STANDARD_ERRORS * stdev(differences) / math.sqrt(rounds):
            raise Wrong(f"{path} differs by {bias:.3g} on average over {rounds} rounds, too steadily for chance")

    def _appeal(self, failing: list[Result]) -> None:
        answer = self._baseline.keep_answer()
        for result in failing:
            result.baseline = as_array(answer[result.path])
            self._appeals.by_exact_answer(result)
        appeals = self._appeals
        for appeal in (appeals.by_working_precision, appeals.by_more_samples, appeals.by_last_places, appeals.by_edges):
            if failing := [result for result in failing if not result.passes]:
                appeal(failing)

    def _judge_inexact(self) -> None:
        failing = [result for result in self._inexact if not result.passes]
        updates = [
            result.distance.relative(result.reference.tolerance) / change
            for result in self._inexact
            if (change := self._limits.change(result.path))
        ]
        if failing and not self._limits.is_given:
            self._appeal(failing)
        for result in sorted(self._inexact, key=lambda each: -len(each.baseline)):
            if not result.passes:
                result.baseline = as_array(self._baseline.keep_answer()[result.path])
                if result.distance.not_finite or not self._is_random(result.path, result.baseline):
                    raise Wrong(result.why_wrong())
            elif result.path not in self._proved and (why := result.why_blunt(self._baseline.autocast)):
                self._outcome.blunt[result.path] = why
        if 2 * len(updates) > len(self._baseline.updates) and median(updates) > UNRESOLVED:
            self._outcome.blunt["updates"] = (
                "The baseline changes its inputs by little more than their rounding, so another update would pass. "
                "Use a larger step or learning rate."
            )

    def _judge(self) -> None:
        baseline, handed, outcome = self._baseline, self._handed, self._outcome
        lacking = {path: name for name in handed.lacks for path in baseline.own_results.get(name, ())}
        if baseline.updates and not set(baseline.updates) & set(handed.changed):
            raise Wrong(
                f"it leaves the weights as they were, but the baseline updates them, such as {baseline.updates[0]}"
            )
        for path, slot in self._slots.items():
            if path in lacking:
                outcome.blunt[path] = (
                    f"The baseline changes its variable `{lacking[path]}`, which this function does not name. "
                    "Return it from `inputs`, so that both get it as an argument."
                )
            elif path.startswith(backward.PREFIX) and path not in handed.results:
                outcome.blunt[path] = (
                    f"Only the baseline's result can be differentiated for {path.removeprefix(backward.PREFIX)}. "
                    "If no gradient is needed, leave requires_grad out of `inputs`."
                )
            elif path in outcome.random:
                self._look_for_bias(path, slot)
            else:
                self._compare(path, slot)
        if extra := [path for path in handed.changed if path not in self._slots]:
            raise Wrong(f"it changed {extra[0]}, which the baseline leaves alone")
        self._judge_inexact()
        outcome.blunt.update({path: _DRAWS_OTHERWISE.format(path) for path in outcome.random})

    def outcome(self) -> Outcome:
        try:
            self._judge()
        except Wrong as wrong:
            self._outcome.reason = str(wrong)
        return self._outcome

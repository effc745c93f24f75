"""Which tolerance each result has, from its type, the inputs, and what earlier rounds showed of the baseline."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

from stallwise.trials.standalone import arrays
from stallwise.trials.standalone.baseline import Baseline
from stallwise.trials.standalone.errors import Band, Reference, Tolerance, bands_of
from stallwise.trials.standalone.exchange import Slot
from stallwise.trials.standalone.result import FEW_ELEMENTS
from stallwise.trials.standalone.tolerances import FLOAT8, FLOAT32, FLOAT64, TF32, Precision, default_rtol, precision_of

HEAD = 64  # elements, by which the input that a result comes from is found
NEARLY_THE_SAME = 0.05


def _head(pieces: Any, slot: Slot) -> list[Any]:
    return list(arrays.computable(pieces(slice(0, min(HEAD, math.prod(slot["shape"]))))).tolist())


class Limits:
    def __init__(self, baseline: Baseline, rtol: float | None, atol: float | None) -> None:
        self._baseline, self._rtol, self.atol = baseline, rtol, atol
        self.is_given = rtol is not None or atol is not None
        self._narrowed: dict[str, Precision] = {}
        self._ignores_digits: set[str] = set()
        self.probed: set[str] = set()  # the results whose working precision has been looked for
        self._bands: dict[str, list[Band]] = {}
        self._changes: dict[str, float | None] = {}
        self._heads: tuple[int, list[list[Any]]] = (-1, [])

    def _slot(self, path: str) -> Slot:
        return self._baseline.task["results"][path]  # type: ignore[no-any-return]

    def is_inexact(self, path: str) -> bool:
        slot = self._slot(path)
        return bool(precision_of(slot["dtype"]) if "library" in slot else float in map(type, slot.get("numbers", ())))

    def _of_inputs(self) -> Precision:
        floats = [slot for slot in self._baseline.task["inputs"] if precision_of(slot["dtype"]) not in (None, FLOAT8)]
        largest = max(floats, key=lambda slot: math.prod(slot["shape"]), default=None)
        return precision_of(largest["dtype"] if largest else "float32") or FLOAT32

    def precision(self, path: str) -> Precision:
        """A Python float tells nothing of the type that it was computed in."""
        if "library" in (slot := self._slot(path)):
            return self._narrowed.get(path) or precision_of(slot["dtype"]) or FLOAT32
        return self._narrowed.get(path) or (FLOAT64 if self._of_inputs() is FLOAT64 else FLOAT32)

    def has_inputs_digits(self, array: Any) -> bool:
        """Whether its values have no more digits than the inputs' type holds."""
        epsilon, values = self._of_inputs().epsilon, arrays.computable(array[:: len(array) // HEAD | 1]).tolist()
        return all(math.frexp(value.real)[0] * 2 / epsilon % 1 == 0 for value in values if abs(value) < math.inf)

    def follow_inputs(self, path: str) -> bool:
        """For a wide result that was rounded in the narrower type of its data. Returns whether that is news."""
        is_news = self._of_inputs().epsilon > self.precision(path).epsilon
        if is_news:
            self._narrowed[path] = self._of_inputs()
        return is_news

    def narrow_to(self, path: str, precision: Precision) -> None:
        self._narrowed[path] = precision
        self._ignores_digits.add(path)

    def _terms(self, shape: list[int]) -> int:
        """How many values one element may sum."""
        shapes = [slot["shape"] for slot in self._baseline.task["inputs"]]
        shrinks = max(map(math.prod, shapes), default=1) // max(math.prod(shape), 1)
        return max([shrinks, *(size for each in shapes for size in each if size not in shape)]) if shrinks > 1 else 1

    def tolerance(self, path: str, has_exact: bool) -> Tolerance:
        precision = self.precision(path)
        if self.is_given:
            return Tolerance(precision, default_rtol(precision) if self._rtol is None else self._rtol, self.atol)
        rtol = default_rtol(
            precision, self._terms(self._slot(path)["shape"]), has_exact and path not in self._ignores_digits
        )
        if change := self._changes.get(path):  # an update is judged by its own size, as far as the type resolves it
            stored = precision_of(self._slot(path)["dtype"]) or precision
            rtol = min(rtol, max(rtol * change, stored.epsilon * (1 if has_exact else 3)))
        return Tolerance(precision, rtol)

    def _measure_change(self, path: str, array: Any, bands: list[Band]) -> float | None:
        """Relative to the input that this result is nearly the same as, if there is one."""
        slot, task, region = self._slot(path), self._baseline.task, self._baseline.exchange.inputs
        if "library" not in slot or not len(array):
            return None
        if self._heads[0] != task["seed"]:
            heads = [_head(partial(region.read, each), each) for each in task["inputs"]]
            self._heads = task["seed"], heads
        head = _head(array.__getitem__, slot)
        for index, each in enumerate(task["inputs"]):
            if all(each[key] == slot[key] for key in ("shape", "dtype", "library", "gpu")):
                apart = sum(abs(value - head[at]) for at, value in enumerate(self._heads[1][index]))
                if apart < NEARLY_THE_SAME * sum(map(abs, head)):
                    tolerance = Tolerance(self.precision(path), 1.0)
                    return Reference(array, bands, tolerance).distance(partial(region.read, each)).relative(tolerance)
        return None

    def notes(self) -> list[str]:
        """Where float64 was not the yardstick."""
        baseline, notes = self._baseline, []
        for precision in dict.fromkeys(self._narrowed[path] for path in self._ignores_digits):
            name = "TF32 or float16" if precision is TF32 else precision.name
            notes.append(f"The baseline computes in {name}, so candidates may be as inexact as that.")
        if "float64" not in baseline.yardsticks:
            instead = "its answer in float32, or else " if baseline.yardsticks else ""
            notes.append(
                f"The baseline does not run in float64 ({baseline.why_no_yardstick}), so errors were held to "
                f"{instead}the data type's tolerance."
            )
        return notes

    def change(self, path: str) -> float | None:
        return self._changes.get(path)

    def reference(self, path: str, array: Any, has_exact: bool = True) -> Reference:
        """The baseline's answer. The sizes of its values are worked out once, unless it has few."""
        if path not in self._bands or len(array) < FEW_ELEMENTS or not has_exact:
            self._bands[path] = bands_of(array)
        if path not in self._changes and not self.is_given:
            self._changes[path] = self._measure_change(path, array, self._bands[path])
        return Reference(array, self._bands[path], self.tolerance(path, has_exact))

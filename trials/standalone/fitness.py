"""Whether a baseline can serve as one: its answers must repeat for the same inputs, and differ for others."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable
from typing import Any

from stallwise.trials.standalone import arrays
from stallwise.trials.standalone.appeals import exact_beside, total_difference
from stallwise.trials.standalone.arguments import Arguments, is_zero, read_inputs
from stallwise.trials.standalone.baseline import Baseline
from stallwise.trials.standalone.errors import Reference, bands_of
from stallwise.trials.standalone.exchange import Slot
from stallwise.trials.standalone.leaves import Leaves, describe, is_gradient
from stallwise.trials.standalone.limits import Limits
from stallwise.trials.standalone.load import EntryError
from stallwise.trials.standalone.own_state import is_trained
from stallwise.trials.standalone.result import Result, as_array, numbers_as_array

ROUNDING_SHRINKS = 30  # how many times nearer two runs must come in a wider type, for rounding to be the cause
MOST_KEPT = 1 << 24  # elements of one round's answer, which are held against the next one's
UNREPEATABLE = (
    "It gives different answers to the same inputs and seed, so it has state or a random generator that cannot be "
    "reset. Pass that in through `inputs`, or give rtol and atol: "
)


def _unrepeatable(baseline: Baseline) -> list[str]:
    """The results that differ in a second call. The first waits in the exchange, to save memory."""
    region, slots = baseline.exchange.results, baseline.task["results"]
    for path in slots:
        if "library" in slots[path]:
            region.write(slots[path], baseline.answer[path])
    baseline.forget()

    def is_same(slot: Slot, leaf: Any) -> bool:
        if "library" in slot:
            return bool(arrays.library_of(leaf)) and region.holds(slot, leaf)
        return "digest" in slot or repr({**describe(leaf), "offset": slot["offset"]}) == repr(slot)

    return [path for path, leaf in baseline.answer.items() if not is_same(slots[path], leaf)]


def _refuse_unless_rounding(baseline: Baseline, limits: Limits, paths: list[str]) -> None:
    """Atomic additions come in another order each time. That is rounding, if it shrinks in a wider type."""
    again: Leaves | None = None
    for path in paths:
        slot, first = baseline.task["results"][path], as_array(baseline.keep_answer()[path])
        other = (
            as_array(baseline.exchange.results.read(slot))
            if "library" in slot
            else numbers_as_array(slot.get("numbers"))
        )
        if not limits.is_inexact(path) or first is None or len(other) != len(first):
            raise EntryError(f"{UNREPEATABLE}{path} differs.")
        result = Result(path, slot["shape"], other.__getitem__, limits.reference(path, first, False), limits.is_given)
        if result.passes:
            continue
        if not limits.is_given and (exact := exact_beside(baseline.exact, path, first)) is not None:
            again = again or baseline.run(dtype=baseline.yardsticks[0])
            wide = exact_beside(again, path, first)
            if wide is not None and ROUNDING_SHRINKS * total_difference(wide.__getitem__, exact) < total_difference(
                other.__getitem__, first
            ):
                continue
        raise EntryError(f"{UNREPEATABLE}{result.why_wrong(guesses_cause=False)}.")


def settle_state(baseline: Baseline, limits: Limits, start_round: Callable[[], None]) -> list[str]:
    """Returns the variables of the baseline's own that must be put back before every call."""
    state = baseline.state
    state.save(state.variables)
    start_round()
    differing = _unrepeatable(baseline)
    changed = state.changed()
    is_private = baseline.entry.is_kernelbench  # only the result counts there, and a solution names things as it likes
    trained = [name for name in changed if changed[name] and is_trained(state.variables[name].get()) and not is_private]
    restored = list(changed) if differing else trained
    state.keep_saved(restored)
    if restored:
        baseline.forget()
        baseline.own_results = {name: changed[name] for name in restored if changed[name] and not is_private}
        start_round()
        differing = _unrepeatable(baseline)
    _refuse_unless_rounding(baseline, limits, differing)
    return restored


def carries_over(baseline: Baseline) -> tuple[bool, bool]:
    """Whether rounds should start from a training step's second call, and whether its gradients should be left there.

    In a first step the optimiser has no state, and there is no old gradient to clear.
    """
    gradients = [path for path in baseline.paths if is_gradient(path) and path.startswith("inputs")]
    has_optimizer_state = any(".state[" in path for path in baseline.paths)
    if gradients or has_optimizer_state:
        baseline.keep_answer()
        with contextlib.suppress(Exception):  # a second call may not be possible
            values = read_inputs(baseline.exchange.inputs, baseline.task["inputs"])
            arguments = Arguments(baseline.entry, baseline.task, values)
            for _ in range(2):
                left = [leaf for path, leaf in arguments.leaves().items() if path in gradients and leaf is not None]
                for gradient in left:
                    gradient.detach().fill_(math.nan)
                baseline.state.restore()
                baseline.entry.call(*arguments.given)
            left = [leaf for path, leaf in arguments.leaves().items() if path in gradients and leaf is not None]
            clears = bool(gradients) and not any(each.isnan().any() for each in left)
            return clears or has_optimizer_state, clears
    return False, False


class Variety:
    """The check can tell a kept or a constant result from a computed one only if the answers differ between rounds."""

    def __init__(self, limits: Limits) -> None:
        self._limits, self._varies, self._rounds = limits, False, 0
        self._last: Leaves = {}

    @property
    def is_unchanging(self) -> bool:
        return self._rounds > 1 and not self._varies

    def _differs(self, path: str, old: Any, new: Any) -> bool:
        if not (arrays.library_of(old) and arrays.library_of(new)):
            return arrays.library_of(old) != arrays.library_of(new) or repr(old) != repr(new)
        if arrays.spec_of(old) != arrays.spec_of(new) or not self._limits.is_inexact(path):
            return not arrays.are_equal(old, new)
        reference = Reference(new, bands_of(new), self._limits.tolerance(path, has_exact=False))
        return not Result(path, [len(new)], old.__getitem__, reference, self._limits.is_given).passes

    def note(self, answer: Leaves) -> None:
        if self._varies:
            return
        found = {path: as_array(leaf) for path, leaf in answer.items()}
        step = sum(len(each) for each in found.values() if each is not None) // MOST_KEPT | 1
        kept = {
            path: describe(answer[path]) if each is None else arrays.copy_of(each[::step])
            for path, each in found.items()
        }
        known = (path for path in kept if self._rounds)
        self._varies = any(
            path not in self._last or self._differs(path, self._last[path], kept[path]) for path in known
        )
        self._last, self._rounds = {} if self._varies else kept, self._rounds + 1

    def why_unchecked(self) -> str | None:
        if self._varies:
            return None
        if self._last and all(is_zero(each) for each in self._last.values() if arrays.library_of(each)):
            return (
                "The baseline's answer was all zeros in every round, so doing nothing would pass. Check the baseline."
            )
        tighten = ", or tighten rtol and atol" if self._limits.is_given else ""
        return (
            "The baseline's answer was the same in every round, within the tolerance, so a constant or a kept result "
            f"would pass. Have `inputs` draw values that change it{tighten}."
        )

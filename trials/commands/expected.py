"""What the baseline's runs lead one to expect of an output, and whether a candidate's meets that."""

import hashlib
from functools import cached_property
from typing import NamedTuple

import numpy as np

from stallwise.analysis.intervals import Mask
from stallwise.schemas.benchmark import Tolerance
from stallwise.schemas.units import clip, first_few
from stallwise.trials.commands.drift import may_be_drift
from stallwise.trials.commands.labels import Role
from stallwise.trials.commands.numbers import Difference, Distance, Numbers, figure
from stallwise.trials.commands.outputs import Output, place_of, read_output, values_of
from stallwise.trials.commands.printed import Printed
from stallwise.trials.commands.wording import Wording, common_wording, departure

MOST_RUNS = 12  # that are kept, unless a later one shows something new
LEAST_RUNS, MOST_BYTES = 3, 1 << 30  # large outputs are kept within this, but no fewer
NAMED_TIMES = 8
MANY_ZEROS = 16  # a few printed ones are counts of mismatches
_UNSTEADY = (
    "The baseline's own runs differ in their words or lines, so there is nothing to hold a candidate to. "
    "Fix the seed, or name a file of results as `output`."
)
_DRIFT = (
    "Rounding that training amplifies looks like this, but so does a small change to the training. "
    "Benchmark one step as a function, or print the first few steps with all their digits."
)
_DOUBTS = {
    Distance.ROUNDING: "Values so small may be all rounding. Pass `atol` to say how much of it is right.",
    Distance.MEMORY: "Only figures of memory differ, which an edit may change. Print them to stderr.",
    Distance.OFTEN: "Rounding would change fewer last digits than that. Print more digits.",
    Distance.SPREAD: "That is beyond the baseline's spread, but too near it to be sure. Fix the seed.",
}


class Outcome(NamedTuple):
    max_error: float | None
    reason: str | None = None  # None if it matches
    wrong: bool = False  # otherwise the difference leaves it unchecked
    slight: bool = False  # wrong, but only in a last digit
    longer: bool = False  # wrong in its words, and with more lines


def _form(output: Output) -> str:
    return "text" if isinstance(output, Printed) else f"{output.dtype.name}{list(output.shape)}"


class _Model:
    """Of some runs of the baseline."""

    def __init__(self, runs: list[Output], tolerance: Tolerance) -> None:
        texts = [run for run in runs if isinstance(run, Printed)]
        wording = common_wording(texts) if texts else Wording()
        self.is_steady = wording is not None and len(set(map(_form, runs))) == 1
        self.wording = wording or Wording()
        self.numbers = Numbers([self._seen(run) for run in (runs if self.is_steady else runs[:1])], tolerance)

    def _seen(self, output: Output) -> Output:
        return self.wording.applied(output) if isinstance(output, Printed) else output

    def _described(self, got: Output, wrong: Mask) -> str:
        first, old, new = int(wrong.argmax()), self.numbers.values[: len(wrong)], values_of(got)[: len(wrong)]
        text = (
            f"{int(wrong.sum())} of {len(old)} number(s) differ, first at {place_of(got, first)}: "
            f"{figure(new[first])}, where the baseline has {self.numbers.range_at(first)}."
        )
        whole = not got.last_digit[: len(wrong)][wrong].any() if isinstance(got, Printed) else new.dtype.kind in "iu"
        if whole and (np.maximum(old[wrong], new[wrong]) - np.minimum(old[wrong], new[wrong]) == 1).all():
            text += " They are integers that differ by one, perhaps by rounding or a tie. Integers must be equal."
        return text

    def _judged(self, got: Output, difference: Difference) -> Outcome:
        distances, old = difference.distances, self.numbers.first
        if not (worst := Distance(distances.max(initial=0))):
            return Outcome(difference.max_error)
        if worst in _DOUBTS:
            return Outcome(difference.max_error, f"{self._described(got, distances == worst)} {_DOUBTS[worst]}")
        text = self._described(got, wrong := distances >= Distance.SPREAD)
        if (
            isinstance(old, Printed)
            and isinstance(got, Printed)
            and may_be_drift(old, got, int(wrong.argmax()), len(wrong))
        ):
            return Outcome(difference.max_error, f"{text} {_DRIFT}")
        return Outcome(difference.max_error, text, wrong=True, slight=worst == Distance.LAST_DIGIT)

    def compare(self, output: Output) -> Outcome:
        if not self.is_steady:
            return Outcome(None)
        old, got = self.numbers.first, self._seen(output)
        if _form(got) != _form(old):
            return Outcome(None, f"The output is {_form(got)}, where the baseline's is {_form(old)}.", wrong=True)
        if not (isinstance(old, Printed) and isinstance(got, Printed)) or old.words == got.words:
            return self._judged(got, self.numbers.difference(got))
        # Once the numbers have drifted, so may what depends on them, such as which epoch was the best.
        count, reason = departure(old, got)
        before = self._judged(got, self.numbers.difference(got, count))
        if before.reason and before.reason.endswith(_DRIFT):
            return before
        if before.wrong:
            return Outcome(None, before.reason, wrong=True)
        return Outcome(None, reason, wrong=True, longer=len(got.forms) > len(old.forms))

    @cached_property
    def unchecked(self) -> str | None:
        if not self.is_steady:
            return _UNSTEADY
        first, values = self.numbers.first, self.numbers.values
        if isinstance(first, Printed):
            if np.isnan(values[first.roles == Role.EVOLVING]).any():
                return "The baseline's own results turn to NaN, which wrong code gives too. Mend the baseline first."
            values = values[first.roles < Role.COUNTER]
            if not len(values) and first.words_tell_a_result():
                return self.numbers.blunt
        if not len(values):
            beside = (
                " beside times, counters and what varies" if isinstance(first, Printed) and first.source.strip() else ""
            )
            return f"The baseline's output holds no result{beside}. Have it write one (stderr does not count)."
        if 2 * np.isnan(values).sum() > len(values) or not np.isfinite(values).any():
            return "The baseline's results are mostly NaN or infinite, which wrong code gives too. Mend that first."
        if not values.any() and (len(values) >= MANY_ZEROS or not isinstance(first, Printed)):
            return "The baseline's results are all zeros, which code that does nothing gives too. Use other inputs."
        return self.numbers.blunt


class Expected:
    def __init__(self, tolerance: Tolerance) -> None:
        self._tolerance = tolerance
        self._runs: list[Output] = []
        self._read: dict[bytes, Output] = {}  # by digest
        self._latest: tuple[bytes, Output] | None = None  # a candidate's, which may be compared again
        self._room = MOST_RUNS
        self._known: _Model | None = None

    def __len__(self) -> int:
        return len(self._runs)

    @property
    def is_full(self) -> bool:
        return len(self._runs) >= self._room

    @property
    def _model(self) -> _Model:
        if not self._known:
            self._known = _Model(self._runs, self._tolerance)
            # Only a first run downloads its data, or builds a cache.
            if not self._known.is_steady and len(self._runs) >= LEAST_RUNS:
                later = _Model(self._runs[1:], self._tolerance)
                self._known = later if later.is_steady else self._known
        return self._known

    def add(self, data: bytes) -> None:
        digest = hashlib.sha256(data).digest()
        if digest in self._read:
            output = self._read[digest]
        else:
            output = read_output(data)
            self._room = min(MOST_RUNS, max(LEAST_RUNS, MOST_BYTES // (8 * len(data) + 1)))
        if self.is_full and (
            digest in self._read or len(self) >= 2 * self._room or not self._model.compare(output).reason
        ):
            return
        self._read[digest], self._known = output, None
        self._runs.append(output)

    def compare(self, data: bytes) -> Outcome:
        if (digest := hashlib.sha256(data).digest()) in self._read:
            return Outcome(0.0)
        if not self._latest or self._latest[0] != digest:
            self._latest = digest, read_output(data)
        return self._model.compare(self._latest[1])

    @property
    def is_steady(self) -> bool:
        return self._model.is_steady

    @property
    def is_noisy(self) -> bool:
        return bool(self._model.numbers.noisy)

    @property
    def unchecked(self) -> str | None:
        """Why an output that matches proves too little."""
        return self._model.unchecked

    @property
    def notes(self) -> list[str]:
        notes, first, model = [], self._model.numbers.first, self._model
        if isinstance(first, Printed) and first.times:
            names = first_few([clip(name, 40) for name in first.times], NAMED_TIMES, counted=True)
            notes.append(f"Left out of the comparison as times or rates: {names}.")
        if isinstance(first, Printed) and model.wording.varying:
            line = list(first.rows)[min(model.wording.varying)[0]]
            notes.append(
                f"Words that vary between the baseline's own runs were left out, first in {first.quote(line)}."
            )
        if model.numbers.noisy and not self.unchecked:
            notes.append(
                f"{model.numbers.noisy} number(s) vary between the baseline's own runs, so they were only held to "
                "that spread. Fix the seed for a closer check."
            )
        return notes

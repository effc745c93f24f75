"""From what became of a run to its row in the reply."""

import math
from collections import defaultdict
from collections.abc import Callable
from statistics import fmean

from stallwise.backends.failures import how_it_ended
from stallwise.profiles.failed_runs import first_error
from stallwise.schemas.fixes import FixResult
from stallwise.trials.fixes import timing
from stallwise.trials.fixes.agreement import Check, Sketches, check, precision_of, read_sketches, why_unchecked
from stallwise.trials.fixes.choice import changes_precision, compiles
from stallwise.trials.fixes.results import JOINER
from stallwise.trials.fixes.waves import Run
from stallwise.trials.standalone.fixes.facts import Facts
from stallwise.trials.standalone.fixes.switches import SWITCHES
from stallwise.trials.standalone.sign_test import Gain
from stallwise.trials.standalone.tolerances import Precision
from stallwise.trials.verdicts import LEAST_GAIN, Judgement, judge_gain

HANG_S = 5.0  # a run that meets its deadline after so long a silence did not merely run out of time
_TOO_FEW = "Too few of its steps were timed. Give the program more steps, or raise timeout_s."
_FEW = "Few turns were timed, so speedup_range is their range widened."

Disturbed = Callable[[Precision], Sketches | None]  # the baseline's first step, with its weights moved by one rounding


def peak_bytes(run: Run) -> int | None:
    return next((each["peak_bytes"] for each in reversed(run.reports) if "peak_bytes" in each), None)


class Judge:
    def __init__(self, facts: Facts, timeout_s: float, ends_badly: bool, notes: list[str]) -> None:
        """`ends_badly` is for a program that fails after its last step, as it may where its checkpoint is missing."""
        self._facts, self._timeout_s, self._ends_badly, self._notes = facts, timeout_s, ends_badly, notes
        self.baselines: list[Run] = []  # those that were timed; the first is the reference
        self.twin: Run | None = None  # a second run of the unchanged program
        self._twin_gap = 0.0  # the log ratio between the two
        self._pairs: defaultdict[tuple[str, ...], timing.Pairs] = defaultdict(list)

    @property
    def baseline_us(self) -> float:
        first = (each for each in self.baselines if each in (self.baselines[0], self.twin))
        return fmean(filter(None, map(timing.mean_step_us, first)))

    def take_twin(self, twin: Run, beside: Run | None) -> None:
        self.twin = twin
        if timing.mean_step_us(twin):
            self.baselines.append(twin)
            if beside and (timed := timing.gain_in(timing.paired([beside], twin))):
                self._twin_gap = abs(math.log(timed.gain.speedup))

    def failure(self, run: Run) -> str | None:
        is_timed = len(timing.turns(run)) > 1
        if run.timed_out and (run.silent_s > HANG_S or not is_timed):
            when = "in its timed steps" if run.reports else "before its steady steps"
            return f"It hung, or was too slow, {when}: its {self._timeout_s:g} s were up (timeout_s)."
        if run.code and not (self._ends_badly and is_timed):
            return f"It {how_it_ended(run.code)}. {first_error(run.output, run.code)}"
        return None if run.reports else "It ended before its steps were steady. Give the program more steps."

    def _check(self, run: Run, disturbed: Disturbed) -> Check:
        reference, got = read_sketches(self.baselines[0].folder), read_sketches(run.folder)
        twin = read_sketches(self.twin.folder) if self.twin else None
        if (why := why_unchecked(reference, twin, precision_of(self._facts, ()))) or not (reference and got):
            return Check(False, remark=why)
        precision = precision_of(self._facts, run.switches)
        return check(reference, got, precision, changes_precision(run.switches), lambda: disturbed(precision))

    def _edit(self, run: Run) -> str:
        edits = (SWITCHES[name](self._facts).edit() for name in run.switches)
        lines = [f"{site}: {text}" if site else text[0].upper() + text[1:] for site, text in edits]
        return "\n".join([*lines, *dict.fromkeys(text for each in run.reports for text in each.get("remarks", ()))])

    def _doubt(self, watcher: Run, gain: Gain) -> str | None:
        self._notes += watcher.reports[-1].get("notes", []) + [_FEW] * gain.few_rounds
        least = math.log1p(LEAST_GAIN["step"])
        doubt: str | None = watcher.reports[-1].get("doubt")
        is_clear = not gain.low <= 1 <= gain.high
        if not doubt and is_clear and least < abs(math.log(gain.speedup)) < self._twin_gap + least:
            return f"Two runs of the unchanged program differ by {math.expm1(self._twin_gap):.1%} too."
        return doubt

    def _timed(self, run: Run, beside: list[Run]) -> timing.Timed | None:
        """The rounds of an earlier run with these switches count too."""
        if not beside:
            return timing.alone(self.baselines, run, self._facts)
        self._pairs[run.switches] += timing.paired(beside, run)
        return timing.gain_in(self._pairs[run.switches])

    def _setup_s(self, run: Run, baseline: Run) -> float | None:
        twice = self._facts.random and compiles(run.switches)
        own_s, usual_s = (timing.start_up_s(each, twice) for each in (run, baseline))
        return None if own_s is None or usual_s is None else round(max(own_s - usual_s, 0), 1)

    def result(self, run: Run, beside: list[Run], disturbed: Disturbed) -> FixResult:
        """`beside` are the baselines with which it took turns."""
        found, timed = Check(False), None
        if failure := self.failure(run):
            judgement = Judgement("failed", failure)
        elif (found := self._check(run, disturbed)).wrong:
            judgement = Judgement("wrong", found.wrong)
        elif timed := self._timed(run, beside):
            doubt = self._doubt((beside or [run])[0], timed.gain)
            on_gpu = self._facts.gpu and not self._facts.launch_bound
            judgement = judge_gain(timed.gain, "step" if on_gpu else "host", found.doubt or doubt)
        else:
            judgement = Judgement("undecided", _TOO_FEW)
        return FixResult(
            switch=JOINER.join(run.switches),
            verdict=judgement.verdict,
            reason=" ".join(filter(None, [judgement.reason, found.remark])) or None,
            checked=found.checked,
            step_us=timed.step_us if timed else None,
            speedup=timed.gain.speedup if timed else None,
            speedup_range=[timed.gain.low, timed.gain.high] if timed else None,
            error=found.error,
            setup_s=self._setup_s(run, (beside or self.baselines)[0]) if timed else None,
            peak_bytes=None if failure else peak_bytes(run),
            changes_precision=changes_precision(run.switches),
            edit=self._edit(run),
        )

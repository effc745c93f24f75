"""The order of the work: a first recording, the quick switches, those that compile, and the winners together."""

import math
import signal
from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import fmean

from stallwise.backends.failures import how_it_ended
from stallwise.profiles.failed_runs import first_error
from stallwise.schemas.errors import CaptureError
from stallwise.schemas.fixes import FixResult
from stallwise.trials.fixes import pacing, timing
from stallwise.trials.fixes.agreement import Check, Sketches, check, precision_of, read_sketches, why_unchecked
from stallwise.trials.fixes.choice import changes_precision, choose, combinations, compiles
from stallwise.trials.fixes.results import JOINER, Results
from stallwise.trials.fixes.waves import Conductor, Rounds, Run
from stallwise.trials.standalone.arrays import OUT_OF_MEMORY
from stallwise.trials.standalone.fixes.facts import Facts, StepEnd
from stallwise.trials.standalone.fixes.switches import SWITCHES, CudnnBenchmark
from stallwise.trials.standalone.fixes.trial import BEGAN_FILE
from stallwise.trials.standalone.sign_test import Gain
from stallwise.trials.standalone.tolerances import Precision
from stallwise.trials.verdicts import LEAST_GAIN, Judgement, judge_gain

Switches = tuple[str, ...]

MOST_AT_ONCE = 10
CORES_FOR_A_COMPILE = 4
HANG_S = 5.0  # a run that meets its deadline after so long a silence did not merely run out of time
TWIN_ROUNDS = 10  # the second baseline is timed where the budget holds so many rounds
_STEPS: dict[StepEnd, str] = {
    "update": "A step ends with the optimiser's update",
    "backward": "A step ends with the backward pass",
    "token": "A step is a token of generate",
    "call": "A step lasts from one call of the model to the next",
}
_IN_TURNS = "The runs took turns of a few steady steps each, with all others stopped."
_TOO_FEW = "Too few of its steps were timed. Give the program more steps, or raise timeout_s."
_ALONE = "Each run was timed alone, over its steady steps."


class Search:
    def __init__(
        self, conductor: Conductor, facts: Facts, timeout_s: float, ends_badly: bool, publish: Callable[[Results], None]
    ) -> None:
        """`ends_badly` is for a program that fails after its last step, as it may where its checkpoint is missing."""
        self._conductor, self._facts, self._timeout_s, self._ends_badly = conductor, facts, timeout_s, ends_badly
        self._publish = publish
        self.results = Results(timed_by="step" if facts.gpu else "host", gpu=facts.gpu)
        self._room = 1 if facts.ranks else min(facts.room, MOST_AT_ONCE)  # jobs would meet on one port
        self._baselines: list[Run] = []  # the first is the reference
        self._twin: Run | None = None
        self._twin_gap = 0.0  # the log ratio between two runs of the same code
        self._disturbed: dict[Precision, Sketches | None] = {}
        self._candidates = 1

    def _doing(self, what: str) -> str:
        return what + (f". So far: {self.results.tally}" if self.results.judged else "")

    def _failure(self, run: Run) -> str | None:
        is_timed = len(timing.turns(run)) > 1
        if run.timed_out and (run.silent_s > HANG_S or not is_timed):
            when = "in its timed steps" if run.reports else "before its steady steps"
            return f"It hung, or was too slow, {when}: its {self._timeout_s:g} s were up (timeout_s)."
        if run.code and not (self._ends_badly and is_timed):
            return f"It {how_it_ended(run.code)}. {first_error(run.output, run.code)}"
        return None if run.reports else "It ended before its steps were steady. Give the program more steps."

    def _was_crowded(self, run: Run) -> bool:
        """Before its first step a switch does next to nothing, so a run that fails there has met another."""
        if not run.code:
            return False
        is_early = not (run.folder / BEGAN_FILE).exists()
        return is_early or run.code == -signal.SIGKILL or bool(OUT_OF_MEMORY.search(first_error(run.output, run.code)))

    def _perform(self, runs: list[Run], impatient: bool = False) -> None:
        facts, sets = self._facts, [run.switches for run in runs if run.switches]
        warm_steps = pacing.COMPILING_WARM_STEPS if any(map(compiles, sets)) else pacing.WARM_STEPS
        warm_steps = min(warm_steps, max(int(min(pacing.steps_available(facts), 100)) // 4, pacing.WARM_STEPS))
        plain = pacing.turn_of(facts, (), warm_steps)
        round_s = len(runs) * (plain.lead_in + plain.steps) * facts.step_s
        searches = any(CudnnBenchmark.name in each for each in sets) or CudnnBenchmark(facts).is_on()
        for run in runs:
            run.warms_alone = searches and facts.convolutions and len(runs) > 1 and not compiles(run.switches)
            if run.switches or run is runs[0] or round_s * TWIN_ROUNDS <= pacing.BUDGET_S or not sets:
                run.turn, run.warm_steps = pacing.turn_of(facts, run.switches, warm_steps), warm_steps
        rounds = Rounds(pacing.LEAST_ROUNDS, pacing.most_rounds(facts, plain, warm_steps), pacing.BUDGET_S)
        doing = f"Trying {', '.join(map(JOINER.join, sets))}" if sets else "Timing the unchanged program"
        self._conductor.perform(runs, facts, self._doing(doing), rounds, impatient)

    def _learns_of_its_end(self, baseline: Run) -> bool:
        """The program is shorter than the first recording could tell."""
        rounds, turn = len(timing.turns(baseline)), baseline.turn
        if (
            self._facts.ended
            or baseline.code is None
            or rounds >= pacing.LEAST_ROUNDS
            or not (turn and baseline.reports)
        ):
            return False
        settled = turn.settle if len(baseline.reports) > 1 else 0
        steps = baseline.warm_steps + settled + rounds * (turn.lead_in + turn.steps)
        self._facts = replace(self._facts, ended=True, steps=max(steps, self._facts.steps))
        return True

    def _wave(self, runs: list[Run], impatient: bool) -> Run | None:
        """Runs them beside a baseline, which it returns. None if they have to be run again."""
        baseline = Run(is_reference=not self._baselines)
        self._perform([baseline, *runs], impatient)
        if self._learns_of_its_end(baseline):
            return None
        if not timing.mean_step_us(baseline) and (failure := self._failure(baseline) or "No step of it was timed."):
            if not runs or baseline.timed_out:
                raise CaptureError(f"The unchanged program could not be timed. {failure}")
            self._room = 1
            return None
        self._baselines.append(baseline)
        return baseline

    def _take_twin(self, twin: Run, baseline: Run | None) -> None:
        self._twin = twin
        if timing.mean_step_us(twin):
            self._baselines.append(twin)
            if baseline and (timed := timing.in_turns([baseline], twin, 1)):
                self._twin_gap = abs(math.log(timed.gain.speedup))

    def _try_alone(self, switches: Switches) -> None:
        while not self._baselines:
            self._wave([], impatient=False)
        if not self._twin:
            self._perform([twin := Run()])
            self._take_twin(twin, None)
        self._perform([run := Run(switches)])
        self._judge(run, [])
        self._update()

    def _try(self, sets: Sequence[Switches], impatient: bool = True) -> None:
        waiting = [each for each in dict.fromkeys(sets) if each not in self.results.judged]
        while waiting:
            if self._room < 2:
                self._try_alone(waiting.pop(0))
                continue
            twins = [] if self._twin else [Run()]
            runs = [Run(each) for each in waiting[: self._room - 1 - len(twins)]]
            if not (baseline := self._wave([*twins, *runs], impatient and not any(map(compiles, waiting)))):
                continue
            del waiting[: len(runs)]
            if twins and twins[0].reports:
                self._take_twin(twins[0], baseline)
            elif twins:
                self._room, waiting = 1, [*(run.switches for run in runs), *waiting]
                continue
            beside = [each for each in self._baselines if each is baseline or each in twins]
            late, crowded = [run for run in runs if run.late], list(filter(self._was_crowded, runs))
            for run in runs:
                if run not in late + crowded:
                    self._judge(run, beside)
                    self._update()
            for run in crowded:
                self._try_alone(run.switches)
            self._try([run.switches for run in late], impatient=False)

    def _disturb(self, precision: Precision) -> Sketches | None:
        if precision not in self._disturbed:
            run = Run(noise=precision.epsilon)
            self._conductor.perform([run], self._facts, self._doing("Testing how sensitive the model is to rounding"))
            self._disturbed[precision] = read_sketches(run.folder)
        return self._disturbed[precision]

    def _check(self, run: Run) -> Check:
        reference, got = read_sketches(self._baselines[0].folder), read_sketches(run.folder)
        twin = read_sketches(self._twin.folder) if self._twin else None
        if (why := why_unchecked(reference, twin, precision_of(self._facts, ()))) or not (reference and got):
            return Check(False, remark=why)
        precision = precision_of(self._facts, run.switches)
        return check(reference, got, precision, changes_precision(run.switches), lambda: self._disturb(precision))

    def _edit(self, run: Run) -> str | None:
        if len(run.switches) > 1:
            return None
        site, text = SWITCHES[run.switches[0]](self._facts).edit()
        remarks = dict.fromkeys(remark for each in run.reports for remark in each.get("remarks", ()))
        return " ".join([f"{site}: {text}" if site else text[0].upper() + text[1:], *remarks])

    def _doubt(self, run: Run, beside: list[Run], gain: Gain) -> str | None:
        watched = (beside or [run])[0].reports[-1]
        self.results.notes += watched.get("notes", [])
        least = math.log1p(LEAST_GAIN["step"])
        doubt: str | None = watched.get("doubt")
        if not doubt and least < abs(math.log(gain.speedup)) < self._twin_gap + least:
            return f"Two runs of the unchanged program differ by {math.expm1(self._twin_gap):.1%} too."
        return doubt

    def _judge(self, run: Run, beside: list[Run]) -> None:
        facts, found, candidates = self._facts, Check(False), self._candidates
        timed = (
            timing.in_turns(beside, run, candidates)
            if beside
            else timing.alone(self._baselines, run, facts, candidates)
        )
        if failure := self._failure(run):
            judgement = Judgement("failed", failure)
        elif (found := self._check(run)).wrong:
            judgement = Judgement("wrong", found.wrong)
        elif not timed:
            judgement = Judgement("undecided", _TOO_FEW)
        else:
            doubt = found.doubt or self._doubt(run, beside, timed.gain)
            judgement = judge_gain(timed.gain, "step" if facts.gpu and not facts.launch_bound else "host", doubt)
        verdict, reason, gain = judgement
        if gain and gain.few_rounds:
            self.results.notes.append("Few turns were timed, so speedup_range is their range widened.")
        twice = facts.random and compiles(run.switches)
        own_s, usual_s = (timing.start_up_s(each, twice) for each in (run, (beside or self._baselines)[0]))
        self.results.judged[run.switches] = FixResult(
            switch=JOINER.join(run.switches),
            verdict=verdict,
            reason=" ".join(filter(None, [reason, found.remark])) or None,
            checked=found.checked,
            step_us=timed.step_us if gain and timed else None,
            speedup=gain and gain.speedup,
            speedup_range=gain and [gain.low, gain.high],
            error=found.error,
            setup_s=None if own_s is None or usual_s is None or failure else round(max(own_s - usual_s, 0), 1),
            peak_bytes=None if failure else _peak_bytes(run),
            changes_precision=changes_precision(run.switches),
            edit=self._edit(run),
        )

    def _update(self) -> None:
        results, facts = self.results, self._facts
        assert facts.step_end
        if first := self._baselines[:1] + [each for each in self._baselines if each is self._twin]:
            results.baseline_us = fmean(filter(None, map(timing.mean_step_us, first)))
            results.baseline_peak_bytes = _peak_bytes(first[0])
        site = f", at {facts.step_site}" if facts.step_site else ""
        results.method = f"{_STEPS[facts.step_end]}{site}. {_IN_TURNS if self._room > 1 else _ALONE}"
        results.pending = [name for name in results.pending if (name,) not in results.judged]
        self._publish(results)

    def _winners(self) -> list[str]:
        """With those whose small gain had too few turns for a verdict."""
        singles = (each for each in self.results.ranked if JOINER not in each.switch and each.speedup_range)
        return [
            each.switch
            for each in singles
            if each.verdict == "faster" or (each.checked and min(each.speedup_range or ()) > 1 + LEAST_GAIN["step"] / 2)
        ]

    def run(self, asked: Sequence[str] | None) -> Results:
        chosen, self.results.not_tried = choose(self._facts, asked)
        self.results.pending, self._candidates = chosen, max(len(chosen), 1)
        self.results.not_asked_for = [name for name in choose(self._facts, None)[0] if name not in chosen]
        if not chosen:
            self.results.baseline_us = 1e6 * self._facts.step_s
        self._update()
        self._try([(name,) for name in chosen if not compiles([name])])
        slow, quick = [name for name in chosen if compiles([name])], self._winners()
        sets = [*((name,) for name in slow), *combinations(quick)]
        # Where the machine can, the likeliest combination compiles at the same time as its single switch.
        early = [each for each in combinations([*quick, *slow])[:1] if each not in sets]
        has_room = len(sets) + len(early) < self._room and CORES_FOR_A_COMPILE * (len(slow) + 1) <= self._facts.cores
        self._try(sets + (early if has_room else []))
        for each in early:
            if any(self.results.judged[name,].verdict in ("wrong", "failed") for name in each):
                self.results.judged.pop(each, None)
        self._try(combinations(self._winners()))
        return self.results


def _peak_bytes(run: Run) -> int | None:
    return next((each["peak_bytes"] for each in reversed(run.reports) if "peak_bytes" in each), None)

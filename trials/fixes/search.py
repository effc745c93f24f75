"""The order of the work: the quick switches, those that compile, and the winners together."""

import signal
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from stallwise.profiles.failed_runs import first_error
from stallwise.schemas.errors import CaptureError
from stallwise.trials.fixes import pacing, timing
from stallwise.trials.fixes.agreement import Sketches, precision_of, read_sketches
from stallwise.trials.fixes.choice import choose, combinations, compiles
from stallwise.trials.fixes.judging import Judge, peak_bytes
from stallwise.trials.fixes.recording import Recorded
from stallwise.trials.fixes.results import JOINER, Results
from stallwise.trials.fixes.waves import Conductor, Rounds, Run
from stallwise.trials.standalone.arrays import OUT_OF_MEMORY
from stallwise.trials.standalone.fixes.facts import StepEnd
from stallwise.trials.standalone.fixes.trial import BEGAN_FILE
from stallwise.trials.standalone.tolerances import Precision

Switches = tuple[str, ...]

MOST_AT_ONCE = 10
CORES_FOR_A_COMPILE = 4
TWIN_ROUNDS = 10  # the second baseline is timed where the budget holds so many rounds
PROMISING = 1.08  # a gain of this size that is still undecided gets a second run
_STEPS: dict[StepEnd | None, str] = {
    "update": "A step ends with the optimiser's update",
    "backward": "A step ends with the backward pass",
    "token": "A step is a token of generate",
    "call": "A step lasts from one call of the model to the next",
}
_LATER_CALLS = "Its first call is left out. "
_FIRST_CALL = "Its first call was timed; later calls can be quicker and gain less. "
_IN_TURNS = "The runs took turns of a few steady steps each, with all others stopped."
_ALONE = "Each run was timed alone, over its steady steps."


def _was_crowded(run: Run) -> bool:
    """Before its first step a switch does next to nothing, so a run that fails there has met another."""
    if not run.code:
        return False
    is_early = not (run.folder / BEGAN_FILE).exists()
    return is_early or run.code == -signal.SIGKILL or bool(OUT_OF_MEMORY.search(first_error(run.output, run.code)))


class Search:
    def __init__(
        self, conductor: Conductor, recorded: Recorded, timeout_s: float, publish: Callable[[Results], None]
    ) -> None:
        self._conductor, self._facts, self._publish = conductor, (facts := recorded.facts), publish
        self.results = Results(timed_by="step" if facts.gpu else "host", gpu=facts.gpu)
        if recorded.failure:
            self.results.notes.append(f"After {facts.steps} steps, and with no checkpoint saved: {recorded.failure}")
        self._judge = Judge(facts, timeout_s, bool(recorded.failure), self.results.notes)
        self._room = 1 if facts.ranks else min(facts.room, MOST_AT_ONCE)  # jobs would meet on one port
        self._disturbed: dict[Precision, Sketches | None] = {}

    def _doing(self, what: str) -> str:
        return what + (f". So far: {self.results.tally}" if self.results.judged else "")

    def _perform(self, runs: list[Run], impatient: bool = False) -> None:
        facts, sets = self._facts, [run.switches for run in runs if run.switches]
        warm_steps = pacing.warm_steps(facts, any(map(compiles, sets)))
        plain = pacing.turn_of(facts, (), warm_steps)
        round_s = len(runs) * (plain.lead_in + plain.steps) * facts.step_s
        for run in runs:
            if run.switches or run is runs[0] or round_s * TWIN_ROUNDS <= pacing.BUDGET_S or not sets:
                run.turn, run.warm_steps = pacing.turn_of(facts, run.switches, warm_steps), warm_steps
        rounds = Rounds(pacing.LEAST_ROUNDS, pacing.most_rounds(facts, plain, warm_steps), pacing.BUDGET_S)
        doing = f"Trying {', '.join(map(JOINER.join, sets))}" if sets else "Timing the unchanged program"
        self._conductor.perform(runs, facts, self._doing(doing), rounds, impatient)

    def _learns_of_its_end(self, baseline: Run) -> bool:
        """The program is shorter than the first recording could tell."""
        rounds, turn = len(timing.turns(baseline)), baseline.turn
        ended_early = baseline.code is not None and baseline.reports and rounds < pacing.LEAST_ROUNDS
        if self._facts.ended or not ended_early or not turn:
            return False
        settled = turn.settle if len(baseline.reports) > 1 else 0
        steps = baseline.warm_steps + settled + rounds * (turn.lead_in + turn.steps)
        self._facts = replace(self._facts, ended=True, steps=max(steps, self._facts.steps))
        return True

    def _wave(self, runs: list[Run], impatient: bool) -> Run | None:
        """Runs them beside a baseline, which it returns. None if they have to be run again."""
        baseline = Run(is_reference=not self._judge.baselines)
        self._perform([baseline, *runs], impatient)
        if self._learns_of_its_end(baseline):
            return None
        if not timing.mean_step_us(baseline):
            if not runs or baseline.timed_out:
                why = self._judge.failure(baseline) or "Give it more steps."
                raise CaptureError(f"The unchanged program could not be timed. {why}")
            self._room = 1
            return None
        self._judge.baselines.append(baseline)
        return baseline

    def _disturb(self, others: list[Run], precision: Precision) -> Sketches | None:
        """A model that is sensitive for one run will be so for the others of its wave."""
        if precision not in self._disturbed:
            wanted = dict.fromkeys([precision, *(precision_of(self._facts, run.switches) for run in others)])
            runs = {each: Run(noise=each.epsilon) for each in wanted if each not in self._disturbed}
            doing = self._doing("Testing how sensitive the model is to rounding")
            self._conductor.perform(list(runs.values()), self._facts, doing)
            self._disturbed |= {each: read_sketches(run.folder) for each, run in runs.items()}
        return self._disturbed[precision]

    def _conclude(self, runs: list[Run], beside: list[Run]) -> None:
        results, judge, site = self.results, self._judge, self._facts.step_site
        results.baseline_us, results.baseline_peak_bytes = judge.baseline_us, peak_bytes(judge.baselines[0])
        results.method = f"{_STEPS[self._facts.step_end]}{f', at {site}' if site else ''}. "
        if self._facts.step_end == "token":
            results.method += _LATER_CALLS if self._facts.first_tokens else _FIRST_CALL
        results.method += _IN_TURNS if self._room > 1 else _ALONE
        for run in runs:
            results.judged[run.switches] = judge.result(run, beside, partial(self._disturb, runs))
            self._publish(results)

    def _try_alone(self, switches: Switches) -> None:
        while not self._judge.baselines:
            self._wave([], impatient=False)
        if not self._judge.twin:
            self._perform([twin := Run()])
            self._judge.take_twin(twin, None)
        self._perform([run := Run(switches)])
        self._conclude([run], [])

    def _try(self, sets: Sequence[Switches], impatient: bool = True) -> None:
        waiting = list(dict.fromkeys(sets))
        while waiting:
            if self._room < 2:
                self._try_alone(waiting.pop(0))
                continue
            twins = [] if self._judge.twin else [Run()]
            runs = [Run(each) for each in waiting[: self._room - 1 - len(twins)]]
            if not (baseline := self._wave([*twins, *runs], impatient and not any(map(compiles, waiting)))):
                continue
            if twins and not twins[0].reports:
                self._room = 1
                continue
            del waiting[: len(runs)]
            for twin in twins:
                self._judge.take_twin(twin, baseline)
            late, crowded = [run for run in runs if run.late], list(filter(_was_crowded, runs))
            beside = [each for each in self._judge.baselines if each in (baseline, *twins)]
            self._conclude([run for run in runs if run not in late + crowded], beside)
            for run in crowded:
                self._try_alone(run.switches)
            for run in late:
                self._try([run.switches], impatient=False)

    def _singles(self, verdict: str) -> list[str]:
        return [each.switch for each in self.results.ranked if each.verdict == verdict and JOINER not in each.switch]

    def _promising(self) -> list[Switches]:
        judged = self.results.judged
        undecided = [(name,) for name in self._singles("undecided") if self._room > 1]
        return [each for each in undecided if (judged[each].speedup or 0) > PROMISING and judged[each].checked]

    def _untried(self, sets: list[Switches]) -> list[Switches]:
        return [each for each in sets if each not in self.results.judged]

    def run(self, asked: Sequence[str] | None) -> None:
        results, facts = self.results, self._facts
        results.chosen, results.not_tried = choose(facts, asked)
        results.not_asked_for = [name for name in choose(facts, None)[0] if name not in results.chosen]
        results.baseline_us = 1e6 * facts.step_s
        self._try([(name,) for name in results.chosen if not compiles([name])])
        again = self._promising()
        slow = [name for name in results.chosen if compiles([name])]
        quick = self._singles("faster") + [name for (name,) in again]
        sets = [*((name,) for name in slow), *again, *combinations(quick)]
        # Where the machine can, the likeliest combination compiles at the same time as its single switch.
        early = [each for each in combinations([*quick, *slow])[:1] if each not in sets]
        has_room = len(sets) + len(early) < self._room and CORES_FOR_A_COMPILE * (len(slow) + 1) <= facts.cores
        self._try(sets + (early if has_room else []))
        for each in early:
            if any(results.judged[name,].verdict in ("wrong", "failed") for name in each):
                results.judged.pop(each, None)
        again = [each for each in self._promising() if each not in again]
        winners = self._singles("faster") + [name for (name,) in again]
        self._try([*again, *self._untried(combinations(winners))])

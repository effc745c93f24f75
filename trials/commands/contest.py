"""Commands against a baseline: checked on every run, and timed in rounds by their steady step or their whole run."""

import shlex
import time
from contextlib import suppress
from dataclasses import dataclass, field

from stallwise.analysis.timeline.scope import Scope, scope_of
from stallwise.backends.registry import COLLECTORS
from stallwise.profiles.merge import read_profile
from stallwise.schemas.benchmark import TimedBy, Tolerance, Trial, Trials
from stallwise.schemas.capture import Gpu
from stallwise.schemas.errors import CaptureError, InputError, StallwiseError
from stallwise.schemas.units import shorten
from stallwise.trials.commands.expected import LEAST_RUNS, Expected, Outcome
from stallwise.trials.commands.outputs import bytes_of
from stallwise.trials.commands.rounds import Round, counted, enter_times, outside_the_steps
from stallwise.trials.commands.runner import STDOUT, CommandFailed, Run, Runner
from stallwise.trials.commands.steps import Paired, paired_steps, step_us_of
from stallwise.trials.standalone.sign_test import ROUNDS_TO_MEET_BOTH_SPEEDS
from stallwise.trials.verdicts import LEAST_GAIN, judge

MIN_ROUNDS = 3  # before giving up
MAX_ROUNDS = 60
SHARPEN_S = 10.0  # until then, a clear verdict is still timed on for an interval with a stated confidence
BUDGET_S = 60.0  # after that, no further round starts
PROMISING_BUDGET_S = 600.0  # unless all rounds so far show a gap the same way, which a few more would decide
# Further runs of the baseline before a difference is held against a candidate: so many in all, as time allows.
CONFIRMING_RUNS, CONFIRMING_S = 8, 10.0
LEAST_NOISY_RUNS, NOISY_CONFIRMING_S = 4, 60.0
SLIGHT_REPEATS = 2
NAME_BYTES = 80
_METHODS: dict[TimedBy, str] = {
    "step": "The mean steady step of each run's timeline, in rounds of alternating order.",
    "run": "The elapsed time of the whole run, start-up included, in rounds of alternating order.",
}
_WITH_PHASES = " It includes its share of the other phases with steps, such as evaluation."


@dataclass
class _Candidate:
    argv: list[str]
    trial: Trial = field(default_factory=Trial)
    timed_by: TimedBy = "run"
    rounds: list[Round] = field(default_factory=list)

    @property
    def name(self) -> str:
        return shorten(shlex.join(self.argv), NAME_BYTES)


@dataclass
class _Measured:
    run: Run
    scope: Scope | None
    recorded: bool  # which slows the whole run


class _Contest:
    def __init__(
        self, baseline: list[str], output: str | None, tolerance: Tolerance, gpu: Gpu | None, runner: Runner
    ) -> None:
        self.baseline, self.output, self.gpu, self.runner = baseline, output, gpu, runner
        self.notes: list[str] = []
        self.expected = Expected(tolerance)
        self._confirming_s = 0.0
        self._runs = 0

    def _execute(self, argv: list[str], name: str, timed_by: TimedBy) -> _Measured:
        self._runs += 1
        self.runner.host.progress(f"Run {self._runs}: {name}")
        if timed_by == "step" and self.gpu:
            overruns = (host := self.runner.host).overruns
            with suppress(StallwiseError):  # the plain run shows whether the command is at fault
                run = self.runner.record(argv, COLLECTORS[self.gpu.vendor])
                return _Measured(run, scope_of(read_profile(run.timeline)) if run.timeline else None, True)
            if argv is not self.baseline and host.overruns > overruns and host.timed_out:
                raise CommandFailed(f"It had not ended after {host.timeout_s:g} s (timeout_s).")
            host.progress(f"Running {name} without a timeline")
        return _Measured(self.runner.run(argv), None, False)

    def _written(self, run: Run) -> bytes:
        if not run.output:
            raise InputError(f"It did not write {shorten(self.output or '', NAME_BYTES)} (relative to `cwd`).")
        return bytes_of(run.output)

    def run_baseline(self, timed_by: TimedBy) -> _Measured:
        try:
            measured = self._execute(self.baseline, "the baseline", timed_by)
        except CommandFailed as error:
            is_file = self.output not in (None, STDOUT)
            hint = " `output` is set aside during each run, so it cannot be an input." if is_file else ""
            raise CaptureError(f"The baseline failed; check that it runs by itself.{hint} {error}") from None
        try:
            if self.output:
                self.expected.add(self._written(measured.run))
        except InputError as error:
            raise InputError(f"The baseline's `output` cannot be compared. {error}") from None
        return measured

    def _knows_the_baseline(self) -> bool:
        runs, spent_s = len(self.expected), self._confirming_s
        if self.expected.is_full or runs < LEAST_RUNS or not self.expected.is_steady:
            return runs >= LEAST_RUNS
        if self.expected.is_noisy:
            return runs >= LEAST_NOISY_RUNS and spent_s > NOISY_CONFIRMING_S
        return runs >= CONFIRMING_RUNS or spent_s > CONFIRMING_S

    def _outcome(self, run: Run) -> Outcome:
        """What a few runs of the baseline agree on may still be chance."""
        try:
            outcome = self.expected.compare(data := self._written(run))
        except InputError as error:
            return Outcome(None, str(error), wrong=True)
        while (outcome.reason or not self.expected.is_steady) and not self._knows_the_baseline():
            started = time.monotonic()
            self.run_baseline("run")
            self._confirming_s += time.monotonic() - started
            outcome = self.expected.compare(data)
        return outcome

    def _again(self, candidate: _Candidate) -> Outcome:
        return self._outcome(self._execute(candidate.argv, candidate.name, "run").run)

    def _check(self, candidate: _Candidate, run: Run) -> None:
        trial, outcome = candidate.trial, self._outcome(run)
        if outcome.longer and not trial.checked:  # only a first run compiles, or builds a cache
            outcome = self._again(candidate)
        for _ in range(SLIGHT_REPEATS):
            if outcome.slight and not self._again(candidate).wrong:
                why = f"{outcome.reason} Another run matched, so that may be rare noise, or a race."
                outcome = Outcome(outcome.max_error, why)
        trial.checked = True
        trial.max_error = None if outcome.max_error is None else max(outcome.max_error, trial.max_error or 0)
        if outcome.wrong:
            trial.failure, trial.reason = "wrong", outcome.reason
        else:
            trial.unchecked = trial.unchecked or outcome.reason

    def run_candidate(self, candidate: _Candidate, timed_by: TimedBy) -> _Measured | None:
        try:
            measured = self._execute(candidate.argv, candidate.name, timed_by)
            if self.output:
                self._check(candidate, measured.run)
        except CommandFailed as error:
            candidate.trial.failure, candidate.trial.reason = "failed", str(error)
        return None if candidate.trial.failure else measured

    def first_round(self, candidates: list[_Candidate]) -> _Measured:
        """Chooses how each is timed."""
        old = self.run_baseline("step")
        if self.gpu and not step_us_of(old.scope):
            why = "shows no steady step" if old.scope else "could not be recorded (analyze_timeline says why)"
            self.notes.append(f"The baseline's timeline {why}, so whole runs were timed, start-up included.")
        for candidate in candidates:
            if not (new := self.run_candidate(candidate, "step" if step_us_of(old.scope) else "run")):
                continue
            if step_us_of(old.scope):
                self._choose(candidate, paired_steps(old.scope, new.scope))
            if candidate.timed_by == "step" or not old.recorded:
                _add_round(candidate, old, new, is_first=True)
        return old

    def _choose(self, candidate: _Candidate, steps: Paired | None) -> None:
        if steps and steps.equally_many:
            candidate.timed_by = "step"
            return
        shown = f"{steps.new.count} steps, where the baseline has {steps.old.count}" if steps else "no steady step"
        self.notes.append(f"{candidate.name} has {shown}, so its whole run was timed. It may do other work.")
        if (not steps or steps.new.count < steps.old.count) and not self._is_checked(candidate):
            remedy = "" if self.output else " Pass `output`."
            candidate.trial.doubt = f"It has {shown}, and nothing shows that it does the same work.{remedy}"

    def _is_checked(self, candidate: _Candidate) -> bool:
        return candidate.trial.checked and not (candidate.trial.unchecked or self.expected.unchecked)

    def time_rounds(self, candidates: list[_Candidate], timed_by: TimedBy, started: float) -> None:
        """The baseline runs in the middle of each round, and the order turns round every time."""
        active = [each for each in candidates if each.timed_by == timed_by and not each.trial.failure]
        for number in range(MAX_ROUNDS):
            if not active:
                return
            half = len(active) // 2
            before, after = (active[:half], active[half:]) if number % 2 else (active[half:], active[:half])
            measured = [self.run_candidate(each, timed_by) for each in before]
            old = self.run_baseline(timed_by)
            measured += [self.run_candidate(each, timed_by) for each in after]
            for candidate, new in zip(before + after, measured, strict=True):
                if new:
                    _add_round(candidate, old, new)
            spent_s = time.monotonic() - started
            active = [each for each in active if not _is_settled(each, len(candidates), number + 1, spent_s)]

    def conclude(self, candidate: _Candidate, candidates: int) -> None:
        trial = candidate.trial
        if trial.checked and not trial.failure:
            trial.unchecked = self.expected.unchecked or trial.unchecked
            trial.checked = not trial.unchecked
        doubt, remark = outside_the_steps(counted(candidate.rounds), judge(trial, "step", candidates).verdict)
        trial.doubt = trial.doubt or doubt
        self.notes += [f"{candidate.name}: {remark}"] if remark else []


def _add_round(candidate: _Candidate, old: _Measured, new: _Measured, is_first: bool = False) -> None:
    steps = None
    if candidate.timed_by == "step" and not ((steps := paired_steps(old.scope, new.scope)) and steps.equally_many):
        candidate.trial.doubt = "The steps of the two commands did not correspond in every run. Mark them with NVTX."
        return
    runs_us, cpu_us = (old.run.elapsed_us, new.run.elapsed_us), (old.run.cpu_us, new.run.cpu_us)
    candidate.rounds.append(Round(runs_us, cpu_us, steps, is_first))
    enter_times(candidate.trial, counted(candidate.rounds))


def _is_settled(candidate: _Candidate, candidates: int, later_rounds: int, spent_s: float) -> bool:
    trial = candidate.trial
    verdict, _, gain = judge(trial, candidate.timed_by, candidates)
    if trial.failure or not gain:
        return bool(trial.failure) or later_rounds >= MIN_ROUNDS
    if trial.doubt:
        return True
    if verdict != "undecided":
        return not gain.few_rounds or spent_s > SHARPEN_S
    least = 1 + LEAST_GAIN[candidate.timed_by]
    ratios = [old / new for old, new in zip(trial.baseline_times_us, trial.times_us, strict=True)]
    promising = gain.rounds <= ROUNDS_TO_MEET_BOTH_SPEEDS and (min(ratios) > least or max(ratios) < 1 / least)
    return gain.rounds >= MIN_ROUNDS and spent_s > (PROMISING_BUDGET_S if promising else BUDGET_S)


def run_commands(
    baseline: list[str],
    commands: list[list[str]],
    output: str | None,
    tolerance: Tolerance,
    gpu: Gpu | None,
    runner: Runner,
) -> Trials:
    contest, started = _Contest(baseline, output or None, tolerance, gpu, runner), time.monotonic()
    candidates = [_Candidate(argv) for argv in commands]
    first = contest.first_round(candidates)
    timed = {each.timed_by for each in candidates if not each.trial.failure}
    for way in ("step", "run"):
        if way in timed:
            contest.time_rounds(candidates, way, started)
            started = time.monotonic()
    step_us = step_us_of(first.scope)
    timed_by: TimedBy = "step" if step_us and timed != {"run"} else "run"
    for candidate in candidates:
        contest.conclude(candidate, len(candidates))
        if candidate.timed_by != timed_by and not candidate.trial.failure:
            candidate.trial.timed_by = candidate.timed_by
    rounds = [one for each in candidates if each.timed_by == timed_by for one in counted(each.rounds)]
    steps = [each.steps.old for each in rounds if each.steps]
    alone_us = step_us if step_us and timed_by == "step" else first.run.elapsed_us
    return Trials(
        timed_by=timed_by,
        method=_METHODS[timed_by] + (_WITH_PHASES if any(each.phases > 1 for each in steps) else ""),
        gpu=gpu.name if gpu else None,
        baseline_times_us=[each.times_us[0] for each in rounds] or [alone_us],
        baseline_launches=steps[0].launches if steps else None,
        baseline_kernels=steps[0].kernels if steps else [],
        candidates=[candidate.trial for candidate in candidates],
        notes=(contest.expected.notes if output else []) + contest.notes,
    )

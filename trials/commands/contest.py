"""Commands against a baseline: checked on every run, and timed in rounds by their steady step or their whole run."""

import shlex
import time
from contextlib import suppress
from dataclasses import dataclass, field
from statistics import median

import numpy as np

from stallwise.analysis.timeline.scope import Scope, scope_of
from stallwise.backends.registry import COLLECTORS
from stallwise.profiles.merge import read_profile
from stallwise.schemas.benchmark import TimedBy, Tolerance, Trial, Trials
from stallwise.schemas.capture import Gpu
from stallwise.schemas.errors import CaptureError, InputError, StallwiseError
from stallwise.schemas.units import format_duration, shorten
from stallwise.trials.commands.printed_numbers import Comparison, Numbers, compare, numbers_in, read_output
from stallwise.trials.commands.runner import STDOUT, CommandFailed, Run, Runner
from stallwise.trials.commands.steps import Steps, equally_many, moved_share, paired_steps, steps_of
from stallwise.trials.verdicts import judge

MIN_ROUNDS = 3
MAX_ROUNDS = 60
SHARPEN_S = 10.0  # until then, a clear verdict is still timed on for an interval with a stated confidence
BUDGET_S = 60.0  # after that, no further round starts
NOTABLE_MOVED_SHARE = 0.25
NAME_BYTES = 80
_METHODS: dict[TimedBy, str] = {
    "step": "The median steady step of each run's timeline, after a warm-up run, in rounds of alternating order.",
    "run": "The elapsed time of the whole run, start-up included, after a warm-up run, in rounds of alternating order.",
}


@dataclass
class _Candidate:
    argv: list[str]
    trial: Trial = field(default_factory=Trial)
    timed_by: TimedBy = "run"
    steps: list[tuple[Steps, Steps]] = field(default_factory=list)  # the baseline's and its own, by round
    runs_us: list[tuple[float, float]] = field(default_factory=list)  # likewise

    @property
    def name(self) -> str:
        return shorten(shlex.join(self.argv), NAME_BYTES)


@dataclass
class _Measured:
    elapsed_us: float
    scope: Scope | None = None


class _Contest:
    def __init__(
        self, baseline: list[str], output: str | None, tolerance: Tolerance, gpu: Gpu | None, runner: Runner
    ) -> None:
        self.baseline, self.output, self.tolerance, self.gpu, self.runner = baseline, output, tolerance, gpu, runner
        self.notes: list[str] = []
        self.baseline_us: dict[TimedBy, list[float]] = {"step": [], "run": []}
        self._expected: tuple[bytes, Numbers] | None = None

    def _execute(self, argv: list[str], name: str, timed_by: TimedBy) -> tuple[Run, Scope | None]:
        self.runner.host.progress(f"Running {name}")
        if timed_by == "step" and self.gpu:
            with suppress(StallwiseError):  # the plain run shows whether the command is at fault
                run = self.runner.record(argv, COLLECTORS[self.gpu.vendor])
                return run, scope_of(read_profile(run.timeline)) if run.timeline else None
            self.runner.host.progress(f"Running {name} without a timeline")
        return self.runner.run(argv), None

    def _compare(self, run: Run) -> Comparison:
        """The first run, which is the baseline's, sets what is expected."""
        if not run.output:
            raise InputError(f"It did not write {shorten(self.output or '', NAME_BYTES)} (relative to `cwd`).")
        data = read_output(run.output)
        if not self._expected:
            self._expected = data, numbers_in(data)
            if not (finite := np.isfinite(self._expected[1].values)).any():
                where = "what it prints (stderr does not count)" if self.output == STDOUT else "its file"
                raise InputError(f"There are no finite numbers in {where}. Have it write its results.")
            if not finite.all():
                self.notes.append("The baseline's output holds NaN or infinity; candidates must have the same there.")
            elif not self._expected[1].values.any():
                self.notes.append("The baseline's output is all zeros, which a command that does nothing matches too.")
        if data == self._expected[0]:
            return Comparison(0.0)
        return compare(self._expected[1], numbers_in(data), self.tolerance)

    def run_baseline(self, timed_by: TimedBy) -> _Measured:
        try:
            run, scope = self._execute(self.baseline, "the baseline", timed_by)
        except CommandFailed as error:
            hint = (
                ""
                if self.output in (None, STDOUT)
                else " `output` is set aside during each run, so it cannot be an input."
            )
            raise CaptureError(f"The baseline failed; check that it runs by itself.{hint} {error}") from None
        try:
            difference = self._compare(run).difference if self.output else None
        except InputError as error:
            raise InputError(f"The baseline's `output` cannot be compared. {error}") from None
        if difference:
            raise InputError(
                f"The baseline's own output varies from run to run, so it can check nothing. {difference} "
                "Print timings to stderr, fix the seed, name a file of results as `output`, or raise `rtol`."
            )
        return _Measured(run.elapsed_us, scope)

    def run_candidate(self, candidate: _Candidate, timed_by: TimedBy) -> _Measured | None:
        trial = candidate.trial
        try:
            run, scope = self._execute(candidate.argv, candidate.name, timed_by)
        except CommandFailed as error:
            trial.failure, trial.reason = "failed", str(error)
            return None
        if self.output:
            try:
                max_error, difference = self._compare(run)
            except InputError as error:
                max_error, difference = None, str(error)
            trial.checked = True
            trial.max_error = None if max_error is None else max(max_error, trial.max_error or 0)
            if difference:
                trial.failure, trial.reason = "wrong", difference
                return None
        return _Measured(run.elapsed_us, scope)

    def warm_up(self, candidates: list[_Candidate]) -> None:
        """Also chooses how each is timed. The baseline runs twice, so that no candidate is blamed if it varies."""
        self.run_baseline("run")
        second = self.run_baseline("step")
        if not (second.scope and steps_of(second.scope)):
            self.baseline_us["run"].append(second.elapsed_us)
            if self.gpu:
                why = "shows no steady step" if second.scope else "could not be recorded (analyze_timeline says why)"
                self.notes.append(f"The baseline's timeline {why}, so whole runs were timed, start-up included.")
            for candidate in candidates:
                self.run_candidate(candidate, "run")
            return
        for candidate in candidates:
            if self.run_candidate(candidate, "run") and (measured := self.run_candidate(candidate, "step")):
                self._choose(candidate, paired_steps(second.scope, measured.scope))
        if not any(candidate.timed_by == "run" and not candidate.trial.failure for candidate in candidates):
            self.baseline_us["step"].append(second.scope.step_us or 0)

    def _choose(self, candidate: _Candidate, steps: tuple[Steps, Steps] | None) -> None:
        if steps and equally_many(*steps):
            candidate.timed_by = "step"
            return
        shown = f"{steps[1].count} steps, where the baseline has {steps[0].count}" if steps else "no steady step"
        self.notes.append(f"{candidate.name} has {shown}, so its whole run was timed. It may do other work.")
        if not self.output and (not steps or steps[1].count < steps[0].count):
            candidate.trial.doubt = f"It has {shown}, and nothing shows that it does the same work. Pass `output`."

    def _add_round(self, candidate: _Candidate, old: _Measured, new: _Measured) -> None:
        trial, times_us = candidate.trial, (old.elapsed_us, new.elapsed_us)
        candidate.runs_us.append(times_us)
        if candidate.timed_by == "step":
            if not (steps := paired_steps(old.scope, new.scope)) or not equally_many(*steps):
                trial.doubt = "The steps of the two commands did not correspond in every run. Mark them with NVTX."
                return
            candidate.steps.append(steps)
            trial.launches, trial.kernels = steps[1].launches, steps[1].kernels
            times_us = steps[0].step_us, steps[1].step_us
        trial.baseline_times_us.append(times_us[0])
        trial.times_us.append(times_us[1])

    def time_rounds(self, candidates: list[_Candidate], timed_by: TimedBy) -> None:
        """The baseline runs in the middle of each round, and the order turns round every time."""
        started = time.monotonic()
        active = [each for each in candidates if each.timed_by == timed_by and not each.trial.failure]
        for number in range(1, MAX_ROUNDS + 1):
            if not active:
                return
            half = len(active) // 2
            before, after = (active[:half], active[half:]) if number % 2 else (active[half:], active[:half])
            measured = [self.run_candidate(each, timed_by) for each in before]
            old = self.run_baseline(timed_by)
            measured += [self.run_candidate(each, timed_by) for each in after]
            if time_us := old.elapsed_us if timed_by == "run" else old.scope and old.scope.step_us:
                self.baseline_us[timed_by].append(time_us)
            for candidate, new in zip(before + after, measured, strict=True):
                if new:
                    self._add_round(candidate, old, new)
            active = [each for each in active if not each.trial.failure]
            if number >= MIN_ROUNDS:
                spent_s = time.monotonic() - started
                active = [each for each in active if not _is_settled(each, len(candidates), spent_s)]

    def look_outside_steps(self, candidate: _Candidate, candidates: int) -> None:
        """A step also gets shorter when its work moves elsewhere."""
        if not candidate.steps or judge(candidate.trial, "step", candidates).verdict != "faster":
            return
        share = median(moved_share(*steps) for steps in candidate.steps)
        moved = f"GPU work outside its typical step grew by {share:.0%} of what the steps saved"
        old_us, new_us = zip(*candidate.runs_us, strict=True)
        if share >= 1 - NOTABLE_MOVED_SHARE:
            candidate.trial.doubt = f"Its step is shorter, but {moved}. If that is one-time work, run more steps."
        elif share >= NOTABLE_MOVED_SHARE:
            self.notes.append(f"{candidate.name}: {moved}.")
        elif min(new_us) > max(old_us):
            times = f"{format_duration(median(new_us))} against {format_duration(median(old_us))}"
            self.notes.append(f"{candidate.name}: its step is shorter, but its whole run is longer, {times}.")


def _is_settled(candidate: _Candidate, candidates: int, spent_s: float) -> bool:
    verdict, _, gain = judge(candidate.trial, candidate.timed_by, candidates)
    if candidate.trial.doubt or spent_s > BUDGET_S:
        return True
    return verdict != "undecided" and gain is not None and (not gain.few_rounds or spent_s > SHARPEN_S)


def run_commands(
    baseline: list[str],
    commands: list[list[str]],
    output: str | None,
    tolerance: Tolerance,
    gpu: Gpu | None,
    runner: Runner,
) -> Trials:
    contest = _Contest(baseline, output or None, tolerance, gpu, runner)
    candidates = [_Candidate(argv) for argv in commands]
    contest.warm_up(candidates)
    contest.time_rounds(candidates, "step")
    contest.time_rounds(candidates, "run")
    timed_by: TimedBy = "step" if contest.baseline_us["step"] else "run"
    for candidate in candidates:
        contest.look_outside_steps(candidate, len(candidates))
        if candidate.timed_by != timed_by and not candidate.trial.failure:
            candidate.trial.timed_by = candidate.timed_by
    steps = [old for candidate in candidates for old, _ in candidate.steps]
    return Trials(
        timed_by=timed_by,
        method=_METHODS[timed_by],
        gpu=gpu.name if gpu else None,
        baseline_times_us=[each.step_us for each in steps] or contest.baseline_us[timed_by],
        baseline_launches=steps[0].launches if steps else None,
        baseline_kernels=steps[0].kernels if steps else [],
        candidates=[candidate.trial for candidate in candidates],
        notes=contest.notes,
    )

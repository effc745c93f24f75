"""Switches that are environment variables, for a program whose steps only its timeline shows, as with JAX or CuPy."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from statistics import median

from stallwise.analysis.timeline.scope import Scope, scope_of
from stallwise.backends.registry import COLLECTORS
from stallwise.hosts.local import Host
from stallwise.profiles.merge import read_profile
from stallwise.schemas.benchmark import Tolerance, Trial, Trials
from stallwise.schemas.capture import CaptureRequest, Gpu
from stallwise.schemas.errors import CaptureError
from stallwise.schemas.fixes import FixResult
from stallwise.trials.commands.contest import run_commands
from stallwise.trials.commands.recovery import Recovery
from stallwise.trials.commands.rounds import Round, enter_times
from stallwise.trials.commands.runner import STDOUT, runner_for
from stallwise.trials.commands.steps import paired_steps
from stallwise.trials.fixes.agreement import OUTPUT_ROUNDINGS
from stallwise.trials.fixes.results import Results
from stallwise.trials.standalone.fixes.switches import SWITCHES, Switch
from stallwise.trials.verdicts import judge

CUT_LAUNCHES, CUT_S = 50_000, 20.0  # a run that goes on for longer is ended
CUT_ROUNDS = 3
_JAX_PRECISION = "JAX_DEFAULT_MATMUL_PRECISION"
_NO_STEPS = "It needs the steps of a PyTorch model, and none was seen."
_CUT = "The mean steady step of each run's timeline, which was ended early, in rounds of alternating order."


class _Cuts:
    """Recordings of a program's first seconds."""

    def __init__(self, host: Host, gpu: Gpu, folder: Path) -> None:
        self._host, self._gpu, self._folder, self._timeout_s = host, gpu, folder / "cut", min(CUT_S, host.timeout_s)

    def record(self, command: list[str]) -> Scope | None:
        """None if the program ended by itself."""
        host, whole_s = self._host, self._host.timeout_s
        shutil.rmtree(self._folder, ignore_errors=True)
        folder = self._folder.parent  # the collector finds the store's cache from a draft
        request = CaptureRequest(command=command, depth="timeline", timeline_only=True, launch_count=CUT_LAUNCHES)
        host.timeout_s = self._timeout_s
        try:
            collected = COLLECTORS[self._gpu.vendor].survey(request, host, folder)
        except CaptureError:
            if not host.timed_out or self._timeout_s >= whole_s:
                raise
            self._timeout_s = min(3 * self._timeout_s, whole_s)  # it was still starting
            collected = None
        finally:
            host.timeout_s = whole_s
        if not collected:
            return self.record(command)
        timeline = (folder / collected.parts[0]).rename(self._folder)
        return scope_of(read_profile(timeline)) if collected.ended_early else None

    def compare(self, first: Scope, command: list[str], candidate: list[str]) -> Trial:
        trial = Trial(unchecked="It is unchecked: the program was ended before it had printed its results.")
        rounds: list[Round] = []
        for number in range(CUT_ROUNDS):
            old = self.record(command) if number % 2 else None
            new = self.record(candidate)
            if steps := paired_steps(old or (self.record(command) if number else first), new):
                rounds.append(Round((0, 0), (0, 0), steps))
        enter_times(trial, rounds)
        trial.doubt = None if len(rounds) > 1 else "Its timeline shows no steady step. Mark the steps with NVTX."
        return trial


def _settings(switch: type[Switch], libraries: set[str], env: dict[str, str]) -> list[str]:
    """Those that are not in force yet. JAX uses TF32 unless it is told otherwise."""
    ours = libraries & {"jax", "cupy"} or libraries
    settings = [setting for library, setting in switch.variables.items() if library in ours]
    in_force = {f"{name}={value}" for name, value in {_JAX_PRECISION: "tensorfloat32", **env}.items()}
    return [setting for setting in settings if setting not in in_force]


def try_variables(
    command: list[str],
    libraries: set[str],
    asked: Sequence[str] | None,
    host: Host,
    gpu: Gpu | None,
    folder: Path,
    recovery: Recovery,
) -> Results:
    results = Results(gpu=gpu.name if gpu else None)
    for name in asked or SWITCHES:
        switch = SWITCHES[name]
        if not (settings := _settings(switch, libraries, host.env)):
            results.not_tried[name] = (
                "It is on already, unless the code says otherwise." if switch.variables else _NO_STEPS
            )
            continue
        candidate = ["env", *settings, *command]
        cuts = _Cuts(host, gpu, folder) if gpu else None
        if cuts and (first := cuts.record(command)):
            trial = cuts.compare(first, command, candidate)
            trials = Trials(timed_by="step", method=_CUT, baseline_times_us=trial.baseline_times_us, candidates=[trial])
        else:
            tolerance = Tolerance(rtol=switch.precision and OUTPUT_ROUNDINGS * switch.precision.epsilon)
            with runner_for(host, folder, STDOUT, recovery) as runner:
                trials = run_commands(command, [candidate], STDOUT, tolerance, gpu, runner)
        verdict, reason, gain = judge(trial := trials.candidates[0], trials.timed_by, 1)
        results.timed_by, results.method = trials.timed_by, trials.method
        results.baseline_us = median(trials.baseline_times_us) if trials.baseline_times_us else None
        results.notes += trials.notes
        results.judged[name,] = FixResult(
            switch=name,
            verdict=verdict,
            reason=" ".join(filter(None, [reason, trial.unchecked])) or None,
            checked=trial.checked,
            step_us=median(trial.times_us) if gain else None,
            speedup=gain and gain.speedup,
            speedup_range=gain and [gain.low, gain.high],
            changes_precision=bool(switch.precision),
            edit=f"Set {' and '.join(settings)} in the program's environment.",
        )
    return results

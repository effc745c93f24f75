"""The first run of a program, and what to say where it shows nothing to try."""

from typing import NamedTuple

from stallwise.backends.failures import RUN_IT_ALONE, ProgramError, how_it_ended
from stallwise.profiles.failed_runs import account_of
from stallwise.schemas.errors import CaptureError, InputError
from stallwise.trials.fixes.pacing import LEAST_STEPS
from stallwise.trials.fixes.waves import Conductor, Run
from stallwise.trials.standalone.fixes.conductor import HOOKED_FILE
from stallwise.trials.standalone.fixes.facts import Facts
from stallwise.trials.standalone.fixes.recording import LIBRARIES_FILE

_INSTEAD = "To time an edit of any program, use benchmark."


class Recorded(NamedTuple):
    facts: Facts
    libraries: set[str]
    failure: str | None  # after its last step


def _run(conductor: Conductor) -> tuple[Run, Facts]:
    conductor.perform([run := Run()], None, "Recording the unchanged program")
    return run, Facts(**run.reports[0]["facts"]) if run.reports else Facts()


def record(conductor: Conductor, timeout_s: float) -> Recorded:
    run, facts = _run(conductor)
    if run.code and facts.steps < LEAST_STEPS and conductor.forks:  # the shared imports may be at fault
        conductor.forks = False
        run, facts = _run(conductor)
    failure = None
    if run.code:
        error = ProgramError(f"The unchanged program {how_it_ended(run.code)}.", run.output, RUN_IT_ALONE, run.code)
        whole, failure = account_of(error)
        if facts.steps < LEAST_STEPS:
            raise CaptureError(whole)
    if not (run.folder / HOOKED_FILE).exists():
        raise InputError(
            "The command started no Python of 3.9 or later that reads PYTHONPATH, through which the switches get in. "
            f"Pass a Python program, without -I or -E, and put a container's prefix in `launcher`. {_INSTEAD}"
        )
    if run.timed_out and not run.reports:
        raise CaptureError(
            f"The program had not reached its steady steps after {timeout_s:g} s. Raise timeout_s. A step is an "
            "update, a backward pass, a token of generate, or a call of a PyTorch module."
        )
    file = run.folder / LIBRARIES_FILE
    libraries = set(file.read_text().split()) if file.exists() else set()
    if not facts.step_end and not libraries:
        raise InputError(f"The program uses none of PyTorch, JAX and CuPy, so no switch acts on it. {_INSTEAD}")
    if facts.ended and facts.steps < LEAST_STEPS:
        raise InputError(
            f"The program ends after {facts.steps} steps, and {LEAST_STEPS} are needed to time it. Give it more; "
            f"each run is ended as soon as it has been timed. {_INSTEAD}"
        )
    return Recorded(facts, libraries, failure)

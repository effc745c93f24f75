"""A server's load: what came of it, and the file that keeps its times beside the recording."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from pydantic import BaseModel, Field, ValidationError

from stallwise.backends.failures import ProgramError, how_it_ended
from stallwise.backends.tracebacks import raised_in
from stallwise.hosts.local import at_fault
from stallwise.hosts.standalone.serving import Load
from stallwise.hosts.standalone.supervise import Finished, LoadRun
from stallwise.schemas.capture import CaptureRequest
from stallwise.schemas.profile import Profile
from stallwise.schemas.units import clip, first_few

TIMES_FILE = "load.times"
PORTS_NAMED = 6


class _Times(BaseModel):
    began_ns: int = Field(ge=0, lt=1 << 63)
    ended_ns: int = Field(ge=0, lt=1 << 63)


def load_of(request: CaptureRequest, busy: str = "", over_file: str = "") -> Load | None:
    return Load(request.load, request.ready_text or "", busy, over_file) if request.load else None


def _never_ready(request: CaptureRequest, run: LoadRun, first: Finished, timeout_s: float) -> ProgramError:
    ports = first_few(list(map(str, run.ports)), PORTS_NAMED)
    if request.ready_text:
        missed = f"printed {clip(request.ready_text, 80)!r}"
        remedy = "Check ready_text against its output: it is plain text, not a regex."
    else:
        missed = f"listened on port {run.awaited_ports[0]}" if run.awaited_ports else "opened a port for clients"
        remedy = f"It listened on {ports}. " if ports else ""
        remedy += "Pass as ready_text what it prints once it is ready."
    if first.timed_out:
        what = f"The program had not {missed} after {timeout_s:g} s, so `load` was never started."
        return ProgramError(what, first.output, f"{remedy} If it is only slow to start, raise timeout_s.")
    what = f"The program ended before it had {missed}, so `load` was never started."
    return ProgramError(what, first.output, f"A server must stay in the foreground. {remedy}")


def check_load(request: CaptureRequest, ended: Mapping[int, Finished], timeout_s: float) -> list[str]:
    """Raises if the load failed or never began, unless the program failed first. Returns caveats."""
    first = ended[0]
    if not (run := first.load) or ((task := at_fault(ended)) is not None and not ended[task].timed_out):
        return []
    if not run.ready:
        raise _never_ready(request, run, first, timeout_s)
    if run.ended_program and run.code:
        remedy = f"It was started once the program {run.ready}; if that was too early, say when with ready_text."
        raise ProgramError(f"`load` {how_it_ended(run.code)}.", run.output, remedy, run.code, run.program_output)
    if raised := raised_in(run.program_output):
        return [f"The server printed an exception, so some requests may have failed: {raised[-1].headline}"]
    return []


def keep_load_times(ended: Mapping[int, Finished], part: Path, since_boot: bool = False) -> None:
    """On the clock of the part's timeline."""
    if (run := ended[0].load) and run.ready:
        origin_ns = run.boot_ns if since_boot else 0
        times = _Times(began_ns=run.began_ns - origin_ns, ended_ns=run.ended_ns - origin_ns)
        (part / TIMES_FILE).write_text(times.model_dump_json())


def with_load_times(profile: Profile, path: Path) -> Profile:
    """`path` is the recording's folder, or one of its files."""
    file = (path if path.is_dir() else path.parent) / TIMES_FILE
    if not profile.timeline or not file.is_file():
        return profile
    try:
        with file.open("rb") as opened:
            times = _Times.model_validate_json(opened.read(1024))
    except (OSError, ValidationError):
        note = f"{file} is damaged, so it is not known when the server's load ran. Copy it again."
        return replace(profile, notes=[*profile.notes, note])
    notes = list(profile.notes)
    if not profile.timeline.gpu_ops["start_ns"].between(times.began_ns, times.ended_ns).any():
        notes.append(
            "The GPU did no work while `load` ran, so no request is in this. Check that it reaches the server."
        )
    return replace(profile, timeline=replace(profile.timeline, load_ns=(times.began_ns, times.ended_ns)), notes=notes)

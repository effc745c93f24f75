"""Sentences and next steps about a whole program."""

from collections.abc import Sequence
from typing import Any

from stallwise.analysis.code.source import brief_location
from stallwise.analysis.findings.calibration import threshold
from stallwise.analysis.findings.causes import CAUSES
from stallwise.analysis.launches.selection import Subject
from stallwise.analysis.overview import Overview
from stallwise.analysis.timeline.phases import BESIDE_THE_WORK, REQUESTS
from stallwise.analysis.timeline.wall_time import NEARLY_ALWAYS_BUSY
from stallwise.schemas.findings import Finding, ProgramBound
from stallwise.schemas.profile import Frame
from stallwise.schemas.program import Bound, PhaseTime, ProgramTime
from stallwise.schemas.reply import Next
from stallwise.schemas.units import clip, format_duration, format_speedup
from stallwise.tools.common.opened import Opened
from stallwise.tools.common.wording import about_diagnosis, about_harness, about_kernel, after_diagnosis, main_cause

UNEVEN = 1.1  # the mean step over the median, from which the summary gives both
NOTABLE_PCT = 3

_BOUND_BY: dict[Bound, str] = {
    "host": "the host",
    "transfer": "transfers",
    "communication": "communication",
    "gpu": "the GPU",
}


def _about_time(time: ProgramTime, by_step: bool) -> str:
    if not (by_step and time.steps and time.step_us and time.mean_step_us):
        return f"its GPU work spans {format_duration(time.wall_us or 0)}"
    said = f"a {'request' if time.phase == REQUESTS else 'step'} takes {format_duration(time.step_us)}"
    if not 1 / UNEVEN < time.mean_step_us / time.step_us < UNEVEN:
        said += f" at the median and {format_duration(time.mean_step_us)} on average"
    return said


def other_work(time: ProgramTime) -> list[PhaseTime]:
    """The phases of work besides the one that the answer is about; none if they hardly count."""
    rest = [each for each in time.phases if each.name not in (time.phase, *BESIDE_THE_WORK)]
    return rest if time.phase and sum(each.share_pct for each in rest) >= NOTABLE_PCT else []


def _about_the_rest(time: ProgramTime) -> str:
    waits = any(each.kind == "waiting" and each.share_pct >= NOTABLE_PCT for each in time.phases)
    said = " Time spent waiting for a request or a user is left out." if waits else ""
    if not (rest := other_work(time)):
        return said
    own = next(each for each in time.phases if each.name == time.phase)
    largest = max(rest, key=lambda each: each.share_pct)
    place = f", mostly in {clip(largest.function, 80)}" if largest.function else ""
    covered = f"{own.share_pct:.0f}%" if own.share_pct >= 1 else "under 1%"
    return (
        f"{said} That covers {covered} of the recording ({own.name}); of the other work, the most is "
        f"{largest.share_pct:.0f}% ({largest.name}{place})."
    )


def _about_rank(time: ProgramTime) -> str:
    if time.waits_for_rank is not None:
        return f" That is rank {time.rank}, which waits for rank {time.waits_for_rank}: look at that one first."
    if time.others_wait_pct:
        return f" Rank {time.rank} sets the pace: the others wait for it for {time.others_wait_pct:.0f}% of the time."
    return "" if time.rank is None else f" That is rank {time.rank}; no one rank sets the pace."


def about_program(time: ProgramTime, by_step: bool = True) -> str:
    if time.wall_us is None:
        return "The timeline shows no GPU work that takes time."
    if time.gpu_busy_pct is None:
        return "The recording lacks GPU work, so it is unknown what the program is bound by. The warnings say why."
    if not time.bound:
        span = format_duration(time.wall_us)
        return f"One launch or copy cannot show what the program is bound by. The GPU work here spans {span}."
    several = sum(each.rank == time.rank or time.rank is None for each in time.devices) > 1
    busy = f"{'a GPU is on average' if several else 'the GPU is'} busy for {time.gpu_busy_pct:.0f}% of the time"
    if time.bound in ("transfer", "communication"):
        work = "copies alone hold" if time.bound == "transfer" else "communicating alone holds"
        busy = f"{work} {getattr(time.wall_time, f'{time.bound}_pct'):.0f}% of the time"
    bound = f"The program is bound by {_BOUND_BY[time.bound]}: {_about_time(time, by_step)}, and {busy}."
    return bound + _about_rank(time) + _about_the_rest(time)


def about_idle_time(time: ProgramTime) -> str:
    """For a program without a finding."""
    is_idle = time.bound and (time.gpu_busy_pct or 0) < 100 * NEARLY_ALWAYS_BUSY
    return " No cause of the idle time can be named from this capture." if is_idle else ""


def about_finding(finding: Finding, repeats: bool) -> str:
    place = f" in {clip(finding.function, 80)}" if finding.function and finding.function != "<module>" else ""
    if finding.file and finding.line_number:
        place += f" at {brief_location(Frame(finding.file, finding.line_number))}"
    gain, whole = "This capture supports no estimate of the gain", "a step" if repeats else "this"
    if finding.wall_speedup:
        gain = f"A fix is estimated to make {whole} about {format_speedup(finding.wall_speedup)} faster"
    return f"{main_cause(finding, place)} {gain}."


def _about_leading_kernel(subject: Subject, overview: Overview) -> str:
    sentences = (
        f"{about_kernel(subject, overview.kernel.bottleneck)} {about_diagnosis(overview.kernel, subject.device.traits)}"
    )
    gain = overview.findings[0].wall_speedup if overview.findings and not overview.kernel.roof else None
    if gain and gain < threshold.LEAST_WALL_SPEEDUP:
        return f"{sentences} The wall time would hardly change."
    return f"{sentences} That is an estimated {format_speedup(gain)} in wall time." if gain else sentences


def about_overview(subject: Subject, overview: Overview) -> str:
    if not (overview.time and overview.program_leads):
        kernel = overview.kernel
        sentences = f"{about_kernel(subject, kernel.bottleneck)} {about_diagnosis(kernel, subject.device.traits)}"
        return sentences + about_harness(overview)
    if leading := overview.leading:
        return f"{about_program(overview.time)} {about_finding(leading, bool(overview.time.steps))}"
    idle = "" if overview.program_findings else about_idle_time(overview.time)
    return f"{about_program(overview.time)}{idle} {_about_leading_kernel(subject, overview)}"


def bound_fields(overview: Overview) -> dict[str, Any]:
    return overview.time.model_dump(include=set(ProgramBound.model_fields)) if overview.time else {}


def program_caveats(opened: Opened, overview: Overview) -> list[str]:
    if overview.scope:
        return list(overview.scope.notes)
    remedy = "" if opened.run_summary else " analyze_timeline with `command` measures it."
    return [f"This capture has no timeline, so host time is unknown.{remedy}"]


def after_program_findings(opened: Opened, findings: Sequence[Finding]) -> list[Next]:
    finding = findings[0]
    return [
        *opened.trial([each.switch for each in findings if each.switch]),
        Next.reading(f"A before and after, under {finding.cause}", CAUSES[finding.level, finding.cause].guide),
        opened.comparison(),
    ]


def to_the_late_rank(opened: Opened, time: ProgramTime | None) -> list[Next]:
    if not time or (late := time.waits_for_rank) is None:
        return []
    return [opened.call("analyze_timeline", f"Why rank {late} is late", ranks=[late])]


def after_overview(opened: Opened, subject: Subject, overview: Overview) -> list[Next]:
    if overview.program_leads and (late := to_the_late_rank(opened, overview.time)):
        return late
    by_call = opened.call("analyze_timeline", "Time by the user's call")
    if overview.program_leads and (leading := overview.leading):
        return [*after_program_findings(opened, [leading, *overview.program_findings]), by_call]
    steps = after_diagnosis(opened, subject, overview.kernel)
    if not (overview.time and overview.program_leads):
        return steps
    return [*steps, by_call] if overview.time.bound == "gpu" else [by_call, *steps]

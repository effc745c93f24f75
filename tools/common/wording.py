"""Sentences and next steps that several tools share."""

from stallwise.analysis.code.hotspots import Hotspots
from stallwise.analysis.code.samples import caveats
from stallwise.analysis.code.source import brief_location
from stallwise.analysis.findings.calibration import threshold
from stallwise.analysis.findings.causes import CAUSES
from stallwise.analysis.launches.names import is_collective
from stallwise.analysis.launches.selection import Subject
from stallwise.analysis.overview import Overview
from stallwise.analysis.roofline.position import FULL_UNIT_PCT, roofline_of, unit_name
from stallwise.reports.gain_text import gain_range, left_to_gain, proviso
from stallwise.schemas.counters import Counts
from stallwise.schemas.findings import UNEXPLAINED, Diagnosis, Finding
from stallwise.schemas.hotspots import Hotspot
from stallwise.schemas.profile import Disassembly, Frame
from stallwise.schemas.reply import Next
from stallwise.schemas.units import format_duration, format_speedup
from stallwise.schemas.vendors import Traits
from stallwise.tools.common.opened import Opened

BOTTLENECK_PAGE = "skill://bottleneck-analysis/SKILL.md"


def about_kernel(subject: Subject, bottleneck: str | None = None) -> str:
    share, time = subject.time_share, subject.duration_us
    held = "" if share is None else f" and holds {100 * share:.0f}% of the GPU time"
    taken = "has no duration in this capture" if time is None else f"takes {format_duration(time)} a launch{held}"
    return f"{subject.name} {taken}" + (f"; it is {bottleneck} bound." if bottleneck else ".")


def about_hotspot(spot: Hotspot, counts: Counts | None = None) -> str:
    place = brief_location(Frame(spot.file, spot.line_number)) if spot.file else spot.address_range or "one instruction"
    if spot.share_pct is None and counts == "derived":
        return f"The time seems to go to code whose counts are unknown, such as {place}."
    if spot.share_pct is None:
        return f"The most executed code is {place}; the capture has no samples to tell where the time goes."
    stall = f", mostly stalled on {spot.top_stall}" if spot.top_stall and (spot.stall_percent or 0) > 50 else ""
    time = "modelled time" if counts == "derived" else "time"
    return f"The hottest {'line' if spot.file else 'code'} is {place} with {spot.share_pct:.0f}% of the {time}{stall}."


def _without_findings(diagnosis: Diagnosis, traits: Traits) -> str:
    bound = diagnosis.max_speedup or 0
    left = f" {left_to_gain(bound)}" if bound > threshold.HEADROOM else ""
    if diagnosis.not_assessed:
        return f"No cause can be named from what this capture holds.{left}"
    opening = "No known fault explains the time" if left else "No known fault is worth a fix"
    closing = left or proviso(diagnosis)
    if not diagnosis.limiter:
        return f"{opening}, and no one unit is full.{closing}"
    if (diagnosis.limiter_pct or 0) < FULL_UNIT_PCT:
        return f"{opening}.{closing}"
    unit = f"{unit_name(diagnosis.limiter, traits)}, busy {diagnosis.limiter_pct:.0f}% of the time"
    return f"{opening}; to gain more, put less work on {unit}.{closing}"


def main_cause(finding: Finding, place: str) -> str:
    """A sentence of its own, and without the word "measured", which a reader would take to cover the gain too."""
    return f"The main cause {'is' if finding.basis == 'measured' else 'seems to be'} {finding.cause}{place}."


def about_diagnosis(diagnosis: Diagnosis, traits: Traits) -> str:
    if not diagnosis.findings:
        return _without_findings(diagnosis, traits)
    if diagnosis.roof:
        return f"It is at the {diagnosis.roof} roof: stop, or change the algorithm.{proviso(diagnosis)}"
    finding = diagnosis.findings[0]
    place = f" at {brief_location(Frame(finding.file, finding.line_number))}" if finding.file else ""
    if finding.cause == UNEXPLAINED:
        left = f" {left_to_gain(finding.max_speedup)}" if finding.max_speedup else ""
        return finding.mechanism + left + (f" Start{place}." if place else "") + proviso(diagnosis)
    gain = "This capture supports no estimate of the gain"
    if finding.expected_speedup:
        gain = f"A fix is estimated to gain about {format_speedup(finding.expected_speedup)}{gain_range(finding)}"
        if (diagnosis.combined_speedup or 0) > 1.15 * finding.expected_speedup:
            gain += f", and all findings together {format_speedup(diagnosis.combined_speedup or 0)}"
    return f"{main_cause(finding, place)} {gain}."


def about_harness(overview: Overview) -> str:
    """To follow the kernel's sentences. A harness can also be somebody's whole program."""
    if not (overview.harness and (found := overview.program_findings)):
        return ""
    return f" This run is taken for the kernel's harness; if it is your real program, see also {found[0].cause}."


def after_diagnosis(opened: Opened, subject: Subject, diagnosis: Diagnosis) -> list[Next]:
    steps = []
    if diagnosis.findings and not diagnosis.roof:
        what = "A before and after" if diagnosis.faults else "What to try"
        cause = CAUSES["kernel", diagnosis.findings[0].cause]
        steps.append(Next.reading(f"{what}, under {cause.name}", cause.guide))
        steps.append(opened.comparison())
    if diagnosis.not_assessed and not (opened.run_summary or is_collective(subject.kernel)):
        steps.append(opened.recapture(subject))
    elif not steps:
        steps.append(opened.call("list_kernels", "See whether another kernel is worth the work"))
    if diagnosis.roof and proviso(diagnosis):
        why = "Before you stop, count the bytes that the algorithm needs and pass them to roofline as bytes_expr"
        steps.insert(0, Next.reading(why, BOTTLENECK_PAGE))
    return steps


def subject_caveats(subject: Subject) -> list[str]:
    """On the instructions and the counters behind an answer."""
    codes = [subject.code] if subject.code else []
    found = code_caveats(codes, Hotspots(codes), subject.device.traits) + roofline_of(subject).warnings
    return found + (subject.trace.notes if subject.trace else [])


def code_caveats(codes: list[Disassembly], ranked: Hotspots, traits: Traits) -> list[str]:
    found = caveats(codes)
    if ranked.total_instructions and not ranked.total_source_lines:
        found.append(
            "The capture has no line information, so costs are given by instruction. "
            f"If the kernel is yours, rebuild it with {traits.line_info_flags}. "
            "If it is a library's, change the call: give it contiguous data or another shape, fuse it, or replace it."
        )
    return found

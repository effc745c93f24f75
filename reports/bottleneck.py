"""bottleneck_report.md: the answer, then what to change, then the evidence."""

from dataclasses import dataclass
from pathlib import PurePosixPath

from stallwise.analysis.overview import Overview
from stallwise.reports.gain_text import gain_range
from stallwise.reports.kernel_sections import KernelSections
from stallwise.reports.markdown import bullets, code, duration, location, prose, table
from stallwise.reports.operator_sections import OperatorSections
from stallwise.schemas.findings import ROOF_CAUSES, UNEXPLAINED, Evidence, Finding
from stallwise.schemas.plain_text import harmless
from stallwise.schemas.program import CallSite, PhaseTime
from stallwise.schemas.report import ROOFLINE_PICTURE, TIMELINE_PICTURE, TRACE
from stallwise.schemas.units import format_number, format_speedup

MAX_ROWS = 8
_WALL_TIME = {
    "gpu_pct": "The GPU computes",
    "transfer_pct": "The GPU only copies",
    "communication_pct": "The GPU only communicates, or waits for a peer",
    "host_pct": "The GPU is idle, waiting for the host",
}


def _quote(evidence: Evidence) -> str:
    what = code(evidence.instruction) if evidence.instruction else prose(evidence.metric or "")
    return what if evidence.value is None else f"{what} = {format_number(evidence.value, prose(evidence.unit))}"


def _gain(finding: Finding) -> str:
    gains = []
    if finding.level == "kernel" and finding.expected_speedup:
        gains.append(f"{format_speedup(finding.expected_speedup)}{gain_range(finding)} for the kernel")
    if finding.wall_speedup:
        gains.append(f"{format_speedup(finding.wall_speedup)} in wall time")
    said = f"An estimated {', and '.join(gains)}." if gains else "This capture supports no estimate."
    if finding.max_speedup and finding.cause != UNEXPLAINED:  # whose fix gives the bound
        said += f" No fix of this can gain more than {format_speedup(finding.max_speedup)}."
    return said + (" The fix costs precision." if finding.costs_precision else "")


def _beneath(place: Finding | CallSite) -> str:
    inside = [code(each) for each in (place.module, place.library_line) if each]
    return f", in {' at '.join(inside)}" if inside else ""


def _advice(finding: Finding, kernel: str, library: bool) -> str:
    owner = [f"kernel {code(kernel)}"] if finding.level == "kernel" else []
    if finding.function and finding.function != "<module>" and (library or not owner):  # the line is in it
        owner.append(code(finding.function))
    where = ", launched by ".join(owner) + location(finding.file, finding.line_number)
    where = where.removeprefix(" at ") or "the capture names no line"
    where += " (the line is inferred)" if finding.line_inferred else ""
    parts = {
        "Where": where + (f": {code(finding.source_text)}" if finding.source_text else "."),
        "Beneath that": _beneath(finding).removeprefix(", in "),
        f"Why (the cause is {finding.basis})": prose(finding.mechanism),
        "Fix": prose(finding.fix),
        "Gain": "" if finding.cause in ROOF_CAUSES else _gain(finding),
        "Search keywords": prose(", ".join(finding.keywords)),
    }
    return bullets(f"**{name}:** {text}" for name, text in parts.items() if text)


def _call_site_row(site: CallSite) -> tuple[str, ...]:
    place = code(site.function) + location(site.file, site.line_number) if site.function else "no call stack"
    place += _beneath(site)
    named = {site.operator: site.operator_pct} if site.operator else {}
    shares = {**named, **(site.other_operators_pct or {})}
    operators = ", ".join(code(name) + (f" {share}%" if share else "") for name, share in shares.items())
    times = map(duration, (site.gpu_us, site.backward_us, site.idle_us))
    return f"all of {place}" if site.covers == "function" else place, operators, *times, f"{site.launches:,}"


def _phase_row(phase: PhaseTime) -> tuple[str, ...]:
    figures = phase.share_pct, phase.steps, phase.gpu_busy_pct
    share, steps, busy = ("" if figure is None else format_number(figure) for figure in figures)
    return prose(phase.name), share, duration(phase.wall_us), steps, duration(phase.step_us), phase.bound or "", busy


@dataclass(frozen=True)
class Report:
    answer: str
    overview: Overview
    kernel: KernelSections | None  # None for a timeline without kernels
    about_program: str  # empty where the answer says it
    call_sites: list[CallSite]
    caveats: list[str]
    operators: OperatorSections | None = None  # None where none are known

    def markdown(self, level: int = 1, folder: str = ".") -> str:
        """`folder` leads from the document to the report's other files."""
        place, kernel = PurePosixPath(folder), self.kernel
        program = {"Program": self._program(place)}
        evidence = [
            f"{code(each.cause)}{location(each.file, each.line_number)}: {'; '.join(map(_quote, each.evidence))}"
            for each in self.overview.findings
        ]
        rest = {"Bottleneck Evidence": [bullets(evidence)]}
        if kernel:
            rest = {
                "Bound Type": kernel.bound_type(),
                "Roofline Analysis": kernel.roofline_analysis(str(place / ROOFLINE_PICTURE)),
                "Performance Evaluation": kernel.evaluation(),
                "Bottleneck Evidence": [bullets(evidence), *kernel.evidence()],
                "Hardware Specification": kernel.hardware(),
                "Stop Conditions": kernel.stop_conditions(),
            }
        if not any(rest["Bottleneck Evidence"]):
            rest["Bottleneck Evidence"] = ["There is none besides the times above."]
        sections = {
            "Optimization Direction": self._direction(level + 2),
            **(program | rest if self.overview.program_leads else rest | program),
            "Caveats": [bullets(map(prose, dict.fromkeys(self.caveats)))] if self.caveats else [],
        }
        blocks = [f"{'#' * level} Bottleneck Analysis Report", prose(self.answer)]
        for title, content in sections.items():
            blocks += [f"{'#' * (level + 1)} {title}", *filter(None, content)] if content else []
        return harmless("\n\n".join(blocks) + "\n\n")

    def _direction(self, level: int) -> list[str]:
        blocks, time = [], self.overview.time
        for rank, finding in enumerate(self.overview.findings, 1):
            name = self.kernel.subject.name if self.kernel else ""
            blocks += [f"{'#' * level} {rank}. {code(finding.cause)}", _advice(finding, name, self.overview.library)]
        if blocks:
            return blocks
        if self.kernel and not (self.overview.program_leads and time and time.bound != "gpu"):
            return self.kernel.direction()
        return ["No cause was found. The next section shows where the time goes, and the caveats what to record."]

    def _program(self, folder: PurePosixPath) -> list[str]:
        if not (time := self.overview.time):
            return []
        blocks = [
            prose(self.about_program),
            f"![The phases, and one step]({folder / TIMELINE_PICTURE})",
            f"To zoom in, open [{TRACE}]({folder / TRACE}) at <https://ui.perfetto.dev>.",
        ]
        if shares := time.wall_time:
            rows = [(what, format_number(getattr(shares, field))) for field, what in _WALL_TIME.items()]
            blocks.append(table((f"Wall time of {prose(time.phase or 'the recording')}", "Share (%)"), rows))
        if sites := list(map(_call_site_row, self.call_sites[:MAX_ROWS])):
            heads = ("Call", "What it runs", "GPU time", "Of that, backward", "GPU idle", "Launches")
            over = f", summed over {time.steps:,} steps" if (time.steps or 0) > 1 else ""
            blocks += [f"These calls cost most{over}.", table(heads, sites)]
        blocks += self.operators.blocks(MAX_ROWS) if self.operators else []
        phase_heads = ("Phase", "Share (%)", "Time", "Steps", "Median step", "Bound by", "GPU busy (%)")
        phases = table(phase_heads, list(map(_phase_row, time.phases)))
        return [*blocks, "The whole recording falls into these phases.", phases]

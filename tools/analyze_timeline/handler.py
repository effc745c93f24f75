from stallwise.analysis.launches.selection import select
from stallwise.analysis.timeline.findings import program_findings
from stallwise.analysis.timeline.scope import scope_of
from stallwise.analysis.timeline.sites import call_sites
from stallwise.analysis.timeline.wall_time import program_time
from stallwise.schemas.errors import InputError
from stallwise.schemas.findings import Finding, TimelineReply
from stallwise.schemas.program import CallSite, ProgramTime
from stallwise.schemas.reply import Next, Page
from stallwise.schemas.units import percent
from stallwise.tools.analyze_timeline import TimelineArguments
from stallwise.tools.common.opened import Opened
from stallwise.tools.common.program_wording import (
    about_finding,
    about_idle_time,
    about_program,
    after_program_finding,
    other_work,
    to_the_late_rank,
)
from stallwise.tools.common.workspace import Workspace

DEFAULT_ROWS = 8
FINDINGS_SHOWN = 4
MUCH_PCT = 20  # of a recording
GUIDE = Next.reading("How to read a timeline", "skill://slow-model/SKILL.md")


def _no_timeline(opened: Opened) -> TimelineReply:
    if not opened.run_summary:
        raise InputError(
            "This profile has no timeline: it holds kernels, but not when they ran. Pass the program as `command`, "
            "or a trace from torch.profiler, Nsight Systems, JAX or `rocprofv3 --kernel-trace`."
        )
    summary = "No timeline could be recorded, so wall time is unknown; the warnings say why. Kernel times were."
    return opened.stamp(
        TimelineReply(summary=summary, next=[opened.call("list_kernels", "Which kernels hold the time")])
    )


def _summary(time: ProgramTime, findings: list[Finding], scope: str) -> str:
    summary = about_program(time, by_step=scope == "steady")
    if findings:
        summary += f" {about_finding(findings[0], bool(time.steps))}"
    elif idle := about_idle_time(time):
        summary += f"{idle} call_sites shows where the GPU waits."
    elif time.bound == "gpu" and sum(each.share_pct for each in other_work(time)) < MUCH_PCT:
        summary += " No fault shows between the kernels, so any gain lies inside them."
    elif time.bound:
        summary += " No fault shows in that time."
    if scope == "steady" and time.steps == 0:
        summary += " No step repeats, so any start-up after the first GPU work counts too."
    return summary


def _into_the_kernel(opened: Opened, arguments: TimelineArguments, time: ProgramTime) -> list[Next]:
    if opened.profile.launches.empty or not (time.bound in ("gpu", None) or arguments.names_kernel):
        return []
    subject = select(opened.profile, arguments.kernel_filter, arguments.launch)
    if subject.counters or subject.code:
        return [opened.call("diagnose", f"What limits {subject.name}", kernel_filter=subject.name)]
    return [opened.recapture(subject)]


def _time_of(sites: list[CallSite]) -> float:
    return sum(site.gpu_us + site.idle_us for site in sites)


def answer(arguments: TimelineArguments, workspace: Workspace) -> TimelineReply:
    opened = workspace.open(arguments, "timeline")
    if not (scope := scope_of(opened.profile, arguments.scope)):
        return _no_timeline(opened)
    time, sites = program_time(scope), call_sites(scope)
    diagnosis = program_findings(opened.profile, scope, opened.source_root)
    findings = diagnosis.findings
    opened.notes += scope.notes
    if arguments.names_kernel:
        opened.notes.append("The timeline covers every kernel; kernel_filter and launch only pick the one in `next`.")
    steps = to_the_late_rank(opened, time) or (after_program_finding(opened, findings[0]) if findings else [])
    steps += _into_the_kernel(opened, arguments, time)

    def build(rows: int) -> TimelineReply:
        shown = sites[arguments.offset : arguments.offset + rows]
        covered = percent(_time_of(shown), _time_of(sites))
        page = Page(offset=arguments.offset, shown=len(shown), total=len(sites), covered_pct=covered)
        kept = findings[: arguments.top_n or min(rows, FINDINGS_SHOWN)]
        left_out = ", ".join(each.cause for each in findings[len(kept) :])
        return TimelineReply(
            **dict(time),
            summary=_summary(time, findings, arguments.scope),
            findings=kept,
            call_sites=shown,
            page=page,
            not_assessed=diagnosis.not_assessed,
            warnings=[f"Smaller findings were left out: {left_out}. Pass top_n to see them."] if left_out else [],
            next=[*steps, GUIDE],
        )

    again = opened.call("analyze_timeline", "More rows", scope=arguments.scope)
    reply = opened.fit(build, arguments, DEFAULT_ROWS, again)
    if arguments.plot:
        from stallwise.reports.timeline_plot import draw_step

        reply.image_png = draw_step(scope)
    return reply

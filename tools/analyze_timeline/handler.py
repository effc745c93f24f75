from collections.abc import Sequence
from typing import Any, NamedTuple

from stallwise.analysis.launches.selection import select
from stallwise.analysis.timeline.arithmetic import Counts, counts_of, how_to_record
from stallwise.analysis.timeline.findings import program_findings
from stallwise.analysis.timeline.module_rows import COMPILED, is_compiled, module_rows
from stallwise.analysis.timeline.operator_rows import operator_rows
from stallwise.analysis.timeline.scope import Scope, scope_of
from stallwise.analysis.timeline.sites import call_sites
from stallwise.analysis.timeline.wall_time import program_time
from stallwise.schemas.counters import Device
from stallwise.schemas.errors import InputError
from stallwise.schemas.findings import Finding, TimelineReply
from stallwise.schemas.program import ModuleTime, ProgramTime
from stallwise.schemas.reply import Next, Page
from stallwise.schemas.units import percent
from stallwise.tools.analyze_timeline import TimelineArguments
from stallwise.tools.common.opened import Opened
from stallwise.tools.common.operator_wording import about_arithmetic, about_modules, about_operators
from stallwise.tools.common.program_wording import (
    about_finding,
    about_idle_time,
    about_program,
    after_program_findings,
    other_work,
    to_the_late_rank,
)
from stallwise.tools.common.workspace import Workspace

DEFAULT_ROWS = {"line": 8, "operator": 10, "module": 16}
FINDINGS_SHOWN = {1: 2, 2: 3, 3: 3}  # where only so many rows fit
MOST_FINDINGS = 4
NEARLY_ALL = 0.95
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


class _Table(NamedTuple):
    field: str  # of the reply
    rows: Sequence[Any]
    times_us: list[float]
    leader: str  # a clause about the row, or else the module, that costs most


def _table(scope: Scope, device: Device, group_by: str, modules: list[ModuleTime]) -> _Table:
    """Call sites stand in for modules that are not known."""
    if group_by == "operator":
        operators = operator_rows(scope, device)
        return _Table("operators", operators, [row.gpu_us for row in operators], about_operators(operators))
    if group_by == "module" and modules:
        return _Table("modules", modules, [row.total_us for row in modules], about_modules(modules))
    sites = call_sites(scope)
    leader = "" if is_compiled(scope) else about_modules(modules)  # a compiled model's only row names no layer
    return _Table("call_sites", sites, [row.gpu_us + row.idle_us for row in sites], leader)


def _about_grouping(scope: Scope, group_by: str, counts: Counts, modules: list[ModuleTime]) -> list[str]:
    """Why the rows are not quite those that were asked for."""
    remedy = how_to_record(scope.timeline)
    if group_by == "operator" and not counts.families:
        return [f"No PyTorch operator is known for the work in scope, so the rows are kernels. {remedy}".strip()]
    if group_by == "module" and not modules:
        return [
            f"No PyTorch module is known for the work in scope, so call_sites stands in for modules. {remedy}".strip()
        ]
    notes = [COMPILED] if group_by == "module" and is_compiled(scope) else []
    if counts.families and not scope.steps and (recorded := scope.work.watched.mean()) < NEARLY_ALL:
        notes.append(
            f"Operators were recorded for {recorded:.0%} of the launches. The others are counted as like ones were, so "
            "calls, flops and bytes are estimates."
        )
    return notes


def _other_groupings(opened: Opened, arguments: TimelineArguments, counts: Counts, has_modules: bool) -> list[Next]:
    offers = {
        "module": "Time by layer" if has_modules else None,
        "operator": "Each operator with its shapes, against its roof" if counts.families else None,
    }
    return [
        opened.call("analyze_timeline", why, scope=None if arguments.scope == "steady" else "all", group_by=group_by)
        for group_by, why in offers.items()
        if why and group_by != arguments.group_by
    ]


def answer(arguments: TimelineArguments, workspace: Workspace) -> TimelineReply:
    opened = workspace.open(arguments, "timeline")
    if not (scope := scope_of(opened.profile, arguments.scope)):
        return _no_timeline(opened)
    time, device, group_by = program_time(scope), opened.profile.device, arguments.group_by
    counts, modules = counts_of(scope, device), module_rows(scope, device)
    table = _table(scope, device, group_by, modules)
    diagnosis = program_findings(opened.profile, scope, opened.source_root)
    findings = diagnosis.findings
    opened.notes += _about_grouping(scope, group_by, counts, modules) + scope.notes
    if arguments.names_kernel:
        opened.notes.append("The timeline covers every kernel; kernel_filter and launch only pick the one in `next`.")
    steps = to_the_late_rank(opened, time) or (after_program_findings(opened, findings) if findings else [])
    steps += _other_groupings(opened, arguments, counts, bool(modules))
    # With operators and a finding, there are better steps to take than one into a library's kernel.
    if arguments.names_kernel or not (counts.families and findings):
        steps += _into_the_kernel(opened, arguments, time)

    def build(rows: int) -> TimelineReply:
        part = slice(arguments.offset, arguments.offset + rows)
        covered = percent(sum(table.times_us[part]), sum(table.times_us))
        page = Page(offset=arguments.offset, shown=len(table.rows[part]), total=len(table.rows), covered_pct=covered)
        kept = findings[: arguments.top_n or (FINDINGS_SHOWN.get(rows, MOST_FINDINGS) if group_by == "line" else 1)]
        left_out = ", ".join(each.cause for each in findings[len(kept) :])
        fields: dict[str, Any] = {**dict(time), **dict(counts.figures), table.field: table.rows[part]}
        return TimelineReply(
            **fields,
            summary=_summary(time, findings, arguments.scope) + about_arithmetic(counts, table.leader),
            families=counts.families,
            findings=kept,
            page=page,
            not_assessed=diagnosis.not_assessed + ([counts.lacks] if counts.lacks else []),
            warnings=[f"Smaller findings were left out: {left_out}. Pass top_n to see them."] if left_out else [],
            next=[*steps, GUIDE],
        )

    again = opened.call(
        "analyze_timeline", "More rows", scope=arguments.scope, group_by=None if group_by == "line" else group_by
    )
    reply = opened.fit(build, arguments, DEFAULT_ROWS[group_by], again)
    if arguments.plot:
        from stallwise.reports.timeline_plot import draw_step

        reply.image_png = draw_step(scope)
    return reply

from stallwise.analysis.code.hotspots import Hotspots
from stallwise.analysis.launches.kernels import kernel_page, kernel_share
from stallwise.analysis.launches.selection import Subject, kernels_matching
from stallwise.analysis.overview import overview_of
from stallwise.analysis.roofline.metrics import metrics_of
from stallwise.schemas.findings import ApplicationReply
from stallwise.schemas.reply import Next, Page
from stallwise.tools.common.opened import Opened
from stallwise.tools.common.program_wording import about_overview, after_overview, bound_fields, program_caveats
from stallwise.tools.common.without_kernels import overview_without_kernels, program_fields
from stallwise.tools.common.wording import (
    about_hotspot,
    subject_caveats,
)
from stallwise.tools.common.workspace import Workspace
from stallwise.tools.profile_application import ApplicationArguments

DEFAULT_ROWS = 5
FINDINGS_SHOWN = 2


def _raw_metrics(opened: Opened, subject: Subject, names: list[str]) -> dict[str, float | str | None]:
    raw = {name.lower(): value for name, value in (subject.counters.raw if subject.counters else {}).items()}
    found = {name[:120]: raw.get(name.lower()) for name in names}
    if missing := [name for name, value in found.items() if value is None]:
        opened.notes.append(
            f"Not in this capture: {', '.join(missing)}. Check the name with `ncu --query-metrics` (it needs a suffix "
            "such as .sum) or `rocprofv3 -L`, and pass it together with `command`."
        )
    return found


def _closer_looks(opened: Opened, subject: Subject, launch: int | None) -> list[Next]:
    same = {"kernel_filter": subject.name, "launch": launch}
    steps = []
    if subject.code:
        steps.append(opened.call("analyze_instruction_hotspots", "The instructions behind each line", **same))
    if subject.trace:
        steps.append(opened.call("att_summary", "How the waves spend their time", **same))
    return steps


def _more_kernels(opened: Opened, page: Page, top_n: int | None) -> list[Next]:
    """`offset` moves only the hotspots."""
    wanted = top_n and page.shown < page.total
    return [opened.call("list_kernels", "More kernels", offset=page.shown, top_n=top_n)] if wanted else []


def answer(arguments: ApplicationArguments, workspace: Workspace) -> ApplicationReply:
    wants_counters = arguments.names_kernel or arguments.raw_metrics or arguments.full_set
    opened = workspace.open(arguments, "full", about_program=not wants_counters)
    if alone := overview_without_kernels(opened, arguments):
        return opened.stamp(ApplicationReply(**program_fields(opened, alone)))
    profile, subject = opened.profile, opened.select(arguments.kernel_filter, arguments.launch)
    overview = overview_of(subject, opened.source_root, arguments.names_kernel)
    metrics, diagnosis, findings = metrics_of(subject), overview.kernel, overview.findings
    # A library's addresses are of no use to someone who asked about their program.
    shows_code = not (overview.library and overview.program_leads)
    codes = [subject.code] if subject.code and shows_code else []
    ranked = Hotspots(codes)
    raw = _raw_metrics(opened, subject, arguments.raw_metrics) if arguments.raw_metrics else None

    summary = about_overview(subject, overview)
    if ranked.groups and not findings and not overview.library:
        summary += f" {about_hotspot(ranked.hotspot(1, opened.source_root), subject.counts)}"
    warnings = subject_caveats(subject) if shows_code else []
    warnings += [*overview.not_assessed, *(diagnosis.not_assessed if shows_code else [])]
    warnings += program_caveats(opened, overview)
    steps = after_overview(opened, subject, overview)
    if len(findings) > FINDINGS_SHOWN:
        steps.append(opened.call("diagnose", f"All {len(findings)} findings", **arguments.selection))
    if shows_code:
        steps += _closer_looks(opened, subject, arguments.launch)

    def build(rows: int) -> ApplicationReply:
        names, kernels_page = kernel_page(profile, kernels_matching(profile, None), 0, rows)
        ranks, page = ranked.page(ranked.groups, arguments.offset, rows)
        return ApplicationReply(
            summary=summary,
            kernel=subject.name,
            launch=subject.launch,
            kernels=[kernel_share(profile, name) for name in names],
            kernels_page=kernels_page,
            metrics=metrics,
            **bound_fields(overview),
            findings=findings[: min(rows, FINDINGS_SHOWN)],
            bound_assumes=diagnosis.bound_assumes,
            raw_metrics=raw,
            hotspots=[ranked.hotspot(rank, opened.source_root) for rank in ranks],
            page=page if codes else None,
            total_source_lines=ranked.total_source_lines if codes else None,
            total_instructions=ranked.total_instructions if codes else None,
            drain_pct=ranked.drain_pct,
            warnings=warnings,
            next=[*steps, *_more_kernels(opened, kernels_page, arguments.top_n)],
        )

    again = opened.call("profile_application", "More rows", **arguments.selection) if arguments.top_n else None
    return opened.fit(build, arguments, DEFAULT_ROWS, again)

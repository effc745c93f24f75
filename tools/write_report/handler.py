import json
import os
from typing import Any

from stallwise.analysis.code.hotspots import hotspots
from stallwise.analysis.launches.kernels import kernel_share
from stallwise.analysis.launches.selection import ranking
from stallwise.analysis.launches.validation import caveats_of
from stallwise.analysis.overview import Overview, overview_of
from stallwise.analysis.roofline.metrics import metrics_of
from stallwise.analysis.roofline.of_operator import with_operator
from stallwise.analysis.roofline.position import Overrides, missing_figures, roofline_of
from stallwise.analysis.timeline.arithmetic import counts_of
from stallwise.analysis.timeline.module_rows import module_rows
from stallwise.analysis.timeline.operator_rows import operator_rows
from stallwise.analysis.timeline.scope import Scope
from stallwise.analysis.timeline.sites import call_sites
from stallwise.reports.bottleneck import MAX_ROWS, Report
from stallwise.reports.files import OutputFolder
from stallwise.reports.kernel_sections import KernelSections
from stallwise.reports.operator_sections import OperatorSections
from stallwise.reports.perfetto import trace_of
from stallwise.reports.plot import draw, other_kernels
from stallwise.reports.roofline_text import verdict
from stallwise.reports.timeline_plot import draw_step
from stallwise.schemas.counters import Device
from stallwise.schemas.plain_text import harmless_copy
from stallwise.schemas.report import METRICS, REPORT_FILES, ROOFLINE_PICTURE, TEXT, TIMELINE_PICTURE, TRACE
from stallwise.schemas.roofline import Metrics, ReportReply
from stallwise.tools.common.opened import Opened, about_counts
from stallwise.tools.common.program_wording import about_overview, about_program
from stallwise.tools.common.without_kernels import about_program_alone, overview_without_kernels
from stallwise.tools.common.wording import about_harness
from stallwise.tools.common.workspace import Workspace
from stallwise.tools.write_report import ReportArguments


def _about_kernel(opened: Opened, arguments: ReportArguments) -> tuple[KernelSections, Overview, dict[str, bytes]]:
    subject = opened.select(arguments.kernel_filter, arguments.launch)
    overrides = Overrides(None, arguments.peak_tflops, arguments.peak_gbps, arguments.gpu_model)
    roofline = with_operator(subject, overrides, roofline_of(subject, overrides))
    overview = overview_of(subject, opened.source_root, arguments.names_kernel, overrides)
    kernel = KernelSections(
        subject,
        overrides.device(subject),
        roofline,
        metrics_of(subject, roofline),
        hotspots(subject.code, opened.source_root) if subject.code else [],
        overview.kernel,
        [kernel_share(opened.profile, name) for name in ranking(opened.profile).totals.index[:MAX_ROWS]],
    )
    if not kernel.has_rates:
        return kernel, overview, {}
    return (
        kernel,
        overview,
        {ROOFLINE_PICTURE: draw(subject.name, roofline, other_kernels(subject, overrides), subject)},
    )


def _about_operators(scope: Scope, device: Device, peak_tflops: float | None) -> OperatorSections | None:
    if not (counts := counts_of(scope, device, peak_tflops)).families:
        return None
    return OperatorSections(counts, module_rows(scope, device), operator_rows(scope, device))


def _metrics(
    opened: Opened, kernel: KernelSections | None, overview: Overview, operators: OperatorSections | None
) -> bytes:
    device = opened.profile.device
    figures: dict[str, Any] = Metrics(kernel="", gpu=device.name or device.arch).model_dump() | {"kernel": None}
    figures |= kernel.metrics.model_dump() if kernel else {}
    figures |= overview.time.model_dump() if overview.time else {}
    figures |= operators.metrics() if operators else {}
    return f"{json.dumps(harmless_copy(figures), indent=2, ensure_ascii=False)}\n".encode()


def answer(arguments: ReportArguments, workspace: Workspace) -> ReportReply:
    folder = OutputFolder(
        workspace.host(arguments, bool(arguments.launcher and arguments.runs_source)).cwd, arguments.output_dir
    )
    readme = folder.readme(arguments.readme) if arguments.readme is not None else None
    opened = workspace.open(arguments, "full")
    files: dict[str, bytes] = {}
    if overview := overview_without_kernels(opened, arguments):
        kernel, warnings = None, []
        summary = opening = about_program_alone(overview)
    else:
        kernel, overview, files = _about_kernel(opened, arguments)
        subject, roofline, diagnosis = kernel.subject, kernel.roofline, overview.kernel
        warnings = roofline.warnings + missing_figures(subject, roofline)
        summary = opening = about_overview(subject, overview)
        if roofline.bottleneck and not overview.program_leads:
            summary = verdict(subject.name, roofline, diagnosis.roof, subject.device.traits, diagnosis=diagnosis)
            summary += about_harness(overview)
    if scope := overview.scope:
        trace = trace_of(opened.profile.device, scope, overview.findings, kernel.subject if kernel else None)
        files |= {TIMELINE_PICTURE: draw_step(scope), TRACE: trace.content}
        warnings = [*trace.notes, *scope.notes, *warnings]
    device = kernel.device if kernel else opened.profile.device
    operators = _about_operators(scope, device, arguments.peak_tflops) if scope else None
    warnings += [operators.counts.lacks] if operators and operators.counts.lacks else []
    report = Report(
        opening + about_counts(opened.counts),
        overview,
        kernel,
        about_program(overview.time) if overview.time and not overview.program_leads else "",
        call_sites(scope) if scope else [],
        [*caveats_of(opened.profile), *opened.notes, *overview.not_assessed, *overview.kernel.not_assessed, *warnings],
        operators,
    )
    files |= {TEXT: report.markdown().encode(errors="replace"), METRICS: _metrics(opened, kernel, overview, operators)}
    moved = folder.write_report(files)
    paths = [folder.path / name for name in REPORT_FILES if name in files]
    if readme:
        moved += folder.update(readme, report.markdown(2, os.path.relpath(folder.path, readme.parent)))
        paths.append(readme)
    return opened.stamp(
        ReportReply(
            summary=f"Wrote {len(paths)} files. {summary}",
            kernel=kernel.subject.name if kernel else None,
            files=list(map(str, paths)),
            metrics=kernel.metrics if kernel else None,
            warnings=moved + warnings,
        )
    )

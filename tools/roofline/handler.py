"""The roofline tool's two answers: about a captured launch, and about expressions or a copy alone."""

from dataclasses import replace

from stallwise.analysis.diagnosis import diagnose
from stallwise.analysis.launches.selection import Subject
from stallwise.analysis.roofline.algorithm import (
    BlockWork,
    algorithm_alone,
    algorithm_beside_capture,
    expression_caveats,
    filled_in,
    point_fields,
)
from stallwise.analysis.roofline.expressions import evaluate
from stallwise.analysis.roofline.of_operator import with_operator
from stallwise.analysis.roofline.position import Overrides, counted_in_own_run, missing_figures, roofline_of
from stallwise.analysis.roofline.products import device_named
from stallwise.analysis.roofline.stop import Roof, roof_filled
from stallwise.analysis.timeline.arithmetic import counts_of
from stallwise.analysis.timeline.scope import scope_of
from stallwise.backends.copy_ceiling import measure_copy
from stallwise.reports.roofline_text import verdict
from stallwise.schemas.counters import Device
from stallwise.schemas.reply import Next
from stallwise.schemas.roofline import AlgorithmRoofline, Roofline, RooflineReply
from stallwise.schemas.units import format_number, ratio
from stallwise.tools.common.opened import Opened
from stallwise.tools.common.operator_wording import about_arithmetic
from stallwise.tools.common.wording import BOTTLENECK_PAGE
from stallwise.tools.common.workspace import Workspace
from stallwise.tools.roofline import RooflineArguments


def _block_work(arguments: RooflineArguments) -> BlockWork:
    def count(name: str, text: str | None) -> float | None:
        return None if text is None else evaluate(name, text, arguments.variables or {})

    return BlockWork(
        flops=count("flops_expr", arguments.flops_expr),
        moved_bytes=count("bytes_expr", arguments.bytes_expr),
        blocks=arguments.grid_blocks,
        time_us=arguments.time_ms and arguments.time_ms * 1e3,
        unit=arguments.unit,
    )


def _overrides(arguments: RooflineArguments) -> Overrides:
    return Overrides(arguments.dtype, arguments.peak_tflops, arguments.peak_gbps, arguments.gpu_model)


def _copy_alone(size_bytes: int, memcpy_gbps: float) -> RooflineReply:
    summary = (
        f"A copy that reads plus writes {size_bytes:,} bytes runs at {format_number(memcpy_gbps, 'GB/s')} on this GPU. "
        "A kernel that moves as much can hope for about that."
    )
    return RooflineReply(summary=summary, memcpy_gbps=memcpy_gbps)


def _measure(arguments: RooflineArguments, workspace: Workspace) -> float | None:
    if arguments.size_bytes is None:
        return None
    with workspace.on_gpu(arguments) as (vendor, host):
        return measure_copy(vendor, arguments.size_bytes, host, workspace.store.subfolder("cache"))


def _lacking(arguments: RooflineArguments, needed: AlgorithmRoofline) -> list[str]:
    wanted = {
        "time_ms": needed.time_us,
        "flops_expr": needed.flops,
        "bytes_expr": needed.moved_bytes,
        "gpu_model (or peak_tflops and peak_gbps)": arguments.gpu_model or (needed.peak_tflops and needed.peak_gbps),
    }
    names = [name for name, value in wanted.items() if value is None]
    return [f"For the whole roofline, also pass {', '.join(names)}."] if names else []


def from_expressions(arguments: RooflineArguments, workspace: Workspace) -> RooflineReply:
    work = _block_work(arguments)
    needed = algorithm_alone(work, _overrides(arguments))
    memcpy_gbps = _measure(arguments, workspace)
    if arguments.size_bytes and memcpy_gbps and not arguments.has_expression:
        return _copy_alone(arguments.size_bytes, memcpy_gbps)
    roofline = Roofline(
        **point_fields(needed),
        gpu=arguments.gpu_model,
        memcpy_gbps=memcpy_gbps,
        memcpy_pct=ratio(needed.gbps, memcpy_gbps, 100),
        warnings=expression_caveats(work, needed, None) + _lacking(arguments, needed),
    )
    reply = RooflineReply(
        **dict(roofline), summary=verdict("By these expressions the kernel", roofline, roof_filled(roofline))
    )
    reply.next = [Next.reading("Counters show what the hardware did: pass `command` or `profile` too", BOTTLENECK_PAGE)]
    if arguments.plot:
        from stallwise.reports.plot import draw

        reply.image_png = draw("by the expressions", roofline)
    return reply


def _beside(needed: AlgorithmRoofline) -> str | None:
    excess = {"operations": needed.flops_done_per_needed, "bytes": needed.bytes_moved_per_needed}
    parts = [f"{format_number(times)} times the {what}" for what, times in excess.items() if times is not None]
    if not parts:
        return None
    least = (
        f", which would take {format_number(needed.least_time_us, 'us')} on the roof" if needed.least_time_us else ""
    )
    return f"That is {' and '.join(parts)} that the algorithm needs{least}."


def _next_step(opened: Opened, subject: Subject, roofline: Roofline, stop_at: Roof | None, launch: int | None) -> Next:
    lacks_figures = roofline.bottleneck is None and None in (roofline.flops, roofline.moved_bytes, roofline.time_us)
    if lacks_figures and not counted_in_own_run(subject):
        return opened.recapture(subject, "roofline")
    why = "Check that the work at the roof is all needed" if stop_at else "Find the cause, its line and its gain"
    return opened.call("diagnose", why, kernel_filter=subject.name, launch=launch)


def _add_program(reply: RooflineReply, opened: Opened, device: Device, peak_tflops: float | None) -> None:
    if not (scope := scope_of(opened.profile)):
        return
    counts = counts_of(scope, device, peak_tflops)
    for name, value in counts.figures:
        setattr(reply, name, value)
    reply.summary += about_arithmetic(counts)
    reply.warnings += [counts.lacks] if counts.lacks else []
    if counts.families:
        reply.next.append(opened.call("analyze_timeline", "Every operator against its roof", group_by="operator"))


def from_profile(arguments: RooflineArguments, workspace: Workspace) -> RooflineReply:
    work, overrides = _block_work(arguments), _overrides(arguments)
    if overrides.gpu_model:
        device_named(overrides.gpu_model)  # a mistake shows before the program is run
    opened = workspace.open(arguments, "counters")
    subject = opened.select(arguments.kernel_filter, arguments.launch)
    needed = None
    if arguments.has_expression:  # `dtype` then describes the expression, not the counters
        roofline = roofline_of(
            subject, Overrides(None, overrides.peak_tflops, overrides.peak_gbps, overrides.gpu_model)
        )
        needed = algorithm_beside_capture(work, overrides, subject, roofline)
        roofline.warnings += expression_caveats(work, needed, subject)
        roofline = counted = filled_in(roofline, needed)
    else:
        counted = roofline_of(subject, overrides)
        roofline = with_operator(subject, overrides, counted)
    roofline.warnings += missing_figures(subject, roofline)
    diagnosis = diagnose(subject, opened.source_root, replace(overrides, dtype=None))
    # Where the capture has no counts, the expressions alone can show a roof.
    stop_at = (
        roof_filled(roofline) if needed and not diagnosis.findings and not diagnosis.bottleneck else diagnosis.roof
    )
    beside = _beside(needed) if needed else None
    reply = RooflineReply(
        **dict(roofline),
        summary=verdict(subject.name, roofline, stop_at, subject.device.traits, beside, diagnosis),
        kernel=subject.name,
        launch=subject.launch,
        algorithm=needed,
        next=[_next_step(opened, subject, counted, stop_at, arguments.launch)],
    )
    _add_program(reply, opened, overrides.device(subject), overrides.peak_tflops)
    if arguments.plot:
        from stallwise.reports.plot import Point, draw, other_kernels

        wanted = [Point("what the algorithm needs", needed)] if needed else []
        reply.image_png = draw(subject.name, roofline, wanted + other_kernels(subject, overrides), subject)
    return opened.stamp(reply)


def answer(arguments: RooflineArguments, workspace: Workspace) -> RooflineReply:
    return from_profile(arguments, workspace) if arguments.has_source else from_expressions(arguments, workspace)

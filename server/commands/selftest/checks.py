"""Each capture path, and the known answers that it must give."""

import math
import shlex
from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import Any

from stallwise.schemas.capture import Detection, Gpu
from stallwise.schemas.errors import CaptureError, InputError
from stallwise.schemas.findings import ApplicationReply
from stallwise.schemas.timeline import NO_ROW
from stallwise.schemas.vendors import TRAITS
from stallwise.server.commands.selftest import program
from stallwise.server.commands.selftest.privacy import remote_names
from stallwise.server.commands.selftest.program import Measured
from stallwise.server.commands.selftest.session import Session

TIME_FACTOR = 1.8  # between two runs, whose clocks may differ
COPY_FACTOR = 1.5
OPERATIONS_WITHIN = 0.1
LEAST_BYTES, MOST_BYTES = 0.6, 1.35  # of the known bytes: L2 may still hold a third of the writes at the end
REGISTER_GRANULE = 24  # the largest in which any GPU allocates them
ALL_LINES = 20
SAMPLING_METHODS = ("stochastic", "host_trap")
_WITHOUT_OPERATION_COUNTERS = "gfx1"  # RDNA


def _problems(found: Detection) -> str:
    return " ".join(f"{each.problem} {each.remedy}" for each in found.problems)


def _detect(session: Session) -> list[Gpu]:
    """The GPUs that a capture may be given."""
    reply = session.call("detect_gpu", launcher=session.run.launcher)
    session.detection = found = Detection(gpus=reply.gpus, profilers=reply.profilers, problems=reply.problems)
    if not found.gpus:
        raise CaptureError(_problems(found))
    profiled = {profiler.vendor for profiler in found.profilers}
    vendor = next((gpu for gpu in found.gpus if gpu.vendor in profiled), found.gpus[0]).vendor
    listed = [gpu for gpu in found.gpus if gpu.vendor == vendor]
    if not (gpus := [gpu for gpu in listed if session.run.gpu in (None, gpu.index)]):
        raise InputError(f"There is no GPU {session.run.gpu}. Give --gpu one of {[gpu.index for gpu in listed]}.")
    names = dict.fromkeys(f"{gpu.name} ({gpu.arch})" for gpu in gpus)
    profilers = [f"{each.name} {each.version or ''}".strip() for each in found.profilers if each.collects]
    session.add("works", "GPU and profilers", got=", ".join([*names, *profilers]), reason=_problems(found) or None)
    return gpus


def _build_and_measure(session: Session, gpus: list[Gpu]) -> Measured:
    with session.on_gpu() as (_, host):
        if host.local is not host:
            session.remote_names = remote_names(host)
        if host.tasks > 1:
            raise InputError(f"The launcher starts {host.tasks} tasks. Have it start one, as with -n 1.")
        compiler = program.COMPILERS[TRAITS[gpus[0].vendor].runtime]
        archs = sorted({gpu.arch for gpu in gpus if gpu.arch})
        session.versions["compiler"] = program.build(compiler, archs, host, session.folder)
        session.add("works", "build", got=session.versions["compiler"])
        measured = program.measure(host, session.folder)
    session.add("works", "run without a profiler", got=f"the right results, {measured.kernel_us:,.0f} us a launch")
    return measured


def _expect_time(session: Session, what: str, measured: Measured, got_us: float | None) -> None:
    session.expect_between(what, measured.kernel_us / TIME_FACTOR, measured.kernel_us * TIME_FACTOR, got_us)


def _size(shape: str | None) -> int | None:
    return math.prod(map(int, shape.split(","))) if shape else None


def _place(row: Any) -> str:
    return f"{PurePosixPath(row.file).name}:{row.line_number}" if row.file else "no line"


def _expect_line(session: Session, lines: Sequence[Any]) -> None:
    """Which line leads depends on the GPU, since the loads wait for the faulty line's conflicts too."""
    places, known = list(dict.fromkeys(map(_place, lines))), program.faulty_line()
    session.judge("source lines", f"{known} among them", ", ".join(places) or None, known in places)


def _timeline(session: Session, measured: Measured) -> None:
    reply = session.capture("analyze_timeline")
    if not (timeline := session.open_profile(reply.profile_id).timeline):
        return session.not_collected()
    kernel = session.call("list_kernels", profile=reply.profile_id, kernel_filter=program.KERNEL).kernels[0]
    session.expect("launches", program.LAUNCHES, kernel.launches)
    session.expect("blocks", program.BLOCKS, _size(kernel.shapes[0].grid))
    session.expect("threads per block", program.THREADS, _size(kernel.shapes[0].block))
    _expect_time(session, "kernel time, us", measured, kernel.shapes[0].median_us)
    session.expect_between("steps", program.LAUNCHES / 2, program.LAUNCHES, reply.steps)
    ops = timeline.gpu_ops
    sizes = ops.loc[ops["direction"] == "to_device", "bytes"]
    if sizes.notna().any():
        session.expect("bytes copied to the GPU", program.UPLOADED_BYTES, int(sizes.max()))
    else:  # rocprofv3's table has no sizes
        session.judge("copies to the GPU", "at least 1", str(len(sizes)), len(sizes) > 0)
    # The host may be recorded only in stretches.
    joined = int(((ops["kind"] == "kernel") & (ops["call"] != NO_ROW)).sum())
    session.judge("launches with their host call", "at least 1", str(joined), joined > 0)


def _counters(session: Session, measured: Measured, deep: ApplicationReply, gpus: list[Gpu]) -> None:
    if deep.counts == "derived":
        session.capture("pc_sampling")  # which cannot do without them, so its error has the cause and the remedy
        return session.not_collected(warnings=deep.warnings)
    counted = session.call("roofline", profile=deep.profile_id, kernel_filter=program.KERNEL)
    if not deep.metrics or (counted.flops is None and counted.moved_bytes is None):
        return session.not_collected(warnings=deep.warnings)
    if counted.flops is None and any((gpu.arch or "").startswith(_WITHOUT_OPERATION_COUNTERS) for gpu in gpus):
        session.add("skipped", "operations", reason="RDNA GPUs have no counters for them.")
    else:
        low, high = (program.ELEMENTS * (1 + sign * OPERATIONS_WITHIN) for sign in (-1, 1))
        session.expect_between("operations", low, high, counted.flops)
    _expect_bytes_and_resources(session, measured, counted, deep.metrics)


def _expect_bytes_and_resources(session: Session, measured: Measured, counted: Any, metrics: Any) -> None:
    for what, got in (("bytes read", counted.read_bytes), ("bytes written", counted.written_bytes)):
        session.expect_between(what, program.MATRIX_BYTES * LEAST_BYTES, program.MATRIX_BYTES * MOST_BYTES, got)
    session.expect("shared bytes per block", program.SHARED_BYTES, metrics.shared_bytes_per_block)
    registers = metrics.registers_per_thread
    session.expect_between("registers", measured.registers, measured.registers + REGISTER_GRANULE - 1, registers)


def _source_lines(session: Session, deep: ApplicationReply) -> None:
    if not deep.hotspots:
        return session.not_collected(warnings=deep.warnings)
    _expect_line(session, deep.hotspots)
    findings = session.call("diagnose", profile=deep.profile_id, kernel_filter=program.KERNEL).findings
    found = [f"{each.cause} at {_place(each)}" for each in findings]
    known = f"{program.CAUSE} at {program.faulty_line()}"
    session.judge("cause", known, ", ".join(found) or "none", known in found)


def _derived_counts(session: Session, measured: Measured) -> None:
    reply = session.capture("profile_application", counters=False, kernel_filter=program.KERNEL, top_n=ALL_LINES)
    if reply.counts != "derived":
        return session.not_collected()
    counted = session.call("roofline", profile=reply.profile_id, kernel_filter=program.KERNEL)
    _expect_bytes_and_resources(session, measured, counted, reply.metrics)
    _source_lines(session, reply)


def _samples(session: Session, reply: Any, method: str) -> None:
    if not reply.total_samples:
        return session.not_collected()
    if reply.method != method:
        return session.add("failed", reason=f"{reply.method} sampling was used. {' '.join(reply.warnings)}")
    session.add("works", "samples", got=f"{reply.total_samples:,}")
    _expect_line(session, reply.hotspots)
    if method != "host_trap":  # which gives none
        kinds = [reason.reason for reason in reply.stall_reasons or []]
        session.judge("stall reasons", "memory among them", ", ".join(dict.fromkeys(kinds)) or None, "memory" in kinds)


def _thread_trace(session: Session) -> None:
    reply = session.capture("att_summary", kernel_filter=program.KERNEL)
    session.judge("waves", "at least 1", None if reply.waves is None else f"{reply.waves:,}", bool(reply.waves))
    _expect_line(session, session.call("att_summary", profile=reply.profile_id, view="lines", top_n=ALL_LINES).lines)


def _instructions_in_own_runs(session: Session) -> None:
    """For a profiler that runs the program once for each way of looking inside a kernel."""
    offered = {name for profiler in session.detection.profilers for name in profiler.collects}
    unlisted = f"detect_gpu does not list it for this GPU. {_problems(session.detection)}".strip()
    for method in SAMPLING_METHODS:
        if f"pc_sampling_{method}" not in offered:
            session.skip({f"pc sampling, {method}": unlisted})
            continue
        with session.path(f"pc sampling, {method}"):
            reply = session.capture("pc_sampling", method=method, kernel_filter=program.KERNEL, top_n=ALL_LINES)
            _samples(session, reply, method)
    if "thread_trace" not in offered:
        return session.skip({"thread trace": unlisted})
    with session.path("thread trace"):
        _thread_trace(session)


def _instructions_in_deep_pass(session: Session, deep: ApplicationReply | None) -> None:
    if not deep or deep.counts == "derived" or not deep.metrics or deep.metrics.gbps is None:
        reason = "It comes from the same run as the counters, which failed."
        return session.skip({"source lines": reason, "pc sampling": reason})
    with session.path("source lines"):
        _source_lines(session, deep)
    with session.path("pc sampling"):
        reply = session.call("pc_sampling", profile=deep.profile_id, kernel_filter=program.KERNEL, top_n=ALL_LINES)
        _samples(session, reply, "warp_sampling")


def _copy_baseline(session: Session, measured: Measured, deep: ApplicationReply | None) -> None:
    gbps = deep.metrics.memcpy_gbps if deep and deep.metrics else None
    gbps = gbps or session.call_on_gpu("roofline", size_bytes=2 * program.MATRIX_BYTES).memcpy_gbps
    session.expect_between("GB/s", measured.copy_gbps / COPY_FACTOR, measured.copy_gbps * COPY_FACTOR, gbps)


def _benchmark(session: Session, measured: Measured) -> None:
    """A wrong candidate takes three runs, where a verdict on speed would take dozens."""
    whole, half = (shlex.join(program.command(session.folder, n)) for n in (program.LAUNCHES, program.LAUNCHES // 2))
    reply = session.call_on_gpu("benchmark", baseline=whole, candidates=[half], output="stdout")
    result = reply.results[0]
    if result.verdict == "failed":
        raise CaptureError(result.reason)
    session.expect("verdict on half of the work", "wrong", result.verdict)
    _expect_time(session, "step time, us", measured, reply.baseline_us if reply.timed_by == "step" else None)


def run_checks(session: Session) -> None:
    gpus, measured, deep = None, None, None
    with session.path("detection"):
        gpus = _detect(session)
    if not gpus:
        return session.skip({"every capture": "There is no GPU to run on."})
    with session.path("test program"):
        measured = _build_and_measure(session, gpus)
    if not measured:
        return session.skip({"every capture": "There is no program to profile."})
    with session.path("timeline"):
        _timeline(session, measured)
    with session.path("counters"):
        deep = session.capture("profile_application", kernel_filter=program.KERNEL, top_n=ALL_LINES)
        _counters(session, measured, deep, gpus)
    if TRAITS[gpus[0].vendor].has_thread_trace:
        _instructions_in_own_runs(session)
    else:
        _instructions_in_deep_pass(session, deep)
    if any("derived_counts" in each.collects and each.vendor == gpus[0].vendor for each in session.detection.profilers):
        with session.path("derived counts"):
            _derived_counts(session, measured)
    with session.path("copy baseline"):
        _copy_baseline(session, measured, deep)
    with session.path("benchmark"):
        _benchmark(session, measured)

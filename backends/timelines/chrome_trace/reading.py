"""From a trace, or a folder with one for each rank, to a Profile."""

import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import msgspec

from stallwise.backends.other_formats import refuse_other_profile
from stallwise.backends.ranks import rank_in_name
from stallwise.backends.timelines.chrome_trace import files
from stallwise.backends.timelines.chrome_trace.document import (
    Document,
    damaged,
    head_of,
    is_trace,
    load,
    no_gpu_work,
    refuse_stump,
    unwrap_args,
)
from stallwise.backends.timelines.chrome_trace.events import Trace
from stallwise.backends.timelines.chrome_trace.jax import read_jax
from stallwise.backends.timelines.chrome_trace.kineto import read_kineto
from stallwise.backends.timelines.chrome_trace.recordings import Recording, recordings_of
from stallwise.backends.timelines.chrome_trace.untimed import Untimed
from stallwise.backends.timelines.folders import APART_IN_TIME, joined_runs_note, listed, notes_of_ranks
from stallwise.backends.timelines.joining import profile_of
from stallwise.backends.timelines.merging import merged, tables_of
from stallwise.schemas.errors import InputError
from stallwise.schemas.profile import Profile

MAX_FAILURES_SHOWN = 2


@contextmanager
def _without_gc() -> Iterator[None]:
    """Each collection would walk the lists of all events."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _read_recording(path: Path, recording: Recording, document: Document) -> Trace | None:
    untimed = Untimed(path, recording.events)
    trace = read_kineto(recording, document, untimed) or read_jax(document, untimed)
    notes = untimed.notes(has_work=trace is not None and not trace.timeline.gpu_ops.empty)
    if trace is None or trace.timeline.gpu_ops.empty:
        return None
    trace.notes += notes
    trace.unmeasured = untimed.work
    return trace


def _number_ranks(traces: Sequence[Trace], ranks: Sequence[int | None]) -> str | None:
    """Of one file's recordings, whose header is only the first one's. Gives what the user must know."""
    note = None
    if not files.overlap_in_time(traces):
        note = joined_runs_note(len(traces))
    elif None in ranks:
        gpus = [int(trace.timeline.gpu_ops["device"].min()) for trace in traces]
        are_apart = len(set(gpus)) == len(gpus)
        ranks = gpus if are_apart else range(len(traces))
        note = (
            f"The file joins {len(traces)} processes and does not name their ranks, so they are numbered by "
            f"{'their GPUs' if are_apart else 'their order in the file'}."
        )
    for trace, rank in zip(traces, ranks, strict=True):
        trace.rank = rank
    return note


def _read_traces(path: Path) -> list[Trace]:
    """One for each recording in the file."""
    refuse_other_profile(path, head_of(path))
    with _without_gc():
        document = load(path)
        try:
            is_from_perfetto = unwrap_args(document.trace_events)
            recordings = recordings_of(path, document.trace_events)
            read = [(trace, each.rank) for each in recordings if (trace := _read_recording(path, each, document))]
        except (msgspec.DecodeError, OverflowError, UnicodeDecodeError) as error:
            raise damaged(path, error) from None
    if not read:
        raise no_gpu_work(path)
    traces = [trace for trace, _ in read]
    notes = []
    if len(traces) > 1 and (note := _number_ranks(traces, [rank for _, rank in read])):
        notes.append(note)
    if is_from_perfetto:
        notes.append(
            "Perfetto exported this trace. It can round times to microseconds and drop events that overlap, and it "
            "drops the GPU's name. Pass the profiler's own file for exact figures."
        )
    for trace in traces:
        trace.notes += notes
    return sorted(traces, key=lambda trace: trace.rank or 0)


def _profile(traces: Sequence[Trace], notes: list[str]) -> Profile:
    """Times count from the first event, so that they stay exact as floats."""
    origin = min(
        (trace.base_ns or 0) + int(table["start_ns"].min())
        for trace in traces
        for table in tables_of(trace.timeline)
        if len(table)
    )
    pids = [trace.pid for trace in traces if trace.pid is not None and trace.pid >= 0]
    processes = pids if len(set(pids)) == len(traces) else range(len(traces))
    for trace, process in zip(traces, processes, strict=True):
        for table in tables_of(trace.timeline):
            table["process"] = process
            for column in ("start_ns", "end_ns"):
                table[column] = table[column].to_numpy() + ((trace.base_ns or 0) - origin)
        if trace.rank is not None:
            trace.timeline.ranks = {process: trace.rank}
    timeline = merged([trace.timeline for trace in traces])
    profile = profile_of(timeline, traces[0].device)
    for trace in traces:
        trace.unmeasured.add_to(profile, trace.rank)
    own_notes = notes_of_ranks([(trace.rank, trace.notes) for trace in traces])
    profile.notes = [*notes, *own_notes]
    return profile


def _read_folder(folder: Path) -> Profile | None:
    paths, unknown, copies = files.traces_in(folder)
    if not (paths or unknown):
        return None
    traces: dict[Path, Trace] = {}
    joined: dict[Path, list[Trace]] = {}  # SGLang writes the merged file beside those of its ranks
    failures = [f"{path} is empty, cut short or not a trace. Copy or export it again." for path in unknown]
    for path in paths:
        try:
            found = _read_traces(path)
        except InputError as error:
            failures.append(str(error))
            continue
        if len(found) > 1:
            joined[path] = found
            continue
        traces[path] = trace = found[0]
        if trace.rank is None:
            trace.rank = rank_in_name(str(path.relative_to(folder)))
        files.require_one_run(traces, folder)
    reasons = " ".join(failures[:MAX_FAILURES_SHOWN])
    if not (traces or joined):
        raise InputError(reasons)
    if not traces and len(joined) > 1:
        raise InputError(f"{folder} holds several merged traces: {listed(joined, folder)}. Pass one file.")
    chosen = list(traces.values()) or joined.popitem()[1]

    notes = []
    if failures:
        notes.append(f"Left out {len(failures)} of the folder's {len(paths) + len(unknown)} traces. {reasons}")
    in_rank_order = sorted(chosen, key=lambda trace: trace.rank or 0)
    if (world_size := in_rank_order[0].world_size or 0) > len(chosen):
        notes.append(f"The traces cover {len(chosen)} of the job's {world_size} ranks.")
    if len(traces) > 1 and not files.overlap_in_time(in_rank_order):
        notes.append(APART_IN_TIME)
    return replace(_profile(in_rank_order, notes), files=[*set(paths) - set(joined), *unknown, *copies])


def read(path: Path) -> Profile | None:
    if path.is_dir():
        return _read_folder(path)
    if path.name.endswith(files.XPLANE_SUFFIX):
        raise files.xplane_refusal(path)
    if is_trace(head := head_of(path)):
        return _profile(_read_traces(path), [])
    refuse_other_profile(path, head)
    refuse_stump(path, head)
    return None

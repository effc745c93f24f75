"""A timeline as a trace that Perfetto opens, with the analysis marked on it."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from stallwise.analysis.intervals import NEVER, Busy, Ints
from stallwise.analysis.launches.selection import Subject
from stallwise.analysis.timeline.findings.stretches import examined_steps, fault_stretches
from stallwise.analysis.timeline.frames import stack_of_calls, stack_of_ops
from stallwise.analysis.timeline.scope import Scope
from stallwise.analysis.timeline.work import busy_of, chosen, looked_up
from stallwise.reports.labels import place_names, runs_of, work_names
from stallwise.reports.trace_events import TraceEvents
from stallwise.schemas.counters import Device
from stallwise.schemas.findings import Finding
from stallwise.schemas.report import TRACE
from stallwise.schemas.timeline import NO_ROW, Timeline

MAX_GPU_OPS = 100_000
MAX_HOST_EVENTS = 150_000
MAX_LONG_STRETCHES = 1000  # of phases, outside the part that a cut trace holds
ANALYSIS = "Analysis by stallwise"
_EDGES = ["start_ns", "end_ns"]


class Trace(NamedTuple):
    content: bytes
    notes: list[str]  # what it leaves out


def _table(stretches: Busy, name: str, **details: object) -> pd.DataFrame:
    return pd.DataFrame({"start_ns": stretches.starts, "end_ns": stretches.ends, "name": name, **details})


def _around(starts: Ints, anchors: list[tuple[int, int]], most: int) -> Busy | None:
    """Windows around the anchors, in which at most so many events start. None if all of them fit."""
    if len(starts) <= most:
        return None
    starts, share, windows = np.sort(starts), most // len(anchors), NEVER
    for first, stop in np.searchsorted(starts, anchors).tolist():
        first = min(max(first - max(share - (stop - first), 0) // 2, 0), len(starts) - share)
        windows |= Busy.between(starts[first], starts[first + share] if first + share < len(starts) else starts[-1] + 1)
    return windows


def _within(table: pd.DataFrame, windows: Busy | None, most: int) -> pd.DataFrame:
    if windows is None:
        return table
    starts, ends = (table[edge].to_numpy() for edge in _EDGES)
    return chosen(table, windows.within(starts, np.maximum(ends, starts + 1)) > 0).head(most)


def _who(timeline: Timeline, process: int) -> str:
    return f"Rank {timeline.ranks[process]}, process {process}" if process in timeline.ranks else f"Process {process}"


def _numbered(noun: str, number: int) -> str:
    return noun if number == NO_ROW else f"{noun} {number}"


def _add_phases(events: TraceEvents, scope: Scope, windows: Busy | None, examined: list[int]) -> None:
    phases = pd.concat([_table(each.stretches, each.name) for each in scope.phases], ignore_index=True)
    longest = (phases["end_ns"] - phases["start_ns"]).nlargest(MAX_LONG_STRETCHES).index
    events.add(ANALYSIS, "Phases", "phase", phases.loc[longest.union(_within(phases, windows, MAX_GPU_OPS).index)])
    tables = []
    for phase in scope.phases:
        if steps := phase.steps:
            own = pd.DataFrame({"start_ns": steps.start_ns[steps.indices], "end_ns": steps.end_ns[steps.indices]})
            own = _within(own, windows, MAX_GPU_OPS)
            marks = np.where(own["start_ns"].isin(examined), " (examined)", "")
            names = [f"step {number + 1}{mark}" for number, mark in zip(own.index, marks, strict=True)]
            tables.append(own.assign(name=names, phase=phase.name))
    if tables:
        events.add(ANALYSIS, "Steps", "step", pd.concat(tables))


def _add_findings(
    events: TraceEvents, findings: list[Finding], stretches: dict[str, Busy], launches: Busy, windows: Busy | None
) -> None:
    for rank, finding in enumerate(findings, 1):
        where = stretches[finding.cause] if finding.level == "program" else launches
        slices = _table(where, finding.cause, **finding.model_dump(include={"function", "line_number", "wall_speedup"}))
        events.add(ANALYSIS, f"Finding {rank}: {finding.cause}", "finding", _within(slices, windows, MAX_GPU_OPS))


def _add_gpus(events: TraceEvents, timeline: Timeline, ops: pd.DataFrame) -> None:
    operators = looked_up(timeline.calls["operator"].to_numpy(), ops["call"].to_numpy())
    names = work_names(timeline, ops)
    details = ops[[*_EDGES, "grid", "block", "bytes"]].assign(
        name=names,
        full_name=ops["name"].where(ops["name"] != names),
        launch=ops["launch"].astype("Int64").where(ops["launch"] != NO_ROW),
        operator=np.append(timeline.operators["name"].to_numpy(), "")[operators],
        call_site=place_names(timeline, pd.Series(stack_of_ops(timeline)[ops.index], ops.index)),
        kind=ops["kind"],
    )
    for _, own in details.groupby([ops["process"], ops["device"], ops["stream"]]):
        process, device, stream = ops.loc[own.index[:1], ["process", "device", "stream"]].to_numpy()[0].tolist()
        group, track = f"{_who(timeline, process)}: {_numbered('GPU', device)}", _numbered("Stream", stream)
        events.add(group, f"{track}: call sites", "call site", runs_of(own, own["call_site"]))
        events.add(group, track, "gpu", own)


def _add_hosts(events: TraceEvents, timeline: Timeline, tables: list[pd.DataFrame]) -> None:
    spans, ranges, operators, calls = tables
    calls = calls.assign(call_site=place_names(timeline, pd.Series(stack_of_calls(timeline)[calls.index], calls.index)))
    # An operator's calls lie inside it, so one track shows both.
    tracks = {
        "code": spans.assign(name=place_names(timeline, spans["stack"])),
        "ranges": ranges,
        "calls": pd.concat([operators, calls]),
    }
    shown = [*_EDGES, "name", "call_site", "process", "thread"]
    every = pd.concat([table.filter(shown).assign(track=name) for name, table in tracks.items()], ignore_index=True)
    for _, own in every.groupby(["process", "thread", "track"]):
        process, thread, track = (own.pop(column).iloc[0] for column in ("process", "thread", "track"))
        slices = runs_of(own, own["name"], gaps_count=True) if track == "code" else own
        group = f"{_who(timeline, process)}: host"
        events.add(group, f"{_numbered('Thread', thread)}: {track}", "host", slices, nested=track != "code")


def _launches(scope: Scope, subject: Subject | None) -> Busy:
    """Those that a kernel's findings are about: its own, of the same shape."""
    if not subject:
        return NEVER
    ops = chosen(scope.timeline.gpu_ops, scope.timeline.gpu_ops["name"] == subject.kernel)
    alike = (ops["grid"].fillna("") == (subject.grid or "")) & (ops["block"].fillna("") == (subject.block or ""))
    return busy_of(chosen(ops, alike))


def trace_of(device: Device, scope: Scope, findings: list[Finding], subject: Subject | None) -> Trace:
    """A long recording is cut to the time around the steps that the findings rest on."""
    timeline, choices = scope.timeline, examined_steps(scope)
    anchors = [(each.step.start_ns, each.step.end_ns) for each in choices if each.step and each.total_us]
    anchors = anchors or [(int((scope.covered.stretches or scope.span).starts[0]), scope.gpu.recording[1])]
    recorded = Busy.between(*scope.gpu.recording) if timeline.window_ns else None
    host = [timeline.host_spans, timeline.ranges, timeline.operators, timeline.calls]
    host = [_within(table, recorded, len(table)) for table in host]
    gpu_windows = _around(timeline.gpu_ops["start_ns"].to_numpy(), anchors, MAX_GPU_OPS)
    host_windows = _around(np.concatenate([table["start_ns"] for table in host]), anchors, MAX_HOST_EVENTS)
    ops = _within(timeline.gpu_ops, gpu_windows, MAX_GPU_OPS)
    kept = [_within(table, host_windows, MAX_HOST_EVENTS) for table in host]
    causes = [each.cause for each in findings if each.level == "program"]
    stretches = fault_stretches(device, scope, causes, choices, gpu_windows)

    # A step may begin before the first record, and Perfetto drops what begins before 0.
    marks = [*stretches.values(), *(each.steps.windows(each.steps.indices) for each in scope.phases if each.steps)]
    tables = [timeline.gpu_ops, *host, *(_table(each, "") for each in (*marks, Busy.between(*scope.gpu.recording)))]
    first = min(int(table["start_ns"].min()) for table in tables if len(table))
    last = max(int(table["end_ns"].max()) for table in tables if len(table))
    events, notes = TraceEvents(first), []
    _add_phases(events, scope, gpu_windows, [each.step.start_ns for each in choices if each.step])
    _add_findings(events, findings, stretches, _launches(scope, subject), gpu_windows)
    for what, windows, count, total in (
        ("GPU operations", gpu_windows, len(ops), len(timeline.gpu_ops)),
        ("host events", host_windows, sum(map(len, kept)), sum(map(len, host))),
    ):
        if windows is not None:
            events.add(ANALYSIS, f"Left out: {what}", "cut", _table(windows.gaps(first, last), f"{what} left out"))
            notes.append(f"{count:,} of the {total:,} {what}")
    _add_gpus(events, timeline, ops)
    _add_hosts(events, timeline, kept)
    note = (
        f"{TRACE} holds {' and '.join(notes)}: those around the steps that the findings rest on. It marks the time "
        "that is left out; the report's figures cover that too. Pass launch_skip and launch_count for another part."
    )
    return Trace(events.encode(), [note] if notes else [])

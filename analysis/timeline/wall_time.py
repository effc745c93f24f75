"""What a program's wall time goes to: an idle GPU, copies, communication or computing."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import pandas as pd

from stallwise.analysis.intervals import Busy
from stallwise.analysis.timeline.frames import MAX_FUNCTION_CHARACTERS, user_frame
from stallwise.analysis.timeline.gpu_time import GpuTime
from stallwise.analysis.timeline.holes import LEFT_OUT
from stallwise.analysis.timeline.phases import BETWEEN, END, PROFILER, UNSOUND, Phase
from stallwise.analysis.timeline.scope import Scope
from stallwise.analysis.timeline.work import busy_of, of_process
from stallwise.schemas.program import Bound, DeviceTime, PhaseTime, ProgramTime, WallTime
from stallwise.schemas.timeline import NO_ROW
from stallwise.schemas.units import clip

NEARLY_ALWAYS_BUSY = 0.9
STACKS_NAMED = 200
LEAST_USE = 0.01  # of the busiest GPU's time; a GPU with less is not one that the program works on
LEAST_LISTED = 0.005  # of the recording; smaller phases that do not repeat share one row


def _within(part: Busy, phase: Phase) -> int:
    return int(part.within(phase.stretches.starts, phase.stretches.ends).sum())


def shares_of(gpu: GpuTime, phase: Phase) -> dict[Bound, float]:
    """Fractions of its wall time, which add up to 1."""
    computing, not_copying, busy = (_within(part, phase) for part in (gpu.computing, gpu.not_copying, gpu.busy))
    if not (wall := max(phase.wall_ns, busy)):
        return {"gpu": 1.0, "host": 0.0, "transfer": 0.0, "communication": 0.0}
    for_peers = min(_within(gpu.for_peers, phase), wall - busy)
    return {
        "gpu": computing / wall,
        "host": (wall - busy - for_peers) / wall,
        "transfer": (busy - not_copying) / wall,
        "communication": (not_copying - computing + for_peers) / wall,
    }


def shares(scope: Scope) -> dict[Bound, float]:
    return shares_of(scope.gpu, scope.covered)


def in_use(times: Iterable[float]) -> list[float]:
    """Of each GPU's time, that of the GPUs that the program works on."""
    times = list(times)
    return [each for each in times if each >= LEAST_USE * max(times)]


def busy_share(gpu: GpuTime, phase: Phase) -> float:
    """The mean over the process's GPUs."""
    times = in_use(_within(each, phase) for each in gpu.by_device)
    return sum(times) / len(times) / max(phase.wall_ns, *times) if phase.wall_ns else 1.0


def _devices(scope: Scope) -> list[DeviceTime]:
    ops = scope.recorded.gpu_ops[["start_ns", "end_ns", "device"]].take(scope.ops.index.to_numpy())
    ops = ops.assign(rank=scope.ops["process"].map(scope.timeline.ranks).fillna(NO_ROW).astype(int))
    return [_device(own) for _, own in ops.groupby(["rank", "device"])]


def _device(ops: pd.DataFrame) -> DeviceTime:
    return DeviceTime(
        device=int(ops["device"].iloc[0]),
        rank=None if (rank := int(ops["rank"].iloc[0])) == NO_ROW else rank,
        span_us=int(ops["end_ns"].max() - ops["start_ns"].min()) / 1e3,
        busy_us=busy_of(ops).length / 1e3,
    )


def _largest(parts: dict[Bound, float]) -> Bound:
    return max(parts, key=lambda part: parts[part])


def _bound(scope: Scope, parts: dict[Bound, float]) -> Bound | None:
    """A lone launch fills its own span, whatever comes before and after it, unless it fills the recording too."""
    kinds = scope.timeline.gpu_ops["kind"][scope.gpu.sharing]
    lone = len(kinds) == 1 or (_largest(parts) == "gpu" and kinds.isin(["kernel", "graph"]).sum() == 1)
    shows_the_rest = (scope.timeline.calls["kind"] == "sync").any() and not scope.timeline.window_ns
    first, last = scope.gpu.recording
    fills = shows_the_rest and scope.covered.wall_ns > NEARLY_ALWAYS_BUSY * (last - first)
    return None if lone and not (scope.marked_by or fills) else _largest(parts)


def _function(scope: Scope, phase: Phase) -> str | None:
    spans = of_process(scope.timeline.host_spans, scope.process)
    times = phase.stretches.within(spans["start_ns"].to_numpy(), spans["end_ns"].to_numpy())
    by_stack = pd.Series(times[times > 0]).groupby(spans["stack"].to_numpy()[times > 0]).sum()
    functions: Counter[str] = Counter()
    for stack, time_ns in by_stack.nlargest(STACKS_NAMED).items():
        if frame := user_frame(scope.timeline, int(str(stack))):
            functions[frame.function] += time_ns
    named = [name for name, time_ns in functions.most_common(1) if 2 * time_ns > phase.wall_ns and name != "<module>"]
    return clip(named[0], MAX_FUNCTION_CHARACTERS) if named else None


def _row(scope: Scope, phase: Phase, total_ns: float) -> PhaseTime:
    steps, judged = phase.steps, phase.kind != "waiting" and phase.name not in (PROFILER, UNSOUND, LEFT_OUT)
    judged &= not scope.lacks_work
    parts = shares_of(scope.gpu, phase)
    return PhaseTime(
        name=phase.name,
        kind=phase.kind,
        steps=len(steps.indices) if steps else None,
        step_us=steps.step_us if steps else None,
        wall_us=phase.wall_ns / 1e3,
        share_pct=100 * phase.wall_ns / total_ns,
        bound=(_bound(scope, parts) if phase is scope.phase else _largest(parts)) if judged else None,
        gpu_busy_pct=100 * busy_share(scope.gpu, phase) if judged else None,
        function=_function(scope, phase) if phase.name in (BETWEEN, END) else None,
    )


def _rows(scope: Scope) -> list[PhaseTime]:
    """In the order in which they begin."""
    total_ns = sum(each.wall_ns for each in scope.phases)
    small = [
        each
        for each in scope.phases
        if each.kind == "once" and each is not scope.phase and each.wall_ns < LEAST_LISTED * total_ns
    ]
    listed = [each for each in scope.phases if len(small) < 2 or each not in small]
    listed.sort(key=lambda each: each.stretches.starts[0] if each.name != PROFILER else scope.gpu.recording[1])
    if len(small) > 1:
        stretches = small[0].stretches
        for each in small[1:]:
            stretches |= each.stretches
        listed.append(Phase("other", "once", stretches, moved_ns=sum(each.moved_ns for each in small)))
    return [_row(scope, each, total_ns) for each in listed]


def program_time(scope: Scope) -> ProgramTime:
    pace, steps, covered = scope.pace, scope.steps, scope.covered
    known: dict[str, Any] = {
        "phases": _rows(scope),
        "rank": pace.rank if pace else None,
        "others_wait_pct": 100 * pace.others_wait if pace and pace.others_wait else None,
        "waits_for_rank": pace.waits_for if pace else None,
        "devices": _devices(scope),
    }
    if not scope.phase:
        return ProgramTime(wall_us=scope.span.length / 1e3, **known)
    parts = shares(scope)
    # Everything is the span that the GPUs' own figures refer to, and the profiler's time is part of that.
    paused_ns = (scope.gpu.paused & scope.span).length - covered.moved_ns if scope.everything else 0
    return ProgramTime(
        wall_us=(covered.wall_ns + paused_ns) / 1e3,
        wall_time=WallTime(**{f"{part}_pct": 100 * share for part, share in parts.items()}),
        bound=_bound(scope, parts),
        gpu_busy_pct=100 * busy_share(scope.gpu, covered),
        steps=len(steps.indices) if steps else 0,
        step_us=scope.step_us,
        mean_step_us=scope.mean_step_us,
        phase=covered.name if covered is scope.phase else None,
        **known,
    )

"""Faults that leave the GPU waiting for the host."""

import re
from dataclasses import replace

import numpy as np

from stallwise.analysis.findings.calibration import fit, hardware, threshold
from stallwise.analysis.intervals import Busy
from stallwise.analysis.timeline.activities import Activity, of_stacks
from stallwise.analysis.timeline.findings.queues import is_async
from stallwise.analysis.timeline.findings.rule import Candidate, figure
from stallwise.analysis.timeline.findings.step import TypicalStep
from stallwise.analysis.timeline.frames import with_program_frame
from stallwise.schemas.timeline import NO_ROW
from stallwise.schemas.units import format_duration

_WAITING = re.compile(r" (block_until_ready|try_to_block)$")  # for another GPU, or for work that went unrecorded
_DECODING = re.compile(r"generation/utils")


def launch_overhead(step: TypicalStep) -> Candidate | None:
    replay, ops = step.replay, step.ops
    blocking = step.with_their_waits(replay.calls_of(step.of_family("upload"))) & replay.waits
    queued = ~(blocking | np.roll(blocking, -1))[replay.call] & (ops["bytes"] <= hardware.INLINE_COPY_BYTES).to_numpy()
    own_work = ~step.of_family("upload", "download", "collective") | (step.of_family("upload") & queued)
    own_work &= ~step.calls_of_kind("graph_launch")[replay.call]
    if step.has_calls:
        own_work &= ops["launched"].to_numpy()
    count = int(own_work.sum())
    if count < threshold.MIN_GRAPH_LAUNCHES:
        return None
    calls = (replay.calls_of(own_work) | step.calls_of_kind("other")) & ~replay.waits
    # A call that takes far longer than launches do is loading code, and a graph does not help with that.
    own = np.minimum(replay.own, threshold.HOST_WORK_US)
    cost = (replay.dispatch + own) * calls
    # The host's cost matters where the GPU ran dry.
    dry = np.clip(ops["idle_us"].to_numpy() - hardware.GPU_LEAD_IN_US, 0, cost[replay.call]) * own_work
    place = step.place_of(ops["stack"], dry if dry.any() else cost[replay.call] * own_work)
    fixed = replay.without_calls(calls)
    graphs = np.roll(replay.waits, 1) | replay.waits_before | (np.arange(len(calls)) == 0)
    fixed = replace(
        fixed,
        own=replay.own - own * calls,
        dispatch=fixed.dispatch + np.minimum(fit.GRAPH_LAUNCH_US * graphs, cost),
        lead_in=np.where(own_work, np.minimum(replay.lead_in, fit.GRAPH_LEAD_IN_US), replay.lead_in),
    )
    here = own_work & step.in_function(ops["stack"], place)
    tiny = here & step.of_family("elementwise", "reduction") & (replay.duration < threshold.TINY_KERNEL_US)
    by_tensor = (
        tiny.sum() >= threshold.MIN_FOREACH_KERNELS and dry[tiny].sum() >= threshold.FOREACH_SHARE * dry[here].sum()
    )
    if by_tensor:
        fixed = fixed.with_durations(tiny, replay.duration * fit.FOREACH_TIME_SHARE)
    case = "foreach" if by_tensor else "generate" if step.mentions(_DECODING, ops["stack"], own_work) else None
    kernel_us = float(np.median(replay.duration[own_work]))
    return Candidate(
        cause="launch_overhead",
        fixed=fixed,
        place=place,
        during=Busy.between(ops["start_ns"] - (dry * 1e3).astype(np.int64), ops["start_ns"]),
        occurrences=count,
        evidence=[
            figure("launches in a step", count, "launches"),
            figure("median kernel", kernel_us, "us"),
            figure("host time for each launch", cost.sum() / count, "us"),
        ],
        mechanism=f"The host spends {format_duration(cost.sum())} of a step on {count:,} launches, and half of them "
        f"run for {format_duration(kernel_us)} or less, so the GPU waits for the next one.{place.share_note}",
        case=case,
        keywords=["CUDA graph", "launch-bound", *(["foreach", "fused optimizer"] if by_tensor else [])],
        measured=step.has_calls,
        spread=True,
        on_host=True,
    )


def _mostly_in(stretches: Busy, others: Busy) -> bool:
    return (stretches & others).length > threshold.MOST * stretches.length


def host_work(step: TypicalStep) -> Candidate | None:
    replay = step.replay
    loads = step.calls_of_kind("load") & step.repeats
    long = replay.work > 0
    if not step.repeats and long.any():
        long &= replay.work < threshold.ONE_OFF_FACTOR * np.median(replay.work[long])
    work = replay.work * long + replay.own * loads
    if not work.any():
        return None
    stretches, gpu = step.before_calls(work > 0), step.scope.gpu
    stacks, weights = step.stacks_in(stretches)
    if not (seen := bool(weights.sum() > (0 if step.has_calls else threshold.MOST * work.sum()))):
        stacks, weights = step.calls["stack"].to_numpy(), work
    if step.mentions(_WAITING, stacks, weights) if seen else step.lacks_waits:
        return None
    # A thread that is only starting has none of the program's frames yet.
    named = with_program_frame(gpu.work.timeline, np.where(weights > 0, stacks, NO_ROW))
    exact = seen and bool(weights[named].sum() > threshold.NOTABLE * weights.sum())
    place = (
        step.place_of(stacks, weights * named)
        if exact
        else replace(step.place_of(step.calls["stack"], work), inferred=True)
    )
    activities = of_stacks(gpu.work.timeline, stacks)

    def mostly(activity: Activity) -> bool:
        return bool(weights[activities & activity > 0].sum() > threshold.MOST * weights.sum())

    compiles = (
        loads.any() or mostly(Activity.COMPILING) or _mostly_in(stretches, gpu.activities.during(Activity.COMPILING))
    )
    loading = _mostly_in(stretches, gpu.activities.during(Activity.LOADER)) or mostly(Activity.LOADER)
    case = "compile" if compiles else "loader" if loading else None
    doing = {"compile": "compiling", "loader": "waiting for a DataLoader", None: "on work of its own"}[case]
    unsure = "" if exact or not place.frame else " That work comes just before the call named here."
    if not step.has_calls and not seen:
        copying = "" if (step.scope.timeline.gpu_ops["kind"] == "copy").any() else ", copying"
        unsure = f" Host calls were not recorded, so it may also be allocating{copying} or waiting."
    return Candidate(
        cause="host_work",
        fixed=replace(replay.without_calls(loads), work=replay.work * ~long),
        place=place,
        during=stretches | step.calling(loads) if step.has_calls else stretches - gpu.busy,
        occurrences=int((work > 0).sum()),
        evidence=[figure("host work in a step", work.sum(), "us"), figure("longest stretch", work.max(), "us")],
        mechanism=f"The host spends {format_duration(work.sum())} of a step {doing}, launching nothing, and the GPU "
        f"runs out of work.{unsure}{place.share_note}",
        case=case,
        keywords=["CPU-bound", "recompilation" if compiles else "prefetch", "data loading"],
        measured=seen or loading,
        sets_pace=seen and mostly(Activity.BLOCKED),
        idle_us=min((stretches - gpu.busy).length / 1e3, work.sum()),
        on_host=True,
    )


def host_sync(step: TypicalStep) -> Candidate | None:
    replay = step.replay
    values = step.of_family("download") & ~(step.ops["bytes"] > hardware.INLINE_COPY_BYTES).to_numpy()
    values &= replay.duration < threshold.BULK_COPY_US
    bulk = step.with_their_waits(replay.calls_of(step.of_family("upload", "download") & ~values))
    waits = replay.waits & ~bulk & ~step.calls_of_kind("free")
    if not waits.any():
        return None
    reads = step.with_their_waits(replay.calls_of(values)) & replay.calls_of(values)
    count = int((waits & ~np.roll(waits, 1)).sum()) or 1
    calls = step.calls
    # A wait with no work since the last one loses nothing.
    pending = np.diff(np.append(0, np.cumsum(np.bincount(replay.call, replay.duration, len(waits)))[waits]))
    weights = np.zeros(len(waits))
    weights[waits] = (
        np.minimum(pending, (replay.dispatch + replay.work + replay.own).sum() / count) + threshold.TINY_KERNEL_US
    )
    place = step.place_of(calls["stack"], weights)
    return Candidate(
        cause="host_sync",
        fixed=replay.without_calls(waits | reads),
        place=place,
        during=step.calling(waits),
        occurrences=count,
        evidence=[figure("waits in a step", count, "waits"), figure("values read back", values.sum(), "copies")],
        mechanism=f"The host waits for the GPU {'once' if count == 1 else f'{count:,} times'} a step. Each wait "
        "empties the GPU's queue, so the two take turns where they could overlap; that is the cost, however short "
        f"the wait.{place.share_note}",
        keywords=["host-device synchronization", "asynchronous execution"],
        on_host=True,
    )


def allocation(step: TypicalStep) -> Candidate | None:
    replay = step.replay
    frees, allocations = step.calls_of_kind("free"), step.calls_of_kind("allocate")
    pooled = is_async(step.calls)
    frees, allocations = frees & ~pooled, allocations & ~pooled
    if not frees.any() or not allocations.any():
        return None
    both = frees | allocations
    spent = replay.own[both].sum()
    return Candidate(
        cause="allocation",
        fixed=replay.without_calls(both),
        place=step.place_of(step.calls["stack"], (replay.own + threshold.TINY_KERNEL_US) * frees),
        during=step.calling(both),
        occurrences=int(min(frees.sum(), allocations.sum())),
        evidence=[
            figure("allocations in a step", allocations.sum(), "calls"),
            figure("frees in a step", frees.sum(), "calls"),
            figure("host time in them", spent, "us"),
        ],
        mechanism="Every step gives memory back to the driver and asks for it again. That takes "
        f"{format_duration(spent)}, and each free first waits for the GPU to finish.",
        keywords=["caching allocator", "memory pool"],
        on_host=True,
    )

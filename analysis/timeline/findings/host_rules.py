"""Faults that leave the GPU waiting for the host."""

import re
from dataclasses import replace

import numpy as np

from stallwise.analysis.findings.calibration import hardware, threshold
from stallwise.analysis.timeline.activities import Activity, of_stacks
from stallwise.analysis.timeline.findings.host_time import DISPATCH, LOADING, OWN, SET_UP, beneath_user, kinds_of_work
from stallwise.analysis.timeline.findings.queues import is_async
from stallwise.analysis.timeline.findings.replay import Mask, Rows
from stallwise.analysis.timeline.findings.rule import Candidate, Remark, figure, leading, listed
from stallwise.analysis.timeline.findings.step import TypicalStep
from stallwise.analysis.timeline.findings.waits import named_waits
from stallwise.analysis.timeline.frames import with_program_frame
from stallwise.schemas.timeline import NO_ROW
from stallwise.schemas.units import format_duration

_WAITING = re.compile(r" (block_until_ready|try_to_block)$")  # for another GPU, or for work that went unrecorded
_DOING = {
    **dict.fromkeys(("compile", "recompile"), "compiling"),
    **dict.fromkeys(("few_workers", "new_workers"), "waiting for a DataLoader"),
    "no_workers": "making batches in a DataLoader",
    "loading": "loading data",
    "producer": "waiting for another thread or process",
    SET_UP: "inside a library that prepares its kernels",
    "saving": "saving",
    "progress": "drawing a progress bar",
    "read_back": "fetching arrays",
}
_EMPTYING = re.compile(r"torch/.* empty_cache$")
_TRAINER_EMPTIES = re.compile(r"transformers/trainer\.py training_step$")
_OPERATOR = re.compile(r"^aten::")


def _about(step: TypicalStep, kind: str, calls: Mask) -> Remark:
    """The remedy for one kind of work, which comes before these calls."""
    timeline, (stacks, times_us) = step.scope.timeline, step.stacks_in(step.before_calls(calls))
    place = step.place_of(stacks, times_us * with_program_frame(timeline, np.where(times_us > 0, stacks, NO_ROW)))
    frame = place.library if kind == "library" and place.library else place.frame
    return Remark(None if kind == OWN else kind, {"at": step.at_frame(frame)})


def host_work(step: TypicalStep) -> Candidate | None:
    replay, gpu = step.replay, step.scope.gpu
    loads = step.calls_of_kind("load") & step.repeats
    kinds = kinds_of_work(step)
    kinds = np.where(loads & (kinds != "recompile"), "compile", kinds)
    long = (replay.work > 0) & (kinds != DISPATCH) & (step.repeats | (kinds != SET_UP))
    if not step.repeats and long.any():
        long &= replay.work < threshold.ONE_OFF_FACTOR * np.median(replay.work[replay.work > 0])
    work = replay.work * long + replay.own * loads
    if not work.any():
        return None
    # Little can be done about a library's own work, so it is named only where nothing else holds much.
    if work[kinds != "library"].sum() > threshold.MUCH * work.sum():
        work *= kinds != "library"
    advised = leading(kinds, work)
    work *= np.isin(kinds, advised)
    stretches = step.before_calls(work > 0)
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
    blocked = weights[of_stacks(gpu.work.timeline, stacks) & Activity.BLOCKED > 0]
    remarks = [_about(step, kind, (work > 0) & (kinds == kind)) for kind in advised]
    pageable = step.of_family("upload") & (step.ops["pageable"] == 1).to_numpy()
    if advised[0] in ("no_workers", "few_workers") and (step.ops["bytes"][pageable] > hardware.INLINE_COPY_BYTES).any():
        remarks.insert(1, Remark("pin"))
    doing = " or ".join(dict.fromkeys(_DOING.get(kind, "on work of its own") for kind in advised))
    unsure = "" if exact or not place.frame else " That work comes just before the call named here."
    if not step.has_calls and not seen:
        copying = "" if (step.scope.timeline.gpu_ops["kind"] == "copy").any() else ", copying"
        unsure = f" Host calls were not recorded, so it may also be allocating{copying} or waiting."
    loads &= work > 0
    return Candidate(
        cause="host_work",
        fixed=replace(replay.without_calls(loads), work=replay.work * (work == 0)),
        place=place,
        during=stretches | step.calling(loads) if step.has_calls else stretches - gpu.busy,
        occurrences=int((work > 0).sum()),
        evidence=[figure("host work in a step", work.sum(), "us"), figure("longest stretch", work.max(), "us")],
        mechanism=f"The host spends {format_duration(work.sum())} of a step {doing}, launching nothing, and the GPU "
        f"runs out of work.{unsure}{place.share_note}",
        remarks=remarks,
        keywords=["CPU-bound", "recompilation" if "compile" in advised[0] else "prefetch", "data loading"],
        measured=seen or advised[0] in LOADING,
        sets_pace=seen and bool(blocked.sum() > threshold.MOST * weights.sum()),
        idle_us=min((stretches - gpu.busy).length / 1e3, work.sum()),
        on_host=True,
    )


def _count(waits: Mask) -> int:
    """A copy that waits and the wait after it are one."""
    return int((waits & ~np.roll(waits, 1)).sum()) or 1


def _next_of(calls: Mask) -> Rows:
    """For each call, the first of these that is not before it; the step's length if there is none."""
    return np.minimum.accumulate(np.where(calls, np.arange(len(calls)), len(calls))[::-1])[::-1]


def host_sync(step: TypicalStep) -> Candidate | None:
    replay = step.replay
    values = step.of_family("download") & ~(step.ops["bytes"] > hardware.INLINE_COPY_BYTES).to_numpy()
    values &= replay.duration < threshold.BULK_COPY_US
    bulk = step.with_their_waits(replay.calls_of(step.of_family("upload", "download") & ~values))
    waits = replay.waits & ~bulk & ~step.calls_of_kind("free")
    if not waits.any():
        return None
    named = named_waits(step, waits)
    # A wait with no work since the last one loses nothing.
    pending = np.diff(np.append(0, np.cumsum(np.bincount(replay.call, replay.duration, len(waits)))[waits]))
    each_us = (replay.dispatch + replay.work + replay.own).sum() / _count(waits)
    named["weight"] = np.minimum(pending, each_us) + threshold.TINY_KERNEL_US
    # generate has to know whether to go on, and has no option against that.
    if (named := named[named["kind"] != "generate"]).empty:
        return None
    remarks, advised = [], leading(named["kind"], named["weight"], threshold.TRACE)
    for kind in advised:
        own = named[named["kind"] == kind]
        stacks = own.groupby("stack")["weight"].sum().sort_values(ascending=False, kind="stable").index
        worst = own[own["stack"] == stacks[0]].iloc[0]
        words = {"at": listed(map(step.at, stacks)), "call": worst["call"]}
        remarks.append(Remark(None if kind == "value" else kind, words))
        remarks += [Remark("library")] if worst["in_library"] else []
    named = named[named["kind"].isin(advised)]
    waits = step.calls.index.isin(named.index)
    reads = replay.calls_of(values) & np.isin(_next_of(replay.waits), named.index)
    count, place = _count(waits), step.place_of(named["stack"], named["weight"])
    return Candidate(
        cause="host_sync",
        fixed=replay.without_calls(waits | reads),
        place=place,
        during=step.calling(waits),
        occurrences=count,
        evidence=[figure("waits in a step", count, "waits"), figure("values read back", reads.sum(), "copies")],
        mechanism=f"The host waits for the GPU {'once' if count == 1 else f'{count:,} times'} a step. Each wait "
        "empties the GPU's queue, so the two take turns where they could overlap; that is the cost, however short "
        f"the wait.{place.share_note}",
        remarks=remarks,
        keywords=["host-device synchronization", "asynchronous execution"],
        on_host=True,
    )


def _freeing(step: TypicalStep, frees: Mask) -> Remark:
    timeline, calls = step.scope.timeline, step.calls[frees]
    stacks = calls["stack"].to_numpy()
    if calls["name"].str.contains("Host").all():
        return Remark("pinned")
    if not (emptying := stacks[step.with_frame(_EMPTYING, stacks)]).size:
        return Remark("full" if step.in_operator(_OPERATOR, calls["operator"]).all() else None)
    # A user's function that Trainer calls, such as the model's forward, may be the one that empties it.
    frames = beneath_user(timeline, emptying[0])
    if any(_TRAINER_EMPTIES.search(f"{frame.file} {frame.function}") for frame in frames):
        return Remark("trainer_empties")
    return Remark("empty_cache", {"at": step.at(emptying[0])})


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
        remarks=[_freeing(step, frees)],
        keywords=["caching allocator", "memory pool"],
        on_host=True,
    )

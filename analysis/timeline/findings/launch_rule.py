"""Launches that cost the host more than they give the GPU to do, and the change that each part of them needs."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from stallwise.analysis.findings.calibration import fit, hardware, threshold
from stallwise.analysis.intervals import Busy
from stallwise.analysis.ownership import Owner, file_owner
from stallwise.analysis.timeline.activities import Activity
from stallwise.analysis.timeline.findings.graphs import Launches, doing
from stallwise.analysis.timeline.findings.host_time import DISPATCH, kinds_of_work
from stallwise.analysis.timeline.findings.replay import Mask, Replay, Rows, Times
from stallwise.analysis.timeline.findings.rule import Candidate, Remark, figure
from stallwise.analysis.timeline.findings.step import NAME_CHARACTERS, TypicalStep
from stallwise.analysis.timeline.marks import PROFILERS_MARKS
from stallwise.schemas.timeline import NO_ROW
from stallwise.schemas.units import clip, format_duration

LONG_STEP_PERCENTILE = 95  # padded, every step has about as much to do as this one

_FUSABLE_OPTIMIZER = re.compile(r"torch/optim/(adamw?|sgd)\.py |^Optimizer\.step#(AdamW?|SGD)\.")
_FUSED_OPTIMIZER = re.compile(r"Fused(Adam|Sgd)")


@dataclass(frozen=True)
class _Remedy:
    ops: Mask  # whose launches it saves
    remarks: list[Remark]
    merges: bool = False  # their small kernels too
    keeps: float = 0.0  # of what they cost the host


def _own_work(step: TypicalStep) -> Mask:
    replay, ops = step.replay, step.ops
    blocking = step.with_their_waits(replay.calls_of(step.of_family("upload"))) & replay.waits
    queued = ~(blocking | np.roll(blocking, -1))[replay.call] & (ops["bytes"] <= hardware.INLINE_COPY_BYTES).to_numpy()
    own = ~step.of_family("upload", "download", "collective") | (step.of_family("upload") & queued)
    return np.asarray(own & ~step.replayed & (ops["launched"].to_numpy() | (not step.has_calls)))


def _mostly_at(step: TypicalStep, ops: Mask) -> dict[str, str]:
    """The place that launches most of them."""
    return {"at": step.at(step.ops["stack"][ops].mode().iloc[0])}


def _function(launches: Launches, part: Mask) -> str:
    """The innermost one of the user's that makes nearly all of these launches, or calls what does."""
    timeline, stacks = launches.step.scope.timeline, launches.step.ops["stack"][part & ~launches.backward]
    counts: Counter[str] = Counter()
    for stack, count in Counter(stacks[stacks != NO_ROW].tolist()).most_common():
        own = (each for each in timeline.stacks[stack] if file_owner(each.file, not timeline.exact_lines) == Owner.USER)
        counts.update(dict.fromkeys((each.function for each in own if each.function.isidentifier()), count))
    names = (name for name, count in counts.items() if count > threshold.NEARLY_ALL * len(stacks))
    return f"{clip(name, NAME_CHARACTERS)}()" if (name := next(names, None)) else "the code that makes these launches"


def _graph(launches: Launches, part: Mask) -> _Remedy:
    step, model = launches.step, launches.model & part
    if step.is_replayed:
        return _Remedy(part, [Remark("replayed", _mostly_at(step, part))])
    if library := launches.library(part):
        return _Remedy(model if model.any() else part, [Remark(library)], keeps=fit.GRAPHED_MODEL_KEEPS)
    # Trainer and Lightning own the code around the model.
    if model.any() and (
        step.terms != "torch" or launches.cost[model].sum() > threshold.NEARLY_ALL * launches.cost[part].sum()
    ):
        part = model
    if (recurrent := launches.recurrent(part)).any():
        part, remark = model if model.any() else part, Remark("recurrent", _mostly_at(step, recurrent))
    elif step.compiled[part].mean() > threshold.MOST or step.is_compiled:
        remark = Remark("compiled")
    else:
        remark = Remark(None, {"part": "the model" if part is model else _function(launches, part)})
    return _Remedy(part, [*launches.obstacles(part), remark], keeps=fit.GRAPHED_MODEL_KEEPS * model.any())


def _remedies(launches: Launches, dry: Times) -> list[_Remedy]:
    step, own, found = launches.step, launches.own, []
    if step.framework != "torch":
        return [_Remedy(own, [*(launches.obstacles(own) if step.framework == "native" else ()), Remark(None)])]
    # No graph can hold an optimiser that was not made capturable.
    optimizer = launches.optimizer
    is_fused = (optimizer & step.named(lambda name: bool(_FUSED_OPTIMIZER.search(name)))).any()
    if optimizer.any() and not is_fused and step.shows(_FUSABLE_OPTIMIZER):
        found.append(_Remedy(optimizer, [Remark("optimizer")], merges=True, keeps=fit.FUSED_OPTIMIZER_KEEPS))
    rest = own & ~optimizer
    loose = rest & ~launches.model & ~launches.backward & ~step.compiled
    here = loose & step.in_function(step.ops["stack"], step.place_of(step.ops["stack"], dry * loose))
    tiny = here & step.of_family("elementwise", "reduction") & (step.replay.duration < threshold.TINY_KERNEL_US)
    by_tensor = (
        tiny.sum() >= threshold.MIN_FOREACH_KERNELS and dry[tiny].sum() >= threshold.FOREACH_SHARE * dry[here].sum()
    )
    if by_tensor and not launches.library(rest):
        found.append(_Remedy(tiny, [Remark("foreach", _mostly_at(step, tiny))], merges=True))
        rest &= ~tiny
    if rest.sum() >= threshold.MIN_GRAPH_LAUNCHES:
        found.append(_graph(launches, rest))
    return found


def _padding(step: TypicalStep) -> float:
    """How many times as much the GPU has to do once every step has the size of a long one."""
    if not (steps := step.scope.steps):
        return 1.0
    times = steps.turns.sums(steps.work.kernel_ns)[steps.indices]
    return float(np.percentile(times, LONG_STEP_PERCENTILE) / max(times.mean(), 1))


@dataclass(frozen=True)
class _Costs:
    """What each call costs the host, as far as fewer launches would save it."""

    step: TypicalStep
    own: Times
    work: Times  # the long stretches that the framework takes to reach it

    @classmethod
    def of(cls, step: TypicalStep) -> "_Costs":
        # A call that takes far longer than launches do is loading code, and a graph does not help with that.
        own = np.minimum(step.replay.own, threshold.HOST_WORK_US)
        return cls(step, own, step.replay.work * np.isin(kinds_of_work(step), (DISPATCH, "read_back")))

    @property
    def total(self) -> Times:
        return self.step.replay.dispatch + self.own + self.work

    @cached_property
    def next_op(self) -> Rows:
        return np.searchsorted(self.step.replay.call, np.arange(len(self.own))) % len(self.step.ops)

    def calls_for(self, ops: Mask) -> Mask:
        """A call that launches nothing, such as one that asks for the device, goes with the next that does."""
        step, replay = self.step, self.step.replay
        calls = replay.calls_of(ops) | (step.calls_of_kind("other") & ops[self.next_op])
        if step.framework == "jax":  # jitted calls become one too, with no small copies between them
            kept = step.of_family("collective") | (step.ops["bytes"] > hardware.INLINE_COPY_BYTES).to_numpy()
            calls |= ~replay.calls_of(kept) & (
                np.arange(len(calls)) <= replay.call[step.ops["kind"] != "copy"].max(initial=0)
            )
        return calls & ~replay.waits

    @cached_property
    def backward(self) -> Mask:
        return doing(self.step, Activity.BACKWARD)[self.next_op]

    def after(self, remedies: Iterable[_Remedy]) -> Replay:
        """Each remedy leaves one launch, and another after each wait in its midst."""
        step, replay = self.step, self.step.replay
        calls, left = np.zeros(len(self.own), bool), np.zeros(len(self.own))
        duration, lead_in = replay.duration, replay.lead_in
        stretch = np.cumsum(np.roll(replay.waits, 1) | replay.waits_before)
        for remedy in remedies:
            saved = np.flatnonzero(self.calls_for(remedy.ops))
            calls[saved] = True
            # A forward and a backward pass are a graph each.
            _, firsts, graph = np.unique((2 * stretch + self.backward)[saved], return_index=True, return_inverse=True)
            before = np.bincount(graph, self.total[saved])
            left[saved[firsts]] = np.maximum(before * remedy.keeps, np.minimum(before, fit.GRAPH_LAUNCH_US))
            lead_in = np.where(remedy.ops, np.minimum(lead_in, fit.GRAPH_LEAD_IN_US), lead_in)
            if remedy.merges:
                tiny = remedy.ops & (duration < threshold.TINY_KERNEL_US)
                duration = np.where(tiny, duration * fit.FOREACH_TIME_SHARE, duration)
            if any(remark.case in ("shapes", "generate") for remark in remedy.remarks):
                duration = np.where(remedy.ops, duration * _padding(step), duration)
        cost, dispatch = self.total * calls, replay.dispatch * ~calls
        if step.framework == "jax":  # one jitted call is left, which has to take all the arguments apart
            left = np.where(np.arange(len(cost)) == cost.argmax(), cost, 0)
        if step.scope.marked_by in PROFILERS_MARKS and step.scope.timeline.overhead.per_operator_ns:
            # The profiler slows the first call of a step, which the fix need not touch.
            dispatch[0] = max(dispatch[0] - fit.COLD_START_US, min(dispatch[0], fit.QUEUING_CALL_US))
        return replace(
            replay,
            dispatch=dispatch + left,
            own=replay.own - self.own * calls,
            work=replay.work - self.work * calls,
            duration=duration,
            lead_in=lead_in,
        )

    def worthwhile(self, remedies: list[_Remedy]) -> list[_Remedy]:
        """The one that gains most, and those that then gain more."""
        chosen: list[_Remedy] = []
        for remedy in sorted(remedies, key=lambda each: self.after([each]).step_us()):
            if (
                not chosen
                or self.after(chosen).step_us() > threshold.MIN_HOST_GAIN * self.after([*chosen, remedy]).step_us()
            ):
                chosen.append(remedy)
        return chosen


def launch_overhead(step: TypicalStep) -> Candidate | None:
    replay, ops = step.replay, step.ops
    if (own := _own_work(step)).sum() < threshold.MIN_GRAPH_LAUNCHES:
        return None
    costs = _Costs.of(step)
    launch_us = np.bincount(costs.next_op, costs.total * costs.calls_for(own), len(ops)).astype(float) * own
    # The host's cost matters where the GPU ran dry.
    dry = np.clip(ops["idle_us"].to_numpy() - hardware.GPU_LEAD_IN_US, 0, launch_us)
    weights = dry + launch_us * threshold.TRACE
    if not (remedies := costs.worthwhile(_remedies(Launches(step, own, launch_us), weights))):
        return None
    own = np.any([each.ops for each in remedies], axis=0)
    count, total_us = int(own.sum()), costs.total[costs.calls_for(own)].sum()
    kernel_us, place = float(np.median(replay.duration[own])), step.place_of(ops["stack"], weights * own)
    return Candidate(
        cause="launch_overhead",
        fixed=costs.after(remedies),
        place=place,
        during=Busy.between(ops["start_ns"] - (dry * own * 1e3).astype(np.int64), ops["start_ns"]),
        occurrences=count,
        evidence=[
            figure("launches in a step", count, "launches"),
            figure("median kernel", kernel_us, "us"),
            figure("host time for each launch", total_us / count, "us"),
        ],
        mechanism=f"The host spends {format_duration(total_us)} of a step on {count:,} launches, and half of them "
        f"run for {format_duration(kernel_us)} or less, so the GPU waits for the next one.{place.share_note}",
        remarks=[remark for each in remedies for remark in each.remarks],
        keywords=[
            "CUDA graph",
            "launch-bound",
            *(["foreach", "fused optimizer"] * any(each.merges for each in remedies)),
        ],
        measured=step.has_calls,
        spread=True,
        on_host=True,
    )

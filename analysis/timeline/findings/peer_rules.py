"""Faults in how ranks, or the GPUs of one process, work together."""

import re
from dataclasses import replace
from functools import reduce

import numpy as np

from stallwise.analysis.findings.calibration import fit, threshold
from stallwise.analysis.intervals import Busy
from stallwise.analysis.timeline.findings.replay import Replay, Times
from stallwise.analysis.timeline.findings.rule import Candidate, Remark, figure, quickest
from stallwise.analysis.timeline.findings.step import TypicalStep
from stallwise.analysis.timeline.wall_time import in_use
from stallwise.analysis.timeline.work import busy_of
from stallwise.schemas.units import format_duration

_KEYWORDS = ["communication overlap", "straggler", "gradient bucketing"]
_WRAPPERS = {
    "fsdp": re.compile(r"torch/distributed/(_composable/)?fsdp/|^FSDP::|^FullyShardedDataParallel"),
    "ddp": re.compile(r"torch/nn/parallel/distributed\.py |^DistributedDataParallel"),
}
_DATA_PARALLEL = re.compile(r"torch/nn/parallel/data_parallel\.py |^DataParallel\.forward")
_OWN_COLLECTIVE = re.compile(r"distributed_c10d\.py ")
_NARROW = re.compile(r"_b?f16|_half|_bfloat16|_f8")


def _slow_rank(step: TypicalStep) -> Candidate | None:
    """Where this rank is late for its GPU work. If its host makes it late, the rules for the host name the cause."""
    replay, pace = step.replay, step.scope.pace
    if not (pace and pace.others_wait and pace.computes_more > 0):
        return None
    computing = ~step.of_family("collective", "upload", "download")
    own_us = (replay.duration * replay.exposed)[computing].sum()
    more_us = min(pace.computes_more, pace.others_wait) * (step.choice.step_us or replay.step_us())
    if not 0 < more_us < own_us:
        return None
    return Candidate(
        cause="exposed_communication",
        case="slow_rank",
        fixed=replay.with_durations(computing, replay.duration * (1 - more_us / own_us)),
        place=step.place_of(step.ops["stack"], replay.duration * computing),
        during=step.running(computing),
        occurrences=int(computing.sum()),
        evidence=[
            figure(f"rank {pace.rank}'s computing in a step", own_us, "us"),
            figure("more than a usual other rank's by", more_us, "us"),
        ],
        mechanism=f"Rank {pace.rank} computes for {format_duration(more_us)} longer in a step than the others do, and "
        "they wait for it. The estimate is for a rank that is as quick as they are.",
        keywords=_KEYWORDS,
    )


def _wrapper(step: TypicalStep, alone: Times) -> str | None:
    """The one that starts the collectives, unless the program calls them itself."""
    wrapper = next((name for name, sign in _WRAPPERS.items() if step.shows(sign)), None)
    return None if wrapper == "ddp" and step.mentions(_OWN_COLLECTIVE, step.ops["stack"], alone) else wrapper


def _communication(step: TypicalStep) -> Candidate | None:
    replay = step.replay
    collectives = step.of_family("collective") | (step.ops["direction"] == "peer").to_numpy()
    alone = replay.duration * replay.exposed * collectives
    if not alone.any() and not replay.for_peers_us:
        return None
    wide = collectives & ~step.named(lambda name: bool(_NARROW.search(name)))
    narrower = replay.with_durations(wide, replay.duration * fit.NARROWER_SHARE)
    fixed = min(replay.with_hidden(collectives, fit.OVERLAP_SHARE), narrower, key=Replay.step_us)
    if on_host := replay.for_peers_us > alone.sum():
        mechanism = f"For {format_duration(replay.for_peers_us)} of a step the host waits for its peers."
    else:
        mechanism = f"For {format_duration(alone.sum())} of a step the GPU only communicates."
    pace, gpu = step.scope.pace, step.scope.gpu
    case, peers_left = None, fit.NARROWER_SHARE
    if pace and pace.waits_for is not None:
        case, peers_left = "slow_rank", 1 - pace.waiting_for_it
        fixed = replay.with_durations(collectives, replay.duration - alone * pace.waiting_for_it)
        mechanism += (
            f" Rank {pace.waits_for} is late: {pace.waiting_for_it:.0%} of that is waiting for it, which sending less "
            f"would not shorten. The estimate is for ranks that are all as quick as rank {pace.rank}."
        )
    elif pace and not on_host and pace.waiting_in_collectives > threshold.MOST:
        case = "slow_rank"
        fixed = replay.with_durations(collectives, replay.duration * (1 - pace.waiting_in_collectives))
        mechanism += (
            f" The ranks are late in turn: {pace.waiting_in_collectives:.0%} of it is waiting for the last one."
        )
    elif pace:
        mechanism += " No other rank waits much less, so no one rank is late."
    else:
        mechanism += " That includes any wait for a slower rank, which a recording of all ranks would name."
    if not case and (on_host or fixed is narrower):
        mechanism += " The estimate is for half the bytes."
    remarks = [Remark(case or _wrapper(step, alone))]
    if not case and (on_host or wide.any()):
        remarks.append(Remark("narrow_ddp" if remarks[0].case == "ddp" else "narrow"))
    return Candidate(
        cause="exposed_communication",
        remarks=remarks,
        fixed=replace(fixed, for_peers_us=replay.for_peers_us * peers_left),
        ideal=replace(replay.without_ops(collectives), for_peers_us=0.0),
        place=step.place_in(gpu.for_peers) if on_host else step.place_of(step.ops["stack"], alone),
        during=(step.running(collectives) - gpu.computing) | (gpu.for_peers & Busy.between(*step.window_ns)),
        occurrences=int(collectives.sum()),
        evidence=[
            figure("communication in a step", replay.duration[collectives].sum() + replay.for_peers_us, "us"),
            figure("of which nothing overlaps", alone.sum() + replay.for_peers_us, "us"),
        ],
        mechanism=mechanism,
        keywords=_KEYWORDS,
        measured=not on_host,
    )


def exposed_communication(step: TypicalStep) -> Candidate | None:
    return quickest(_slow_rank(step), _communication(step))


def imbalance(step: TypicalStep) -> Candidate | None:
    """A GPU that sits in a collective is waiting, so only computing counts."""
    replay, computing = step.replay, ~step.of_family("collective", "upload", "download", "migration")
    ops = step.ops[computing & (step.ops["kind"] != "copy").to_numpy()]
    by_device = [busy_of(own) for _, own in ops.groupby("device")]
    times_us = in_use(each.length / 1e3 for each in by_device)
    if len(times_us) <= 1:
        return None
    any_us, mean_us = busy_of(ops).length / 1e3, float(np.mean(times_us))
    if mean_us > threshold.BALANCED * any_us:
        return None
    left = (mean_us + fit.BUBBLE_SHARE * (any_us - mean_us)) / any_us
    return Candidate(
        cause="imbalance",
        case="data_parallel" if step.shows(_DATA_PARALLEL) else None,
        fixed=replay.with_durations(computing, replay.duration * left),
        ideal=replay.with_durations(computing, replay.duration * mean_us / any_us),
        place=step.place_of(step.ops["stack"], replay.duration * replay.exposed * computing),
        during=busy_of(ops) - reduce(Busy.__and__, by_device),
        occurrences=len(times_us),
        evidence=[
            figure("GPUs at work", len(times_us), "GPUs"),
            figure("time in which any computes", any_us, "us"),
            figure("the busiest one's", max(times_us), "us"),
            figure("the least busy one's", min(times_us), "us"),
        ],
        mechanism=f"Of {len(times_us)} GPUs, on average {len(times_us) * mean_us / any_us:.1f} compute at a time: they "
        "take turns, or some have far more to do than others.",
        keywords=["pipeline parallelism", "load balance", "data parallelism"],
    )

"""Which rank of a job sets the pace: the one that waits least for the others."""

from dataclasses import dataclass

import numpy as np

from stallwise.analysis.intervals import Busy
from stallwise.analysis.launches.names import is_collective
from stallwise.analysis.timeline.gpu_time import GpuTime
from stallwise.analysis.timeline.work import Work
from stallwise.schemas.timeline import Timeline

SETTLED = 0.25  # of a rank's work; before that, the ranks wait for each other's start
CLEAR_LEAD = 0.05  # of the time; ranks that differ by less are alike
CLEARLY_LONGER = 1.2


@dataclass(frozen=True)
class Pace:
    """How the rank that is analysed differs from the usual other one, in shares of the time."""

    rank: int
    others_wait: float  # so much more for their peers; 0 unless that is clear
    computes_more: float
    waiting_in_collectives: float  # the share of its time in them for which another rank had not yet arrived
    waits_for: int | None = None  # the rank that sets the pace, if the user asked about another
    waiting_for_it: float = 0.0  # the share of its waiting that that rank does not have


@dataclass(frozen=True)
class _Rank:
    gpu: GpuTime
    span_ns: int
    waits: float
    computes: float


def _gpu_time(timeline: Timeline, process: int) -> GpuTime:
    return GpuTime(Work.of(timeline, process))


def _measured(gpu: GpuTime) -> _Rank:
    work = gpu.work
    first = int(SETTLED * len(work))
    window = Busy.between(work.end_ns[first - 1] if first else work.start_ns.min(), work.end_ns.max()) - gpu.skipped
    waits, length = gpu.communicating, max(window.length, 1)
    return _Rank(gpu, length, (waits & window).length / length, (gpu.computing & window).length / length)


def _waiting_in_collectives(own: Work, others: list[Work]) -> float:
    """The rank that arrives last does not wait, so the shortest of each collective is what it takes by itself."""
    times = [work.op_ns[work.ops_named(is_collective)] for work in (own, *others)]
    if len({len(each) for each in times}) > 1 or not len(times[0]):
        return 0.0
    settled = np.array(times)[:, int(SETTLED * len(times[0])) :]
    return float(1 - settled.min(axis=0).sum() / max(settled[0].sum(), 1))


def _busiest_first(timeline: Timeline) -> list[int]:
    ops = timeline.gpu_ops
    return (ops["start_ns"] - ops["end_ns"]).groupby(ops["process"]).sum().sort_values().index.tolist()


def _process_by_rank(timeline: Timeline) -> dict[int, int]:
    if not timeline.ranks:
        return {}
    return {timeline.ranks[each]: each for each in reversed(_busiest_first(timeline)) if each in timeline.ranks}


def _slowest(ranks: dict[int, _Rank]) -> int:
    """The lowest, if none stands out."""
    lowest, least = min(ranks), min(ranks, key=lambda rank: ranks[rank].waits)
    if ranks[lowest].waits - ranks[least].waits > CLEAR_LEAD:
        return least
    if max(each.waits for each in ranks.values()) < CLEAR_LEAD:  # nothing ties them, so the last ends the job
        last = max(ranks, key=lambda rank: ranks[rank].span_ns)
        return last if ranks[last].span_ns > CLEARLY_LONGER * ranks[lowest].span_ns else lowest
    return lowest


def pace_setter(timeline: Timeline, job: Timeline | None) -> tuple[GpuTime, Pace | None]:
    """The process to analyse: the busiest of the slowest rank. It is set against the ranks of `job` too."""
    asked = _process_by_rank(timeline)
    left_out = {rank: each for rank, each in _process_by_rank(job).items() if rank not in asked} if job else {}
    if not asked or len(asked | left_out) < 2:
        return _gpu_time(timeline, next(iter(asked.values())) if asked else _busiest_first(timeline)[0]), None
    ranks = {rank: _measured(_gpu_time(timeline, asked[rank])) for rank in sorted(asked)}
    own = ranks.pop(chosen := _slowest(ranks))
    ranks |= {rank: _measured(_gpu_time(job or timeline, left_out[rank])) for rank in sorted(left_out)}
    waits, computes = np.median([(each.waits, each.computes) for each in ranks.values()], axis=0).tolist()
    waiting = _waiting_in_collectives(own.gpu.work, [each.gpu.work for each in ranks.values()])
    late = min(ranks, key=lambda rank: ranks[rank].waits)
    if own.waits - ranks[late].waits > CLEAR_LEAD:
        return own.gpu, Pace(chosen, 0.0, own.computes - computes, waiting, late, 1 - ranks[late].waits / own.waits)
    lead = waits - own.waits
    return own.gpu, Pace(chosen, lead if lead > CLEAR_LEAD else 0.0, own.computes - computes, waiting)

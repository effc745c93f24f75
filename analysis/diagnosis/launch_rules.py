"""Causes in how work is spread over waves, blocks and launches."""

import math

import numpy as np

from stallwise.analysis.diagnosis.candidate import Candidate, metric, share
from stallwise.analysis.diagnosis.context import KernelContext
from stallwise.analysis.diagnosis.dataflow import loads_of_a_few_waves
from stallwise.analysis.diagnosis.model import FixEffect, Model
from stallwise.analysis.findings.calibration import fit, hardware, threshold
from stallwise.analysis.roofline.metrics import occupancy_limiter
from stallwise.schemas.counters import OccupancyLimiter, StallKind

_LATENCY_STALLS: tuple[StallKind, ...] = ("memory", "shared_memory", "dependency", "barrier")
_OCCUPANCY_FIXES: dict[OccupancyLimiter, str] = {
    "registers": "Use fewer registers: keep fewer values live, unroll less, or cap them with __launch_bounds__.",
    "shared_memory": "Ask for only the $shared_memory that a block uses, or use smaller tiles or fewer stages.",
    "block_size": "Use blocks of 128 or 256 threads, which divide the $SM's $warp slots evenly.",
    "block_slots": "Use blocks of 128 or 256 threads: each $SM holds and starts only so many blocks.",
    "barriers": "Use fewer named barriers in each block.",
}


def barrier_wait(context: KernelContext, model: Model) -> Candidate | None:
    part = context.waiting("barrier")
    # Waves that specialise in feeding the matrix units idle at barriers by design.
    specialised = context.waiting("matrix") > threshold.TRACE and context.pipe("matrix") >= threshold.MATRIX_BUSY
    if part < threshold.NOTABLE or specialised:
        return None
    # Waiting for a wave whose load is late is memory latency, which no change to the barrier removes.
    late_loads = context.accesses("global", "load") & (context.lanes > threshold.MUCH * context.wave_size)
    by_row = np.where(late_loads & ~loads_of_a_few_waves(context), fit.LATE_LOAD_KEEPS, fit.BARRIER_KEEPS)
    kept = by_row if context.timed_by_instruction else fit.ASSUMED_KEEPS
    fault_weights = context.waits["barrier"] * (1 - kept)
    return Candidate(
        "barrier_wait",
        share=float(fault_weights.sum()) or part * (1 - fit.ASSUMED_KEEPS),
        effect=FixEffect(waits={"barrier": kept}),
        fault_weights=fault_weights,
        evidence=[
            share("$warp time at barriers", part),
            metric("issue slots in use", context.counters.issue_pct, "%"),
            metric("threads per block", context.threads, "threads"),
        ],
        mechanism="$Warps wait at a barrier while a few others finish the work before it.",
        fix="Share that work evenly among all $warps (a shuffle reduction or scan in place of one thread's loop), "
        "and use fewer barriers or smaller blocks.",
        keywords=["warp shuffle reduction", "load imbalance", "__syncthreads"],
    )


def room_for_waves(context: KernelContext) -> float:
    """How many times more waves an SM could hold."""
    limit = (context.counters.occupancy_limit_pct or 0) / 100 * fit.ATTAINABLE_OCCUPANCY
    return max(limit / context.occupancy, 1.0) if context.occupancy else 1.0


def small_grid(context: KernelContext, model: Model) -> Candidate | None:
    blocks, units, resident = context.blocks, context.device.units, context.resident_blocks
    if not blocks or not units or blocks > threshold.TAIL_ROUNDS * (resident or units):
        return None
    if (context.subject.duration_us or math.inf) <= threshold.SHORT_LAUNCH_US:  # more blocks would not shorten it
        return None
    busy, fill = model.busy_units, blocks / (resident or units)
    # The same threads in smaller blocks only reach idle SMs. More threads help only where an SM has time for them.
    needs_threads = fill < threshold.BUSY and model.fullest < fit.QUEUES_FORM
    if busy > threshold.ALL_UNITS_WORK and not needs_threads:
        return None
    fuller = room_for_waves(context) if needs_threads else 1.0
    smaller = f"Split the work into more, smaller and equal blocks: at least {resident or units}, and better several "
    more = (
        "Start more threads, not only smaller blocks: enough for "
        f"{resident or units} blocks of this size, and better several "
    )
    if fill >= 1:
        mechanism = "The last blocks run on while most $SMs have already finished."
    elif blocks < units:
        mechanism = f"{blocks} blocks leave {units - blocks} of the {units} $SMs without work."
    else:
        mechanism = f"{blocks} blocks fill only {100 * fill:.0f}% of the GPU, too little to hide latency."
    return Candidate(
        "small_grid",
        share=1 - busy if busy < 1 else (1 - fill) * context.waiting(*_LATENCY_STALLS),
        effect=FixEffect(waves=fuller / busy, units=1 / busy),
        fault_weights=None,
        evidence=[
            metric("blocks", blocks, "blocks"),
            metric("threads", context.threads and blocks * context.threads, "threads"),
            metric("blocks that the GPU holds at once", resident, "blocks"),
            metric("time that the average $SM has work", context.counters.gpu_utilization_pct, "%"),
            share("occupancy", context.occupancy),
        ],
        mechanism=mechanism,
        fix=(more if needs_threads else smaller)
        + "times that. Spread a thread's loop over the grid, split a reduction across blocks, or batch small problems.",
        keywords=["grid size", "tail effect", "wave quantization", "split-K"],
    )


def low_occupancy(context: KernelContext, model: Model) -> Candidate | None:
    counters, limiter = context.counters, occupancy_limiter(context.counters)
    limit = (counters.occupancy_limit_pct or 100) / 100
    small_blocks = context.threads is not None and context.threads <= threshold.SMALL_BLOCK_WAVES * context.wave_size
    starved = small_blocks and model.loads.get("block_starts", 0) >= threshold.BUSY
    # Matrix kernels trade waves for large tiles on purpose.
    matrix = context.pipe("matrix") if counters.pipes_pct else (counters.sm_throughput_pct or 0) / 100
    if not (starved or (limiter and limit <= threshold.LOW_OCCUPANCY)) or matrix >= threshold.MATRIX_BUSY:
        return None
    # With no block waiting for room, only larger blocks add waves. With far fewer than fit, it is the grid's fault.
    rounds = context.blocks / context.resident_blocks if context.blocks and context.resident_blocks else math.inf
    if rounds <= (threshold.BUSY if limiter == "block_slots" else 1):
        return None
    if not model.loads and (context.uses_matrix_units or not context.waiting(*_LATENCY_STALLS)):
        return None
    limiter = "block_slots" if starved or not limiter else limiter
    most = fit.MANY_MORE_WAVES if limiter in ("shared_memory", "block_slots") else fit.MORE_WAVES
    waves, lanes, starts = min(1 / limit, most), 1.0, 1.0
    if limiter == "block_slots" and context.threads:
        waves = max(waves, min(threshold.NEARLY_ALL / (context.occupancy or 1), most))
        lanes = context.threads / (context.wave_size * math.ceil(context.threads / context.wave_size))
        starts = context.threads / fit.GOOD_BLOCK_THREADS
    fix = _OCCUPANCY_FIXES[limiter] + (" Keep their number, so that more threads run." if rounds <= 1 else "")
    if lanes <= threshold.MOST:
        fix += " Most lanes of each $warp are empty: let neighbouring lanes share the block's loop, side by side."
    return Candidate(
        "low_occupancy",
        share=context.waiting(*_LATENCY_STALLS) * (1 - 1 / waves),
        effect=FixEffect(
            work=lanes, waves=waves, loads={"block_starts": starts} | ({"l1": lanes} if lanes < 1 else {})
        ),
        fault_weights=None,
        evidence=[
            metric("occupancy limit", counters.occupancy_limit_pct, "%"),
            {
                "registers": metric("registers per thread", counters.registers_per_thread, "registers"),
                "shared_memory": metric("$shared_memory per block", counters.shared_bytes_per_block, "bytes"),
            }.get(limiter, metric("threads per block", context.threads, "threads")),
            share("occupancy", context.occupancy),
            share("$warp time waiting on latency", context.waiting(*_LATENCY_STALLS)),
        ],
        mechanism=f"The limit on {limiter.replace('_', ' ')} leaves too few $warps on each $SM to cover their waits.",
        fix=fix,
        keywords=["occupancy", "latency hiding", limiter.replace("_", " ")],
        measured=context.waiting(*_LATENCY_STALLS) > 0,
    )


def _idle_share(context: KernelContext) -> float | None:
    """The gaps before this kernel's launches, beside their own time. The median leaves out pauses on the host."""
    launches = context.subject.profile.launches
    if context.subject.launch is not None and launches["process"].nunique() > 1:
        launches = launches[launches["process"] == launches.at[context.subject.launch, "process"]]
    ordered = launches.dropna(subset=["start_us", "duration_us"]).sort_values("start_us")
    gaps = (ordered["start_us"] - (ordered["start_us"] + ordered["duration_us"]).cummax().shift()).clip(lower=0)
    own = ordered["kernel"] == context.subject.kernel
    if own.sum() < threshold.MIN_LAUNCHES_FOR_GAPS:
        return None
    gap, time = float(gaps[own].median()), float(ordered["duration_us"][own].median())
    return gap / (gap + time) if gap + time > 0 else None


def launch_overhead(context: KernelContext, model: Model) -> Candidate | None:
    time, idle = context.subject.duration_us, _idle_share(context)
    short = time is not None and 0 < time <= threshold.SHORT_LAUNCH_US
    if not short and (idle or 0) < threshold.MOST:
        return None
    return Candidate(
        "launch_overhead",
        share=max(idle or 0, min(hardware.LEAST_LAUNCH_US / time, 1.0) if short and time else 0),
        effect=None,
        fault_weights=None,
        evidence=[
            metric("duration", time, "us"),
            metric("launches", float(context.subject.launches["calls"].sum()), "launches"),
            share("GPU idle before each launch", idle),
        ],
        mechanism="The kernel is so short that starting it costs as much as running it."
        if short
        else "The GPU idles for longer between launches than they run, waiting for the host.",
        fix="Launch less often: fuse it with its neighbours, batch the work, or replay the sequence as a CUDA or HIP "
        "graph. Time the whole loop, because the gain lies between the kernels.",
        keywords=["kernel fusion", "CUDA graphs", "launch latency"],
        measured=False,
    )

"""Causes in how a kernel reaches memory."""

import numpy as np

from stallwise.analysis.diagnosis.candidate import Candidate, metric, share
from stallwise.analysis.diagnosis.context import MEMORY_STALLS, KernelContext
from stallwise.analysis.diagnosis.copy_rules import adjacent_copies
from stallwise.analysis.diagnosis.dataflow import (
    bookkeeping,
    costly_calls,
    from_loaded_data,
    index_arithmetic,
    index_loads,
    loads_of_a_few_waves,
)
from stallwise.analysis.diagnosis.model import FixEffect, Model
from stallwise.analysis.findings.calibration import fit, hardware, threshold


def _l2_factor(context: KernelContext, model: Model, asked_bytes: float | None) -> float:
    if not asked_bytes or not context.counters.l2_bytes:
        return model.traffic.coalesced_share
    return min(hardware.L2_BYTES_PER_BYTE * asked_bytes / context.counters.l2_bytes, 1.0)


def uncoalesced_access(context: KernelContext, model: Model) -> Candidate | None:
    counters, plain = context.counters, context.accesses("global", "load", "store")
    ideal = context.column("ideal_global_sectors") * plain
    excess = np.maximum(context.column("global_sectors") * plain - ideal, 0) * ~adjacent_copies(context)
    few_sectors = context.column("global_sectors") <= threshold.NEAR_BROADCAST * context.executions
    excess[few_sectors & (model.traffic.asked < context.lane_bytes)] = 0
    if context.has("ideal_global_sectors"):
        ratio = 1 + excess.sum() / ideal.sum() if ideal.any() else 1.0
        asked: float | None = float(model.traffic.asked.sum())
        needed = context.l1_passes.sum() - excess.sum() / hardware.SECTORS_PER_LINE
        l1 = needed / max(needed + excess.sum() / fit.SCATTERED_SECTORS_PER_PASS, 1)
    else:
        ratio = 100 / min(counters.load_efficiency_pct or 100, counters.store_efficiency_pct or 100)
        requested = counters.global_bytes or counters.l2_bytes
        asked, l1, excess = requested and requested / ratio, 1 / ratio, context.blamed * plain
    if ratio < threshold.WASTE:
        return None
    # Whole lines also need fewer requests, and let L1 serve some of what neighbours share.
    through_l2 = asked and float(np.sqrt(asked * min(model.traffic.coalesced_bytes or asked, asked)))
    l2 = _l2_factor(context, model, through_l2) * (fit.COALESCED_L2_KEEPS if ratio >= threshold.SEVERE_WASTE else 1)
    return Candidate(
        "uncoalesced_access",
        share=context.waiting(*MEMORY_STALLS) * (1 - 1 / ratio) or 1 - 1 / ratio,
        effect=FixEffect(
            loads={"l1": l1, "l2": l2, "dram": model.traffic.coalesced_share},
            queueing=1 - 1 / ratio**fit.QUEUE_GROWTH if ratio >= threshold.SCATTERED else 0.0,
        ),
        fault_weights=excess,
        evidence=[
            metric("global sectors moved per sector needed", ratio, "x"),
            metric("L1 throughput", counters.l1_throughput_pct, "%"),
            metric("L2 throughput", counters.l2_throughput_pct, "%"),
            share("$warp time waiting for memory", context.waiting(*MEMORY_STALLS)),
        ],
        mechanism="The lanes of a $warp touch scattered addresses, so most of each 32-byte sector is moved for "
        "nothing.",
        fix="Make neighbouring lanes touch neighbouring addresses: swap the index order, use a struct of arrays, or "
        "stage the tile in $shared_memory. If the addresses come from data, sort or group them first.",
        keywords=["memory coalescing", "struct of arrays", "shared memory tiling"],
        severe=ratio >= threshold.SEVERE_WASTE,
    )


def reads_a_halo(context: KernelContext, model: Model) -> bool:
    """Whether many loads are a stencil's, with adjacent lanes that start where no wider load may."""
    sectors, ideal = context.column("global_sectors"), context.column("ideal_global_sectors")
    loads = context.accesses("global", "load") & (context.access_bytes <= hardware.WORD_BYTES)
    shifted = loads & (sectors > threshold.OFF_BOUNDARY * ideal) & (sectors < threshold.SCATTERED * ideal)
    # A loop that only streams through a row can step to a boundary first. One that fills a tile cannot.
    starts = {row: address.first for row, address in model.traffic.addresses.items() if loads[row]}
    touched, fills_tile = set(starts.values()), context.accesses("shared", "store")
    for row in np.flatnonzero(shifted & context.in_loop).tolist():
        size = int(context.access_bytes[row])
        beside_another = row in starts and not touched.isdisjoint((starts[row] - size, starts[row] + size))
        shifted[row] = beside_another or fills_tile[context.innermost_loop(row) or row].any()
    return bool(context.executions[shifted].sum() > threshold.NOTABLE * context.executions[loads].sum())


def narrow_access(context: KernelContext, model: Model) -> Candidate | None:
    indices = index_loads(context)
    plain = context.accesses("global", "load", "store") & (context.access_bytes > 0) & ~indices
    coalesced = context.column("global_sectors") <= threshold.SCATTERED * context.column("ideal_global_sectors")
    # A load that all lanes share, or whose address each lane loaded for itself, does not get wider.
    spread = model.traffic.asked >= threshold.MOST * context.executions * context.wave_size * context.access_bytes
    gathers = from_loaded_data(context, context.of_kind("load") & ~indices) & context.of_kind("load")
    narrow = plain & coalesced & (spread | (not context.has("ideal_global_sectors"))) & ~gathers
    narrow &= (context.access_bytes <= hardware.WORD_BYTES) & ~adjacent_copies(context) & ~loads_of_a_few_waves(context)
    if context.executions[narrow].sum() <= threshold.MOST * context.executions[plain].sum():
        return None
    if reads_a_halo(context, model):
        return None
    width = float(np.average(context.access_bytes[narrow], weights=context.executions[narrow]))
    starts = model.loads.get("block_starts", 0)
    # Wider accesses by fewer threads do not help where warps are what is missing.
    if width == hardware.WORD_BYTES and model.loads and model.fill < threshold.FEW_WAVES and starts < threshold.BUSY:
        return None
    kept = width / hardware.WIDEST_ACCESS_BYTES
    streams = not context.accesses("shared").any() or not context.in_loop[narrow].any()  # a tile's indexing stays
    # What runs more often than the accesses is in a loop of its own, which each element still needs.
    per_access = context.executions <= context.executions[narrow].max()
    index_work = bookkeeping(context) & ~from_loaded_data(context, narrow) & per_access
    once_for_all = narrow | ((index_work | indices) & streams)
    part = float(context.blamed[narrow | indices].sum())
    if part < threshold.NOTABLE and max(starts, model.loads.get("load_store", 0)) < threshold.BUSY:
        return None
    # Threads that meet at barriers stay as many. Where each already loads several values in one trip, none is saved.
    waves, meets = context.counters.waves or 0, context.executions[context.of_kind("barrier")].any()
    batched = context.executions[narrow & context.of_kind("load")].sum() >= fit.LOADS_IN_FLIGHT * waves > 0
    trips_kept = float(np.clip(waves / max(model.round_trips, 1), kept, 1)) if meets and batched else kept
    return Candidate(
        "narrow_access",
        share=part,
        effect=FixEffect(
            work=np.where(once_for_all, kept, 1.0),
            waits={"memory": np.where(narrow, trips_kept / kept, 1.0)},
            loads={"l1": fit.WIDE_L1_KEEPS if streams else 1.0, "block_starts": kept},
        ),
        fault_weights=context.blamed_or_run * narrow,
        evidence=[
            metric("bytes per lane in each global access", width, "bytes"),
            share("$warp time caused by these accesses", part),
            metric("DRAM throughput", context.roofline.bandwidth_pct, "%"),
        ],
        mechanism="Each request carries so few bytes that the requests in flight cannot fill the memory system, and "
        "each element pays for its own index arithmetic.",
        fix=f"Give each thread {1 / kept:.0f} adjacent elements, and move them as one aligned 16-byte access "
        "(float4 or uint4; dwordx4 on AMD; in Triton a larger block or fewer warps).",
        keywords=["vectorized memory access", "float4", "dwordx4", "bytes in flight"],
        measured=bool(model.loads),
    )


def _conflict_share(context: KernelContext) -> float | None:
    """The part of the launch for which a unit's shared memory was busy with conflicts."""
    clock, units = context.counters.clock_mhz or context.device.max_clock_mhz, context.device.units
    if not (clock and units and context.time_us and context.counters.shared_conflict_passes):
        return None
    return min(
        context.counters.shared_conflict_passes / (min(context.blocks or units, units) * clock * context.time_us), 1.0
    )


def bank_conflict(context: KernelContext, model: Model) -> Candidate | None:
    counters = context.counters
    if context.has("ideal_shared_passes"):
        passes = context.column("shared_passes") * context.accesses("shared", "load", "store")
        fault_weights = np.maximum(passes - context.column("ideal_shared_passes"), 0)
        total, excess = float(passes.sum()), float(fault_weights.sum())
        global_passes = float(context.column("global_sectors").sum()) / hardware.SECTORS_PER_LINE
    else:
        total, excess = counters.shared_passes or 0, counters.shared_conflict_passes or 0
        fault_weights = context.blamed * context.accesses("shared", "load", "store")
        global_passes = (counters.global_bytes or 0) / (hardware.SECTORS_PER_LINE * context.traits.sector_bytes)
    lost = _conflict_share(context)
    if not total and lost:  # only the conflicts were counted
        total, excess = 1.0, min(lost, 1 - threshold.SLIGHT)
    if not total > excess >= threshold.NOTABLE * total:
        return None
    kept = 1 - excess / total
    ratio = 1 / kept if counters.shared_passes or context.has("ideal_shared_passes") else None
    busy_for_nothing = model.loads.get("l1", 0) * (1 - kept)  # AMD's counters lump these waits with others
    return Candidate(
        "bank_conflict",
        share=context.waiting("shared_memory", "shared_queue") * (1 - kept) or lost or (1 - kept) * fit.ASSUMED_KEEPS,
        effect=FixEffect(
            waits={
                "shared_memory": kept,
                "shared_queue": kept,
                "barrier": 1 - (1 - kept) * (1 - fit.ASSUMED_KEEPS),
                "other": 1 - busy_for_nothing * (1 - fit.ASSUMED_KEEPS),
            },
            loads={"l1": 1 - excess / (total + global_passes)},
            queueing=(1 - kept) * min(model.loads.get("l1", 0) / fit.QUEUES_FORM, 1),
        ),
        fault_weights=fault_weights,
        evidence=[
            metric("$shared_memory cycles per cycle needed", ratio, "x"),
            share("time for which $shared_memory serves conflicts", lost),
            metric("L1 and $shared_memory throughput", counters.l1_throughput_pct, "%"),
            share("$warp time waiting for $shared_memory", context.waiting("shared_memory", "shared_queue")),
        ],
        mechanism="Lanes hit different addresses in one bank of $shared_memory, so each access is split into many.",
        fix="Pad the array's rows by one element ([32][33]), swizzle the index with XOR, or index with a stride of "
        "one across the lanes.",
        keywords=["shared memory bank conflicts", "LDS padding", "swizzle"],
        severe=1 / kept >= threshold.SEVERE_WASTE,
    )


def local_memory(context: KernelContext, model: Model) -> Candidate | None:
    counters, local = context.counters, context.accesses("local")
    if context.executions[local].any() and not context.executions[local & ~costly_calls(context)].any():
        return None  # a math function's own table, which is expensive_math
    traffic = (counters.local_bytes or 0) / max((counters.local_bytes or 0) + (counters.global_bytes or 0), 1)
    part = float(context.blamed[local].sum()) if context.timed_by_instruction else traffic * context.waiting("memory")
    if part < threshold.NOTABLE and context.executed(local) < threshold.SLIGHT:
        return None
    # An array lives in registers only once the loops over it are unrolled, which also batches their loads.
    indexed = np.zeros(len(context.ops), dtype=bool)
    for row in np.flatnonzero(local & (context.executions > 0)).tolist():
        if (loop := context.innermost_loop(row)) and loop.stop - loop.start <= threshold.UNROLLABLE_ROWS:
            indexed[loop] = True
    work = np.where(local | (indexed & (index_arithmetic(context) | context.of_kind("branch"))), 0.0, 1.0)
    return Candidate(
        "local_memory",
        share=part,
        effect=FixEffect(
            work=work if context.code else 1 - part,
            waits={"memory": np.where(indexed, 1 / fit.LOADS_IN_FLIGHT, 1.0) if context.code else 1.0},
            loads={
                "l2": _l2_factor(context, model, counters.global_bytes),
                "dram": max(model.traffic.coalesced_share, 1 - traffic),
            },
            queueing=traffic,
        ),
        fault_weights=context.blamed_or_run * local,
        evidence=[
            share("$warp time caused by local memory", part),
            share("local part of the bytes through L1", traffic),
            metric("scratch per thread", counters.scratch_bytes_per_thread, "bytes"),
            metric("registers per thread", counters.registers_per_thread, "registers"),
        ],
        mechanism="Spilled registers, or an array indexed at run time, live in local (scratch) memory, which is as "
        "slow as global memory.",
        fix="Index the array with constants only (fixed bounds and #pragma unroll), or move it to $shared_memory. For "
        "spills, raise the register limit (__launch_bounds__, -maxrregcount) or keep fewer values live.",
        keywords=["register spilling", "local memory", "scratch", "dynamic indexing"],
    )


def atomic_contention(context: KernelContext, model: Model) -> Candidate | None:
    atomics = context.of_kind("atomic") & (context.access_bytes > 0) & (context.executions > 0)
    in_shared = atomics & context.accesses("shared")
    blamed = float(context.blamed[atomics].sum())
    own_wait, backs_up = blamed >= threshold.NOTABLE, context.atomic_load >= threshold.NEARLY_ALL
    passes = context.column("shared_passes")
    replayed = passes[in_shared].sum() > threshold.MOST * passes.sum() and model.fullest > threshold.BUSY
    if not ((atomics.any() or not context.code) and (own_wait or backs_up or replayed)):
        return None
    kept = fit.SPLIT_KEEPS if in_shared.any() else 1 / context.wave_size
    others = context.column("global_sectors")[~atomics].sum() / max(context.column("global_sectors").sum(), 1)
    retried = np.zeros(len(context.ops), dtype=bool)  # a compare-and-swap loop spins for as long as others interfere
    for row in np.flatnonzero(atomics).tolist():
        if (loop := context.innermost_loop(row)) and not context.accesses("global", "load", "store")[loop].any():
            retried[loop] = loop.stop - loop.start <= hardware.COMPARE_AND_SWAP_ROWS
    return Candidate(
        "atomic_contention",
        share=max(blamed, context.waiting(*MEMORY_STALLS) if backs_up else 0),
        effect=FixEffect(
            work=np.where(atomics | retried, kept, 1.0) if context.code else 1.0,
            loads={"atomic": 0.0, "l2": float(max(others, kept)) if others < 1 else 1.0},
            queueing=1.0,
        ),
        fault_weights=context.blamed_or_run * atomics,
        evidence=[
            share("$warp time caused by atomics", blamed if own_wait else None),
            share("busiest atomic unit, which one address fills at 33%", context.pipe("atomic")),
            share("$warp time queueing for memory", context.waiting(*MEMORY_STALLS) if backs_up else None),
            metric("DRAM throughput", context.roofline.bandwidth_pct, "%"),
        ],
        mechanism="Atomics on the same few addresses are served in turn, and other accesses queue behind them"
        + ("." if own_wait else ", so the wait shows on other lines."),
        fix="Combine first: reduce within the $warp by shuffles, or keep a private copy per block or $warp in "
        "$shared_memory, then issue one atomic per block and address.",
        keywords=["warp-aggregated atomics", "privatization", "block reduction"],
        measured=own_wait,
    )

"""Causes in loads that are awaited with nothing to overlap."""

import numpy as np

from stallwise.analysis.diagnosis.candidate import Candidate, metric, share
from stallwise.analysis.diagnosis.context import KernelContext
from stallwise.analysis.diagnosis.dataflow import from_loaded_data
from stallwise.analysis.diagnosis.model import FixEffect, Model
from stallwise.analysis.findings.calibration import fit, threshold

_UNCERTAIN = " Without counters this cannot be told from a memory system that is full."


def exposed_latency(context: KernelContext, model: Model) -> Candidate | None:
    sampled_only = context.code is not None and not context.code.complete
    loads = context.accesses("global", "load")
    fault_weights = context.waits["memory"] * (loads | context.accesses("texture") | sampled_only)
    part = float(fault_weights.sum()) if context.timed_by_instruction else context.waiting("memory")
    if part < threshold.MUCH:
        return None
    trips = model.round_trips / context.counters.waves if context.counters.waves and context.has("executions") else None
    chained = float(fault_weights[from_loaded_data(context)].sum()) > threshold.MOST * part
    unrolled = context.executions[loads].sum() >= threshold.NEARLY_ALL * fit.LOADS_IN_FLIGHT * model.round_trips > 0
    most = fit.CHAINED_LOADS_IN_FLIGHT if chained or unrolled else fit.LOADS_IN_FLIGHT
    overlap = min(max(trips or 0, fit.CHAINED_LOADS_IN_FLIGHT), most)
    mechanism = "$Warps use each load soon after it is issued, so they wait with nothing to overlap."
    if chained:
        mechanism = "Each load's address comes from the load before, so $warps wait for one trip after another."
    return Candidate(
        "exposed_latency",
        share=part,
        effect=FixEffect(
            waits={"memory": np.where(fault_weights > 0, 1 / overlap, 1.0) if fault_weights.any() else 1 / overlap}
        ),
        fault_weights=fault_weights,
        evidence=[
            share("$warp time waiting for loads", part),
            metric("times that a $warp stops for memory", trips if model.loads else None, "round trips"),
            share("occupancy", context.occupancy),
            metric("DRAM throughput", context.roofline.bandwidth_pct, "%"),
        ],
        mechanism=mechanism + ("" if model.loads else _UNCERTAIN),
        fix="Issue several independent loads before using any: unroll the loop, mark pointers __restrict__, prefetch "
        "the next iteration (num_stages in Triton), or give each thread several independent items.",
        keywords=["memory-level parallelism", "software pipelining", "prefetch", "loop unrolling"],
        measured=bool(model.loads),
    )


def unpipelined_matrix_loop(context: KernelContext, model: Model) -> Candidate | None:
    """Matrix kernels have few warps on purpose, so the next tile must load while this one is multiplied."""
    if not context.uses_matrix_units or context.pipe("matrix") >= threshold.BUSY:
        return None
    # Bulk copies have no size. A warp that only issues those waits by design.
    loop = context.in_loop_with("matrix")
    tiles = context.accesses("global", "load") & (context.access_bytes > 0) & loop
    staging = context.accesses("shared", "store") & loop
    in_registers = context.lane_bytes[tiles & context.rows(lambda op: bool(op.writes))].sum()
    staged = context.lane_bytes[staging].sum() > threshold.MOST * in_registers > 0
    if model.fullest >= fit.QUEUES_FULL and not staged:
        return None
    fault_weights = (context.waits["memory"] + context.waits["barrier"]) * tiles
    part = float(fault_weights.sum()) if context.timed_by_instruction else context.waiting("memory")
    if part < threshold.NOTABLE:
        return None
    kept = np.where(tiles, fit.PIPELINE_KEEPS, 1.0) if context.timed_by_instruction else fit.PIPELINE_KEEPS
    effect = FixEffect(waits={"memory": kept, "memory_queue": kept, "barrier": kept})
    if staged:
        # Asynchronous copies need no store, and the next product starts while this one still runs.
        overlapped = np.where(loop, fit.ASSUMED_KEEPS, 1.0)
        effect &= FixEffect(
            work=np.where(staging, 0.0, 1.0),
            waits={"matrix": overlapped, "barrier": overlapped},
            loads={"l1": fit.ASYNC_L1_KEEPS},
        )
    return Candidate(
        "exposed_latency",
        share=part,
        effect=effect,
        fault_weights=fault_weights,
        evidence=[
            share("$warp time waiting for tiles", part),
            share("$tensor_cores", context.pipe("matrix")),
            share("occupancy", context.occupancy),
        ],
        mechanism="The $tensor_cores idle while each tile loads: the loop waits for a tile, and only then multiplies."
        + ("" if model.loads else _UNCERTAIN),
        fix="Load the next tiles while this one is multiplied: two or three buffers in $shared_memory, filled by "
        "asynchronous copies (cp.async, TMA) or through registers a trip ahead.",
        triton_fix="Set num_stages to 3 or 4. The compiler pipelines only loads that it knows to be aligned, so keep "
        "pointers, strides and sizes multiples of 16.",
        keywords=["software pipelining", "double buffering", "cp.async", "num_stages"],
        measured=bool(model.loads) and context.timed_by_instruction,
        absorbs=("low_occupancy", "barrier_wait"),
    )


def serial_scalar_loads(context: KernelContext, model: Model) -> Candidate | None:
    scalar = context.accesses("constant", "load") & context.rows(lambda op: bool(op.counters))
    fault_weights = (context.waits["memory"] + context.waits["shared_memory"]) * scalar
    awaited = len(np.unique(np.cumsum(context.of_kind("wait"))[fault_weights > 0]))
    if (part := float(fault_weights.sum())) < threshold.MUCH or awaited == 1:
        return None
    return Candidate(
        "exposed_latency",
        share=part * (1 - 1 / awaited),
        effect=FixEffect(waits=dict.fromkeys(("memory", "shared_memory"), np.where(scalar, 1 / awaited, 1.0))),
        fault_weights=fault_weights,
        evidence=[share("$warp time waiting for scalar loads", part), metric("separate waits", awaited, "waits")],
        mechanism="Arguments or uniform values are loaded and awaited one after another, each a trip to memory.",
        fix="Read all arguments and uniform values at the top of the kernel, before any branch, and keep those that "
        "are used together adjacent, so that one wait covers them. Make constant ones compile-time values.",
        keywords=["scalar loads", "s_waitcnt lgkmcnt", "kernel argument preloading"],
    )

"""Causes in how work is given to threads."""

from dataclasses import replace

import numpy as np

from stallwise.analysis.code.addresses import same_in_every_block
from stallwise.analysis.diagnosis.candidate import Candidate, metric, share
from stallwise.analysis.diagnosis.context import KernelContext, Rows
from stallwise.analysis.diagnosis.dataflow import accumulates, bookkeeping, from_loaded_data
from stallwise.analysis.diagnosis.launch_rules import room_for_waves
from stallwise.analysis.diagnosis.memory_rules import reads_a_halo, uncoalesced_access
from stallwise.analysis.diagnosis.model import FixEffect, Model
from stallwise.analysis.diagnosis.reuse_rules import loads_for_each_use
from stallwise.analysis.findings.calibration import fit, hardware, threshold


def _walks_along(context: KernelContext, model: Model) -> Rows:
    """Accesses in loops whose thread also touches the next element. Without addresses, any in a loop."""
    addresses = model.traffic.addresses
    rows = context.accesses("global") & context.in_loop
    touched = {number for address in addresses.values() for number in (address.first, address.second)}
    for row, address in addresses.items():
        size = int(context.access_bytes[row])
        rows[row] &= address.first + size in touched or address.first - size in touched
    return rows


def _rows_stay_cached(context: KernelContext, model: Model) -> bool:
    """With a warp to each, far fewer rows are under way at once, so a further pass may find its row in L2."""
    device, rows = context.device, (context.counters.waves or 0) * context.wave_size
    under_way = min((device.units or 0) * (device.max_waves_per_unit or 0) / rows, 1.0)
    return 0 < (model.traffic.needed_reads or 0) * under_way <= (device.l2_bytes or 0)


def thread_per_row(context: KernelContext, model: Model) -> Candidate | None:
    # A matrix kernel has few warps on purpose, and a thread's row in its epilogue is a small part of its work.
    scattered = None if context.uses_matrix_units else uncoalesced_access(context, model)
    if not (scattered and scattered.effect and scattered.fault_weights is not None and context.counters.waves):
        return None
    rows = _walks_along(context, model) & (scattered.fault_weights > 0)
    length = float(context.executions[rows].sum()) / context.counters.waves
    most_of_it = scattered.fault_weights[rows].sum() > threshold.MOST * scattered.fault_weights.sum()
    # Rows that many threads share, as in a matrix product, call for tiles.
    own = model.traffic.loads_per_value(rows & context.of_kind("load")) <= threshold.MOST_PASSES
    if not (most_of_it and own) or length < threshold.LONG_ROW or model.fill >= threshold.BUSY:
        return None
    spread = FixEffect(waves=room_for_waves(context) / model.busy_units, units=1 / model.busy_units, queueing=1.0)
    if _rows_stay_cached(context, model):
        nearer = model.trip_us(model.traffic.needed_reads) / model.trip_us(context.counters.read_bytes)
        spread = replace(spread, waits={"memory": nearer}, loads={"dram": model.traffic.needed_share})
    both = replace(
        scattered,
        effect=scattered.effect & spread,
        evidence=[
            metric("accesses that each thread makes along its row", length, "accesses"),
            scattered.evidence[0],
            share("$warp slots in use on the whole GPU", model.fill),
        ],
        mechanism="Each thread walks along a row of its own, so the lanes of a $warp touch scattered addresses, and "
        "there are too few threads to fill the GPU.",
        absorbs=("uncoalesced_access", "small_grid", "low_occupancy", "narrow_access", "poor_reuse"),
    )
    loops = {(loop.start, loop.stop) for row in np.flatnonzero(rows).tolist() if (loop := context.innermost_loop(row))}
    if not any(accumulates(context, slice(*loop)) for loop in loops):
        return replace(both, fix="Give each element a thread, with neighbouring lanes along the row.")
    return replace(
        both,
        cause="thread_per_row",
        fix="Give each row to a $warp, or to a block if rows are long or few: lanes step through it side by side, and "
        "combine their sums with shuffles. Smaller blocks alone gain nothing.",
        keywords=["warp per row", "warp shuffle reduction", "memory coalescing"],
    )


def low_work_per_thread(context: KernelContext, model: Model) -> Candidate | None:
    waves, resident = context.counters.waves, context.resident_blocks
    if not (waves and resident and context.code and context.has("executions")) or context.uses_matrix_units:
        return None
    # More items in each thread mean fewer blocks, which must still fill the GPU.
    items = min(fit.ITEMS_PER_THREAD, (context.blocks or 0) / resident)
    own = context.accesses("global", "load") & (model.traffic.sharing_blocks < (context.blocks or 0))
    loads = float(context.executions[own].sum()) / waves
    if items < fit.LOADS_IN_FLIGHT or not 0 < loads <= threshold.FEW_LOADS:
        return None
    stored = context.lane_bytes[context.accesses("global", "store", "atomic")].sum()
    combining = context.accesses("shared") | context.of_kind("shuffle", "barrier")
    from_own = from_loaded_data(context, own)
    if reduces := stored * context.wave_size <= hardware.FACTORS_PER_PRODUCT * context.lane_bytes[own].sum():
        fixed = (np.maximum.accumulate(combining & from_own & (context.executions > 0)) | ~from_own) & ~own
        costs = bool(context.executions[combining].any())
    else:
        fixed = same_in_every_block(context.code) & ~own
        costs = context.executed(fixed & ~bookkeeping(context)) >= threshold.NOTABLE
    if not costs or context.executed(fixed) < (threshold.MOST if reduces else threshold.MUCH):
        return None
    what = "share of the block's reduction" if reduces else "set-up, which is the same in every block,"
    return Candidate(
        "low_work_per_thread",
        share=float(context.blamed[fixed].sum()) * (1 - 1 / items),
        effect=FixEffect(
            work=np.where(fixed, 1 / items, 1.0),
            waits={"memory": np.where(own, 1 / fit.LOADS_IN_FLIGHT, 1.0), "barrier": np.where(fixed, 1.0, 1 / items)},
            loads={"block_starts": 1 / items},
        ),
        fault_weights=context.blamed_or_run * fixed,
        evidence=[
            metric("loads of its own data by each thread", loads, "loads"),
            share("instructions that would not grow with more items", context.executed(fixed)),
            metric("rounds of blocks", (context.blocks or 0) / resident, "rounds"),
        ],
        mechanism=f"Each thread handles so few items that its {what} costs more than they do.",
        fix=f"Give each thread {fit.ITEMS_PER_THREAD} items or more, in a grid-stride loop over fewer blocks"
        + (", and sum them in a register before the block combines." if reduces else ", after one set-up."),
        triton_fix="Give each program a larger block, or a loop over several, and reduce once at the end.",
        keywords=["thread coarsening", "grid-stride loop", "algorithm cascading"],
        absorbs=("narrow_access",),
        restructures=True,
    )


def one_cell_per_thread(context: KernelContext, model: Model) -> Candidate | None:
    """A stencil with too few bytes in flight. Its halo rules out wider loads, but not more of them."""
    waves, resident = context.counters.waves, context.resident_blocks
    if not (waves and resident) or model.round_trips > threshold.WASTE * waves or model.fill < threshold.FEW_WAVES:
        return None
    items = min(fit.ITEMS_PER_THREAD, (context.blocks or 0) / resident)
    # Where cells share much, the same fix is named for that.
    if items < fit.LOADS_IN_FLIGHT or not reads_a_halo(context, model) or loads_for_each_use(context, model):
        return None
    loads = context.accesses("global", "load")
    return Candidate(
        "low_work_per_thread",
        share=float(context.blamed[loads].sum()) * (1 - 1 / items),
        effect=FixEffect(
            work=np.where(bookkeeping(context), fit.ASSUMED_KEEPS, 1.0),
            waits=dict.fromkeys(("memory", "barrier"), 1 / items),
            loads={"block_starts": 1 / items, "l2": fit.STRIP_L2_KEEPS},
        ),
        fault_weights=context.blamed_or_run * loads,
        evidence=[
            metric("loads by each thread", float(context.executions[loads].sum()) / waves, "loads"),
            share("$warp time caused by these loads", float(context.blamed[loads].sum())),
            metric("rounds of blocks", (context.blocks or 0) / resident, "rounds"),
        ],
        mechanism="Each thread waits for one cell's neighbours and then ends, so too few bytes are in flight. The "
        "halo is off the 16-byte boundaries, so its loads cannot be made wider.",
        fix="Give each thread a strip of 4 to 8 cells, in an unrolled loop over fewer blocks, so that their loads are "
        "under way together and neighbouring cells share them.",
        triton_fix="Give each program a larger block of cells, with the same num_warps.",
        keywords=["thread coarsening", "stencil", "register blocking"],
        restructures=True,
    )

"""Causes in asynchronous copies from global to shared memory, which are fast only when wide and aligned."""

import numpy as np

from stallwise.analysis.diagnosis.candidate import Candidate, metric, share
from stallwise.analysis.diagnosis.context import MEMORY_STALLS, KernelContext, Rows
from stallwise.analysis.diagnosis.dataflow import bookkeeping
from stallwise.analysis.diagnosis.model import FixEffect, Model
from stallwise.analysis.findings.calibration import hardware, threshold

_KEYWORDS = ["cp.async", "alignment", "leading dimension padding", "swizzle"]
_TRITON_FIX = (
    "Keep pointers, strides and sizes multiples of 16 elements, by padding the tensors if need be, and say so with "
    "tl.multiple_of where the compiler cannot see it."
)


def adjacent_copies(context: KernelContext) -> Rows:
    """Copies whose lanes lie side by side. Out of line, they touch at most one more sector for each that they need."""
    copies = context.accesses("global", "load") & context.rows(lambda op: bool(op.access_bytes) and not op.writes)
    return copies & (context.column("global_sectors") <= threshold.SCATTERED * context.column("ideal_global_sectors"))


def misaligned_copies(context: KernelContext, model: Model) -> Candidate | None:
    copies = adjacent_copies(context)
    sectors, ideal_sectors, passes, ideal_passes = (
        context.column(name) * copies
        for name in ("global_sectors", "ideal_global_sectors", "shared_passes", "ideal_shared_passes")
    )
    if not ideal_sectors.any():
        return None
    sector_ratio = float(sectors.sum() / ideal_sectors.sum())
    pass_ratio = float(passes.sum() / ideal_passes.sum()) if ideal_passes.any() else None
    if max(sector_ratio, pass_ratio or 1) < threshold.WASTE:
        return None
    excess = np.maximum(passes - ideal_passes + (sectors - ideal_sectors) / hardware.SECTORS_PER_LINE, 0)
    kept = 1 - float(excess.sum() / context.l1_passes[copies].sum())
    waiting = context.waiting(*MEMORY_STALLS, "shared_queue")
    in_source = sector_ratio > 1 + threshold.SLIGHT
    return Candidate(
        "uncoalesced_access" if in_source else "bank_conflict",
        share=waiting * (1 - kept),
        effect=FixEffect(
            waits=dict.fromkeys((*MEMORY_STALLS, "shared_queue", "barrier"), np.where(copies, kept, 1.0)),
            loads={"l1": 1 - float(excess.sum() / context.l1_passes.sum()), "l2": 1 / max(sector_ratio, 1)},
        ),
        fault_weights=excess,
        evidence=[
            metric("sectors copied per sector needed", sector_ratio, "x"),
            metric("$shared_memory cycles of the copies per cycle needed", pass_ratio, "x"),
            share("$warp time waiting for memory", waiting),
        ],
        mechanism="Asynchronous copies start off a line's boundary, so each is split into several passes"
        + (" and fetches sectors that it only partly uses." if in_source else " where it is stored."),
        fix="Start every row of the source on 128 bytes: pad the leading dimension, and align the base pointer. "
        "Pad the tile's rows only by multiples of 32 bytes, or swizzle them."
        if in_source
        else "Start every copied row on 128 bytes at both ends: lay the tile out with an XOR swizzle in place of "
        "padding.",
        triton_fix=_TRITON_FIX,
        keywords=_KEYWORDS,
    )


def narrow_copies(context: KernelContext, model: Model) -> Candidate | None:
    """Compilers and libraries fall back to these where they cannot count on 16-byte alignment."""
    copies = adjacent_copies(context)
    narrow = copies & (context.access_bytes < hardware.WIDEST_ACCESS_BYTES)
    if context.executions[narrow].sum() <= threshold.MOST * context.executions[context.accesses("global")].sum():
        return None
    width = float(np.average(context.access_bytes[narrow], weights=context.executions[narrow]))
    kept = width / hardware.WIDEST_ACCESS_BYTES
    once_for_all = narrow | bookkeeping(context)
    return Candidate(
        "narrow_access",
        share=float(context.blamed[once_for_all].sum()) * (1 - kept),
        effect=FixEffect(work=np.where(once_for_all, kept, 1.0)),
        fault_weights=context.blamed_or_run * narrow,
        evidence=[
            metric("bytes per lane in each asynchronous copy", width, "bytes"),
            share("$warp time caused by these copies", float(context.blamed[narrow].sum())),
        ],
        mechanism="The asynchronous copies are narrow, as when rows are not aligned to 16 bytes, so a tile takes "
        "several times the instructions and addresses.",
        fix="Copy 16 bytes a lane: pad the sizes and leading dimensions until every row starts on 16 bytes.",
        triton_fix=_TRITON_FIX,
        keywords=_KEYWORDS,
        measured=bool(model.loads),
    )

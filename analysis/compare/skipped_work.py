"""Signs that a kernel got faster by leaving work out."""

import numpy as np

from stallwise.analysis.code.cost import collected, column
from stallwise.analysis.launches.selection import Subject
from stallwise.schemas.isa import OpKind

FALLEN = 0.8  # of what it was; tuning moves these counts less, unless it changes a data type
LEAST_OUTPUT_BYTES = 1 << 20  # less may be partial sums, whose number follows the grid

Counts = tuple[float | None, float | None]


def _requested_bytes(subject: Subject, *kinds: OpKind) -> float | None:
    """What the lanes ask of global memory, which neither coalescing nor the caches change."""
    if not (code := subject.code) or not collected(code, "ideal_global_sectors"):
        return None
    rows = np.array([op.kind in kinds for op in code.ops], dtype=bool)
    if code.derivation and code.instructions["ideal_global_sectors"][rows].isna().any():
        return None
    return float(column(code, "ideal_global_sectors")[rows].sum()) * subject.device.traits.sector_bytes or None


def _written(before: Subject, after: Subject) -> Counts:
    """Bulk copies have no sectors, and then DRAM's count has to do. It leaves out what is still in L2."""
    old, new = _requested_bytes(before, "store"), _requested_bytes(after, "store")
    if old and new:
        return old, new
    old, new = (side.counters.written_bytes if side.counters else None for side in (before, after))
    return (old, new) if old and old > (before.device.l2_bytes or 0) else (None, None)


def _operations(subject: Subject) -> float | None:
    work = subject.counters.work if subject.counters else None
    return None if work is None else sum(each.operations for each in work)


def _fell(old: float | None, new: float | None) -> float | None:
    return new / old if old and new is not None and new < FALLEN * old else None


def skipped_work(before: Subject, after: Subject) -> str | None:
    """Fewer operations alone are what cheaper math gives, and fewer reads alone what reuse gives."""
    written = _written(before, after)
    signs = []
    if (written[0] or 0) >= LEAST_OUTPUT_BYTES and (share := _fell(*written)) is not None:
        signs.append(f"writes {share:.0%} of the bytes")
    read = (side.counters.read_bytes if side.counters else None for side in (before, after))
    if (share := _fell(_operations(before), _operations(after))) is not None and (signs or _fell(*read) is not None):
        signs.append(f"does {share:.0%} of the operations")
    if not signs:
        return None
    return (
        f"The kernel now {' and '.join(signs)}, as if work were skipped. Unless the edit narrowed a type or dropped an "
        "intermediate, the result may be wrong: check it with benchmark."
    )

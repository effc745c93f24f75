"""Where a kernel's time was spent, instruction by instruction."""

import numpy as np
from numpy.typing import NDArray

from stallwise.schemas.profile import Disassembly

Floats = NDArray[np.float64]


def column(code: Disassembly, name: str) -> Floats:
    """A column to add up: what was not collected adds nothing."""
    return np.asarray(code.instructions[name].fillna(0), dtype=np.float64)


def collected(code: Disassembly, name: str) -> bool:
    return bool(code.instructions[name].notna().any())


def gross_cost(code: Disassembly) -> Floats:
    """Traced or modelled cycles, or else samples."""
    if code.derivation:
        return column(code, "modelled_cycles")
    return column(code, "latency_cycles" if collected(code, "latency_cycles") else "samples")


def is_drain(code: Disassembly) -> NDArray[np.bool_]:
    return np.array([op.drains for op in code.ops], dtype=bool)


def cost(code: Disassembly) -> Floats:
    """What hotspots are ranked by."""
    return np.where(is_drain(code), 0.0, gross_cost(code))

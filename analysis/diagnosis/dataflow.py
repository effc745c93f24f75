"""What instructions are for, read from the flow of values through the code in address order."""

import re

import numpy as np

from stallwise.analysis.code.barriers import straggler_weights
from stallwise.analysis.code.cfg import flow, targets
from stallwise.analysis.code.source import source_text
from stallwise.analysis.diagnosis.context import ACCESSES, ARITHMETIC, KernelContext, Rows
from stallwise.analysis.findings.calibration import hardware, threshold

# These expand to long sequences that need not use the special-function unit at all.
_COSTLY_CALL = re.compile(
    r"(?<!\w)(a?sin|a?cos|a?tan|atan2|sincos|pow|erfc?|exp|expm1|log|log1p|[lt]gamma|fmod)h?f?\s*\("
)


def _walk(context: KernelContext) -> list[int]:
    """The rows that ran, with each outer loop twice, so that values are carried around it."""
    rows, done = list[int](), 0
    for loop in sorted(context.loops, key=lambda loop: (loop.start, -loop.stop)):
        if loop.stop > done:
            rows += [*range(done, loop.stop), *loop]
            done = loop.stop
    ran = context.executions > 0
    return [row for row in [*rows, *range(done, len(context.ops))] if ran[row]]


def _addressing(context: KernelContext) -> Rows:
    """Instructions that lead to an address or steer a branch, and the loads of indices among them."""
    found = np.zeros(len(context.ops), dtype=bool)
    for_addresses: set[str] = set()
    for_branches: set[str] = set()
    for row in reversed(_walk(context)):
        op = context.ops[row]
        addresses = not for_addresses.isdisjoint(op.writes)
        steers = op.kind in ("integer", "move") and not for_branches.isdisjoint(op.writes)
        if not op.conditional:
            for_addresses -= op.writes
            for_branches -= op.writes
        for_addresses |= op.reads if op.kind == "load" or (addresses and op.kind not in ACCESSES) else op.addressed_by
        if op.kind in ("branch", "exit") or steers:
            for_branches |= op.reads
        found[row] |= addresses or steers
    return found


def index_loads(context: KernelContext) -> Rows:
    """Global loads of an index or an offset that all lanes share."""
    shared_by_lanes = context.column("global_sectors") <= context.executions
    return _addressing(context) & context.accesses("global", "load") & shared_by_lanes & context.has("global_sectors")


def index_arithmetic(context: KernelContext) -> Rows:
    """Instructions that compute an address, or steer a branch, without touching the data."""
    data = from_loaded_data(context, context.of_kind(*ACCESSES) & ~index_loads(context))
    return _addressing(context) & ~context.of_kind(*ACCESSES, *ARITHMETIC) & ~data


def from_loaded_data(context: KernelContext, sources: Rows | None = None) -> Rows:
    """Instructions with an operand that derives from a load, or from one of `sources`. Of loads, the address counts."""
    found = np.zeros(len(context.ops), dtype=bool)
    loads = (context.of_kind(*ACCESSES) if sources is None else sources) & ~context.accesses("constant")
    loaded: set[str] = set()
    for row in _walk(context):
        op = context.ops[row]
        found[row] |= (derived := not loaded.isdisjoint(op.reads))
        if derived or loads[row]:
            loaded |= op.writes
        elif not op.conditional:
            loaded -= op.writes
    return found


def accumulates(context: KernelContext, loop: slice) -> bool:
    """Whether this loop computes a value from what it loads and from that same value of the trip before."""
    origins: dict[str, frozenset[str]] = {}  # the registers, as the trip found them, from which each now derives
    computed_with: set[str] = set()
    loaded: set[str] = set()
    for row in range(loop.start, loop.stop):
        if not context.executions[row]:
            continue
        op = context.ops[row]
        # To fill half of a register, the compiler packs it with whatever the other half held.
        reads = op.reads - op.writes if op.packs and op.reads != op.writes else op.reads
        sources = frozenset[str]().union(*(origins.get(name, {name}) for name in reads - op.addressed_by))
        if op.kind not in ("move", *ACCESSES) and not op.packs:
            computed_with |= sources
        origins |= {name: sources.union(origins.get(name, {name}) if op.conditional else ()) for name in op.writes}
        derived = (op.kind == "load" and op.space != "constant") or not loaded.isdisjoint(op.reads)
        loaded = loaded | op.writes if derived else loaded - op.writes
    return any(name in origins[name] for name in loaded & computed_with)


def loads_of_a_few_waves(context: KernelContext) -> Rows:
    """Global loads that a few waves make one after another, while the rest of their block waits at a barrier."""
    found, loads = np.zeros(len(context.ops), dtype=bool), context.accesses("global", "load")
    if not (context.code and context.code.complete and context.has("executions")):
        return found
    for barrier in np.flatnonzero(context.of_kind("barrier") & (context.executions > 0)).tolist():
        one_in = np.zeros(len(context.ops))
        for block, weight in straggler_weights(context.code, barrier).items():
            one_in[flow(context.code).blocks[block]] = weight
        own = loads & (one_in >= threshold.ONE_WAVE_IN)
        if context.executions[own] @ one_in[own] > threshold.FEW_LOADS * context.executions[barrier]:
            found |= own
    return found


def widens_its_input(context: KernelContext) -> bool:
    """Whether most of what it loads is in 16 bits or fewer: loaded as such, or unpacked before it is used."""
    loads = context.accesses("global", "load")
    narrow = loads & (context.access_bytes <= hardware.HALF_BYTES)
    holds: dict[str, int] = {}  # the load behind each register
    for row in _walk(context):
        op = context.ops[row]
        sources = [holds[name] for name in op.reads - op.addressed_by if name in holds]
        narrow[sources] |= op.kind in ("fp16", "integer", "convert")
        holds = {name: load for name, load in holds.items() if name not in op.writes}
        if loads[row]:
            holds |= dict.fromkeys(op.writes, row)
    moved = context.executions * context.access_bytes * (loads & ~_addressing(context))
    return bool(moved[narrow].sum() > moved[~narrow].sum())


def bookkeeping(context: KernelContext) -> Rows:
    """Instructions that neither compute with the data nor move it to or from memory."""
    return (
        index_arithmetic(context) | context.of_kind("move", "branch", "convert", "exit") | context.accesses("constant")
    )


def products_of_loads(context: KernelContext) -> Rows:
    """Multiply-adds of two loaded values, which is all that the inner loop of a matrix product does."""
    found = np.zeros(len(context.ops), dtype=bool)
    loaded: set[str] = set()
    for row in _walk(context):
        op = context.ops[row]
        operands = len(loaded & op.reads)
        found[row] |= op.fused and operands >= hardware.FACTORS_PER_PRODUCT * (1 + (op.kind == "fp64"))
        passes_on = (op.converts or op.kind in ("move", "integer")) and operands
        if passes_on or (op.kind == "load" and op.space != "constant"):
            loaded |= op.writes
        else:
            loaded -= op.writes
    return found


def memory_round_trips(context: KernelContext) -> float:
    """How often waves stop for global loads. Loads that are under way together make one trip."""
    is_load = context.accesses("global", "load")
    trips, pending, most_runs = 0.0, set[str](), 0.0
    for row in np.flatnonzero(context.executions).tolist():
        op, runs = context.ops[row], float(context.executions[row])
        if most_runs and (op.waits or not pending.isdisjoint(op.reads)):
            trips += min(runs, most_runs)
            pending, most_runs = set(), 0.0
        if is_load[row]:
            pending |= op.writes
            most_runs = max(most_runs, runs)
    return trips + most_runs


def _subroutines(context: KernelContext) -> Rows:
    rows = np.zeros(len(context.ops), dtype=bool)
    for row, start in targets(context.code).items() if context.code else ():
        if context.ops[row].kind == "call":
            ends = (end for end in range(start, len(context.ops)) if context.ops[end].kind == "return")
            rows[start : next(ends, start) + 1] = True
    return rows


def costly_calls(context: KernelContext) -> Rows:
    """The instructions of lines that call a costly math function."""
    rows = np.zeros(len(context.ops), dtype=bool)
    for frame, own in context.lines.items():
        if context.code and context.executions[own].any():
            rows[own] = bool(_COSTLY_CALL.search(source_text(context.code, frame, context.source_root) or ""))
    return rows


def _integer_steps_after(context: KernelContext, special: int) -> list[int]:
    """An integer division goes on from a reciprocal, to correct it and find the remainder."""
    steps, derived = [], set(context.ops[special].writes)
    for row in range(special + 1, min(special + 1 + hardware.INTEGER_DIVISION_REACH, len(context.ops))):
        op = context.ops[row]
        if op.kind in ("integer", "convert") and not derived.isdisjoint(op.reads):
            steps.append(row)
            derived |= op.writes
        else:
            derived -= op.writes
    return steps


def math_expansions(context: KernelContext) -> Rows:
    """The instructions of lines that divide or call a transcendental. Without lines, those around each such step."""
    special = context.rows(lambda op: op.special_unit) & (context.executions > 0)
    rows = costly_calls(context)
    for own in context.lines.values():
        rows[own] |= special[own].any()
    if not context.lines:
        rows = _subroutines(context)
        for row in np.flatnonzero(special).tolist():
            rows[max(row - hardware.DIVISION_REACH, 0) : row + hardware.DIVISION_REACH + 1] = True
            rows[_integer_steps_after(context, row)] = True
    return rows & context.of_kind(*ARITHMETIC, "integer", "convert", "special", "move", "branch", "call", "return")

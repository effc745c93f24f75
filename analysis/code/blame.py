"""Move the time that instructions spent waiting to the instructions that they waited for."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache

import numpy as np

from stallwise.analysis.caching import once_each
from stallwise.analysis.code.barriers import straggler_weights
from stallwise.analysis.code.cfg import flow
from stallwise.analysis.code.cost import Floats, column, cost
from stallwise.analysis.code.producers import InFlight, counted_producers, nearest
from stallwise.analysis.code.stall_time import result_kind, stall_time
from stallwise.schemas.counters import StallKind
from stallwise.schemas.profile import Disassembly

DEPENDENCY_REACH = 8  # instructions; an arithmetic result from further back is ready
MIN_PASSED_SHARE = 0.25  # of a row's cost; below it the row is mostly its own cause, and `caused_by` leaves it out
MAX_LATE_ROWS = 64  # that one barrier's wait is shared among

_RESULT_KINDS: tuple[StallKind, ...] = ("memory", "shared_memory")


@dataclass(frozen=True)
class Blame:
    blamed: Floats  # by row, with the same total as the cost
    caused_by: dict[int, list[tuple[int, float]]]  # the rows that a row passed cost to, and how much, largest first
    by_kind: dict[StallKind, Floats]  # the part of `blamed` that was each kind of stall; every kind is there


@once_each
def blame(code: Disassembly) -> Blame:
    """An instruction keeps its issue time and its own stalls, and any wait whose cause is not found."""
    ledger = _Ledger(code)
    if code.complete:  # between sampled instructions there may be any others
        _pass_counted_waits(code, ledger)
        _pass_register_waits(code, ledger)
        _pass_dependencies(code, ledger)
        _pass_branch_stalls(code, ledger)
        _pass_barrier_waits(code, ledger)
    return ledger.close()


class _Ledger:
    def __init__(self, code: Disassembly) -> None:
        self.kept = cost(code).tolist()
        self.passed: defaultdict[int, defaultdict[int, float]] = defaultdict(lambda: defaultdict(float))
        self._open = {kind: _nonzero(time) for kind, time in stall_time(code).items()}
        self._received: dict[StallKind, list[float]] = {kind: [0.0] * len(self.kept) for kind in self._open}
        self._ops, self._graph = code.ops, flow(code)
        self._slowness = _slowness(code).tolist()

    def stalled(self, kind: StallKind) -> dict[int, float]:
        """The rows that still hold time of this kind."""
        return self._open[kind]

    def pass_on(self, row: int, kind: StallKind, producers: Iterable[int], as_awaited: bool = False) -> None:
        """Share a wait by how often each producer can have been the one, and by how much work it makes."""
        runs_of = self._graph.runs_of
        runs = runs_of(row) or np.inf  # a stall can be sampled on a row that never ran, such as after an exit
        weights = {producer: min(runs_of(producer), runs) * self._slowness[producer] for producer in producers}
        self.share(row, kind, weights, as_awaited)

    def share(self, row: int, kind: StallKind, weights: dict[int, float], as_awaited: bool = False) -> None:
        total = sum(weights.values())
        if not total or row not in self._open[kind]:
            return
        time = self._open[kind].pop(row)
        for producer, weight in weights.items():
            part = time * weight / total
            self._received[result_kind(self._ops[producer]) if as_awaited else kind][producer] += part
            if producer != row and part:
                self.passed[row][producer] += part
        self.kept[row] -= time * (1 - weights.get(row, 0) / total)

    def close(self) -> Blame:
        blamed = [max(time, 0.0) for time in self.kept]
        for parts in self.passed.values():
            for producer, part in parts.items():
                blamed[producer] += part
        by_kind = {kind: np.array(times) for kind, times in self._received.items()}
        for kind, rows in self._open.items():
            by_kind[kind][list(rows)] += list(rows.values())
        caused_by = {
            row: _largest_first(parts)
            for row, parts in self.passed.items()
            if sum(parts.values()) * (1 - MIN_PASSED_SHARE) >= self.kept[row] * MIN_PASSED_SHARE
        }
        return Blame(np.array(blamed), caused_by, by_kind)


def _nonzero(values: Floats) -> dict[int, float]:
    rows = np.flatnonzero(values > 0)
    return dict(zip(rows.tolist(), values[rows].tolist(), strict=True))


def _largest_first(parts: dict[int, float]) -> list[tuple[int, float]]:
    return sorted(parts.items(), key=lambda part: -part[1])


def _slowness(code: Disassembly) -> Floats:
    """How many times the sectors or passes that it needs an access takes; 0 if all its lanes were predicated off."""
    taken = column(code, "global_sectors") + column(code, "shared_passes")
    needed = column(code, "ideal_global_sectors") + column(code, "ideal_shared_passes")
    excess = np.divide(taken, needed, out=np.ones_like(taken), where=needed > 0)
    is_access = np.array([op.space is not None for op in code.ops], dtype=bool)
    idle = is_access & (code.instructions["active_lanes"] == 0).to_numpy()
    return np.where(idle, 0.0, np.maximum(excess, 1.0))


def _pass_counted_waits(code: Disassembly, ledger: _Ledger) -> None:
    """NVIDIA can sample these on the instruction after the wait, as it does the drain after an exit."""
    for row, producers in counted_producers(code).items():
        if code.ops[row].kind == "exit":
            ledger.pass_on(row, "drain", producers)
            if row + 1 in ledger.stalled("drain"):
                ledger.pass_on(row + 1, "drain", producers)
            continue
        for kind in (*_RESULT_KINDS, "matrix"):
            if row in ledger.stalled(kind):
                ledger.pass_on(row, kind, producers, as_awaited=True)
        kind, after = code.ops[row].awaited_as, row + 1
        if after in ledger.stalled(kind) and not code.ops[after].waits:
            ledger.pass_on(after, kind, producers)


def _pass_register_waits(code: Disassembly, ledger: _Ledger) -> None:
    ops = code.ops
    waiting = {row for kind in _RESULT_KINDS for row in ledger.stalled(kind) if not ops[row].waits}
    if not waiting:
        return
    fitting = {kind: _fitting(code, kind) for kind in _RESULT_KINDS}
    in_flight = InFlight(ops, flow(code))
    for row, pending, needed in in_flight.by_row():
        for kind in _RESULT_KINDS if row in waiting else ():
            if row not in ledger.stalled(kind):
                continue
            if producers := needed & fitting[kind]:
                ledger.pass_on(row, kind, nearest(producers, row))
            elif readers := pending & in_flight.reading(ops[row].writes):
                ledger.pass_on(row, kind, nearest(readers & fitting[kind] or readers, row, limit=1))
            else:
                # Instructions share a few scoreboards, so one can wait for a result that it does not use.
                ledger.pass_on(row, kind, nearest(pending & fitting[kind], row, limit=1))


def _fitting(code: Disassembly, kind: StallKind) -> int:
    """A generic address can be in either memory."""
    return sum(1 << row for row, op in enumerate(code.ops) if op.awaited_as == kind or op.space == "generic")


def _pass_dependencies(code: Disassembly, ledger: _Ledger) -> None:
    ops, graph = code.ops, flow(code)
    for row in list(ledger.stalled("dependency")):
        # An instruction that only delays does so for the one after it.
        delays = ops[row].kind in ("wait", "other") and not ops[row].reads and row + 1 < len(ops)
        needs = ops[row + 1 if delays else row].reads
        top = max(graph.blocks[graph.block_of[row]].start, row - DEPENDENCY_REACH)
        for earlier in range(row - 1, top - 1, -1):
            if ops[earlier].space is None and not needs.isdisjoint(ops[earlier].writes):
                ledger.share(row, "dependency", {earlier: 1.0})
                break


def _pass_branch_stalls(code: Disassembly, ledger: _Ledger) -> None:
    """A wave that is held by a branch or a fence is sampled on the instruction that it will issue next."""
    if code.stalls is None:
        return
    causes: dict[StallKind, tuple[str, ...]] = {"branch": ("branch", "call", "return", "exit"), "fence": ("fence",)}
    for kind, op_kinds in causes.items():
        for row in list(ledger.stalled(kind)):
            ledger.pass_on(row, kind, [each for each in _just_before(code, row) if code.ops[each].kind in op_kinds])


def _just_before(code: Disassembly, row: int) -> list[int]:
    graph = flow(code)
    block = graph.block_of[row]
    if row > graph.blocks[block].start:
        return [row - 1]
    rows = [graph.blocks[earlier][-1] for earlier in graph.predecessors[block]]
    if row and code.ops[row - 1].kind in ("exit", "return"):
        rows.append(row - 1)
    return rows


def _pass_barrier_waits(code: Disassembly, ledger: _Ledger) -> None:
    """A wait at a barrier goes to the work before it, and on to whatever that work waited for."""
    blocks = flow(code).blocks
    waits = dict(ledger.stalled("barrier"))

    @cache
    def blamed_for(block: int) -> dict[int, float]:
        times: defaultdict[int, float] = defaultdict(float)
        for row in blocks[block]:
            times[row] += ledger.kept[row] - waits.get(row, 0.0)
            for producer, part in ledger.passed.get(row, {}).items():
                times[producer] += part
        return times

    shares = {}
    for row in waits:
        barrier = _barrier_behind(code, row)
        late: defaultdict[int, float] = defaultdict(float)
        for block, weight in straggler_weights(code, barrier).items() if barrier is not None else ():
            for producer, time in blamed_for(block).items():
                late[producer] += weight * time
        shares[row] = {producer: time for producer, time in _largest_first(late)[:MAX_LATE_ROWS] if time > 0}
    for row, weights in shares.items():
        ledger.share(row, "barrier", weights)


def _barrier_behind(code: Disassembly, row: int) -> int | None:
    """On NVIDIA a warp runs on past a barrier, up to its next memory access or branch, and is sampled there."""
    graph = flow(code)
    candidates = _just_before(code, graph.blocks[graph.block_of[row]].start)
    runs_on = code.sampling is not None and code.sampling.method == "warp_sampling"
    candidates.insert(len(candidates) if runs_on else 0, row)
    return next((each for each in candidates if code.ops[each].kind == "barrier"), None)

"""Which earlier instructions can still be under way when an instruction needs them.

Sets of rows are the bits of an int, which keeps the data-flow passes quick on long kernels.
"""

from collections import defaultdict
from collections.abc import Iterator
from itertools import zip_longest
from operator import or_

from stallwise.analysis.caching import once_each
from stallwise.analysis.code.cfg import Flow, flow
from stallwise.schemas.isa import Op
from stallwise.schemas.profile import Disassembly

MAX_COUNT = 63  # no wait counter is wider
MAX_PRODUCERS = 64  # for one instruction; the nearest are kept

_Queue = tuple[int, ...]  # the rows that can be outstanding on a counter, by age, newest first


class InFlight:
    """Results of varying latency that no instruction has used yet, on some path to each row."""

    def __init__(self, ops: list[Op], graph: Flow) -> None:
        self._slow = [op.awaited_as in ("memory", "shared_memory") for op in ops]
        self._writers: defaultdict[str, int] = defaultdict(int)
        self._readers: defaultdict[str, int] = defaultdict(int)
        for row, op in enumerate(ops):
            if self._slow[row]:
                for register in op.writes:
                    self._writers[register] |= 1 << row
                for register in op.reads:
                    self._readers[register] |= 1 << row
        self._ops, self._graph = ops, graph
        summaries = [self._summarise(rows) for rows in graph.blocks]
        self._entries = graph.solve(0, lambda block, rows: rows & summaries[block][0] | summaries[block][1], or_)

    def by_row(self) -> Iterator[tuple[int, int, int]]:
        """Each row that ran, what is in flight on reaching it, and the part of that which it needs."""
        for rows, runs, pending in zip(self._graph.blocks, self._graph.runs, self._entries, strict=True):
            for row in rows if runs else ():
                needed = pending & self._touched(row)
                yield row, pending, needed
                pending ^= needed
                if self._slow[row]:
                    pending |= 1 << row

    def reading(self, registers: frozenset[str]) -> int:
        """A register cannot be overwritten until the memory instructions that take it have read it."""
        return _union(self._readers, registers)

    def _touched(self, row: int) -> int:
        op = self._ops[row]
        return _union(self._writers, op.reads) | _union(self._writers, op.writes)

    def _summarise(self, rows: range) -> tuple[int, int]:
        """What stays in flight through a block, and what the block adds."""
        finished = started = 0
        for row in rows:
            if touched := self._touched(row):
                finished |= touched
                started ^= started & touched
            if self._slow[row]:
                started |= 1 << row
        return ~finished, started


@once_each
def counted_producers(code: Disassembly) -> dict[int, list[int]]:
    """For each wait on a counter, the instructions that must complete before it ends."""
    ops = code.ops
    depths: defaultdict[str, int] = defaultdict(int)
    for op in ops:
        for counter, count in op.waits:
            depths[counter] = max(depths[counter], min(count, MAX_COUNT) + 1)
        if op.closes:
            depths[op.closes] = 1
    awaited: defaultdict[int, int] = defaultdict(int)
    members: dict[int, int] = {}
    for counter, depth in depths.items():
        for row, rows in _Counter(ops, flow(code), counter, depth).completed():
            if ops[row].closes == counter:
                members[row] = rows
            else:
                awaited[row] |= rows
    return {row: nearest(_expand_groups(rows, members), row) for row, rows in awaited.items()}


class _Counter:
    """Instructions complete in order, so a wait for at most N outstanding is for all but the N newest."""

    def __init__(self, ops: list[Op], graph: Flow, name: str, depth: int) -> None:
        self._ops, self._graph, self._name, self._depth = ops, graph, name, depth
        self._limits = {row: min(n, MAX_COUNT) for row, op in enumerate(ops) for each, n in op.waits if each == name}
        self._limits |= {row: 0 for row, op in enumerate(ops) if op.closes == name}
        self._raisers = {row for row, op in enumerate(ops) if name in op.counters}
        self._events: list[list[int]] = [[] for _ in graph.blocks]
        for row in sorted(self._raisers | self._limits.keys()):
            self._events[graph.block_of[row]].append(row)
        self._completed: dict[int, int] = {}

    def completed(self) -> list[tuple[int, int]]:
        empty: _Queue = ()
        self._graph.solve(empty, self._through, _merge_queues)
        return list(self._completed.items())

    def _through(self, block: int, queue: _Queue) -> _Queue:
        for row in self._events[block]:
            if row in self._raisers:
                queue = (1 << row, *queue)
                if len(queue) > self._depth:  # no wait tells older ones apart
                    queue = (*queue[:-2], queue[-2] | queue[-1])
            if row in self._limits:
                self._completed[row] = 0
                for rows in queue[self._limits[row] :]:
                    self._completed[row] |= rows
                if not self._ops[row].conditional:
                    queue = queue[: self._limits[row]]
        return queue


def _merge_queues(first: _Queue, second: _Queue) -> _Queue:
    if not first or first == second:
        return second
    return tuple(a | b for a, b in zip_longest(first, second, fillvalue=0))


def _expand_groups(rows: int, members: dict[int, int]) -> int:
    """An instruction that closes a group stands for the group's members."""
    for row in _descending(rows) if members else ():
        if row in members:
            rows = rows & ~(1 << row) | members[row]
    return rows


def _union(rows_by_register: dict[str, int], registers: frozenset[str]) -> int:
    rows = 0
    for register in registers:
        if register in rows_by_register:
            rows |= rows_by_register[register]
    return rows


def _descending(rows: int) -> Iterator[int]:
    while rows:
        row = rows.bit_length() - 1
        yield row
        rows ^= 1 << row


def nearest(rows: int, to: int, limit: int = MAX_PRODUCERS) -> list[int]:
    """Rows before this one from the nearest back, then those that reach it around a loop."""
    earlier = rows & ((1 << to) - 1)
    found: list[int] = []
    for part in (earlier, rows ^ earlier):
        for row in _descending(part):
            if len(found) == limit:
                return found
            found.append(row)
    return found

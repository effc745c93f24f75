"""The control-flow graph of a kernel's code, in rows of its instruction table."""

import heapq
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import pairwise
from typing import TypeVar

from stallwise.analysis.caching import once_each
from stallwise.analysis.code.cost import collected, column
from stallwise.schemas.isa import Op
from stallwise.schemas.profile import Disassembly

T = TypeVar("T")


@dataclass(frozen=True)
class Flow:
    """Blocks, which end at barriers too, joined by the edges that can have been taken."""

    blocks: list[range]
    block_of: list[int]  # by row
    successors: list[list[int]]
    predecessors: list[list[int]]
    runs: list[float]  # how often each block ran; 1 where executions were not counted

    def runs_of(self, row: int) -> float:
        return self.runs[self.block_of[row]]

    def leads_to(self, first: int, last: int) -> bool:
        """Whether one block can come after another, with no jump back."""
        return _leads_to(self.successors, first, last)

    def solve(self, empty: T, through: Callable[[int, T], T], merge: Callable[[T, T], T]) -> list[T]:
        """The state on entry to each block, given how a block changes it and how paths join."""
        entries = [empty] * len(self.blocks)
        queued = {block for block, runs in enumerate(self.runs) if runs}
        queue = [(0, block) for block in sorted(queued)]
        while queue:
            sweep, block = heapq.heappop(queue)
            queued.remove(block)
            state = through(block, entries[block])
            for successor in self.successors[block]:
                merged = merge(entries[successor], state)
                if merged != entries[successor] and successor not in queued:
                    queued.add(successor)
                    heapq.heappush(queue, (sweep + (successor <= block), successor))
                entries[successor] = merged
        return entries


@once_each
def targets(code: Disassembly) -> dict[int, int]:
    """For each branch or call within this code, the row that it goes to."""
    rows = {address: row for row, address in enumerate(code.instructions["address"])}
    return {row: rows[op.target] for row, op in enumerate(code.ops) if op.target is not None and op.target in rows}


@once_each
def basic_blocks(code: Disassembly) -> list[range]:
    """Runs of rows that are entered at the top and left at the bottom. Sampled rows alone each stand apart."""
    return _split(len(code.ops), _leaders(code))


@once_each
def loops(code: Disassembly) -> list[range]:
    """The rows from each loop's top to its last backward branch, an outer loop before those inside it."""
    if not code.complete:
        return []
    blocks = basic_blocks(code)
    block_of = _block_of(blocks)
    successors = _successors(code, blocks, block_of)
    ends: dict[int, int] = {}
    for row, top in targets(code).items():
        # A jump back from code that was moved out of line is no loop: the top does not lead to it.
        if top < row and code.ops[row].kind == "branch" and _leads_to(successors, block_of[top], block_of[row]):
            ends[top] = row + 1
    return [range(top, end) for top, end in sorted(ends.items())]


@once_each
def flow(code: Disassembly) -> Flow:
    after_barriers = {row + 1 for row, op in enumerate(code.ops) if op.kind == "barrier"}
    blocks = _split(len(code.ops), _leaders(code) | after_barriers)
    block_of = _block_of(blocks)
    runs = _runs(code, blocks)
    successors = [
        [successor for successor in every if runs[block] and runs[successor]]
        for block, every in enumerate(_successors(code, blocks, block_of))
    ]
    predecessors: list[list[int]] = [[] for _ in blocks]
    for block, every in enumerate(successors):
        for successor in every:
            predecessors[successor].append(block)
    return Flow(blocks, block_of, successors, predecessors, runs)


def falls_through(op: Op) -> bool:
    return op.conditional or op.kind not in ("branch", "return", "exit")


def _leaders(code: Disassembly) -> set[int]:
    if not code.complete:
        return set(range(len(code.ops)))
    leaders = set(targets(code).values())
    for row, op in enumerate(code.ops):
        if op.target is not None or op.kind in ("call", "return", "exit") or not falls_through(op):
            leaders.add(row + 1)
    return leaders


def _split(size: int, leaders: Iterable[int]) -> list[range]:
    return [range(start, stop) for start, stop in pairwise(sorted({0, size, *leaders}))]


def _block_of(blocks: list[range]) -> list[int]:
    return [block for block, rows in enumerate(blocks) for _ in rows]


def _successors(code: Disassembly, blocks: list[range], block_of: list[int]) -> list[list[int]]:
    """A call leads both into its subroutine and on to the next row, so a return leads nowhere."""
    jumps = targets(code)
    successors: list[list[int]] = [[] for _ in blocks]
    if not code.complete:
        return successors
    for block, rows in enumerate(blocks):
        if block + 1 < len(blocks) and falls_through(code.ops[rows[-1]]):
            successors[block].append(block + 1)
        if rows[-1] in jumps and block_of[jumps[rows[-1]]] not in successors[block]:
            successors[block].append(block_of[jumps[rows[-1]]])
    return successors


def _runs(code: Disassembly, blocks: list[range]) -> list[float]:
    executions = column(code, "executions").tolist()
    if not collected(code, "executions") or not any(executions):
        return [1.0] * len(blocks)
    # The first row that ran: a label never does, and some traces count a barrier twice.
    return [next(filter(None, executions[rows.start : rows.stop]), 0.0) for rows in blocks]


def _leads_to(successors: list[list[int]], first: int, last: int) -> bool:
    seen, stack = {first}, [first]
    while stack and last not in seen:
        fresh = [block for block in successors[stack.pop()] if first < block <= last and block not in seen]
        seen.update(fresh)
        stack += fresh
    return last in seen

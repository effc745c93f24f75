"""Order, loops and meeting points in a graph of basic blocks, which are numbered in address order."""

import heapq
from dataclasses import dataclass
from functools import cached_property

END = -1  # the successor of an exit or a return


@dataclass(eq=False)
class Graph:
    successors: list[list[int]]
    entries: list[int]  # of the kernel, and of each subroutine

    @cached_property
    def predecessors(self) -> list[list[int]]:
        found: list[list[int]] = [[] for _ in self.successors]
        for block in self.reached(self.entries):
            for successor in self.successors[block]:
                if successor != END:
                    found[successor].append(block)
        return found

    def reached(self, starts: list[int], stop: int = END) -> set[int]:
        return _closure(self.successors, starts, {stop, END})

    @cached_property
    def back_edges(self) -> set[tuple[int, int]]:
        found, seen = set(), {END, *self.entries}
        for entry in self.entries:
            path = {entry: iter(self.successors[entry])}
            while path:
                block = next(reversed(path))
                successor = next(path[block], None)
                if successor is None:
                    del path[block]
                elif successor in path:
                    found.add((block, successor))
                elif successor not in seen:
                    seen.add(successor)
                    path[successor] = iter(self.successors[successor])
        return found

    @cached_property
    def loops(self) -> dict[int, set[int]]:
        """The blocks of each, by its head. An outer one comes first."""
        bodies: dict[int, set[int]] = {}
        for latch, head in self.back_edges:
            bodies.setdefault(head, {head}).update(_closure(self.predecessors, [latch], {head}))
        return dict(sorted(bodies.items(), key=lambda loop: (-len(loop[1]), loop[0])))

    @cached_property
    def loops_around(self) -> list[list[int]]:
        """For each block, the heads of the loops that it is in, from the outermost in."""
        heads: list[list[int]] = [[] for _ in self.successors]
        for head, body in self.loops.items():
            for block in body:
                heads[block].append(head)
        return heads

    @cached_property
    def order(self) -> dict[int, int]:
        """Each block's turn. Threads that run the earliest block first meet again where their paths join."""
        forward = [
            [each for each in after if each != END and (block, each) not in self.back_edges]
            for block, after in enumerate(self.successors)
        ]
        awaited = [sum(block in forward[each] for each in before) for block, before in enumerate(self.predecessors)]
        ready, turns = [(0, entry) for entry in sorted(set(self.entries))], dict[int, int]()
        while ready:
            _, block = heapq.heappop(ready)
            turns.setdefault(block, len(turns))
            for successor in forward[block]:
                awaited[successor] -= 1
                if not awaited[successor]:  # a loop's own blocks go before those that follow it
                    heapq.heappush(ready, (-len(self.loops_around[successor]), successor))
        return turns

    @cached_property
    def _meetings(self) -> dict[int, int]:
        """Immediate post-dominators, by Cooper, Harvey and Kennedy's iteration."""
        numbers = {END: 0}
        frontier = [block for block in self.order if END in self.successors[block]]
        for block in frontier:  # breadth first from the end, so a block comes after all that post-dominate it
            if block not in numbers:
                numbers[block] = len(numbers)
                frontier += self.predecessors[block]
        meetings, changed = {END: END}, True
        while changed:
            changed = False
            for block in list(numbers)[1:]:
                first, *others = (each for each in self.successors[block] if each in meetings)
                for other in others:
                    while first != other:
                        first, other = (
                            (meetings[first], other) if numbers[first] > numbers[other] else (first, meetings[other])
                        )
                changed |= meetings.get(block) != first
                meetings[block] = first
        return meetings

    def meeting(self, block: int) -> int:
        """The first block that all paths from this one pass."""
        return self._meetings.get(block, END)

    def governed(self, block: int) -> set[int]:
        """The blocks that run, or not, as this one's branch decides."""
        return self.reached(self.successors[block], self.meeting(block))


def _closure(edges: list[list[int]], starts: list[int], stops: set[int]) -> set[int]:
    found, stack = set[int](), list(starts)
    while stack:
        if (block := stack.pop()) not in found and block not in stops:
            found.add(block)
            stack += edges[block]
    return found

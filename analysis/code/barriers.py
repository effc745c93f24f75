"""What the waves that reach a barrier last were doing."""

import heapq

from stallwise.analysis.caching import once_each
from stallwise.analysis.code.cfg import flow, loops
from stallwise.schemas.profile import Disassembly

MAX_BLOCKS = 256  # searched back from one barrier


def straggler_weights(code: Disassembly, barrier: int) -> dict[int, float]:
    """The blocks since the barrier before, each with how much its cost weighs in making waves late.

    A block that one wave in N runs holds that wave N times as long as its cost per wave suggests.
    """
    graph, nests = flow(code), _loop_nests(code)
    first = graph.block_of[barrier]
    arrivals = graph.runs[first]
    own_loop = nests[first][-1][0] if nests[first] else range(len(code.ops))
    weights: dict[int, float] = {}
    # A block ran in no more waves than the least-run block on its path to the barrier.
    frontier = [(-arrivals, first)] if arrivals else []
    while frontier and len(weights) < MAX_BLOCKS:
        negated, block = heapq.heappop(frontier)
        if block in weights:
            continue
        entered = (entries for loop, entries in nests[block] if entries and barrier not in loop)
        waves = min([-negated, *entered])
        # Outside the barrier's loop a block runs less often, but not therefore in fewer waves.
        weights[block] = arrivals / waves if graph.blocks[block].start in own_loop else 1.0
        for earlier in graph.predecessors[block]:
            if code.ops[graph.blocks[earlier][-1]].kind != "barrier":
                heapq.heappush(frontier, (-min(waves, graph.runs[earlier]), earlier))
    return weights


@once_each
def _loop_nests(code: Disassembly) -> list[list[tuple[range, float]]]:
    """For each block, the loops around it from the outermost in, with how often each can have been entered."""
    graph = flow(code)
    nests: list[list[tuple[range, float]]] = [[] for _ in graph.blocks]
    for loop in loops(code):
        inside = range(graph.block_of[loop.start], graph.block_of[loop[-1]] + 1)
        ways_in = {earlier for block in inside for earlier in graph.predecessors[block] if earlier not in inside}
        entries = sum(graph.runs[earlier] for earlier in ways_in)
        for block in inside:
            nests[block].append((loop, entries))
    return nests

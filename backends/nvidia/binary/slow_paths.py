"""The one assumption: the slow paths of division and of maths functions are not taken.

Those functions are inlined, and are known by their tests for infinite, huge and tiny values. Such a test is made on an
ordinary number in place of the data.
"""

import math

import numpy as np

from stallwise.backends.nvidia.binary.graph import END
from stallwise.backends.nvidia.binary.program import Program
from stallwise.backends.nvidia.operands import Sources, Unknown, Values, from_real, one

ORDINARY = (0.7, 0.3)  # the two sides of a comparison
TINY = 1e-35
LONGEST_FUNCTION = 400  # instructions
# Where sinf, sin and exp leave their fast paths, and where a reciprocal or a power of two would be subnormal.
_LIMITS = np.array([105615, 2.0**31, 4.1917929649353027, 2.0**126, 126])
_LARGEST_EXPONENTS = range(0x7F000000, 0x7FF00001)  # the bits of a float, or the high word of a double


class OrdinarySources(Sources):
    def real(self, place: int, double: bool = False) -> Values:
        try:
            return super().real(place, double)
        except Unknown:
            return one(ORDINARY[place])

    def integer(self, place: int) -> Values:
        try:
            return super().integer(place)
        except Unknown:
            return from_real(one(ORDINARY[place]))


def _tests_range(program: Program, row: int) -> bool:
    instruction = program.instructions[row]
    if instruction.name == "ISETP":
        return any(each.number in _LARGEST_EXPONENTS for each in instruction.data if each.number)
    if instruction.name not in ("FSETP", "DSETP"):
        return instruction.name == "FCHK" or row in program.slow_calls
    sizes = [abs(each.real) for each in instruction.data if each.real]
    extreme = any(not TINY < size < math.inf or np.isclose(size, _LIMITS, rtol=1e-7).any() for size in sizes)
    return extreme or instruction.modifiers[0] in ("NAN", "NUM")


def _tests_equality(program: Program, rows: set[int]) -> bool:
    return any(program.instructions[row].modifiers[:1] in (["EQ"], ["NE"], ["EQU"], ["NEU"]) for row in rows)


def _rest_of_call(program: Program, block: int) -> set[int]:
    """What a branch governs, if that can be a function's special cases: all on the line of its call, with no store."""
    graph, frames, last = program.graph, program.listing.frames, program.blocks[block].rows[-1]
    if (meeting := graph.meeting(block)) == END or abs(program.blocks[meeting].rows[0] - last) > LONGEST_FUNCTION:
        return set()
    for row in program.rows_of(governed := graph.governed(block)):
        op = program.ops[row]
        elsewhere = frames[row] != frames[last] and op.kind not in ("move", "branch")
        if elsewhere or (op.kind in ("store", "atomic", "barrier", "exit") and op.space != "local"):
            return set()
    return governed


def assumed_comparisons(program: Program) -> set[int]:
    tests = {row for row in range(len(program.ops)) if _tests_range(program, row)}
    assumed, inside, graph = set(tests), set[int](), program.graph
    for number in graph.order if tests else ():
        block, loops = program.blocks[number], graph.loops_around[number]
        if len(block.successors) < 2 or (loops and not graph.loops[loops[-1]].issuperset(block.successors)):
            continue
        compared, rest = program.comparisons(block.rows[-1]), _rest_of_call(program, number)
        # As for x == 1 in powf, which only the tests that follow it show to be the function's own.
        special_case = _tests_equality(program, compared) and not tests.isdisjoint(program.rows_of(rest))
        if number in inside or special_case or not tests.isdisjoint(compared):
            assumed |= compared
            inside |= rest
    return {row for row in assumed if program.instructions[row].name.endswith("SETP")}

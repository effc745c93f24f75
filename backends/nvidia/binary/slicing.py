"""The instructions that a kernel's addresses and branches depend on."""

from stallwise.backends.nvidia.binary.graph import END
from stallwise.backends.nvidia.binary.program import Block, Program
from stallwise.backends.nvidia.meanings import meaning_of


class Slice:
    """Nothing else is evaluated, which leaves out nearly all of a kernel's arithmetic."""

    def __init__(self, program: Program, assumed: set[int]) -> None:
        self._program, self._assumed = program, assumed
        self.rows: set[int] = set()
        self.needed: list[frozenset[str]] = [frozenset()] * len(program.blocks)  # on entry to each block
        graph, returned = program.graph, frozenset[str]()
        in_subroutine = graph.reached(graph.entries[1:])
        changed = True
        while changed:
            changed = False
            for number in reversed(graph.order):
                block = program.blocks[number]
                after = set().union(*(self.needed[each] for each in block.successors if each != END))
                if block.callee is not None:
                    changed |= not after <= returned
                    returned |= after
                    after |= self.needed[block.callee]
                if END in block.successors and number in in_subroutine:
                    after |= returned
                needed = self._before(block, after)
                changed |= needed != self.needed[number]
                self.needed[number] = needed

    def _before(self, block: Block, needed: set[str]) -> frozenset[str]:
        program = self._program
        for row in reversed(block.rows):
            access, writes, conditions = program.accesses.get(row), program.writes(row), program.conditions(row)
            wanted = not needed.isdisjoint(writes)
            needed -= set() if conditions else writes
            if wanted and (access.slots if access else meaning_of(program.instructions[row])):
                self.rows.add(row)
                needed |= self._reads(row)
            needed |= {each.text for each in conditions} | (access.needs if access else set())
            if row in program.jump_tables:
                needed |= program.ops[row].reads
        return frozenset(needed)

    def _reads(self, row: int) -> set[str]:
        op, instruction = self._program.ops[row], self._program.instructions[row]
        if (access := self._program.accesses.get(row)) and op.kind == "load":
            return set(access.slots)
        if instruction.name == "FCHK" or (row in self._assumed and instruction.name in ("FSETP", "DSETP")):
            return {each.text for each in instruction.flags}
        return set(op.reads)

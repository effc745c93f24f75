"""A kernel's code as basic blocks, without the paths that are known not to run."""

import re
from bisect import bisect
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

from stallwise.backends.nvidia import opcodes, sass
from stallwise.backends.nvidia.binary.accesses import Access, access_of
from stallwise.backends.nvidia.binary.cubin import Kernel
from stallwise.backends.nvidia.binary.graph import END, Graph
from stallwise.backends.nvidia.binary.listing import Listing
from stallwise.backends.nvidia.operands import Instruction, Operand

CONDITION_REACH = 400  # rows that are searched for the comparison behind a predicate

_ENDINGS = ("BRA", "JMP", "BRX", "BRXU", "JMX", "JMXU", "CALL", "RET", "EXIT", "KILL", "BPT")
_SLOW_PATH = re.compile(r"slowpath|mediumpath|_f64_full|_(div|rem)_[su]64")
_MODULE_ADDRESSES = "c[0x4]"
_CALL_CLOBBERS = frozenset({"R0", *(f"R{number}" for number in range(3, 16)), *(f"P{number}" for number in range(7))})


@dataclass
class Block:
    rows: range
    taken: list[int]  # where its last instruction leads if its conditions hold; several for a jump table
    otherwise: int | None = None  # and if they do not
    callee: int | None = None
    opaque: str | None = None  # why what it calls or jumps to cannot be followed

    @property
    def successors(self) -> list[int]:
        return list(dict.fromkeys([*self.taken, *([] if self.otherwise is None else [self.otherwise])]))


class Program:
    def __init__(self, listing: Listing, kernel: Kernel) -> None:
        self.listing = listing
        self.ops = [sass.decode(text, None) for text in listing.texts]
        parsed = {text: Instruction(text) for text in set(listing.texts)}
        self.instructions = [parsed[text] for text in listing.texts]
        functions = sorted({self.ops[row].target or 0 for row in listing.callees})
        self.accesses: dict[int, Access] = {
            row: access
            for row, op in enumerate(self.ops)
            if (access := access_of(self.instructions[row], op, bisect(functions, listing.addresses[row])))
        }
        self.jump_tables = {
            row: kernel.jump_tables[at] for row, at in enumerate(listing.addresses) if at in kernel.jump_tables
        }
        self._only_asserts = kernel.external_functions == {"__assertfail"}
        self._row_at = {address: row for row, address in enumerate(listing.addresses)}
        ends = [row for row, each in enumerate(self.instructions) if each.name in _ENDINGS]
        leaders = {0, len(self.ops), *(row + 1 for row in ends), *(top for row in ends for top in self._targets(row))}
        spans = [range(*span) for span in pairwise(sorted(leaders))]
        self.block_of = [block for block, rows in enumerate(spans) for _ in rows]
        self.blocks = [self._block(rows) for rows in spans]
        self.slow_calls = {row for row, name in listing.callees.items() if _SLOW_PATH.search(name)}
        self._drop_paths_not_taken()
        callees = sorted({block.callee for block in self.blocks if block.callee is not None})
        self.graph = Graph([block.successors for block in self.blocks], [0, *callees])

    def _targets(self, row: int) -> list[int]:
        addresses = self.jump_tables.get(row, [self.ops[row].target])
        return [self._row_at[address] for address in addresses if address in self._row_at]

    def conditions(self, row: int) -> list[Operand]:
        """The predicates that must all hold for an instruction to act."""
        instruction = self.instructions[row]
        extra = instruction.flags if instruction.name in _ENDINGS else []
        return [each for each in (instruction.guard, *extra) if each and (each.sign or not each.text.endswith("PT"))]

    def _block(self, rows: range) -> Block:
        last, after = rows[-1], self.block_of[rows.stop] if rows.stop < len(self.ops) else END
        instruction, targets = self.instructions[last], [self.block_of[row] for row in self._targets(last)]
        otherwise = after if self.conditions(last) else None
        if instruction.name not in _ENDINGS or "DIV" in instruction.modifiers:  # a warp that is together goes on
            return Block(rows, [after])
        if instruction.name in ("RET", "EXIT", "KILL", "BPT"):
            return Block(rows, [END], otherwise)
        if instruction.name == "CALL" and not targets:
            return Block(rows, [after], otherwise, opaque="a call of a function outside the kernel")
        if last in self.listing.callees:
            return Block(rows, [after], otherwise, callee=targets[0])
        return Block(rows, targets or [END], otherwise, opaque=None if targets else "a jump to a computed address")

    def _is_not_run(self, block: int) -> bool:
        """A failed assertion would have ended the launch. A slow path is assumed not to be needed."""
        last = self.blocks[block].rows[-1]
        if block == END or self.conditions(last):
            return False
        return self._fails_assertion(block) or self.instructions[last].name == "BPT" or last in self.slow_calls

    def _fails_assertion(self, block: int) -> bool:
        """An outside function's address is a constant of the module, which a pointer of the program's own is not."""
        rows = self.blocks[block].rows
        if not (self._only_asserts and self.instructions[rows[-1]].name == "CALL" and self.blocks[block].opaque):
            return False
        target = self.ops[rows[-1]].reads
        loaded = (self.listing.texts[row] for row in reversed(rows) if self.ops[row].writes & target)
        return not target or _MODULE_ADDRESSES in next(loaded, "")

    def _drop_paths_not_taken(self) -> None:
        for block in self.blocks:
            if block.otherwise is None or len(block.taken) > 1:
                continue
            # Whether a 64-bit division needs its helper is known if its operands are.
            sides = [each for each in (block.taken[0], block.otherwise) if not self._is_not_run(each)]
            if self.instructions[block.rows[-1]].name == "BPT":
                block.taken, block.otherwise = [block.otherwise], None
            elif len(sides) == 1 and not self._divides_longs(block):
                block.taken, block.otherwise = sides, None

    def _divides_longs(self, block: Block) -> bool:
        calls = (self.listing.callees.get(self.blocks[each].rows[-1], "") for each in block.successors if each != END)
        return any(name.endswith(("_s64", "_u64")) for name in calls)

    def usual_way(self, block: int) -> int | None:
        """Where a branch on unknown data leads if only its other side is a slow path."""
        sides = [each for each in self.blocks[block].successors if not self._is_not_run(each)]
        return sides[0] if len(sides) == 1 else None

    def with_callees(self, blocks: set[int]) -> set[int]:
        found, fresh = set[int](), blocks
        while fresh:
            found |= fresh
            callees = [callee for block in fresh if (callee := self.blocks[block].callee) is not None]
            fresh = self.graph.reached(callees) - found
        return found

    def rows_of(self, blocks: set[int]) -> list[int]:
        return [row for block in sorted(blocks) for row in self.blocks[block].rows]

    def comparisons(self, row: int, loop: set[int] | None = None) -> set[int]:
        """The rows that set an instruction's conditions, through any logic on predicates."""
        wanted, found = {each.text for each in self.conditions(row)}, set[int]()
        earlier = list(range(row - 1, max(row - CONDITION_REACH, -1), -1))
        if loop:  # around it, for a predicate that the trip before has set
            rows = self.rows_of(loop)
            earlier = [*reversed(rows[: rows.index(row)]), *reversed(rows[rows.index(row) :])]
        for each in earlier:
            if not wanted:
                break
            if not wanted.isdisjoint(self.ops[each].writes):
                found.add(each)
                wanted -= set() if self.conditions(each) else self.ops[each].writes
                wanted |= {flag.text for flag in self.instructions[each].flags if not flag.text.endswith("PT")}
        return found

    def writes(self, row: int) -> frozenset[str]:
        access = self.accesses.get(row)
        if access and access.slots and self.ops[row].kind == "store":
            return frozenset(access.slots)
        block = self.blocks[self.block_of[row]]
        return _CALL_CLOBBERS if block.opaque and row == block.rows[-1] else self.ops[row].writes

    @cached_property
    def strange_rows(self) -> list[int]:
        known = opcodes.KINDS.keys() | opcodes.INERT
        return [row for row, each in enumerate(self.instructions) if each.name not in known]

"""Runs a kernel's addresses and branches for some of its blocks, with a lane of an array for each thread.

Memory holds nothing, so whatever is loaded is unknown. A branch on such a value makes unknown all that it governs.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from stallwise.backends.nvidia.binary.accesses import Access, Place, copy_costs, global_costs, local_costs, shared_costs
from stallwise.backends.nvidia.binary.footprint import Touched
from stallwise.backends.nvidia.binary.graph import END
from stallwise.backends.nvidia.binary.program import Program
from stallwise.backends.nvidia.binary.registers import LOCAL_WINDOW, SHARED_WINDOW, Launch, Registers, Value
from stallwise.backends.nvidia.binary.skipping import Loop
from stallwise.backends.nvidia.binary.slicing import Slice
from stallwise.backends.nvidia.binary.slow_paths import OrdinarySources, assumed_comparisons
from stallwise.backends.nvidia.binary.tally import Tally
from stallwise.backends.nvidia.meanings import LANES, evaluate, in_warps
from stallwise.backends.nvidia.operands import WORD_BITS, Operand, Sources, Unknown, Values, signed
from stallwise.schemas.isa import Space

# Work is counted in instructions times threads, and not in seconds, so that every machine gives the same answer.
MAX_WORK = 1_600_000_000
THREADS_PER_STEP = 8000  # what a step costs besides, in threads
ACCESS_STEPS = 4
MAX_CALL_DEPTH = 16
ON_DATA = "a branch on data"
TOO_LONG = "more instructions than can be evaluated"
_WINDOWS: dict[int, Space] = {SHARED_WINDOW: "shared", LOCAL_WINDOW: "local"}


class _Step(NamedTuple):
    forgets: frozenset[str]  # the results of the instructions before it, which nothing needs
    row: int | None


class Plan:
    """What is the same for any blocks."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.assumed = assumed_comparisons(program)
        self.slice = Slice(program, self.assumed)
        self.conditions = [program.conditions(row) for row in range(len(program.ops))]
        self._steps: dict[int, list[_Step]] = {}
        self._loops: dict[int, tuple[set[int], set[int]]] = {}

    def steps(self, block: int) -> list[_Step]:
        if block not in self._steps:
            steps, forgets = [], set[str]()
            for row in self.program.blocks[block].rows:
                if row in self.slice.rows or row in self.program.accesses or self.conditions[row]:
                    steps.append(_Step(frozenset(forgets), row))
                    forgets = set()
                else:
                    forgets |= self.program.writes(row)
            self._steps[block] = [*steps, _Step(frozenset(forgets), None)]
        return self._steps[block]

    def loop(self, head: int) -> Loop:
        program, body = self.program, self.program.graph.loops[head]
        if head not in self._loops:
            leaving = (program.blocks[each] for each in body if not body.issuperset(program.blocks[each].successors))
            rows = {row for block in leaving for row in program.comparisons(block.rows[-1], body)}
            exits = {row for row in rows if any(each.register for each in program.instructions[row].data)}
            carried = {name for name in self.slice.needed[head] if "R" in name}
            self._loops[head] = exits, {row for row in program.rows_of(body) if carried & program.writes(row)}
        return Loop(self.slice.needed[head], *self._loops[head])

    @cached_property
    def stack_slots(self) -> set[str]:
        return {slot for access in self.program.accesses.values() for slot in access.slots}


@dataclass
class Unknowns:
    blocks: set[int] = field(default_factory=set)  # how often they run
    reasons: dict[int, str] = field(default_factory=dict)  # for those, by the row that is to blame
    most_runs: list[tuple[int, set[int]]] = field(default_factory=list)  # a branch's row, and what it governs
    guards: set[int] = field(default_factory=set)  # rows whose active lanes are
    addresses: set[tuple[int, Space]] = field(default_factory=set)


class Evaluation:
    def __init__(self, plan: Plan, launch: Launch, blocks: Values, probes: list[int]) -> None:
        self._plan, self._program = plan, plan.program
        self._registers = Registers(launch, blocks)
        self.tally = Tally(len(blocks) * launch.warps_per_block)
        self.touched = Touched(len(blocks), probes)
        self.unknown = Unknowns()
        self.work = 0
        self._step_work = len(self._registers.exist) + THREADS_PER_STEP
        with np.errstate(all="ignore"):
            self._run(0, self._registers.exist, alone=True, depth=0)

    def _run(self, entry: int, threads: Values, alone: bool, depth: int) -> None:
        """Until all these threads have left the function. They are `alone` if no other thread has further to go."""
        graph, waiting = self._program.graph, {entry: threads}
        loops: dict[int, Loop] = {}
        while waiting:
            if self.work > MAX_WORK or depth > MAX_CALL_DEPTH:
                self._give_up(graph.reached(list(waiting)), self._program.blocks[min(waiting)].rows[0], TOO_LONG, None)
                return
            number = min(waiting, key=graph.order.__getitem__)
            threads = waiting.pop(number)
            if number in graph.loops:
                loop = loops[number] = loops.get(number) or self._plan.loop(number)
                loop.arrive(threads, self._registers, self.tally, hurry=self.work > MAX_WORK / 4)
                self.work += self._step_work * len(loop.carried)
            around = graph.loops_around[number]
            everyone = alone and not waiting
            ways = self._run_block(number, threads, everyone, loops.get(around[-1]) if around else None, depth)
            for target, going in ways:
                if target != END:
                    waiting[target] = waiting[target] | going if target in waiting else going
                    if number not in graph.loops.get(target, ()):
                        loops.pop(target, None)
                elif depth:  # threads that return go on in the caller
                    alone = False

    def _run_block(
        self, number: int, threads: Values, everyone: bool, loop: Loop | None, depth: int
    ) -> list[tuple[int, Values]]:
        """Returns where the threads go next."""
        block, registers = self._program.blocks[number], self._registers
        lanes = in_warps(threads).sum(axis=1)
        self.tally.add(block.rows, {"executions": lanes > 0, "lanes": lanes})
        acting: Values | None = threads
        for forgets, row in self._plan.steps(number):
            self.work += self._step_work
            registers.forget(forgets, None if everyone else threads)
            if row is not None:
                acting = self._holding(self._plan.conditions[row], threads)
                self._run_row(row, threads, acting, everyone)
                if loop and (registers.margin is not None or row in loop.exits):
                    loop.margins[row] = registers.margin if registers.unknown is None else None
        last = block.rows[-1]
        if block.otherwise is None:
            acting = threads
        if acting is None and (usual := self._program.usual_way(number)) is not None and block.callee is None:
            self.unknown.guards.discard(last)
            return [(usual, threads)]
        ways = None if acting is None else self._jumps(number, acting)
        if acting is None or ways is None:
            return self._pass_over(number, threads)
        if block.opaque and acting.any():
            lost = block.taken == [END]  # it may lead anywhere
            self._give_up(set(range(len(self._program.blocks))) if lost else set(), last, block.opaque, acting)
            self.unknown.reasons[last] = block.opaque
        if block.callee is not None and acting.any():
            self._run(block.callee, acting, everyone and acting is threads, depth + 1)
        if block.otherwise is not None and acting is not threads:
            ways.append((block.otherwise, threads & ~acting if acting.any() else threads))
        return [(target, going) for target, going in ways if going.any()]

    def _holding(self, conditions: Iterable[Operand], threads: Values) -> Values | None:
        """The threads in which they all hold: the same array if that is all of them, and None if it is unknown."""
        registers, holding = self._registers, threads
        for condition in conditions:
            registers.begin(holding)
            try:
                kept = holding & condition.flag(registers)
            except Unknown:
                return None
            if registers.unknown is not None:
                return None
            holding = holding if np.array_equal(kept, holding) else kept
        return holding

    def _jumps(self, number: int, threads: Values) -> list[tuple[int, Values]] | None:
        program, registers = self._program, self._registers
        block = program.blocks[number]
        if len(block.taken) == 1:
            return [(block.taken[0], threads)]
        last = block.rows[-1]
        register, _, offset = program.instructions[last].sources[0].text.partition(" ")
        registers.begin(threads)
        try:
            addresses = signed(registers.read(register)) + int(offset or "0", 16) + program.listing.addresses[last + 1]
        except (Unknown, ValueError, IndexError):
            return None
        starts = {each: program.listing.addresses[program.blocks[each].rows[0]] for each in block.taken}
        known = registers.unknown is None and (np.isin(addresses, list(starts.values())) | ~threads).all()
        return [(each, threads & (addresses == start)) for each, start in starts.items()] if known else None

    def _pass_over(self, number: int, threads: Values) -> list[tuple[int, Values]]:
        """The threads meet again after a branch, whichever way each has gone."""
        graph, block = self._program.graph, self._program.blocks[number]
        governed = graph.governed(number) | (graph.reached([block.callee]) if block.callee is not None else set())
        self._give_up(governed, block.rows[-1], ON_DATA, threads)
        return [(graph.meeting(number), threads)]

    def _give_up(self, blocks: set[int], row: int, reason: str, threads: Values | None) -> None:
        program, blocks = self._program, self._program.with_callees(blocks)
        rows = program.rows_of(blocks)
        self.work += THREADS_PER_STEP * len(rows) // 8
        self._registers.forget({name for each in rows for name in program.writes(each)}, threads)
        if blocks and row not in self.unknown.reasons:
            self.unknown.blocks |= blocks
            self.unknown.reasons[row] = reason
            self.unknown.most_runs.append((row, blocks))

    def _run_row(self, row: int, threads: Values, acting: Values | None, everyone: bool) -> None:
        program, registers = self._program, self._registers
        registers.begin(threads if acting is None else acting)
        if acting is None:
            self.unknown.guards.add(row)
            registers.forget(program.writes(row), threads)
            return
        if acting is not threads:
            lanes, all_lanes = in_warps(acting).sum(axis=1), in_warps(threads).sum(axis=1)
            self.tally.add(row, {"idle_lanes": all_lanes - lanes, "idle_executions": (all_lanes > 0) & (lanes == 0)})
            if not lanes.any():
                return
        results: dict[str, Value] = {}
        if access := program.accesses.get(row):
            self._count_access(row, access, acting)
            results = self._through_stack(row, access) if row in self._plan.slice.rows else {}
        elif row in self._plan.slice.rows:
            sources = OrdinarySources if row in self._plan.assumed else Sources
            found = evaluate(program.instructions[row], registers, sources)
            results = {name: Value(words, registers.unknown) for name, words in found.items()}
        writes, where = program.writes(row), None if everyone and acting is threads else acting
        registers.forget(writes - results.keys(), where)
        for name in writes & results.keys():
            registers.write(name, results[name], where)

    def _through_stack(self, row: int, access: Access) -> dict[str, Value]:
        instruction, values = self._program.instructions[row], self._registers.values
        held = instruction.results[0] if instruction.results else instruction.sources[-1]
        if not held.register:
            return dict.fromkeys(access.slots, Value(np.zeros(1, np.int64))) if held.number == 0 else {}
        names = [held.name(word) for word in range(len(access.slots))]
        moves = zip(names, access.slots, strict=True) if instruction.results else zip(access.slots, names, strict=True)
        return {target: values[source] for target, source in moves if source in values}

    def _count_access(self, row: int, access: Access, threads: Values) -> None:
        op, registers = self._program.ops[row], self._registers
        self.work += ACCESS_STEPS * self._step_work
        if op.space in ("local", "generic") and op.kind == "store" and not access.slots:
            registers.forget(self._plan.stack_slots, threads)
        if not access.places and op.space:
            self.unknown.addresses.add((row, "global" if op.space == "texture" else op.space))
        for place in access.places:
            reading = (
                self._holding([access.reads_if], threads) if access.reads_if and place.space == "global" else threads
            )
            try:
                if reading is None:
                    raise Unknown
                registers.begin(reading)
                if reading.any():
                    self._count_place(row, access, place, reading)
            except Unknown:
                self.unknown.addresses.add((row, place.space))
        registers.begin(threads)

    def _count_place(self, row: int, access: Access, place: Place, threads: Values) -> None:
        addresses = np.broadcast_to(place.base(self._registers) + place.offset, len(threads))
        if self._registers.unknown is not None:
            raise Unknown
        spaces = {place.space: threads}
        if place.space == "generic":
            spaces = {space: threads & (addresses >> WORD_BITS == high) for high, space in _WINDOWS.items()}
            spaces["global"] = threads & ~spaces["shared"] & ~spaces["local"]
        for space, own in spaces.items():
            if not own.any():
                continue
            if space == "global":
                self.touched.add(row, addresses, own)
            self.tally.add(row, self._costs_of(row, access, space, addresses, own))

    def _costs_of(
        self, row: int, access: Access, space: Space, addresses: Values, threads: Values
    ) -> dict[str, Values]:
        kind, matrix = self._program.ops[row].kind, self._program.instructions[row].name in ("LDSM", "STSM")
        arguments = in_warps(addresses), in_warps(threads) & (access.lanes > LANES), access.size
        if space == "shared":
            return shared_costs(*arguments, "store" if len(access.places) > 1 else kind, matrix)
        if space == "local":
            return local_costs(*arguments)
        if len(access.places) == 1 or "BYPASS" not in self._program.instructions[row].modifiers:
            return global_costs(*arguments)
        targets = np.broadcast_to(access.places[0].base(self._registers) + access.places[0].offset, len(threads))
        return global_costs(*arguments) | copy_costs(arguments[0], in_warps(targets), arguments[1])

"""A whole launch's counts for each instruction, from the evaluation of some of its blocks."""

from collections import defaultdict
from dataclasses import dataclass
from math import prod

import numpy as np

from stallwise.backends.nvidia import opcodes
from stallwise.backends.nvidia.binary.accesses import LINE_BYTES, SECTOR_BYTES
from stallwise.backends.nvidia.binary.evaluation import MAX_WORK, ON_DATA, Evaluation, Plan
from stallwise.backends.nvidia.binary.footprint import Footprint
from stallwise.backends.nvidia.binary.program import Program
from stallwise.backends.nvidia.binary.registers import Launch
from stallwise.backends.nvidia.binary.sampling import Sample, sample
from stallwise.backends.nvidia.operands import Instruction, Values
from stallwise.schemas.isa import Space
from stallwise.schemas.units import first_few

FEW_BLOCKS = 4  # beside the corners
MANY_BLOCKS, MANY_THREADS = 192, 48 << 10  # where those differ in their work
ALIKE = 0.03
PLACES_SHOWN = 3

_BY_SPACE: dict[Space, tuple[str, ...]] = {
    "global": ("global_sectors", "ideal_global_sectors", "used_bytes", "lines", "same_address_lanes"),
    "shared": ("shared_passes", "ideal_shared_passes"),
    "local": ("local_sectors",),
}
_BY_SPACE["generic"] = tuple(name for names in _BY_SPACE.values() for name in names)
_FOOTPRINT = (
    "footprint_bytes",
    "block_bytes",
    "again_bytes",
    "again_after_bytes",
    "resweep_bytes",
    "resweep_after_bytes",
)


@dataclass
class Counts:
    columns: dict[str, Values]  # by row, with NaN where a count is unknown
    most_executions: Values  # where they are unknown, the most that they can be
    unknown: list[str]
    busiest_block: float
    calls_out: float  # how often it calls code that is not in the listing


class _Sampled:
    def __init__(self, plan: Plan, launch: Launch, inner: int) -> None:
        self.sample: Sample = sample(launch.grid, inner)
        self.evaluation = Evaluation(plan, launch, self.sample.blocks, self.sample.probes)
        self._totals = self.evaluation.tally.totals()
        self._shape = len(plan.program.ops), len(self.sample.blocks), launch.warps_per_block

    def by_block(self, name: str) -> Values:
        table = np.zeros(self._shape[:2])
        for rows, values in self._totals.get(name, {}).items():
            table[_index(rows)] += values.reshape(self._shape[1:]).sum(axis=1)
        return table

    def total(self, name: str) -> Values:
        return np.asarray(self.by_block(name) @ self.sample.weights)

    def _of_busiest_warps(self, by_warp: Values) -> float:
        return float(by_warp.reshape(self._shape[1:]).max(axis=1) @ self.sample.weights)

    def slowest_requests(self) -> Values:
        found, idle = np.zeros(self._shape[0]), self._totals.get("idle_executions", {})
        for rows, runs in self._totals["executions"].items():
            assert isinstance(rows, range)
            found[_index(rows)] = self._of_busiest_warps(runs)
            for row in idle.keys() & rows:
                found[_index(row)] = self._of_busiest_warps(runs - idle[row])
        return found * self._shape[2]


def _index(rows: int | range) -> int | slice:
    return slice(rows.start, rows.stop) if isinstance(rows, range) else rows


def _sampled(plan: Plan, launch: Launch) -> _Sampled:
    few = _Sampled(plan, launch, FEW_BLOCKS)
    work = few.by_block("lanes").sum(axis=0) - few.by_block("idle_lanes").sum(axis=0)
    threads, evaluated = 32 * launch.warps_per_block, len(few.sample.blocks)
    affordable = int(evaluated * MAX_WORK / 8 / few.evaluation.work)
    many = min(MANY_BLOCKS, MANY_THREADS // threads, affordable)
    differ = np.ptp(work) > ALIKE * work.max() and evaluated < prod(launch.grid)
    return _Sampled(plan, launch, many) if differ and many > evaluated else few


def _footprint(
    program: Program, launch: Launch, sampled: _Sampled, executions: Values, allocations: list[tuple[int, int]]
) -> Footprint:
    around = [program.graph.loops_around[block] for block in program.block_of]
    warps = prod(launch.grid) * launch.warps_per_block
    outer_trips = [executions[program.blocks[heads[-2]].rows[0]] / warps if len(heads) > 1 else 1 for heads in around]
    return Footprint(
        sampled.evaluation.touched,
        sampled.sample.blocks,
        sampled.sample.weights,
        launch.grid,
        sampled.by_block("global_sectors"),
        [heads[-1] if heads else None for heads in around],
        np.maximum(outer_trips, 1),
        allocations,
    )


def _where(program: Program, rows: list[int]) -> str:
    lines = sorted({chain[-1].line for row in rows if (chain := program.listing.frames[row]) and chain[-1].line})
    places = [f"line {line}" for line in lines] or [hex(program.listing.addresses[row]) for row in sorted(rows)]
    return first_few(places, PLACES_SHOWN)


def _what_is_unknown(program: Program, evaluation: Evaluation, executions: Values) -> list[str]:
    unknown, rows = evaluation.unknown, defaultdict[str, list[int]](list)
    for row, reason in unknown.reasons.items():
        rows[reason].append(row)
    for row, _ in unknown.addresses:
        by_hardware = not program.accesses[row].places
        rows["the addresses of bulk copies or textures" if by_hardware else "an address from data"].append(row)
    rows[ON_DATA] += [row for row in unknown.guards if row in program.accesses]
    for row in program.strange_rows:
        rows[f"the opcode {program.instructions[row].name[:20]}"] += [row] * bool(executions[row])
    return [f"{reason} ({_where(program, own)})" for reason, own in rows.items() if own]


def _most_executions(program: Program, evaluation: Evaluation, executions: Values) -> Values:
    """Without a loop or a call among them, the rows that a branch governs run no more often than it does."""
    most = executions.copy()
    for row, blocks in evaluation.unknown.most_runs:
        repeats = any(each in program.graph.loops or program.blocks[each].callee is not None for each in blocks)
        most[program.rows_of(blocks)] += np.inf if repeats or evaluation.work > MAX_WORK else executions[row]
    return most


def _operand_passes(instruction: Instruction) -> float:
    """Four warps read a product's operands straight from shared memory, 32 bytes for each row and each column."""
    if instruction.name not in opcodes.WARPGROUP_MATRIX:
        return 0
    rows, columns, _ = map(int, next(each for each in instruction.modifiers if "x" in each).split("x"))
    return (columns + rows * ("desc" in instruction.sources[0].text)) * SECTOR_BYTES / LINE_BYTES / 4


def count(program: Program, launch: Launch, allocations: list[tuple[int, int]]) -> Counts:
    sampled = _sampled(Plan(program), launch)
    unknown, executions = sampled.evaluation.unknown, sampled.total("executions")
    loads = [row for row in program.accesses if program.ops[row].kind in ("load", "atomic")]
    stores = [row for row in program.accesses if program.ops[row].kind == "store"]
    columns = {
        "executions": executions.copy(),
        "lanes": sampled.total("lanes") - sampled.total("idle_lanes"),
        "requests": executions - sampled.total("idle_executions"),
        "slowest_requests": sampled.slowest_requests(),
        **{name: sampled.total(name) for name in _BY_SPACE["generic"]},
        **{name: np.zeros(len(executions)) for name in _FOOTPRINT},
        **_footprint(program, launch, sampled, executions, allocations).columns([loads, stores]),
    }
    operand_passes = columns["requests"] * [_operand_passes(each) for each in program.instructions]
    columns["shared_passes"] = np.maximum(columns["shared_passes"], sampled.total("copy_passes")) + operand_passes
    columns["ideal_shared_passes"] += operand_passes
    columns = {name: np.round(values) for name, values in columns.items()}
    guarded = [
        (row, place.space) for row in unknown.guards & program.accesses.keys() for place in program.accesses[row].places
    ]
    for row, space in (*unknown.addresses, *guarded):
        for name in _BY_SPACE[space] + (_FOOTPRINT if space in ("global", "generic") else ()):
            columns[name][row] = np.nan
    columns["lanes"][list(unknown.guards)] = np.nan
    unknown_rows = program.rows_of(unknown.blocks)
    for values in columns.values():
        values[unknown_rows] = np.nan
    in_blocks = sampled.by_block("executions").sum(axis=0)
    return Counts(
        columns,
        _most_executions(program, sampled.evaluation, executions),
        _what_is_unknown(program, sampled.evaluation, executions),
        float(in_blocks.max() / np.average(in_blocks, weights=sampled.sample.weights)),
        sum(executions[block.rows[-1]] for block in program.blocks if block.opaque),
    )

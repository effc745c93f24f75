"""What one machine instruction does, in terms that fit both vendors."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from stallwise.schemas.counters import StallKind

OpKind = Literal[
    "load",
    "store",
    "atomic",
    "fp16",
    "fp32",
    "fp64",  # FP64 arithmetic, and conversions to or from FP64
    "integer",  # also logic, comparisons and address arithmetic
    "convert",
    "special",  # reciprocal, root, exponential, logarithm, sine, and the steps of a division
    "matrix",
    "shuffle",
    "move",
    "branch",
    "call",
    "return",
    "barrier",
    "wait",  # an explicit wait for earlier asynchronous instructions
    "fence",
    "exit",
    "other",
]
Space = Literal["global", "local", "shared", "constant", "generic", "texture"]

MAX_OPERAND_REGISTERS = 256
MAX_INSTRUCTION_CHARS = 400  # the rest of a longer text is not decoded


@dataclass(frozen=True, slots=True)
class Op:
    opcode: str
    kind: OpKind
    space: Space | None = None  # for loads, stores and atomics
    access_bytes: int | None = None  # per lane
    reads: frozenset[str] = frozenset()  # registers and predicates
    writes: frozenset[str] = frozenset()
    addressed_by: frozenset[str] = frozenset()  # of `reads`, those that make an access's address, where that is known
    conditional: bool = False  # may do nothing: predicated, or a branch that can fall through
    target: int | None = None  # the address that a branch or call goes to
    counters: tuple[str, ...] = ()  # wait counters that it raises until it completes
    waits: tuple[tuple[str, int], ...] = ()  # it waits until each counter is at most this
    fused: bool = False  # a multiply-add
    converts: bool = False  # changes the number format; of kind fp64 when one of the two is FP64
    packs: bool = False  # only rearranges the bytes of its operands, and may read one that it makes no use of
    closes: str | None = None  # a counter whose instructions so far it gathers into one group, awaited as a whole
    awaited_as: StallKind = "dependency"  # how a wait for its result shows; for a wait, what it waits for
    idles_as: StallKind | None = None  # how its own time shows, if all it does is let time pass
    drains: bool = False  # a finished wave stays on it until its stores complete, which is no cost of the instruction
    signals_barrier: bool = False  # the first half of a split barrier
    special_unit: bool = False  # runs on the special-function unit, in any precision


UNKNOWN_OP = Op("", "other")

Sum = tuple[tuple[int, tuple[str, ...]], ...]  # each term is a number times some registers or inputs, by name
BLOCK_INDICES = ("block x", "block y", "block z")  # the names of these inputs
UNKNOWN_INDEX = "unknown index"  # an input that may differ between any two blocks


@dataclass(frozen=True, slots=True)
class Formula:
    """An instruction's integer arithmetic, in the low word of each value."""

    results: Mapping[str, Sum] = field(default_factory=dict)  # by register, for those that are a sum of products
    address: Sum | None = None
    sources: tuple[str, ...] = ()  # as written, in order


def numbered(bank: str, first: int, count: int) -> list[str]:
    """The names of consecutive registers."""
    return [f"{bank}{number}" for number in range(first, first + min(count, MAX_OPERAND_REGISTERS))]

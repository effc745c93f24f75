"""Decode one line of SASS, as Nsight Compute prints it."""

import re
from functools import lru_cache
from typing import NamedTuple

from stallwise.backends.nvidia import opcodes
from stallwise.schemas.counters import StallKind
from stallwise.schemas.isa import MAX_INSTRUCTION_CHARS, UNKNOWN_OP, Op, OpKind, numbered

_LINE = re.compile(r"\s*(?:@(!?U?P\w+)\s+)?([A-Z][\w.]*)([^;]*)")
_REGISTER = re.compile(r"\b(U?R)(\d{1,3})\b(\.64|\.F32x2)?|\b(U?P\d)\b|\b(PR)\b")
_PREDICATE = re.compile(r"!?U?P[\dT]")
_HEX = re.compile(r"0x[0-9a-fA-F]+")
_MATRIX_SHAPE = re.compile(r"(16|8)x?(8)x?(\d{1,3})|(64)x(\d{1,3})x(\d{1,3})")
_ACCESS_BYTES = {"U8": 1, "S8": 1, "U16": 2, "S16": 2, "64": 8, "U64": 8, "S64": 8, "F64": 8, "128": 16, "256": 32}
_ACCESS_BYTES |= {"F32x2": 8, "F32x4": 16, "F16x4": 8, "F16x8": 16, "BF16x4": 8, "BF16x8": 16}
_MATRIX_INPUT_BITS = {"HMMA": 16, "IMMA": 8, "QMMA": 8, "OMMA": 4, "BMMA": 1, "DMMA": 64}
_LONG_TYPES = frozenset({"S64", "U64"})
_MEMORY_KINDS = ("load", "store", "atomic")
_NO_RESULT_KINDS = ("store", "branch", "call", "return", "barrier", "fence", "exit")

# SASS shows only the scoreboards of explicit waits. These stand for what the hardware tracks unseen.
_COPIES, _MATRIX_STEPS, _STORES = "copies", "matrix_steps", "stores"
_COPY_SCOREBOARD, _MATRIX_SCOREBOARD = "SB0", "gsb0"


class Line(NamedTuple):
    name: str
    modifiers: list[str]
    operands: list[str]


def decode(text: str, address: int | None) -> Op:
    """Text that is no instruction decodes as kind `other`. Branch targets are absolute, so the address is unused."""
    return _decode(text[:MAX_INSTRUCTION_CHARS])


def split(text: str) -> Line | None:
    """The instruction without its guard."""
    if not (match := _LINE.match(text[:MAX_INSTRUCTION_CHARS])):
        return None
    name, *modifiers = match[2].split(".")
    return Line(name, modifiers, [operand.strip() for operand in match[3].split(",")])


def guard_of(text: str) -> str | None:
    return match[1] if (match := _LINE.match(text[:MAX_INSTRUCTION_CHARS])) else None


def results_of(line: Line) -> tuple[int, int]:
    """How many of the operands are results, and how many registers the one that is no predicate spans."""
    kind = _kind(line)
    return _result_count(line, kind), _widths(line, kind, _access_bytes(line) if kind in _MEMORY_KINDS else None)[0]


@lru_cache(maxsize=1 << 15)
def _decode(text: str) -> Op:
    if not (match := _LINE.match(text)) or not (line := split(text)):
        return UNKNOWN_OP
    guard, opcode, name, kind = match[1], match[2], line.name, _kind(line)
    size = _access_bytes(line) if kind in _MEMORY_KINDS else None
    reads, writes, address = _data_flow(line, kind, size)
    counters, closes = _counters(line, kind)
    return Op(
        opcode=opcode,
        kind=kind,
        space=opcodes.SPACES.get(name),
        access_bytes=size,
        reads=frozenset(reads + _registers(guard, 1) if guard else reads),
        writes=frozenset(writes),
        addressed_by=frozenset(address),
        conditional=guard not in (None, "PT", "UPT") or _can_fall_through(line, kind),
        target=_target(line),
        counters=counters,
        waits=_waits(line),
        fused=name in opcodes.FUSED and kind != "move",
        converts=kind == "convert" or opcodes.KINDS.get(name) == "convert",
        packs=name == "PRMT",
        closes=closes,
        awaited_as=_awaited_as(line, kind),
        special_unit=opcodes.KINDS.get(name) == "special",
    )


def _kind(line: Line) -> OpKind:
    name, modifiers, operands = line
    kind = opcodes.KINDS.get(name, "other")
    if name in ("IMAD", "UIMAD", "HFMA2") and ("MOV" in modifiers or _multiplies_zeros(operands)):
        return "move"
    if name == "HADD2" and "F32" in modifiers:
        return "convert"
    if kind in ("convert", "special") and any(each == "F64" or each.endswith("64H") for each in modifiers):
        return "fp64"
    if name == "BAR" and "ARV" in modifiers:  # signals, and goes on
        return "wait"
    return kind


def _multiplies_zeros(operands: list[str]) -> bool:
    return [operand.lstrip("-U") for operand in operands[1:3]] == ["RZ", "RZ"]


def _access_bytes(line: Line) -> int | None:
    if line.name in opcodes.BULK_COPIES or opcodes.SPACES[line.name] == "texture":
        return None
    if line.name in ("LDSM", "STSM"):
        return 16 if "4" in line.modifiers else 8 if "2" in line.modifiers else 4
    return next((_ACCESS_BYTES[each] for each in line.modifiers if each in _ACCESS_BYTES), 4)


def _data_flow(line: Line, kind: OpKind, size: int | None) -> tuple[list[str], list[str], list[str]]:
    """The registers that it reads, those that it writes, and those of an address."""
    results = _result_count(line, kind)
    result_width, *source_widths = _widths(line, kind, size)
    # Before Ampere a 64-bit address is not marked on its register.
    address_width = 2 if "E" in line.modifiers and line.name != "LDGSTS" else 1
    writes = [name for operand in line.operands[:results] for name in _registers(operand, result_width)]
    reads: list[str] = []
    address: list[str] = []
    for place, operand in enumerate(line.operands[results:]):
        width = source_widths[min(place, len(source_widths) - 1)]
        if "[" in operand:
            width = address_width if operand.startswith("[") else 1
            address += _registers(operand, width)
        reads += _registers(operand, width)
    if line.name in opcodes.PREDICATE_PACKING and _HEX.fullmatch(line.operands[-1]):
        others = {f"P{bit}" for bit in range(7) if not int(line.operands[-1], 16) >> bit & 1}
        reads, writes = ([name for name in names if name not in others] for names in (reads, writes))
    return reads, writes, address


@lru_cache(maxsize=1 << 13)
def _registers(operand: str, width: int) -> list[str]:
    names: list[str] = []
    for bank, number, pair, predicate, all_predicates in _REGISTER.findall(operand):
        if bank:
            names += numbered(bank, int(number), 2 if pair else width)
        else:
            names += numbered("P", 0, 7) if all_predicates else [predicate]
    return names


def _result_count(line: Line, kind: OpKind) -> int:
    """Results come first: a register, with any predicates that are written before or after it."""
    name, _, operands = line
    if kind in _NO_RESULT_KINDS or "[" in operands[0] or name in ("NANOSLEEP", "BAR"):
        return 0
    if name == "B2R" or "SETP" in name or "PLOP" in name or name in ("TEX", "TLD", "TLD4", "TXD"):
        return 2
    if name == "FCHK" or len(operands) < 3:
        return 1
    if _PREDICATE.fullmatch(operands[0]):
        return 1 if "[" in operands[1] else 3 if name.endswith("MNMX") and _PREDICATE.fullmatch(operands[1]) else 2
    count = 1
    while count < len(operands) - 1 and _PREDICATE.fullmatch(operands[count]):
        count += 1
    return count


def _widths(line: Line, kind: OpKind, size: int | None) -> tuple[int, ...]:
    """Registers in the result, then in each source. The last figure holds for all further sources."""
    if size:
        return max(1, size // 4), max(1, size // 4)
    if kind == "matrix":
        return _matrix_widths(line)
    name, is_long = line.name.removeprefix("U"), not _LONG_TYPES.isdisjoint(line.modifiers)
    if name == "IMAD" and "HI" in line.modifiers:
        return 1, 1, 1, 2
    if name in ("ISETP", "IMNMX") and is_long:
        return 2, 2
    if opcodes.KINDS.get(line.name) == "convert":
        return _conversion_widths(line)
    if "WIDE" in line.modifiers:
        return 2, 1, 1, 2
    if opcodes.KINDS.get(line.name) == "fp64" or "64" in line.modifiers:
        return 2, 2
    if line.name in ("FADD2", "FMUL2", "FFMA2", "LEPC") or (line.name == "CS2R" and "32" not in line.modifiers):
        return 2, 1
    return 1, 1


def _conversion_widths(line: Line) -> tuple[int, int]:
    floats = 2 if "F64" in line.modifiers else 1
    integers = 1 if _LONG_TYPES.isdisjoint(line.modifiers) else 2
    if line.name in ("I2F", "UI2F"):
        return floats, integers
    if line.name in ("F2I", "UF2I"):
        return integers, floats
    if line.name == "F2F" and floats == 2:
        return (2, 1) if line.modifiers[0] == "F64" else (1, 2)
    return floats, floats


def _matrix_widths(line: Line) -> tuple[int, ...]:
    """D = A x B + C, with each matrix spread evenly over the threads of a warp, or of four."""
    shape = next(filter(None, map(_MATRIX_SHAPE.fullmatch, line.modifiers)), None)
    if not shape:
        return 1, 1
    m, n, k = (int(size) for size in shape.groups() if size)
    halves = "F16" in line.modifiers and "F32" not in line.modifiers
    sum_bits = 64 if line.name == "DMMA" else 16 if halves else 32
    if line.name in opcodes.WARPGROUP_MATRIX:
        sums = m * n * sum_bits // (128 * 32)
        a_in_registers = not any("desc" in operand for operand in line.operands[1:2])
        return (sums, 4, 1, sums) if a_in_registers else (sums, 1, sums)
    if line.name == "HMMA" and k == 4 and m == 8:  # Volta computes in steps, on pairs
        return 2, 2
    bits = 32 if "TF32" in line.modifiers else _MATRIX_INPUT_BITS.get(line.name, 16)
    if "S4" in line.modifiers or "U4" in line.modifiers:
        bits = 4
    sums, a, b = (max(1, total // (32 * 32)) for total in (m * n * sum_bits, m * k * bits, n * k * bits))
    return sums, a, b, sums, 1


def _can_fall_through(line: Line, kind: OpKind) -> bool:
    if kind == "branch" and line.name not in opcodes.JUMPS:  # it only marks or awaits convergence
        return True
    if kind not in ("branch", "exit", "return"):
        return False
    on_predicate = _PREDICATE.fullmatch(line.operands[0]) is not None and line.operands[0] not in ("PT", "UPT")
    return on_predicate or "DIV" in line.modifiers or "CONV" in line.modifiers


def _target(line: Line) -> int | None:
    if line.name in ("BRA", "JMP", "CALL") and _HEX.fullmatch(line.operands[-1]):
        return int(line.operands[-1], 16) or None  # 0 is a call that is not yet linked
    return None


def _counters(line: Line, kind: OpKind) -> tuple[tuple[str, ...], str | None]:
    """The counters that it raises, and the one whose group it closes."""
    if line.name == "LDGSTS" or (line.name in opcodes.BULK_COPIES and kind != "load"):
        return (_COPIES,), None
    if line.name in ("LDGDEPBAR", "UTMACMDFLUSH"):
        return (_COPY_SCOREBOARD,), _COPIES
    if line.name in opcodes.WARPGROUP_MATRIX:
        if _MATRIX_SCOREBOARD in line.operands[-1]:
            return (_MATRIX_STEPS, _MATRIX_SCOREBOARD), _MATRIX_STEPS
        return (_MATRIX_STEPS,), None
    if kind in ("store", "atomic") and opcodes.SPACES[line.name] != "shared":
        return (_STORES,), None
    return (), None


def _waits(line: Line) -> tuple[tuple[str, int], ...]:
    if line.name == "EXIT":
        return ((_STORES, 0),)
    if "DEPBAR" in (line.name, *line.modifiers) and len(line.operands) > 1 and _HEX.fullmatch(line.operands[1]):
        return ((line.operands[0], int(line.operands[1], 16)),)
    return ()


def _awaited_as(line: Line, kind: OpKind) -> StallKind:
    space = opcodes.SPACES.get(line.name)
    if line.name in opcodes.WARPGROUP_MATRIX or line.name == "WARPGROUP":
        return "matrix"
    # FP64 arithmetic is on a scoreboard wherever the SM shares one small unit for it.
    if space == "shared" or kind == "fp64" or line.name in opcodes.SHORT_SCOREBOARD:
        return "shared_memory"
    if space not in (None, "constant") or line.name in ("DEPBAR", "SYNCS"):
        return "memory"
    return "dependency"

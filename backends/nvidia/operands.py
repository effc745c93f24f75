"""The operands of one line of SASS, and their values for many threads at once.

A value is an array with an element for each thread, or with one for all. Words are unsigned, and held in 64 bits.
"""

import re
from functools import cached_property, lru_cache
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from stallwise.backends.nvidia import sass

Values = NDArray[Any]

WORD, WORD_BITS, WORD_BYTES, SIGN = 0xFFFFFFFF, 32, 4, 1 << 31
_OPERAND = re.compile(r"(?P<sign>[-~!]?)(?P<absolute>\|?)(?P<body>.*?)\|?(?:\.reuse)?")
_REGISTER = re.compile(r"(U?R)(\d{1,3})(?:\.(?:reuse|64|U32|X\d+|SIGN))*")
_PREDICATE = re.compile(r"U?P[\dT]")
_CONSTANT = re.compile(r"c\[(0x[0-9a-f]+)\]\[(?:(U?R\d+|U?RZ)\+?)?(-?0x[0-9a-f]+)?\]")
_BRACKETS = re.compile(r"\[([^][]*)\]$")
_HEX = re.compile(r"0x[0-9a-f]{1,16}")
_REAL = re.compile(r"\+?(\d[\d.]*(?:e[-+]\d+)?|INF|[QS]NAN)")
_ZEROS = ("RZ", "URZ", "SRZ")


class Unknown(Exception):
    """A value that only a run of the program would tell."""


class Threads(Protocol):
    """Where values come from."""

    def read(self, name: str) -> Values:
        """A register, a predicate, a special register, or a constant by its `constant_name`."""

    def constant(self, bank: int, offsets: Values) -> Values: ...

    def active(self) -> Values:
        """A row of 32 lanes for each warp."""

    def watch(self, margin: Values) -> None:
        """Takes a number whose sign decides the instruction's outcome."""


def constant_name(bank: int, offset: int) -> str:
    return f"constant {bank} {offset}"


def one(number: float) -> Values:
    return np.array([number])


class Operand(NamedTuple):
    text: str  # without its sign
    sign: str = ""
    absolute: bool = False
    register: tuple[str, int] | None = None
    constant: tuple[int, str | None, int] | None = None  # its bank, the register that indexes it, and its offset
    number: int | None = None
    real: float | None = None

    @property
    def is_predicate(self) -> bool:
        return bool(_PREDICATE.fullmatch(self.text))

    def name(self, word: int = 0) -> str:
        assert self.register
        return f"{self.register[0]}{self.register[1] + word}"

    def bits(self, threads: Threads, word: int = 0) -> Values:
        """Its word of that number, before any sign is applied."""
        if self.register:
            return threads.read(self.name(word))
        if self.number is not None:
            return one(self.number >> WORD_BITS * word & WORD)
        if self.constant:
            bank, index, offset = self.constant
            if index:
                return threads.constant(bank, threads.read(index) + offset + word * WORD_BYTES & WORD)
            return threads.read(constant_name(bank, offset + word * WORD_BYTES))
        if self.real is not None:
            return from_real(one(self.real))
        if self.text.startswith("SR_") and not word:
            return threads.read(self.text)
        raise Unknown

    def flag(self, threads: Threads) -> Values:
        if self.text.endswith(".SIGN"):
            value = self.bits(threads) >= SIGN
        else:
            value = one(True) if self.text.endswith("PT") else threads.read(self.text)
        return ~value if self.sign else value


@lru_cache(maxsize=1 << 13)
def operand(text: str) -> Operand:
    match = _OPERAND.fullmatch(text)
    assert match
    body, sign = match["body"], match["sign"]
    plain = Operand(body, sign, bool(match["absolute"]))
    if register := _REGISTER.fullmatch(body):
        return plain._replace(register=(register[1], int(register[2])))
    if constant := _CONSTANT.fullmatch(body):
        index = None if constant[2] in _ZEROS else constant[2]
        return plain._replace(constant=(int(constant[1], 16), index, int(constant[3] or "0", 16)))
    if _HEX.fullmatch(body):
        return Operand(body, number=int(sign + body, 16) if sign == "-" else int(body, 16))
    if real := _REAL.fullmatch(body):
        return Operand(body, real=float(sign.strip("~!") + real[1].lstrip("QS")))
    return plain._replace(number=0) if body.partition(".")[0] in _ZEROS else plain


def address_terms(address: str) -> list[Operand]:
    """The registers and numbers that an address adds up. Empty if it holds anything else."""
    parts = [operand(part) for part in address.split("+")]
    return parts if all(each.register or each.number is not None for each in parts) else []


def signed(words: Values) -> Values:
    return (words ^ SIGN) - SIGN


def from_real(values: Values) -> Values:
    """The bits of the nearest single-precision numbers."""
    return values.astype(np.float32).view(np.uint32).astype(np.int64)


class Instruction:
    def __init__(self, text: str) -> None:
        line = sass.split(text) or sass.Line("", [], [""])
        count, self.width = sass.results_of(line)
        operands = [operand(each) for each in line.operands if each]
        self.name, self.modifiers = line.name, line.modifiers
        self.guard = operand(guard) if (guard := sass.guard_of(text)) else None
        self.results, self.sources = operands[:count], operands[count:]

    @cached_property
    def data(self) -> list[Operand]:
        return [each for each in self.sources if not each.is_predicate]

    @cached_property
    def flags(self) -> list[Operand]:
        return [each for each in self.sources if each.is_predicate]

    @property
    def addresses(self) -> list[str]:
        """What stands in the last brackets of each source that has some."""
        return [found[1] for each in self.sources if (found := _BRACKETS.search(each.text))]


class Sources:
    """An instruction's sources as numbers. Predicates are counted apart from the others."""

    def __init__(self, instruction: Instruction, threads: Threads) -> None:
        self.instruction, self.threads = instruction, threads
        self.modifiers, self.data = instruction.modifiers, instruction.data

    def has(self, *modifiers: str) -> bool:
        return any(each in self.modifiers for each in modifiers)

    def addend(self, place: int) -> Values:
        """A negated zero is 2^32 here, so that subtracting it carries."""
        source = self.data[place]
        bits = source.bits(self.threads)
        return (bits ^ WORD) + (source.sign == "-") if source.sign else bits

    def word(self, place: int) -> Values:
        return self.addend(place) & WORD if self.data[place].sign else self.addend(place)

    def long(self, place: int) -> Values:
        source = self.data[place]
        bits = source.bits(self.threads) | source.bits(self.threads, 1) << WORD_BITS
        return np.asarray(-bits if source.sign == "-" else ~bits if source.sign else bits)

    def integer(self, place: int) -> Values:
        """As the type among the modifiers has it, and ordered as that type is."""
        if self.has("S64", "U64"):
            return self.long(place).view(np.uint64 if self.has("U64") else np.int64)
        return self.word(place) if self.has("U32") else signed(self.word(place))

    def real(self, place: int, double: bool = False) -> Values:
        source = self.data[place]
        if source.real is not None:
            return one(source.real)
        bits = source.bits(self.threads)
        if double:
            value = (bits | source.bits(self.threads, 1) << WORD_BITS).view(np.float64)
        else:
            value = bits.astype(np.uint32).view(np.float32).astype(np.float64)
        value = np.abs(value) if source.absolute else value
        return np.asarray(-value if source.sign else value)

    def flag(self, place: int) -> Values:
        return self.instruction.flags[place].flag(self.threads)

    def carries(self) -> Values:
        """What an instruction that continues a wider sum takes in."""
        flags = self.instruction.flags if "X" in self.modifiers else []
        return sum((each.flag(self.threads) for each in flags), one(0))

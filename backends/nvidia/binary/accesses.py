"""Where a memory instruction points, and what each warp's request then costs."""

import re
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from stallwise.backends.nvidia.meanings import LANES
from stallwise.backends.nvidia.operands import (
    WORD,
    WORD_BITS,
    WORD_BYTES,
    Instruction,
    Operand,
    Threads,
    Values,
    address_terms,
    one,
)
from stallwise.schemas.isa import Op, Space

SECTOR_BYTES, LINE_BYTES, BANKS = 32, 128, 32
MATRIX_ROW_BYTES, MATRIX_ROWS = 16, 8
STACK_POINTER = "R1"
_SHARED_SECTOR_BITS = 13
_NOWHERE = np.iinfo(np.int64).max  # the address of a lane that takes no part, which sorts last
_SCALE = re.compile(r"\.X(\d+)")
_TENSOR_MEMORY = ("LDTM", "LDT", "STTM", "STT")


@dataclass(frozen=True)
class Place:
    """An address: some registers, each long or not and with a scale, and an offset."""

    space: Space
    terms: tuple[tuple[Operand, bool, int], ...]
    offset: int

    def base(self, threads: Threads) -> Values:
        total = one(0)
        for register, is_long, scale in self.terms:
            low = register.bits(threads)
            total = total + (low | register.bits(threads, 1) << WORD_BITS if is_long else low * scale)
        return total


@dataclass(frozen=True)
class Access:
    places: tuple[Place, ...]  # an asynchronous copy has two; none where no register tells, as for a texture
    size: int  # in bytes, for each lane
    function: int = 0  # each has a stack frame of its own
    lanes: int = len(LANES)  # that give an address
    reads_if: Operand | None = None  # otherwise a copy fills in zeros

    @cached_property
    def needs(self) -> set[str]:
        terms = (term for place in self.places for term in place.terms)
        names = {register.name(word) for register, is_long, _ in terms for word in range(1 + is_long)}
        return names | ({self.reads_if.text} if self.reads_if else set())

    @cached_property
    def slots(self) -> list[str]:
        """A spill has a fixed place in the stack, so its words are followed as registers are."""
        place = self.places[0] if self.places else None
        if not place or place.space != "local" or [each.name() for each, _, _ in place.terms] != [STACK_POINTER]:
            return []
        return [f"stack {self.function} {place.offset + at}" for at in range(0, self.size - WORD_BYTES + 1, WORD_BYTES)]


def _place(text: str, space: Space, is_long: bool) -> Place | None:
    if not (parts := address_terms(text)):
        return None
    terms = []
    for each in parts:
        if each.register:
            unmarked_long = is_long and ".64" not in text and ".U32" not in each.text
            scale = _SCALE.search(each.text)
            terms.append((each, ".64" in each.text or unmarked_long, int(scale[1]) if scale else 1))
    return Place(space, tuple(terms), sum(each.number or 0 for each in parts))


def access_of(instruction: Instruction, op: Op, function: int) -> Access | None:
    if op.space in (None, "constant") or instruction.name in _TENSOR_MEMORY:
        return None
    assert op.space
    texts = instruction.addresses
    spaces: list[Space] = ["shared", "global"] if instruction.name == "LDGSTS" else [op.space]
    places = [_place(text, space, space in ("global", "generic")) for text, space in zip(texts, spaces, strict=False)]
    if not op.access_bytes or len(places) != len(spaces) or None in places:
        return Access((), 0)
    found_places = tuple(filter(None, places))
    if instruction.name in ("LDSM", "STSM"):
        return Access(found_places, MATRIX_ROW_BYTES, lanes=MATRIX_ROWS * op.access_bytes // WORD_BYTES)
    reads_if = next(iter(instruction.flags), None) if instruction.name == "LDGSTS" else None
    return Access(found_places, op.access_bytes, function, reads_if=reads_if)


def _sorted(addresses: Values, active: Values) -> Values:
    return np.sort(np.where(active, addresses, _NOWHERE), axis=-1)


def _firsts(ordered: Values, granule: int) -> Values:
    """Of sorted addresses, those that are the first in their sector, line or word."""
    keys = ordered >> granule.bit_length() - 1
    firsts: Values = ordered != _NOWHERE
    firsts[..., 1:] &= keys[..., 1:] != keys[..., :-1]
    return firsts


def global_costs(addresses: Values, active: Values, size: int) -> dict[str, Values]:
    """By warp. The arguments have a row for each."""
    ordered = _sorted(addresses, active)
    distinct = _firsts(ordered, size).sum(axis=1)
    return {
        "global_sectors": _firsts(ordered, SECTOR_BYTES).sum(axis=1),
        "ideal_global_sectors": -(-distinct * size // SECTOR_BYTES),
        "used_bytes": distinct * size,
        "lines": _firsts(ordered, LINE_BYTES).sum(axis=1),
        "same_address_lanes": active.sum(axis=1) - distinct,
    }


def copy_costs(sources: Values, targets: Values, active: Values) -> dict[str, Values]:
    """As measured on Hopper, for an asynchronous copy of 16 bytes a lane.

    It bypasses L1, so two lanes share a sector only if they also fill one. Each eight lanes take a pass for every line
    that they read, and another if they split a sector.
    """
    by_eights = len(active), -1, MATRIX_ROWS
    lanes, pairs = active.reshape(by_eights), sources // SECTOR_BYTES << _SHARED_SECTOR_BITS
    pairs |= targets // SECTOR_BYTES & (1 << _SHARED_SECTOR_BITS) - 1
    ordered = _sorted(sources.reshape(by_eights), lanes)
    sectors = _firsts(_sorted(pairs.reshape(by_eights), lanes), 1).sum(axis=2)
    splits = sectors > _firsts(ordered, SECTOR_BYTES).sum(axis=2)
    return {
        "global_sectors": sectors.sum(axis=1),
        "copy_passes": (_firsts(ordered, LINE_BYTES).sum(axis=2) + splits).sum(axis=1),
    }


def local_costs(addresses: Values, active: Values, size: int) -> dict[str, Values]:
    """The words of a warp's lanes are interleaved, so lanes that use the same variable are adjacent."""
    interleaved = (addresses & WORD) // WORD_BYTES * LINE_BYTES + LANES * WORD_BYTES
    sectors = _firsts(_sorted(interleaved, active), SECTOR_BYTES).sum(axis=1)
    return {"local_sectors": sectors * max(size // WORD_BYTES, 1)}


def _bank_passes(addresses: Values, active: Values, size: int, groups: int, atomic: bool) -> tuple[Values, Values]:
    """Each group of lanes is served by itself, and takes as many passes as its fullest bank has words."""
    width = max(size, WORD_BYTES)
    ordered = _sorted(addresses.reshape(-1, len(LANES) // groups), active.reshape(-1, len(LANES) // groups))
    counted = ordered != _NOWHERE if atomic else _firsts(ordered, width)
    banks = BANKS * WORD_BYTES // width
    keys = (ordered // width % banks + banks * np.arange(len(ordered))[:, None])[counted]
    passes = np.bincount(keys, minlength=banks * len(ordered)).reshape(-1, groups, banks).max(axis=2)
    return passes.sum(axis=1), (passes > 0).sum(axis=1)


def shared_costs(addresses: Values, active: Values, size: int, kind: str, matrix: bool) -> dict[str, Values]:
    groups = max(size // WORD_BYTES, 1)
    addresses = addresses & WORD
    passes, ideal = _bank_passes(addresses, active, size, groups, kind == "atomic")
    if groups > 1 and kind == "load" and not matrix:
        # Where lanes load in pairs, twice as many are served together.
        paired = np.zeros(len(active), dtype=bool)
        for partner in (LANES ^ 1, LANES ^ 2):
            paired |= ((addresses == addresses[:, partner]) | ~active | ~active[:, partner]).all(axis=1)
        if paired.any():
            merged = _bank_passes(addresses, active, size, groups // 2, atomic=False)
            passes, ideal = np.where(paired, merged[0], passes), np.where(paired, merged[1], ideal)
    return {"shared_passes": passes, "ideal_shared_passes": ideal}

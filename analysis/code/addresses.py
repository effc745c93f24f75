"""Where global accesses point, found by working out the code's integer arithmetic on arbitrary inputs.

Two sums that agree on arbitrary inputs are the same sum. A result that is no sum of products gets an arbitrary value
too, fixed by its instruction and its operands.
"""

from dataclasses import dataclass
from hashlib import blake2b
from math import prod
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stallwise.analysis.caching import once_each
from stallwise.analysis.code.cfg import loops
from stallwise.analysis.code.cost import column
from stallwise.schemas.isa import BLOCK_INDICES, UNKNOWN_INDEX, Formula, Op, Sum
from stallwise.schemas.profile import Disassembly

_MODULUS = 2**61 - 1
_EVERY_AXIS = frozenset(BLOCK_INDICES)


@dataclass(frozen=True)
class Address:
    array: frozenset[int]  # the pointer that it starts from, with whatever else is added unscaled
    first: int  # in a loop's first trip. Only differences between addresses have a meaning.
    second: int | None  # in the innermost loop's second trip
    axes: frozenset[str]  # of the grid, on which it depends


@dataclass(frozen=True)
class _Value:
    number: int
    addends: frozenset[int] = frozenset()
    axes: frozenset[str] = frozenset()


def _arbitrary(key: object, axes: frozenset[str]) -> _Value:
    number = int.from_bytes(blake2b(repr(key).encode(), digest_size=8).digest()) % _MODULUS
    return _Value(number, frozenset({number}), axes)


class _Registers(dict[str, _Value]):
    def __missing__(self, name: str) -> _Value:
        return _arbitrary(name, _EVERY_AXIS if name == UNKNOWN_INDEX else _EVERY_AXIS & {name})

    def axes_of(self, op: Op) -> frozenset[str]:
        return frozenset().union(*(self[name].axes for name in op.reads))

    def total(self, terms: Sum) -> _Value:
        number, addends, axes = 0, frozenset[int](), frozenset[str]()
        for factor, names in terms:
            values = [self[name] for name in names]
            number += factor * prod(value.number for value in values)
            axes = axes.union(*(value.axes for value in values))
            if factor == 1 and len(values) == 1:
                addends |= values[0].addends
        return _Value(number % _MODULUS, addends, axes)

    def run(self, op: Op, formula: Formula, address: _Value | None) -> None:
        axes = self.axes_of(op)
        if op.kind == "atomic" or op.space not in (None, "global", "constant"):  # what other threads left there
            axes = _EVERY_AXIS
        sources = [self[name].number if name in op.reads else name for name in formula.sources]
        key = (op.opcode, address.number if address else (sources, sorted(self[name].number for name in op.reads)))
        results = {name: _arbitrary((key, place), axes) for place, name in enumerate(sorted(op.writes))}
        for name, terms in formula.results.items():
            value = self.total(terms)
            results[name] = _Value(value.number, value.addends, value.axes | (axes if op.conditional else set()))
        self.update(results)


class _Trip(NamedTuple):
    addresses: dict[int, _Value]  # of the global accesses
    axes: dict[int, frozenset[str]]  # on which each row depends


def _walk(code: Disassembly, rows: range, registers: _Registers) -> _Trip:
    """Runs each row that ran, once."""
    assert code.formula
    trip = _Trip({}, {})
    lanes, texts = column(code, "active_lanes"), code.instructions["isa"].to_numpy()
    for row in rows:
        if lanes[row]:
            op, formula = code.ops[row], code.formula(texts[row])
            axes = registers.axes_of(op)
            if op.space in ("global", "generic") and op.access_bytes and formula.address is not None:
                address = trip.addresses[row] = registers.total(formula.address)
                axes |= address.axes
            registers.run(op, formula, trip.addresses.get(row))
            results = () if op.kind in ("load", "atomic") else op.writes
            trip.axes[row] = axes.union(*(registers[name].axes for name in results))
    return trip


def _steering(code: Disassembly, row: int, registers: _Registers) -> frozenset[str]:
    """A branch that only some lanes or blocks take makes all that follows depend on its condition."""
    op, lanes = code.ops[row], column(code, "active_lanes")
    taken_by_some = 0 < lanes[row] < lanes.max()
    return registers.axes_of(op) if op.kind in ("branch", "exit") and taken_by_some else frozenset()


@once_each
def _first_trips(code: Disassembly) -> tuple[_Trip, dict[int, _Value]]:
    """Every loop's first trip, and the addresses in the second of the innermost ones."""
    first, second = _Trip({}, {}), dict[int, _Value]()
    if not (code.formula and code.complete):
        return first, second
    every = loops(code)
    innermost = {
        loop.stop - 1: loop for loop in every if not any(other != loop and other.start in loop for other in every)
    }
    stops = sorted({len(code.ops) - 1, *(row for row, op in enumerate(code.ops) if op.kind in ("branch", "exit"))})
    registers, steered, start = _Registers(), frozenset[str](), 0
    for stop in stops:
        trip = _walk(code, range(start, stop + 1), registers)
        first.addresses.update(trip.addresses)
        first.axes.update({row: axes | steered for row, axes in trip.axes.items()})
        steered |= _steering(code, stop, registers)
        if stop in innermost:
            trip = _walk(code, innermost[stop], _Registers(registers))
            second |= trip.addresses
            first.axes.update({row: axes | first.axes.get(row, steered) for row, axes in trip.axes.items()})
        start = stop + 1
    return first, second


def addresses(code: Disassembly) -> dict[int, Address]:
    """By row. Empty where the capture does not tell which rows ran, or the vendor's arithmetic is not decoded."""
    first, second = _first_trips(code)
    return {
        row: Address(value.addends, value.number, second[row].number if row in second else None, first.axes[row])
        for row, value in first.addresses.items()
    }


def same_in_every_block(code: Disassembly) -> NDArray[np.bool_]:
    """The rows whose operands do not depend on the block's index."""
    axes = _first_trips(code)[0].axes
    return np.array([not axes.get(row, _EVERY_AXIS) for row in range(len(code.ops))], dtype=bool)

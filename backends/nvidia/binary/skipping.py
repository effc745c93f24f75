"""Skips the trips of a loop in which every register that matters moves on by a constant.

Each warp skips by itself, and stops short of the first comparison whose outcome would change.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from stallwise.backends.nvidia.binary.registers import Registers, Value
from stallwise.backends.nvidia.binary.tally import Repeat, Tally
from stallwise.backends.nvidia.meanings import LANES, in_warps
from stallwise.backends.nvidia.operands import WORD, Values, signed

LONGEST_PERIOD = 8  # trips after which a pipeline's buffers come round again
PATIENCE = 40  # trips; after them, comparisons that do not end the loop are sampled, not each awaited
SAMPLES = 8  # of the rest of the loop, then
_NEVER = 1 << 60


class _Trip(NamedTuple):
    """The state at a loop's head, and the comparisons of the trip that led there."""

    threads: Values
    entry: int  # of the tally
    values: dict[str, Value]
    margins: dict[int, Values | None]


@dataclass
class Loop:
    """One stay of the threads in a loop."""

    carried: frozenset[str]  # the registers that a later trip needs
    exits: set[int]  # the comparisons that end it
    sums: set[int]  # those that move a register on, and may carry into another
    margins: dict[int, Values | None] = field(default_factory=dict)  # of the trip under way, by row
    _trips: list[_Trip] = field(default_factory=list)
    _evaluated: int = 0
    _last_skip: tuple[Repeat, int] | None = None  # with its period

    def arrive(self, threads: Values, registers: Registers, tally: Tally, hurry: bool) -> None:
        """In a `hurry`, a register that moves in another way becomes unknown, and does not prevent the skip."""
        self._evaluated += 1
        self._note(threads, registers, tally)
        self._share_last_skip(tally)
        for period in range(1, len(self._trips) // 2 + 1) if len(self._trips) > 3 else ():
            if 2 * period + 1 < len(self._trips) and self._skip(period, registers, tally, hurry):
                self._trips = []
                self._note(threads, registers, tally)
                return
        del self._trips[: -2 * LONGEST_PERIOD - 1 if len(self._trips) < 3 * LONGEST_PERIOD else -1]

    def _note(self, threads: Values, registers: Registers, tally: Tally) -> None:
        values = {name: registers.values[name] for name in self.carried & registers.values.keys()}
        self._trips.append(_Trip(threads, len(tally.entries), values, self.margins))
        self.margins = {}

    def _share_last_skip(self, tally: Tally) -> None:
        """The trips on each side of a skip stand for half of it each, which is exact for a triangle."""
        if self._last_skip and len(self._trips) > self._last_skip[1]:
            before, self._last_skip = self._last_skip[0], None
            before.times = (before.times + 1) / 2
            tally.repeats.append(Repeat(slice(self._trips[0].entry, len(tally.entries)), before.times))

    def _skip(self, period: int, registers: Registers, tally: Tally, hurry: bool) -> bool:
        first, middle, last = self._trips[-1 - 2 * period :: period]
        threads = last.threads
        steady = (first.threads == threads) & (middle.threads == threads)
        steps, erratic = {}, []
        for name, value in last.values.items():
            earlier = [trip.values.get(name) for trip in (first, middle)]
            if earlier[0] is value and earlier[1] is value:
                continue
            step, even = _step(earlier[0], earlier[1], value)
            if hurry and not (even | ~threads).all():
                erratic.append(name)
            elif not (steady := steady & (even | ~threads)).any():
                return False
            elif step.any():
                steps[name] = step
        if not (whole := in_warps(steady).all(axis=1) & in_warps(threads).any(axis=1)).any():
            return False
        periods = np.where(whole, self._room(first, middle, last), 0)
        if periods.max() < 2:
            return False
        moved = periods.repeat(len(LANES)) * threads
        for name, step in steps.items():
            registers.values[name] = last.values[name]._replace(words=last.values[name].words + step * moved & WORD)
        registers.forget(erratic, threads)
        tally.repeats.append(Repeat(slice(middle.entry, last.entry), periods + 1.0))
        self._last_skip = tally.repeats[-1], period
        return True

    def _room(self, first: _Trip, middle: _Trip, last: _Trip) -> Values:
        """The periods that each warp can skip, leaving one whole and a last one to evaluate."""
        ends = carries = changes = np.full(len(last.threads), _NEVER)
        for row, margin in last.margins.items():
            left, even = _periods_left(first.margins.get(row), middle.margins.get(row), margin)
            if row in self.exits:  # one that cannot be foreseen may end the loop in any trip
                ends = np.minimum(ends, np.where(even, left, 0))
            elif row in self.sums:
                carries = np.minimum(carries, left)
            else:
                changes = np.minimum(changes, np.where(even, left, _NEVER))
        if self._evaluated > PATIENCE:
            changes = np.maximum(changes, ends // SAMPLES + PATIENCE)
        room = np.where(ends < _NEVER, np.minimum(np.minimum(ends, carries), changes) - 2, 0)
        return np.asarray(np.maximum(in_warps(np.where(last.threads, room, _NEVER)).min(axis=1), 0))


def _step(first: Value | None, middle: Value | None, last: Value) -> tuple[Values, Values]:
    """How far a register moves in a period, and the threads in which it did so twice."""
    if first is None or middle is None:
        return np.zeros(1, np.int64), np.zeros(1, bool) if last.unknown is None else last.unknown
    if last.words.dtype == bool:
        step, even = np.zeros(1, np.int64), (first.words == last.words) & (middle.words == last.words)
    else:
        step = signed(last.words - middle.words & WORD)
        even = step == signed(middle.words - first.words & WORD)
    return step, even if last.unknown is None else even | last.unknown


def _periods_left(first: Values | None, middle: Values | None, last: Values | None) -> tuple[Values, Values]:
    """Until a margin reaches zero, and the threads in which it moves evenly. A word may get there by wrapping round."""
    if first is None or middle is None or last is None:
        return np.zeros(1, np.int64), np.zeros(1, bool)
    slope, size = last - middle, np.abs(last)
    moves_away = np.sign(last) * np.sign(slope) > 0
    distance = np.where(moves_away, np.where(size > WORD, _NEVER, WORD + 1 - size), size)
    return np.where(slope == 0, _NEVER, distance // np.maximum(np.abs(slope), 1)), slope == middle - first

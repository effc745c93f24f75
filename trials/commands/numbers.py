"""How far a candidate's numbers lie from those of the baseline's runs, against rounding and against their spread."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stallwise.analysis.intervals import Mask
from stallwise.schemas.benchmark import Tolerance
from stallwise.trials.commands.labels import Role
from stallwise.trials.commands.outputs import Output, place_of, values_of
from stallwise.trials.commands.printed import Printed
from stallwise.trials.commands.scales import LEAST_VALUES, PIECE, Floats, Scales
from stallwise.trials.standalone.arrays import agree
from stallwise.trials.standalone.tolerances import FLOAT32, PLANTED_UNDER_GIVEN, default_rtol, precision_of

NEAR_DEVIATIONS = 5.0  # for one noisy number; more for many
FAR_CHANCE = 1e-5  # that one run of the baseline itself lies so far from the others
WIDEST_SPREAD = PLANTED_UNDER_GIVEN / 2
RESIDUE_EPSILONS = 100  # what rounding leaves of a difference of values near 1
CANCELLED = 0.1  # of the tolerance of the large values: what their rounding may leave in a small one
MOST_LABELS = 256  # with a scale of their own


class Distance(IntEnum):
    NEAR = 0
    ROUNDING = 1  # beyond the tolerance, but rounding of larger values could explain it
    MEMORY = 2
    OFTEN = 3  # within a last digit, but in more places than rounding would flip
    SPREAD = 4  # beyond the spread, as far as so few runs show it
    LAST_DIGIT = 5  # wrong, unless it is noise that the baseline's runs happened not to show
    FAR = 6


class Difference(NamedTuple):
    distances: NDArray[np.uint8]
    max_error: float | None


@dataclass
class _Piece:
    at: slice
    center: NDArray[Any]
    size: Floats
    scale: Floats
    large: Floats
    roles: NDArray[np.uint8]
    deviation: Floats  # 0 unless the baseline's runs differ by more than rounding; infinite if that has no measure


def _wide(values: NDArray[Any]) -> NDArray[Any]:
    return values.astype(np.complex128 if values.dtype.kind == "c" else np.float64)


class Numbers:
    """Of the baseline's runs, which all have the same form."""

    def __init__(self, runs: Sequence[Output], tolerance: Tolerance) -> None:
        self.first, self._runs, self._tolerance = runs[0], [values_of(run) for run in runs], tolerance
        self._printed = self.first if isinstance(self.first, Printed) else None
        self.values = self._runs[0]
        # Text does not tell its data type.
        self._precision = FLOAT32 if self._printed else precision_of(self.values.dtype.name)
        self._repeats = all(run is self.first or agree(values_of(run), self.values).all() for run in runs)

    @cached_property
    def _array_scales(self) -> Scales:
        return Scales(self.values)

    @cached_property
    def _printed_scales(self) -> Floats:
        assert self._printed
        labels, scales = self._printed.labels, np.zeros((2, len(self.values)))
        counts = np.bincount(labels[fractional := self._printed.last_digit > 0], minlength=1)
        for label in np.argsort(-counts)[: min(MOST_LABELS, (counts >= LEAST_VALUES).sum())]:
            own = labels == label
            scales[:, own] = Scales(self.values[own & fractional]).of(np.abs(self.values[own]))
        return scales

    def _allowed(self, piece: _Piece, got: Output) -> Floats:
        """Whole numbers must be equal, unless a tolerance was given."""
        default: Any = default_rtol(self._precision) if self._precision else 0.0
        rounding: Any = self._precision.least if self._precision else 0.0
        if self._printed and isinstance(got, Printed):
            own, other = self._printed.last_digit[piece.at], got.last_digit[piece.at]
            default, unit = np.where((own > 0) | (other > 0), default, 0), np.minimum(own, other)
            # A coarser last digit, as in 1.5, may not be rounded at all. Half a unit more, because the difference of
            # two decimals is not exact in binary.
            rounding = np.where(unit < FLOAT32.planted * np.maximum(piece.size, piece.scale), 1.5 * unit, 0)
        rtol = default if self._tolerance.rtol is None else self._tolerance.rtol
        atol = rtol * piece.scale if self._tolerance.atol is None else self._tolerance.atol
        return np.where(piece.roles == Role.COUNTER, 0, np.maximum(atol + rtol * piece.size, rounding))

    def _add_spread(self, piece: _Piece) -> None:
        runs = np.stack([_wide(run[piece.at]) for run in self._runs])
        noisy = ~(agree(runs, runs[0]) | (np.abs(runs - runs[0]) <= self._allowed(piece, self.first))).all(0)
        deviation = np.where(noisy, np.nan_to_num(runs.std(0, ddof=1), nan=np.inf, posinf=np.inf), 0)
        piece.center = np.where(noisy & np.isfinite(deviation), runs.mean(0), piece.center)
        piece.size = np.abs(piece.center)
        # A few runs show too little of one number's spread. Those with the same label show more.
        labels = self._printed.labels[piece.at] if self._printed else np.zeros(len(noisy), np.int64)
        reference = np.maximum(piece.size, piece.scale)
        shares = np.bincount(labels, np.where(noisy, np.fmin(deviation / reference, 1), 0))
        pooled = (shares / np.maximum(np.bincount(labels, noisy), 1))[labels] * reference
        deviation = np.where(noisy | (piece.roles == Role.EVOLVING), np.fmax(deviation, pooled), 0)
        if self._printed:
            digit = self._printed.last_digit[piece.at]
            deviation = np.where(noisy, np.maximum(deviation, np.where(digit > 0, digit, 1) / 2), deviation)
        piece.deviation = np.where(noisy & (piece.roles == Role.ID), np.inf, deviation)

    def _pieces(self, count: int) -> Iterator[_Piece]:
        for start in range(0, count, PIECE):
            center = _wide(self.values[at := slice(start, min(start + PIECE, count))])
            size = np.abs(center)
            scale, large = self._printed_scales[:, at] if self._printed else self._array_scales.of(size)
            roles = self._printed.roles[at] if self._printed else np.zeros(len(size), np.uint8)
            piece = _Piece(at, center, size, scale, large, roles, np.zeros(len(size)))
            if not self._repeats:
                self._add_spread(piece)
            yield piece

    @property
    def _near(self) -> float:
        return NEAR_DEVIATIONS + math.log(max(len(self.values), 1)) / 2

    @property
    def _far(self) -> float:
        """In deviations: a bound on Student's t, which is wide for few runs."""
        freedom = max(len(self._runs) - 1, 1)
        quantile = math.sqrt(freedom * ((len(self.values) / FAR_CHANCE) ** (2 / freedom) - 1))
        return max(quantile * math.sqrt(1 + 1 / len(self._runs)), 2 * self._near)

    @cached_property
    def _largest(self) -> float:
        """Not the largest in size, which may be a mask's."""
        parts = (self.values[start : start + PIECE].real for start in range(0, len(self.values), PIECE))
        return max(float(part[np.isfinite(part)].max(initial=0)) for part in parts)

    def _residue(self, piece: _Piece) -> Floats:
        """The size up to which a value may be all rounding: a printed error, or what is left where 0 is exact."""
        if not self._precision:
            return np.zeros(len(piece.size))
        left = RESIDUE_EPSILONS * min(self._precision.epsilon, FLOAT32.epsilon) * min(self._largest, 1)
        return np.where(piece.roles == Role.ERROR, default_rtol(self._precision), np.where(piece.scale > left, 0, left))

    def _flipped_often(self, piece: _Piece, error: Floats) -> Mask:
        """An error far below the last digit changes that digit only now and then."""
        if not (self._printed and self._repeats and self._tolerance == Tolerance()):
            return np.zeros(len(error), bool)
        digit, unseen = self._printed.last_digit[piece.at], default_rtol(FLOAT32) * (piece.size + piece.scale)
        coarse = digit > unseen
        flipped = coarse & (error > digit / 2)
        return np.asarray(flipped & (flipped.sum() > 1 + 3 * (unseen / digit)[coarse].sum()))

    def _distances(self, piece: _Piece, got: Output, error: Floats, equal: Mask) -> NDArray[np.uint8]:
        allowed, size = self._allowed(piece, got), np.abs(_wide(values_of(got)[piece.at]))
        room = allowed + self._near * piece.deviation
        near = equal | np.isinf(piece.deviation) | (np.isfinite(error) & (error <= room) & (room > 0))
        often = near & self._flipped_often(piece, error)
        if near.all() and not often.any():
            return np.zeros(len(near), np.uint8)
        rounding = np.maximum(piece.size, size) <= self._residue(piece)
        if self._precision:
            rounding |= (allowed > 0) & (error <= CANCELLED * default_rtol(self._precision) * piece.large)
        digit = self._printed.last_digit[piece.at] if self._printed else np.zeros(len(size))
        rounding &= self._tolerance.atol is None
        kinds = {
            Distance.OFTEN: often,
            Distance.NEAR: near,
            Distance.ROUNDING: rounding,
            Distance.MEMORY: piece.roles == Role.MEMORY,
            Distance.SPREAD: (piece.deviation > 0) & (error <= allowed + self._far * piece.deviation),
            Distance.LAST_DIGIT: (error <= 2.5 * np.where(digit > 0, digit, 1)) & bool(self._printed),
        }
        return np.select(list(kinds.values()), list(kinds), Distance.FAR).astype(np.uint8)

    def difference(self, got: Output, count: int | None = None) -> Difference:
        """Of the first `count` numbers, or all. NaN and infinity match only themselves."""
        values, count = values_of(got), len(self.values) if count is None else count
        distances, max_error = np.zeros(count, np.uint8), 0.0
        with np.errstate(all="ignore"):
            for piece in self._pieces(count):
                equal = agree(self.values[piece.at], values[piece.at])
                error = np.where(equal, 0, np.abs(_wide(values[piece.at]) - piece.center))
                distances[piece.at] = self._distances(piece, got, error, equal)
                counted = error[(piece.roles != Role.ID) | np.isfinite(piece.deviation)]
                max_error = float(np.maximum(max_error, counted.max(initial=0)))
        return Difference(distances, max_error if math.isfinite(max_error) else None)

    @cached_property
    def _survey(self) -> tuple[int, int | None, int | None]:
        """How many numbers are noisy, the first that is too noisy, and the first whose tolerance is too wide."""
        noisy, wide, wide_alone, first_wide, first_blunt = 0, 0, False, None, None
        given = self._tolerance != Tolerance()
        with np.errstate(all="ignore"):
            for piece in self._pieces(len(self.values) if given or not self._repeats else 0):
                is_result, reference = piece.roles < Role.ID, np.maximum(piece.size, piece.scale)
                varies = is_result & (piece.deviation > 0)
                too_wide = varies & ~(self._near * piece.deviation < WIDEST_SPREAD * reference)
                too_wide &= ~(reference <= self._residue(piece))
                blunt = is_result & (self._allowed(piece, self.first) >= PLANTED_UNDER_GIVEN * reference) & given
                blunt &= np.isfinite(reference) & (reference > self._residue(piece))
                noisy, wide = noisy + int(varies.sum()), wide + int(too_wide.sum())
                wide_alone |= bool((too_wide & (piece.roles != Role.EVOLVING)).any())
                if first_wide is None and too_wide.any():
                    first_wide = piece.at.start + int(too_wide.argmax())
                if first_blunt is None and blunt.any():
                    first_blunt = piece.at.start + int(blunt.argmax())
        # A training log is still judged by its loss where its gradient's norm leaps about.
        return noisy, first_wide if wide_alone or 2 * wide > noisy else None, first_blunt

    @property
    def noisy(self) -> int:
        return self._survey[0]

    def range_at(self, index: int) -> str:
        seen = [run[index] for run in self._runs]
        low, high = (min(seen), max(seen)) if self.values.dtype.kind != "c" else (seen[0], seen[0])
        return f"{figure(low)} to {figure(high)} in {len(seen)} runs" if low < high else figure(seen[0])

    @property
    def blunt(self) -> str | None:
        """Why a small error in a number would pass."""
        _, wide, loose = self._survey
        if wide is not None:
            return (
                f"The baseline's own runs differ too widely to judge by: {place_of(self.first, wide)} has "
                f"{self.range_at(wide)}. Fix the seed; if that number is a time, print its unit."
            )
        if loose is not None:
            return (
                f"An error of {PLANTED_UNDER_GIVEN:.0%} at {place_of(self.first, loose)} would pass the tolerance that "
                "was given. Lower `rtol` or `atol`."
            )
        return None


def figure(value: Any) -> str:
    return str(value) if value.dtype.kind in "biu" else f"{value:.15g}" if value.itemsize >= 8 else f"{value:.8g}"

"""How far one array is from another, measured in pieces and in units of what rounding allows."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

from stallwise.trials.standalone import arrays
from stallwise.trials.standalone.tolerances import Precision

Pieces = Callable[[slice], Any]  # gives part of a flat array
GAP_OCTAVES = 5  # so many powers of two that hold no value part two bands
LEAST_IN_A_BAND, MOST_BANDS = 4, 4
MASKED = 0.05  # of the values, if so many are the very largest
MOST_OVER_QUARTILE = 10  # a few large values must not set the scale for the rest
_LOWEST_EXPONENT = -1100


class Band(NamedTuple):
    """The values of about one size. A mask's -1e9 has a band of its own, and so widens nothing for the others."""

    low: float
    high: float
    scale: float  # a typical magnitude, by which a value that should be about 0 is judged


class Tolerance(NamedTuple):
    """An element's allowance is `rtol` times its own size and its band's scale. A given `atol` replaces the latter."""

    precision: Precision
    rtol: float
    atol: float | None = None

    def absolute(self, band: Band) -> float:
        return max(self.rtol * band.scale if self.atol is None else self.atol, self.precision.least)


class Errors(NamedTuple):
    """Of one band, in allowances."""

    worst: float = 0.0
    total: float = 0.0
    weight: float = 0.0  # what `total` would be if every element were off by `rtol` of its size

    def relative(self, tolerance: Tolerance) -> float:
        """The mean error, over the mean size."""
        if not self.weight:
            return math.inf if self.total else 0.0
        return self.total / self.weight * tolerance.rtol


class Distance(NamedTuple):
    bands: list[Errors]
    largest: float  # absolute, and finite
    not_finite: int  # elements where only one side is NaN or infinite

    def relative(self, tolerance: Tolerance) -> float:
        total, weight = sum(each.total for each in self.bands), sum(each.weight for each in self.bands)
        return Errors(0.0, total, weight).relative(tolerance)


def _typical(octaves: list[tuple[int, int]]) -> float:
    count, top = sum(number for _, number in octaves), octaves[-1][0]
    root_mean_square = math.sqrt(sum(number * 4.0 ** (each - top) for each, number in octaves) / count)
    below = 0
    quartile = next(each for each, number in octaves if (below := below + number) > count / 4)
    return math.ldexp(0.7 * min(root_mean_square, MOST_OVER_QUARTILE * 2.0 ** (quartile - top)), top)


def bands_of(array: Any) -> list[Band]:
    """Of a flat array. Zeros belong to the first."""
    xp, counts, tops = arrays.functions_for(array), Counter[int](), Counter[float]()
    for part in arrays.pieces(array):
        size = abs(arrays.computable(array[part]))
        size = xp.where(size < math.inf, size, 0)
        found = xp.bincount(xp.where(size > 0, xp.frexp(size)[1] - _LOWEST_EXPONENT, 0)).tolist()
        counts.update({each + _LOWEST_EXPONENT: number for each, number in enumerate(found) if each and number})
        largest = size.max()
        tops[float(largest)] += int((size == largest).sum())
    if not counts:
        return [Band(0.0, math.inf, 0.0)]
    top, total = max(tops), sum(counts.values())
    if max(LEAST_IN_A_BAND, MASKED * total) <= tops[top] < total:  # a mask that is not far from the other values
        *lower, last = _bands(counts - Counter({math.frexp(top)[1]: tops[top]}))
        return [*lower, last._replace(high=top), Band(top, math.inf, top)]
    return _bands(counts)


def _bands(counts: Counter[int]) -> list[Band]:
    least = min(LEAST_IN_A_BAND, max(1, sum(counts.values()) // LEAST_IN_A_BAND))
    groups: list[list[tuple[int, int]]] = [[]]
    for exponent, number in sorted(counts.items()):
        is_apart = groups[-1] and exponent - groups[-1][-1][0] > GAP_OCTAVES
        if is_apart and len(groups) < MOST_BANDS and sum(each for _, each in groups[-1]) >= least:
            groups.append([])
        groups[-1].append((exponent, number))
    edges = [0.0, *(math.ldexp(1, group[0][0] - 2) for group in groups[1:]), math.inf]
    return [Band(edges[index], edges[index + 1], _typical(group)) for index, group in enumerate(groups)]


class Reference:
    """A flat array that others are measured against.

    An element that agrees with `also` has no error. `slack` is taken off each element's error.
    """

    def __init__(self, array: Any, bands: list[Band], tolerance: Tolerance, also: Any = None) -> None:
        self.array, self.bands, self.tolerance, self.also = array, bands, tolerance, also
        self.slack: dict[int, Any] = {}  # by the first element of each piece
        self._xp = arrays.functions_for(array)

    def in_piece(self, other: Pieces, part: slice) -> tuple[Any, Any, list[tuple[Any, Any]]]:
        """The absolute errors, where they are not finite, and for each band the errors and weights in allowances."""
        where, expected = self._xp.where, arrays.computable(self.array[part])
        got = arrays.computable(arrays.like(other(part), expected))
        agrees = arrays.agree(got, expected)
        if self.also is not None:
            agrees |= arrays.agree(got, arrays.computable(arrays.like(self.also[part], expected)))
        error, size = where(agrees, 0, abs(got - expected)), abs(expected)
        not_finite = ~(error < math.inf)
        error, size = where(not_finite, 0, error), where(size < math.inf, size, 0)
        excess = (error - self.slack[part.start]).clip(min=0) if self.slack else error
        relative, found = size * self.tolerance.rtol, []
        for band in self.bands:
            allowance = relative + self.tolerance.absolute(band)
            if len(self.bands) > 1:
                allowance = where((size >= band.low) & (size < band.high), allowance, math.inf)
            found.append((excess / allowance, relative / allowance))
        return error, not_finite, found

    def allow(self, first: Any, second: Any, factor: float) -> None:
        """Widens the slack to a multiple of the difference between two arrays."""
        for part in arrays.pieces(self.array):
            one, other = (arrays.computable(arrays.like(each[part], self.array)) for each in (first, second))
            slack = factor * abs(one - other)
            slack = self._xp.where(slack < math.inf, slack, 0)
            self.slack[part.start] = self._xp.maximum(slack, self.slack.get(part.start, slack))

    def distance(self, other: Pieces) -> Distance:
        bands, largest, not_finite = [Errors()] * len(self.bands), 0.0, 0
        for part in arrays.pieces(self.array):
            error, broken, found = self.in_piece(other, part)
            largest, not_finite = max(largest, float(error.max())), not_finite + int(broken.sum())
            for index, (errors, weights) in enumerate(found):
                worst, total, weight = bands[index]
                bands[index] = Errors(
                    max(worst, float(errors.max())), total + float(errors.sum()), weight + float(weights.sum())
                )
        return Distance(bands, largest, not_finite)

"""The size of the values among which each one stands, by which one that is about 0 is judged.

Values are alike if they have one label and no wide gap lies between their sizes. So neither a mask's -1e9 nor a
checksum sets the scale of the others, however many of them there are.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

PIECE = 1 << 18  # values that are worked on at once
LEAST_VALUES = 4
GAP_OCTAVES = 5
STRAYS, STRAY_OCTAVES = 2, 14  # so few, so near below the others, are small by chance
LEAST_OCTAVES = 3  # values that span fewer are not spread around 0
_ZERO, _OCTAVES = 0, 2200
_OFFSET = 1100

Floats = NDArray[np.float64]


def _octaves(sizes: Floats) -> NDArray[np.int64]:
    return np.where((sizes > 0) & np.isfinite(sizes), np.frexp(sizes)[1] + _OFFSET, _ZERO)


def _clusters(counts: NDArray[np.int64]) -> list[NDArray[np.int64]]:
    filled = np.flatnonzero(counts[1:]) + 1
    clusters = np.split(filled, np.flatnonzero(np.diff(filled) > GAP_OCTAVES) + 1) if len(filled) else []
    if len(clusters) < 2 or counts[clusters[0]].sum() > STRAYS or len(clusters[1]) < LEAST_OCTAVES:
        return clusters
    is_near = clusters[1][0] - clusters[0][-1] < STRAY_OCTAVES
    return [np.concatenate(clusters[:2]), *clusters[2:]] if is_near else clusters


class Scales:
    """Of the values of one label, or of an array."""

    def __init__(self, values: NDArray[Any]) -> None:
        counts = np.zeros(_OCTAVES, np.int64)
        for start in range(0, len(values), PIECE):
            counts += np.bincount(_octaves(np.abs(values[start : start + PIECE]).astype(float)), minlength=_OCTAVES)
        self._table = np.zeros((2, _OCTAVES))
        for place, cluster in enumerate(_clusters(counts)):
            total = np.cumsum(counts[cluster])
            low, middle, high = cluster[np.searchsorted(total, np.array([0.1, 0.5, 0.9]) * total[-1])]
            if total[-1] >= LEAST_VALUES and high - low + 1 >= LEAST_OCTAVES:
                # Where sizes range widely, the median would hide the small ones.
                sizes = np.ldexp(0.75, np.array([[min(middle, low + 3)], [high]]) - _OFFSET)
                self._table[:, cluster if place else np.append(cluster, _ZERO)] = sizes

    def of(self, sizes: Floats) -> Floats:
        """Two rows: the size of a typical value beside each, and that of a large one. 0 where there is none."""
        return self._table[:, _octaves(sizes)]

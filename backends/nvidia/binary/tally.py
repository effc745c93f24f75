"""What the evaluated instructions did, warp by warp, and how many skipped trips each stands for."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from stallwise.backends.nvidia.operands import Values

Rows = int | range


@dataclass
class Repeat:
    """The entries of some trips of a loop, and how often they count in each warp."""

    entries: slice
    times: Values


@dataclass
class Tally:
    warps: int
    entries: list[tuple[Rows, Mapping[str, Values]]] = field(default_factory=list)
    repeats: list[Repeat] = field(default_factory=list)

    def add(self, rows: Rows, figures: Mapping[str, Values]) -> None:
        self.entries.append((rows, figures))

    def totals(self) -> dict[str, dict[Rows, Values]]:
        """By figure and rows, with a value for each warp."""
        # Repeats nest, so their factors multiply. Summing logarithms needs only where each starts and stops.
        changes: defaultdict[int, Values] = defaultdict(lambda: np.zeros(self.warps))
        for repeat in self.repeats:
            changes[repeat.entries.start] += np.log(repeat.times)
            changes[repeat.entries.stop] -= np.log(repeat.times)
        totals: defaultdict[str, dict[Rows, Values]] = defaultdict(dict)
        logarithm, weight = np.zeros(self.warps), np.ones(self.warps)
        for place, (rows, figures) in enumerate(self.entries):
            if place in changes:
                logarithm = logarithm + changes[place]
                weight = np.exp(logarithm)
            for name, values in figures.items():
                totals[name][rows] = totals[name].get(rows, 0) + values * weight
        return totals

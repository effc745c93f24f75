"""What a rule about a whole program returns."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from stallwise.analysis.findings.calibration import threshold
from stallwise.analysis.intervals import Busy
from stallwise.analysis.timeline.findings.replay import Replay
from stallwise.analysis.timeline.findings.step import Place
from stallwise.schemas.findings import Evidence

MOST_REMEDIES = 3  # in one fix


@dataclass(frozen=True)
class Remark:
    """A part of a fix: a case of the cause, or None for its usual advice, and the words for its placeholders."""

    case: str | None
    words: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Candidate:
    cause: str  # a row of the table of causes
    case: str | None = None  # one of that row's, in place of its usual advice
    words: Mapping[str, str] = field(default_factory=dict)  # for the placeholders of that advice
    remarks: Sequence[Remark] = ()  # for a fix of several parts, in place of `case` and `words`
    fixed: Replay  # the step after the fix
    ideal: Replay | None = None  # with the fault's time gone altogether, where no such fix can do better
    place: Place
    during: Busy  # the stretches of this step that the fault is about
    occurrences: int  # in a step
    evidence: list[Evidence]
    mechanism: str
    keywords: list[str]
    measured: bool = True
    on_host: bool = False  # its gain rests on host time, which the profiler distorts
    idle_us: float = 0.0  # for which the GPU was recorded to be idle during the fault
    sets_pace: bool = False  # the host waits for a producer, so what it saves elsewhere it would wait longer
    spread: bool = False  # its host time lies in all calls alike, as the profiler's does

    @property
    def advice(self) -> Sequence[Remark]:
        return self.remarks or [Remark(self.case, self.words)]

    @property
    def cases(self) -> set[str | None]:
        return {each.case for each in self.advice}


def quickest(*candidates: Candidate | None) -> Candidate | None:
    """The one whose fix leaves the shortest step."""
    return min(filter(None, candidates), key=lambda each: each.fixed.step_us(), default=None)


def leading(kinds: ArrayLike, weights: ArrayLike, least_share: float = threshold.NOTABLE) -> list[str]:
    """The few kinds of a fault that a fix speaks of, the heaviest first. Its gain is for those alone."""
    totals = pd.Series(np.asarray(weights, float)).groupby(np.asarray(kinds), sort=False).sum()
    heaviest = totals.nlargest(MOST_REMEDIES)
    return list(heaviest.index[heaviest >= min(least_share * totals.sum(), totals.max())])


def listed(places: Iterable[str]) -> str:
    """The first few of some places, each with the space before it."""
    known = list(dict.fromkeys(filter(None, places)))
    return " and".join(known[:MOST_REMEDIES] + [" elsewhere"] * (len(known) > MOST_REMEDIES))


def figure(metric: str, value: float, unit: str) -> Evidence:
    return Evidence(metric=metric, value=round(float(value), 1), unit=unit)

"""Which kernel matters, and which of its launches is typical."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from stallwise.analysis.caching import once_each
from stallwise.analysis.launches.names import matching, short_names, why_passed_over
from stallwise.analysis.launches.outliers import excess_us
from stallwise.analysis.timeline.scope import scope_of
from stallwise.schemas.capture import Target
from stallwise.schemas.counters import Counters, Counts, Device
from stallwise.schemas.errors import InputError
from stallwise.schemas.profile import UNKNOWN_KERNEL, Disassembly, Measurement, Profile
from stallwise.schemas.units import clip, first_few

if TYPE_CHECKING:
    from stallwise.schemas.trace import Trace

MIN_TRIAL_LAUNCHES = 5  # a tuner times each configuration at least this often, one after the other
OUTLIER_KERNELS = 3  # further down the ranking, an outlier decides nothing


@dataclass(frozen=True)
class Ranking:
    totals: pd.DataFrame  # launches, those of them timed, and total_us by full name, the most time first
    short: dict[str, str]
    rows: Mapping[Any, Any]  # the positions of each kernel's launches
    excess_us: "pd.Series[float]"  # of the outliers, by launch
    warm_us: "pd.Series[float]"  # total_us, less the excess of a kernel's first launch in a process


def number(value: Any) -> float | None:
    """A cell of a table, with None for what was not collected."""
    return None if value is None or pd.isna(value) else float(value)


def size_of(shape: str | None) -> int | None:
    return math.prod(map(int, shape.split(","))) if shape else None


def _warm_totals(totals: "pd.Series[float]", top: list[pd.DataFrame], excess: "pd.Series[float]") -> "pd.Series[float]":
    warm = totals.copy()
    for launches in top if len(excess) else []:
        first = launches.drop_duplicates(["process", "rank"]).query("calls == 1").index
        warm[launches["kernel"].iloc[0]] -= excess[excess.index.isin(first)].sum()
    return warm.sort_values(ascending=False, kind="stable")


@once_each
def ranking(profile: Profile) -> Ranking:
    """Without durations the order is by samples or traced cycles, and after that by name."""
    time, calls = profile.launches["duration_us"], profile.launches["calls"]
    figures = pd.DataFrame({"launches": calls, "timed": calls.where(time.notna()), "total_us": time})
    groups = figures.groupby(profile.launches["kernel"], sort=False)
    totals = groups.sum(min_count=1)
    totals = totals.reindex(sorted({*totals.index, *(measured.kernel for measured in profile.measurements)}))
    cost = dict.fromkeys(totals.index, 0.0)
    if len(totals) > 1 and totals["total_us"].isna().all():
        for measured in profile.measurements:
            if measured.code and measured.kernel != UNKNOWN_KERNEL:
                cost[measured.kernel] += measured.code.instructions[["samples", "latency_cycles"]].sum().sum()
    totals = totals.assign(cost=pd.Series(cost)).sort_values(["total_us", "cost"], ascending=False, kind="stable")
    rows: Mapping[Any, Any] = groups.indices
    top = [profile.launches.take(rows[name]) for name in totals["total_us"].dropna().index[:OUTLIER_KERNELS]]
    excess = excess_us(top)
    warm = _warm_totals(totals["total_us"], top, excess)
    return Ranking(totals.drop(columns="cost"), short_names(totals.index), rows, excess, warm)


@dataclass(frozen=True)
class _Steady:
    launches: "pd.Index[int]"
    total_us: "pd.Series[float]"  # by full name, the most time first


@once_each
def _steady_part(profile: Profile) -> _Steady | None:
    """The launches of the steps that repeat, so that start-up, compiling and warm-up decide nothing."""
    if (scope := scope_of(profile)) and not scope.everything:
        launches = profile.launches[profile.launches.index.isin(scope.ops["launch"])]
        totals = launches.groupby("kernel")["duration_us"].sum().sort_values(ascending=False, kind="stable")
        return _Steady(launches.index, totals) if totals.sum() > 0 else None
    return None


def launches_of(profile: Profile, kernel: str) -> pd.DataFrame:
    return profile.launches.take(ranking(profile).rows.get(kernel, []))


def kernels_matching(profile: Profile, kernel_filter: str | None) -> list[str]:
    """Full names, the most time first."""
    short = ranking(profile).short
    if not short:
        raise InputError("The capture holds no kernel. Check that the program launches one, and capture it again.")
    names = matching(kernel_filter, short) if kernel_filter else list(short)
    if not names:
        seen = first_few(list(short.values()), 12, counted=True)
        raise InputError(
            f"No kernel matches kernel_filter {clip(kernel_filter or '', 80)!r}. Kernels seen: {seen}. "
            "Pass one of these names."
        )
    return names


def _shapes(launches: pd.DataFrame) -> "pd.Series[str]":
    return launches["grid"].fillna("").astype(str) + "/" + launches["block"].fillna("").astype(str)


def after_tuning(launches: pd.DataFrame) -> pd.DataFrame | None:
    """The launches of one kernel that follow an autotuner's trials, or None if there is no sign of a tuner.

    A tuner runs each configuration many times in a row, and configurations differ in block size. A program
    that picks the block size by its input goes back and forth instead, or changes the grid along with it.
    """
    if launches["block"].nunique() < 2:
        return None
    shapes = _shapes(launches)
    stretch = (shapes != shapes.shift()).cumsum()
    stretches = launches.assign(shape=shapes).groupby(stretch).agg(n=("shape", "size"), shape=("shape", "first"))
    trials = stretches[stretches["n"] >= MIN_TRIAL_LAUNCHES]["shape"].str.split("/", expand=True)
    if len(trials) < 2 or trials[1].nunique() < 2 or len(stretches) > len(trials) + max(2, len(trials) // 4):
        return None
    returns_to_a_trial = stretches["shape"].iloc[-1] in set(stretches["shape"].iloc[:-1])
    same_grid = trials.groupby(0)[1].nunique().max() > 1
    if not (same_grid or (returns_to_a_trial and trials.drop_duplicates().shape[0] > 2)):
        return None
    return launches[stretch == stretch.iloc[-1]]


def _one_process(launches: pd.DataFrame) -> pd.DataFrame:
    """Those of the first rank; or, of programs that ran one after the other, of the one that holds most time."""
    if launches["rank"].nunique() > 1:
        launches = launches[launches["rank"] == launches["rank"].min()]
    if launches["process"].nunique() > 1:
        launches = launches[launches["process"] == launches.groupby("process")["duration_us"].sum().idxmax()]
    return launches


def typical_launches(launches: pd.DataFrame, warm: bool = False) -> pd.DataFrame:
    """One kernel's launches of the shape that holds most time, without warm-up and a tuner's trials.

    `warm` says that the warm-up has been left out already.
    """
    if len(launches) < 2:
        return launches
    launches = _one_process(launches)
    if (tuned := after_tuning(launches)) is not None:
        launches = tuned
    shapes = _shapes(launches)
    time = launches["duration_us"].fillna(1)
    if len(launches) > 2:  # a slow first launch must not decide the shape
        twins = time[shapes == shapes.iloc[0]].iloc[1:]
        time.iloc[0] = min(time.iloc[0], twins.median()) if len(twins) else time.iloc[0]
    launches = launches[shapes == time.groupby(shapes).sum().idxmax()]
    return launches.iloc[1:] if len(launches) > 2 and not warm else launches


def steady_launches(profile: Profile, launches: pd.DataFrame) -> pd.DataFrame:
    """Those in the steps that repeat; all, if there are none."""
    steady = _steady_part(profile) if len(launches) > 1 else None
    kept = launches[launches.index.isin(steady.launches)] if steady else launches
    return kept if len(kept) else launches


def _of_late_rank(profile: Profile, launches: pd.DataFrame) -> pd.DataFrame:
    """Those of the rank for which the others wait, as the rest of the answer is about it; all, if there is none."""
    scope = scope_of(profile) if launches["rank"].nunique() > 1 else None
    own = launches[launches["rank"] == scope.pace.rank] if scope and scope.pace and scope.pace.others_wait else launches
    return own if len(own) else launches


def median_launch(launches: pd.DataFrame) -> int:
    times = launches["duration_us"].to_numpy() / launches["calls"].to_numpy()
    timed = int(np.count_nonzero(~np.isnan(times)))  # the others sort last
    return int(launches.index[np.argsort(times, kind="stable")[(max(timed, 1) - 1) // 2]])


@dataclass(eq=False)
class Subject:
    """One launch of one kernel, with everything that the profile knows about it."""

    profile: Profile
    kernel: str
    launches: pd.DataFrame  # all of this kernel's
    launch: int | None  # None when the capture lists no launches
    measurements: list[Measurement]  # those that speak for this launch
    notes: list[str] = field(default_factory=list)

    @property
    def device(self) -> Device:
        return self.profile.device

    @property
    def name(self) -> str:
        return ranking(self.profile).short[self.kernel]

    def _cell(self, column: str) -> Any:
        return None if self.launch is None else self.profile.launches.at[self.launch, column]

    @property
    def grid(self) -> str | None:
        return value if isinstance(value := self._cell("grid"), str) else None

    @property
    def block(self) -> str | None:
        return value if isinstance(value := self._cell("block"), str) else None

    @property
    def rank(self) -> int | None:
        return None if (value := number(self._cell("rank"))) is None else int(value)

    @property
    def duration_us(self) -> float | None:
        """As the program ran it: from the survey, where there is one."""
        total = number(self._cell("duration_us"))
        return None if total is None else total / float(self._cell("calls"))

    @property
    def counted_us(self) -> float | None:
        """The duration that goes with the counters. Divide counts by this one."""
        return next((m.duration_us for m in self.measurements if m.counters and m.duration_us), self.duration_us)

    @property
    def time_share(self) -> float | None:
        """The kernel's part of all GPU time, from 0 to 1: in the steady steps, if it runs in them."""
        if not self.profile.all_timed:
            return None
        totals = ranking(self.profile).warm_us
        if (steady := _steady_part(self.profile)) and self.kernel in steady.total_us.index:
            totals = steady.total_us
        return number(totals[self.kernel] / totals.sum()) if totals.sum() > 0 else None

    @property
    def counts(self) -> Counts | None:
        """Where its counts come from, if it has any."""
        return "derived" if any(m.derived for m in self.measurements) else "measured" if self.measurements else None

    @cached_property
    def counters(self) -> Counters | None:
        """Where two collections give a figure, the first one's stands."""
        found = [m.counters for m in self.measurements if m.counters]
        if len(found) < 2:
            return found[0] if found else None
        fields = {name: value for each in reversed(found) for name, value in each if value is not None and value != {}}
        return Counters(**{**fields, "notes": [note for each in found for note in each.notes]})

    @cached_property
    def code(self) -> Disassembly | None:
        return next((m.code for m in self.measurements if m.code), None)

    @cached_property
    def trace(self) -> "Trace | None":
        return next((m.trace for m in self.measurements if m.trace), None)

    def target(self) -> Target:
        assert self.launch is not None
        launches = self.launches
        for column in ("rank", "process"):
            if number(value := self._cell(column)) is not None:
                launches = launches[launches[column] == value]
        earlier = launches[launches.index < self.launch]
        process = number(self._cell("process"))
        return Target(
            kernel=self.kernel,
            symbol=self.profile.symbols.get(self.kernel),
            shapes=_shapes(launches).nunique(),
            launch=self.launch,
            occurrence=len(earlier),
            occurrence_in_shape=int((_shapes(earlier) == f"{self.grid or ''}/{self.block or ''}").sum()),
            grid=self.grid,
            block=self.block,
            duration_us=self.duration_us,
            rank=self.rank,
            process=None if process is None else int(process),
            autotuned=after_tuning(launches) is not None,
        )


def _kernel_of_launch(profile: Profile, launch: int, names: list[str]) -> str:
    if launch not in profile.launches.index:
        has = f"the profile has {len(profile.launches)}, counted from 0"
        if profile.launches["rank"].notna().any():
            has = "none of the ranks in question has that one"
        raise InputError(f"There is no launch {launch}: {has}. Leave `launch` out to get a typical one.")
    kernel = str(profile.launches.at[launch, "kernel"])
    if kernel not in names:
        short = ranking(profile).short[kernel]
        raise InputError(f"Launch {launch} runs {short}, which kernel_filter excludes. Pass only one of the two.")
    return kernel


def _default_kernel(profile: Profile, names: list[str], filtered: bool, notes: list[str]) -> str:
    ranked = ranking(profile)
    computing = [name for name in names if not why_passed_over(name)] or names
    kernel = computing[0]
    if kernel != names[0]:
        what = why_passed_over(names[0])
        notes.append(f"{ranked.short[names[0]]} holds more time, but it is {what}, so it was passed over.")
    candidates = set(computing)
    kernel = next(str(name) for name in ranked.warm_us.index if name in candidates)  # validation warns of the outlier
    if len(computing) > 1 and (steady := _steady_part(profile)):
        kernel = next((name for name in steady.total_us.index if name in candidates), kernel)
        if computing[0] not in steady.total_us.index and kernel != computing[0]:
            passed_over = ranked.short[computing[0]]
            notes.append(
                f"{passed_over} holds more time, but only outside the repeating steps. kernel_filter picks it."
            )
    if filtered and len(names) > 1:
        notes.append(f"kernel_filter matches {len(names)} kernels; this is the one with most time.")
    elif len(computing) > 1 and ranked.totals["total_us"].isna().all():
        notes.append(f"The capture has no durations, so this is just one of its {len(names)} kernels.")
    return kernel


def select(profile: Profile, kernel_filter: str | None = None, launch: int | None = None) -> Subject:
    names = kernels_matching(profile, kernel_filter)
    notes: list[str] = []
    if launch is None:
        kernel = _default_kernel(profile, names, bool(kernel_filter), notes)
    else:
        kernel = _kernel_of_launch(profile, launch, names)
    launches = launches_of(profile, kernel)
    measured = [m for m in profile.measurements if m.kernel == kernel]
    tuned = len(launches) > 1 and after_tuning(_one_process(launches)) is not None
    if tuned:
        notes.append(
            "This kernel's launches look like an autotuner's trials; only those after the trials count as typical. "
            "A tuner can choose differently under a profiler. Pin its choice: run once without the profiler "
            "(Triton prints the winner with TRITON_PRINT_AUTOTUNING=1), then keep only that configuration."
        )
    if launch is None and len(launches):
        of_rank = _of_late_rank(profile, launches)
        steady = of_rank if tuned else steady_launches(profile, of_rank)
        typical = typical_launches(steady, warm=steady.index[0] != of_rank.index[0])
        deep = launches.index.intersection(pd.Index([m.launch for m in measured if m.launch is not None]))
        if len(deep) and not typical.index.isin(deep).any():
            typical = typical_launches(launches.loc[deep])
        launch = median_launch(typical[typical.index.isin(deep)] if len(deep) else typical)
    own = [m for m in measured if m.launch == launch and launch is not None]
    subject = Subject(profile, kernel, launches, launch, own, notes)
    subject.measurements += [m for m in measured if m.launch is None and m.rank in (None, subject.rank)]
    if subject.rank is not None and (ranks := profile.launches["rank"].nunique()) > 1:
        notes.append(f"This launch is on rank {subject.rank}; totals cover {ranks} ranks. `ranks` picks another.")
    return subject

"""The part of a timeline that an answer is about: the steps that hold most time, or everything."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal
from weakref import WeakKeyDictionary

import numpy as np
import pandas as pd

from stallwise.analysis.intervals import NEVER, Busy
from stallwise.analysis.timeline.gpu_time import GpuTime
from stallwise.analysis.timeline.holes import LEFT_OUT
from stallwise.analysis.timeline.pace import Pace, pace_setter
from stallwise.analysis.timeline.phases import ONE_PASS, UNSOUND, Phase, phases_of
from stallwise.analysis.timeline.soundness import possible_ends
from stallwise.analysis.timeline.steps import Step, Steps
from stallwise.analysis.timeline.turns import median_place
from stallwise.analysis.timeline.work import Work, busy_of
from stallwise.schemas.profile import Profile
from stallwise.schemas.timeline import Timeline
from stallwise.schemas.units import format_duration

MUCH_UNTIMED = 0.1  # of the kernels' time
NEARLY_ALL = 0.9
NOTABLE_SHARE = 0.02  # of a recording

Extent = Literal["steady", "all"]


@dataclass(eq=False)
class Scope:
    gpu: GpuTime  # of the process that is analysed
    phases: list[Phase]
    phase: Phase | None  # the one that the answer is about; None if the recording cannot bear one
    extent: Extent
    pace: Pace | None  # None without several ranks
    recorded: Timeline  # as the profiler wrote it; `timeline` has the same rows, with impossible ends cut short

    @property
    def work(self) -> Work:
        return self.gpu.work

    @property
    def timeline(self) -> Timeline:
        return self.work.timeline

    @property
    def process(self) -> int:
        return self.work.process

    @property
    def steps(self) -> Steps | None:
        """None if nothing repeats."""
        return self.phase.steps if self.phase else None

    @property
    def lacks_work(self) -> bool:
        """What looks idle may not be, throughout."""
        return self.phase is None

    @property
    def everything(self) -> bool:
        return self.steps is None or self.extent == "all"

    @property
    def marked_by(self) -> str | None:
        return self.steps.turns.marked_by if self.steps else None

    @property
    def step_us(self) -> float | None:
        return self.steps.step_us if self.steps else None

    @property
    def mean_step_us(self) -> float | None:
        return self.steps.mean_step_us if self.steps else None

    @property
    def unprofiled(self) -> bool:
        """Whether `step_us` is from steps in which the host was not recorded."""
        return bool(self.steps and self.steps.unprofiled)

    @cached_property
    def typical(self) -> Step | None:
        """A median step, with host records if any has them."""
        if not (steps := self.steps):
            return None
        chosen = steps.preferring(steps.detailed, steps.whole, steps.usual)
        return steps.step(chosen[median_place(steps.time_ns[chosen])])

    @cached_property
    def span(self) -> Busy:
        """From the first GPU work to the last, and the host's time in the steps around it."""
        edges = [self.gpu.busy, *(each.stretches for each in self.phases if each.steps and each.stretches)]
        first, last = min(each.starts[0] for each in edges), max(each.ends[-1] for each in edges)
        return Busy(np.array([first]), np.array([last]))

    @property
    def _unsound(self) -> Busy:
        return next((each.stretches for each in self.phases if each.name == UNSOUND), NEVER)

    @cached_property
    def covered(self) -> Phase:
        """The time that the shares are taken from."""
        if self.phase and (self.extent == "steady" or not self.steps):
            return self.phase
        moved_ns = sum(each.moved_ns for each in self.phases if each.steps)
        return Phase("everything", "once", self.span - self.gpu.skipped - self._unsound, None, moved_ns)

    @cached_property
    def ops(self) -> pd.DataFrame:
        """The rows of gpu_ops in scope, of all processes."""
        ops = self.timeline.gpu_ops
        if self.everything or not (steps := self.steps):
            return ops
        kept = (ops["process"].to_numpy() != self.process) & self.covered.stretches.holds(ops["start_ns"].to_numpy())
        kept[steps.rows_of(steps.indices)] = True
        return ops.take(np.flatnonzero(kept))

    @cached_property
    def notes(self) -> list[str]:
        notes = []
        if any(each.name == LEFT_OUT for each in self.phases):
            notes.append("Step times, shares and gains leave out the stretches between the chosen launches.")
        own_ns = (
            busy_of(self.timeline.gpu_ops.take(self.work.rows)).length
            if self.gpu.sharing.sum() > len(self.work.rows)
            else None
        )
        if own_ns and own_ns < NEARLY_ALL * self.gpu.busy.length:
            notes.append(
                f"Several processes use the GPU. Steps and call sites are those of process {self.process}, which has "
                f"{own_ns / self.gpu.busy.length:.0%} of its work; the others' work counts as a busy GPU."
            )
        first, last = self.gpu.recording
        if (unseen := (self.gpu.unseen & self._unsound).length) > NOTABLE_SHARE * (last - first):
            notes.append(
                f"For {format_duration(unseen / 1e3)} the host waits for a GPU that looks idle, so that time is not "
                "judged. The GPU probably ran work that the recording lacks: from before it began, inside a graph, or "
                "of another process. Record from the program's start, as analyze_timeline does with `command`."
            )
        if self.phase and not self.steps and self.extent == "steady":
            whole = "window" if self.timeline.window_ns else "capture"
            notes.append(f"No step repeats, so this covers the whole {whole}, with any start-up in it.")
        return notes


def _lacks_work(launches: pd.DataFrame, steps: Steps | None) -> bool:
    """Kernels without times, unless they are too few to be in a typical step, or their other launches are short."""
    lost = launches["kernel"][launches["duration_us"].isna() & launches["start_us"].isna()]
    if lost.empty or (steps and 2 * len(lost) < len(steps)):
        return False
    likely_us = lost.map(launches.groupby("kernel")["duration_us"].mean()).astype(float).sum(skipna=False)
    return not likely_us < MUCH_UNTIMED * launches["duration_us"].sum()


def _mended(recorded: Timeline) -> Timeline:
    ends, ops = possible_ends(recorded), recorded.gpu_ops
    return replace(recorded, gpu_ops=ops.assign(end_ns=ends)) if (ends != ops["end_ns"]).any() else recorded


def _steady_scope(profile: Profile, recorded: Timeline) -> Scope:
    gpu, pace = pace_setter(_mended(recorded), profile.job and _mended(profile.job))
    phases = phases_of(gpu)
    main = next((each for each in phases[:1] if each.steps or each.name == ONE_PASS), None)
    if main and _lacks_work(profile.launches, main.steps):
        main = None
    return Scope(gpu, phases, main, "steady", pace, recorded)


_SCOPES: WeakKeyDictionary[Profile, dict[Extent, Scope]] = WeakKeyDictionary()


def scope_of(profile: Profile, scope: Extent = "steady") -> Scope | None:
    """None without a timeline, or without GPU work in it."""
    if not (timeline := profile.timeline) or not len(timeline.gpu_ops):
        return None
    if profile not in _SCOPES:
        steady = _steady_scope(profile, timeline)
        _SCOPES[profile] = {"steady": steady, "all": replace(steady, extent="all")}
    return _SCOPES[profile][scope]

"""A recording as phases. Every nanosecond of it belongs to exactly one."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from stallwise.analysis.intervals import NEVER, Busy
from stallwise.analysis.timeline.activities import Activity
from stallwise.analysis.timeline.frames import with_program_frame
from stallwise.analysis.timeline.gpu_time import GpuTime
from stallwise.analysis.timeline.holes import LEFT_OUT
from stallwise.analysis.timeline.marks import PROFILERS_MARKS
from stallwise.analysis.timeline.series import loops_of
from stallwise.analysis.timeline.steps import Steps, windows_of
from stallwise.analysis.timeline.turns import Turns
from stallwise.analysis.timeline.work import busy_of, chosen, of_process
from stallwise.analysis.timeline.work_kinds import LEAST_TENSORS, generates, is_checkpoint, series_in
from stallwise.schemas.program import PhaseKind
from stallwise.schemas.units import clip

START_UP, WARM_UP, WAITING, PROFILER, UNSOUND = "start-up", "warm-up", "waiting", "profiler", "not recorded"
ONE_PASS, BETWEEN, CHECKPOINT, COMPILING, END = "one pass", "between the steps", "checkpoint", "compiling", "end"
REQUESTS, SHUT_DOWN = "requests", "shut-down"
BESIDE_THE_WORK = (START_UP, WARM_UP, SHUT_DOWN, WAITING, PROFILER, LEFT_OUT)
_OUR_NAMES = (*BESIDE_THE_WORK, UNSOUND, ONE_PASS, BETWEEN, CHECKPOINT, COMPILING, END)

MOST_UNSOUND = 0.05  # of a step or a pass that can still be judged
LEAST_SOUND_STEPS = 0.1  # of inferred ones: fewer may be no more than what is left of one
LEAST_SHARE = 0.005  # of the main series' time; a smaller one is no phase
MOST_SERIES = 4
MOST = 0.5
MAX_NAME_CHARACTERS = 40


@dataclass(frozen=True, eq=False)
class Phase:
    name: str
    kind: PhaseKind
    stretches: Busy
    steps: Steps | None = None
    moved_ns: float = 0.0  # our collector's cost, which lies within the steps and counts as the profiler's time

    @property
    def wall_ns(self) -> float:
        return self.stretches.length + self.moved_ns


def _sound_steps(gpu: GpuTime) -> tuple[list[Steps], Busy]:
    """Each series, the one with most time first; and the time of the steps that lack work."""
    loops, in_steps, unsound = loops_of(gpu), np.zeros(len(gpu.work), bool), NEVER
    for turns in loops:
        in_steps[turns.submissions] = True
    for index, turns in enumerate(loops if gpu.unsound else []):
        starts, ends = windows_of(gpu, turns, in_steps)
        sound = gpu.unsound.within(starts, ends) <= MOST_UNSOUND * (ends - starts - gpu.skipped.within(starts, ends))
        if not turns.marked_by and not sound.all() and sound.sum() < max(2, LEAST_SOUND_STEPS * len(turns)):
            sound[:] = False
        loops[index], unsound = turns[sound], unsound | Busy.between(starts[~sound], ends[~sound])
    series = [Steps(gpu, turns, in_steps) for turns in series_in(gpu.activities, [each for each in loops if each])]
    series.sort(key=lambda steps: -steps.own_ns[steps.indices].sum())
    least_ns = LEAST_SHARE * series[0].own_ns[series[0].indices].sum() if series else 0
    return [steps for steps in series[:MOST_SERIES] if steps.own_ns[steps.indices].sum() >= least_ns], unsound


def _leads_into(one: Steps, other: Steps) -> bool:
    """Whether each of its steps sets off a run of the other's, as a prefill does."""
    firsts = other.turns.firsts
    following = np.append(firsts, np.iinfo(np.int64).max)[np.searchsorted(firsts, one.turns.stops)]
    return bool(len(one) < len(other) and (following - one.turns.stops < other.turns.length).mean() > MOST)


def _name(steps: Steps, series: list[Steps]) -> str:
    gpu, turns = steps.gpu, steps.turns
    activities = gpu.activities
    if activities.trains:
        training = activities.holds_backward | activities.optimizer
        if not training.any():
            training = activities.seen(Activity.TRAINING)
        if training[turns.submissions].any():
            return "training"
        if trained := [each for each in series if training[each.turns.submissions].any()]:
            own = gpu.work.kernels(turns.sample)
            if any(own & gpu.work.kernels(each.turns.sample) for each in trained):
                return "evaluation"
    if any(_leads_into(steps, other) and generates(activities, other.turns) for other in series):
        return "prefill"
    is_led = any(_leads_into(other, steps) for other in series) and generates(activities, turns)
    if is_led or activities.mostly(Activity.GENERATING, turns.submissions):
        return "decode"
    if np.mean(gpu.waiting.within(steps.start_ns, steps.end_ns) > 0) > MOST:
        return REQUESTS
    own_mark = turns.marked_by and turns.marked_by not in PROFILERS_MARKS and turns.marked_by.strip(" #:_-")
    return clip(own_mark, MAX_NAME_CHARACTERS) if own_mark and own_mark not in _OUR_NAMES else "steps"


def _sound_pass(gpu: GpuTime, unsound: Busy) -> Busy:
    """From the first GPU work to the last; or the longest part of that which lacks no work, if it holds most of it."""
    first, last = int(gpu.busy.starts[0]), int(gpu.busy.ends[-1])
    if (load := gpu.work.timeline.load_ns) and (served := gpu.busy[gpu.busy.starts >= load[0]]):
        first = int(served.starts[0])
    whole = Busy.between(first, last)
    if whole.length < LEAST_SHARE * unsound.length:
        return NEVER
    if (unsound & whole).length <= MOST_UNSOUND * (whole - gpu.skipped).length:
        return whole
    parts = whole - unsound
    work = gpu.busy.within(parts.starts, parts.ends)
    return parts[work > MOST * gpu.busy.length]


def _saving(gpu: GpuTime, stretches: Busy) -> Busy:
    """Those in which a checkpoint is written."""
    work, order = gpu.work, np.argsort(gpu.work.start_ns, kind="stable")
    turns = Turns.of(*(np.searchsorted(work.start_ns[order], edges) for edges in (stretches.starts, stretches.ends)))
    saves = turns.sums(gpu.activities.seen(Activity.SAVING)[order]) > 0
    for index in np.flatnonzero(turns.lengths >= LEAST_TENSORS).tolist():
        saves[index] |= is_checkpoint(work, order[turns.firsts[index] : turns.stops[index]])
    return stretches[saves]


def _shutting_down(gpu: GpuTime) -> Busy:
    """After the last GPU work, where no stack holds the program's code: exit handlers of Python and frameworks."""
    spans = of_process(gpu.work.timeline.host_spans, gpu.work.process)
    late = chosen(spans, spans["end_ns"] > gpu.busy.ends[-1])
    own = with_program_frame(gpu.work.timeline, late["stack"].to_numpy())
    return busy_of(chosen(late, ~own)) - busy_of(chosen(late, own))


def phases_of(gpu: GpuTime) -> list[Phase]:
    """The first is the one that the answer is about, unless no part of the recording can be judged."""
    series, unsound = _sound_steps(gpu)
    left, phases = Busy.between(*gpu.recording), []

    def take(name: str, kind: PhaseKind, stretches: Busy, steps: Steps | None = None, moved_ns: float = 0.0) -> None:
        nonlocal left
        phases.append(Phase(name, kind, stretches & left, steps, moved_ns))
        left -= stretches

    names: Counter[str] = Counter()
    for steps in series:
        names[name := _name(steps, series)] += 1
        name += f" {names[name]}" if names[name] > 1 else ""
        take(name, "steps", steps.windows(steps.indices) - gpu.skipped, steps, -steps.recording_cost_ns)
    if not series:
        sound = NEVER if unsound else _sound_pass(gpu, gpu.unsound)
        take(ONE_PASS, "once", sound - gpu.skipped)
        if not sound and gpu.unsound:
            unsound |= Busy.between(gpu.busy.starts[0], gpu.busy.ends[-1])
    load = gpu.work.timeline.load_ns
    take(START_UP, "once", Busy.between(gpu.recording[0], load[0]) if load else NEVER)
    take(WAITING, "waiting", gpu.waiting)
    pauses = of_process(gpu.work.timeline.pauses, gpu.work.process)
    take(LEFT_OUT, "once", busy_of(chosen(pauses, pauses["name"] == LEFT_OUT)) & gpu.paused)
    take(PROFILER, "once", gpu.paused, moved_ns=sum(steps.recording_cost_ns for steps in series))
    take(UNSOUND, "once", unsound)
    for steps in series:
        take(WARM_UP, "once", steps.windows(np.arange(steps.warm_up)))
    judged = [each.stretches for each in phases if each.stretches and (each.steps or each.name == ONE_PASS)]
    first = min((int(each.starts[0]) for each in judged), default=int(gpu.busy.starts[0]))
    last = max((int(each.ends[-1]) for each in judged), default=first)
    if series:  # a driver that is starting up keeps the host waiting too
        take(START_UP, "once", Busy.between(gpu.recording[0], first))
    take(UNSOUND, "once", gpu.unsound & Busy.between(gpu.busy.starts[0], gpu.recording[1]))
    take(START_UP, "once", Busy.between(gpu.recording[0], first))
    take(SHUT_DOWN, "once", _shutting_down(gpu))
    take(CHECKPOINT, "once", _saving(gpu, left))
    take(COMPILING, "once", left[2 * gpu.activities.compiling.within(left.starts, left.ends) > left.lengths])
    take(END, "once", Busy.between(last, gpu.recording[1]))
    take(BETWEEN, "once", left)
    return _alike_together(phases)


def _alike_together(phases: list[Phase]) -> list[Phase]:
    found: dict[str, Phase] = {}
    for phase in phases:
        if same := found.get(phase.name):
            phase = Phase(phase.name, phase.kind, same.stretches | phase.stretches)
        found[phase.name] = phase
    return [phase for phase in found.values() if phase.wall_ns > 0]

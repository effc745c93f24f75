"""A step that the rules judge: its GPU work, its host calls, their replay, and where each came from."""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import PurePosixPath

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from stallwise.analysis.findings.calibration import fit
from stallwise.analysis.findings.cause import Framework
from stallwise.analysis.intervals import Busy
from stallwise.analysis.operators.kernels import Family, family_of
from stallwise.analysis.operators.work import work_of
from stallwise.analysis.ownership import XLA_KERNEL, Owner, file_owner
from stallwise.analysis.timeline.activities import Activity, of_stacks
from stallwise.analysis.timeline.findings.choice import Choice
from stallwise.analysis.timeline.findings.queues import idle_before, implied_calls, interval_us, replay_of
from stallwise.analysis.timeline.findings.replay import FIT_TOLERANCE, Mask, Replay, Rows, Times
from stallwise.analysis.timeline.frames import (
    Weights,
    heaviest,
    library_frame,
    library_line,
    stack_of_calls,
    stack_of_ops,
    user_frame,
)
from stallwise.analysis.timeline.marks import PROFILERS_MARKS
from stallwise.analysis.timeline.modules import modules_of
from stallwise.analysis.timeline.nesting import operator_of_ops
from stallwise.analysis.timeline.scope import Scope
from stallwise.analysis.timeline.work import busy_of, hashed, looked_up
from stallwise.schemas.counters import Device
from stallwise.schemas.timeline import NO_ROW, RANGE_COLUMNS, CallKind, Overhead, StackFrame, Timeline
from stallwise.schemas.units import clip

# Thresholds
MOST = 0.5
MIN_UNMARKED_STEPS = 3
MISMATCH = 2.0  # between a step's records and the usual step's time
FORWARD_SHARE = 0.2  # backward work is about twice its forward work, so this much can account for a whole fault
LIBRARY_SHARE = 0.2  # of a fault at the user's call, for a library's function to be named with it
HOST_SCALES = 5  # that are tried
NEARLY_ALL = 0.8  # below this share, a finding says how much of it is at the place named
NAME_CHARACTERS = 60

_COPY_FAMILIES: dict[str, Family] = {"to_device": "upload", "to_host": "download", "on_device": "layout"}
_FRAMEWORK_SIGNS: dict[Framework, re.Pattern[str]] = {
    "torch": re.compile(r"\bat::|^aten::|^triton_(poi|red|per)_|(^|/)torch/"),
    "jax": re.compile(rf"^{XLA_KERNEL}$|xla::|(^|/)jax/"),
    "cupy": re.compile(r"^cupy_|(^|/)cupy/"),
}
_LOOP_OWNERS: dict[Framework, re.Pattern[str]] = {
    "trainer": re.compile(r"(^|/)transformers/trainer\.py "),
    "lightning": re.compile(r"(^|/)(lightning/pytorch|pytorch_lightning)/(loops|trainer)/"),
}
# Optimisers pass through Dynamo's frames too, to turn it off, so those are no sign.
_COMPILED_FRAME = re.compile(r"torchinductor|/_inductor/(output_code|codecache|cudagraph_trees)\.py |/_aot_autograd/")
_COMPILED_OPERATOR = re.compile(r"CompiledFunction|Torch-Compiled Region|CompiledFxGraph")
_COMPILED_KERNEL = re.compile(r"triton_((poi|red|per|tem|for|spl)_|_\d|$)")


@dataclass(frozen=True)
class Place:
    """The call in the user's code that holds most of a fault."""

    frame: StackFrame | None
    share: float = 1.0  # of the fault, in its function; backward work is taken to spread as forward work does
    inferred: bool = False
    library: StackFrame | None = None  # the library's line beneath that call with most of the fault, if one has much
    module: str | None = None  # the one that holds nearly all of the fault at this place

    @property
    def share_note(self) -> str:
        spread = self.frame and self.share < NEARLY_ALL
        return f" The function named here holds {self.share:.0%} of it." if spread else ""


def _is_forward(timeline: Timeline, stack: int) -> bool:
    return stack != NO_ROW and not any(frame.function == "backward" for frame in timeline.stacks[stack])


def _module_at(timeline: Timeline, weights: Weights) -> str | None:
    """One stack can serve several modules, as in a Sequential. Its weight then spreads as its calls do."""
    modules, stacks = modules_of(timeline), stack_of_calls(timeline)
    own = np.isin(stacks, list(weights))
    shares = pd.Series(stacks[own]).map(pd.Series(weights) / pd.Series(stacks[own]).value_counts())
    return modules.holding(dict(enumerate(np.bincount(modules.of_calls[own] + 1, shares), NO_ROW)))


def heaviest_place(timeline: Timeline, stacks: ArrayLike, weights: ArrayLike) -> Place:
    """A forward line says more than backward() does."""
    totals = pd.Series(np.asarray(weights, float)).groupby(np.asarray(stacks)).sum()
    forward = totals[[stack for stack in totals.index.tolist() if _is_forward(timeline, stack)]]
    totals = forward if forward.sum() >= FORWARD_SHARE * totals.sum() else totals
    by_stack = dict(zip(totals.index.tolist(), totals.tolist(), strict=True))
    frame, share, own = heaviest(by_stack, partial(user_frame, timeline))
    library, its_share, beneath = heaviest(own, partial(library_frame, timeline))
    library, own = (library, beneath) if library and its_share >= LIBRARY_SHARE else (None, own)
    module = _module_at(timeline, own) if own and modules_of(timeline).paths else None
    return Place(frame, share, library=library, module=module)


def _step_us_at(replay: Replay, host_scale: float) -> float:
    return replace(replay.with_host_scaled(host_scale), work=replay.work * host_scale).step_us()


@dataclass(eq=False)
class TypicalStep:
    device: Device
    scope: Scope
    ops: pd.DataFrame  # of one GPU, as the replay orders them; with row, family, stack, operator, launched and idle_us
    calls: pd.DataFrame
    window_ns: tuple[int, int]  # on the host
    has_calls: bool  # else `calls` are implied by the GPU's work
    choice: Choice
    framework: Framework  # `torch` under Trainer and Lightning too; `terms` tells those
    replay: Replay

    @cached_property
    def repeats(self) -> bool:
        """Two stretches alike can both be start-up, unless the program's own profiler shows them to be steps."""
        scope = self.scope
        is_traced = scope.timeline.traces_operators and scope.gpu.activities.optimizer.any()
        is_sure = scope.marked_by in PROFILERS_MARKS or is_traced
        return bool(scope.steps and (is_sure or len(scope.steps.indices) >= MIN_UNMARKED_STEPS))

    @cached_property
    def time_us(self) -> float:
        """As it would be without a profiler."""
        return self.replay.step_us()

    @cached_property
    def _host_scale(self) -> float:
        """Behind a busy GPU the step's time only bounds the host's, which is usually less than its estimate."""
        scales: list[float] = np.linspace(fit.USUAL_HOST_SHARE, 1, HOST_SCALES).tolist()
        fits = (1 - FIT_TOLERANCE) * self.time_us
        return next(each for each in scales if _step_us_at(self.replay, each) >= fits)

    def after_us(self, fixed: Replay) -> float:
        """The step's time after a fix of the GPU's work, when the host may become the limit."""
        before, after = (_step_us_at(each, self._host_scale) for each in (self.replay, fixed))
        return self.time_us * after / before if before else self.time_us

    @cached_property
    def operators(self) -> list[int]:
        """The column `operator`, for looking single values up."""
        return self.ops["operator"].tolist()

    @cached_property
    def work(self) -> pd.DataFrame:
        """The rows of `work_of` for `ops`."""
        return work_of(self.scope.timeline, self.device).take(self.ops["row"].to_numpy())

    @property
    def weight(self) -> float:
        """How many such steps make up the time of those that it stands for."""
        return self.choice.total_us / max(self.choice.step_us, self.time_us, 1e-9) if self.choice.step_us else 1.0

    @property
    def lacks_waits(self) -> bool:
        return self.has_calls and _lacks_waits(self.scope.timeline, self.framework)

    @cached_property
    def terms(self) -> Framework:
        """Whose terms advice is in: the library's that runs the loop, or else the framework's."""
        owners = (name for name, sign in _LOOP_OWNERS.items() if self.with_frame(sign, self.ops["stack"]).any())
        return next(owners, self.framework)

    @cached_property
    def compiled(self) -> Mask:
        """The operations that torch.compile made or launches. Without stacks and operators, only those it made."""
        made = self.named(lambda name: bool(_COMPILED_KERNEL.match(name)))
        launched = self.with_frame(_COMPILED_FRAME, self.ops["stack"])
        return made | launched | self.in_operator(_COMPILED_OPERATOR, self.ops["operator"])

    @property
    def is_compiled(self) -> bool:
        """Whether torch.compile already has more of the work than is left for it to fuse."""
        left = self.of_family("elementwise", "reduction", "layout") & ~self.compiled
        return bool(self.replay.duration[self.compiled].sum() > self.replay.duration[left].sum())

    @cached_property
    def replayed(self) -> Mask:
        """The operations that a graph replays."""
        return np.asarray(self.calls_of_kind("graph_launch")[self.replay.call] | (self.ops["kind"] == "graph"))

    @property
    def is_replayed(self) -> bool:
        """Whether graphs replay most of the GPU's work."""
        return bool(self.replay.duration[self.replayed].sum() > MOST * self.replay.duration.sum())

    def with_frame(self, pattern: re.Pattern[str], stacks: ArrayLike) -> Mask:
        """Which stacks have a frame that matches, written as "file function"."""
        frames = {stack: self.scope.timeline.stacks[stack] for stack in np.unique(stacks).tolist() if stack != NO_ROW}
        matching = {
            frame for frame in set().union(*frames.values()) if pattern.search(f"{frame.file} {frame.function}")
        }
        return np.isin(stacks, [stack for stack, own in frames.items() if matching and not matching.isdisjoint(own)])

    def in_operator(self, pattern: re.Pattern[str], operators: ArrayLike) -> Mask:
        """Which rows of `operators` have a name that matches, or lie inside one that has."""
        table, rows = self.scope.timeline.operators, np.asarray(operators)
        names, found = table["name"].to_numpy(), np.zeros(len(rows), bool)
        while (rows != NO_ROW).any():
            codes, distinct = pd.factorize(np.where(rows == NO_ROW, "", names[rows]))
            found |= np.array([bool(name and pattern.search(name)) for name in distinct])[codes]
            rows = looked_up(table["parent"].to_numpy(), rows)
        return found

    def of_family(self, *families: Family) -> Mask:
        return self.ops["family"].isin(families).to_numpy(copy=True)

    def named(self, test: Callable[[str], bool]) -> Mask:
        codes, names = self._names
        return np.array([*map(test, names), False])[codes]

    @cached_property
    def _names(self) -> tuple[Rows, list[str]]:
        codes, names = pd.factorize(self.ops["name"].to_numpy())
        return codes, list(names)

    def calls_of_kind(self, kind: CallKind) -> Mask:
        return (self.calls["kind"] == kind).to_numpy(copy=True)

    def with_their_waits(self, copies: Mask) -> Mask:
        """Frameworks make a blocking copy of two calls: one queues it, and the next waits."""
        real = np.flatnonzero(~self.calls_of_kind("other"))
        follows = np.zeros(len(copies), bool)
        follows[real[1:]] = copies[real[:-1]]
        return np.asarray(copies | (follows & self.calls_of_kind("sync")))

    def place_of(self, stacks: ArrayLike, weights: ArrayLike) -> Place:
        return heaviest_place(self.scope.timeline, stacks, weights)

    def in_function(self, stacks: "pd.Series[int]", place: Place) -> Mask:
        """Everything, where no function is known."""
        if not place.frame:
            return np.ones(len(stacks), bool)
        frames = {stack: user_frame(self.scope.timeline, stack) for stack in stacks.unique().tolist()}
        wanted = place.frame._replace(line=None)
        inside = [stack for stack, frame in frames.items() if frame and frame._replace(line=None) == wanted]
        return stacks.isin(inside).to_numpy()

    def mentions(self, pattern: re.Pattern[str], stacks: ArrayLike, weights: ArrayLike) -> bool:
        """Whether most of the weight has a frame whose file or function matches."""
        weights = np.asarray(weights, float)
        return bool(weights[self.with_frame(pattern, stacks)].sum() > MOST * weights.sum())

    def running(self, ops: Mask) -> Busy:
        return Busy.between(self.ops["start_ns"].to_numpy()[ops], self.ops["end_ns"].to_numpy()[ops])

    def calling(self, calls: Mask) -> Busy:
        return Busy.between(self.calls["start_ns"].to_numpy()[calls], self.calls["end_ns"].to_numpy()[calls])

    @cached_property
    def _between_calls(self) -> tuple[Rows, Rows]:
        """The last stretch follows the last call. It goes on in the next step, as the one before the first call."""
        (origin, end), left = self.window_ns, np.maximum.accumulate(self.calls["end_ns"].to_numpy())
        starts = np.append(origin, left)
        return starts, np.maximum(np.append(self.calls["start_ns"].to_numpy(), end), starts)

    def before_calls(self, chosen: Mask) -> Busy:
        """The host's own time on its way to some calls."""
        chosen = np.append(chosen, chosen[0])
        return Busy.between(*(edges[chosen] for edges in self._between_calls)) - self.scope.gpu.held_up

    def time_before(self, stretches: Busy) -> Times:
        """How much of them lies on the host's way to each call."""
        times_us = (stretches - self.scope.gpu.held_up).within(*self._between_calls) / 1e3
        return np.append(times_us[0] + times_us[-1], times_us[1:-1])

    @cached_property
    def spans(self) -> pd.DataFrame:
        """Where the host was during this step: its launching threads, if any of those has stacks."""
        spans, (origin, end) = self.scope.timeline.host_spans, self.window_ns
        spans = spans[(spans["process"] == self.scope.process) & (spans["end_ns"] > origin) & (spans["start_ns"] < end)]
        spans = spans[spans["stack"] != NO_ROW]
        return spans[launching] if (launching := spans["thread"].isin(self.calls["thread"].unique())).any() else spans

    def stacks_in(self, stretches: Busy) -> tuple[Rows, Times]:
        """Where the host was in them during this step, and for how long."""
        times_ns = stretches.within(self.spans["start_ns"].to_numpy(), self.spans["end_ns"].to_numpy())
        return self.spans["stack"].to_numpy(), times_ns / 1e3

    @cached_property
    def _labels(self) -> pd.DataFrame:
        """This step's operators and ranges."""
        timeline, (origin, end) = self.scope.timeline, self.window_ns
        table = pd.concat(each[list(RANGE_COLUMNS)] for each in (timeline.operators, timeline.ranges))
        return table[(table["process"] == self.scope.process) & (table["end_ns"] > origin) & (table["start_ns"] < end)]

    def labelled(self, pattern: re.Pattern[str]) -> Busy:
        """When an operator or a range of this step has a name that matches."""
        names = self._labels["name"]
        return busy_of(self._labels[names.isin(list(filter(pattern.search, names.unique())))])

    @cached_property
    def _texts(self) -> set[str]:
        stacks = np.setdiff1d(np.append(self.spans["stack"], self.calls["stack"]), NO_ROW).tolist()
        frames: set[StackFrame] = set().union(*(self.scope.timeline.stacks[stack] for stack in stacks))
        return {*(f"{frame.file} {frame.function}" for frame in frames), *self._labels["name"].unique()}

    def shows(self, pattern: re.Pattern[str]) -> bool:
        """Whether a frame, an operator or a range of this step matches."""
        return any(map(pattern.search, self._texts))

    def at_frame(self, frame: StackFrame | None) -> str:
        """Words for a place, with a space before them; none if it is not known."""
        exact_lines = self.scope.timeline.exact_lines
        if not frame:
            return ""
        if file_owner(frame.file, not exact_lines) != Owner.USER:
            return f" at {library_line(frame if exact_lines else frame._replace(line=None))}"
        file, function = (
            clip(each, NAME_CHARACTERS) for each in (PurePosixPath(frame.file or "").name, frame.function)
        )
        return f" at {file}:{frame.line}" if exact_lines and frame.line else f" in {function} of {file}"

    def at(self, stack: int) -> str:
        """The same for the line that makes a call, be it the user's or a library's."""
        return self.at_frame(library_frame(self.scope.timeline, stack) or user_frame(self.scope.timeline, stack))

    def place_in(self, stretches: Busy) -> Place:
        return self.place_of(*self.stacks_in(stretches))


def _calls_of(scope: Scope, launched: Rows, window_ns: tuple[int, int]) -> pd.DataFrame:
    """Those of the threads that feed the GPU, without the driver calls inside runtime calls."""
    calls = scope.timeline.calls
    first, last = np.searchsorted(calls["start_ns"].to_numpy(), window_ns)
    during = calls.iloc[np.union1d(np.arange(first, last), launched)]
    feeding = calls["thread"].to_numpy()[launched]
    during = during[(during["process"] == scope.process) & during["thread"].isin(np.unique(feeding))]
    reached = during.groupby("thread")["end_ns"].cummax().groupby(during["thread"]).shift(fill_value=NO_ROW)
    kept = during[(during["end_ns"] > reached) | during.index.isin(launched)]
    return kept.assign(stack=stack_of_calls(scope.timeline)[kept.index])


def _families(ops: pd.DataFrame) -> "pd.Series[str]":
    kernels = ops["name"].where(ops["kind"] == "kernel")
    by_name = kernels.map({name: family_of(name) for name in kernels.dropna().unique()}).astype(object)
    return by_name.where(by_name.notna(), ops["direction"].map(_COPY_FAMILIES).astype(object)).fillna("other")


def _framework(timeline: Timeline, ops: pd.DataFrame) -> Framework:
    """By this step's kernels, operators and stacks; failing those, by the start-up's kernels."""
    stacks = [timeline.stacks[stack] for stack in ops["stack"].unique().tolist() if stack != NO_ROW]
    own = {*ops["name"].unique(), *timeline.operators["name"].head(len(ops))}
    own |= {frame.file for stack in stacks for frame in stack}
    for texts in (own, timeline.gpu_ops["name"].unique()):
        votes = Counter(name for name, sign in _FRAMEWORK_SIGNS.items() for text in texts if sign.search(text or ""))
        if votes:
            return votes.most_common(1)[0][0]
    return "native"


def _lacks_waits(timeline: Timeline, framework: Framework) -> bool:
    """PyTorch waits after it reads back, so a trace of it with such copies and no wait at all has left them out."""
    reads_back = framework == "torch" and len(timeline.operators) and (timeline.gpu_ops["direction"] == "to_host").any()
    return bool(reads_back and not (timeline.calls["kind"] == "sync").any())


def _usual_stacks(scope: Scope, rows: Rows) -> Rows:
    """For a step without stacks: where the same work, after the same work, was last launched from with them."""
    work, stacks = scope.work, np.full(len(scope.timeline.gpu_ops), NO_ROW)
    known = stack_of_ops(scope.timeline)[work.rows]
    for keys in (work.identity, hashed(work.identity) + np.roll(work.identity, 1)):
        of_ops = pd.Series(np.repeat(keys, np.diff(work.offsets)))
        found = of_ops.map(pd.Series(known)[known != NO_ROW].groupby(of_ops).last()).to_numpy()
        stacks[work.rows[~np.isnan(found)]] = found[~np.isnan(found)]
    return stacks[rows]


def _with_whole_wait(step: TypicalStep, step_us: float) -> Replay:
    """Where a loader sets the pace, the host would have waited for as long as recording it took."""
    replay, timeline = step.replay, step.scope.timeline
    if not replay.work.any() or (missing_us := step_us - replay.step_us()) <= 0:
        return replay
    longest = np.arange(len(replay.work)) == replay.work.argmax()
    stacks, times_us = step.stacks_in(step.before_calls(longest))
    waiting = Activity.LOADER | Activity.BLOCKED
    is_paced = times_us[of_stacks(timeline, stacks) & waiting == waiting].sum() > MOST * times_us.sum()
    return replace(replay, work=replay.work + missing_us * longest) if is_paced else replay


def typical_step(device: Device, scope: Scope, choice: Choice) -> TypicalStep:
    """Where no step repeats, all the work that can be judged is one."""
    timeline, step, step_us = scope.timeline, choice.step, choice.step_us
    ops = timeline.gpu_ops.take(step.rows if step else scope.work.rows)
    if not step and (judged := scope.covered.stretches.holds(ops["start_ns"].to_numpy())).any():
        ops = ops[judged]
    rows = ops["call"].to_numpy()
    launched = rows != NO_ROW
    ops = ops.assign(
        family=_families(ops).mask(ops["migration"] == 1, "migration"),
        row=ops.index,
        launched=launched,
        stack=stack_of_ops(timeline)[ops.index],
        operator=operator_of_ops(timeline)[ops.index],
    )
    if timeline.detailed is not None and (ops["stack"] == NO_ROW).all():
        ops = ops.assign(stack=_usual_stacks(scope, ops.index.to_numpy()))
    if has_calls := bool((not step or step.detailed) and launched.sum() > MOST * (ops["migration"] != 1).sum()):
        own = timeline.calls.take(rows[launched])
        window = int(own["start_ns"].min()), int(own["end_ns"].max())
        if step and step.host_start_ns is not None and step.host_end_ns is not None:
            window = min(step.host_start_ns, window[0]), max(step.host_end_ns, window[1])
        calls = _calls_of(scope, np.unique(rows[launched]), window)
        # Work with no recorded call goes with the call before it.
        ops = ops.assign(
            call=np.searchsorted(calls.index, rows[np.maximum.accumulate(np.arange(len(rows)) * launched)])
        )
        ops = ops.sort_values(["call", "start_ns"], kind="stable")
    else:
        ops = ops.sort_values("start_ns", kind="stable").assign(call=np.arange(len(ops)))
        window = int(ops["start_ns"].min()), int(ops["end_ns"].max())
        window = (min(step.start_ns, window[0]), step.end_ns) if step else window
        calls = implied_calls(ops, window[0]).assign(stack=ops["stack"].to_numpy(), operator=ops["operator"].to_numpy())
    ops, calls = ops.reset_index(drop=True), calls.reset_index(drop=True)
    ops["idle_us"] = idle_before(*interval_us(ops, window[0]))
    framework = _framework(timeline, ops)
    # JAX waits on a lock that another thread releases.
    hidden_waits = not has_calls or framework == "jax"
    replay = replay_of(scope, ops, calls, window, hidden_waits, timeline.overhead if has_calls else Overhead())
    recorded = TypicalStep(device, scope, ops, calls, window, has_calls, choice, framework, replay)
    if scope.unprofiled and step_us:
        replay = _with_whole_wait(recorded, step_us).fitted_to(
            step_us, replay_of(scope, ops, calls, window, hidden_waits, Overhead())
        )
    elif step_us:
        seen_us = max((Busy.between(*window) - scope.gpu.skipped).length / 1e3, replay.step_us())
        replay = replace(replay, unexplained_us=step_us - seen_us) if step_us > MISMATCH * seen_us else replay
    return replace(recorded, replay=replay)

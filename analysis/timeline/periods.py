"""Steps that the program did not mark: the calls of its optimiser, or the turns of a loop in its GPU work."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pandas as pd

from stallwise.analysis.intervals import Ints
from stallwise.analysis.timeline.activities import Activities, Activity
from stallwise.analysis.timeline.loops import LENGTH_CLASS_RATIO, LENGTH_TOLERANCE, Loop, loops_in
from stallwise.analysis.timeline.turns import Turns
from stallwise.analysis.timeline.work import Work

MOST = 0.5
NESTED_COVERAGE = 0.45  # three turns of an outer loop have two whole stretches between their anchors
FILLS_OUTER_LOOP = 0.8
MOST_LAYERS = 100
LEAST_TURNS = 3
FEW_TURNS = 10
KERNELS_OF_A_PASS = 3
AGREEMENT = 0.8
MOST_OPTIMIZERS = 6  # calls in a step, as a GAN's critic makes
MOST_PARTS = 16
MOST_IN_A_PART = 64
RECENT_STEPS = 64
WAIT_SHARE = 0.25  # a benchmark's occasional synchronisation costs less


def _of_whole_rounds(work: Work, ends: Ints) -> Ints:
    """Several optimisers take turns, and a step holds one round. Their grids differ, or the work before them."""
    grids = work.timeline.gpu_ops["grid"].to_numpy()[work.rows[work.offsets[ends[1:] - 1]]]
    sizes, sized = Turns.of(ends[:-1], ends[1:]).sums(work.kernel_ns > 0), pd.notna(grids).all()
    for calls in range(1, min(MOST_OPTIMIZERS, len(sizes) // 2) + 1):
        same_work = np.abs(sizes[calls:] - sizes[:-calls]) <= LENGTH_TOLERANCE * sizes[calls:]
        if (grids[calls:] == grids[:-calls] if sized else same_work).mean() >= AGREEMENT:
            return ends[(len(ends) - 1) % calls :: calls]
    return ends


def _only_step(activities: Activities) -> Turns | None:
    """A trace of one step, which begins with its batch. A whole run with one step is mostly start-up."""
    work = activities.work
    if not work.timeline.traces_operators or not activities.backward[work.backlog :].any():
        return None
    loads = activities.during(Activity.LOADER).starts
    begun = loads[loads < work.launch_ns[work.backlog]][-1:]
    turns = Turns.of(np.array([work.backlog]), np.array([len(work)]))
    return replace(turns, host_starts=begun) if len(begun) else turns


def optimizer_turns(activities: Activities) -> Turns | None:
    """From the end of one call of the optimiser to the end of the next."""
    work, own, backward = activities.work, np.flatnonzero(activities.optimizer), activities.backward
    own = own[own >= work.backlog]
    if not len(own):
        return None
    forward = work.computes & ~backward & ~activities.optimizer
    between = np.diff(np.cumsum(backward)[own]) > 0 if backward.any() else np.diff(own) > KERNELS_OF_A_PASS
    # The first call fills its state with a kernel that the backward pass uses too, but no forward pass lies between.
    between &= np.diff(np.cumsum(forward)[own]) > 0
    ends = own[np.append(between, True)] + 1
    if len(ends) < 2:
        return _only_step(activities)
    ends = _of_whole_rounds(work, ends)
    # A step that ends by reading its loss keeps that copy.
    while np.append(work.reads_back, False)[ends].mean() > MOST and np.diff(ends).min() > 1 and ends[-1] < len(work):
        ends = ends + 1
    # The first call also sets up the optimiser's state, so the first step is measured back from its backward pass.
    first, second = (np.flatnonzero(backward[start:stop]) for start, stop in pairwise((work.backlog, *ends[:2])))
    start = work.backlog + first[0] - second[0] if len(first) and len(second) else 2 * ends[0] - ends[1]
    cuts = (
        np.append(max(start, work.backlog), ends)
        if start - work.backlog >= (AGREEMENT - 1) * (ends[1] - ends[0])
        else ends
    )
    turns = Turns.of(cuts[:-1], cuts[1:])
    # An optimiser that runs in hooks of the backward pass is called for each layer.
    has_forward = np.median(turns.sums(forward)) > 0
    return turns if has_forward else None


class _Loops:
    """Those in some of a process's submissions. A loop's numbers count within them."""

    def __init__(self, activities: Activities, submissions: Ints) -> None:
        self.activities, self.work, self.submissions = activities, activities.work, submissions
        self.identity = self.work.identity[submissions]
        self.all = loops_in(self.identity)

    def _exchanges(self, loop: Loop) -> bool:
        """Each turn is a pass that gets its input from the host or gives it a result, as a batch or a token does."""
        turn = self.submissions[loop.turn]
        if loop.turns < LEAST_TURNS or not self.work.exchanges[turn].any() or self.activities.within_one_pass(turn):
            return False
        return len(self.work.kernels(turn)) >= KERNELS_OF_A_PASS

    def _is_step(self, inner: Loop, outer: Loop, levels: list[Loop]) -> bool:
        """A token within a call that generates many is a step. A layer within a token is not."""
        if self._exchanges(inner):
            return True
        turn, whole = self.submissions[inner.turn], self.submissions[inner.anchors[0] : inner.anchors[-1]]
        holds_most = inner.turns * self.work.kernel_ns[turn].sum() >= MOST * self.work.kernel_ns[whole].sum()
        if inner.covered < FILLS_OUTER_LOOP * inner.span or not holds_most:
            return False
        has_layers = any(1 < loop.length <= inner.length / 2 and loop.covered >= inner.covered / 2 for loop in levels)
        too_many_for_layers = outer.length > MOST_LAYERS * inner.length and LEAST_TURNS <= outer.turns < FEW_TURNS
        exchanges = self.work.exchanges[turn].any() and not self.activities.within_one_pass(turn)
        return bool(has_layers or too_many_for_layers or exchanges)

    def of_steps(self) -> Loop | None:
        """Of the loops that lie within each other around the widest one, the shortest whose turns are steps."""
        dense = [loop for loop in self.all if loop.covered >= MOST * loop.span]
        if not (widest := next(iter(dense), None) or next(filter(self._exchanges, self.all), None)):
            return None
        levels: list[Loop] = []
        for loop in self.all:  # those that cover most come first
            if loop.overlap(widest) < NESTED_COVERAGE * max(widest.span, loop.span):
                continue
            ratios = (max(loop.length / level.length, level.length / loop.length) for level in levels)
            is_new = all(ratio > LENGTH_CLASS_RATIO for ratio in ratios)
            if is_new and (loop.covered >= NESTED_COVERAGE * widest.covered or self._exchanges(loop)):
                levels.append(loop)
        *inner, outer = sorted(levels, key=lambda loop: loop.length)
        return next((loop for loop in inner if self._is_step(loop, outer, levels)), outer)

    def cuts(self, loop: Loop) -> Ints:
        """An anchor lies anywhere in its step. Where the repetition stops, a step has ended."""
        previous, last = loop.anchors[-2:]
        after = self.identity[last : last + (last - previous)]
        repeated = int(np.append(after == self.identity[previous : previous + len(after)], False).argmin())
        # Steps can differ in length, so the nearer end of a step is the surer one.
        if 2 * repeated < last - previous:
            cuts = np.append(loop.anchors[0] - (loop.anchors[1] - loop.anchors[0]), loop.anchors) + repeated
        else:
            cuts = np.append(loop.anchors - (last - previous - repeated), last + repeated)
        cuts = cuts[cuts >= 0]
        # The anchor can also occur between steps, and the scraps that it cuts off go to the next one.
        return np.asarray(cuts[np.append(True, np.diff(cuts) >= MOST * loop.length)])


def _frees(work: Work, turns: Turns) -> Ints:
    """Whether the host frees memory in each turn; never, unless it was recorded throughout."""
    calls, begun = work.timeline.calls, work.launch_ns[turns.firsts]
    if work.timeline.detailed is not None or not work.watched[turns.firsts].all():
        return np.zeros(len(begun), np.int64)
    freed = calls["start_ns"][(calls["kind"] == "free") & (calls["process"] == work.process)].to_numpy()
    return np.asarray(np.diff(np.searchsorted(freed, begun), append=len(freed)) > 0, np.int64)


def _by_detail(work: Work, turns: Turns) -> tuple[int, int] | None:
    details = turns.sums(work.detail) + _frees(work, turns)
    recorded = turns.sums(work.watched) == turns.lengths
    for parts in range(1, min(MOST_PARTS, len(details) // LEAST_TURNS) + 1):
        both = recorded[parts:] & recorded[:-parts] if recorded.any() else slice(None)
        same = (details[parts:] == details[:-parts])[both]
        if len(same) >= parts and same.mean() >= AGREEMENT:
            return (len(turns) % parts, parts) if parts > 1 else None
    return None


def _by_wait(work: Work, turns: Turns) -> tuple[int, int] | None:
    """Only for a kernel or two in a turn. After a whole pass, a wait in every nth turn makes a slow step."""
    times = np.diff(work.start_ns[turns.firsts])
    longest = MOST_PARTS if len(work.kernels(turns.sample)) < KERNELS_OF_A_PASS else 1
    for parts in range(2, min(longest, len(times) // LEAST_TURNS) + 1):
        recent = times[-parts * min(len(times) // parts, RECENT_STEPS) :].reshape(-1, parts)
        # A part waits in most steps, and the others in few, however noisy the host is.
        at_least, usually = np.percentile(recent, [25, 50], axis=0)
        waiting = int(at_least.argmax())
        others = np.median(np.delete(usually, waiting))
        if at_least[waiting] - others > WAIT_SHARE * parts * others:
            return (len(times) + waiting + 1) % parts, parts
    return None


def _joined(work: Work, turns: Turns) -> Turns:
    """Turns that run the same kernels are parts of one step if sizes, stacks, frees or long waits recur among them."""
    is_whole = turns.length > MOST_IN_A_PART or work.reads_back[turns.sample].any()
    if is_whole or not (found := _by_wait(work, turns) or _by_detail(work, turns)):
        return turns
    return turns.in_groups(*found)


def loop_turns(activities: Activities, submissions: Ints) -> Turns | None:
    """Of one loop in these submissions. A turn ends where they have a hole."""
    loops = _Loops(activities, submissions)
    if not (loop := loops.of_steps()) or len(cuts := loops.cuts(loop)) < 2:
        return None
    # Of a turn that spans a hole, the longest piece is kept.
    edges = np.union1d(cuts, np.flatnonzero(np.diff(submissions) > 1) + 1)
    edges = edges[(edges >= cuts[0]) & (edges <= cuts[-1])]
    turn, lengths = np.searchsorted(cuts, edges[:-1], "right") - 1, np.diff(edges)
    kept = np.flatnonzero((lengths > MOST * np.diff(cuts)[turn]) & (lengths >= MOST * loop.length))
    if not len(kept):
        return None
    turns = Turns.of(submissions[edges[kept]], submissions[edges[kept + 1] - 1] + 1)
    return _joined(activities.work, turns) if (turns.firsts[1:] == turns.stops[:-1]).all() else turns

"""Which of a process's loops have the program's steps as their turns, and are neither start-up nor layers."""

import numpy as np

from stallwise.analysis.intervals import Mask
from stallwise.analysis.timeline.activities import Activities, Activity
from stallwise.analysis.timeline.gpu_time import GpuTime
from stallwise.analysis.timeline.periods import (
    FEW_TURNS,
    KERNELS_OF_A_PASS,
    LEAST_TURNS,
    MOST,
)
from stallwise.analysis.timeline.turns import Turns, median_place
from stallwise.analysis.timeline.work import Work
from stallwise.analysis.timeline.work_kinds import KERNELS_OF_A_MODEL, SHORTEST_PASS, has_model_kernels

MOSTLY_IDLE = 0.1  # the GPU's share of the time of a loop that compiles
LEAST_TRIALS = 100
TUNER_EXTRA_KERNELS = (1, 2)
MINOR = 0.1  # of a later loop's time
LATER_WORK_SHARE = 0.25
DWARFS = 4  # times the GPU time of all that repeats


def _are_layers(activities: Activities, turns: Turns) -> bool:
    """One pass through a model repeats too, but it is all backward work, or the host never leaves the model."""
    work = activities.work
    turn = turns.sample[work.computes[turns.sample]]
    if (activities.seen(Activity.BACKWARD) | activities.optimizer)[turn].all() or activities.goes_through_layers(turns):
        return True
    return not work.exchanges[turns.sample].any() and activities.stays_in_one_pass(turns)


def _usual_ns(work: Work, turns: Turns) -> float:
    """The time that they would take without their slow turns."""
    done = np.append(work.start_ns[0], np.maximum.accumulate(work.end_ns))
    times = done[turns.stops] - done[turns.firsts]
    return len(turns) * float(times[median_place(times)])


def _prepares(activities: Activities, earlier: Turns, later: Turns) -> bool:
    """Whether a loop only initialises, makes inputs or autotunes for a later one."""
    work, turn = activities.work, earlier.sample
    if earlier.stops[-1] > later.firsts[len(later) // 2] or (activities.backward | activities.optimizer)[turn].any():
        return False
    old, new = work.kernels(turn), work.kernels(later.sample)
    # An autotuner runs a kernel many times, with little else than a fill that clears the cache.
    tunes = earlier.lengths.sum() >= LEAST_TRIALS and new & old and len(old - new) in TUNER_EXTRA_KERNELS
    if tunes and len(old) < KERNELS_OF_A_MODEL and not work.exchanges[turn].any():
        return True
    is_pass = len(new) > KERNELS_OF_A_PASS and has_model_kernels(work, later.sample)
    is_model = is_pass or len(new) >= KERNELS_OF_A_MODEL or activities.backward[later.sample].any()
    if is_model and len(old) <= KERNELS_OF_A_PASS and not has_model_kernels(work, turn):
        return True
    own_ns, usual_ns = earlier.sums(work.kernel_ns).sum(), _usual_ns(work, earlier)
    little_work = own_ns < max(later.sums(work.kernel_ns).sum(), MOSTLY_IDLE * usual_ns)
    is_brief = little_work and len(earlier) < min(FEW_TURNS, len(later))
    return bool(is_brief or usual_ns < MINOR * _usual_ns(work, later))


def _is_part_of_a_pass(work: Work, turns: Turns, once: Mask) -> bool:
    """Whether the real work follows it, and runs once: as after making inputs, or the first layers of a single pass."""
    if work.exchanges[turns.sample].any() and len(turns) > LEAST_TURNS:
        return False
    later, own_ns = once[turns.stops[-1] :], turns.sums(work.kernel_ns).sum()
    goes_on = work.computes[turns.stops[-1] :].sum() >= MOST * turns.length
    if len(turns) <= LEAST_TURNS and goes_on and own_ns < MOST * work.kernel_ns.sum():
        return True
    if len(turns) < FEW_TURNS and turns.length < LEAST_TURNS and later.any():
        return True
    return bool(work.kernel_ns[turns.stops[-1] :][later].sum() > LATER_WORK_SHARE * own_ns)


def _is_a_phase(activities: Activities, turns: Turns, main: Turns) -> bool:
    """Whether a lesser loop has steps of its own, and is not a few alike pieces of work."""
    work, turn = activities.work, turns.sample
    is_pass = turns.length >= SHORTEST_PASS * main.length and has_model_kernels(work, turn)
    if len(turns) < (LEAST_TURNS if is_pass or work.exchanges[turn].any() else FEW_TURNS):
        return False
    return not _are_layers(activities, turns)


def without_start_up(gpu: GpuTime, loops: list[Turns], free: Mask) -> list[Turns]:
    """Without the loops of start-up. None at all where the work that runs once is the program's real work."""
    work, activities = gpu.work, gpu.activities
    once = free & work.computes & ~activities.setting_up
    for turns in loops:
        once[turns.submissions] = False
    sets_up = [not each.marked_by and activities.sets_up(each) for each in loops]
    loops = [each for each, skip in zip(loops, sets_up, strict=True) if not skip] or (loops if not once.any() else [])
    loops = [each for each in loops if work.computes[each.sample].any() or not work.computes.any()]
    if len(gpu.waiting) >= LEAST_TURNS:  # what a server does before its first request is warm-up
        loops = [each for each in loops if work.start_ns[each.firsts[-1]] > gpu.waiting.starts[0]] or loops
    real = [each for each in loops if each.marked_by or not any(_prepares(activities, each, other) for other in loops)]
    if not real:
        return real
    if marked := next((each for each in real if each.marked_by), None):
        return [each for each in real if each is marked or _is_a_phase(activities, each, marked)]
    first = max(real, key=lambda each: _usual_ns(work, each))
    if _are_layers(activities, first):
        return []
    real = [each for each in real if each is first or _is_a_phase(activities, each, first)]
    if any(_are_layers(activities, each) and activities.backward[each.sample].any() for each in loops):
        return [each for each in real if each is first and activities.holds_backward[each.sample].any()]
    tuned = any(each.lengths.sum() > FEW_TURNS * first.lengths.sum() for each in loops if each not in real)
    if not tuned and _is_part_of_a_pass(work, first, once):
        return []
    once_ns, repeated_ns = work.kernel_ns[once].sum(), sum(each.sums(work.kernel_ns).sum() for each in real)
    is_dwarfed = once_ns > DWARFS * repeated_ns and once_ns > sum(_usual_ns(work, each) for each in real)
    return [] if is_dwarfed and not tuned else real

"""What a timeline cannot tell about a program, and what would."""

from stallwise.analysis.timeline.findings.step import TypicalStep
from stallwise.analysis.timeline.periods import MOST_IN_A_PART, MOST_LAYERS
from stallwise.analysis.timeline.wall_time import NEARLY_ALWAYS_BUSY, shares
from stallwise.schemas.units import format_duration

MUCH_UNEXPLAINED = 0.25  # of a step
NO_SOUND_PART = "GPU work is missing from the recording, and would look like idle time, so the program is not judged."


def _may_be_layers(step: TypicalStep) -> bool:
    """A few turns with no stacks, which exchange nothing with the host, and are followed by other computing."""
    scope, steps = step.scope, step.scope.steps
    if not steps or scope.marked_by or len(steps) > MOST_LAYERS or (step.ops["stack"] >= 0).any():
        return False
    return not step.of_family("download").any() and bool(scope.work.computes[steps.turns.stops[-1] :].any())


def _may_be_a_part(step: TypicalStep) -> bool:
    """A short inferred step that neither stacks nor a wait set apart. A loop of one launch is taken as it is."""
    if not step.repeats or step.scope.marked_by or not 1 < len(step.ops) <= MOST_IN_A_PART:
        return False
    waits = step.of_family("download").any() or step.calls_of_kind("sync").any()
    return not waits and not (step.ops["stack"] >= 0).any()


def _about_idle_time(step: TypicalStep) -> str | None:
    scope, gpu = step.scope, step.scope.gpu
    if (idle := shares(scope)["host"]) <= 1 - NEARLY_ALWAYS_BUSY:
        return None
    besides = "Besides the waits for other ranks, the" if gpu.for_peers.length else "The"
    said = f"{besides} GPU is idle for {idle:.0%} of the time"
    if gpu.may_be_waiting:
        return (
            f"{said}, in uneven gaps of which nothing was recorded. The host may be waiting for requests, or preparing "
            "data. Record Python stacks, or pass a server as `command` and its client as `load`."
        )
    if 2 * (gpu.started_late & scope.covered.stretches).length > idle * scope.covered.wall_ns:
        return (
            f"{said}, mostly while the host waits for work that was launched and has not begun. The capture does not "
            "show why: look for another process on this GPU, or for work that the profiler does not record."
        )
    return f"{said}, and no cause of that could be named. call_sites shows where it waits."


def not_assessed(step: TypicalStep, idle_explained: bool, own_run: bool) -> list[str]:
    """`step` is the usual one."""
    scope, notes = step.scope, []
    if (not idle_explained or scope.gpu.may_be_waiting) and (note := _about_idle_time(step)):
        notes.append(note)
    if not step.has_calls:
        remedy = "" if own_run else " Run analyze_timeline with `command` to record them."
        notes.append(
            f"Host calls were not recorded, so waits and allocations cannot be told from other host time.{remedy}"
        )
    elif (step.ops["stack"] < 0).all() and step.framework != "native":
        remedy = "" if own_run else " On NVIDIA, analyze_timeline with `command` records them."
        notes.append(f"There are no Python stacks, so no call is named.{remedy}")
    if step.has_calls and not scope.unprofiled:
        notes.append("Every step ran under the profiler, so gains on the host rest on an estimate of its cost.")
    if step.lacks_waits:
        notes.append("The trace holds none of the host's waits, so they cannot be told from its work. Trace it again.")
    if _may_be_layers(step):
        notes.append(
            "Steps were inferred from repeating kernels, and could be the layers of a single pass. "
            "Record several steps, or mark them, to be sure."
        )
    elif _may_be_a_part(step):
        notes.append(
            f"The step was inferred as the shortest stretch that repeats, {len(step.ops)} GPU operations. If yours "
            "holds several of these, put an NVTX or ROCTx range around it."
        )
    if not step.repeats:
        notes.append("Too few steps repeat, so what happens only a few times is taken for start-up, and is no finding.")
    if (unexplained := step.replay.unexplained_us) > MUCH_UNEXPLAINED * step.replay.step_us():
        notes.append(f"{format_duration(unexplained)} of a step is in no record of the step that was examined.")
    if (step.ops["kind"] == "graph").any():
        notes.append("The kernels inside graph replays were not recorded, so they are not judged.")
    return notes

"""What the host is doing in each long stretch between two calls."""

import re
from functools import partial

import numpy as np
from numpy.typing import NDArray

from stallwise.analysis.caching import once_each
from stallwise.analysis.findings.calibration import threshold
from stallwise.analysis.intervals import NEVER, Busy
from stallwise.analysis.operators.roofs import MATRIX_FAMILIES
from stallwise.analysis.ownership import Owner, file_owner
from stallwise.analysis.timeline.activities import Activity, of_stacks
from stallwise.analysis.timeline.findings.replay import Mask
from stallwise.analysis.timeline.findings.step import TypicalStep
from stallwise.analysis.timeline.frames import with_program_frame
from stallwise.analysis.timeline.work import busy_of, looked_up, of_process
from stallwise.schemas.timeline import NO_ROW, StackFrame, Timeline

OWN = "own"  # the program's, with no sign of what
DISPATCH = "dispatch"  # the framework's way to a launch, which is launch_overhead's
SET_UP = "set_up"  # a library's, for a kernel or a shape that it has not met before
LOADING = ("no_workers", "few_workers", "new_workers", "loading")

# The other kinds are cases of host_work. The first that matches a frame, an operator or a range counts.
_SIGNS = {
    "recompile": re.compile(r"convert_frame\.py _?compile|dynamo_timed|backend_compile|(trace_to|lower)_jaxpr"),
    "new_workers": re.compile(r"torch/utils/data/dataloader\.py (_get_iterator|_shutdown_workers)$"),
    "few_workers": re.compile(r"torch/utils/data/dataloader\.py _get_data$|_MultiProcessingDataLoaderIter"),
    "no_workers": re.compile(r"torch/utils/data/_utils/(fetch|pin_memory)\.py |_SingleProcessDataLoaderIter"),
    "read_back": re.compile(r"jax/.*array\.py _value$"),
}
_ACTIVITIES = {"compile": Activity.COMPILING, "loading": Activity.LOADER, "saving": Activity.SAVING}
_PROGRESS_BAR = re.compile(r"(^|/)(tqdm|rich)/.* (update|refresh|set_postfix)$|/callbacks/progress/")
_FRAMEWORK = re.compile(r"(^|/)(torch|jax|cupy)/")
_OPERATOR = re.compile(r"^(aten::|autograd::engine::|Optimizer\.)")
_LOOP = re.compile(r"(^|/)(transformers/(trainer|generation/)|lightning/pytorch/|pytorch_lightning/|vllm/|sglang/)")


def beneath_user(timeline: Timeline, stack: int) -> tuple[StackFrame, ...]:
    """The frames inside the innermost one of the user's."""
    frames = timeline.stacks[stack]
    owners = [file_owner(frame.file, not timeline.exact_lines) for frame in frames]
    return frames[: owners.index(Owner.USER)] if Owner.USER in owners else frames


def _kind_of(timeline: Timeline, stack: int, activities: int) -> str:
    frames = timeline.stacks[stack]
    texts, beneath = [f"{frame.file} {frame.function}" for frame in frames], beneath_user(timeline, stack)
    signs = {
        **{kind: any(map(sign.search, texts)) for kind, sign in _SIGNS.items()},
        **{kind: activities & activity for kind, activity in _ACTIVITIES.items()},
        "progress": any(map(_PROGRESS_BAR.search, texts)),
        "producer": activities & Activity.BLOCKED and not activities & (Activity.OWN_TASK | Activity.BACKWARD),
        "library": any(_LOOP.search(frame.file or "") for frame in beneath),
        DISPATCH: any(_FRAMEWORK.search(frame.file or "") for frame in beneath),
    }
    return next((kind for kind, shown in signs.items() if shown), OWN)


def _sampled(step: TypicalStep) -> dict[str, Busy]:
    """When the stacks in the long stretches show each kind."""
    timeline, spans = step.scope.timeline, step.spans
    spans = spans[step.stacks_in(step.before_calls(step.replay.work > 0))[1] > 0]
    stacks = spans["stack"].unique()
    of_each = map(partial(_kind_of, timeline), stacks.tolist(), of_stacks(timeline, stacks).tolist())
    kinds = spans["stack"].map(dict(zip(stacks, of_each, strict=True)))
    # A framework's code need not be Python's. The host is then seen at a line that launches.
    launching = spans["stack"].isin(step.ops["stack"][step.ops["kind"] != "copy"]) & timeline.exact_lines
    kinds = kinds.mask(launching & (kinds == OWN), DISPATCH)
    if step.choice.is_slow:  # a backward pass that is slow only in some steps has met a new shape
        in_backward = of_stacks(timeline, spans["stack"].to_numpy()) & Activity.BACKWARD > 0
        kinds = kinds.mask(in_backward & (kinds == DISPATCH), SET_UP)
    # A stack that was sampled as it changed lacks its outer frames.
    kinds = kinds[(kinds != DISPATCH) | with_program_frame(timeline, spans["stack"].to_numpy())]
    return {str(kind): busy_of(own) for kind, own in spans.groupby(kinds)}


def _after_set_up(step: TypicalStep) -> Mask:
    """The calls that launch a kernel for the run's first time, or end a long time inside a product's operator."""
    timeline, replay = step.scope.timeline, step.replay
    firsts = of_process(timeline.gpu_ops, step.scope.process)["name"].drop_duplicates().index
    is_first = step.ops["row"].isin(firsts) & (step.ops["kind"] == "kernel") & timeline.exact_lines
    began_ns = looked_up(timeline.operators["start_ns"].to_numpy(), step.work["operator"].to_numpy())
    inside_us = (step.calls["start_ns"].to_numpy()[replay.call] - began_ns) / 1e3
    multiplies = step.work["family"].isin(MATRIX_FAMILIES).to_numpy() & (began_ns != NO_ROW)
    inside = multiplies & (inside_us > threshold.MOST * replay.work[replay.call])
    return replay.calls_of(is_first.to_numpy() | inside)


@once_each
def kinds_of_work(step: TypicalStep) -> NDArray[np.str_]:
    """For each call, the kind that holds most of the stretch before it."""
    replay = step.replay
    if not replay.work.any():
        return np.full(len(replay.work), OWN)
    sampled = _sampled(step)
    shown = {kind: step.labelled(sign) | sampled.pop(kind, NEVER) for kind, sign in _SIGNS.items()}
    shown |= {
        kind: step.scope.gpu.activities.during(each) | sampled.pop(kind, NEVER) for kind, each in _ACTIVITIES.items()
    }
    shown |= sampled if len(step.spans) else {DISPATCH: step.labelled(_OPERATOR), OWN: Busy.between(*step.window_ns)}
    times, taken = {OWN: np.zeros(len(replay.work))}, NEVER
    for kind, stretches in shown.items():
        times[kind], taken = step.time_before(stretches - taken), taken | stretches
    found = np.array(list(times))[np.argmax(list(times.values()), axis=0)]
    # Work on the CPU can have the same frames, but it takes longer, or leads to a copy and not to a launch.
    launches = ~replay.calls_of(step.of_family("upload")) | (step.framework == "jax")
    is_brief = launches & (replay.work < threshold.LONGEST_DISPATCH_US) & np.isin(found, (DISPATCH, SET_UP, "library"))
    return np.select([is_brief, found != DISPATCH, _after_set_up(step)], [DISPATCH, found, SET_UP], OWN)

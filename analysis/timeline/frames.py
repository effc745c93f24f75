"""Which Python stack GPU work came from, and which frame of a stack is the user's."""

import re
from collections.abc import Callable

import numpy as np

from stallwise.analysis.caching import once_each
from stallwise.analysis.intervals import Ints, Mask
from stallwise.analysis.ownership import Owner, file_owner
from stallwise.analysis.timeline.nesting import passes_of
from stallwise.analysis.timeline.work import looked_up
from stallwise.schemas.timeline import NO_ROW, StackFrame, Timeline
from stallwise.schemas.units import clip, shorten

MAX_FUNCTION_CHARACTERS = 100
Weights = dict[int, float]  # by stack
_UNNAMED = re.compile(r"<(lambda|\w+comp|genexpr)>")
_HOOKS = {"__torch_function__", "__torch_dispatch__"}  # every operator on a tensor subclass passes through these
_BACKWARD_CALLS = {"backward", "_engine_run_backward", "grad"}


def user_frame(timeline: Timeline, stack: int) -> StackFrame | None:
    """The innermost frame in the user's own code; where there is none, in a library, and failing that a framework."""
    frames = [frame for frame in timeline.stacks[stack] if frame.function not in _HOOKS] if stack != NO_ROW else []
    owners = [file_owner(frame.file, not timeline.exact_lines) for frame in frames]
    if (nearest := min(owners, default=Owner.GENERATED)) == Owner.GENERATED:
        return None
    own = [frame for frame, owner in zip(frames, owners, strict=True) if owner == nearest]
    named = next((frame for frame in own if not _UNNAMED.fullmatch(frame.function)), own[0])
    return own[0]._replace(function=named.function) if timeline.exact_lines else named


def library_frame(timeline: Timeline, stack: int) -> StackFrame | None:
    """The innermost frame of a library that the user's frame called, such as a line of a model in transformers."""
    frames = timeline.stacks[stack] if stack != NO_ROW else ()
    owners = [file_owner(frame.file, not timeline.exact_lines) for frame in frames]
    inside = owners[: owners.index(Owner.USER)] if Owner.USER in owners else []
    called = (frame for frame, owner in zip(frames, inside, strict=False) if owner == Owner.LIBRARY)
    found = next((frame for frame in called if frame.function not in _HOOKS and frame.file != "<string>"), None)
    return found._replace(line=None) if found and not timeline.exact_lines else found


def library_line(frame: StackFrame) -> str:
    """From the package's name on, as in `peft/tuners/lora/layer.py:1102 (forward)`."""
    file = shorten(re.sub(r".*(site|dist)-packages/", "", frame.file or ""), MAX_FUNCTION_CHARACTERS)
    return f"{file}{f':{frame.line}' if frame.line else ''} ({clip(frame.function, MAX_FUNCTION_CHARACTERS)})"


def heaviest(
    weights: Weights, frame_of: Callable[[int], StackFrame | None]
) -> tuple[StackFrame | None, float, Weights]:
    """The heaviest line of the heaviest function, that function's share of the weight, and that line's stacks."""
    frames = {stack: frame for stack, weight in weights.items() if weight > 0 and (frame := frame_of(stack))}
    lines: dict[StackFrame, float] = {}
    functions: dict[tuple[str | None, str], float] = {}
    for stack, frame in frames.items():
        lines[frame] = lines.get(frame, 0.0) + weights[stack]
        functions[frame.file, frame.function] = functions.get((frame.file, frame.function), 0.0) + weights[stack]
    if not functions:
        return None, 1.0, {}
    function = max(functions, key=functions.__getitem__)
    line = max((each for each in lines if (each.file, each.function) == function), key=lines.__getitem__)
    own = {stack: weights[stack] for stack, frame in frames.items() if frame == line}
    return line, functions[function] / sum(weights.values()), own


def _waiting_in_backward(timeline: Timeline, calls: Ints) -> Ints:
    """For each call, the stack of a thread of its process that was in backward() at the time."""
    waits = [any(frame.function in _BACKWARD_CALLS for frame in stack[:3]) for stack in timeline.stacks]
    spans = timeline.host_spans[np.array([*waits, False])[timeline.host_spans["stack"].to_numpy()]]
    times, processes = (timeline.calls[name].to_numpy()[calls] for name in ("start_ns", "process"))
    stacks = np.full(len(calls), NO_ROW)
    for process, own in spans.groupby("process"):
        at = np.searchsorted(own["start_ns"].to_numpy(), times, "right") - 1
        inside = (processes == process) & (at >= 0) & (times <= own["end_ns"].to_numpy()[at])
        stacks[inside] = own["stack"].to_numpy()[at[inside]]
    return stacks


@once_each
def stack_of_calls(timeline: Timeline) -> Ints:
    """A stack for each call. A backward one gets its forward operator's if known, else that of backward()."""
    operator = timeline.calls["operator"].to_numpy()
    stacks = timeline.calls["stack"].to_numpy()
    stacks = np.where(stacks == NO_ROW, looked_up(timeline.operators["stack"].to_numpy(), operator), stacks)
    source = looked_up(passes_of(timeline).source, operator)
    is_own = (source == operator) | timeline.calls["module"].notna().to_numpy()
    forward = looked_up(timeline.operators["stack"].to_numpy(), np.where(is_own, NO_ROW, source))
    stacks = np.where(forward == NO_ROW, stacks, forward)
    if len(lost := np.flatnonzero(~with_program_frame(timeline, stacks))) and len(timeline.host_spans):
        waiting = _waiting_in_backward(timeline, lost)
        stacks[lost] = np.where(waiting == NO_ROW, stacks[lost], waiting)
    return stacks


def _has_program_frame(timeline: Timeline, stack: int) -> bool:
    """Whether it reaches out of the framework. A backward thread's does not, nor one sampled as it changed."""
    return stack != NO_ROW and any(
        file_owner(frame.file, not timeline.exact_lines) <= Owner.LIBRARY for frame in timeline.stacks[stack]
    )


def with_program_frame(timeline: Timeline, stacks: Ints) -> Mask:
    return np.isin(stacks, [stack for stack in np.unique(stacks).tolist() if _has_program_frame(timeline, stack)])


def is_in_backward(timeline: Timeline, stack: int) -> bool:
    """Whether it is inside PyTorch's backward(). A user's own function of that name does not count."""
    return stack != NO_ROW and any(
        frame.function in _BACKWARD_CALLS and file_owner(frame.file, not timeline.exact_lines) == Owner.FRAMEWORK
        for frame in timeline.stacks[stack]
        if "torch" in (frame.file or "")
    )


def stack_of_ops(timeline: Timeline) -> Ints:
    """A stack for each GPU operation: its call's, for a graph's replay the captured call's, or NO_ROW."""
    stacks, ops = stack_of_calls(timeline), timeline.gpu_ops
    captured = looked_up(stacks, ops["origin"].to_numpy())
    return np.where(captured == NO_ROW, looked_up(stacks, ops["call"].to_numpy()), captured)

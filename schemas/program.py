"""Replies about where a whole program's wall time goes."""

from typing import Literal

from stallwise.schemas.reply import Row, omit_if_empty

Bound = Literal["host", "transfer", "communication", "gpu"]
PhaseKind = Literal["steps", "once", "waiting"]
OperatorFamily = Literal[
    "product", "convolution", "attention", "normalization", "elementwise", "reduction", "layout", "indexing",
    "optimizer", "communication", "other",
]  # fmt: skip


class WallTime(Row):
    """Shares of the wall time, which add up to 100."""

    host_pct: float
    """The GPU is idle."""
    transfer_pct: float
    """It only copies."""
    communication_pct: float
    """It only runs collectives, or is idle while the host waits for a peer."""
    gpu_pct: float
    """It computes, whatever else overlaps."""


class DeviceTime(Row):
    device: int
    """The GPU's number, as its process counts."""
    rank: int | None = omit_if_empty()
    """The rank that used it."""
    span_us: float
    """From the start of its first work in scope to the end of its last."""
    busy_us: float
    """The time in which it had any work."""


class CallSite(Row):
    """A call in the user's code, with what it caused over all steps in scope."""

    file: str | None = None
    """The source file. Null where the capture has no stacks."""
    line_number: int | None = None
    """The line of the call. Null where the capture gives only the function."""
    function: str | None = None
    """The bare name of the innermost function in the user's code."""
    library_line: str | None = omit_if_empty()
    """Where that line runs a library's model or loop, as `trainer.train()` does: the library's line beneath it."""
    module: str | None = omit_if_empty()
    """The path or the class of the PyTorch module that holds nearly all of the row's time."""
    covers: Literal["line", "function", "part", "operator"]
    """Whose time this is: one line's, all of a function's own, the part of either in this `library_line` and
    `module`, or without a stack one operator's or kernel's."""
    operator: str | None = None
    """The framework's operator, or else the kernel or copy, that holds over half of the row's time, if one does."""
    operator_pct: int | None = omit_if_empty()
    """Its share of a line's or a function's GPU and idle time."""
    other_operators_pct: dict[str, int] | None = omit_if_empty()
    """The shares of the next largest few, by name."""
    gpu_us: float
    """GPU time of the work that it launched."""
    backward_us: float | None = omit_if_empty()
    """The part of that which is backward work: charged to its forward call where known, else to backward()."""
    idle_us: float
    """Time for which the GPU waited while the host was in it; without a stack, also just before it."""
    launches: int
    """Kernels that it launched."""


class FamilyTime(Row):
    family: OperatorFamily
    """The kind of work. Backward work has its forward work's."""
    gpu_us: float
    """GPU time, over all steps in scope."""
    flops: int | None
    """Operations, by formulas for the operators' shapes. Null without a formula."""
    bytes: int | None
    """Bytes that the operators must read and write."""
    roofline_pct: float | None
    """The least time at the roof, as a share of the time taken."""
    no_formula_pct: int | None = omit_if_empty()
    """The share of its time that the counts leave out."""


class OperatorTime(Row):
    """An operator with its shapes."""

    operator: str
    """Its name. Compiled code, and work without an operator, has its kernel's."""
    family: OperatorFamily
    """The kind of work."""
    shapes: list[list[int | None]] | None
    """Of its first four tensors. A size is null if it changes from step to step."""
    dtype: str | None
    """The type of its operands."""
    calls: int
    """How often it ran, over all steps in scope."""
    gpu_us: float
    """The GPU time of all those calls."""
    flops: int | None
    """Their operations. Null without a formula."""
    bytes: int | None
    """The bytes that they must read and write."""
    roofline_pct: float | None
    """Their least time at the roof, as a share of their time."""
    lost_us: float | None
    """Its time less its least time at the roof."""
    file: str | None
    """The file of the user's call that holds most of its time."""
    line_number: int | None
    """The line of that call."""
    function: str | None = omit_if_empty()
    """Its function, where the capture has no lines."""
    library_line: str | None = omit_if_empty()
    """The library's line beneath that call, if there is one."""
    module: str | None = omit_if_empty()
    """The path or the class of the module that holds nearly all of its time."""


class ModuleTime(Row):
    """A module's own time, without that of the modules that it calls."""

    module: str
    """Its path, with `*` for the numbers of repeated layers; or in brackets, work outside the modules."""
    kind: str | None = omit_if_empty()
    """Its class, unless the path ends in that."""
    calls: int | None
    """Its forward calls, as inferred from its own launches."""
    forward_us: float
    """GPU time outside the backward pass."""
    backward_us: float
    """GPU time in the backward pass, with any recomputation."""
    idle_us: float
    """Time for which the GPU waited while the host was in it."""
    roofline_pct: float | None = omit_if_empty()
    """Its operators' least time at the roof, as a share of their time."""

    @property
    def total_us(self) -> float:
        return self.forward_us + self.backward_us + self.idle_us


class Arithmetic(Row):
    flops_pct: float | None = None
    """With a timeline: the program's operations, as a share of what the dense peaks allow in the wall time (MFU)."""
    flops_basis: str | None = omit_if_empty()
    """What `flops_pct` counts."""
    no_formula_pct: float | None = omit_if_empty()
    """The share of the GPU time whose operations and bytes are not known."""


class PhaseTime(Row):
    """Alike stretches of a recording."""

    name: str
    """Such as start-up, warm-up, training, evaluation, prefill, decode, checkpoint or waiting."""
    kind: PhaseKind
    """`steps` repeat, `once` does not, and `waiting` is for a request or a user."""
    steps: int | None = None
    """How many steps it has."""
    step_us: float | None = None
    """The wall time of the median one."""
    wall_us: float
    """Its wall time."""
    share_pct: float
    """That, as a share of the recording. The shares add up to 100."""
    bound: Bound | None = None
    """What most of its time goes to. Null for waiting, and for what the profiler took or lost."""
    gpu_busy_pct: float | None = None
    """The share of its time in which the GPU had any work."""
    function: str | None = omit_if_empty()
    """For a phase that does not repeat: the user's function in which the host spent most of it, if there is one."""


class ProgramTime(Row):
    wall_us: float | None = None
    """The time in scope: all steps with the host's time in them, or else from the first GPU work to the last."""
    wall_time: WallTime | None = None
    """What that time goes to."""
    bound: Bound | None = None
    """The largest of those shares; null with only a single launch to go by, or if the recording lacks GPU work."""
    gpu_busy_pct: float | None = None
    """The share of the wall time in which the GPU had any work; with several in one process, their mean."""
    steps: int | None = None
    """Repeating steps in scope; 0 if nothing repeats."""
    step_us: float | None = None
    """The wall time of the median step."""
    mean_step_us: float | None = None
    """The same of the mean step, with the slow ones in it. Shares and gains go by this."""
    phase: str | None = omit_if_empty()
    """The name of the row of `phases` that the answer is about."""
    phases: list[PhaseTime] = []
    """All of the recording's time, in the order in which the phases begin."""
    rank: int | None = omit_if_empty()
    """In a job, the rank that the answer is about: the one that sets the pace, if any does."""
    others_wait_pct: float | None = omit_if_empty()
    """The share of the time for which the other ranks wait for it, if they clearly do."""
    waits_for_rank: int | None = omit_if_empty()
    """The rank that sets the pace, if `ranks` leaves it out."""
    devices: list[DeviceTime] = []
    """Each GPU's time."""

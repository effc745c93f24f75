"""The reply of try_fixes."""

from typing import Literal

from stallwise.schemas.benchmark import BenchmarkVerdict, TimedBy
from stallwise.schemas.reply import Reply, Row, omit_if_empty

SwitchName = Literal[
    "tf32", "bf16", "channels_last", "compile", "graphs", "fused_optimizer", "cudnn_benchmark", "workers",
    "inference_mode", "static_cache",
]  # fmt: skip


class FixResult(Row):
    switch: str
    """Its name. Those of a combination are joined by `+`."""
    verdict: BenchmarkVerdict
    """As benchmark's. A switch that you asked for and that changes nothing here is `same`, and is not run."""
    reason: str | None = None
    """What differs, the first error, or why there is no verdict, no check or no run."""
    checked: bool = False
    """Whether its first step's outputs, loss and gradients were compared with the baseline's."""
    step_us: float | None = None
    """Its mean step. Null if it is wrong or failed."""
    speedup: float | None = None
    """The baseline's time over its own, in turns that they took one after the other."""
    speedup_range: list[float] | None = None
    """The interval in which that gain lies."""
    error: float | None = None
    """The largest distance of a checked tensor from the baseline's, as a share of its size."""
    setup_s: float | None = None
    """The extra time before its first steady step, such as compiling."""
    peak_bytes: int | None = None
    """The most GPU memory that its tensors held in a steady step."""
    changes_precision: bool
    """Whether it computes with fewer digits."""
    edit: str | None = None
    """The change that makes it permanent, after its file and line. A combination has a line for each switch."""


class FixesReply(Reply):
    whole_lists = ("results", "combinations", "speedup_range", "best", "not_tried")

    baseline_us: float | None = None
    """The unchanged program's mean step."""
    baseline_peak_bytes: int | None = omit_if_empty()
    """The most GPU memory that its tensors held in a steady step."""
    best: list[str] | None = None
    """The fastest set of switches that is `faster`."""
    best_speedup: float | None = None
    """Its measured gain."""
    results: list[FixResult] = []
    """One for each switch, the fastest first."""
    combinations: list[FixResult] = []
    """The winners together, the fastest first."""
    not_tried: dict[str, str] = {}
    """By switch: why it was not run."""
    timed_by: TimedBy | None = None
    """A `step` on the GPU's clock or on the `host`'s, or a whole `run`."""
    method: str | None = None
    """What a step is, and how the times were taken."""
    gpu: str | None = omit_if_empty()
    """The GPU's name."""

"""What the benchmark tool is asked, what its runs measure, and its reply."""

import re
from typing import Literal, NamedTuple

from pydantic import BaseModel

from stallwise.schemas.reply import Reply, Row, omit_if_empty

BenchmarkVerdict = Literal["faster", "slower", "same", "undecided", "wrong", "failed"]
TimedBy = Literal["gpu", "host", "step", "run"]

_FUNCTION = re.compile(r"(?P<file>.+\.py):(?P<name>[^\W\d]\w*)", re.S)


class PythonEntry(NamedTuple):
    file: str
    name: str | None  # None for a KernelBench file


def python_entry(word: str) -> PythonEntry | None:
    """`file.py:name` is a function, and `file.py` a KernelBench file."""
    if function := _FUNCTION.fullmatch(word):
        return PythonEntry(function["file"], function["name"])
    return PythonEntry(word, None) if word.endswith(".py") else None


class Tolerance(BaseModel):
    """None follows the data type and the output's own scale."""

    rtol: float | None = None
    atol: float | None = None


class RunNoise(BaseModel):
    """Of commands, as log ratios."""

    offset: float  # by which two processes of the same code may differ
    error: float = 0.0  # the standard error of one round's ratio, from its steps


class Trial(BaseModel):
    """What was measured of one candidate."""

    failure: Literal["wrong", "failed"] | None = None
    reason: str | None = None  # for a failure: enough to mend the candidate
    checked: bool = False
    unchecked: str | None = None  # why a comparison that it passed proves too little, with a remedy
    max_error: float | None = None
    # One of each for every round. The two of a round ran one after the other, in alternating order.
    times_us: list[float] = []
    baseline_times_us: list[float] = []
    noise: RunNoise | None = None
    launches: int | None = None  # in one call or step
    kernels: list[str] = []  # full names, the most time first
    doubt: str | None = None  # why its times support no verdict, such as another process on the GPU
    timed_by: TimedBy | None = None  # where it was timed in another way than the others


class Trials(BaseModel):
    timed_by: TimedBy
    method: str  # one sentence on how the times were taken
    gpu: str | None = None
    baseline_times_us: list[float]
    baseline_launches: int | None = None
    baseline_kernels: list[str] = []
    candidates: list[Trial]  # in the order given
    notes: list[str] = []


class CandidateResult(Row):
    candidate: str
    """The entry, as it was given."""
    verdict: BenchmarkVerdict
    """`undecided` means too noisy to tell; `failed`, that it raised, crashed or hung."""
    reason: str | None = None
    """Where the output differs, the first error, or why there is no verdict or no check."""
    checked: bool
    """Whether its output was compared with the baseline's, closely enough to show a small error."""
    time_us: float | None = None
    """Its median time. Null if it is wrong or failed."""
    speedup: float | None = None
    """The baseline's time over its own."""
    speedup_range: list[float] | None = None
    """The confidence interval of that gain, at the reply's `confidence_pct`."""
    launches: int | None = None
    """Kernels that one call or step launches."""
    max_error: float | None = None
    """The largest absolute difference from the baseline's output."""
    kernels: list[str] | None = omit_if_empty()
    """The kernels that hold most of its time."""
    timed_by: TimedBy | None = omit_if_empty()
    """How it and the baseline were timed, where that is not the reply's `timed_by`."""


class BenchmarkReply(Reply):
    whole_lists = ("results", "speedup_range")

    baseline_us: float | None = None
    """The baseline's median time."""
    best: str | None = None
    """The fastest candidate that is `faster`."""
    results: list[CandidateResult] = []
    """One for each candidate, in the order given."""
    baseline_launches: int | None = omit_if_empty()
    """Kernels that one call or step of the baseline launches."""
    timed_by: TimedBy | None = None
    """A call's time on the `gpu` or on the `host`; a command's steady `step`, or its whole `run`."""
    method: str | None = None
    """How the times were taken."""
    confidence_pct: float | None = None
    """The confidence of each `speedup_range`."""
    gpu: str | None = omit_if_empty()
    """The GPU's name."""

"""Replies about why a kernel is slow."""

from typing import Literal

from pydantic import Field

from stallwise.schemas.hotspots import Hotspot
from stallwise.schemas.kernels import KernelShare
from stallwise.schemas.program import Arithmetic, Bound, CallSite, FamilyTime, ModuleTime, OperatorTime, ProgramTime
from stallwise.schemas.reply import Counted, Page, PlottedReply, Reply, Row, omit_if_empty
from stallwise.schemas.roofline import Bottleneck, Limiter, Metrics

Level = Literal["kernel", "program"]

ROOF_CAUSES = ("at_memory_roof", "at_compute_roof")
UNEXPLAINED = "unexplained_time"  # no fault either: it says where the time goes
NOT_FAULTS = (*ROOF_CAUSES, UNEXPLAINED)


class Evidence(Row):
    """A metric or an instruction, with its value."""

    metric: str | None = omit_if_empty()
    """What was measured."""
    instruction: str | None = omit_if_empty()
    """The instruction that holds most of the fault."""
    value: float | None
    """The figure."""
    unit: str
    """Its unit."""


class Finding(Row):
    cause: str
    """The kind of fault, the roof reached, or `unexplained_time`; the bottleneck-analysis skill lists them."""
    file: str | None = None
    """The source file. Null without line information."""
    line_number: int | None = None
    """The line in that file, from 1."""
    source_text: str | None = omit_if_empty()
    """The text of that line."""
    line_inferred: bool | None = omit_if_empty()
    """True where the line is a guess from data flow or from samples alone."""
    evidence: list[Evidence]
    """The figures that show it."""
    mechanism: str
    """Why it costs time."""
    fix: str
    """What to change."""
    switch: str | None = omit_if_empty()
    """The switch with which try_fixes measures what this fix really gains, if it has one."""
    keywords: list[str]
    """Terms to search for."""
    expected_speedup: float | None = None
    """The estimated gain of the kernel from this fix alone."""
    speedup_range: tuple[float, float] | None = omit_if_empty()
    """The lowest and the highest gain to expect from a kernel's fix."""
    max_speedup: float | None = None
    """The most that the hardware's peaks allow for the needed bytes and operations."""
    program_speedup: float | None = None
    """The gain in all GPU time, if every launch of the kernel gains as expected."""
    wall_speedup: float | None = omit_if_empty()
    """With a timeline: the estimated gain of the mean step, as it would be without a profiler."""
    function: str | None = omit_if_empty()
    """With a timeline: the bare name of the innermost function in the user's code."""
    module: str | None = omit_if_empty()
    """The path or the class of the PyTorch module that runs that line, where it is known."""
    library_line: str | None = omit_if_empty()
    """Where that line only calls a library, as `trainer.train()` does: the library's line with most of the fault."""
    basis: Literal["measured", "inferred"]
    """Of the cause: `measured` where the capture shows it directly, else `inferred`. A gain is always an estimate."""
    costs_precision: bool | None = omit_if_empty()
    """True where the fix narrows the data, so that it ranks after an exact one that gains 1.3 times or more."""
    level: Level = Field(default="kernel", exclude=True)


class Diagnosis(Row):
    bottleneck: Bottleneck | None = None
    """The side that is full, or `latency` where neither is."""
    limiter: Limiter | None = omit_if_empty()
    """The part of the GPU that is full, if one is."""
    limiter_pct: float | None = omit_if_empty()
    """How full it is."""
    findings: list[Finding] = []
    """The causes, the most valuable first."""
    combined_speedup: float | None = omit_if_empty()
    """The estimated gain from all findings together."""
    max_speedup: float | None = None
    """The most that the hardware's peaks allow for the needed bytes and operations."""
    bound_assumes: str | None = omit_if_empty()
    """What must be true for `max_speedup` and a roof to hold."""
    not_assessed: list[str] = []
    """What the capture cannot tell, and what would."""
    waste_seen: list[str] = Field(default=[], exclude=True)  # also where it holds no time yet

    @property
    def roof(self) -> Literal["memory", "compute"] | None:
        """The roof at which to stop tuning, if the kernel has reached one."""
        cause = self.findings[0].cause if self.findings else None
        return "memory" if cause == "at_memory_roof" else "compute" if cause == "at_compute_roof" else None

    @property
    def faults(self) -> list[Finding]:
        """The findings that name something to fix."""
        return [each for each in self.findings if each.cause not in NOT_FAULTS]


class ProgramBound(Row):
    """Null without a timeline."""

    bound: Bound | None = None
    """What most of the program's wall time goes to."""
    gpu_busy_pct: float | None = None
    """The share of the wall time in which the GPU had any work."""
    step_us: float | None = omit_if_empty()
    """The wall time of the median step, if one repeats."""
    mean_step_us: float | None = omit_if_empty()
    """The same of the mean step, with the slow ones in it. Gains go by this."""


class TimelineReply(Arithmetic, ProgramTime, PlottedReply):
    families: list[FamilyTime] | None = omit_if_empty()
    """GPU time by the kind of operator, where operators are known."""
    findings: list[Finding] = []
    """The causes, the most valuable first."""
    call_sites: list[CallSite] = []
    """The user's calls, those with most GPU and idle time first."""
    operators: list[OperatorTime] | None = omit_if_empty()
    """With `group_by="operator"`: those that lose most time first. One without a formula goes by all of its time."""
    modules: list[ModuleTime] | None = omit_if_empty()
    """With `group_by="module"`: those with most GPU and idle time first."""
    page: Page | None = None
    """The part of the call sites, the operators or the modules that is shown."""
    not_assessed: list[str] = []
    """What the capture cannot tell, and what would."""


class DiagnoseReply(Diagnosis, ProgramBound, Counted, Reply):
    page: Page | None = None
    """The part of the list that is shown."""


class ApplicationReply(ProgramBound, Counted, Reply):
    launch: int | None = None
    """The launch's index, which the argument `launch` takes."""
    kernels: list[KernelShare] = []
    """The kernels, those with most time first."""
    kernels_page: Page | None = None
    """The kernels that are shown. They start at the top whatever `offset` is; list_kernels has the rest."""
    metrics: Metrics | None = None
    """The figures of one launch."""
    raw_metrics: dict[str, float | str | None] | None = omit_if_empty()
    """The vendor's counters that were asked for. Null where one was not collected."""
    findings: list[Finding] = []
    """The causes, the most valuable first."""
    bound_assumes: str | None = omit_if_empty()
    """What must be true for the kernel's `max_speedup` and a roof to hold."""
    hotspots: list[Hotspot] = []
    """Source lines, or basic blocks without line information, by the time spent in them."""
    page: Page | None = None
    """The part of the list that is shown."""
    total_source_lines: int | None = None
    """Source lines that have instructions."""
    total_instructions: int | None = None
    """Instructions in the capture of this kernel."""
    drain_pct: float | None = omit_if_empty()
    """Time after the last instruction, while stores complete. It is not ranked."""

"""Replies about where the time goes inside a kernel."""

from stallwise.schemas.counters import StallKind
from stallwise.schemas.reply import Counted, Page, Reply, Row, omit_if_empty


class Producer(Row):
    isa: str
    """The instruction's text."""
    source_location: str | None = None
    """The file and the line. Null without line information."""


class Instruction(Row):
    isa: str
    """The instruction's text."""
    instruction_address: str | None = None
    """Its address, in hexadecimal."""
    file: str | None = None
    """The source file. Null without line information."""
    line: int | None = None
    """The line in that file, from 1."""
    share_pct: float | None = None
    """Its share of the kernel's time, where that time was spent."""
    blamed_pct: float | None = None
    """The share of the kernel's time that it caused, wherever that was spent."""
    stall_percent: float | None = None
    """The part of its time in which it did not issue."""
    top_stall: str | None = omit_if_empty()
    """The kind of stall that holds most of its time."""
    execution_count: int | None = None
    """How often it ran, counted by warp and not by lane."""
    samples: int | None = omit_if_empty()
    """PC samples."""
    latency_cycles: int | None = omit_if_empty()
    """Traced cycles of stall and issue together."""
    stall_cycles: int | None = omit_if_empty()
    """Traced cycles until the pipe accepted it."""
    idle_cycles: int | None = omit_if_empty()
    """Traced cycles in the gap before it."""
    caused_by: list[Producer] = []
    """The earlier instructions that it waited for."""


class Hotspot(Row):
    rank: int
    """Its place in the ranking, from 1."""
    file: str | None = None
    """The source file. Null without line information."""
    line_number: int | None = None
    """The line in that file, from 1."""
    source_location: str | None = None
    """The file and the line. Null without line information."""
    source_text: str | None = None
    """The text of that line."""
    inlined_from: list[str] = []
    """The other frames of the inline chain, innermost first."""
    call_site_inferred: bool | None = omit_if_empty()
    """True where library code was given to this line by data flow, for lack of an inline chain."""
    address_range: str | None = omit_if_empty()
    """The basic block, where there is no line information."""
    share_pct: float | None = None
    """Its share of the kernel's time, where that time was spent."""
    blamed_pct: float | None = None
    """The share of the kernel's time that it caused, wherever that was spent."""
    stall_percent: float | None = None
    """The part of its time in which it did not issue."""
    top_stall: str | None = None
    """The kind of stall that holds most of its time."""
    execution_count: int | None = None
    """How often it ran, counted by warp and not by lane."""
    num_instructions: int
    """Instructions in the group."""
    samples: int | None = omit_if_empty()
    """PC samples."""
    total_cycles: int | None = omit_if_empty()
    """Traced cycles of stall and issue together."""
    stall_cycles: int | None = omit_if_empty()
    """Traced cycles until the pipe accepted it."""
    idle_cycles: int | None = omit_if_empty()
    """Traced cycles in the gap before it."""


class HotspotGroup(Hotspot):
    instructions: list[Instruction] = []
    """Its costliest instructions."""


class HotspotsReply(Counted, Reply):
    hotspot_analysis: list[HotspotGroup] = []
    """The hotspots, each with its instructions."""
    listing: list[Instruction] | None = omit_if_empty()
    """The disassembly in address order."""
    page: Page | None = None
    """The part of the list that is shown."""
    total_source_lines: int | None = None
    """Source lines that have instructions."""
    warp_instructions: int | None = omit_if_empty()
    """Instructions that the whole launch ran, counted by warp. Absent where that is unknown."""
    total_instructions: int | None = None
    """Instructions in the capture of this kernel."""
    drain_pct: float | None = omit_if_empty()
    """Time after the last instruction, while stores complete. It is not ranked."""


class StallReason(Row):
    reason: StallKind
    """The kind of stall, in terms that fit both vendors."""
    vendor_reason: str
    """The profiler's own name for it."""
    samples: int
    """PC samples."""
    share_pct: float
    """Its share of the samples that did not issue."""


class SampleShare(Row):
    name: str
    """A kernel or an instruction type."""
    samples: int
    """PC samples."""
    share_pct: float
    """Its share of the samples in this list."""


class SamplingReply(Reply):
    method: str | None = None
    """How program counters were sampled."""
    interval: str | None = None
    """The time between samples, with its unit."""
    total_samples: int | None = None
    """All samples."""
    issued_samples: int | None = None
    """Those whose instruction issued."""
    undecoded_samples: int | None = None
    """Those that have no instruction."""
    active_lanes: float | None = None
    """The mean number of active lanes."""
    stall_reasons: list[StallReason] | None = None
    """The samples that did not issue, by reason."""
    instruction_types: list[SampleShare] | None = None
    """The samples that issued, by type."""
    kernels: list[SampleShare] = []
    """The samples of each kernel."""
    instructions: list[Instruction] = []
    """The instructions with most samples."""
    hotspots: list[Hotspot] = []
    """Source lines, or basic blocks without line information, by the time spent in them."""
    page: Page | None = None
    """The part of the list that is shown."""
    drain_pct: float | None = omit_if_empty()
    """Time after the last instruction, while stores complete. It is not ranked."""

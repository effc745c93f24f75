"""The Profile: what every reader produces and every analysis consumes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import pandas as pd

from stallwise.schemas.counters import Counters, Device, StallKind
from stallwise.schemas.isa import Formula, Op
from stallwise.schemas.timeline import Timeline, table_of

if TYPE_CHECKING:
    from stallwise.schemas.trace import Trace

UNKNOWN_KERNEL = "(unknown kernel)"

# Every column is always there. What was not collected is NaN, or None in a column of objects.
LAUNCH_COLUMNS: dict[str, type] = {
    "kernel": object,  # the full name
    "duration_us": float,  # of all its calls together
    "calls": float,  # 1, except for a row of statistics that stands for many launches
    "start_us": float,  # only where launches ran unhindered, so that the gaps between them are real
    "grid": object,  # blocks, as "x,y,z"
    "block": object,  # threads, as "x,y,z"
    "process": float,
    "rank": float,
    "longest_us": float,  # of the launches that a row of statistics stands for
}
INSTRUCTION_COLUMNS: dict[str, type] = {
    "address": object,  # int
    "isa": object,
    "frames": object,  # tuple[Frame, ...], innermost first; empty without line information
    "executions": float,  # per wave
    "active_lanes": float,  # the mean over executions or samples
    "samples": float,
    "issued_samples": float,
    "latency_cycles": float,  # includes stall_cycles, not idle_cycles
    "stall_cycles": float,
    "idle_cycles": float,
    "global_sectors": float,  # of 32 bytes
    "ideal_global_sectors": float,
    "local_sectors": float,
    "shared_passes": float,
    "ideal_shared_passes": float,
    "modelled_cycles": float,  # of all waves, where the counts are derived
}
# What evaluating a binary tells beyond what a profiler counts. Bytes are in whole sectors, over the whole launch.
DERIVED_COLUMNS: dict[str, type] = {
    "pipe": object,  # the Pipe that it keeps busy, if any
    "requests": float,  # executions in which some lane takes part
    "slowest_requests": float,  # had each wave made as many as the busiest of its block
    "lines": float,  # of 128 bytes, that global requests touch
    "same_address_lanes": float,  # of an atomic, those that wait for another lane of their request
    "footprint_bytes": float,  # its part of the distinct bytes that the launch reads, or writes
    "block_bytes": float,  # its part of the distinct bytes of each block
    "again_bytes": float,  # those that an earlier loop of the same block has touched
    "again_after_bytes": float,  # what one block touches in between
    "resweep_bytes": float,  # those that an earlier row or layer of the grid has read
    "resweep_after_bytes": float,  # what the launch reads in between
}


class Frame(NamedTuple):
    file: str
    line: int | None


def launch_table(**columns: Any) -> pd.DataFrame:
    """Launches in the order in which they ran. The row number is the `launch` that tools take."""
    table = table_of(LAUNCH_COLUMNS, columns)
    table["calls"] = table["calls"].fillna(1)
    return table


def instruction_table(**columns: Any) -> pd.DataFrame:
    return table_of(INSTRUCTION_COLUMNS, {"frames": [()] * len(columns["isa"]), **columns})


@dataclass
class Sampling:
    """How program counters were sampled, and what the samples say beyond single instructions."""

    method: Literal["warp_sampling", "stochastic", "host_trap"]
    interval: str | None = None  # with its unit
    undecoded_samples: int = 0  # these are in no row of Disassembly.instructions
    undecoded_issued_samples: int = 0
    undecoded_stalls: dict[str, int] = field(default_factory=dict)  # by vendor reason
    instruction_types: dict[str, int] = field(default_factory=dict)  # of issued samples, where the hardware tells


@dataclass(eq=False)
class Derivation:
    """Marks a Disassembly whose counts were worked out. A count that could not be is NaN in its row."""

    arch: str  # that the binary was compiled for
    columns: pd.DataFrame  # see DERIVED_COLUMNS; the rows are those of the instructions
    busiest_block: float = 1.0  # its instructions, over those of the average block


@dataclass(eq=False)
class Disassembly:
    """A kernel's instructions with what each cost."""

    instructions: pd.DataFrame  # see INSTRUCTION_COLUMNS
    decode: Callable[[str, int | None], Op]  # from an instruction's text and address
    complete: bool  # the whole disassembly in address order, not just the instructions that were sampled
    sampling: Sampling | None = None
    # Samples that did not issue, or modelled cycles: the same rows, and a column for each reason
    stalls: pd.DataFrame | None = None
    stall_kinds: Mapping[str, StallKind] = field(default_factory=dict)  # by vendor reason
    sources: Mapping[str, str] = field(default_factory=dict)  # the text of the files that the capture holds
    notes: list[str] = field(default_factory=list)
    formula: Callable[[str], Formula] | None = None  # from an instruction's text
    derivation: Derivation | None = None

    @cached_property
    def ops(self) -> list[Op]:
        rows = zip(self.instructions["isa"], self.instructions["address"], strict=True)
        return [self.decode(isa, address) for isa, address in rows]


@dataclass(eq=False)
class Measurement:
    """What was collected in depth for one launch. Each part is read when it is first asked for."""

    kernel: str
    launch: int | None  # a row of Profile.launches; None when pooled over the kernel's launches
    duration_us: float | None = None  # in the run that collected the counters
    read_counters: Callable[[], Counters | None] | None = None
    read_code: Callable[[], Disassembly | None] | None = None
    read_trace: "Callable[[], Trace | None] | None" = None
    rank: int | None = None  # where it is pooled over the launches of one rank only
    derived: bool = False  # from the kernel's binary and arguments, with no counter or sample

    @cached_property
    def counters(self) -> Counters | None:
        return self.read_counters() if self.read_counters else None

    @cached_property
    def code(self) -> Disassembly | None:
        return self.read_code() if self.read_code else None

    @cached_property
    def trace(self) -> "Trace | None":
        return self.read_trace() if self.read_trace else None


@dataclass(eq=False)
class Profile:
    device: Device
    launches: pd.DataFrame  # see LAUNCH_COLUMNS; empty when the capture does not list launches
    measurements: list[Measurement] = field(default_factory=list)
    symbols: dict[str, str] = field(default_factory=dict)  # mangled names, by full name
    settings: dict[str, str] = field(default_factory=dict)  # clock_control, cache_control, replay_mode
    memcpy_gbps: dict[str, float] = field(default_factory=dict)  # the same-size copy, by kernel
    notes: list[str] = field(default_factory=list)  # caveats on the whole capture, shown with every answer
    timeline: Timeline | None = None
    collected: set[str] | None = None  # if we ran the program: the kernels about which another run would tell no more
    files: list[Path] = field(default_factory=list)  # of a folder: those read, their other forms, and those in `notes`
    unpacked: object = None  # keeps the temporary copy of a compressed file, which measurements read late
    job: Timeline | None = None  # that of all ranks, where this profile was narrowed to some

    @property
    def all_timed(self) -> bool:
        """Otherwise the total GPU time, and any share of it, is unknown."""
        return bool(self.launches["duration_us"].notna().all())

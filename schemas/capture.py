"""What is asked of a backend when it runs a program, and what it answers."""

from typing import Literal

from pydantic import BaseModel

from stallwise.schemas.reply import Reply, Row
from stallwise.schemas.vendors import Vendor

# What the caller needs: times alone; those and the host's calls; counters; sampled instructions; a thread trace;
# or counters and instructions.
Depth = Literal["survey", "timeline", "counters", "samples", "trace", "full"]

TIMELINE_PART = "timeline"  # the folder of a survey that can be read however early its run was stopped
BINARIES_PART = "binaries"  # the code and arguments that a survey kept, only for as long as its capture goes on


class CaptureRequest(BaseModel):
    """None leaves the choice to the backend. Tool arguments of the same name fill these fields."""

    command: list[str]
    depth: Depth
    load: list[str] | None = None  # a server's client
    ready_text: str | None = None
    kernel_filter: str | None = None
    launch: int | None = None
    ranks: list[int] | None = None
    launch_skip: int = 0
    launch_count: int | None = None
    range_name: str | None = None
    raw_metrics: list[str] | None = None
    # NVIDIA
    counters: bool = True  # or derive the counts from the kernel's binary, in one run
    cache_control: Literal["all", "none"] | None = None
    replay_mode: Literal["kernel", "application"] | None = None
    full_set: bool | None = None  # every section of ncu's, not just the metrics that the answers use
    timeline_only: bool = False  # fail where there can be no timeline, and do not time the launches with ncu
    # PC sampling
    method: Literal["stochastic", "host_trap"] | None = None
    interval: int | None = None
    # AMD thread trace
    target_cu: int | None = None
    shader_engine_mask: str | None = None
    simd_select: str | None = None
    activity: int | None = None
    buffer_size_bytes: int | None = None
    iteration_range: str | None = None
    consecutive_kernels: int | None = None

    @property
    def may_derive(self) -> bool:
        """Counts that are derived from the binary would answer. Samples are never made up."""
        return self.depth in ("counters", "full")


class Target(BaseModel):
    """The surveyed launch to collect in depth."""

    kernel: str  # the full name, as the survey's reader gave it
    symbol: str | None = None  # its mangled name
    shapes: int = 1  # in how many shapes the kernel was launched
    launch: int  # its row in the survey
    occurrence: int  # how many launches of this kernel came before it in its process
    occurrence_in_shape: int  # how many of those had its grid and block
    grid: str | None
    block: str | None
    duration_us: float | None
    rank: int | None = None
    process: int | None = None  # its id in the survey
    autotuned: bool = False
    other_processes: int = 0  # of the survey, that launched this kernel too
    arch: str | None = None  # of the GPU, where the survey tells
    due_s: float | None = None  # if the survey ran until its deadline: how long after the first GPU work it came


class DeepPass(BaseModel):
    target: Target
    parts: list[str]


class Collected(BaseModel):
    """The outcome of a survey or of a deep collection."""

    parts: list[str] = []  # files or folders, relative to the capture's folder, each readable as a Profile
    runs: int = 1  # how often the program was started
    ended_early: bool = False
    narrowed: bool = True  # the parts hold only the request's window; if not, it is applied when they are read
    settings: dict[str, str] = {}
    notes: list[str] = []


class Gpu(Row):
    index: int
    """The number that the argument `gpu` takes."""
    vendor: Vendor
    """Who made the GPU or the profiler."""
    name: str
    """The product's name."""
    arch: str | None = None
    """The architecture, such as `sm_90` or `gfx942`."""
    memory_mib: int | None = None
    """Its memory."""
    driver: str | None = None
    """The driver's version."""


class Profiler(Row):
    name: str
    """The profiler's name."""
    vendor: Vendor
    """Who made the GPU or the profiler."""
    path: str
    """Where it was found."""
    version: str | None = None
    """Its version."""
    collects: list[str] = []
    """What it can collect on this machine, such as `kernel_times` or `counters`."""


class Problem(Row):
    problem: str
    """What keeps something from being captured."""
    remedy: str
    """What to do about it."""


class Detection(Row):
    gpus: list[Gpu] = []
    """The GPUs that were found."""
    profilers: list[Profiler] = []
    """The profilers that were found."""
    problems: list[Problem] = []
    """What is wrong with the set-up."""


class DetectReply(Detection, Reply):
    pass

"""The reply of compare_profiles."""

from typing import Literal

from stallwise.schemas.reply import Counted, Page, Reply, Row, omit_if_empty

Verdict = Literal["faster", "slower", "same", "unknown"]


class Change(Row):
    name: str
    """The figure's name."""
    before: float | str | None
    """Its value in the first profile."""
    after: float | str | None
    """Its value in the second."""


class LineChange(Row):
    """What one line caused. Lines are matched by their text, since an edit moves their numbers."""

    source_location: str
    """The file and the line. Null without line information."""
    source_text: str | None = None
    """The text of that line."""
    before_pct: float | None
    """The share of the kernel's time that it caused before. Null if the line is new."""
    after_pct: float | None
    """The same afterwards. Null if the line is gone."""
    before_us: float | None = omit_if_empty()
    """That share, as time in one launch."""
    after_us: float | None = omit_if_empty()
    """The same afterwards."""


class KernelChange(Row):
    name: str
    """The kernel's short name, which `kernel_filter` takes."""
    before_total_us: float | None
    """Its total time before. Null if it is new."""
    after_total_us: float | None
    """Its total time afterwards. Null if it is gone."""


class CompareReply(Counted, Reply):
    verdict: Verdict | None = None
    """`same` is within the noise; `unknown` means that a duration is missing, or the work may differ."""
    judged_by: Literal["step", "kernel", "gpu_work", "run"] | None = None
    """What decided: the mean step, the matched kernel, all GPU work where the kernels differ, or the whole run."""
    wall_speedup: float | None = omit_if_empty()
    """With timelines: the gain in the mean step's wall time."""
    step_us: list[float] | None = omit_if_empty()
    """The median step's wall time before and after."""
    mean_step_us: list[float] | None = omit_if_empty()
    """The same of the mean step, with the slow ones in it."""
    run_us: list[float] | None = omit_if_empty()
    """The same of all phases together, less start-up and waiting."""
    gpu_work_us: list[float] | None = omit_if_empty()
    """All GPU work before and after: of a step with timelines, else of the whole captures."""
    speedup: float | None = None
    """The matched kernel's gain: `before_us` over `after_us`."""
    speedup_range: list[float] | None = None
    """Its lower and upper end, from the quartiles of both sides' launches."""
    noise_pct: float | None = None
    """The least change that counts."""
    before_us: float | None = None
    """The kernel's median typical launch before."""
    after_us: float | None = None
    """The same afterwards."""
    launches: list[int] | None = None
    """How many launches are behind each median."""
    after_kernel: str | None = omit_if_empty()
    """The kernel's name afterwards, where it differs."""
    before_id: str | None = None
    """The first profile's id. `profile_id` is the second's."""
    program_speedup: float | None = None
    """The gain in all GPU time, where both sides launch the kernel equally often."""
    metrics: list[Change] = []
    """The figures that moved."""
    lines: list[LineChange] = []
    """The lines whose time moved most."""
    per_wave: list[Change] | None = omit_if_empty()
    """For thread traces: each wave's cycles before and after."""
    other_kernels: list[KernelChange] | None = omit_if_empty()
    """Other kernels whose time moved."""
    page: Page | None = omit_if_empty()
    """The part of `lines` and `other_kernels` that is shown; its total is that of the longer list."""
    resolved: list[str] = []
    """Causes that are gone."""
    remaining: list[str] = []
    """Causes that were findings before, and are still there."""
    uncovered: list[str] | None = omit_if_empty()
    """Causes that were there before, but are findings only now."""
    introduced: list[str] = []
    """Causes that are new."""
    not_compared: list[str] | None = omit_if_empty()
    """Causes in one capture that the other could not have shown."""

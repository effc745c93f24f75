"""What all replies share."""

import math
from typing import Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, JsonValue

from stallwise.schemas.counters import Counts


def omit_if_empty() -> Any:
    """The default of a field that is left out of the JSON when it is None or an empty list."""
    return Field(default=None, exclude_if=lambda value: value is None or (isinstance(value, list) and not value))


def _rounded(value: object) -> object:
    if isinstance(value, dict):
        return {key: _rounded(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_rounded(item) for item in value]
    if not isinstance(value, float):
        return value
    if not math.isfinite(value):
        return None
    return round(float(value), 2) if abs(value) >= 100 else float(f"{value:.4g}")


class Row(BaseModel):
    """Part of a reply. Floats are rounded to what they can mean, and NaN becomes None."""

    model_config = ConfigDict(extra="forbid", defer_build=True)

    def model_post_init(self, context: Any) -> None:
        # A validator on each field would do, but its schemas slow the server's start.
        self.__dict__.update({name: _rounded(value) for name, value in self.__dict__.items()})


class Next(Row):
    """A call to make, or a page to read."""

    why: str
    """What this step is for."""
    tool: str | None = omit_if_empty()
    """The tool to call."""
    arguments: dict[str, JsonValue] | None = omit_if_empty()
    """Its arguments."""
    needs: list[str] | None = omit_if_empty()
    """Arguments that you must add to make the call."""
    read: str | None = omit_if_empty()
    """The address of a page to read, as an MCP resource or through the call above."""

    @classmethod
    def reading(cls, why: str, address: str) -> Self:
        return cls(why=why, tool="read_guide", arguments={"topic": address}, read=address)


class Reply(Row):
    """Every further field needs a default, because a reply that is still running has only these."""

    whole_lists: ClassVar[tuple[str, ...]] = ()  # fields, at any depth, that lose no entry when it is cut to size

    summary: str
    """The answer in two or three sentences."""
    status: Literal["done", "running", "cancelled"] = "done"
    """`running` means that the work goes on: pass `job_id` to wait_for_job."""
    job_id: str | None = omit_if_empty()
    """The job of a call that took long."""
    profile_id: str | None = omit_if_empty()
    """Pass it as `profile` to ask more without running anything again."""
    kernel: str | None = omit_if_empty()
    """The kernel's short name, which `kernel_filter` takes."""
    warnings: list[str] = []
    """What limits the trust in this reply, with remedies."""
    next: list[Next] = []
    """Calls to make and pages to read, the most useful first."""
    image_png: bytes | None = Field(default=None, exclude=True, repr=False)  # sent beside the JSON


class Counted(Row):
    counts: Counts | None = omit_if_empty()
    """Of the kernel: `measured` by a profiler, or `derived` from its binary, with modelled loads and shares."""


class PlottedReply(Reply):
    plot_file: str | None = omit_if_empty()
    """With `plot`: the picture as a PNG file on the server's machine, for a client that shows no image."""


class Page(Row):
    """The part of a list that a reply shows."""

    offset: int
    """Rows skipped before those shown."""
    shown: int
    """Rows in this reply."""
    total: int
    """Rows in the whole list."""
    covered_pct: float | None = None
    """The share of the total that the rows shown hold."""

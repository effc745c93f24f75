"""What a view of a trace returns."""

from dataclasses import dataclass, field
from typing import Any

from stallwise.analysis.code.hotspots import MAX_ISA_CHARACTERS
from stallwise.analysis.code.sites import Site
from stallwise.analysis.code.source import location
from stallwise.schemas.errors import InputError
from stallwise.schemas.reply import Row
from stallwise.schemas.trace import Trace, WavePart
from stallwise.schemas.units import clip

MAX_CHAIN = 6
NOT_STALL = ["wait", "barrier", "immediate", "drain"]  # classes whose whole time has a part of its own


@dataclass
class Table:
    """The requested rows of a ranked list."""

    field: str
    rows: list[Row]
    total: int
    shares_pct: list[float]  # each row's part of the whole list


@dataclass
class View:
    text: str
    fields: dict[str, Any] = field(default_factory=dict)  # of TraceReply
    table: Table | None = None
    part: WavePart | None = None  # the kind of time that it points to, if not the largest
    notes: list[str] = field(default_factory=list)


def require_waves(trace: Trace, view: str) -> None:
    if trace.waves.empty:
        raise InputError(
            f"The {view} view needs the trace's wave files, and this profile has only sums per instruction. "
            "Pass the whole capture folder, or use the view 'hotspots'."
        )


def site_location(site: Site | None) -> str | None:
    return location(site.frame) if site else None


def chain(site: Site | None) -> list[str]:
    return [location(frame) for frame in site.inlined_from[:MAX_CHAIN]] if site else []


def identity(isa: str, address: int) -> dict[str, Any]:
    return {"isa": clip(isa, MAX_ISA_CHARACTERS), "instruction_address": hex(address)}

"""Source lines and instructions, ranked by the time that was spent on them."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from stallwise.analysis.caching import once_each
from stallwise.analysis.code.blame import blame
from stallwise.analysis.code.cfg import basic_blocks
from stallwise.analysis.code.cost import collected, cost, gross_cost, is_drain
from stallwise.analysis.code.sites import Site, sites
from stallwise.analysis.code.source import brief_location, file_of, location, source_text
from stallwise.analysis.code.stall_time import plain_kinds, stall_time
from stallwise.schemas.hotspots import Hotspot, HotspotGroup, Instruction, Producer
from stallwise.schemas.profile import Disassembly
from stallwise.schemas.reply import Page
from stallwise.schemas.units import clip, percent

PRODUCERS_SHOWN = 2
FRAMES_SHOWN = 3
MAX_ISA_CHARACTERS = 140
_COUNTS = ("executions", "samples", "issued_samples", "latency_cycles", "stall_cycles", "idle_cycles")


class At(NamedTuple):
    code: Disassembly
    row: int


@dataclass(frozen=True)
class _Columns:
    """A Disassembly's table as plain lists, which are far quicker to pick single rows from."""

    cost: list[float]
    isa: list[str]
    address: list[int | None]
    counts: dict[str, list[float]]  # only those that were collected


@once_each
def _columns(code: Disassembly) -> _Columns:
    table = code.instructions
    missing = math.nan if code.derivation else 0  # a profiler leaves out what never happened
    counts = {name: table[name].fillna(missing).tolist() for name in _COUNTS if collected(code, name)}
    return _Columns(cost(code).tolist(), table["isa"].tolist(), table["address"].tolist(), counts)


def _cost(rows: Sequence[At]) -> float:
    return sum(_columns(code).cost[row] for code, row in rows)


def _count(rows: Sequence[At], name: str) -> int | None:
    values = [column[row] for code, row in rows if (column := _columns(code).counts.get(name))]
    return round(sum(values)) if values and not math.isnan(sum(values)) else None


def _by_code(rows: Sequence[At]) -> dict[Disassembly, list[int]]:
    grouped = defaultdict(list)
    for code, row in rows:
        grouped[code].append(row)
    return grouped


def _top_stall(rows: Sequence[At]) -> str | None:
    totals: dict[str, float] = defaultdict(float)
    for code, numbers in _by_code(rows).items():
        for kind, times in stall_time(code).items():
            totals[plain_kinds(code)[kind]] += float(times[numbers].sum())
    return max(sorted(totals), key=totals.__getitem__) if any(totals.values()) else None


def _stall_percent(rows: Sequence[At]) -> float | None:
    if (cycles := _count(rows, "latency_cycles")) is not None:
        return percent(_count(rows, "stall_cycles"), cycles)
    if rows[0].code.derivation:
        issued = _count(rows, "executions")
        return None if issued is None else percent(_cost(rows) - issued, _cost(rows))
    samples, issued = _count(rows, "samples"), _count(rows, "issued_samples")
    return None if samples is None or issued is None else percent(samples - issued, samples)


def _isa(at: At) -> str:
    return clip(_columns(at.code).isa[at.row], MAX_ISA_CHARACTERS)


def _address(at: At) -> str | None:
    address = _columns(at.code).address[at.row]
    return None if address is None else hex(address)


def _site(at: At) -> Site | None:
    return sites(at.code)[at.row]


def _caused_by(rows: Sequence[At]) -> list[Producer]:
    code, row = max(rows, key=lambda at: _cost([at]))
    producers = [At(code, each) for each, _ in blame(code).caused_by.get(row, [])[:PRODUCERS_SHOWN]]
    return [
        Producer(isa=_isa(at), source_location=brief_location(site.frame) if (site := _site(at)) else None)
        for at in producers
    ]


class Hotspots:
    """The costs of one kernel's code, or of several pooled. `kernels` names the kernel of each."""

    def __init__(self, codes: Sequence[Disassembly], kernels: Sequence[str] | None = None) -> None:
        self._codes = list(zip(codes, kernels or [""] * len(codes), strict=True))
        self.total = sum(sum(_columns(code).cost) for code in codes)
        self.timed = self.total > 0

    @property
    def drain_pct(self) -> float | None:
        drain = sum(float(gross_cost(code)[is_drain(code)].sum()) for code, _ in self._codes)
        return percent(drain, drain + self.total) or None

    @property
    def total_instructions(self) -> int:
        return sum(len(code.instructions) for code, _ in self._codes)

    @cached_property
    def total_source_lines(self) -> int:
        return len({site.frame for code, _ in self._codes for site in set(sites(code)) if site and site.frame.line})

    def _rows(self) -> Iterator[tuple[At, str]]:
        for code, kernel in self._codes:
            yield from ((At(code, row), kernel) for row in np.flatnonzero(~is_drain(code)).tolist())

    def _ranked(self, groups: dict[Hashable, list[At]]) -> list[list[At]]:
        """Without times, the order is by how often the instructions ran."""
        weighted = [
            (-(_cost(rows) if self.timed else _count(rows, "executions") or 0), _isa(rows[0]), str(key), rows)
            for key, rows in groups.items()
        ]
        return [entry[-1] for entry in sorted(weighted, key=lambda entry: entry[:3]) if entry[0] or not self.timed]

    @cached_property
    def groups(self) -> list[list[At]]:
        """By source line, and by basic block where there is none. The costliest first."""
        groups: dict[Hashable, list[At]] = defaultdict(list)
        for at, kernel in self._rows():
            site = _site(at)
            groups[site.frame if site else self._identity(At(at.code, _block_starts(at.code)[at.row]), kernel)].append(
                at
            )
        return self._ranked(groups)

    @cached_property
    def instructions(self) -> list[list[At]]:
        """One instruction can be in several codes, as in two launches of a kernel. The costliest first."""
        groups: dict[Hashable, list[At]] = defaultdict(list)
        for at, kernel in self._rows():
            groups[self._identity(at, kernel)].append(at)
        return self._ranked(groups)

    @staticmethod
    def _identity(at: At, kernel: str) -> Hashable:
        columns = _columns(at.code)
        if columns.address[at.row] is None:
            return (columns.isa[at.row], _site(at))
        return (columns.isa[at.row], kernel, at.row if at.code.complete else columns.address[at.row])

    def _shares(self, rows: Sequence[At]) -> dict[str, Any]:
        if rows[0].code.derivation and _count(rows, "executions") is None:
            return {}  # the time that is left for such rows cannot be divided among them
        blamed = sum(float(blame(code).blamed[numbers].sum()) for code, numbers in _by_code(rows).items())
        return {
            "share_pct": percent(_cost(rows), self.total),
            # Between sampled instructions lie unknown others, so nothing can be traced back.
            "blamed_pct": percent(blamed, self.total) if all(code.complete for code, _ in rows) else None,
            "stall_percent": _stall_percent(rows),
            "top_stall": _top_stall(rows),
            "execution_count": _count(rows, "executions"),
            "samples": _count(rows, "samples"),
            "stall_cycles": _count(rows, "stall_cycles"),
            "idle_cycles": _count(rows, "idle_cycles"),
        }

    def instruction(self, rows: Sequence[At]) -> Instruction:
        site = _site(rows[0])
        return Instruction(
            isa=_isa(rows[0]),
            instruction_address=_address(rows[0]),
            file=file_of(site.frame) if site else None,
            line=site.frame.line if site else None,
            latency_cycles=_count(rows, "latency_cycles"),
            caused_by=_caused_by(rows),
            **self._shares(rows),
        )

    def hotspot(self, rank: int, source_root: Path | None) -> Hotspot:
        rows = self.groups[rank - 1]
        hottest = max(rows, key=lambda at: _cost([at]))
        own = [at for at in rows if at.code is hottest.code]
        spot = Hotspot(
            rank=rank,
            num_instructions=len(own),
            total_cycles=_count(rows, "latency_cycles"),
            **self._shares(rows),
        )
        if site := _site(hottest):
            spot.file, spot.line_number = file_of(site.frame), site.frame.line
            spot.source_location = location(site.frame)
            spot.source_text = source_text(hottest.code, site.frame, source_root)
            spot.inlined_from = [brief_location(frame) for frame in site.inlined_from[:FRAMES_SHOWN]]
            spot.call_site_inferred = site.inferred or None
        elif _address(own[0]):
            spot.address_range = f"{_address(own[0])}-{_address(own[-1])}"
        return spot

    def hotspot_with_instructions(self, rank: int, source_root: Path | None, count: int) -> HotspotGroup:
        by_cost = sorted(self.groups[rank - 1], key=lambda at: (-_cost([at]), -(_count([at], "executions") or 0)))
        shown = [self.instruction([at]) for at in by_cost[:count] if _cost([at]) or not self.timed]
        return HotspotGroup(**dict(self.hotspot(rank, source_root)), instructions=shown)

    def page(self, ranked: list[list[At]], offset: int, rows: int) -> tuple[range, Page]:
        """The ranks to show, counted from 1."""
        shown = ranked[offset : offset + rows]
        covered = percent(sum(map(_cost, shown)), self.total)
        page = Page(offset=offset, shown=len(shown), total=len(ranked), covered_pct=covered)
        return range(offset + 1, offset + 1 + len(shown)), page

    def listing(self) -> list[list[At]]:
        return [[At(code, row)] for code, _ in self._codes for row in range(len(code.instructions))]


@once_each
def _block_starts(code: Disassembly) -> list[int]:
    return [block.start for block in basic_blocks(code) for _ in block]


def hotspots(code: Disassembly, source_root: Path | None, count: int = 10) -> list[Hotspot]:
    ranked = Hotspots([code])
    return [ranked.hotspot(rank, source_root) for rank in ranked.page(ranked.groups, 0, count)[0]]

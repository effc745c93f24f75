"""The plain sums of each dispatch, and of one dispatch's instructions."""

from typing import Any

import pandas as pd

from stallwise.analysis.code.cost import cost, gross_cost, is_drain
from stallwise.analysis.code.hotspots import MAX_ISA_CHARACTERS
from stallwise.analysis.code.sites import sites
from stallwise.analysis.launches.selection import Subject, number, ranking
from stallwise.analysis.thread_trace.view import Table, View, identity, site_location
from stallwise.schemas.att import DispatchSums, InstructionSums
from stallwise.schemas.profile import Disassembly, Measurement
from stallwise.schemas.units import clip, percent

MAX_DISPATCHES = 12
_SUMS = ("execution_count", "latency_cycles", "stall_cycles", "idle_cycles")


def plain_sums(measured: Measurement | Subject) -> pd.DataFrame:
    """By instruction, under the reply's names."""
    assert measured.code
    return measured.code.instructions.rename(columns={"executions": "execution_count"})[list(_SUMS)]


def _counts(values: "pd.Series[Any]") -> dict[str, Any]:
    return {name: number(values[name]) for name in _SUMS}


def _dispatch(measured: Measurement, code: Disassembly, name: str) -> DispatchSums:
    costs = cost(code)
    return DispatchSums(
        **_counts(plain_sums(measured).sum(min_count=1)),
        launch=measured.launch or 0,
        kernel=name,
        drain_cycles=int(gross_cost(code)[is_drain(code)].sum()),
        hottest_isa=clip(code.instructions["isa"].iloc[costs.argmax()], MAX_ISA_CHARACTERS) if costs.any() else None,
    )


def stats_view(subject: Subject, code: Disassembly, traced: list[Measurement], wanted: slice) -> View:
    """`traced` are the dispatches to list; the instructions are the subject's."""
    short = ranking(subject.profile).short
    start = next((place for place, each in enumerate(traced) if each.launch == subject.launch), 0)
    listed = traced[max(min(start, len(traced) - MAX_DISPATCHES), 0) :][:MAX_DISPATCHES]
    dispatches = [_dispatch(each, each.code, short[each.kernel]) for each in listed if each.code]

    sums, site, total = plain_sums(subject), sites(code), cost(code).sum()
    ran = sums[(sums["execution_count"] > 0) & ~is_drain(code)]
    order = ran.sort_values("latency_cycles", ascending=False, kind="stable").index
    isa, address = code.instructions["isa"], code.instructions["address"]
    rows = [
        InstructionSums(
            **_counts(sums.iloc[row]),
            **identity(isa[row], address[row]),
            source_location=site_location(site[row]),
            share_pct=percent(sums["latency_cycles"].iloc[row], total, of_nothing=0.0),
        )
        for row in order[wanted]
    ]
    text = (
        f"Traced dispatches: {len(traced)}. In launch {subject.launch}, {len(ran)} instructions hold {total:,.0f} "
        "cycles of latency. These are plain sums over the waves, with hidden cycles left in and the drain not ranked."
    )
    view = View(text, {"dispatches": dispatches}, Table("stats", [*rows], len(ran), [row.share_pct for row in rows]))
    if len(traced) > len(listed):
        view.notes.append(f"{len(listed)} of {len(traced)} dispatches are listed. Pass `launch` to see the others.")
    return view

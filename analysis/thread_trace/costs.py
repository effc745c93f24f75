"""Instructions and source lines, ranked by the cost that other work did not hide."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from stallwise.analysis.caching import once_each
from stallwise.analysis.code.sites import sites
from stallwise.analysis.code.source import file_of, source_text
from stallwise.analysis.thread_trace.hidden import hidden_cycles
from stallwise.analysis.thread_trace.simd_time import first_records
from stallwise.analysis.thread_trace.view import NOT_STALL, Table, View, chain, identity, site_location
from stallwise.schemas.att import InstructionCost, LineCost
from stallwise.schemas.profile import Disassembly, Frame
from stallwise.schemas.reply import Row
from stallwise.schemas.trace import Trace
from stallwise.schemas.units import clip, percent

SPREAD_PCT = 10  # when no row holds more, no row stands out
_PARTS = ["wait", "stall", "issue", "idle"]


def _idle_and_hidden(trace: Trace) -> tuple[Any, Any]:
    """By instruction. The time before a wave's first instruction is no cost of that instruction."""
    table, records = trace.instructions, trace.records
    if records.empty:
        idle = table["idle"].to_numpy().copy()
        entry = np.flatnonzero(idle >= trace.cycles["before_first"])[:1]
        idle[entry] -= trace.cycles["before_first"]
        return idle, 0
    idle = records["idle"].to_numpy().copy()
    idle[first_records(trace)] = 0
    hidden_idle, hidden_stall, hidden_issue = hidden_cycles(trace)
    hidden = np.minimum(hidden_idle, idle) + hidden_stall + hidden_issue
    rows = records["instruction"].to_numpy()
    return np.bincount(rows, idle, len(table)), np.bincount(rows, hidden, len(table))


@once_each
def instruction_costs(trace: Trace) -> pd.DataFrame:
    """The instructions that ran, without the drain: executions, wait, stall, issue, idle, cost and non_hidden."""
    table = trace.instructions
    waits = table["kind"].isin(NOT_STALL)
    idle, hidden = _idle_and_hidden(trace)
    costs = table[["executions"]].assign(
        wait=table["latency"].where(waits, 0),
        stall=table["stall"].mask(waits, 0),
        issue=(table["latency"] - table["stall"]).mask(waits, 0),
        idle=idle,
        cost=table["latency"] + idle,
        non_hidden=table["latency"] + idle - hidden,
    )
    return costs[(table["executions"] > 0) & (table["kind"] != "drain")].astype(np.int64)


def _ranked(trace: Trace, costs: pd.DataFrame, wanted: slice) -> list[tuple[Any, dict[str, Any]]]:
    """The wanted rows' labels, each with its fields of Cost."""
    total = costs["non_hidden"].sum()
    order = costs.sort_values(["non_hidden", "cost"], ascending=False, kind="stable").iloc[wanted]
    return [
        (
            label,
            {
                "rank": rank,
                "share_pct": percent(row["non_hidden"], total, of_nothing=0.0),
                "non_hidden_cycles": None if trace.records.empty else row["non_hidden"],
                "execution_count": row["executions"],
                **{f"{name}_cycles": row[name] for name in ("cost", *_PARTS)},
            },
        )
        for rank, (label, row) in enumerate(order.iterrows(), wanted.start + 1)
    ]


def _view(trace: Trace, field: str, costs: pd.DataFrame, rows: list[Any], name: Callable[[Any], str]) -> View:
    if costs.empty:
        return View("The waves ran no instruction before they ended.")
    label = costs["non_hidden"].idxmax()
    top = costs.loc[[label]].iloc[0]
    share = percent(top["non_hidden"], costs["non_hidden"].sum(), of_nothing=0.0)
    measure = "cost" if trace.records.empty else "cost that other work did not hide"
    text = f"{name(label)} holds {share:.0f}% of the {measure}, mostly as {top[_PARTS].idxmax()}."
    if share < SPREAD_PCT:
        text += " Nothing stands out, so see which class holds the cost in the view 'pipes'."
    text += f" The drain ({trace.time_pct['drain']:.0f}% of wave time) and the time before the first instruction"
    text += f" ({trace.time_pct['before_first']:.0f}%) are not ranked."
    hidden = (
        None if trace.records.empty else 100 - percent(costs["non_hidden"].sum(), costs["cost"].sum(), of_nothing=0.0)
    )
    return View(text, {"hidden_pct": hidden}, Table(field, rows, len(costs), [row.share_pct for row in rows]))


def hotspots_view(trace: Trace, code: Disassembly, wanted: slice) -> View:
    costs, table, site = instruction_costs(trace), trace.instructions, sites(code)
    isa, address, kind = (table[column].tolist() for column in ("isa", "address", "kind"))
    rows: list[Row] = [
        InstructionCost(
            **fields,
            **identity(isa[row], address[row]),
            instruction_class=kind[row],
            source_location=site_location(site[row]),
            inlined_from=chain(site[row]),
        )
        for row, fields in _ranked(trace, costs, wanted)
    ]

    def name(row: int) -> str:
        return f"`{clip(isa[row], 80)}` at {site_location(site[row]) or hex(address[row])}"

    return _view(trace, "hotspots", costs, rows, name)


def lines_view(trace: Trace, code: Disassembly, wanted: slice, source_root: Path) -> View:
    costs, site = instruction_costs(trace), sites(code)
    if not any(site):
        return View(
            "The trace has no source lines. Rebuild with -g or -gline-tables-only and the same optimisation flags, "
            "or use the view 'hotspots', which ranks instructions."
        )
    numbers: dict[Frame | None, int] = {}
    lines = [numbers.setdefault(each.frame if (each := site[row]) else None, len(numbers)) for row in costs.index]
    groups = costs.groupby(np.array(lines, dtype=int))
    costliest = {line: site[row] for line, row in groups["non_hidden"].idxmax().items()}
    sums, sizes = groups.sum(), groups.size()
    rows: list[Row] = []
    for line, fields in _ranked(trace, sums, wanted):
        frame = each.frame if (each := costliest[line]) else None
        rows.append(
            LineCost(
                **fields,
                file=file_of(frame) if frame else None,
                line_number=frame.line if frame else None,
                source_location=site_location(each),
                source_text=source_text(code, frame, source_root) if frame else None,
                inlined_from=chain(each),
                num_instructions=sizes[line],
            )
        )
    return _view(trace, "lines", sums, rows, lambda line: site_location(costliest[line]) or "Code without a line")

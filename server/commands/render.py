"""A reply as text and tables for a person."""

import os
import re
from pathlib import PurePosixPath
from typing import Any

from rich import box
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from stallwise.profiles.plots import PLOTS_URI
from stallwise.schemas.plain_text import harmless
from stallwise.schemas.reply import Next, Page, Reply
from stallwise.schemas.units import format_shape
from stallwise.server.commands.flag_names import message_with_flags
from stallwise.server.commands.syntax import Syntax
from stallwise.tools.catalog import TOOLS

GAP = 2
MIN_TEXT_WIDTH = 24
PIPED_WIDTH = 160
_IN_THE_FRAME = set(Reply.model_fields)
_IN_WHERE = {"line", "line_number", "source_location"}
_UNDER_A_LINE = ("isa", "share_pct", "blamed_pct", "top_stall", "caused_by")
_LEADING = ("rank", "name", "kernel", "isa", "where")
_ESTIMATES = ("expected_speedup", "program_speedup", "wall_speedup")
_PROSE = ("mechanism", "remedy")
_LEAST_TELLING = {
    "covers",
    "operator_pct",
    "flops",
    "bytes",
    "other_operators_pct",
    "stall_percent",
    "call_site_inferred",
    "full_name",
    "inlined_from",
    "instruction_address",
    "execution_count",
    "num_instructions",
    "samples",
}
_HEADINGS = {"instruction_address": "address", "execution_count": "runs", "num_instructions": "instr."}

Record = dict[str, Any]


def _text(value: Any, style: str = "") -> Text:
    """Control characters in a kernel's name or a source line must not reach the terminal."""
    return Text("".join(character if character.isprintable() else " " for character in harmless(_plain(value))), style)


def _plain(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key} {_plain(item)}" for key, item in value.items() if _present(item))
    if isinstance(value, list):
        return "; ".join(map(_plain, value))
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int | float):
        return f"{value:,}".removesuffix(".0") if abs(value) >= 1000 else f"{value:g}"
    return "-" if value is None else str(value)


def _present(value: Any) -> bool:
    return value is not None and value != [] and value != {}


def _is_rows(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def _heading(name: str) -> str:
    return _HEADINGS.get(name) or re.sub(r"_(pct|percent)$", " %", name).replace("_", " ")


def _located(row: Record) -> Record:
    """One short `where` in place of a file, a line and their joined form; --json has the whole path."""
    if not row.get("file"):
        return row
    where = f"{PurePosixPath(row['file']).name}:{row.get('line_number') or row.get('line') or '?'}"
    renamed = {("where" if name == "file" else name): value for name, value in row.items() if name not in _IN_WHERE}
    return {**renamed, "where": where}


def _with_library(row: Record) -> Record:
    """In a table, a library's line is a short part of `where`."""
    if not (row.get("library_line") and row.get("where")):
        return row
    line = PurePosixPath(row["library_line"].partition(" (")[0]).name
    return {**row, "where": f"{row['where']} > {line}", "library_line": None}


def _as_finding(row: Record) -> Record:
    """`basis` is the cause's, and below the gains it would read as theirs."""
    if not {"cause", "basis"} <= row.keys():
        return row
    gains = {name: f"{_plain(row[name])} (estimated)" for name in _ESTIMATES if row.get(name)}
    return {**row, **gains, "cause": f"{row['cause']} ({row['basis']})", "basis": None}


def _shape(shape: Record | list[int | None]) -> str:
    """Of a launch, or of a tensor."""
    if isinstance(shape, dict):
        return f"{shape['grid'] or '?'} x {shape['block'] or '?'}"
    return format_shape(shape)


def _cell(name: str, value: Any) -> Text:
    if name == "caused_by":
        value = [producer["isa"] for producer in value or []]
    elif name == "inlined_from":
        value = [PurePosixPath(place).name for place in value or []]
    elif name == "shapes" and value:
        value = list(map(_shape, value))
    elif name in ("flops", "bytes") and isinstance(value, int):
        value = f"{value:.3g}"
    elif name == "speedup_range" and value:
        value = " to ".join(map(_plain, value))
    elif name.endswith(("_pct", "_percent")) and isinstance(value, float):
        value = f"{value:.1f}"
    elif name.endswith("_us") and isinstance(value, float):
        value = f"{value:,.2f}"
    return _text(value)


def _column_widths(cells: dict[str, list[Text]], width: int) -> dict[str, int]:
    """Text may wrap, numbers may not. Columns that would not fit are left to --json, the least telling first."""
    wanted = {name: max(*map(len, texts), *map(len, _heading(name).split())) for name, texts in cells.items()}
    widths: dict[str, int] = {}
    for name in sorted(
        cells, key=lambda name: (name in _LEAST_TELLING, not (name in _LEADING or name.endswith("_us")))
    ):
        size = min(wanted[name], max(width // 3, MIN_TEXT_WIDTH))
        if not widths or sum(widths.values()) + GAP * len(widths) + size <= width:
            widths[name] = size
    for name in widths:
        spare = width - sum(widths.values()) - GAP * (len(widths) - 1)
        widths[name] = min(wanted[name], widths[name] + max(spare, 0))
    return {name: widths[name] for name in cells if name in widths}


def _table(rows: list[Record], width: int) -> Table:
    rows = [_with_library(_located(row)) for row in rows]
    names = sorted(dict.fromkeys(name for row in rows for name in row), key=lambda name: name not in _LEADING)
    cells = {
        name: [_cell(name, row.get(name)) for row in rows]
        for name in names
        if name != "instructions" or not isinstance(rows[0].get(name), list)
        if any(_present(row.get(name)) for row in rows)
    }
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, GAP - 1, 0, 0))
    for name, size in (widths := _column_widths(cells, width)).items():
        numeric = any(isinstance(row.get(name), int | float) for row in rows)
        table.add_column(_text(_heading(name)), justify="right" if numeric else "left", width=size, overflow="fold")
    for row in zip(*(cells[name] for name in widths), strict=True):
        table.add_row(*row)
    return table


def _print(console: Console, content: RenderableType, indent: int) -> None:
    """Line by line, without the blanks that would pad each to the table's width."""
    for segments in console.render_lines(content, console.options.update_width(console.width - indent), pad=False):
        line = Text.assemble(" " * indent, *((segment.text, segment.style or "") for segment in segments))
        line.rstrip()
        console.print(line, soft_wrap=True)


def _print_title(console: Console, title: str, indent: int) -> None:
    console.print()
    _print(console, _text(title, "bold"), indent)


def _print_record(console: Console, record: Record, indent: int) -> None:
    pairs = Table.grid(padding=(0, GAP))
    pairs.add_column(style="dim", overflow="fold")
    pairs.add_column(overflow="fold")
    sections = {name: value for name, value in record.items() if _is_rows(value) or isinstance(value, dict)}
    for name, value in record.items():
        if name not in sections and _present(value):
            is_long_list = isinstance(value, list) and len(_plain(value)) > console.width // 2
            lines = [_cell(name, value)] if name == "speedup_range" else map(_text, value if is_long_list else [value])
            pairs.add_row(_text(name), Text("\n").join(lines))
    if pairs.rows:
        console.line(1 if indent == 0 else 0)
        _print(console, pairs, indent)
    for name, value in sections.items():
        if name.endswith("page"):
            _print_page(console, Page(**value), indent + GAP)
        elif value:
            _print_title(console, name.replace("_", " "), indent)
            (_print_rows if _is_rows(value) else _print_record)(console, value, indent + GAP)


def _print_page(console: Console, page: Page, indent: int) -> None:
    if page.shown < page.total:
        covered = "" if page.covered_pct is None else f", which cover {page.covered_pct:.0f}%"
        _print(console, _text(f"{page.shown} of {page.total} rows{covered}", "dim"), indent)


def _print_verdicts(console: Console, rows: list[Record], indent: int) -> None:
    """A reason, such as a compiler's error, or an edit needs the whole width and its own lines."""
    _print(console, _table([{**row, "reason": None, "edit": None} for row in rows], console.width - indent), indent)
    for row in rows:
        if said := "\n".join(filter(None, [row["reason"], row["verdict"] == "faster" and row.get("edit")])):
            _print_title(console, f"{row.get('candidate') or row['switch']}: {row['verdict']}", indent)
            _print(console, Text("\n").join(map(_text, said.splitlines())), indent + GAP)


def _print_rows(console: Console, rows: list[Record], indent: int) -> None:
    if {"verdict", "reason", "checked"} <= rows[0].keys():
        _print_verdicts(console, rows, indent)
        return
    if any(isinstance(row.get(name), str) for row in rows for name in _PROSE):
        for index, row in enumerate(rows):
            console.line(min(index, 1))
            _print_record(console, _located(_as_finding(row)), indent)
        return
    _print(console, _table(rows, console.width - indent), indent)
    for row in map(_located, rows):
        if _is_rows(instructions := row.get("instructions", [])):
            _print_title(console, f"{row['rank']}. {row.get('where') or row.get('address_range')}", indent)
            brief = [{name: each.get(name) for name in _UNDER_A_LINE} for each in instructions]
            _print(console, _table(brief, console.width - indent - GAP), indent + GAP)


def _print_step(console: Console, step: Next) -> None:
    syntax, arguments = Syntax(TOOLS[str(step.tool)]), step.arguments or {}
    _print(console, _text(message_with_flags(step.why, syntax.fields, arguments), "dim"), GAP)
    console.print(_text(" " * 2 * GAP + syntax.written(arguments)), soft_wrap=True)  # unbroken, to be pasted


def _print_fields(console: Console, reply: Reply) -> None:
    _print(console, _text(reply.summary, "bold"), 0)
    fields = {name: value for name, value in reply.model_dump(mode="json").items() if name not in _IN_THE_FRAME}
    _print_record(console, {"profile_id": reply.profile_id, "kernel": reply.kernel, **fields}, 0)


def print_reply(reply: Reply) -> None:
    console = Console(highlight=False)
    if not console.is_terminal and "COLUMNS" not in os.environ:
        console.width = PIPED_WIDTH
    if text := getattr(reply, "text", None):  # a page, which has its own layout
        print(text.rstrip("\n"))
    else:
        _print_fields(console, reply)
    for warning in reply.warnings:
        console.print()
        _print(console, _text(f"warning: {warning}", "yellow"), 0)
    # A picture is for clients that can show one. Here `plot_file` names it.
    if steps := [step for step in reply.next if step.tool and not (step.read or "").startswith(PLOTS_URI)]:
        _print_title(console, "next", 0)
    for step in steps:
        _print_step(console, step)

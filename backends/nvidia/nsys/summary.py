"""The kernel summaries of `nsys stats`, in columns, as a table or as CSV, alone or among other reports."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd

from stallwise.backends.nvidia.exports.labels import nanoseconds_in
from stallwise.backends.nvidia.exports.numbers import whole_number
from stallwise.backends.text import (
    MAX_PREAMBLE_BYTES,
    SEPARATORS,
    column_key,
    decimal_mark,
    numbered_lines,
    parse_number,
    split_line,
)
from stallwise.schemas.counters import Device
from stallwise.schemas.errors import InputError
from stallwise.schemas.profile import Profile, launch_table

FORMS = ("_cuda_gpu_kern_sum.csv", "_gpukernsum.csv", "_cuda_gpu_sum.csv", "_gpusum.csv")
MAX_ROWS = 100_000
MAX_HEADER_CHARACTERS = 1000
LINES_SEARCHED = 200
MIN_COVERED_PCT = 99
_TOTAL_TIME = re.compile(r"total\s+time", re.I)
_COLUMNS = " "  # in place of a separator
_SPACED_COLUMN = re.compile(r"(?:total time|num calls|\w+)(?: ?\([^)]*\))?")
_UNIT = re.compile(r"(.*?) ?(?:\((.*)\))?", re.S)
_OLDER_NAMES = {"maximum": "max", "operation": "name", "kernel name": "name"}
_SHAPES = ("gridxyz", "blockxyz")
_PASTED_SPACE = re.compile(r"(?<!\d)\u00a0|\u00a0(?!\d)")  # between digits, it groups them
_FILLER = re.compile(r"[-+|:=,;\"`\s]*")
_NUMBER = re.compile(r"\d[\d.,'\u2019\s]*([eE][-+]?\d+)?%?")
_ANY_SUMMARY = re.compile(r"time ?\(%\).*total time|skipped: .* does not contain cuda kernel data")
_CUT_NAME = ("…", "...")
_AGAIN = "Run `nsys stats --report cuda_gpu_kern_sum --format csv`, or pass the .nsys-rep report or its SQLite export."


@dataclass
class _Table:
    separator: str
    units: dict[str, str | None]  # by column, in their order
    rows: list[dict[str, str]] = field(default_factory=list)

    def cells(self, line: str) -> list[str]:
        if self.separator == _COLUMNS:
            # A shape is three numbers, and the name, which comes last, has spaces too.
            pattern = " +".join(r"(\d+ +\d+ +\d+)" if name in _SHAPES else "([^ ]+)" for name in list(self.units)[:-1])
            found = re.match(f"{pattern} +(.+)", line.strip())
            return list(found.groups()) if found else line.split()[:1]
        if self.separator == "|":
            return [cell.strip(" `") for cell in line.strip().strip("|").split("|", len(self.units) - 1)]
        return [cell.strip() for cell in split_line(line, self.separator)]

    @property
    def detail(self) -> int:
        """One output can list the same kernels in several reports."""
        return ("gridxyz" in self.units) - ("category" in self.units)


def _table_under(line: str) -> _Table | None:
    """API calls have `Num Calls`, copies a `Count`, NVTX a `Range`, and MPI a `Source`."""
    line = line[:MAX_HEADER_CHARACTERS]
    separator = next((each for each in SEPARATORS if each in line), _COLUMNS)
    if separator == _COLUMNS:
        names = _SPACED_COLUMN.findall(line.lower())
    else:
        names = split_line(line.strip().strip("|") if separator == "|" else line, separator)
    units: dict[str, str | None] = {}
    for place, name in enumerate(names):
        found = _UNIT.fullmatch(" ".join(column_key(name).split()))
        assert found
        key = _OLDER_NAMES.get(found[1], found[1])
        units[f"{key} {place}" if key in units else key] = found[2]
        if key == "name" and separator == _COLUMNS:  # it takes the rest of each row
            break
    if "category" in units:
        units = {"instances" if name == "count" else name: unit for name, unit in units.items()}
    is_of_kernels = {"total time", "instances", "name"} <= units.keys() and "source" not in units
    return _Table(separator, units) if is_of_kernels else None


def _damaged(path: Path, number: int) -> InputError:
    return InputError(f"{path}, line {number} is a row that is cut short or damaged. {_AGAIN}")


def _tables(path: Path) -> Iterator[_Table]:
    table, passed, last_taken = None, 0, 0
    for number, text in numbered_lines(path):
        line = _PASTED_SPACE.sub(" ", text) if "\u00a0" in text else text
        if table and not _FILLER.fullmatch(line):
            cells = table.cells(line)
            row = dict(zip(table.units, cells, strict=False))
            is_whole = len(cells) >= len(row) == len(table.units) and not any(cells[len(row) :])
            if is_whole and row["name"] and all(_NUMBER.fullmatch(row[name]) for name in ("total time", "instances")):
                is_open = row["name"].count("(") > row["name"].count(")") and not row["name"].endswith(_CUT_NAME)
                if is_open and not line.endswith(("\n", "\r")):
                    raise _damaged(path, number)
                if len(table.rows) == MAX_ROWS:
                    raise InputError(f"{path} is over the limit of {MAX_ROWS:,} kernels. Pass the SQLite export.")
                table.rows.append(row)
            elif _NUMBER.fullmatch(cells[0]) and (number == last_taken + 1 or not table.rows):
                raise _damaged(path, number)
            else:
                table = None
            last_taken = number
        if not table and _TOTAL_TIME.search(line) and (table := _table_under(line)):
            yield table
        if (passed := passed + len(line) * (not table)) > MAX_PREAMBLE_BYTES:
            return


def _figures(path: Path, table: _Table) -> pd.DataFrame:
    """With times in microseconds. Releases that name no unit print nanoseconds."""
    cells = pd.DataFrame(table.rows)
    numeric = cells.drop(columns=["name", *_SHAPES], errors="ignore").to_numpy().ravel()
    mark = decimal_mark(path, {cell.rstrip("%") for cell in numeric}, table.separator)

    def numbers(column: str, is_whole: bool) -> "pd.Series[float]":
        def number(text: str) -> float | None:
            return (is_whole and whole_number(text)) or parse_number(text.rstrip("%"), mark)

        return pd.Series(map(number, cells.get(column, [""] * len(cells))), dtype=float)

    def times(column: str) -> "pd.Series[float]":
        if not (scale := nanoseconds_in(unit := table.units.get(column) or "ns")):
            raise InputError(f"{path} gives its times in {unit[:20]!r}, which is no known unit. {_AGAIN}")
        return numbers(column, scale == 1) * scale / 1e3

    figures = cells.reindex(columns=["name", "category", *_SHAPES]).assign(
        total=times("total time"), longest=times("max"), calls=numbers("instances", True), share=numbers("time", False)
    )
    if not ((figures["calls"] >= 1) & (figures["calls"] % 1 == 0) & figures["total"].notna()).all():
        raise InputError(f"{path} has a row without a valid number of instances or total time. {_AGAIN}")
    is_sum = figures["name"].str.fullmatch("(grand )?total|sum", case=False)
    return figures.drop(index=figures.index[is_sum & (2 * figures["calls"] == figures["calls"].sum())])


def _missing_rows(path: Path, figures: pd.DataFrame) -> list[str]:
    """The top row's share tells the whole time. Some releases round shares down to whole numbers."""
    top, shares = figures.iloc[int(np.argmax(figures["total"]))], figures["share"]
    if not top["total"] or not shares.sum() > 1.01:  # fractions of 1 are a spreadsheet's
        return []
    rounding = 1 if (shares % 1 == 0).all() else 0.05
    held = figures["total"].sum() / top["total"]
    if not (top["share"] + rounding) * held < MIN_COVERED_PCT:
        return []
    return [
        f"The rows in {path.name} hold {top['share'] * held:.0f}% of their run's time, so it is cut short or rows were "
        "removed. Totals and shares cover only these kernels."
    ]


def _kernels(figures: pd.DataFrame) -> pd.DataFrame:
    """A table lists a kernel once for each shape, so names that were cut to the same text are different kernels."""
    rows = figures[figures["category"].isna() | figures["category"].astype(str).str.upper().str.endswith("KERNEL")]
    repeat = rows.groupby(["name", *_SHAPES], dropna=False).cumcount()
    names = rows["name"].where(
        (repeat == 0) | ~rows["name"].str.endswith(_CUT_NAME), rows["name"] + (repeat + 1).astype(str)
    )
    grid, block = (
        [",".join(text.split()) if isinstance(text, str) else None for text in rows[each]] for each in _SHAPES
    )
    return launch_table(
        kernel=names,
        duration_us=rows["total"],
        calls=rows["calls"],
        longest_us=rows["longest"].where((rows["longest"] > 0) & (rows["longest"] <= rows["total"])),
        grid=grid,
        block=block,
    )


def _is_other_summary(path: Path) -> bool:
    lines = islice(numbered_lines(path), LINES_SEARCHED)
    return any(_ANY_SUMMARY.search(line[:MAX_HEADER_CHARACTERS].lower()) for _, line in lines)


def read_summary(path: Path) -> Profile | None:
    """None if the file has no table of kernels."""
    if not (tables := [table for table in list(_tables(path)) if table.rows]):
        return None
    most = max(table.detail for table in tables)
    tables = [table for table in tables if table.detail == most]
    read = [_figures(path, table) for table in tables]
    runs = list({(*each["calls"], *each["total"]): each for each in read}.values())  # one table in two formats
    if (launches := pd.concat(map(_kernels, runs), ignore_index=True)).empty:
        return None
    notes = [note for figures in runs for note in _missing_rows(path, figures)]
    if len(runs) > 1:
        notes.append(f"{path.name} holds {len(runs)} summaries, and totals add them up. Split it to read one run.")
    if launches["kernel"].str.endswith(_CUT_NAME).any():
        notes.append("nsys cut long names to fit its columns. Run `nsys stats --format csv` for whole ones.")
    if any((nanoseconds_in(table.units["total time"] or "ns") or 0) > 1e3 for table in tables):
        notes.append("This summary rounds times to a coarse unit. Print it with `--timeunit ns` for exact ones.")
    return Profile(Device(vendor="nvidia"), launches, notes=list(dict.fromkeys(notes)))


def is_named_as_summary(path: Path) -> bool:
    return path.name.endswith(FORMS) and not path.name.startswith("._")


def read(path: Path) -> Profile | None:
    if path.is_dir():
        files = [each for form in FORMS for each in sorted(path.glob(f"*{form}")) if is_named_as_summary(each)]
        if len({each.name.removesuffix(form) for each in files for form in FORMS if each.name.endswith(form)}) > 1:
            raise InputError(f"{path} holds the `nsys stats` summaries of several runs. Pass one of these files.")
        profile = read(files[0]) if files and files[0].is_file() else None
        return profile and replace(profile, files=files)
    if (profile := read_summary(path)) is None and _is_other_summary(path):
        raise InputError(f"{path} is a summary from `nsys stats` in which no table lists a kernel. {_AGAIN}")
    return profile

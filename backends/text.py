"""Tables in text files as people save them: any separator or case, with blank rows and text above the header."""

import csv
import math
import re
from collections.abc import Iterable, Iterator, Set
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import TextIO

from stallwise.schemas.errors import InputError

MAX_PREAMBLE_BYTES = 16 << 20
MAX_CELL_CHARACTERS = 1 << 20
SEPARATORS = ",;\t|"
csv.field_size_limit(MAX_CELL_CHARACTERS)


def open_text(path: Path) -> TextIO:
    return path.open(encoding="utf-8-sig", errors="replace", newline="")


def numbered_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Counted from 1, each with its line end. A line longer than any cell comes in pieces."""
    with open_text(path) as file:
        yield from enumerate(iter(lambda: file.readline(MAX_CELL_CHARACTERS), ""), 1)


def split_line(line: str, separator: str) -> list[str]:
    """The cells of one line. A stray quote, as in a program's output, cannot swallow the lines below."""
    return next(csv.reader([line.rstrip("\r\n")], delimiter=separator, skipinitialspace=True))


def column_key(name: str) -> str:
    return name.strip().lower()


@dataclass(frozen=True)
class Header:
    path: Path
    columns: tuple[str, ...]  # in lower case, without surrounding spaces
    separator: str
    line: int  # counted from 1
    text: str  # of that line

    def rows(self) -> Iterator[tuple[int, list[str]]]:
        """The rows below the header that are not blank, each with its line number."""
        with open_text(self.path) as file:
            reader = csv.reader(islice(file, self.line, None), delimiter=self.separator, skipinitialspace=True)
            try:
                for row in reader:
                    if any(cell.strip() for cell in row):
                        yield self.line + reader.line_num, row
            except csv.Error as error:
                where = f"{self.path}, line {self.line + reader.line_num}"
                raise InputError(f"{where} is not valid CSV ({error}). Export the file again.") from None


def find_header(path: Path, *signatures: Set[str]) -> Header | None:
    """Finds the first line that has every column of one signature. Signatures are in lower case."""
    return header_among(path, numbered_lines(path), *signatures)


def header_among(path: Path, lines: Iterable[tuple[int, str]], *signatures: Set[str]) -> Header | None:
    hint = re.compile("|".join(re.escape(max(sorted(signature), key=len)) for signature in signatures))
    seen = 0
    for number, line in lines:
        if (seen := seen + len(line)) > MAX_PREAMBLE_BYTES:
            break
        if not hint.search(line.lower()):
            continue
        for separator in SEPARATORS:
            columns = tuple(map(column_key, split_line(line, separator)))
            if any(signature <= set(columns) for signature in signatures):
                return Header(path, columns, separator, number, line)
    return None


_GROUPING = str.maketrans("", "", " '\u2019\u00a0\u2009\u202f")
_PLAIN = {
    mark: re.compile(rf"[-+]?(\d*|[1-9]\d{{0,2}}(\{other}\d{{2,3}})*\{other}\d{{3}})(\{mark}\d*)?([eE][-+]?\d+)?")
    for mark, other in (".,", ",.")
}


def parse_number(text: str, decimal_mark: str = ".") -> float | None:
    """Reads a number whose digits may be grouped. Anything else, such as `n/a`, `-` or `nan`, is None."""
    text = text.strip().translate(_GROUPING)
    if not _PLAIN[decimal_mark].fullmatch(text):
        return None
    try:
        value = float(text.replace("," if decimal_mark == "." else ".", "").replace(",", "."))
    except ValueError:
        return None
    return value if math.isfinite(value) else None


def is_unclear(cell: str) -> bool:
    """Whether it is a number with either decimal mark, and not the same one, as 1.234 is."""
    return len({parse_number(cell, mark) for mark in ".,"} - {None}) == 2


def proofs_of_marks(cells: Iterable[str]) -> dict[str, str]:
    """By decimal mark, a cell that is a number only with that one."""
    readings = [(cell, [mark for mark in ".," if parse_number(cell, mark) is not None]) for cell in sorted(cells)]
    return {marks[0]: cell for cell, marks in reversed(readings) if len(marks) == 1}


def proven_mark(path: Path, proofs: dict[str, str]) -> str | None:
    if len(proofs) > 1:
        raise InputError(
            f"{path} mixes decimal marks, as in {proofs['.']!r} and {proofs[',']!r}. Export the file again."
        )
    return next(iter(proofs), None)


def decimal_mark(path: Path, cells: Set[str], separator: str = ",") -> str:
    """Tells from a file's numbers whether its decimal mark is a point or a comma."""
    mark = proven_mark(path, proofs_of_marks(cells))
    if not mark and separator == ";" and (unclear := min(filter(is_unclear, cells), default=None)):
        raise InputError(
            f"{path} is ambiguous: {unclear!r} may hold a decimal mark or a thousands separator. "
            "Save it with commas between cells and points as decimal marks."
        )
    return mark or "."

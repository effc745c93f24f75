"""The rows of a CSV file as Arrow tables, parsed by pyarrow block by block in threads."""

import os
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import accumulate, islice, pairwise, takewhile
from typing import Any, TextIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as arrow_compute
import pyarrow.csv as arrow_csv

from stallwise.backends.text import MAX_CELL_CHARACTERS, Header, column_key, split_line
from stallwise.schemas.errors import InputError

BLOCK_BYTES = 4 << 20
MIN_REPEATS = 6  # of the average line; below this, finding the distinct lines costs more than it saves
MAX_THREADS = 8
TALLY = "tally"
_CELL = pa.dictionary(pa.int32(), pa.binary())  # each distinct cell is kept once
_SHARED_COLUMNS = 3  # a row with as many of the header's names is a header


def _by_bytes(header: Header) -> TextIO:
    return header.path.open(encoding="latin-1", newline="")  # a character for each byte


def _block_edges(header: Header, size: int) -> list[int]:
    with _by_bytes(header) as file:
        edges = [sum(map(len, islice(iter(lambda: file.readline(MAX_CELL_CHARACTERS), ""), header.line)))]
        while edges[-1] < size:
            edges.append(min(file.seek(edges[-1] + BLOCK_BYTES) + len(file.readline(BLOCK_BYTES)), size))
    return edges


def _tally(block: Any, counts: Any = None) -> Any:
    names = block.column_names
    block = block.append_column("count", pa.array(np.ones(block.num_rows, np.int64)) if counts is None else counts)
    sums = block.group_by(names, use_threads=False).aggregate([("count", "sum")])
    return sums.rename_columns({"count_sum": TALLY})


class _Blocks:
    def __init__(self, header: Header, wanted: Sequence[str], tally: bool, unquoted: str | None) -> None:
        self._header, self._wanted, self._tally, self._unquoted = header, wanted, tally, unquoted
        self._is_spaced = header.separator + " " in header.text
        self._repeats = tally and header.columns[0] not in wanted  # a timestamp, which alone makes most lines differ

    def _parse(self, text: Any, on_other_width: Any = None) -> Any:
        columns, wanted = self._header.columns, self._wanted
        names = [name if columns.index(name) == at else f"{name} {at}" for at, name in enumerate(columns)]
        return arrow_csv.read_csv(
            pa.BufferReader(text),
            arrow_csv.ReadOptions(column_names=names, use_threads=False, block_size=len(text) + 1),
            arrow_csv.ParseOptions(delimiter=self._header.separator, invalid_row_handler=on_other_width),
            arrow_csv.ConvertOptions(include_columns=wanted, column_types=dict.fromkeys(wanted, _CELL)),
        )

    def _plain(self, text: Any) -> Any:
        """None if a row has another width, is of empty cells, or is a header."""
        with suppress(pa.ArrowInvalid):
            block = self._parse(text)
            keys = {cell.strip().lower() for chunk in block[0].chunks for cell in chunk.dictionary.to_pylist()}
            if not keys & {b"", self._wanted[0].encode()}:
                return block
        return None

    def _tally_of_lines(self, text: bytes) -> Any:
        """Parses each distinct line once, less the digits that it starts with. Hashing is cheaper than parsing."""
        lines = arrow_compute.split_pattern(pa.array([text]), b"\n").values[: -1 if text.endswith(b"\n") else None]
        distinct, counts = arrow_compute.ascii_ltrim(lines.view(pa.string()), "0123456789").value_counts().flatten()
        self._repeats = len(lines) >= MIN_REPEATS * len(distinct)
        block = self._plain(b"\n".join(distinct.view(pa.binary()).to_pylist()))
        return _tally(block, counts) if block is not None and block.num_rows == len(counts) else None

    def _fault(self, start: int, offset: int, what: str) -> InputError:
        with _by_bytes(self._header) as file:
            above = sum(1 for _ in takewhile(lambda end: end <= start, accumulate(map(len, file))))
        return InputError(f"{self._header.path}, line {above + offset + 1} {what}")

    def _mended(self, line: str, extra: int) -> str | None:
        """A line with too many cells, or too few."""
        if extra < 0:
            return "" if line.startswith(("#", "```")) else None
        separator = self._header.separator
        cells = line.split(separator)
        if self._unquoted and separator == ",":
            at = self._header.columns.index(self._unquoted)
            name = ",".join(cells[at : at + extra + 1])
            if name.rstrip().endswith((")", "]", ">", ".kd")) and '"' not in name:  # the commas were a signature's
                return ",".join([*cells[:at], f'"{name}"', *cells[at + extra + 1 :]])
        return None if "".join(cells[-extra:]).strip('" ') else separator.join(cells[:-extra])

    def _rows(self, start: int, lines: dict[int, str]) -> Any:
        odd: dict[str, int] = {}

        def note(row: Any) -> str:
            odd[row.text] = row.actual_columns - row.expected_columns
            return "skip"

        block = self._parse("\n".join([*lines.values(), "\n"]).encode(), note)
        if not odd:
            return block
        mended = {line: self._mended(line, extra) for line, extra in odd.items()}
        for line, extra in odd.items():
            if mended[line] is None or "\n" in line:
                first, width = line.partition("\n")[0], len(self._header.columns)
                raise self._fault(
                    start,
                    next((offset for offset, each in lines.items() if each == first), 0),
                    f"has {width + extra} cells where the header has {width} ({line[:30]!r}): the file is cut short, "
                    "damaged, has other text among its rows, or has commas inside numbers. Remove such text, copy "
                    "the file again, or capture with LC_ALL=C.",
                )
        return self._parse("\n".join([*(mended.get(line, line) or "" for line in lines.values()), "\n"]).encode())

    def _edited(self, start: int, text: bytes) -> Iterator[Any]:
        """Of a block that is not as a profiler writes it: the rows between each two headers."""
        columns, separator = self._header.columns, self._header.separator
        text = re.sub(rb'(^|%b) +"' % re.escape(separator).encode(), rb'\1"', text, flags=re.M)
        lines: dict[int, str] = {}
        for offset, line in enumerate(each.decode(errors="replace") for each in text.splitlines()):
            keys = tuple(map(column_key, split_line(line, separator))) if self._wanted[0] in line.lower() else ()
            if keys[1:] == columns[1:]:  # the first cell may have a byte order mark
                yield self._rows(start, lines)
                lines = {}
            elif len(set(columns).intersection(keys) - {""}) >= _SHARED_COLUMNS:
                what = "is the header of another table, which was appended. Split the file there."
                raise self._fault(start, offset, what)
            elif line.replace(separator, "").replace('"', "").strip():
                lines[offset] = line
        yield self._rows(start, lines)

    def read(self, start: int, text: bytes) -> list[Any]:
        """One table, and one more for each repeat of the header."""
        if self._repeats and not self._is_spaced and (block := self._tally_of_lines(text)) is not None:
            return [block]
        block = None if self._is_spaced else self._plain(text)
        blocks = list(self._edited(start, text)) if block is None else [block]
        return list(map(_tally, blocks)) if self._tally else blocks


def read_blocks(header: Header, wanted: Sequence[str], tally: bool, unquoted: str | None) -> list[list[Any]]:
    """Each block's tables, between which the header came again."""
    blocks = _Blocks(header, wanted, tally, unquoted)
    with (
        pa.OSFile(os.fsencode(header.path)) as file,
        ThreadPoolExecutor(min(MAX_THREADS, pa.cpu_count())) as pool,
    ):
        spans = pairwise(_block_edges(header, file.size()))
        return list(pool.map(lambda span: blocks.read(span[0], file.read_at(span[1] - span[0], span[0])), spans))

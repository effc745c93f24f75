"""The columns of a large CSV file as texts and numbers. A number that may have been misread is refused or named."""

import re
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import accumulate, islice
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as arrow_compute
from numpy.typing import NDArray

from stallwise.backends.csv_blocks import TALLY, read_blocks
from stallwise.backends.text import Header, decimal_mark, parse_number, proofs_of_marks
from stallwise.schemas.errors import InputError

MAX_CSV_BYTES = 32 << 30
_MAX_DIGITS = 20  # of a 64-bit number
_ABSENT = {"", "-", "n/a", "na", "nan", "-nan", "null", "none", "inf", "-inf"}
_GROUPED = re.compile(r"\d{1,3}(\D\d{3}){2,}")
_UNCLEAR = r"^\s*[1-9]\d{0,2}\.\d{3}\s*$"  # a fraction, or thousands
_FEW_DIGITS = r"^\s*\d([.,]\d{1,2})?E\+(0?[6-9]|[1-9]\d)\s*$"  # as a spreadsheet shows a long number


class RoundedError(InputError):
    """A spreadsheet has turned long whole numbers into the likes of 8.1097E+14."""


class NoRowsError(InputError):
    """The file has only its header."""


class Table:
    """Some columns of a CSV file. The first of them is one that no row leaves empty.

    With `tally`, equal rows of a block are kept once and counted. `unquoted` names a column in which old
    writers left commas unquoted.
    """

    def __init__(self, header: Header, wanted: Sequence[str], tally: bool = False, unquoted: str | None = None):
        self.path, self._separator = header.path, header.separator
        if self.path.stat().st_size > MAX_CSV_BYTES:
            raise InputError(f"{self.path} is over {MAX_CSV_BYTES >> 30} GiB. Capture a shorter run.")
        self.names = [name for name in dict.fromkeys(wanted) if name in header.columns]
        self.headers: list[int] = []  # the rows above which the header comes again
        self.notes: list[str] = []  # on the columns that were read so far
        blocks, rows = [], 0
        for parts in read_blocks(header, self.names, tally, unquoted):
            *repeats, rows = islice(accumulate((part.num_rows for part in parts), initial=rows), 1, None)
            self.headers += repeats
            blocks += parts
        self.headers = sorted(set(self.headers) - {0, rows})
        if not rows:
            raise NoRowsError(
                f"{self.path} has a header and no rows: nothing was recorded. Check that the program launches a "
                "kernel that the filter matches, and capture it again."
            )
        self._table = pa.concat_tables(blocks)

    def __len__(self) -> int:
        return int(self._table.num_rows)

    def tallies(self) -> NDArray[np.int64]:
        return np.asarray(self._table[TALLY].to_numpy())

    def _column(self, name: str) -> tuple[Any, NDArray[np.int32]]:
        column = self._table[name].combine_chunks()
        return column.dictionary, column.indices.to_numpy()

    def _plain_numbers(self, name: str, kind: Any) -> NDArray[Any] | None:
        """Block by block: merging the distinct cells of timestamps or ids costs more than converting them."""
        blocks = []
        for chunk in self._table[name].chunks:
            if (values := _cast(chunk.dictionary, kind)) is None:
                return None
            blocks.append(values[chunk.indices.to_numpy()])
        return np.concatenate(blocks)

    def texts(self, name: str, clean: Callable[[str], str] = str) -> pd.Categorical:
        distinct, codes = self._column(name)
        merged, texts = pd.factorize(np.array([clean(text) for text in _decoded(distinct)], dtype=object))
        return pd.Categorical.from_codes(merged[codes], pd.Index(texts, dtype=object))

    def _matching(self, name: str, pattern: str) -> list[str]:
        blocks = (chunk.dictionary for chunk in self._table[name].chunks)
        return [
            text
            for cells in blocks
            for text in _decoded(cells.filter(arrow_compute.match_substring_regex(cells, pattern)))
        ]

    @cached_property
    def _marked(self) -> set[str]:
        return {text for name in self.names for text in self._matching(name, "[.,]")}

    @cached_property
    def _mark(self) -> str:
        return decimal_mark(self.path, self._marked, self._separator)

    def _number(self, name: str, text: str) -> float:
        value = parse_number(text, self._mark)
        if value is None and text.lower() not in _ABSENT:
            raise InputError(
                f"{self.path} has {text[:40]!r} in column {name}, where a number belongs. Copy or capture it again."
            )
        return np.nan if value is None else value

    def is_text(self, name: str) -> bool:
        return not any(re.search(rb"^[\s.+-]*\d", cell) for cell in self._column(name)[0].to_pylist())

    def numbers(self, name: str) -> NDArray[np.float64]:
        """NaN where the cell or the whole column is absent."""
        if name not in self.names:
            return np.full(len(self), np.nan)
        if (values := self._plain_numbers(name, pa.int64())) is not None:
            return values.astype(np.float64)
        if self._separator == "," and not self._matching(name, _UNCLEAR):
            values = self._plain_numbers(name, pa.float64())
        if values is None:
            distinct, codes = self._column(name)
            values = np.array([self._number(name, text) for text in _decoded(distinct)])[codes]
        if not self.notes and (rounded := self._matching(name, _FEW_DIGITS)):
            self.notes.append(f"{self._rounding(name, rounded[0])}, so figures from it have at most three digits.")
        return np.where(np.isfinite(values), values, np.nan)

    def integers(self, name: str) -> NDArray[np.float64]:
        """As `numbers`, of a column in which a fraction can only be a misread separator."""
        values = self.numbers(name)
        if len(fractions := values[values > np.floor(values)]):
            raise InputError(
                f"{self.path} has {fractions[0]:g} in column {name}, where a whole number belongs. If its point is a "
                "thousands separator, save the file without those."
            )
        if (unclear := self._matching(name, _UNCLEAR) if name in self.names else []) and not proofs_of_marks(
            self._marked
        ):
            raise InputError(
                f"{self.path} is ambiguous: {unclear[0]!r} in column {name} may hold a decimal mark or a thousands "
                "separator. Save whole numbers without either."
            )
        return values

    def check_fractions(self, name: str) -> None:
        """Of a column that was written with six decimals, which a spreadsheet in another locale takes for thousands."""
        if not (grouped := self._matching(name, r"^\d{1,3}(\.\d{3}){2,}$")):
            return
        smaller = self._matching(name, r"^[1-9][\d.]{0,6}(,\d*)?$")
        if not smaller and not any(
            self._matching(other, r"^\d{1,3}(\.\d{3})+$") for other in self.names if other != name
        ):
            raise InputError(
                f"{self.path} has {grouped[0]!r} in column {name}: a spreadsheet seems to have taken decimal points "
                "for thousands separators. Pass the file as the profiler wrote it."
            )

    def _rounding(self, name: str, text: str) -> str:
        return f"A spreadsheet has rounded column {name} of {self.path.name}, as in {text[:40]}"

    def _whole_number(self, name: str, text: str) -> int:
        digits = re.sub(r"\D" if _GROUPED.fullmatch(text) else r"[.,]0*$", "", text)
        if digits.isdecimal() and len(digits) <= _MAX_DIGITS and not re.search(_UNCLEAR, text.replace(",", ".")):
            value = int(digits)
        elif np.isnan(number := self._number(name, text)):
            return 0
        elif _is_rounded(text):
            raise RoundedError(self._rounding(name, text))
        else:
            value = round(number)
        if not 0 <= value < 1 << 64:
            raise InputError(f"{self.path} has {text[:40]!r} in column {name}, which is out of range. Copy it again.")
        return value

    def whole_numbers(self, name: str) -> NDArray[np.uint64]:
        """Exact to 64 bits, as timestamps and masks need. An absent cell is 0."""
        if (values := self._plain_numbers(name, pa.uint64())) is not None:
            return values
        distinct, codes = self._column(name)
        return np.array([self._whole_number(name, text) for text in _decoded(distinct)], dtype=np.uint64)[codes]


def _is_rounded(text: str) -> bool:
    match = re.fullmatch(r"\d[.,]?(\d*)[eE]\+?(\d{1,3})", text)
    return bool(match and len(match[1]) < int(match[2]) - 1)


def _decoded(cells: Any) -> list[str]:
    return [cell.decode(errors="replace").strip() for cell in cells.to_pylist()]


def _cast(cells: Any, kind: Any) -> NDArray[Any] | None:
    try:
        return np.asarray(cells.cast(pa.string()).cast(kind).to_numpy())
    except pa.ArrowInvalid:
        return None

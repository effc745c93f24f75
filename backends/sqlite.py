"""A profiler's SQLite file, read-only and by named columns: others hold the program's environment."""

import sqlite3
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from stallwise.schemas.errors import DamagedError, InputError
from stallwise.schemas.timeline import NO_ROW

MAGIC = b"SQLite format 3\0"
MAX_ROWS = 20_000_000
MAX_QUERY_S = 300.0  # views are the file's own SQL, which need not end
_MODE_OFFSET, _LOG_MODE = 18, b"\2"  # in the header
_BLOCK_ROWS = 50_000
_STEPS_BETWEEN_CHECKS = 100_000


def log_of(path: Path) -> Path:
    return Path(f"{path.resolve()}-wal")


def _bytes_at(path: Path, offset: int, count: int) -> bytes:
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(count)


def _is_in_log_mode(path: Path) -> bool:
    return _bytes_at(path, _MODE_OFFSET, 1) == _LOG_MODE


def _has_log(path: Path) -> bool:
    return _is_in_log_mode(path) and log_of(path).is_file() and log_of(path).stat().st_size > 0


def _uri(path: Path) -> str:
    """Unless the file is immutable, SQLite applies any log beside it, even another's, and creates one that it lacks."""
    is_alone = (_is_in_log_mode(path) or log_of(path).exists()) and not _has_log(path)
    return f"{path.resolve().as_uri()}?mode=ro{'&immutable=1' if is_alone else ''}"


def _check_size(path: Path, connection: sqlite3.Connection) -> None:
    """SQLite notices missing pages, but fills a partial one with zeros, and ignores what follows the last."""
    page, pages = (connection.execute(f"PRAGMA {name}").fetchone()[0] for name in ("page_size", "page_count"))
    if pages and _bytes_at(path, page * pages, len(MAGIC)) == MAGIC:
        raise InputError(f"{path} holds several databases joined together. Pass one of the original files.")
    if path.stat().st_size % page:
        raise sqlite3.DatabaseError("its last page is incomplete")


@dataclass(frozen=True)
class Database:
    """Tables and columns vary by version: a missing table has no rows. `where` is our own SQL, never a user's."""

    path: Path
    connection: sqlite3.Connection

    @property
    def notes(self) -> list[str]:
        if not _has_log(self.path):
            return []
        return [
            f"{self.path.name} was read with its write-ahead log, {log_of(self.path).name}. Its writer has not closed "
            "it, so the end of the run may be missing."
        ]

    def columns(self, table: str) -> set[str]:
        return {name for (name,) in self.connection.execute("SELECT name FROM pragma_table_info(?)", (table,))}

    def _blocks(self, table: str, wanted: Sequence[str], absent: str, where: str) -> Iterator[list[Any]]:
        if not (present := self.columns(table)):
            return
        cells = ", ".join(f"IFNULL(`{name}`, {absent})" if name in present else absent for name in wanted)
        cursor, seen = self.connection.execute(f"SELECT {cells} FROM `{table}` WHERE {where}"), 0
        while rows := cursor.fetchmany(_BLOCK_ROWS):
            if (seen := seen + len(rows)) > MAX_ROWS:
                raise InputError(f"{self.path} has over {MAX_ROWS:,} rows in {table}. Capture a shorter run.")
            yield rows

    def select(self, table: str, wanted: Sequence[str], where: str = "1") -> pd.DataFrame:
        """A missing column is all None."""
        blocks = [pd.DataFrame(rows, columns=list(wanted)) for rows in self._blocks(table, wanted, "NULL", where)]
        return pd.concat(blocks, ignore_index=True) if blocks else pd.DataFrame(columns=list(wanted))

    def integers(self, table: str, wanted: Sequence[str], where: str = "1") -> pd.DataFrame:
        """Exact to 64 bits. A missing cell or column is NO_ROW."""
        blocks = [np.array(rows, dtype=np.int64) for rows in self._blocks(table, wanted, str(NO_ROW), where)]
        return pd.DataFrame(np.concatenate([np.empty((0, len(wanted)), np.int64), *blocks]), columns=list(wanted))


@contextmanager
def open_database(path: Path) -> Iterator[Database]:
    """Within it, a cell of the wrong type is the file's fault, and raises InputError."""
    deadline = time.monotonic() + MAX_QUERY_S
    try:
        with closing(sqlite3.connect(_uri(path), uri=True)) as connection:
            connection.text_factory = lambda text: text.decode(errors="replace")
            connection.set_progress_handler(lambda: time.monotonic() > deadline, _STEPS_BETWEEN_CHECKS)
            _check_size(path, connection)
            yield Database(path, connection)
    except (sqlite3.Error, ValueError, TypeError, OverflowError, RecursionError) as error:
        if time.monotonic() > deadline:
            raise InputError(f"{path} took over {MAX_QUERY_S:g} s to query. Capture a shorter run.") from None
        if getattr(error, "sqlite_errorname", "").startswith(("SQLITE_CANTOPEN", "SQLITE_READONLY")):
            raise InputError(
                f"{path} cannot be opened read-only: its writer left a -wal or -journal file beside it. Copy both to a "
                "folder that you can write to, and run `sqlite3 FILE vacuum` on the copy."
            ) from None
        cause = str(error)[:120] if isinstance(error, sqlite3.Error) else "a cell holds the wrong kind of value"
        raise DamagedError(
            f"{path} is a database that is cut short, damaged or still being written ({cause}). "
            "Copy it again once the profiler has finished."
        ) from None

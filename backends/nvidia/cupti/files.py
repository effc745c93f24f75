"""The two files that the library writes for each process. collector.h describes their writer."""

import json
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stallwise.schemas.errors import DamagedError, InputError

FACTS_SUFFIX = ".cupti-facts"
EVENTS_SUFFIX = ".cupti-events"
FORMAT = 1
EVENT = np.dtype(
    [
        ("start_ns", "<i8"),
        ("end_ns", "<i8"),
        ("bytes", "<u8"),  # for a kernel, the call that was captured for it; for an operator, its sequence number + 1
        ("type", "<u2"),
        ("device", "<u2"),
        ("lane", "<u4"),  # a stream or a thread
        ("correlation", "<u4"),
        ("name", "<u4"),
        ("detail", "<u4", 6),  # a kernel's grid and block; a copy's kind, source and destination; a stack
    ]
)
MAX_FILE_BYTES = 1 << 30  # twice what the collector writes
MAX_LATE_EVENTS = 100  # other threads can add a few after the count was written
MAX_ERROR_CHARACTERS = 160
RECORD_AGAIN = "Record the program again."
_ONE_RECORDING = "Pass one recording's own files."


class Type(IntEnum):
    KERNEL = 1
    COPY = 2
    SET = 3
    CALL = 4
    RANGE_START = 5
    RANGE_END = 6
    HOST_SPAN = 7
    DETAIL_START = 8
    DETAIL_END = 9
    PAUSE = 10
    DUE = 11  # up to 12 launches that CUPTI owes a record; expect_record in calls.c packs them
    REFUSED = 12  # a launch that failed, and so owes none
    OPERATOR = 13  # end_operator in operators.c fills it


@dataclass
class ProcessFiles:
    path: Path  # of the facts
    facts: defaultdict[str, list[list[Any]]]  # the values of each line, by its first word

    def last(self, fact: str) -> Any:
        return self.facts[fact][-1][0] if self.facts[fact] else None

    @property
    def cupti_error(self) -> str:
        """In CUPTI's own words, where it gave any."""
        said = (text for number, text in self.facts["text"] if number == self.last("cupti_said"))
        words = f": {str(text)[:MAX_ERROR_CHARACTERS].strip()}" if (text := next(said, None)) else ""
        return f"its error {self.facts['unavailable'][-1][1]}{words}"

    @property
    def events_path(self) -> Path:
        return self.path.with_suffix(EVENTS_SUFFIX)

    def events(self) -> NDArray[np.void]:
        """Up to the last whole one."""
        path = self.events_path
        events = np.fromfile(path, EVENT, _checked_size(path) // EVENT.itemsize)
        if (events["type"] > max(Type)).any():
            raise InputError(f"{path} is damaged: it has records that the collector does not write. Copy it as binary.")
        if (ended := self.last("ended")) is not None and len(events) - ended >= max(ended, MAX_LATE_EVENTS):
            raise InputError(f"{path} holds far more than its process recorded. {_ONE_RECORDING}")
        return events[events["type"] > 0] if not events["type"].all() else events  # a broken copy leaves zeros


def _checked_size(path: Path) -> int:
    if not path.is_file():
        raise InputError(f"{path} is missing. Copy the whole folder of the recording.")
    if (size := path.stat().st_size) > MAX_FILE_BYTES:
        raise InputError(f"{path} is over the limit of {MAX_FILE_BYTES >> 30} GiB. Record a shorter run.")
    return size


def read_facts(path: Path) -> ProcessFiles:
    """Up to the last whole line."""
    _checked_size(path)
    facts = defaultdict(list)
    *lines, rest = path.read_text("utf-8-sig", "replace").split("\n")
    with suppress(ValueError, RecursionError):
        lines.append(json.dumps(json.loads(rest)))
    try:
        for line in lines:
            if line.strip():
                fact, *values = json.loads(line)
                facts[fact].append(values)
        process = ProcessFiles(path, facts)
        version = process.last("format")
    except (ValueError, TypeError, IndexError, RecursionError):
        raise DamagedError(f"{path} is damaged: a line is not as the collector writes it. {RECORD_AGAIN}") from None
    if len(facts["format"]) > 1:
        raise InputError(f"{path} holds several recordings joined together. {_ONE_RECORDING}")
    if any(facts.values()) and version != FORMAT:
        raise InputError(f"{path} is not in format {FORMAT}, which this stallwise reads. {RECORD_AGAIN}")
    return process


def processes_in(folder: Path) -> list[ProcessFiles]:
    found = (path for suffix in (FACTS_SUFFIX, EVENTS_SUFFIX) for path in folder.glob(f"*{suffix}"))
    shown = {path.with_suffix(FACTS_SUFFIX) for path in found if not path.name.startswith("._")}  # as macOS adds
    return [read_facts(path) for path in sorted(shown)]


def numbered(processes: list[ProcessFiles]) -> dict[int, ProcessFiles]:
    """By their ids in a timeline. One whose own id is taken, by a process on another node, gets the next free one."""
    by_id: dict[int, ProcessFiles] = {}
    for process in processes:
        process_id = int(process.last("process") or 0)
        while process_id in by_id:
            process_id += 1
        by_id[process_id] = process
    return by_id

"""Events as tables."""

import re
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import msgspec
import numpy as np
import pandas as pd
from numpy.typing import NDArray

from stallwise.backends.timelines.chrome_trace.document import Event
from stallwise.backends.timelines.nesting import Rows
from stallwise.backends.timelines.unmeasured import Unmeasured
from stallwise.schemas.counters import Device
from stallwise.schemas.timeline import NO_ROW, RANGE_COLUMNS, Direction, Timeline, table_of

NS_PER_US = 1000
MAX_TIME_US = 4e15  # the year 2096; a start plus a duration still fits 64 bits of nanoseconds
_LAST_NUMBER = re.compile(r"(\d{1,18})\D*$")
_DIRECTIONS: tuple[tuple[Direction, str], ...] = (
    ("to_device", r"H(to|2)[DA]"),
    ("to_host", r"[DA](to|2)H"),
    ("peer", r"P(to|2)P"),
    ("on_device", r"[DA](to|2)[DA]"),
)

Args = TypeVar("Args")


@dataclass
class Trace:
    """One recording. Its tables' `process` is not filled in yet."""

    timeline: Timeline
    device: Device
    base_ns: int | None  # from 1970 to the zero of its times; None if the file does not say
    pid: int | None = None
    rank: int | None = None
    world_size: int | None = None
    notes: list[str] = field(default_factory=list)
    unmeasured: Unmeasured = field(default_factory=Unmeasured)


def objects(values: Sequence[Any]) -> NDArray[np.object_]:
    """One cell for each value, even if they are lists."""
    return np.fromiter(values, object, len(values))


class _Converted(dict[Any, Any]):
    def __init__(self, convert: Callable[[Any], Any]) -> None:
        self._convert = convert

    def __missing__(self, value: Any) -> Any:
        return self.setdefault(value, self._convert(value))


def each_distinct(values: Sequence[Any] | NDArray[Any], convert: Callable[[Any], Any]) -> NDArray[np.object_]:
    """Converts each distinct value once, so that equal cells share their object too."""
    return np.fromiter(map(_Converted(convert).__getitem__, values), object, len(values))


def row_number(label: int | str | None) -> int:
    """Of a pid or tid, which may be text such as `stream 7`."""
    if label is None:
        return NO_ROW
    if isinstance(label, int) and label.bit_length() < np.iinfo(np.int64).bits:
        return label
    found = _LAST_NUMBER.search(str(label)[-64:])
    return int(found[1]) if found else zlib.crc32(str(label).encode())


def integers(values: Sequence[int | None]) -> Rows:
    return np.array([NO_ROW if value is None else value for value in values], np.int64)


def nanoseconds(microseconds: Sequence[float | None]) -> Rows:
    """The fraction is scaled apart from the rest, since their product does not fit a double."""
    values = np.array(microseconds, float)
    if not (np.abs(values) < MAX_TIME_US).all():
        raise msgspec.ValidationError("an event's `ts` or `dur` is missing or out of range")
    whole = np.floor(values)
    result: Rows = whole.astype(np.int64) * NS_PER_US + np.rint((values - whole) * NS_PER_US).astype(np.int64)
    return result


def stretch(start_ns: int, end_ns: int) -> pd.DataFrame:
    """With RANGE_COLUMNS, and no row unless it has a length."""
    return table_of(RANGE_COLUMNS, {"start_ns": [start_ns], "end_ns": [end_ns]} if end_ns > start_ns else None)


def direction_of(copy_name: str) -> Direction | None:
    return next((direction for direction, pattern in _DIRECTIONS if re.search(pattern, copy_name)), None)


def args_of(events: Sequence[Event], kind: type[Args]) -> list[Args]:
    text = b"[" + b",".join([event.args for event in events]) + b"]"
    wanted: Any = list[kind | None]  # type: ignore[valid-type]
    found = msgspec.json.decode(text.decode(errors="replace"), type=wanted, strict=False)
    empty = kind()
    return [empty if each is None else each for each in found]


class Intervals:
    """Events in order of their start, an enclosing one before those inside it."""

    def __init__(self, events: Sequence[Event]) -> None:
        starts = nanoseconds([event.ts for event in events])
        # Kineto gives a negative duration to what had not ended when the recording did.
        ends = starts + np.maximum(nanoseconds([event.dur for event in events]), 0)
        order = np.lexsort((-ends, starts))
        self.starts, self.ends = starts[order], ends[order]
        self.events: list[Event] = objects(events)[order].tolist()
        self.threads: Rows = each_distinct([event.tid for event in events], row_number).astype(np.int64)[order]
        self.names = each_distinct([event.name for event in events], str)[order]

    def args(self, kind: type[Args]) -> list[Args]:
        return args_of(self.events, kind)

    def table(self, columns: Mapping[str, type], **given: Any) -> pd.DataFrame:
        own = {"start_ns": self.starts, "end_ns": self.ends, "thread": self.threads, "name": self.names}
        return table_of(columns, {name: values for name, values in own.items() if name in columns} | given)

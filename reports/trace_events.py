"""Chrome's JSON trace format, as Perfetto reads it."""

import heapq
from collections.abc import Iterator
from typing import Any

import msgspec
import pandas as pd

from stallwise.schemas.plain_text import harmless
from stallwise.schemas.units import clip

MAX_TEXT_CHARACTERS = 200
MAX_DEPTH = 100
_OPENING = b'{"otherData":{"writtenBy":"stallwise write_report"},"displayTimeUnit":"ns","traceEvents":[\n'


def _lanes(starts: list[int], ends: list[int], depth: int) -> Iterator[int]:
    """Perfetto drops a slice that overlaps another without lying inside it, so that one gets a further lane."""
    around: list[int] = []
    further: list[tuple[int, int]] = []  # a heap of when each lane is free
    for start, end in zip(starts, ends, strict=True):
        while around and around[-1] <= start:
            around.pop()
        if not around or (end <= around[-1] and len(around) < depth):
            around.append(end)
            yield 0
        else:
            lane = heapq.heappop(further)[1] if further and further[0][0] <= start else len(further) + 1
            heapq.heappush(further, (end, lane))
            yield lane


def _plain(column: "pd.Series[Any]") -> list[Any]:
    """With None for what is missing."""
    codes, distinct = pd.factorize(column)
    values = [
        clip(harmless(each), MAX_TEXT_CHARACTERS) if isinstance(each, str) else each for each in distinct.tolist()
    ]
    return [values[code] if code >= 0 else None for code in codes.tolist()]


class TraceEvents:
    """Groups are the format's processes and tracks its threads. Both are shown in the order in which they are added."""

    def __init__(self, origin_ns: int) -> None:
        self._origin_ns, self._track = origin_ns, 0
        self._groups: dict[str, int] = {}
        self._events: list[bytes] = []

    def _declare(self, kind: str, name: str, index: int, **ids: int) -> None:
        for key, args in (("name", {"name": harmless(name)}), ("sort_index", {"sort_index": index})):
            self._events.append(msgspec.json.encode({"ph": "M", "name": f"{kind}_{key}", **ids, "args": args}))

    def add(self, group: str, track: str, category: str, slices: pd.DataFrame, nested: bool = False) -> None:
        """`slices` has start_ns, end_ns and name. Its other columns are shown when a slice is selected."""
        if slices.empty:
            return
        if group not in self._groups:
            self._groups[group] = len(self._groups) + 1
            self._declare("process", group, len(self._groups), pid=len(self._groups))
        slices = slices.sort_values(["start_ns", "end_ns"], ascending=[True, False], kind="stable")
        starts, ends = ((slices.pop(edge) - self._origin_ns).tolist() for edge in ("start_ns", "end_ns"))
        lanes = list(_lanes(starts, ends, MAX_DEPTH if nested else 1))
        # A track with the number of its group would be shown as a main thread.
        pid, first = self._groups[group], self._track + 1_000_000
        for lane in range(max(lanes) + 1):
            self._declare("thread", track + " (overlapping)" * bool(lane), first + lane, pid=pid, tid=first + lane)
        self._track += max(lanes) + 1
        names, keys = _plain(slices.pop("name")), list(slices)
        for start, end, lane, name, *values in zip(
            starts, ends, lanes, names, *(_plain(slices[key]) for key in keys), strict=True
        ):
            args = {key: value for key, value in zip(keys, values, strict=True) if value not in (None, "")}
            event = {"ph": "X", "cat": category, "name": name or category, "pid": pid, "tid": first + lane}
            times = {"ts": start / 1e3, "dur": (end - start) / 1e3}
            self._events.append(msgspec.json.encode({**event, **times, "args": args}))

    def encode(self) -> bytes:
        return b"".join([_OPENING, b",\n".join(self._events), b"\n]}\n"])

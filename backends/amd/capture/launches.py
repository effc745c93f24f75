"""Finding a surveyed launch again, in the terms of rocprofv3's filters."""

import csv
import shutil
from collections.abc import Iterator, Mapping, Set
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from stallwise.backends.amd.capture.output import process_of
from stallwise.backends.text import find_header, open_text
from stallwise.schemas.capture import CaptureRequest, Target
from stallwise.schemas.errors import CaptureError

SURVEY = "survey"
KERNEL_TRACES = "*_kernel_trace.csv"


class TracedLaunch(NamedTuple):
    id: int  # rises in the order of launching, within a process
    kernel: str
    kernel_id: str
    start_ns: int
    duration_ns: int
    shape: tuple[str, ...]


@dataclass(frozen=True)
class LaunchFilter:
    """How rocprofv3 is told of one launch: by name, and by a count that it keeps for each compiled kernel.

    Kernels that share a name (a JIT's variants, or one kernel on several GPUs) each have such a launch. All of
    these `matches` are collected, and ours is the one at `position`.
    """

    kernel: str
    iteration: int  # from 1
    matches: int = 1
    position: int = 0

    @property
    def regex(self) -> str:
        """For the demangled name, which rocprofv3 both prints and filters on, in ECMAScript syntax."""
        escaped = "".join(f"\\{mark}" if mark in r"^$\.*+?()[]{}|" else mark for mark in self.kernel)
        return rf"^{escaped}(\.kd)?$"

    def options(self, iterations: str | None = None) -> list[str]:
        return ["--kernel-include-regex", self.regex, "--kernel-iteration-range", iterations or str(self.iteration)]

    def missed(self) -> CaptureError:
        return CaptureError(
            f"The program ended normally, but rocprofv3 collected nothing for the kernel's launch {self.iteration} "
            "(counted from 1). Make the program launch the same kernels in every run, or pick an earlier `launch`."
        )

    def others(self, dispatch_ids: Set[int]) -> set[int]:
        """Of the dispatches that one process collected, those of the other kernels of this name."""
        if len(dispatch_ids) != self.matches:
            raise CaptureError(
                f"{self.matches} compiled kernels share this name, and the program launched them differently this "
                "time, so the chosen one cannot be told apart. Pin the autotuner's choice, or give each its own name."
            )
        return set(dispatch_ids) - {sorted(dispatch_ids)[self.position]}


def records(path: Path, *columns: str) -> Iterator[dict[str, str]]:
    """Whole rows only: the reader is the one to complain of a damaged file."""
    if path.exists() and (header := find_header(path, set(columns))):
        for _, row in header.rows():
            if len(row) == len(header.columns):
                yield dict(zip(header.columns, row, strict=True))


def _dispatches(path: Path) -> list[TracedLaunch]:
    return sorted(
        TracedLaunch(
            int(row["dispatch_id"]),
            row["kernel_name"].removesuffix(".kd"),
            row["kernel_id"],
            int(row["start_timestamp"]),
            int(row["end_timestamp"]) - int(row["start_timestamp"]),
            tuple(value for column, value in row.items() if column.startswith(("grid_size", "workgroup_size"))),
        )
        for row in records(path, "dispatch_id", "kernel_name")
    )


def copy_dispatches(source: Path, copy: Path, kept: Mapping[Path, Set[int]]) -> None:
    """Copies these tables with only these dispatches, and with their agents and logs. The originals stay whole."""
    for table, ids in kept.items():
        folder = copy / table.parent.relative_to(source)
        folder.mkdir(exist_ok=True)
        for companion in (*table.parent.glob(f"{process_of(table)}_agent_info.csv"), *table.parent.glob("*.log")):
            shutil.copy(companion, folder)
        with open_text(table) as original, (folder / table.name).open("w", encoding="utf-8", newline="") as file:
            rows, writer = csv.reader(original), csv.writer(file)
            writer.writerow(header := next(rows))
            column = [name.lower() for name in header].index("dispatch_id")
            writer.writerows(row for row in rows if len(row) == len(header) and int(row[column]) in ids)


def narrows(request: CaptureRequest) -> bool:
    return bool(request.launch_skip or request.launch_count or request.range_name)


def _find(target: Target, listed: Path) -> tuple[str, TracedLaunch] | None:
    """The target's table and row. Its duration tells the processes apart."""
    found = []
    for trace in sorted(listed.glob(f"*-rank{target.rank}_kernel_trace.csv")) or sorted(listed.glob(KERNEL_TRACES)):
        named = sorted((each for each in _dispatches(trace) if each.kernel == target.kernel), key=lambda d: d.start_ns)
        if target.occurrence < len(named):
            found.append((trace.name, named[target.occurrence]))
    return min(found, key=lambda each: abs(each[1].duration_ns / 1000 - (target.duration_us or 0)), default=None)


def filter_for(target: Target, folder: Path) -> LaunchFilter:
    """Counts in the whole run, whatever the window."""
    found = _find(target, folder / SURVEY)
    if not found:
        raise CaptureError("The first run's kernel trace no longer lists this launch. Run the command again.")
    trace, ours = found
    variants: dict[str, list[TracedLaunch]] = {}
    for dispatch in _dispatches(folder / SURVEY / trace):
        if dispatch.kernel == ours.kernel:
            variants.setdefault(dispatch.kernel_id, []).append(dispatch)
    own = variants[ours.kernel_id]
    if target.autotuned:
        # A tuner runs its trials by the clock, so only an early launch has the same number in every run.
        ours = [dispatch for dispatch in own if dispatch.shape == ours.shape][:2][-1]
    index = own.index(ours)
    matches = sorted(launches[index] for launches in variants.values() if index < len(launches))
    return LaunchFilter(target.kernel, index + 1, len(matches), matches.index(ours))


def busy_s(folder: Path) -> float:
    """The time of all surveyed launches."""
    rows = (row for trace in (folder / SURVEY).glob(KERNEL_TRACES) for row in records(trace, "dispatch_id"))
    return sum(int(row["end_timestamp"]) - int(row["start_timestamp"]) for row in rows) / 1e9

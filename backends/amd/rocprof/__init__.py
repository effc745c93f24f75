"""Reads what rocprofv3, legacy rocprof and rocprof-compute write, thread traces apart."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from stallwise.backends.amd.rocprof import files
from stallwise.backends.amd.rocprof.assembly import assemble
from stallwise.backends.amd.rocprof.csv_files import NotKernelsError
from stallwise.backends.amd.rocprof.files import ForeignError, Kind, Source
from stallwise.backends.amd.rocprof.joining import merge_files
from stallwise.backends.amd.rocprof.neighbours import disagreement, is_later_pass
from stallwise.backends.amd.rocprof.runs import Run
from stallwise.backends.ranks import rank_in_name
from stallwise.schemas.errors import InputError
from stallwise.schemas.profile import Profile
from stallwise.schemas.units import first_few

MAX_PROBLEM_NOTES = 3
MAX_NAMES_SHOWN = 12
MAX_CHECKED_BYTES = 32 << 20  # of a file that is read only to see that it repeats the others
_PID = re.compile(r"(?:.*[_.-])?(\d{1,9})_")


def _label(run: Run, root: Path) -> None:
    if (rank := rank_in_name(str(run.path.relative_to(root)))) is not None:
        run.rank = rank
    if run.process is None and (pid := _PID.fullmatch(files.prefix(run.path))):
        run.process = int(pid[1])


def _calls_alone(path: Path, runs: list[Run]) -> InputError:
    """A process that launched nothing, such as a launcher, has no kernel trace to lose."""
    launched = any(run.activity.calls["name"].str.contains("Launch").any() for run in runs if run.activity)
    return (InputError if launched else NotKernelsError)(
        f"{path} lists host calls or ranges, and no kernel or copy trace of the same prefix and run lies beside it. "
        "Keep the files of one run together under their own names, or capture with `rocprofv3 --kernel-trace`."
    )


@dataclass
class _Reading:
    given: Path
    problems: dict[Path, InputError] = field(default_factory=dict)  # by the file that was left out
    notes: list[str] = field(default_factory=list)
    found_tables: bool = False

    def _read(self, source: Source) -> list[Run]:
        """Only the file that was asked for must be readable."""
        try:
            return source.read()
        except InputError as error:
            if source.path == self.given:
                raise
            self.problems[source.path] = error
            return []

    def _leave_out(self, source: Source, kept: list[Run], reason: str) -> None:
        first = next((run for run in kept if run.dispatches is not None or run.samples or run.activity), kept[0])
        self.problems[source.path] = InputError(
            f"{source.path} does not go with {first.path.name}: {reason}. One of them is incomplete, or is left from "
            "an earlier run with the same prefix. Pass it by its own path to read it."
        )

    def _add(self, source: Source, kept: list[Run]) -> None:
        redundant = files.is_redundant(source, kept)
        if redundant and source.path.stat().st_size > MAX_CHECKED_BYTES:
            return
        new = self._read(source)
        if reason := disagreement(new, kept):
            self._leave_out(source, kept, reason)
        elif not redundant:
            if is_later_pass(new, kept):
                self.notes.append(
                    f"{source.path.name} is of another run than the kernel trace. Its counters were matched by kernel, "
                    "size and order, and hold only if the program has not changed."
                )
            kept += new
            self.notes += [note for run in new for note in run.file_notes]

    def group(self, sources: list[Source]) -> list[Run]:
        """The files of one prefix. An earlier one wins over a later one."""
        kept: list[Run] = []
        lost_trace = False
        for source in sources:
            if source.kind == Kind.SAMPLES and lost_trace and kept and all(run.statistics for run in kept):
                self._leave_out(source, kept, "the trace that names its kernels does not either")
                continue
            self._add(source, kept)
            lost_trace |= source.kind <= Kind.DISPATCHES and source.path in self.problems
        if any(run.dispatches is not None for run in kept) and not any(run.devices for run in kept):
            for source in files.system_file(sources[0].path.parent):
                self._add(source, kept)
        self.found_tables |= bool(kept)
        runs = merge_files(kept)
        if not runs and not any(source.kind == Kind.BROKEN for source in sources):
            for source in (source for source in sources if source.kind == Kind.CALLS):
                self.problems.setdefault(source.path, _calls_alone(source.path, kept))
        return runs

    def name_idle_ranks(self, groups: list[list[Source]], runs: list[Run]) -> None:
        def rank(path: Path) -> int | None:
            return rank_in_name(str(path.relative_to(self.given.parent)))

        known = {None, *(run.rank for run in runs), *map(rank, self._faults())}
        for number, path in {rank(sources[0].path): sources[0].path for sources in groups}.items():
            if number not in known:
                self.problems[path] = InputError(f"{path} is all that rank {number} wrote, and holds no kernel.")

    def _faults(self) -> list[Path]:
        return [path for path, problem in self.problems.items() if not isinstance(problem, NotKernelsError)]

    def left_out(self) -> list[str]:
        faults = sorted(self._faults(), key=lambda path: isinstance(self.problems[path], ForeignError))
        notes = [f"A file was left out: {self.problems[path]}" for path in faults[:MAX_PROBLEM_NOTES]]
        if others := [str(path.relative_to(self.given.parent)) for path in faults[MAX_PROBLEM_NOTES:]]:
            notes.append(f"Also left out: {first_few(others, MAX_NAMES_SHOWN, counted=True)}. Pass one to see why.")
        return notes


def _groups(path: Path) -> list[list[Source]]:
    if path.is_dir():
        return files.groups_in(path)
    source = files.identify(path) if path.is_file() else None
    if source is None:
        return []
    if source.kind == Kind.SYSTEM:
        return files.groups_in(path.parent)
    first, *companions = files.with_companions(source)
    if source.kind == Kind.SAMPLES:  # a trace in CSV names the kernels without parsing the samples a second time
        companions.sort(key=lambda companion: companion.kind != Kind.DISPATCHES)
    return [[first, *companions]]


def read(path: Path) -> Profile | None:
    """Opens a file with its companions, or everything under a folder. None if nothing there is of these tools."""
    reading, groups = _Reading(path), _groups(path)
    runs = [run for sources in groups for run in reading.group(sources)]
    if not runs:
        if own := [each for each in reading.problems.values() if not isinstance(each, ForeignError)]:
            raise reading.problems.get(path) or min(own, key=lambda problem: isinstance(problem, NotKernelsError))
        if reading.found_tables:
            raise InputError(
                f"{path} describes the GPU but holds no kernel dispatch, counter or sample. "
                "Capture with `rocprofv3 --kernel-trace`, and check that the program launches a kernel."
            )
        return None
    for run in runs:
        _label(run, path.parent)
    reading.name_idle_ranks(groups, runs)
    profile = assemble(runs, [*reading.left_out(), *reading.notes])
    found = [source for sources in groups for source in sources]  # of which a database may be another profiler's
    profile.files = [each.path for each in found if each.kind != Kind.DATABASE or files.looks_like_capture(each.path)]
    return profile

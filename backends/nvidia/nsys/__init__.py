"""Reads what Nsight Systems writes."""

import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from stallwise.backends import sqlite
from stallwise.backends.nvidia.nsys import gpu_trace, report, summary
from stallwise.backends.nvidia.nsys.database import Session, read_database
from stallwise.backends.nvidia.nsys.job import job_profile, session_profile
from stallwise.backends.ranks import rank_in_name
from stallwise.backends.text import find_header
from stallwise.backends.timelines.folders import listed
from stallwise.schemas.errors import InputError
from stallwise.schemas.profile import Profile

HEAD_BYTES = 64 << 10
MAX_COPYING_S = 300  # a copy of a folder dates its files in any order
_CUT_HEADER = re.compile(rb"\W*start ?\([^\n]*")
_DATABASES = (".sqlite", ".sqlite3")
# In a folder, files are known by name. Of one report's forms, the first here is read.
_FORMS = (*_DATABASES, "_cuda_gpu_trace.csv", "_gputrace.csv", *report.SUFFIXES)


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(HEAD_BYTES)


def _read_session(path: Path) -> Session | None:
    if _head(path).startswith(sqlite.MAGIC):
        return read_database(path)
    return report.read_report(path) if path.suffix.lower() in report.SUFFIXES else None


def _has_trace_columns(head: bytes) -> bool:
    return all(name.encode() in head.lower() for name in gpu_trace.SIGNATURE)


def _read_trace(path: Path) -> Profile:
    if header := find_header(path, gpu_trace.SIGNATURE):
        return gpu_trace.read_gpu_trace(header)
    raise InputError(
        f"{path} is a trace from `nsys stats` that is not CSV in UTF-8. Pass the .nsys-rep report, its SQLite export, "
        "or the CSV of `nsys stats --report cuda_gpu_trace --format csv`."
    )


def _read_file(path: Path) -> Profile | None:
    if session := _read_session(path):
        return session_profile(session)
    head = _head(path).lower()
    if _has_trace_columns(head):
        try:
            return _read_trace(path)
        except InputError as error:
            if not (profile := summary.read_summary(path)):
                raise
            profile.notes.append(f"Only the summary of kernels was read. {error}")
            return profile
    if sqlite.MAGIC.lower().startswith(head) or _CUT_HEADER.fullmatch(head):
        raise InputError(f"{path} is empty or cut short, within its header. Export or copy it again.")
    return None


def _is_export(path: Path) -> bool:
    if not _head(path).startswith(sqlite.MAGIC):
        return path.suffix not in _DATABASES
    with sqlite.open_database(path) as database:
        return bool(database.columns("StringIds"))


def _report_name(path: Path) -> str | None:
    """What all forms of one report share. macOS adds hidden files of the same names."""
    name = path.name.removesuffix(".gz")
    form = next((form for form in _FORMS if name.endswith(form)), None)
    return name.removesuffix(form) if form and not name.startswith("._") and path.is_file() else None


def _stale_notes(folder: Path, forms: Mapping[Path, Path]) -> list[str]:
    """Another form of a report that was read is the same capture, unless it was written well after."""
    newer = [
        path
        for path, used in forms.items()
        if path.suffix in report.SUFFIXES and path.stat().st_mtime > used.stat().st_mtime + MAX_COPYING_S
    ]
    if not newer:
        return []
    return [
        f"The export that was read is older than its report, and may be of an earlier run: {listed(newer, folder)}. "
        "Export it again, or pass the report."
    ]


def _read_folder(folder: Path) -> Profile | None:
    files = sorted(folder.iterdir())
    if any(path.suffix == ".ncu-rep" for path in files):
        return None
    reports: dict[str, Path] = {}
    for form in _FORMS:
        for path in files:
            if path.name.endswith(form) and (name := _report_name(path)) is not None and _is_export(path):
                reports.setdefault(name, path)
    if profile := _read_reports(folder, reports):
        forms = {path: reports[name] for path in files if (name := _report_name(path)) is not None and name in reports}
        profile.files = list(forms)
        profile.notes[:0] = _stale_notes(folder, forms)
    return profile


def _read_reports(folder: Path, reports: Mapping[str, Path]) -> Profile | None:
    if len(reports) < 2:
        return next(map(_read_file, reports.values()), None)
    ranked = {rank: path for name, path in reports.items() if (rank := rank_in_name(name)) is not None}
    if len(ranked) == len(reports):
        sessions = {rank: session for rank in sorted(ranked) if (session := _read_session(ranked[rank]))}
        if len(sessions) == len(ranked):
            return job_profile(sessions)
    names = listed(reports.values(), folder)
    raise InputError(
        f"{folder} holds {len(reports)} captures by Nsight Systems ({names}). Pass one of these files; reports or "
        "SQLite exports are read together if each has its rank in its name, as in job_rank0.sqlite."
    )


def looks_like_capture(path: Path) -> bool:
    with suppress(OSError):
        return path.name.endswith(_FORMS) or (path.suffix.lower() == ".csv" and _has_trace_columns(_head(path)))
    return False


def companions(path: Path) -> list[Path]:
    return [log] if (log := sqlite.log_of(path)).is_file() else []


def read(path: Path) -> Profile | None:
    return _read_folder(path) if path.is_dir() else _read_file(path)

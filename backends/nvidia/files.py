"""Telling what a file or folder of ncu's holds, and reading it."""

import re
from pathlib import Path

from stallwise.backends.failures import RunError
from stallwise.backends.nvidia.exports.console import read_console
from stallwise.backends.nvidia.exports.csv_pages import read_metric_tables, read_source_tables
from stallwise.backends.nvidia.exports.log import Log
from stallwise.backends.nvidia.failures import explain
from stallwise.backends.nvidia.report.container import is_report
from stallwise.backends.nvidia.report.ranks import ranks_file, read_job, read_ranked
from stallwise.backends.text import open_text
from stallwise.backends.timelines.folders import listed
from stallwise.schemas.errors import InputError
from stallwise.schemas.profile import Profile

MAX_FILES_TRIED = 200
_PROFILED = re.compile(r'==PROF== Profiling ".*" - (\d+)')
_HEAD_CHARACTERS = 64 << 10
_FIGURES = re.compile(r'Metric Name.*Metric Value|"Kernel Name".*__|Section: GPU Speed Of Light|"Address","Source"')
_FOREIGN_ERROR = re.compile(  # a program may print this mark too
    r"==ERROR==(?! (The application returned|An error (occurred|was reported)|Failed to (profile|prepare|save|find)"
    r"|Profiling (failed|is not)|LaunchFailed|ERR_NV|Unknown ?Error))"
)
_PAGES = (  # in the order in which they are tried
    (read_metric_tables, "metrics in CSV", re.compile(r'"Process ID","Process Name"')),
    (read_source_tables, "a source page", re.compile(r'"Address","Source"')),
    (read_console, "metrics as text", re.compile(r"Metric Name +Metric Unit")),
)
_PAGES_WITHOUT_FIGURES = {
    r"^Address +Source ": "ncu's source page as text, which clips its cells",
    r'^"?Line No"?[ ,]+"?Source"?\s*$': "ncu's source page without instructions, so it has no figures",
    r"^==WARNING== No lineinfo": "an empty source page, because the kernel was built without -lineinfo",
    r'^"?Launch Attribute"?[ ,]+"?Value': "ncu's session page, which has no figures",
}


def _log_caveats(profile: Profile, log: str, failure: RunError | None) -> list[str]:
    notes = [f"The run reported a failure. {failure}"] if failure and "==ERROR==" in log else []
    calls = int(profile.launches["calls"].sum())
    if (profiled := len(set(_PROFILED.findall(log)))) > calls:
        notes.append(f"The log was cut short: ncu profiled {profiled} launches, and only {calls} are listed.")
    return notes


def _refuse_other_output(path: Path, log: str, failure: RunError | None) -> None:
    if failure:
        raise InputError(f"{path} is the log of an ncu run that failed. {failure}")
    for pattern, what in _PAGES_WITHOUT_FIGURES.items():
        if re.search(pattern, log, re.M):
            raise InputError(f"{path} is {what}. Pass the .ncu-rep file, or export `--csv --page source`.")
    if re.search("Metric Name +Metric Unit", log):
        raise InputError(
            f"{path} holds ncu's tables, but not as ncu printed them: the line that names each kernel is missing, or "
            "the lines are wrapped, as in JSON or HTML. Save ncu's whole output as plain text, or pass its report."
        )
    if "==PROF==" in log:
        raise InputError(f"{path} holds only ncu's progress lines. Pass the .ncu-rep file that the run wrote.")


def _read_pages(log: Log) -> Profile | None:
    for read_page, used, _ in _PAGES:
        if profile := read_page(log):
            if others := [what for _, what, sign in _PAGES if what != used and sign.search(log.head)]:
                profile.notes.append(
                    f"The file also holds {' and '.join(others)}, which was left out. Save each page in its own file."
                )
            return profile
    return None


def _read_file(path: Path) -> Profile | None:
    if is_report(path):
        return read_ranked(path)
    profile = _read_pages(log := Log(path))
    text = _FOREIGN_ERROR.sub("", log.head) if profile or "==PROF== Report" in log.head else log.head
    failure = explain(text) if any(mark in text for mark in ("==PROF==", "==ERROR==", "==WARNING==")) else None
    if profile and (not failure or profile.measurements or profile.launches["duration_us"].notna().any()):
        profile.notes += _log_caveats(profile, text, failure)
        return profile
    _refuse_other_output(path, text, failure)
    return None


def _read_folder(folder: Path) -> Profile | None:
    files = sorted(path for path in folder.iterdir() if path.is_file())
    reports = [path for path in files if is_report(path)]
    used = reports or [path for path in files[:MAX_FILES_TRIED] if _is_export(path)]
    if not (profile := read_job(reports)) and len(used) > 1:
        raise InputError(
            f"{folder} holds {len(used)} captures by ncu ({listed(used, folder)}). Pass one of these files."
        )
    profile = profile or (_read_file(used[0]) if used else None)
    if profile:
        profile.files = used
    return profile


def _is_export(path: Path) -> bool:
    try:
        return _read_file(path) is not None
    except InputError:
        return False


def looks_like_capture(path: Path) -> bool:
    """A report that is empty or damaged at its start is known by its name."""
    with open_text(path) as file:
        return (
            path.suffix in (".ncu-rep", ".ncu-repz")
            or is_report(path)
            or bool(_FIGURES.search(file.read(_HEAD_CHARACTERS)))
        )


def companions(path: Path) -> list[Path]:
    return [ranks_file(path)] if path.suffix.startswith(".ncu-rep") else []


def read(path: Path) -> Profile | None:
    return _read_folder(path) if path.is_dir() else _read_file(path)


def read_report_file(path: Path) -> Profile | None:
    return read_ranked(path) if path.is_file() and is_report(path) else None

"""Finding the parts of a thread trace from any of its files or folders."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from glob import escape
from pathlib import Path

from stallwise.backends.amd.att.listing import Line, read_code_json, read_stats, stats_header
from stallwise.schemas.errors import InputError

MAX_DEPTH = 4
MAX_FOLDERS = 10_000
MAX_FILES_SNIFFED = 2_000
SNIFF_BYTES = 256 << 10

WAVE_NAME = re.compile(r"se\d+_sm\d+_sl\d+_wv\d+\.json")
DISPATCH_NAME = re.compile(r"agent_(\d+)_dispatch_(\d+)")
_RAW_DISPATCH = re.compile(r"(\d+)_shader_engine_\d+_(\d+)")
_LISTINGS = ("code.json", "att_output.csv")  # inside a decoded folder
_RESULTS = re.compile(r"(.*)results\.(?:json|db)", re.S)
_SIDE_FILE = re.compile(
    r"(code|filenames|occupancy|realtime|snapshots|wstates\d+|se\d+_\w+|other_simd_\w+|shaderdata_\w+)\.json|source_.+"
)
_CODE = re.compile(rb'\A\W*(?:"\w+"\s*:\s*"[^"]*"\s*,\s*)*"code"\s*:\s*(?:null|\[\s*(?:\]|\[\s*"))')
_WAVE = re.compile(rb'"name"\s*:\s*"SE\d*"[^{\[]*"wave"\s*:|"wave_filenames"\s*:')


@dataclass
class Found:
    decoded: list[Path] = field(default_factory=list)  # folders with a code.json
    listings: list[Path] = field(default_factory=list)  # a stats CSV or a code.json, without waves
    raw: list[Path] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # on what was left out
    files: list[Path] = field(default_factory=list)  # see Profile.files

    def __bool__(self) -> bool:
        return bool(self.decoded or self.listings or self.raw)


def _head(path: Path) -> bytes:
    if not path.is_file():
        return b""
    try:
        with path.open("rb") as file:
            return file.read(SNIFF_BYTES)
    except OSError:
        return b""


def is_code_json(path: Path) -> bool:
    return bool(_CODE.match(_head(path)))


def _is_stats(path: Path) -> bool:
    return b"hitcount" in _head(path).lower() and stats_header(path) is not None


def _is_decoded(folder: Path, names: list[str]) -> bool:
    """A folder counts even with a damaged or missing code.json, so that the damage is reported."""
    if "code.json" in names:
        return "filenames.json" in names or is_code_json(folder / "code.json")
    return any(WAVE_NAME.fullmatch(name) for name in names)


def _decoded_at(folder: Path) -> Found | None:
    if folder.is_dir() and _is_decoded(folder, os.listdir(folder)):
        return Found(decoded=[folder], files=_files_of([folder], []))
    return None


def walk(root: Path, depth: int = MAX_DEPTH) -> Iterator[tuple[Path, list[str]]]:
    """Folders with the names of their files."""
    for count, (folder, children, names) in enumerate(os.walk(root)):
        if count == MAX_FOLDERS:
            raise InputError(f"{root} has over {MAX_FOLDERS} folders. Pass the folder of one capture.")
        children.sort()
        if len(Path(folder).relative_to(root).parts) >= depth:
            children.clear()
        yield Path(folder), sorted(names)


def _dispatch(path: Path) -> tuple[str, ...] | None:
    name = DISPATCH_NAME.search(path.name) or _RAW_DISPATCH.search(path.name)
    return name.groups() if name else None


def _files_of(decoded: list[Path], others: list[Path]) -> list[Path]:
    """Less the listings and raw files of dispatches that have no decoded folder. A renamed folder may be of any."""
    known = {_dispatch(folder) for folder in decoded}
    if known and None not in known:
        others = [path for path in others if (each := _dispatch(path)) is None or each in known]
    return [*(folder / name for folder in decoded for name in _LISTINGS), *filter(is_part, others)]


def search(root: Path, depth: int = MAX_DEPTH) -> Found:
    found, others = Found(), []
    for folder, names in walk(root, depth):
        if _is_decoded(folder, names):
            found.decoded.append(folder)
        else:
            others += [folder / name for name in names]
    found.raw = [path for path in others if path.suffix.lower() == ".att"]
    if not found.decoded:
        likely_first = sorted(others, key=lambda path: path.suffix.lower() != ".csv")
        found.listings = [path for path in likely_first[:MAX_FILES_SNIFFED] if _is_stats(path)]
    if found:
        found.files = _files_of(found.decoded, others)
    return found


def folder_of_stats(path: Path) -> Path:
    return path.parent if path.name == "att_output.csv" else path.parent / path.stem.removeprefix("stats_")


def _costs(lines: list[Line]) -> set[tuple[int, int, int]]:
    return {
        (line.address, line.executions, line.latency) for line in lines if line.executions and not line.is_unresolved
    }


def _from_stats(path: Path) -> Found:
    """Its decoded folder has the waves too, if that is of the same run."""
    if not (beside := _decoded_at(folder := folder_of_stats(path))):
        return Found(listings=[path])
    own = _costs(read_stats(path))
    try:
        if own == _costs(read_code_json(folder / "code.json")):
            return beside
        reason = f"its sums are not those of {path.name}, so one is incomplete or of another run. Pass it to read it."
    except InputError as error:
        reason = str(error)
    return Found(listings=[path], notes=[f"The folder {folder.name} was left out: {reason}"])


def _from_file(path: Path) -> Found | None:
    if path.suffix.lower() == ".att":
        return Found(raw=[path])
    if (
        _SIDE_FILE.fullmatch(path.name)
        and (beside := _decoded_at(path.parent))
        and (path.parent / "code.json").exists()
    ):
        return beside
    if _is_stats(path):
        return _from_stats(path)
    if is_code_json(path):
        return Found(listings=[path])
    if _WAVE.search(_head(path)):
        raise InputError(
            f"{path} is one part of a thread trace, and has no code.json beside it. Pass the whole folder."
        )
    return None


def is_part(path: Path) -> bool:
    """Whether a file is a thread trace's own. rocprofv3 writes its results file with every trace, asked or not."""
    if results := _RESULTS.fullmatch(path.name):
        return any(path.parent.glob(f"{escape(results[1])}*_shader_engine_*.att"))
    if path.suffix.lower() == ".att":
        return bool(_RAW_DISPATCH.search(path.name))
    return is_code_json(path) if path.name == "code.json" else path.suffix.lower() == ".csv" and _is_stats(path)


def find(path: Path) -> Found | None:
    return (_decoded_at(path) or search(path)) if path.is_dir() else _from_file(path)

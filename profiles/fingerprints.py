"""Telling whether a capture on disk is still the one that was read."""

import hashlib
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from stat import S_ISREG
from typing import NamedTuple

from stallwise.backends.registry import companions
from stallwise.schemas.errors import InputError
from stallwise.schemas.report import REPORT_FILES, TEXT

MAX_FOLDER_FILES = 200_000
CONTENT_BYTES = 4 << 20  # a larger capture is sampled evenly, in blocks
BLOCK_BYTES = 4096
COARSEST_CLOCK_NS = 2_000_000_000  # some file systems give two writes within this time the same dates
REMEMBERED_CONTENTS = 64


class Fingerprints(NamedTuple):
    lasting: str  # survives a copy that keeps dates, so an id can rest on it
    content: str  # tells such a copy from another capture under the old size and date
    exact: str  # changes with either, with any write, and with a companion


class _State(NamedTuple):
    file: str
    size: int
    modified_ns: int
    changed_ns: int
    inode: int
    is_regular: bool


_contents: dict[str, str] = {}  # by the digest of the files' states


def _files_of(path: Path) -> list[str]:
    """As strings, because a thread trace has thousands."""
    if not path.is_dir():
        return [str(path)]
    walk = (
        f"{folder}/{name}"
        for folder, _, names in os.walk(path)
        for of_report in [REPORT_FILES if TEXT in names else ()]  # a report beside a capture does not change it
        for name in names
        if name not in of_report
    )
    if len(files := list(islice(walk, MAX_FOLDER_FILES + 1))) > MAX_FOLDER_FILES:
        raise InputError(f"{path} holds over {MAX_FOLDER_FILES:,} files. Pass the folder of one capture.")
    return files


def _states(files: list[str]) -> list[_State]:
    states = []
    for file in sorted(files):
        with suppress(OSError):
            about = os.stat(file)
            dates = about.st_mtime_ns, about.st_ctime_ns
            states.append(_State(file, about.st_size, *dates, about.st_ino, S_ISREG(about.st_mode)))
    return states


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]


def _blocks(states: list[_State]) -> Iterator[bytes]:
    """Every block of the files laid end to end, or every nth."""
    stride = -(-sum(state.size for state in states) // CONTENT_BYTES) * BLOCK_BYTES or BLOCK_BYTES
    start = 0
    for state in states:
        if state.is_regular and start < state.size:
            with suppress(OSError), open(state.file, "rb", buffering=0) as file:
                yield from (os.pread(file.fileno(), BLOCK_BYTES, at) for at in range(start, state.size, stride))
        start = 0 if stride == BLOCK_BYTES else (start - state.size) % stride


def _content(states: list[_State]) -> str:
    """Read once for each state of the files, unless that is so recent that another write could leave it as it is."""
    if content := _contents.get(key := _digest(states)):
        return content
    settled = all(abs(time.time_ns() - state.changed_ns) > COARSEST_CLOCK_NS for state in states)
    digest = hashlib.sha256()
    for block in _blocks(states):
        digest.update(block)
    content = digest.hexdigest()[:16]
    if settled:
        if len(_contents) >= REMEMBERED_CONTENTS:
            _contents.clear()
        _contents[key] = content
    return content


def _namesakes(path: Path) -> list[str]:
    """Files that differ in their endings alone: a database and its log, a report and its ranks or its export."""
    start = path.name[: path.name.find(".", 1) + 1] or f"{path.name}."
    with suppress(OSError), os.scandir(path.parent) as entries:
        return [
            each.path
            for each in entries
            if each.name.startswith((start, f"{path.name}-")) and each.name != path.name and each.is_file()
        ]
    return []


def fingerprints(path: Path) -> Fingerprints:
    own = _states(_files_of(path))
    beside = _states([*_namesakes(path), *(file for each in companions(path) for file in _files_of(each))])
    content = _content(own)
    return Fingerprints(_digest([state[:3] for state in own]), content, _digest((own, beside, content)))


def stored_version(folder: Path) -> str:
    """Changes when a file of a stored capture is written, added or removed."""
    return _digest(_states(_files_of(folder)))

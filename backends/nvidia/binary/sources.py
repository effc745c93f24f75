"""The text of a kernel's source files, which are kept beside its cubin because the user will soon edit them."""

import os
import shutil
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

from elftools.common.exceptions import ELFError
from elftools.construct import ConstructError

from stallwise.backends.nvidia.binary.cubin import Cubin
from stallwise.backends.nvidia.report import line_table

MAX_FILES = 64
MAX_FILE_BYTES = 1 << 20


def _by_name(files: Iterable[str]) -> dict[str, str]:
    """Those that no other shares its name with."""
    names = {file: PurePosixPath(file.replace("\\", "/")).name for file in files}
    counts = Counter(names.values())
    return {name: file for file, name in names.items() if counts[name] == 1}


def _is_small_file(path: Path) -> bool:
    return os.path.isfile(path) and path.stat().st_size <= MAX_FILE_BYTES


def _named_files(cubin: Cubin) -> Iterator[str]:
    with suppress(ConstructError, ELFError, IndexError):
        for header, _ in line_table.headers(cubin.line_tables):
            yield from map(os.fsdecode, line_table.paths_in(header))


def keep_sources(cubin: Path, cwd: Path) -> None:
    for name, file in list(_by_name(_named_files(Cubin(cubin))).items())[:MAX_FILES]:
        with suppress(OSError):
            if _is_small_file(cwd / file) and not cubin.with_name(name).exists():
                shutil.copyfile(cwd / file, cubin.with_name(name))


def sources_beside(cubin: Path, files: Iterable[str]) -> dict[str, str]:
    paths = {file: cubin.parent / name for name, file in _by_name(files).items()}
    return {file: path.read_text("utf-8-sig", "replace") for file, path in paths.items() if _is_small_file(path)}

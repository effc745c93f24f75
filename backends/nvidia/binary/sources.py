"""The text of a kernel's source files, which are kept beside its cubin because the user will soon edit them."""

import io
import os
import shutil
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

from elftools.common.exceptions import ELFError
from elftools.common.utils import struct_parse
from elftools.dwarf.structs import DWARFStructs

from stallwise.backends.nvidia.binary.cubin import Cubin

MAX_FILES = 64
MAX_FILE_BYTES = 1 << 20
_LENGTH_BYTES = 4


def _by_name(files: Iterable[str]) -> dict[str, str]:
    """Those that no other shares its name with."""
    names = {file: PurePosixPath(file.replace("\\", "/")).name for file in files}
    counts = Counter(names.values())
    return {name: file for file, name in names.items() if counts[name] == 1}


def _is_small_file(path: Path) -> bool:
    return os.path.isfile(path) and path.stat().st_size <= MAX_FILE_BYTES


def _named_files(cubin: Cubin) -> Iterator[str]:
    tables, layout = io.BytesIO(cubin.line_tables), DWARFStructs(little_endian=True, dwarf_format=32, address_size=8)
    with suppress(ELFError, IndexError):
        while (start := tables.tell()) < len(tables.getbuffer()):
            header = struct_parse(layout.Dwarf_lineprog_header, tables)
            folders = [b"", *header["include_directory"]]
            yield from (
                os.fsdecode(os.path.join(folders[each["dir_index"]], each["name"])) for each in header["file_entry"]
            )
            tables.seek(start + _LENGTH_BYTES + header["unit_length"])


def keep_sources(cubin: Path, cwd: Path) -> None:
    for name, file in list(_by_name(_named_files(Cubin(cubin))).items())[:MAX_FILES]:
        with suppress(OSError):
            if _is_small_file(cwd / file) and not cubin.with_name(name).exists():
                shutil.copyfile(cwd / file, cubin.with_name(name))


def sources_beside(cubin: Path, files: Iterable[str]) -> dict[str, str]:
    paths = {file: cubin.parent / name for name, file in _by_name(files).items()}
    return {file: path.read_text("utf-8-sig", "replace") for file, path in paths.items() if _is_small_file(path)}

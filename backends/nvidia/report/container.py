"""The outer layer of an .ncu-rep file, which `ncu_report` neither checks nor exposes.

After the magic come a file header and blocks. A block is a length, a protobuf header and a payload.
An .ncu-repz file is the same, compressed with Zstandard.
"""

import os
import re
import tempfile
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

import pyarrow

from stallwise.schemas.errors import DamagedError, InputError

MAGIC = b"NVR\0"
MAX_UNPACKED_BYTES = 16 << 30
_ZSTANDARD_MAGIC = b"\x28\xb5\x2f\xfd"
_CHUNK_BYTES = 1 << 22
_SOURCES, _RESULTS, _SESSION, _STRINGS, _PAYLOAD_BYTES, _PROCESS = 1, 2, 3, 4, 5, 6  # fields of a block's header
_PROCESS_ID = 1
_NCU_COMMAND = re.compile(rb"(?:ncu|nv-nsight-cu-cli)(?:\.exe)?\"? (-[ -~]*)")
_DEFAULT_SETTINGS = {"clock_control": "default", "cache_control": "all", "replay_mode": "kernel"}


@dataclass
class Outline:
    processes: list[int | None] = field(default_factory=list)  # one for each launch
    settings: dict[str, str] = field(default_factory=dict)
    ends_well: bool = False  # no block marks the end, but ncu never stops at a cubin, or right after the first launch


def _magic(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(len(MAGIC))


def _raise_if_of_system(error: OSError) -> None:
    """A lack of memory or of disk space says nothing about the file."""
    if "allocation error" in str(error).lower():
        raise MemoryError from error
    if error.errno:
        raise error


def is_report(path: Path) -> bool:
    if (magic := _magic(path)) != _ZSTANDARD_MAGIC:
        return magic == MAGIC
    try:
        with pyarrow.input_stream(str(path), compression="zstd") as stream:
            return bool(stream.read(len(MAGIC)) == MAGIC)
    except OSError as error:
        _raise_if_of_system(error)
        return False


def _varint(data: Iterator[int]) -> int:
    value = 0
    for shift, byte in zip(range(0, 70, 7), data, strict=False):
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value
    raise ValueError("an unfinished number")


def _fields(message: bytes) -> tuple[dict[int, int], dict[int, bytes]]:
    """The numbers and the nested messages of a protobuf message, by field."""
    numbers, nested, position = {}, {}, 0

    def rest() -> Iterator[int]:
        nonlocal position
        while position < len(message):
            position += 1
            yield message[position - 1]

    while position < len(message):
        number, wire_type = divmod(_varint(rest()), 8)
        if wire_type == 0:
            numbers[number] = _varint(rest())
        elif wire_type in (1, 2, 5):
            size = {1: 8, 5: 4}.get(wire_type) or _varint(rest())
            nested[number] = message[position : position + size]
            position += size
        else:
            raise ValueError("an unknown kind of field")
    return numbers, nested


def _message(file: IO[bytes], size: int) -> bytes:
    length = int.from_bytes(prefix := file.read(4), "little")
    if len(prefix) < 4 or file.tell() + length > size:
        raise EOFError
    return file.read(length)


def _settings(session: bytes) -> dict[str, str]:
    """Only these options are taken from the recorded command line, which may be private."""
    if not (command := _NCU_COMMAND.search(session)):
        return {}
    settings = dict(_DEFAULT_SETTINGS)
    for name in settings:
        if value := re.search(rf"--{name.replace('_', '-')}[ =]([a-z-]+)", command[1].decode()):
            settings[name] = value[1]
    return settings


def _walk(file: IO[bytes], found: Outline) -> None:
    size = os.fstat(file.fileno()).st_size
    file.seek(len(MAGIC))
    _message(file, size)
    # The session's details follow the first launch's block. If `ncu -i -o` leaves that launch out, its strings stay.
    begun = described = False
    while file.tell() < size:
        if not (header := _message(file, size)):
            raise ValueError("an empty block")
        numbers, nested = _fields(header)
        if file.tell() + numbers.get(_PAYLOAD_BYTES, 0) > size:
            raise EOFError
        file.seek(numbers.get(_PAYLOAD_BYTES, 0), os.SEEK_CUR)
        process = _fields(nested.get(_PROCESS, b""))[0].get(_PROCESS_ID)
        found.processes += [process] * min(numbers.get(_RESULTS, 0), numbers.get(_PAYLOAD_BYTES, 0))
        found.settings = found.settings or _settings(nested.get(_SESSION, b""))
        begun |= bool(found.processes or nested.get(_STRINGS))
        described |= begun and bool(nested.get(_SESSION))
        found.ends_well = described and bool(numbers.get(_RESULTS) or not numbers.get(_SOURCES))


class PlainReport:
    """A report's uncompressed bytes, under a path that `ncu_report`, which goes by the extension, reads as such."""

    def __init__(self, original: Path) -> None:
        self.original = original
        is_packed = _magic(original) == _ZSTANDARD_MAGIC
        self._file = tempfile.TemporaryFile() if is_packed else original.open("rb")  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        name_misleads = is_packed or original.suffix.lower() == ".ncu-repz"
        self.path = Path(f"/dev/fd/{self._file.fileno()}") if name_misleads else original
        if is_packed:
            self._unpack()

    def _unpack(self) -> None:
        try:
            with pyarrow.input_stream(str(self.original), compression="zstd") as stream:
                while (chunk := stream.read(_CHUNK_BYTES)) and self._file.tell() <= MAX_UNPACKED_BYTES:
                    self._file.write(chunk)
            self._file.flush()
        except OSError as error:
            _raise_if_of_system(error)
            raise DamagedError(
                f"{self.original} is a compressed Nsight Compute report that cannot be unpacked ({error}). "
                "If it was cut short or damaged, copy it again in full."
            ) from None
        if self._file.tell() > MAX_UNPACKED_BYTES:
            raise InputError(f"{self.original} unpacks to over {MAX_UNPACKED_BYTES >> 30} GiB. Capture fewer launches.")

    def outline(self) -> Outline:
        """Walks the blocks, and refuses a file that ends inside one: `ncu_report` would drop launches silently."""
        found = Outline()
        try:
            _walk(self._file, found)
        except EOFError:
            raise InputError(
                f"{self.original} is an Nsight Compute report that was cut short (truncated after "
                f"{len(found.processes)} launches). Copy it again in full, or capture it again."
            ) from None
        except ValueError as error:
            raise DamagedError(
                f"{self.original} is a damaged Nsight Compute report ({error}). Capture it again."
            ) from None
        return found


def outline(path: Path) -> Outline:
    return PlainReport(path).outline()

"""Reading a capture that was compressed with gzip, through a temporary copy."""

import gzip
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path

from stallwise.backends.other_formats import HEAD_BYTES, head_of, refuse_archive
from stallwise.hosts.scratch import scratch_folder
from stallwise.schemas.errors import DamagedError, InputError
from stallwise.schemas.profile import Profile

GZIP_MAGIC = b"\x1f\x8b"
MAX_UNPACKED_BYTES = 1 << 30
CHUNK_BYTES = 1 << 22
SAMPLE_BYTES = 1 << 26  # tell the whole size well enough to refuse early


def is_gzip(path: Path) -> bool:
    return head_of(path).startswith(GZIP_MAGIC)


def unpacked_start(path: Path, size: int) -> bytes:
    """Of a plain file too, and of one that is cut short. Empty for one that is damaged."""
    with path.open("rb") as file:
        head = file.read(size)
    try:
        return zlib.decompressobj(16 + zlib.MAX_WBITS).decompress(head, size) if head.startswith(GZIP_MAGIC) else head
    except zlib.error:
        return b""


def unpacked_chunks(path: Path) -> Iterator[tuple[bytes, int]]:
    """Each with the number of packed bytes that were read so far."""
    try:
        with path.open("rb") as file, gzip.open(file) as packed:
            while chunk := packed.read(CHUNK_BYTES):
                yield chunk, file.tell()
    except EOFError:
        raise InputError(f"{path} is a gzip file that was cut short. Copy or download it again.") from None
    except (gzip.BadGzipFile, zlib.error) as error:
        raise DamagedError(f"{path} is a damaged gzip file ({error}). Copy or download it again.") from None


def _unpack(path: Path, copy: Path) -> None:
    refuse_archive(path, unpacked_start(path, HEAD_BYTES))
    with copy.open("wb") as plain:
        for chunk, packed in unpacked_chunks(path):
            unpacked = plain.tell() + len(chunk)
            if (unpacked * path.stat().st_size / packed if unpacked > SAMPLE_BYTES else unpacked) > MAX_UNPACKED_BYTES:
                limit = f"{MAX_UNPACKED_BYTES >> 30} GiB"
                raise InputError(f"{path} unpacks to over {limit}. Unpack it with gunzip, and pass that file.")
            plain.write(chunk)
    if is_gzip(copy):
        raise InputError(f"{path} was compressed with gzip twice. Unpack it with gunzip, and pass that file.")


def read_gzip(path: Path, read: Callable[[Path], Profile]) -> Profile:
    """The file alone, without its neighbours. Messages name the user's file, not the copy."""
    folder = scratch_folder()
    copy = Path(folder.name, path.stem if path.suffix.lower() == ".gz" else path.name)
    try:
        _unpack(path, copy)
        profile = read(copy)
    except InputError as error:
        folder.cleanup()
        raise type(error)(str(error).replace(str(copy), str(path))) from None
    profile.notes = [note.replace(str(copy), str(path)) for note in profile.notes]
    profile.unpacked = folder
    return profile

"""Which reader opens a folder, and the captures in it that this one did not use."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice, takewhile
from pathlib import Path

from stallwise.backends.folder_walk import files_by_folder
from stallwise.backends.interfaces import Reader
from stallwise.backends.other_formats import refuse_in_folder
from stallwise.schemas.errors import InputError
from stallwise.schemas.units import first_few

MAX_FILES_TRIED = 500
MAX_NAMES_LISTED = 20_000
NAMES_SHOWN = 6
_PACKED_CAPTURE = re.compile(r".*\.(csv|json|db|sqlite|ncu-rep|nsys-rep)\.(gz|xz|bz2|zst|zip)", re.I | re.S)


def _series(paths: Iterable[Path]) -> list[list[Path]]:
    """Files whose names differ only in digits. The first stands for all, since a thread trace has thousands."""
    series: dict[str, list[Path]] = {}
    for path in sorted(paths):
        series.setdefault(re.sub(r"\d+", "", path.name), []).append(path)
    return [each for each in series.values() if each[0].is_file()]


def _has_own_files(folder: Path, reader: Reader) -> bool:
    with suppress(OSError, InputError):
        paths = (path for place in reader.places for path in islice(folder.glob(place), MAX_NAMES_LISTED))
        return any(reader.recognises(each[0]) for each in _series(paths)[:MAX_FILES_TRIED])
    return False


def nearest_first(folder: Path, readers: Sequence[Reader]) -> list[Reader]:
    """What lies in the folder itself wins over what lies below it."""
    return sorted(readers, key=lambda reader: not _has_own_files(folder, reader))


def _series_under(folder: Path, used: Collection[Path] = ()) -> Iterator[list[Path]]:
    unused = ([path for path in files if path.absolute() not in used] for files in files_by_folder(folder))
    return islice((each for files in unused for each in _series(files)), MAX_FILES_TRIED)


def refuse_known_inside(folder: Path) -> None:
    for path, *_ in _series_under(folder):
        with suppress(OSError):
            refuse_in_folder(path)


def captures_left_out(folder: Path, readers: Sequence[Reader], used: Iterable[Path] = ()) -> str:
    """The names of the first few."""

    def is_capture(path: Path) -> bool:
        with suppress(OSError, InputError):
            return path.is_file() and bool(
                _PACKED_CAPTURE.fullmatch(path.name) or any(reader.recognises(path) for reader in readers)
            )
        return False

    series = _series_under(folder, {path.absolute() for path in used})
    found = islice((path for each in series for path in takewhile(is_capture, each)), NAMES_SHOWN + 1)
    return first_few([str(path.relative_to(folder)) for path in found], NAMES_SHOWN)

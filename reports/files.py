"""Writing a report's files: each whole or not at all, none outside the folder, and none over a user's."""

import hashlib
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from stallwise.hosts.disk import write_atomically
from stallwise.reports.markdown import with_section
from stallwise.schemas.errors import InputError
from stallwise.schemas.report import REPORT_FILES, TEXT
from stallwise.schemas.units import clip

MAX_README_BYTES = 16 << 20
# A report ends in the digests of its files, by which the next one tells them from the user's.
_DIGESTS = re.compile(rb"^<!-- stallwise:files (.*) -->\n", re.M)


def _digest(name: str, content: bytes) -> bytes:
    return f"{name}={hashlib.sha256(content).hexdigest()[:16]}".encode()


def _resolved(base: Path, argument: str, name: str) -> Path:
    if "\0" in name:
        raise InputError(f"{argument} holds a NUL character. Pass a plain path.")
    return Path(os.path.realpath(base / os.path.expanduser(name)))


def _backup_of(path: Path) -> Path:
    spare = (path.with_name(f"{path.name}.bak{number or ''}") for number in count())
    return next(each for each in spare if not os.path.lexists(each))


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot write {clip(str(path), 300)}: {error.strerror}. Pass another output_dir.") from None


class OutputFolder:
    def __init__(self, cwd: Path, output_dir: str) -> None:
        """Refuses a hopeless path now, before a program is run for it."""
        self.path = _resolved(cwd, "output_dir", output_dir)
        nearest = next(folder for folder in (self.path, *self.path.parents) if os.path.lexists(folder))
        if not os.path.isdir(nearest) or not os.access(nearest, os.W_OK):
            raise InputError(
                f"{clip(str(nearest), 300)} is not a folder that can be written to. Pass another output_dir."
            )

    def readme(self, name: str) -> Path:
        """An existing file inside this folder, wherever links lead, that can take a section."""
        path = _resolved(self.path, "readme", name)
        if not path.is_relative_to(self.path):
            raise InputError(f"readme {clip(name, 200)!r} lies outside output_dir. Make its folder the output_dir.")
        if path in (self.path / each for each in REPORT_FILES):
            raise InputError(f"readme {clip(name, 200)!r} is one of the report's own files. Name another file.")
        if not os.path.isfile(path):
            raise InputError(f"There is no file {clip(str(path), 300)}. Create it first, or leave `readme` out.")
        self._updated(path, "")
        return path

    def _ours(self) -> set[str]:
        """The files that an earlier report wrote, and that nobody has changed since."""
        ours = set()
        with suppress(OSError):
            if (self.path / TEXT).is_file() and (found := _DIGESTS.search(text := (self.path / TEXT).read_bytes())):
                for name in filter(lambda name: (self.path / name).is_file(), REPORT_FILES):
                    content = _DIGESTS.sub(b"", text) if name == TEXT else (self.path / name).read_bytes()
                    ours |= {name} if _digest(name, content) in found[1].split() else set()
        return ours

    def write_report(self, files: dict[str, bytes]) -> list[str]:
        """Replaces an earlier report. Returns what the user must know about other files of these names."""
        ours, notes = self._ours(), []
        if TEXT not in ours:  # an edited report is kept, and so are the files that it speaks of
            ours = {name for name in ours if (self.path / name).read_bytes() == files.get(name)}
        digests = b" ".join(_digest(name, content) for name, content in files.items())
        files = {**files, TEXT: files[TEXT] + b"<!-- stallwise:files %b -->\n" % digests}
        for name in sorted(REPORT_FILES, key=TEXT.__eq__):  # the text comes last, as it vouches for the others
            path = self.path / name
            is_users = name not in ours and os.path.lexists(path) and not path.is_dir()
            with _writing(path):
                if name in files:
                    if is_users:
                        kept = path.rename(_backup_of(path))
                        notes.append(f"The folder had a {name} that may be part of your work. It is now {kept.name}.")
                    self.path.mkdir(parents=True, exist_ok=True)
                    write_atomically(path, files[name])
                elif is_users:
                    notes.append(f"The {name} in the folder is no part of this report.")
                elif name in ours:
                    path.unlink(missing_ok=True)
                    notes.append(f"The earlier report's {name} was removed, as this report has none.")
        return notes

    def update(self, readme: Path, section: str) -> list[str]:
        """Returns where the user's own text went, if the section held any."""
        content, was_edited = self._updated(readme, section)
        with _writing(readme):
            kept = shutil.copy(readme, _backup_of(readme)) if was_edited else None
            write_atomically(readme, content)
        return [f"{readme.name} may have had your text between its marks. The old file is {kept}."] if kept else []

    @staticmethod
    def _updated(readme: Path, section: str) -> tuple[bytes, bool]:
        try:
            if readme.stat().st_size > MAX_README_BYTES:
                raise InputError(f"{readme} is larger than {MAX_README_BYTES >> 20} MiB. Pass a README.")
            return with_section(readme.read_bytes(), section, str(readme))
        except OSError as error:
            raise InputError(f"Cannot read {readme}: {error.strerror}. Check its mode.") from None

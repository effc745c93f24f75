"""Profiles on disk. A folder becomes a profile when its manifest is written, so none is ever half there."""

import hashlib
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

import platformdirs
from pydantic import BaseModel, Field, JsonValue, ValidationError

from stallwise.hosts.disk import locked, newest_first, write_atomically
from stallwise.schemas.capture import BINARIES_PART, DeepPass, Depth, Target
from stallwise.schemas.errors import InputError
from stallwise.schemas.window import Window

FORMAT_VERSION = 2
PROFILE_ID = re.compile(r"p-[0-9a-f]{12}")
_MANIFEST = "manifest.json"
_CONTENT = "content"  # the digest of what a reference first referred to
_CHECKPOINT = "checkpoint.json"  # becomes the manifest if the capture is stopped


def new_profile_id() -> str:
    return f"p-{secrets.token_hex(6)}"


class Manifest(BaseModel):
    """Either refers to a capture made elsewhere (`path`), or describes the files beside it."""

    format_version: int = FORMAT_VERSION
    created: datetime = Field(default_factory=lambda: datetime.now(UTC))
    path: str | None = None
    fingerprint: str | None = None
    arguments: dict[str, JsonValue] = {}  # how the program was run; never its environment
    depth: Depth | None = None  # what the run was to collect
    survey: list[str] = []
    window: Window = Window()  # the survey holds the whole run, and is narrowed to this when it is read
    narrowed: bool = True  # or the survey holds only the window of `arguments`, as in format 1
    deep: list[str] = []
    target: Target | None = None
    further_ranks: list[DeepPass] = []
    memcpy_gbps: float | None = None
    settings: dict[str, str] = {}
    notes: list[str] = []
    failure: str | None = None

    @property
    def covers(self) -> Window:
        """The part of the run that the profile opens with."""
        return self.window or (Window.model_validate(self.arguments) if self.narrowed else Window())


class _Version(BaseModel):
    format_version: int


def _holds_data(part: Path) -> bool:
    return any(path.is_file() and path.stat().st_size for path in (part, *part.rglob("*")))


def _rescue(folder: Path) -> None:
    """Only renames, so it works on a full disk."""
    with suppress(OSError, ValidationError):
        survey = Manifest.model_validate_json((folder / _CHECKPOINT).read_bytes()).survey
        if survey and _holds_data(folder / survey[0]):
            (folder / _CHECKPOINT).rename(folder / _MANIFEST)


@dataclass(frozen=True)
class Store:
    home: Path
    # The id that a call's capture is to get, so that the caller can name it after killing the call's worker.
    capture_id: str | None = field(default=None, compare=False)

    @classmethod
    def from_environment(cls) -> "Store":
        home = os.environ.get("STALLWISE_HOME") or platformdirs.user_data_dir("stallwise")
        return cls(Path(os.path.expanduser(home)).absolute())

    def subfolder(self, name: str) -> Path:
        """A folder to write in."""
        folder = self.home / name
        try:
            self.home.mkdir(mode=0o700, parents=True, exist_ok=True)
            folder.mkdir(exist_ok=True)
            cause = None if os.access(folder, os.W_OK) else "it is read-only"
        except OSError as error:
            cause = error.strerror
        if cause:
            raise InputError(f"Cannot write to {folder}: {cause}. Set STALLWISE_HOME to a writable folder with room.")
        return folder

    def folder(self, profile_id: str) -> Path:
        folder = self.home / "profiles" / profile_id
        if not PROFILE_ID.fullmatch(profile_id) or not folder.is_dir():
            raise InputError(
                f"There is no profile {profile_id[:80]!r} in {self.home}. `stallwise profiles` lists those there are."
            )
        return folder

    def holds(self, profile_id: str) -> bool:
        return os.path.isfile(self.home / "profiles" / profile_id / _MANIFEST)

    def manifest(self, profile_id: str) -> Manifest:
        path = self.folder(profile_id) / _MANIFEST
        try:
            text = path.read_bytes()
            if (version := _Version.model_validate_json(text).format_version) > FORMAT_VERSION:
                raise InputError(f"Profile {profile_id} has format version {version}. Upgrade stallwise to open it.")
            return Manifest.model_validate_json(text)
        except (OSError, ValidationError):
            raise InputError(f"{path} is missing or damaged. Pass a capture in that folder by its path.") from None

    def ids(self) -> list[str]:
        """The newest first."""
        manifests = newest_first(self.home.glob(f"profiles/p-*/{_MANIFEST}"))
        return [path.parent.name for path in manifests if PROFILE_ID.fullmatch(path.parent.name)]

    def size_bytes(self, profile_id: str) -> int:
        """What the profile's own folder holds; not a capture that it refers to."""
        total = 0
        for folder, _, names in os.walk(self.folder(profile_id)):
            for name in names:
                with suppress(FileNotFoundError):
                    total += os.lstat(os.path.join(folder, name)).st_size
        return total

    def remove(self, profile_id: str) -> None:
        """Writes nothing, so it works on a full disk. The manifest goes last: what is left over is still listed."""
        folder = self.folder(profile_id)
        if folder.is_symlink():
            return folder.unlink()
        for path in sorted(folder.iterdir(), key=lambda path: path.name == _MANIFEST):
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)
        folder.rmdir()

    def _close_draft(self, marker: Path) -> None:
        folder = self.home / "profiles" / marker.name
        shutil.rmtree(folder / BINARIES_PART, ignore_errors=True)
        if not (folder / _MANIFEST).exists():
            _rescue(folder)
        if not (folder / _MANIFEST).exists():
            shutil.rmtree(folder, ignore_errors=True)
        marker.unlink(missing_ok=True)

    @contextmanager
    def draft(self, profile_id: str | None = None) -> Iterator[Path]:
        """A profile's folder, removed afterwards unless it has a manifest, or a checkpoint whose survey is there.

        A locked marker shows that it is in use.
        """
        marker = self.subfolder("drafts") / (profile_id or new_profile_id())
        folder = self.subfolder("profiles") / marker.name
        with locked(marker, wait=True):
            try:
                folder.mkdir(exist_ok=True)
                yield folder
            finally:
                self._close_draft(marker)

    def checkpoint(self, folder: Path, manifest: Manifest) -> None:
        """What the draft is to be published as if its capture gets no further."""
        write_atomically(folder / _CHECKPOINT, manifest.model_dump_json(indent=1).encode())

    def is_blank(self, folder: Path) -> bool:
        return all(path.name == _CHECKPOINT for path in folder.iterdir())

    def publish(self, folder: Path, manifest: Manifest) -> str:
        write_atomically(folder / _MANIFEST, manifest.model_dump_json(indent=1).encode())
        (folder / _CHECKPOINT).unlink(missing_ok=True)
        return folder.name

    def _reference(self, path: Path, fingerprint: str) -> str | None:
        profile_id = "p-" + hashlib.sha256(os.fsencode(path) + fingerprint.encode()).hexdigest()[:12]
        with suppress(OSError, ValueError, InputError):
            if not self.holds(profile_id):
                with self.draft(profile_id) as folder:
                    self.publish(folder, Manifest(path=str(path), fingerprint=fingerprint))
        return profile_id if self.holds(profile_id) else None

    def _first_content(self, profile_id: str, content: str) -> str:
        file = self.folder(profile_id) / _CONTENT
        with suppress(OSError, ValueError):
            if file.exists():
                return file.read_text()
            write_atomically(file, content.encode())
        return content

    def refer(self, path: Path, fingerprint: str, content: str = "") -> str:
        """The id of a capture made elsewhere. Where the store cannot be written, its path serves as one.

        An id stands for the content that it first had, so other content under the same fingerprint gets another.
        """
        profile_id = self._reference(path, fingerprint)
        if profile_id and content and self._first_content(profile_id, content) != content:
            profile_id = self._reference(path, fingerprint + content)
        return profile_id or str(path)

    def clean_up(self) -> None:
        """Closes the drafts of processes that were killed: what they had surveyed is kept, and the rest removed."""
        with suppress(OSError):
            for marker in self.home.glob("drafts/p-*"):
                with suppress(OSError), locked(marker):
                    self._close_draft(marker)

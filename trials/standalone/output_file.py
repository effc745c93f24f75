"""Keeping the user's file safe while a command writes to its name.

It keeps to the standard library and to Python 3.6. The file waits in a folder beside its name, which every benchmark
finds whatever its store, machine or spelling. The folder also holds the lock by which they take turns, so one that is
there and not locked is a killed run's. Files only ever move by renaming, so a kill at any moment loses nothing.
"""

import errno
import fcntl
import filecmp
import hashlib
import os
import re
import shutil
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from stat import S_ISREG
from typing import BinaryIO

from stallwise.hosts.standalone.supervise import about, living_descendants

RUN_VARIABLE = "STALLWISE_RUN"  # marks a command's processes, also once their parent is gone
ENDING_S = 1.0
MOST_LINKS = 40
LONGEST_NAME_BYTES = 200  # leaves room for what is added to it


class Refused(Exception):
    """A sentence that follows the output's name."""


class Busy(Exception):
    """A living benchmark has its turn."""


def _holds(pid: int, file: Path) -> bool:
    for link in Path("/proc", str(pid), "fd").glob("*"):
        with suppress(OSError):
            if os.readlink(str(link)) == str(file):
                return True
    return False


def _end(find: "Callable[[], list[int]]") -> None:
    deadline = time.monotonic() + ENDING_S
    while time.monotonic() < deadline:
        pids = set(find()) - {os.getpid()}
        if not pids:
            return
        for pid in pids:
            with suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.005)


def _pids() -> "list[int]":
    return [int(entry.name) for entry in Path("/proc").glob("[0-9]*")]


def _marked(run: str) -> "list[int]":
    mark = f"\0{RUN_VARIABLE}={run}".encode()
    return [pid for pid in _pids() if mark in b"\0" + about(pid, "environ")]


def end_command(run: str) -> None:
    """Whatever it has left behind could write over the user's file once that is back."""
    _end(lambda: living_descendants(os.getpid()) + _marked(run))


def _try_lock(file: BinaryIO) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return error.errno not in (errno.EAGAIN, errno.EACCES)  # some network file systems have no locks
    return True


def _open_in_new_folder(path: Path, tries: int = 20) -> BinaryIO:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        return path.open("ab")
    except (FileNotFoundError, FileExistsError):  # another benchmark may be removing the folder
        if not tries:
            raise
        return _open_in_new_folder(path, tries - 1)


def _is_no_file(name: str) -> bool:
    """In one look, since another benchmark may move the file between two."""
    try:
        return not S_ISREG(os.stat(name).st_mode)
    except OSError:
        return False


def _are_alike(one: Path, other: Path) -> bool:
    if one.is_symlink() or other.is_symlink():
        return one.is_symlink() and other.is_symlink() and os.readlink(str(one)) == os.readlink(str(other))
    with suppress(OSError):
        return one.is_file() and filecmp.cmp(str(one), str(other), shallow=False)
    return False


class Place:
    """One name in one folder."""

    def __init__(self, name: str, say: "Callable[[str], None]") -> None:
        folder, last = os.path.split(name)
        self.path, self._say = Path(os.path.realpath(folder), last), say
        encoded = os.fsencode(last)
        self._stem = last if len(encoded) <= LONGEST_NAME_BYTES else hashlib.sha256(encoded).hexdigest()[:16]
        self.folder = self.path.with_name(f".{self._stem}.before-benchmark")
        self._aside, self._absent = self.folder / "file", self.folder / "no-file"
        self._writers = self.folder / "writers"  # names the run, whose command inherits a lock on it
        self._made: list[Path] = []
        self._lock: BinaryIO | None = None
        self._content: BinaryIO | None = None
        self.inherited: BinaryIO | None = None

    def lock(self, wait: "Callable[[], None]") -> None:
        self._made = [each for each in self.path.parents if not each.exists()]
        name = self.folder / "lock"
        while True:
            file = _open_in_new_folder(name)
            with suppress(FileNotFoundError):  # the one before us has removed it
                if _try_lock(file) and os.path.samestat(os.fstat(file.fileno()), name.stat()):
                    self._lock = file
                    return
            file.close()
            wait()

    def unlock(self) -> None:
        if not self._lock:
            return
        with suppress(OSError):
            (self.folder / "lock").unlink()
        self._lock.close()  # before the folder goes: NFS keeps an open file in it
        self._lock = None
        with suppress(OSError):
            for folder in [self.folder, *self._made]:
                folder.rmdir()

    def _keep(self, path: Path) -> Path:
        kept = self.path.with_name(f"{self._stem}.kept-{os.urandom(4).hex()}")
        path.rename(kept)
        return kept

    def _end_writers(self) -> None:
        if not self._writers.exists():
            return
        with self._writers.open("r+b") as file:
            run = file.read().decode(errors="replace")
            if re.fullmatch("[0-9a-f]{32}", run):
                _end(lambda: _marked(run))
            if not _try_lock(file):
                _end(lambda: [pid for pid in _pids() if _holds(pid, self._writers)])
            if not _try_lock(file):
                where = f" Your file is safe as {self._aside}." if self.is_aside else ""
                raise Refused(
                    f"may still be written by the command of a killed benchmark, which cannot be ended from here."
                    f"{where} End that command, and call benchmark again."
                )
        self._writers.unlink()

    def _bring_back(self, aside: Path) -> None:
        """What has the name now is the killed run's, or the user's own new work. Nothing tells which."""
        message = f"A killed benchmark had set aside {self.path}. It is back in place."
        if os.path.lexists(str(self.path)) and not _are_alike(self.path, aside):
            message += f" What had its name, a partial result or a newer file, is kept as {self._keep(self.path)}."
        aside.replace(self.path)
        self._say(message)

    def _numbered_copies(self) -> "list[Path]":
        """Files that were set aside as NAME.before-benchmark-PID. The oldest is the user's; later ones are results."""
        pattern, found = re.compile(re.escape(self.path.name) + r"\.before-benchmark-(\d+)"), []
        with suppress(OSError):
            found = [(pattern.fullmatch(name), name) for name in os.listdir(str(self.path.parent))]
        dead = [name for match, name in found if match and b"timed_run" not in about(match.group(1), "cmdline")]
        paths = [self.path.with_name(name) for name in dead]
        return sorted(paths, key=lambda path: (path.lstat().st_ctime_ns, path.lstat().st_mtime_ns))

    def recover(self) -> None:
        self._end_writers()
        if self.is_aside:
            self._bring_back(self._aside)
        elif self._absent.exists():
            if os.path.lexists(str(self.path)):
                self._say(f"{self.path} may be a partial result of a killed benchmark. No file had that name before.")
            self._absent.unlink()
        numbered = self._numbered_copies()
        for later in numbered[1:]:
            self._say(f"A killed benchmark had also left {later}. It is kept as {self._keep(later)}.")
        if numbered:
            self._bring_back(numbered[0])

    def set_aside(self, run: str) -> None:
        self.inherited = self._writers.open("wb")
        _try_lock(self.inherited)
        self.inherited.write(run.encode())
        self.inherited.flush()
        if not os.path.lexists(str(self.path)):
            self._absent.touch()
            return
        if not self.path.is_symlink():
            with suppress(OSError):
                self._content = self.path.open("rb")
        self.path.rename(self._aside)

    @property
    def is_aside(self) -> bool:
        return os.path.lexists(str(self._aside))

    def link_target(self) -> "str | None":
        return os.readlink(str(self._aside)) if self._aside.is_symlink() else None

    def _rewrite(self, content: BinaryIO) -> None:
        """The command has emptied the folder, and only our open file still holds what the user had."""
        stat = os.fstat(content.fileno())
        self.folder.mkdir(parents=True, exist_ok=True)
        with self._aside.open("wb") as file:
            shutil.copyfileobj(content, file)
        self._aside.chmod(stat.st_mode & 0o7777)
        os.utime(str(self._aside), ns=(stat.st_atime_ns, stat.st_mtime_ns))

    def put_back(self, orphaned: bool) -> None:
        """Once the benchmark is killed, the user may take the name for free again."""
        if not self.inherited:
            return
        self.inherited.close()
        self.inherited = None
        with suppress(Refused):
            self._end_writers()
        if self._content:
            with self._content as content:
                untouched = self.path.exists() and os.path.samestat(os.fstat(content.fileno()), self.path.stat())
                if not self._aside.exists() and not untouched:
                    self._rewrite(content)
        is_folder = self.path.is_dir() and not self.path.is_symlink()
        if orphaned:
            self.recover()
        elif self.is_aside:
            if is_folder:
                self._say(f"The command made a folder at {self.path}. It is kept as {self._keep(self.path)}.")
            self._aside.replace(self.path)
        elif self._absent.exists():
            if os.path.lexists(str(self.path)) and not is_folder:
                self.path.unlink()
            self._absent.unlink()


def _refuse_to_wait() -> None:
    raise Busy


def recover(name: str, say: "Callable[[str], None]") -> bool:
    """Undoes what a killed run did to a name, and to those that it links to. Says whether there was any trace of it."""
    found = False
    for _ in range(MOST_LINKS):
        place = Place(name, say)
        if place.folder.is_dir():
            found = True
            place.lock(_refuse_to_wait)
            try:
                place.recover()
            finally:
                place.unlock()
        if not place.path.is_symlink():
            break
        name = str(place.path.parent / os.readlink(str(place.path)))
    return found


class OutputFile:
    """A command may write through a link or replace it, so the link and its target are both set aside."""

    def __init__(self, name: str, say: "Callable[[str], None]") -> None:
        self._name, self._say = name, say
        self._places: list[Place] = []

    @property
    def inherited(self) -> "list[int]":
        return [place.inherited.fileno() for place in self._places if place.inherited]

    def _take(self, name: str, run: str, wait: "Callable[[], None]") -> None:
        if os.path.basename(name) in ("", ".", "..") or _is_no_file(name):
            raise Refused("is no regular file. Name a file, or 'stdout'.")
        place = Place(name, self._say)
        if any(each.path == place.path for each in self._places):
            raise Refused("is a link that leads back to itself. Name a file, or 'stdout'.")
        self._places.append(place)
        place.lock(wait)
        place.recover()
        place.set_aside(run)
        target = place.link_target()
        if target:
            with suppress(OSError):  # a target that cannot be set aside is safe once no link leads to it
                self._take(str(place.path.parent / target), run, wait)
                place.path.symlink_to(target)

    def set_aside(self, run: str, wait: "Callable[[], None]") -> None:
        try:
            self._take(self._name, run, wait)
        except OSError as error:
            raise Refused(
                f"cannot be set aside while the command runs ({error.strerror}). "
                "Name a file in a folder that you can write to, or 'stdout'."
            ) from None

    def take_result(self, to: Path) -> None:
        written = Path(os.path.realpath(self._name))
        if written.is_file():
            is_ours = any(place.path == written and place.inherited for place in self._places)
            (shutil.move if is_ours else shutil.copyfile)(str(written), str(to))

    def put_back(self, orphaned: bool) -> bool:
        """False if a killed run's file is still aside."""
        done = True
        for place in reversed(self._places):
            try:
                place.put_back(orphaned)
                done = done and not place.is_aside
            finally:
                place.unlock()
        return done

"""One warm process of the user's Python, as the worker sees it. Its other side is standalone/fork_server.py."""

import inspect
import json
import os
import select
import signal
import socket
import subprocess
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from importlib import resources
from pathlib import Path
from stat import S_ISREG
from typing import Any, cast

import psutil

from stallwise.hosts import leftovers, processes
from stallwise.hosts.local import Host, end_child
from stallwise.hosts.standalone.supervise import Finished, supervise

IDLE_S = 600.0
_CHUNK_BYTES = 1 << 20


class StartsDriverError(Exception):
    """Importing the library that it names started the GPU's driver."""


def _stamp(file: str) -> tuple[int, ...] | None:
    """The change time also tells an edit that kept the size and the modification time."""
    try:
        status = os.stat(file)
    except OSError:
        return None
    return status.st_ctime_ns, status.st_mtime_ns, status.st_size, status.st_ino, status.st_mode


def _modules_in(folder: str | Path) -> set[str]:
    try:
        names = os.listdir(folder)
    except OSError:
        return set()
    packages = (name for name in names if "." not in name and os.path.isfile(Path(folder, name, "__init__.py")))
    return {*packages, *filter(None, map(inspect.getmodulename, names))} - {"__main__"}


class _Channel:
    """Messages are lines of JSON."""

    def __init__(self, link: socket.socket) -> None:
        self.link, self._unread = link, b""

    def receive(self, timeout_s: float) -> Any:
        deadline = time.monotonic() + timeout_s
        while b"\n" not in self._unread:
            if not select.select([self.link], [], [], max(0.0, deadline - time.monotonic()))[0]:
                raise TimeoutError
            if not (chunk := self.link.recv(_CHUNK_BYTES)):
                raise ConnectionResetError
            self._unread += chunk
        line, _, self._unread = self._unread.partition(b"\n")
        return json.loads(line)


class _Fork:
    """The part of Popen that `supervise` uses, for a child of the warm process."""

    def __init__(self, channel: _Channel, pid: int, output: int) -> None:
        self._channel, self.pid, self.stdout = channel, pid, os.fdopen(output, "rb")
        self.returncode: int | None = None

    def poll(self, timeout_s: float = 0.0) -> int | None:
        if self.returncode is None:
            try:
                self.returncode = self._channel.receive(timeout_s)["code"]
            except TimeoutError:
                pass
            except ConnectionError:
                self.returncode = -signal.SIGKILL
        return self.returncode


class WarmPython:
    def __init__(self, host: Host, python: str, preload: Sequence[str]) -> None:
        ours, theirs = socket.socketpair()
        self._channel, self._python, self._started_ns = _Channel(ours), python, time.time_ns()
        server = resources.files("stallwise.hosts.standalone") / "fork_server.py"
        with theirs:
            self._process = subprocess.Popen(
                [python, str(server), str(theirs.fileno()), str(IDLE_S), *preload],
                cwd=host.cwd,
                env=host.env,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self.pid = self._process.pid
        leftovers.note(self.pid)
        self._stamps: dict[str, tuple[int, ...] | None] = {}
        self._modules: set[str] = set()
        self._provided: dict[str, set[str]] = {}  # by each folder of its sys.path
        self._changed_while_loading = False

    def wait_until_ready(self, timeout_s: float) -> None:
        """Raises TimeoutError, StartsDriverError, or ConnectionError if the process has ended."""
        loaded = self._channel.receive(timeout_s)
        if "starts_driver" in loaded:
            raise StartsDriverError(loaded["starts_driver"])
        self._stamps = {file: _stamp(file) for file in [self._python, *loaded["files"]]}
        self._modules = set(loaded["modules"])
        self._provided = {folder: self.shadowed_by([folder]) for folder in loaded["path"]}
        self._changed_while_loading = any(
            stamp and S_ISREG(stamp[-1]) and stamp[0] > self._started_ns for stamp in self._stamps.values()
        )

    def shadowed_by(self, folders: Iterable[str | Path]) -> set[str]:
        """The loaded modules that have a namesake in one of these folders."""
        return {name for folder in folders for name in _modules_in(folder) & self._modules}

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    @property
    def current(self) -> bool:
        """A fresh process would load the same code."""
        return (
            not self._changed_while_loading
            and all(_stamp(file) == stamp for file, stamp in self._stamps.items())
            and all(self.shadowed_by([folder]) == names for folder, names in self._provided.items())
        )

    @property
    def resident_bytes(self) -> int:
        with suppress(psutil.Error):
            return int(psutil.Process(self.pid).memory_info().rss)
        return 0

    def run(self, script: Path, arguments: list[str], cwd: Path, timeout_s: float) -> Finished:
        """Raises ConnectionError or TimeoutError only if the script has not begun."""
        output, theirs = os.pipe()
        try:
            socket.send_fds(self._channel.link, [b"\n"], [theirs])
            request = {"script": str(script), "arguments": arguments, "cwd": str(cwd)}
            self._channel.link.sendall(json.dumps(request).encode() + b"\n")
            fork = _Fork(self._channel, self._channel.receive(processes.GRACE_S)["pid"], output)
        except BaseException:
            os.close(output)
            raise
        finally:
            os.close(theirs)
        leftovers.note(fork.pid)
        return supervise(cast("subprocess.Popen[bytes]", fork), timeout_s, lambda _: self._end(fork))

    def _end(self, fork: _Fork) -> None:
        processes.end_descendants(self.pid)
        with suppress(ProcessLookupError, PermissionError):  # if the warm process died, they are no longer below it
            os.killpg(fork.pid, signal.SIGKILL)
        if fork.poll(processes.GRACE_S) is None:  # it is stuck in the GPU's driver
            fork.returncode = -signal.SIGKILL
            self.close()

    def close(self) -> None:
        self._channel.link.close()
        end_child(self._process)

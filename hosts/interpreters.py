"""Running a script in the user's own Python, which is kept warm: importing PyTorch takes longer than most runs."""

import os
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from stallwise.hosts.local import Host
from stallwise.hosts.standalone.supervise import Finished
from stallwise.hosts.warm import StartsDriverError, WarmPython
from stallwise.schemas.errors import CaptureError, InputError

MAX_WARM = 3  # in one worker
PROGRESS_POLL_S = 0.2
REPEAT_PROGRESS_S = 10.0  # a worker that stays silent is taken to hang
_REMEDY = "Pass the path of the interpreter that has your packages, such as .venv/bin/python."


class _Setting(NamedTuple):
    """Runs share a warm process only if all of this is equal."""

    python: str
    cwd: Path
    env: frozenset[tuple[str, str]]
    preload: tuple[str, ...]


@contextmanager
def _relayed(file: Path, host: Host, timeout_s: float) -> Iterator[None]:
    """Passes on the lines that are appended to the file, and repeats the last while the script has time left."""
    ended, deadline = threading.Event(), time.monotonic() + timeout_s

    def relay() -> None:
        message, offset, told_at, last_look = "Running Python", 0, time.monotonic(), False
        while not last_look:
            last_look, lines = ended.wait(PROGRESS_POLL_S), []
            with suppress(OSError), file.open("rb") as stream:
                stream.seek(offset)
                lines = [line for line in stream if line.endswith(b"\n")]
            offset += sum(map(len, lines))
            messages = [line.decode(errors="replace").strip() for line in lines if line.strip()]
            if not messages and told_at + REPEAT_PROGRESS_S < time.monotonic() < deadline:
                messages = [message]
            for message in messages:
                host.progress(message)
                told_at = time.monotonic()

    file.unlink(missing_ok=True)
    thread = threading.Thread(target=relay, daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()


def _not_python(python: str, cause: str) -> InputError:
    return InputError(f"`python` {python[:300]!r} {cause}. {_REMEDY}")


def _locate(host: Host, python: str) -> str:
    """Links stay unresolved: a virtual environment's interpreter is one."""
    name = os.path.expanduser(python)
    if "\0" in name or not (found := host.find(str(host.cwd / name) if os.sep in name else name)):
        raise _not_python(python, "is not an executable file" if os.sep in name else "is not on PATH")
    return str(host.cwd / found)


def _check_is_python(host: Host, python: str) -> None:
    answer = host.ask([python, "-c", "import sys; print('major', sys.version_info[0], sep='=')"])
    if "major=3" not in answer.output:
        raise _not_python(python, f"does not run as Python 3 (it printed {answer.output.strip()[-200:]!r})")


def _run_cold(host: Host, argv: list[str], log: Path, timeout_s: float) -> Finished:
    if host.tasks > 1:
        raise InputError(f"The launcher starts {host.tasks} processes. Have it start one, as with -n 1.")
    finished = host.run([argv], log, timeout_s=timeout_s)[0]
    if finished.lost:
        raise CaptureError(finished.lost)
    return finished


class Interpreters:
    """A worker's warm processes. They serve one run at a time."""

    def __init__(self) -> None:
        self._warm: dict[_Setting, WarmPython] = {}  # the one that was used last comes last
        self._start_driver: set[tuple[str, str]] = set()  # an interpreter, and a library that it cannot preload

    @property
    def pids(self) -> list[int]:
        return [warm.pid for warm in self._warm.values() if warm.alive]

    @property
    def resident_bytes(self) -> int:
        return sum(warm.resident_bytes for warm in self._warm.values() if warm.alive)

    def close(self) -> None:
        while self._warm:
            self._warm.popitem()[1].close()

    def run(
        self,
        host: Host,
        python: str,
        script: Path,
        arguments: list[str],
        preload: list[str],
        log: Path,
        timeout_s: float,
        folders: Sequence[Path] = (),
    ) -> Finished:
        """As `python script arguments` would. `folders` are those that the script will put first on sys.path.

        Lines that it appends to `log.with_suffix(".progress")` are reported as progress.
        """
        deadline = time.monotonic() + timeout_s
        with _relayed(log.with_suffix(".progress"), host, timeout_s):
            if host.local is host:
                python = _locate(host, python)
                setting = _Setting(python, host.cwd, frozenset(host.env.items()), tuple(preload))
                if finished := self._run_warm(host, setting, script, arguments, folders, deadline):
                    log.write_text(finished.output, encoding="utf-8")
                    return finished
            return _run_cold(host, [python, str(script), *arguments], log, deadline - time.monotonic())

    def _run_warm(
        self,
        host: Host,
        setting: _Setting,
        script: Path,
        arguments: list[str],
        folders: Sequence[Path],
        deadline: float,
    ) -> Finished | None:
        """None if the script needs a process of its own."""
        try:
            warm = self._ready(host, setting, deadline)
            if warm.shadowed_by([script.parent, host.cwd, *folders]):
                return None
            return warm.run(script, arguments, host.cwd, deadline - time.monotonic())
        except OSError as error:
            if failed := self._warm.pop(setting, None):
                failed.close()
            if isinstance(error, TimeoutError) and time.monotonic() >= deadline:
                return Finished(1, f"Python was still starting, to import {list(setting.preload)}.", timed_out=True)
            _check_is_python(host, setting.python)
            return None

    def _ready(self, host: Host, setting: _Setting, deadline: float) -> WarmPython:
        if warm := self._warm.pop(setting, None):
            if warm.alive and warm.current:
                self._warm[setting] = warm
                return warm
            warm.close()
        if len(self._warm) >= MAX_WARM:
            self._warm.pop(next(iter(self._warm))).close()
        preload = [name for name in setting.preload if (setting.python, name) not in self._start_driver]
        host.progress(f"Importing {', '.join(preload)}" if preload else "Starting Python")
        self._warm[setting] = warm = WarmPython(host, setting.python, preload)
        try:
            warm.wait_until_ready(deadline - time.monotonic())
        except StartsDriverError as error:
            self._start_driver.add((setting.python, str(error)))
            self._warm.pop(setting).close()
            return self._ready(host, setting, deadline)
        return warm

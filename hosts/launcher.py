"""One start of a launcher, and the exchange of messages with the relays that it starts."""

import os
import re
import shutil
import socket
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from stallwise.hosts.local import end_child, start
from stallwise.hosts.shipping import ship
from stallwise.hosts.standalone.relay import UNWRITABLE, post, receive
from stallwise.hosts.standalone.supervise import PALS_RANK, TASK_VARIABLES, Output
from stallwise.schemas.errors import CaptureError

POLL_S = 0.01
HEARTBEAT_EVERY_S = 1.0
MIN_START_S = 30.0  # a launcher that is no scheduler gets this long to start, or timeout_s if that is more
LEAVING_S = 5.0
QUOTED_CHARACTERS = 500
SCHEDULERS = frozenset({"srun", "salloc", "bsub", "jsrun", "lrun", "qrsh"})
_QUEUED = re.compile(r"queued and waiting|pending job allocation|waiting for dispatch", re.I)


class NoPythonError(CaptureError):
    """The launcher did not find the interpreter that it was given."""


class Handshake(BaseModel):
    id: str
    task: int
    tasks: int
    python: str
    cwd: str
    node: str
    job: str | None
    mpi: bool  # the launcher offers MPI's start-up service, which serves only one program
    settings: dict[str, str]


@dataclass(frozen=True)
class Launcher:
    words: list[str]
    env: Mapping[str, str]
    cwd: Path | None
    shared: Path  # a folder of ours inside the store
    home: Path  # the store

    @property
    def name(self) -> str:
        return Path(self.words[0]).name

    @property
    def is_scheduler(self) -> bool:
        return self.name == "flux" or any(Path(word).name in SCHEDULERS for word in self.words)

    @property
    def asked_tasks(self) -> str | None:
        """The number that an MPI launcher is given."""
        found = re.search(r"\b(?:mpiexec|mpirun|aprun)\s(?:.*?\s)??--?np?[\s=]?(\d+)\b", " ".join(self.words))
        return found[1] if found else None


class LauncherSession:
    def __init__(self, launcher: Launcher, python: str) -> None:
        self.launcher, self.python = launcher, python
        self.relays: list[Handshake] = []  # by task
        self._folder = Path(tempfile.mkdtemp(dir=launcher.shared))
        self._output, self._closed, self._numbers = Output(), threading.Event(), count()
        (self._folder / "heartbeat").touch()
        # If we are a rank of some job ourselves, that must not pass for the launcher's word.
        env = {name: value for name, value in launcher.env.items() if name not in {*TASK_VARIABLES, PALS_RANK}}
        argv = [
            *launcher.words,
            python,
            "-EBS",
            str(ship("stallwise.hosts.standalone.relay", self._folder)),
            *filter(None, [launcher.asked_tasks]),
        ]
        try:
            self._process = start(argv, launcher.cwd, env)
        except OSError as error:
            raise CaptureError(
                f"The launcher {launcher.words[0][:200]!r} cannot be started: {error.strerror}. "
                "Check `launcher`: it is a prefix such as 'srun --gpus=1', and is not run through a shell."
            ) from None
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()

    def _listen(self) -> None:
        assert self._process.stdout
        pipe, beat = self._process.stdout.fileno(), 0.0
        while self._process.poll() is None and not self._closed.is_set():
            self._output.read_from(pipe, 0.05)
            if time.monotonic() - beat > HEARTBEAT_EVERY_S:
                beat = time.monotonic()
                with suppress(OSError), (self._folder / "heartbeat").open("r+") as heartbeat:
                    heartbeat.write(str(beat))
        self._output.read_from(pipe, 0)

    @property
    def ended(self) -> bool:
        return not self._listener.is_alive()

    @property
    def scheduled(self) -> bool:
        """A site's wrapper around srun shows by the job that it starts."""
        new_job = bool(self.relays) and self.relays[0].job not in (None, self.launcher.env.get("SLURM_JOB_ID"))
        return self.launcher.is_scheduler or new_job or bool(_QUEUED.search(self._output.text()))

    def words(self) -> str:
        """The launcher's own, without its rules and the names of machines."""
        text = " ".join(re.sub(r"-{10,}", "", self._output.text()).split())
        for node in {socket.gethostname(), *(relay.node for relay in self.relays)}:
            text = re.sub(rf"(?<![\w/-]){re.escape(node)}(?![\w/-])", "<node>", text)
        half = QUOTED_CHARACTERS // 2
        return (text if len(text) <= QUOTED_CHARACTERS else f"{text[:half]} ... {text[-half:]}") or "(nothing)"

    def failure(self, what: str, remedy: str) -> str:
        code = "" if self._process.returncode is None else f" (exit code {self._process.returncode})"
        return f"The launcher {self.launcher.name} {what}{code}. {remedy} It said: {self.words()}"

    def _start_error(self) -> CaptureError:
        said = self._output.text()
        if UNWRITABLE in said or "can't open file" in said:
            return CaptureError(
                f"The remote side of the launcher cannot {'write to' if UNWRITABLE in said else 'see'} the store, "
                f"{self.launcher.home}, through which captures come back. Set the server's STALLWISE_HOME to a folder "
                "that both sides can write at the same path: on a shared file system, or mounted into the container."
            )
        missing = r"not found|No such file|(?:find|access or execute) an executable|unable to find"
        if self.python in said and re.search(missing, said):
            remedy = "Install Python 3.6 or later there as python3; it needs no packages."
            return NoPythonError(self.failure("found no Python on its remote side", remedy))
        remedy = "Check that the launcher followed by `true` works, and waits for its command to end."
        return CaptureError(self.failure("failed before the profiler or the program was started", remedy))

    def _handshakes(self) -> list[str]:
        return [name for name in os.listdir(self._folder) if name.startswith("hello-")]

    def wait_for_relays(self, timeout_s: float, progress: Callable[[str], None]) -> None:
        """Time in a scheduler's queue has no limit."""
        heard: dict[str, Handshake] = {}
        limit_s, since, told = max(timeout_s, MIN_START_S), time.monotonic(), 0.0
        while not self.relays or len(self.relays) < self.relays[0].tasks:
            if self.ended:
                raise self._start_error()
            queued = self.scheduled and not self.relays
            if queued:
                since = time.monotonic()
            elif time.monotonic() - since > limit_s:
                what = f"had started {len(self.relays)} process(es), not all, after {limit_s:g} s"
                raise CaptureError(self.failure(what, "Check that every node sees STALLWISE_HOME, or raise timeout_s."))
            if time.monotonic() - told > HEARTBEAT_EVERY_S:
                told = time.monotonic()
                doing = "The job is queued, which does not count against timeout_s" if queued else "Starting"
                progress(f"{doing} ({self.words() if self._output.head else self.launcher.name})")
            time.sleep(POLL_S)
            for name in set(self._handshakes()) - heard.keys():
                heard[name] = Handshake.model_validate(receive(self._folder / name))
            self.relays = sorted(heard.values(), key=lambda relay: relay.task)

    def send(self, requests: list[dict[str, Any]]) -> int:
        """One request for each of the first tasks. Only we can read them: they hold the values of `env`."""
        if len(self._handshakes()) > self.relays[0].tasks:
            raise CaptureError(
                f"The launcher {self.launcher.name} started several processes without telling them an MPI or Slurm "
                "rank. Put it at the start of `command`, as with torchrun, and not in `launcher`; or, if it is Cray's "
                "mpiexec, give it -n."
            )
        number = next(self._numbers)
        for relay, request in zip(self.relays, requests, strict=False):
            post(self._folder / f"to-{relay.id}-{number}", request, 0o600)
        return number

    def answers(self, number: int) -> dict[int, dict[str, Any]]:
        """Those that have come since the last look, by task."""
        names, found = set(os.listdir(self._folder)), {}
        for relay in self.relays:
            if (path := self._folder / f"from-{relay.id}-{number}").name in names:
                found[relay.task] = receive(path)
                path.unlink()
        return found

    def stop(self, number: int) -> None:
        (self._folder / f"stop-{number}").touch()

    def close(self) -> None:
        """Lets the relays leave by themselves, so that a scheduler records a job that went well."""
        if self._closed.is_set():
            return
        (self._folder / "heartbeat").unlink(missing_ok=True)
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(LEAVING_S if self.relays else 0)
        end_child(self._process)
        self._closed.set()
        self._listener.join()
        assert self._process.stdout
        self._process.stdout.close()
        shutil.rmtree(self._folder, ignore_errors=True)

"""Our side of the conductor, which is standalone/fixes/conductor.py: it is sent waves of runs, and tells their fate."""

import json
import os
import re
import secrets
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from stallwise.backends.failures import FAULT_STACKS
from stallwise.hosts.disk import write_atomically
from stallwise.hosts.imports import imports_to_share
from stallwise.hosts.interpreters import REPEAT_PROGRESS_S
from stallwise.hosts.local import Host, at_fault, not_started
from stallwise.hosts.shipping import ship_once
from stallwise.hosts.standalone.supervise import LOG_END_BYTES, Finished
from stallwise.schemas.errors import CaptureError
from stallwise.trials.fixes.pacing import Turn
from stallwise.trials.standalone.fixes.conductor import LOG_FILE, POLL_S
from stallwise.trials.standalone.fixes.facts import Facts, Job

_PACKAGE = "stallwise.trials.standalone.fixes"
_PYTHON = re.compile(r"python[\d.]*")
_NO_DEADLINE_S = 30 * 86400.0  # the conductor keeps each run's own
_ENV = {**FAULT_STACKS, "PYTHONUNBUFFERED": "1"}


class Rounds(NamedTuple):
    least_rounds: int = 0
    most_rounds: int = 0
    budget_s: float = 0.0  # after which no round starts beyond the least


_UNTIMED = Rounds()


@dataclass(eq=False)
class Run:
    switches: tuple[str, ...] = ()
    turn: Turn | None = None  # None for a run that is not timed
    warm_steps: int = 0
    noise: float = 0.0
    is_reference: bool = False
    # What became of it
    folder: Path = Path()
    reports: list[dict[str, Any]] = field(default_factory=list)
    code: int | None = None  # if it ended by itself
    timed_out: bool = False
    silent_s: float = 0.0  # since its last report, by then
    late: bool = False  # so it was given up, for the others' sake

    @property
    def output(self) -> str:
        parts = []
        for log in sorted(self.folder.glob(f"{LOG_FILE}-*")):
            with log.open("rb") as file:
                file.seek(max(log.stat().st_size - LOG_END_BYTES, 0))
                parts.append(file.read().decode(errors="replace"))
        return "\n".join(parts)


def _libraries_to_share(command: list[str], host: Host) -> list[str]:
    """Only a command that is itself a Python script can be held before its first line."""
    script = next((word for word in command[1:] if not word.startswith("-")), "")
    is_script = _PYTHON.fullmatch(Path(command[0]).name) and script.endswith(".py") and "-m" not in command[:2]
    return imports_to_share(host.cwd / script) if is_script and host.tasks == 1 else []


class Conductor:
    """`folder` is a draft in the store, which the GPU's machine sees too."""

    def __init__(self, command: list[str], host: Host, folder: Path) -> None:
        self._command, self._host, self._folder, self._began = command, host, folder, time.time()
        self._threads = ThreadPoolExecutor(1)
        self._session: Future[dict[int, Finished]] | None = None
        self._stop = threading.Event()
        self._waves = 0
        self._reference = ""
        self._preload = _libraries_to_share(command, host)
        self.forks = bool(self._preload)

    def _start(self) -> Future[dict[int, Finished]]:
        host, folder, cache = self._host, self._folder, self._folder.parent.parent / "cache"
        program = {
            "argv": self._command,
            "env": {**_ENV, "PYTHONHASHSEED": host.env.get("PYTHONHASHSEED", "0")},
            "hook": str(ship_once(f"{_PACKAGE}.sitecustomize", cache).parent),
            "preload": self._preload if self.forks else [],
            "timeout_s": host.timeout_s,
            "tasks": host.tasks,
        }
        (folder / "program.json").write_text(json.dumps(program))
        argv = [host.python, "-EsS", str(ship_once(f"{_PACKAGE}.conductor", cache)), str(folder), str(self._waves)]
        self._stop.clear()
        return self._threads.submit(
            host.run, [argv] * host.tasks, folder / "log", timeout_s=_NO_DEADLINE_S, should_stop=self._stop.is_set
        )

    def close(self) -> None:
        """Ends every process. A further wave starts afresh."""
        self._stop.set()
        if self._session:
            self._session.exception()
        self._session = None

    def _plan(self, run: Run, place: int, facts: Facts | None) -> dict[str, Any]:
        run.folder = self._folder / f"run-{self._waves}-{place}"
        run.folder.mkdir()
        if run.is_reference:
            self._reference = str(run.folder)
        address = f"stallwise-{secrets.token_hex(16)}"
        job = Job(str(run.folder), str(self._host.cwd), address, self._began, facts, list(run.switches))
        job.reference, job.noise, job.warm_steps = self._reference, run.noise, run.warm_steps
        (file := run.folder / "job.json").write_text(json.dumps(asdict(job)))
        return {"folder": job.folder, "job": str(file), "address": address, "turn": run.turn and run.turn._asdict()}

    def _outcomes(self, session: Future[dict[int, Finished]], runs: int, doing: str) -> list[dict[str, Any]]:
        answer, told_at = f"wave-{self._waves}.done", 0.0
        while not (ended := session.done()) and answer not in os.listdir(self._folder):
            if time.monotonic() > told_at + REPEAT_PROGRESS_S:
                told_at = time.monotonic()
                self._host.progress(doing)
            time.sleep(POLL_S)
        if not ended:
            outcomes: list[dict[str, Any]] = json.loads((self._folder / answer).read_text())
            return outcomes
        tasks = session.result()
        if not (task := at_fault(tasks)) and self._host.tasks == 1:
            raise CaptureError(f"The runs were broken off. Call again. The last output: {tasks[0].output[-600:]}")
        return [{"code": tasks[task or 0].code or 1}] * runs

    def perform(
        self, runs: list[Run], facts: Facts | None, doing: str, rounds: Rounds = _UNTIMED, impatient: bool = False
    ) -> None:
        """Fills in what became of each run. The others are given up if the first fails."""
        self._waves += 1
        wave = {
            "runs": [self._plan(run, place, facts) for place, run in enumerate(runs)],
            "at_once": max(2, facts.cores // 2) if facts else 1,
            "impatient": impatient,
            "forks": self.forks,
            **rounds._asdict(),
        }
        write_atomically(self._folder / f"wave-{self._waves}.json", json.dumps(wave).encode())
        self._session = self._session or self._start()
        for run, outcome in zip(runs, self._outcomes(self._session, len(runs), doing), strict=True):
            if "not_started" in outcome:
                raise not_started(self._command[0], outcome["not_started"])
            vars(run).update(outcome)
        # A launcher lets MPI_Init be called only once.
        if self._host.tasks > 1 or (self._host.local is not self._host and (not facts or facts.ranks)):
            self.close()

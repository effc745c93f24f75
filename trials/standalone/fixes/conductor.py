"""Runs waves of one program where the GPU is. A wave's runs warm up side by side, and are then timed in turns.

While one has its turn, all others are stopped with their loader workers, whose queues would otherwise fill. It keeps to
the standard library and to Python 3.6. Its argument is a folder, from which it takes `program.json` and each
`wave-N.json`, and in which it answers with `wave-N.done`.
"""

import json
import os
import select
import signal
import socket
import struct
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from stallwise.hosts.standalone.supervise import adopt_orphans, living_descendants, own_task
from stallwise.trials.standalone.fixes.sitecustomize import FORKS_VARIABLE, JOB_VARIABLE

HOOKED_FILE, LOG_FILE = "hooked", "log"
POLL_S = 0.02
HOOK_WAIT_S = 60.0
ENDING_S = 10.0
FAR_SLOWER, FAR_SLOWER_TURNS = 2, 3
# A run that may be tried again is given up after this many times the baseline's start-up, and these seconds more.
PATIENCE, PATIENCE_S = 4, 30.0


def _signal(group: int, number: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(group, number)


class _Starter:
    def __init__(self, program: "dict[str, Any]", folder: Path) -> None:
        self._argv, self._env = program["argv"], {**os.environ, **program["env"]}
        self._env["PYTHONPATH"] = os.pathsep.join(filter(None, [program["hook"], os.environ.get("PYTHONPATH")]))
        self._children: list[Any] = []  # Popen would otherwise collect their exit codes
        self._forks: socket.socket | None = None
        self.server: int | None = None
        if program["preload"]:
            self._forks, theirs = socket.socketpair()
            self._forks.settimeout(program["timeout_s"])
            with theirs, suppress(OSError):
                env = {FORKS_VARIABLE: json.dumps([theirs.fileno(), program["preload"]])}
                self.server = self._spawn(env, folder / "forks.log", [theirs.fileno()])

    def _spawn(self, env: "dict[str, str]", log: Path, descriptors: "list[int]") -> int:
        with log.open("ab") as output:
            child = subprocess.Popen(
                self._argv,
                env={**self._env, **env},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=descriptors,
                start_new_session=True,
            )
        self._children.append(child)
        return child.pid

    def start(self, env: "dict[str, str]", log: Path) -> int:
        if self._forks and self.server:
            try:
                self._forks.sendall(json.dumps({"env": env, "log": str(log)}).encode() + b"\n")
                answer = json.loads(self._forks.recv(1024))
                self.server = self.server if answer["forked"] else None
                return int(answer["pid"])
            except (OSError, ValueError):
                self.stop_forking()
        return self._spawn(env, log, [])

    def stop_forking(self) -> None:
        if self.server:
            _signal(self.server, signal.SIGKILL)
        self.server = None


class _Run:
    def __init__(self, plan: "dict[str, Any]", task: int) -> None:
        self.plan, self.folder = plan, Path(plan["folder"])
        self.log, self._leads = self.folder / f"{LOG_FILE}-{task}", task == 0
        self.outcome: dict[str, Any] = {"reports": []}
        self.pid = 0
        self.spent_s = self.busy_s = 0.0  # while it was not stopped: in all, and since its last report
        self.over = False
        self.link = socket.socket(socket.AF_UNIX)
        self._connected, self._unread, self._group = False, b"", 0

    def start(self, starter: _Starter) -> None:
        self.link.bind("\0" + self.plan["address"] + ("" if self._leads else f"-{os.getpid()}"))
        self.link.listen(1)
        try:
            self.pid = starter.start({JOB_VARIABLE: self.plan["job"]}, self.log)
        except OSError as error:
            self.end(not_started=error.strerror)

    def _accept(self) -> None:
        link = self.link.accept()[0]
        _, user, _ = struct.unpack("3i", link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        if user == os.getuid():
            link, self.link, self._connected = self.link, link, True
        link.close()

    def hear(self) -> bool:
        """Whether it has reported. It is stopped then."""
        if not self._connected:
            self._accept()
            return False
        chunk = b""
        with suppress(OSError):
            chunk = self.link.recv(1 << 16)
        self._unread += chunk
        if not chunk:
            time.sleep(POLL_S)  # it is on its way out
        if not self._unread.endswith(b"\n"):
            return False
        report, self._unread = json.loads(self._unread), b""
        self._group, self.busy_s = report["group"], 0.0
        self.outcome["reports"].append(report)
        _signal(self._group, signal.SIGSTOP)
        return True

    def order(self, **order: Any) -> None:
        with suppress(OSError):
            self.link.sendall(json.dumps(order).encode() + b"\n")
        _signal(self._group, signal.SIGCONT)

    def is_far_slower_than(self, other: "_Run") -> bool:
        """Then further turns would only take the others' time."""
        own, others = (
            [each["step_s"] for each in run.outcome["reports"][2:] if not each["compiled"]] for run in (self, other)
        )
        return len(own) >= FAR_SLOWER_TURNS and bool(others) and min(own) > FAR_SLOWER * max(others)

    def end(self, **why: Any) -> None:
        if self.over:
            return
        self.over = True
        self.outcome.update(why)
        if self.pid:
            _kill([self.pid, *living_descendants(self.pid)])
            _signal(self.pid, signal.SIGKILL)
        self.link.close()


def _kill(pids: "list[int]") -> None:
    for pid in pids:
        with suppress(OSError):
            os.kill(pid, signal.SIGKILL)


def _collect_exit_codes() -> "dict[int, int]":
    codes = {}
    with suppress(ChildProcessError):
        for pid, status in iter(lambda: os.waitpid(-1, os.WNOHANG), (0, 0)):
            codes[pid] = os.WEXITSTATUS(status) if os.WIFEXITED(status) else -os.WTERMSIG(status)
    return codes


def _wait_until_gone(spared: "list[int]") -> None:
    """A process gives its GPU memory back only as it ends, and that must not disturb a turn."""
    deadline = time.monotonic() + ENDING_S
    spared = [pid for root in spared for pid in (root, *living_descendants(root))]
    while time.monotonic() < deadline:
        left = [pid for pid in living_descendants(os.getpid()) if pid not in spared]
        if not left:
            return
        _kill(left)
        time.sleep(POLL_S)


class _Wave:
    """Its first run is the baseline, without which the others tell nothing."""

    def __init__(self, plan: "dict[str, Any]", starter: _Starter, timeout_s: float, task: int) -> None:
        self._plan, self._starter, self._timeout_s = plan, starter, timeout_s
        self.runs = [_Run(each, task) for each in plan["runs"]]
        self._patience_s = float("inf")

    def _living(self) -> "list[_Run]":
        return [run for run in self.runs if not run.over]

    def _follow(self, active: "list[_Run]") -> "list[_Run]":
        """Waits a moment, and returns those that are still at work."""
        began = time.monotonic()
        readable = select.select([run.link for run in active], [], [], POLL_S)[0]
        working = [run for run in active if not (run.link in readable and run.hear())]
        codes = _collect_exit_codes()
        for run in self._living():
            if run.pid in codes:
                run.end(code=codes[run.pid])
        for run in active:
            run.spent_s += time.monotonic() - began
        for run in working:
            run.busy_s += time.monotonic() - began
            if run.spent_s > self._timeout_s:
                run.end(timed_out=True, silent_s=run.busy_s)
            elif run.busy_s > self._patience_s and run is not self.runs[0]:
                run.end(late=True)
            elif run.spent_s > HOOK_WAIT_S and not (run.folder / HOOKED_FILE).exists():
                run.end()
        return [run for run in working if not run.over]

    def _warm_up(self) -> None:
        waiting, baseline = list(self.runs), self.runs[0]
        active: list[_Run] = []
        while (waiting or active) and not (baseline.over and not baseline.outcome["reports"]):
            while waiting and len(active) < self._plan["at_once"]:
                waiting[0].start(self._starter)
                active += [run for run in [waiting.pop(0)] if not run.over]
            active = self._follow(active)
            if baseline.outcome["reports"] and self._plan["impatient"]:
                self._patience_s = PATIENCE * baseline.spent_s + PATIENCE_S
            for run in self._living():
                if run.outcome["reports"] and not run.plan["turn"]:
                    self._let_exit(run)

    def _let_exit(self, run: _Run) -> None:
        """A program that has reached its end is left to exit, for its code tells whether it failed."""
        if run.outcome["reports"][0].get("exiting"):
            self._turn(run)
        run.end()

    def _turn(self, run: _Run, **order: Any) -> None:
        run.order(**order)
        while not run.over and self._follow([run]):
            pass

    def _time(self) -> None:
        plan, baseline = self._plan, self.runs[0]
        for run in self._living():
            self._turn(run, lead_in=0, steps=run.plan["turn"]["settle"])
        began = time.monotonic()
        for number in range(plan["most_rounds"]):
            if baseline.over or (number >= plan["least_rounds"] and time.monotonic() - began > plan["budget_s"]):
                break
            for run in self._living()[:: 1 if number % 2 else -1]:
                if not run.over and not run.is_far_slower_than(baseline):
                    self._turn(run, **run.plan["turn"])
        if not baseline.over:
            self._turn(baseline, own_processes=len(self._living()))

    def perform(self) -> "list[dict[str, Any]]":
        try:
            self._warm_up()
            if not self.runs[0].over:
                _wait_until_gone([*(run.pid for run in self._living()), *filter(None, [self._starter.server])])
                self._time()
        finally:
            for run in self.runs:
                run.end()
            _wait_until_gone([self._starter.server] if self._starter.server else [])
            _collect_exit_codes()
        return [run.outcome for run in self.runs]


def main(folder: Path, number: int) -> None:
    adopt_orphans()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    program, (task, tasks) = json.loads((folder / "program.json").read_text()), own_task(os.environ)
    task = task if program["tasks"] == tasks else 0
    starter = _Starter(program, folder)
    try:
        while True:
            while f"wave-{number}.json" not in os.listdir(folder):  # a listing gets past a network file system's cache
                time.sleep(POLL_S)
            plan = json.loads((folder / f"wave-{number}.json").read_text())
            if not plan["forks"]:
                starter.stop_forking()
            outcomes = _Wave(plan, starter, program["timeout_s"], task).perform()
            if task:  # its ranks follow the first task's, and have ended by themselves
                sys.exit(bool(outcomes[0].get("code")))
            (folder / "answer").write_text(json.dumps(outcomes))
            (folder / "answer").replace(folder / f"wave-{number}.done")
            number += 1
    finally:
        _wait_until_gone([])


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))

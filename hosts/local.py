"""Running programs where the GPU is: in the user's environment, with a deadline and a bounded log."""

import contextlib
import os
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple

from stallwise.hosts import leftovers, processes
from stallwise.hosts.standalone.serving import Client, Load
from stallwise.hosts.standalone.supervise import ENDING_S, Finished, Sign, find, living_descendants, supervise
from stallwise.schemas.errors import CaptureError, InputError

QUESTION_TIMEOUT_S = 30.0
REPORT_WRITING_EVERY_S = 10.0
PEER_GRACE_S = 10.0  # for the other ranks to write their files, once one has left the job

# Given a task that has just ended: how many seconds the others still get, or None to let them run on.
GracePeriod = Callable[[int, Finished], float | None]


class Limits(NamedTuple):
    timeout_s: float
    signs: Sequence[Sign] = ()
    write_s: float = 0.0
    should_stop: Callable[[], bool] = lambda: False
    load: Load | None = None
    spared: str = ""


def user_environment(overrides: Mapping[str, str]) -> dict[str, str]:
    """Our environment, less what `uv run` or `uvx` put there to start us."""
    env = dict(os.environ)
    if sys.prefix != sys.base_prefix:
        ours = Path(sys.prefix).resolve()
        folders = env.get("PATH", os.defpath).split(os.pathsep)
        env["PATH"] = os.pathsep.join(folder for folder in folders if Path(folder).resolve() != ours / "bin")
        if Path(env.get("VIRTUAL_ENV", "/")).resolve() == ours:
            del env["VIRTUAL_ENV"]
    for name in ("UV", "UV_RUN_RECURSION_DEPTH", "STALLWISE_TOKEN"):
        env.pop(name, None)
    return {**env, **overrides}


def until_one_fails(task: int, finished: Finished) -> float | None:
    return PEER_GRACE_S if finished.code or finished.sign else None


def at_fault(ended: Mapping[int, Finished]) -> int | None:
    """The first task to fail by itself; those after it most likely missed their peer. Raises if the launcher failed."""
    for task, finished in ended.items():
        if finished.timed_out or finished.sign or (finished.code and not finished.stopped):
            return task
    if lost := next((finished.lost for finished in ended.values() if finished.lost), None):
        raise CaptureError(lost)
    return None


def was_served(ended: Mapping[int, Finished]) -> bool:
    """The run was ended because its load was over."""
    return bool((run := ended[0].load) and run.ended_program)


def not_started(program: str, reason: str | None) -> CaptureError:
    return CaptureError(f"Cannot start {program!r}: {reason}. Check its path and mode.")


def start(argv: Sequence[str], cwd: Path | None, env: Mapping[str, str]) -> "subprocess.Popen[bytes]":
    child = subprocess.Popen(
        argv,
        cwd=cwd,
        env=env,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
    )
    leftovers.note(child.pid)
    return child


def end_child(child: "subprocess.Popen[bytes]") -> None:
    if child.poll() is None:
        processes.end_tree(child.pid)
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(child.pid, signal.SIGKILL)
    child.wait()


@dataclass
class Host:
    """This machine. `RemoteHost` is the one behind a launcher."""

    cwd: Path = field(default_factory=Path.cwd)
    env: dict[str, str] = field(default_factory=lambda: user_environment({}))
    timeout_s: float = 600.0  # for each run
    progress: Callable[[str], None] = lambda message: None
    overruns: int = 0  # how many runs so far were ended at their deadline, or on a sign
    timed_out: bool = False  # the latest run
    served: bool = False  # the latest run was ended because its load was over

    @property
    def python(self) -> str:
        """An interpreter on the GPU's side, for probes that need only the standard library."""
        return sys.executable

    @property
    def tasks(self) -> int:
        """How many copies of a command the launcher starts. Each is a rank, unless it starts ranks of its own."""
        return 1

    @property
    def local(self) -> "Host":
        """The machine that stallwise runs on."""
        return self

    @property
    def scheduled(self) -> bool:
        """A scheduler hands out the GPUs itself."""
        return False

    def find(self, program: str, patterns: Sequence[str] = ()) -> str | None:
        """Looks on PATH, then in the folders that the glob patterns match, the highest version first."""
        return find(program, self.env.get("PATH", os.defpath), patterns)

    def ask(self, argv: Sequence[str], timeout_s: float = QUESTION_TIMEOUT_S) -> Finished:
        """Runs a short helper, such as a profiler's `--version`, once."""
        return self._execute(argv, {"LC_ALL": "C"}, Limits(timeout_s))

    def run(
        self,
        commands: Sequence[Sequence[str]],
        log: Path,
        env: Mapping[str, str] | None = None,
        grace_period: GracePeriod = until_one_fails,
        *,
        signs: Sequence[Sign] = (),
        write_s: float = 0.0,
        timeout_s: float | None = None,
        should_stop: Callable[[], bool] = lambda: False,
        load: Load | None = None,
        spared: str = "",
    ) -> dict[int, Finished]:
        """Runs a command for each task, and keeps what they print in `log`. Returns them in the order of ending.

        One of the `signs` ends a task early, which then has `Finished.sign`. At the deadline, which is the host's
        unless `timeout_s` is given, a profiler that writes its results on SIGTERM gets up to `write_s` for that.
        `should_stop` is asked often, on this side of any launcher, and ends all tasks; they get `write_s` too.
        A `load` runs beside the first task, without `env`, and its end stops them all in the same way. Processes
        whose command line matches `spared` are then left to end by themselves.
        """
        write_s = max(write_s, ENDING_S) if load else write_s
        if load and load.ready_text:  # Python and C hold back what they print to a pipe
            env = {**(env or {}), "PYTHONUNBUFFERED": "1"}
            if stdbuf := self.find("stdbuf"):
                commands = [[stdbuf, "-oL", *command] for command in commands]
        limits = Limits(self.timeout_s if timeout_s is None else timeout_s, signs, write_s, should_stop, load, spared)
        ended = self._run(commands, env or {}, grace_period, limits)
        self.overruns += any(finished.timed_out or finished.sign for finished in ended.values())
        title = "--- rank {} ---\n" if len(ended) > 1 else ""
        self.timed_out = any(finished.timed_out for finished in ended.values())
        self.served = was_served(ended)
        parts = [title.format(task) + ended[task].output for task in sorted(ended)]
        if (run := ended[0].load) and run.ready:
            parts.append(f"--- load, started once the program {run.ready} ---\n{run.output}")
        log.write_text("\n".join(parts), encoding="utf-8")
        return ended

    def _poll(self, limits: Limits) -> Callable[[], bool]:
        """Asks `should_stop`. Past the deadline it also reports, because a worker that stays silent is ended."""
        due = time.monotonic() + limits.timeout_s

        def poll() -> bool:
            nonlocal due
            if limits.write_s and time.monotonic() > due:
                due = time.monotonic() + REPORT_WRITING_EVERY_S
                self.progress("The deadline has passed; waiting for the profiler to write its results")
            return limits.should_stop()

        return poll

    def _run(
        self, commands: Sequence[Sequence[str]], env: Mapping[str, str], grace_period: GracePeriod, limits: Limits
    ) -> dict[int, Finished]:
        return {0: self._execute(commands[0], env, limits)}

    def _execute(self, argv: Sequence[str], env: Mapping[str, str], limits: Limits) -> Finished:
        try:
            child = start(argv, self.cwd, {**self.env, **env})
        except OSError as error:
            raise not_started(argv[0], error.strerror) from None
        follow = partial(
            supervise,
            child,
            limits.timeout_s,
            end_child,
            signs=limits.signs,
            write_s=limits.write_s,
            spared=limits.spared,
        )
        if limits.load:
            client = Client(limits.load, child.pid, argv, self.env.values(), partial(start, cwd=self.cwd, env=self.env))
            finished = client.beside(follow, self._poll(limits))
        else:
            finished = follow(should_stop=self._poll(limits))
        # torchrun gives each rank a session of its own, in which it outlives a kill of the job and keeps its GPU.
        ranked = {pid for pid, _ in finished.ranks}
        for pid in ranked and ranked.intersection(living_descendants(os.getpid())):
            processes.end_tree(pid)
        return finished


def split_command(command: str | list[str], argument: str = "command") -> list[str]:
    try:
        words = shlex.split(command) if isinstance(command, str) else command
    except ValueError as error:
        raise InputError(f"`{argument}` cannot be split into words ({error}). Pass it as a list.") from None
    if not words or not words[0] or any("\0" in word for word in words):
        raise InputError(f"`{argument}` is empty or holds a NUL character. Name the program to run.")
    return words

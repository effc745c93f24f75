"""Running one program with a deadline and a bounded log, and learning the ranks of its processes.

A launcher's remote side runs this file too, so it keeps to the standard library and to Python 3.6.
"""

import contextlib
import ctypes
import os
import re
import select
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from glob import glob
from typing import NamedTuple

LOG_END_BYTES = 1 << 20  # a log keeps this much of its start, and of its end
SIGN_LINE_BYTES = 4096
WATCH_EVERY_S = 0.1
ENDING_S = 4.0  # for a server to leave by itself after SIGTERM
WATCH_SHARE = 0.05  # of one core at most, on a machine with many processes
OWN_WORK = "STALLWISE_OWN_WORK"  # marks a process that works for us among the program's: the compiler of a hook
MAX_OWN_WORK_S = 20.0  # for which that holds the deadline; less than a launcher's side gets to answer
# A process's rank, and how many there are. mpirun comes first, because it may itself have been started by srun.
TASK_VARIABLES = {
    "OMPI_COMM_WORLD_RANK": "OMPI_COMM_WORLD_SIZE",
    "MV2_COMM_WORLD_RANK": "MV2_COMM_WORLD_SIZE",
    "PMI_RANK": "PMI_SIZE",
    "FLUX_TASK_RANK": "FLUX_JOB_SIZE",
    "SLURM_PROCID": "SLURM_STEP_NUM_TASKS",
}
PALS_RANK = "PALS_RANKID"  # of Cray's mpiexec, which under PMIx does not tell how many ranks there are
_PR_SET_CHILD_SUBREAPER = 36
_RANK_VARIABLES = ("RANK", *TASK_VARIABLES, PALS_RANK, "PMIX_RANK")


class LoadRun(NamedTuple):
    """What became of a server's load."""

    ready: str = ""  # what the server did to show it; empty if the load was never started
    began_ns: int = 0  # on CLOCK_REALTIME
    ended_ns: int = 0
    boot_ns: int = 0  # when CLOCK_BOOTTIME was 0
    code: int = 0
    output: str = ""
    ended_program: bool = False  # otherwise the run ended first, so `code` says nothing
    program_output: str = ""  # its last before that
    ports: "Sequence[int]" = ()  # that the program listened on
    awaited_ports: "Sequence[int]" = ()  # that the two commands name


class Finished(NamedTuple):
    code: int
    output: str  # both streams; a long one without its middle
    timed_out: bool = False
    stopped: bool = False  # ended from outside before its deadline, so its code says nothing
    ranks: "Sequence[Sequence[int]]" = ()  # process id and rank, where the program started several ranks
    lost: str = ""  # how the launcher failed, if that is what stopped it
    sign: str = ""  # the line of output for which it was ended as dead, so its code says nothing
    load: "LoadRun | None" = None


class Sign(NamedTuple):
    """A line of output after which a run is taken for dead. It is data, so that it can travel to a launcher's side."""

    pattern: str  # searched for in each line
    wait_s: float  # the time in which the run may still end by itself
    revoked_by: str = ""  # a later line that shows life; "." is any


class SignWatch:
    def __init__(self, signs: "Sequence[Sign]") -> None:
        self._signs, self._unfinished = signs, b""
        self._seen: dict[Sign, tuple[float, str]] = {}  # when its wait is over, and its line

    def add(self, chunk: bytes) -> None:
        if not chunk or not self._signs:
            return
        data = self._unfinished + chunk
        self._unfinished, text = data.rpartition(b"\n")[2][-SIGN_LINE_BYTES:], data.decode(errors="replace")
        for sign in self._signs:
            if sign not in self._seen and not re.search(sign.pattern, text, re.M):
                continue
            for line in text.split("\n"):
                if re.search(sign.pattern, line):
                    due, _ = self._seen.get(sign, (time.monotonic() + sign.wait_s, ""))
                    self._seen[sign] = due, line.strip()[-SIGN_LINE_BYTES:]
                elif sign.revoked_by and re.search(sign.revoked_by, line):
                    self._seen.pop(sign, None)

    def overdue(self) -> str:
        return next((line for due, line in self._seen.values() if due <= time.monotonic()), "")


class Output:
    def __init__(self) -> None:
        self.head, self.tail, self.dropped = bytearray(), bytearray(), 0

    def add(self, chunk: bytes) -> None:
        room = LOG_END_BYTES - len(self.head)
        self.head += chunk[:room]
        self.tail += chunk[room:]
        excess = len(self.tail) - LOG_END_BYTES
        if excess > 0:
            del self.tail[:excess]
            self.dropped += excess

    def read_from(self, pipe: int, wait_s: float) -> bytes:
        if not select.select([pipe], [], [], wait_s)[0]:
            return b""
        chunk = os.read(pipe, 1 << 20)
        self.add(chunk)
        if not chunk:
            time.sleep(wait_s / 10)
        return chunk

    def text(self) -> str:
        gap = f"\n[{self.dropped} bytes left out]\n".encode() if self.dropped else b""
        return (self.head + gap + self.tail).decode(errors="replace")


def _by_version(folder: str) -> "list[int]":
    return [int(number) for number in re.findall(r"\d+", folder)]


def find(program: str, path: str, patterns: "Sequence[str]") -> "str | None":
    """Looks on `path`, then in the folders that the glob patterns match, the highest version first."""
    folders = [folder for pattern in patterns for folder in sorted(sorted(glob(pattern)), key=_by_version)[::-1]]
    return shutil.which(program, path=os.pathsep.join([path, *folders]))


def about(pid: "int | str", name: str) -> bytes:
    try:
        with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
            return file.read()
    except OSError:
        return b""


def adopt_orphans() -> None:
    """Keeps daemonised descendants under this process, where they are looked for."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def living_descendants(root: int) -> "list[int]":
    children: dict[int, list[int]] = {}
    for name in filter(str.isdecimal, os.listdir("/proc") if os.path.isdir("/proc") else ()):
        fields = about(name, "stat").rpartition(b")")[2].split(None, 2)
        if fields and fields[0] != b"Z":
            children.setdefault(int(fields[1]), []).append(int(name))
    found = children.pop(root, [])
    for pid in found:
        found += children.pop(pid, [])
    return found


class RankWatch:
    """Profilers name processes by id. torchrun and mpirun tell each its rank in its environment."""

    def __init__(self) -> None:
        self._seen: dict[str, dict[int, int]] = {name: {} for name in _RANK_VARIABLES}
        self.saw_own_work = False  # at the last look

    def look(self, root: int) -> None:
        self.saw_own_work = False
        for pid in living_descendants(root):
            for entry in about(pid, "environ").decode(errors="replace").split("\0"):
                name, _, value = entry.partition("=")
                self.saw_own_work |= name == OWN_WORK
                if name in self._seen and value.isdecimal():
                    self._seen[name][pid] = int(value)

    def ranks(self) -> "list[tuple[int, int]]":
        """A variable that is the same in every process was only inherited."""
        telling = max(self._seen.values(), key=lambda ranks: len(set(ranks.values())))
        return sorted(telling.items()) if len(set(telling.values())) > 1 else []


def _runs(pid: int) -> bool:
    fields = about(pid, "stat").rpartition(b")")[2].split()
    return bool(fields) and (fields[0] != b"Z" or int(fields[17]) > 1)  # a thread may outlive the main one


def _signal(pids: "Sequence[int]", number: int) -> None:
    for pid in filter(_runs, pids):
        with contextlib.suppress(OSError):
            os.kill(pid, number)


def _let_write(
    child: "subprocess.Popen[bytes]", output: Output, write_s: float, should_stop: "Callable[[], bool]", spared: str
) -> None:
    """Reads on meanwhile, because a full pipe would hold up the writer."""
    assert child.stdout
    tree, began = [child.pid, *living_descendants(child.pid)], time.monotonic()
    asked = [pid for pid in tree if not (spared and re.search(spared.encode(), about(pid, "cmdline")))]
    _signal(asked, signal.SIGTERM)
    while (child.poll() is None or any(map(_runs, tree))) and time.monotonic() < began + write_s and not should_stop():
        output.read_from(child.stdout.fileno(), 0.05)
        if spared and time.monotonic() > began + ENDING_S:
            _signal(asked, signal.SIGKILL)
    _signal(tree, signal.SIGKILL)  # `end` may no longer find those whose parent has gone


def supervise(
    child: "subprocess.Popen[bytes]",
    timeout_s: float,
    end: "Callable[[subprocess.Popen[bytes]], None]",
    should_stop: "Callable[[], bool]" = lambda: False,
    signs: "Sequence[Sign]" = (),
    write_s: float = 0.0,
    abandoned: "Callable[[], bool]" = lambda: False,
    spared: str = "",
    hear: "Callable[[bytes], None]" = lambda chunk: None,
) -> Finished:
    """Follows a child whose output is piped. `end` ends it and whatever it has left behind.

    At its deadline, or when it should stop, it gets SIGTERM and then `write_s` to write its results, unless these
    are `abandoned`. A profiler whose command line matches `spared` gets no signal, and writes once its program ends.
    """
    assert child.stdout
    output, watch, sign_watch, stopped, sign = Output(), RankWatch(), SignWatch(signs), False, ""
    deadline, next_look = time.monotonic() + timeout_s, time.monotonic() + WATCH_EVERY_S
    latest, last_look = deadline + MAX_OWN_WORK_S, time.monotonic()
    with child.stdout as pipe:
        try:
            # The pipe may outlast the child, held by a process that it left behind.
            while child.poll() is None and time.monotonic() < deadline and not stopped and not sign:
                chunk = output.read_from(pipe.fileno(), 0.05)
                sign_watch.add(chunk)
                hear(chunk)
                sign = sign_watch.overdue() if child.poll() is None else ""
                if time.monotonic() > next_look:
                    used_s = time.process_time()
                    watch.look(child.pid)
                    before, last_look = last_look, time.monotonic()
                    deadline = min(deadline + watch.saw_own_work * (last_look - before), latest)
                    stopped = should_stop()
                    next_look = time.monotonic() + max(WATCH_EVERY_S, (time.process_time() - used_s) / WATCH_SHARE)
            timed_out = child.poll() is None and not stopped and not sign
            if (timed_out or stopped) and write_s:
                _let_write(child, output, write_s, lambda: should_stop() and abandoned(), spared)
        finally:
            end(child)
        output.read_from(pipe.fileno(), 0)
    return Finished(child.returncode, output.text(), timed_out, stopped, watch.ranks(), sign=sign)


def own_task(env: "Mapping[str, str]") -> "tuple[int, int]":
    """This process's rank among those that a launcher started, and their number."""
    for rank, size in TASK_VARIABLES.items():
        if env.get(rank, "").isdecimal() and env.get(size, "").isdecimal():
            return int(env[rank]), int(env[size])
    return 0, 1

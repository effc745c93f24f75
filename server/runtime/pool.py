"""Worker processes, kept between calls so that a later question finds its profile already read."""

import atexit
import os
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Pipe

from stallwise.profiles.store import Store
from stallwise.schemas.errors import StallwiseError
from stallwise.schemas.reply import Reply
from stallwise.server.runtime import causes
from stallwise.server.runtime.task import Task

MAX_IDLE_WORKERS = 4
MAX_IDLE_BYTES = 4 << 30  # of all idle workers together
# ncu_report never frees some of a report's memory, 13 MB for a small one. A worker that keeps growing is replaced.
MAX_GROWTHS = 16
GROWTH_BYTES = 8 << 20
SILENCE_MARGIN_S = 40.0  # a worker that says nothing for this much longer than timeout_s hangs
STOP_TIMEOUT_S = 15.0
_POLL_S = 0.05
_REMEMBERED_SUBJECTS = 8


@dataclass
class Done:
    """A worker's last message about a task. Those before it are progress, as text, or the results so far."""

    outcome: Reply | StallwiseError
    resident_bytes: int
    interpreter_bytes: int = 0  # of the user's interpreters that it keeps warm


class Worker:
    """A worker under its supervisor. Only `terminate` and `wait` may be called by a thread that does not hold it."""

    def __init__(self) -> None:
        self._channel, theirs = Pipe()
        with theirs:
            self._supervisor = subprocess.Popen(
                [sys.executable, "-P", "-m", "stallwise.server.runtime.supervisor", str(theirs.fileno())],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,  # native libraries print
                bufsize=0,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self.recent: deque[str] = deque(maxlen=_REMEMBERED_SUBJECTS)  # what it is likely to have cached
        self.affinities: set[tuple[object, ...]] = set()  # of the calls that it may hold an interpreter for
        self.resident_bytes = self.growths = self._grown_to = 0
        self._lacked_memory = False

    @property
    def spent(self) -> bool:
        return self._lacked_memory or self.growths >= MAX_GROWTHS

    @property
    def lost(self) -> bool:
        """An idle worker says nothing, so anything to read is the end of its channel."""
        return self._supervisor.poll() is not None or self._channel.poll()

    def is_warm_for(self, task: Task) -> bool:
        return task.affinity in self.affinities or any(name in self.recent for name in task.arguments.profiles)

    def _receive(self, task: Task, checkpoint: Callable[[], None]) -> str | Reply | Done:
        silence_s = task.arguments.deadline_s + SILENCE_MARGIN_S
        deadline = time.monotonic() + silence_s
        while time.monotonic() < deadline:
            checkpoint()
            if self._channel.poll(_POLL_S):
                message: str | Reply | Done = self._channel.recv()
                return message
        raise causes.of_silence(task, silence_s)

    def perform(
        self, task: Task, progress: Callable[[str], None], checkpoint: Callable[[], None]
    ) -> Reply | StallwiseError:
        """Raises only when the worker is of no further use."""
        oom_kills = causes.oom_kills()
        try:
            self._channel.send(task)
            while not isinstance(message := self._receive(task, checkpoint), Done):
                if isinstance(message, str):
                    progress(message)
                else:
                    task.so_far = message
        except (EOFError, OSError):
            self.terminate()
            raise causes.of_exit(self.wait(), task, causes.oom_kills() > oom_kills) from None
        self._note(task, message)
        return message.outcome

    def _note(self, task: Task, done: Done) -> None:
        self.resident_bytes = done.resident_bytes + done.interpreter_bytes
        self._lacked_memory = isinstance(done.outcome, causes.NoMemoryError)
        if not done.interpreter_bytes:
            self.affinities.clear()
        elif task.affinity:
            self.affinities.add(task.affinity)
        if done.resident_bytes > self._grown_to + GROWTH_BYTES:
            self.growths += 1
            self._grown_to = done.resident_bytes
        if isinstance(done.outcome, Reply):
            for name in filter(None, (*task.arguments.profiles, done.outcome.profile_id)):
                if name in self.recent:
                    self.recent.remove(name)
                self.recent.append(name)

    def terminate(self) -> None:
        """Has the supervisor end the worker, with all that it started."""
        assert self._supervisor.stdin
        self._supervisor.stdin.close()

    def wait(self) -> int:
        with suppress(subprocess.TimeoutExpired):
            return self._supervisor.wait(STOP_TIMEOUT_S)
        self._supervisor.kill()  # it waits for a process that is stuck in the GPU's driver
        return self._supervisor.wait()

    def detach(self) -> None:
        self.terminate()
        self._channel.close()

    def close(self) -> None:
        self.terminate()
        self.wait()
        self._channel.close()


class Pool:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._cleaning = threading.Lock()
        self._idle: list[Worker] = []  # the one that was used last comes last
        self._busy: dict[Worker, Task] = {}
        atexit.register(self.stop)
        os.register_at_fork(after_in_child=self._start_afresh)

    def _start_afresh(self) -> None:
        """A forked program must neither talk to its parent's workers nor keep them alive."""
        for worker in (*self._idle, *self._busy):
            worker.detach()
        self._lock, self._idle, self._busy = threading.Lock(), [], {}
        self._cleaning = threading.Lock()

    def _take(self, task: Task) -> Worker:
        with self._lock:
            for lost in [worker for worker in self._idle if worker.lost]:
                self._idle.remove(lost)
                lost.close()
            warm = [worker for worker in self._idle if worker.is_warm_for(task)]
            plain = [worker for worker in self._idle if not worker.affinities]
            worker = (warm[::-1] or plain or self._idle or [Worker()])[0]
            if worker in self._idle:
                self._idle.remove(worker)
            self._busy[worker] = task
        return worker

    def _give_back(self, worker: Worker) -> None:
        surplus: list[Worker] = []
        with self._lock:
            self._busy.pop(worker, None)
            (surplus if worker.spent else self._idle).append(worker)
            while (
                len(self._idle) > MAX_IDLE_WORKERS or sum(each.resident_bytes for each in self._idle) > MAX_IDLE_BYTES
            ):
                surplus.append(self._idle.pop(0))
        for each in surplus:
            each.close()

    def _clean_up(self, store: Store) -> None:
        """One thread at a time: `stop` must not pass over a draft that another is removing, and then exit."""
        with self._cleaning:
            store.clean_up()

    def _discard(self, worker: Worker, store: Store) -> None:
        worker.close()
        self._clean_up(store)
        with self._lock:
            self._busy.pop(worker, None)

    def run(self, task: Task, progress: Callable[[str], None], checkpoint: Callable[[], None] = lambda: None) -> Reply:
        """Blocks until the task is done. `checkpoint` is called often, and raises to cancel it."""
        worker = self._take(task)
        try:
            outcome = worker.perform(task, progress, checkpoint)
        except BaseException as error:
            self._discard(worker, task.store)
            if isinstance(error, StallwiseError) and (kept := task.kept_profile):
                raise StallwiseError(f"{error} What had been recorded is kept as profile {kept}.") from None
            raise
        self._give_back(worker)
        if isinstance(outcome, StallwiseError):
            raise outcome
        return outcome

    def stop(self) -> None:
        with self._lock:
            idle, busy, self._idle = self._idle, dict(self._busy), []
        for worker in (*idle, *busy):
            worker.terminate()
        for worker in idle:
            worker.close()
        for worker in busy:
            worker.wait()
        for store in {task.store for task in busy.values()}:
            self._clean_up(store)

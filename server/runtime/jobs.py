"""Every call is a job. One that takes long hands out its id, and goes on."""

import math
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

import anyio
from anyio.abc import TaskGroup
from anyio.from_thread import check_cancelled
from anyio.to_thread import run_sync

from stallwise.profiles.store import PROFILE_ID, Store
from stallwise.schemas.errors import InputError, StallwiseError
from stallwise.schemas.jobs import JobReply
from stallwise.schemas.reply import Reply
from stallwise.server.runtime import causes
from stallwise.server.runtime.job_records import (
    MAX_JOB_RECORDS,
    Record,
    announce,
    cancelled,
    keep,
    recall,
    still_running,
)
from stallwise.server.runtime.pool import MAX_IDLE_WORKERS, Pool
from stallwise.server.runtime.task import Task

PROGRESS_EVERY_S = 1.0
MAX_JOBS = 256
PARALLEL_CAPTURES = 16  # each waits for its own GPU or scheduler
PARALLEL_QUESTIONS = 12
SLOW_QUESTION_S = 5.0

Progress = Callable[[float, str], Awaitable[None]]


async def _no_progress(seconds: float, message: str) -> None:
    pass


@dataclass(eq=False)
class Job:
    task: Task
    id: str = field(default_factory=lambda: f"j-{secrets.token_hex(6)}")
    started: float = field(default_factory=time.monotonic)
    message: str = "Waiting for earlier calls"
    outcome: Reply | StallwiseError | None = None  # None once it has ended means cancelled
    scope: anyio.CancelScope = field(default_factory=anyio.CancelScope)
    ended: anyio.Event = field(default_factory=anyio.Event)
    while_running: ExitStack = field(default_factory=ExitStack)

    @property
    def elapsed_s(self) -> float:
        return time.monotonic() - self.started

    def report(self, message: str) -> None:
        self.message = message

    def still_running(self) -> dict[str, object]:
        summary = f"{self.task.tool} is still running after {self.elapsed_s:.0f} s: {self.message}."
        return still_running(self.id, summary)

    def as_reply(self) -> JobReply:
        if isinstance(self.outcome, StallwiseError):
            raise StallwiseError(str(self.outcome))
        if done := self.outcome:
            return JobReply(
                summary=f"{self.task.tool} is done; its reply is under `result`.",
                job_id=self.id,
                profile_id=done.profile_id if PROFILE_ID.fullmatch(done.profile_id or "") else None,
                result=done.model_dump(mode="json"),
                image_png=done.image_png,
            )
        if self.ended.is_set() and (so_far := self.task.so_far):
            summary = f"{self.task.tool} was cancelled; its results until then are under `result`."
            result = {**so_far.model_dump(mode="json"), "status": "cancelled"}
            return JobReply(summary=summary, status="cancelled", job_id=self.id, result=result)
        if self.ended.is_set():
            return cancelled(self.id, f"{self.task.tool} was cancelled.", self.task.kept_profile)
        return JobReply.model_validate({**self.still_running(), "progress": self.message, "elapsed_s": self.elapsed_s})

    def as_record(self) -> Record:
        if isinstance(self.outcome, StallwiseError):
            return Record(tool=self.task.tool, error=str(self.outcome))
        reply = self.as_reply()
        return Record(tool=self.task.tool, reply=reply, image_png=reply.image_png)

    async def wait(self, reply_within_s: float, progress: Progress) -> None:
        with anyio.move_on_after(reply_within_s):
            while not self.ended.is_set():
                with anyio.move_on_after(PROGRESS_EVERY_S):
                    await self.ended.wait()
                if not self.ended.is_set():
                    await progress(self.elapsed_s, self.message)


class _Scheduler:
    """Decides when a job gets a worker."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._captures = anyio.Semaphore(PARALLEL_CAPTURES)
        self._questions = anyio.Semaphore(PARALLEL_QUESTIONS)
        self._quick = anyio.Semaphore(MAX_IDLE_WORKERS)
        self._turns: WeakValueDictionary[tuple[str, ...], anyio.Lock] = WeakValueDictionary()
        self._threads = anyio.CapacityLimiter(PARALLEL_CAPTURES + PARALLEL_QUESTIONS)

    async def _in_worker(self, job: Job) -> None:
        job.report("Working")
        try:
            job.outcome = await run_sync(self._pool.run, job.task, job.report, check_cancelled, limiter=self._threads)
        except Exception as error:  # anything that left here would end every other job
            job.outcome = error if isinstance(error, StallwiseError) else causes.of_own_exception(error, job.task)

    async def _leave_quick_lane(self) -> None:
        try:
            await anyio.sleep(SLOW_QUESTION_S)
        finally:
            self._quick.release()

    async def perform(self, job: Job) -> None:
        """Questions about one profile take turns, so that it is read once. A slow one makes way for others."""
        if job.task.arguments.starts_program:
            async with self._captures:
                return await self._in_worker(job)
        turn = self._turns.setdefault(job.task.arguments.profiles or (job.id,), anyio.Lock())
        async with turn, self._questions, anyio.create_task_group() as timer:
            await self._quick.acquire()
            timer.start_soon(self._leave_quick_lane)
            await self._in_worker(job)
            timer.cancel_scope.cancel()


class Jobs:
    def __init__(self, group: TaskGroup, pool: Pool, store: Store, reply_within_s: float) -> None:
        self._group = group
        self._store = store
        self._reply_within_s = reply_within_s
        self._scheduler = _Scheduler(pool)
        self._running: set[Job] = set()
        self._handed_out: dict[str, Job] = {}  # also those that have ended, where the store cannot be written

    async def _run(self, job: Job) -> None:
        try:
            with job.scope:
                await self._scheduler.perform(job)
        finally:
            job.ended.set()
            self._running.remove(job)
            with job.while_running:
                # One that ends with this server keeps its first record, which tells a later server so.
                has_outcome = job.outcome is not None or job.scope.cancel_called
                if job.id in self._handed_out and has_outcome and keep(self._store, job.id, job.as_record()):
                    del self._handed_out[job.id]

    def _hand_out(self, job: Job) -> None:
        self._handed_out[job.id] = job
        record = Record(tool=job.task.tool, capture_id=job.task.store.capture_id)
        announce(self._store, job.id, record, job.while_running)
        if len(self._handed_out) > MAX_JOB_RECORDS:
            del self._handed_out[next(each.id for each in self._handed_out.values() if each.ended.is_set())]

    async def call(self, task: Task, reply_type: type[Reply], progress: Progress = _no_progress) -> Reply:
        if len(self._running) >= MAX_JOBS:
            raise InputError(f"{MAX_JOBS} calls are already running. Wait for some, or cancel them with wait_for_job.")
        job = Job(task)
        self._running.add(job)
        self._group.start_soon(self._run, job)
        try:
            await job.wait(self._reply_within_s, progress)
        except BaseException:
            job.scope.cancel()  # nobody has its id
            raise
        if not job.ended.is_set():
            self._hand_out(job)
            return reply_type.model_validate(job.still_running())
        if isinstance(job.outcome, Reply):
            return job.outcome
        raise job.outcome or StallwiseError("The server is shutting down. Call again once it has restarted.")

    async def _wait_for_other_server(self, job_id: str, cancel: bool) -> JobReply:
        reply = recall(self._store, job_id, cancel)
        with anyio.move_on_after(self._reply_within_s):
            while reply.status == "running":
                await anyio.sleep(PROGRESS_EVERY_S)
                reply = recall(self._store, job_id)
        return reply

    async def wait_for(self, job_id: str, cancel: bool, progress: Progress = _no_progress) -> JobReply:
        if not (job := self._handed_out.get(job_id)):
            return await self._wait_for_other_server(job_id, cancel)
        if cancel:
            job.scope.cancel()
        await job.wait(math.inf if cancel else self._reply_within_s, progress)
        return job.as_reply()


@asynccontextmanager
async def open_jobs(pool: Pool, store: Store, reply_within_s: float) -> AsyncIterator[Jobs]:
    """Leaving this ends every job, and every process that one started."""
    async with anyio.create_task_group() as group:
        group.start_soon(run_sync, store.clean_up)
        try:
            yield Jobs(group, pool, store, reply_within_s)
        finally:
            group.cancel_scope.cancel()

"""What is kept on disk of a job whose id was handed out, so that another server, or a later one, can answer for it."""

import re
from contextlib import ExitStack, suppress
from pathlib import Path

from pydantic import BaseModel, ConfigDict, ValidationError

from stallwise.hosts.disk import locked, newest_first, write_atomically
from stallwise.profiles.store import Store
from stallwise.schemas.errors import InputError, StallwiseError
from stallwise.schemas.jobs import JobReply
from stallwise.schemas.reply import Next

MAX_JOB_RECORDS = 1000
_ENDED_WITH_SERVER = (
    "was cancelled because its server ended before it was done, so make the call again. If this recurs, your client "
    "starts a new server for each call: have it keep one session open, or start the server with "
    "`--reply-within 3600`, so that it replies only when the work is done."
)
_JOB_ID = re.compile(r"j-[0-9a-f]{12}")


class Record(BaseModel):
    """With neither a reply nor an error, the job has not ended."""

    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64", defer_build=True)

    tool: str
    capture_id: str | None = None  # the profile that it is recording
    reply: JobReply | None = None
    image_png: bytes | None = None
    error: str | None = None


def still_running(job_id: str, summary: str) -> dict[str, object]:
    """The fields of any tool's reply while its job goes on."""
    wait = Next(why="Get the result", tool="wait_for_job", arguments={"job_id": job_id})
    return {"summary": summary, "status": "running", "job_id": job_id, "next": [wait]}


def cancelled(job_id: str, summary: str, kept: str | None) -> JobReply:
    if kept is None:
        return JobReply(summary=summary, status="cancelled", job_id=job_id)
    return JobReply(
        summary=f"{summary} What had been recorded is kept as profile {kept}.",
        status="cancelled",
        job_id=job_id,
        profile_id=kept,
        next=[Next(why="See what was recorded", tool="list_kernels", arguments={"profile": kept})],
    )


def _path(store: Store, job_id: str) -> Path:
    return store.home / "jobs" / f"{job_id}.json"


def _lock_path(store: Store, job_id: str) -> Path:
    return _path(store, job_id).with_suffix(".lock")


def _is_running(store: Store, job_id: str) -> bool:
    """Its server holds the lock, and loses it by ending in any way."""
    try:
        with locked(_lock_path(store, job_id)):
            return False
    except OSError as error:
        return isinstance(error, TimeoutError)


def keep(store: Store, job_id: str, record: Record) -> bool:
    """False where the store cannot be written."""
    try:
        folder = store.subfolder("jobs")
        write_atomically(_path(store, job_id), record.model_dump_json().encode())
        for path in newest_first(folder.glob("j-*.json"))[MAX_JOB_RECORDS:]:
            if not _is_running(store, path.stem):
                path.unlink(missing_ok=True)
                _lock_path(store, path.stem).unlink(missing_ok=True)
    except (OSError, InputError):
        return False
    return True


def announce(store: Store, job_id: str, record: Record, while_running: ExitStack) -> None:
    with suppress(OSError, InputError):
        store.subfolder("jobs")
        while_running.enter_context(locked(_lock_path(store, job_id)))
        keep(store, job_id, record)


def _read(store: Store, job_id: str) -> Record:
    if _JOB_ID.fullmatch(job_id):
        with suppress(OSError, ValidationError):
            return Record.model_validate_json(_path(store, job_id).read_bytes())
    raise InputError(
        f"There is no job {job_id[:80]!r}; only the last {MAX_JOB_RECORDS:,} are kept. "
        "Use the job_id of a reply whose status is 'running', or make the first call again."
    )


def recall(store: Store, job_id: str, cancel: bool = False) -> JobReply:
    """Answers for a job that this process does not run."""
    record = _read(store, job_id)
    if record.reply is None and record.error is None:
        if _is_running(store, job_id):
            if cancel:
                raise InputError(f"Job {job_id} runs under another server. Cancel it through that one.")
            return JobReply.model_validate(still_running(job_id, f"{record.tool} is running under another server."))
        record = _read(store, job_id)  # it may have ended just now
    if record.error is not None:
        raise StallwiseError(record.error)
    if record.reply is None:
        store.clean_up()
        kept = record.capture_id if record.capture_id and store.holds(record.capture_id) else None
        return cancelled(job_id, f"{record.tool} {_ENDED_WITH_SERVER}", kept)
    return record.reply.model_copy(update={"image_png": record.image_png})

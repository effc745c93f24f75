"""Why a call failed, where no tool said so itself. A capture is blamed only if nothing else explains the failure."""

import errno
import logging
import re
import resource
import signal
import traceback
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from stallwise.schemas.errors import DamagedError, InputError, StallwiseError
from stallwise.schemas.plain_text import harmless
from stallwise.server.runtime.task import Task

NEAR_LIMIT_BYTES = 128 << 20  # a refused request leaves no trace in the peak, and a native library asks for this much
_LIMITS = {"ulimit -v": resource.RLIMIT_AS, "ulimit -d": resource.RLIMIT_DATA}
_NO_MEMORY = re.compile(
    "failed to map segment|cannot map zero-fill|bad_alloc|(cannot allocate|out of|not enough) memory", re.IGNORECASE
)
_NO_THREAD = re.compile("can't start new thread|failed to launch worker thread", re.IGNORECASE)
_OWN_FAULTS = {signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGILL, signal.SIGFPE, signal.SIGTRAP}


class NoMemoryError(InputError):
    """The process is unfit for another call: libraries may be half loaded, and native code keeps what it took."""


def _figure(file: str, name: str) -> int:
    """0 where the system does not tell."""
    with suppress(OSError):
        if found := re.search(rb"^%b\s+(\d+)" % name.encode(), Path(file).read_bytes(), re.MULTILINE):
            return int(found[1])
    return 0


def oom_kills() -> int:
    """How many processes the kernel has killed for memory since it started."""
    return _figure("/proc/vmstat", "oom_kill")


def _memory_limit() -> tuple[int, str] | None:
    """The lowest in bytes, and what sets it. A worker inherits the server's."""
    limits = [(resource.getrlimit(kind)[0], name) for name, kind in _LIMITS.items()]
    return min((limit for limit in limits if limit[0] != resource.RLIM_INFINITY), default=None)


def _limit_advice() -> str | None:
    if not (limit := _memory_limit()):
        return None
    return f"`{limit[1]}` limits its memory to {limit[0] >> 20:,} MiB. Raise that limit where stallwise is started."


def _is_near_limit() -> bool:
    limit = _memory_limit()
    return limit is not None and limit[0] - (_figure("/proc/self/status", "VmPeak:") << 10) < NEAR_LIMIT_BYTES


def _doing(task: Task) -> str:
    return f"while {task.tool} ran the program" if task.arguments.starts_program else f"on {task.subject}"


def _remedy(task: Task) -> str:
    """For a failure that nothing explains."""
    if advice := _limit_advice():
        return f"It may have run out of memory: {advice}"
    if task.arguments.profiles:
        return "The capture may be damaged: record it again, and report a bug if this stays."
    return "Call again, and report a bug if this stays."


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__context__


def _lacked_memory(error: BaseException) -> bool:
    if isinstance(error, StallwiseError):  # it may quote the program, whose memory is not ours
        return False
    if isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM:
        return True
    return bool(_NO_MEMORY.search(str(error)) or (_memory_limit() and _NO_THREAD.search(str(error))))


def _of_system(error: OSError, task: Task) -> InputError:
    where, remedy = task.subject, "Check the path and its permissions."
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        where = f"Writing to {task.store.home}" if task.arguments.starts_program else where
        remedy = "Free some space, as with `stallwise profiles --prune --keep 10`; stored profiles are unharmed."
    elif error.errno in (errno.EMFILE, errno.EAGAIN):
        remedy = "Raise the limit on open files or processes (`ulimit -n`, `ulimit -u`) where stallwise is started."
    return InputError(f"{error.filename or where}: {error.strerror or error}. {remedy}")


def of_exception(error: Exception, task: Task) -> StallwiseError:
    """In the worker. A reader calls its file damaged whatever its parser raised, so that claim is checked."""
    if isinstance(error, StallwiseError) and not isinstance(error, DamagedError):
        return error
    if any(map(_lacked_memory, _chain(error))):
        remedy = _limit_advice() or "Capture fewer launches, or use a machine with more memory."
        return NoMemoryError(f"stallwise ran out of memory {_doing(task)}. {remedy}")
    if _is_near_limit():
        return NoMemoryError(f"stallwise failed {_doing(task)}, almost out of memory. {_limit_advice()}")
    if isinstance(error, StallwiseError):
        return error
    if isinstance(error, OSError):
        return _of_system(error, task)
    logging.error("%s failed\n%s", task.tool, harmless("".join(traceback.format_exception(error))))
    what = f"{type(error).__name__}: {str(error)[:200]}"
    if isinstance(error, ImportError):
        return StallwiseError(f"A library that {task.tool} needs cannot be loaded ({what}). Install stallwise again.")
    return StallwiseError(f"{task.tool} met something unexpected in {task.subject} ({what}). {_remedy(task)}")


def of_own_exception(error: Exception, task: Task) -> StallwiseError:
    """In the server, which reads no capture."""
    return of_exception(error, task) if _lacked_memory(error) else StallwiseError(f"The job failed: {error!r}")


def of_silence(task: Task, seconds: float) -> StallwiseError:
    if task.arguments.starts_program:
        return StallwiseError(
            f"stallwise's worker process gave no sign for {seconds:g} s {_doing(task)}, and was stopped. "
            "If the run or its capture is very large, raise timeout_s; otherwise check that the GPU still responds."
        )
    return StallwiseError(
        f"Reading {task.subject} took over {seconds:g} s and was stopped. "
        f"If the capture is very large or the machine busy, raise timeout_s. {_remedy(task)}"
    )


def _of_signal(number: int, task: Task, killed_for_memory: bool) -> str:
    name = f"{signal.strsignal(number)}, signal {number}"
    if number in _OWN_FAULTS:
        return f"crashed ({name}) {_doing(task)}. {_remedy(task)}"
    killed = f"was killed ({name}) {_doing(task)}."
    if number == signal.SIGXCPU:
        return f"{killed} It used up its CPU time. Raise `ulimit -t` where stallwise is started."
    if number != signal.SIGKILL:
        return f"{killed} Another process sent that signal. Call again."
    if killed_for_memory:
        return (
            f"{killed} The kernel's out-of-memory killer struck during the call. "
            "Capture fewer launches, or give this machine, container or job more memory."
        )
    return (
        f"{killed} The signal came from outside: a user, a scheduler, or a limit on memory or CPU time. "
        "Call again; if it recurs, check those limits."
    )


def of_exit(code: int, task: Task, killed_for_memory: bool) -> StallwiseError:
    """In the server. `code` is the supervisor's: negative for its own signal, and as in a shell for the worker's."""
    if code < 0 or code - 128 in signal.valid_signals():
        return StallwiseError(f"stallwise's worker process {_of_signal(abs(code) % 128, task, killed_for_memory)}")
    ended = f"stallwise's worker process ended with code {code} {_doing(task)}."
    if _memory_limit():
        return StallwiseError(f"{ended} {_remedy(task)}")
    return StallwiseError(
        f"{ended} The server's standard error has the cause; if every call fails, install stallwise again."
    )

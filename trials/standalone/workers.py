"""A forked process whose methods the judge calls, with a deadline. Only JSON comes back from it."""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import json
import os
import re
import select
import signal
import time
import traceback
from collections.abc import Callable
from json import dumps, loads
from typing import Any

from stallwise.trials.standalone.arrays import OUT_OF_MEMORY
from stallwise.trials.standalone.load import EntryError, is_users

REASON_CHARS = 700
POLL_S = 0.25
_SET_PARENT_DEATH_SIGNAL = 1
_COMPILER_ERROR = re.compile(r"^.*(?:\(\d+\)|:\d+): (?:fatal |catastrophic )?error\b.*$", re.M)


class Failure(Exception):
    """The process raised, crashed or hung."""

    @property
    def is_out_of_memory(self) -> bool:
        return bool(OUT_OF_MEMORY.search(str(self)))


def _explain(error: BaseException) -> str:
    if isinstance(error, EntryError):
        return str(error)
    text = str(error).strip()
    if compiler := _COMPILER_ERROR.search(text):
        return f"{type(error).__name__}: {compiler[0].strip()}"[-REASON_CHARS:]
    if error.__cause__ and str(error.__cause__) not in text:
        text += f"\nfrom {type(error.__cause__).__name__}: {error.__cause__}"
    if len(text) > REASON_CHARS:
        text = f"{text[: REASON_CHARS // 2]} ... {text[-REASON_CHARS // 2 :]}"
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if is_users(frame.filename)]
    where = f" ({os.path.basename(frames[-1].filename)}:{frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}{where}: {text}"


def _serve(role: Any, requests: int, replies: int) -> None:
    with open(requests) as incoming, open(replies, "w") as outgoing:
        for line in incoming:
            method, arguments = loads(line)
            try:
                reply = dumps(getattr(role, method)(**arguments))
            except BaseException as error:
                traceback.print_exc()
                reply = dumps({"error": _explain(error)})
            print(reply, file=outgoing, flush=True)


class Worker:
    def __init__(self, make_role: Callable[[], Any], log: str, env: dict[str, str], timeout_s: float) -> None:
        self._log, self._timeout_s = log, timeout_s
        self.spent_s = self.last_s = 0.0
        self.pauses = False  # between calls, so that its threads take no core from the one being timed
        requests, self._requests = os.pipe()
        self._replies, replies = os.pipe()
        self._status: int | None = None
        self._closed = False
        self.is_idle = True
        self._pid = os.fork()
        if not self._pid:
            try:
                os.setpgid(0, 0)
                with contextlib.suppress(AttributeError):
                    ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
                os.close(self._requests)
                output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
                os.dup2(output, 1)
                os.dup2(output, 2)
                faulthandler.enable(2, all_threads=False)
                os.environ.update(env)
                _serve(make_role(), requests, replies)
            finally:
                os._exit(1)
        with contextlib.suppress(OSError):
            os.setpgid(self._pid, self._pid)
        os.close(requests)
        os.close(replies)

    def _signal(self, number: int) -> None:
        if not self._closed:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._pid, number)

    def send(self, method: str, **arguments: Any) -> None:
        message = json.dumps([method, arguments]).encode() + b"\n"
        if self.pauses:
            self._signal(signal.SIGCONT)
        self._sent, self.is_idle = time.monotonic(), False
        with contextlib.suppress(BrokenPipeError):  # `receive` says how it ended
            while message:
                message = message[os.write(self._requests, message) :]

    def _has_ended(self) -> bool:
        ended, status = os.waitpid(self._pid, os.WNOHANG)
        self._status = status if ended else None
        return bool(ended)

    def _log_text(self) -> str:
        with open(self._log, errors="replace") as log:
            log.seek(max(0, os.path.getsize(self._log) - (1 << 20)))
            return log.read()

    def _crash(self) -> Failure:
        self.close()
        code = os.waitstatus_to_exitcode(self._status or 0)
        how = f"crashed ({signal.strsignal(-code)})" if code < 0 else f"ended its process with code {code}"
        printed, _, stack = self._log_text().partition("Fatal Python error")
        frame = re.search(r'File "(?![^"]*(?:-packages|/lib/python))([^"]+)", line (\d+)', stack)
        where = f" at {os.path.basename(frame[1])}:{frame[2]}" if frame else ""
        return Failure(f"It {how}{where}. {printed.strip()[-REASON_CHARS // 2 :]}".strip())

    def receive(self) -> dict[str, Any]:
        started, line = time.monotonic(), bytearray()
        while not line.endswith(b"\n"):
            left_s = self._timeout_s - self.spent_s - (time.monotonic() - started)
            if select.select([self._replies], [], [], max(0, min(left_s, POLL_S)))[0]:
                chunk = os.read(self._replies, 1 << 20)
                if not chunk:
                    raise self._crash()
                line += chunk
            elif self._has_ended():  # while a child of its own holds the pipe open
                raise self._crash()
            elif left_s <= 0:
                self.close()
                raise Failure(f"It hung, or needs more than timeout_s ({self._timeout_s:g} s), and was stopped.")
        self.last_s, self.is_idle = time.monotonic() - self._sent, True
        self.spent_s += time.monotonic() - started
        if self.pauses:
            self._signal(signal.SIGSTOP)
        try:
            reply = dict(json.loads(line))
        except (ValueError, TypeError):
            raise Failure("It wrote to a file descriptor that it did not open.") from None
        if "error" in reply:
            compiler = "Error building" in reply["error"] and _COMPILER_ERROR.search(self._log_text())
            raise Failure(compiler[0].strip()[-REASON_CHARS:] if compiler else reply["error"])
        return reply

    def call(self, method: str, **arguments: Any) -> dict[str, Any]:
        self.send(method, **arguments)
        return self.receive()

    def kill(self) -> None:
        self._signal(signal.SIGKILL)

    def close(self) -> None:
        if self._closed:
            return
        self.kill()
        self._closed = True
        if self._status is None:
            self._status = os.waitpid(self._pid, 0)[1]
        os.close(self._requests)
        os.close(self._replies)

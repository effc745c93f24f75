"""One run of a command: its elapsed time, what it printed or wrote, and perhaps its timeline."""

import json
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

from stallwise.backends.failures import TAIL_LINES, quote
from stallwise.backends.interfaces import Collector
from stallwise.hosts.local import Host, at_fault
from stallwise.hosts.standalone.supervise import Finished
from stallwise.schemas.capture import CaptureRequest
from stallwise.schemas.errors import CaptureError, InputError
from stallwise.trials.commands.recovery import Recovery

STDOUT = "stdout"


class CommandFailed(CaptureError):
    """It did not start, exited with another code than 0, or passed its deadline."""


@dataclass
class Run:
    """Its files last until the next run."""

    elapsed_us: float
    cpu_us: float  # of all its threads and processes
    output: Path | None  # None if none was asked for, or the command wrote none
    timeline: Path | None = None


class Runner:
    """`folder` is a draft in the store, which a launcher's remote side sees too. The runner empties it."""

    def __init__(self, host: Host, folder: Path, output: str | None, recovery: Recovery, note: Path | None) -> None:
        """`note` is for an `output` that is a file."""
        self.host, self._folder, self._output, self._recovery, self._note = host, folder, output, recovery, note
        self._scratch = folder / "run"

    def _prepare(self, argv: list[str]) -> list[str]:
        for path in self._folder.iterdir():
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        self._scratch.mkdir()
        request: dict[str, object] = {
            "argv": argv,
            "file": self._note and self._output,
            "note": str(self._note),
            "remote": self.host.local is not self.host,
            "run": secrets.token_hex(16),
            "tasks": self.host.tasks,
        }
        return self._recovery.script_call(self.host, self._scratch, request)

    def _printed(self, task: int) -> bytes:
        with suppress(FileNotFoundError):
            return (self._scratch / f"stdout-{task}").read_bytes()
        return b""

    def _failure(self, argv: list[str], task: int, finished: Finished) -> CommandFailed:
        path = self._scratch / f"result-{task}"
        result = json.loads(path.read_text()) if path.exists() and not finished.timed_out else {"code": finished.code}
        if finished.timed_out and (self._scratch / "waited").exists():
            result["refused"] = "was in use by another benchmark until `timeout_s` was up. Call again when it is over."
        if "refused" in result:
            raise InputError(f"output {quote(self._output or '')!r} {result['refused']}")
        if "not_started" in result:
            return CommandFailed(f"Cannot start {quote(argv[0])!r}: {result['not_started']}. Check its path and mode.")
        how = f"was ended by signal {-result['code']}" if result["code"] < 0 else f"exited with code {result['code']}"
        if finished.timed_out:
            how = f"had not ended after {self.host.timeout_s:g} s (timeout_s)"
        lines = [*self._printed(task).decode(errors="replace").strip().splitlines(), *finished.output.splitlines()]
        tail = "\n".join(map(quote, lines[-TAIL_LINES:]))
        return CommandFailed(f"It {how}. " + (f"Its last output:\n{tail}" if tail else "It printed nothing."))

    def _finished(self, timeline: Path | None = None) -> Run:
        paths = [self._scratch / f"result-{task}" for task in range(self.host.tasks)]
        results = [json.loads(path.read_text()) for path in paths if path.exists()]
        if len(results) < len(paths) or any(result["code"] for result in results):
            raise CommandFailed("It did not run to its end.")
        output = self._scratch / "file"
        if self._output == STDOUT:
            output.write_bytes(b"\n".join(map(self._printed, range(self.host.tasks))))
        elapsed_us, cpu_us = (1e6 * max(each[name] for each in results) for name in ("elapsed_s", "cpu_s"))
        return Run(elapsed_us, cpu_us, output if output.exists() else None, timeline)

    def run(self, argv: list[str]) -> Run:
        ended = self.host.run([self._prepare(argv)] * self.host.tasks, self._folder / "run.log")
        self._recovery.hear(self._scratch)
        try:
            task = at_fault(ended)
        except CaptureError as error:  # the launcher starts afresh for the next run
            raise CommandFailed(str(error)) from None
        if task is not None:
            raise self._failure(argv, task, ended[task])
        return self._finished()

    def record(self, argv: list[str], collector: Collector) -> Run:
        """Raises CaptureError where there is no timeline, whether or not the command is at fault."""
        request = CaptureRequest(command=self._prepare(argv), depth="timeline", timeline_only=True)
        try:
            collected = collector.survey(request, self.host, self._folder)
        finally:
            self._recovery.hear(self._scratch)
        return self._finished(self._folder / collected.parts[0])


@contextmanager
def runner_for(host: Host, folder: Path, output: str | None, recovery: Recovery) -> Iterator[Runner]:
    if "\0" in (output or ""):
        raise InputError("`output` holds a NUL character. Name a file, or 'stdout'.")
    with recovery.turn_at(host, output) if output and output != STDOUT else nullcontext() as note:
        yield Runner(host, folder, output, recovery, note)

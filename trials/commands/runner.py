"""One run of a command: its elapsed time, what it printed or wrote, and perhaps its timeline."""

import json
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from stallwise.backends.failures import TAIL_LINES, quote
from stallwise.backends.interfaces import Collector
from stallwise.hosts.local import Finished, Host, at_fault
from stallwise.hosts.shipping import ship_once
from stallwise.hosts.standalone.supervise import TASK_VARIABLES
from stallwise.schemas.capture import CaptureRequest
from stallwise.schemas.errors import CaptureError, InputError

STDOUT = "stdout"


class CommandFailed(CaptureError):
    """It did not start, exited with another code than 0, or passed its deadline."""


@dataclass
class Run:
    """Its files last until the next run."""

    elapsed_us: float
    output: Path | None  # None if none was asked for, or the command wrote none
    timeline: Path | None = None


class Runner:
    """`folder` is a draft in the store, which a launcher's remote side sees too. The runner empties it."""

    def __init__(self, host: Host, folder: Path, output: str | None) -> None:
        self.host, self._folder, self._output = host, folder, output
        self._scratch = folder / "run"
        self._script = ship_once("stallwise.trials.standalone.timed_run", folder.parent.parent / "cache")

    def _prepare(self, argv: list[str]) -> list[str]:
        for path in self._folder.iterdir():
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        self._scratch.mkdir()
        request = self._scratch / "request.json"
        file = None if self._output == STDOUT else self._output
        facts = {"argv": argv, "file": file, "tasks": self.host.tasks, "rank_variables": list(TASK_VARIABLES)}
        request.write_text(json.dumps(facts))
        return [self.host.python, "-EsS", str(self._script), str(request)]

    def _printed(self, task: int) -> bytes:
        with suppress(FileNotFoundError):
            return (self._scratch / f"stdout-{task}").read_bytes()
        return b""

    def _failure(self, argv: list[str], task: int, finished: Finished) -> CommandFailed:
        path = self._scratch / f"result-{task}"
        result = json.loads(path.read_text()) if path.exists() and not finished.timed_out else {"code": finished.code}
        if "no_file" in result:
            raise InputError(f"output {quote(self._output or '')!r} is no regular file. Name a file, or 'stdout'.")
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
        return Run(1e6 * max(each["elapsed_s"] for each in results), output if output.exists() else None, timeline)

    def run(self, argv: list[str]) -> Run:
        ended = self.host.run([self._prepare(argv)] * self.host.tasks, self._folder / "run.log")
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
        collected = collector.survey(request, self.host, self._folder)
        return self._finished(self._folder / collected.parts[0])

"""Runs of one program under rocprofv3, each into a fresh folder that also holds its log."""

import shutil
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from stallwise.backends.amd.capture import output as outputs
from stallwise.backends.amd.capture.deadlines import Deadlines
from stallwise.backends.amd.capture.failures import known_failure, run_error, signs_of_death, tail, without_colours
from stallwise.backends.amd.capture.output import LOG_NAME, SPILL
from stallwise.backends.amd.capture.rocm import Rocm
from stallwise.backends.failures import FAULT_STACKS, ProgramError, RunError
from stallwise.backends.loads import check_load, keep_load_times, load_of
from stallwise.hosts.local import at_fault
from stallwise.hosts.standalone.supervise import Finished
from stallwise.schemas.capture import CaptureRequest, Collected
from stallwise.schemas.errors import CaptureError, InputError, StallwiseError
from stallwise.schemas.profile import Profile

NESTED_MARK = "ranks-started-by-the-command"
# rocprofv3 converts all of its records only after SIGTERM. It gets half of timeout_s for that, within these bounds.
WRITE_S = (10.0, 300.0)
ABORT_WAIT_S = 10.0  # or a third of the run's time, if that is less


class OversizedError(CaptureError):
    """A run wrote more than can be read."""


class Ran(NamedTuple):
    log: str
    limit_s: float | None = None  # at which it was ended
    stopped: bool = False  # because it had collected enough

    @property
    def deadline_note(self) -> str:
        return f"The program was ended after {round(self.limit_s or 0, 1):g} s; only its launches until then count."


def _counts(options: Sequence[str]) -> bool:
    return "--pmc" in options or "--att-activity" in options


@dataclass
class Session:
    request: CaptureRequest
    rocm: Rocm
    folder: Path
    collected: Collected = field(default_factory=lambda: Collected(runs=0))
    ranks: Collection[int] | None = None  # those to collect; None is all
    processes: int = 1  # how many of those that are collected launch the kernel
    timed_out: bool = False  # the latest run, before it had anything to show
    aborted: bool = False  # the latest run, which was ended for that

    def __post_init__(self) -> None:
        self.folder = self.folder.absolute()
        if placeholder := next((mark for mark in "%{" if mark in str(self.folder)), None):
            raise InputError(
                f"rocprofv3 takes the {placeholder!r} in {self.folder} for the start of a placeholder, and has no way "
                "to escape it. Set STALLWISE_HOME to a path without one."
            )

    def note(self, text: str) -> None:
        if text not in self.collected.notes:
            self.collected.notes.append(text)

    @property
    def overrun(self) -> bool:
        """A run of this capture has reached its deadline, so the next would too."""
        return Deadlines.load(self.folder).overrun

    @contextmanager
    def part(self, name: str, is_survey: bool = False) -> Iterator[Path]:
        """A folder to run into. Nothing large stays in it after a failure, unless it shows a failed program's run."""
        folder = outputs.fresh_folder(self.folder, name)
        try:
            yield folder
        except StallwiseError as error:
            if isinstance(error, ProgramError) and is_survey:
                error.part = folder.name
            else:
                outputs.clear(folder, outputs.MAX_UNUSED_BYTES)
            raise

    def keep(self, part: Path) -> None:
        self.collected.parts.append(str(part.relative_to(self.folder)))

    def _command(self, options: Sequence[str], output: Path, task: int) -> list[str]:
        prefix = f"%pid%-rank{task}" if self.rocm.host.tasks > 1 else "%pid%"
        return [self.rocm.require(), *options, "-d", str(output), "-o", prefix, "--", *self.request.command]

    def _commands(self, options: Sequence[str], others: Sequence[str] | None, output: Path) -> list[list[str]]:
        tasks = range(self.rocm.host.tasks)
        # Where tasks start ranks of their own, the launcher's numbers are not the ranks.
        every = self.ranks is None or len(tasks) == 1 or (self.folder / NESTED_MARK).exists()
        chosen = tasks if every else self.ranks or ()
        if absent := sorted(set(chosen) - set(tasks)):
            raise InputError(f"There is no rank {absent[0]}: the launcher starts {len(tasks)}. Pass one, from 0.")
        commands = [self._command(others, output, task) if others else self.request.command for task in tasks]
        return [self._command(options, output, task) if task in chosen else commands[task] for task in tasks]

    def _name_ranks(self, output: Path, task: int, ranks: Sequence[Sequence[int]]) -> None:
        """rocprofv3 knows nothing of torchrun's ranks, and the reader takes them from the names of files."""
        for pid, rank in ranks:
            prefix = f"{pid}-rank{task}_" if self.rocm.host.tasks > 1 else f"{pid}_"
            for path in list(output.glob(f"{prefix}*")):
                path.rename(output / f"{pid}-rank{rank}_{path.name.removeprefix(prefix)}")
            (self.folder / NESTED_MARK).touch()

    def run(
        self,
        doing: str,
        options: Sequence[str],
        output: Path,
        usable: Callable[[], bool],
        enough: Callable[[], bool] = lambda: False,
        others: Sequence[str] | None = None,
    ) -> Ran:
        """Raises CaptureError for a run that failed. What was written at the deadline counts if it is `usable`.

        The program is ended once it has given `enough`. Ranks that are not chosen get the options `others`, or else
        run without the profiler.
        """
        commands = self._commands(options, others, output)
        error = RunError("The program outlasts timeout_s, and the time for running it again is spent. Shorten its run.")
        self.timed_out, self.aborted = True, False
        for limit_s in Deadlines.load(self.folder).limits(self.rocm.host.timeout_s):
            self.rocm.host.progress(doing)
            outputs.clear(output)
            ended, stopped = self._start(commands, output, options, limit_s, enough)
            task = (None if stopped else at_fault(ended)) or 0
            finished, log = ended[task], "\n".join(each.output for each in ended.values())
            self._refuse_oversized(output)
            wrote = any(path.name != LOG_NAME for path in output.iterdir())
            keep_load_times(ended, output, since_boot=True)
            self.timed_out, self.aborted = finished.timed_out and not usable(), bool(finished.sign)
            for caveat in [] if stopped else check_load(self.request, ended, round(limit_s, 1)):
                self.note(caveat)
            if (stopped or finished.timed_out) and not self.timed_out:
                return Ran(log, None if stopped else limit_s, stopped)
            failed = finished.timed_out or finished.sign or (finished.code and not finished.stopped)
            if wrote and not failed:
                return Ran(log)
            known = known_failure(finished.output if failed else log, self.rocm.reworded(_counts(options)))
            if not (failed or known):
                return Ran(log)
            several = len(ended) > 1 or bool(finished.ranks)
            error = known or run_error(finished, self.request.command[0], round(limit_s, 1), several)
            error = error.amended(f"Rank {task}: " if len(ended) > 1 else "")
            if known or not finished.timed_out:
                break
        raise error

    def _start(
        self,
        commands: list[list[str]],
        output: Path,
        options: Sequence[str],
        limit_s: float,
        enough: Callable[[], bool],
    ) -> tuple[dict[int, Finished], bool]:
        """How each task ended, and whether they were stopped for having given enough."""
        host, started, stopped_after_s = self.rocm.host, time.monotonic(), 0.0

        def should_stop() -> bool:
            nonlocal stopped_after_s
            if not stopped_after_s and enough():
                stopped_after_s = time.monotonic() - started
            return bool(stopped_after_s)

        self.collected.runs += 1
        # The CSV writer follows any locale that the program adopts, digit grouping included.
        env = {"LC_ALL" if host.env.get("LC_ALL") else "LC_NUMERIC": "C", "ROCPROF_TMPDIR": str(output)}
        least, most = WRITE_S
        try:
            ended = host.run(
                commands,
                output / LOG_NAME,
                env | FAULT_STACKS,
                signs=signs_of_death(_counts(options), min(ABORT_WAIT_S, limit_s / 3)),
                write_s=least if "--pmc" in options else min(max(host.timeout_s / 2, least), most),
                timeout_s=limit_s,
                should_stop=should_stop,
                load=load_of(self.request),
            )
        finally:
            shutil.rmtree(output / SPILL, ignore_errors=True)
        timed_out = any(each.timed_out for each in ended.values())
        seconds = limit_s if timed_out else stopped_after_s or time.monotonic() - started
        Deadlines.load(self.folder).record(self.folder, host.timeout_s, seconds, timed_out)
        for task, each in ended.items():
            self._name_ranks(output, task, each.ranks)
        plain = {task: each._replace(output=without_colours(each.output)) for task, each in ended.items()}
        return plain, bool(stopped_after_s) and not timed_out and any(each.stopped for each in ended.values())

    def _refuse_oversized(self, output: Path) -> None:
        for path, size in outputs.sizes(output).items():
            if size > (limit := outputs.read_limit(path)):
                path.unlink()
                fact = f"rocprofv3's {path.name} was over {limit >> 30} GiB, which cannot be read, and was deleted."
                if not path.name.endswith("_hip_api_trace.csv"):
                    raise OversizedError(f"{fact} Shorten the run, or lower timeout_s.")
                self.note(f"{fact} That process's HIP calls are missing.")


def read_back(read: Callable[[Path], Profile | None], part: Path) -> Profile | None:
    """A part that could not be read would later take the whole capture with it."""
    try:
        return read(part)
    except InputError as error:
        cause = str(error).replace(f"{part.parent}/", "")
        raise CaptureError(f"What rocprofv3 wrote cannot be used: {cause}") from None


def no_kernels(log: str) -> CaptureError:
    return CaptureError(
        "The program ended normally, but rocprofv3 recorded no kernel. Check that it launches one on an AMD GPU and "
        f"leaves through exit(), not _exit(), which skips the profiler's output. A wheel that brings another "
        f"ROCm than rocprofv3's can hide the GPU or its kernels.{tail(log)}"
    )

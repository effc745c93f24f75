"""One run of the program under ncu: on each of the launcher's tasks, or on one while the others run as they are."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path

from stallwise.backends.failures import FAULT_STACKS, RUN_IT_ALONE, ProgramError, RunError, how_it_ended, quote
from stallwise.backends.loads import check_load, load_of
from stallwise.backends.nvidia import failures
from stallwise.backends.nvidia.capture import hangs
from stallwise.backends.nvidia.capture.detect import INSTALL_NCU, detect, find_ncu, is_wsl
from stallwise.backends.nvidia.log_warnings import losses
from stallwise.backends.nvidia.report.container import outline
from stallwise.backends.nvidia.report.ranks import keep_process_ranks
from stallwise.hosts.local import PEER_GRACE_S, Host, at_fault
from stallwise.hosts.standalone.supervise import Finished
from stallwise.schemas.capture import CaptureRequest, Target
from stallwise.schemas.errors import CaptureError, InputError

AFTER_KILL_S = 2.0  # for the ranks without ncu, once it has ended their peer
WRITING_REPORT_S = 30.0  # for ncu, once a rank without it has failed
# A server is ended under ncu, which must live to write its report, and not while a launch is being replayed.
_OWN_PROCESSES = r"--target-processes\x00all\x00|^[^\x00]*TreeLauncher"
_REPLAYING = rf"(?s)==PROF== Profiling(?!.*?({failures.DONE}|Application replay pass))"


class NothingProfiled(RunError):
    """The program and ncu both ended well, and no launch passed the filters."""


def _processes(report: Path) -> list[int | None]:
    """One for each launch."""
    try:
        return outline(report).processes if report.exists() else []
    except InputError:  # ncu was ended while it wrote
        return []


def _take_turns(processes: list[int | None]) -> bool:
    return len(list(groupby(processes))) > len(set(processes))


def _side_by_side(log: str) -> bool:
    """Several processes were on the GPU at the end, as when the program spawns its ranks itself."""
    return log.count("==PROF== Connected to process") - log.count("==PROF== Disconnected from process") > 1


def _nvtx_filters(range_name: str) -> list[str]:
    """For push/pop and for start/end. As in a timeline, `a@b` is that range, or the range `b` in the domain `a`."""

    def escaped(text: str) -> str:
        return re.sub(r"([@,\[\]/*+\\])", r"\\\1", text)

    domain, _, name = range_name.partition("@")
    ranges = [escaped(range_name), *([f"{escaped(domain)}@{escaped(name)}"] if domain and name else [])]
    return [f"--nvtx-include={each}{kind}" for each in ranges for kind in ("/", "")]


@dataclass(frozen=True)
class Outcome:
    path: Path  # the report or, if several tasks ran under ncu, the folder of theirs
    killed: bool  # ncu ended the program, once it had its launches
    several_ranks: bool
    unreported: list[int]  # tasks under ncu that left no report


@dataclass
class _RunWatch:
    reports: dict[int, Path]  # by task, for those under ncu
    kills_at: int | None  # after so many launches ncu ends the program

    def killed(self, task: int, finished: Finished) -> bool:
        """Then it is no failure how its peers, torchrun or the launcher take that."""
        if self.kills_at is None or task not in self.reports or failures.complained(finished.output):
            return False
        return len(_processes(self.reports[task])) >= self.kills_at

    def grace_period(self, task: int, finished: Finished) -> float | None:
        if task not in self.reports:
            return WRITING_REPORT_S if finished.code else None
        if finished.code or finished.sign or self.killed(task, finished):
            return PEER_GRACE_S if len(self.reports) > 1 else AFTER_KILL_S
        return None


@dataclass
class Ncu:
    request: CaptureRequest
    host: Host
    folder: Path
    target: Target | None = None  # None for a survey
    warnings: list[str] = field(default_factory=list)  # of all runs so far

    def __post_init__(self) -> None:
        if not (path := find_ncu(self.host)):
            raise CaptureError(f"ncu was not found. {INSTALL_NCU}")
        self.path = path
        self.help = self.host.ask([path, "--help"]).output

    def if_known(self, flag: str, *values: str) -> list[str]:
        return [flag, *values] if re.search(rf"{flag}\s", self.help) else []

    def _window(self) -> list[str]:
        """The part of the program that both passes look at, where the survey is ncu's too."""
        options = ["--launch-skip-before-match", str(self.request.launch_skip)] if self.request.launch_skip else []
        if self.request.range_name:
            options += ["--nvtx", *_nvtx_filters(self.request.range_name)]
            options += self.if_known("--nvtx-push-pop-scope", "process")  # PyTorch's backward has its own thread
        return options

    def _command(self, options: Sequence[str], report: Path | None) -> list[str]:
        if report is None:
            return self.request.command
        return [
            self.path,
            *("--clock-control", "none", "--target-processes", "all"),
            *self.if_known("--config-file", "off"),
            *self.if_known("--apply-rules", "no"),
            *self._window(),
            *options,
            *("--force-overwrite", "--export", str(report).replace("%", "%%")),
            *self.request.command,
        ]

    def run(self, name: str, options: Sequence[str], kill_after: int | None, only_task: int | None = None) -> Outcome:
        """With `kill_after`, ncu collects so many launches and then ends the program."""
        if kill_after is not None:
            options = [*options, "--launch-count", str(kill_after), "--kill", "yes"]
        tasks = range(self.host.tasks)
        if len(tasks) > 1:
            (part := self.folder / name).mkdir()
            reports = {task: part / f"rank{task}.ncu-rep" for task in tasks if only_task in (None, task)}
        else:
            reports = {0: (part := self.folder / f"{name}.ncu-rep")}
        run = _RunWatch(reports, kill_after)
        commands = [self._command(options, reports.get(task)) for task in tasks]
        ended = self.host.run(
            commands,
            self.folder / f"{name}.log",
            FAULT_STACKS,
            run.grace_period,
            signs=hangs.signs(self.request, self.host.timeout_s, self.target),
            timeout_s=hangs.deadline_s(self.host.timeout_s, self.target),
            load=load_of(self.request, _REPLAYING),
            spared=_OWN_PROCESSES if self.request.load else "",
            write_s=WRITING_REPORT_S if self.request.load else 0,
        )
        warned = losses("\n".join(ended[task].output for task in reports))
        self.warnings += [warning for warning in warned if warning not in self.warnings]
        several_ranks = len(tasks) > 1 or bool(ended[0].ranks) or _take_turns(_processes(part))
        killed = any(run.killed(task, finished) for task, finished in ended.items())
        if not killed:
            try:
                self._check(ended, reports, several_ranks)
            except ProgramError as error:
                error.part = part.name
                raise
        unreported = [task for task, report in reports.items() if len(reports) > 1 and not _processes(report)]
        for task, report in reports.items():
            if task not in unreported:
                keep_process_ranks(report, ended[task].ranks)
            elif report.exists():
                report.rename(self.folder / f"{name}-{report.stem}.cut-short")
        return Outcome(part if only_task is None else reports[only_task], killed, several_ranks, unreported)

    def _check_for_hang(self, profiled: Sequence[Finished], several_ranks: bool) -> None:
        if dead := [finished for finished in profiled if finished.sign]:
            if "==ERROR==" in dead[0].sign:
                raise self._explain(dead[0], profiled=True)
            raise CaptureError(failures.explain_sign(dead[0].output))
        if late := [finished for finished in profiled if finished.timed_out]:
            log = max((finished.output for finished in late), key=lambda output: output.rstrip().endswith("%"))
            allowed_s = hangs.deadline_s(self.host.timeout_s, self.target)
            why = failures.explain_timeout(log, allowed_s, several_ranks or _side_by_side(log))
            if allowed_s < self.host.timeout_s:
                why += " The first run waited out timeout_s, so ncu got less; launch_count ends that run sooner."
            raise CaptureError(why)

    def _check(self, ended: Mapping[int, Finished], reports: Mapping[int, Path], several_ranks: bool) -> None:
        profiled = {task: finished for task, finished in ended.items() if task in reports}
        complaints = [task for task, finished in profiled.items() if failures.complained(finished.output)]
        served = self.host.served and not complaints
        if served and self.target and any(map(_processes, reports.values())):
            return  # also if the client gave up on the request that was replayed
        if not complaints:
            self.warnings += check_load(self.request, ended, self.host.timeout_s)
        if served:
            if not any(map(_processes, reports.values())):
                raise NothingProfiled("No kernel was profiled before `load` ended. Check that it reaches the server.")
            return
        self._check_for_hang(list(profiled.values()), several_ranks)
        faulty = [task for task, finished in profiled.items() if failures.own_errors(finished.output)]
        written = any(report.exists() for report in reports.values())
        if written and not any(
            each.code or each.stopped or failures.gave_up(each.output) for each in profiled.values()
        ):
            errors = (failures.own_errors(profiled[task].output)[0] for task in faulty[:1])
            self.warnings += [f"The run ended well, but ncu or the program printed: {quote(line)}" for line in errors]
            return
        task = at_fault(ended)
        went_well = task is None and not faulty
        task = [*faulty, *profiled][0] if task is None else task
        error = self._explain(ended[task], task in reports).amended(f"Rank {task}: " if len(ended) > 1 else "")
        raise NothingProfiled(str(error), error.failure, error.line) if went_well else error

    def _explain(self, finished: Finished, profiled: bool) -> RunError:
        last = f"Its last output: {finished.output.strip()[-300:]}"
        if not profiled:
            what = f"The program {how_it_ended(finished.code)}, on a rank that ran without the profiler."
            return ProgramError(what, finished.output, RUN_IT_ALONE, finished.code)
        error = failures.explain(finished.output, is_wsl(self.host)) or RunError(
            f"ncu ended with code {finished.code} and wrote no report. Call detect_gpu to check the set-up. {last}"
        )
        if error.failure not in failures.WRONG_NCU:
            return error
        found = detect(self.host)
        versions = [f"version {each.version}" for each in found.profilers if each.version]
        drivers = [f"driver {gpu.driver}, {gpu.name}, {gpu.arch}" for gpu in found.gpus[:1]]
        return error.amended(after=f" ({', '.join([self.path, *versions, *drivers])})")

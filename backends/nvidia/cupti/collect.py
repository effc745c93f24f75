"""Runs a program once with the injection library, which records its timeline."""

import math
import os
import re
import secrets
import signal
import time
from contextlib import suppress
from pathlib import Path

from stallwise.backends.failures import FAULT_STACKS, RUN_IT_ALONE, ProgramError, how_it_ended, quote
from stallwise.backends.interfaces import Injection
from stallwise.backends.loads import check_load, keep_load_times, load_of
from stallwise.backends.nvidia.cupti.build import build_library, find_compiler
from stallwise.backends.nvidia.cupti.files import FACTS_SUFFIX, ProcessFiles, processes_in
from stallwise.backends.nvidia.failures import ABORT_LINES, CUPTI_TAKEN
from stallwise.hosts.local import PEER_GRACE_S, Host, at_fault
from stallwise.hosts.standalone.supervise import Finished, Sign
from stallwise.schemas.capture import BINARIES_PART, TIMELINE_PART, CaptureRequest, Collected, Problem
from stallwise.schemas.errors import CaptureError, InputError

MAX_BYTES = 512 << 20  # for each process: about 8 million launches
REFUSED_S = 2.0  # a run that gives no timeline may still end by itself in this time
LIMIT_LOOK_S = 0.5
FACTS_TAIL_BYTES = 1 << 16
NO_COMPILER = Problem(
    problem="No C compiler was found, so timelines cannot be recorded.",
    remedy="Install gcc or clang on the GPU's machine.",
)
_OWN_PROFILER = (
    "The program profiles itself, or runs under another profiler, and CUPTI serves one client at a time. "
    "Switch that profiler off, or open the trace that it writes."
)
_REFUSALS = {
    "busy": _OWN_PROFILER,
    "missing": "No libcupti was found. Install the CUDA toolkit or its CUPTI wheel, or set STALLWISE_CUPTI to one.",
    "version": "CUPTI's API version {} is unknown. Set STALLWISE_CUPTI to a libcupti of CUDA 11.8 to 13.",
    "memory": "The timeline collector ran out of memory. Raise the program's limit, or have it name fewer ranges.",
}
# Of cupti_result.h: a virtual, mining, MIG, SLI or WSL GPU, missing privileges, confidential computing.
_UNSUPPORTED = {33, 35, *range(40, 46)}
_MISMATCHED = {11, 14, 15, 27, 34, 999}  # as when the library is newer or older than the driver allows
# A profiler that looks CUPTI's functions up by name gets past the library, and shows only in the program's output.
_CLASH = re.compile(r"CUPTI_ERROR_MULTIPLE_SUBSCRIBERS|cuptiSubscribe: error 39")
_STARTS_PROFILER = re.compile(
    rb"ProfilerStart|profile_start|cuda\.profiler|cuda import profiler|cupyx\.profiler\.profile"
)
_KILLED = "That is how a program ends that uses up the host's memory: check its limit, and that it runs by itself."
_RAY_CLUSTER = "Connecting to existing Ray cluster"  # as ray.init() logs it
_RAY_WORKERS = (
    "The program joined a Ray cluster that was already running. Unless `command` started those workers, their GPU work "
    "is not recorded. Have it start its own, with ray.init(address='local') or RAY_ADDRESS=local in `env`."
)


class TimelineUnavailable(CaptureError):
    """No timeline can be recorded here, though another profiler may work. The message says why."""


def prerequisites_problem(host: Host) -> Problem | None:
    """Whether there is a CUPTI shows only in the program's own process, which may bring one."""
    return None if find_compiler(host) else NO_COMPILER


def injection(host: Host, folder: Path) -> Injection:
    if not (compiler := find_compiler(host)):
        raise TimelineUnavailable(f"{NO_COMPILER.problem} {NO_COMPILER.remedy}")
    try:
        library = build_library(compiler, host, folder.parent.parent / "cache")
    except CaptureError as error:
        raise TimelineUnavailable(str(error)) from None
    env = {"STALLWISE_TIMELINE_RUN": str(secrets.randbits(63)), "STALLWISE_TIMELINE_BYTES": str(MAX_BYTES)}
    return Injection(str(library), env, "STALLWISE_TIMELINE")


def _cupti_failure(process: ProcessFiles, number: int) -> str:
    remedy = "Check that the GPU has free memory and no other profiler, and record again."
    if number in _UNSUPPORTED:
        remedy = "It cannot trace this GPU as it is set up. Ask the machine's administrator, or use another GPU."
    elif number in _MISMATCHED:
        remedy = "Set STALLWISE_CUPTI to a libcupti that suits the driver."
    return f"CUPTI would not start ({process.cupti_error}). {remedy}"


def _refusal(processes: list[ProcessFiles], ended: dict[int, Finished]) -> str | None:
    recorded = any(process.last("launched") for process in processes)
    for process in processes:
        for reason, number in process.facts["unavailable"]:
            if reason == "busy" or not recorded:
                return _cupti_failure(process, number) if reason == "failed" else _REFUSALS[reason].format(number)
    return _OWN_PROFILER if any(map(_clashed, ended.values())) else None


def _clashed(finished: Finished) -> bool:
    died = finished.code and not (finished.timed_out or finished.stopped)
    last = finished.output.splitlines()[-ABORT_LINES:] if died else []
    return bool(_CLASH.search(finished.output)) or any(re.search(CUPTI_TAKEN, quote(line)) for line in last)


def _tail(facts: Path) -> bytes:
    with facts.open("rb") as file:
        file.seek(max(file.seek(0, os.SEEK_END) - FACTS_TAIL_BYTES, 0))
        return file.read()


class _RefusalWatch:
    """Ends a run that will give no timeline. It reads little, and seldom, because the program is being timed."""

    def __init__(self, recording: Path) -> None:
        self._recording, self._next_look = recording, time.monotonic() + REFUSED_S
        self._seen: str | None = None
        self.ended_for: str | None = None  # a refusal that held at two looks in a row

    def __call__(self) -> bool:
        if time.monotonic() >= self._next_look and not self.ended_for:
            self._next_look, before, self._seen = time.monotonic() + REFUSED_S, self._seen, None
            with suppress(OSError, InputError):
                if any(b'["unavailable"' in _tail(facts) for facts in self._recording.glob(f"*{FACTS_SUFFIX}")):
                    self._seen = _refusal(processes_in(self._recording), {})
            self.ended_for = before and self._seen
        return bool(self.ended_for)


class _LimitWatch:
    """A process that has its launches ends only itself, and a pool that it worked for would wait for it for ever."""

    def __init__(self, recording: Path) -> None:
        self._recording, self._next_look, self._all_done = recording, 0.0, False
        self._give_up = math.inf  # on the others, once one has reached the limit

    def __call__(self) -> bool:
        if time.monotonic() >= self._next_look:
            self._next_look = time.monotonic() + LIMIT_LOOK_S
            with suppress(OSError):
                tails = list(map(_tail, self._recording.glob(f"*{FACTS_SUFFIX}")))
                reached = [b'["limit_reached"' in tail for tail in tails]
                if any(reached):
                    self._give_up = min(self._give_up, time.monotonic() + PEER_GRACE_S)
                before, self._all_done = self._all_done, any(reached) and all(reached)
                if before and self._all_done:  # twice, because another may have been about to start
                    self._give_up = 0.0
        return time.monotonic() >= self._give_up


def _may_mark_a_window(command: list[str], cwd: Path) -> bool:
    """Then the launches before it must not end the run, and nothing but the script's text tells so in time."""
    for script in (cwd / word for word in command if word.endswith(".py")):
        with suppress(OSError):
            if script.is_file() and _STARTS_PROFILER.search(script.read_bytes()):
                return True
    return False


def _for_keeping_binaries(request: CaptureRequest, binaries: Path) -> dict[str, str]:
    """Also where ncu seems usable, since its refusal may show only after this run."""
    if not request.may_derive:
        return {}
    binaries.mkdir(exist_ok=True)
    launch, first = request.launch or 0, request.launch_skip
    focus = launch if launch >= first else first + launch  # a number before the window counts from its start
    focused = request.launch is not None or first
    return {"STALLWISE_TIMELINE_BINARIES": str(binaries), "STALLWISE_TIMELINE_FOCUS": str(focus + 1 if focused else 0)}


def _outcome(
    request: CaptureRequest, host: Host, ended: dict[int, Finished], processes: list[ProcessFiles]
) -> Collected:
    collected = Collected(parts=[TIMELINE_PART], narrowed=False)
    collected.notes += check_load(request, ended, host.timeout_s)
    launched = any(process.last("launched") for process in processes)
    if (task := at_fault(ended)) is not None:
        if not ended[task].timed_out:
            what = f"{f'Rank {task}' if host.tasks > 1 else 'The program'} {how_it_ended(ended[task].code)}."
            remedy = _KILLED if ended[task].code == -signal.SIGKILL else RUN_IT_ALONE
            raise ProgramError(what, ended[task].output, remedy, ended[task].code)
        if not launched:
            raise CaptureError(f"The program had given the GPU no work after {host.timeout_s:g} s. Raise timeout_s.")
        collected.ended_early = True
        collected.notes.append(
            f"The program was ended at the deadline of {host.timeout_s:g} s; the timeline covers it until then."
        )
    if any(_RAY_CLUSTER in finished.output for finished in ended.values()):
        if not launched:
            raise CaptureError(_RAY_WORKERS)
        collected.notes.append(_RAY_WORKERS)
    if not any(process.last("cupti") for process in processes):
        raise TimelineUnavailable(
            "The timeline collector was never loaded: the program did not start CUDA, or did so in a container or "
            "with a cleared environment. Put such a prefix in `launcher`, not in `command`."
        )
    if not launched:
        check = "that `load` reaches it" if request.load else "its arguments"
        raise CaptureError(f"The program started CUDA but launched no kernel. Check {check}.")
    return collected


def record_timeline(request: CaptureRequest, host: Host, folder: Path) -> Collected:
    """Records the whole run. The request's window is for the reader to apply; here it can only end the run early."""
    folder = folder.absolute()
    (library, settings, folder_variable), recording = injection(host, folder), folder / TIMELINE_PART
    recording.mkdir(parents=True, exist_ok=True)
    limit = request.launch_skip + request.launch_count if request.launch_count and not request.range_name else 0
    env = {
        **FAULT_STACKS,
        **settings,
        **_for_keeping_binaries(request, folder / BINARIES_PART),
        "CUDA_INJECTION64_PATH": library,
        "NVTX_INJECTION64_PATH": library,
        folder_variable: str(recording),
        "STALLWISE_TIMELINE_OPERATORS": str(int(host.env.get("STALLWISE_OPERATORS") != "0")),
        "STALLWISE_TIMELINE_LAUNCHES": str(limit),
        "STALLWISE_TIMELINE_AWAITS_WINDOW": str(int(limit > 0 and _may_mark_a_window(request.command, host.cwd))),
    }
    # A server may take SIGTERM over and then die of it, as uvicorn does, so the library is told to finish before that.
    load_over = folder / "load-over"
    env |= {"STALLWISE_TIMELINE_UNTIL": str(load_over)} if request.load else {}
    host.progress("Recording the program's timeline")
    log, signs, watch = folder / f"{TIMELINE_PART}.log", [Sign(_CLASH.pattern, REFUSED_S)], _RefusalWatch(recording)
    at_limit = _LimitWatch(recording)
    ended = host.run(
        [request.command] * host.tasks,
        log,
        env,
        signs=signs,
        should_stop=lambda: watch() or (limit > 0 and at_limit()),
        load=load_of(request, over_file=str(load_over)),
    )
    load_over.unlink(missing_ok=True)
    keep_load_times(ended, recording)
    processes = processes_in(recording)
    if refusal := _refusal(processes, ended) or watch.ended_for:
        cut = any(finished.stopped or finished.sign for finished in ended.values())
        raise TimelineUnavailable(refusal + (" The run for the timeline was ended early." if cut else ""))
    if any(process.last("limit_reached") for process in processes):
        note = f"The program was ended soon after its first {limit} launches."
        return Collected(parts=[TIMELINE_PART], narrowed=False, ended_early=True, notes=[note])
    try:
        return _outcome(request, host, ended, processes)
    except ProgramError as error:
        error.part = TIMELINE_PART
        raise

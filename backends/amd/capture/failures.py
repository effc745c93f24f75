"""Why a run of rocprofv3 failed: the first cause in its log, its own words, and one remedy."""

import re
import signal
from collections.abc import Mapping

from stallwise.backends.failures import (
    RUN_IT_ALONE,
    TAIL_LINES,
    Failure,
    ProgramError,
    RunError,
    first_failure,
    how_it_ended,
    quote,
)
from stallwise.hosts.standalone.supervise import Finished, Sign

# The profiler's log lines, which quote the command line and name files after the machine.
_LOGGED = re.compile(r"[IWEF]\d{4,8} [\d:.]+ +\w+ [\w.]+:\d+\] ")
_ROUTINE = re.compile(r"Opened result file|simple_timer|HSA version")
_COLOUR = r"\x1b\[[\d;]*m"
_FATAL = r"F\d{4,8} [\d:.]+ +\w+ [\w.]+:\d+\] "
_ABORTED = r"rocprofv3 caught signal 6\b"
_TWO_LLVMS = r"inconsistency in registered CommandLine options"
# Any line but the profiler's own, or one of a stack trace.
_ALIVE = rf"^(?:{_COLOUR})*(?![IWEF]\d{{4}}|\*\*\*|PC: |Fatal Python|(?:Current t|T)hread 0x|Extension mod)[^\s\x1b]"
SURE_WAIT_S = 0.3  # after a line that no run survives
_WHOSE_CRASH = "Run it without the profiler: if it works then, the profiler is at fault."
_ONE_ROCM = (
    "Use a PyTorch built for this ROCm, or wheels that bring their own rocprofv3 (start `command` with their python), "
    "or pass a torch.profiler trace as `profile`."
)

NO_ACCESS = Failure(
    r"Unable to open /dev/kfd|ROCk module is NOT loaded",
    "The AMD GPU cannot be opened.",
    "Load the amdgpu driver and join the render and video groups; give a container /dev/kfd and /dev/dri.",
)
NO_DEVICE = Failure(
    r"hipErrorNoDevice|no ROCm-capable device|No HIP GPUs",
    "rocminfo lists a GPU, but under rocprofv3 the program found none. The usual cause is two copies of ROCm, "
    "as when a PyTorch wheel brings its own.",
    _ONE_ROCM,
)
TWO_COPIES = Failure(
    rf"{_TWO_LLVMS}|Option '.*' registered more than once|CONFIGURATION_LOCKED|outside of valid rocprofiler config",
    "It aborted, and its log points to two copies of ROCm: rocprofv3's and the program's own, such as a wheel's.",
    _ONE_ROCM,
)
UNCOUNTED_GPU = Failure(
    r"what\(\): +(?:unordered_map|_Map_base)::at",
    "This rocprofv3 aborts on counting if any GPU of the machine has no counters, as integrated ones do.",
    "Use ROCm 7.14 or later, or turn that GPU off in the firmware; hiding it with a variable does not help.",
)
NO_DECODER = Failure(
    r"rocprof-trace-decoder library path not found|Error loading decoder|Decoder library not found",
    "rocprofv3 has no usable thread trace decoder.",
    "Install rocprof-trace-decoder, and name its folder in ROCPROF_ATT_LIBRARY_PATH (used for --att-library-path).",
)
TOO_MANY_COUNTERS = Failure(
    r"exceeds the capabilities of the hardware|EXCEEDS_HW_LIMIT",
    "The GPU cannot collect these counters in one pass.",
    "Ask for fewer or simpler raw_metrics.",
)
UNSUPPORTED_SAMPLING = Failure(
    r"PC sampling configuration is not supported",
    "The GPU refused this PC sampling configuration.",
    "End any other process that samples this GPU, and leave out `method` and `interval`.",
)
_FAILURES = (
    NO_ACCESS,
    NO_DEVICE,
    TWO_COPIES,
    NO_DECODER,
    TOO_MANY_COUNTERS,
    UNSUPPORTED_SAMPLING,
    Failure(
        r"INVALID_SHADER_DATA|Agent not supported",
        "Thread trace does not work with this GPU, or its aqlprofile library is older than ROCm 7.0.",
        "Use pc_sampling instead.",
    ),
    Failure(r"Invalid buffer size", "The trace buffer's size was refused.", "Leave out buffer_size_bytes."),
    Failure(
        r"^rocprofv3\S*: error:|\[rocprofv3\] Fatal error",
        "rocprofv3 refused to start.",
        "Check with detect_gpu that it is from ROCm 7.0 or later, and unset any ROCPROF_* variables.",
    ),
    Failure(
        f"^{_FATAL}",
        "rocprofv3 stopped on an error of its own.",
        "Check that the program uses the same ROCm release as rocprofv3, and runs no profiler of its own.",
    ),
)


def without_colours(output: str) -> str:
    """rocminfo always colours its lines. So does ROCm 7.0's log, even in a pipe, if TERM names a colour terminal."""
    return re.sub(_COLOUR, "", output)


def signs_of_death(counting: bool, wait_s: float) -> list[Sign]:
    """rocprofv3 catches an abort, and often hangs in its handler. A program may outlive the abort of a child."""
    sure = [_TWO_LLVMS, *([TOO_MANY_COUNTERS.pattern, UNCOUNTED_GPU.pattern] if counting else [])]
    likely = [_ABORTED, f"^(?:{_COLOUR})*{_FATAL}"]
    return [Sign("|".join(sure), SURE_WAIT_S), Sign("|".join(likely), wait_s, _ALIVE)]


def _plain(line: str) -> str:
    return quote(_LOGGED.sub("", without_colours(line)))


def line_of(failure: Failure, output: str) -> str | None:
    return _plain(found.line) if (found := first_failure(output.splitlines(), [failure])) else None


def last_line(output: str) -> str:
    return _plain(output.strip().rpartition("\n")[2]) or "(nothing)"


def crash_line(output: str) -> str:
    """The cause of a crash comes before the profiler's account of it, and before the stack trace."""
    lines = without_colours(output).splitlines()
    causes = [line for line in lines if re.match(rf"{_FATAL}| +what\(\)|\w*Error\b", line)]
    return last_line(causes[-1] if causes else output)


def tail(output: str) -> str:
    """How the program's own output ended, as a sentence to append."""
    lines = [_plain(line) for line in output.splitlines() if line.strip() and not _LOGGED.match(line)]
    return "\nIts output ended:\n" + "\n".join(lines[-TAIL_LINES:]) if lines else ""


def known_failure(output: str, reworded: Mapping[Failure, Failure] | None = None) -> RunError | None:
    """`reworded` has what is known of this machine, and the failures that only this kind of run can have."""
    reworded = reworded or {}
    lines = (line for line in output.splitlines() if not _ROUTINE.search(line))
    found = first_failure(lines, [*reworded, *_FAILURES])
    if not found or not (failure := found.failure):
        return None
    culprit = "The run" if failure in (NO_ACCESS, NO_DEVICE, TWO_COPIES) else "The profiler"
    told = reworded.get(failure, failure)
    message = f"{culprit} failed. {told.cause} {told.remedy} The log says: {_plain(found.line)}"
    return RunError(message + (tail(output) if failure is TWO_COPIES else ""), failure, found.line)


def run_error(finished: Finished, program: str, timeout_s: float, several_ranks: bool) -> RunError:
    """For a run that failed in no known way. rocprofv3 becomes the program, so they share one exit code."""
    own = "\n".join(line for line in finished.output.splitlines() if not _LOGGED.match(line))
    if finished.sign or (finished.timed_out and re.search(_ABORTED, finished.output)):
        what = "The program, or one of its processes, aborted under rocprofv3 and did not exit, so it was ended."
        return ProgramError(what, own, _WHOSE_CRASH, -signal.SIGABRT)
    if finished.timed_out and several_ranks:
        return RunError(
            f"The ranks were still running under rocprofv3 after {timeout_s:g} s, and were ended. Counting and tracing "
            "run a rank's launches one at a time, so a kernel that waits for a peer may never end: use pc_sampling, "
            f"which does not, or run one rank. If the job is just long, raise timeout_s.{tail(finished.output)}"
        )
    if finished.timed_out:
        return RunError(
            f"The program was still running under rocprofv3 after {timeout_s:g} s, and was ended. Raise timeout_s or "
            f"shorten the run; if its processes wait for each other (RCCL), run one rank.{tail(finished.output)}"
        )
    if re.search(r"rocprofv3[^\n]*, in run\n[^\n]*execvpe", finished.output):
        return RunError(
            f"The program {program!r} could not be started ({last_line(finished.output)}). Check its path and mode."
        )
    if finished.code < 0:
        what = f"The program {how_it_ended(finished.code)} under rocprofv3."
        return ProgramError(what, own, _WHOSE_CRASH, finished.code)
    what = f"The program {how_it_ended(finished.code)}; rocprofv3 reported no error of its own."
    return ProgramError(what, own, RUN_IT_ALONE, finished.code)

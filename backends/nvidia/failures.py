"""From ncu's log to the first cause of a failure, and one remedy."""

import re

from stallwise.backends.failures import (
    RUN_IT_ALONE,
    TAIL_LINES,
    Failure,
    ProgramError,
    RunError,
    first_failure,
    last_output,
    quote,
)
from stallwise.backends.nvidia.log_warnings import losses
from stallwise.schemas.collectives import COLLECTIVE

SLOW_LAUNCH = "==WARNING==.*taking more time than expected"
DONE = r"100% - \d+ pass"  # of one launch
# CUPTI serves one client. Programs print its refusal by name, or as the number that a call returned.
CUPTI_TAKEN = r"CUPTI_ERROR_MULTIPLE_SUBSCRIBERS|(?i:cupti.{0,200}(=|error|code|status|result|returned):? ?\(?)39\b"
ABORT_LINES = 200  # a stack trace may follow the line that says why a program aborts
_ABORTS = ("6", "11", "134", "139")
_WORKED = re.compile(f"{DONE}|==PROF== Report:|Available Kernels")
_STOCK_ERROR = re.compile(
    r'An error (was reported by|occurred while trying to)|Failed to profile ("|kernel)|== LaunchFailed$'
)
_WSL_PATH = re.compile("/usr/lib/wsl/|/mnt/c/")
_OWN_LINE = re.compile(r"==(PROF|WARNING|ERROR)==")  # anywhere in the line: a launcher may put a label before it
_PROGRAM_EXIT = re.compile(r"The application returned an error code \((\d+)\)")
_ON_A_COLLECTIVE = re.compile(f' "{COLLECTIVE}')
_SLOW_REPLAY = re.compile("Backing up device memory|Kernel replay might be slow")
GRAPH_REMEDY = (
    "ncu leaves out some kernels of a CUDA graph, more so on older drivers: if the program uses graphs, turn them off."
)
_WAITS_FOR_PEER = (
    "The kernel seems to wait for a peer, which cannot answer while ncu runs launches one at a time. "
    "Profile a run with one rank, or choose another kernel with kernel_filter."
)
_SMALLER_REPLAY = (
    "Pass replay_mode='application', which reruns the whole program for each pass, side effects included, "
    "in place of saving its memory."
)


DRIVER_MISMATCH = Failure(
    r"driver is not compatible with Nsight Compute|LibraryNotLoaded",
    "This ncu and the installed driver do not work together.",
    "Set STALLWISE_NCU to an ncu from the CUDA release that the driver supports.",
    in_any_line=True,
)
UNKNOWN_METRIC = Failure(
    r"Failed to find metric|\(!\) n/a",
    "This ncu or this GPU has no metric of that name.",
    "Take the name from `ncu --query-metrics`, with a suffix such as .sum.",
    in_any_line=True,
)
UNKNOWN_SECTION = Failure(
    r"did not match any section",
    "This ncu lacks a section that was asked for.",
    "Pass full_set=true, or set STALLWISE_NCU to a newer one.",
    in_any_line=True,
)
OLD_NCU = Failure(r"unrecognised option", "This ncu is too old for an option.", "Set STALLWISE_NCU to a newer one.")
SET_UP_FAILED = Failure(
    r"Failed to prepare kernel for profiling|Unknown ?Error",
    "The profiler failed to set up this kernel on the device, so nothing was profiled.",
    "Use an ncu that matches the driver (STALLWISE_NCU), on a GPU that nothing else is profiling.",
)
OTHER_GENERATION = Failure(
    r"list-chips|Profiling is not supported on (this device|device \d+)\.?\s*$",
    "This ncu does not know this GPU: an old release lacks new GPUs, and the newest lack Volta.",
    "Set STALLWISE_NCU to an ncu whose `--list-chips` has this GPU's chip.",
)
NOT_UNDER_WSL = Failure(
    r"\bWSL",
    "ncu cannot collect this under WSL2.",
    "Set STALLWISE_NCU to release 2023.3 or later, and allow access to GPU performance counters in Windows' NVIDIA "
    "Control Panel; some sampling may still fail.",
)
# Another ncu mends these, so their errors quote the versions.
WRONG_NCU = (DRIVER_MISMATCH, OLD_NCU, SET_UP_FAILED, OTHER_GENERATION, NOT_UNDER_WSL)
DENIED = Failure(
    r"ERR_NVGPUCTRPERM",
    "This user may not read the GPU's performance counters, and trying again will not help.",
    "An administrator must set NVreg_RestrictProfilingToAdminUsers=0 on the host, or start the container with "
    "SYS_ADMIN (root inside it is not enough; under WSL2 allow it in Windows' NVIDIA Control Panel). "
    "Until then, pass a report captured elsewhere as `profile`.",
    in_any_line=True,
)
_BUSY_OR_DENIED = Failure(
    r"driver resource was unavailable.*does not have permission",
    "Either the counters are held by DCGM or another profiler, or this user lacks the permission to read them.",
    "Ask an administrator to pause DCGM (`dcgmi profile --pause`) and to check NVreg_RestrictProfilingToAdminUsers=0.",
    in_any_line=True,
)
_BUSY = Failure(
    r"driver resource was unavailable",
    "The GPU's counters are busy, usually held by DCGM or another profiler.",
    "Ask an administrator to run `dcgmi profile --pause`, or wait for the other profiler to end.",
    in_any_line=True,
)
_LOCKED = Failure(
    r"InterprocessLockFailed|Failed to open(/create)? lock file",
    "Another user's nsight-compute-lock file is in the temporary folder.",
    "Do not delete it. Once that user's profiling has ended, set TMPDIR in `env` to a folder of your own.",
    in_any_line=True,
)
_UNSUPPORTED = Failure(
    r"ERR_NVCMPGPU|Profiling is not supported (on|with|for) (this |the specific |device|Multi)",
    "This card cannot be profiled as it is set up.",
    "Choose another GPU with `gpu`.",
    in_any_line=True,
)
# After these ncu profiles nothing, and lets the program run on.
REFUSALS = (DENIED, _BUSY, _LOCKED, _UNSUPPORTED, DRIVER_MISMATCH)
_IN_WINDOWS = (
    "In Windows, allow all users access to the GPU performance counters (NVIDIA Control Panel, Developer), then run "
    "`wsl --shutdown`. The driver is Windows', so no setting in Linux does that."
)
_UNDER_WSL = {
    DENIED: _IN_WINDOWS,
    _BUSY_OR_DENIED: _IN_WINDOWS,
    SET_UP_FAILED: f"{_IN_WINDOWS} If that is done, set STALLWISE_NCU to an ncu that matches the driver.",
}
_FAILURES = (
    DENIED,
    _BUSY_OR_DENIED,
    _BUSY,
    _LOCKED,
    Failure(
        r"Cannot lock GPU clock frequencies on MIG",
        "ncu tried to lock the clocks of a MIG instance.",
        "Capture with --clock-control none, as stallwise does; units shared between instances still give no metrics.",
        in_any_line=True,
    ),
    Failure(
        r"\b(MPS|Multi-Process Service)\b",
        "The GPU is shared through MPS, which needs ncu's own --mps mode.",
        "Use a GPU without MPS, or capture by hand with `ncu --mps` and pass the report as `profile`.",
    ),
    NOT_UNDER_WSL,
    OTHER_GENERATION,
    _UNSUPPORTED,
    Failure(
        r"stub libcuda",
        "The program loaded the toolkit's stub libcuda.so in place of the driver's.",
        "Take the `stubs` folder out of LD_LIBRARY_PATH.",
    ),
    DRIVER_MISMATCH,
    UNKNOWN_METRIC,
    UNKNOWN_SECTION,
    OLD_NCU,
    Failure(r"Invalid regex", "ncu refused the kernel regex.", "Escape the brackets in it with a backslash."),
    Failure(
        r"does not exist or is not an executable",
        "The program was not found, or is not executable.",
        "Give its path relative to `cwd`, as in ./app; `command` is not run through a shell.",
    ),
    Failure(
        r"Failed to save memory for replay|==ERROR==.*(bad allocation|bad_alloc)",
        "The profiler ran out of memory while saving the GPU's memory for replay.",
        _SMALLER_REPLAY,
        in_any_line=True,
    ),
    Failure(
        r"LaunchFailed",
        "The program failed: a kernel faulted on the GPU.",
        "Run the program under compute-sanitizer to find the bad access.",
    ),
    SET_UP_FAILED,
)
_OWN_PROFILER = Failure(
    CUPTI_TAKEN,
    "The program uses CUPTI for a profiler of its own, which clashes with ncu (CUPTI error 39).",
    "Turn that profiler, such as torch.profiler or a library's own GPU tracing, off for this run.",
)
_MISSING_MODULE = Failure(
    r"(ModuleNotFoundError|ImportError|python[\d.]*): No module named",
    "The program failed: its Python lacks a module.",
    "Name the interpreter that has it in `command`; the program does not run in stallwise's environment.",
)


def own_errors(log: str) -> list[str]:
    """Programs print ==ERROR== too. Where ncu shows that it worked, a line in words not known as its own is theirs."""
    marked = [line[:2000] for line in log.splitlines() if "==ERROR==" in line]
    if not marked or not _WORKED.search(log):
        return marked
    patterns = [_STOCK_ERROR.pattern, _PROGRAM_EXIT.pattern, *(failure.pattern for failure in _FAILURES)]
    return list(filter(re.compile("|".join(patterns)).search, marked))


def complained(log: str) -> bool:
    """Of more than how the program ended."""
    return not all(map(_PROGRAM_EXIT.search, own_errors(log)))


def gave_up(log: str) -> bool:
    """ncu failed on a launch, which its report may hold all the same."""
    return any(map(_STOCK_ERROR.search, own_errors(log)))


def _last_printed(lines: list[str], count: int = TAIL_LINES) -> list[str]:
    return [quote(line) for line in lines if line.strip() and not _OWN_LINE.search(line)][-count:]


def _program_output(lines: list[str]) -> str:
    return "\n".join(line for line in lines if not _OWN_LINE.search(line))


def _program_tail(lines: list[str]) -> str:
    return f" {last_output(_program_output(lines))}"


def _program_failure(lines: list[str], code: str) -> RunError:
    """Only what a program printed last can be why it ended."""
    if code == "9" and any(map(_SLOW_REPLAY.search, lines)):
        return RunError(
            f"The program was killed (code 9), likely as replay used up the host's memory. {_SMALLER_REPLAY}"
        )
    if code in _ABORTS and (clash := first_failure(_last_printed(lines, ABORT_LINES), [_OWN_PROFILER])):
        return clash
    return first_failure(_last_printed(lines)[-1:], [_MISSING_MODULE, _OWN_PROFILER]) or ProgramError(
        f"The program failed with exit code {code}; the profiler did not.",
        _program_output(lines),
        RUN_IT_ALONE,
        int(code),
    )


def _nothing_profiled(lines: list[str]) -> str:
    if warned := losses("\n".join(lines)):
        return f"No kernel was profiled. {' '.join(warned)} {GRAPH_REMEDY}"
    seen = [found[1] for line in lines if (found := re.fullmatch(r"\d+\. (.+)", line.strip()))]
    if seen and any("Available Kernels" in line for line in lines):
        return (
            f"No kernel was profiled, because none passed the filters. Kernels seen: {quote(', '.join(seen[:12]))}. "
            "Check kernel_filter, range_name and launch_skip against them; a range in an NVTX domain is domain@name."
        )
    if any("Connected to process" in line for line in lines):
        return (
            "No kernel was profiled: the program used CUDA, but no launch was seen. "
            "Check that it launches a kernel, inside range_name and after launch_skip if you gave those."
        )
    return (
        "No kernel was profiled: the program never used the GPU. Check that it does not fall back to the CPU, "
        f"and that CUDA_VISIBLE_DEVICES leaves it a GPU.{_program_tail(lines)}"
    )


def explain(log: str, wsl: bool = False) -> RunError | None:
    """None when the log shows nothing wrong. ncu's exit code cannot tell: it is 0 for many failures."""
    error = _first_cause(log)
    if error and error.failure in _UNDER_WSL and (wsl or _WSL_PATH.search(log)):
        return RunError(
            f"{error.failure.cause} {_UNDER_WSL[error.failure]} The log says: {quote(error.line)}",
            error.failure,
            error.line,
        )
    return error


def _first_cause(log: str) -> RunError | None:
    lines, errors = [line[:2000] for line in log.splitlines()], own_errors(log)
    particular = [failure for failure in _FAILURES if failure.in_any_line]
    if known := first_failure(errors, [*_FAILURES, _OWN_PROFILER]):
        return known
    if errors and (ended := _PROGRAM_EXIT.search(errors[0])):
        fatal = [line for line in lines if "(!) n/a" not in line]
        return first_failure(fatal, particular) or _program_failure(lines, ended[1])
    if known := first_failure(lines, particular):
        return known
    if not errors and "No kernels were profiled" not in log:
        return None
    if known := first_failure(lines, [_OWN_PROFILER]):
        return known
    if errors:
        return RunError(
            "The profiler failed, unless the program itself printed this line. Call detect_gpu to check the set-up. "
            f"The log says: {quote(errors[0])}"
        )
    return RunError(_nothing_profiled(lines))


def _unfinished_launch(log: str) -> str:
    """What the log has from the start of a launch that ncu had not done with."""
    _, begun, rest = log.rpartition("==PROF== Profiling")
    done = re.search(f"{DONE}|Application replay pass", rest)  # of which the log does not tell the end
    return rest if (begun or re.search(SLOW_LAUNCH, rest)) and not done else ""


def explain_sign(log: str) -> str:
    """For a run that was ended because ncu stood still on a launch."""
    if _ON_A_COLLECTIVE.match(_unfinished_launch(log)):
        return f"ncu made no progress on a communication kernel, so the run was ended. {_WAITS_FOR_PEER}"
    return (
        f"ncu warned that a launch takes too long and then made no progress, so the run was ended. {_WAITS_FOR_PEER} "
        "If the kernel is only slow, make its problem smaller or raise timeout_s, with which this wait grows."
    )


def explain_timeout(log: str, timeout_s: float, several_ranks: bool = False) -> str:
    start = f"The run passed its deadline of {timeout_s:g} s and was ended"
    stuck = _unfinished_launch(log)
    if _ON_A_COLLECTIVE.match(stuck) or re.search(SLOW_LAUNCH, stuck):
        return f"{start}. {_WAITS_FOR_PEER}"
    if _SLOW_REPLAY.search(log):
        return f"{start}. Replay was slow, because it saves the GPU's memory in the host's. {_SMALLER_REPLAY}"
    if stuck and several_ranks:
        return f"{start}, while ncu was still on one launch. {_WAITS_FOR_PEER}"
    if stuck and not re.search(DONE, log):
        return (
            f"{start}, while ncu was still on its first launch. If the program starts several processes, as for tensor "
            "parallelism, the kernel likely waits for a peer that ncu holds back: profile a run with one rank. "
            "Otherwise choose another kernel with kernel_filter, or give a slow replay a longer deadline."
        )
    cause = f"{start}. Raise timeout_s, or give the program less to do.{_program_tail(log.splitlines())}"
    if several_ranks:
        cause += " (If it ends without the profiler, a rank waits for a peer that ncu holds back: run one rank.)"
    return cause

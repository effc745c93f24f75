"""Runs a program once to time every launch, and once more, under ncu, to collect one launch in depth."""

import re
import shutil
from itertools import count
from pathlib import Path

from stallwise.backends.failures import RunError
from stallwise.backends.nvidia.capture.detect import counters_restricted, timeline_problem
from stallwise.backends.nvidia.capture.launch_filter import LaunchFilter, filter_for
from stallwise.backends.nvidia.capture.metric_set import MetricSet, metric_set_for
from stallwise.backends.nvidia.capture.ncu import Ncu, NothingProfiled
from stallwise.backends.nvidia.cupti.collect import TimelineUnavailable, record_timeline
from stallwise.backends.nvidia.failures import DENIED, GRAPH_REMEDY, UNKNOWN_METRIC, UNKNOWN_SECTION
from stallwise.backends.nvidia.launches import DURATION
from stallwise.backends.nvidia.report.container import outline
from stallwise.backends.nvidia.report.ranks import process_ranks
from stallwise.hosts.local import Host
from stallwise.schemas.capture import BINARIES_PART, TIMELINE_PART, CaptureRequest, Collected, Target
from stallwise.schemas.collectives import COLLECTIVE
from stallwise.schemas.errors import CaptureError, InputError, StallwiseError

SURVEY_LAUNCHES = 4000  # in ncu's survey, where each takes about 8 ms
# Under ncu launches run one at a time, so a collective would wait for its peers for ever.
_NOT_COLLECTIVES = f"regex:^(?!{COLLECTIVE})"
_NCU_OPTIONS = ("raw_metrics", "full_set", "cache_control", "replay_mode")
_METRIC_NAME = re.compile(r"[A-Za-z][\w.:]*")


def _check(request: CaptureRequest, host: Host) -> None:
    if not request.counters and (given := [name for name in _NCU_OPTIONS if getattr(request, name)]):
        raise InputError(f"With counters=false ncu is not run, so {' and '.join(given)} cannot apply. Leave one out.")
    if not request.counters and request.depth == "samples":
        raise InputError(
            "Stall samples need the GPU's counters, and are never derived. Leave counters=false out, or call "
            "analyze_instruction_hotspots, which models each line's cost without them."
        )
    if request.replay_mode == "application" and host.tasks > 1:
        raise InputError("replay_mode='application' would restart one rank without its peers. Leave it out.")
    if request.replay_mode == "application" and request.load:
        raise InputError("replay_mode='application' would restart the server without its `load`. Leave it out.")
    if request.depth == "trace":
        raise InputError("Thread traces exist only on AMD GPUs. On NVIDIA, call pc_sampling or profile_application.")
    if bad := [name for name in request.raw_metrics or [] if not _METRIC_NAME.fullmatch(name)]:
        raise InputError(f"{bad[0][:80]!r} is not a metric name. Give one name per item, such as dram__bytes.sum.")
    if request.command[0].startswith("-"):
        raise InputError("`command` starts with an option. Start it with the program to run.")


def survey(request: CaptureRequest, host: Host, folder: Path) -> Collected:
    _check(request, host)
    if problem := timeline_problem(host):
        reason = f"{problem.problem} {problem.remedy}"
    else:
        try:
            return record_timeline(request, host, folder)
        except TimelineUnavailable as error:
            reason = str(error)
            for part in (TIMELINE_PART, BINARIES_PART):
                shutil.rmtree(folder / part, ignore_errors=True)
    if request.timeline_only or not request.counters:
        raise CaptureError(reason)
    try:
        ncu = Ncu(request, host, folder)
    except CaptureError as error:
        raise CaptureError(f"{reason} {error}") from None
    collected = _survey_with_ncu(ncu)
    collected.runs += (folder / f"{TIMELINE_PART}.log").exists()
    collected.notes.append(f"ncu timed the launches one by one, so host time, copies and gaps are unknown. {reason}")
    return collected


def _survey_with_ncu(ncu: Ncu) -> Collected:
    request, host = ncu.request, ncu.host
    limit = request.launch_count or SURVEY_LAUNCHES
    host.progress("Timing every launch with ncu")
    outcome = ncu.run(
        "survey",
        [
            *("--metrics", DURATION, "--cache-control", "none"),
            *ncu.if_known("--import-sass", "no"),
            *("--kernel-name-base", "demangled", "--kernel-name", _NOT_COLLECTIVES),
        ],
        kill_after=limit,
    )
    notes, first = list(ncu.warnings), request.launch_skip
    if outcome.killed:
        notes.append(
            f"The first run covers only launches {first} to {first + limit - 1}, and the program was ended there. "
            "Use launch_skip, launch_count or range_name to look at another part."
        )
    if outcome.several_ranks:
        notes.append("Communication (NCCL, NVSHMEM) is not in these times: ncu would hang on it, so it is left out.")
    if outcome.unreported:
        notes.append(
            f"Ranks {outcome.unreported} are missing: they launched no kernel, or were ended before they wrote."
        )
    return Collected(parts=[outcome.path.name], ended_early=outcome.killed, notes=notes)


def _metric_options(ncu: Ncu, needed: MetricSet | None, raw_metrics: list[str]) -> list[str]:
    if needed is None:
        return ["--set", "full", *(["--metrics", ",".join(raw_metrics)] if raw_metrics else [])]
    return [
        *(word for section in needed.sections for word in ("--section", section)),
        *("--metrics", ",".join(dict.fromkeys([*needed.metrics, *raw_metrics]))),
        *([] if raw_metrics else ncu.if_known("--disable-extra-suffixes")),
    ]


def _deep_options(ncu: Ncu, target: Target) -> list[str]:
    request = ncu.request
    options = [
        *("--cache-control", request.cache_control or "all"),
        *("--replay-mode", request.replay_mode or "kernel"),
        *ncu.if_known("--import-source", "yes"),
        *("--kernel-name-base", "mangled", f"--kernel-name={target.symbol or target.kernel}"),
    ]
    if (ncu.folder / TIMELINE_PART).is_dir():  # which counted the launches after a cudaProfilerStop too
        options += ncu.if_known("--disable-profiler-start-stop")
    if request.interval:  # ncu samples every 2^(5 + n) cycles
        exponent = str(min(max(request.interval.bit_length() - 6, 0), 31))
        options += ncu.if_known("--warp-sampling-interval", exponent) or ["--sampling-interval", exponent]
    return options


def _unused_name(folder: Path) -> str:
    names = ("deep" if number == 1 else f"deep-{number}" for number in count(1))
    return next(name for name in names if not (folder / f"{name}.log").exists())


def _try_filters(ncu: Ncu, launch_filter: LaunchFilter, collected: Collected) -> bool:
    """Leaves the best report so far in `collected`, also when it raises. Returns whether a filter missed."""
    request, target = ncu.request, launch_filter.target
    metrics = list(request.raw_metrics or [])
    needed = None if request.full_set else metric_set_for(target.arch)
    # Filtering by shape lets the program run to its end, which this one may not have.
    attempts, missed = launch_filter.attempts(by_shape="per-launch-config" in ncu.help and target.due_s is None), False
    while attempts:
        collected.runs += 1
        ncu.host.progress("Collecting one launch in depth with ncu")
        try:
            options = [*_metric_options(ncu, needed, metrics), *_deep_options(ncu, target), *attempts[0].options]
            outcome = ncu.run(_unused_name(ncu.folder), options, attempts[0].kill_after, launch_filter.task)
            report = outcome.path
            collected.ended_early |= outcome.killed
        except NothingProfiled:
            report = None
        except RunError as error:
            lacking = [metric for metric in metrics if error.failure is UNKNOWN_METRIC and metric in error.line]
            if lacking:
                metrics = [metric for metric in metrics if metric not in lacking]
                collected.notes.append(f"This ncu or GPU lacks {', '.join(lacking)}, so it was dropped.")
            elif needed and error.failure in (UNKNOWN_METRIC, UNKNOWN_SECTION):
                needed = None  # every release knows its own full set
            else:
                raise
            continue
        attempts.pop(0)
        if report:
            outline(report)  # raises for a damaged one, which must not replace a good one
            collected.parts = [str(report.relative_to(ncu.folder))]
            if not attempts or launch_filter.matches(report):
                break
        missed = True
    return missed


def _not_seen(ncu: Ncu) -> CaptureError:
    same_runs = "Make the program launch the same kernels each time: fix its seed, and pin any autotuner."
    if (ncu.folder / TIMELINE_PART).is_dir():
        said = f"The timeline saw this kernel, but ncu did not when the program ran again. {GRAPH_REMEDY}"
    else:
        said = "The chosen kernel was not launched when the program ran again."
    return CaptureError(" ".join([said, same_runs, *ncu.warnings]))


def profile_launch(request: CaptureRequest, target: Target, host: Host, folder: Path) -> Collected:
    # An ncu that the user has named may be a wrapper that gains the right.
    if (folder / BINARIES_PART).is_dir() and "STALLWISE_NCU" not in host.env and counters_restricted(host):
        raise RunError(f"{DENIED.cause} {DENIED.remedy}", DENIED)
    ncu, launch_filter = Ncu(request, host, folder, target), filter_for(target, folder, host.tasks)
    settings = {"cache_control": request.cache_control or "all", "replay_mode": request.replay_mode or "kernel"}
    collected = Collected(runs=0, settings={"clock_control": "none", **settings})
    try:
        missed = _try_filters(ncu, launch_filter, collected)
    except StallwiseError as error:
        if not collected.parts:
            raise
        missed = True
        collected.notes.append(f"A further run, to find a launch more like the chosen one, failed. {error}")
    if not collected.parts:
        raise _not_seen(ncu)
    collected.notes += ncu.warnings
    if launch_filter.peers:
        doubt = "" if process_ranks(folder / collected.parts[0]) else " It may be another rank's."
        collected.notes.append(
            "One ncu follows all ranks and cannot single one out, so it replayed a few launches of this kernel; "
            f"the one nearest to the chosen launch was kept.{doubt}"
        )
    elif missed:
        collected.notes.append(
            "ncu saw other launches of this kernel than the first run, as when runs differ or it leaves out those of "
            "a CUDA graph; the nearest was taken."
        )
    if request.replay_mode == "application":
        collected.notes.append("Application replay started the program once more for each of ncu's passes.")
    return collected

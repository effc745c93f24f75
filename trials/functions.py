"""Checking and timing functions and KernelBench files, by a judge that runs in the user's interpreter."""

import json
import shlex
from contextlib import suppress
from pathlib import Path
from typing import Any

from stallwise.backends.registry import COLLECTORS
from stallwise.hosts.imports import installed_imports
from stallwise.hosts.interpreters import Interpreters
from stallwise.hosts.local import Host
from stallwise.hosts.shipping import ship_once
from stallwise.profiles.merge import read_profile
from stallwise.schemas.benchmark import PythonEntry, Tolerance, Trial, Trials
from stallwise.schemas.capture import Gpu
from stallwise.schemas.errors import CaptureError, InputError, StallwiseError

_START_S = 120  # for the interpreter and its imports
_RUNS_EACH = 4  # a candidate is timed in up to three processes, and its answers are computed once more
_LOG_CHARS = 600

_EVERY_CALL = "on new inputs, checked, after warm-up, in alternating order, each function in a process of its own."
_HOST = f"No array was on a GPU, so this is host work: the wall time of single calls {_EVERY_CALL}"
_QUEUED = f"GPU events around single calls, over all streams and from a cold L2 cache, {_EVERY_CALL}"
_WAITED = f"Single calls from a cold L2 cache until the GPU is idle, with launch latency, {_EVERY_CALL}"


def _entry(entry: PythonEntry, inputs: PythonEntry) -> dict[str, Any]:
    return {**entry._asdict(), "inputs_file": inputs.file, "inputs_name": inputs.name}


def _collector(gpu: Gpu | None, host: Host, folder: Path) -> dict[str, Any] | None:
    """Without one, no kernels are named."""
    with suppress(CaptureError):
        if gpu and (injection := COLLECTORS[gpu.vendor].injection):
            return injection(host, folder)._asdict()
    return None


def kernels_in(folder: Path) -> tuple[int | None, list[str]]:
    """The launches of one call, and their names with the most time first."""
    with suppress(StallwiseError):
        if folder.is_dir() and any(folder.iterdir()) and len(launches := read_profile(folder).launches):
            by_name = launches.groupby("kernel")["duration_us"].sum()
            return len(launches), list(by_name.sort_values(ascending=False).index)
    return None, []


def run_functions(
    baseline: PythonEntry,
    candidates: list[PythonEntry],
    inputs: PythonEntry | None,
    tolerance: Tolerance,
    python: str,
    gpu: Gpu | None,
    host: Host,
    folder: Path,
    interpreters: Interpreters,
) -> Trials:
    """`folder` is a draft in the store, which the GPU's machine sees too."""
    script = ship_once("stallwise.trials.standalone.judge", folder.parent.parent / "cache")
    job, result_file, problem = folder / "job.json", folder / "result.json", inputs or baseline
    task = {
        "baseline": {**_entry(baseline, problem), "is_baseline": True},
        "candidates": [_entry(entry, problem) for entry in candidates],
        "timeout_s": host.timeout_s,
        "options": {**tolerance.model_dump(), "widens": True, "shares_gpu": True},
        "collector": _collector(gpu, host, folder),
    }
    job.write_text(json.dumps(task))
    result_file.unlink(missing_ok=True)
    files = [host.cwd / entry.file for entry in (baseline, *candidates, inputs) if entry]
    timeout_s = _START_S + host.timeout_s * _RUNS_EACH * (len(candidates) + 1)
    arguments = [str(job), str(result_file)]
    finished = interpreters.run(
        host,
        python,
        script,
        arguments,
        installed_imports(files),
        folder / "judge.log",
        timeout_s,
        [file.parent for file in files],
    )
    if finished.code or not result_file.exists():
        cause = finished.lost or ("it ran out of time" if finished.timed_out else finished.output[-_LOG_CHARS:].strip())
        raise CaptureError(f"The benchmark did not finish in {python}: {cause}. `python` must be Python 3.9 or later.")
    result = json.loads(result_file.read_text())
    if "error" in result:
        name = ":".join(filter(None, baseline))
        how = f"It ran in {host.find(python) or python}; pass `python` for another interpreter."
        if not baseline.name:
            how += f" It was read as a KernelBench file; to run it as a script, write {shlex.join(['python', name])!r}."
        raise InputError(f"The baseline {name} or its inputs failed, so nothing was compared. {how} {result['error']}")
    launches, kernels = kernels_in(folder / "kernels-baseline")
    trials = [Trial(**trial) for trial in result["candidates"]]
    for index, trial in enumerate(trials):
        trial.launches, trial.kernels = kernels_in(folder / f"kernels-candidate-{index}")
    return Trials(
        timed_by="gpu" if result["gpu"] else "host",
        method=_HOST if not result["gpu"] else _QUEUED if result["queued"] else _WAITED,
        gpu=result["gpu"],
        baseline_times_us=result["baseline"]["times_us"],
        baseline_launches=launches,
        baseline_kernels=kernels,
        candidates=trials,
        notes=result["notes"],
    )

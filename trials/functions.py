"""Checking and timing functions and KernelBench files, by a judge that runs in the user's interpreter."""

import json
from importlib import resources
from pathlib import Path
from typing import Any

from stallwise.hosts.interpreters import Interpreters, installed_imports
from stallwise.hosts.local import Host
from stallwise.schemas.benchmark import PythonEntry, Tolerance, Trial, Trials
from stallwise.schemas.errors import CaptureError, InputError

_START_S = 120  # for the interpreter and its imports
_RUNS_EACH = 4  # a candidate is timed in up to three processes, and its answers are computed once more
_LOG_CHARS = 600

_EVERY_CALL = "on new inputs, checked, after warm-up, in alternating order, each function in a process of its own."
_HOST = f"No array was on a GPU, so this is host work: the wall time of single calls {_EVERY_CALL}"
_QUEUED = f"GPU events around single calls, over all streams and from a cold L2 cache, {_EVERY_CALL}"
_WAITED = f"Single calls from a cold L2 cache until the GPU is idle, with launch latency, {_EVERY_CALL}"


def _install(folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    for source in resources.files("stallwise.trials.standalone").iterdir():
        if source.name.endswith(".py"):
            (folder / source.name).write_bytes(source.read_bytes())
    return folder / "judge.py"


def _job(
    baseline: PythonEntry, candidates: list[PythonEntry], inputs: PythonEntry | None, tolerance: Tolerance, host: Host
) -> dict[str, Any]:
    problem = inputs if inputs and not inputs.name else baseline
    shared = {
        "inputs_file": inputs and inputs.file,
        "inputs_name": inputs and inputs.name,
        "problem_file": None if inputs and problem.name else problem.file,
    }
    return {
        "baseline": {**baseline._asdict(), **shared, "is_baseline": True},
        "candidates": [{**entry._asdict(), **shared} for entry in candidates],
        "timeout_s": host.timeout_s,
        **tolerance.model_dump(),
    }


def run_functions(
    baseline: PythonEntry,
    candidates: list[PythonEntry],
    inputs: PythonEntry | None,
    tolerance: Tolerance,
    python: str,
    host: Host,
    folder: Path,
    interpreters: Interpreters,
) -> Trials:
    """`folder` is scratch space that the GPU's machine sees too."""
    script, job, result_file = _install(folder / "judge"), folder / "job.json", folder / "result.json"
    job.write_text(json.dumps(_job(baseline, candidates, inputs, tolerance, host)))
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
        raise InputError(f"The baseline {name} or its inputs failed, so nothing was compared. {result['error']}")
    return Trials(
        timed_by="gpu" if result["gpu"] else "host",
        method=_HOST if not result["gpu"] else _QUEUED if result["queued"] else _WAITED,
        gpu=result["gpu"],
        baseline_times_us=result["baseline"]["times_us"],
        baseline_launches=result["baseline"].get("launches"),
        baseline_kernels=result["baseline"].get("kernels", []),
        candidates=[Trial(**trial) for trial in result["candidates"]],
        notes=result["notes"],
    )

"""Holds KernelBench problems against copies of themselves: python kernelbench_copies.py PROBLEM.py ...

None may be `wrong` or `failed`. The `python` on PATH needs PyTorch, and the machine an NVIDIA GPU.
"""

import shutil
import sys
import tempfile
import time
from pathlib import Path

import stallwise
from stallwise.hosts.local import user_environment
from stallwise.schemas.errors import StallwiseError

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.gpu_memory import peak_gpu_bytes

PYTHON = shutil.which("python", path=user_environment({})["PATH"]) or "python"


def judge_copy(problem: Path, folder: Path) -> str:
    shutil.copy(problem, folder / "problem.py")
    shutil.copy(problem, folder / "copy_of_it.py")
    try:
        reply = stallwise.benchmark(baseline="problem.py", candidates=["copy_of_it.py"], python=PYTHON, cwd=str(folder))
    except StallwiseError as error:
        return f"refused: {error}"
    (result,) = reply.results
    checked = "checked" if result.checked else "unchecked"
    return f"{result.verdict}, {checked}, {result.time_us} us, {result.speedup}x {result.reason or ''}"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for path in map(Path, sys.argv[1:]):
            started = time.monotonic()
            with peak_gpu_bytes() as peak:
                outcome = judge_copy(path, Path(scratch))
            print(f"{path.stem[:40]}: {time.monotonic() - started:.1f} s, {peak() / 1e9:.1f} GB, {outcome}", flush=True)

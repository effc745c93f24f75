"""Calls a user's function over and over, as the program that a profiler runs.

Arguments: the function's file and name, and the file and name of its inputs. A KernelBench file has an empty name.
"""

from __future__ import annotations

import sys
from typing import Any

from stallwise.trials.standalone.load import Entry, EntryError, step_aside
from stallwise.trials.standalone.seeds import seed_all

# A fixed number, so that a profiler finds the same launch in every run. The first few warm up.
CALLS = 30


def _wait(result: Any) -> None:
    if "jax" in sys.modules:
        sys.modules["jax"].block_until_ready(result)
    if "torch" in sys.modules and sys.modules["torch"].cuda.is_initialized():
        sys.modules["torch"].cuda.synchronize()
    if "cupy" in sys.modules and sys.modules["cupy"].is_available():
        sys.modules["cupy"].cuda.Device().synchronize()


def main(file: str, name: str, inputs_file: str, inputs_name: str) -> None:
    step_aside()
    try:
        entry = Entry(file, name, inputs_file or file, inputs_name)
        call, _ = entry.call, entry.inputs_function
    except EntryError as error:
        sys.exit(str(error))
    seed_all(0)
    arguments = entry.in_inputs_folder(entry.make_inputs)
    _wait(call(*arguments))
    for _ in range(CALLS - 1):
        result = call(*arguments)
    _wait(result)


if __name__ == "__main__":
    main(*sys.argv[1:])

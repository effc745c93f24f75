"""Makes the launch file of a surveyed launch, from the binary and the arguments that its own run left."""

import json
import shutil
from collections.abc import Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path

import pandas as pd

from stallwise.backends.nvidia.binary.launch_file import NAME
from stallwise.backends.nvidia.binary.sources import keep_sources
from stallwise.backends.nvidia.cupti.files import numbered, processes_in
from stallwise.backends.nvidia.cupti.kept import NOTES_SUFFIX, KeptLaunch, kept_launches, same_code
from stallwise.schemas.capture import BINARIES_PART, TIMELINE_PART
from stallwise.schemas.errors import CaptureError, InputError
from stallwise.schemas.profile import Profile
from stallwise.schemas.timeline import NO_ROW

CUBIN = "kernel.cubin"
_OLD_DRIVER = "This driver cannot tell a kernel's arguments. That takes driver 550 (CUDA 12.4) or later."
_GRAPH_CHANGED = (
    "The program changes its CUDA graphs after making them, so the arguments of this kernel's replays are unknown. "
    "Turn its graphs off for this run."
)
_NOT_NOTED = (
    "The arguments of this launch were not kept, as only a sample of them is. Leave `launch` out, widen the window, or "
    "give the program less to do."
)
_NOT_KEPT = (
    "This kernel's binary was not kept: the program loaded too much code, or the disk is full. Make room in the store, "
    "or put CUDA_MODULE_LOADING=LAZY in `env`."
)
_AMBIGUOUS = (
    "Several loaded modules hold different kernels of this name, and nothing tells which one ran. Rename the kernel, "
    "or load only one of them."
)


def _first_kept(survey: Profile, wanted: Sequence[int], symbol: str, folder: Path) -> tuple[int, KeptLaunch]:
    assert survey.timeline
    kernel, process_id = survey.launches["kernel"][wanted[0]], int(survey.launches["process"][wanted[0]])
    process = numbered(processes_in(folder / TIMELINE_PART))[process_id]
    if process.last("no_arguments"):
        raise CaptureError(_OLD_DRIVER)
    ops = survey.timeline.gpu_ops
    ops = ops[(ops["name"] == kernel) & (ops["process"] == process_id)].set_index("launch")
    replayed = ops["captured"] != NO_ROW
    calls = ops["captured"].where(replayed, ops["correlation"])  # those that gave the arguments
    kept = kept_launches(folder / BINARIES_PART / (process.path.stem + NOTES_SUFFIX), symbol, set(calls.tolist()))
    changed = replayed & (ops["correlation"] > (process.last("graph_changed") or float("inf")))
    rows = pd.Index(wanted)
    usable = rows[(calls.isin(list(kept)) & ~changed).loc[rows].to_numpy()]
    if usable.empty:
        raise CaptureError(_GRAPH_CHANGED if changed.loc[rows].any() else _NOT_NOTED)
    return int(usable[0]), kept[int(calls[usable[0]])]


def _cubin_of(kept: KeptLaunch, symbol: str) -> Path:
    cubins = [cubin for cubin in kept.cubins if cubin]
    if not cubins or len(cubins) < len(kept.cubins):
        raise CaptureError(_NOT_KEPT)
    if not same_code(cubins, symbol):
        raise CaptureError(_AMBIGUOUS)
    return cubins[0]


def keep_launch(survey: Profile, wanted: Sequence[int], cwd: Path, folder: Path) -> tuple[int, str]:
    """The first of one kernel's launches in one process whose arguments were kept, and the part that now holds it."""
    kernel = str(survey.launches.at[wanted[0], "kernel"])
    symbol = survey.symbols.get(kernel, kernel)
    names = ("launch" if number == 1 else f"launch-{number}" for number in count(1))
    part = next(folder / name for name in names if not (folder / name).exists())
    try:
        launch, kept = _first_kept(survey, wanted, symbol, folder)
        cubin = _cubin_of(kept, symbol)
        grid, block, duration_us = (survey.launches[column][launch] for column in ("grid", "block", "duration_us"))
        described = {
            "gpu": survey.device.name,
            "binary": CUBIN,
            "kernel": symbol,
            "grid": [int(size) for size in grid.split(",")],
            "block": [int(size) for size in block.split(",")],
            "dynamic_shared_bytes": kept.dynamic_shared_bytes,
            "arguments": kept.arguments,
            "allocations": kept.allocations,
            "duration_us": float(duration_us),
            "device": survey.device.model_dump(exclude_none=True),
        }
        part.mkdir()
        shutil.copyfile(cubin, part / CUBIN)
        (part / NAME).write_text(json.dumps(described), encoding="utf-8")
    except (OSError, ValueError) as error:
        raise CaptureError(
            f"The kernel's binary and arguments could not be stored ({error}). Make room in the store, and call again."
        ) from None
    with suppress(InputError):  # the reader says what is wrong with a binary
        keep_sources(part / CUBIN, cwd)
    return launch, part.name

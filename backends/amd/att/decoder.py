"""Raw .att files, decoded by the `rocprof_trace_decoder` of the ROCm install."""

import importlib
import os
import re
import sys
from dataclasses import dataclass
from glob import glob
from pathlib import Path
from types import ModuleType
from typing import Any

from stallwise.backends.amd.att.companions import Companions, warnings_in
from stallwise.backends.amd.att.dispatch import DispatchFolder
from stallwise.backends.amd.att.documents import damaged
from stallwise.backends.amd.att.listing import Line, read_code_json, read_stats
from stallwise.backends.amd.att.tree import Found, search
from stallwise.hosts.scratch import scratch_folder
from stallwise.schemas.errors import InputError

PACKAGE = "rocprof_trace_decoder"
DEFAULT_INSTALLS = "/opt/rocm*"
MAX_RAW_BYTES = 2 << 30  # the largest buffer that rocprofv3 accepts
_RAW_NAME = re.compile(r"(?P<process>.*?)(?P<agent>\d*)_shader_engine_(?P<engine>\d+)_(?P<dispatch>\d+)")


class NoDecoder(InputError):
    pass


@dataclass(frozen=True)
class _Run:
    """What the raw files of one dispatch have in common."""

    folder: Path
    process: str
    agent: str
    dispatch: int


def _no_decoder(path: Path, problem: str) -> NoDecoder:
    return NoDecoder(
        f"{path} is a raw thread trace, and {problem}. Pass the ui_output_* folder that rocprofv3 decoded it into, "
        "or set ROCM_PATH to an install of ROCm 10.0 or later, which has the decoder."
    )


def _import_decoder(path: Path) -> ModuleType:
    roots = [root for name in ("ROCM_HOME", "ROCM_PATH") if (root := os.environ.get(name))]
    roots += sorted(glob(DEFAULT_INSTALLS), reverse=True)
    folders = [str(package.parent) for root in roots for package in Path(root).glob(f"lib/python3*/*/{PACKAGE}")]
    original = list(sys.path)
    sys.path += folders
    try:
        return importlib.import_module(PACKAGE)
    except ImportError:
        raise _no_decoder(path, f"the decoder's Python package, {PACKAGE}, was not found") from None
    finally:
        sys.path[:] = original


def _library(package: ModuleType) -> Path | None:
    """The library of the package's own install, unless the user chose one. None leaves the search to the package."""
    if os.environ.get("ROCPROF_TRACE_DECODER_LIB") or not package.__file__:
        return None
    folders = Path(package.__file__).parents[3:4]  # lib/python3/site-packages/PACKAGE/__init__.py
    return next((path for lib in folders for path in sorted(lib.glob("librocprof-trace-decoder.so*"))), None)


def _runs(files: list[Path]) -> dict[_Run, dict[int, Path]]:
    """Each dispatch's files by engine."""
    runs: dict[_Run, dict[int, Path]] = {}
    for path in files:
        if path.stat().st_size > MAX_RAW_BYTES:
            raise InputError(f"{path} is over the limit of {MAX_RAW_BYTES >> 30} GiB. Trace a shorter launch.")
        if name := _RAW_NAME.fullmatch(path.stem):
            run = _Run(path.parent, name["process"], name["agent"], int(name["dispatch"]))
            runs.setdefault(run, {})[int(name["engine"])] = path
        else:
            runs[_Run(path.parent, path.stem, "", 0)] = {0: path}
    return dict(sorted(runs.items(), key=lambda item: item[0].dispatch))


def _listing(run: _Run) -> list[Line]:
    """The run's disassembly from an earlier decoding, beside its raw files or in the folder above them."""

    def listings(found: Found) -> list[Path]:
        return [*(folder / "code.json" for folder in found.decoded), *found.listings]

    beside = listings(search(run.folder, depth=1))
    own_name = f"ui_output_agent_{run.agent}_dispatch_{run.dispatch}"
    above = [run.folder.parent / own_name / "code.json", run.folder.parent / f"stats_{own_name}.csv"]
    own = [path for path in [*beside, *above] if own_name in (path.parent.name, path.stem[6:]) and path.is_file()]
    lines = {}
    for path in own[:1] or beside:
        for line in read_code_json(path) if path.name == "code.json" else read_stats(path):
            if not line.is_unresolved:
                lines[line.code_object, line.address, not line.is_symbol] = line
    return [lines[place] for place in sorted(lines)]


def _code(package: ModuleType, run: _Run, path: Path) -> dict[str, Any]:
    """The decoder needs every instruction's text. It gets that from a listing, or disassembles the code objects."""
    if lines := _listing(run):
        rows = [
            [line.isa, 0, index, line.source or "", line.code_object, line.address, 0, 0, 0, 0]
            for index, line in enumerate(lines)
        ]
        kernels = [
            {"name": line.isa.lstrip("; "), "codeobj": line.code_object, "address": line.address}
            for line in lines
            if line.is_symbol
        ]
        return {"code_index": package.CodeIndex.from_document({"code": rows, "kernels": kernels})}
    objects = [
        package.CodeObject(file, number)
        for number, files in Companions(run.folder, depth=0).code_objects().items()
        for file in files
        if file.name.startswith(run.process) or len(files) == 1
    ]
    if not objects:
        raise InputError(
            f"{path} is a raw thread trace, and the decoder cannot read it without the kernel's code. "
            "Keep it in the folder that rocprofv3 wrote, with its code objects or its stats CSV."
        )
    return {"code_objects": objects, "source_paths": []}


def _decode(package: ModuleType, run: _Run, files: dict[int, Path], output: Path) -> list[str]:
    first = next(iter(files.values()))
    if not any(path.stat().st_size for path in files.values()):
        raise damaged(first, "it is empty")
    try:
        package.Decoder(_library(package)).close()
    except OSError:
        raise _no_decoder(first, "the decoder's library, librocprof-trace-decoder.so, cannot be loaded") from None
    code = _code(package, run, first)
    notes: list[str] = []
    try:
        package.generate_att_outputs(
            [package.AttTrace(path, engine) for engine, path in files.items()],
            output_dir=output,
            lib_path=_library(package),
            formats="json",
            on_warning=lambda path, text: notes.extend(warnings_in(text)),
            **code,
        )
    except package.DecoderError as error:
        raise damaged(first if len(files) == 1 else first.parent, f"the decoder says {error}") from None
    except (OSError, RuntimeError) as error:  # such as a missing or failing llvm-objdump
        raise InputError(f"The decoder failed on {first} ({error}). Pass the ui_output_* folder instead.") from None
    return notes


def decode_raw(files: list[Path]) -> tuple[list[DispatchFolder], list[str]]:
    """The dispatches, and the decoder's warnings. Nothing is written beside the files."""
    package = _import_decoder(files[0])
    dispatches, notes = [], []
    for run, engines in _runs(files).items():
        with scratch_folder() as scratch:
            folder = Path(scratch)
            notes += _decode(package, run, engines, folder)
            dispatch = DispatchFolder(folder, read_code_json(folder / "code.json"), Companions(run.folder, depth=0))
            dispatches.append(dispatch.loaded())
    return dispatches, notes

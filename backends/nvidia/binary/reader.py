"""Reads a launch file and its cubin into a Profile whose counts are derived."""

import ctypes
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

from stallwise.backends.nvidia import opcodes
from stallwise.backends.nvidia.binary import launch_file
from stallwise.backends.nvidia.binary.counts import Counts, count
from stallwise.backends.nvidia.binary.cubin import Cubin
from stallwise.backends.nvidia.binary.launch_file import LaunchFile, parameter_block, read_launch
from stallwise.backends.nvidia.binary.listing import disassemble
from stallwise.backends.nvidia.binary.program import Program
from stallwise.backends.nvidia.binary.registers import Launch
from stallwise.backends.nvidia.binary.sources import sources_beside
from stallwise.backends.nvidia.binary.totals import totals
from stallwise.backends.nvidia.launches import build_code
from stallwise.backends.nvidia.metrics.work import WARP_SIZE
from stallwise.schemas.counters import Counters, Device, Pipe
from stallwise.schemas.errors import InputError
from stallwise.schemas.isa import Op
from stallwise.schemas.profile import (
    DERIVED_COLUMNS,
    INSTRUCTION_COLUMNS,
    Derivation,
    Disassembly,
    Measurement,
    Profile,
    launch_table,
)
from stallwise.schemas.units import clip, first_few

KEYS_SHOWN = 3


def _pipe(op: Op) -> Pipe | None:
    name = op.opcode.partition(".")[0]
    return None if name.startswith("U") else opcodes.PIPES.get(name) or opcodes.PIPES_OF_KINDS.get(op.kind)


def _demangled(symbol: str) -> str:
    """The C++ library is loaded already, for NumPy."""
    demangle = ctypes.CDLL("libstdc++.so.6")["__cxa_demangle"]
    demangle.restype = ctypes.c_char_p
    found = demangle(symbol.encode(errors="replace"), None, None, None) if symbol.startswith("_Z") else None
    return found.decode(errors="replace") if found else symbol


def _symbol(cubin: Cubin, given: str) -> str:
    """People may give the name as it stands in the source."""
    if given in (names := cubin.kernel_names):
        return given
    plain = [
        name for name in names if given in (full := _demangled(name), full.partition("(")[0].removeprefix("void "))
    ]
    return plain[0] if len(plain) == 1 else given


class _Derived:
    def __init__(self, path: Path, given: LaunchFile) -> None:
        self._given, self.cubin = given, Cubin(path.parent / given.binary.replace("\\", "/"))
        self.symbol = _symbol(self.cubin, given.kernel)
        kernel = self.cubin.kernel(self.symbol)
        arguments = parameter_block(path, given, kernel)
        self._launch = Launch(kernel, given.grid, given.block, given.dynamic_shared_bytes or 0, arguments)

    @cached_property
    def _program(self) -> Program:
        kernel = self._launch.kernel
        return Program(disassemble(self.cubin, kernel, self.symbol), kernel)

    @cached_property
    def _counts(self) -> Counts:
        return count(self._program, self._launch, self._given.allocations or [])

    @cached_property
    def code(self) -> Disassembly:
        listing, counts = self._program.listing, self._counts
        columns = pd.DataFrame(
            {name: each for name, each in counts.columns.items() if name in (*INSTRUCTION_COLUMNS, "lanes")}
        )
        columns["address"] = pd.Series(listing.addresses, dtype=object)
        columns["isa"] = listing.texts
        columns["frames"] = pd.Series(listing.frames, dtype=object)
        code = build_code(columns, pd.DataFrame())
        code.sources = sources_beside(self.cubin.path, {frame.file for chain in set(listing.frames) for frame in chain})
        further = counts.columns | {"pipe": np.array(list(map(_pipe, code.ops)))}
        table = pd.DataFrame({name: further[name] for name in DERIVED_COLUMNS})
        code.derivation = Derivation(self._launch.kernel.arch, table, counts.busiest_block)
        if counts.unknown:
            code.notes.append(f"Counts are unknown for {'; '.join(counts.unknown)}. Only counters can tell them.")
        return code

    def counters(self) -> Counters:
        return totals(self._launch, self._counts, self.code)


def _launch_file(path: Path) -> Path | None:
    if path.is_dir() and any(path.glob("*.ncu-rep*")):  # what was measured goes first
        return None
    file = path / launch_file.NAME if path.is_dir() else path
    return file if file.is_file() and launch_file.looks_like_one(file) else None


def companions(path: Path) -> list[Path]:
    with suppress(InputError, OSError):
        if _launch_file(path) == path:
            return [path.parent / read_launch(path).binary]
    return []


def read(path: Path) -> Profile | None:
    if not (file := _launch_file(path)):
        return None
    given = read_launch(file)
    derived = _Derived(file, given)
    name = _demangled(derived.symbol)
    unused = first_few([clip(key, 40) for key in given.model_extra or () if not key.startswith("_")], KEYS_SHOWN)
    grid, block = ([",".join(map(str, shape))] for shape in (given.grid, given.block))
    return Profile(
        given.device or Device(vendor="nvidia", name=given.gpu, wave_size=WARP_SIZE),
        launch_table(kernel=[name], duration_us=[given.duration_us], grid=grid, block=block),
        [Measurement(name, 0, given.duration_us, derived.counters, lambda: derived.code, derived=True)],
        notes=[f"These keys of {file.name} were not used: {unused}."] if unused else [],
        symbols={name: derived.symbol},
        files=[file, derived.cubin.path],
    )

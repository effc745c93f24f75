"""Reads a launch file and its cubin into a Profile whose counts are derived."""

import ctypes
from contextlib import suppress
from functools import cached_property
from math import prod
from pathlib import Path

import numpy as np
import pandas as pd

from stallwise.backends.nvidia.binary import launch_file
from stallwise.backends.nvidia.binary.accesses import SECTOR_BYTES
from stallwise.backends.nvidia.binary.counts import Counts, count
from stallwise.backends.nvidia.binary.cubin import Cubin
from stallwise.backends.nvidia.binary.launch_file import LaunchFile, parameter_block, read_launch
from stallwise.backends.nvidia.binary.listing import disassemble
from stallwise.backends.nvidia.binary.program import Program
from stallwise.backends.nvidia.binary.registers import Launch
from stallwise.backends.nvidia.binary.sources import sources_beside
from stallwise.backends.nvidia.launches import build_code
from stallwise.backends.nvidia.metrics.work import WARP_SIZE, work_in
from stallwise.backends.nvidia.operands import Values
from stallwise.schemas.counters import Counters, Device
from stallwise.schemas.errors import InputError
from stallwise.schemas.profile import (
    DERIVED_COLUMNS,
    INSTRUCTION_COLUMNS,
    Derivation,
    Disassembly,
    Measurement,
    Profile,
    launch_table,
)
from stallwise.schemas.units import ratio

NEGLIGIBLE = 0.05  # a total is given if the rows that are unknown can add no more than this share
RESERVED_SHARED_BYTES = 1024  # by the driver
_ARITHMETIC = ("fp16", "fp32", "fp64", "matrix")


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
        return Program(disassemble(self.cubin, kernel, self.symbol), kernel.external_functions)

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
        further = pd.DataFrame({name: counts.columns[name] for name in DERIVED_COLUMNS})
        code.derivation = Derivation(self._launch.kernel.arch, further, counts.unknown, counts.busiest_block)
        return code

    def _rows(self, spaces: tuple[str | None, ...], *kinds: str) -> Values:
        return np.array([op.space in spaces and op.kind in kinds for op in self._program.ops])

    def _total(self, name: str, rows: Values) -> float | None:
        total = float(self._counts.columns[name][rows].sum())
        return None if np.isnan(total) else total

    def _nearly_known(self, rows: Values) -> bool:
        executions = self._counts.columns["executions"][rows]
        return bool(
            self._counts.most_executions[rows][np.isnan(executions)].sum() <= NEGLIGIBLE * np.nansum(executions)
        )

    def counters(self) -> Counters:
        kernel, columns = self._launch.kernel, self._counts.columns
        loads, stores, atomics = (
            self._rows(("global", "generic", "texture"), kind) for kind in ("load", "store", "atomic")
        )
        shared = self._rows(("shared", "generic"), "load", "store", "atomic") | (columns["shared_passes"] > 0)
        passes, ideal = (self._total(name, shared) for name in ("shared_passes", "ideal_shared_passes"))
        counted, everything = ~np.isnan(columns["lanes"]), np.ones(len(loads), dtype=bool)
        reserved = RESERVED_SHARED_BYTES * kernel.includes_reserved_shared

        def efficiency_pct(rows: Values) -> float | None:
            return ratio(self._total("used_bytes", rows), self._total("global_sectors", rows), 100 / SECTOR_BYTES)

        def in_bytes(name: str, rows: Values) -> float | None:
            return ratio(self._total(name, rows), 1, SECTOR_BYTES)

        return Counters(
            derived=True,
            registers_per_thread=kernel.registers,
            shared_bytes_per_block=max(kernel.shared_bytes - reserved, 0) + self._launch.dynamic_shared_bytes,
            scratch_bytes_per_thread=kernel.stack_bytes,
            distinct_read_bytes=self._total("footprint_bytes", loads | atomics),
            written_bytes=self._total("footprint_bytes", stores | atomics),
            load_efficiency_pct=efficiency_pct(loads),
            store_efficiency_pct=efficiency_pct(stores),
            global_bytes=in_bytes("global_sectors", loads | stores | atomics),
            local_bytes=in_bytes(
                "local_sectors", self._rows(("local",), "load", "store") | (columns["local_sectors"] > 0)
            ),
            shared_passes=passes,
            shared_conflict_passes=None if passes is None or ideal is None else passes - ideal,
            work=work_in(self.code) if self._nearly_known(self._rows((None,), *_ARITHMETIC)) else None,
            waves=prod(self._launch.grid) * self._launch.warps_per_block,
            instructions=float(np.nansum(columns["executions"])) if self._nearly_known(everything) else None,
            active_lanes=ratio(self._total("lanes", counted), self._total("executions", counted)),
        )


def _launch_file(path: Path) -> Path | None:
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
    grid, block = ([",".join(map(str, shape))] for shape in (given.grid, given.block))
    return Profile(
        given.device or Device(vendor="nvidia", name=given.gpu, wave_size=WARP_SIZE),
        launch_table(kernel=[name], duration_us=[given.duration_us], grid=grid, block=block),
        [Measurement(name, 0, given.duration_us, derived.counters, lambda: derived.code, derived=True)],
        symbols={name: derived.symbol},
        files=[file, derived.cubin.path],
    )

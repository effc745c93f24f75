"""Reads .ncu-rep files through NVIDIA's `ncu_report`."""

import errno
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import pandas as pd

from stallwise.backends.nvidia.launches import (
    DURATION,
    INSTRUCTION_BYTES,
    INSTRUCTION_METRICS,
    NO_PASSES,
    PASSES,
    Launch,
    Values,
    build_code,
    build_profile,
    without_repeats,
)
from stallwise.backends.nvidia.metrics.counters import only_timed
from stallwise.backends.nvidia.report.container import PlainReport
from stallwise.backends.nvidia.report.inline import inline_chains
from stallwise.schemas.errors import DamagedError, InputError
from stallwise.schemas.profile import Disassembly, Frame, Profile

_STALL_PREFIX = "smsp__pcsamp_warps_issue_stalled_"
_BYTES_PER_SECTOR = "smsp__sass_average_data_bytes_per_sector_mem_global_op_ld.ratio"
_SIGNS_OF_CODE = ("inst_executed", "smsp__pcsamp_sample_count", _STALL_PREFIX + "selected")

T = TypeVar("T")


@contextmanager
def _refusing_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the binding raises whatever its native code threw
        if isinstance(error, MemoryError) or "bad_alloc" in str(error) or getattr(error, "errno", 0) == errno.ENOMEM:
            raise MemoryError from error
        raise DamagedError(
            f"{path} cannot be read as an Nsight Compute report ({error!s:.200}). If a newer ncu wrote it, upgrade "
            "the ncu-report package; otherwise it is damaged, so capture it again."
        ) from error


@dataclass
class _Action:
    """One launch in a report."""

    file: PlainReport
    report: Any  # an action is valid only while its report lives
    action: Any

    def symbol(self) -> str:
        return str(self.action.name(self.action.NameBase_MANGLED))

    def number(self, name: str) -> float | None:
        metric = self.action.metric_by_name(name)
        value = None if metric is None else metric.value()
        return value if isinstance(value, int | float) and math.isfinite(value) else None

    def shape(self, kind: str) -> str | None:
        sizes = [self.number(f"launch__{kind}_dim_{axis}") for axis in "xyz"]
        return ",".join(f"{size:.0f}" for size in sizes) if all(sizes) else None

    def values(self) -> Values:
        values = {name: self.action.metric_by_name(name).value() for name in self.action.metric_names()}
        return {
            name: value
            for name, value in values.items()
            if isinstance(value, str) or (isinstance(value, int | float) and math.isfinite(value))
        }

    def in_depth(self) -> bool:
        return (self.number(PASSES) or 0) > 1 or not only_timed(self.action.metric_names())

    def unmeasured(self) -> str | None:
        if self.number(PASSES) == 0:
            return NO_PASSES
        failed = self.action.metric_by_name(DURATION) is not None and not self.number(DURATION)
        return "it gives no valid duration, as after a fault" if failed else None

    def by_address(self, name: str) -> dict[int, int]:
        metric = self.action.metric_by_name(name)
        if metric is None or not metric.has_correlation_ids():
            return {}
        addresses = metric.correlation_ids()
        return {addresses.as_uint64(i): metric.as_uint64(i) for i in range(metric.num_instances())}

    def disassembly(self, addresses: set[int]) -> dict[int, str]:
        """The given instructions, and their neighbours that were never counted or sampled."""
        found: dict[int, str] = {}
        for start in sorted(addresses):
            for step in (INSTRUCTION_BYTES, -INSTRUCTION_BYTES):
                address = start if step > 0 else start + step
                while address >= 0 and address not in found and (text := self.action.sass_by_pc(address)):
                    found[address] = " ".join(text.split())
                    address += step
        return dict(sorted(found.items()))

    def frames(self, addresses: list[int]) -> list[tuple[Frame, ...]]:
        sources = {address - addresses[0]: self.action.source_info(address) for address in addresses}
        lines = {
            at: Frame(source.file_name(), source.line() or None)
            for at, source in sources.items()
            if source and source.file_name()
        }
        chains = inline_chains(self.file.path, self.symbol(), lines)
        return [chains.get(at, (lines[at],)) if at in lines else () for at in sources]

    def code(self) -> Disassembly | None:
        counts = {
            column: found
            for column, names in INSTRUCTION_METRICS.items()
            if (found := next(filter(None, map(self.by_address, names)), None))
        }
        reasons = [
            name
            for name in self.action.metric_names()
            if name.startswith(_STALL_PREFIX) and not name.endswith("_not_issued")
        ]
        stalls = {name.removeprefix(_STALL_PREFIX): self.by_address(name) for name in reasons}
        stalls = {reason: found for reason, found in stalls.items() if found}
        listing = self.disassembly({address for found in (*counts.values(), *stalls.values()) for address in found})
        if not listing:
            return None

        def table(columns: dict[str, dict[int, int]]) -> pd.DataFrame:
            filled = {name: [found.get(address, 0) for address in listing] for name, found in columns.items()}
            return pd.DataFrame(filled, index=range(len(listing)), dtype=float)

        columns = table(counts)
        columns["address"] = pd.Series(list(listing), dtype=object)
        columns["isa"] = list(listing.values())
        columns["frames"] = pd.Series(self.frames(list(listing)), dtype=object)
        columns = without_repeats(columns, self.number(_BYTES_PER_SECTOR))
        interval = self.number("smsp__pcsamp_interval_cycles")
        code = build_code(columns, table(stalls), f"{interval:.0f} cycles" if interval else None)
        code.sources = {name: text for name, text in dict(self.action.source_files()).items() if text}
        if self.number("smsp__pcsamp_dropped_bytes"):
            code.notes.append("ncu dropped samples, so shares are rough. Raise --warp-sampling-buffer-size.")
        return code

    def read_later(self, read: Callable[[], T]) -> T:
        with _refusing_damage(self.file.original):
            return read()

    def launch(self, process: int | None) -> Launch:
        has_code = any(self.action.metric_by_name(name) is not None for name in _SIGNS_OF_CODE)
        return Launch(
            self.action.name(self.action.NameBase_DEMANGLED),
            self.number(DURATION),
            self.shape("grid"),
            self.shape("block"),
            process,
            partial(self.read_later, self.values),
            self.in_depth(),
            partial(self.read_later, self.code) if has_code else None,
            unmeasured=self.unmeasured(),
        )


def read_report(path: Path) -> Profile:
    import ncu_report

    file = PlainReport(path)
    blocks = file.outline()
    if str(file.path).encode(errors="replace").decode() != str(file.path):
        raise InputError(f"NVIDIA's reader cannot open {str(path)!r}, whose path is not UTF-8. Rename or move it.")
    with _refusing_damage(path):
        report = ncu_report.load_report(str(file.path))
        actions = [_Action(file, report, action) for group in report for action in group]
        processes = blocks.processes if len(blocks.processes) == len(actions) else [None] * len(actions)
        launches = [action.launch(process) for action, process in zip(actions, processes, strict=True)]
        symbols = {launch.kernel: action.symbol() for launch, action in zip(launches, actions, strict=True)}
    if len(actions) < len(blocks.processes):
        raise DamagedError(
            f"{path} is damaged or incomplete: only {len(actions)} of its {len(blocks.processes)} launches can be "
            "read. Capture it again."
        )
    profile = build_profile(path, launches)
    profile.settings, profile.symbols = blocks.settings, symbols
    if not blocks.ends_well:
        profile.notes.append("The report ends early: it was cut short, or ncu was stopped. Launches may be missing.")
    return profile

"""How long each unit of the GPU is busy with each instruction of a derived launch."""

from functools import cached_property
from typing import get_args

import numpy as np

from stallwise.analysis.code.cost import Floats
from stallwise.analysis.derived.launch import DerivedLaunch
from stallwise.analysis.findings.calibration import hardware, timing
from stallwise.analysis.roofline import peaks
from stallwise.analysis.roofline.position import OVER_PEAK_PCT
from stallwise.schemas.counters import DataType, Pipe

_SOME_GBPS, _SOME_MATRIX_TFLOPS = 2000.0, 400.0  # for the waits on a GPU that has no rating
_PIPE_TYPES: dict[Pipe, tuple[DataType, int]] = {"fp32": ("fp32", 2), "fp64": ("fp64", 2), "fp16": ("fp16", 4)}


def _missed(held: Floats | float, capacity: float | None) -> Floats:
    """The share of some data that a cache has lost when it is wanted again. With no size known, none is claimed."""
    return np.asarray(np.clip(1 - (capacity or np.inf) / np.maximum(held, 1), 0, 1))


class Loads:
    """An access whose addresses are unknown counts as the cheapest that it can be."""

    def __init__(self, launch: DerivedLaunch) -> None:
        self.launch = launch
        self.sector_bytes = launch.device.traits.sector_bytes
        self.requests = launch.column("requests")
        self.atomics = launch.rows(("global", "generic"), "atomic")
        self._writes = launch.rows(("global", "generic", "local"), "store") | self.atomics
        self._local = launch.rows(("local",), "load", "store")
        widths = np.array([op.access_bytes or 0 for op in launch.code.ops]) * launch.device.traits.wave_size
        dense = self.requests * widths / self.sector_bytes
        self._local_sectors = np.where(launch.unknown("local_sectors"), dense, launch.column("local_sectors"))
        self.sectors = launch.column("global_sectors") + self._local_sectors

    @property
    def _local_bytes(self) -> float:
        """Of one block."""
        launch = self.launch
        return (
            (launch.counters.scratch_bytes_per_thread or 0)
            * launch.device.traits.wave_size
            * launch.waves
            / launch.blocks
        )

    @cached_property
    def l2_bytes(self) -> Floats:
        """What L1 passes on: every store, and the loads that it does not hold."""
        launch, requested = self.launch, self.sectors * self.sector_bytes
        distinct = launch.column("block_bytes") + launch.column("again_bytes")
        lost = launch.column("again_bytes") * _missed(
            launch.column("again_after_bytes") * launch.resident, launch.l1_bytes
        )
        # Each lane of a scattered access keeps a line to itself, until it has used the rest of it.
        lines = launch.column("lines") / np.maximum(self.requests, 1) * launch.resident * launch.waves / launch.blocks
        crowded = _missed(lines * hardware.SECTORS_PER_LINE * self.sector_bytes, launch.l1_bytes)
        loaded = launch.column("block_bytes") + lost + np.maximum(requested - distinct, 0) * crowded
        spilled = requested * _missed(self._local_bytes * launch.resident, launch.l1_bytes)
        copies = np.array([op.kind == "load" and not op.writes for op in launch.code.ops])
        return np.where(self._writes | copies, requested, np.where(self._local, spilled, loaded))

    @cached_property
    def dram_bytes(self) -> Floats:
        """Each byte once, and again where more has passed in between than L2 holds."""
        launch = self.launch
        capacity, at_once = (
            timing.L2_HOLDS * (launch.device.l2_bytes or 0),
            min(launch.blocks, launch.units * launch.room),
        )
        again = launch.column("again_bytes") * _missed(launch.column("again_after_bytes") * at_once, capacity)
        # Rows of the grid that run together fetch what they share once.
        swept = launch.column("resweep_bytes") * min(launch.grid[0] / at_once, 1)
        swept *= _missed(launch.column("resweep_after_bytes"), capacity)
        spilled = self.l2_bytes * self._local * _missed(self._local_bytes * at_once, capacity)
        return np.asarray(launch.column("footprint_bytes") + again + swept + spilled)

    def _lanes_per_cycle(self, pipe: Pipe) -> float:
        dtype, operations = _PIPE_TYPES.get(pipe, (None, 1))
        peak = dtype and peaks.peak_tflops(self.launch.device, "vector", dtype, self.launch.clock_mhz)
        return (
            peak * 1e6 / self.launch.clock_mhz / self.launch.units / operations
            if peak
            else timing.LANES_PER_CYCLE[pipe]
        )

    def _pipe_cycles(self, pipe: Pipe) -> Floats:
        launch = self.launch
        runs = launch.column("executions") * (launch.derivation.columns["pipe"] == pipe).to_numpy()
        if pipe != "matrix":
            return np.asarray(runs * launch.device.traits.wave_size / self._lanes_per_cycle(pipe) / launch.units)
        matrix = [each for each in launch.counters.work or [] if each.unit == "matrix"]
        us = sum(
            each.operations / (peaks.matrix_peak_tflops(launch.device, each.dtype) or _SOME_MATRIX_TFLOPS)
            for each in matrix
        )
        return np.asarray(runs / max(runs.sum(), 1) * us / 1e6 * launch.clock_mhz / timing.MATRIX_CLOCK_KEEPS)

    def _atomic_cycles(self) -> Floats:
        """Requests to one sector are served in turn, and so are the lanes of a request that share an address.

        Sectors share L2's slices unevenly, so the number that are served side by side grows only as their root.
        """
        launch = self.launch
        turns = (launch.column("global_sectors") + launch.column("same_address_lanes")) * self.atomics
        sectors = launch.column("footprint_bytes")[self.atomics].sum() / self.sector_bytes
        return np.asarray(turns * timing.ATOMIC_CYCLES / np.clip(np.sqrt(sectors), 1, timing.ATOMIC_SECTORS))

    def _l1_cycles(self) -> Floats:
        """A request takes a pass for each line, and L1 another to fill it. Even one without lanes takes a turn."""
        launch, line_bytes = self.launch, hardware.SECTORS_PER_LINE * self.sector_bytes
        passes = (
            np.maximum(launch.column("lines"), self.sectors / hardware.SECTORS_PER_LINE) + self.l2_bytes / line_bytes
        )
        passes = np.where(launch.column("shared_passes") > 0, launch.column("shared_passes"), passes)
        return np.maximum(passes / launch.units, self._pipe_cycles("load_store"))

    def _l2_cycles(self) -> Floats:
        launch = self.launch
        requests = launch.column("lines") * self.l2_bytes / np.maximum(self.sectors * self.sector_bytes, 1)
        partial = np.maximum(launch.column("global_sectors") - launch.column("ideal_global_sectors"), 0) * self._writes
        hits = np.maximum(self.l2_bytes / timing.L2_BYTES_PER_CYCLE, requests * timing.L2_REQUEST_CYCLES)
        misses = self.dram_bytes * timing.L2_MISS_COST / timing.L2_BYTES_PER_CYCLE
        return np.asarray((hits + misses + partial * timing.L2_PARTIAL_WRITE_CYCLES) / launch.units)

    @cached_property
    def cycles(self) -> dict[str, Floats]:
        """By unit and row, as a part of the launch's duration if the work were spread evenly."""
        launch, gbps = self.launch, peaks.peak_gbps(self.launch.device) or _SOME_GBPS
        found = {
            "issue": launch.column("executions") / timing.SCHEDULERS / launch.units,
            "l1": self._l1_cycles(),
            "l2": self._l2_cycles(),
            "dram": self.dram_bytes / gbps / 1e3 * launch.clock_mhz,
            "atomic": self._atomic_cycles(),
        }
        return found | {pipe: self._pipe_cycles(pipe) for pipe in (*timing.LANES_PER_CYCLE, "matrix")}

    def _outruns_dram(self) -> bool:
        time_us = self.launch.time_us
        pct = 100 * self.cycles["dram"].sum() / (time_us * self.launch.clock_mhz) if time_us else 0
        return bool(self.launch.is_known and self._fits_l2 and pct > OVER_PEAK_PCT)

    @property
    def _fits_l2(self) -> bool:
        return bool(0 < self.dram_bytes.sum() <= (self.launch.device.l2_bytes or 0))

    @property
    def notes(self) -> list[str]:
        if not (self._fits_l2 and self.launch.time_us):
            return []
        size = f"The launch's {self.dram_bytes.sum() / 1e6:.3g} MB fit in L2"
        if self._outruns_dram():
            return [
                f"{size}, and it moves them faster than DRAM could. So the cache was warm, and DRAM bytes are unknown."
            ]
        return [f"{size}. If the cache was warm, DRAM served fewer, so the memory roof cannot be judged."]

    def traffic(self) -> dict[str, object]:
        counters, cold = self.launch.counters, not self._outruns_dram()
        all_known = counters.global_bytes is not None and counters.local_bytes is not None
        written = float(self.dram_bytes[self._writes].sum())
        read = float(self.dram_bytes[~self._writes | self.atomics].sum())
        return {
            "read_bytes": read if cold and counters.distinct_read_bytes is not None else None,
            "written_bytes": written if cold and counters.written_bytes is not None else None,
            "least_dram_bytes": read + written,
            "l1_bytes": float(self.sectors.sum()) * self.sector_bytes if all_known else None,
            "l2_bytes": float(self.l2_bytes.sum()) * hardware.L2_BYTES_PER_BYTE if all_known else None,
        }

    def throughputs(self, time_us: float) -> dict[str, object]:
        pct = {
            unit: min(100 * rows.sum() / (time_us * self.launch.clock_mhz), 100) for unit, rows in self.cycles.items()
        }
        pipes = {pipe: pct[pipe] for pipe in get_args(Pipe) if pipe in pct}
        pipes["atomic"] *= hardware.ONE_ADDRESS_ATOMIC_LOAD
        return {
            "issue_pct": pct["issue"],
            "l1_throughput_pct": pct["l1"],
            "l2_throughput_pct": pct["l2"],
            "pipes_pct": pipes,
            "sm_throughput_pct": max(pct["issue"], *pipes.values()),
        }

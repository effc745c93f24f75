"""How long each unit of the GPU is busy with each instruction of a derived launch."""

from functools import cached_property
from typing import get_args

import numpy as np

from stallwise.analysis.code.cost import Floats
from stallwise.analysis.derived.launch import DerivedLaunch
from stallwise.analysis.findings.calibration import hardware, timing
from stallwise.analysis.roofline import peaks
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
        self.reads = launch.rows(("global", "generic", "texture"), "load")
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
        return np.asarray(runs / max(runs.sum(), 1) * us / 1e6 * launch.clock_mhz)

    def _atomic_cycles(self) -> Floats:
        """Requests to one line are served in turn, and so are the lanes of a request that share an address."""
        launch = self.launch
        turns = (launch.column("lines") + launch.column("same_address_lanes")) * self.atomics
        lines = launch.column("footprint_bytes")[self.atomics].sum() / (hardware.SECTORS_PER_LINE * self.sector_bytes)
        return np.asarray(turns * timing.ATOMIC_CYCLES / np.clip(lines, 1, timing.ATOMIC_LINES))

    @cached_property
    def cycles(self) -> dict[str, Floats]:
        """By unit and row, as a part of the launch's duration if the work were spread evenly."""
        launch = self.launch
        shared = np.where(launch.unknown("shared_passes"), self.requests, launch.column("shared_passes"))
        copies = shared > 0
        passes = np.maximum(launch.column("lines"), self.sectors / hardware.SECTORS_PER_LINE)
        passes += self.l2_bytes / (hardware.SECTORS_PER_LINE * self.sector_bytes)
        shuffles = self.requests * [op.kind == "shuffle" for op in launch.code.ops]
        gbps = peaks.peak_gbps(launch.device) or _SOME_GBPS
        partial = (
            np.maximum(self.sectors - launch.column("ideal_global_sectors") - self._local_sectors, 0) * self._writes
        )
        l2_bytes = (
            self.l2_bytes + partial * self.sector_bytes * timing.L2_STORE_COST + self.dram_bytes * timing.L2_MISS_COST
        )
        found = {
            "issue": launch.column("executions") / timing.SCHEDULERS / launch.units,
            "l1": (np.where(copies, shared, passes) + shuffles) / launch.units,
            "l2": l2_bytes / timing.L2_BYTES_PER_CYCLE / launch.units,
            "dram": self.dram_bytes / gbps / 1e3 * launch.clock_mhz,
            "atomic": self._atomic_cycles(),
        }
        return found | {pipe: self._pipe_cycles(pipe) for pipe in (*timing.LANES_PER_CYCLE, "matrix")}

    def figures(self) -> dict[str, object]:
        launch, counters = self.launch, self.launch.counters
        all_known = counters.global_bytes is not None and counters.local_bytes is not None
        written, read = (
            float(self.dram_bytes[self._writes].sum()),
            float(self.dram_bytes[~self._writes | self.atomics].sum()),
        )
        found: dict[str, object] = {
            "read_bytes": None if counters.distinct_read_bytes is None else read,
            "written_bytes": None if counters.written_bytes is None else written,
            "least_dram_bytes": read + written,
            "l1_bytes": float(self.sectors.sum()) * self.sector_bytes if all_known else None,
            "l2_bytes": float(self.l2_bytes.sum()) * hardware.L2_BYTES_PER_BYTE if all_known else None,
        }
        if not (launch.is_known and launch.time_us and counters.instructions):
            return found
        pct = {
            unit: min(100 * rows.sum() / (launch.time_us * launch.clock_mhz), 100) for unit, rows in self.cycles.items()
        }
        pipes = {pipe: pct[pipe] for pipe in get_args(Pipe) if pipe in pct}
        pipes["atomic"] *= hardware.ONE_ADDRESS_ATOMIC_LOAD
        return found | {
            "issue_pct": pct["issue"],
            "l1_throughput_pct": pct["l1"],
            "l2_throughput_pct": pct["l2"],
            "pipes_pct": pipes,
            "sm_throughput_pct": max(pct["issue"], *pipes.values()),
        }

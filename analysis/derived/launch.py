"""A launch whose counts are derived, and how its blocks fill the GPU."""

import math
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from stallwise.analysis.code.cost import Floats
from stallwise.analysis.findings.calibration import timing
from stallwise.analysis.roofline.products import identity
from stallwise.analysis.roofline.tables import residencies
from stallwise.schemas.counters import Device, OccupancyLimiter
from stallwise.schemas.errors import InputError
from stallwise.schemas.isa import OpKind, Space
from stallwise.schemas.profile import Measurement, Profile

# Waits are still worth modelling for a GPU that is not known, but no figure of the launch rests on these.
_SOME_UNITS, _SOME_MHZ, _SOME_ARCH = 100, 1700.0, "sm_90"


def completed_device(device: Device) -> Device:
    """What its name tells. A MIG instance's name does not tell its SMs."""
    if not (found := identity(device)) or "MIG" in (device.name or ""):
        return device
    rating, holds = found[0], residencies().get(found[0].arch)
    rated = {
        "arch": rating.arch,
        "units": rating.units,
        "max_clock_mhz": rating.clock_mhz,
        "l2_bytes": rating.l2_mib and rating.l2_mib << 20,
        "max_waves_per_unit": holds and holds.waves,
        "shared_bytes_per_unit": holds and holds.shared_kib << 10,
    }
    return device.model_copy(update={name: value for name, value in rated.items() if getattr(device, name) is None})


def _family(arch: str) -> str:
    return arch[:-1]


class DerivedLaunch:
    def __init__(self, profile: Profile, measured: Measurement) -> None:
        assert measured.counters and measured.code and measured.code.derivation and measured.launch is not None
        self.counters, self.code, self.derivation = measured.counters, measured.code, measured.code.derivation
        self.device, self.time_us = profile.device, measured.duration_us
        if _family(arch := self.device.arch or self.derivation.arch) != _family(self.derivation.arch):
            raise InputError(
                f"The binary is for {self.derivation.arch}, which cannot run on {self.device.name or 'this GPU'} "
                f"({arch}). Name the GPU that ran it in `gpu`, or compile it for this one."
            )
        self.grid = [int(size) for size in str(profile.launches.at[measured.launch, "grid"]).split(",")]
        self.blocks = math.prod(self.grid)
        self.waves = self.counters.waves or 1
        self.is_known = bool(self.device.units and self.device.max_clock_mhz and arch in residencies())
        self.holds = residencies().get(arch) or residencies()[_SOME_ARCH]
        self.units, self.clock_mhz = self.device.units or _SOME_UNITS, self.device.max_clock_mhz or _SOME_MHZ
        self._table = self.code.instructions.join(self.derivation.columns)

    def column(self, name: str) -> Floats:
        return np.asarray(self._table[name].fillna(0), dtype=np.float64)

    def unknown(self, name: str) -> NDArray[np.bool_]:
        return self._table[name].isna().to_numpy()

    def rows(self, spaces: tuple[Space, ...], *kinds: OpKind) -> NDArray[np.bool_]:
        return np.array([op.space in spaces and op.kind in kinds for op in self.code.ops])

    @cached_property
    def _blocks_per_unit(self) -> dict[OccupancyLimiter, int]:
        waves, registers = round(self.waves / self.blocks), self.counters.registers_per_thread or 1
        per_wave = timing.REGISTER_STEP * math.ceil(registers * self.device.traits.wave_size / timing.REGISTER_STEP)
        shared = (self.counters.shared_bytes_per_block or 0) + self.holds.reserved_shared_bytes
        shared = timing.SHARED_STEP_BYTES * max(math.ceil(shared / timing.SHARED_STEP_BYTES), 1)
        limits: dict[OccupancyLimiter, int] = {
            "registers": timing.REGISTERS_PER_SCHEDULER // per_wave * timing.SCHEDULERS // waves,
            "shared_memory": (self.holds.shared_kib << 10) // shared,
            "block_size": self.holds.waves // waves,
            "block_slots": self.holds.blocks,
        }
        if full := [name.replace("_", " ") for name, blocks in limits.items() if not blocks]:
            raise InputError(
                f"One block of this launch needs more {full[0]} than an SM has, so it cannot have run. Correct `block` "
                "or `dynamic_shared_bytes`."
            )
        return limits

    @property
    def room(self) -> int:
        """For blocks, on one unit."""
        return min(self._blocks_per_unit.values())

    @property
    def resident(self) -> float:
        """The blocks on a unit that has work, over the launch. The last round of blocks may be a thin one."""
        each = max(self.blocks / self.units, 1)
        rounds = math.ceil(each / self.room)
        return each / rounds if rounds == 1 else (each / rounds + self.room) / 2

    @property
    def busy_units(self) -> float:
        """The share that has work, on average. The launch lasts as long as its fullest unit, and its longest block."""
        each = self.blocks / self.units
        return min(each / math.ceil(each), each / self.derivation.busiest_block, 1)

    @property
    def l1_bytes(self) -> float:
        """What shared memory leaves of it."""
        return (self.holds.l1_kib << 10) - self.resident * (self.counters.shared_bytes_per_block or 0)

    @property
    def notes(self) -> list[str]:
        if not self.is_known:
            named = (
                f"{self.device.name[:60]!r} is not a GPU whose SMs are known" if self.device.name else "No GPU is named"
            )
            return [f"{named}, so no load or gain is given. Put its model in the launch file's `gpu`, such as H100."]
        return [] if self.time_us else ["The launch has no `duration_us`, so no load or gain is given."]

    def figures(self) -> dict[str, object]:
        limit_pct = 100 * self.room * self.waves / self.blocks / self.holds.waves
        if not self.is_known:
            return {}
        return {
            "blocks_per_unit": self._blocks_per_unit,
            "occupancy_limit_pct": limit_pct,
            "gpu_utilization_pct": 100 * self.busy_units,
        }

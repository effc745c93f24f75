"""A GPU's peaks, for captures that do not state them and for rooflines without a capture."""

import math
from typing import get_args

from stallwise.analysis.roofline.products import (
    candidates,
    identity,
    may_be_unnamed_partition,
    share_of_memory,
    share_of_units,
)
from stallwise.analysis.roofline.tables import Rating, Unit, architectures
from stallwise.schemas.counters import DataType, Device

UNITS: tuple[Unit, ...] = get_args(Unit)
DATA_TYPES: tuple[DataType, ...] = get_args(DataType)
ROUNDING = 0.005  # between two products' figures for the same rate
WHOLE_MEMORY = 0.75  # of the rated bandwidth; no partition has more than half
DOUBLED = 1.75  # of the rated bandwidth; GB10 gives its transfer rate as its memory clock


def _times(*factors: float | None) -> float | None:
    return math.prod(factor or 0 for factor in factors) or None


def _agreed(figures: list[float | None]) -> float | None:
    first = figures[0] if figures else None
    same = first and all(each and math.isclose(each, first, rel_tol=ROUNDING) for each in figures)
    return first if same else None


def is_derived(device: Device) -> bool:
    """Whether its compute peaks are its own units x clock x the architecture's rate, for want of a rating."""
    return not identity(device)


def _derived_tflops(device: Device, unit: Unit, dtype: DataType, clock_mhz: float | None) -> float | None:
    architecture = architectures().get(device.arch)
    rate = architecture.figure(unit, dtype) if architecture else None
    return _times(rate, device.units, clock_mhz or device.max_clock_mhz, 1e-6)


def peak_tflops(device: Device, unit: Unit, dtype: DataType, clock_mhz: float | None = None) -> float | None:
    """The dense peak at `clock_mhz`, or else at the rated or highest clock. None if neither rated nor derivable."""

    def scaled(rating: Rating) -> float | None:
        speed = clock_mhz / rating.rated_clock_mhz(unit, dtype) if clock_mhz else 1.0
        return _times(rating.figure(unit, dtype), share_of_units(device, rating), speed)

    if found := identity(device):
        return _agreed([scaled(rating) for rating in found])
    return _derived_tflops(device, unit, dtype, clock_mhz)


def matrix_peak_tflops(device: Device, dtype: DataType, clock_mhz: float | None = None) -> float | None:
    return peak_tflops(device, "matrix", dtype, clock_mhz)


def _gbps_as(device: Device, rating: Rating) -> float | None:
    stated = device.peak_gbps
    if stated and stated < WHOLE_MEMORY * rating.gbps:
        return stated
    if stated and stated > DOUBLED * rating.gbps:
        stated = rating.gbps
    if not stated and may_be_unnamed_partition(device, rating):
        return None
    return _times(stated or rating.gbps, share_of_memory(device, rating))


def peak_gbps(device: Device) -> float | None:
    """From the capture, or else as rated. A partition gets its share, also where the capture states the whole."""
    found = candidates(device)
    return _agreed([_gbps_as(device, rating) for rating in found]) if found else device.peak_gbps


def _names(found: list[Rating]) -> str:
    return " or ".join(rating.name for rating in found)


def describe(device: Device, unit: Unit, dtype: DataType, clock_mhz: float | None = None) -> str:
    """What a figure from `peak_tflops` assumes."""
    units = device.traits.say("$SMs")
    if not (found := identity(device)):
        clock = f"the measured {clock_mhz:.0f}" if clock_mhz else f"its highest clock, {device.max_clock_mhz:.0f}"
        rate = architectures()[device.arch].figure(unit, dtype)
        return (
            f"dense {dtype} {unit} peak derived from the GPU's {device.units} {units} at {clock} MHz "
            f"and {device.arch}'s {rate:.0f} operations a cycle"
        )
    rating = found[0]
    clock = f"the measured {clock_mhz:.0f}" if clock_mhz else f"{rating.rated_clock_mhz(unit, dtype):.0f}"
    part = f", scaled to {device.units} of its {rating.units} {units}" if share_of_units(device, rating) != 1 else ""
    needs = f", which takes {means}; else half" if (means := rating.needs.get(unit, {}).get(dtype)) else ""
    return f"dense {dtype} {unit} rating of the {_names(found)} at {clock} MHz{part}{needs}"


def bandwidth_caveat(device: Device) -> str | None:
    """Where `peak_gbps` is neither the capture's own figure nor the rating of a product that the capture names."""
    found, gbps = candidates(device), peak_gbps(device)
    if not gbps or gbps == device.peak_gbps:
        return None
    if (share := share_of_memory(device, found[0]) or 1.0) < 1:
        return (
            f"This GPU is taken to be a partition of the {_names(found)}, so the DRAM peak is derived as "
            f"1/{1 / share:.3g} of the whole. Partitions that share their memory can pass it."
        )
    if is_derived(device):
        return (
            f"The capture names no product. The DRAM peak is derived: it is that of the {_names(found)}, whose "
            f"{device.traits.say('$SMs')} and clock this GPU has. Pass peak_gbps if that is wrong."
        )
    return None

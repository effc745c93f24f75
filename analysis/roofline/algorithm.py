"""The roofline of what an algorithm needs, from the user's counts for one block."""

from dataclasses import dataclass
from typing import Any

from stallwise.analysis.launches.selection import Subject, size_of
from stallwise.analysis.roofline import peaks
from stallwise.analysis.roofline.position import NEAR_ROOF_PCT, Overrides, measured_clock, rates
from stallwise.analysis.roofline.products import device_named
from stallwise.analysis.roofline.tables import Unit
from stallwise.schemas.counters import Counters, DataType, Device
from stallwise.schemas.errors import InputError
from stallwise.schemas.roofline import AlgorithmRoofline, Roofline, RooflinePoint
from stallwise.schemas.units import ratio

_VECTOR_TYPES = ("fp32", "fp64")


@dataclass(frozen=True)
class BlockWork:
    flops: float | None  # per block
    moved_bytes: float | None
    blocks: int | None = None
    time_us: float | None = None
    unit: Unit | None = None

    def total(self, per_block: float | None) -> float | None:
        return None if per_block is None else per_block * (self.blocks or 1)

    def unit_for(self, dtype: DataType) -> Unit:
        """Narrow types are taken to run on the matrix units."""
        return self.unit or ("vector" if dtype in _VECTOR_TYPES else "matrix")


def _rated_peak(
    device: Device, dtype: DataType, unit: Unit, clock_mhz: float | None
) -> tuple[float | None, str | None]:
    peak = peaks.peak_tflops(device, unit, dtype, clock_mhz)
    return peak, peaks.describe(device, unit, dtype, clock_mhz) if peak else None


def _peak_in_capture(
    device: Device, counters: Counters, dtype: DataType, unit: Unit
) -> tuple[float | None, str | None]:
    for each in counters.work or []:
        if (each.unit, each.dtype) == (unit, dtype) and each.peak_tflops:
            return each.peak_tflops, f"the capture's {dtype} {unit} peak"
    return _rated_peak(device, dtype, unit, measured_clock(device, counters))


def _classified(needed: AlgorithmRoofline) -> AlgorithmRoofline:
    shares = {"compute": needed.compute_pct, "memory": needed.bandwidth_pct}
    known = [share for share in shares.values() if share is not None]
    if known and max(known) >= NEAR_ROOF_PCT:
        needed.bottleneck = "compute" if needed.compute_pct == max(known) else "memory"
    elif len(known) == len(shares):
        needed.bottleneck = "latency"
    needed.roofline_pct = max(known) if needed.bottleneck else None
    return needed


def algorithm_alone(work: BlockWork, overrides: Overrides) -> AlgorithmRoofline:
    """With no capture: the peaks are the named GPU's, or the user's."""
    both_given = overrides.peak_tflops and overrides.peak_gbps
    device = device_named(overrides.gpu_model) if overrides.gpu_model and not both_given else None
    peak_tflops, basis = overrides.peak_tflops, "peak_tflops as given" if overrides.peak_tflops else None
    if device and work.flops and not peak_tflops:
        if not overrides.dtype:
            raise InputError("The compute peak depends on the data type. Pass `dtype`, such as bf16 or fp32.")
        peak_tflops, basis = _rated_peak(device, overrides.dtype, work.unit_for(overrides.dtype), None)
        if not peak_tflops:
            kind = f"{overrides.dtype} {work.unit}" if work.unit else overrides.dtype
            raise InputError(f"No {kind} peak is known for {device.name}. Check `dtype`, or pass peak_tflops.")
    peak_gbps = overrides.peak_gbps or (peaks.peak_gbps(device) if device else None)
    figures = rates(work.total(work.flops), work.total(work.moved_bytes), work.time_us, peak_tflops, peak_gbps)
    return _classified(AlgorithmRoofline(**figures, dtype=overrides.dtype, peak_basis=basis))


def algorithm_beside_capture(
    work: BlockWork, overrides: Overrides, subject: Subject, done: Roofline
) -> AlgorithmRoofline:
    """Over the launch's time in the program. A count that the user left out is the hardware's."""
    dtype = overrides.dtype or (done.main_dtype if work.unit else None) or done.dtype
    peak_tflops, basis = done.peak_tflops, done.peak_basis
    if (
        dtype
        and dtype != "mixed"
        and not overrides.peak_tflops
        and (dtype != done.dtype or work.unit or not peak_tflops)
    ):
        counters = subject.counters or Counters()
        peak_tflops, basis = _peak_in_capture(overrides.device(subject), counters, dtype, work.unit_for(dtype))
    flops, moved = work.total(work.flops), work.total(work.moved_bytes)
    figures = rates(
        done.flops if flops is None else flops,
        done.moved_bytes if moved is None else moved,
        work.time_us or subject.duration_us or subject.counted_us,
        peak_tflops,
        done.peak_gbps,
    )
    figures |= {
        "flops_done_per_needed": ratio(done.flops, flops),
        "bytes_moved_per_needed": ratio(done.moved_bytes, moved),
    }
    return _classified(AlgorithmRoofline(**figures, dtype=dtype, peak_basis=basis if peak_tflops else None))


def expression_caveats(work: BlockWork, needed: AlgorithmRoofline, subject: Subject | None) -> list[str]:
    found = []
    if (needed.compute_pct or 0) > 100:
        found.append(
            f"flops_expr gives {needed.compute_pct:.4g}% of the compute peak, which cannot be. Likely causes: "
            "it counts the whole grid and is multiplied by grid_blocks again, the time was taken without "
            "synchronising, or `dtype` or `unit` is wrong."
        )
    if (needed.bandwidth_pct or 0) > 100:
        found.append(
            f"The bytes come to {needed.bandwidth_pct:.4g}% of the peak bandwidth, so they cannot all come from DRAM. "
            "Likely causes: blocks share data through the L2 cache (count each byte once), the data stays cached "
            "between launches, or the time was taken without synchronising."
        )
    blocks = size_of(subject.grid) if subject else None
    if work.blocks is None and blocks and blocks > 1:
        found.append(f"The expressions were taken as totals. If they are per block, pass grid_blocks={blocks}.")
    elif work.blocks and blocks and work.blocks not in (1, blocks):
        found.append(f"grid_blocks is {work.blocks}, but the launch has {blocks} blocks; right only if blocks loop.")
    return found


def point_fields(needed: AlgorithmRoofline) -> dict[str, Any]:
    return needed.model_dump(include=set(RooflinePoint.model_fields), exclude_none=True)


def filled_in(done: Roofline, needed: AlgorithmRoofline, operator: str | None = None) -> Roofline:
    """The expressions, or an operator's formula, stand in for counts that the capture lacks."""
    lacks_flops = done.flops is None and needed.flops is not None
    lacks_bytes = done.moved_bytes is None and needed.moved_bytes is not None
    if not (lacks_flops or lacks_bytes):
        return done
    counted = {
        "bottleneck": done.bottleneck or needed.bottleneck,
        "main_dtype": done.main_dtype if needed.dtype == "mixed" else None,
    }
    note = "The capture lacks a count that an expression gives, so the main figures rest on the expressions."
    if operator:
        note = (
            f"The capture lacks counters, so the operations and bytes are those that {operator} needs for its shapes."
        )
    return done.model_copy(update={**point_fields(needed), **counted, "warnings": [*done.warnings, note]})

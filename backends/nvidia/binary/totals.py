"""The figures of a whole launch, from its instructions' derived counts."""

from math import prod

import numpy as np

from stallwise.backends.nvidia.binary.accesses import SECTOR_BYTES
from stallwise.backends.nvidia.binary.counts import Counts
from stallwise.backends.nvidia.binary.registers import Launch
from stallwise.backends.nvidia.metrics.work import WARP_SIZE, work_in
from stallwise.backends.nvidia.operands import Values
from stallwise.schemas.counters import Counters
from stallwise.schemas.profile import Disassembly
from stallwise.schemas.units import ratio

NEGLIGIBLE = 0.05  # a total is given if the rows that are unknown can add no more than this share
RESERVED_SHARED_BYTES = 1024  # by the driver, for each block


def _sum(values: Values, most: Values) -> float | None:
    """`most` bounds each row that is unknown."""
    known = float(np.nansum(values))
    return known if most[np.isnan(values)].sum() <= NEGLIGIBLE * known else None


def totals(launch: Launch, counts: Counts, code: Disassembly) -> Counters:
    kernel, columns, runs = launch.kernel, counts.columns, counts.most_executions
    sized = np.array([bool(op.access_bytes) for op in code.ops])
    most_sectors = np.where(sized | (runs == 0), np.fmin(columns["lanes"], WARP_SIZE * runs), np.inf)

    def rows(spaces: tuple[str | None, ...], *kinds: str) -> Values:
        return np.array([op.space in spaces and op.kind in kinds for op in code.ops])

    def in_sectors(name: str, chosen: Values, scale: float = 1) -> float | None:
        return _sum(columns[name][chosen] * scale, most_sectors[chosen] * SECTOR_BYTES)

    def efficiency_pct(chosen: Values) -> float | None:
        return ratio(in_sectors("used_bytes", chosen), in_sectors("global_sectors", chosen, SECTOR_BYTES), 100)

    loads, stores, atomics = (rows(("global", "generic", "texture"), kind) for kind in ("load", "store", "atomic"))
    local = rows(("local", "generic"), "load", "store")
    shared = rows(("shared", "generic"), "load", "store", "atomic") | (columns["shared_passes"] > 0)
    passes, ideal = (
        _sum(columns[name][shared], most_sectors[shared]) for name in ("shared_passes", "ideal_shared_passes")
    )
    arithmetic, counted = rows((None,), "fp16", "fp32", "fp64", "matrix"), ~np.isnan(columns["lanes"])
    work, all_work = work_in(code), _sum(columns["executions"][arithmetic], runs[arithmetic]) is not None
    # Blackwell's products take their size from a descriptor.
    unsized_products = runs[rows((None,), "matrix")].any() and not any(each.unit == "matrix" for each in work)
    instructions = _sum(columns["executions"], runs)
    lanes = ratio(columns["lanes"][counted].sum(), columns["executions"][counted].sum())
    declared = max(kernel.shared_bytes - RESERVED_SHARED_BYTES * kernel.includes_reserved_shared, 0)
    of_the_launch = Counters(
        derived=True,
        underived=counts.unknown + ["the size of its matrix products"] * bool(unsized_products and all_work),
        registers_per_thread=kernel.registers,
        shared_bytes_per_block=declared + launch.dynamic_shared_bytes,
        scratch_bytes_per_thread=kernel.stack_bytes,
        waves=(waves := prod(launch.grid) * launch.warps_per_block),
    )
    if counts.calls_out > NEGLIGIBLE * waves:  # as a lone printf is not
        return of_the_launch
    return Counters(
        **of_the_launch.model_dump(exclude_defaults=True),
        distinct_read_bytes=in_sectors("footprint_bytes", loads | atomics),
        written_bytes=in_sectors("footprint_bytes", stores | atomics),
        load_efficiency_pct=efficiency_pct(loads),
        store_efficiency_pct=efficiency_pct(stores),
        global_bytes=in_sectors("global_sectors", loads | stores | atomics, SECTOR_BYTES),
        local_bytes=in_sectors("local_sectors", local, SECTOR_BYTES),
        shared_passes=passes,
        shared_conflict_passes=None if passes is None or ideal is None else passes - ideal,
        work=work if all_work and not unsized_products else None,
        instructions=instructions,
        most_instructions=float(runs.sum()) if np.isfinite(runs.sum()) else None,
        active_lanes=instructions and lanes,
    )

"""The scope's operations and bytes, by family, and as a share of what the GPU could do in the wall time."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from stallwise.analysis.operators.kernels import family_of
from stallwise.analysis.operators.roofs import MATRIX_FAMILIES
from stallwise.analysis.operators.work import work_of
from stallwise.analysis.timeline.charges import gpu_charges
from stallwise.analysis.timeline.nesting import named
from stallwise.analysis.timeline.scope import Scope
from stallwise.analysis.timeline.wall_time import in_use
from stallwise.schemas.counters import Device
from stallwise.schemas.program import Arithmetic, FamilyTime
from stallwise.schemas.timeline import NO_ROW, Timeline
from stallwise.schemas.units import percent

MOST = 0.5
LITTLE, MUCH = 0.05, 0.25  # of the time of the products that were counted
SUMS = ["gpu_us", "flops", "bytes", "least_us", "counted_us", "rated_us"]
CONVENTION = (
    "Products, convolutions and attention that ran, over {} in the wall time. "
    "Recomputation counts, and causal attention counts half."
)
_TORCH = re.compile(r"\b(at|aten)::|^_ZN2at|^triton_(poi|red|per)_")  # in an operator's name or a kernel's
_MAY_MULTIPLY = re.compile(r"gemm|matmul|(\b|_)b?mm(\b|_)|conv(?!ert)|att(entio)?n|flash|fmha|sdpa|cutlass", re.I)


def counted_work(scope: Scope, device: Device) -> pd.DataFrame:
    """gpu_charges with the columns of work_of, scaled alike.

    counted_us is the time that has a formula, and rated_us the time that has a least time too.
    """
    charges = gpu_charges(scope)
    work = work_of(scope.timeline, device).take(charges.index.to_numpy())
    scaled = {name: work[name] * charges["work"] for name in ("flops", "bytes", "least_us")}
    return charges.assign(
        **{name: work[name] for name in ("operator", "family", "dtype", "peak_tflops")},
        **scaled | {"least_us": scaled["least_us"].clip(upper=charges["gpu_us"])},
        counted_us=charges["gpu_us"] * (work["flops"].notna() | work["bytes"].notna()),
        rated_us=charges["gpu_us"] * work["least_us"].notna(),
    )


def roofline_pct(sums: Any) -> float | None:
    """Of a row of SUMS. A small part with a formula does not speak for the rest."""
    return percent(sums.least_us, sums.rated_us) if sums.rated_us > MOST * sums.gpu_us else None


def figures_of(sums: Any) -> dict[str, Any]:
    """The count of a sliver of the time would pass for that of the whole."""
    values = {name: getattr(sums, name) for name in ("flops", "bytes")}
    is_sliver = sums.counted_us < LITTLE * sums.gpu_us
    counts = {name: None if is_sliver or np.isnan(value) else round(value) for name, value in values.items()}
    return {"gpu_us": sums.gpu_us, **counts, "roofline_pct": roofline_pct(sums)}


def _family(sums: Any) -> FamilyTime:
    lacking_pct = round(percent(sums.gpu_us - sums.counted_us, sums.gpu_us, 0))
    return FamilyTime(family=sums.Index, **figures_of(sums), no_formula_pct=lacking_pct or None)


@dataclass(frozen=True)
class Counts:
    figures: Arithmetic
    families: list[FamilyTime]  # none without operators
    is_least: bool = False  # work without a formula may add to flops_pct
    reason: str | None = None  # why flops_pct is unknown, and the remedy

    @property
    def lacks(self) -> str | None:
        return self.reason and f"flops_pct (MFU) is unknown: {self.reason}"


def _since_recorded(scope: Scope, work: pd.DataFrame) -> tuple[pd.DataFrame, float]:
    """The work and the wall time, less what was launched before the recording began."""
    earlier, covered = work.index.isin(scope.work.rows[: scope.work.offsets[scope.work.backlog]]), scope.covered
    if not earlier.any():
        return work, covered.wall_ns / 1e3
    end_ns = scope.timeline.gpu_ops["end_ns"].to_numpy()[work.index[earlier]].max()
    before_ns = covered.stretches.within(covered.stretches.starts[:1], np.array([end_ns])).sum()
    return work[~earlier], (covered.wall_ns - before_ns) / 1e3


def _uncounted_us(scope: Scope, work: pd.DataFrame) -> tuple[float, float]:
    """The time of the work without a formula that seems to multiply matrices, and of the work that may."""
    ops = scope.timeline.gpu_ops.take((work := work[work["flops"].isna()]).index.to_numpy())
    names = [
        name for name in ops["name"].dropna().unique() if family_of(name) == "product" or _MAY_MULTIPLY.search(name)
    ]
    unknown = (work["family"] == "other") & ops["kind"].isin(["kernel", "graph"])
    seems = work["family"].isin(MATRIX_FAMILIES) | (unknown & ops["name"].isin(names))
    return float(work["gpu_us"][seems].sum()), float(work["gpu_us"][seems | unknown].sum())


def how_to_record(timeline: Timeline) -> str:
    """Operators, with their shapes and modules."""
    if not timeline.exact_lines:
        return (
            "Trace the program with torch.profiler, with record_shapes=True and with_stack=True. On NVIDIA, "
            "analyze_timeline with `command` records all of that, also inside graphs."
        )
    if timeline.window_ns:
        return "They are recorded in a few steps only, so widen the window, or mark it with cudaProfilerStart."
    return "" if len(timeline.operators) else "Unless a warning says why, pass the program as `command` again."


def _against_peaks(scope: Scope, work: pd.DataFrame) -> tuple[float | None, bool, str | None]:
    """flops_pct, whether it is only a lower bound, and else why it is unknown."""
    work, wall_us = _since_recorded(scope, work)
    products = work[work["family"].isin(MATRIX_FAMILIES) & work["flops"].notna()]
    counted_us, (seems_us, may_us) = products["gpu_us"].sum(), _uncounted_us(scope, work)
    if scope.lacks_work or wall_us <= 0:
        return None, False, "GPU work is missing from the recording."
    if seems_us > MUCH * counted_us or may_us > counted_us:
        said = f"{may_us / work['gpu_us'].sum():.0%} of the GPU time has no formula, and may be products."
        if work["gpu_us"][(work["operator"] == NO_ROW) & (work["family"] == "other")].sum() > MOST * may_us:
            said += f" Most of that has no operator. {how_to_record(scope.timeline)}"
        return None, False, said.strip()
    lacks_peaks = work["counted_us"].any() and not work["rated_us"].any()
    if products["gpu_us"][products["peak_tflops"].isna()].sum() > LITTLE * counted_us or (
        lacks_peaks and not counted_us
    ):
        return (
            None,
            False,
            "this GPU's peaks are not known, nor is roofline_pct. roofline and write_report take `gpu_model`.",
        )
    if not counted_us:
        return None, False, "no product, convolution or attention ran."
    gpus = in_use(work["gpu_us"].groupby(scope.timeline.gpu_ops["device"].to_numpy()[work.index]).sum())
    share = float(100 * (products["flops"] / products["peak_tflops"]).sum() / 1e6 / wall_us / len(gpus))
    if share > 100:
        return None, False, "the counts exceed the GPU's peak, so work is missing or the peak is another GPU's."
    return share, may_us > LITTLE * counted_us, None


def counts_of(scope: Scope, device: Device, peak_tflops: float | None = None) -> Counts:
    """`peak_tflops` replaces the peaks of all types in flops_pct."""
    timeline = scope.timeline
    is_torch = named(timeline, _TORCH.search).any()  # JAX's operators are whole functions
    work = counted_work(scope, device) if is_torch else None
    if work is None or ((work["operator"] == NO_ROW) & work["family"].isin(["other", "communication"])).all():
        why = f"no operator is known for the work in scope. {how_to_record(timeline)}".strip()
        return Counts(Arithmetic(), [], reason=why if is_torch or scope.work.ops_named(_TORCH.search).any() else None)
    sums = work.groupby("family")[SUMS].sum(min_count=1).sort_values("gpu_us", ascending=False)
    share, is_least, reason = _against_peaks(scope, work.assign(peak_tflops=peak_tflops) if peak_tflops else work)
    if not timeline.operators["inputs"].notna().any():
        reason = f"the capture's operators have no shapes. {how_to_record(timeline)}"
    least = "At least this, as work without a formula may add to it. " if is_least else ""
    peaks = "the peak that was given" if peak_tflops else "their types' dense peaks"
    figures = Arithmetic(
        flops_pct=share,
        flops_basis=None if share is None else least + CONVENTION.format(peaks),
        no_formula_pct=percent((work["gpu_us"] - work["counted_us"]).sum(), work["gpu_us"].sum()),
    )
    return Counts(figures, [_family(each) for each in sums.itertuples()], is_least, reason)

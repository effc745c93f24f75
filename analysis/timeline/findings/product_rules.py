"""A library's products that are far below their roof because of their shapes."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from stallwise.analysis.findings.calibration import fit, hardware, threshold
from stallwise.analysis.timeline.findings.attention import unfused_attention
from stallwise.analysis.timeline.findings.gpu_work import (
    duration_of,
    longest,
    of_width,
    operators_around,
    share_of,
    sizeable,
    sped_up,
    streaming_us,
    time_evidence,
    time_of,
)
from stallwise.analysis.timeline.findings.replay import Mask, Times
from stallwise.analysis.timeline.findings.rule import Candidate, figure
from stallwise.analysis.timeline.findings.step import TypicalStep
from stallwise.schemas.findings import Evidence
from stallwise.schemas.timeline import Tensor

_MATRIX_PRODUCT = re.compile(r"aten::(mm|addmm|bmm|baddbmm|_addmm_activation)")
_UNALIGNED_KERNEL = re.compile(r"tensorop_.*gemm.*_align[12]\b|f16.*gemm.*_align4\b")


@dataclass(frozen=True)
class Product:
    """Two matrices, or two batches of them."""

    left: Tensor
    right: Tensor

    @property
    def unaligned(self) -> int | None:
        """The largest size along which memory is contiguous, and whose rows do not begin at a multiple of 16 bytes."""
        sizes = [self.right.shape[-1]]  # the result's
        for factor in (self.left, self.right):
            *_, rows, columns = factor.shape
            sizes.append(rows if factor.strides and factor.strides[-1] != 1 else columns)
        each_bytes = hardware.WORD_BYTES if self.left.dtype == "float32" else hardware.HALF_BYTES
        multiple = hardware.WIDEST_ACCESS_BYTES // each_bytes
        return max((size for size in sizes if size % multiple and size > multiple), default=None)

    @property
    def tiles(self) -> int:
        *batch, rows, _ = self.left.shape
        return math.prod(batch) * math.ceil(rows / fit.MATRIX_TILE) * math.ceil(self.right.shape[-1] / fit.MATRIX_TILE)

    def __str__(self) -> str:
        return f"{list(self.left.shape)} by {list(self.right.shape)}"


def _candidates(step: TypicalStep) -> Mask:
    """Products on the vector units and those of attention have fixes that come first."""
    on_matrix_units = of_width(step, "narrow") | of_width(step, "matrix_fp32")
    return step.of_family("product") & on_matrix_units & sizeable(step) & ~unfused_attention(step).ops


def _reachable_us(step: TypicalStep) -> Times:
    """What the library takes for as much work in a good shape."""
    tflops = step.work["peak_tflops"].to_numpy(float) * step.device.traits.product_reach
    return np.asarray(np.maximum(step.work["flops"].to_numpy(float) / tflops / 1e6, streaming_us(step)))


def _products(step: TypicalStep, ops: Mask) -> Iterator[tuple[int, Product]]:
    for op in np.flatnonzero(ops).tolist():
        name, inputs = next(iter(operators_around(step, op)), ("", ()))
        matrices = [each for each in inputs if isinstance(each, Tensor) and len(each.shape) > 1]
        # A bias comes before the factors, and a tensor for the result after them.
        factors = matrices[1:] if "add" in name and inputs[0] is next(iter(matrices), None) else matrices
        if _MATRIX_PRODUCT.fullmatch(name) and len(factors) >= hardware.FACTORS_PER_PRODUCT:
            yield op, Product(factors[0], factors[1])


def _roof_evidence(step: TypicalStep, ops: Mask, what: str) -> list[Evidence]:
    share = step.work["least_us"].to_numpy(float)[ops].sum() / time_of(step, ops)
    return time_evidence(step, ops, what) + ([figure("their share of the roof", 100 * share, "%")] if share > 0 else [])


def unaligned_products(step: TypicalStep) -> Candidate | None:
    replay, candidates, reachable = step.replay, _candidates(step), _reachable_us(step)
    slow = candidates & (replay.duration > threshold.FAR_BELOW_ROOF * reachable + hardware.LEAST_LAUNCH_US)
    products = {op: each for op, each in _products(step, slow) if each.unaligned}
    shown = np.isin(np.arange(len(candidates)), list(products))
    ops = shown | (candidates & np.isnan(reachable) & step.named(lambda name: bool(_UNALIGNED_KERNEL.search(name))))
    if not ops.any():
        return None
    size, padded, example = "the odd size", "a multiple of 8", ""
    if (product := products.get(longest(step, ops))) and (odd := product.unaligned):
        multiple = fit.PADDED_MULTIPLE if odd * threshold.SLIGHT > fit.PADDED_MULTIPLE else hardware.ALIGNED_ELEMENTS
        size, padded = f"the size {odd:,}", f"{math.ceil(odd / multiple) * multiple:,}"
        example = f" The longest is {product}."
    durations = np.where(shown, reachable + hardware.LEAST_LAUNCH_US, sped_up(step, fit.ALIGNMENT_GAIN))
    place = step.place_of(step.ops["stack"], replay.duration * ops)
    return Candidate(
        cause="slow_operator",
        words={"size": size, "padded": padded},
        fixed=replay.with_durations(ops, durations),
        place=place,
        during=step.running(ops),
        occurrences=int(ops.sum()),
        evidence=_roof_evidence(step, ops, "unaligned products"),
        mechanism=f"Products with a size that is not a multiple of 8 take {duration_of(step, ops)} of a step, because "
        f"the library's fastest kernels need rows that begin every 16 bytes.{example}{place.share_note}",
        keywords=["alignment", "padding", "vocabulary size"],
    )


def thin_products(step: TypicalStep) -> Candidate | None:
    """No small product comes near its roof, so these must be much further from it."""
    replay, units, reachable = step.replay, step.device.units or 0, _reachable_us(step)
    slow = _candidates(step) & (replay.duration > threshold.THIN_BELOW_ROOF * reachable + threshold.TINY_KERNEL_US)
    products = {
        op: each for op, each in _products(step, slow) if each.tiles < threshold.MOST * units and not each.unaligned
    }
    ops = np.isin(np.arange(len(step.ops)), list(products))
    if share_of(step, ops) < threshold.NOTABLE:
        return None
    product, place = products[longest(step, ops)], step.place_of(step.ops["stack"], replay.duration * ops)
    batched = replay.calls_of(ops & np.append(False, ops[:-1]) & ~step.replayed)
    return Candidate(
        cause="slow_operator",
        case="thin",
        fixed=replay.with_durations(ops, reachable + hardware.LEAST_LAUNCH_US).without_calls(batched),
        place=place,
        during=step.running(ops),
        occurrences=int(ops.sum()),
        evidence=_roof_evidence(step, ops, "thin products"),
        mechanism=f"Products that are too thin to fill the GPU take {duration_of(step, ops)} of a step. The longest is "
        f"{product}, whose result has {product.tiles} tiles of {fit.MATRIX_TILE} by {fit.MATRIX_TILE} for {units} "
        f"{step.device.traits.say('$SMs')}.{place.share_note}",
        keywords=["batched product", "batch size", "tile quantization"],
    )

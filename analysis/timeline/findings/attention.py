"""Where a step does attention in several kernels, and how long one fused kernel would take."""

import math
import re
from dataclasses import dataclass

import numpy as np

from stallwise.analysis.caching import once_each
from stallwise.analysis.findings.calibration import fit, hardware, threshold
from stallwise.analysis.roofline.peaks import peak_tflops
from stallwise.analysis.timeline.findings.gpu_work import in_role, of_width, operators_around, share_of, sizeable
from stallwise.analysis.timeline.findings.replay import Mask, Replay, Rows, Times
from stallwise.analysis.timeline.findings.step import TypicalStep
from stallwise.schemas.timeline import NO_ROW, Tensor

_CAUSAL = re.compile(r"masked_fill|triu_tril")  # most masks that are made so
_MATH_OPERATOR = re.compile(r"_scaled_dot_product_attention_math")
_MATH_FRAME = re.compile(r" (scaled_dot_product_attention|sdpa_attention_forward)$")
_LINEAR_OPERATOR, _LINEAR_FRAME = re.compile(r"^aten::(linear|addmm)$"), re.compile(r"torch/nn/modules/linear\.py ")


@dataclass(frozen=True)
class Unfused:
    """The runs of kernels from attention's first product to its last. Each array has a value for each operation."""

    run: Rows  # numbered from 1; 0 outside them
    forward: Mask
    on_math: Mask  # scaled_dot_product_attention wrote it out, and not the program
    flops: Times  # of its run's products, as a fused kernel would do them in whole tiles; NaN without shapes

    @property
    def ops(self) -> Mask:
        return self.run > 0


def _tiled_share(step: TypicalStep, first: int, softmax: int) -> float | None:
    """How much more a fused kernel computes. None if the softmax is not over what the product gave."""
    (_, factors), (_, scores) = (next(iter(operators_around(step, op)), ("", ())) for op in (first, softmax))
    shapes = [each.shape for each in factors if isinstance(each, Tensor) and len(each.shape) > 1]
    if len(shapes) < hardware.FACTORS_PER_PRODUCT or not scores or not isinstance(scores[0], Tensor):
        return 1.0
    (*batch, queries, _), keys = shapes[-2], shapes[-1][-1]
    if not 0 < math.prod((*batch, queries, keys)) == math.prod(scores[0].shape):
        return None
    return math.prod(math.ceil(size / fit.ATTENTION_TILE) * fit.ATTENTION_TILE / size for size in (queries, keys))


@once_each
def unfused_attention(step: TypicalStep) -> Unfused:
    """A product, a softmax and a product, with only elementwise work between. Backward there are two on each side."""
    count = len(step.ops)
    run, forward, on_math = np.zeros(count, np.int64), np.zeros(count, bool), np.zeros(count, bool)
    flops, softmax = np.full(count, np.nan), in_role(step, "softmax")
    if step.framework != "torch" or not softmax.any():
        return Unfused(run, forward, on_math, flops)
    operators, stacks = step.ops["operator"], step.ops["stack"]
    products, copies = step.of_family("product"), step.of_family("layout")
    batched = products & ~step.in_operator(_LINEAR_OPERATOR, operators) & ~step.with_frame(_LINEAR_FRAME, stacks)
    between = step.of_family("elementwise", "reduction") | copies | in_role(step, "pointwise") | ~sizeable(step)
    anchors = np.flatnonzero(products | softmax | ~between)
    backward = step.named(lambda name: "backward" in name.lower())
    # Only the math back end's softmax guards against rows that are all masked.
    math_signs = step.named(lambda name: "isneginf" in name)
    math_signs |= step.in_operator(_MATH_OPERATOR, operators) | step.with_frame(_MATH_FRAME, stacks)
    causal = step.named(lambda name: bool(_CAUSAL.search(name)))
    # A batched product needs its heads in order, and the math back end also scales, casts and makes a mask.
    line = np.where((operators != NO_ROW) | math_signs, stacks, NO_ROW)

    def goes_with(op: int, product: int) -> bool:
        free = 0 <= op < count and between[op] and not (run[op] or products[op] or softmax[op])
        return bool(free and (copies[op] or line[op] == line[product] != NO_ROW))

    done, pending = step.work["flops"].to_numpy(float), list[tuple[float, bool]]()
    for number, place in enumerate(np.flatnonzero(softmax[anchors]).tolist(), 1):
        reach = 2 if (is_backward := backward[anchors[place]]) else 1
        around = anchors[place - reach : place + reach + 1]
        if not reach <= place < len(anchors) - reach or not batched[sides := np.delete(around, reach)].all():
            continue
        first, end = int(around[0]), int(around[-1]) + 1
        while goes_with(first - 1, around[0]):
            first -= 1
        while goes_with(end, around[-1]):
            end += 1
        if is_backward and pending:  # the backward pass meets them in reverse
            tiled, is_math = pending.pop()
        elif not is_backward and (share := _tiled_share(step, int(around[0]), int(anchors[place]))):
            tiled = share * (hardware.CAUSAL_SHARE if causal[first:end].any() else 1)
            pending.append((tiled, is_math := bool(math_signs[first:end].any())))
        else:
            continue
        run[first:end], forward[first:end], on_math[first:end] = number, not is_backward, is_math
        flops[first:end] = done[sides].sum() * tiled * (hardware.RECOMPUTED_ATTENTION if is_backward else 1)
    return Unfused(run, forward, on_math, flops)


def has_narrow_inputs(step: TypicalStep, ops: Mask) -> bool:
    """Whether this attention is given 16 bits. The math back end widens them, so the other products tell as well."""
    narrow, others = of_width(step, "narrow"), step.of_family("product") & ~ops
    return bool((narrow & ops).any() or share_of(step, narrow) > threshold.MOST * share_of(step, others))


def with_fused_attention(step: TypicalStep, replay: Replay, found: Unfused, ops: Mask, narrow: bool) -> Replay:
    """Each of these runs as one kernel: a flash kernel in 16 bits, and otherwise the memory-efficient one."""
    if narrow:
        tflops, keeps = (peak_tflops(step.device, "matrix", "fp16") or np.nan) * fit.FLASH_REACHES, fit.FLASH_KEEPS
    else:
        tflops, keeps = (
            (peak_tflops(step.device, "vector", "fp32") or np.nan) * fit.FP32_FUSED_REACHES,
            fit.FP32_FUSED_KEEPS,
        )
    total = np.maximum(np.bincount(found.run, step.replay.duration)[found.run], 1e-9)
    fused_us = np.where(np.isnan(by_work := found.flops / tflops / 1e6), total * keeps, by_work)
    left = np.maximum(fused_us, threshold.TINY_KERNEL_US) / total
    merged = ops & (np.diff(found.run, prepend=0) == 0) & ~step.replayed
    return replay.with_durations(ops, step.replay.duration * left).without_calls(replay.calls_of(merged))

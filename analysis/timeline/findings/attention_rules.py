"""Attention that passes its whole matrix of scores through memory, or runs on a slower kernel than it could."""

import re

import numpy as np

from stallwise.analysis.findings.calibration import fit, hardware
from stallwise.analysis.roofline.peaks import peak_tflops
from stallwise.analysis.timeline.findings.attention import (
    Unfused,
    has_narrow_inputs,
    unfused_attention,
    with_fused_attention,
)
from stallwise.analysis.timeline.findings.gpu_work import (
    duration_of,
    in_role,
    longest,
    operators_around,
    sizeable,
    sped_up,
    time_evidence,
)
from stallwise.analysis.timeline.findings.replay import Mask, Replay
from stallwise.analysis.timeline.findings.rule import Candidate
from stallwise.analysis.timeline.findings.step import TypicalStep
from stallwise.schemas.timeline import Tensor

_SDPA = "aten::scaled_dot_product_attention"
_OWNERS = {
    "attention_weights": re.compile(r"torch/nn/functional\.py multi_head_attention_forward$"),
    "eager_attention": re.compile(r"transformers/models/.* eager_attention_forward$"),
}
_TRANSFORMERS = re.compile(r"transformers/.* sdpa_attention_forward$")
_EFFICIENT_IN_16_BITS = re.compile(r"fmha_cutlass[FB]_b?f16")
_KEYWORDS = ["FlashAttention", "scaled_dot_product_attention"]


def _fused(step: TypicalStep, found: Unfused, ops: Mask) -> Replay:
    return with_fused_attention(step, step.replay, found, ops, has_narrow_inputs(step, ops))


def written_out_attention(step: TypicalStep) -> Candidate | None:
    found = unfused_attention(step)
    ops = found.ops & ~found.on_math
    calls = len(np.unique(found.run[ops & found.forward]))
    # Without shapes, a single softmax between two products may be anything.
    if not calls or (calls == 1 and np.isnan(found.flops[ops]).all()):
        return None
    weights = step.replay.duration * (ops & found.forward)
    place = step.place_of(step.ops["stack"], weights)
    owners = (case for case, sign in _OWNERS.items() if step.mentions(sign, step.ops["stack"], weights))
    return Candidate(
        cause="unfused_kernels",
        case=next(owners, "attention"),
        fixed=_fused(step, found, ops),
        place=place,
        during=step.running(ops),
        occurrences=calls,
        evidence=time_evidence(step, ops, "kernels of written-out attention"),
        mechanism=f"Attention is written out as a product, a softmax and a product, which take "
        f"{duration_of(step, ops)} of a step. Its whole matrix of scores goes through memory at each "
        f"stage.{place.share_note}",
        keywords=_KEYWORDS,
        measured=not np.isnan(found.flops[ops]).any(),
    )


def _obstacle(step: TypicalStep, op: int, on_math: bool) -> tuple[str | None, str]:
    """What in its inputs keeps a faster kernel from serving this call: a case of the advice, and a sentence."""
    inputs = next((inputs for name, inputs in operators_around(step, op) if name == _SDPA), ())
    query, key, value, mask, *_ = (*inputs, None, None, None, None)
    if not (isinstance(query, Tensor) and isinstance(key, Tensor) and isinstance(value, Tensor) and query.shape):
        return "attention_unexplained", "The capture does not show its inputs."
    wide, masked, head = query.dtype == "float32", isinstance(mask, Tensor), query.shape[-1]
    strided = any(each.strides and each.strides[-1] != 1 for each in (query, key, value))
    grouped = len(query.shape) == len(key.shape) == hardware.ATTENTION_DIMENSIONS and query.shape[1] != key.shape[1]
    obstacles = (
        (query.dtype == "float64", None, ""),  # double_precision has the fix
        (not on_math and head > hardware.FLASH_HEAD_SIZE, None, ""),
        (len(query.shape) != hardware.ATTENTION_DIMENSIONS, "attention_shape", f"Its query is {list(query.shape)}."),
        (strided, "attention_shape", "The last dimension of an input is not contiguous."),
        (
            grouped and (wide or masked),
            "attention_groups",
            "Its keys have fewer heads than its queries. Only flash kernels allow that, and they take no "
            + ("float32." if wide else "mask."),
        ),
        (on_math and head % hardware.ALIGNED_ELEMENTS > 0, "attention_head", f"Its head size is {head}."),
        (masked and not on_math, "attention_mask", "It is given a mask, which the flash kernel does not take."),
    )
    allowed = "attention_switched_off", "Nothing in its inputs rules a faster kernel out."
    return next(((case, reason) for applies, case, reason in obstacles if applies), allowed)


def _slow_back_end(step: TypicalStep, ops: Mask, forward: Mask, fixed: Replay, on_math: bool) -> Candidate | None:
    case, reason = _obstacle(step, longest(step, forward), on_math)
    if case != "attention_switched_off" and step.mentions(_TRANSFORMERS, step.ops["stack"], forward):
        # The user cannot edit that call. In 32 bits their only way to a flash kernel is the finding on precision.
        case = case and "attention_in_transformers" if has_narrow_inputs(step, ops) else None
    if not case:
        return None
    place = step.place_of(step.ops["stack"], step.replay.duration * forward)
    how = "math back end, which writes out all scores" if on_math else "memory-efficient kernel, and not a flash kernel"
    return Candidate(
        cause="slow_operator",
        case=case,
        fixed=fixed,
        place=place,
        during=step.running(ops),
        occurrences=int((forward & in_role(step, "softmax", "attention")).sum()),
        evidence=time_evidence(step, ops, "kernels of attention"),
        mechanism=f"scaled_dot_product_attention takes {duration_of(step, ops)} of a step on its {how}. "
        f"{reason}{place.share_note}",
        keywords=[*_KEYWORDS, "sdpa_kernel"],
    )


def math_attention(step: TypicalStep) -> Candidate | None:
    found = unfused_attention(step)
    if not (ops := found.on_math).any():
        return None
    return _slow_back_end(step, ops, ops & found.forward, _fused(step, found, ops), on_math=True)


def efficient_attention(step: TypicalStep) -> Candidate | None:
    """Flash kernels need a GPU that has bfloat16."""
    ops = step.named(lambda name: bool(_EFFICIENT_IN_16_BITS.match(name))) & sizeable(step)
    forward = ops & step.named(lambda name: "cutlassF" in name)
    if not forward.any() or not peak_tflops(step.device, "matrix", "bf16"):
        return None
    fixed = step.replay.with_durations(ops, sped_up(step, fit.FLASH_OVER_EFFICIENT))
    return _slow_back_end(step, ops, forward, fixed, on_math=False)

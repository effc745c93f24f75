"""Kernels that only copy, cast, concatenate or transpose."""

import re
from typing import Literal

import numpy as np

from stallwise.analysis.findings.calibration import fit, threshold
from stallwise.analysis.timeline.findings.attention import unfused_attention
from stallwise.analysis.timeline.findings.fusion_rules import chains_of
from stallwise.analysis.timeline.findings.gpu_work import (
    duration_of,
    in_role,
    library_conversions,
    longest,
    nhwc_durations,
    of_width,
    operators_around,
    share_of,
    sizeable,
    time_evidence,
    trains,
)
from stallwise.analysis.timeline.findings.replay import Mask
from stallwise.analysis.timeline.findings.rule import Candidate
from stallwise.analysis.timeline.findings.step import TypicalStep

CopyKind = Literal["copy", "cast", "autocast", "cat", "cache"]

_DOES: dict[CopyKind, str] = {
    "copy": "copies arrays, or changes their layout",
    "cast": "converts arrays to another type",
    "autocast": "makes the 16-bit copies that autocast needs",
    "cat": "concatenates arrays",
    "cache": "copies the whole KV cache, to make it one token longer",
}
_CAST = re.compile(r"^aten::_to_copy$")
_CASTS_ITS_INPUTS = re.compile(r"^aten::(linear|matmul|b?mm|addmm|einsum|conv\w+|scaled_dot_product_attention)$")
_CASTS_BY_ITSELF = re.compile(r"^aten::(?!(to|_to_copy|copy_|type_as)$)")  # as a loss does under autocast
_LAYER = re.compile(r"torch/nn/modules/(linear|conv)\.py ")
_CACHE = re.compile(r"transformers/cache_utils\.py ")
_BACKWARD = re.compile(r"^autograd::engine::")
_ENGINE = re.compile(r"torch/autograd/\w+\.py (backward|grad|_engine_run_backward)$")


def _copies_of(step: TypicalStep, kind: CopyKind) -> Mask:
    """Without those that fusing takes away, and those that no line of the program asks for."""
    copies = step.of_family("layout") & sizeable(step) & ~in_role(step, "conversion") & ~step.compiled
    if not copies.any():
        return copies
    operators, stacks = step.ops["operator"], step.ops["stack"]
    cats, casts = in_role(step, "cat"), in_role(step, "cast") | step.in_operator(_CAST, operators)
    backward = step.in_operator(_BACKWARD, operators) | step.with_frame(_ENGINE, stacks)
    automatic = step.in_operator(_CASTS_ITS_INPUTS, operators) | step.with_frame(_LAYER, stacks)
    # Training needs autocast's casts, which only an operator tells apart.
    if trains(step) and of_width(step, "narrow").any():
        automatic |= backward | (operators < 0).to_numpy()
    cached = step.with_frame(_CACHE, stacks)
    kinds: dict[CopyKind, Mask] = {
        "copy": ~cats & ~casts,
        "cast": casts & ~automatic & ~step.in_operator(_CASTS_BY_ITSELF, operators),
        "autocast": casts & automatic & (not trains(step)),
        "cat": cats & ~cached & ~backward,  # backward, it is the gradient of a split
        "cache": cats & cached,
    }
    if share_of(step, copies := copies & kinds[kind]) < threshold.TRACE:
        return np.zeros_like(copies)
    return copies & (cached | ~chains_of(step).members) & ~unfused_attention(step).ops


def _call_behind(step: TypicalStep, copies: Mask) -> str:
    """The operator that the program called, as the subject of a sentence."""
    forward = copies & ~step.in_operator(_BACKWARD, step.ops["operator"])
    names = [name for name, _ in operators_around(step, longest(step, forward))] if forward.any() else []
    called = [name.removeprefix("aten::") for name in names if name.startswith("aten::")]
    return f"The call of {called[-1]}()" if called else "This call"


def layout_copies(step: TypicalStep, kind: CopyKind) -> Candidate | None:
    replay, copies = step.replay, _copies_of(step, kind)
    if not copies.any():
        return None
    place = step.place_of(step.ops["stack"], replay.duration * copies)
    return Candidate(
        cause="layout_copies",
        case=None if kind == "copy" else kind,
        words={"call": _call_behind(step, copies & step.in_function(step.ops["stack"], place))},
        fixed=replay.with_durations(copies, replay.duration * (1 - fit.REMOVABLE_COPY_SHARE)),
        place=place,
        during=step.running(copies),
        occurrences=int(copies.sum()),
        evidence=time_evidence(step, copies, "copies on the GPU"),
        mechanism=f"For {duration_of(step, copies)} of a step the GPU only {_DOES[kind]}.{place.share_note}",
        keywords=["preallocate"] if kind in ("cat", "cache") else ["strided view", "memory format", "dtype"],
    )


def channels_last(step: TypicalStep) -> Candidate | None:
    replay, conversions = step.replay, library_conversions(step)
    if share_of(step, conversions) < threshold.SLIGHT:
        return None
    durations = nhwc_durations(step)
    changed = durations < replay.duration
    place, besides = step.place_of(step.ops["stack"], replay.duration * conversions), ""
    if (others := changed & ~conversions).any():
        besides = f" Batch norms and pooling, which take {duration_of(step, others)}, are faster in NHWC too."
    return Candidate(
        cause="layout_copies",
        case="channels_last" if step.device.traits.picks_nhwc else "channels_last_on_request",
        fixed=replay.with_durations(changed, durations),
        place=place,
        during=step.running(changed),
        occurrences=int(conversions.sum()),
        evidence=time_evidence(step, conversions, "layout conversions"),
        mechanism="The convolution library computes in NHWC, and converts each NCHW tensor there and back, for "
        f"{duration_of(step, conversions)} of a step.{besides}{place.share_note}",
        keywords=["channels_last", "NHWC", "memory format"],
    )

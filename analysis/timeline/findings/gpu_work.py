"""What the rules about the GPU's work share."""

import re

import numpy as np

from stallwise.analysis.caching import once_each
from stallwise.analysis.findings.calibration import fit, hardware, threshold
from stallwise.analysis.operators.roofs import MATRIX_FAMILIES
from stallwise.analysis.roofline.peaks import peak_gbps
from stallwise.analysis.timeline.findings.replay import Mask, Times
from stallwise.analysis.timeline.findings.roles import Role, Width, role_of, width_of
from stallwise.analysis.timeline.findings.rule import figure
from stallwise.analysis.timeline.findings.step import TypicalStep
from stallwise.analysis.timeline.nesting import outwards_from
from stallwise.schemas.findings import Evidence
from stallwise.schemas.timeline import NO_ROW, Input, Tensor
from stallwise.schemas.units import format_duration

_CONV1D = re.compile(r"conv(_transpose)?1d$")


def in_role(step: TypicalStep, *roles: Role) -> Mask:
    return step.named(lambda name: role_of(name) in roles)


def of_width(step: TypicalStep, width: Width) -> Mask:
    """Products, convolutions and attention. Where a kernel's name does not tell, its operator's inputs may."""
    unnamed = step.named(lambda name: width_of(name) == "unknown") & step.of_family("product", "other")
    unnamed &= step.work["family"].isin(MATRIX_FAMILIES).to_numpy()
    wide = step.device.traits.fp32_matrix_dtype
    precisions: dict[Width, list[str]] = {"narrow": ["bf16", "fp16", "fp8"], "matrix_fp32": ["tf32", wide]}
    by_inputs = unnamed & step.work["precision"].isin(precisions.get(width, [])).to_numpy()
    return np.asarray(step.named(lambda name: width_of(name) == width) | by_inputs)


def in_attention_kernel(step: TypicalStep) -> Mask:
    by_operator = (step.work["family"] == "attention").to_numpy() & step.of_family("other")
    return np.asarray(in_role(step, "attention") | by_operator)


def trains(step: TypicalStep) -> bool:
    return bool(step.scope.gpu.activities.backward.any())


def sizeable(step: TypicalStep) -> Mask:
    return step.replay.duration > threshold.TINY_KERNEL_US


def sped_up(step: TypicalStep, gain: Times | float) -> Times:
    """Each operation's time if all but its start and end went so much faster."""
    return np.asarray(hardware.LEAST_LAUNCH_US + (step.replay.duration - hardware.LEAST_LAUNCH_US) / gain)


def time_of(step: TypicalStep, ops: Mask) -> float:
    return float(step.replay.duration[ops].sum())


def duration_of(step: TypicalStep, ops: Mask) -> str:
    return format_duration(time_of(step, ops))


def share_of(step: TypicalStep, ops: Mask) -> float:
    """Of the time of all the step's GPU operations."""
    return time_of(step, ops) / max(float(step.replay.duration.sum()), 1e-9)


def time_evidence(step: TypicalStep, ops: Mask, what: str) -> list[Evidence]:
    return [
        figure(f"{what} in a step", ops.sum(), "launches"),
        figure("their time", time_of(step, ops), "us"),
        figure("their share of GPU time", 100 * share_of(step, ops), "%"),
    ]


def streaming_us(step: TypicalStep) -> Times:
    """How long a well-written kernel takes to move each operation's bytes. NaN where they are not known."""
    gbps = peak_gbps(step.device) or np.nan
    return np.asarray(step.work["bytes"].to_numpy(float) / (gbps * fit.BANDWIDTH_REACHED * 1e3))


def operators_around(step: TypicalStep, op: int) -> list[tuple[str, tuple[Input, ...]]]:
    """The names and inputs of the operators that launched an operation, innermost first."""
    return outwards_from(step.scope.timeline, step.operators[op])


def longest(step: TypicalStep, ops: Mask) -> int:
    return int(np.argmax(np.where(ops, step.replay.duration, -1)))


def has_group_norms(step: TypicalStep) -> bool:
    """PyTorch's run only in float32 and NCHW, so what comes narrow or in NHWC is converted back for them."""
    return share_of(step, step.named(lambda name: "GroupNorm" in name)) > threshold.TRACE


@once_each
def library_conversions(step: TypicalStep) -> Mask:
    """The conversions to and from NHWC that another memory format would save. XLA chooses layouts by itself."""
    conversions = in_role(step, "conversion") & (step.framework in ("torch", "native") and not has_group_norms(step))
    # Without shapes only the forward pass shows a Conv1d, and that is a third of its work.
    flat = step.in_operator(_CONV1D, step.ops["operator"].where(conversions, NO_ROW))
    conversions &= ~flat & (time_of(step, flat) < threshold.NOTABLE * time_of(step, conversions))
    for op in np.flatnonzero(conversions & (step.ops["operator"] != NO_ROW)).tolist():
        # PyTorch gives a Conv1d's tensors a fourth dimension only on their way to the library.
        images = [inputs[0] for name, inputs in operators_around(step, op) if "conv" in name and inputs]
        if images and isinstance(image := images[-1], Tensor):
            is_last = bool(image.strides and image.strides[1] == 1 < image.shape[1])
            conversions[op] = len(image.shape) >= hardware.IMAGE_DIMENSIONS and not is_last
    return conversions


def nhwc_durations(step: TypicalStep) -> Times:
    """Of the operations whose kernels change with the layout, and the others' own. Their gain on AMD is not known."""
    duration, norms, pools = step.replay.duration, in_role(step, "batch_norm"), in_role(step, "pool")
    by_bytes = streaming_us(step) * fit.BATCH_NORM_PASSES
    faster = np.where(norms & ~np.isnan(by_bytes), np.fmin(by_bytes, duration), duration * fit.NHWC_KEEPS)
    return np.where((norms | pools) & step.device.traits.picks_nhwc, faster, duration * ~library_conversions(step))

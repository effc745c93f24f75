"""Work that runs in wider numbers than it may need."""

from dataclasses import replace

import numpy as np

from stallwise.analysis.findings.calibration import fit, hardware, threshold
from stallwise.analysis.operators.kernels import is_double
from stallwise.analysis.roofline.peaks import peak_tflops
from stallwise.analysis.timeline.findings.attention import has_narrow_inputs, unfused_attention, with_fused_attention
from stallwise.analysis.timeline.findings.gpu_work import (
    duration_of,
    has_group_norms,
    in_attention_kernel,
    in_role,
    library_conversions,
    of_width,
    share_of,
    sizeable,
    sped_up,
    streaming_us,
    time_evidence,
)
from stallwise.analysis.timeline.findings.replay import Mask, Replay
from stallwise.analysis.timeline.findings.roles import Width
from stallwise.analysis.timeline.findings.rule import Candidate
from stallwise.analysis.timeline.findings.step import TypicalStep
from stallwise.schemas.counters import DataType, Device
from stallwise.schemas.timeline import Tensor
from stallwise.schemas.units import ratio


def _gain_over_vector_units(device: Device, dtype: DataType) -> float | None:
    return ratio(peak_tflops(device, "matrix", dtype), peak_tflops(device, "vector", "fp32"), fit.MATRIX_EFFICIENCY)


def _narrowing_gain(device: Device) -> float:
    """Of a product that already runs on the matrix units."""
    wide = peak_tflops(device, "matrix", device.traits.fp32_matrix_dtype)
    return max(ratio(peak_tflops(device, "matrix", "fp16"), wide, fit.MATRIX_EFFICIENCY) or 0, fit.LEAST_NARROWING_GAIN)


def _narrowable(step: TypicalStep, width: Width) -> Mask:
    """Attention's math back end computes in 32 bits whatever it is given, so it may be narrow already."""
    on_math = unfused_attention(step).on_math
    return of_width(step, width) & sizeable(step) & ~(on_math & has_narrow_inputs(step, on_math))


def _in_16_bits(step: TypicalStep) -> Replay:
    """The step under autocast. Layer norms, softmax, losses, sums, indexing and the optimiser stay as they are."""
    replay, device = step.replay, step.device
    vector, matrix, attention = of_width(step, "vector_fp32"), of_width(step, "matrix_fp32"), in_attention_kernel(step)
    products = (vector | matrix) & ~attention
    gains = np.select(
        [vector, matrix & attention, matrix],
        [
            _gain_over_vector_units(device, "fp16") or fit.UNRATED_MATRIX_GAIN,
            fit.FLASH_OVER_FP32,
            _narrowing_gain(device),
        ],
        fit.NARROWED_STREAM_GAIN,
    )
    # Where part of the step is narrow already, so are its activations.
    streams = step.of_family("elementwise", "layout") | step.compiled | in_role(step, "batch_norm")
    streams &= not (of_width(step, "narrow").any() or has_group_norms(step))
    durations = np.fmax(sped_up(step, gains), streaming_us(step) * products * fit.NARROWER_SHARE)
    fixed = replay.with_durations(vector | matrix | streams, durations)
    if library_conversions(step).any():
        slower = streams & in_role(step, "batch_norm")
        fixed = replace(fixed, duration=np.where(slower, replay.duration * fit.NARROW_NCHW_NORM_COSTS, fixed.duration))
    found = unfused_attention(step)
    if found.on_math.any() and not has_narrow_inputs(step, found.on_math):
        fixed = with_fused_attention(step, fixed, found, found.on_math, narrow=True)
    if step.framework != "torch" or step.is_compiled:
        return fixed
    # A convolution's input comes narrow from the one before it, while a product's has been widened by a norm.
    cast = products & ~found.on_math
    moved_us = np.where(np.isnan(known := streaming_us(step)), replay.duration / gains * fit.STREAMING_SHARE, known)
    moved_us *= fit.CAST_BYTES_SHARE * (has_group_norms(step) or not in_role(step, "batch_norm", "conversion").any())
    return replace(
        fixed,
        duration=fixed.duration + cast * (moved_us + hardware.LEAST_LAUNCH_US),
        dispatch=fixed.dispatch + replay.calls_of(cast & ~step.replayed) * fit.CAST_CALL_US,
    )


def matrix_units_idle(step: TypicalStep) -> Candidate | None:
    replay, device = step.replay, step.device
    products = _narrowable(step, "vector_fp32")
    if not products.any():
        return None
    narrow, case, besides = _in_16_bits(step), None, ""
    gain = _gain_over_vector_units(device, "tf32") or (0 if _gain_over_vector_units(device, "fp16") else None)
    if device.traits.fp32_matrix_dtype != "tf32" or (gain is not None and gain <= 1):
        fixed, case = narrow, "half"
    else:
        durations = np.fmax(replay.duration / (gain or fit.UNRATED_MATRIX_GAIN), streaming_us(step))
        fixed = replay.with_durations(products, np.maximum(durations, threshold.TINY_KERNEL_US))
        besides = f" The gain is that of TF32; 16 bits would gain about {step.time_us / step.after_us(narrow):.1f}x."
    place = step.place_of(step.ops["stack"], replay.duration * products)
    units = device.traits.say("$vector_units, and leave the $tensor_cores idle")
    return Candidate(
        cause="matrix_units_idle",
        fixed=fixed,
        place=place,
        during=step.running(products),
        occurrences=int(products.sum()),
        evidence=time_evidence(step, products, "fp32 products"),
        mechanism=f"The library's fp32 matrix products take {duration_of(step, products)} of a step. They run on the "
        f"{units}.{besides}{place.share_note}",
        case=case,
        keywords=["fp16" if case else "TF32", "mixed precision", device.traits.say("$tensor_cores")],
    )


def wide_precision(step: TypicalStep) -> Candidate | None:
    wide = _narrowable(step, "matrix_fp32")
    if share_of(step, wide) < threshold.NOTABLE:
        return None
    attention, vector = wide & in_attention_kernel(step), _narrowable(step, "vector_fp32")
    mechanism = step.device.traits.say(
        f"Work on the $tensor_cores takes {duration_of(step, wide)} of a step in 32 bits. In 16 bits they are at least "
        "twice as fast, and half the bytes move."
    )
    if attention.any():
        mechanism += f" Of that, {duration_of(step, attention)} is attention, whose flash kernels need 16 bits."
    case = None
    if share_of(step, of_width(step, "narrow")) > threshold.SLIGHT:
        case = "in_part"
    elif peak_tflops(step.device, "matrix", "fp16") and not peak_tflops(step.device, "matrix", "bf16"):
        case = "half"
    place = step.place_of(step.ops["stack"], step.replay.duration * wide)
    return Candidate(
        cause="wide_precision",
        case=case,
        fixed=_in_16_bits(step),
        place=place,
        during=step.running(wide | vector),
        occurrences=int(wide.sum()),
        evidence=time_evidence(step, wide, "32-bit products, convolutions and attention"),
        mechanism=mechanism + place.share_note,
        keywords=["mixed precision", "autocast", "bfloat16"],
    )


def _has_double_inputs(step: TypicalStep) -> Mask:
    """A Python number reaches an operator as a double with no dimensions, which does not count."""
    operators, rows = step.scope.timeline.operators, step.ops["operator"].to_numpy()
    known = np.unique(rows[rows >= 0])
    double = [
        row
        for row, inputs in zip(known, operators["inputs"].to_numpy()[known], strict=True)
        if any(isinstance(each, Tensor) and each.dtype == "float64" and each.shape for each in inputs or ())
    ]
    return np.isin(rows, double)


def double_precision(step: TypicalStep) -> Candidate | None:
    replay = step.replay
    double = (step.named(is_double) | _has_double_inputs(step)) & (step.ops["kind"] == "kernel").to_numpy()
    double &= sizeable(step) & ~step.of_family("collective")
    if not double.any():
        return None
    fp64 = peak_tflops(step.device, "matrix", "fp64") or peak_tflops(step.device, "vector", "fp64")
    product_gain = ratio(peak_tflops(step.device, "vector", "fp32"), fp64) or hardware.DOUBLE_BYTES_RATIO
    gain = np.where(
        step.of_family("product"), max(product_gain, hardware.DOUBLE_BYTES_RATIO), hardware.DOUBLE_BYTES_RATIO
    )
    place = step.place_of(step.ops["stack"], replay.duration * double)
    return Candidate(
        cause="double_precision",
        fixed=replay.with_durations(double, replay.duration / gain),
        place=place,
        during=step.running(double),
        occurrences=int(double.sum()),
        evidence=time_evidence(step, double, "float64 kernels"),
        mechanism=f"Kernels on float64 data take {duration_of(step, double)} of a step. They "
        f"move twice the bytes of float32, and compute more slowly.{place.share_note}",
        keywords=["float64", "type promotion"],
    )

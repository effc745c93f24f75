"""Faults in what the program asks the GPU to do, across its libraries' kernels."""

import numpy as np
import pandas as pd

from stallwise.analysis.findings.calibration import fit, hardware, threshold
from stallwise.analysis.operators.kernels import is_double, is_vector_fp32_product
from stallwise.analysis.roofline.peaks import peak_tflops
from stallwise.analysis.timeline.findings.replay import Mask
from stallwise.analysis.timeline.findings.rule import Candidate, figure
from stallwise.analysis.timeline.findings.step import TypicalStep
from stallwise.schemas.counters import Device
from stallwise.schemas.findings import Evidence
from stallwise.schemas.timeline import Tensor
from stallwise.schemas.units import format_duration, ratio


def _time_evidence(step: TypicalStep, ops: Mask, what: str) -> list[Evidence]:
    duration = step.replay.duration
    return [
        figure(f"{what} in a step", ops.sum(), "launches"),
        figure("their time", duration[ops].sum(), "us"),
        figure("their share of GPU time", 100 * duration[ops].sum() / duration.sum(), "%"),
    ]


def _matrix_gain(device: Device) -> tuple[str, float]:
    """The fix that this GPU allows, and what products gain from it."""
    vector = peak_tflops(device, "vector", "fp32")
    has_tf32 = device.traits.fp32_matrix_dtype == "tf32"
    if has_tf32 and (gain := ratio(peak_tflops(device, "matrix", "tf32"), vector, fit.MATRIX_EFFICIENCY) or 0) > 1:
        return "tf32", gain
    if gain := ratio(peak_tflops(device, "matrix", "fp16"), vector, fit.MATRIX_EFFICIENCY) or 0:
        return "half", gain
    return "tf32" if has_tf32 else "half", fit.UNRATED_MATRIX_GAIN


def matrix_units_idle(step: TypicalStep) -> Candidate | None:
    replay = step.replay
    products = step.named(is_vector_fp32_product) & (replay.duration > threshold.TINY_KERNEL_US)
    if not products.any():
        return None
    fix, gain = _matrix_gain(step.device)
    place = step.place_of(step.ops["stack"], replay.duration * products)
    units = step.device.traits.say("$vector_units, and leave the $tensor_cores idle")
    return Candidate(
        cause="matrix_units_idle",
        fixed=replay.with_durations(products, np.maximum(replay.duration / gain, threshold.TINY_KERNEL_US)),
        place=place,
        during=step.running(products),
        occurrences=int(products.sum()),
        evidence=_time_evidence(step, products, "fp32 products"),
        mechanism=f"The library's fp32 matrix products take {format_duration(replay.duration[products].sum())} of a "
        f"step. They run on the {units}.{place.share_note}",
        case=None if fix == "tf32" else fix,
        keywords=["TF32" if fix == "tf32" else "fp16", "mixed precision", step.device.traits.say("$tensor_cores")],
    )


def unfused_kernels(step: TypicalStep) -> Candidate | None:
    """A chain is a run of memory-bound kernels on one stream. Fused, it takes about as long as its longest."""
    replay = step.replay
    maths, copies = step.of_family("elementwise", "reduction"), step.of_family("layout")
    order = np.argsort(replay.stream, kind="stable")
    breaks = ~(maths | copies | (step.ops["kind"] == "set").to_numpy()) | np.roll(replay.waits, 1)[replay.call]
    chain = np.empty(len(order), np.int64)
    chain[order] = np.cumsum(breaks[order] | (np.diff(replay.stream[order], prepend=-1) != 0))
    sizeable = replay.duration > threshold.TINY_KERNEL_US
    table = pd.DataFrame({"chain": chain, "us": replay.duration, "name": step.ops["name"]})
    chains = table[maths & sizeable].groupby("chain").agg(longest=("us", "max"), kinds=("name", "nunique"))
    longest = table["chain"].map(chains.loc[chains["kinds"] > 1, "longest"]).to_numpy(float)
    # A copy that outlasts the arithmetic is a fault of its own.
    members = (maths | copies) & sizeable & (replay.duration <= longest)
    if not members.any():
        return None
    total = np.bincount(chain, replay.duration * members)[chain]
    left = np.divide(np.fmax(longest, total / fit.MAX_FUSION_GAIN), total, out=np.ones(len(total)), where=members)
    first = np.zeros(len(members), bool)
    first[np.flatnonzero(members)[np.unique(chain[members], return_index=True)[1]]] = True
    merged = members & ~first & ~step.calls_of_kind("graph_launch")[replay.call]
    place = step.place_of(step.ops["stack"], replay.duration * (1 - left))
    return Candidate(
        cause="unfused_kernels",
        fixed=replay.with_durations(members, replay.duration * left).without_calls(replay.calls_of(merged)),
        place=place,
        during=step.running(members),
        occurrences=int(first.sum()),
        evidence=[*_time_evidence(step, members, "chained kernels"), figure("chains", first.sum(), "chains")],
        mechanism=f"{members.sum():,} elementwise and reduction kernels follow one another, for "
        f"{format_duration(replay.duration[members].sum())} of a step. Each writes a whole array to memory, which "
        f"the next reads back.{place.share_note}",
        keywords=["kernel fusion", "memory-bound"],
        measured=False,
    )


def layout_copies(step: TypicalStep) -> Candidate | None:
    replay = step.replay
    copies = step.of_family("layout") & (replay.duration > threshold.TINY_KERNEL_US)
    if not copies.any():
        return None
    place = step.place_of(step.ops["stack"], replay.duration * copies)
    return Candidate(
        cause="layout_copies",
        fixed=replay.with_durations(copies, replay.duration * (1 - fit.REMOVABLE_COPY_SHARE)),
        place=place,
        during=step.running(copies),
        occurrences=int(copies.sum()),
        evidence=_time_evidence(step, copies, "copies on the GPU"),
        mechanism=f"For {format_duration(replay.duration[copies].sum())} of a step the GPU only copies, casts, "
        f"concatenates or transposes.{place.share_note}",
        keywords=["strided view", "memory format", "preallocate"],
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
    double &= (replay.duration > threshold.TINY_KERNEL_US) & ~step.of_family("collective")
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
        evidence=_time_evidence(step, double, "float64 kernels"),
        mechanism=f"Kernels on float64 data take {format_duration(replay.duration[double].sum())} of a step. They "
        f"move twice the bytes of float32, and compute more slowly.{place.share_note}",
        keywords=["float64", "type promotion"],
    )

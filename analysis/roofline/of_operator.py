"""What a launch of a library's kernel needs, by the formula of the operator that launched it."""

from dataclasses import replace

import numpy as np

from stallwise.analysis.launches.selection import Subject
from stallwise.analysis.operators.work import work_of
from stallwise.analysis.roofline import peaks
from stallwise.analysis.roofline.algorithm import BlockWork, algorithm_beside_capture, filled_in
from stallwise.analysis.roofline.position import Overrides
from stallwise.analysis.timeline.charges import SAME_WORK
from stallwise.schemas.counters import DataType, Device
from stallwise.schemas.roofline import Roofline

NEARLY_ALL = 0.8  # of an operator's time; a smaller kernel of it, such as a conversion, does not do its work


def _operator_work(subject: Subject, device: Device) -> tuple[str, BlockWork, DataType] | None:
    """The operator's name, work and type. Few launches are recorded with theirs, so the most similar one stands in."""
    if not ((timeline := subject.profile.timeline) and len(timeline.operators) and subject.duration_us):
        return None
    ops, work = timeline.gpu_ops, work_of(timeline, device)
    times_us = (ops["end_ns"] - ops["start_ns"]).clip(lower=1) / 1e3
    alike = (ops["name"] == subject.kernel) & (ops["grid"].fillna("") == (subject.grid or ""))
    rows = np.flatnonzero(alike & work["precision"].notna() & work["bytes"].notna())
    apart = np.abs(np.log(times_us.to_numpy()[rows] / subject.duration_us))
    if not len(rows) or apart.min() > np.log(SAME_WORK):
        return None
    op, own = ops.iloc[row := rows[apart.argmin()]], work.iloc[row]
    together = (work["operator"] == own["operator"]) & ((ops["origin"] == ops["call"]) | (ops["call"] == op["call"]))
    if (share := times_us.iloc[row] / times_us[together].sum()) < NEARLY_ALL:
        return None
    on_matrix_units = own["peak_tflops"] == peaks.peak_tflops(device, "matrix", own["precision"])
    needed = BlockWork(own["flops"] / share, own["bytes"] / share, unit="matrix" if on_matrix_units else "vector")
    return timeline.operators["name"].iloc[own["operator"]], needed, own["precision"]


def with_operator(subject: Subject, overrides: Overrides, roofline: Roofline) -> Roofline:
    """Where no counter gives the kernel's operations."""
    if roofline.flops is not None or not (found := _operator_work(subject, overrides.device(subject))):
        return roofline
    operator, work, dtype = found
    needed = algorithm_beside_capture(work, replace(overrides, dtype=dtype), subject, roofline)
    return filled_in(roofline, needed, operator)

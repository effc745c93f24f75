"""The limits that no fix passes, and the findings for a kernel that has reached one."""

from stallwise.analysis.diagnosis.candidate import Candidate, metric, share
from stallwise.analysis.diagnosis.context import ARITHMETIC, KernelContext
from stallwise.analysis.diagnosis.dataflow import bookkeeping, widens_its_input
from stallwise.analysis.diagnosis.traffic import Traffic
from stallwise.analysis.findings.calibration import hardware, threshold
from stallwise.analysis.roofline.peaks import matrix_peak_tflops
from stallwise.analysis.roofline.stop import IF_NEEDED, memory_share, roof_filled


def _memory_us(context: KernelContext, traffic: Traffic) -> float | None:
    needed, peak = traffic.needed_bytes, context.roofline.peak_gbps
    if needed is None and context.counters.derived and context.counters.most_instructions:
        needed = context.counters.least_dram_bytes
    if needed is None or not peak:
        return None
    return needed / peak / 1e3 / (hardware.L2_OVER_DRAM if needed <= (context.device.l2_bytes or 0) else 1)


def _half_precision_gain(context: KernelContext) -> float:
    """A TF32 product of 16-bit inputs loses nothing at their own, higher peak."""
    half, wide = (matrix_peak_tflops(context.device, dtype) for dtype in ("fp16", "tf32"))
    dtype = context.roofline.main_dtype or context.roofline.dtype
    return half / wide if half and wide and dtype == "tf32" and widens_its_input(context) else 1.0


def _compute_us(context: KernelContext) -> float:
    return (context.time_us or 0) * (context.roofline.compute_pct or 0) / 100 / _half_precision_gain(context)


def max_speedup(context: KernelContext, traffic: Traffic, candidates: list[Candidate]) -> float | None:
    """The bytes and operations that the work needs, at the hardware's peaks."""
    memory_us = _memory_us(context, traffic)
    if not context.time_us or memory_us is None:
        return None
    cheaper = [each.least_flops_us for each in candidates if each.least_flops_us is not None]
    compute_us = min([_compute_us(context), *cheaper])
    return max(context.time_us / (max(memory_us, compute_us) + hardware.LEAST_LAUNCH_US), 1.0)


def bound_assumes(context: KernelContext, traffic: Traffic) -> str | None:
    """Where bytes set the bound, and some of them may be re-reads."""
    memory_us = _memory_us(context, traffic)
    reads = context.counters.read_bytes != 0 and not context.counters.derived
    unproved = memory_us and reads and memory_us >= _compute_us(context) and not traffic.footprint_known
    return IF_NEEDED if unproved else None


def _compute_share(context: KernelContext) -> float:
    """A pipe or the issue stage that is full of useful instructions, in all lanes, is a roof too."""
    shares = [(context.roofline.compute_pct or 0) / 100, context.pipe("matrix")]
    if context.executions.any():
        useful = ~bookkeeping(context) & context.of_kind(*ARITHMETIC, "integer", "special")
        lanes = float((context.executions * context.lanes)[useful].sum() / max(context.executions[useful].sum(), 1))
        issue = (context.counters.issue_pct or 0) / 100 * context.executed(useful)
        pipes = context.pipe(*ARITHMETIC, "integer", "vector") if context.executed(useful) > threshold.BUSY else 0
        shares.append(max(issue, pipes) * lanes / context.wave_size)
    return max(shares)


def _may_come_from_l2(context: KernelContext) -> bool:
    """Derived bytes are those of cold caches, but the launch was timed as the program ran it."""
    return 0 < (context.counters.least_dram_bytes or 0) <= (context.device.l2_bytes or 0)


def roof_reached(context: KernelContext, traffic: Traffic) -> Candidate | None:
    compute, roofline = _compute_share(context), context.roofline
    if not (roof := roof_filled(roofline, traffic.needed_share, compute)):
        return None
    # What could not be derived supports no roof, but it cannot empty a DRAM that known accesses fill.
    if _may_come_from_l2(context) if roof == "memory" else context.counters.underived:
        return None
    if roof == "memory":
        return Candidate(
            "at_memory_roof",
            share=memory_share(roofline, traffic.needed_share),
            effect=None,
            fault_weights=None,
            evidence=[
                metric("DRAM throughput", roofline.bandwidth_pct, "%"),
                metric("bandwidth", roofline.gbps, "GB/s"),
                metric("a copy of the same size", roofline.memcpy_gbps, "GB/s"),
            ],
            mechanism="The kernel moves its bytes about as fast as DRAM can, and no waste shows in them."
            + ("" if traffic.footprint_known else f" {IF_NEEDED}"),
            fix="Stop tuning this kernel. Only moving fewer bytes helps: fuse it with its neighbours, reuse data on "
            "the chip, or use a narrower type.",
            keywords=["kernel fusion", "arithmetic intensity", "reduced precision"],
            measured=context.has("ideal_global_sectors") or context.counters.load_efficiency_pct is not None,
        )
    if _half_precision_gain(context) > 1:
        return None
    return Candidate(
        "at_compute_roof",
        share=compute,
        effect=None,
        fault_weights=None,
        evidence=[
            share("busiest pipe, useful work only", compute),
            metric(f"{roofline.dtype} rate", roofline.tflops or None, "TFLOPS"),
            metric("peak", roofline.peak_tflops, "TFLOPS"),
        ],
        mechanism="Arithmetic that the algorithm asks for keeps its pipe about as busy as it can be.",
        fix="Stop tuning this kernel. Only fewer operations or a narrower type help.",
        keywords=["algorithmic complexity", "reduced precision", "sparsity"],
        measured=bool(context.executions.any()) or context.uses_matrix_units,
    )

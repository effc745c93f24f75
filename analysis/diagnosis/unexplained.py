"""What to say of a kernel that is far from its bound, and has no fault that a rule knows."""

from stallwise.analysis.diagnosis.candidate import Candidate, metric, share
from stallwise.analysis.diagnosis.context import MEMORY_STALLS, KernelContext
from stallwise.analysis.diagnosis.model import Model
from stallwise.analysis.findings.calibration import threshold
from stallwise.analysis.roofline.position import unit_name
from stallwise.schemas.counters import StallKind

# What warps spend time on, the stalls that show it, and what to try.
_USES_OF_TIME: dict[str, tuple[tuple[StallKind, ...], str]] = {
    "waiting for global memory": (MEMORY_STALLS, "keep more loads in flight, or move fewer bytes"),
    "waiting for $shared_memory or a slow instruction": (
        ("shared_memory", "shared_queue"),
        "keep values in registers, or use wider $shared_memory accesses",
    ),
    "waiting at barriers": (("barrier", "fence", "sleep"), "do more work between barriers, or use smaller blocks"),
    "waiting for the $tensor_cores": (("matrix",), "overlap other work with the products, or try other tiles"),
    "waiting for earlier results": (("dependency",), "give each thread independent work, or fit more $warps"),
    "taking turns at a pipe": (("pipe_busy", "not_selected"), "issue fewer instructions"),
    "on branches and instruction fetch": (("branch", "instruction_fetch", "constant_miss"), "shorten the loop body"),
}


def unexplained_time(context: KernelContext, model: Model, bound: float | None) -> Candidate | None:
    if context.counters.underived or not (bound and model.loads and context.time_us) or bound <= threshold.HEADROOM:
        return None
    if context.time_us * (1 - 1 / bound) < threshold.LEAST_SAVED_US:
        return None
    shares = {use: context.waiting(*stalls) for use, (stalls, _) in _USES_OF_TIME.items()}
    uses = [use for use in sorted(shares, key=lambda use: -shares[use]) if shares[use] >= threshold.NOTABLE]
    limiter, busy = context.roofline.limiter, context.roofline.limiter_pct
    facts = [f"{unit_name(limiter, context.traits)} is busy for {busy:.0f}% of it"] if limiter else []
    facts += [f"$warps spend {100 * shares[use]:.0f}% of theirs {use}" for use in uses[:1]]
    tries = [f"put less work on {unit_name(limiter, context.traits)}"] if limiter else []
    tries += [_USES_OF_TIME[use][1] for use in uses[:1]]
    return Candidate(
        "unexplained_time",
        share=1 - 1 / bound,
        effect=None,
        fault_weights=context.blamed,
        evidence=[
            *(share(f"$warp time {use}", shares[use]) for use in uses),
            metric("issue slots in use", context.counters.issue_pct, "%"),
            metric("DRAM throughput", context.roofline.bandwidth_pct, "%"),
        ],
        mechanism=f"No known fault explains the time: {' and '.join(facts) or 'no one unit is full'}.",
        fix=f"The peaks leave up to {bound:.1f}x to gain, and no estimate says how much of it can be had. Try to "
        f"{'; or '.join(tries) or 'change the launch shape'}, and let benchmark judge.",
        keywords=["stall reasons", "speed of light"],
        measured=False,
    )

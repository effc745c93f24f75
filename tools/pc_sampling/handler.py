from collections import Counter

from stallwise.analysis.code import samples
from stallwise.analysis.code.hotspots import Hotspots
from stallwise.analysis.launches.selection import kernels_matching, ranking
from stallwise.schemas.errors import InputError
from stallwise.schemas.hotspots import SamplingReply
from stallwise.schemas.profile import Disassembly
from stallwise.schemas.reply import Next
from stallwise.tools.common.opened import Opened
from stallwise.tools.common.wording import about_hotspot, code_caveats
from stallwise.tools.common.workspace import Workspace
from stallwise.tools.pc_sampling import SamplingArguments

DEFAULT_ROWS = 8
KERNELS_SHOWN = 5


def _sampled(opened: Opened, arguments: SamplingArguments) -> list[tuple[str, Disassembly]]:
    """Each sampled code in scope, with its kernel's short name."""
    profile = opened.profile
    if arguments.launch is None:
        names = set(kernels_matching(profile, arguments.kernel_filter))
        measurements = [each for each in profile.measurements if each.kernel in names]
    else:
        measurements = opened.select(arguments.kernel_filter, arguments.launch).measurements
        if any(each.launch is None for each in measurements):
            opened.notes.append("These samples are pooled over all launches of the kernel.")
    short = ranking(profile).short
    return [(short[each.kernel], each.code) for each in measurements if each.code and each.code.sampling]


def _no_samples(opened: Opened, arguments: SamplingArguments) -> SamplingReply:
    subject = opened.select(arguments.kernel_filter, arguments.launch)
    if any(each.read_trace for each in subject.measurements):
        raise InputError("This profile is a thread trace and holds no PC samples. Call att_summary on it.")
    if subject.counts == "derived":
        raise InputError(
            "This profile's counts are derived from the kernel's binary, so it holds no PC samples: those need the "
            "GPU's counters. analyze_instruction_hotspots gives each line's modelled cost."
        )
    summary = f"This profile holds no PC samples of {subject.name}, so its stalls are unknown."
    return opened.stamp(
        SamplingReply(summary=summary, kernel=subject.name, next=[opened.recapture(subject, "pc_sampling")])
    )


def answer(arguments: SamplingArguments, workspace: Workspace) -> SamplingReply:
    opened = workspace.open(arguments, "samples")
    if not (sampled := _sampled(opened, arguments)):
        return _no_samples(opened, arguments)
    codes = [code for _, code in sampled]
    ranked = Hotspots(codes, [name for name, _ in sampled])
    by_kernel: Counter[str] = Counter()
    for name, code in sampled:
        by_kernel[name] += samples.total_samples([code])
    kernels, reasons = samples.shares(by_kernel), samples.stall_reasons(codes)
    methods = sorted({code.sampling.method for code in codes if code.sampling})
    intervals = {code.sampling.interval for code in codes if code.sampling}
    warnings = code_caveats(codes, ranked, opened.profile.device.traits)
    if len(intervals) > 1:
        warnings.append("Launches were sampled at different intervals: compare shares only within one kernel.")
    summary = f"{by_kernel.total()} samples of {len(kernels)} kernel(s)."
    if reasons:
        summary += (
            f" The main stall is {reasons[0].vendor_reason}, with {reasons[0].share_pct:.0f}% of stalled samples."
        )
    if ranked.groups:
        summary += f" {about_hotspot(ranked.hotspot(1, opened.source_root))}"

    def build(rows: int) -> SamplingReply:
        ranks, page = ranked.page(ranked.instructions, arguments.offset, rows)
        lines = ranked.page(ranked.groups, arguments.offset, rows)[0]
        return SamplingReply(
            summary=summary,
            kernel=kernels[0].name if len(kernels) == 1 else None,
            method=", ".join(methods),
            interval=next(iter(intervals)) if len(intervals) == 1 else None,
            total_samples=by_kernel.total(),
            issued_samples=samples.issued_samples(codes),
            undecoded_samples=samples.undecoded_samples(codes),
            active_lanes=samples.active_lanes(codes),
            stall_reasons=reasons,
            instruction_types=samples.instruction_types(codes),
            kernels=kernels[: rows if arguments.top_n else KERNELS_SHOWN],
            instructions=[ranked.instruction(ranked.instructions[rank - 1]) for rank in ranks],
            hotspots=[ranked.hotspot(rank, opened.source_root) for rank in lines],
            page=page,
            drain_pct=ranked.drain_pct,
            warnings=warnings,
            next=[
                opened.call("diagnose", "The cause and the fix", kernel_filter=arguments.kernel_filter),
                Next.reading("What each stall means", "skill://pc-sampling/references/stall-reasons.md"),
            ],
        )

    again = opened.call("pc_sampling", "More rows", **arguments.selection)
    return opened.fit(build, arguments, DEFAULT_ROWS, again)

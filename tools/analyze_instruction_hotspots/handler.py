from stallwise.analysis.code.cost import column
from stallwise.analysis.code.hotspots import Hotspots
from stallwise.analysis.launches.selection import Subject
from stallwise.schemas.hotspots import HotspotsReply
from stallwise.schemas.reply import Next
from stallwise.tools.analyze_instruction_hotspots import NAME, HotspotArguments
from stallwise.tools.common.wording import about_hotspot, about_kernel, code_caveats
from stallwise.tools.common.workspace import Workspace

DEFAULT_LINES = 8
DEFAULT_LISTING_ROWS = 40


def _warp_instructions(subject: Subject) -> int | None:
    """A thread trace counts only some of the waves."""
    if subject.counters and subject.counters.instructions:
        return round(subject.counters.instructions)
    if not subject.code or subject.trace or subject.counts == "derived":
        return None
    return round(column(subject.code, "executions").sum()) or None


def answer(arguments: HotspotArguments, workspace: Workspace) -> HotspotsReply:
    opened = workspace.open(arguments, "full")
    subject = opened.select(arguments.kernel_filter, arguments.launch)
    if not subject.code:
        summary = f"{about_kernel(subject)} This profile holds no instructions for that launch."
        return opened.stamp(HotspotsReply(summary=summary, kernel=subject.name, next=[opened.recapture(subject, NAME)]))
    ranked, root = Hotspots([subject.code]), opened.source_root
    same = {"kernel_filter": subject.name, "launch": arguments.launch}
    summary = about_kernel(subject)
    if ranked.groups:
        summary += f" {about_hotspot(ranked.hotspot(1, root), subject.counts)} "
        waits = "a modelled cost, where $warps would wait" if subject.counts == "derived" else "where $warps waited"
        summary += subject.device.traits.say(f"share_pct is {waits}, blamed_pct what caused it.")
    warnings = code_caveats([subject.code], ranked, subject.device.traits)
    if arguments.listing and not subject.code.complete:
        warnings.append("The capture holds only the instructions that were sampled, so the listing has gaps.")

    def build(rows: int) -> HotspotsReply:
        entries = ranked.listing() if arguments.listing else ranked.groups
        ranks, page = ranked.page(entries, arguments.offset, rows)
        reply = HotspotsReply(
            summary=summary,
            kernel=subject.name,
            page=page,
            total_source_lines=ranked.total_source_lines,
            warp_instructions=_warp_instructions(subject),
            total_instructions=ranked.total_instructions,
            drain_pct=ranked.drain_pct,
            warnings=warnings,
            next=[
                opened.call("diagnose", "The cause and the fix", **same),
                Next.reading("How to read hotspots", "skill://source-line-profiling/SKILL.md"),
            ],
        )
        if arguments.listing:
            reply.listing = [ranked.instruction(entries[rank - 1]) for rank in ranks]
        else:
            count = arguments.top_instructions_per_line
            reply.hotspot_analysis = [ranked.hotspot_with_instructions(rank, root, count) for rank in ranks]
        return reply

    default = DEFAULT_LISTING_ROWS if arguments.listing else DEFAULT_LINES
    view = arguments.model_dump(include={"listing", "top_instructions_per_line"}, exclude_defaults=True)
    again = opened.call(NAME, "More rows", **same, **view)
    return opened.fit(build, arguments, default, again)

from functools import cache, partial

from stallwise.analysis.launches.kernels import kernel_page, kernel_row, kernel_share, launch_count, total_us
from stallwise.analysis.launches.names import is_collective, why_passed_over
from stallwise.analysis.launches.ranks import rank_rows
from stallwise.analysis.launches.selection import kernels_matching, select
from stallwise.schemas.kernels import KernelsReply, RankRow
from stallwise.schemas.units import format_duration, percent
from stallwise.tools.common.arguments import ListArguments
from stallwise.tools.common.workspace import Workspace

DEFAULT_ROWS = 15
RANKS_AT_EACH_END = 4
EVEN_SPREAD = 1.02  # ranks within this factor of each other are level


def _about_ranks(ranks: list[RankRow]) -> str:
    slowest, fastest = ranks[0], ranks[-1]
    if slowest.compute_us <= EVEN_SPREAD * fastest.compute_us:
        return f" Times are summed over {len(ranks)} ranks, which are level in compute time."
    ratio = (
        f", {slowest.compute_us / fastest.compute_us:.2f}x that of rank {fastest.rank}" if fastest.compute_us else ""
    )
    return f" Times are summed over {len(ranks)} ranks; rank {slowest.rank} has most compute time{ratio}."


def answer(arguments: ListArguments, workspace: Workspace) -> KernelsReply:
    opened = workspace.open(arguments, "survey")
    profile = opened.profile
    names = kernels_matching(profile, arguments.kernel_filter)
    if arguments.launch is not None:
        names = [select(profile, arguments.kernel_filter, arguments.launch).kernel]
    total, launches = total_us(profile, names), launch_count(profile, names)
    communication = total_us(profile, list(filter(is_collective, names)))
    top_name = next((name for name in names if not why_passed_over(name)), names[0])
    top = kernel_share(profile, top_name)
    summary = f"{len(names)} kernel(s)" + (f" in {launches} launch(es)" if launches else "")
    if total is None:
        summary += ". The capture has no durations, so it cannot tell which kernel matters."
    else:
        summary += f" take {format_duration(total)} of GPU time."
        if communication:
            summary += f" Communication holds {percent(communication, total):.0f}% of it."
        if top.share_pct is not None and not why_passed_over(top_name):
            summary += f" Of the compute kernels {top.name} holds most, {top.share_pct:.0f}% of all GPU time."
    ranks = rank_rows(profile, names)
    if len(ranks) < 2:
        ranks = []
    else:
        summary += _about_ranks(ranks)
        if len(counts := {rank.launches for rank in ranks}) > 1:
            opened.notes.append(
                f"Ranks have {min(counts)} to {max(counts)} launches, so their totals differ by count too. "
                "Each kernel's `spread` compares mean launches."
            )
    row_of = cache(partial(kernel_row, profile))  # `build` runs again, with fewer rows, until the reply fits

    def build(rows: int) -> KernelsReply:
        shown, page = kernel_page(profile, names, arguments.offset, rows)
        return KernelsReply(
            summary=summary,
            gpu=profile.device.name or profile.device.arch,
            launch_count=launches or None,
            kernel_count=len(names),
            total_us=total,
            compute_us=total - communication if total and communication else None,
            communication_us=communication,
            communication_pct=percent(communication, total),
            rank_count=len(ranks) or None,
            slowest_rank=ranks[0].rank if ranks else None,
            ranks=ranks[:RANKS_AT_EACH_END] + ranks[RANKS_AT_EACH_END:][-RANKS_AT_EACH_END:],
            kernels=[row_of(name) for name in shown],
            page=page,
            next=[
                opened.call("profile_application", "What limits the top kernel", kernel_filter=top.name),
            ],
        )

    again = opened.call("list_kernels", "More rows", **arguments.selection)
    return opened.fit(build, arguments, DEFAULT_ROWS, again)

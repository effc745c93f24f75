"""att_summary's work: pick the dispatch, compute the view, and say what to look at next."""

from typing import Any

from stallwise.analysis.launches.selection import Subject, kernels_matching
from stallwise.analysis.thread_trace.barriers import barriers_view
from stallwise.analysis.thread_trace.costs import hotspots_view, lines_view
from stallwise.analysis.thread_trace.lifetime import lifetime_view
from stallwise.analysis.thread_trace.occupancy import occupancy_view
from stallwise.analysis.thread_trace.pipes import pipes_view
from stallwise.analysis.thread_trace.stats import stats_view
from stallwise.analysis.thread_trace.summary import parts_by_time, summary_view, wave_time
from stallwise.analysis.thread_trace.view import View
from stallwise.schemas.att import TraceReply, ViewName
from stallwise.schemas.errors import InputError
from stallwise.schemas.profile import Disassembly, Measurement
from stallwise.schemas.reply import Next, Page
from stallwise.schemas.trace import Trace, WavePart
from stallwise.tools.att_summary import TraceArguments
from stallwise.tools.common.opened import Opened
from stallwise.tools.common.workspace import Workspace

DEFAULT_ROWS = 10

_LATENCY = Next.reading("What waits and few waves mean, and what helps", "skill://thread-trace/references/latency.md")
_COMPUTE = Next.reading("What stall and issue time mean, and what helps", "skill://thread-trace/references/compute.md")
_BARRIERS = Next.reading("Why waves wait for each other", "skill://thread-trace/references/synchronization.md")
_OVERVIEW = Next.reading("How to read each kind of wave time", "skill://thread-trace/SKILL.md")
# For each kind of time: the page that explains it, and the view that looks closer.
_FOLLOW: dict[WavePart, tuple[Next, ViewName]] = {
    "wait": (_LATENCY, "occupancy"),
    "drain": (_LATENCY, "occupancy"),
    "barrier": (_BARRIERS, "barriers"),
    "stall": (_COMPUTE, "pipes"),
    "issue": (_COMPUTE, "pipes"),
    "other_immediate": (_OVERVIEW, "pipes"),
    "idle": (_OVERVIEW, "pipes"),
    "before_first": (_OVERVIEW, "lifetime"),
}
_WHY: dict[ViewName, str] = {
    "occupancy": "See whether more resident waves could cover the waiting",
    "barriers": "See which wave the others wait for",
    "pipes": "See which class of instruction holds the time",
    "lifetime": "See how long waves live, and what makes some live longer",
    "lines": "Find the source lines that hold the cost",
    "hotspots": "Find the instructions that hold the cost",
}


def _traced(opened: Opened, kernel_filter: str | None) -> list[Measurement]:
    traced = [each for each in opened.profile.measurements if each.read_trace]
    if not (traits := opened.profile.device.traits).has_thread_trace:
        raise InputError(
            f"Thread traces exist only on AMD GPUs, and this profile is {traits.name}'s. Use pc_sampling on it."
        )
    if not traced:
        raise InputError(
            "This AMD profile holds no thread trace. Call att_summary with `command` to record one, "
            "or pass the folder that `rocprofv3 --att` wrote."
        )
    names = set(kernels_matching(opened.profile, kernel_filter))
    return [each for each in traced if each.kernel in names]


def _view(opened: Opened, subject: Subject, code: Disassembly, name: ViewName, wanted: slice) -> View:
    if not (trace := subject.trace):
        raise InputError(
            f"The {name} view needs stall and idle cycles, which this older listing lacks. "
            "Pass the whole capture folder, or use the view 'stats'."
        )
    match name:
        case "pipes":
            return pipes_view(trace)
        case "lifetime":
            return lifetime_view(trace)
        case "occupancy":
            return occupancy_view(trace, subject.counters, subject.block)
        case "lines":
            return lines_view(trace, code, wanted, opened.source_root)
        case "hotspots":
            return hotspots_view(trace, code, wanted)
        case "barriers":
            return barriers_view(trace, code, wanted)
        case _:
            return summary_view(trace, subject.device)


def _can_show(trace: Trace, name: ViewName) -> bool:
    if name == "occupancy":
        return trace.residency is not None
    return name not in ("lifetime", "barriers") or not trace.waves.empty


def _next(opened: Opened, subject: Subject, code: Disassembly, name: ViewName, view: View) -> list[Next]:
    """From the kind of time to its place in the code, and from there to its cause."""
    same: dict[str, Any] = {"launch": subject.launch} if len(opened.profile.launches) > 1 else {}
    causes = opened.call("analyze_instruction_hotspots", "See which earlier instructions the waits are for", **same)
    if not (trace := subject.trace):
        return [causes, _OVERVIEW]
    page, closer = _FOLLOW[view.part or parts_by_time(trace)[0]]
    where: ViewName = "lines" if any(code.instructions["frames"]) else "hotspots"
    onward: dict[ViewName, list[ViewName]] = {"lines": ["hotspots", closer], "hotspots": [closer]}
    views = [each for each in onward.get(name, [closer, where]) if each != name and _can_show(trace, each)]
    calls = [opened.call("att_summary", _WHY[each], view=each, **same) for each in views]
    if name in ("lines", "hotspots", "stats"):
        calls.append(causes)
    return [*calls, opened.call("diagnose", "Get causes, fixes and expected gains", **same), page]


def _headline(trace: Trace | None) -> dict[str, Any]:
    if trace is None:
        return {}
    return {
        "waves": trace.wave_count,
        "wave_time": wave_time(trace),
        "cycles_per_wave": trace.cycles_per_wave,
        "instructions_per_wave": trace.instructions_per_wave,
    }


def _table(view: View, offset: int, count: int) -> dict[str, Any]:
    if not (table := view.table):
        return {}
    rows = table.rows[:count]
    page = Page(offset=offset, shown=len(rows), total=table.total, covered_pct=sum(table.shares_pct[:count]))
    return {table.field: rows, "page": page}


def reply_with_view(opened: Opened, arguments: TraceArguments) -> TraceReply:
    traced = _traced(opened, arguments.kernel_filter)
    subject = opened.select(arguments.kernel_filter, arguments.launch)
    if not any(each.read_trace for each in subject.measurements) or not (code := subject.code):
        others = (
            f"Pass launch={traced[0].launch}, which was" if traced else "Call att_summary with `command` to have it"
        )
        raise InputError(f"Launch {subject.launch} of {subject.name} was not traced. {others} traced.")
    wanted = slice(arguments.offset, arguments.offset + (arguments.top_n or DEFAULT_ROWS))
    if arguments.view == "stats":
        view = stats_view(subject, code, traced, wanted)
    else:
        view = _view(opened, subject, code, arguments.view, wanted)
    warnings = [*(subject.trace.notes if subject.trace else []), *view.notes]
    if len(traced) > 1 and arguments.launch is None and arguments.view != "stats":
        warnings.append(f"This is launch {subject.launch}, one of {len(traced)} traced; the view 'stats' lists them.")
    fields = {**_headline(subject.trace), **view.fields, "next": _next(opened, subject, code, arguments.view, view)}

    def build(count: int) -> TraceReply:
        return TraceReply(
            summary=view.text,
            kernel=subject.name,
            view=arguments.view,
            launch=subject.launch,
            warnings=warnings,
            **fields,
            **_table(view, arguments.offset, count),
        )

    again = opened.call("att_summary", "More rows", view=arguments.view, **arguments.selection)
    return opened.fit(build, arguments, DEFAULT_ROWS, again)


def answer(arguments: TraceArguments, workspace: Workspace) -> TraceReply:
    return reply_with_view(workspace.open(arguments, "trace"), arguments)

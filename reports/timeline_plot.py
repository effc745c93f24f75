"""A recording as a picture: its phases, and one step with the host above the GPU and what holds its time."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from stallwise.analysis.intervals import Busy
from stallwise.analysis.timeline.findings.choice import Choice, choose
from stallwise.analysis.timeline.gaps import Gap, idle_gaps
from stallwise.analysis.timeline.scope import Scope
from stallwise.reports.labels import place_name, place_names, runs_of, work_names
from stallwise.reports.plot import as_png, panels, plain_label
from stallwise.schemas.timeline import NO_ROW, Timeline
from stallwise.schemas.units import format_duration

MAX_STREAMS = 6
MAX_BARS = 20_000  # in a row; beyond that the shortest, which no pixel would show, are left out
MAX_LABELS = 14  # in a row
GAPS_NAMED = 3
LEAST_LABEL_SHARE = 0.07  # of the width
LEAST_IDLE_SHARE = 0.005
CHARACTERS_ACROSS = 150
MAX_NAME_CHARACTERS = 76
_WORK_COLOURS = ("#3d9bd4", "#e69f00", "#2fb58f", "#cc79a7", "#e4d63a", "#9a8ce0")
_OTHER_COLOUR = "#b9c4cc"
_CALL_COLOURS = {"launch": "#1b3a5c", "copy or set": "#8a6d3b", "wait": "#d55e00", "allocation": "#1d6b45"}
_CALL_LABELS = {"launch": "launch", "graph_launch": "launch", "copy": "copy or set", "set": "copy or set"}
_CALL_LABELS |= {"sync": "wait", "allocate": "allocation", "free": "allocation"}
_PYTHON_COLOURS = ("#dddddd", "#bbbbbb")
_IDLE_COLOUR = "#fbe3df"
_PHASE_COLOURS = {
    "steps": ("#0072b2", "#56b4e9", "#009e73", "#cc79a7"),
    "once": ("#555555", "#e69f00", "#8a3b12", "#e4d63a", "#6a51a3", "#aaaaaa"),
}
_WAITING_COLOUR = "#eeeeee"


class _Holder(NamedTuple):
    name: str
    time_ns: int
    colour: str


def _gap_name(timeline: Timeline, gap: Gap) -> str:
    call = None if gap.call == NO_ROW else str(timeline.calls.at[gap.call, "name"])
    return place_name(timeline, gap.stack) or call or "waiting for the host"


class _Chart:
    def __init__(self, axes: Axes, start_ns: int, end_ns: int) -> None:
        self.axes, self.start_ns, self.end_ns = axes, start_ns, end_ns
        self.rows: list[str] = []

    def ms(self, time_ns: float) -> float:
        return (time_ns - self.start_ns) / 1e6

    def visible(self, table: pd.DataFrame) -> pd.DataFrame:
        return table[(table["end_ns"] > self.start_ns) & (table["start_ns"] < self.end_ns)]

    def add_row(self, name: str, table: pd.DataFrame, colours: Sequence[str]) -> None:
        starts, lengths = table["start_ns"].to_numpy(), (table["end_ns"] - table["start_ns"]).to_numpy()
        kept = np.argsort(-lengths, kind="stable")[:MAX_BARS]
        bars = [(self.ms(starts[row]), lengths[row] / 1e6) for row in kept]
        fills = [colours[row] for row in kept]
        self.axes.broken_barh(bars, (len(self.rows) - 0.35, 0.7), facecolors=fills, edgecolors=fills, linewidth=0.3)
        self.rows.append(name)

    def write(self, start_ns: int, end_ns: int, row: float, text: str) -> None:
        start_ns, end_ns = max(start_ns, self.start_ns), min(end_ns, self.end_ns)
        if (share := (end_ns - start_ns) / max(self.end_ns - self.start_ns, 1)) >= LEAST_LABEL_SHARE:
            label = plain_label(text, int(share * CHARACTERS_ACROSS))
            self.axes.text(self.ms((start_ns + end_ns) / 2), row, label, ha="center", va="center", fontsize=7.5)


def _draw_host(chart: _Chart, scope: Scope) -> list[Patch]:
    """Returns the legend of its calls."""
    timeline = scope.timeline
    spans = chart.visible(timeline.host_spans[timeline.host_spans["process"] == scope.process])
    calls = chart.visible(timeline.calls[timeline.calls["process"] == scope.process])
    if len(spans):
        launching = calls["thread"][calls["thread"].isin(spans["thread"])]
        spans = spans[spans["thread"] == (launching if len(launching) else spans["thread"]).mode()[0]]
        merged = runs_of(spans, place_names(timeline, spans["stack"]))
        for start_ns, end_ns, place in merged.to_numpy().tolist():
            chart.write(start_ns, end_ns, len(chart.rows), place)
        chart.add_row(
            "Python" if timeline.has_python_spans else "Blocked",
            merged,
            [_PYTHON_COLOURS[row % 2] for row in range(len(merged))],
        )
    labels = calls["kind"].map(_CALL_LABELS).dropna()
    if len(labels):
        chart.add_row("Host calls", calls.loc[labels.index], labels.map(_CALL_COLOURS).tolist())
    return [Patch(color=_CALL_COLOURS[label], label=label) for label in labels.unique()]


def _draw_gpu(chart: _Chart, scope: Scope) -> list[_Holder]:
    """The work that holds most time gets a colour of its own. Returns that, and the rest as one."""
    ops = chart.visible(scope.timeline.gpu_ops[scope.timeline.gpu_ops["process"] == scope.process])
    names = work_names(scope.timeline, ops)
    time_ns = ops["end_ns"].clip(upper=chart.end_ns) - ops["start_ns"].clip(lower=chart.start_ns)
    totals = time_ns.groupby(names).agg(["sum", "size"]).sort_values("sum", ascending=False, kind="stable")
    colours = dict(zip(totals.index, _WORK_COLOURS, strict=False))
    busiest = time_ns.groupby([ops["device"], ops["stream"]]).sum().nlargest(MAX_STREAMS)
    for device, stream in sorted(busiest.index):
        own = ops[["start_ns", "end_ns"]].assign(name=names)[(ops["device"] == device) & (ops["stream"] == stream)]
        for start_ns, end_ns, name in own.loc[time_ns[own.index].nlargest(MAX_LABELS).index].to_numpy().tolist():
            chart.write(start_ns, end_ns, len(chart.rows), name)
        row = f"GPU {device}" + ("" if stream == NO_ROW else f", stream {stream}")
        chart.add_row(row, own, own["name"].map(colours).fillna(_OTHER_COLOUR).tolist())
    holders = [
        _Holder(f"{plain_label(name, MAX_NAME_CHARACTERS)} ({count:,})", total_ns, colours[name])
        for name, (total_ns, count) in zip(colours, totals.to_numpy().tolist(), strict=False)
    ]
    if len(rest := totals[len(colours) :]):
        holders.append(_Holder(f"all other work ({rest['size'].sum():,})", rest["sum"].sum(), _OTHER_COLOUR))
    return holders


def _draw_gaps(chart: _Chart, timeline: Timeline, gaps: list[Gap], first_row: int) -> list[_Holder]:
    """Shades the gaps, and returns what the host was in for most of them."""
    longest = sorted(gaps, key=lambda gap: gap.start_ns - gap.end_ns)[:MAX_BARS]
    bars = [(chart.ms(gap.start_ns), (gap.end_ns - gap.start_ns) / 1e6) for gap in longest]
    chart.axes.broken_barh(bars, (first_row - 0.5, len(chart.rows) - first_row), facecolors=_IDLE_COLOUR, zorder=0)
    idle_ns: Counter[str] = Counter()
    for gap in longest:
        idle_ns[name := _gap_name(timeline, gap)] += gap.end_ns - gap.start_ns
        chart.write(gap.start_ns, gap.end_ns, first_row, name)
    named = {f"GPU idle: {plain_label(name)}": time_ns for name, time_ns in idle_ns.most_common(GAPS_NAMED)}
    named["GPU idle: all else"] = sum(gap.end_ns - gap.start_ns for gap in gaps) - sum(named.values())
    least_ns = LEAST_IDLE_SHARE * (chart.end_ns - chart.start_ns)
    return [_Holder(name, time_ns, _IDLE_COLOUR) for name, time_ns in named.items() if time_ns > least_ns]


def _draw_holders(axes: Axes, holders: list[_Holder], shown_ns: int) -> None:
    holders = sorted(holders, key=lambda each: (each.colour == _OTHER_COLOUR, -each.time_ns))
    times_ns = [each.time_ns for each in holders]
    bars = axes.barh(range(len(holders)), times_ns, color=[each.colour for each in holders])
    axes.set_yticks(range(len(holders)), [each.name for each in holders])
    labels = [f"{format_duration(each / 1e3)}, {each / max(shown_ns, 1):.0%}" for each in times_ns]
    axes.bar_label(bars, labels, padding=4, fontsize=8.5)
    axes.set(xticks=[], xlim=(0, 1.25 * max([1, *times_ns])))
    axes.set_title("What holds that time (launches in brackets; streams add up)", loc="right")
    axes.tick_params(labelsize=8.5)
    axes.invert_yaxis()
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def _draw_phases(axes: Axes, scope: Scope) -> None:
    first, last = scope.gpu.recording
    total_ns, used, legend = sum(each.wall_ns for each in scope.phases), Counter[str](), []
    for phase in scope.phases:
        colours = _PHASE_COLOURS.get(phase.kind, (_WAITING_COLOUR,))
        colour, stretches = colours[used[phase.kind] % len(colours)], phase.stretches
        used[phase.kind] += 1
        kept = np.argsort(-stretches.lengths, kind="stable")[:MAX_BARS]
        bars = list(zip((stretches.starts[kept] - first) / 1e6, stretches.lengths[kept] / 1e6, strict=True))
        axes.broken_barh(bars, (0, 1), facecolors=colour)
        legend.append(Patch(color=colour, label=f"{plain_label(phase.name)} {phase.wall_ns / total_ns:.0%}"))
    axes.set(xlim=(0, max(last - first, 1) / 1e6), ylim=(0, 1), yticks=[])
    axes.xaxis.set_major_formatter("{x:,.10g} ms")
    axes.set_title(f"The recording: {format_duration((last - first) / 1e3)}", loc="left")
    axes.legend(handles=legend, loc="lower right", bbox_to_anchor=(1, 1), ncols=5, fontsize=8, frameon=False)


def _title(scope: Scope, choice: Choice | None, shown_ns: int) -> str:
    rank = f" on rank {scope.pace.rank}" if scope.pace else ""
    if not (choice and choice.step and scope.phase and scope.step_us):
        return f"All GPU work{rank}, as recorded: {format_duration(shown_ns / 1e3)}"
    which = f"One of the slower {choice.share:.0%} of the steps" if choice.is_slow else "One step"
    phase = "" if scope.phase.name == "steps" else f" ({plain_label(scope.phase.name)})"
    shown, median = format_duration(shown_ns / 1e3), format_duration(scope.step_us)
    return f"{which}{phase}{rank}, as recorded: {shown}" + (
        f"; the median step takes {median}" if median != shown else ""
    )


def draw_step(scope: Scope) -> bytes:
    """A PNG of the kind of step that holds most time; of all GPU work where none repeats, or all is in scope."""
    choice = None if scope.everything else max(choose(scope), key=lambda each: each.total_us)
    step = choice.step if choice else None
    shown = (Busy.between(step.start_ns, step.end_ns) - scope.gpu.waiting if step else None) or scope.span
    # A request begins where the longest wait in its step ends.
    pauses = np.append(0, shown.starts[1:] - shown.ends[:-1])
    start_ns, end_ns = int(shown.starts[pauses.argmax()]), int(shown.ends[-1])
    picture = Figure(figsize=(11, 7.6), dpi=110, layout="constrained")
    above, below = panels(picture, 5, 2.6)
    overview, axes = above.subplots(2, height_ratios=(1, 9))
    _draw_phases(overview, scope)
    chart = _Chart(axes, start_ns, end_ns)
    calls = _draw_host(chart, scope)
    first_gpu_row = len(chart.rows)
    holders = _draw_gpu(chart, scope)
    gaps = [] if scope.lacks_work else idle_gaps(scope, step)
    holders += _draw_gaps(chart, scope.timeline, gaps, first_gpu_row)
    _draw_holders(below.subplots(), holders, end_ns - start_ns)

    axes.set(xlim=(0, chart.ms(chart.end_ns)), ylim=(max(len(chart.rows), 1) - 0.5, -0.5), xlabel="Time (ms)")
    axes.set_yticks(range(len(chart.rows)), chart.rows)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_title(_title(scope, choice, end_ns - start_ns), loc="left")
    if calls:
        axes.legend(handles=calls, loc="upper right", bbox_to_anchor=(1, -0.07), ncols=4, fontsize=8, frameon=False)
    return as_png(picture)

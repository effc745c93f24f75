"""A recording as a picture: its phases, and one step with the host above the GPU and the gaps named."""

from collections import Counter
from collections.abc import Sequence
from pathlib import PurePosixPath

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from stallwise.analysis.intervals import Busy
from stallwise.analysis.launches.names import is_collective
from stallwise.analysis.timeline.findings.choice import Choice, choose
from stallwise.analysis.timeline.frames import user_frame
from stallwise.analysis.timeline.gaps import Gap, idle_gaps
from stallwise.analysis.timeline.scope import Scope
from stallwise.reports.plot import as_png, plain_label
from stallwise.schemas.timeline import NO_ROW, Timeline
from stallwise.schemas.units import format_duration

MAX_STREAMS = 6
MAX_BARS = 20_000  # in a row; beyond that the shortest, which no pixel would show, are left out
GAPS_NAMED = 4
LEAST_LABEL_SHARE = 0.07  # of the width
_COLOURS = {
    "kernel": "#0072b2",
    "copy or set": "#e69f00",
    "collective": "#cc79a7",
    "launch": "#56b4e9",
    "wait": "#d55e00",
    "allocation": "#009e73",
}
_CALL_LABELS = {"launch": "launch", "graph_launch": "launch", "copy": "copy or set", "set": "copy or set"}
_CALL_LABELS |= {"sync": "wait", "allocate": "allocation", "free": "allocation"}
_PYTHON_COLOURS = ("#dddddd", "#bbbbbb")
_IDLE_COLOUR = "#fbe3df"
_PHASE_COLOURS = {"steps": ("#0072b2", "#56b4e9", "#009e73", "#cc79a7"), "once": ("#777777", "#aaaaaa", "#555555")}
_WAITING_COLOUR = "#eeeeee"


def _place(timeline: Timeline, stack: int) -> str | None:
    if not (frame := user_frame(timeline, stack)):
        return None
    exact = timeline.exact_lines and frame.file and frame.line
    return f"{frame.function} ({PurePosixPath(frame.file or '').name}:{frame.line})" if exact else frame.function


def _gap_name(timeline: Timeline, gap: Gap) -> str:
    call = None if gap.call == NO_ROW else str(timeline.calls.at[gap.call, "name"])
    return _place(timeline, gap.stack) or call or "the host"


class _Chart:
    def __init__(self, axes: Axes, start_ns: int, end_ns: int) -> None:
        self.axes, self.start_ns, self.end_ns = axes, start_ns, end_ns
        self.rows: list[str] = []
        self.used: set[str] = set()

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

    def add_labelled_row(self, name: str, table: pd.DataFrame, labels: Sequence[str]) -> None:
        self.used.update(labels)
        self.add_row(name, table, [_COLOURS[label] for label in labels])

    def write(self, start_ns: int, end_ns: int, row: float, text: str, colour: str) -> None:
        start_ns, end_ns = max(start_ns, self.start_ns), min(end_ns, self.end_ns)
        if end_ns - start_ns >= LEAST_LABEL_SHARE * (self.end_ns - self.start_ns):
            middle = self.ms((start_ns + end_ns) / 2)
            self.axes.text(middle, row, plain_label(text), ha="center", va="center", fontsize=7.5, color=colour)


def _draw_host(chart: _Chart, scope: Scope) -> None:
    timeline = scope.timeline
    spans = chart.visible(timeline.host_spans[timeline.host_spans["process"] == scope.process])
    calls = chart.visible(timeline.calls[timeline.calls["process"] == scope.process])
    if len(spans):
        launching = calls["thread"][calls["thread"].isin(spans["thread"])]
        spans = spans[spans["thread"] == (launching if len(launching) else spans["thread"]).mode()[0]]
        places = spans["stack"].map(
            {stack: _place(timeline, stack) or "" for stack in spans["stack"].unique().tolist()}
        )
        runs = spans.assign(place=places).groupby((places != places.shift()).cumsum())
        merged = runs.agg(start_ns=("start_ns", "min"), end_ns=("end_ns", "max"), place=("place", "first"))
        for start_ns, end_ns, place in merged.to_numpy().tolist():
            chart.write(start_ns, end_ns, len(chart.rows), place.partition(" (")[0], "#222222")
        chart.add_row(
            "Python" if timeline.has_python_spans else "Blocked",
            merged,
            [_PYTHON_COLOURS[row % 2] for row in range(len(merged))],
        )
    if len(calls := calls[calls["kind"].isin(_CALL_LABELS)]):
        chart.add_labelled_row("Host calls", calls, calls["kind"].map(_CALL_LABELS).tolist())


def _draw_gpu(chart: _Chart, scope: Scope) -> None:
    ops = chart.visible(scope.timeline.gpu_ops[scope.timeline.gpu_ops["process"] == scope.process])
    busiest = (ops["end_ns"] - ops["start_ns"]).groupby([ops["device"], ops["stream"]]).sum().nlargest(MAX_STREAMS)
    for device, stream in sorted(busiest.index):
        own = ops[(ops["device"] == device) & (ops["stream"] == stream)]
        labels = [
            "copy or set" if kind in ("copy", "set") else "collective" if is_collective(name) else "kernel"
            for kind, name in zip(own["kind"], own["name"], strict=True)
        ]
        chart.add_labelled_row(f"GPU {device}, stream {stream}", own, labels)


def _draw_gaps(chart: _Chart, timeline: Timeline, gaps: list[Gap], first_row: int) -> list[Patch]:
    """Shades the gaps, and returns a legend of what the host was in for most of them."""
    longest = sorted(gaps, key=lambda gap: gap.start_ns - gap.end_ns)[:MAX_BARS]
    bars = [(chart.ms(gap.start_ns), (gap.end_ns - gap.start_ns) / 1e6) for gap in longest]
    chart.axes.broken_barh(bars, (first_row - 0.5, len(chart.rows) - first_row), facecolors=_IDLE_COLOUR, zorder=0)
    idle_ns: Counter[str] = Counter()
    for gap in longest:
        idle_ns[name := _gap_name(timeline, gap)] += gap.end_ns - gap.start_ns
        chart.write(gap.start_ns, gap.end_ns, first_row, name.partition(" (")[0], "#8c2d04")
    return [
        Patch(color=_IDLE_COLOUR, label=f" idle for {format_duration(time_ns / 1e3)} in {plain_label(name)}")
        for name, time_ns in idle_ns.most_common(GAPS_NAMED)
    ]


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
    axes.set_title(f"The recording: {format_duration((last - first) / 1e3)}", loc="left")
    axes.legend(handles=legend, loc="lower right", bbox_to_anchor=(1, 1), ncols=5, fontsize=8, frameon=False)


def _title(scope: Scope, choice: Choice | None, shown_ns: int) -> str:
    if not (choice and choice.step and scope.phase):
        return f"All GPU work, as recorded: {format_duration(shown_ns / 1e3)}"
    which = f"One of the slower {choice.share:.0%} of the steps" if choice.is_slow else "One step"
    title = f"{which} ({plain_label(scope.phase.name)}), as recorded: {format_duration(shown_ns / 1e3)}"
    if choice.step.detailed and scope.unprofiled and choice.step_us:
        title += f" ({format_duration(choice.step_us)} while the host is not recorded)"
    return title


def draw_step(scope: Scope) -> bytes:
    """A PNG of the kind of step that holds most time; of all GPU work where none repeats, or all is in scope."""
    choice = None if scope.everything else max(choose(scope), key=lambda each: each.total_us)
    step = choice.step if choice else None
    shown = (Busy.between(step.start_ns, step.end_ns) - scope.gpu.waiting if step else None) or scope.span
    # A request begins where the longest wait in its step ends.
    pauses = np.append(0, shown.starts[1:] - shown.ends[:-1])
    start_ns, end_ns = int(shown.starts[pauses.argmax()]), int(shown.ends[-1])
    picture = Figure(figsize=(11, 5.2), dpi=110, layout="constrained")
    overview, axes = picture.subplots(2, height_ratios=(1, 9))
    _draw_phases(overview, scope)
    chart = _Chart(axes, start_ns, end_ns)
    _draw_host(chart, scope)
    first_gpu_row = len(chart.rows)
    _draw_gpu(chart, scope)
    gaps = _draw_gaps(chart, scope.timeline, [] if scope.lacks_work else idle_gaps(scope, step), first_gpu_row)

    axes.set(xlim=(0, chart.ms(chart.end_ns)), ylim=(max(len(chart.rows), 1) - 0.5, -0.5), xlabel="Time (ms)")
    axes.set_yticks(range(len(chart.rows)), chart.rows)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_title(_title(scope, choice, end_ns - start_ns), loc="left")
    kinds = [Patch(color=colour, label=label) for label, colour in _COLOURS.items() if label in chart.used]
    picture.legend(handles=[*kinds, *gaps], loc="outside lower center", ncols=3, fontsize=8.5, frameon=False)
    return as_png(picture)

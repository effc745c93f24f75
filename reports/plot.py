"""The roofline as a picture."""

import io
import math
import warnings
from collections.abc import Sequence
from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.ticker import FuncFormatter

from stallwise.analysis.launches.names import is_collective
from stallwise.analysis.launches.selection import Subject, ranking, select
from stallwise.analysis.roofline.position import Overrides, roofline_of, unit_name
from stallwise.reports.roofline_text import achieved
from stallwise.schemas.counters import Counters
from stallwise.schemas.plain_text import harmless
from stallwise.schemas.roofline import Limiter, Roofline, RooflinePoint
from stallwise.schemas.units import format_number, known, ratio, shorten

MAX_KERNELS = 5
MAX_LABEL_CHARACTERS = 44
SHARED_PASS_BYTES = 128  # 32 banks of 4 bytes
_COLOURS = ("#d55e00", "#0072b2", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")  # told apart with colour blindness too
_BACKING = {"color": "white", "pad": 1}
_MARKERS = "osD^vP"
_INK, _PALE = "#222222", "#9db4c6"


class Point(NamedTuple):
    name: str
    position: RooflinePoint


def other_kernels(subject: Subject, overrides: Overrides) -> list[Point]:
    """The counted kernels that hold most time, besides this one."""
    profile = subject.profile
    measured = {each.kernel for each in profile.measurements if each.read_counters} - {subject.kernel}
    names = [name for name in ranking(profile).totals.index if name in measured and not is_collective(name)]
    others = [select(profile, name) for name in names[: MAX_KERNELS - 1]]
    same_gpu = Overrides(peak_gbps=overrides.peak_gbps, gpu_model=overrides.gpu_model)
    return [Point(other.name, roofline_of(other, same_gpu)) for other in others if other.counters]


def plain_label(text: str, limit: int = MAX_LABEL_CHARACTERS) -> str:
    """Matplotlib reads text between dollar signs as mathematics."""
    return shorten(harmless(" ".join(text.split())), limit).replace("$", r"\$")


def _placed(points: Sequence[Point]) -> dict[int, tuple[float, float]]:
    """Intensity and TFLOPS by index. Logarithmic axes have no place for a kernel without FLOPs or bytes."""
    pairs = ((point.position.arithmetic_intensity, point.position.tflops) for point in points)
    return {index: (x, y) for index, (x, y) in enumerate(pairs) if x and y}


def _compute_roofs(points: Sequence[Point]) -> dict[str, float]:
    """One per data type and unit. Clocks differ between kernels, so the first kernel's stands."""
    roofs: dict[str, float] = {}
    for _, position in points:
        if position.peak_tflops:
            work = position.work if isinstance(position, Roofline) else None
            unit = next((row.unit for row in work or [] if row.dtype == position.dtype), "")
            label = f"{position.dtype or 'compute'} {unit}".strip()
            if not any(0.8 < position.peak_tflops / peak < 1.25 for peak in roofs.values()):
                roofs.setdefault(label, position.peak_tflops)
    return roofs


def _unit_label(unit: Limiter, subject: Subject) -> str:
    return unit_name(unit, subject.device.traits).removeprefix("the ")


class _OnChip(NamedTuple):
    """The roof of a full unit besides DRAM and the arithmetic peak."""

    name: str
    busy_pct: float
    tflops: float  # of the kernel, if the unit were busy all the time
    intensity: float | None  # operations per byte at that level, if it is a cache whose bytes were counted


def _on_chip(roofline: Roofline, subject: Subject) -> _OnChip | None:
    """A unit's rate depends on the mix of requests, so its roof follows from how busy this kernel keeps it."""
    unit, share = roofline.limiter, roofline.limiter_pct
    if not (unit and share and roofline.tflops) or unit == "dram" or share == roofline.compute_pct:
        return None
    moved = next((each.moved_bytes for each in roofline.caches or [] if each.level == unit), None)
    if moved and unit == "l1" and (counters := subject.counters):
        moved += SHARED_PASS_BYTES * ((counters.shared_passes or 0) - (counters.shared_conflict_passes or 0))
    return _OnChip(_unit_label(unit, subject), share, roofline.tflops * 100 / share, ratio(roofline.flops, moved))


def _draw_on_chip(axes: Axes, roof: _OnChip, top: float | None) -> None:
    (left, right), colour = axes.get_xlim(), _COLOURS[0]
    if not roof.intensity:
        label = f" {roof.name}: full at {format_number(roof.tflops, 'TFLOPS')}, with this kernel's instructions"
        axes.axhline(roof.tflops, color=colour, linewidth=1.6, label=label)
        return
    slope = roof.tflops / roof.intensity
    label = f" {roof.name}: full at {format_number(slope * 1e3, 'GB/s')}, with this kernel's accesses"
    end = top / slope if top else right
    axes.plot([left, end], [left * slope, end * slope], color=colour, linewidth=1.6, label=label)
    axes.plot([end, right], [end * slope] * 2, color=_INK, linewidth=1.6)
    label = f" the kernel, by its bytes at that level: {format_number(roof.busy_pct, '%')} of that roof"
    height = roof.tflops * roof.busy_pct / 100
    axes.plot(roof.intensity, height, "o", color=colour, mfc="none", mew=2, markersize=12, label=label, zorder=10)


def _draw_roofs(axes: Axes, roofline: Roofline, roofs: dict[str, float]) -> None:
    left, right = axes.get_xlim()
    top = max(roofs.values(), default=None)
    for label, peak in roofs.items():
        ridge = peak * 1e3 / roofline.peak_gbps if roofline.peak_gbps else left
        axes.plot([ridge, right], [peak, peak], color=_INK, linewidth=1.6)
        text = f"{label} {format_number(peak, 'TFLOPS')}"
        axes.annotate(text, (right, peak), xytext=(-5, 7), textcoords="offset points", ha="right", fontsize=9)
    for label, gbps, style in (("DRAM peak", roofline.peak_gbps, "-"), ("same-size copy", roofline.memcpy_gbps, "--")):
        if gbps:
            end = top * 1e3 / gbps if top else right
            heights = [left * gbps / 1e3, end * gbps / 1e3]
            axes.plot(
                [left, end], heights, style, color=_INK, linewidth=1.6, label=f" {label}: {format_number(gbps, 'GB/s')}"
            )


def _draw_roofline(axes: Axes, roofline: Roofline, points: Sequence[Point], on_chip: _OnChip | None) -> None:
    placed, roofs = _placed(points), _compute_roofs(points)
    ridges = [peak * 1e3 / roofline.peak_gbps for peak in roofs.values() if roofline.peak_gbps]
    intensities = [*(x for x, _ in placed.values()), *ridges]
    intensities += [on_chip.intensity] if on_chip and on_chip.intensity else []
    left, right = min(intensities) / 8, max(intensities) * 12
    heights = [
        *(y for _, y in placed.values()),
        *roofs.values(),
        *([left * roofline.peak_gbps / 1e3] if roofline.peak_gbps else []),
    ]
    axes.set(xscale="log", yscale="log", xlim=(left, right), ylim=(min(heights) / 2, max(heights) * 3))
    axes.set(xlabel="Arithmetic intensity (operations per byte moved)", ylabel="TFLOPS")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    _draw_roofs(axes, roofline, roofs)
    if on_chip:
        _draw_on_chip(axes, on_chip, max(roofs.values(), default=None))
    for index, (name, position) in enumerate(points):
        share = (
            f"{format_number(position.roofline_pct, '%')} of the DRAM or compute roof"
            if position.roofline_pct is not None
            else "no roof"
        )
        # The space keeps a name that starts with an underscore in the legend.
        label = f" {plain_label(name)}: {share}" + ("" if index in placed else " (not drawn)")
        x, y = placed.get(index, (math.nan, math.nan))
        axes.plot(
            x, y, _MARKERS[index], color=_COLOURS[index], markersize=7 if index else 10, label=label, zorder=9 - index
        )
    axes.grid(color="#e4e4e4")
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.13), fontsize=8.5, frameon=False)


def _draw_shares(axes: Axes, roofline: Roofline, subject: Subject | None) -> None:
    """How full each unit is, as far as that is known. The one that holds the kernel back stands out."""
    counters = (subject.counters if subject else None) or Counters()
    shares = {
        "compute peak": roofline.compute_pct,
        "DRAM": roofline.bandwidth_pct,
        "same-size copy": roofline.memcpy_pct,
    }
    blamed = None
    if subject:
        units: dict[Limiter, float | None] = {"l2": counters.l2_throughput_pct, "l1": counters.l1_throughput_pct}
        if roofline.limiter:
            units[roofline.limiter], blamed = roofline.limiter_pct, _unit_label(roofline.limiter, subject)
        if blamed and roofline.limiter_pct == roofline.compute_pct:
            del shares["compute peak"]
        shares |= {_unit_label(unit, subject): share for unit, share in units.items()}
    found = known(shares)
    colours = [_COLOURS[0] if name == blamed else _PALE for name in found]
    bars = axes.barh(list(found), list(found.values()), color=colours, height=0.6)
    axes.bar_label(bars, [format_number(share, "%") for share in found.values()], padding=4, bbox=_BACKING)
    axes.axvline(100, color=_INK, linewidth=1.6)
    axes.set(xlim=(0, 1.15 * max([100, *found.values()])), xlabel="Share of each limit (%)")
    axes.invert_yaxis()


def draw(name: str, roofline: Roofline, others: Sequence[Point] = (), subject: Subject | None = None) -> bytes:
    """A PNG of one kernel under its roofs, with others beside it. Without FLOPs or bytes it has only the shares."""
    points = [Point(name, roofline), *others][: len(_COLOURS)]
    on_roofline = 0 in _placed(points)
    picture = Figure(figsize=(8, 7 + 0.2 * len(points) if on_roofline else 3), dpi=110, layout="constrained")
    title = f"{plain_label(name)} on {plain_label(roofline.gpu)}" if roofline.gpu else plain_label(name)
    picture.suptitle(f"{title}\n{achieved(roofline) or 'no rates were collected'}", fontsize=10.5)
    if on_roofline:
        above, below = panels(picture, 3.4, 1)
        _draw_roofline(above.subplots(), roofline, points, _on_chip(roofline, subject) if subject else None)
    _draw_shares((below if on_roofline else picture).subplots(), roofline, subject)
    for axes in picture.axes:
        axes.spines[["top", "right"]].set_visible(False)
    return as_png(picture)


def panels(picture: Figure, *heights: float) -> list[SubFigure]:
    """One above the other, each with margins of its own."""
    grid = picture.add_gridspec(len(heights), height_ratios=heights)
    return [picture.add_subfigure(grid[row]) for row in range(len(heights))]


def as_png(picture: Figure) -> bytes:
    png = io.BytesIO()
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # glyphs that the font lacks
        picture.savefig(png, format="png")
    return png.getvalue()

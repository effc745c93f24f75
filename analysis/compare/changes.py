"""What changed between two captures of a kernel."""

from collections import defaultdict
from pathlib import Path

import numpy as np
import pandas as pd

from stallwise.analysis.code.blame import blame
from stallwise.analysis.code.sites import sites
from stallwise.analysis.code.source import brief_location, source_text
from stallwise.analysis.compare.matching import of_shape
from stallwise.analysis.launches.kernels import total_us
from stallwise.analysis.launches.selection import Subject, number, ranking, typical_launches
from stallwise.analysis.roofline.metrics import metrics_of
from stallwise.analysis.timing import Timing
from stallwise.schemas.comparison import Change, KernelChange, LineChange
from stallwise.schemas.profile import Frame, Profile

MOVED = 0.05
LEAST_POINTS = 2.0  # a percentage that moves less has not moved
_NOT_METRICS = {"kernel", "counts", "gpu", "counted_us", "peak_tflops", "peak_gbps", "memcpy_gbps", "latency_us"}
_NEVER_MODELLED = {"instructions", "active_lanes", "registers_per_thread", "shared_bytes_per_block", "grid", "block"}


def _doubt(subject: Subject) -> str | None:
    """About its duration, if that comes from the run that was counted."""
    return subject.counters.doubt if subject.counters and subject.counted_us == subject.duration_us else None


def timing(subject: Subject) -> Timing | None:
    if _doubt(subject):
        return None
    launches = typical_launches(subject.launches)
    if not len(same := of_shape(launches, subject)):
        same = typical_launches(of_shape(subject.launches, subject))
    times = (same["duration_us"] / same["calls"]).dropna()
    if not len(times := times[times > 0]):
        return None
    low, median, high = map(float, np.percentile(times, [25, 50, 75]))
    return Timing((low, median, high), len(times))


def speedup_range(before: Timing, after: Timing) -> list[float] | None:
    if min(before.launches, after.launches) < 2:
        return None
    return [before.quartiles[0] / after.quartiles[2], before.quartiles[2] / after.quartiles[0]]


def _moved(name: str, old: object, new: object) -> bool:
    if isinstance(old, int | float) and isinstance(new, int | float):
        return abs(new - old) > max(MOVED * max(abs(old), abs(new)), LEAST_POINTS * name.endswith("_pct"))
    return old is not None and new is not None and old != new


def _figures(subject: Subject) -> dict[str, float | str | None]:
    counted = (
        subject.counters.model_dump(include={"instructions", "read_bytes", "written_bytes", "active_lanes"})
        if subject.counters
        else {}
    )
    return {**metrics_of(subject).model_dump(exclude=_NOT_METRICS), **counted}


def _mixes_models_in(before: Subject, after: Subject) -> bool:
    """Then a modelled figure and a measured one would differ even for the same code."""
    return {before.counts, after.counts} == {"derived", "measured"}


def metric_changes(before: Subject, after: Subject) -> list[Change]:
    old, new = _figures(before), _figures(after)
    if _mixes_models_in(before, after):
        old = {name: value for name, value in old.items() if name in _NEVER_MODELLED}
    return [
        Change(name=name, before=old[name], after=new[name]) for name in old if _moved(name, old[name], new.get(name))
    ]


def _blame_by_line(subject: Subject, root: Path | None) -> dict[str, tuple[Frame, str | None, float]]:
    if not (code := subject.code) or not (total := blame(code).blamed.sum()):
        return {}
    shares: dict[Frame, float] = defaultdict(float)
    for site, blamed in zip(sites(code), blame(code).blamed, strict=True):
        if site and blamed:
            shares[site.frame] += 100 * blamed / total
    lines: dict[str, tuple[Frame, str | None, float]] = {}
    for frame, share in shares.items():
        # A file on disk may have been edited since, so only the capture's own text identifies a line.
        key = source_text(code, frame, None) or brief_location(frame)
        lines[key] = (frame, source_text(code, frame, root), share + (lines[key][2] if key in lines else 0))
    return lines


def line_changes(before: Subject, after: Subject, root: Path | None) -> list[LineChange]:
    """The greatest change in time first, or in share without durations."""
    old, new = _blame_by_line(before, None), _blame_by_line(after, root)
    if not old or not new or _mixes_models_in(before, after):
        return []
    timed = bool(before.duration_us and after.duration_us)
    old_scale, new_scale = ((before.duration_us or 0) / 100, (after.duration_us or 0) / 100) if timed else (1.0, 1.0)
    changes = []
    for key in old | new:
        frame, text, _ = new.get(key) or old[key]
        old_pct, new_pct = (side[key][2] if key in side else None for side in (old, new))
        difference = abs((new_pct or 0) * new_scale - (old_pct or 0) * old_scale)
        if difference >= LEAST_POINTS * max(old_scale, new_scale):
            change = LineChange(
                source_location=brief_location(frame),
                source_text=text,
                before_pct=old_pct,
                after_pct=new_pct,
                before_us=old_pct * old_scale if timed and old_pct else None,
                after_us=new_pct * new_scale if timed and new_pct else None,
            )
            changes.append((difference, change))
    return [change for _, change in sorted(changes, key=lambda pair: -pair[0])]


def per_wave(before: Subject, after: Subject) -> list[Change] | None:
    """Traces catch different numbers of waves, so their sums cannot be compared."""
    if not (old := before.trace) or not (new := after.trace):
        return None
    return [
        Change(name="lifetime_cycles", before=old.cycles_per_wave, after=new.cycles_per_wave),
        Change(name="instructions", before=old.instructions_per_wave, after=new.instructions_per_wave),
        *(
            Change(name=f"{part}_cycles", before=cycles / old.wave_count, after=new.cycles[part] / new.wave_count)
            for part, cycles in old.cycles.items()
        ),
    ]


def whole_us(profile: Profile) -> float | None:
    """All GPU time without a first launch's excess. Unknown if any launch lacks its duration."""
    return float(ranking(profile).warm_us.sum()) if profile.all_timed else None


def program_speedup(before: Subject, after: Subject) -> float | None:
    """Only where both captures hold as many launches of the kernel, so that the totals are for the same work."""
    if _doubt(before) or _doubt(after):
        return None
    old, new = whole_us(before.profile), whole_us(after.profile)
    return old / new if old and new and before.launches["calls"].sum() == after.launches["calls"].sum() else None


def kernel_changes(before: Profile, after: Profile, matched: list[str]) -> list[KernelChange]:
    """Other kernels whose time moved, as when work was shifted into or out of them."""
    old, new = ranking(before), ranking(after)
    totals = pd.DataFrame({"before": old.totals["total_us"], "after": new.totals["total_us"]})
    totals = totals.drop(index=matched)
    moved = (totals["after"].fillna(0) - totals["before"].fillna(0)).abs()
    least = np.maximum(MOVED * totals.max(axis=1), 0.01 * (total_us(before) or 0))
    return [
        KernelChange(
            name=new.short.get(name) or old.short[name],
            before_total_us=number(totals.at[name, "before"]),
            after_total_us=number(totals.at[name, "after"]),
        )
        for name in moved[moved > least].sort_values(ascending=False).index
    ]


def _work_per_wave(subject: Subject) -> float | None:
    """Arithmetic and matrix instructions, which tuning rarely changes unless the work does."""
    if not subject.trace or not subject.code:
        return None
    kinds = np.array([op.kind for op in subject.code.ops])
    executions = subject.code.instructions["executions"].to_numpy()
    useful = executions[kinds == "matrix"].sum() or executions[np.isin(kinds, ["fp16", "fp32", "fp64"])].sum()
    return float(useful) / subject.trace.wave_count


def other_gpu(before: Profile, after: Profile) -> list[str]:
    for attribute in ("vendor", "name", "arch"):
        old, new = getattr(before.device, attribute), getattr(after.device, attribute)
        if old and new and old != new:
            return [f"The GPU differs ({old}, then {new}), so the change is not the code's alone."]
    return []


def differences(before: Subject, after: Subject, steps_compared: bool = False) -> list[str]:
    """Reasons why the two may not be comparable."""
    found = [f"{side}: {doubt}" for side, doubt in (("Before", _doubt(before)), ("After", _doubt(after))) if doubt]
    found += other_gpu(before.profile, after.profile)
    if _mixes_models_in(before, after):
        found.append(
            f"The counts are {before.counts}, then {after.counts}, so loads and lines are not compared. Give both "
            "captures the same `counters`."
        )
    if before.grid and after.grid and (before.grid, before.block) != (after.grid, after.block):
        found.append(
            f"The launch size differs (grid {before.grid} of {before.block}, then {after.grid} of {after.block}): "
            "check that both do the same work."
        )
    for name, old in before.profile.settings.items():
        if (new := after.profile.settings.get(name)) and new != old:
            found.append(f"The setting {name} differs ({old}, then {new}), which changes times. Capture both alike.")
    old_clock, new_clock = (side.counters.clock_mhz if side.counters else None for side in (before, after))
    if old_clock and new_clock and before.device.traits.counts_clock and abs(new_clock / old_clock - 1) > 0.1:
        found.append(f"The clock differs ({old_clock:.0f} MHz, then {new_clock:.0f} MHz).")
    counts = [int(side.launches["calls"].sum()) for side in (before, after)]
    if counts[0] != counts[1] and min(counts) and not steps_compared:
        found.append(
            f"The kernel is launched {counts[0]} times, then {counts[1]} times. So speedup is for one launch, and the "
            "totals may be for different work, which leaves program_speedup unknown."
        )
    if before.trace and after.trace:
        work = (_work_per_wave(before), _work_per_wave(after))
        sizes = (before.trace.instructions_per_wave, after.trace.instructions_per_wave)
        if _moved("", *work) or max(sizes) > 1.25 * min(sizes):
            found.append(
                f"The work per wave differs ({sizes[0]:.0f} instructions, then {sizes[1]:.0f}), so cycles per wave "
                "do not tell which is faster. Time both."
            )
    return found

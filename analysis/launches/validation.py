"""The one check of a Profile, whichever reader made it: what cannot be true goes, and what misleads is named."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd

from stallwise.analysis.caching import once_each
from stallwise.analysis.derived import with_models
from stallwise.analysis.intervals import Busy
from stallwise.analysis.launches.names import is_collective
from stallwise.analysis.launches.selection import ranking
from stallwise.analysis.roofline import peaks
from stallwise.analysis.roofline.position import moved_bytes
from stallwise.analysis.timeline.soundness import examined
from stallwise.schemas.counters import Counters, Device
from stallwise.schemas.profile import Measurement, Profile
from stallwise.schemas.timeline import NO_ROW
from stallwise.schemas.units import first_few, format_duration, ratio

LONGEST_LAUNCH_US = 24 * 3600e6  # more comes from a timestamp that was never set
IMPOSSIBLE_RATE = 8  # times the peak; AMD counts bytes before its last cache, and real captures reach 3.6
IMPOSSIBLE_PCT = 400  # a share whose parts come from different passes can exceed 100
DECIDING_SHARE = 0.25  # of all GPU time
MOSTLY = 0.5
NAMES_SHOWN = 5
_NEVER_ZERO = ("waves", "instructions", "active_lanes", "occupancy_limit_pct", "clock_mhz", "peak_gbps")
_BYTES = ("read_bytes", "written_bytes", "dram_bytes")


def _possible(name: str, value: object) -> bool:
    if not isinstance(value, int | float):
        return True
    return (value > 0 if name in _NEVER_ZERO else value >= 0) and not (name.endswith("_pct") and value > IMPOSSIBLE_PCT)


def _listed(names: list[str]) -> str:
    return first_few(names, NAMES_SHOWN)


def _without_impossible_figures(counters: Counters) -> Counters:
    wrong = [name for name, value in counters if not _possible(name, value)]
    kept: dict[str, object] = dict.fromkeys(wrong)
    for table in ("pipes_pct", "stalls_pct"):
        shares = getattr(counters, table)
        kept[table] = {name: share for name, share in shares.items() if _possible(table, share)}
        wrong += [f"{table}.{name}" for name in shares if not _possible(table, shares[name])]
    notes = list(counters.notes)
    if wrong:
        notes.append(f"No launch can have the values that the capture gives for {_listed(wrong)}, so they are unknown.")
    if counters.suspect_zeros:
        notes.append(
            f"A 0 is suspect in {_listed(counters.suspect_zeros)}: some counters read 0 on a busy GPU, so no figure "
            "here rests on them."
        )
    return counters.model_copy(update={**kept, "notes": notes})


def _without_impossible_rates(counters: Counters, device: Device, time_us: float | None) -> Counters:
    """Either the count or the time is wrong, and nothing tells which."""
    bandwidth = ratio(ratio(moved_bytes(counters), time_us, 1e-3), counters.peak_gbps or peaks.peak_gbps(device)) or 0
    compute = 0.0
    for each in counters.work or []:
        peak = each.peak_tflops or peaks.peak_tflops(device, each.unit, each.dtype)
        compute = max(compute, ratio(ratio(each.operations, time_us, 1e-6), peak) or 0)
    if max(bandwidth, compute) <= IMPOSSIBLE_RATE:
        return counters
    counted, unknown = ("bytes", _BYTES) if bandwidth > compute else ("operations", ("work",))
    doubt = (
        f"The launch's {counted} over its duration are {max(bandwidth, compute):,.0f} times the GPU's peak, which is "
        "impossible: one of the two is wrong, so no rate is given. Check the file's units, or capture again."
    )
    return counters.model_copy(update={**dict.fromkeys(unknown), "doubt": doubt, "notes": [doubt, *counters.notes]})


def _without_silent_dram(counters: Counters, device: Device) -> Counters:
    """What misses in L2 and does not fit there must come from somewhere."""
    hit_pct = counters.l2_hit_rate_pct
    missed = 0 if hit_pct is None else (counters.l2_bytes or 0) * (1 - hit_pct / 100)
    if moved_bytes(counters) != 0 or not device.l2_bytes or missed <= device.l2_bytes:
        return counters
    note = (
        f"A 0 is suspect in the DRAM counters, since {missed / 1e6:,.0f} MB missed in L2, so no figure here rests on "
        "them. Capture again, unless the data lies in the host's memory or in another GPU's."
    )
    unknown = dict.fromkeys((*_BYTES, "dram_throughput_pct"))
    return counters.model_copy(update={**unknown, "notes": [note, *counters.notes]})


def _checked_counters(read: Callable[[], Counters | None], device: Device, time_us: float | None) -> Counters | None:
    if not (counters := read()):
        return None
    counters = _without_silent_dram(_without_impossible_figures(counters), device)
    return _without_impossible_rates(counters, device, time_us)


def _checked_measurement(measured: Measurement, device: Device) -> Measurement:
    time_us = measured.duration_us if 0 < (measured.duration_us or 0) < LONGEST_LAUNCH_US else None
    read = measured.read_counters and partial(_checked_counters, measured.read_counters, device, time_us)
    return replace(measured, duration_us=time_us, read_counters=read)


def checked(profile: Profile) -> Profile:
    """Counters are still read, and checked, only when they are asked for."""
    profile = with_models(profile)
    launches, each_us = profile.launches, profile.launches["duration_us"] / profile.launches["calls"]
    timeline = profile.timeline
    if (wrong := (each_us <= 0) | (endless := each_us >= LONGEST_LAUNCH_US)).any():
        launches = launches.assign(
            duration_us=launches["duration_us"].mask(wrong), start_us=launches["start_us"].mask(endless)
        )
        if timeline and endless.any():
            ops = timeline.gpu_ops
            ends = ops["end_ns"].mask(ops["launch"].isin(launches.index[endless]), ops["start_ns"])
            timeline = replace(timeline, gpu_ops=ops.assign(end_ns=ends))
    timeline, notes = examined(timeline) if timeline and len(timeline.gpu_ops) else (timeline, [])
    measurements = [_checked_measurement(each, profile.device) for each in profile.measurements]
    return replace(
        profile, launches=launches, measurements=measurements, timeline=timeline, notes=profile.notes + notes
    )


def _about_unmeasured(profile: Profile) -> Iterator[str]:
    launches = profile.launches
    if (unmeasured := launches["duration_us"].isna()).any() and not unmeasured.all():
        names = [ranking(profile).short[name] for name in launches["kernel"][unmeasured].unique()]
        yield (
            f"{launches['calls'][unmeasured].sum():,.0f} of {launches['calls'].sum():,.0f} launches have no duration, "
            f"so totals and shares leave them out: {_listed(names)}."
        )


def _about_outliers(profile: Profile) -> Iterator[str]:
    ranked = ranking(profile)
    if not len(excess := ranked.excess_us):
        return
    totals, by_kernel = ranked.totals["total_us"], excess.groupby(profile.launches["kernel"]).sum()
    usual, kernel = totals.sub(by_kernel, fill_value=0), str(by_kernel.idxmax())
    reorders = usual.idxmax() != totals.index[0]
    kernel = totals.index[0] if reorders else kernel
    if reorders or by_kernel[kernel] >= DECIDING_SHARE * totals.sum():
        own = excess[profile.launches["kernel"].loc[excess.index] == kernel]
        which = f"{len(own)} outliers hold" if len(own) > 1 else "One outlier holds"
        where = f" (launch {own.idxmax()})" if profile.launches["calls"].at[own.idxmax()] == 1 else ""
        reason = "A late rank" if is_collective(kernel) else "Loading code, migrating pages, a pause or a larger input"
        instead = f"; without that, {ranked.short[str(usual.idxmax())]} holds most" if reorders else ""
        yield (
            f"{which} {100 * own.sum() / totals[kernel]:.0f}% of the time of {ranked.short[kernel]}{where}, "
            f"{format_duration(own.sum())} more than its usual launch explains{instead}. {reason} can cause this."
        )


def _alone_ns(launches: pd.DataFrame, kernel: str) -> int:
    """For how long one GPU ran this kernel, and nothing else."""
    starts, lengths = ((launches[name].to_numpy() * 1e3).astype(np.int64) for name in ("start_us", "duration_us"))
    own = (launches["kernel"] == kernel).to_numpy()
    return Busy.covering(starts, lengths).length - Busy.covering(starts[~own], lengths[~own]).length


def _devices(profile: Profile) -> "pd.Series[int] | int":
    """By launch."""
    if not profile.timeline:
        return NO_ROW
    kernels = profile.timeline.gpu_ops.drop_duplicates("launch")
    return kernels.set_index("launch")["device"]


def _about_overlap(profile: Profile) -> Iterator[str]:
    """Communication is meant to overlap, and is totalled apart."""
    ranked, launches = ranking(profile), profile.launches
    computing = [name for name in ranked.totals.index if not is_collective(name)]
    if len(computing) < 2 or launches["start_us"].isna().all():
        return
    own = launches.take(ranked.rows.get(computing[0], [])).dropna(subset=["start_us", "duration_us"])
    if (launches["start_us"].diff() >= launches["duration_us"].shift()).iloc[1:].all() or own.empty:
        return
    launches = launches[launches["kernel"].isin(computing)].dropna(subset=["start_us", "duration_us"])
    by_gpu = launches.assign(device=_devices(profile)).groupby(["rank", "process", "device"], dropna=False)
    alone_us = sum(_alone_ns(rows, computing[0]) for _, rows in by_gpu) / 1e3
    if alone_us < MOSTLY * own["duration_us"].sum():
        yield (
            f"Launches on several streams overlap, and their times are summed. {ranked.short[computing[0]]} "
            f"leads with {format_duration(own['duration_us'].sum())}, but only {format_duration(alone_us)} of wall "
            "time is its alone, so a faster one may save far less than its share."
        )


@once_each
def _about_ranking(profile: Profile) -> list[str]:
    return [*_about_unmeasured(profile), *_about_outliers(profile), *_about_overlap(profile)]


def caveats_of(profile: Profile) -> list[str]:
    """The reader's notes, and what misleads in the ranking. Ask after narrowing: a skipped warm-up misleads no one."""
    return [*profile.notes, *_about_ranking(profile)]

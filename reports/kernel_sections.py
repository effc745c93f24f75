"""The sections of a report that are about one kernel."""

from dataclasses import dataclass

from stallwise.analysis.launches.selection import Subject
from stallwise.analysis.roofline import peaks
from stallwise.analysis.roofline.position import unit_name
from stallwise.analysis.roofline.stop import AT_ROOF, LIKE_A_COPY
from stallwise.analysis.roofline.tables import Unit
from stallwise.reports.gain_text import proviso
from stallwise.reports.markdown import bullets, code, duration, prose, table
from stallwise.reports.roofline_text import (
    UNDER_BOTH_ROOFS,
    achieved,
    bound,
    headroom,
    nearer_roof,
    only_under_both_roofs,
)
from stallwise.schemas.counters import Counters, Device
from stallwise.schemas.findings import Diagnosis
from stallwise.schemas.hotspots import Hotspot
from stallwise.schemas.kernels import KernelShare
from stallwise.schemas.roofline import Bottleneck, Metrics, Roofline
from stallwise.schemas.units import format_duration, format_number

MAX_HOTSPOTS = 5
MAX_STALLS = 3

_EVIDENCE = {
    "sm_throughput_pct": "SM throughput",
    "dram_throughput_pct": "DRAM throughput",
    "l2_throughput_pct": "L2 throughput",
    "l1_throughput_pct": "L1 throughput",
    "l2_hit_rate_pct": "L2 hit rate",
    "load_efficiency_pct": "Global load efficiency",
    "matrix_utilization_pct": "$Tensor_core utilisation",
    "gpu_utilization_pct": "GPU utilisation",
    "occupancy_pct": "Achieved occupancy",
    "occupancy_limit_pct": "Occupancy limit",
}
# For a kernel in which no single cause was found: a direction, and what to search for.
_DIRECTIONS: dict[Bottleneck | None, tuple[str, str]] = {
    "memory": (
        "Move fewer bytes through the full unit: reuse data, fuse neighbouring kernels, or use narrower types.",
        "kernel fusion, tiling, coalescing, vectorized loads",
    ),
    "compute": (
        "Issue fewer instructions to the full unit: simplify the arithmetic, or use $tensor_cores or narrower types.",
        "tensor cores, MFMA, mixed precision, strength reduction",
    ),
    "latency": (
        "Keep more work in flight: more resident $warps, wider loads, or loads issued ahead of their use.",
        "latency hiding, occupancy, software pipelining, prefetch",
    ),
    None: (
        "Collect hardware counters first, to look inside the kernels: pass the program as `command`.",
        "roofline, hardware counters",
    ),
}


def _figure(value: float | None) -> str:
    return "n/a" if value is None else format_number(value)


@dataclass(frozen=True)
class KernelSections:
    subject: Subject
    device: Device
    roofline: Roofline
    metrics: Metrics
    hotspots: list[Hotspot]
    diagnosis: Diagnosis
    kernels: list[KernelShare]  # of the capture, those with most time

    @property
    def has_rates(self) -> bool:
        """Whether a roofline would show anything."""
        return bool(achieved(self.roofline) or self.roofline.limiter)

    def bound_type(self) -> list[str]:
        subject, share = self.subject, self.subject.time_share
        time_us = self.metrics.latency_us
        facts = [] if time_us is None else [f"Duration of a typical launch: {format_duration(time_us)}"]
        if subject.grid and subject.block:
            facts.append(f"Grid {code(subject.grid)}, block {code(subject.block)}")
        if share is not None:
            facts.append(f"Share of the kernels' time: {format_number(100 * share, '%')}")
        if not (kind := self.roofline.bottleneck):
            said = f"Whether memory or arithmetic limits {code(subject.name)} shows in counters of bytes and operations"
            return [f"{said}, and this capture lacks {'some of ' * self.has_rates}them.", bullets(facts)]
        if only_under_both_roofs(self.roofline, self.diagnosis):
            return [f"{code(subject.name)} {UNDER_BOTH_ROOFS}.", bullets(facts)]
        held = bound(self.roofline, self.device.traits, self.diagnosis.roof)
        return [f"**{kind} bound**: {code(subject.name)} {held}.", bullets(facts)]

    def _units(self, unit: Unit) -> str:
        return self.device.traits.say("$tensor_cores" if unit == "matrix" else "$vector_units")

    def roofline_analysis(self, picture: str) -> list[str]:
        roofline = self.roofline
        if not self.has_rates:
            return ["A roofline needs the kernel's operations and bytes. The caveats say how to collect them."]
        rows = [
            ("Operations", format_number(roofline.flops)),
            *(
                (f"of which {work.dtype} on {self._units(work.unit)}", format_number(work.flops))
                for work in roofline.work or []
            ),
            ("DRAM bytes, read plus written", format_number(roofline.moved_bytes)),
            *((f"{cache.level.upper()} bytes", format_number(cache.moved_bytes)) for cache in roofline.caches or []),
        ]
        derived = {
            "Arithmetic intensity (operations per DRAM byte)": roofline.arithmetic_intensity,
            "Ridge point (operations per DRAM byte)": roofline.ridge_intensity,
            "Share of the roof (%)": roofline.roofline_pct,
        }
        rows += [(name, format_number(value)) for name, value in derived.items() if value is not None]
        side = None if roofline.limiter else nearer_roof(roofline)
        remarks = [
            side and f"At this intensity the {side} roof is the lower one.",
            headroom(roofline, self.diagnosis.roof, self.diagnosis),
        ]
        return [" ".join(filter(None, remarks)), f"![Roofline]({picture})", table(("Per launch", "Value"), rows)]

    def evaluation(self) -> list[str]:
        rates = self._rates() if self.has_rates else []
        rows = [
            (
                code(each.name),
                _figure(each.share_pct),
                duration(each.total_us),
                _figure(each.launches),
                duration(each.mean_us),
            )
            for each in self.kernels
        ]
        if (rates and len(rows) < 2) or all(each.total_us is None for each in self.kernels):
            return rates or ["The capture holds neither rates nor durations."]
        heads = ("Kernel", "Share (%)", "Time", "Launches", "Mean launch")
        return [*rates, "These kernels hold most time in the whole capture, start-up included.", table(heads, rows)]

    def _rates(self) -> list[str]:
        roofline = self.roofline
        rows = [
            ("TFLOPS", roofline.tflops, roofline.peak_tflops, roofline.compute_pct),
            ("Bandwidth(GB/s)", roofline.gbps, roofline.peak_gbps, roofline.bandwidth_pct),
            (
                "memcpy baseline bandwidth(GB/s)",
                roofline.memcpy_gbps and roofline.gbps,
                roofline.memcpy_gbps,
                roofline.memcpy_pct,
            ),
        ]
        cells = [[name, *map(_figure, values)] for name, *values in rows]
        against_copy = "The last row sets the kernel's bandwidth against a measured copy of the same size."
        notes = [against_copy if roofline.memcpy_gbps else "No copy was measured, so the last row is empty."]
        if roofline.peak_basis:
            notes.append(f"Compute peak: {prose(roofline.peak_basis)}.")
        return [table(("Metric", "Current", "Theoretical Peak", "Utilization(%)"), cells), " ".join(notes)]

    def evidence(self) -> list[str]:
        roofline, metrics, traits = self.roofline, self.metrics, self.device.traits
        items = [
            f"{traits.say(label)}: {format_number(value, '%')}"
            for name, label in _EVIDENCE.items()
            if (value := getattr(metrics, name)) is not None
        ]
        if roofline.limiter:
            unit = unit_name(roofline.limiter, traits)
            items.insert(0, f"The full unit is {unit}, at {format_number(roofline.limiter_pct, '%')}")
        if metrics.occupancy_limiter:
            items.append(f"Occupancy is limited by {metrics.occupancy_limiter.replace('_', ' ')}")
        stalls = sorted((self.subject.counters or Counters()).stalls_pct.items(), key=lambda pair: -pair[1])
        if stalls:
            shares = ", ".join(f"{code(kind)} {format_number(share, '%')}" for kind, share in stalls[:MAX_STALLS])
            items.append(f"Stalls, as shares of {traits.say('$warp')} time: {shares}")
        name = code(self.subject.name)
        lead = f"As modelled from the derived counts of {name}:" if self._modelled else f"The counters of {name}:"
        return [*([lead, bullets(items)] if items else []), *self._hotspots()]

    @property
    def _modelled(self) -> bool:
        return self.subject.counts == "derived"

    def _hotspots(self) -> list[str]:
        rows = [
            (
                code(spot.source_location or spot.address_range or "unknown"),
                format_number(spot.share_pct),
                _figure(spot.blamed_pct),
                code(spot.top_stall) if spot.top_stall else "",
                code(spot.source_text) if spot.source_text else "",
            )
            for spot in self.hotspots[:MAX_HOTSPOTS]
        ]
        spent = "Modelled time (%)" if self._modelled else "Time spent (%)"
        return [table(("Hotspot", spent, "Time caused (%)", "Top stall", "Source"), rows)] if rows else []

    def direction(self) -> list[str]:
        direction, keywords = _DIRECTIONS[self.roofline.bottleneck]
        return [f"No cause was found. {self.device.traits.say(direction)}", f"Search keywords: {keywords}"]

    def hardware(self) -> list[str]:
        device = self.device
        sizes = {
            "$SMs": device.units,
            "Highest clock (MHz)": device.max_clock_mhz,
            "Peak DRAM bandwidth (GB/s)": self.roofline.peak_gbps,
            "L2 cache (MiB)": device.l2_bytes and device.l2_bytes / 2**20,
            "$Shared_memory per $SM (KiB)": device.shared_bytes_per_unit and device.shared_bytes_per_unit / 2**10,
            "$Warps per $SM": device.max_waves_per_unit,
        }
        rows = [(name, code(text)) for name, text in (("GPU", device.name), ("Architecture", device.arch)) if text]
        rows += [(device.traits.say(name), format_number(value)) for name, value in sizes.items() if value]
        for unit in peaks.UNITS:
            rated = {dtype: peaks.peak_tflops(device, unit, dtype) for dtype in peaks.DATA_TYPES}
            if listed := ", ".join(f"{dtype} {format_number(peak)}" for dtype, peak in rated.items() if peak):
                kind = "Derived" if peaks.is_derived(device) else "Rated"
                rows.append((f"{kind} dense {unit} peaks (TFLOPS)", listed))
        return [table(("Property", "Value"), rows)] if rows else ["The capture does not describe its GPU."]

    def stop_conditions(self) -> list[str]:
        if not self.has_rates:
            return []
        conditions = [
            f"No fault is worth a fix, and useful work fills {100 * AT_ROOF:.0f}% of what a roof lets a kernel attain, "
            f"or DRAM holds it at {100 * LIKE_A_COPY:.0f}% of the copy.",
            "`compare_profiles` finds no gain from two changes in a row.",
        ]
        state = "The kernel is there." if self.diagnosis.roof else "The figures do not show the kernel there yet."
        general = " A roof counts only if the operations and bytes that fill it are needed."
        caveat = (self.diagnosis.roof and proviso(self.diagnosis)) or general
        return ["Stop tuning the kernel when one of these holds:", bullets(conditions), state + caveat]

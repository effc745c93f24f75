"""bottleneck_report.md."""

from dataclasses import dataclass

from stallwise.analysis.launches.selection import Subject
from stallwise.analysis.roofline import peaks
from stallwise.analysis.roofline.position import unit_name
from stallwise.analysis.roofline.stop import AT_ROOF, LIKE_A_COPY
from stallwise.analysis.roofline.tables import Unit
from stallwise.reports.gain_text import gain_range, proviso
from stallwise.reports.markdown import bullets, code, prose, table
from stallwise.reports.roofline_text import bound, headroom, nearer_roof
from stallwise.schemas.counters import Counters, Device
from stallwise.schemas.findings import UNEXPLAINED, Diagnosis, Evidence, Finding
from stallwise.schemas.hotspots import Hotspot
from stallwise.schemas.plain_text import harmless
from stallwise.schemas.program import CallSite, PhaseTime, ProgramTime
from stallwise.schemas.roofline import Bottleneck, Metrics, Roofline
from stallwise.schemas.units import format_number

PICTURE, STEP_PICTURE = "roofline.png", "timeline.png"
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
    None: ("Collect hardware counters first: pass `command` in place of this profile.", "roofline, hardware counters"),
}


def _location(file: str | None, line: int | None) -> str:
    return f" at {code(file if line is None else f'{file}:{line}')}" if file else ""


def _quote(evidence: Evidence) -> str:
    what = code(evidence.instruction) if evidence.instruction else prose(evidence.metric or "")
    return what if evidence.value is None else f"{what} = {format_number(evidence.value, prose(evidence.unit))}"


def _advice(finding: Finding) -> str:
    gains = []
    if finding.expected_speedup:
        gains.append(f"Estimated speed-up: {format_number(finding.expected_speedup)}x{gain_range(finding)}.")
    if finding.max_speedup and finding.cause != UNEXPLAINED:  # whose fix gives the bound
        gains.append(f"The roof allows: {format_number(finding.max_speedup)}x.")
    if finding.wall_speedup and finding.wall_speedup != finding.expected_speedup:
        gains.append(f"In wall time, an estimated {format_number(finding.wall_speedup)}x.")
    return " ".join(
        [
            f"{code(finding.cause)}{_location(finding.file, finding.line_number)}: the cause is {finding.basis}.",
            prose(finding.mechanism),
            prose(finding.fix),
            *gains,
        ]
    )


@dataclass(frozen=True)
class ProgramSection:
    summary: str
    time: ProgramTime
    call_sites: list[CallSite]
    findings: list[Finding]
    leads: bool  # else it follows the kernel's sections


def _call_site_row(site: CallSite) -> tuple[str, ...]:
    place = code(site.function) + _location(site.file, site.line_number) if site.function else "unknown"
    named = {site.operator: site.operator_pct} if site.operator else {}
    shares = {**named, **(site.other_operators_pct or {})}
    operators = ", ".join(code(name) + (f" {share}%" if share else "") for name, share in shares.items())
    times = (format_number(time) if time is not None else "" for time in (site.gpu_us, site.backward_us, site.idle_us))
    return f"all of {place}" if site.covers == "function" else place, operators, *times, str(site.launches)


def _phase_row(phase: PhaseTime) -> tuple[str, ...]:
    figures = phase.share_pct, phase.wall_us, phase.steps, phase.step_us, phase.gpu_busy_pct
    *times, busy = ("" if figure is None else format_number(figure) for figure in figures)
    return prose(phase.name), *times, phase.bound or "", busy


def _program(program: ProgramSection | None, picture: str) -> list[str]:
    if not program:
        return []
    shares = program.time.wall_time.model_dump() if program.time.wall_time else {}
    rows = [(name.removesuffix("_pct"), format_number(share)) for name, share in shares.items()]
    sites = list(map(_call_site_row, program.call_sites[:MAX_HOTSPOTS]))
    heads = ("Call", "Shares of its time", "GPU time (us)", "Of that, backward (us)", "GPU idle (us)", "Launches")
    phase_heads = ("Phase", "Share (%)", "Time (us)", "Steps", "Median step (us)", "Bound by", "GPU busy (%)")
    blocks = [
        prose(program.summary),
        table(phase_heads, list(map(_phase_row, program.time.phases))) if program.time.phases else "",
        table(("Wall time goes to", "Share (%)"), rows) if rows else "",
        table(heads, sites) if sites else "",
        "\n".join(f"{rank}. {_advice(finding)}" for rank, finding in enumerate(program.findings, 1)),
        f"![The phases, and one step]({picture})",
    ]
    return [block for block in blocks if block]


def _document(sections: dict[str, list[str]], caveats: list[str], level: int) -> str:
    sections = {**sections, "Caveats": [bullets(map(prose, dict.fromkeys(caveats)))] if caveats else []}
    blocks = [f"{'#' * level} Bottleneck Analysis Report"]
    for title, content in sections.items():
        blocks += [f"{'#' * (level + 1)} {title}", *content] if content else []
    return harmless("\n\n".join(blocks) + "\n")


@dataclass(frozen=True)
class ProgramReport:
    """Of a timeline without kernels."""

    program: ProgramSection | None
    caveats: list[str]

    def markdown(self, level: int = 1, picture: str = PICTURE, step_picture: str = STEP_PICTURE) -> str:
        return _document({"Program": _program(self.program, step_picture)}, self.caveats, level)


@dataclass(frozen=True)
class Report:
    subject: Subject
    device: Device
    roofline: Roofline
    metrics: Metrics
    hotspots: list[Hotspot]
    diagnosis: Diagnosis
    caveats: list[str]
    program: ProgramSection | None = None

    def markdown(self, level: int = 1, picture: str = PICTURE, step_picture: str = STEP_PICTURE) -> str:
        program = {"Program": _program(self.program, step_picture)}
        kernel = {
            "Bound Type": self._bound_type(),
            "Roofline Analysis": [*self._roofline(), f"![Roofline]({picture})"],
            "Performance Evaluation": self._evaluation(),
            "Bottleneck Evidence": self._evidence(),
            "Optimization Direction": self._direction(),
            "Hardware Specification": self._hardware(),
            "Stop Conditions": self._stop_conditions(),
        }
        sections = program | kernel if self.program and self.program.leads else kernel | program
        return _document(sections, self.caveats, level)

    def _bound_type(self) -> list[str]:
        subject, share = self.subject, self.subject.time_share
        facts = [f"Duration of one launch: {format_number(self.metrics.latency_us, 'us')}"]
        if subject.grid and subject.block:
            facts.append(f"Grid {code(subject.grid)}, block {code(subject.block)}")
        if share is not None:
            facts.append(f"Share of the capture's GPU time: {format_number(100 * share, '%')}")
        kind = f"{self.roofline.bottleneck} bound" if self.roofline.bottleneck else "unknown"
        held = bound(self.roofline, self.device.traits, self.diagnosis.roof)
        return [f"**{kind}**: {code(subject.name)} {held}.", bullets(facts)]

    def _units(self, unit: Unit) -> str:
        return self.device.traits.say("$tensor_cores" if unit == "matrix" else "$vector_units")

    def _roofline(self) -> list[str]:
        roofline = self.roofline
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
        side = nearer_roof(roofline)
        remarks = [
            side and f"At this intensity the {side} roof is the lower one.",
            headroom(roofline, self.diagnosis.roof, self.diagnosis),
        ]
        return [table(("Per launch", "Value"), rows), *(remark for remark in remarks if remark)]

    def _evaluation(self) -> list[str]:
        roofline = self.roofline
        rows = [
            ("TFLOPS", roofline.tflops, roofline.peak_tflops, roofline.compute_pct),
            ("Bandwidth(GB/s)", roofline.gbps, roofline.peak_gbps, roofline.bandwidth_pct),
            ("memcpy baseline bandwidth(GB/s)", roofline.gbps, roofline.memcpy_gbps, roofline.memcpy_pct),
        ]
        cells = [
            [name, *("n/a" if value is None else format_number(value) for value in values)] for name, *values in rows
        ]
        notes = ["The last row sets the kernel against a measured copy of the same size."]
        if roofline.peak_basis:
            notes.append(f"Compute peak: {prose(roofline.peak_basis)}.")
        return [table(("Metric", "Current", "Theoretical Peak", "Utilization(%)"), cells), " ".join(notes)]

    def _evidence(self) -> list[str]:
        roofline, metrics, traits = self.roofline, self.metrics, self.device.traits
        items = [
            f"{traits.say(label)}: {format_number(value, '%')}"
            for name, label in _EVIDENCE.items()
            if (value := getattr(metrics, name)) is not None
        ]
        if roofline.limiter:
            unit = unit_name(roofline.limiter, traits)
            items.insert(
                0,
                f"The full unit is {unit}, at {format_number(roofline.limiter_pct, '%')}",
            )
        if metrics.occupancy_limiter:
            items.append(f"Occupancy is limited by {metrics.occupancy_limiter.replace('_', ' ')}")
        stalls = sorted((self.subject.counters or Counters()).stalls_pct.items(), key=lambda pair: -pair[1])
        if stalls:
            shares = ", ".join(f"{code(kind)} {format_number(share, '%')}" for kind, share in stalls[:MAX_STALLS])
            items.append(f"Stalls, as shares of {traits.say('$warp')} time: {shares}")
        for finding in self.diagnosis.findings:
            quoted = "; ".join(map(_quote, finding.evidence))
            items.append(f"{code(finding.cause)}{_location(finding.file, finding.line_number)}: {quoted}")
        blocks = [bullets(items)] if items else []
        return [*blocks, *self._hotspots()] or ["The capture holds no counters and no instructions for this launch."]

    def _hotspots(self) -> list[str]:
        rows = [
            (
                code(spot.source_location or spot.address_range or "unknown"),
                format_number(spot.share_pct),
                "n/a" if spot.blamed_pct is None else format_number(spot.blamed_pct),
                code(spot.top_stall) if spot.top_stall else "",
                code(spot.source_text) if spot.source_text else "",
            )
            for spot in self.hotspots[:MAX_HOTSPOTS]
        ]
        return [table(("Hotspot", "Time spent (%)", "Time caused (%)", "Top stall", "Source"), rows)] if rows else []

    def _direction(self) -> list[str]:
        if not self.diagnosis.findings:
            direction, keywords = _DIRECTIONS[self.roofline.bottleneck]
            return [self.device.traits.say(direction), f"Search keywords: {keywords}"]
        steps = [f"{rank}. {_advice(finding)}" for rank, finding in enumerate(self.diagnosis.findings, 1)]
        found = dict.fromkeys(word for finding in self.diagnosis.findings for word in finding.keywords)
        return ["\n".join(steps), f"Search keywords: {prose(', '.join(found))}"]

    def _hardware(self) -> list[str]:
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

    def _stop_conditions(self) -> list[str]:
        conditions = [
            f"No fault is worth a fix, and useful work fills {100 * AT_ROOF:.0f}% of what a roof lets a kernel attain, "
            f"or DRAM holds it at {100 * LIKE_A_COPY:.0f}% of the copy.",
            "`compare_profiles` finds no gain from two changes in a row.",
        ]
        state = "The kernel is there." if self.diagnosis.roof else "The figures do not show the kernel there yet."
        general = " A roof counts only if the operations and bytes that fill it are needed."
        caveat = (self.diagnosis.roof and proviso(self.diagnosis)) or general
        return ["Stop tuning when one of these holds:", bullets(conditions), state + caveat]

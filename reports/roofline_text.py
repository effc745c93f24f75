"""A position on the roofline, in words."""

from stallwise.analysis.roofline.position import NEAR_ROOF_PCT, unit_name
from stallwise.analysis.roofline.stop import Roof, is_impossible
from stallwise.reports.gain_text import left_to_gain, proviso, rereads
from stallwise.schemas.findings import Diagnosis
from stallwise.schemas.roofline import Roofline, RooflinePoint
from stallwise.schemas.units import format_number
from stallwise.schemas.vendors import Traits

_REREAD = "The same bytes are re-read, so not all of this traffic is needed: see poor_reuse in diagnose."
UNDER_BOTH_ROOFS = "is near neither roof. Only counters can tell whether latency, a full unit or extra work holds it"


def _rate(value: float | None, share: float | None, unit: str, what: str) -> str | None:
    if value is None:
        return None if share is None else f"{format_number(share, '%')} of the {what} peak"
    return format_number(value, unit) + ("" if share is None else f" ({format_number(share, '%')} of the {what} peak)")


def achieved(position: RooflinePoint) -> str | None:
    """The two rates with their shares, as far as they are known."""
    compute = _rate(position.tflops, position.compute_pct, "TFLOPS", position.dtype or "compute")
    parts = [
        "no floating-point work" if position.flops == 0 else compute,
        _rate(position.gbps, position.bandwidth_pct, "GB/s", "DRAM"),
    ]
    return " and ".join(part for part in parts if part) or None


def nearer_roof(position: RooflinePoint) -> str | None:
    if position.arithmetic_intensity is None or position.ridge_intensity is None:
        return "memory" if position.flops == 0 else None
    return "compute" if position.arithmetic_intensity >= position.ridge_intensity else "memory"


def only_under_both_roofs(roofline: Roofline, diagnosis: Diagnosis | None) -> bool:
    """Operations and bytes alone do not show that latency is why."""
    return roofline.bottleneck == "latency" and not (diagnosis and diagnosis.bottleneck)


def bound(roofline: Roofline, traits: Traits | None, stop_at: Roof | None = None) -> str:
    """To follow a kernel's name."""
    if roofline.bottleneck is None:
        return "cannot be classified, as figures are missing"
    if roofline.bottleneck == "latency":
        return "is latency-bound, with no unit full"
    unit = (
        f", with {unit_name(roofline.limiter, traits)} at {format_number(roofline.limiter_pct, '%')}"
        if roofline.limiter and traits
        else ""
    )
    on_chip = not stop_at and roofline.limiter not in (None, "dram") and (roofline.roofline_pct or 0) < NEAR_ROOF_PCT
    return f"is {roofline.bottleneck}-bound{' on the chip rather than at a roof' if on_chip else ''}{unit}"


def _diagnosed(diagnosis: Diagnosis) -> str:
    """Counted bytes and operations include waste, so their distance from a roof is not what can be gained."""
    first = diagnosis.faults[0].cause if diagnosis.faults else None
    sentences = [f"The main cause is {first}."] if first and first != "poor_reuse" else []
    if rereads(diagnosis):
        sentences.append(_REREAD)
    if diagnosis.max_speedup:
        sentences.append(left_to_gain(diagnosis.max_speedup) + ("" if rereads(diagnosis) else proviso(diagnosis)))
    return " ".join(sentences)


def headroom(roofline: Roofline, stop_at: Roof | None, diagnosis: Diagnosis | None = None) -> str | None:
    if is_impossible(roofline):
        return "That is above the peak, so a count, the time or the peak is wrong: see the warnings."
    if stop_at:
        work = "moving fewer bytes" if stop_at == "memory" else "fewer or narrower operations"
        caveat = proviso(diagnosis) if diagnosis else ""
        return f"That is the hardware's limit: only {work} can gain much.{caveat}"
    if roofline.bottleneck == "compute" and roofline.flops == 0 and not (diagnosis and diagnosis.faults):
        return "Integer vector work has no roof here, so the roofline does not show what can be gained."
    if diagnosis and (diagnosis.max_speedup or rereads(diagnosis)):
        return _diagnosed(diagnosis)
    if not roofline.least_time_us:
        return None
    side = f"{nearer_roof(roofline) or 'nearer'} roof"
    return f"The same operations and bytes would take {format_number(roofline.least_time_us, 'us')} on the {side}."


def verdict(
    name: str,
    roofline: Roofline,
    stop_at: Roof | None,
    traits: Traits | None = None,
    closing: str | None = None,
    diagnosis: Diagnosis | None = None,
) -> str:
    """`closing` sets the user's own counts beside the capture's, in place of the headroom."""
    rates = achieved(roofline)
    by_counts_alone = only_under_both_roofs(roofline, diagnosis)
    sentences = [
        f"{name} {UNDER_BOTH_ROOFS if by_counts_alone else bound(roofline, traits, stop_at)}.",
        rates and f"It shows {rates}.",
        closing or headroom(roofline, stop_at, diagnosis),
        _REREAD if closing and diagnosis and rereads(diagnosis) else None,
    ]
    return " ".join(sentence for sentence in sentences if sentence)

"""From the rules' candidates to findings, the most valuable first."""

import operator
from dataclasses import dataclass, replace
from functools import reduce
from itertools import combinations
from pathlib import Path

from stallwise.analysis.code.hotspots import MAX_ISA_CHARACTERS
from stallwise.analysis.code.source import file_of, source_text
from stallwise.analysis.diagnosis import triton
from stallwise.analysis.diagnosis.candidate import Candidate, Rule
from stallwise.analysis.diagnosis.compute_rules import unoptimised_build
from stallwise.analysis.diagnosis.context import KernelContext
from stallwise.analysis.diagnosis.model import Model
from stallwise.analysis.diagnosis.roofs import bound_assumes, max_speedup, roof_reached
from stallwise.analysis.diagnosis.rules import IDLENESS_RULES, RESIDUAL_RULES, WASTE_RULES
from stallwise.analysis.diagnosis.unexplained import unexplained_time
from stallwise.analysis.findings.calibration import fit, threshold
from stallwise.analysis.findings.ranking import may_lead
from stallwise.analysis.launches.names import is_collective
from stallwise.analysis.launches.selection import Subject
from stallwise.analysis.roofline.position import NO_OVERRIDES, Overrides
from stallwise.schemas.counters import Counters
from stallwise.schemas.findings import ROOF_CAUSES, UNEXPLAINED, Diagnosis, Evidence, Finding
from stallwise.schemas.profile import Measurement
from stallwise.schemas.units import clip


@dataclass(eq=False)
class _Weighed:
    candidate: Candidate
    speedup: float | None

    @property
    def costs_precision(self) -> bool:
        return self.candidate.costs_precision

    @property
    def saves(self) -> float:
        """A share of the time."""
        return self.candidate.share if self.speedup is None else 1 - 1 / self.speedup


def _worth_it(speedup: float, context: KernelContext) -> bool:
    """The model knows a launch's start and end only roughly, which counts in a short one."""
    saved_us = (context.time_us or 0) * (1 - 1 / speedup)
    return speedup >= (threshold.LEAST_SPEEDUP if saved_us >= threshold.LEAST_SAVED_US else threshold.CLEAR_SPEEDUP)


def _matters(weighed: _Weighed, context: KernelContext) -> bool:
    return weighed.saves >= threshold.LEAST_SHARE if weighed.speedup is None else _worth_it(weighed.speedup, context)


def _weigh(rules: tuple[Rule, ...], context: KernelContext, model: Model) -> list[_Weighed]:
    candidates = [found for rule in rules if (found := rule(context, model))]
    if context.counters.derived and context.counters.most_instructions is None:
        # Shares of instructions are then of those that are known, which may hold little of the time.
        explained = 1 - context.waiting("other") if context.time_us else 0
        for each in candidates:
            each.share *= 1 if each.fault_weights is None else explained
    return [_Weighed(each, model.speedup(each.effect) if each.effect else None) for each in candidates]


def _together(weighed: list[_Weighed], model: Model) -> float:
    effects = [each.candidate.effect for each in weighed if each.candidate.effect]
    return (model.speedup(reduce(operator.and_, effects)) if effects else None) or 1.0


def _distinct(weighed: list[_Weighed], found: list[_Weighed]) -> list[_Weighed]:
    """Without those that are a part of a cause in `found`, and with only the best of each cause."""
    best: dict[str, _Weighed] = {}
    for each in weighed:
        cause = each.candidate.cause
        absorbed = any(cause in other.candidate.absorbs for other in found if other is not each)
        if not absorbed and (cause not in best or each.saves > best[cause].saves):
            best[cause] = each
    return list(best.values())


def _masked(found: list[_Weighed], waste: list[_Weighed], model: Model) -> list[_Weighed]:
    """Faults that gain nothing alone, because another holds the time as well."""
    named = {each.candidate.cause for each in found}
    others = [each for each in _distinct(waste, found) if each.candidate.cause not in named and each.candidate.measured]
    if found:
        first = _together(found[:1], model)
        masked = [each for each in others if _together([found[0], each], model) / first >= threshold.CLEAR_SPEEDUP]
    else:
        pairs = [list(pair) for pair in combinations(others, 2)]
        best = max(pairs, key=lambda pair: _together(pair, model), default=[])
        masked = best if _together(best, model) >= threshold.CLEAR_SPEEDUP else []
    for each in masked:
        each.candidate.mechanism += " Fixing this pays only together with the other finding."
    return sorted(masked, key=lambda each: -each.saves)


def _next_in_line(rest: list[_Weighed], waste: list[_Weighed]) -> list[_Weighed]:
    """Waste that was measured in a line goes before a rewrite."""
    rest = may_lead(rest, lambda each: each.speedup or (threshold.CLEAR_SPEEDUP if each.candidate.severe else 0))
    in_a_line = [each for each in rest if each in waste and each.candidate.measured and not each.candidate.restructures]
    if any(each.speedup or each.candidate.severe for each in in_a_line):
        rest = [each for each in rest if not each.candidate.restructures]
    return rest


def _ranked(weighed: list[_Weighed], waste: list[_Weighed]) -> list[_Weighed]:
    """Where gains tie, the order of the rules decides, and the later one is promised no more than the earlier."""
    ranked: list[_Weighed] = []
    rest = list(weighed)
    while rest:
        pool = _next_in_line(rest, waste)
        least_left = min(1 - each.saves for each in pool)
        ranked.append(best := next(each for each in pool if (1 - each.saves) * threshold.TIE <= max(least_left, 0)))
        rest.remove(best)
        for each in pool:
            if each.speedup and best.speedup:
                each.speedup = min(each.speedup, best.speedup)
    return ranked


def _place(context: KernelContext, candidate: Candidate, finding: Finding) -> None:
    """Names the line that holds most of the fault, and quotes its worst instruction."""
    fault_weights = candidate.fault_weights
    if fault_weights is None or not fault_weights.any() or not context.code:
        return
    worst = int(fault_weights.argmax())
    if at_fault := {frame: total for frame, rows in context.lines.items() if (total := fault_weights[rows].sum())}:
        frame = max(at_fault, key=at_fault.__getitem__)
        worst = max(context.lines[frame], key=fault_weights.__getitem__)
        site = context.sites[worst]
        finding.file, finding.line_number = file_of(frame), frame.line
        finding.source_text = source_text(context.code, frame, context.source_root)
        finding.line_inferred = bool(site and site.inferred) or not context.code.complete or None
    isa = clip(context.code.instructions["isa"].iloc[worst], MAX_ISA_CHARACTERS)
    part = 100 * fault_weights[worst] / fault_weights.sum()
    finding.evidence.append(Evidence(instruction=isa, value=part, unit="% of this fault"))


def _worded(evidence: Evidence, context: KernelContext) -> Evidence:
    return evidence.model_copy(update={"metric": evidence.metric and context.traits.say(evidence.metric)})


def _range(speedup: float, bound: float | None) -> tuple[float, float]:
    """The model's error grows with the gain."""
    high = max(speedup**fit.RANGE_HIGH, speedup * threshold.LEAST_SPEEDUP)
    return round(speedup**fit.RANGE_LOW, 2), round(min(high, bound or high), 2)


def _finding(context: KernelContext, weighed: _Weighed, bound: float | None) -> Finding:
    candidate, speedup, time_share = weighed.candidate, weighed.speedup, context.subject.time_share
    if speedup and bound:
        speedup = min(speedup, bound)
    triton_fix = triton.is_triton(context) and (candidate.triton_fix or candidate.row.advice.get("triton"))
    finding = Finding(
        cause=candidate.cause,
        evidence=[_worded(each, context) for each in candidate.evidence if each],
        mechanism=context.traits.say(candidate.mechanism),
        fix=context.traits.say(triton_fix or candidate.fix),
        keywords=candidate.keywords,
        expected_speedup=speedup and round(speedup, 2),
        speedup_range=_range(speedup, bound) if speedup and candidate.effect else None,
        max_speedup=round(bound, 2) if bound and (speedup or candidate.cause == UNEXPLAINED) else None,
        program_speedup=round(1 / (1 - time_share * (1 - 1 / speedup)), 3) if speedup and time_share else None,
        costs_precision=candidate.costs_precision or None,
        basis="measured" if candidate.measured and not context.counters.derived else "inferred",
    )
    _place(context, candidate, finding)
    return finding


def _not_derived(context: KernelContext, model: Model, at_roof: bool) -> list[str]:
    if not context.counters.underived:
        return (
            []
            if model.loads
            else [f"Inside {context.subject.name}: on a GPU that is not known, no gain and no roof can be told."]
        )
    hidden = {
        "divergence": context.unknown("executions"),
        "uncoalesced_access, poor_reuse": context.unknown("global_sectors") & context.accesses("global"),
        "bank_conflict": context.unknown("shared_passes") & context.accesses("shared"),
        "atomic_contention": context.unknown("global_sectors") & context.accesses("global", "atomic"),
    }
    causes = [cause for cause, rows in hidden.items() if rows.any()]
    causes += [] if at_roof else ["whether it is at a roof"]
    gains = "" if model.loads else " No gain can be estimated."
    return [
        f"Inside {context.subject.name}: the binary cannot tell {', '.join(causes) or 'all'}, "
        f"because of {'; '.join(context.counters.underived)}.{gains} Counters from ncu can."
    ]


def _not_assessed(context: KernelContext, model: Model) -> list[str]:
    counters = context.counters
    unknown = {
        "uncoalesced_access": not context.has("ideal_global_sectors") and counters.load_efficiency_pct is None,
        "bank_conflict": not context.has("ideal_shared_passes") and counters.shared_conflict_passes is None,
        "divergence": not context.has("active_lanes") and counters.active_lanes is None,
        "low_occupancy": counters.occupancy_limit_pct is None,
        "small_grid": not (context.blocks and context.device.units),
        "barrier_wait": not context.timed_by_instruction and "barrier" not in counters.stalls_pct,
        "narrow_access, expensive_math, matrix_units_idle": not (
            context.code and context.code.complete and context.executions.any()
        ),
    }
    missing = [cause for cause, lacks in unknown.items() if lacks]
    found = [f"The capture cannot tell: {', '.join(missing)}."] if missing else []
    if not model.loads:
        found.append("It lacks the duration or the throughput counters, so no gain can be estimated.")
    if found and context.subject.kernel not in (context.subject.profile.collected or ()):
        found.append("profile_application with `command` collects all of this.")
    notes = [" ".join(found)] if found else []
    if context.code and not context.decoded:
        notes.append("The profiler's library cannot disassemble this GPU's code, so causes in instructions are unseen.")
    # A reply sets these beside the program's findings, which can have the same causes, with gains.
    return [f"Inside {context.subject.name}: {note}" for note in notes]


def _as_timed(subject: Subject, time_us: float, counters: Counters) -> Subject:
    modelled = Measurement(subject.kernel, subject.launch, time_us, lambda: counters, lambda: subject.code)
    return replace(subject, measurements=[modelled])


def _causes_alone(diagnosis: Diagnosis, subject: Subject) -> Diagnosis:
    """A modelled duration ranks the faults, but supports no gain, no share of the time and no roof."""
    gains = dict.fromkeys(("expected_speedup", "speedup_range", "max_speedup", "program_speedup"))
    findings = [
        each.model_copy(update={**gains, "evidence": [one for one in each.evidence if one.unit != "%"]})
        for each in diagnosis.faults
    ]
    untimed = f"Inside {subject.name}: without `duration_us`, no gain and no roof can be told."
    return Diagnosis(
        findings=findings, not_assessed=[*diagnosis.not_assessed, untimed], waste_seen=diagnosis.waste_seen
    )


def diagnose(subject: Subject, source_root: Path | None = None, overrides: Overrides = NO_OVERRIDES) -> Diagnosis:
    if is_collective(subject.kernel):
        return Diagnosis(not_assessed=[f"{subject.name} is communication: its time is mostly waiting for other ranks."])
    if subject.counters and subject.counters.if_timed:
        return _causes_alone(diagnose(_as_timed(subject, *subject.counters.if_timed), source_root, overrides), subject)
    context = KernelContext(subject, source_root, overrides)
    model = Model(context)
    waste = _weigh(WASTE_RULES, context, model)
    causes = waste + _weigh(IDLENESS_RULES, context, model)
    found = [each for each in causes if _matters(each, context)]
    explained = max((each.saves for each in found if not each.costs_precision), default=0)
    residual = [each for each in _weigh(RESIDUAL_RULES, context, model) if _matters(each, context)]
    residual = [] if context.counters.underived else residual  # a cause that cannot be seen may explain them
    found += [each for each in residual if explained < threshold.EXPLAINS * each.saves]
    found = _ranked(_distinct(found, found), waste)
    bound = max_speedup(context, model.traffic, [each.candidate for each in causes])
    if not found and (roof := roof_reached(context, model.traffic)):
        found = [_Weighed(roof, 1.0)]
    else:
        found += _masked(found, waste, model)
        severe = [each for each in causes if each.candidate.severe and (each.speedup or 1) > 1 / threshold.TIE]
        found = found or _distinct(severe, severe)
    if not found and (rest := unexplained_time(context, model, bound)):
        found = [_Weighed(rest, None)]
    if build := unoptimised_build(context):
        found = [_Weighed(build, None), *(each for each in found if each.candidate.effect and each not in residual)]
    if context.counters.underived and not (found and model.loads):
        bound = None  # it leaves out what is unknown, which may be all that holds the time
    at_roof = any(each.candidate.cause in ROOF_CAUSES for each in found)
    gains = [each.speedup for each in found if each.speedup]
    combined = min(max(_together(found, model), *gains), bound or 1) if len(gains) > 1 else None
    return Diagnosis(
        bottleneck=context.roofline.bottleneck,
        limiter=context.roofline.limiter,
        limiter_pct=context.roofline.limiter_pct,
        findings=[_finding(context, each, bound) for each in found],
        combined_speedup=combined and round(combined, 2),
        max_speedup=bound and round(bound, 2),
        bound_assumes=bound_assumes(context, model.traffic),
        not_assessed=_not_derived(context, model, at_roof)
        if context.counters.derived
        else _not_assessed(context, model),
        waste_seen=[each.candidate.cause for each in waste],
    )

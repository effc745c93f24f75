"""Runs the rules on the usual step and the slow ones, and ranks what they find by the gain in the mean step."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import get_args

from stallwise.analysis.code.source import file_of, text_under
from stallwise.analysis.findings.calibration import fit, threshold
from stallwise.analysis.findings.causes import CAUSES
from stallwise.analysis.findings.ranking import by_wall_speedup
from stallwise.analysis.intervals import Busy
from stallwise.analysis.timeline.findings import (
    attention_rules,
    fusion_rules,
    host_rules,
    launch_rule,
    layout_rules,
    peer_rules,
    precision_rules,
    product_rules,
    traffic_rules,
)
from stallwise.analysis.timeline.findings.choice import choose
from stallwise.analysis.timeline.findings.rule import Candidate
from stallwise.analysis.timeline.findings.step import TypicalStep, heaviest_place, typical_step
from stallwise.analysis.timeline.findings.unassessed import NO_SOUND_PART, not_assessed
from stallwise.analysis.timeline.frames import MAX_FUNCTION_CHARACTERS, library_line, stack_of_ops
from stallwise.analysis.timeline.marks import PROFILERS_MARKS
from stallwise.analysis.timeline.scope import Scope
from stallwise.analysis.timeline.wall_time import shares
from stallwise.schemas.findings import Finding
from stallwise.schemas.profile import Frame, Profile
from stallwise.schemas.timeline import StackFrame
from stallwise.schemas.units import clip

# Among equal gains the earlier leads: a wait shares its gain with whatever the host does after it.
RULES: tuple[Callable[[TypicalStep], Candidate | None], ...] = (
    host_rules.allocation,
    traffic_rules.transfer,
    host_rules.host_work,
    host_rules.host_sync,
    launch_rule.launch_overhead,
    peer_rules.exposed_communication,
    peer_rules.imbalance,
    layout_rules.channels_last,
    *(partial(layout_rules.layout_copies, kind=kind) for kind in get_args(layout_rules.CopyKind)),
    attention_rules.written_out_attention,
    attention_rules.math_attention,
    attention_rules.efficient_attention,
    product_rules.unaligned_products,
    product_rules.thin_products,
    fusion_rules.unfused_kernels,
    precision_rules.matrix_units_idle,
    precision_rules.wide_precision,
    precision_rules.double_precision,
)


@dataclass(frozen=True)
class ProgramDiagnosis:
    findings: list[Finding]  # the most valuable first
    not_assessed: list[str]
    steps: list[TypicalStep]  # the usual one first; none if the recording cannot be judged

    def wall_speedup_of(self, kernel: str, speedup: float) -> float | None:
        """The mean step's gain if this kernel alone got so much faster. None if it is in no step."""
        launches = [(step.ops["name"] == kernel).to_numpy() for step in self.steps]
        if not any(each.any() for each in launches) or speedup <= 0:
            return None
        after = [
            step.after_us(step.replay.with_durations(own, step.replay.duration / speedup))
            for step, own in zip(self.steps, launches, strict=True)
        ]
        return _mean_gain(self.steps, after)


def _total_us(steps: list[TypicalStep], times_us: list[float]) -> float:
    return float(sum(step.weight * time_us for step, time_us in zip(steps, times_us, strict=True)))


def _mean_gain(steps: list[TypicalStep], after_us: list[float]) -> float | None:
    left_us = _total_us(steps, after_us)
    return _total_us(steps, [step.time_us for step in steps]) / left_us if left_us > 0 else None


def _finding(
    step: TypicalStep, candidate: Candidate, gain: float, most: float | None, source_root: Path | None
) -> Finding:
    frame = candidate.place.frame
    line = frame.line if frame and step.scope.timeline.exact_lines else None
    source = Frame(frame.file, line) if frame and frame.file else None
    cause = CAUSES["program", candidate.cause]
    parts = [step.device.traits.say(cause.fix(step.terms, each.case), **each.words) for each in candidate.advice]
    return Finding(
        cause=cause.name,
        level=cause.level,
        costs_precision=cause.costs_precision or None,
        file=file_of(source) if source else None,
        line_number=line,
        source_text=text_under(source_root, source) if source else None,
        line_inferred=True if line and candidate.place.inferred else None,
        function=clip(frame.function, MAX_FUNCTION_CHARACTERS) if frame else None,
        module=candidate.place.module,
        library_line=library_line(candidate.place.library) if candidate.place.library else None,
        evidence=candidate.evidence,
        mechanism=candidate.mechanism,
        fix=" ".join(dict.fromkeys(parts)),
        switch=cause.switch(step.terms, (each.case for each in candidate.advice)),
        keywords=candidate.keywords,
        expected_speedup=round(gain, 2),
        wall_speedup=round(gain, 2),
        max_speedup=round(max(most, gain), 2) if most else None,
        basis="measured" if candidate.measured and step.repeats else "inferred",
    )


def _recorded_gain(step: TypicalStep, candidate: Candidate) -> float | None:
    """In the traced step as it is, where the GPU plainly idles during the fault."""
    if not (step_us := step.choice.step_us) or not threshold.NOTABLE * step_us < candidate.idle_us < step_us:
        return None
    return step_us / (step_us - candidate.idle_us)


def _is_sure(step: TypicalStep, candidate: Candidate) -> bool:
    """Whether a fault on the host is neither start-up nor the profiler's doing."""
    if not step.repeats and candidate.occurrences < threshold.MIN_RECURRENCES:
        return False
    if step.scope.unprofiled or not step.has_calls or _recorded_gain(step, candidate):
        return True
    before, after = (
        each.with_host_scaled(threshold.LEAST_HOST_SHARE).step_us() for each in (step.replay, candidate.fixed)
    )
    return before >= threshold.MIN_HOST_GAIN * after


def _after_us(step: TypicalStep, candidate: Candidate | None) -> float:
    """The step's time after the fix."""
    if not candidate or (fixed_us := candidate.fixed.step_us()) <= 0:
        return step.time_us
    if not candidate.on_host:
        return step.after_us(candidate.fixed)
    if not _is_sure(step, candidate):
        return step.time_us
    replay, scope, gain = step.replay, step.scope, step.time_us / fixed_us
    if candidate.spread and scope.marked_by in PROFILERS_MARKS and scope.timeline.overhead.per_operator_ns:
        calls_us = max(float((replay.dispatch + replay.own).sum()), fit.COLD_START_US)
        warm = max(1 - fit.COLD_START_US / calls_us, threshold.LEAST_HOST_SHARE)
        gain = min(gain, replay.with_host_scaled(warm).step_us() / candidate.fixed.with_host_scaled(warm).step_us())
    # Without the profiler more of it may hide behind the GPU's work, but how much is only an estimate.
    if not scope.unprofiled and (recorded := _recorded_gain(step, candidate) or 0) > gain:
        gain = (gain * recorded) ** 0.5
    return step.time_us / gain


def _within_idle_time(steps: list[TypicalStep], candidates: list[Candidate | None], gain: float) -> float:
    """No more than the GPU's measured idle time allows, together with any of its work that the fix saves."""
    fixed = [each.fixed if each else step.replay for step, each in zip(steps, candidates, strict=True)]
    work_us = _total_us(steps, [step.replay.gpu_us for step in steps])
    left_us, busy_share = _total_us(steps, [each.gpu_us for each in fixed]), 1 - shares(steps[0].scope)["host"]
    return min(gain, work_us / left_us / busy_share) if left_us and busy_share else gain


def _judged(
    rule: Callable[[TypicalStep], Candidate | None], steps: list[TypicalStep], source_root: Path | None
) -> tuple[Finding, Candidate] | None:
    """The gain is over all steps, and the words are about the kind of step in which the fix saves most."""
    candidates = [rule(step) for step in steps]
    after_us = [_after_us(step, candidate) for step, candidate in zip(steps, candidates, strict=True)]
    most = max(range(len(steps)), key=lambda kind: steps[kind].weight * (steps[kind].time_us - after_us[kind]))
    step, candidate = steps[most], candidates[most]
    for kind, other in enumerate(candidates):
        if candidate and other and other.on_host and other.cases.isdisjoint(candidate.cases):  # it needs another fix
            candidates[kind], after_us[kind] = None, steps[kind].time_us
    if not candidate or not (gain := _mean_gain(steps, after_us)):
        return None
    if candidate.on_host:
        gain = _within_idle_time(steps, candidates, gain)
    if gain < (threshold.MIN_HOST_GAIN if candidate.on_host else threshold.MIN_GAIN):
        return None
    if step.choice.is_slow:
        affected = sum(
            each.choice.share for each, left_us in zip(steps, after_us, strict=True) if left_us < each.time_us
        )
        which = f" That is in {step.choice.share:.0%} of the steps"
        if affected > step.choice.share:
            which += f"; another {affected - step.choice.share:.0%} of them lose time in the same way"
        which += ", and the gain is for the mean step."
        often = step.choice.share >= threshold.RECURRING_WAIT_SHARE
        candidate = replace(candidate, mechanism=candidate.mechanism + which, sets_pace=candidate.sets_pace and often)
    ideal = [each.ideal if each and each.ideal else own.replay for own, each in zip(steps, candidates, strict=True)]
    limit = _mean_gain(steps, [each.step_us() for each in ideal]) if candidate.ideal else None
    return _finding(step, candidate, gain, limit, source_root), candidate


def _ranked(found: list[tuple[Finding, Candidate]]) -> list[Finding]:
    """A finding says so where an earlier one is about much of the same GPU work."""
    on_gpu = {id(finding): candidate.during for finding, candidate in found if not candidate.on_host}
    ranked, earlier = [], list[tuple[str, Busy]]()
    for finding in by_wall_speedup(finding for finding, _ in found):
        note = ""
        if during := on_gpu.get(id(finding)):
            if same := [cause for cause, other in earlier if (during & other).length > threshold.MUCH * during.length]:
                note = f" An earlier finding, {same[0]}, is about much of this time too, so their gains do not add up."
            earlier.append((finding.cause, during))
        ranked.append(finding.model_copy(update={"mechanism": finding.mechanism + note}))
    return ranked


def program_findings(profile: Profile, scope: Scope, source_root: Path | None) -> ProgramDiagnosis:
    if scope.lacks_work:
        return ProgramDiagnosis([], [NO_SOUND_PART], [])
    steps = [typical_step(profile.device, scope, choice) for choice in choose(scope)]
    found = [each for rule in RULES if (each := _judged(rule, steps, source_root))]
    if scope.gpu.may_be_waiting:  # then no gain can be promised
        found = []
    held_back = []
    if paced := [each for each in found if each[1].sets_pace]:
        held_back, found = [each.cause for _, each in found if not each.sets_pace], paced
    idle_explained = any(candidate.on_host for _, candidate in found)
    notes = not_assessed(steps[0], idle_explained, own_run=profile.collected is not None)
    if held_back:
        notes.append(
            f"Also found: {', '.join(dict.fromkeys(held_back))}. Fix {found[0][0].cause} first: until then, the host "
            "would spend any time that it saves on waiting longer."
        )
    return ProgramDiagnosis(_ranked(found), notes, steps)


def call_site_of(scope: Scope, kernel: str) -> StackFrame | None:
    """The call in the user's code that launches most of this kernel's time."""
    timeline = scope.timeline
    for ops in (scope.ops, timeline.gpu_ops):
        own = ops[ops["name"] == kernel]
        if frame := heaviest_place(timeline, stack_of_ops(timeline)[own.index], own["end_ns"] - own["start_ns"]).frame:
            return frame
    return None

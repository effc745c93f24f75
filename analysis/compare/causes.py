"""Which causes a change resolved, left or brought in."""

from dataclasses import dataclass, field

from stallwise.analysis.compare.reduced import reduced_to
from stallwise.analysis.diagnosis import diagnose
from stallwise.analysis.diagnosis.context import KernelContext
from stallwise.analysis.diagnosis.model import Model
from stallwise.analysis.diagnosis.rules import IDLENESS_RULES, WASTE_RULES
from stallwise.analysis.launches.selection import Subject
from stallwise.analysis.roofline.position import NO_OVERRIDES
from stallwise.analysis.timeline.findings import program_findings
from stallwise.analysis.timeline.scope import Scope, scope_of
from stallwise.schemas.findings import Diagnosis
from stallwise.schemas.profile import Profile


@dataclass(frozen=True)
class CauseChanges:
    resolved: list[str] = field(default_factory=list)
    remaining: list[str] = field(default_factory=list)
    introduced: list[str] = field(default_factory=list)
    not_compared: list[str] = field(default_factory=list)
    uncovered: list[str] = field(default_factory=list)

    def __or__(self, other: "CauseChanges") -> "CauseChanges":
        """A cause that either still shows is not resolved."""
        remaining = list(dict.fromkeys(self.remaining + other.remaining))
        introduced = [cause for cause in dict.fromkeys(self.introduced + other.introduced) if cause not in remaining]
        uncovered = [cause for cause in self.uncovered + other.uncovered if cause not in remaining + introduced]
        shown = remaining + introduced + uncovered
        not_compared = [cause for cause in dict.fromkeys(self.not_compared + other.not_compared) if cause not in shown]
        resolved = [
            cause for cause in dict.fromkeys(self.resolved + other.resolved) if cause not in shown + not_compared
        ]
        return CauseChanges(resolved, remaining, introduced, not_compared, uncovered)


def kinds_of_data(subject: Subject) -> set[str]:
    """The kinds of data behind its diagnosis."""
    counters = subject.counters
    kinds: dict[str, object] = {"code": subject.code, "pipes": counters and counters.pipes_pct}
    kinds |= {"stalls": counters and counters.stalls_pct}
    kinds |= {"counters": counters and counters.raw, "derived": subject.counts == "derived"}
    return {kind for kind, data in kinds.items() if data}


def _parts(subject: Subject, named: list[str]) -> dict[str, bool]:
    """The causes that the named ones stand for, and whether each shows by itself."""
    if not named:
        return {}
    context = KernelContext(subject, None, NO_OVERRIDES)
    model = Model(context)
    seen = [found for rule in (*WASTE_RULES, *IDLENESS_RULES) if (found := rule(context, model))]
    shown = {each.cause for each in seen}
    return {part: part in shown for each in seen if each.cause in named for part in each.absorbs}


def _visible(causes: list[str], subject: Subject, other: Subject) -> list[str]:
    """Those of a capture's causes that it still shows when it holds no more than the other capture does."""
    if "derived" in (subject.counts, other.counts):  # no poorer capture can be made of derived counts
        seen = other.counters
        return causes if other.code and seen and (seen.pipes_pct or seen.if_timed) and not seen.underived else []
    if not causes or (reduced := reduced_to(subject, other)) is subject:
        return causes
    shown = {each.cause for each in diagnose(reduced).faults}
    return [cause for cause in causes if cause in shown]


def cause_changes(before: Subject, earlier: Diagnosis, after: Subject, later: Diagnosis) -> CauseChanges:
    """A cause that one capture could not have shown is neither resolved nor introduced."""
    old, new = ([each.cause for each in diagnosis.faults] for diagnosis in (earlier, later))
    old_parts, new_parts = _parts(before, old), _parts(after, new)
    # A fix can uncover a fault without having made it.
    was_there = {*old, *earlier.waste_seen, *filter(old_parts.get, old_parts)}
    is_there = new + [cause for cause in old if new_parts.get(cause) and cause not in new]
    gone = [cause for cause in old if cause not in is_there]
    come = [cause for cause in new if cause not in {*was_there, *old_parts}]
    resolved, introduced = _visible(gone, before, after), _visible(come, after, before)
    return CauseChanges(
        resolved=resolved,
        remaining=[cause for cause in is_there if cause in old],
        introduced=introduced,
        not_compared=[cause for cause in gone + come if cause not in resolved + introduced],
        uncovered=[cause for cause in new if cause in was_there and cause not in old],
    )


def _kinds_of_records(scope: Scope) -> set[str]:
    timeline = scope.timeline
    tables = {"calls": timeline.calls, "operators": timeline.operators}
    others = {"stacks": timeline.has_python_spans, "kernels": not scope.lacks_work}
    return {kind for kind, table in tables.items() if len(table)} | {kind for kind, has in others.items() if has}


def program_cause_changes(before: Profile, after: Profile) -> CauseChanges:
    earlier, later = scope_of(before), scope_of(after)
    if not (earlier and later and earlier.steps and later.steps):
        return CauseChanges()
    had, has = _kinds_of_records(earlier), _kinds_of_records(later)
    old = list(dict.fromkeys(each.cause for each in program_findings(before, earlier, None).findings))
    new = list(dict.fromkeys(each.cause for each in program_findings(after, later, None).findings))
    return CauseChanges(
        resolved=[cause for cause in old if cause not in new and has >= had],
        remaining=[cause for cause in new if cause in old],
        introduced=[cause for cause in new if cause not in old and had >= has],
        not_compared=[cause for cause in old if cause not in new and had - has]
        + [cause for cause in new if cause not in old and has - had],
    )

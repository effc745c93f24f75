"""What a rule returns, and the evidence that it quotes."""

from collections.abc import Callable
from dataclasses import dataclass

from stallwise.analysis.code.cost import Floats
from stallwise.analysis.diagnosis.context import KernelContext
from stallwise.analysis.diagnosis.model import FixEffect, Model
from stallwise.analysis.findings.cause import Cause
from stallwise.analysis.findings.causes import CAUSES
from stallwise.schemas.findings import Evidence


@dataclass
class Candidate:
    """It becomes a finding if its fix is worth enough or, where there is no model, if its share is large."""

    cause: str  # a row of the table of causes
    share: float  # of wave time, that it touches
    effect: FixEffect | None
    fault_weights: Floats | None  # each instruction's part in the fault
    evidence: list[Evidence | None]
    mechanism: str
    fix: str
    keywords: list[str]
    measured: bool = True
    absorbs: tuple[str, ...] = ()  # causes that are parts of this one, and so are not named beside it
    triton_fix: str | None = None  # in place of the general one for its cause
    severe: bool = False  # a plain mistake, worth naming even where a short launch leaves little to gain
    restructures: bool = False  # the fix is a rewrite, so a measured fault in a line goes first
    exact: bool = False  # this fix costs no precision, though its cause's usually does
    least_flops_us: float | None = None  # the compute time that is needed, if the fix does away with some

    @property
    def row(self) -> Cause:
        return CAUSES["kernel", self.cause]

    @property
    def costs_precision(self) -> bool:
        return self.row.costs_precision and not self.exact


Rule = Callable[[KernelContext, Model], Candidate | None]


def metric(name: str, value: float | None, unit: str) -> Evidence | None:
    return None if value is None else Evidence(metric=name, value=value, unit=unit)


def share(name: str, fraction: float | None) -> Evidence | None:
    """Left out when it is zero, which here means that it was not collected or has no bearing."""
    return metric(name, 100 * fraction, "%") if fraction else None

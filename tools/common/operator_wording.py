"""Words about a program's operators and modules."""

from stallwise.analysis.timeline.arithmetic import Counts
from stallwise.schemas.program import ModuleTime, OperatorTime
from stallwise.schemas.units import clip, format_duration, format_number, percent, shorten


def about_arithmetic(counts: Counts, other: str = "") -> str:
    """One sentence, with another clause if there is one."""
    share, least = counts.figures.flops_pct, "at least " if counts.is_least else ""
    mfu = "" if share is None else f"the program's MFU (flops_pct) is {least}{format_number(share, '%')}"
    said = ", and ".join(filter(None, (mfu, other)))
    return said and f" {said[0].upper()}{said[1:]}."


def about_modules(modules: list[ModuleTime]) -> str:
    """A clause about the first module, and about work outside the modules that has more."""
    if not (layer := next((row for row in modules if not row.module.startswith("(")), None)):
        return ""
    total_us = sum(row.total_us for row in modules)
    own, most = (f"{percent(row.total_us, total_us, 0):.0f}%" for row in (layer, modules[0]))
    outside = "" if layer is modules[0] else f", against {most} for {modules[0].module}"
    name = shorten(layer.module, 80) + (f" ({clip(layer.kind, 40)})" if layer.kind else "")
    return f"the slowest module is {name}, with {own} of the GPU and idle time{outside}"


def about_operators(operators: list[OperatorTime]) -> str:
    """A clause about the first."""
    if not operators:
        return ""
    if (first := operators[0]).lost_us is None:
        time = format_duration(first.gpu_us)
        return f"the first row is {clip(first.operator, 80)}, which takes {time} in all and has no known roof"
    lost = f"{format_duration(first.lost_us)} in all, at {first.roofline_pct:.0f}% of its roof"
    return f"the operator that loses most is {clip(first.operator, 80)}: {lost}"

"""The report's tables of families, modules and operators."""

from dataclasses import dataclass
from typing import Any

from stallwise.analysis.timeline.arithmetic import Counts
from stallwise.reports.markdown import code, duration, location, prose, table
from stallwise.schemas.program import FamilyTime, ModuleTime, OperatorTime
from stallwise.schemas.units import format_number, format_shape


def _figure(value: float | None, scale: float = 1.0) -> str:
    return "" if value is None else format_number(value / scale)


def _family_row(row: FamilyTime) -> tuple[str, ...]:
    counts = _figure(row.flops, 1e9), _figure(row.bytes, 1e9)
    return row.family, duration(row.gpu_us), *counts, _figure(row.roofline_pct), _figure(row.no_formula_pct)


def _module_row(row: ModuleTime) -> tuple[str, ...]:
    name = code(row.module) + (f" ({code(row.kind)})" if row.kind else "")
    return name, *map(duration, (row.forward_us, row.backward_us, row.idle_us)), _figure(row.roofline_pct)


def _operator_row(row: OperatorTime) -> tuple[str, ...]:
    name = code(row.operator) + (f" in {code(row.module)}" if row.module else "") + location(row.file, row.line_number)
    inputs = ", ".join([*(code(format_shape(shape)) for shape in row.shapes or ()), *filter(None, [row.dtype])])
    return name, prose(inputs), f"{row.calls:,}", duration(row.gpu_us), _figure(row.roofline_pct), duration(row.lost_us)


@dataclass(frozen=True)
class OperatorSections:
    counts: Counts
    modules: list[ModuleTime]
    operators: list[OperatorTime]

    def blocks(self, rows: int) -> list[str]:
        figures, blocks = self.counts.figures, []
        if figures.flops_pct is not None:
            blocks.append(f"The MFU is {format_number(figures.flops_pct, '%')}. {figures.flops_basis}")
        heads: tuple[str, ...] = ("Family", "GPU time", "GFLOP", "GB", "Of the roof (%)", "Without a formula (%)")
        blocks.append(table(heads, map(_family_row, self.counts.families)))
        if self.modules:
            heads = ("Module", "Forward", "Backward", "GPU idle", "Of the roof (%)")
            blocks += [
                "These modules have most time of their own.",
                table(heads, map(_module_row, self.modules[:rows])),
            ]
        heads = ("Operator", "Inputs", "Calls", "GPU time", "Of the roof (%)", "Lost")
        return [*blocks, "These operators lose most time.", table(heads, map(_operator_row, self.operators[:rows]))]

    def metrics(self) -> dict[str, Any]:
        tables: dict[str, list[Any]] = {
            "families": self.counts.families,
            "modules": self.modules,
            "operators": self.operators,
        }
        return self.counts.figures.model_dump() | {
            name: [row.model_dump() for row in rows] for name, rows in tables.items() if rows
        }

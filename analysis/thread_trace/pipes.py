"""Issue and stall by class of instruction, and whether vector issue is at its ceiling."""

from typing import cast

from stallwise.analysis.code.hotspots import MAX_ISA_CHARACTERS
from stallwise.analysis.intervals import Busy
from stallwise.analysis.thread_trace.simd_time import SimdTime
from stallwise.analysis.thread_trace.view import NOT_STALL, View
from stallwise.schemas.att import Ceiling, Pipe, StalledOpcode
from stallwise.schemas.trace import InstructionClass, Trace
from stallwise.schemas.units import clip, percent

NEAR_CEILING_PCT = 80
TOP_OPCODES = 6


def _busy_pct(timeline: SimdTime, *classes: InstructionClass) -> float:
    resident = timeline.resident().length
    return min(percent(Busy.covering(*timeline.issues(*classes)).length, resident, of_nothing=0.0), 100)


def _pipes(trace: Trace, timeline: SimdTime | None) -> list[Pipe]:
    sums = trace.instructions.groupby("kind")[["executions", "latency", "stall"]].sum().drop("drain", errors="ignore")
    pipes = []
    for name, row in sums[sums["executions"] > 0].sort_values("latency", ascending=False).iterrows():
        issues = name not in NOT_STALL
        pipes.append(
            Pipe(
                instruction_class=str(name),
                execution_count=row["executions"],
                issue_cycles=row["latency"] - row["stall"] if issues else 0,
                stall_cycles=row["stall"] if issues else row["latency"],
                time_pct=percent(row["latency"], trace.lifetime_cycles, of_nothing=0.0),
                stall_share_pct=percent(row["stall"], trace.cycles["stall"], of_nothing=0.0) if issues else None,
                busy_pct=_busy_pct(timeline, cast(InstructionClass, name)) if timeline and issues else None,
            )
        )
    return pipes


def _top_stalled(trace: Trace) -> list[StalledOpcode]:
    table = trace.instructions
    table = table[~table["kind"].isin(NOT_STALL) & (table["stall"] > 0)]
    table = table.assign(opcode=[clip(isa.partition(" ")[0], MAX_ISA_CHARACTERS) for isa in table["isa"]])
    stalls = table.groupby(["opcode", "kind"])["stall"].sum().nlargest(TOP_OPCODES).reset_index()
    return [
        StalledOpcode(
            opcode=opcode,
            instruction_class=kind,
            stall_cycles=cycles,
            stall_share_pct=percent(cycles, trace.cycles["stall"], of_nothing=0.0),
        )
        for opcode, kind, cycles in stalls.itertuples(index=False)
    ]


def _ceiling_text(ceiling: Ceiling, has_matrix: bool) -> str:
    text = f"Vector instructions were issuing for {ceiling.vector_issue_pct:.0f}% of the SIMDs' resident time"
    if ceiling.near_limit:
        return f"{text}: that is the likely limit, so use fewer or cheaper ones."
    caveat = "; a matrix unit can stay busy long after an issue, which shows as matrix stall" if has_matrix else ""
    return f"{text}, which is below the ceiling{caveat}."


def pipes_view(trace: Trace) -> View:
    timeline = None if trace.records.empty else SimdTime(trace)
    pipes, stalled = _pipes(trace, timeline), _top_stalled(trace)
    text = "No instruction stalled at its pipe."
    if stalled:
        worst = max(pipes, key=lambda pipe: pipe.stall_share_pct or 0)
        text = (
            f"Stall is {trace.time_pct['stall']:.0f}% of wave time, and {worst.stall_share_pct:.0f}% of it is at "
            f"{worst.instruction_class} instructions; the opcode that stalls most is {stalled[0].opcode}."
        )
    view = View(text, {"pipes": pipes, "top_stalled": stalled}, part="stall")
    if timeline:
        vector = _busy_pct(timeline, "valu", "matrix")
        view.fields["ceiling"] = ceiling = Ceiling(vector_issue_pct=vector, near_limit=vector >= NEAR_CEILING_PCT)
        view.text += " " + _ceiling_text(ceiling, any(pipe.instruction_class == "matrix" for pipe in pipes))
    return view

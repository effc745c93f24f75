"""att_summary: eight views of an AMD thread trace."""

from pydantic import Field

from stallwise.schemas.att import TraceReply, ViewName
from stallwise.tools.common.arguments import Activity, ListArguments, ShaderEngineMask, TargetCu
from stallwise.tools.common.definition import RUNS_PROGRAM, Tool


class TraceArguments(ListArguments):
    unlisted = ListArguments.unlisted | {"target_cu", "shader_engine_mask", "activity", "simd_select"}
    unlisted |= {"buffer_size_bytes", "iteration_range", "consecutive_kernels"}

    view: ViewName = Field("summary", description="Start with summary; its `next` names the views to follow.")
    target_cu: TargetCu = None
    shader_engine_mask: ShaderEngineMask = None
    simd_select: str | None = Field(None, description="SIMD mask on CDNA, SIMD number on RDNA.")
    activity: Activity = None
    buffer_size_bytes: int | None = Field(None, description="Trace buffer size.")
    iteration_range: str | None = Field(None, description="The kernel's launches to trace, from 1: '3', '2-4'.")
    consecutive_kernels: int | None = Field(None, description="Dispatches to record in one trace.")


TOOL = Tool(
    name="att_summary",
    title="Read an AMD thread trace",
    description="Use to read an AMD thread trace (ATT, rocprofv3 --att): where the wavefronts of one compute unit "
    "spent their cycles, by kind of wait, pipe, line or barrier. These cycles are not the kernel's time.",
    arguments=TraceArguments,
    reply=TraceReply,
    annotations=RUNS_PROGRAM,
)

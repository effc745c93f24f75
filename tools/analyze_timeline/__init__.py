"""analyze_timeline: where a whole program's wall time goes."""

from typing import Literal

from pydantic import Field

from stallwise.schemas.findings import TimelineReply
from stallwise.tools.common.arguments import ListArguments
from stallwise.tools.common.definition import RUNS_PROGRAM, Tool


class TimelineArguments(ListArguments):
    unlisted = frozenset()

    scope: Literal["steady", "all"] = Field("steady", description="The repeating steps without warm-up, or everything.")
    group_by: Literal["line", "operator", "module"] = Field("line", description="Rows by line, PyTorch op or layer.")
    plot: bool = Field(False, description="Also return a picture of one step.")


TOOL = Tool(
    name="analyze_timeline",
    title="Where a program's wall time goes",
    description="Use to see where a training or inference step's wall time goes, which layer is slow, or why GPU "
    "utilization or MFU is low. Splits it into CPU work and data loading, copies, NCCL communication and GPU time, by "
    "phase and by Python line, with causes and gains. Runs the program once, or opens a PyTorch profiler, Nsight "
    "Systems (nsys), JAX or rocprofv3 trace.",
    arguments=TimelineArguments,
    reply=TimelineReply,
    annotations=RUNS_PROGRAM,
)

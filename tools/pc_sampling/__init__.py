"""pc_sampling: stall reasons from PC samples."""

from typing import Literal

from pydantic import Field

from stallwise.schemas.hotspots import SamplingReply
from stallwise.tools.common.arguments import ListArguments
from stallwise.tools.common.definition import RUNS_PROGRAM, Tool


class SamplingArguments(ListArguments):
    method: Literal["stochastic", "host_trap"] | None = Field(None, description="AMD. Default: the best supported.")
    interval: int | None = Field(None, ge=1, description="Cycles between samples; microseconds for host_trap.")


TOOL = Tool(
    name="pc_sampling",
    title="Stall reasons from PC samples",
    description="Use to learn why warps or wavefronts stall: the stall reasons from PC samples, with the instructions "
    "that they fall on. Covers the whole capture unless kernel_filter is given.",
    arguments=SamplingArguments,
    reply=SamplingReply,
    annotations=RUNS_PROGRAM,
)

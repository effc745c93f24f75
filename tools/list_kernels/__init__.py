"""list_kernels: list kernels by time."""

from stallwise.schemas.kernels import KernelsReply
from stallwise.tools.common.arguments import ListArguments
from stallwise.tools.common.definition import RUNS_PROGRAM, Tool

TOOL = Tool(
    name="list_kernels",
    title="List kernels by time",
    description="Use to see which kernels hold the GPU time: a table of launches, durations, grid and block sizes, "
    "and the spread across ranks.",
    arguments=ListArguments,
    reply=KernelsReply,
    annotations=RUNS_PROGRAM,
)

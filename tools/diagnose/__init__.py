"""diagnose: diagnose a kernel."""

from stallwise.schemas.findings import DiagnoseReply
from stallwise.tools.common.arguments import ListArguments
from stallwise.tools.common.definition import RUNS_PROGRAM, Tool

TOOL = Tool(
    name="diagnose",
    title="Diagnose a program or a kernel",
    description="Use after profile_application, to get all of its findings or those of another kernel: each cause "
    "with its evidence, line, fix and estimated gain, the most valuable first.",
    arguments=ListArguments,
    reply=DiagnoseReply,
    annotations=RUNS_PROGRAM,
)

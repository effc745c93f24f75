"""write_report: the analysis of a program and its kernel as files."""

from pydantic import Field

from stallwise.schemas.roofline import ReportReply
from stallwise.tools.common.arguments import OptionalPath, PathText
from stallwise.tools.common.definition import RUNS_PROGRAM, Tool
from stallwise.tools.roofline import PeakArguments


class ReportArguments(PeakArguments):
    output_dir: PathText = Field(min_length=1, description="Folder to write to; made if missing.")
    readme: OptionalPath = Field(
        None, description="An existing file in output_dir: also put the report in its marked section."
    )


TOOL = Tool(
    name="write_report",
    title="Write report",
    description=(
        "Use to write a report to share: findings in Markdown, metrics.json, roofline and timeline pictures, and a "
        "Perfetto trace with phases, call sites and findings marked. Replaces an earlier report in output_dir."
    ),
    arguments=ReportArguments,
    reply=ReportReply,
    annotations=RUNS_PROGRAM,
    writes_files=True,
)

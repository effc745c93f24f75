"""analyze_instruction_hotspots: hot lines and their instructions."""

from typing import Self

from pydantic import Field, model_validator

from stallwise.schemas.hotspots import HotspotsReply
from stallwise.tools.common.arguments import MAX_ROWS, ListArguments, RowCount
from stallwise.tools.common.definition import RUNS_PROGRAM, Tool

NAME = "analyze_instruction_hotspots"
DEFAULT_INSTRUCTIONS_PER_LINE = 3


class HotspotArguments(ListArguments):
    top_lines: RowCount | None = Field(None, description="Source lines to return, in place of top_n.")
    top_instructions_per_line: int = Field(
        DEFAULT_INSTRUCTIONS_PER_LINE, ge=1, le=MAX_ROWS, description="Instructions shown for each line."
    )
    listing: bool = Field(False, description="Give the disassembly in address order, paged, with costs.")

    @model_validator(mode="after")
    def _lines_are_the_rows(self) -> Self:
        self.top_n = self.top_lines or self.top_n
        return self


TOOL = Tool(
    name=NAME,
    title="Hot lines and their instructions",
    description="Use to find which source lines and SASS or ISA instructions of one kernel hold its time, and which "
    "earlier instruction each waited for. It can also list the kernel's disassembly.",
    arguments=HotspotArguments,
    reply=HotspotsReply,
    annotations=RUNS_PROGRAM,
)

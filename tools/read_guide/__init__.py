"""read_guide: whatever a `next` step points to, for a model that has only tools."""

from pydantic import Field

from stallwise.schemas.guides import GuideReply
from stallwise.tools.common.arguments import Arguments
from stallwise.tools.common.definition import READS_ONLY, Tool


class GuideArguments(Arguments):
    topic: str = Field(description="A finding's cause, a skill's name, or a skill:// or stallwise:// address.")
    offset: int = Field(0, ge=0, description="Characters to skip.")


TOOL = Tool(
    name="read_guide",
    title="Read a guide",
    description="Use to learn how to fix a finding's cause, with code before and after, or to read a guide that a "
    "reply points to. The topics optimization-loop and slow-model give the steps to optimize a kernel or a model.",
    arguments=GuideArguments,
    reply=GuideReply,
    annotations=READS_ONLY,
    needs_worker=False,
)

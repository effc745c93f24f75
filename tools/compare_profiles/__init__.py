"""compare_profiles: compare two profiles."""

from pydantic import Field

from stallwise.schemas.comparison import CompareReply
from stallwise.tools.common.arguments import OptionalPath, PathText, Rows
from stallwise.tools.common.definition import READS_ONLY, Gate, Tool


class CompareArguments(Rows):
    before: PathText = Field(description="A profile_id, or a capture's path.")
    after: PathText = Field(description="The same, after the change.")
    kernel_filter: str | None = Field(None, description="Judge only this kernel of `before`.")
    after_kernel: str | None = Field(None, description="Its name or regex in `after`, if it was renamed.")
    cwd: OptionalPath = Field(None, description="Folder for relative paths and sources.")

    @property
    def profiles(self) -> tuple[str, ...]:
        return self.before, self.after


TOOL = Tool(
    name="compare_profiles",
    title="Compare two profiles",
    description="Use to explain the difference between two existing profiles, such as a regression: which metrics and "
    "lines moved, and which causes are resolved, remaining or introduced. It runs nothing and checks no output.",
    arguments=CompareArguments,
    reply=CompareReply,
    annotations=READS_ONLY,
    gate=Gate(
        "--fail-if-slower", "if it is slower, or cannot be told", lambda reply: reply.verdict in ("slower", "unknown")
    ),
)

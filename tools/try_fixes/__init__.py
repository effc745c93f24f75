"""try_fixes: measure what each of the usual fixes gains, on the unchanged program."""

from typing import Annotated

from pydantic import Field

from stallwise.schemas.fixes import FixesReply, SwitchName
from stallwise.tools.common.arguments import TAKES_PATH, Arguments, RunArguments
from stallwise.tools.common.definition import RUNS_PROGRAM, Tool


class _Program(Arguments):
    """Apart, so that these lead the schema."""

    command: Annotated[str | list[str], TAKES_PATH] = Field(description="Program and arguments; no shell.")
    switches: list[SwitchName] | None = Field(None, description="Default: those that can matter.")


class FixesArguments(RunArguments, _Program):
    @property
    def starts_program(self) -> bool:
        return True


TOOL = Tool(
    name="try_fixes",
    title="Measure what each fix gains",
    description="Use to speed up a PyTorch training or inference script, before editing it. Runs it unchanged with "
    "each usual fix (mixed precision, torch.compile, loader workers...) on for a few steps, and ranks the measured, "
    "checked gains, each with its edit.",
    arguments=FixesArguments,
    reply=FixesReply,
    annotations=RUNS_PROGRAM,
)

"""detect_gpu: detect GPUs and profilers."""

from stallwise.schemas.capture import DetectReply
from stallwise.tools.common.arguments import Arguments, Launcher
from stallwise.tools.common.definition import PROBES_MACHINE, Tool


class DetectArguments(Arguments):
    launcher: Launcher = None

    @property
    def starts_program(self) -> bool:
        return bool(self.launcher)


TOOL = Tool(
    name="detect_gpu",
    title="Detect GPUs and profilers",
    description="Use to check this machine's set-up, or after a capture fails. Lists its NVIDIA and AMD GPUs, the "
    "profilers with what each can collect here, and problems with their remedies.",
    arguments=DetectArguments,
    reply=DetectReply,
    annotations=PROBES_MACHINE,
)

"""What a model reads before its first call: the instructions and the list of tools."""

from collections.abc import Collection
from functools import cache

from mcp.types import Tool as ListedTool
from mcp.types import ToolAnnotations

from stallwise.server.json_schema import listed_schema, output_schema
from stallwise.server.runtime.calls import Policy
from stallwise.tools.catalog import TOOLS
from stallwise.tools.common.arguments import SourceArguments

# Some clients show only the first line until the model looks a tool up.
_PURPOSE = (
    "stallwise profiles GPU code (CUDA, ROCm, Triton, PyTorch, JAX) and says why it is slow, which line to change, "
    "and whether an edit is still correct and faster."
)
_ADVICE = {
    "profile_application": "Start with profile_application: give `command` to run a program, or `profile` to open a "
    "capture. Work on the program first, then on its kernels. Build with -lineinfo (nvcc) or -g (hipcc) to get lines.",
    "analyze_timeline": "For a model's training or inference, analyze_timeline is quicker.",
    "try_fixes": "Before editing a PyTorch script, call try_fixes: it measures what the usual fixes gain.",
    "benchmark": "After each edit call benchmark, which checks the output and times it; write no timer of your own.",
    "read_guide": "read_guide explains a finding's cause, and reads these pages: skill://optimization-loop/SKILL.md "
    "to optimize a kernel, skill://slow-model/SKILL.md for a model, "
    "skill://optimization-loop/references/capture-trouble.md if a capture fails, and stallwise://profiles for earlier "
    "profiles.",
    "wait_for_job": 'If status is "running", call wait_for_job.',
}
_REPLIES = (
    "Pass a reply's profile_id as `profile` to ask more; that runs nothing again. null means not collected, never "
    "zero. Read `warnings`, and follow `next`."
)
_READ_ONLY = "This server is read-only: it refuses `command`, `function`, try_fixes, benchmark and write_report."


def instructions(policy: Policy) -> str:
    advice = [text for name, text in _ADVICE.items() if name in policy.usable]
    return "\n".join([_PURPOSE, *advice, _REPLIES, *([_READ_ONLY] if policy.read_only else [])])


def _unlisted(name: str, policy: Policy) -> Collection[str]:
    """The tool still takes these. They are left out only while another tool shows them."""
    models = (TOOLS[each].arguments for each in policy.tools)
    shown_elsewhere = any(issubclass(model, SourceArguments) and not model.unlisted for model in models)
    # A client that fills in every argument would send an empty launcher, which sets the default aside.
    return {*(TOOLS[name].arguments.unlisted if shown_elsewhere else ()), *(["launcher"] if policy.launcher else [])}


@cache
def listed_tools(policy: Policy) -> list[ListedTool]:
    listed = []
    for tool in map(TOOLS.__getitem__, policy.tools):
        hints = tool.read_only_annotations if policy.read_only else tool.annotations
        annotations = ToolAnnotations(
            read_only_hint=hints.read_only,
            destructive_hint=hints.destructive,
            idempotent_hint=hints.idempotent,
            open_world_hint=hints.open_world,
        )
        listed.append(
            ListedTool(
                name=tool.name,
                title=tool.title,
                description=tool.description,
                input_schema=listed_schema(tool.arguments, _unlisted(tool.name, policy)),
                output_schema=output_schema(tool.reply),
                annotations=annotations,
            )
        )
    return listed

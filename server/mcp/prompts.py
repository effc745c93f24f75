"""MCP prompts: what a user picks from a menu to set an agent going."""

import json
from collections.abc import Collection
from typing import Annotated, Any

from mcp.server.mcpserver import MCPServer
from pydantic import Field

from stallwise.schemas.plain_text import harmless_json

Kernel = Annotated[str, Field(description="A kernel's name or regex. Default: the one with most time.")]


def _quoted(text: str) -> str:
    return harmless_json(json.dumps(text, ensure_ascii=False))


def _which(kernel: str) -> str:
    return f"the kernel that matches {_quoted(kernel)}" if kernel else "the kernel that holds most time"


def optimize_kernel(
    command: Annotated[str, Field(description="The command that runs the program.")], kernel: Kernel = ""
) -> str:
    """Make a program's GPU kernel faster, one measured change at a time."""
    return (
        f"Make {_which(kernel)} faster in the program that is run by {_quoted(command)}. "
        "First read skill://optimization-loop/SKILL.md with read_guide, and follow it with the stallwise tools. "
        "In each round call profile_application and diagnose, change one thing in a copy, and call benchmark with the "
        "original as `baseline`: keep the change only if it is `faster` and `checked`. "
        "Stop at the roof, once you have checked any `bound_assumes`, or when no finding is worth 5%; "
        "`unexplained_time` is no reason to stop, so try what it suggests. "
        "Then report briefly: the times before and after, each change with its cause, and what limits the kernel now."
    )


def diagnose_kernel(
    target: Annotated[str, Field(description="A command to run, a capture's path, or a profile id.")],
    kernel: Kernel = "",
) -> str:
    """Explain why a GPU kernel is slow, without changing any code."""
    return (
        f"Explain what limits {_which(kernel)} in {_quoted(target)}. Change no code. "
        "Call stallwise's profile_application, with that as `command` if it is a program and as `profile` if it is "
        "a capture or an id; then call diagnose with the profile_id. Read the source lines that it names, and "
        "the skill:// section in its `next`, with read_guide. Report briefly: the bound with TFLOPS and GB/s, the "
        "cause with its evidence and line, the fix with its gain and range, and what was inferred, assumed or not "
        "assessed."
    )


def add_prompts(server: MCPServer[Any], served: Collection[str]) -> None:
    """A prompt is offered only with the tools that it calls for."""
    if "profile_application" in served and "diagnose" in served:
        if "benchmark" in served:
            server.prompt(title="Optimise a GPU kernel")(optimize_kernel)
        server.prompt(title="Diagnose a GPU kernel")(diagnose_kernel)

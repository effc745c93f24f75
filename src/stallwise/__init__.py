"""stallwise tells an agent why GPU code is slow, from the whole program down to the source line.

Each tool is a function here, with the tool's arguments as keywords: `stallwise.diagnose(command="./app")`.
"""

from importlib import import_module
from pathlib import Path
from typing import Any

from stallwise.schemas.errors import CaptureError, InputError, StallwiseError

__all__ = ["CaptureError", "InputError", "StallwiseError"]

_LAZY = {"Linex": "stallwise.server.linex", "open_profile": "stallwise.server.api"}


def _exports() -> dict[str, str]:
    """The module of each name that is no tool."""
    tools = import_module("stallwise.tools.catalog").TOOLS
    return _LAZY | {tool.reply.__name__: tool.reply.__module__ for tool in tools.values()}


def _tools() -> list[str]:
    return list(import_module("stallwise.tools.catalog").TOOLS)


def __getattr__(name: str) -> Any:
    """Imports on first use, so that the server does not wait for pandas to start. __init__.pyi has the types."""
    if (
        not name.startswith("_") and not (Path(__file__).parent / name).is_dir()
    ):  # `from stallwise import tools` asks too
        if module := _exports().get(name):
            return getattr(import_module(module), name)
        if name in _tools():
            return import_module("stallwise.server.api").function_for(name)
    raise AttributeError(f"module 'stallwise' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted([*__all__, *_exports(), *_tools()])

"""The command line: `serve`, a command for each tool, the upkeep of the store, and the self-test."""

import argparse
import json
import os
import signal
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, NoReturn

from stallwise.schemas.errors import StallwiseError
from stallwise.schemas.plain_text import harmless, harmless_json
from stallwise.server.commands import profiles, selftest, serve
from stallwise.server.json_schema import input_schema
from stallwise.tools.catalog import TOOLS
from stallwise.tools.common.definition import AnyTool

FAILED = 1
GATE_FAILED = 3
_HOLD_COMMANDS = {"candidates"}


def _pairs(text: str) -> Any:
    """NAME=VALUE, or a JSON object."""
    if text.lstrip().startswith("{"):
        return list(json.loads(text).items())
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError("write NAME=VALUE")
    return [(name, value)]


def _items(text: str) -> Any:
    """Items with commas between them, or a JSON list."""
    return json.loads(text) if text.lstrip().startswith("[") else text.split(",")


def _entries(text: str) -> Any:
    """One item, commas and all, or a JSON list."""
    with suppress(ValueError):
        if isinstance(items := json.loads(text), list):
            return items
    return [text]


def _add_tool(parser: argparse.ArgumentParser, tool: AnyTool) -> None:
    schema = input_schema(tool.arguments)
    for name, about in schema["properties"].items():
        options: dict[str, Any] = {"help": about["description"].replace("%", "%%"), "default": argparse.SUPPRESS}
        if about.get("type") == "boolean":
            options["action"] = "store_true"
        elif about.get("type") == "object":
            options |= {"type": _pairs, "action": "extend", "nargs": "+", "metavar": "NAME=VALUE"}
        elif about.get("type") == "array":
            options |= {"type": _entries if name in _HOLD_COMMANDS else _items, "action": "extend", "nargs": "+"}
        elif "enum" in about:
            options["choices"] = about["enum"]
        parser.add_argument("--" + name.replace("_", "-"), required=name in schema.get("required", ()), **options)
    parser.add_argument("--json", action="store_true", help="Print the reply as JSON.")
    if tool.gate:
        parser.add_argument(
            tool.gate.flag, dest="gate", action="store_true", help=f"Exit with {GATE_FAILED} {tool.gate.condition}."
        )


def _run_tool(tool: AnyTool, options: argparse.Namespace) -> int:
    from rich.console import Console
    from rich.text import Text

    from stallwise.server.api import call
    from stallwise.server.commands.render import print_reply

    arguments = {name: value for name, value in vars(options).items() if name in tool.arguments.model_fields}
    for name, about in input_schema(tool.arguments)["properties"].items():
        if name in arguments and about.get("type") in ("object", "array"):
            flat = [item for items in arguments[name] for item in items]
            arguments[name] = dict(flat) if about["type"] == "object" else flat
    console, said = Console(stderr=True, highlight=False), [""]

    def progress(message: str) -> None:
        if message != said[-1]:
            said.append(message)
            console.print(Text(message), style="dim")

    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    with console.status("Working"):
        reply = call(tool.name, arguments, progress)
    if options.json:
        print(harmless_json(reply.model_dump_json()))
    else:
        print_reply(reply)
    if reply.image_png and not getattr(reply, "plot_file", None):
        print("To save the picture, use `stallwise write-report`.", file=sys.stderr)
    return GATE_FAILED if tool.gate and options.gate and tool.gate.fails(reply) else 0


def _install_skills(options: argparse.Namespace) -> int:
    from stallwise.server.skill_files import install

    outcomes = install(folder := options.folder.expanduser())
    for name, outcome in outcomes.items():
        if outcome == "kept":
            print(harmless(f"Kept your {folder / name}. To get the current page, delete it and install again."))
    counts = Counter(outcomes.values())
    print(harmless(f"{folder}: {counts['written']} written, {counts['unchanged']} unchanged, {counts['kept']} kept."))
    return 0


def _add_skills(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", choices=["install"], help="Copy the skills. An edited file is never overwritten.")
    parser.add_argument("folder", type=Path, metavar="DIR", help="The client's skills folder, such as .claude/skills.")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(harmless(message))


def _parser(chosen: str | None) -> argparse.ArgumentParser:
    parser = _Parser(prog="stallwise", description="Tells you why a GPU kernel is slow.")
    parser.add_argument("--version", action="version", version=version("stallwise"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(name: str, about: str, run: Callable[[argparse.Namespace], int]) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=about, description=about, allow_abbrev=False)
        command.set_defaults(run=run)
        return command

    serve.add_options(add("serve", "Start the MCP server", serve.run))
    _add_skills(add("skills", "Copy the skills into a folder", _install_skills))
    profiles.add_options(add("profiles", "List or prune the stored profiles", profiles.run))
    selftest.add_options(add("selftest", "Check every capture path on this GPU", selftest.run))
    for tool in TOOLS.values():
        command = add(name := tool.name.replace("_", "-"), tool.title, partial(_run_tool, tool))
        command.description = tool.description
        if name == chosen:  # building every schema would slow each start
            _add_tool(command, tool)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    options = _parser(words[0] if words else None).parse_args(words)
    try:
        code: int = options.run(options)
        sys.stdout.flush()
    except StallwiseError as error:
        print(f"stallwise: {error}", file=sys.stderr)
        return FAILED
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return code

"""The command line: `serve`, a command for each tool, the upkeep of the store, and the self-test."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence
from importlib.metadata import version

from stallwise.schemas.errors import StallwiseError
from stallwise.server.commands import profiles, selftest, serve, skills
from stallwise.server.commands.examples import OVERVIEW, examples_of
from stallwise.server.commands.parser import Parser, did_you_mean
from stallwise.server.commands.syntax import Syntax, dashed
from stallwise.tools.catalog import TOOLS

FAILED = 1
_ABOUT = (
    "Tells you why a GPU program or one of its kernels is slow: where the time goes, which line to change, and how "
    "much that can gain. It runs a program, or opens a capture that you already have."
)
_OWN_COMMANDS = {
    "serve": ("Start the MCP server", serve),
    "skills": ("Copy the skills into a folder", skills),
    "profiles": ("List or prune the stored profiles", profiles),
    "selftest": ("Check every capture path on this GPU", selftest),
}
_TOOLS = {dashed(name): tool for name, tool in TOOLS.items()}
COMMANDS = {name: tool.title for name, tool in _TOOLS.items()} | {name: own[0] for name, own in _OWN_COMMANDS.items()}


def _overview() -> Parser:
    width = max(map(len, COMMANDS))
    listed = "".join(f"\n  {name:{width}}  {title}" for name, title in COMMANDS.items())
    parser = Parser("stallwise", _ABOUT, OVERVIEW, ["COMMAND [flags]"])
    parser.description = f"{parser.description}\n\ncommands:{listed}"
    parser.epilog = "`stallwise COMMAND --help` gives a command's flags and more examples."
    parser.add_argument("--version", action="version", version=version("stallwise"))
    return parser


def parse(words: Sequence[str]) -> argparse.Namespace:
    """Its `run` takes it, and gives the exit code. Only the chosen command is built, so that `serve` starts quickly."""
    first, *rest = words or ["--help"]
    if first == "help":
        return parse([*rest[:1], "--help"] if rest[:1] != ["help"] else [])
    if tool := _TOOLS.get(name := dashed(first)):
        from stallwise.server.commands.tool import parse_call

        return parse_call(Syntax(tool), rest)
    if name in _OWN_COMMANDS:
        about, module = _OWN_COMMANDS[name]
        parser = Parser(f"stallwise {name}", about + ".", examples_of(name))
        parser.set_defaults(run=module.run)
        module.add_options(parser)
        return parser.parse_words(rest)
    parser = _overview()
    if first.startswith("-"):
        parser.parse_known_args([first])  # --help and --version end here
        parser.error(f"the command comes first, before {first}.")
    parser.error(f"there is no command {first!r}. {did_you_mean(name, COMMANDS) or 'Start with profile-application.'}")


def main(argv: Sequence[str] | None = None) -> int:
    try:
        options = parse(sys.argv[1:] if argv is None else argv)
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

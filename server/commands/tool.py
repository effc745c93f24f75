"""A tool as a command."""

import argparse
import signal
import sys
from functools import partial
from typing import Any

from stallwise.schemas.errors import InputError, StallwiseError
from stallwise.schemas.plain_text import harmless_json
from stallwise.server.api import Interrupted, call
from stallwise.server.commands.examples import examples_of
from stallwise.server.commands.flag_names import message_with_flags, with_flags
from stallwise.server.commands.parser import Parser
from stallwise.server.commands.programs import how_to_run
from stallwise.server.commands.syntax import CAPTURE, PROGRAM, SOURCES, Syntax, flag_of
from stallwise.server.commands.tool_words import add_flags, read_words
from stallwise.server.runtime.calls import check_arguments

GATE_FAILED = 3


def _run(syntax: Syntax, options: argparse.Namespace) -> int:
    from stallwise.server.commands.progress import showing_progress
    from stallwise.server.commands.render import print_reply

    tool, given = syntax.tool, options.arguments
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        with showing_progress("Reading and analysing the capture" if CAPTURE in given else "Working") as progress:
            reply = call(tool.name, given, progress)
    except Interrupted as interrupted:
        reply = interrupted.reply
    except StallwiseError as error:
        advice = how_to_run(syntax, [given[CAPTURE]], given) if CAPTURE in given else ""
        raise StallwiseError(f"{message_with_flags(str(error), syntax.fields, given)}\n{advice}".strip()) from None
    if options.json:
        print(harmless_json(reply.model_dump_json()))
    else:
        warnings = [message_with_flags(warning, syntax.fields, given) for warning in reply.warnings]
        print_reply(reply.model_copy(update={"warnings": warnings}))
    if reply.image_png and not getattr(reply, "plot_file", None):
        print("To save the picture, use `stallwise write-report`.", file=sys.stderr)
    if reply.status == "cancelled" and tool.needs_worker:
        return 128 + signal.SIGINT
    return GATE_FAILED if tool.gate and options.gate and tool.gate.fails(reply) else 0


def _parser(syntax: Syntax) -> Parser:
    tool, examples = syntax.tool, examples_of(syntax.name, syntax)
    parser = Parser(f"stallwise {syntax.name}", with_flags(tool.description, syntax.fields), examples, syntax.forms)
    parser.set_defaults(run=partial(_run, syntax))
    parser.add_argument("--json", action="store_true", help="Print the reply as JSON.")
    if tool.gate:
        parser.add_argument(
            tool.gate.flag, dest="gate", action="store_true", help=f"Exit with {GATE_FAILED} {tool.gate.condition}."
        )
    add_flags(parser, syntax)
    return parser


def _check(parser: Parser, syntax: Syntax, given: dict[str, Any]) -> None:
    if missing := next((name for name in syntax.required if name not in given), None):
        shown = syntax.placeholder(missing) if missing in syntax.operands else flag_of(missing)
        about = with_flags(syntax.fields[missing].description or "", syntax.fields)
        parser.error("give a program after `--`." if missing == PROGRAM else f"{shown} is missing. {about}")
    try:
        check_arguments(syntax.tool, given)
    except InputError as error:
        faults = str(error).removeprefix(f"Bad arguments for {syntax.tool.name}: ")
        if all(f"`{name}`" in faults for name in SOURCES):
            faults = "give exactly one of a capture (a file, a folder or an id), a program after `--`, and --function."
        if "gpu_model" in syntax.fields and not given.get("gpu", "0").isdigit():
            faults += " `gpu` takes an index; for a name, use `gpu_model`."
        parser.error(with_flags(faults, syntax.fields))


def parse_call(syntax: Syntax, words: list[str]) -> argparse.Namespace:
    parser = _parser(syntax)
    options, given = read_words(parser, syntax, words)
    _check(parser, syntax, given)
    options.arguments = given
    return options

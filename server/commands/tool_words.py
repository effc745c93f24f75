"""From the words after a tool's name to its arguments."""

import argparse
import json
import os
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, get_args, get_origin

from pydantic.fields import FieldInfo

from stallwise.profiles.store import PROFILE_ID
from stallwise.schemas.benchmark import python_entry
from stallwise.server.commands.flag_names import with_flags
from stallwise.server.commands.parser import Parser, is_flag
from stallwise.server.commands.programs import how_to_run, is_file, is_program
from stallwise.server.commands.syntax import CAPTURE, PROGRAM, Syntax, choices_of, flag_of, is_list, type_of
from stallwise.tools.common.arguments import TAKES_PATH, RunArguments

_QUOTE = "Give each command as one quoted word, such as 'python train.py'."


def _is_map(field: FieldInfo) -> bool:
    return get_origin(type_of(field)) is dict


def _pairs(text: str) -> dict[str, Any]:
    """NAME=VALUE, or a JSON object."""
    name, equals, value = text.partition("=")
    with suppress(ValueError):
        if text.lstrip().startswith("{"):
            return dict(json.loads(text))
        if equals:
            return {name: value}
    raise argparse.ArgumentTypeError("write NAME=VALUE, or a JSON object")


def _items(text: str, field: FieldInfo) -> list[Any]:
    """A JSON list, or items with commas between them. A path or a command keeps its commas."""
    with suppress(ValueError):
        if isinstance(items := json.loads(text), list):
            return items
    return [text] if TAKES_PATH in field.metadata else list(text.split(","))


def add_flags(parser: Parser, syntax: Syntax) -> None:
    for name, field in syntax.fields.items():
        about = with_flags(field.description or "", syntax.fields)
        about += (
            f" Default: {str(field.default).removesuffix('.0')}." if not field.is_required() and field.default else ""
        )
        options: dict[str, Any] = {"metavar": name.upper().rpartition("_")[2]}
        if type_of(field) is bool:
            options = {"action": argparse.BooleanOptionalAction if field.default is True else "store_true"}
        elif _is_map(field):
            options = {"type": _pairs, "action": "extend", "nargs": "+", "metavar": "NAME=VALUE"}
        elif is_list(field):
            options |= {"action": "extend", "nargs": "+"}
        elif choices := choices_of(field):  # the model checks them, and may know other spellings
            about += f" One of: {', '.join(choices)}."
        elif type_of(field) in (int, float):
            options["metavar"] = "N"
        parser.add_argument(flag_of(name), help=about.replace("%", "%%"), default=argparse.SUPPRESS, **options)


def _continues(field: FieldInfo, word: str) -> bool:
    """Whether a word after a flag's first value is another one, and not the operand."""
    if TAKES_PATH in field.metadata:
        return True
    if get_args(type_of(field)) == (int,):
        return word.replace(",", "").isdigit()
    if os.path.exists(word) or PROFILE_ID.fullmatch(word):
        return False
    return not _is_map(field) or "=" in word or word.startswith("{")


def _one_value_each(words: Sequence[str], syntax: Syntax) -> list[str]:
    """`--env A=1 B=2 FILE` as `--env=A=1 --env=B=2 FILE`. argparse would take the file for a third value."""
    several = {flag_of(name): field for name, field in syntax.fields.items() if is_list(field) or _is_map(field)}
    result: list[str] = []
    flag = None
    for word in words:
        if flag and not is_flag(word) and result[-1] == flag:
            result[-1] = f"{flag}={word}"
        elif flag and not is_flag(word) and _continues(several[flag], word):
            result.append(f"{flag}={word}")
        else:
            result.append(word)
            flag = word if word in several else None
    return result


def _refuse_program(parser: Parser, syntax: Syntax, words: list[str], left: list[str], given: dict[str, Any]) -> None:
    """For a program without its `--`. Once it has a flag that we lack, the flags after it are taken to be its own."""
    if not left or is_flag(left[0]) or not syntax.takes_program or given.keys() & {PROGRAM, CAPTURE}:
        return
    if any(map(is_flag, left)):
        start = len(words) - 1 - words[::-1].index(left[0]) if left.count(left[0]) == 1 else words.index(left[0])
        left, ours = words[start:], {parser.respelled(word).partition("=")[0] for word in words[:start]}
        given = {name: value for name, value in given.items() if flag_of(name) in ours}
    if advice := how_to_run(syntax, left, given):
        parser.error(f"{left[0]!r} is a program, which goes after `--`. {advice}")


def _place_operands(parser: Parser, syntax: Syntax, operands: list[str], given: dict[str, Any]) -> None:
    for name in syntax.operands:
        if operands and is_list(syntax.fields[name]):
            given[name], operands = operands + given.get(name, []), []
        elif operands and name not in given:
            given[name], *operands = operands
    if operands:
        if CAPTURE in given and is_file(operands[0], given):
            advice = "To open several files of one run, pass their folder."
        elif missing := [name for name in syntax.required_flags if name not in given]:
            advice = f"Did you leave out {flag_of(missing[0])} before it?"
        else:
            advice = "Put a program and its arguments after `--`, and quote" if syntax.takes_program else "Quote"
            advice += " a value that holds spaces."
        parser.error(f"{operands[0]!r} is one word too many. {advice}")


def _refuse_non_program(parser: Parser, syntax: Syntax, words: list[str], given: dict[str, Any]) -> None:
    """For a capture or a script after `--`."""
    if is_file(words[0], given) and not is_program(words[0], given):
        advice = how_to_run(syntax, words, given) or "Give a capture without `--`, or make the file executable."
        parser.error(f"{words[0]!r} is no program. {advice}")


def _refuse_unquoted(parser: Parser, words: list[str], given: dict[str, Any]) -> None:
    """For a program that is followed by its argument, and not by another command. A missing path may be either."""
    first, second, *_ = words
    is_argument = is_file(second, given) or not ("/" in second or " " in second)
    if is_argument and is_program(first, given) and not is_program(second, given) and not python_entry(first):
        parser.error(f"{second!r} is no program. {_QUOTE}")


def read_words(parser: Parser, syntax: Syntax, words: list[str]) -> tuple[argparse.Namespace, dict[str, Any]]:
    """The options of the command itself, such as --json, and the tool's arguments."""
    end = words.index("--") if "--" in words else len(words)
    ours, after = words[:end], words[end + 1 :]
    options, left = parser.parse_known_args(_one_value_each([parser.respelled(word) for word in ours], syntax))
    given = {name: value for name, value in vars(options).items() if name in syntax.fields}
    for name, values in given.items():
        if _is_map(field := syntax.fields[name]):
            given[name] = {key: value for pairs in values for key, value in pairs.items()}
        elif is_list(field):
            given[name] = [item for text in values for item in _items(text, field)]
    if not after and len(left) > (CAPTURE in syntax.operands):  # one word may be a capture, which only reading tells
        _refuse_program(parser, syntax, ours, left, given)
    takes_commands = not syntax.takes_program and issubclass(syntax.tool.arguments, RunArguments)
    advice = "A program's own flags go after `--`." if syntax.takes_program else _QUOTE if takes_commands else ""
    parser.refuse_unknown_flags(left, advice)
    if "launcher" not in given and "PATH" not in given.get("env", {}):  # else we cannot look its programs up
        if after and syntax.takes_program:
            _refuse_non_program(parser, syntax, after, given)
        elif takes_commands and len(left) > 1:
            _refuse_unquoted(parser, left, given)
    if after and syntax.takes_program:
        if PROGRAM in given:
            parser.error("give the program either after `--` or as --command, not both.")
        given[PROGRAM] = after
    elif after and takes_commands:  # each word would be run as a command of its own
        parser.error(f"it takes no program after `--`. {_QUOTE}")
    else:
        left += after
    _place_operands(parser, syntax, left, given)
    return options, given

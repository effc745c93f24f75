"""How a call of a tool is written on the command line. All of it follows from the tool's argument model."""

import json
import os
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic.fields import FieldInfo

from stallwise.tools.common.definition import AnyTool

PROGRAM = "command"  # the argument that the words after `--` give
CAPTURE = "profile"
SOURCES = (CAPTURE, PROGRAM, "function")


def dashed(name: str) -> str:
    return name.replace("_", "-")


def flag_of(argument: str) -> str:
    return "--" + dashed(argument)


def _alternatives(annotation: Any) -> list[Any]:
    if get_origin(annotation) is Annotated:
        return _alternatives(get_args(annotation)[0])
    if get_origin(annotation) in (Union, UnionType):
        return [each for member in get_args(annotation) for each in _alternatives(member)]
    return [] if annotation is NoneType else [annotation]


def type_of(field: FieldInfo) -> Any:
    """What one word gives. For a command that may be a text or a list of words, that is the text."""
    return _alternatives(field.annotation)[0]


def is_list(field: FieldInfo) -> bool:
    return get_origin(type_of(field)) is list


def choices_of(field: FieldInfo) -> tuple[str, ...]:
    return get_args(type_of(field)) if get_origin(type_of(field)) is Literal else ()


def _quoted(word: str) -> str:
    """What cannot be printed is given as bytes in `$'...'`, which bash, zsh and ksh read."""
    if word.isprintable():
        return shlex.quote(word)
    shown = (chr(byte) if 32 <= byte < 127 and byte not in b"\\'!" else f"\\{byte:03o}" for byte in os.fsencode(word))
    return f"$'{''.join(shown)}'"


def for_shell(words: Iterable[str]) -> str:
    return " ".join(map(_quoted, words))


@dataclass(frozen=True)
class Syntax:
    tool: AnyTool

    @property
    def name(self) -> str:
        return dashed(self.tool.name)

    @property
    def fields(self) -> dict[str, FieldInfo]:
        return dict(self.tool.arguments.model_fields)

    @property
    def takes_program(self) -> bool:
        return PROGRAM in self.fields

    @property
    def required(self) -> list[str]:
        return [name for name, field in self.fields.items() if field.is_required()]

    @property
    def operands(self) -> list[str]:
        """The arguments that need no flag: the capture, or else the required ones in order."""
        return [CAPTURE] if CAPTURE in self.fields else [name for name in self.required if name != PROGRAM]

    @property
    def required_flags(self) -> list[str]:
        return [name for name in self.required if name not in (*self.operands, PROGRAM)]

    def placeholder(self, argument: str) -> str:
        return argument.upper() + ("..." if is_list(self.fields[argument]) else "")

    @property
    def forms(self) -> list[str]:
        operands = [self.placeholder(name) for name in self.operands]
        flags = [*(f"{flag_of(name)} {self.placeholder(name)}" for name in self.required_flags), "[flags]"]
        program = ["-- PROGRAM [ARG...]"] if self.takes_program else []
        ways = [operands + flags, flags + program] if CAPTURE in self.operands else [operands + flags + program]
        return [" ".join(way) for way in ways]

    def _with_flag(self, argument: str, value: Any) -> list[str]:
        flag = flag_of(argument)
        if isinstance(value, bool):
            negated = [flag_of(f"no_{argument}")] if self.fields[argument].default is True else []
            return [flag] if value else negated
        if isinstance(value, list) and not is_list(self.fields[argument]):
            value = shlex.join(value)
        text = value if isinstance(value, str) else json.dumps(value)
        return [f"{flag}={text}"] if text.startswith("-") else [flag, text]

    def written(self, arguments: Mapping[str, Any]) -> str:
        """The call, for a shell. Where the user must still supply a value, its name stands in capitals."""
        given = {name: value for name, value in arguments.items() if value is not None}
        missing = {name: self.placeholder(name) for name in self.required if name not in (*given, PROGRAM)}
        plain = [name for name, value in given.items() if isinstance(value, str) and not value.startswith("-")]
        operands = [given.pop(name) for name in self.operands if name in plain]
        program = given.pop(PROGRAM) if isinstance(given.get(PROGRAM), list) else []
        if self.takes_program and not any(arguments.get(name) for name in SOURCES):
            program = ["PROGRAM"]
        flags = [word for name, value in (given | missing).items() for word in self._with_flag(name, value)]
        return for_shell(["stallwise", self.name, *operands, *flags, *(["--", *program] if program else [])])

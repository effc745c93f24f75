"""From a tool's name and raw arguments to a checked task, the same way for every front end."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from pydantic import ValidationError

from stallwise.profiles.store import Store, new_profile_id
from stallwise.schemas.errors import InputError
from stallwise.schemas.units import nearest_name
from stallwise.server.runtime.task import Task
from stallwise.tools.catalog import TOOLS
from stallwise.tools.common.arguments import Arguments
from stallwise.tools.common.definition import RUNS_PROGRAM, AnyTool

MAX_ARGUMENT_CHARACTERS = 200_000
REPLY_WITHIN_S = 45.0  # many clients give up after 60 s


def _works_read_only(tool: AnyTool) -> bool:
    return not tool.writes_files and (tool.annotations is not RUNS_PROGRAM or "profile" in tool.arguments.model_fields)


@dataclass(frozen=True)
class Policy:
    read_only: bool = False
    launcher: str | None = None  # for calls that start a program and name none
    tools: tuple[str, ...] = tuple(TOOLS)
    reply_ceiling: int | None = None  # bytes, for a call with `top_n`

    @property
    def usable(self) -> tuple[str, ...]:
        """The tools that some call gets an answer from."""
        return tuple(name for name in self.tools if not self.read_only or _works_read_only(TOOLS[name]))

    @classmethod
    def from_environment(cls) -> Self:
        return cls(launcher=os.environ.get("STALLWISE_LAUNCHER"))


def _plain(value: object) -> object:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return (
        [os.fspath(item) if isinstance(item, os.PathLike) else item for item in value]
        if isinstance(value, list | tuple)
        else value
    )


def _is_absent(name: str, value: object) -> bool:
    """Strict clients fill in every argument. An empty `launcher` has a meaning: no launcher, whatever the default."""
    return value is None or (isinstance(value, str | list | dict) and not value and (name, value) != ("launcher", ""))


def check_arguments(tool: AnyTool, given: Mapping[str, Any]) -> Arguments:
    known = tool.arguments.model_fields.keys()
    given = {name: plain for name, value in given.items() if not _is_absent(name, plain := _plain(value))}
    if "profile" in known and "profile" not in given:  # models pass the id under the name that replies give it
        given = {"profile" if name == "profile_id" else name: value for name, value in given.items()}
    if unknown := sorted(given.keys() - known):
        nearest = nearest_name(unknown[0], known)
        raise InputError(
            f"{tool.name} has no argument {', '.join(unknown)[:200]}.{nearest} It takes: {', '.join(known)}."
        )
    if len(str(given)) > MAX_ARGUMENT_CHARACTERS:
        raise InputError(f"The arguments are over {MAX_ARGUMENT_CHARACTERS:,} characters. Pass large input in a file.")
    try:
        arguments: Arguments = tool.arguments.model_validate(given)
    except ValidationError as error:
        faults = {
            "".join(f"{part}: " for part in fault["loc"][:1]) + fault["msg"].removeprefix("Value error, "): None
            for fault in error.errors()
        }
        raise InputError(f"Bad arguments for {tool.name}: {'; '.join(faults)[:600]}.") from None
    return arguments


def prepare(tool: AnyTool, given: Mapping[str, Any], policy: Policy, store: Store) -> Task:
    arguments = check_arguments(tool, given)
    if policy.read_only and (arguments.starts_program or tool.writes_files):
        opens_captures = "profile" in tool.arguments.model_fields and not tool.writes_files
        raise InputError(
            "This server is read-only: it starts no program and writes no report. Use a server started without "
            f"--read-only{', or pass an existing capture as `profile`' if opens_captures else ''}."
        )
    if policy.launcher and not policy.read_only and getattr(arguments, "launcher", "") is None:
        arguments = arguments.model_copy(update={"launcher": policy.launcher})
    arguments.limit_reply(policy.reply_ceiling)
    store = replace(store, capture_id=new_profile_id() if arguments.starts_program else None)
    return Task(tool.name, arguments, store, policy.usable)

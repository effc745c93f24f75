"""The command that runs a user's function in a loop, so that it can be profiled as a program is."""

from pathlib import Path

from stallwise.hosts.shipping import ship_once
from stallwise.schemas.benchmark import python_entry
from stallwise.schemas.errors import InputError
from stallwise.schemas.units import clip


def loop_command(function: str, inputs: str | None, python: str, cache: Path) -> list[str]:
    if not (entry := python_entry(function)):
        raise InputError(
            f"function {clip(function, 200)!r} is not file.py:name or a KernelBench file. Pass one of those."
        )
    arguments = python_entry(inputs) if inputs else None
    if (inputs or entry.name) and not arguments:
        raise InputError("`function` needs `inputs`: file.py:name of a function that returns its arguments.")
    words = (*entry, *(arguments or (None, None)))
    return [python, str(ship_once("stallwise.trials.standalone.loop", cache)), *(word or "" for word in words)]

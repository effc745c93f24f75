"""Tells when what stands in a capture's place is something to run. It is never run: the user is told how to."""

import os
import shlex
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from stallwise.schemas.benchmark import python_entry
from stallwise.server.commands.syntax import CAPTURE, PROGRAM, Syntax


def _is_executable(path: Path) -> bool:
    """The mode alone does not tell: on a Windows drive, every file has it."""
    with suppress(OSError), path.open("rb") as file:
        return os.access(path, os.X_OK) and file.read(4).startswith((b"\x7fELF", b"#!"))
    return False


def _cwd(arguments: dict[str, Any]) -> Path:
    return Path(os.path.expanduser(arguments.get("cwd", ".")))


def is_file(word: str, arguments: dict[str, Any]) -> bool:
    return os.path.isfile(_cwd(arguments) / word)


def is_program(word: str, arguments: dict[str, Any]) -> bool:
    return bool(shutil.which(word)) or (is_file(word, arguments) and os.access(_cwd(arguments) / word, os.X_OK))


def _source(words: Sequence[str], cwd: Path) -> dict[str, Any]:
    first, *rest = words
    if entry := python_entry(first):
        if entry.name and not rest:
            return {"function": first}
        if os.path.isfile(cwd / first):
            return {PROGRAM: ["python", *words]}
    if os.path.isfile(cwd / first):
        return {PROGRAM: [first if "/" in first else f"./{first}", *rest]} if _is_executable(cwd / first) else {}
    if os.path.exists(cwd / first):
        return {}
    with suppress(ValueError):
        if not rest and len(split := shlex.split(first)) > 1:
            return _source(split, cwd)
    return {PROGRAM: list(words)} if shutil.which(first) else {}


def how_to_run(syntax: Syntax, words: Sequence[str], arguments: dict[str, Any]) -> str:
    """The call that was likely meant, with the other arguments as given. Empty if the words name nothing to run."""
    source = _source(words, _cwd(arguments)) if words else {}
    if not source or not source.keys() <= syntax.fields.keys():
        return ""
    others = {name: value for name, value in arguments.items() if name not in (CAPTURE, "env")}  # env may hold secrets
    again = ", with --env as before" if "env" in arguments else ""
    return f"To run it, use this{again}:\n  {syntax.written(others | source)}"

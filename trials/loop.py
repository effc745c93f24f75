"""The command that runs a user's function in a loop, so that it can be profiled as a program is."""

import hashlib
from importlib import resources
from pathlib import Path

from stallwise.hosts.disk import write_atomically
from stallwise.schemas.benchmark import python_entry
from stallwise.schemas.errors import InputError
from stallwise.schemas.units import clip

# The folder's name marks its frames as no part of the user's code.
_FOLDER = "site-packages"


def _install(cache: Path) -> Path:
    """In the store, which a launcher's remote side sees too."""
    package = resources.files("stallwise.trials.standalone")
    sources = {name: package.joinpath(name).read_bytes() for name in ("load.py", "loop.py")}
    folder = cache / f"loop-{hashlib.sha256(b''.join(sources.values())).hexdigest()[:16]}" / _FOLDER
    folder.mkdir(parents=True, exist_ok=True)
    for name, source in sources.items():
        if not (folder / name).exists():
            write_atomically(folder / name, source)
    return folder / "loop.py"


def loop_command(function: str, inputs: str | None, python: str, cache: Path) -> list[str]:
    if not (entry := python_entry(function)):
        raise InputError(
            f"function {clip(function, 200)!r} is not file.py:name or a KernelBench file. Pass one of those."
        )
    arguments = python_entry(inputs) if inputs else None
    if (inputs or entry.name) and not arguments:
        raise InputError("`function` needs `inputs`: file.py:name of a function that returns its arguments.")
    words = (*entry, *(arguments or (None, None)))
    return [python, str(_install(cache)), *(word or "" for word in words)]

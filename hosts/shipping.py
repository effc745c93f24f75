"""Copying our standalone scripts to a folder that the GPU's machine sees, where nothing of ours is installed."""

import hashlib
from collections.abc import Callable
from functools import cache
from importlib import resources
from pathlib import Path

from stallwise.hosts.disk import write_atomically

_SHARED_PACKAGE = "stallwise.hosts.standalone"
_LIBRARIES = "site-packages"  # the name marks a script's frames as no part of the user's code


@cache
def _sources(script: str) -> dict[Path, bytes]:
    """The script comes first. The packages that it may import lie beside it, under their own names."""
    package, _, name = script.rpartition(".")
    sources = {Path(f"{name}.py"): resources.files(package).joinpath(f"{name}.py").read_bytes()}
    outer = "".join(package.partition(".standalone")[:2])
    for each in sorted({package, outer, _SHARED_PACKAGE}):
        folder = Path(*each.split("."))
        sources |= {parent / "__init__.py": b"" for parent in folder.parents[:-1]}
        files = sorted((file for file in resources.files(each).iterdir() if file.name.endswith(".py")), key=str)
        sources |= {folder / file.name: file.read_bytes() for file in files}
    return sources


def _write(sources: dict[Path, bytes], folder: Path, write: Callable[[Path, bytes], object]) -> Path:
    for path, source in sources.items():
        if not (folder / path).exists():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            write(folder / path, source)
    return folder / next(iter(sources))


def ship(script: str, folder: Path) -> Path:
    """`script` is a module's name, and `folder` is the caller's alone. Returns the file to run."""
    return _write(_sources(script), folder, Path.write_bytes)


def ship_once(script: str, shared: Path) -> Path:
    """One copy serves every call, until our source changes."""
    sources = _sources(script)
    key = hashlib.sha256(b"\0".join(sources.values())).hexdigest()[:16]
    return _write(sources, shared / f"scripts-{key}" / _LIBRARIES, write_atomically)

"""Looking through a folder that a user names, which may hold anything."""

import os
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

MAX_FOLDERS = 500


def files_by_folder(root: Path) -> Iterator[list[Path]]:
    """Top first and in order of name, less hidden folders and files, such as macOS adds under the same names."""
    for parent, folders, names in islice(os.walk(root), MAX_FOLDERS):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        yield [Path(parent, name) for name in sorted(names) if not name.startswith(".")]

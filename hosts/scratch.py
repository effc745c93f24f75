"""Temporary folders that do not outlive a worker, which is always ended by a kill and so cannot remove its own."""

import secrets
import shutil
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory, gettempdir

_PREFIX = f"stallwise-{secrets.token_hex(6)}-"  # a worker is forked from its supervisor, so both have the same


def scratch_folder() -> TemporaryDirectory[str]:
    return TemporaryDirectory(prefix=_PREFIX)


def remove_scratch_folders() -> None:
    with suppress(OSError):  # there may be no temporary folder at all
        for folder in Path(gettempdir()).glob(f"{_PREFIX}*"):
            shutil.rmtree(folder, ignore_errors=True)

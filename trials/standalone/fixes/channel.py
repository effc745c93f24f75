"""A run's line to its conductor. Messages are lines of JSON."""

from __future__ import annotations

import json
import os
import socket
import sys
from typing import Any


def rank() -> int:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return int(distributed.get_rank())
    named = os.environ.get("RANK", "")
    return int(named) if named.isdecimal() else 0


class Channel:
    """Only the first rank has one. The others follow it, since they wait for it in their collectives."""

    def __init__(self, address: str) -> None:
        self._address = address
        self._lines: Any = None

    def report(self, **message: Any) -> Any:
        """Returns the next order. A run that gets none is over."""
        try:
            if not self._lines:
                link = socket.socket(socket.AF_UNIX)
                link.settimeout(None)
                link.connect("\0" + self._address)
                self._lines = link.makefile("rwb")
            self._lines.write(json.dumps({**message, "group": os.getpgrp()}).encode() + b"\n")
            self._lines.flush()
            return json.loads(self._lines.readline())
        except (OSError, ValueError):
            os._exit(0)

"""Takes out of a text whatever tells whose machine it comes from."""

import getpass
import os
import re
import socket
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from stallwise.hosts.local import Host
from stallwise.server.commands.selftest.variables import LONG, PLACEHOLDER, Values

_MARK = "known-as "
_PRINT_NAMES = (
    f"import getpass, os, socket\nfor name in socket.gethostname, lambda: os.path.expanduser('~'), getpass.getuser:\n"
    f"    print({_MARK!r} + name(), flush=True)"
)
_SYSTEM_FOLDERS = r"(?:usr|lib|lib64|bin|dev|proc|sys|etc|opt/(?:rocm|cuda|nvidia)[\w.-]*)(?![^/\s])"
_PATTERNS = [
    (r"\b(?:GPU|MIG)-[0-9a-fA-F][0-9a-fA-F-]{7,}|\b[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}\b", "<id>"),
    (r"(?i)\b(uuid|serial(?:[ _]n\w+)?|unique[ _]id)\b([\s:=\"',]{1,40})[\w-]+", r"\1\2<id>"),
    (r"(?<![\w.])(?:\d{1,3}\.){3}\d{1,3}(?!\w|\.\d)", "<address>"),
    (r"[\w.<>-]+@[\w.<>-]+", "<address>"),
    (r"(?m)^(?:export )?[A-Za-z_]\w*=.*", "<variable>"),
    (r"\b[A-Z][A-Z0-9_]{2,}=(?!=)\S+", "<variable>"),  # but not ncu's ==ERROR==
    # Only the system's own folders are shown. Of any other path the last part stays.
    (rf"(?<![\w>/.])/(?!{_SYSTEM_FOLDERS})(?:[^/\s'\":]+/)+", "<path>/"),
]


def remote_names(host: Host) -> list[str]:
    """The host name, home and user name behind a launcher."""
    return re.findall(rf"{_MARK}(.+)", host.ask([host.python, "-ISc", _PRINT_NAMES]).output)


def _own_names() -> list[str]:
    names = [socket.gethostname(), os.path.expanduser("~")]
    names += [os.environ.get(variable, "") for variable in ("USER", "LOGNAME", "HOSTNAME")]
    with suppress(KeyError, OSError):  # a container's user may have no name
        names.append(getpass.getuser())
    return names


class Scrubber:
    def __init__(self, scratch: Path, launcher: Iterable[str], other_names: Iterable[str]) -> None:
        self._values = Values(os.environ.values())
        names = [*_own_names(), *other_names]
        names += [name.partition(".")[0] for name in names]
        # A launcher's arguments name hosts, containers and accounts.
        parts = [part for word in launcher for part in re.split(r"[=@,:]", word)]
        names += [part for part in parts if re.match(r"[^-].*[A-Za-z]|[A-Za-z]", part)]
        self._names = {
            **dict.fromkeys(self._values.long_texts, PLACEHOLDER),
            **{name: "<name>" for name in names if len(name) > 1},
            str(scratch): "<selftest>",
        }
        longest_first = sorted(self._names, key=len, reverse=True)
        self._any_name = re.compile("|".join(map(self._pattern, longest_first)))

    @staticmethod
    def _pattern(name: str) -> str:
        """A short name counts only as a whole word."""
        text = re.escape(name)
        return text if len(name) >= LONG else rf"(?<![A-Za-z0-9]){text}(?![A-Za-z0-9])"

    def text(self, text: str) -> str:
        text = self._any_name.sub(lambda found: self._placeholder(found[0]), text)
        for pattern, replacement in _PATTERNS:
            text = re.sub(pattern, replacement, text)
        return self._values.without_parts(text)  # last, because a pattern would miss a text with a word gone

    def _placeholder(self, name: str) -> str:
        """A path stays a path, so that the folders below it go too, unless it is the self-test's own."""
        placeholder = self._names[name]
        return f"/{placeholder}" if name.startswith("/") and placeholder != "<selftest>" else placeholder

    def document(self, value: Any) -> Any:
        """The keys are ours, and stay."""
        if isinstance(value, Mapping):
            return {key: item if key == "status" else self.document(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.document(item) for item in value]
        return self.text(value) if isinstance(value, str) else value

"""Markdown in which names, paths and source lines stay text."""

import hashlib
import re
from collections.abc import Iterable, Sequence

from stallwise.schemas.errors import InputError
from stallwise.schemas.units import format_duration

BEGIN, END = b"<!-- stallwise:begin -->", b"<!-- stallwise:end -->"
# A mark on a line of its own, or a fenced block, in which marks are only shown.
_MARK_OR_CODE = re.compile(
    rb"(?m)^(?:\xef\xbb\xbf)?[ \t]*+(?:(?P<mark>%b|%b)(?=[ \t]*\r?$)" % (BEGIN, END)
    + rb"|(?:(?:[-*+]|\d+[.)]) +)?(?P<fence>`{3,}+(?!.*`)|~{3,}+)"
    + rb"(?s:.*?)(?:^[ \t]*+(?P=fence)[`~]*[ \t]*\r?$|(?P<unclosed>\Z)))"
)
_SPECIAL = re.compile(r"[\\`*\[\]<>&~$]|(?<![A-Za-z0-9])_|_(?![A-Za-z0-9])")


def code(text: str) -> str:
    text = " ".join(text.split())
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"


def prose(text: str) -> str:
    """One line in which only `code` keeps a meaning."""
    parts = re.split(r"(?<!`)(`[^`]+`)(?!`)", " ".join(text.split()))
    return "".join(part if index % 2 else _SPECIAL.sub(r"\\\g<0>", part) for index, part in enumerate(parts))


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines)


def duration(microseconds: float | None) -> str:
    """For a cell of a table."""
    return "" if microseconds is None else format_duration(microseconds)


def location(file: str | None, line: int | None) -> str:
    return f" at {code(file if line is None else f'{file}:{line}')}" if file else ""


def bullets(items: Iterable[str]) -> str:
    return "\n".join(f"- {item}" for item in items)


def _sealed(text: bytes) -> bytes:
    return text + b"\n\n<!-- stallwise:section %b -->" % hashlib.sha256(text).hexdigest()[:16].encode()


def with_section(document: bytes, section: str, name: str) -> tuple[bytes, bool]:
    """Puts `section` between the marks, or after the end if there are none. Every other byte stays.

    Also tells whether that replaces anything but an unchanged section, which its last line's digest shows.
    """
    if b"\0" in document:
        raise InputError(f"{name} is not UTF-8 text. Save it as UTF-8, or leave `readme` out.")
    newline = b"\r\n" if b"\r\n" in document else b"\n"
    body = newline + _sealed(section.strip().encode(errors="replace")).replace(b"\n", newline) + newline
    found = list(_MARK_OR_CODE.finditer(document))
    if not (marks := [each for each in found if each["mark"]]):
        if found and found[-1]["unclosed"] is not None:
            raise InputError(f"{name} ends inside a code block, which would take in the report. Close its fence.")
        gap = newline * (1 if document.endswith(b"\n") else 2) if document else b""
        return document + gap + BEGIN + body + END + newline, False
    if [mark["mark"] for mark in marks] != [BEGIN, END]:
        raise InputError(
            f"{name} needs one line {BEGIN.decode()} followed by one line {END.decode()}. Correct its marks."
        )
    start, end = marks[0].end(), marks[1].start()
    old = document[start:end].replace(b"\r\n", b"\n").strip()
    return document[:start] + body + document[end:], old not in (b"", _sealed(old.rpartition(b"\n\n")[0]))

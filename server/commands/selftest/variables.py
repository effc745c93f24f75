"""Finds the values of environment variables in a text: whole, by line and by word, and however they were escaped."""

import glob
import json
import platform
import re
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from urllib.parse import quote

import stallwise
from stallwise.schemas.plain_text import harmless

PLACEHOLDER = "<value>"
LONG = 8  # characters; a text so long does not occur by chance
_VERSION = re.compile(r"\d+(\.\d+){1,2}")
_WORD = re.compile(r"[^\W_]+")
_COLOUR = r"\[[\d;]*m"
_CODE = re.compile(r"\w[^\w.+-]+\w|^([a-zA-Z]\d|\d[a-zA-Z])$")  # too short, word by word, to be told
_SEPARATORS = r"""[\s,;:="'/]+"""
# A line of a program's output may stand by itself, in quotes, or in the tail that an error message gives.
_LINE_START = r"""(^|\\[nr]|\| |: |['"])([ \t]*)"""
_LINE_END = r"""(?=[ \t\r]*($|\\|\||['"]))"""


@cache
def _public_words() -> frozenset[str]:
    """A word in our own source, such as `cuda`, `true` or `gfx942`, tells nothing, and the file needs such words."""
    root = glob.escape(str(Path(stallwise.__file__).parent))
    files = [file for suffix in ("py", "toml", "cu") for file in glob.glob(f"{root}/**/*.{suffix}", recursive=True)]
    texts = [platform.machine(), *(Path(file).read_text("utf-8") for file in files)]
    return frozenset(word for text in texts for word in _WORD.findall(text.lower()))


def _is_common(word: str) -> bool:
    return len(word) < (4 if word.isdigit() else 3) or word.lower() in _public_words()


def _is_long(text: str) -> bool:
    return len(text.strip()) >= LONG and not _VERSION.fullmatch(text)


def _spellings(text: str) -> set[str]:
    data = text.encode(errors="surrogateescape")
    escaped = (json.dumps(text)[1:-1], repr(text)[1:-1], ascii(text)[1:-1], repr(data)[2:-1], quote(data))
    return {text, harmless(text), *escaped}


def _stretches(word: str) -> set[str]:
    return {word[start : start + LONG] for start in range(len(word) - LONG + 1)}


def _any_of(texts: Iterable[str]) -> str:
    return "|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)"


class Values:
    def __init__(self, values: Iterable[str]) -> None:
        self.long_texts: set[str] = set()  # to be replaced wherever they stand
        self._words: set[str] = set()
        short_lines: set[str] = set()
        codes: set[str] = set()
        for value in values:
            unescaped = value.replace(r"\n", "\n")  # as keys are often kept
            lines = [line.strip() for line in unescaped.splitlines() if _WORD.search(line)]
            spellings = {each for text in (value, " ".join(lines), *lines) for each in _spellings(text)}
            self.long_texts |= {each for each in spellings if _is_long(each)}
            self._words |= {word.lower() for each in spellings for word in _WORD.findall(_VERSION.sub(" ", each))}
            short_lines |= {line for line in lines if len(lines) > 1 and len(line) < LONG}
            codes |= {part for part in re.split(_SEPARATORS, unescaped) if _CODE.search(part)}
        self._words = {word for word in self._words if not _is_common(word)}
        self._stretches = {stretch for word in self._words for stretch in _stretches(word)}
        self._short_line = re.compile(f"(?m){_LINE_START}(?:{_any_of(short_lines)}){_LINE_END}")
        codes = {each for each in codes if each.lower() not in _public_words()}
        self._codes = re.compile(rf"(?<![^\W_])(?:{_any_of(codes)})(?![^\W_])")

    def _word(self, found: re.Match[str]) -> str:
        """A stretch of a long word gives away one that was cut, wrapped or joined to another."""
        word = found[0].lower()
        is_theirs = word in self._words or not self._stretches.isdisjoint(_stretches(word))
        return PLACEHOLDER if is_theirs and not _is_common(word) else found[0]

    def without_parts(self, text: str) -> str:
        """Takes out what `long_texts` miss. A short line that is a common word goes only where it stands alone."""
        text = self._short_line.sub(rf"\1\2{PLACEHOLDER}", text)
        text = self._codes.sub(PLACEHOLDER, text)
        return re.sub(f"{_COLOUR}|{_WORD.pattern}", self._word, text)

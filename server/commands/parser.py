"""argparse, with examples in its help, either spelling of a flag, and the nearest flag after a mistake."""

import argparse
import shutil
import sys
import textwrap
from collections.abc import Collection, Sequence
from difflib import get_close_matches
from typing import NoReturn

from stallwise.schemas.plain_text import harmless
from stallwise.server.commands.syntax import dashed

MISTAKE = 2
MAX_HELP_WIDTH = 120
MAX_SUGGESTIONS = 3


def did_you_mean(word: str, known: Collection[str]) -> str:
    """Those that it is a part of, as `timeline` is of `analyze-timeline`; else the one that is spelled most alike."""
    names = {name.lstrip("-"): name for name in known}
    bare = word.lstrip("-").lower()
    near = [name for name in names if f"-{bare}" in f"-{name}"] if bare else []
    near = near[:MAX_SUGGESTIONS] or get_close_matches(bare, names, n=1)
    return f"Did you mean {' or '.join(names[name] for name in near)}?" if near else ""


def is_flag(word: str) -> bool:
    return word.startswith("-")


class _Layout(argparse.RawDescriptionHelpFormatter):
    """An example must stay on one line, to be pasted."""

    def __init__(self, prog: str) -> None:
        super().__init__(prog, max_help_position=36, width=_help_width())

    def _fill_text(self, text: str, width: int, indent: str) -> str:
        return "\n".join(line if line.startswith(" ") else textwrap.fill(line, width) for line in text.splitlines())

    def _split_lines(self, text: str, width: int) -> list[str]:
        return textwrap.wrap(text, width, break_on_hyphens=False)


def _help_width() -> int:
    return min(shutil.get_terminal_size().columns - 2, MAX_HELP_WIDTH)


class Parser(argparse.ArgumentParser):
    def __init__(self, command: str, about: str, examples: Sequence[str], forms: Sequence[str] = ()) -> None:
        """`forms` are the ways to write what follows the command. Without them, the usage lists every flag."""
        super().__init__(
            prog=command,
            usage="\n       ".join(f"{command} {form}" for form in forms) or None,
            description=f"{about}\n\nexamples:" + "".join(f"\n  stallwise {example}" for example in examples),
            formatter_class=_Layout,
            allow_abbrev=False,
        )

    @property
    def flags(self) -> Collection[str]:
        return self._option_string_actions.keys()

    def respelled(self, word: str) -> str:
        """`--top_n=3` as `--top-n=3`. A word that is no flag of ours stays as it is."""
        name, equals, value = word.partition("=")
        return dashed(name) + equals + value if dashed(name) in self.flags else word

    def refuse_unknown_flags(self, words: Sequence[str], advice: str = "") -> None:
        if flag := next((word.partition("=")[0] for word in words if is_flag(word)), None):
            self.error(f"there is no flag {flag}. {did_you_mean(dashed(flag), self.flags) or advice}".strip())

    def parse_words(self, words: Sequence[str]) -> argparse.Namespace:
        options, left = self.parse_known_intermixed_args([self.respelled(word) for word in words])
        self.refuse_unknown_flags(left)
        if left:
            self.error(f"{left[0]!r} is one word too many.")
        return options

    def error(self, message: str) -> NoReturn:
        self.print_usage(sys.stderr)
        self.exit(MISTAKE, f"{self.prog}: {harmless(message)}\nFor more, see `{self.prog} --help`.\n")

"""Our messages name arguments as MCP does. Here they name the flags instead, and users' text stays as it is."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from stallwise.schemas.plain_text import harmless_copy
from stallwise.server.commands.syntax import flag_of

_OUTPUT = r"(?:\b(?:said|says|output|printed|ended):|\n)(?s:.*)"  # what a program printed comes last
_QUOTATION = r"""(?<![\w=])(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""
# In backticks; or bare, with an underscore or a value, and no part of a path or of a longer name.
_NAME = r"`(?P<marked>\w+)`|(?<![^\s(])(?P<bare>\w+_\w+|\w+(?==))(?:=true\b|(?==|[.,;)]*(?:\s|$)))"
_SWITCHED_OFF = "counters=false"  # the one argument that is true by default
_REMEDY = re.compile(r"(?i)(?<!\S)(ask|capture again|check|choose|give|leave|lower|name|pass|raise|say|use) ")


def with_flags(text: str, names: Collection[str]) -> str:
    """For a text that is wholly ours, such as a description or the faults in the arguments."""

    def flag(found: re.Match[str]) -> str:
        name = found["marked"] or found["bare"] or found["faulty"]
        return flag_of(name) if name in names else found[0]

    return re.sub(rf"(?:^|(?<=; ))(?P<faulty>\w+)(?=: )|{_NAME}", flag, text)


def _texts(value: Any) -> list[str]:
    if isinstance(value, Mapping):
        return _texts(list(value.values()))
    if isinstance(value, list):
        return [text for item in value for text in _texts(item)]
    return [value] if isinstance(value, str) else []


def message_with_flags(text: str, names: Collection[str], given: Mapping[str, Any]) -> str:
    """For a text that may quote the user's words, names from a capture and a program's output.

    A kernel may be called `top_n`, so a bare name is ours only in a remedy, or if the user gave that argument.
    Where it is in doubt, the name stays.
    """
    theirs = [each for each in harmless_copy(_texts(given)) if any(name in each for name in names)]
    kept = "|".join([*map(re.escape, sorted(theirs, key=len, reverse=True)), _OUTPUT, _QUOTATION])

    def flag(found: re.Match[str]) -> str:
        if found[0] == _SWITCHED_OFF:
            return flag_of("no_counters")
        name, sentence = found["marked"] or found["bare"], text[: found.start()].rpartition(". ")[2]
        _, colon, clause = sentence.rpartition(": ")  # a colon may start a list of their names
        is_ours = found["marked"] or _REMEDY.search(clause) or (name in given and not colon)
        return flag_of(name) if name in names and is_ours else found[0]

    return re.sub(f"{kept}|{_SWITCHED_OFF}|{_NAME}", flag, text)

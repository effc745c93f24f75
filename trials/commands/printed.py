"""A command's text as words and numbers, less its times and rates."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from stallwise.analysis.intervals import Ints
from stallwise.schemas.units import clip
from stallwise.trials.commands.labels import MAY_NAME_A_TIME, Role, without_units
from stallwise.trials.commands.lines import SLOT, STAMP, Line, depth_after, read_line
from stallwise.trials.commands.scales import Floats

QUOTED_CHARACTERS = 120
LONGEST_BAR = 600  # with the rest of its line
MOST_FORMS = 20_000  # of lines; beyond them it is data, and only what may hold a time is read closely
# Digits in a name or a hash are no number. Nor is an integer too long for a float: as a word it is compared exactly.
_NUMBER = re.compile(
    r"(?=[-+.\dnNiI])([-+]?(?<![\w.])(?:(?>\d+\.\d*|\.\d+|\d{1,15}(?!\d))(?>[eEdD][-+]?\d{1,3})?+"
    r"(?!\d|[A-Za-z]+\d)|(?i:nan|inf(?:inity)?)\b))",
    re.A,
)
_ESCAPE = re.compile(r"\x1b\[[\d;?]*[A-Za-z]|\x08+")
_MONTH = r"(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)"
_DATE = (
    rf"(?:\d{{2,4}}[-/.]\d\d?[-/.]\d{{2,4}}[T _,]+|[IWE]\d{{4}} |\d+ days?, "
    rf"|(?:[A-Z][a-z]{{2}},? )?(?:{_MONTH} +\d\d?|\d\d {_MONTH} \d{{4}}) )"
)
_CLOCK = re.compile(r":\d\d:\d\d")
_STAMP = re.compile(
    rf"(?<![\w.:]){_DATE}?\d+:\d\d:\d\d(?:\.\d+|,\d{{3}}(?![\d.]))?(?![\d:])"
    r"(?: [AP]M)?(?:Z| ?[-+]\d\d:?\d\d\b| (?:UTC|GMT|[A-Z]{1,2}[SD]?T)(?: \d{4})?\b| 20\d\d$)?",
    re.M,
)
# After its timestamp, a logger may name the thread, and a line of the source that any edit moves.
_LOGGERS_PLACE = re.compile(r"(\x01)(?: +\d+(?= \S+:\d+\]))?([^\n\x01]{0,60}?(?:\.py|\.cc|\w:[\w<>]+)):\d+(?=\]| -)")
_IN_PARTS = re.compile(r"(?=\d)(?<![\w.])(?:\d+h ?\d+m(?:in)?(?: ?[\d.]+s)?|\d+m(?:in)? ?[\d.]+s)\b")
# Commas group digits only in a number that stands by itself. In a row of CSV, they separate.
_THOUSANDS = r"[1-9]\d{0,2}(?:,\d{3})+"
_GROUPED = re.compile(
    rf'(?=\d)(?:(?<=[ :="]){_THOUSANDS}(?=(?:\.\d+)?+(?!\d|,[-\d]))|^{_THOUSANDS}(?=[.\d]* [\w ]+/))', re.M
)
_TQDM = re.compile(
    r"^(?:[^\n|]{0,80}?: +| *)(?:(?P<pct>\d+)%\|[^|\n]*\| *\S{1,40}|[\d.]{1,20}\w{1,20})"
    r" \[[\d:]+(?:<[\d:?]+)?, +[\d.?]+\w*/\w+(?P<rest>[^\]\n]*)\]",
    re.M,
)
_BAR = re.compile(
    r"(?:(\d+)/(\d+) +)?(?:\[(?=[ \-]*[=#>.]{3}|[=#]?>)[=#>.\- ]{5,}\]|(?<=\d )━{3,})(?: *([\d.]+) ?%| (\d+)/(\d+))?"
)
_RULE = re.compile(r"([-=_*#─━═])\1{2,}")
_ONLY_A_RULE = re.compile(r"[-=_+|:,;\t─-╿ ]{2,}")
_NUMBER_APART = re.compile(r"(?<![A-Za-z@])\0")
VERDICT = re.compile(
    r"(?i)\b(?:pass(?:ed)?|fail(?:ed)?|ok|(?:in)?correct|(?:mis)?match(?:es)?|success|true|false|verified)\b"
)
_SAYS_NOTHING = re.compile(
    r"(?i)\b(?:done|finished|completed?|start(?:ing|ed)?|running|using|loading|warm(?:ing)?|benchmark\w*|device|gpu)\b"
)


def _spaced(text: str) -> str:
    """How values are set apart, and how long a rule is, are no part of a result."""
    for separator in f",;:=|\"'{STAMP}":
        text = text.replace(separator, " ")
    for bracket in "()[]{}":
        text = text.replace(bracket, f" {bracket} ")
    return _RULE.sub(r"\1\1\1", text)


@dataclass
class Printed:
    source: str
    forms: list[str]  # its lines without their times, with SLOT for each number
    values: Floats
    last_digit: Floats  # of each number: its unit, or 0 for a whole number
    roles: NDArray[np.uint8]
    labels: Ints  # into `label_texts`
    lines: Ints
    label_texts: list[str]
    times: list[str]  # the labels and units of what was left out
    mute: set[int] = field(default_factory=set)  # lines whose words only go with what was left out

    @cached_property
    def words(self) -> str:
        """Wherever the lines break."""
        text = _spaced("\n".join(self.forms))
        return " ".join(text.split()).replace(f" {SLOT}", SLOT).replace(f"{SLOT} ", SLOT)

    @cached_property
    def rows(self) -> dict[int, list[str]]:
        """The words of each line that has any."""
        return dict(self.rows_from(0))

    def rows_from(self, first: int) -> Iterator[tuple[int, list[str]]]:
        lines = _spaced("\n".join(self.forms[first:])).split("\n")
        return ((number, words) for number, line in enumerate(lines, first) if (words := line.split()))

    def taking(self, numbers: Ints, forms: list[str]) -> "Printed":
        arrays = {name: getattr(self, name)[numbers] for name in ("values", "last_digit", "roles", "labels", "lines")}
        return replace(self, forms=forms, **arrays)

    def quote(self, line: int) -> str:
        text = self.source.split("\n", line + 1)[line]
        return f"line {line + 1} ({clip(' '.join(text[: 4 * QUOTED_CHARACTERS].split()), QUOTED_CHARACTERS)!r})"

    def words_tell_a_result(self) -> bool:
        return any(
            VERDICT.search(form)
            or (
                number not in self.mute
                and SLOT not in form
                and re.search(r"[^\s\-=_|+:,{}\[\]]", form)
                and not _SAYS_NOTHING.search(form)
            )
            for number, form in enumerate(self.forms)
        )


def _after_bar(line: str) -> str:
    """A bar is drawn as often as time allows, so only what stands beside a full one counts."""
    if not (bar := _BAR.search(line)):
        return line
    done, total = (bar[1], bar[2]) if bar[1] else (bar[4], bar[5]) if bar[4] else (bar[3], "100")
    if not done:
        return line
    return f"{line[: bar.start()]}{STAMP}{line[bar.end() :]}" if done.partition(".")[0] == total else STAMP


def _without_bars(text: str) -> str:
    if "/s" in text or "s/" in text:
        text = _TQDM.sub(lambda bar: STAMP + (bar["rest"] if bar["pct"] == "100" else ""), text)
    if any(sign in text for sign in ("===", "###", "...", "━")):
        text = "\n".join(
            _after_bar(line) if len(line) < LONGEST_BAR and ("[" in line or "━" in line) else line
            for line in text.split("\n")
        )
    return re.sub(r"(?m)^(\x01.*)(?=\n\1$)", STAMP, text) if STAMP in text else text  # a full bar, drawn twice


def _marked(text: str) -> str:
    text = _without_bars(text)
    text = _LOGGERS_PLACE.sub(r"\1\2", _STAMP.sub(STAMP, text)) if _CLOCK.search(text) else text
    text = _IN_PARTS.sub(STAMP, text) if re.search(r"[hmn] ?\d[\d.]*[ms]", text) else text
    return _GROUPED.sub(lambda number: number[0].replace(",", ""), text) if re.search(r",\d{3}", text) else text


def _keeps_the_heading(form: str) -> bool:
    """A rule, or a table's row that is empty or holds units."""
    return len(form) < LONGEST_BAR and bool(_ONLY_A_RULE.fullmatch(without_units(form) if "," in form else form))


def _read_lines(forms: list[str]) -> tuple[list[Line], list[int], list[int], set[int]]:
    """The kinds of line, the kind and the number of each that has numbers, and the mute ones. Changes `forms`."""
    kinds: list[Line] = []
    known: dict[tuple[str, str, int], int] = {}
    which, numbers, mute = [], [], set()
    heading, heading_at, depth = "", 0, 0
    for number, form in enumerate(forms):
        if SLOT not in form:
            if depth or form.rstrip().endswith(("[", "{")):
                depth = depth_after(form, depth)
                mute.add(number)
            if STAMP in form and not form.startswith((STAMP, f"[{STAMP}")):
                mute.add(number)
            if not _keeps_the_heading(form) and (form or not heading or heading_at != number - 1):
                heading, heading_at = form, number
            continue
        if (kind := known.get(key := (form, heading, depth))) is None:
            kind = known[key] = len(kinds)
            if kind > MOST_FORMS and not depth and not MAY_NAME_A_TIME.search(form + heading):
                kinds.append(Line(form, bytes(count := form.count(SLOT)), ("",) * count, (), 0, False))
            else:
                kinds.append(read_line(form, heading, depth))
        line = kinds[kind]
        forms[number], depth = line.text, line.depth
        which.append(kind)
        numbers.append(number)
        if line.times or depth:
            mute.add(number)
        if not line.is_row:
            heading, heading_at = "" if _NUMBER_APART.search(form) else form, number
        elif line.times and heading_at not in mute:
            mute.add(heading_at)
            forms[heading_at] = without_units(forms[heading_at])
    return kinds, which, numbers, mute


def _figures(numbers: list[str]) -> tuple[Floats, Floats]:
    """The values, and the unit of each one's last digit."""
    joined = " ".join([*numbers, ""]).lower().replace("d", "e")
    characters = np.frombuffer(joined.encode(), np.uint8)
    ends, points, marks = (np.flatnonzero(characters == ord(each)) for each in " .e")
    pointed, raised = np.searchsorted(ends, points), np.searchsorted(ends, marks)
    powers = np.zeros(len(numbers))
    powers[raised] = list(map(int, re.findall(r"e(\S+)", joined)))
    ends[raised] = marks
    powers[pointed] -= ends[pointed] - points - 1
    last_digit = np.zeros(len(numbers))
    for places in (pointed, raised):
        last_digit[places] = 10.0 ** np.clip(powers[places], -300, 300)
    return np.fromiter(map(float, joined.split()), float, len(numbers)), last_digit


def read_text(text: str) -> Printed:
    text = _ESCAPE.sub("", text.replace("\r\n", "\n").replace("\r", "\n")).replace("\N{MINUS SIGN}", "-")
    parts = _NUMBER.split(_marked(text.replace(STAMP, " ").replace("\N{NO-BREAK SPACE}", " ")))
    forms = (skeleton := SLOT.join(parts[::2])).split("\n")
    kinds, which, numbers, mute = _read_lines(forms)
    label_texts = {label: None for kind in kinds for label in set(kind.labels)}
    ids = {label: place for place, label in enumerate(label_texts)}
    sizes = np.array([len(kind.roles) for kind in kinds], np.int64)
    counts, starts = sizes[which], (np.cumsum(sizes) - sizes)[which]
    slots = np.repeat(starts - (np.cumsum(counts) - counts), counts) + np.arange(counts.sum())
    roles = np.frombuffer(b"".join(kind.roles for kind in kinds), np.uint8)[slots]
    labels = np.fromiter(map(ids.__getitem__, chain.from_iterable(kind.labels for kind in kinds)), np.int64)[slots]
    values, last_digit = _figures(parts[1::2])
    roles[((roles == Role.COUNTER) | (roles == Role.ID)) & ((last_digit > 0) | ~np.isfinite(values))] = Role.RESULT
    times = list(dict.fromkeys(name for kind in kinds for name in kind.times))
    times += ["clock times and progress bars"] * (STAMP in skeleton)
    lines = np.repeat(np.array(numbers, np.int64), counts)
    whole = Printed(text, forms, values, last_digit, roles, labels, lines, list(ids), times, mute)
    return whole.taking(np.flatnonzero(roles != Role.TIME), forms)

"""The part that each number plays in its line, under a table's heading, or inside a list of times.

A line comes with SLOT in place of each number, so that all lines of one form are read once.
"""

import re
from functools import lru_cache
from typing import NamedTuple

from stallwise.trials.commands.labels import Label, Role, Unit, label_before, suffix_after, unit_after, without_units

SLOT = "\0"
STAMP = "\1"  # stands for a time that has a shape of its own, such as 0:01:02
LONGEST_HEADING = 4000
_SAME_QUANTITY = re.compile(r":| *(?:±|\+/?-) *")
_BRACKET = re.compile(r"[\[\]{}]")
_WIDE_SPACE = re.compile(r" {2,}")
_SPACE_BETWEEN_CELLS = re.compile(r"(?<!\() +(?![ ()\[]|[nuµμm]?s\b(?<=\0 s)|[nuµμm]s\b(?<=\0 .s))")
_DELIMITERS = (*(re.compile(rf'{each}(?=(?:[^"]*"[^"]*")*[^"]*$)') for each in "\t;,"), re.compile(r"[|│┃]"))
_UNLABELLED = Label("", Role.RESULT)


class Line(NamedTuple):
    text: str  # without its times
    roles: bytes  # one for each number
    labels: tuple[str, ...]
    times: tuple[str, ...]  # what gave them away
    depth: int  # how many brackets of a list of times are open at its end
    is_row: bool  # under the heading


@lru_cache(maxsize=4096)
def depth_after(gap: str, depth: int) -> int:
    """Of brackets, from the one that follows a time's label, as in `"latency": {`."""
    if not (depth or ":" in gap or "=" in gap):
        return 0
    for found in _BRACKET.finditer(gap):
        if depth:
            depth += 1 if found[0] in "[{" else -1
        elif found[0] in "[{" and (key := gap[max(found.start() - 80, 0) : found.start()]).rstrip()[-1:] in (":", "="):
            depth = int((label_before(key) or _UNLABELLED).role == Role.TIME)
    return depth


def _cells(heading: str, row: str) -> tuple[list[str], list[str]] | None:
    for delimiter in _DELIMITERS:
        if len(names := delimiter.split(heading)) > 1:
            cells = delimiter.split(row)
            return (names, cells) if len(cells) == len(names) else None
    heading, row = heading.strip(" #"), row.strip()
    if row == SLOT:
        return [heading], [row]
    if "  " not in heading and row.count(SLOT) < 2:  # as likely a sentence, and a labelled number
        return None
    for delimiter in (_WIDE_SPACE, _SPACE_BETWEEN_CELLS):
        names = delimiter.split(heading)
        for cells in (_WIDE_SPACE.split(row), _SPACE_BETWEEN_CELLS.split(row)):
            indexed = len(cells) == len(names) + 1 and cells[0] == SLOT  # as pandas prints it
            is_sentence = any(
                cell.endswith((":", "=")) or (label_before(cell) or _UNLABELLED).names_a_result for cell in cells
            )
            if len(names) > 1 and (indexed or len(cells) == len(names)) and not is_sentence:
                return ["n"] * indexed + names, cells
    return None


def _columns(heading: str, row: str) -> list[Label] | None:
    """The label of each number's column."""
    if not heading or max(len(heading), len(row)) > LONGEST_HEADING or not (table := _cells(heading, row)):
        return None
    return [
        label_before(f"{name.replace(SLOT, '')}:") or _UNLABELLED
        for name, cell in zip(*table, strict=True)
        for _ in range(cell.count(SLOT))
    ]


def _units(gaps: list[str]) -> list[Unit | None]:
    """In `loss 7.6 ms/batch 5.1`, what looks like one number's unit is the next one's label."""
    units = list(map(unit_after, gaps[1:]))
    for place in range(len(units) - 2, -1, -1):
        if units[place + 1] and gaps[place + 1] != ":" and _SAME_QUANTITY.fullmatch(gaps[place + 1]):
            units[place] = Unit("", False, False)  # 5.1 ± 0.2 ms
        elif (unit := units[place]) and unit.may_label_the_next and not units[place + 1]:
            own = label_before(gaps[place])
            is_key = gaps[place + 1].rstrip().endswith((":", "="))
            is_free = own is not None and (own.names_a_result or unit.reads_as_label)
            if (is_key or is_free) and not (own and own.role == Role.TIME and not unit.reads_as_label):
                units[place] = None
    return units


def _goes_on(before: str, after: str, label: Label | None, last: Label) -> bool:
    """Whether a number belongs to the time before it: `0.31 ( 0.33)`, `mean 5.1 max 6.0`, `Time 0.3 Data 0.1`."""
    if _SAME_QUANTITY.fullmatch(before) or (before.strip() == "(" and after.lstrip().startswith(")")):
        return True
    if not label:
        return False
    return (label.only_statistic and (last.statistic or "(" in before)) or label.text.lower() in ("data", "user", "sys")


def _label(own: Label | None, column: Label | None) -> Label | None:
    """In a table, the words before a number mostly name its row."""
    if not (own and column):
        return own or column
    return column if own.role == Role.RESULT or (column.role == Role.TIME and not own.names_a_result) else own


def _shared(last: Label, before: str) -> Label:
    """The values of a list share its label. But in `epoch 3 0.25`, the second number is no epoch."""
    is_part = last.role != Role.TIME and before.strip() == "/"
    return last if last.role < Role.COUNTER or is_part else _UNLABELLED


def read_line(template: str, heading: str, depth: int) -> Line:
    gaps, columns = template.split(SLOT), _columns(heading, template)
    kept, roles, labels, times = [], bytearray(), [], dict[str, None]()
    last, is_time, announced, counts_steps, before = _UNLABELLED, False, False, False, gaps[0]
    for place, (after, unit) in enumerate(zip(gaps[1:], _units(gaps), strict=True)):
        own, depth = label_before(before), depth_after(before, depth)
        label = _label(own, columns[place] if columns else None)
        by_label = bool(label and label.role == Role.TIME)
        goes_on = is_time and _goes_on(before, after, own, last)
        if label and label.names_a_result:  # an error may be measured in seconds, and a kernel may be called loss
            is_time = bool(unit and ("/" in unit.text or unit.text[:1].strip()))
        else:
            awaited = announced and before.rstrip().endswith((":", "=", " is", " was"))
            is_time = bool(by_label or unit or goes_on or awaited or depth)
        announced = bool(own and own.announces_a_time and not by_label)
        if is_time:
            if name := unit.text.strip() if unit and not by_label else label and label.text:
                times[name] = None
            kept.append(before if own or not (goes_on or depth) else "(" * before.count("("))
            last, before = label or last, after[len(unit.text if unit else suffix_after(after)) :]
        else:
            last = label or _shared(last, before)
            counts_steps |= last.counts_steps
            kept.append(before + SLOT)
            before = after
        roles.append(Role.TIME if is_time else last.role)
        labels.append(last.text)
    if counts_steps:
        roles = roles.replace(bytes([Role.RESULT]), bytes([Role.EVOLVING]))
    text, depth = "".join([*kept, before]), depth_after(before, depth)
    text = without_units(text) if Role.TIME in roles else text
    return Line(text, bytes(roles), tuple(labels), tuple(times), depth, columns is not None)

"""The words that the baseline's runs have in common, and where a candidate's depart from them."""

from collections.abc import Sequence
from itertools import takewhile, zip_longest
from operator import eq
from typing import NamedTuple

import numpy as np

from stallwise.trials.commands.lines import SLOT
from stallwise.trials.commands.printed import VERDICT, Printed

FEW_WORDS, FEW_WORDS_SHARE = 3, 0.25  # if more than both vary, the words are the result


class Wording(NamedTuple):
    """What to overlook in every run."""

    any_order: bool = False  # of the lines, as several processes print them
    varying: frozenset[tuple[int, int]] = frozenset()  # a line among those with words, and a word in it

    def applied(self, printed: Printed) -> Printed:
        return _in_order(printed) if self.any_order else _masked(printed, self.varying) if self.varying else printed


def _in_order(printed: Printed) -> Printed:
    edges = np.searchsorted(printed.lines, np.arange(len(printed.forms) + 1)).tolist()
    values = np.nan_to_num(printed.values).tolist()
    order = sorted(printed.rows, key=lambda line: (printed.rows[line], values[edges[line] : edges[line + 1]]))
    numbers = np.array([each for line in order for each in range(edges[line], edges[line + 1])], np.int64)
    forms = [""] * len(printed.forms)
    for place, line in zip(printed.rows, order, strict=True):
        forms[place] = printed.forms[line]
    return printed.taking(numbers, forms)


def _masked(printed: Printed, varying: frozenset[tuple[int, int]]) -> Printed:
    forms, kept, lines, mute = list(printed.forms), np.ones(len(printed.values), bool), list(printed.rows), set()
    for row, place in sorted(varying):
        if row < len(lines) and place < len(words := printed.rows[line := lines[row]]):
            start = np.searchsorted(printed.lines, line) + "".join(words[:place]).count(SLOT)
            kept[start : start + words[place].count(SLOT)] = False
            if line not in mute:
                forms[line] = " ".join("*" if (row, at) in varying else word for at, word in enumerate(words))
                mute.add(line)
    masked = printed.taking(np.flatnonzero(kept), forms)
    masked.mute = printed.mute | mute
    return masked


def _are_equal(runs: Sequence[Printed]) -> bool:
    return all(run.words == runs[0].words and np.array_equal(run.values, runs[0].values, True) for run in runs)


def common_wording(runs: Sequence[Printed]) -> Wording | None:
    """None if too little is the same in all of them."""
    if _are_equal(runs):
        return Wording()
    sums = [np.sort(run.values) for run in runs]
    if all(np.array_equal(each, sums[0], True) for each in sums) and _are_equal(list(map(_in_order, runs))):
        return Wording(any_order=True)
    if all(run.words == runs[0].words for run in runs):
        return Wording()
    if len({tuple(map(len, run.rows.values())) for run in runs}) > 1:
        return None
    varying = {
        (row, place): words
        for row, lines in enumerate(zip(*(run.rows.values() for run in runs), strict=True))
        if any(line != lines[0] for line in lines)
        for place, words in enumerate(zip(*lines, strict=True))
        if len(set(words)) > 1
    }
    many = len(varying) > max(FEW_WORDS, FEW_WORDS_SHARE * sum(map(len, runs[0].rows.values())))
    is_verdict = any(VERDICT.fullmatch(word) for words in varying.values() for word in words)
    return None if many or is_verdict else Wording(varying=frozenset(varying))


class Departure(NamedTuple):
    numbers: int  # how many come before it
    reason: str


def departure(old: Printed, new: Printed) -> Departure:
    """For two whose words differ."""
    alike = sum(1 for _ in takewhile(bool, map(eq, old.forms, new.forms)))
    numbers = "".join(old.forms[:alike]).count(SLOT)
    for (old_line, old_words), (new_line, new_words) in zip_longest(
        old.rows_from(alike), new.rows_from(alike), fillvalue=(0, None)
    ):
        if new_words is None:
            return Departure(numbers, f"The output ends before the baseline's {old.quote(old_line)}.")
        if old_words is None:
            return Departure(numbers, f"The output has {new.quote(new_line)} beyond the end of the baseline's.")
        if old_words != new_words:
            break
        numbers += "".join(old_words).count(SLOT)
    reason = f"The words differ: {new.quote(new_line)}, where the baseline has {old.quote(old_line)}."
    return Departure(numbers, f"{reason} What is no result belongs on stderr.")

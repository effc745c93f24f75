"""What the words beside a printed number give away: a time or a rate, a counter, a loss, an id."""

import re
from enum import IntEnum
from functools import lru_cache
from typing import NamedTuple


class Role(IntEnum):
    RESULT = 0
    EVOLVING = 1  # a result that training or another iteration carries from line to line
    ERROR = 2  # a result that may be all rounding
    COUNTER = 3  # a step's number, or a size: it must match, but shows no result
    ID = 4  # likewise, unless it varies
    MEMORY = 5
    TIME = 6  # or a rate


_SHORT = r"[nuµμm]s|s"
_LONG = r"(?i:[nuµμm]?secs?|(?:nano|micro|milli)seconds?|seconds|mins|minutes|hrs?|hours)"
_ALSO_A_WORD = r"min|minute|second|hour"
_DURATION = rf"(?:{_LONG}|{_SHORT}|{_ALSO_A_WORD})"
_PHYSICAL = r"(?:[kcm]?m|ft|mi|miles|met(?:er|re)s|rad|deg|k?g|mol|[mM]?[lL]|[kM]?J|K)"
_PER = r"(?: ?/ ?|[ _](?i:per)[ _])"
_RATE = (
    rf"(?:(?:[kKMGTB] )?(?!{_PHYSICAL}{_PER})[A-Za-z]*{_PER}(?i:s|secs?|second|ms|min|minute|h|hr|hour)"
    rf"|{_DURATION}{_PER}[A-Za-z]+|(?i:[kmgtp]flops?|[gt]ops|[fq]ps|[kmg]bps))"
)
_END = r"(?!\w|-[A-Za-z])"
_UNIT = re.compile(
    rf" {{0,2}}(?:(?P<rate>{_RATE})|{_LONG}|{_SHORT}|(?:{_ALSO_A_WORD})(?![ _]*[A-Za-z])"
    rf"|(?:[x\N{{MULTIPLICATION SIGN}}%]|times) (?i:faster|slower|speed-?up|of peak|mfu)){_END}"
)
_ANY_UNIT = re.compile(rf"(?<![A-Za-z])(?:{_RATE}|{_DURATION}){_END}")
_UNIT_AS_LABEL = re.compile(
    rf"(?:(?<![A-Za-z])(?:{_RATE}|{_LONG}|[nµμm]s)|[_(\[]us|(?:tok|tokens|img|samples|it|step|total|gb)_s|[(\[](?:s|min))(?:/(?i:gpu|device|rank))?[)\]]?$"
)
_SUFFIX = re.compile(r"(?:[kKMGhmx%]| %| x)(?!\w)")  # of a number that its label has given away
_WORD = re.compile(r"[A-Z]?[a-zµμ]+\d*|[A-Z]+\d*|/")
_FIELD_END = re.compile(r"[,;|{\t\x01]|  ")
_LINKS = " \t:=\"'([{~*"
MAY_NAME_A_TIME = re.compile(
    rf"(?i)tim|sec|laps|laten|durat|too?k|eta|put|width|speed|fu\b|flop|ops|ps\b"
    rf"|ts\b|/ ?[smh]|per[ _]|[_(\[]\w?s\b|ms\b|\0 *{_DURATION}"
)


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_TIMES = _words(
    "time elapsed runtime walltime wall wallclock duration latency eta took takes timestamp timing timer ttft tpot "
    "throughput bandwidth speedup mfu hfu tflops gflops fps qps tps ips sps wps ups ts"
)
_SEVERAL_TIMES = _words("times timings latencies durations runtimes")
_STATISTICS = _words("avg average mean median min max std stddev stdev best p50 p90 p95 p99")
_QUALIFIERS = _STATISTICS | _words("total taken spent used cost left remaining is was of in s ms us ns sec seconds pct")
_SIMULATED = _words("sim simulated simulation physical virtual arrival stopping survival")
_NOT_A_CLOCK = _words("step steps index idx limit horizon series dim embed embedding loss error")
_STEPS = _words("epoch epochs step steps it iter iters iteration iterations batch batches update timestep")
_COUNTERS = _STEPS | _words("n size run runs rank trial repeat repeats warmup threads gpu device cuda world")
_EVOLVING = _words("loss ppl perplexity nll bpc acc acc1 acc5 accuracy reward")
_ERRORS = _words("err error errors diff difference residual rmse deviation")
_RESULTS = _EVOLVING | _ERRORS | _words("result checksum answer")
_IDS = _words("pid tid id port seed job process thread")
_MEMORY = _words("mem memory vram rss allocated reserved")


class Label(NamedTuple):
    text: str  # as printed
    role: Role
    counts_steps: bool = False
    names_a_result: bool = False
    statistic: bool = False  # it ends in one, such as `mean`
    only_statistic: bool = False
    announces_a_time: bool = False  # as in `Time for 100 steps: 1.5`


def _without_qualifiers(words: list[str]) -> list[str]:
    while len(words) > 1:
        if len(words) > 2 and words[-2] in ("per", "/"):
            words = words[:-2]
        elif words[-1] in _QUALIFIERS:
            words = words[:-1]
        else:
            break
    return words


def _announces(words: list[str]) -> bool:
    return any(one == "time" and other in ("for", "of", "to", "taken", "spent") for one, other in zip(words, words[1:]))  # noqa: B905, RUF007


def _names_a_time(text: str, words: list[str], is_key: bool) -> bool:
    core = _without_qualifiers(words)
    if _SIMULATED.intersection(core[-2:]) or core[-1] in _RESULTS:
        return False
    if core[-1] in _TIMES or _UNIT_AS_LABEL.search(text):
        return True
    if not is_key:
        return False
    prefixed = re.search(r"(?i)\b(?:time|timing|timer|latency)[_/]([a-z]+)\w*$", text)
    return bool(prefixed and prefixed[1].lower() not in _NOT_A_CLOCK) or core[-1] in _SEVERAL_TIMES or _announces(words)


@lru_cache(maxsize=4096)
def label_before(gap: str) -> Label | None:
    """`gap` is the text between a number and the one before it."""
    bare = gap.rstrip(_LINKS)
    text = _FIELD_END.split(bare[-80:])[-1].strip(_LINKS + "-").lstrip(")]}% ")
    if not (words := [word.lower() for word in _WORD.findall(text)]) or words == ["/"]:
        return None
    is_key, last = any(link in gap[len(bare) :] for link in ":="), words[-1]
    if _names_a_time(text, words, is_key):
        role = Role.TIME
    elif _MEMORY.intersection(words[-3:]) and not _RESULTS.intersection(words):
        role = Role.MEMORY
    elif _EVOLVING.intersection(words[-2:]):
        role = Role.EVOLVING
    elif _ERRORS.intersection(words[-3:]):
        role = Role.ERROR
    elif last in _COUNTERS:
        role = Role.COUNTER
    else:
        role = Role.ID if last in _IDS or re.search(r"/[\w.-]*$|\w_$", gap[-80:]) else Role.RESULT
    statistic = last in _STATISTICS
    only_statistic = _STATISTICS.issuperset(words)
    return Label(text, role, last in _STEPS, last in _RESULTS, statistic, only_statistic, _announces(words))


class Unit(NamedTuple):
    text: str
    may_label_the_next: bool  # nothing else stands before the next number
    reads_as_label: bool  # so does `ms/batch` or `min`, but hardly `ms`


@lru_cache(maxsize=4096)
def unit_after(gap: str) -> Unit | None:
    """That of a time or a rate."""
    if not (found := _UNIT.match(gap)):
        return None
    rest = gap[found.end() :]
    is_alone = gap.startswith(" ") and not rest.strip(" :=\"'")
    return Unit(found[0], is_alone, bool(found["rate"] or rest.strip() or found[0].strip() in ("s", "min")))


def suffix_after(gap: str) -> str:
    return found[0] if (found := _SUFFIX.match(gap)) else ""


def without_units(text: str) -> str:
    """A quicker program may print the same time in another unit."""
    return _ANY_UNIT.sub(" ", text)

"""Arithmetic on figures that may not have been collected, and figures and texts in brief."""

from collections.abc import Iterable, Mapping, Sequence
from difflib import get_close_matches
from typing import TypeVar, overload

K = TypeVar("K")
V = TypeVar("V")


def ratio(part: float | None, whole: float | None, scale: float = 1.0) -> float | None:
    return scale * part / whole if part is not None and whole else None


@overload
def percent(part: float | None, whole: float | None) -> float | None: ...
@overload
def percent(part: float, whole: float, of_nothing: float) -> float: ...
def percent(part: float | None, whole: float | None, of_nothing: float | None = None) -> float | None:
    share = ratio(part, whole, 100)
    return of_nothing if share is None else float(share)


def known(figures: Mapping[K, V | None]) -> dict[K, V]:
    return {name: value for name, value in figures.items() if value is not None}


def clip(text: str, limit: int) -> str:
    """At most `limit` characters. The end goes."""
    return text if len(text) <= limit else text[: limit - 3] + "..."


def shorten(text: str, limit: int) -> str:
    """At most `limit` bytes of valid UTF-8. The middle goes: a path ends in its file, and a message in its remedy."""
    data = text.encode(errors="replace")
    if len(data) > limit:
        half = (limit - 3) // 2
        data = data[:half] + b"..." + data[-half:]
    return data.decode(errors="ignore")


def first_few(names: Sequence[str], shown: int, counted: bool = False) -> str:
    """As `a, b and more`, or `a, b and 3 more` if the rest is `counted`."""
    rest = len(names) - shown
    more = f" and {rest} more" if counted else " and more"
    return ", ".join(names[:shown]) + (more if rest > 0 else "")


def nearest_name(typed: str, known: Iterable[str]) -> str:
    """A sentence to append to an error, or nothing where no name is near."""
    return "".join(f" Did you mean {name}?" for name in get_close_matches(typed[:80], list(known), 1))


def format_number(value: float | None, unit: str = "") -> str:
    if value is None:
        return "not collected"
    text = f"{value:,.0f}" if 100 <= value < 1e6 else f"{value:.3g}"
    return text + (unit if unit in ("", "%") else f" {unit}")


def format_shape(sizes: Iterable[int | None]) -> str:
    return "x".join("*" if size is None else str(size) for size in sizes)


def format_duration(microseconds: float) -> str:
    for unit, size in (("s", 1e6), ("ms", 1e3)):
        if microseconds >= size:
            return f"{microseconds / size:.4g} {unit}"
    return f"{microseconds:.4g} us"


def format_speedup(factor: float) -> str:
    return f"{factor:.0f}x" if factor >= 10 else f"{factor:.1f}x"

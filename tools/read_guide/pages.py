"""The skills' pages and their sections, by address or by name."""

import re
from functools import cache
from pathlib import Path

from stallwise import skills
from stallwise.analysis.findings.causes import CAUSES
from stallwise.schemas.errors import InputError
from stallwise.schemas.units import nearest_name

SKILLS = Path(skills.__file__).resolve().parent
SCHEME = "skill://"
_FRONT_MATTER = re.compile(r"\A---\n.*?\n---\n+", re.S)
_FENCE_OR_HEADING = re.compile(r"^```.*?^```|^## ([^\n]+)", re.M | re.S)


def _key(name: str) -> str:
    """`Bank conflict`, `bank-conflict` and `bank_conflict` are one name."""
    return re.sub(r"[\W_]+", "-", name.lower()).strip("-")


@cache
def _pages() -> dict[str, str]:
    return {
        SCHEME + path.relative_to(SKILLS).as_posix(): _FRONT_MATTER.sub("", path.read_text("utf-8"))
        for path in sorted(SKILLS.rglob("*.md"))
    }


def _sections(page: str) -> dict[str, str]:
    headings = [found for found in _FENCE_OR_HEADING.finditer(page) if found[1]]
    starts = [found.start() for found in headings] + [len(page)]
    return {_key(found[1]): page[found.start() : end].rstrip() for found, end in zip(headings, starts[1:], strict=True)}


def _names() -> dict[str, list[str]]:
    """A cause of both kernels and programs has a section for each."""
    names: dict[str, list[str]] = {}
    for cause in CAUSES.values():
        names.setdefault(cause.name, []).append(cause.guide)
    for address in _pages():
        path = Path(address.removeprefix(SCHEME))
        names[path.parent.name if path.name == "SKILL.md" else path.stem] = [address]
    return names


def _unknown(topic: str) -> InputError:
    names = _names()
    nearest = nearest_name(topic, names)
    return InputError(f"There is no guide on {topic[:200]!r}.{nearest} Pass one of: {', '.join(names)}.")


def _page_address(name: str) -> str:
    """Pages link to each other by relative paths, whose ends are enough to tell which is meant."""
    tail = "/" + name.removeprefix(SCHEME).lstrip("./").rstrip("/")
    found = [address for address in _pages() if address.endswith((tail, f"{tail}/SKILL.md", f"{tail}.md"))]
    if len(found) != 1:
        raise _unknown(name)
    return found[0]


def addresses_of(topic: str) -> list[str]:
    if named := next((found for name, found in _names().items() if _key(name) == _key(topic)), None):
        return named
    page, mark, section = topic.partition("#")
    return [_page_address(page) + mark + section]


def read_page(address: str) -> str:
    """The page, or the section that follows a `#`."""
    name, _, section = address.partition("#")
    page = _pages()[_page_address(name)]
    if not section:
        return page
    if text := (sections := _sections(page)).get(_key(section)):
        return text
    choices = f", or name one of: {', '.join(sections)}" if sections else ""
    raise InputError(f"{name} has no section {section[:80]!r}. Leave it out{choices}.")

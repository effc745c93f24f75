"""The line of the user's own code that each instruction comes from."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import pairwise

from stallwise.analysis.caching import once_each
from stallwise.analysis.code.cfg import flow, targets
from stallwise.analysis.ownership import Owner, file_owner
from stallwise.schemas.isa import Op
from stallwise.schemas.profile import Disassembly, Frame

_PYTHON_FUNCTION = re.compile(r"def (\w+)")
_PYTHON_CALL = re.compile(r"(\w+)\(")


@dataclass(frozen=True, slots=True)
class Site:
    frame: Frame
    inlined_from: tuple[Frame, ...]  # the other frames of the chain, innermost first
    inferred: bool


@once_each
def sites(code: Disassembly) -> list[Site | None]:
    """By row; None without line information. A kernel that is all library code keeps the library's lines."""
    chains: list[tuple[Frame, ...]] = list(code.instructions["frames"])
    distinct = set(chains)
    nearest = min((_distance(frame.file) for chain in distinct for frame in chain), default=Owner.USER)
    by_chain = {chain: _site_in(chain, nearest) for chain in distinct}
    found = [by_chain[chain] for chain in chains]
    if code.complete and any(found):
        subroutines = _math_subroutines(code, chains, found)
        _infer_call_sites(code.ops, chains, found)
        _move_to_named_calls(code.sources, found)
        for rows, calls in subroutines:
            _give_to_caller(code, rows, calls, found)
    return [
        site or (Site(chain[0], chain[1:], False) if chain else None) for site, chain in zip(found, chains, strict=True)
    ]


def source_files(code: Disassembly) -> set[str]:
    return {site.frame.file for site in set(sites(code)) if site}


def _distance(file: str) -> Owner:
    """A generated file holds its kernel's own lines, and a framework's can hold a whole kernel as a library's can."""
    owner = file_owner(file)
    return {Owner.GENERATED: Owner.USER, Owner.FRAMEWORK: Owner.LIBRARY}.get(owner, owner)


def _site_in(chain: tuple[Frame, ...], distance: Owner) -> Site | None:
    places = [place for place, frame in enumerate(chain) if _distance(frame.file) == distance]
    if not places:
        return None
    place = next((each for each in places if chain[each].line), places[0])
    return Site(chain[place], chain[:place] + chain[place + 1 :], False)


def _infer_call_sites(ops: list[Op], chains: list[tuple[Frame, ...]], found: list[Site | None]) -> None:
    """Library code belongs to the line that uses its result, else to the one that feeds it, else to its neighbour."""
    lost = [row for row, chain in enumerate(chains) if chain and not found[row]]
    if not lost:
        return
    sources, users = _data_flow(ops)

    def adopt(row: int, candidates: list[int]) -> None:
        known = (site for each in candidates if (site := found[each]) and site.frame.line)
        if not found[row] and (site := next(known, None)):
            found[row] = Site(site.frame, chains[row], True)

    for row in reversed(lost):
        adopt(row, users[row])
    for row in lost:
        adopt(row, sorted(sources[row], reverse=True))
        adopt(row, [row - 1] if row else [])
    for row in reversed(lost):
        adopt(row, [row + 1] if row + 1 < len(ops) else [])


def _move_to_named_calls(sources: Mapping[str, str], found: list[Site | None]) -> None:
    """Triton leaves out inline chains. Where the capture holds the source, a guess moves to a line with the call."""
    distinct = {site for site in found if site and site.frame.line}
    lines = {file: text.splitlines() for file, text in sources.items() if file.endswith(".py")}
    moved: dict[Site | None, Site] = {}
    for site in distinct:
        file, guess = site.frame.file, site.frame.line or 0
        if not site.inferred or file not in lines:
            continue
        names = _function_names(lines, site.inlined_from[-1])
        kernel = [each.frame.line or 0 for each in distinct if each.frame.file == file]
        calls = [
            number
            for number, text in enumerate(lines[file][: max(kernel)], 1)
            if number >= min(kernel) and names.intersection(_PYTHON_CALL.findall(text.partition("#")[0]))
        ]
        if calls:  # a result is made at or before the line that uses it
            line = max((number for number in calls if number <= guess), default=calls[0])
            moved[site] = replace(site, frame=Frame(file, line))
    found[:] = [moved.get(site, site) for site in found]


def _function_names(lines: Mapping[str, list[str]], frame: Frame) -> set[str]:
    """What a caller may call the function around a line: a helper such as `_sum_combine` serves `sum`."""
    for text in reversed(lines.get(frame.file, [])[: frame.line or 0]):
        if match := _PYTHON_FUNCTION.match(text):
            return {match[1], *match[1].split("_")}
    return set()


def _data_flow(ops: list[Op]) -> tuple[list[set[int]], list[list[int]]]:
    """In address order: the rows whose results each row reads, and the rows that read its own."""
    writer: dict[str, int] = {}
    sources: list[set[int]] = []
    users: list[list[int]] = [[] for _ in ops]
    for row, op in enumerate(ops):
        sources.append({writer[register] for register in op.reads if register in writer})
        for source in sources[row]:
            users[source].append(row)
        writer.update(dict.fromkeys(op.writes, row))
    return sources, users


def _math_subroutines(
    code: Disassembly, chains: list[tuple[Frame, ...]], found: list[Site | None]
) -> list[tuple[range, list[int]]]:
    """Subroutines with no lines of their own, and the rows that call each, those that the kernel calls first.

    The compiler puts them after the kernel, where they inherit its last line.
    """
    callers: defaultdict[int, list[int]] = defaultdict(list)
    for row, target in targets(code).items():
        if code.ops[row].kind == "call":
            callers[target].append(row)
    subroutines = []
    for start, stop in pairwise([*sorted(callers), len(chains)]):
        rows = range(start, stop)
        returns = any(code.ops[row].kind == "return" for row in rows)
        if start and returns and all(not found[row] or chains[row] == chains[start - 1] for row in rows):
            subroutines.append((rows, callers[start]))
    return sorted(subroutines, key=lambda subroutine: min(subroutine[1]))


def _give_to_caller(code: Disassembly, rows: range, calls: list[int], found: list[Site | None]) -> None:
    """With callers on several lines, the one that called most often is a guess."""
    callers = {call: site for call in calls if (site := found[call])}
    if not callers:
        return
    runs_of = flow(code).runs_of
    busiest = callers[max(callers, key=runs_of)]
    lines = {site.frame for call, site in callers.items() if runs_of(call)}
    found[rows.start : rows.stop] = [
        Site(busiest.frame, busiest.inlined_from, busiest.inferred or len(lines) > 1)
    ] * len(rows)

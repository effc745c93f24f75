"""What is said of a folder with a timeline for each rank."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from stallwise.schemas.units import first_few

MAX_NAMES_SHOWN = 6
MAX_RANKS_NOTES = 4
APART_IN_TIME = (
    "The traces do not share a stretch of time: their clocks differ, or they are of separate runs. "
    "Do not compare when things happen across them."
)


def _first_few(names: Sequence[str]) -> str:
    return first_few(names, MAX_NAMES_SHOWN, counted=True)


def listed(paths: Iterable[Path], folder: Path) -> str:
    return _first_few([str(path.relative_to(folder)) for path in paths])


def joined_runs_note(count: int) -> str:
    return (
        f"The file joins several runs or recordings, {count} in all. Each was read as a process of its own, and totals "
        "add them up."
    )


def share_time(spans: Sequence[tuple[int, int]]) -> bool:
    return bool(spans) and max(start for start, _ in spans) < min(end for _, end in spans)


def notes_of_ranks(notes: Sequence[tuple[int | None, Sequence[str]]]) -> list[str]:
    """Each note once, with its ranks unless all have it. Counts differ by rank, so a large job's are cut."""
    ranks: defaultdict[str, list[int | None]] = defaultdict(list)
    for rank, own in notes:
        for note in own:
            ranks[note].append(rank)
    common = [note for note, own in ranks.items() if len(own) == len(notes)]
    others = [
        note if None in own else f"Rank {_first_few(list(map(str, own)))}: {note}"
        for note, own in ranks.items()
        if len(own) < len(notes)
    ]
    if (more := len(others) - MAX_RANKS_NOTES) > 0:
        others[MAX_RANKS_NOTES:] = [f"{more} more warnings concern single ranks. Pass a rank's file to see its own."]
    return common + others

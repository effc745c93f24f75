"""Stored profiles and their logs as text, so that an agent can find its earlier work."""

import os
import shlex
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path

from stallwise.profiles.listing import Contents, listing_of
from stallwise.profiles.store import Manifest, Store
from stallwise.schemas.errors import InputError
from stallwise.schemas.plain_text import harmless, harmless_copy
from stallwise.schemas.reply import Next, Row, omit_if_empty
from stallwise.schemas.units import shorten
from stallwise.tools.common.budget import REPLY_BUDGET

INDEX = "stallwise://profiles"
RECENT_PROFILES = 20
MAX_TEXT_CHARACTERS = 200
MAX_NOTE_CHARACTERS = 600
MAX_NOTES = 8
MAX_LOGS = 4
LOG_BYTES = 16_000  # of all the logs of one profile


class Entry(Row):
    """Names the program, but not its arguments or launcher, which may hold secrets and host names."""

    profile_id: str
    created: datetime
    holds: Contents
    path: str | None = omit_if_empty()
    program: str | None = omit_if_empty()
    cwd: str | None = omit_if_empty()
    kernel: str | None = omit_if_empty()
    duration_us: float | None = omit_if_empty()
    failed: bool | None = omit_if_empty()


class Index(Row):
    total: int
    profiles: list[Entry]  # the newest first


class Details(Entry):
    settings: dict[str, str]
    notes: list[str]
    next: list[Next]


def _program(manifest: Manifest) -> str | None:
    command = manifest.arguments.get("command") or [manifest.arguments.get("function", "")]
    words = shlex.split(command) if isinstance(command, str) else command
    names = (str(word) for word in words) if isinstance(words, list) else ()
    return next((os.path.basename(name) for name in names if "=" not in name), None)  # past any NAME=VALUE


def _entry(profile_id: str, manifest: Manifest) -> Entry:
    listing, target, cwd = listing_of(manifest), manifest.target, manifest.arguments.get("cwd")
    entry = Entry(
        profile_id=profile_id,
        created=manifest.created.replace(microsecond=0),
        holds=listing.holds,
        path=manifest.path and shorten(manifest.path, MAX_TEXT_CHARACTERS),
        program=shorten(name, MAX_TEXT_CHARACTERS) if (name := _program(manifest)) else None,
        cwd=shorten(str(cwd), MAX_TEXT_CHARACTERS) if cwd else None,
        kernel=listing.kernel,
        duration_us=target.duration_us if target else None,
        failed=True if manifest.failure else None,
    )
    return harmless_copy(entry)


def recent(store: Store, ids: list[str]) -> list[Entry]:
    entries = []
    for profile_id in ids[:RECENT_PROFILES]:
        with suppress(InputError, ValueError):  # damaged, or pruned meanwhile
            entries.append(_entry(profile_id, store.manifest(profile_id)))
    return entries


@contextmanager
def _pointing_to_the_index() -> Iterator[None]:
    """The store's own remedy is a command, which a model with only tools cannot run."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{error} Read {INDEX} for the newest.") from None


def read_index(store: Store) -> str:
    ids = store.ids()
    index = Index(total=len(ids), profiles=recent(store, ids))
    while len(index.model_dump_json()) > REPLY_BUDGET:
        index.profiles.pop()
    return index.model_dump_json()


def read_profile(store: Store, id: str) -> str:
    with _pointing_to_the_index():
        manifest = store.manifest(id)
    entry, steps = _entry(id, manifest), []
    if entry.holds != "log":
        steps.append(Next(why="What it shows", tool="profile_application", arguments={"profile": id}))
    if entry.holds != "file":
        steps.append(Next.reading("What the profiler and the program printed", f"{INDEX}/{id}/log"))
    notes = [shorten(note, MAX_NOTE_CHARACTERS) for note in (manifest.failure, *manifest.notes) if note]
    details = {**dict(entry), "settings": manifest.settings, "notes": notes[:MAX_NOTES], "next": steps}
    return harmless_copy(Details.model_validate(details)).model_dump_json()


def _both_ends(log: Path, limit: int) -> str:
    """A first cause stands near the start, and the program's final output at the end."""
    with log.open("rb") as file:
        if (excess := log.stat().st_size - limit) <= 0:
            return file.read().decode(errors="replace")
        head = file.read(limit // 2)
        file.seek(excess, os.SEEK_CUR)
        return (head + f"\n[{excess} bytes left out]\n".encode() + file.read(limit // 2)).decode(errors="replace")


def read_log(store: Store, id: str) -> str:
    with _pointing_to_the_index():
        folder = store.folder(id)
    logs = sorted(folder.rglob("*.log"), key=lambda log: (log.stat().st_mtime_ns, log))
    if not logs:
        return f"Profile {id} has no log: only a capture that stallwise ran has one."
    shown = logs[-MAX_LOGS:]  # a failure is in the last
    parts = [f"== {log.relative_to(folder)} ==\n{_both_ends(log, LOG_BYTES // len(shown))}" for log in shown]
    if earlier := len(logs) - len(shown):
        parts.insert(0, f"[{earlier} earlier logs are in {folder}]")
    return harmless("\n".join(parts))

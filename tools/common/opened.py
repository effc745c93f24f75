"""An open profile, and how a reply about it is finished."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from pydantic import JsonValue

from stallwise.analysis.launches.ranks import only_ranks
from stallwise.analysis.launches.selection import Subject, select
from stallwise.analysis.launches.validation import caveats_of
from stallwise.analysis.launches.window import in_window
from stallwise.schemas.counters import Counts
from stallwise.schemas.profile import Profile
from stallwise.schemas.reply import Counted, Next, Page, Reply
from stallwise.schemas.units import shorten
from stallwise.schemas.window import Window
from stallwise.tools.common.arguments import Rows
from stallwise.tools.common.budget import least_size, within_budget

MAX_WARNINGS = 8
MAX_WARNING_BYTES = 420

R = TypeVar("R", bound=Reply)


def about_counts(counts: Counts | None) -> str:
    """To follow a summary."""
    return " Counts are derived from the binary, not measured." if counts == "derived" else ""


def _fair_share(sources: Sequence[list[str]]) -> list[str]:
    """The sources take turns, and warnings that differ only in numbers, as those of ranks do, come last."""
    turns: dict[str, tuple[int, int]] = {}
    alike: Counter[str] = Counter()
    for source in sources:
        for turn, text in enumerate(text for text in source if text not in turns):
            turns[text] = alike[shape := re.sub(r"\d+", "", text)], turn
            alike[shape] += 1
    kept = sorted(turns, key=turns.__getitem__)[:MAX_WARNINGS]
    return [text for text in turns if text in kept]


def _add_paging(reply: Reply, again: Next, top_n: int | None) -> None:
    page: Page | None = getattr(reply, "page", None)
    if not page or (reached := page.offset + page.shown) >= page.total:
        return
    paging: dict[str, JsonValue] = {"offset": reached, **({"top_n": top_n} if top_n else {})}
    why = f"{again.why} ({page.total - reached} are left)"
    step = again.model_copy(update={"why": why, "arguments": {**(again.arguments or {}), **paging}})
    reply.next = [*reply.next, step]
    if top_n and page.shown < top_n:
        reply.warnings.append(f"Only {page.shown} of the rows asked for fit in one reply; `next` holds the rest.")


@dataclass
class Opened:
    profile: Profile
    profile_id: str
    source_root: Path  # source files that the capture lacks are looked for under this folder
    rerun: dict[str, JsonValue] | None = None  # the arguments that ran the program, if we ran it
    default_filter: str | None = None  # the kernel that was collected in depth
    asked_kernel: str | None = None  # the one that the caller picked, if any
    run_summary: str | None = None  # how the program was run, if this call ran it
    ranks: list[int] | None = None  # those that `profile` was narrowed to
    window: Window = field(default_factory=Window)  # likewise
    recorded_window: Window = field(default_factory=Window)  # what a capture of ours was narrowed to from the start
    replaced: bool = False  # the id was given to a file that has changed since
    counts: Counts | None = None  # of the kernel that was selected
    notes: list[str] = field(default_factory=list)

    def narrow_to(self, ranks: list[int]) -> None:
        self.profile, self.ranks = only_ranks(self.profile, ranks), ranks
        self.rerun = self.rerun and {**self.rerun, "ranks": list(ranks)}
        self._forget_absent_kernel()

    def narrow_to_window(self, window: Window) -> None:
        self.profile, self.window = in_window(self.profile, window), window
        self.rerun = self.rerun and {**self.rerun, **window.model_dump(exclude_defaults=True)}
        self._forget_absent_kernel()

    def _forget_absent_kernel(self) -> None:
        if self.default_filter not in set(self.profile.launches["kernel"]):
            self.default_filter = None

    def select(self, kernel_filter: str | None = None, launch: int | None = None) -> Subject:
        """Picks the launch to answer about. Its caveats go into the reply's warnings."""
        subject = select(self.profile, kernel_filter or (self.default_filter if launch is None else None), launch)
        self.notes += subject.notes
        self.counts = subject.counts
        self.asked_kernel = subject.name if kernel_filter or launch is not None else None
        return subject

    def call(self, tool: str, why: str, **arguments: JsonValue) -> Next:
        """A further question about this profile."""
        given = {name: value for name, value in arguments.items() if value is not None}
        given |= {"ranks": list(self.ranks)} if self.ranks and "ranks" not in given else {}
        given |= self.window.model_dump(exclude_defaults=True)
        return Next(why=why, tool=tool, arguments={"profile": self.profile_id, **given})

    def recapture(self, subject: Subject, tool: str = "profile_application") -> Next:
        """The call that would collect what this profile lacks about a kernel."""
        why = "Collect this kernel in depth" + ("" if self.rerun else "; add `command`, the program that launches it")
        rerun = dict(self.rerun or {})
        if subject.counts == "derived" or tool == "pc_sampling":  # what it lacks takes counters
            rerun.pop("counters", None)
        return Next(
            why=why,
            tool=tool,
            arguments={**rerun, "kernel_filter": subject.name},
            needs=None if self.rerun else ["command"],
        )

    def trial(self, switches: Sequence[str]) -> list[Next]:
        """The call that measures what these gain. There is none for a function, or for a server under load."""
        rerun = self.rerun or {}
        if not switches or rerun.keys() & {"function", "load"}:
            return []
        call = {name: value for name, value in rerun.items() if name in ("command", "cwd", "gpu", "launcher")}
        call["switches"] = [*dict.fromkeys(switches)]
        why = "Measure the real gain, with no edit" + ("" if rerun else "; add `command`, the program")
        return [Next(why=why, tool="try_fixes", arguments=call, needs=None if rerun else ["command"])]

    def comparison(self) -> Next:
        """The call that tells what an edit changed."""
        why = "Make one change and benchmark it; then profile again and pass that profile_id as `after`"
        kernel = {"kernel_filter": self.asked_kernel} if self.asked_kernel else {}
        return Next(why=why, tool="compare_profiles", arguments={"before": self.profile_id, **kernel}, needs=["after"])

    def _stamped(self, reply: R) -> R:
        reply.profile_id = self.profile_id
        if isinstance(reply, Counted):
            reply.counts = reply.counts or self.counts
            reply.summary += about_counts(reply.counts)
        if self.run_summary:
            reply.summary = f"{reply.summary} {self.run_summary}"
        sources = self.profile.notes, caveats_of(self.profile), self.notes, reply.warnings
        warnings = list(dict.fromkeys(text for source in sources for text in source))
        reply.warnings = [shorten(text, MAX_WARNING_BYTES) for text in _fair_share(sources)]
        if len(warnings) > MAX_WARNINGS:
            reply.warnings.append(f"{len(warnings) - MAX_WARNINGS} more warnings were left out.")
        return reply

    def stamp(self, reply: R) -> R:
        """Adds the profile's id, how it was captured, and its caveats, and keeps the reply within its size."""
        return within_budget(self._stamped(reply))

    def fit(self, build: Callable[[int], R], wanted: Rows, default: int, again: Next | None = None) -> R:
        """Stamps a reply with as many rows as fit, up to `top_n` or `default`. `again` is the call that gives more."""
        rows, budget = wanted.top_n or default, wanted.reply_budget
        while True:
            reply = self._stamped(build(rows))
            if again:
                _add_paging(reply, again, wanted.top_n)
            if budget is None:
                return reply
            if (size := least_size(reply, budget)) <= budget or rows == 1:
                return within_budget(reply, budget)
            rows = max(1, min(rows - 1, round(rows * budget / size)))

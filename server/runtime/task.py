"""A checked call, as it is handed to a worker."""

import os
from dataclasses import dataclass, field

from stallwise.profiles.store import Store
from stallwise.schemas.reply import Reply
from stallwise.tools.catalog import TOOLS
from stallwise.tools.common.arguments import Arguments


def _working_folder() -> str:
    try:
        return os.getcwd()
    except FileNotFoundError:  # it was deleted under a server that runs for days
        return os.sep


@dataclass
class Task:
    tool: str
    arguments: Arguments
    store: Store
    served: tuple[str, ...] = tuple(TOOLS)  # the tools that `next` may name
    environ: dict[str, str] = field(default_factory=lambda: dict(os.environ), repr=False)
    cwd: str = field(default_factory=_working_folder)
    so_far: Reply | None = None  # from a tool whose results come one by one

    @property
    def subject(self) -> str:
        return " or ".join(name[-300:] for name in self.arguments.profiles) or "the capture"

    @property
    def affinity(self) -> tuple[object, ...] | None:
        """Calls that agree in this can use the same warm interpreter, so they go to the worker that holds it."""
        given = dict(self.arguments)
        return (self.tool, given["python"]) if "python" in given and self.arguments.starts_program else None

    @property
    def kept_profile(self) -> str | None:
        """What a capture had recorded when its worker was stopped."""
        profile_id = self.store.capture_id
        return profile_id if profile_id and self.store.holds(profile_id) else None

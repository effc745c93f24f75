"""One run of the self-test: calls of the public tools on a store of its own, and a record of all that happened."""

import sys
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from stallwise.hosts.local import Host
from stallwise.profiles.store import Store
from stallwise.schemas.capture import Detection
from stallwise.schemas.errors import StallwiseError
from stallwise.schemas.profile import Profile
from stallwise.schemas.vendors import Vendor
from stallwise.server.api import shared_pool
from stallwise.server.commands.selftest import program
from stallwise.server.commands.selftest.results import Check, Status
from stallwise.server.runtime.calls import Policy, prepare
from stallwise.tools.catalog import TOOLS
from stallwise.tools.common.arguments import RunArguments
from stallwise.tools.common.workspace import Workspace


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


@dataclass
class Session:
    store: Store
    run: RunArguments
    report: Callable[[Check], None]
    progress: Callable[[str], None]
    detection: Detection = field(default_factory=Detection)
    versions: dict[str, str] = field(default_factory=dict)
    checks: list[Check] = field(default_factory=list)
    seconds: dict[str, float] = field(default_factory=dict)
    calls: list[dict[str, Any]] = field(default_factory=list)  # each with its reply or its error
    remote_names: list[str] = field(default_factory=list)  # the host, user and home behind a launcher
    _exit_code: int | None = None  # once a signal has stopped it
    _path: str = ""
    _warnings: list[str] = field(default_factory=list)  # of the path's replies

    @property
    def folder(self) -> Path:
        """Where the program is built."""
        return self.store.subfolder("program")

    def call(self, tool: str, **arguments: Any) -> Any:
        record: dict[str, Any] = {"path": self._path, "tool": tool}
        self.calls.append(record)
        try:
            task = prepare(TOOLS[tool], arguments, Policy(), self.store)
            reply = shared_pool().run(task, lambda stage: self.progress(f"Checking {self._path}: {stage}"))
        except StallwiseError as error:
            record["error"] = str(error)
            raise
        record["reply"] = reply.model_dump(mode="json", exclude={"next"}, exclude_none=True)
        self._warnings += reply.warnings
        return reply

    def call_on_gpu(self, tool: str, **arguments: Any) -> Any:
        return self.call(tool, **arguments, **self.run.model_dump(exclude={"cwd"}), cwd=self.folder)

    def capture(self, tool: str, **arguments: Any) -> Any:
        return self.call_on_gpu(tool, command=program.command(self.folder), **arguments)

    def open_profile(self, profile_id: str) -> Profile:
        return Workspace(self.store).open_profile(profile_id).profile

    def on_gpu(self) -> AbstractContextManager[tuple[Vendor, Host]]:
        return Workspace(self.store).on_gpu(self.run.model_copy(update={"cwd": str(self.folder)}))

    def stop(self, signal_number: int, _frame: object) -> None:
        self._exit_code = 128 + signal_number
        sys.exit(self._exit_code)

    @contextmanager
    def path(self, name: str) -> Iterator[None]:
        """Whatever goes wrong inside costs only this path."""
        self._path, self._warnings, started = name, [], time.monotonic()
        self.progress(f"Checking {name}")
        try:
            yield
        except StallwiseError as error:
            self.add("failed", reason=str(error))
        except Exception as error:
            if self._exit_code:  # pydantic wraps whatever is raised while it builds a model
                sys.exit(self._exit_code)
            self.calls.append({"path": name, "error": traceback.format_exc()})
            self.add("failed", reason=f"Something unexpected ({type(error).__name__}: {error}). Report it as a bug.")
        finally:
            self.seconds[name] = time.monotonic() - started

    def add(self, status: Status, what: str | None = None, **texts: str | None) -> None:
        self.checks.append(Check(path=self._path, what=what, status=status, **texts))
        self.report(self.checks[-1])

    def skip(self, paths: Mapping[str, str]) -> None:
        """Takes the reason for each."""
        for self._path, reason in paths.items():
            self.add("skipped", reason=reason)

    def not_collected(self, what: str | None = None, warnings: list[str] | None = None) -> None:
        """A tool that answers without a part says why in its warnings."""
        why = " ".join(dict.fromkeys(warnings or self._warnings)) or "No warning says why. Report it as a bug."
        self.add("failed", what, reason=f"It was not collected. {why}")

    def judge(self, what: str, expected: str, got: str | None, right: bool) -> None:
        if got is None:
            self.not_collected(what)
        else:
            self.add("works" if right else "wrong", what, expected=expected, got=got)

    def expect(self, what: str, expected: object, got: object) -> None:
        self.judge(what, str(expected), None if got is None else str(got), got == expected)

    def expect_between(self, what: str, low: float, high: float, got: float | None) -> None:
        shown = None if got is None else _number(got)
        self.judge(what, f"{_number(low)} to {_number(high)}", shown, got is not None and low <= got <= high)

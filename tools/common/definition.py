"""What a tool declares about itself."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import Any, Generic, TypeVar

from stallwise.schemas.reply import Reply
from stallwise.tools.common.arguments import Arguments

A = TypeVar("A", bound=Arguments)
R = TypeVar("R", bound=Reply)


@dataclass(frozen=True)
class Annotations:
    """MCP's hints, by which a client decides whether to ask its user before a call."""

    read_only: bool
    destructive: bool
    idempotent: bool
    open_world: bool


READS_ONLY = Annotations(read_only=True, destructive=False, idempotent=True, open_world=False)
RUNS_PROGRAM = Annotations(read_only=False, destructive=True, idempotent=False, open_world=True)
PROBES_MACHINE = Annotations(read_only=False, destructive=False, idempotent=False, open_world=True)
CONTROLS_JOBS = Annotations(read_only=False, destructive=False, idempotent=True, open_world=False)


@dataclass(frozen=True)
class Gate(Generic[R]):
    """A flag that makes the tool's command fail on some replies, for use in CI."""

    flag: str
    condition: str  # for the help
    fails: Callable[[R], bool]


@dataclass(frozen=True)
class Tool(Generic[A, R]):
    name: str
    title: str
    description: str
    arguments: type[A]
    reply: type[R]
    annotations: Annotations
    read_only_annotations: Annotations = READS_ONLY  # under `serve --read-only`
    writes_files: bool = False
    needs_worker: bool = True  # if not, the front end answers at once, with `answer(arguments, store)`
    gate: Gate[R] | None = None

    @property
    def answer(self) -> Callable[..., R]:
        """`answer(arguments, workspace)` of the tool's `handler`, which is imported late: most load pandas."""
        answer: Callable[..., R] = import_module(f"stallwise.tools.{self.name}.handler").answer
        return answer


AnyTool = Tool[Any, Any]

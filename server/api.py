"""The Python API: each tool as a function that blocks until its reply is ready."""

import inspect
import os
from collections.abc import Callable, Mapping
from functools import cache
from typing import TYPE_CHECKING, Any

from stallwise.profiles.cache import ProfileCache
from stallwise.profiles.store import Store
from stallwise.schemas.reply import Reply
from stallwise.server.runtime.calls import Policy, prepare
from stallwise.server.runtime.job_records import recall
from stallwise.server.runtime.pool import Pool
from stallwise.tools.catalog import TOOLS
from stallwise.tools.wait_for_job import WaitArguments

if TYPE_CHECKING:
    from stallwise.schemas.profile import Profile


_PROFILES = ProfileCache()


class Interrupted(KeyboardInterrupt):
    """Of a call that had results already."""

    def __init__(self, reply: Reply) -> None:
        super().__init__(reply.summary)
        self.reply = reply


@cache
def shared_pool() -> Pool:
    """The workers behind this process's calls."""
    return Pool()


def call(name: str, arguments: Mapping[str, Any], progress: Callable[[str], None] = lambda message: None) -> Reply:
    task = prepare(TOOLS[name], arguments, Policy.from_environment(), Store.from_environment())
    if isinstance(task.arguments, WaitArguments):
        return recall(task.store, task.arguments.job_id, task.arguments.cancel)
    if not TOOLS[name].needs_worker:
        reply: Reply = TOOLS[name].answer(task.arguments, task.store)
        return reply
    if task.arguments.starts_program:
        task.store.clean_up()
    try:
        return shared_pool().run(task, progress)
    except KeyboardInterrupt:
        if not task.so_far:
            raise
        raise Interrupted(task.so_far.model_copy(update={"status": "cancelled"})) from None


def function_for(name: str) -> Callable[..., Any]:
    tool = TOOLS[name]

    def function(**arguments: Any) -> Reply:
        return call(name, arguments)

    parameters = [
        inspect.Parameter(
            argument,
            inspect.Parameter.KEYWORD_ONLY,
            default=inspect.Parameter.empty if field.is_required() else field.default,
            annotation=field.annotation,
        )
        for argument, field in tool.arguments.model_fields.items()
    ]
    function.__name__ = function.__qualname__ = name
    function.__doc__ = tool.description
    function.__dict__["__signature__"] = inspect.Signature(parameters, return_annotation=tool.reply)
    return function


def open_profile(profile: str | os.PathLike[str]) -> "Profile":
    """Reads a profile, by id or path, in this process, for queries of your own on its DataFrames."""
    from stallwise.tools.common.workspace import Workspace

    return Workspace(Store.from_environment(), cache=_PROFILES).open_profile(os.fspath(profile)).profile

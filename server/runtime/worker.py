"""The process in which tools run, apart from the server: a crash or a hang in a vendor's library ends only this."""

import os
import socket
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection

import psutil

from stallwise.hosts import leftovers, processes, scratch
from stallwise.hosts.interpreters import Interpreters
from stallwise.hosts.standalone.supervise import adopt_orphans
from stallwise.profiles.cache import ProfileCache
from stallwise.schemas.errors import InputError, StallwiseError
from stallwise.schemas.plain_text import harmless
from stallwise.schemas.reply import Reply
from stallwise.schemas.units import shorten
from stallwise.server.runtime import causes
from stallwise.server.runtime.finishing import finished
from stallwise.server.runtime.pool import Done
from stallwise.server.runtime.task import Task
from stallwise.tools.catalog import TOOLS
from stallwise.tools.common.budget import MAX_ERROR_BYTES
from stallwise.tools.common.workspace import Workspace


def _answer(task: Task, workspace: Workspace, warnings: list[str]) -> Reply:
    with ExitStack() as running:
        if task.arguments.starts_program:
            with suppress(InputError):  # a tool that needs the store says so itself
                running.enter_context(leftovers.accounted_for(task.store.subfolder("runs"), warnings))
        running.callback(lambda: processes.end_own_descendants(*workspace.interpreters.pids))
        reply: Reply = TOOLS[task.tool].answer(task.arguments, workspace)
    return finished(reply, task, warnings)


def perform(
    task: Task, tell: Callable[[str | Reply], None], cache: ProfileCache, interpreters: Interpreters | None = None
) -> Reply | StallwiseError:
    """`tell` gets the progress as text, and the results so far as a reply."""
    warnings: list[str] = []
    try:
        if os.environ != task.environ:
            os.environ.clear()
            os.environ.update(task.environ)
        os.chdir(task.cwd)
        workspace = Workspace(task.store, tell, cache, interpreters or Interpreters())
        workspace.keep = lambda reply: tell(finished(reply, task, warnings))
        return _answer(task, workspace, warnings)
    except Exception as error:
        explained = causes.of_exception(error, task)
        return type(explained)(shorten(" ".join([str(explained), *warnings]), MAX_ERROR_BYTES))


def _end_with(supervisor: socket.socket, ending: threading.Event) -> None:
    supervisor.recv(1)
    ending.set()
    processes.end_descendants(os.getpid())
    scratch.remove_scratch_folders()
    os._exit(1)


def serve(channel: int, supervisor: socket.socket) -> None:
    os.set_inheritable(channel, False)
    adopt_orphans()
    ending = threading.Event()
    watcher = threading.Thread(target=_end_with, args=(supervisor, ending), daemon=True)
    watcher.start()
    server, cache, interpreters = Connection(channel), ProfileCache(), Interpreters()
    sending = threading.Lock()  # a script's progress comes from another thread

    def tell(message: str | Reply) -> None:
        with sending:
            server.send(shorten(harmless(message), MAX_ERROR_BYTES) if isinstance(message, str) else message)

    with suppress(EOFError, ConnectionError):
        while True:
            outcome = perform(server.recv(), tell, cache, interpreters)
            if ending.is_set():  # we ended the program ourselves, and the outcome would blame it or the profiler
                watcher.join()
            server.send(Done(outcome, psutil.Process().memory_info().rss, interpreters.resident_bytes))

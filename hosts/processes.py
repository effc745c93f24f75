"""Ending whole trees of processes."""

import os
import time
from collections.abc import Callable
from contextlib import suppress

import psutil

GRACE_S = 3.0
_POLL_S = 0.01


def _alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and (process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1)
    except psutil.Error:
        return False


def _descendants(pid: int) -> list[psutil.Process]:
    try:
        return psutil.Process(pid).children(recursive=True)
    except psutil.Error:
        return []


def end_all(find: Callable[[], list[psutil.Process]]) -> None:
    """SIGTERM first, so that a launcher can free its allocation. Then SIGKILL until none is left: some still fork."""
    asked = living = list(filter(_alive, find()))
    for process in asked:
        with suppress(psutil.Error):
            process.terminate()
    deadline = time.monotonic() + GRACE_S
    while any(map(_alive, asked)) and time.monotonic() < deadline:
        time.sleep(_POLL_S)
    deadline = time.monotonic() + GRACE_S
    while (living := list(filter(_alive, {*living, *find()}))) and time.monotonic() < deadline:
        for process in living:
            with suppress(psutil.Error):
                process.kill()
        time.sleep(_POLL_S)


def end_descendants(pid: int) -> None:
    end_all(lambda: _descendants(pid))


def end_tree(pid: int) -> None:
    with suppress(psutil.Error):
        root = psutil.Process(pid)
        end_all(lambda: [root, *_descendants(pid)])


def end_own_descendants(*spared: int) -> None:
    """Also collects their exit codes, so it suits only a process in which nothing else waits for a child.

    What a spared process has started is not spared.
    """
    with suppress(ChildProcessError):
        os.waitpid(-1, os.WNOHANG)  # raises when there is no child, which spares a scan of all processes
        end_all(lambda: [process for process in _descendants(os.getpid()) if process.pid not in spared])
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass

"""A program's interpreter, held before its first line: it imports slow libraries once, and forks for each run."""

from __future__ import annotations

import contextlib
import gc
import json
import os
import pkgutil
import socket
import sys
import threading

from stallwise.hosts.standalone.fork_server import driver_started

_WITHOUT_DRIVER = "PYTORCH_NVML_BASED_CUDA_CHECK"  # has torch.cuda.is_available() leave the driver alone


def _preload(names: list[str]) -> bool:
    """Whether the process may still fork. A failure is left for the program to meet, where its message is seen."""
    was_set = _WITHOUT_DRIVER in os.environ
    os.environ.setdefault(_WITHOUT_DRIVER, "1")
    for name in names:
        with contextlib.suppress(Exception):
            pkgutil.resolve_name(name)
    if not was_set:
        del os.environ[_WITHOUT_DRIVER]
    return not driver_started() and threading.active_count() == 1


def serve_forks(descriptor: int, names: list[str]) -> None:
    """Returns in a process that is to run the program. Where forking is not safe, that is this one, once."""
    may_fork = _preload(names)
    sys.stdout.flush()
    sys.stderr.flush()
    gc.freeze()  # a child's collector would otherwise copy every page
    with socket.socket(fileno=descriptor) as link, link.makefile("rwb", buffering=0) as lines:
        for line in lines:
            request = json.loads(line)
            if may_fork:
                if middle := os.fork():
                    os.waitpid(middle, 0)
                    continue
                if os.fork():  # the conductor adopts the run, and so learns its exit code
                    os._exit(0)
                os.setsid()
            lines.write(json.dumps({"pid": os.getpid(), "forked": may_fork}).encode() + b"\n")
            os.environ.update(request["env"])
            with open(request["log"], "ab") as log:
                os.dup2(log.fileno(), 1)
                os.dup2(log.fileno(), 2)
            return
    os._exit(0)

"""A process of the user's Python that imports slow libraries once, and then forks for each script that it is sent.

It never runs a script itself, and never starts the GPU's driver, which a forked child could not use. It needs Python
3.9; with an older one it fails at once, and scripts are run the plain way.
"""

import sys

if __name__ == "__main__" and not getattr(sys.flags, "safe_path", False):
    del sys.path[0]  # our own folder

import ctypes
import gc
import importlib
import json
import os
import runpy
import select
import signal
import site
import socket
from contextlib import suppress
from glob import escape, glob
from socket import recv_fds
from typing import Any

POLL_S = 0.005
_PR_SET_CHILD_SUBREAPER = 36
_DRIVER_DEVICES = ("/dev/nvidia-uvm", "/dev/kfd", "/dev/dxg")  # open once CUDA or HIP has started
# What a library imports only on first use.
_LAZY_IMPORTS = {
    "numpy": ("numpy.random",),
    "triton": ("triton.compiler.code_generator", "triton.experimental.gluon.language", "triton.language.extra.cuda"),
}
# Triton works these out once in each process. The first hashes its compiler, which is hundreds of megabytes.
_CACHED_CALLS = {"triton": (("triton.runtime.cache", "triton_key"), ("triton.runtime.build", "platform_key"))}


def driver_started() -> bool:
    return any(os.path.realpath(link) in _DRIVER_DEVICES for link in glob("/proc/self/fd/*"))


def _preload(name: str) -> None:
    """A failure is left for the script to meet, where its message is seen."""
    with suppress(Exception):
        importlib.import_module(name)
        for lazy in _LAZY_IMPORTS.get(name, ()):
            with suppress(Exception):
                importlib.import_module(lazy)
        for module, function in _CACHED_CALLS.get(name, ()):
            with suppress(Exception):
                getattr(importlib.import_module(module), function)()


def _files_in_use() -> "list[str]":
    """Those whose change would make a fresh process differ from this one."""
    modules = [getattr(module, "__dict__", {}) for module in list(sys.modules.values())]
    files = [sys.executable, os.path.join(sys.prefix, "pyvenv.cfg"), *(module.get("__file__") for module in modules)]
    with suppress(OSError), open("/proc/self/maps", errors="surrogateescape") as maps:
        files += [line[line.index("/") :].rstrip("\n") for line in maps if "/" in line and ".so" in line]
    for folder in [*site.getsitepackages(), site.getusersitepackages()]:
        files += [folder, *glob(os.path.join(escape(folder), "*.pth"))]
    for folder in getattr(sys.modules.get("triton"), "__path__", ()):  # its hash covers files that are not imported
        files += glob(os.path.join(escape(folder), "**", "*.py"), recursive=True)
    return sorted({file for file in files if isinstance(file, str) and os.path.isabs(file)})


def _tell(channel: socket.socket, **message: object) -> None:
    channel.sendall(json.dumps(message).encode() + b"\n")


def _wait_for(child: int, channel: socket.socket) -> int:
    while not select.select([channel], [], [], POLL_S)[0]:
        ended, status = os.waitpid(-1, os.WNOHANG)
        if ended == child:
            return os.waitstatus_to_exitcode(status)
    with suppress(ProcessLookupError):  # nobody is left to wait for it
        os.killpg(child, signal.SIGKILL)
    os._exit(1)


def _serve(channel: socket.socket, idle_s: float) -> Any:
    """Returns only in a child, with its request."""
    while select.select([channel], [], [], idle_s)[0] and (outputs := recv_fds(channel, 1, 1)[1]):
        with channel.makefile("rb") as lines:
            request = json.loads(lines.readline())
        if not (child := os.fork()):
            os.setsid()
            _tell(channel, pid=os.getpid())
            channel.close()
            os.dup2(outputs[0], sys.stdout.fileno())
            os.dup2(outputs[0], sys.stderr.fileno())
            os.close(outputs[0])
            return request
        os.close(outputs[0])
        _tell(channel, code=_wait_for(child, channel))
    os._exit(0)


def _run(script: str, arguments: "list[str]", cwd: str) -> None:
    os.chdir(cwd)  # the folder may have been made anew
    importlib.invalidate_caches()
    if "numpy.random" in sys.modules:  # Python reseeds only its own generator after a fork
        sys.modules["numpy.random"].seed()
    if hasattr(sys.modules.get("torch"), "default_generator"):
        sys.modules["torch"].default_generator.seed()
    sys.argv = [script, *arguments]
    sys.path.insert(0, os.path.dirname(os.path.realpath(script)))
    runpy.run_path(script, run_name="__main__")


def main(descriptor: str, idle_s: str, *preload: str) -> None:
    channel = socket.socket(fileno=int(descriptor))
    channel.set_inheritable(False)
    if sys.platform == "linux":  # a script's daemons stay below this process, where they are looked for
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    for name in preload:
        _preload(name)
        if driver_started():
            _tell(channel, starts_driver=name)
            os._exit(0)
    sys.stdout.flush()
    sys.stderr.flush()
    _tell(channel, files=_files_in_use(), modules=[name for name in sys.modules if "." not in name], path=sys.path)
    gc.freeze()  # a child's collector would otherwise copy every page, also on its way out
    _run(**_serve(channel, float(idle_s)))


if __name__ == "__main__":
    main(*sys.argv[1:])

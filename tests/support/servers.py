"""Servers that a test can signal, and programs that are hard to end."""

import json
import os
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import anyio
import psutil
from support.clients import STALLWISE

EXAMPLE = Path(__file__).parents[2] / "examples/transpose_slow.ncu-rep"

_DAEMONISE = """
import os, signal, sys, time
if not os.fork():
    os.setsid()
    if os.fork():
        os._exit(0)
    if sys.argv[2] == "deaf":
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
with open(sys.argv[1], "a") as file:
    print(os.getpid(), file=file)
time.sleep(120)
"""


class Lingering:
    """A program that sleeps, beside an orphaned grandchild in a session of its own. A deaf one ignores SIGTERM."""

    def __init__(self, folder, deaf=False):
        self.pids = folder / "pids"
        self.pids.write_text("")
        self.command = [sys.executable, "-S", "-c", _DAEMONISE, str(self.pids), "deaf" if deaf else "hearing"]

    def started(self):
        return len(self.pids.read_text().split()) == 2

    def living(self):
        return [pid for pid in map(int, self.pids.read_text().split()) if is_alive(pid)]


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


async def eventually(holds, timeout_s=60):
    with anyio.fail_after(timeout_s):
        while not holds():
            await anyio.sleep(0.02)


class Served:
    """`stallwise serve`, spoken to line by line, because the SDK's client does not give up its process."""

    def __init__(self, process):
        self.process = process
        hello = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}}
        self.send(id=0, method="initialize", params=hello)
        self.result()
        self.send(method="notifications/initialized")

    def send(self, **message):
        print(json.dumps({"jsonrpc": "2.0", **message}), file=self.process.stdin, flush=True)

    def call(self, tool, **arguments):
        self.send(id=time.monotonic_ns(), method="tools/call", params={"name": tool, "arguments": arguments})

    def result(self):
        return json.loads(self.process.stdout.readline())["result"]

    def supervisor_and_worker(self):
        (supervisor,) = psutil.Process(self.process.pid).children()
        return supervisor, *supervisor.children()


@contextmanager
def served(reply_within_s=None):
    argv = [STALLWISE, "serve", *(["--reply-within", str(reply_within_s)] if reply_within_s else [])]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=os.environ) as process:
        try:
            yield Served(process)
        finally:
            process.terminate()

"""The small parent of a worker, which sees to it that nothing outlives a cancel, a crash or the server.

The worker cannot do this itself: it may be stuck in native code, or gone. The server holds the supervisor's standard
input open and never writes to it, so its end means "stop", however the server ended.
"""

import os
import select
import signal
import socket
import sys
import traceback

from stallwise.hosts import processes, scratch
from stallwise.hosts.standalone.supervise import adopt_orphans
from stallwise.server.runtime.start_up import uncollected

KILLED_BY_SIGNAL = 128  # plus the signal's number, as in a shell


def _supervise(worker: int, worker_link: socket.socket) -> int:
    """Waits for a reason to stop, ends the worker with all that it started, and returns its exit code."""
    signalled, on_signal = socket.socketpair()
    received: list[int] = []

    def stop(number: int, _: object) -> None:
        received.append(number)
        on_signal.close()

    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, stop)
    select.select([sys.stdin.fileno(), worker_link.fileno(), signalled.fileno()], [], [])
    os.kill(worker, signal.SIGSTOP)  # it starts nothing new, and keeps its GPU locked until the program is gone
    processes.end_descendants(worker)
    os.kill(worker, signal.SIGKILL)
    code = os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1])
    processes.end_own_descendants()
    scratch.remove_scratch_folders()
    code = -received[0] if received else code  # that signal is the cause, and not our own SIGKILL
    return code if code >= 0 else KILLED_BY_SIGNAL - code


def main(channel: int) -> int:
    adopt_orphans()
    supervisor_end, worker_end = socket.socketpair()  # each process sees its end close when the other is gone
    if worker := os.fork():
        worker_end.close()
        os.close(channel)
        return _supervise(worker, supervisor_end)
    supervisor_end.close()
    try:
        with uncollected():
            from stallwise.server.runtime.worker import serve

        serve(channel, worker_end)
    except Exception:
        traceback.print_exc()
        os._exit(1)  # while the channel is still open, or the server would have us killed and take that for the cause
    os._exit(1)


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1])))

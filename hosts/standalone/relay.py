"""What a launcher starts on its remote side: it runs what it is asked to through a folder that both sides see.

The folder holds a copy of this file, so it keeps to the standard library and to Python 3.6. Its messages:
`hello-ID` from each relay as it starts, `to-ID-N` with request N, `from-ID-N` with the answer, and `stop-N` to
end request N early. A relay ends, with all that it started, when `heartbeat` is gone or no longer changes.
"""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
import uuid
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from stallwise.hosts.standalone.serving import Client, Load
from stallwise.hosts.standalone.supervise import (
    PALS_RANK,
    TASK_VARIABLES,
    Sign,
    adopt_orphans,
    find,
    living_descendants,
    own_task,
    supervise,
)

GRACE_S = 3.0
MAX_SILENCE_S = 60.0
UNWRITABLE = "stallwise: cannot write to the shared folder"
# The variables that the backends consult. No other leaves the remote side.
_SETTINGS = ("STALLWISE_NCU", "CUDA_HOME", "CUDA_PATH", "CUDA_DEVICE_ORDER", "CUDA_VISIBLE_DEVICES", "LC_ALL")
_SETTINGS_AMD = ("ROCM_PATH", "ROCM_HOME", "ROCPROF_ATT_LIBRARY_PATH", "STALLWISE_ROCPROFV3")
_SETTINGS_AMD_GPUS = ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES")


def post(path: Path, message: object, mode: int = 0o644) -> None:
    """Paths and arguments travel as the system's own bytes, because the two sides' locales may differ."""
    draft = path.with_name("." + path.name)
    with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
        os.fchmod(file.fileno(), mode)
        file.write(os.fsencode(json.dumps(message, ensure_ascii=False)))
    draft.replace(path)


def receive(path: Path) -> "dict[str, Any]":
    message: dict[str, Any] = json.loads(os.fsdecode(path.read_bytes()))
    return message


def _as_bytes(output: str) -> str:
    """So that `post` writes it as UTF-8 in any locale."""
    return os.fsdecode(output.encode())


def _start(argv: "Sequence[str]", env: "dict[str, str]", apart: bool = False) -> "subprocess.Popen[bytes]":
    return subprocess.Popen(
        argv,
        env=env,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        close_fds=apart,  # MPI reaches its launcher through an inherited descriptor
        start_new_session=apart,
    )


def _end_all(child: "subprocess.Popen[bytes]") -> None:
    for number in (signal.SIGTERM, signal.SIGKILL, signal.SIGKILL):
        living = living_descendants(os.getpid())
        if not living:
            break
        for pid in living:
            with contextlib.suppress(OSError):
                os.kill(pid, number)
        deadline = time.monotonic() + GRACE_S
        while living_descendants(os.getpid()) and time.monotonic() < deadline:
            time.sleep(0.02)
    child.wait()


class Relay:
    def __init__(self, folder: Path) -> None:
        self.folder, self.id = folder, uuid.uuid4().hex
        self.task, self.tasks = own_task(os.environ)
        self.signalled = False
        self._heartbeat, self._heard = b"", time.monotonic()

    def messages(self) -> "list[str]":
        """Listing the folder bypasses NFS's attribute cache, which a check of one name does not."""
        try:
            return os.listdir(self.folder)
        except OSError:
            return []

    def should_exit(self) -> bool:
        """A killed `docker exec` sends no signal."""
        with contextlib.suppress(OSError):
            heartbeat = (self.folder / "heartbeat").read_bytes()
            if heartbeat != self._heartbeat:
                self._heartbeat, self._heard = heartbeat, time.monotonic()
        return self.signalled or "heartbeat" not in self.messages() or time.monotonic() - self._heard > MAX_SILENCE_S

    def handshake(self) -> None:
        hello = {
            "id": self.id,
            "task": self.task,
            "tasks": self.tasks,
            "python": sys.executable,
            "cwd": os.getcwd(),
            "node": socket.gethostname(),
            "job": os.environ.get("SLURM_JOB_ID"),
            "mpi": any(name.startswith("PMI") for name in os.environ),
            "settings": {
                name: os.environ[name] for name in _SETTINGS + _SETTINGS_AMD + _SETTINGS_AMD_GPUS if name in os.environ
            },
        }
        post(self.folder / f"hello-{self.id}", hello)

    def answer(self, request: "dict[str, Any]", number: str) -> "dict[str, Any]":
        env = {**os.environ, **request["env"], "PWD": request["cwd"]}
        try:
            os.chdir(request["cwd"])
        except OSError as error:
            return {"no_cwd": error.strerror}
        if "find" in request:
            return {"path": find(request["find"], env.get("PATH", os.defpath), request["patterns"])}
        try:
            child = _start(request["argv"], env)
        except OSError as error:
            return {"not_started": error.strerror}
        follow = partial(
            supervise,
            child,
            request["timeout_s"],
            _end_all,
            signs=[Sign(*sign) for sign in request.get("signs", ())],
            write_s=request.get("write_s", 0),
            abandoned=self.should_exit,
            spared=request.get("spared", ""),
        )

        def should_stop() -> bool:
            return self.should_exit() or f"stop-{number}" in self.messages()

        if "load" in request:
            env = {**os.environ, **request["load_env"], "PWD": request["cwd"]}
            start_load = partial(_start, env=env, apart=True)
            client = Client(Load(*request["load"]), child.pid, request["argv"], env.values(), start_load)
            finished = client.beside(follow, should_stop, (self.folder / f"stop-{number}").touch)
        else:
            finished = follow(should_stop=should_stop)
        run = finished.load and finished.load._replace(
            output=_as_bytes(finished.load.output), program_output=_as_bytes(finished.load.program_output)
        )
        finished = finished._replace(output=_as_bytes(finished.output), load=run)
        return {"finished": finished, "signalled": self.signalled}

    def serve(self) -> None:
        while not self.should_exit():
            for name in self.messages():
                if name.startswith(f"to-{self.id}-"):
                    request, number = receive(self.folder / name), name.rpartition("-")[2]
                    (self.folder / name).unlink()
                    answer = self.answer(request, number)
                    with contextlib.suppress(FileNotFoundError):  # the call was cancelled
                        post(self.folder / f"from-{self.id}-{number}", answer)
            time.sleep(0.1 if self.task else 0.01)  # the first answers all questions


def _complete_pals(tasks: str) -> None:
    """Sets what PALS itself sets when it does not use PMIx, so that the collector and the timer know their rank."""
    if PALS_RANK in os.environ and not any(set(pair) <= set(os.environ) for pair in TASK_VARIABLES.items()):
        os.environ.update(PMI_RANK=os.environ[PALS_RANK], PMI_SIZE=tasks)


def main() -> None:
    if sys.argv[1:]:
        _complete_pals(sys.argv[1])
    relay = Relay(Path(__file__).parent)
    adopt_orphans()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: setattr(relay, "signalled", True))
    try:
        relay.handshake()
    except OSError as error:
        sys.exit(f"{UNWRITABLE}: {error.strerror}")
    relay.serve()


if __name__ == "__main__":
    main()

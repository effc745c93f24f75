"""Runs a command once where the GPU is, and leaves its times and its output in a folder.

It keeps to the standard library and to Python 3.6. Its argument is a JSON file: argv, file, note, remote, run and
tasks. With `recover` in place of those, it only puts back the files that killed runs had set aside.
"""

import json
import os
import resource
import select
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from stallwise.hosts.standalone.supervise import own_task
from stallwise.trials.standalone.output_file import (
    ENDING_S,
    RUN_VARIABLE,
    Busy,
    OutputFile,
    Refused,
    end_command,
    recover,
)

MAX_STDOUT_BYTES = 32 << 20
POLL_S = 0.02
LOOK_FOR_STOP_S = 0.25


def _keep(pipe: int, path: Path, ended: threading.Event) -> None:
    """Up to one chunk past the limit. What a process that was left behind prints later is no part of the run."""
    with path.open("wb", buffering=0) as kept:
        while True:
            last_look = ended.is_set()
            if select.select([pipe], [], [], 0 if last_look else POLL_S)[0]:
                chunk = os.read(pipe, 1 << 20)
                if not chunk:
                    return
                if kept.tell() <= MAX_STDOUT_BYTES:
                    kept.write(chunk)
            if last_look:
                return


def _run(argv: "list[str]", stdout: Path, mark: "dict[str, str]", inherited: "list[int]") -> "dict[str, Any]":
    ended, started = threading.Event(), time.perf_counter()
    try:
        child = subprocess.Popen(argv, stdout=subprocess.PIPE, env={**os.environ, **mark}, pass_fds=inherited)
    except OSError as error:
        return {"not_started": error.strerror, "code": 1}
    assert child.stdout
    reader = threading.Thread(target=_keep, args=(child.stdout.fileno(), stdout, ended))
    try:
        reader.start()
        code = child.wait()
        elapsed_s, used = time.perf_counter() - started, resource.getrusage(resource.RUSAGE_CHILDREN)
        return {"elapsed_s": elapsed_s, "cpu_s": used.ru_utime + used.ru_stime, "code": code}
    finally:
        with suppress(ProcessLookupError):
            child.kill()
        child.wait()
        ended.set()
        reader.join()


def _meet(folder: Path, name: str, task: int, tasks: int, wait_s: float = float("inf")) -> None:
    (folder / f"{name}-{task}").touch()
    deadline = time.monotonic() + wait_s
    while sum(each.startswith(name) for each in os.listdir(str(folder))) < tasks and time.monotonic() < deadline:
        time.sleep(POLL_S)


def _leave(number: int, frame: object) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    sys.exit(0 if number == signal.SIGUSR1 else 128 + number)


def _leave_with_the_first(folder: Path) -> None:
    """The first task is about to put the file back, which any rank may be the one to write. This one has not failed."""
    while "stop-0" not in os.listdir(str(folder)):
        time.sleep(LOOK_FOR_STOP_S)
    os.kill(os.getpid(), signal.SIGUSR1)


def _teller(folder: Path) -> "Callable[[str], None]":
    def say(message: str) -> None:
        with (folder / "said").open("a") as file:
            file.write(json.dumps(message) + "\n")

    return say


def _run_task(folder: Path, request: "dict[str, Any]", task: int, inherited: "list[int]") -> int:
    tasks, run = request["tasks"], f"{request['run']}-{task}-"
    guarded, code = bool(request["file"]), 1
    try:
        if guarded and task:
            signal.signal(signal.SIGUSR1, _leave)
            threading.Thread(target=_leave_with_the_first, args=(folder,), daemon=True).start()
        _meet(folder, "ready", task, tasks)
        result = _run(request["argv"], folder / f"stdout-{task}", {RUN_VARIABLE: run} if guarded else {}, inherited)
        (folder / f"result-{task}").write_text(json.dumps(result))
        code = 1 if result["code"] else 0
        if not code:
            _meet(folder, "done", task, tasks)
    finally:
        for number in (signal.SIGTERM, signal.SIGUSR1):
            signal.signal(number, signal.SIG_IGN)
        if guarded:
            end_command(run)
            _meet(folder, "stop", task, tasks, 0 if task else ENDING_S)
    return code


def _run_on_fresh_file(folder: Path, request: "dict[str, Any]") -> int:
    name, note = os.path.join(os.getcwd(), os.path.expanduser(request["file"])), Path(request["note"])
    facts, parent = {"file": name, "remote": request["remote"], "said": []}, os.getppid()

    def say(message: str) -> None:
        """The next call tells it, if this one is no more."""
        if os.getppid() == parent:
            return _teller(folder)(message)
        facts["said"].append(message)
        note.write_text(json.dumps(facts))

    def wait() -> None:
        (folder / "waited").touch()
        time.sleep(POLL_S)

    output = OutputFile(name, say)
    note.write_text(json.dumps(facts))
    try:
        output.set_aside(request["run"], wait)
        code = _run_task(folder, request, 0, output.inherited)
        if not code and os.getppid() == parent:
            output.take_result(folder / "file")
    except Refused as refusal:
        (folder / "result-0").write_text(json.dumps({"refused": str(refusal), "code": 1}))
        return 1
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if output.put_back(orphaned=os.getppid() != parent) and not facts["said"]:
            note.unlink()
    return code


def recover_noted(note: Path, say: "Callable[[str], None]") -> bool:
    """Removes the note once its file is in order. True if this machine shows no trace of the run."""
    try:
        facts = json.loads(note.read_text())
    except (FileNotFoundError, ValueError):  # the kill came as it was written
        return True
    name = facts["file"]
    for message in facts["said"]:
        say(message)
    try:
        if not recover(name, say) and not facts["said"]:
            return True
        note.unlink()
    except (Busy, FileNotFoundError):  # another benchmark has done it
        pass
    except Refused as refusal:
        say(f"{name} {refusal}")
    except OSError as error:
        say(f"A killed benchmark had set aside {name}, which cannot be put back: {error}. Move it back yourself.")
    return False


def main(request_file: Path) -> int:
    folder, request = request_file.parent, json.loads(request_file.read_text())
    if "recover" in request:
        for note in request["recover"]:
            recover_noted(Path(note), _teller(folder))
        return 0
    task = own_task(os.environ)[0] if request["tasks"] > 1 else 0
    signal.signal(signal.SIGTERM, _leave)
    return _run_on_fresh_file(folder, request) if request["file"] and not task else _run_task(folder, request, task, [])


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))

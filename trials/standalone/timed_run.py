"""Runs a command once where the GPU is, and leaves its elapsed time and its output in a folder.

It keeps to the standard library and to Python 3.6. Its argument is a JSON file: argv, file, tasks, rank_variables.
"""

import json
import os
import select
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import Any

MAX_STDOUT_BYTES = 32 << 20
POLL_S = 0.02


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


def _run(argv: "list[str]", stdout: Path) -> "dict[str, Any]":
    ended, started = threading.Event(), time.perf_counter()
    try:
        child = subprocess.Popen(argv, stdout=subprocess.PIPE)
    except OSError as error:
        return {"not_started": error.strerror, "code": 1}
    assert child.stdout
    reader = threading.Thread(target=_keep, args=(child.stdout.fileno(), stdout, ended))
    try:
        reader.start()
        code = child.wait()
        return {"elapsed_s": time.perf_counter() - started, "code": code}
    finally:
        child.kill()
        child.wait()
        ended.set()
        reader.join()


def _meet(folder: Path, name: str, task: int, tasks: int) -> None:
    (folder / f"{name}-{task}").touch()
    while sum(each.startswith(name) for each in os.listdir(str(folder))) < tasks:
        time.sleep(POLL_S)


def _leave(number: int, frame: object) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    sys.exit(128 + number)


def main(request_file: Path) -> int:
    folder, request = request_file.parent, json.loads(request_file.read_text())
    tasks = request["tasks"]
    ranks = [os.environ[name] for name in request["rank_variables"] if name in os.environ]
    task = int(ranks[0]) if tasks > 1 else 0
    file = os.path.expanduser(request["file"]) if request["file"] and task == 0 else None
    aside = f"{file}.before-benchmark-{os.getpid()}"
    signal.signal(signal.SIGTERM, _leave)
    if file and os.path.exists(file) and not os.path.isfile(file):
        (folder / "result-0").write_text(json.dumps({"no_file": True, "code": 1}))
        return 1
    if file and os.path.lexists(file):
        os.rename(file, aside)
    try:
        _meet(folder, "ready", task, tasks)
        result = _run(request["argv"], folder / f"stdout-{task}")
        (folder / f"result-{task}").write_text(json.dumps(result))
        if not result["code"]:
            _meet(folder, "done", task, tasks)
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        try:
            if file and os.path.isfile(file):
                (shutil.copyfile if os.path.islink(file) else shutil.move)(file, str(folder / "file"))
            if file and os.path.islink(file):
                os.unlink(file)
        finally:
            if file and os.path.lexists(aside):
                os.replace(aside, file)
    return 1 if result["code"] else 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))

"""Putting back the output files that killed benchmarks had set aside, whatever the present call names.

A run leaves a note in the store for as long as the user's file is aside. A living benchmark holds its note's lock.
"""

import hashlib
import json
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from stallwise.hosts.disk import locked
from stallwise.hosts.local import Host
from stallwise.hosts.shipping import ship_once
from stallwise.profiles.store import Store
from stallwise.schemas.errors import CaptureError
from stallwise.trials.standalone.timed_run import recover_noted

POLL_S = 0.1
REMOTE_TIMEOUT_S = 60.0
_NOTES = "outputs"


class Recovery:
    def __init__(self, store: Store) -> None:
        self._store = store
        self.said: list[str] = []  # for the reply's warnings, or its error

    def script_call(self, host: Host, folder: Path, request: dict[str, object]) -> list[str]:
        script = ship_once("stallwise.trials.standalone.timed_run", self._store.subfolder("cache"))
        (path := folder / "request.json").write_text(json.dumps(request))
        return [host.python, "-EsS", str(script), str(path)]

    def hear(self, folder: Path) -> None:
        """What the script has said."""
        with suppress(FileNotFoundError):
            self.said += map(json.loads, (folder / "said").read_text().splitlines())
            (folder / "said").unlink()

    @contextmanager
    def turn_at(self, host: Host, output: str) -> Iterator[Path]:
        """The note for a benchmark's runs. Waiting here, and not in a run, costs nothing of `timeout_s`."""
        name = hashlib.sha256(os.fsencode(os.path.realpath(host.cwd / os.path.expanduser(output)))).hexdigest()[:32]
        note = self._store.subfolder(_NOTES) / f"{name}.json"
        with ExitStack() as held:
            while not _hold(held, note):
                host.progress(f"Waiting for another benchmark that writes {output}")
                time.sleep(POLL_S)
            yield note

    def _unfound(self, held: ExitStack) -> Iterator[tuple[Path, str]]:
        """Recovers what this machine sees. Left are the notes, with their files, that lie behind a launcher."""
        for note in self._store.home.glob(f"{_NOTES}/*.json"):
            with suppress(OSError):
                if not _hold(held, note) or not recover_noted(note, self.said.append):
                    continue
                with suppress(ValueError):
                    facts = json.loads(note.read_text())
                    if facts["remote"] and not os.path.lexists(facts["file"]):
                        yield note, facts["file"]
                        continue
                note.unlink()

    def put_back_here(self) -> None:
        with ExitStack() as held:
            list(self._unfound(held))

    def put_back_all(self, host: Host, folder: Path) -> None:
        with ExitStack() as held:
            unfound = dict(self._unfound(held))
            if tried := unfound and host.local is not host:
                (folder := folder / "recovery").mkdir(exist_ok=True)
                call = self.script_call(host, folder, {"recover": list(map(str, unfound))})
                with suppress(CaptureError):
                    host.run([call] * host.tasks, folder / "recovery.log", timeout_s=REMOTE_TIMEOUT_S)
                self.hear(folder)
            for note, file in unfound.items():
                if note.exists():
                    self.said.append(
                        f"A killed benchmark may have left {file} set aside behind a launcher, out of reach from "
                        "here. A benchmark with that launcher and that `output` puts it back."
                    )
                    if tried:
                        note.unlink()


def _hold(held: ExitStack, note: Path) -> bool:
    with suppress(TimeoutError):
        held.enter_context(locked(note.with_suffix(".lock")))
        return True
    return False

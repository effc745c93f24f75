"""Runs the checks in a scratch store, prints them, and writes the shareable file."""

import argparse
import json
import os
import platform
import signal
import textwrap
from importlib.metadata import version
from pathlib import Path

from stallwise.hosts.disk import write_atomically
from stallwise.hosts.local import split_command
from stallwise.profiles.store import Store
from stallwise.schemas.errors import InputError
from stallwise.schemas.plain_text import harmless
from stallwise.server.commands.flag_names import message_with_flags
from stallwise.server.commands.progress import showing_progress
from stallwise.server.commands.selftest.checks import run_checks
from stallwise.server.commands.selftest.evidence import files_in
from stallwise.server.commands.selftest.privacy import Scrubber
from stallwise.server.commands.selftest.results import Check, Results, passed, summary_of
from stallwise.server.commands.selftest.session import Session
from stallwise.tools.common.arguments import RunArguments

_INDENT = " " * 9
_FLAGS = ("gpu", "launcher", "timeout_s")


def _print_check(check: Check) -> None:
    line = f"{check.status:{len(_INDENT)}}{check.path}" + (f": {check.what}" if check.what else "")
    if check.status == "wrong":
        line += f": expected {check.expected}, got {check.got}"
    elif check.got:
        line += f": {check.got}"
    if check.reason:
        line += "\n" + textwrap.indent(message_with_flags(check.reason, _FLAGS, {}), _INDENT)
    print(harmless(line), flush=True)


def _output_path(given: Path) -> Path:
    path = Path(os.path.abspath(os.path.expanduser(given)))
    if (os.path.exists(path) and not path.is_file()) or not os.path.isdir(path.parent):
        raise InputError(f"{path} cannot be written. Give --output a file in a folder that exists.")
    if not os.access(path.parent, os.W_OK):
        raise InputError(f"{path.parent} is read-only. Give --output a file in another folder.")
    return path


def _versions() -> dict[str, str]:
    return {
        "stallwise": version("stallwise"),
        "python": platform.python_version(),
        "ncu-report": version("ncu-report"),
        "system": " ".join([platform.system(), platform.machine(), *platform.libc_ver()]),
    }


def _results(session: Session, finished: bool) -> Results:
    return Results(
        **dict(session.detection),
        summary=summary_of(session.checks) + ("" if finished else " The self-test was stopped before its end."),
        passed=finished and passed(session.checks),
        versions=session.versions,
        checks=session.checks,
        seconds=session.seconds,
    )


def _share(session: Session, results: Results, launcher: list[str], path: Path) -> None:
    document = {**results.model_dump(mode="json"), "calls": session.calls, "files": files_in(session.store.home)}
    scrubbed = Scrubber(session.store.home, launcher[1:], session.remote_names).document(document)
    try:
        write_atomically(path, json.dumps(scrubbed, indent=1).encode() + b"\n")
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Give --output another place.") from None


def selftest(options: argparse.Namespace) -> bool:
    """Whether it passed."""
    output, store = _output_path(options.output), Store.from_environment()
    given = os.environ.get("STALLWISE_LAUNCHER") if options.launcher is None else options.launcher
    launcher = split_command(given, "launcher") if given else []
    run = RunArguments(gpu=options.gpu, timeout_s=options.timeout_s, launcher=launcher or "")  # type: ignore[call-arg]
    # A draft is removed even if we are killed, and a launcher's remote side sees it.
    with store.draft() as draft, showing_progress("Starting") as progress:
        (draft / "store").mkdir()
        (draft / "store" / "locks").symlink_to(store.subfolder("locks"))  # to take turns with the user's captures
        report = (lambda check: None) if options.json else _print_check
        session = Session(Store(draft / "store"), run, report, progress)
        signal.signal(signal.SIGTERM, session.stop)
        session.versions, finished = _versions(), False
        try:
            run_checks(session)
            finished = True
        finally:
            results = _results(session, finished)
            _share(session, results, launcher, output)
    if options.json:
        print(json.dumps({**results.model_dump(mode="json"), "file": str(output)}))
    else:
        print(harmless(f"\n{results.summary}\nWrote {output}. To report a fault, read it and attach it."))
    return results.passed

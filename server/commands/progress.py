"""The stage of long work and the time so far, on standard error."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.table import Column

from stallwise.schemas.plain_text import harmless

REPEAT_EVERY_S = 30.0
OTHER_COLUMNS = 14  # the spinner, the time, and room for a ^C, which would otherwise wrap and leave the line behind

Report = Callable[[str], None]


def _one_line(stage: str) -> str:
    return " ".join(harmless(stage).split())


@contextmanager
def _on_terminal(console: Console, first: str) -> Iterator[Report]:
    """One line, which is gone at the end."""
    column = Column(no_wrap=True, max_width=max(console.width - OTHER_COLUMNS, 1))
    stage = TextColumn("{task.description}", markup=False, table_column=column)
    with Progress(
        *(SpinnerColumn(), TimeElapsedColumn(), stage),
        console=console,
        transient=True,
        redirect_stdout=sys.stdout.isatty(),  # it prints above the line, but on standard error
    ) as line:
        task = line.add_task(first, total=None)
        yield lambda message: line.update(task, description=_one_line(message))


@contextmanager
def _in_log(first: str) -> Iterator[Report]:
    """A line for each stage, repeated while it lasts. Quick work without stages prints nothing."""
    started, stage, ended = time.monotonic(), first, threading.Event()

    def say() -> None:
        minutes, seconds = divmod(int(time.monotonic() - started), 60)
        sys.stderr.write(f"[{minutes // 60}:{minutes % 60:02}:{seconds:02}] {stage}\n")

    def report(message: str) -> None:
        nonlocal stage
        if (new := _one_line(message)) != stage:
            stage = new
            say()

    def repeat() -> None:
        while not ended.wait(REPEAT_EVERY_S):
            say()

    repeater = threading.Thread(target=repeat, daemon=True)
    repeater.start()
    try:
        yield report
    finally:
        ended.set()
        repeater.join()


def showing_progress(first: str) -> AbstractContextManager[Report]:
    """Gives the function to call with each new stage."""
    console = Console(stderr=True)
    return _on_terminal(console, first) if sys.stderr.isatty() and console.is_interactive else _in_log(first)

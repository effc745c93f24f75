"""Kernels whose next step is known: the bundled ones, and public ones whose authors keep a report of each version."""

import csv
import json
import tarfile
from dataclasses import dataclass, field
from pathlib import Path

from stallwise.analysis.launches.selection import select
from stallwise.backends.registry import read_capture

DATA = Path(__file__).parent.parent / "tests/data"
BUNDLED = ("zoo", "pairs", "structure")


@dataclass
class Case:
    name: str
    report: Path
    causes: set[str]  # empty for a kernel's final version
    speedup: float | None  # of the next step
    best_speedup: float | None  # of any later one
    lines: list[int] = field(default_factory=list)
    launch: int = 0

    def subject(self):
        return select(read_capture(self.report), launch=self.launch)


def unpack(name, scratch):
    with tarfile.open(DATA / f"{name}.tar.xz") as archive:
        archive.extractall(scratch, filter="data")
    return Path(scratch, name)


def recorded(folder):
    """From a folder that record_pairs.py wrote."""
    for path in sorted(folder.glob("*/truth.json")):
        truth = json.loads(path.read_text())
        causes, gain = {truth["cause"], truth.get("also")} - {None}, truth.get("speedup")
        lines = truth["lines"] + truth.get("also_lines", [])
        yield Case(path.parent.name, path.with_name("before.ncu-rep"), causes, gain, gain, lines)


def ladders(table, clones):
    """From a table like ladders.tsv. Each repository is checked out as `clones/owner/name`."""
    with table.open() as rows:
        for row in csv.DictReader(rows, delimiter="\t"):
            gains = [float(row["us_before"]) / float(row[us]) if row[us] else None for us in ("us_next", "us_best")]
            causes = set(filter(None, row["causes"].split(",")))
            report = clones / row["repository"] / row["report"]
            yield Case(f"{row['repository']} {row['kernel']}", report, causes, *gains, launch=int(row["launch"]))

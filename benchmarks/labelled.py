"""Kernels whose next step is known: the bundled ones, and public ones whose authors keep a report of each version."""

import csv
import json
import tarfile
from dataclasses import dataclass, field
from pathlib import Path

from stallwise.analysis.launches.selection import select
from stallwise.profiles.merge import read_profile

DATA = Path(__file__).parent.parent / "tests/data"
BUNDLED = ("zoo", "pairs", "structure", "unseen")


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
        return select(read_profile(self.report, own=False), launch=self.launch)


def unpack(name, scratch):
    with tarfile.open(DATA / f"{name}.tar.xz") as archive:
        archive.extractall(scratch, filter="data")
    return Path(scratch, name)


def recorded(folder, profile="before.ncu-rep"):
    """From a folder that record_pairs.py wrote. With "launch.json", those of its kernels that have one."""
    for path in sorted(folder.glob("*/truth.json")):
        truth = json.loads(path.read_text())
        also, gain = truth.get("also") or [], truth.get("speedup")
        causes = {truth["cause"], *([also] if isinstance(also, str) else also)}
        gain = truth.get("launch_speedup", gain) if profile == "launch.json" else gain
        lines = truth["lines"] + truth.get("also_lines", [])
        if path.with_name(profile).exists():
            yield Case(path.parent.name, path.with_name(profile), causes, gain, gain, lines)


def ladders(table, clones):
    """From a table like ladders.tsv. Each repository is checked out as `clones/owner/name`."""
    with table.open() as rows:
        for row in csv.DictReader(rows, delimiter="\t"):
            gains = [float(row["us_before"]) / float(row[us]) if row[us] else None for us in ("us_next", "us_best")]
            causes = set(filter(None, row["causes"].split(",")))
            report = clones / row["repository"] / row["report"]
            yield Case(f"{row['repository']} {row['kernel']}", report, causes, *gains, launch=int(row["launch"]))

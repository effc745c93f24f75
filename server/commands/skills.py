"""`stallwise skills install`: copies the skills into a client's folder."""

import argparse
from collections import Counter
from pathlib import Path

from stallwise.schemas.plain_text import harmless


def run(options: argparse.Namespace) -> int:
    from stallwise.server.skill_files import install

    outcomes = install(folder := options.folder.expanduser())
    for name, outcome in outcomes.items():
        if outcome == "kept":
            print(harmless(f"Kept your {folder / name}. To get the current page, delete it and install again."))
    counts = Counter(outcomes.values())
    print(harmless(f"{folder}: {counts['written']} written, {counts['unchanged']} unchanged, {counts['kept']} kept."))
    return 0


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", choices=["install"], help="Copy the skills. An edited file is never overwritten.")
    parser.add_argument("folder", type=Path, metavar="DIR", help="The client's skills folder, such as .claude/skills.")

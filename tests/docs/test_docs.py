import json
import re
import shlex
import tomllib
from pathlib import Path

import pytest

from stallwise.server.cli import parse
from stallwise.server.reference import reference

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "examples/README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("skills/**/*.md")]
each_page = pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: str(page.relative_to(ROOT)))


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_the_tool_reference_is_current():
    is_current = (ROOT / "docs/tools.md").read_text() == reference() + "\n"
    assert is_current, "Run `make snapshots`."


@each_page
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.S)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in readme] == []


def test_the_commands_shown_are_accepted():
    shown = "".join(block for page in PAGES for block in blocks(page, "sh")).replace("\\\n", " ")
    commands = re.findall(r"^(?:\.venv/bin/)?stallwise ([^|>\n]*)", shown, re.M)
    assert commands
    for command in commands:
        words = shlex.split(command, comments=True)
        assert parse(words).run


def test_client_settings_can_be_pasted():
    page = ROOT / "docs/clients.md"
    settings = [*map(json.loads, blocks(page, "json")), *map(tomllib.loads, blocks(page, "toml"))]
    servers = [table["stallwise"] for each in settings for table in each.values()]
    assert {server["args"][-1] for server in servers} == {"serve"}

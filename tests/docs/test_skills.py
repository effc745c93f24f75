"""An agent does what a skill says, so everything that one names must exist."""

import ast
import re

import pytest
from support.clients import in_process

from stallwise.analysis.findings.causes import CAUSES
from stallwise.backends.amd.rocprof.samples import STALL_KINDS as AMD_STALLS
from stallwise.backends.nvidia.metrics.stalls import STALL_KINDS as NVIDIA_STALLS
from stallwise.server.cli import main
from stallwise.server.json_schema import input_schema, output_schema
from stallwise.server.runtime.calls import check_arguments
from stallwise.server.skill_files import RECEIPT, install
from stallwise.tools.catalog import TOOLS
from stallwise.tools.read_guide.pages import SKILLS

PAGES = {path.relative_to(SKILLS).as_posix(): path.read_text() for path in sorted(SKILLS.rglob("*.md"))}
INSTRUCTION = re.compile(r"(s|v|ds|global|scratch)_\w+|(vm|lgkm|load|store|ds|km)cnt")
OTHER_WORDS = {"cd", "f", "if", "print", "rsqrtf", "num_warps", "num_stages", "extra_cuda_cflags", "launch_rate"}
LOOP = "optimization-loop/SKILL.md"
each_page = pytest.mark.parametrize("page", PAGES)


def code_spans(page):
    return re.findall(r"`([^`]+)`", re.sub(r"```.*?```", "", PAGES[page], flags=re.S))


def names_in(schema):
    if isinstance(schema, list):
        return set().union(*map(names_in, schema))
    if not isinstance(schema, dict):
        return set()
    return {*schema.get("properties", ()), *schema.get("enum", ())} | names_in(list(schema.values()))


@pytest.fixture(scope="module")
def known():
    schemas = [[input_schema(tool.arguments), output_schema(tool.reply)] for tool in TOOLS.values()]
    return names_in(schemas) | TOOLS.keys() | {name for _, name in CAUSES} | NVIDIA_STALLS.keys() | OTHER_WORDS


@each_page
def test_every_tool_argument_and_field_exists(page, known):
    words = {found[1] for span in code_spans(page) if (found := re.fullmatch(r"([a-z][a-z0-9_]*)(=.*)?", span))}
    assert {word for word in words - known if not INSTRUCTION.fullmatch(word)} == set()


@each_page
def test_every_call_is_accepted(page):
    for span in code_spans(page):
        if re.fullmatch(r"[a-z_]+\((\w+=.*)?\)", span):
            call = ast.parse(span.replace("=true", "=True"), mode="eval").body
            check_arguments(TOOLS[call.func.id], {each.arg: ast.literal_eval(each.value) for each in call.keywords})


@each_page
def test_links_stay_among_the_skills(page):
    for target in re.findall(r"\]\(([^)#\s]+\.md)", PAGES[page]):
        assert ((SKILLS / page).parent / target).resolve().relative_to(SKILLS).as_posix() in PAGES


def test_every_uri_in_the_source_is_a_page():
    folders = [SKILLS.parent / name for name in ("server", "tools", "analysis", "backends")]
    sources = [path for folder in folders for path in folder.rglob("*.py")]
    named = {uri for path in sources for uri in re.findall(r"skill://([\w./-]+\.md)", path.read_text())}
    assert LOOP in named
    assert named - PAGES.keys() == set()


@pytest.mark.parametrize("page", sorted({cause.guide.partition("#")[0] for cause in CAUSES.values()}))
def test_every_cause_has_a_before_and_after(page):
    parts = re.split(r"^## (\w+)\n", PAGES[page.removeprefix("skill://")], flags=re.M)
    sections = dict(zip(parts[1::2], parts[2::2], strict=True))
    assert sections.keys() == {cause.name for cause in CAUSES.values() if cause.guide.startswith(f"{page}#")}
    for text in sections.values():
        assert re.search(r"(//|#) before.*(//|#) after", text, re.S)


@pytest.mark.parametrize(("word", "kind"), [*NVIDIA_STALLS.items(), *AMD_STALLS.items()])
def test_stall_reasons_are_listed_under_the_kind_that_replies_give(word, kind):
    page = PAGES["pc-sampling/references/stall-reasons.md"]
    assert re.search(rf"^\| `{kind}` \|.*`{word.replace('instructions', 'instruction')}`", page, re.M)


async def test_every_page_is_served():
    async with in_process() as client:
        listed = {resource.uri for resource in (await client.list_resources()).resources}
        for page, text in PAGES.items():
            assert f"skill://{page}" in listed
            assert (await client.read_resource(f"skill://{page}")).contents[0].text == text


def test_install_keeps_an_edited_page_and_restores_a_deleted_one(tmp_path, capsys):
    folder = tmp_path / "my skills"
    assert main(["skills", "install", str(folder)]) == 0
    assert {page: (folder / page).read_text() for page in PAGES} == PAGES
    (folder / LOOP).write_text("mine")
    (folder / "pc-sampling/SKILL.md").unlink()

    assert main(["skills", "install", str(folder)]) == 0

    printed = capsys.readouterr().out
    assert f"Kept your {folder / LOOP}" in printed
    assert f"1 written, {len(PAGES) - 2} unchanged, 1 kept" in printed
    assert install(folder)[LOOP] == "kept"
    assert (folder / LOOP).read_text() == "mine"


def test_install_replaces_an_unedited_page_of_an_older_release(tmp_path, monkeypatch):
    (older := tmp_path / "older" / LOOP).parent.mkdir(parents=True)
    older.write_text("older")
    with monkeypatch.context() as patch:
        patch.setattr("stallwise.server.skill_files.SKILLS", tmp_path / "older")
        install(tmp_path / "copy")

    assert install(tmp_path / "copy")[LOOP] == "written"
    assert (tmp_path / "copy" / LOOP).read_text() == PAGES[LOOP]


def test_install_names_what_is_in_its_way(tmp_path, capsys):
    (tmp_path / RECEIPT).write_text("{")
    assert main(["skills", "install", str(tmp_path)]) == 1
    assert f"{RECEIPT} is damaged" in capsys.readouterr().err
    assert main(["skills", "install", str(tmp_path / RECEIPT)]) == 1
    assert "Not a directory" in capsys.readouterr().err

"""An agent does what a skill says, so everything that one names must exist."""

import ast
import re

import pytest
from support.clients import in_process

import stallwise
from stallwise.analysis.findings.causes import CAUSES
from stallwise.backends.amd.rocprof.samples import STALL_KINDS as AMD_STALLS
from stallwise.backends.nvidia.metrics.stalls import STALL_KINDS as NVIDIA_STALLS
from stallwise.server.cli import main
from stallwise.server.json_schema import input_schema, output_schema
from stallwise.server.runtime.calls import check_arguments
from stallwise.server.skill_files import RECEIPT, install
from stallwise.tools.catalog import TOOLS
from stallwise.tools.read_guide.pages import SKILLS, addresses_of, read_page
from stallwise.tools.read_guide.stored import INDEX

PAGES = {path.relative_to(SKILLS).as_posix(): path.read_text() for path in sorted(SKILLS.rglob("*.md"))}
INSTRUCTION = re.compile(r"(s|v|ds|global|scratch)_\w+|(vm|lgkm|load|store|ds|km)cnt")
OTHER_WORDS = {"cd", "f", "if", "print", "rsqrtf", "num_warps", "num_stages", "extra_cuda_cflags", "launch_rate"}
LOOP = "optimization-loop/SKILL.md"
CAUSE_PAGES = sorted({cause.guide.removeprefix("skill://").partition("#")[0] for cause in CAUSES.values()})
NO_TIMER = "write no timer"
# Ways to tell an agent to take a time, and clocks that it could take it with.
ASKS_FOR_A_TIME = re.compile(r"(?:^|\b(?:and|then|to) |, )(?:re-?measure|time (?:it|an?|the|each|every|both))\b", re.I)
OWN_CLOCK = re.compile(
    r"timer|timing|stopwatch|wall.clock|without (?:the|a) profiler|perf_counter|timeit|do_bench|cuda\.?Event", re.I
)
each_page = pytest.mark.parametrize("page", PAGES)
each_skill = pytest.mark.parametrize("page", [page for page in PAGES if page.endswith("SKILL.md")])


def code_spans(page):
    return re.findall(r"`([^`]+)`", re.sub(r"```.*?```", "", PAGES[page], flags=re.S))


def calls(page):
    for span in code_spans(page):
        if re.fullmatch(r"[a-z_]+\((\w+=.*)?\)", span):
            call = ast.parse(span.replace("=true", "=True"), mode="eval").body
            yield call.func.id, {each.arg: ast.literal_eval(each.value) for each in call.keywords}


def timed_elsewhere(text):
    """The sentences that name a clock, or ask for a time and do not name `benchmark`."""
    sentences = re.split(r"(?<=\.) | \| ", " ".join(text.replace("**", "").split()))
    return [
        sentence
        for sentence in sentences
        if OWN_CLOCK.search(sentence.replace(NO_TIMER, ""))
        or (ASKS_FOR_A_TIME.search(sentence) and "`benchmark" not in sentence)
    ]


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
    for tool, arguments in calls(page):
        check_arguments(TOOLS[tool], arguments)


@each_skill
def test_every_skill_sends_timing_to_benchmark(page):
    assert "benchmark" in dict(calls(page))
    assert NO_TIMER in " ".join(PAGES[page].split())


@each_page
def test_no_page_asks_for_another_timer(page):
    assert timed_elsewhere(PAGES[page]) == []


@pytest.mark.parametrize(
    "advice",
    [
        "Change one thing, check the output, and time it.",
        "Time the program again.",
        "Use `benchmark`, or report your own timer's figure.",
        "Measure this fix with a wall clock.",
    ],
)
def test_advice_to_use_another_timer_is_noticed(advice):
    assert timed_elsewhere(advice) == [advice]


@each_skill
def test_a_description_says_when_to_use_the_skill(page):
    assert re.search(r"^description: .+\. Use when .+", PAGES[page], re.M)


@each_page
def test_other_pages_are_reached_with_a_tool(page):
    """A model that has only tools cannot follow a link."""
    assert not re.search(r"\]\(.*\.md", PAGES[page])
    assert "read_guide" in dict(calls(page))


def test_every_topic_exists_and_every_page_is_named():
    topics = {arguments["topic"] for page in PAGES for tool, arguments in calls(page) if tool == "read_guide"}
    addresses = [address for topic in topics if not topic.startswith(INDEX) for address in addresses_of(topic)]
    assert all(map(read_page, addresses))
    assert {address.removeprefix("skill://").partition("#")[0] for address in addresses} == PAGES.keys()


async def test_calls_use_only_arguments_that_the_tool_list_shows():
    """A strict client cannot send the others."""
    async with in_process() as client:
        listed = {tool.name: tool.input_schema["properties"] for tool in (await client.list_tools()).tools}
    used = {(tool, name) for page in PAGES for tool, arguments in calls(page) for name in arguments}
    assert {(tool, name) for tool, name in used if name not in listed[tool]} == set()


@pytest.mark.parametrize("page", sorted(PAGES.keys() - CAUSE_PAGES))
def test_a_page_fits_in_one_reply(page):
    assert len(PAGES[page]) < 7000


def test_every_uri_in_the_source_is_a_page():
    folders = [SKILLS.parent / name for name in ("server", "tools", "analysis", "backends")]
    sources = [path for folder in folders for path in folder.rglob("*.py")]
    named = {uri for path in sources for uri in re.findall(r"skill://([\w./-]+\.md)", path.read_text())}
    assert LOOP in named
    assert named - PAGES.keys() == set()


@pytest.mark.parametrize("page", CAUSE_PAGES)
def test_every_cause_has_a_before_and_after_that_stands_alone(page):
    parts = re.split(r"^## (\w+)\n", PAGES[page], flags=re.M)
    sections = dict(zip(parts[1::2], parts[2::2], strict=True))
    assert sections.keys() == {cause.name for cause in CAUSES.values() if cause.guide.startswith(f"skill://{page}#")}
    for text in sections.values():
        assert re.search(r"(//|#) before.*(//|#) after", text, re.S)
        assert len(text) < 3000
        assert not re.search(r"\b(see|as) (above|below)\b", text, re.I)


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


def test_the_roofline_without_counters_counts_each_matrix_once():
    (arguments,) = [each for _, each in calls("bottleneck-analysis/SKILL.md") if "time_ms" in each]
    reply = stallwise.roofline(**arguments)
    assert (reply.flops, reply.moved_bytes, reply.bottleneck) == (2 * 4096**3, 3 * 2 * 4096**2, "compute")

"""read_guide: every `next` can be followed with tools alone."""

import json

import pytest
from mcp.shared.exceptions import MCPError
from support.clients import ask, in_process, refusal
from support.servers import EXAMPLE

import stallwise
from stallwise.analysis.findings.causes import CAUSES
from stallwise.profiles.store import Manifest, Store
from stallwise.tools.read_guide.pages import SKILLS

PAGES = sorted(path.relative_to(SKILLS).as_posix() for path in SKILLS.rglob("*.md"))


def whole(topic):
    replies = [stallwise.read_guide(topic=topic)]
    while replies[-1].next:
        replies.append(stallwise.read_guide(**replies[-1].next[0].arguments))
    assert all(len(reply.model_dump_json().encode()) < 8000 for reply in replies)
    return "".join(reply.text for reply in replies)


@pytest.mark.parametrize("cause", CAUSES.values(), ids=lambda cause: f"{cause.level}-{cause.name}")
def test_a_cause_gets_its_own_section_alone(cause):
    section = stallwise.read_guide(topic=cause.guide).text
    assert [line for line in section.splitlines() if line.startswith("## ")] == [f"## {cause.name}"]
    assert section.count("```") % 2 == 0 and len(section) < 3000
    assert section in stallwise.read_guide(topic=cause.name).text


@pytest.mark.parametrize("page", PAGES)
def test_every_page_can_be_read_whole(page):
    text = whole(f"skill://{page}")
    assert text.startswith("# ") and (SKILLS / page).read_text().endswith(text)


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("Bank conflict", "bank_conflict"),
        (" slow_model ", "skill://slow-model/SKILL.md"),
        ("skill://slow-model", "skill://slow-model/SKILL.md"),
        ("../slow-model/SKILL.md", "skill://slow-model/SKILL.md"),
        ("references/causes.md#bank_conflict", "bank_conflict"),
        ("stall-reasons", "skill://pc-sampling/references/stall-reasons.md"),
    ],
)
def test_a_topic_is_found_as_it_is_typed(typed, meant):
    assert whole(typed) == whole(meant)


@pytest.mark.parametrize(
    ("arguments", "told"),
    [
        ({"topic": "bank_conflicts"}, "Did you mean bank_conflict"),
        ({"topic": "SKILL.md"}, "slow-model"),
        ({"topic": "skill://../README.md"}, "no guide"),
        ({"topic": str(SKILLS / "__init__.py")}, "no guide"),
        ({"topic": "causes.md#nothing"}, "no section 'nothing'"),
        ({"topic": "bank_conflict", "offset": 10**6}, "smaller `offset`"),
        ({"topic": "stallwise://profiles/../log"}, "no profile"),
        ({"topic": "stallwise://profiles/p-000000000000"}, "Read stallwise://profiles for the newest"),
        ({"topic": "stallwise://profiles/a/b/c"}, "nothing at"),
        ({"topic": "stallwise://plots/../a.png"}, "no plot"),
    ],
)
async def test_a_topic_that_does_not_exist_is_named(arguments, told):
    async with in_process() as client:
        assert told in await refusal(client, "read_guide", **arguments)


async def test_a_finding_points_to_its_section_as_a_call_and_as_a_resource():
    async with in_process() as client:
        reply = await ask(client, "diagnose", profile=EXAMPLE)
        step = reply["next"][0]
        text = (await ask(client, step["tool"], **step["arguments"]))["text"]
        assert text.startswith(f"## {reply['findings'][0]['cause']}\n")
        assert (await client.read_resource(step["read"])).contents[0].text == text
        with pytest.raises(MCPError, match="no section"):
            await client.read_resource(step["read"] + "s")


async def test_a_picture_can_be_fetched_through_a_tool():
    async with in_process() as client:
        first = await client.call_tool("roofline", {"profile": str(EXAMPLE), "plot": True})
        step = first.structured_content["next"][-1]
        assert (await client.call_tool(step["tool"], step["arguments"])).content[1] == first.content[1]


@pytest.mark.parametrize("line", ['"quoted" \\ line\n', "é\x1b"])
def test_a_stored_profile_leads_to_its_log(line):
    with (store := Store.from_environment()).draft() as folder:
        (folder / "run.log").write_text("first" + line * 3000 + "last")
        profile_id = store.publish(folder, Manifest(failure="It failed."))
    assert json.loads(whole("stallwise://profiles"))["profiles"][0]["profile_id"] == profile_id
    (step,) = json.loads(whole(f"stallwise://profiles/{profile_id}"))["next"]
    log = whole(step["arguments"]["topic"])
    assert "first" in log and log.endswith("last") and "\x1b" not in log


@pytest.mark.parametrize("asked", [{}, {"kernel_filter": "transp"}, {"launch": 0}])
def test_a_step_can_be_called_as_it_stands_or_says_what_it_needs(asked):
    steps = [
        *stallwise.profile_application(profile=EXAMPLE, top_n=1, **asked).next,
        *stallwise.compare_profiles(before=EXAMPLE, after=EXAMPLE).next,
    ]
    for step in steps:
        if step.needs:
            with pytest.raises(stallwise.InputError, match=".*".join(step.needs)):
                getattr(stallwise, step.tool)(**step.arguments)
        else:
            assert getattr(stallwise, step.tool)(**step.arguments).summary
    comparison = next(step for step in steps if step.tool == "compare_profiles")
    assert comparison.arguments.get("kernel_filter") == ("transpose" if asked else None)

"""What clients do that the protocol allows: fill in every argument, wait briefly, open late, limit a reply."""

import json
import subprocess

import pytest
from mcp.shared.exceptions import MCPError
from support.clients import STALLWISE, ask, in_process, refusal
from support.servers import EXAMPLE, Lingering, eventually

import stallwise
from stallwise.server.cli import main
from stallwise.server.mcp import server
from stallwise.server.mcp.listing import listed_tools
from stallwise.server.runtime.calls import Policy, check_arguments
from stallwise.tools.catalog import TOOLS

EMPTY = {"string": "", "array": []}
MODERN = {"io.modelcontextprotocol/protocolVersion": "2026-07-28", "io.modelcontextprotocol/clientCapabilities": {}}
DISCOVER = {"id": "discover", "method": "server/discover", "params": {"_meta": MODERN}}
HELLO = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}}
INITIALIZE = {"id": "initialize", "method": "initialize", "params": HELLO}


def listed(**policy):
    return {tool.name: tool.input_schema["properties"] for tool in listed_tools(Policy(**policy))}


def test_rare_arguments_are_listed_twice_and_taken_everywhere():
    for rare in ("function", "env", "timeout_s", "launch_skip"):
        assert {name for name, each in listed().items() if rare in each} == {"profile_application", "analyze_timeline"}
    assert stallwise.diagnose(profile=EXAMPLE, launch_skip=0, launch_count=1, timeout_s=60, env={"A": "1"}).findings
    assert "launch_skip" in listed(tools=("diagnose",))["diagnose"]


def test_no_listed_argument_is_a_map_and_a_map_is_taken_in_both_forms():
    assert "object" not in json.dumps([about.get("type") for each in listed().values() for about in each.values()])
    given = {"bytes_expr": "n", "env": ["A=b=c", "B="], "variables": ["n=1e3"]}
    as_maps = {**given, "env": {"A": "b=c", "B": ""}, "variables": {"n": 1000}}
    assert check_arguments(TOOLS["roofline"], given) == check_arguments(TOOLS["roofline"], as_maps)
    with pytest.raises(stallwise.InputError, match="env: write each entry as NAME=VALUE"):
        check_arguments(TOOLS["roofline"], {**given, "env": ["A"]})


@pytest.mark.parametrize("name", [name for name, each in listed().items() if "profile" in each])
@pytest.mark.parametrize("either", ["", []])
def test_empty_arguments_count_as_absent(name, either):
    tool, given = TOOLS[name], {"profile": "p"} | ({"output_dir": "out"} if name == "write_report" else {})
    properties = listed(launcher="srun")[name]
    empty = {each: either if "anyOf" in about else EMPTY.get(about["type"]) for each, about in properties.items()}
    assert check_arguments(tool, empty | given) == check_arguments(tool, given)


def test_a_default_launcher_is_not_set_aside_by_a_client_that_fills_in_everything():
    assert "launcher" in listed()["detect_gpu"]
    assert not any("launcher" in each for each in listed(launcher="srun").values())


async def test_an_id_is_taken_under_its_name_in_replies_and_a_typo_gets_the_nearest_name():
    async with in_process() as client:
        first = await ask(client, "list_kernels", profile=EXAMPLE)
        assert await ask(client, "list_kernels", profile_id=first["profile_id"]) == first
        assert "Did you mean kernel_filter?" in await refusal(client, "diagnose", profile=EXAMPLE, kernel="x")


async def test_a_server_with_few_tools_points_to_no_other():
    served = ("diagnose", "read_guide", "wait_for_job")
    async with in_process(policy=Policy(tools=served)) as client:
        assert tuple(tool.name for tool in (await client.list_tools()).tools) == served
        assert [name for name in TOOLS.keys() - served if name in client.instructions] == []
        assert {step["tool"] for step in (await ask(client, "diagnose", profile=EXAMPLE))["next"]} == {"read_guide"}
        assert not (await client.list_prompts()).prompts
        with pytest.raises(MCPError, match="--tools"):
            await client.call_tool("benchmark", {})


async def test_a_read_only_server_does_not_advise_what_it_refuses():
    async with in_process(policy=Policy(read_only=True)) as client:
        assert "call benchmark" not in client.instructions
        reply = await ask(client, "compare_profiles", before=EXAMPLE, after=EXAMPLE)
    assert [step["tool"] for step in reply["next"]] == ["diagnose"]


@pytest.mark.parametrize(
    "flags", [["--tools", "diagnos"], ["--tools", ""], ["--reply-within", "0"], ["--reply-within", "nan"]]
)
def test_a_bad_option_of_serve_is_named(flags, capsys):
    with pytest.raises(SystemExit):
        main(["serve", *flags])
    assert f"argument {flags[0]}:" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("tool", "field", "view"),
    [
        ("analyze_instruction_hotspots", "listing", {"listing": True, "top_n": 10**9}),
        ("analyze_instruction_hotspots", "hotspot_analysis", {"top_lines": 50, "top_instructions_per_line": 6}),
        ("pc_sampling", "instructions", {"top_n": 500}),
    ],
)
async def test_rows_past_the_ceiling_are_reached_by_paging(tool, field, view, monkeypatch):
    monkeypatch.setattr(server, "REPLY_CEILING", ceiling := 4000)
    rows, step, pages = [], {"arguments": {"profile": EXAMPLE, **view}}, 0
    async with in_process() as client:
        while step:
            reply = await ask(client, tool, **step["arguments"])
            assert len(json.dumps(reply, separators=(",", ":"))) <= ceiling
            rows, pages = rows + reply[field], pages + 1
            step = next((each for each in reply["next"] if each["tool"] == tool), None)
    assert pages > 1
    assert rows == getattr(stallwise, tool)(profile=EXAMPLE, **view).model_dump(mode="json")[field]


async def test_a_job_that_ended_with_its_server_says_so_and_what_to_do(tmp_path, gpu_env):
    program = Lingering(tmp_path)
    async with in_process(reply_within_s=0) as client:
        job = (await ask(client, "list_kernels", command=program.command, env=gpu_env))["job_id"]
        asked = (await ask(client, "list_kernels", command=program.command, env=gpu_env))["job_id"]
        await ask(client, "wait_for_job", job_id=asked, cancel=True)
        await eventually(program.started)
    reply = stallwise.wait_for_job(job_id=job)
    assert reply.status == "cancelled" and "server ended" in reply.summary and "--reply-within" in reply.summary
    assert "server" not in stallwise.wait_for_job(job_id=asked).summary


class RawClient(subprocess.Popen):
    def __init__(self, *flags):
        super().__init__([STALLWISE, "serve", *flags], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def send(self, *messages):
        print(*(json.dumps({"jsonrpc": "2.0", **each}) for each in messages), sep="\n", file=self.stdin, flush=True)

    def answer(self):
        return json.loads(self.stdout.readline())


@pytest.mark.parametrize("gave_up", [True, False], ids=["during the start", "after the answer"])
def test_initialize_is_answered_behind_a_discover(gave_up):
    with RawClient("--tools", "list-kernels, diagnose") as client:
        if gave_up:
            client.send(DISCOVER, INITIALIZE)
        else:
            client.send(DISCOVER)
            assert "2026-07-28" in client.answer()["result"]["supportedVersions"]
            client.send(INITIALIZE)
        first = client.answer()
        assert (first["id"], first["result"]["protocolVersion"]) == ("initialize", "2025-11-25")
        if gave_up:
            assert client.answer()["id"] == "discover"
        client.send({"method": "notifications/initialized"}, {"id": 1, "method": "tools/list"})
        names = [tool["name"] for tool in client.answer()["result"]["tools"]]
        assert names == ["list_kernels", "diagnose", "read_guide", "wait_for_job"]
    assert client.returncode == 0

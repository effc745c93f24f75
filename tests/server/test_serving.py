"""What the server offers beside the tools' answers: their list, resources, prompts and read-only mode."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from mcp.shared.exceptions import MCPError
from support.clients import STALLWISE, ask, in_process, over_stdio, refusal

from stallwise.profiles.store import Manifest, Store
from stallwise.tools.read_guide.stored import LOG_BYTES

CAPTURE = Path(__file__).parents[2] / "examples/transpose_slow.ncu-rep"
MAX_TOOL_LIST_CHARACTERS = 17_500  # of the 18,000 that we allow ourselves


async def read(client, uri):
    return (await client.read_resource(uri)).contents[0].text


def stored(logs=(), **manifest):
    with Store.from_environment().draft() as folder:
        for number, text in enumerate(logs):
            (folder / f"{number}.log").write_text(text)
        return Store.from_environment().publish(folder, Manifest(**manifest))


async def test_the_tool_list_is_lean_and_says_when_to_use_each():
    async with in_process() as client:
        tools = (await client.list_tools()).tools
    text = json.dumps([(tool.description, tool.input_schema) for tool in tools], separators=(",", ":"))
    assert len(text) < MAX_TOOL_LIST_CHARACTERS
    for tool in tools:
        assert tool.description.startswith("Use ")
        assert all(about["description"] for about in tool.input_schema["properties"].values())


async def test_an_unknown_tool_is_a_protocol_error():
    async with in_process() as client:
        with pytest.raises(MCPError, match=r"Unknown tool 'diagnos'.*diagnose") as raised:
            await client.call_tool("diagnos", {})
    assert raised.value.code == -32602


def test_the_server_process_loads_no_heavy_library():
    script = """
import sys, anyio
from stallwise.server import cli
from stallwise.server.mcp import server as mcp_server
from stallwise.server.runtime.pool import Pool
from stallwise.profiles.store import Store
server = mcp_server.Server(Pool(), Store.from_environment())
anyio.run(server.list_tools), anyio.run(server.list_resources)
print(*sys.modules)
"""
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"pandas", "numpy", "matplotlib", "stallwise.server.mcp.http"}.intersection(loaded)


async def test_an_opened_capture_can_be_found_again():
    async with in_process() as client:
        profile_id = (await ask(client, "list_kernels", profile=CAPTURE))["profile_id"]
        uri = f"stallwise://profiles/{profile_id}"

        assert uri in [resource.uri for resource in (await client.list_resources()).resources]
        [entry] = json.loads(await read(client, "stallwise://profiles"))["profiles"]
        assert (entry["profile_id"], entry["path"]) == (profile_id, str(CAPTURE.resolve()))
        assert json.loads(await read(client, uri))["next"][0]["arguments"] == {"profile": profile_id}
        assert "has no log" in await read(client, f"{uri}/log")


async def test_a_failed_capture_shows_both_ends_of_its_log_and_no_command_line():
    arguments = {"command": "API_KEY=hunter2 /opt/app --key hunter2", "launcher": "ssh gpu-box", "cwd": "/project"}
    uri = "stallwise://profiles/" + stored(["first" + "x" * 10**6 + "last"], arguments=arguments, failure="It failed.")
    async with in_process() as client:
        details, log = await read(client, uri), await read(client, f"{uri}/log")
        shown = details + await read(client, "stallwise://profiles") + str(await client.list_resources())

    assert json.loads(details)["notes"] == ["It failed."]
    assert json.loads(details)["program"] == "app"
    assert "hunter2" not in shown and "gpu-box" not in shown
    assert "first" in log and log.endswith("last") and "bytes left out" in log
    assert len(log) < LOG_BYTES + 100


async def test_the_index_is_bounded_and_passes_over_a_damaged_profile():
    ids = [stored(path="/" + "long" * 500, arguments={"cwd": "/" + "deep" * 500}) for _ in range(30)]
    (Store.from_environment().folder(ids[-1]) / "manifest.json").write_text("{")
    async with in_process() as client:
        text = await read(client, "stallwise://profiles")
    index = json.loads(text)
    assert len(text) < 8000
    assert index["total"] == 30 and len(index["profiles"]) > 10
    assert ids[-1] not in text


@pytest.mark.parametrize("tail", ["p-000000000000", "p-000000000000/log", "latest/log"])
async def test_an_unknown_id_is_named(tail):
    async with in_process() as client:
        with pytest.raises(MCPError, match=f"no profile '{tail.removesuffix('/log')}'"):
            await read(client, f"stallwise://profiles/{tail}")


async def test_prompts_quote_the_users_words_and_name_a_skill():
    async with in_process() as client:
        prompts = (await client.list_prompts()).prompts
        assert [prompt.name for prompt in prompts] == ["optimize_kernel", "diagnose_kernel"]
        for prompt in prompts:
            given = {prompt.arguments[0].name: "./app --size 4", "kernel": "gemm"}
            text = (await client.get_prompt(prompt.name, given)).messages[0].content.text
            assert '"./app --size 4"' in text and '"gemm"' in text and "skill://" in text


async def test_read_only_runs_no_program_or_launcher(tmp_path, monkeypatch):
    marker, script = tmp_path / "ran", tmp_path / "script"
    script.write_text(f"#!/bin/sh\ntouch '{marker}'\n")
    script.chmod(0o755)
    monkeypatch.setenv("STALLWISE_LAUNCHER", str(script))
    async with over_stdio("--read-only", "--launcher", str(script)) as client:
        tools = [tool for tool in (await client.list_tools()).tools if "command" in tool.input_schema["properties"]]
        for tool in tools:
            given = dict.fromkeys(tool.input_schema.get("required", ()), tmp_path) | {"command": script}
            assert tool.annotations.read_only_hint
            assert "read-only" in await refusal(client, tool.name, **given)
        assert "read-only" in await refusal(client, "detect_gpu", launcher=script)
        assert "read-only" in await refusal(client, "roofline", size_bytes=4096)
        assert "read-only" in await refusal(client, "write_report", profile=CAPTURE, output_dir=tmp_path)
        assert "`profile`" in await refusal(client, "diagnose", command=script)
        said = await refusal(client, "benchmark", baseline=str(script), candidates=[str(script)])
        assert "read-only" in said and "`profile`" not in said
        await ask(client, "detect_gpu")
        idle = {"launcher": script, "env": {"STALLWISE_NCU": str(script)}}
        await ask(client, "roofline", profile=CAPTURE, **idle)
        await ask(client, "roofline", gpu_model="h100", bytes_expr="1e9", time_ms=1, **idle)
    assert list(tmp_path.iterdir()) == [script]


def test_a_closed_pipe_ends_a_command_quietly():
    command = [STALLWISE, "profiles", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert process.stderr.read() == b""

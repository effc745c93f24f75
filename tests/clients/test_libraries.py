"""The programs of docs/clients.md, run as they stand in the real agent libraries, against a scripted model."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from clients.scripted_model import ScriptedModel

from stallwise.server.runtime.calls import REPLY_WITHIN_S
from stallwise.tools.catalog import TOOLS

ROOT = Path(__file__).parents[2]
OFFLINE = {
    "OPENAI_API_KEY": "dummy",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "FASTMCP_CHECK_FOR_UPDATES": "off",
    "LC_OUTPUT_VERSION": "responses/v1",  # LangChain then uses the API that the scripted model speaks
}


def snippet(library):
    return re.search(rf"### {library}\n\n```python\n(.*?)```", (ROOT / "docs/clients.md").read_text(), re.S)[1]


def finished(answer):
    reply = json.loads(answer)
    while reply["status"] == "running":
        reply = json.loads((yield "wait_for_job", {"job_id": reply["job_id"]}))
    return reply.get("result", reply)


def conversation(folder):
    answer = yield "profile_application", {"profile": str(ROOT / "examples/transpose_slow.ncu-rep")}
    profile = yield from finished(answer)
    assert profile["findings"][0]["cause"] == "uncoalesced_access"

    guide = yield "read_guide", {"topic": next(step["read"] for step in profile["next"] if "read" in step)}
    assert "threadIdx" in json.loads(guide)["text"]

    for _ in range(2):  # a library may end the run at the second error
        assert "no_such_topic" in (yield "read_guide", {"topic": "no_such_topic"})

    held = "sh -c 'until [ -e released ]; do sleep 0.02; done'"
    answer = yield "benchmark", {"baseline": held, "candidates": ["false"], "cwd": str(folder)}
    assert json.loads(answer)["status"] == "running"
    (folder / "released").touch()
    benchmark = yield from finished(answer)
    assert benchmark["results"][0]["verdict"] == "failed"
    return "Every step passed."


@pytest.fixture
def python():
    if not (python := os.environ.get("STALLWISE_TEST_CLIENTS")):
        pytest.skip("STALLWISE_TEST_CLIENTS does not name an interpreter that has tests/clients/requirements.lock")
    return python


@pytest.mark.parametrize("library", ["openai-agents", "pydantic-ai", "langchain-mcp-adapters"])
def test_a_library_follows_the_replies_and_gets_through_a_long_call(library, python, tmp_path):
    hasty = tmp_path / "stallwise"  # so that a long call takes a second
    hasty.write_text(
        f'#!/bin/sh\nexec {shlex.quote(str(Path(sys.executable).with_name("stallwise")))} "$@" --reply-within 1'
    )
    hasty.chmod(0o755)
    model = ScriptedModel(conversation(tmp_path))
    with model.listening() as url:
        env = OFFLINE | {
            "HOME": tmp_path,
            "PATH": f"{tmp_path}:{os.defpath}",
            "OPENAI_BASE_URL": url,
            "HTTPS_PROXY": url,
        }
        program = [python, "-c", snippet(library)]
        run = subprocess.run(program, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=300)
    assert run.stdout.endswith("Every step passed.\n"), run.stderr
    assert model.tools.keys() == TOOLS.keys()
    assert model.refused_hosts == []
    if library == "openai-agents":  # it drops strict mode in silence for a schema that it cannot convert
        assert [name for name, tool in model.tools.items() if not tool["strict"]] == []


def test_the_timeout_shown_for_openai_agents_outlasts_the_servers_wait():
    assert int(re.search(r"timeout_seconds=(\d+)", snippet("openai-agents"))[1]) > REPLY_WITHIN_S

import os
import re
import signal
import socket
import subprocess
from contextlib import asynccontextmanager, contextmanager

import anyio
import httpx2
import psutil
import pytest
from mcp import Client
from mcp.client.streamable_http import streamable_http_client
from support.clients import STALLWISE, ask
from support.stand_ins.cuda_machine import Machine

from stallwise.profiles.store import Store
from stallwise.server.api import shared_pool
from stallwise.server.cli import main
from stallwise.server.mcp.http import app_for
from stallwise.server.mcp.server import Server

TOKEN = "a-token-for-these-tests"


@contextmanager
def serving(**env):
    """Yields the process, its URL and all that it printed before serving."""
    command = [STALLWISE, "serve", "--http", "--port", "0", "--reply-within", "0.3"]
    with subprocess.Popen(command, env={**os.environ, **env}, stderr=subprocess.PIPE, text=True) as server:
        try:
            printed = ""
            while not (url := re.search(r"http://127\.0\.0\.1:\d+/mcp", printed)):
                line = server.stderr.readline()
                assert line, printed
                printed += line
            yield server, url[0], printed
        finally:
            server.terminate()


@asynccontextmanager
async def connect(url, token=TOKEN, **options):
    async with (
        httpx2.AsyncClient(headers={"Authorization": f"Bearer {token}"}, trust_env=False, timeout=30) as http,
        Client(streamable_http_client(url, http_client=http), **options) as client,
    ):
        yield client


async def test_only_the_printed_token_is_let_in():
    with serving(STALLWISE_TOKEN="") as (_, url, printed):
        token = re.search(r"token is: (\S+)", printed)[1]
        async with connect(url, token) as client:
            assert "diagnose" in [tool.name for tool in (await client.list_tools()).tools]
        async with httpx2.AsyncClient(trust_env=False, timeout=30) as http:
            for headers in ({}, {"Authorization": token}, {"Authorization": f"Bearer {token[:-1]}"}):
                assert (await http.post(url, json={}, headers=headers)).status_code == 401
            renamed = {"Authorization": f"Bearer {token}", "Host": "other.example"}
            assert (await http.post(url, json={}, headers=renamed)).status_code == 421


@pytest.mark.parametrize(("address", "host"), [("127.0.0.1", "localhost"), ("0.0.0.0", "gpu.example")])
async def test_a_page_of_another_site_is_refused_on_every_address(address, host):
    """The application is called in this process; nothing listens."""
    server = Server(shared_pool(), Store.from_environment())
    transport = httpx2.ASGITransport(app_for(server, address, TOKEN))
    hello = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}}
    message = {"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": hello}
    headers = {"Authorization": f"Bearer {TOKEN}", "Accept": "application/json, text/event-stream"}
    expected = {None: 200, "http://localhost:6274": 200, "http://other.example": 403, "null": 403}
    async with server.session_manager.run(), httpx2.AsyncClient(transport=transport, headers=headers) as http:
        for origin, status in (expected | {"http://gpu.example:8765": 403}).items():
            named = {"Origin": origin} if origin else {}
            assert (await http.post(f"http://{host}:8765/mcp", json=message, headers=named)).status_code == status


async def test_a_job_outlives_its_connection_and_ends_with_the_server(tmp_path):
    started = tmp_path / "started"
    program = ["sh", "-c", 'env > "$0.part"; mv "$0.part" "$0"; sleep 600', str(started)]
    with serving(STALLWISE_TOKEN=TOKEN, **Machine().install(tmp_path / "bin")) as (server, url, printed):
        async with connect(url, mode="legacy") as client:
            job_id = (await ask(client, "list_kernels", command=program))["job_id"]
        with anyio.fail_after(60):
            async with connect(url) as client:
                while not started.exists():
                    assert (await ask(client, "wait_for_job", job_id=job_id))["status"] == "running"
                assert (await ask(client, "wait_for_job", job_id=job_id))["status"] == "running"
        children = psutil.Process(server.pid).children(recursive=True)
        assert "sleep" in [child.name() for child in children]

        server.terminate()

        assert server.wait(30) == 128 + signal.SIGTERM
    assert [child for child in children if child.is_running() and child.status() != psutil.STATUS_ZOMBIE] == []
    assert TOKEN not in printed + started.read_text()


@pytest.mark.parametrize(
    ("token", "flags", "said"),
    [
        ("short", ["--http", "--port", "0"], "16 or more"),
        (TOKEN, ["--http", "--port", "70000"], "Cannot listen"),
        (TOKEN, ["--port", "0"], "Add --http"),
    ],
)
def test_a_bad_start_says_why(token, flags, said, monkeypatch, capsys):
    monkeypatch.setenv("STALLWISE_TOKEN", token)
    assert main(["serve", *flags]) == 1
    assert said in capsys.readouterr().err


def test_a_taken_port_is_named(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        assert main(["serve", "--http", "--port", port]) == 1
    assert f"port {port}" in capsys.readouterr().err

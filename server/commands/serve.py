"""`stallwise serve`: the MCP server's options, and its start."""

import argparse
import gc
from collections.abc import Iterator
from contextlib import contextmanager

from stallwise.profiles.store import Store
from stallwise.schemas.errors import InputError
from stallwise.server.runtime.calls import Policy
from stallwise.tools.catalog import TOOLS

HTTP_HOST = "127.0.0.1"
HTTP_PORT = 8765


@contextmanager
def _uncollected() -> Iterator[None]:
    """Imports and schemas make many objects and no garbage, and searching them for it slows the start."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def run(options: argparse.Namespace) -> int:
    with _uncollected():
        import anyio

        from stallwise.server.mcp.server import Server, listed_tool, serve_stdio
        from stallwise.server.runtime.pool import Pool

        for name in TOOLS:
            listed_tool(name, options.read_only)
    server = Server(Pool(), Store.from_environment(), Policy(options.read_only, options.launcher))
    if options.http:
        from stallwise.server.mcp.http import serve_http

        anyio.run(serve_http, server, options.host or HTTP_HOST, HTTP_PORT if options.port is None else options.port)
    elif options.host is not None or options.port is not None:
        raise InputError("--host and --port apply only to HTTP. Add --http.")
    else:
        anyio.run(serve_stdio, server)
    return 0


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--read-only", action="store_true", help="Open captures; start no program, write no report.")
    parser.add_argument("--launcher", help="The launcher of calls that name none, such as 'srun --gpus=1'.")
    parser.add_argument(
        "--http", action="store_true", help="Serve Streamable HTTP, with STALLWISE_TOKEN or a new, printed token."
    )
    parser.add_argument("--host", help=f"The address to listen on. Default: {HTTP_HOST}.")
    parser.add_argument("--port", type=int, help=f"0 picks a free one. Default: {HTTP_PORT}.")

"""`stallwise serve`: the MCP server's options, and its start."""

import argparse
from contextlib import suppress

from stallwise.profiles.store import Store
from stallwise.schemas.errors import InputError
from stallwise.server.runtime.calls import REPLY_WITHIN_S, Policy
from stallwise.server.runtime.start_up import uncollected
from stallwise.tools.catalog import TOOLS

HTTP_HOST = "127.0.0.1"
HTTP_PORT = 8765
ALWAYS_SERVED = ("read_guide", "wait_for_job")


def run(options: argparse.Namespace) -> int:
    with uncollected():
        import anyio

        from stallwise.server.mcp.listing import listed_tools
        from stallwise.server.mcp.server import Server, serve_stdio
        from stallwise.server.runtime.pool import Pool

        launcher = options.launcher or Policy.from_environment().launcher
        policy = Policy(options.read_only, launcher, options.tools)
        server = Server(Pool(), Store.from_environment(), policy, options.reply_within)
        listed_tools(server.policy)
    if options.http:
        from stallwise.server.mcp.http import serve_http

        anyio.run(serve_http, server, options.host or HTTP_HOST, HTTP_PORT if options.port is None else options.port)
    elif options.host is not None or options.port is not None:
        raise InputError("--host and --port apply only to HTTP. Add --http.")
    else:
        anyio.run(serve_stdio, server)
    return 0


def _tools(text: str) -> tuple[str, ...]:
    names = set(text.replace("-", "_").replace(",", " ").split())
    if (unknown := sorted(names - TOOLS.keys())) or not names:
        told = f"there is no tool {', '.join(unknown)}" if unknown else "no tool is named"
        raise argparse.ArgumentTypeError(f"{told}; choose from {', '.join(TOOLS)}")
    return tuple(name for name in TOOLS if name in names or name in ALWAYS_SERVED)


def _seconds(text: str) -> float:
    with suppress(ValueError):
        if (seconds := float(text)) > 0:
            return seconds
    raise argparse.ArgumentTypeError(f"give a number of seconds above 0, not {text!r}")


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--tools",
        type=_tools,
        default=tuple(TOOLS),
        metavar="NAME,NAME",
        help=f"Serve only these tools, and {' and '.join(ALWAYS_SERVED)}, which replies point to.",
    )
    parser.add_argument(
        "--reply-within",
        type=_seconds,
        default=REPLY_WITHIN_S,
        metavar="SECONDS",
        help="A call that takes longer replies with a job id, and goes on. Keep it below the client's timeout. "
        f"Default: {REPLY_WITHIN_S:g}.",
    )
    parser.add_argument("--read-only", action="store_true", help="Open captures; start no program, write no report.")
    parser.add_argument("--launcher", help="The launcher of calls that name none, such as 'srun --gpus=1'.")
    parser.add_argument(
        "--http", action="store_true", help="Serve Streamable HTTP, with STALLWISE_TOKEN or a new, printed token."
    )
    parser.add_argument("--host", help=f"The address to listen on. Default: {HTTP_HOST}.")
    parser.add_argument("--port", type=int, help=f"0 picks a free one. Default: {HTTP_PORT}.")

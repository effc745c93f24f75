"""The server over standard input and output.

A client may open with `server/discover` and, if that takes long, fall back to the older `initialize`. The SDK fixes the
protocol by the first request, and would refuse that. So here `server/discover` fixes nothing.
"""

from collections.abc import AsyncIterator
from functools import partial
from typing import Any

import anyio
from anyio.abc import ObjectSendStream
from mcp.server.lowlevel import Server
from mcp.server.runner import serve_dual_era_loop
from mcp.server.stdio import stdio_server
from mcp.shared.message import SessionMessage
from mcp.types import JSONRPCRequest

QUEUED_WITHIN_S = 0.05  # a message that was sent while we started is read at once

Message = SessionMessage | Exception


def _method(item: Message | None) -> str | None:
    if isinstance(item, SessionMessage) and isinstance(item.message, JSONRPCRequest):
        return item.message.method
    return None


async def _relay(
    incoming: AsyncIterator[Message], probes: ObjectSendStream[Message], session: ObjectSendStream[Message]
) -> None:
    item = await anext(incoming, None)
    while item is not None and _method(item) == "server/discover":
        probe, item = item, None
        with anyio.move_on_after(QUEUED_WITHIN_S):
            item = await anext(incoming, None)
        if item is not None and _method(item) == "initialize":
            # The client has given the probe up, and Codex fails if any answer comes before that to `initialize`.
            await session.send(item)
            item = probe
            break
        await probes.send(probe)
        item = item or await anext(incoming, None)
    while item is not None:
        await session.send(item)
        item = await anext(incoming, None)


async def serve_streams(server: Server[Any]) -> None:
    async with (
        stdio_server() as (incoming, outgoing),
        incoming,
        outgoing,
        server.lifespan(server) as state,
        anyio.create_task_group() as group,
    ):
        serve = partial(serve_dual_era_loop, lifespan_state=state, init_options=server.create_initialization_options())
        probes, probes_received = anyio.create_memory_object_stream[Message]()
        session, session_received = anyio.create_memory_object_stream[Message]()
        group.start_soon(serve, server, probes_received, outgoing.clone())
        group.start_soon(serve, server, session_received, outgoing.clone())
        with probes, session:
            await _relay(aiter(incoming), probes, session)

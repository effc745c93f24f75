"""The MCP server."""

import os
import signal
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager
from dataclasses import replace
from importlib.metadata import version
from typing import Any

import anyio
from anyio.to_thread import run_sync
from mcp.extensions.skills.server import Skills
from mcp.server.lowlevel.helper_types import ReadResourceContents
from mcp.server.mcpserver import Context, Image, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.shared.exceptions import MCPError
from mcp.types import (
    INVALID_PARAMS,
    CallToolResult,
    ContentBlock,
    InputRequiredResult,
    Resource,
    TextContent,
)
from mcp.types import Tool as ListedTool
from pydantic import AnyUrl

from stallwise.profiles.store import Store
from stallwise.schemas.errors import StallwiseError
from stallwise.schemas.plain_text import harmless_json
from stallwise.schemas.reply import Reply
from stallwise.server.mcp.listing import instructions, listed_tools
from stallwise.server.mcp.prompts import add_prompts
from stallwise.server.mcp.resources import add_resources, as_not_found, recent_profiles
from stallwise.server.mcp.stdio import serve_streams
from stallwise.server.runtime.calls import REPLY_WITHIN_S, Policy, prepare
from stallwise.server.runtime.jobs import Jobs, open_jobs
from stallwise.server.runtime.pool import Pool
from stallwise.tools.catalog import TOOLS
from stallwise.tools.common.budget import REPLY_CEILING
from stallwise.tools.read_guide.pages import SCHEME, SKILLS, read_page
from stallwise.tools.wait_for_job import WaitArguments


def _result(reply: Reply) -> CallToolResult:
    content: list[ContentBlock] = [TextContent(type="text", text=harmless_json(reply.model_dump_json()))]
    if reply.image_png:
        content.append(Image(data=reply.image_png, format="png").to_image_content())
    return CallToolResult(content=content, structured_content=reply.model_dump(mode="json"))


class Server(MCPServer[Jobs]):
    def __init__(
        self, pool: Pool, store: Store, policy: Policy | None = None, reply_within_s: float = REPLY_WITHIN_S
    ) -> None:
        @asynccontextmanager
        async def lifespan(_: MCPServer[Jobs]) -> AsyncIterator[Jobs]:
            async with open_jobs(pool, store, reply_within_s) as jobs:
                yield jobs

        self.pool, self.store = pool, store
        self.policy = replace(policy or Policy.from_environment(), reply_ceiling=REPLY_CEILING)
        super().__init__(
            "stallwise",
            version=version("stallwise"),
            instructions=instructions(self.policy),
            lifespan=lifespan,
            log_level="WARNING",
            extensions=[Skills(SKILLS)],
        )
        add_resources(self, store)
        add_prompts(self, self.policy.usable)

    async def list_resources(self) -> list[Resource]:
        return [*await super().list_resources(), *await run_sync(recent_profiles, self.store)]

    async def read_resource(
        self, uri: AnyUrl | str, context: Context[Jobs, Any] | None = None
    ) -> Iterable[ReadResourceContents] | InputRequiredResult:
        if str(uri).startswith(SCHEME) and "#" in str(uri):  # the SDK serves only whole pages
            with as_not_found():
                return [ReadResourceContents(read_page(str(uri)), "text/markdown")]
        return await super().read_resource(uri, context)

    async def run_stdio_async(self) -> None:
        await serve_streams(self._lowlevel_server)

    async def list_tools(self) -> list[ListedTool]:
        return listed_tools(self.policy)

    async def call_tool(
        self, name: str, arguments: dict[str, Any], context: Context[Jobs, Any] | None = None
    ) -> CallToolResult:
        if name not in (served := self.policy.tools):
            why = ": `serve --tools` left it out" if name in TOOLS else ""
            raise MCPError(INVALID_PARAMS, f"Unknown tool {name[:80]!r}{why}. Use one of: {', '.join(served)}.")
        assert context
        jobs = context.request_context.lifespan_context

        async def progress(seconds: float, message: str) -> None:
            await context.report_progress(seconds, None, message)

        try:
            task = prepare(TOOLS[name], arguments, self.policy, self.store)
            if isinstance(task.arguments, WaitArguments):
                return _result(await jobs.wait_for(task.arguments.job_id, task.arguments.cancel, progress))
            if not TOOLS[name].needs_worker:
                return _result(await run_sync(TOOLS[name].answer, task.arguments, self.store))
            return _result(await jobs.call(task, TOOLS[name].reply, progress))
        except StallwiseError as error:
            raise ToolError(str(error)) from None


async def _exit_on_signal(pool: Pool) -> None:
    """Cancelling would not do: the thread that reads standard input cannot be interrupted."""
    with anyio.open_signal_receiver(signal.SIGTERM, signal.SIGINT, signal.SIGHUP) as signals:
        async for number in signals:
            pool.stop()
            os._exit(128 + number)


async def until_signal(serve: Callable[[], Awaitable[None]], pool: Pool) -> None:
    async with anyio.create_task_group() as group:
        group.start_soon(_exit_on_signal, pool)
        try:
            await serve()
        except* BrokenPipeError:
            pass  # the client is gone, which is the same as the end of input
        group.cancel_scope.cancel()


async def serve_stdio(server: Server) -> None:
    await until_signal(server.run_stdio_async, server.pool)

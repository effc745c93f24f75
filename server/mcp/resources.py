"""What read_guide reads, as MCP resources."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ResourceNotFoundError
from mcp.types import Resource

from stallwise.profiles.plots import PLOTS_URI, read_plot
from stallwise.profiles.store import Store
from stallwise.schemas.errors import InputError
from stallwise.tools.read_guide.stored import INDEX, read_index, read_log, read_profile, recent


@contextmanager
def as_not_found() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise ResourceNotFoundError(str(error)) from None


def recent_profiles(store: Store) -> list[Resource]:
    return [
        Resource(
            uri=f"{INDEX}/{entry.profile_id}",
            name=entry.profile_id,
            description=f"{entry.created:%Y-%m-%d %H:%M} UTC: {entry.kernel or entry.path or entry.program}"
            + (" (failed)" if entry.failed else ""),
            mime_type="application/json",
        )
        for entry in recent(store, store.ids())
    ]


def add_resources(server: MCPServer[Any], store: Store) -> None:
    def index() -> str:
        return read_index(store)

    def profile(id: str) -> str:
        with as_not_found():
            return read_profile(store, id)

    def log(id: str) -> str:
        with as_not_found():
            return read_log(store, id)

    def plot(name: str) -> bytes:
        with as_not_found():
            return read_plot(store, name)

    server.resource(
        INDEX, name="profiles", description="The newest stored profiles, with their ids.", mime_type="application/json"
    )(index)
    server.resource(
        INDEX + "/{id}", name="profile", description="How one profile was captured.", mime_type="application/json"
    )(profile)
    server.resource(
        INDEX + "/{id}/log",
        name="profile-log",
        description="What the profiler and the program printed.",
        mime_type="text/plain",
    )(log)
    server.resource(
        PLOTS_URI + "/{name}", name="plot", description="The picture of a recent reply.", mime_type="image/png"
    )(plot)

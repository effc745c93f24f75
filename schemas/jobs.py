"""The reply of wait_for_job."""

from typing import Any

from stallwise.schemas.reply import Reply


class JobReply(Reply):
    progress: str | None = None
    """What the job is doing."""
    elapsed_s: float | None = None
    """How long it has run."""
    result: dict[str, Any] | None = None
    """The tool's own reply, once it is done. After a cancel, try_fixes' results until then."""

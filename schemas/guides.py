"""The reply of read_guide."""

from stallwise.schemas.reply import Reply


class GuideReply(Reply):
    text: str | None = None
    """The section or the page. Where it is too long for one reply, `next` holds the call for the rest."""

"""Failures that a caller can act on."""

from stallwise.schemas.plain_text import harmless


class StallwiseError(Exception):
    """The message names the cause and one remedy."""

    def __str__(self) -> str:
        """Messages quote names, paths and what programs printed."""
        return harmless(super().__str__())


class InputError(StallwiseError):
    """An argument or a file cannot be used."""


class DamagedError(InputError):
    """A parser failed on a file. A lack of memory can look the same, so the worker checks for that first."""


class CaptureError(StallwiseError):
    """The launcher, the profiler or the profiled program failed."""

"""Why a program failed, from what it printed: the user's line, and the exception whole."""

import re
from dataclasses import replace

from stallwise.analysis.ownership import Owner, file_owner
from stallwise.backends.failures import RUN_IT_ALONE, ProgramError, last_output, quote
from stallwise.backends.tracebacks import Frame, Raised, raised_in
from stallwise.schemas.plain_text import harmless
from stallwise.schemas.units import shorten

# Together with the rest of the message, these stay within the 4,000 bytes of an error.
EXCEPTION_BYTES = 2400
PLACE_BYTES = 360
TAIL_BYTES = 500
# A launcher's word that a child failed, or a process's that it lost a peer or was stopped: the cause is elsewhere.
_SECOND_HAND = re.compile(
    r"[\w.]*(ChildFailedError|Process(Raised|Exited)Exception|SignalException|CalledProcessError|KeyboardInterrupt"
    r"|BrokenProcessPool|BrokenPipeError|DistNetworkError|EngineDeadError|RayTaskError)\b"
    r"|.*(Connection (closed|reset) by (remote )?peer|remote process exited|Engine core initialization failed)"
)
_THROWN = re.compile(r"^ *what\(\): .*", re.MULTILINE)  # by C++, before it aborts


def _users_frame(raised: Raised) -> Frame | None:
    """The innermost in the user's own code; where there is none, in a library, and failing that a framework."""
    nearest = min(reversed(raised.callers + raised.frames), key=lambda frame: file_owner(frame.file), default=None)
    return nearest if nearest and file_owner(nearest.file) < Owner.GENERATED else None


def _place(raised: Raised) -> str:
    if not (frame := _users_frame(raised)):
        return ""
    source = f" (`{frame.source}`)" if frame.source else ""
    where = f"{frame.file}:{frame.line}" + (f" in {frame.function}" if frame.function else "")
    return f" at {_fitted(where, 2 * PLACE_BYTES // 3)}{_fitted(source, PLACE_BYTES // 3)}"


def _fitted(text: str, size: int) -> str:
    return shorten(harmless(text), size)


def _culprit(found: list[Raised], by_signal: bool) -> Raised | None:
    """A process may print exceptions and go on, so its last counts. Of several processes, the first to fail does."""
    fatal = [each for each in found if each.is_crash or not (each.ignored or by_signal)]
    own = [each for each in fatal if not _SECOND_HAND.match(each.lines[0])]
    last = {each.sender: each for each in own}
    labelled = [each for each in own if each.sender and last[each.sender] is each]
    return labelled[0] if labelled else next(reversed(own or fatal), None)


def _told(raised: Raised, who: str, size: int) -> list[str]:
    *earlier, last = raised.chain
    if earlier and earlier[-1].lines[0] == last.lines[0]:  # a pool raises its worker's exception again
        last = replace(earlier.pop(), callers=last.frames)
    who = who if raised.rank is None else f"Rank {raised.rank}"
    verb = "crashed" if last.is_crash else "raised"
    if not earlier:
        return [f"{who} {verb}{_place(last)}:", _fitted(last.text, size)]
    size -= PLACE_BYTES
    text = _fitted(last.text, max(size - len(earlier[0].text.encode()), size // 2))
    first = _fitted(earlier[0].text, size - len(text.encode()))
    return [f"{who} {verb}{_place(last)}:", text, f"Its chain of exceptions began{_place(earlier[0])}:", first]


def first_error(output: str, code: int) -> str:
    """The exception with which a failure began, in a few lines."""
    if not (raised := _culprit(raised_in(output), by_signal=code < 0)):
        return _fitted(last_output(output), TAIL_BYTES)
    first = raised.chain[0]
    return f"The first error{_place(first) or _place(raised)}: {_fitted(first.text, TAIL_BYTES)}"


def account_of(error: ProgramError) -> tuple[str, str]:
    """The whole message, and its gist in a sentence or two."""
    found = raised_in(error.output)
    server = _culprit(raised_in(error.server_output), by_signal=False)
    size = (EXCEPTION_BYTES - PLACE_BYTES) // 2 if server else EXCEPTION_BYTES
    if raised := _culprit(found, by_signal=error.code < 0):
        said = _told(raised, "It", size)
        if raised.is_crash:
            said += map(quote, _THROWN.findall(error.output)[-1:])
        # Otherwise it may be one that the program handled.
        elif raised is found[-1] and raised.outlived:
            said.append(_fitted(last_output(error.output), TAIL_BYTES))
    else:
        said = [_fitted(last_output(error.output), size)]
    if server:
        said += _told(server, "Before that, the server", size)
    remedy = error.remedy
    if server or (raised and remedy == RUN_IT_ALONE):
        remedy = "Mend the cause below, and call again."
    gist = f" {raised.kind}{_place(raised)}." if raised else ""
    return " ".join(filter(None, [error.what, remedy, "\n".join(said)])), f"{error.what}{gist}"

"""Keeps a reply within its size, whatever names, paths and commands it quotes."""

from collections.abc import Iterator
from typing import Any, TypeVar

from pydantic import BaseModel

from stallwise.schemas.plain_text import harmless_copy
from stallwise.schemas.reply import Next, Reply
from stallwise.schemas.units import shorten

REPLY_BUDGET = 7600  # bytes of UTF-8: under 8,000 characters, also inside wait_for_job's reply
REPLY_CEILING = 32_000  # with top_n, over MCP: clients cut or refuse a result of 10,000 to 25,000 tokens
MAX_ERROR_BYTES = 4000
MAX_SUMMARY_BYTES = 1500
MAX_STEP_BYTES = 1500
TEXT_LIMITS = (600, 300, 150)  # the last still holds a kernel's short name
SHORTER_TEXT_LIMITS = (80, 40)  # for a reply whose rows may not be dropped
CUT_NOTICE = "Long texts or lists were cut to fit the reply's size; '...' marks the cuts in texts."
_KEPT_WHOLE = {"summary", "profile_id", "next", "image_png"}

R = TypeVar("R", bound=Reply)


def size_of(model: BaseModel) -> int:
    try:
        return len(model.model_dump_json().encode())
    except ValueError:  # it quotes a path that is not UTF-8
        return len(harmless_copy(model).model_dump_json().encode())


def _shortened(value: Any, limit: int) -> Any:
    """A copy, because rows may be shared with a cached profile."""
    if isinstance(value, str):
        return shorten(value, limit)
    if isinstance(value, list):
        return [_shortened(item, limit) for item in value]
    if isinstance(value, dict):
        return {_shortened(key, limit): _shortened(item, limit) for key, item in value.items()}
    if isinstance(value, BaseModel):
        whole = _KEPT_WHOLE if isinstance(value, Reply) else ()
        return value.model_copy(update={name: _shortened(item, limit) for name, item in value if name not in whole})
    return value


def _brief_step(step: Next) -> Next:
    """A call with an argument cut short would be a wrong call, so a long argument is named instead."""
    arguments, left_out = dict(step.arguments or {}), []
    while arguments and len(str(arguments).encode(errors="replace")) > MAX_STEP_BYTES:
        left_out.append(max(arguments, key=lambda name: len(str(arguments[name]))))
        del arguments[left_out[-1]]
    if not left_out:
        return step
    why = f"{step.why}; add {', '.join(f'`{name}`' for name in left_out)} as before (too long to repeat)"
    return step.model_copy(update={"why": why, "arguments": arguments, "needs": [*(step.needs or ()), *left_out]})


def _collections(value: Any, whole: tuple[str, ...]) -> Iterator[list[Any] | dict[Any, Any]]:
    """Less the lists in the fields that are named in `whole`."""
    if isinstance(value, BaseModel) and not isinstance(value, Next):
        for name, item in value:
            for each in (item or ()) if name in whole else [item]:
                yield from _collections(each, whole)
    elif isinstance(value, list | dict):
        yield value
        for item in value:
            yield from _collections(item, whole)


def _drop_an_entry(reply: Reply) -> bool:
    """Takes the last entry off the largest list or mapping that has several."""
    if not (several := [each for each in _collections(reply, reply.whole_lists) if len(each) > 1]):
        return False
    largest = max(several, key=lambda each: len(str(each)))
    if isinstance(largest, dict):
        largest.popitem()
    else:
        largest.pop()
    return True


def _size_with_notice(reply: Reply) -> int:
    return size_of(reply) + len(f',"{CUT_NOTICE}"')


def _with_short_texts(reply: R, limit: int) -> R:
    brief: R = _shortened(reply, limit)
    brief.summary = shorten(reply.summary, MAX_SUMMARY_BYTES)
    brief.next = [_brief_step(step) for step in reply.next]
    return brief


def least_size(reply: Reply, budget: int) -> int:
    """The size to choose rows by: one very long text should cost its own middle, not the other rows."""
    if (size := size_of(reply)) <= budget:
        return size
    return _size_with_notice(_with_short_texts(reply, TEXT_LIMITS[0]))


def within_budget(reply: R, budget: int = REPLY_BUDGET) -> R:
    """Cuts long texts first, and then the ends of lists. A reply that fits stays as it is."""
    if size_of(reply) <= budget:
        return reply
    for limit in TEXT_LIMITS + (SHORTER_TEXT_LIMITS if reply.whole_lists else ()):
        if _size_with_notice(brief := _with_short_texts(reply, limit)) <= budget:
            break
    while _size_with_notice(brief) > budget and _drop_an_entry(brief):
        pass
    brief.warnings.append(CUT_NOTICE)
    return brief

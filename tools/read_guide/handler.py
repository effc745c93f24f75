from stallwise.profiles.plots import PLOTS_URI, read_plot
from stallwise.profiles.store import Store
from stallwise.schemas.errors import InputError
from stallwise.schemas.guides import GuideReply
from stallwise.schemas.reply import Next
from stallwise.tools.common.budget import REPLY_BUDGET, size_of
from stallwise.tools.read_guide import TOOL, GuideArguments
from stallwise.tools.read_guide.pages import addresses_of, read_page
from stallwise.tools.read_guide.stored import INDEX, read_index, read_log, read_profile


def _stored(address: str, store: Store) -> str:
    match address.removeprefix(INDEX).split("/"):
        case [""] | ["", ""]:
            return read_index(store)
        case ["", profile_id]:
            return read_profile(store, profile_id)
        case ["", profile_id, "log"]:
            return read_log(store, profile_id)
    raise InputError(f"There is nothing at {address[:200]!r}. Read {INDEX} for the stored profiles.")


def _read(topic: str, store: Store) -> tuple[str, str]:
    """Where the text is from, and the text."""
    if topic.startswith(INDEX):
        return topic, _stored(topic, store)
    addresses = addresses_of(topic)
    if len(addresses) == 1:
        return addresses[0], read_page(addresses[0])
    return " and ".join(addresses), "\n\n".join(f"From {each}:\n\n{read_page(each)}" for each in addresses)


def _break_before(text: str, end: int, start: int) -> int:
    """The start of a section if one is near, or else of a line."""
    breaks = (text.rfind(mark, (start + end) // 2, end) + 1 for mark in ("\n## ", "\n"))
    return next(filter(None, breaks), end)


def answer(arguments: GuideArguments, store: Store) -> GuideReply:
    topic, start = arguments.topic.strip(), arguments.offset
    if topic.startswith(f"{PLOTS_URI}/"):
        png = read_plot(store, topic.removeprefix(f"{PLOTS_URI}/"))
        return GuideReply(summary="The picture is attached to this reply.", image_png=png)
    source, text = _read(topic, store)
    if start >= len(text):
        raise InputError(f"{source} has {len(text)} characters. Pass a smaller `offset`.")
    reply, end = GuideReply(summary=f"This is {source}.", text=text[start:]), len(text)
    while (size := size_of(reply)) > REPLY_BUDGET:
        end = _break_before(text, start + (end - start) * REPLY_BUDGET // size, start)
        rest = Next(why="The rest", tool=TOOL.name, arguments={"topic": source, "offset": end})
        summary = f"This is part of {source}: characters {start} to {end} of {len(text)}."
        reply = GuideReply(summary=summary, text=text[start:end], next=[rest])
    return reply

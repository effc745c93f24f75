"""Kernel names: shortening them, recognising collectives, and matching a user's filter."""

import hashlib
import re
import time
from collections import Counter
from collections.abc import Callable, Iterable
from functools import lru_cache

import regex

from stallwise.analysis.launches.wrappers import wrapped_name
from stallwise.schemas.collectives import COLLECTIVE
from stallwise.schemas.errors import InputError
from stallwise.schemas.plain_text import harmless
from stallwise.schemas.units import clip

MAX_NAME_CHARACTERS = 100
FILTER_BUDGET_S = 2.0  # for all kernels together
MAX_FILTER_CHARACTERS = 10_000
MAX_FILTER_REPEATS = 100_000
_COLLECTIVE = re.compile(COLLECTIVE)
_RUNTIME_COPIES = ("__amd_rocclr_copy", "__amd_rocclr_fill")  # hipMemcpy and hipMemset can run as kernels
_OPERATION = re.compile(r".Functor|.(?:_functor|_kernel_cuda|_kernel_impl|_kernel|Ops?|Impl)$")
_BRACKETS = re.compile(r"([<>\[\]])")
_WRAPPER = re.compile(r"gpu_kernel|(^|[AB])(Unary|Binary)Functor|^ReduceOp$|elementwise_kernel")


def is_collective(name: str) -> bool:
    return bool(_COLLECTIVE.match(_qualified_name(name)))


def why_passed_over(name: str) -> str | None:
    """What a kernel is, if it does none of the program's computing and so is never the default."""
    if is_collective(name):
        return "communication"
    return "the runtime's own copy or fill" if name.startswith(_RUNTIME_COPIES) else None


def function_name(name: str) -> str:
    """The function alone: no return type, namespace, template arguments or parameters."""
    return _qualified_name(name).rsplit("::", 1)[-1] or name


@lru_cache(maxsize=4096)
def _qualified_name(name: str) -> str:
    if name.startswith("(") and name.endswith(")") and "::" not in name:
        return name
    depth = 0
    kept: list[str] = []
    for piece in _BRACKETS.split(name.replace("(anonymous namespace)", "anonymous")):
        depth += piece in ("<", "[")
        if depth == 0:
            kept.append(piece)
        depth -= piece in (">", "]") and depth > 0
    outside = "".join(kept)
    words = (outside[:1] + outside[1:].partition("(")[0]).split()
    return words[-1] if words else ""


def _tagged(text: str, name: str, digits: int) -> str:
    return f"{text}#{hashlib.sha256(name.encode(errors='replace')).hexdigest()[:digits]}"


def _by_function(name: str) -> str:
    """Adds the operation to a generic template, as in `vectorized_elementwise_kernel<MulFunctor>`."""
    function = function_name(name)
    arguments = name.partition(function + "<")[2]
    words = dict.fromkeys(re.findall(r"\w+", arguments))
    operation = next((word for word in words if _OPERATION.search(word) and not _WRAPPER.search(word)), None)
    return clip(f"{function}<{operation}>" if operation else function, MAX_NAME_CHARACTERS)


def _readable(name: str) -> str:
    wrapped = wrapped_name(name, function_name(name))
    return clip(wrapped, MAX_NAME_CHARACTERS) if wrapped else _by_function(name)


def short_names(names: Iterable[str], shorten: Callable[[str], str] = _readable) -> dict[str, str]:
    """A short name for each kernel. Those that would be equal get a tag made from the full name."""
    short = readable = {name: shorten(harmless(name)) for name in names}
    for digits in (6, 16):  # among thousands of variants, six digits collide
        uses = Counter(short.values())
        short = {
            name: _tagged(readable[name], name, digits) if uses[text] > 1 else text for name, text in short.items()
        }
    return short


def compile_filter(pattern: str) -> "regex.Pattern[str]":
    if len(pattern) > MAX_FILTER_CHARACTERS:
        raise InputError(f"The kernel_filter regex is over {MAX_FILTER_CHARACTERS:,} characters. Use a shorter one.")
    repeats = 1
    for count in re.findall(r"\{0*(\d{1,12})", "".join(pattern.split())):  # the engine unrolls these as it compiles
        repeats *= max(int(count), 1)
    if repeats > MAX_FILTER_REPEATS:
        raise InputError(f"The kernel_filter regex repeats over {MAX_FILTER_REPEATS} times. Use a simpler one.")
    try:
        return regex.compile(pattern)
    except Exception as error:  # besides regex.error, the parser lets out ValueError, KeyError and others
        raise InputError(
            f"kernel_filter {clip(pattern, 80)!r} is not a valid regular expression ({error}). "
            "Escape brackets with a backslash, or pass a name that list_kernels shows."
        ) from None


def matching(pattern: str, short: dict[str, str]) -> list[str]:
    """The full names that a filter picks. A name exactly as we show it picks that kernel alone."""
    shown = harmless(pattern)
    if exact := [name for name, text in short.items() if shown in (text, harmless(name))]:
        return exact
    # A wrapper also answers to the short name of its own function, which saved commands may hold.
    has_wrapper = any(wrapped_name(name, function_name(name)) for name in short)
    alias = short_names(short, _by_function) if has_wrapper else short
    if exact := [name for name, text in alias.items() if shown == text]:
        return exact
    compiled = compile_filter(pattern)
    deadline = time.process_time() + FILTER_BUDGET_S

    def found_in(text: str) -> bool:
        if (left_s := deadline - time.process_time()) <= 0:
            raise TimeoutError
        return bool(compiled.search(text, timeout=left_s))

    try:
        return [name for name, text in short.items() if any(map(found_in, dict.fromkeys((text, alias[name], name))))]
    except (TimeoutError, MemoryError):
        raise InputError(f"The kernel_filter regex took over {FILTER_BUDGET_S:g} s. Use a simpler one.") from None

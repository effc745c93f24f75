"""From a file to the events of a Chrome trace. Only named fields are decoded: headers can hold secrets."""

import codecs
import json
import re
from pathlib import Path

import msgspec

from stallwise.backends.gzip_files import is_gzip, unpacked_chunks, unpacked_start
from stallwise.schemas.errors import DamagedError, InputError

MAX_TRACE_BYTES = 2 << 30  # once unpacked
MAX_COMPRESSION = 300  # real traces shrink 10 to 30 times
SMALL_BYTES = 128 << 20  # harmless, however well it was compressed
HEAD_BYTES = 64 << 10
MAX_STUMP_BYTES = 256
EVENTS_SAMPLED = 1000
MAX_PREAMBLE_BYTES = 128  # a trace under a line of other text is still known, so that its error can name the cause
MIN_FLOOD_BYTES = 4 << 20
SAMPLES, SAMPLE_BYTES = 128, 4096
MAX_USELESS_OBJECTS = 2_000_000
# Real traces have 2 to 5 JSON objects for each interval, of 60 bytes or more each.
MAX_OBJECTS_PER_INTERVAL = 20
MIN_OBJECT_BYTES = 30
NO_ARGS = msgspec.Raw(b"{}")

_HEADER_KEYS = (b'"deviceProperties"', b'"computeProperties"', b'"baseTimeNanoseconds"', b'"distributedInfo"')
_OWN_EVENTS = re.compile(
    rb'"(schemaVersion|/device:GPU:\d+[^"]*|/host:CPU|cpu_op|python_function|cuda_runtime|user_annotation|ac2g)"'
    rb'|"cat"\s*:\s*"([Kk]ernel|Operator|Runtime|gpu_memcpy)"'
)
_INTERVAL_KEYS = (b'"ph"', b'"name"', b'"tid"', b'"ts"', b'"dur"')
_JAX_GPU = b"device:GPU:"
_GPU_WORK = re.compile(rb'"(?i:kernel|(?:gpu_)?mem(?:cpy|set))"')
# Kineto has written names without escaping them, numbers that JSON lacks, and keys without a value.
# A name never reaches into the next event or over a hole of zeros, or the repair would swallow events.
_NAME = re.compile(r'("cat": "\w+", "name": )"((?:(?!"(?:ph|cat)":)[^\0]){0,4096}?)"(,\s*"pid": )')
_WRAPPED_ARGS = re.compile(rb'\{\s*"args"\s*:\s*\{')
_NO_VALUE = re.compile(r'(?<!\\)(":\s*)(?:-?(?:inf(?:inity)?|nan))?(?=\s*(?:,\s*"|\}))', re.I)


class Event(msgspec.Struct, gc=False):
    ph: str = ""
    cat: str | None = None
    name: str = ""
    pid: int | str | None = None
    tid: int | str | None = None
    ts: float | None = None
    dur: float | None = None
    id: int | str | None = None
    args: msgspec.Raw = NO_ARGS


class _Wrapped(msgspec.Struct):
    args: msgspec.Raw = NO_ARGS


class DeviceProperties(msgspec.Struct, rename="camel"):
    id: int | None = None
    name: str | None = None
    compute_major: int | None = None
    compute_minor: int | None = None
    num_sms: int | None = None
    warp_size: int | None = None
    max_threads_per_multiprocessor: int | None = None
    shared_mem_per_multiprocessor: int | None = None


class OldDeviceProperties(DeviceProperties):
    major: int | None = None
    minor: int | None = None
    multi_processor_count: int | None = None


class DistributedInfo(msgspec.Struct):
    rank: int | None = None
    world_size: int | None = None


class Document(msgspec.Struct, rename="camel"):
    trace_events: list[Event]
    base_time_nanoseconds: int | float = 0
    device_properties: list[DeviceProperties] | None = None
    compute_properties: list[OldDeviceProperties] | None = None
    distributed_info: DistributedInfo | None = None
    warnings: msgspec.Raw = msgspec.field(default=NO_ARGS, name="WARNING")  # Kineto's log; searched, never shown

    @property
    def devices(self) -> list[DeviceProperties]:
        return self.device_properties or [
            DeviceProperties(old.id, old.name, old.major, old.minor, old.multi_processor_count, old.warp_size)
            for old in self.compute_properties or []
        ]


def head_of(path: Path) -> bytes:
    """The start of its text, even if the file is cut."""
    return unpacked_start(path, HEAD_BYTES).removeprefix(codecs.BOM_UTF8).lstrip()


def is_trace(head: bytes) -> bool:
    """Of torch.profiler or JAX. Other tools write Chrome traces too, rocprof among them."""
    is_object = b"{" in head[:MAX_PREAMBLE_BYTES]
    if is_object and any(key in head for key in _HEADER_KEYS):
        return True
    has_events = (is_object and b'"traceEvents"' in head) or (head.startswith(b"[") and b'"ph"' in head)
    return has_events and _OWN_EVENTS.search(head) is not None


def _too_large(path: Path) -> InputError:
    return InputError(
        f"{path} is over the limit for a trace: {MAX_TRACE_BYTES >> 30} GiB of JSON, and {MAX_COMPRESSION} times "
        "its gzipped size. Record fewer steps; three are enough."
    )


def _unpacked(path: Path) -> bytearray:
    text = bytearray()
    for chunk, packed in unpacked_chunks(path):
        text += chunk
        if len(text) > min(MAX_TRACE_BYTES, max(SMALL_BYTES, MAX_COMPRESSION * packed)):
            raise _too_large(path)
    return text


def _decode(text: memoryview | str, is_bare_list: bool) -> Document:
    if is_bare_list:
        return Document(msgspec.json.decode(text, type=list[Event], strict=False))
    return msgspec.json.decode(text, type=Document, strict=False)


def _escaped(match: re.Match[str]) -> str:
    before, name, after = match.groups()
    try:
        msgspec.json.decode(f'{{"name": "{name}"}}')  # valid too if other keys lie between the name and the pid
    except msgspec.DecodeError:
        return before + json.dumps(name) + after
    return match[0]


def _repaired(text: memoryview) -> str:
    return _NO_VALUE.sub(r"\1null", _NAME.sub(_escaped, str(text, "utf-8", "replace")))


def unwrap_args(events: list[Event]) -> bool:
    """Perfetto's export puts each event's `args` inside another. Says whether this is one."""
    if not any(_WRAPPED_ARGS.match(event.args) for event in events[:: len(events) // EVENTS_SAMPLED + 1]):
        return False
    for event in events:
        if _WRAPPED_ARGS.match(event.args):
            event.args = msgspec.json.decode(event.args, type=_Wrapped).args
    return True


def damaged(path: Path, cause: object) -> InputError:
    return DamagedError(f"{path} is a damaged trace ({cause}). Export it again, and pass the file unedited.")


def no_gpu_work(path: Path) -> InputError:
    return InputError(
        f"{path} holds no GPU work: no kernel, copy or set was recorded. Check that the traced steps use the GPU "
        "and, with torch.profiler, that `activities` has ProfilerActivity.CUDA (on ROCm too) and that the "
        "schedule reached its active steps."
    )


def _cut_short(path: Path) -> InputError:
    return InputError(
        f"{path} is cut short: its JSON does not end. Let the program finish exporting it, or copy it again."
    )


def _refuse_if_cut(path: Path, text: bytes | memoryview) -> None:
    try:
        msgspec.json.decode(text, type=msgspec.Raw)
    except (msgspec.DecodeError, RecursionError) as error:
        if "truncated" in str(error):
            raise _cut_short(path) from None


def refuse_stump(path: Path, head: bytes) -> None:
    """JSON that was cut before it says whose it is."""
    if len(head) < MAX_STUMP_BYTES and head.startswith((b"{", b"[")):
        _refuse_if_cut(path, head)


def _refuse_flood(path: Path, data: bytes | bytearray, text: memoryview) -> None:
    """An event costs as much memory however little it says. These checks read little of a real trace."""
    if len(data) < MIN_FLOOD_BYTES:
        return
    stride = len(data) // SAMPLES
    sample = b"".join(data[at : at + min(SAMPLE_BYTES, stride)] for at in range(0, len(data), stride))
    objects = sample.count(b"{")
    usable = min(MAX_OBJECTS_PER_INTERVAL * min(map(sample.count, _INTERVAL_KEYS)), len(sample) // MIN_OBJECT_BYTES)
    if objects > usable and (estimate := objects * len(data) // len(sample)) > MAX_USELESS_OBJECTS:
        raise InputError(
            f"{path} holds about {estimate / 1e6:.0f} million events, and almost none is timed work: that is over the "
            f"limit of {MAX_USELESS_OBJECTS:,} such events. Pass the profiler's own file, unedited."
        )
    is_jax = data.find(_JAX_GPU, 0, HEAD_BYTES) >= 0
    if not (is_jax or data.rfind(b'"kernel"') >= 0 or _JAX_GPU in data or _GPU_WORK.search(text)):
        _refuse_if_cut(path, text)
        raise no_gpu_work(path)


def load(path: Path) -> Document:
    if path.stat().st_size > MAX_TRACE_BYTES:
        raise _too_large(path)
    data = _unpacked(path) if is_gzip(path) else path.read_bytes()
    text = memoryview(data)[len(codecs.BOM_UTF8) if data.startswith(codecs.BOM_UTF8) else 0 :]
    _refuse_flood(path, data, text)
    is_bare_list = bytes(text[:HEAD_BYTES]).lstrip().startswith(b"[")
    try:
        try:
            return _decode(text, is_bare_list)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            if isinstance(error, msgspec.ValidationError) or re.search("truncated|trailing characters", str(error)):
                raise
            return _decode(_repaired(text), is_bare_list)
    except (msgspec.DecodeError, RecursionError) as error:
        if "truncated" in str(error):
            raise _cut_short(path) from None
        if "trailing characters" in str(error):
            raise InputError(
                f"{path} goes on after its trace has ended: it holds several traces joined together, or other text "
                "below one. Save each trace to a file of its own, and pass one, or a folder with one for each rank."
            ) from None
        is_json = is_bare_list or bytes(text[:HEAD_BYTES]).lstrip().startswith(b"{")
        raise damaged(path, error if is_json else "other text comes before its JSON") from None

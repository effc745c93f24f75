"""Which files of a folder are traces, and whether they are of one run."""

import os
from collections.abc import Iterable, Mapping
from itertools import islice
from pathlib import Path

from stallwise.backends.folder_walk import files_by_folder
from stallwise.backends.timelines.chrome_trace.document import HEAD_BYTES, head_of, is_trace
from stallwise.backends.timelines.chrome_trace.events import Trace
from stallwise.backends.timelines.folders import listed, share_time
from stallwise.schemas.errors import InputError

MAX_STUMPS = 2000
XPLANE_SUFFIX = ".xplane.pb"
_TRACE_SUFFIXES = (".json", ".gz", ".tmp")  # Kineto renames its file once it is whole
_NAMED_AS_TRACES = (".trace.json", ".trace.json.gz")
_PERFETTO_COPY = "perfetto_trace.json.gz"  # JAX writes it beside the same trace
# The first place that has any traces decides.
_PLACES = ("*", "plugins/profile/*/*", "profile/*/*", "*/*")
_KERNEL_PROFILES = (
    *(".ncu-rep", "results.db", "results.csv", "kernel_trace.csv", "counter_collection.csv", "pmc_perf.csv"),
    *("agent_info.csv", "filenames.json", ".att"),
)


def xplane_refusal(path: Path) -> InputError:
    own = path.with_name(path.name.removesuffix(XPLANE_SUFFIX) + ".trace.json.gz")
    beside = own if own.is_file() else min(path.parent.glob("*trace.json.gz"), default=None)
    otherwise = f"Pass the {own.name} that jax.profiler writes beside it, or else the program as `command`"
    remedy = f"Pass {beside}" if beside else otherwise
    return InputError(f"{path} is in the format of JAX's and TensorFlow's profiler, which is not read. {remedy}.")


def is_trace_file(path: Path) -> bool:
    try:
        return is_trace(head_of(path))
    except OSError:
        return False


def _candidates(paths: Iterable[Path]) -> list[Path]:
    """Less the hidden files that macOS adds, and the gzipped copy that `gunzip -k` leaves."""
    files = [path for path in paths if path.suffix.lower() in _TRACE_SUFFIXES and not path.name.startswith("._")]
    return [path for path in files if path.is_file() and not _is_packed_copy(path)]


def _is_packed_copy(path: Path) -> bool:
    """gzip ends with the size of what it holds."""
    plain = path.with_suffix("")
    if path.suffix != ".gz" or plain.suffix != ".json" or not (is_trace_file(plain) and is_trace_file(path)):
        return False
    with path.open("rb") as file:
        file.seek(-4, os.SEEK_END)
        is_same_size = int.from_bytes(file.read(), "little") == plain.stat().st_size
    return is_same_size and head_of(path) == head_of(plain)


def _is_stump(path: Path) -> bool:
    """Too little of it is there to tell what it is."""
    try:
        head = head_of(path)
    except OSError:
        return True
    is_open = head[:1] in b"{[" and not head.rstrip().endswith((b"}", b"]"))
    return is_open and ".json" in path.suffixes and len(head) < HEAD_BYTES // 2


def traces_in(folder: Path) -> tuple[list[Path], list[Path], list[Path]]:
    """The traces, files beside them that are too damaged to tell, and copies of the traces.

    None beside a kernel profiler's files.
    """
    xplanes: list[Path] = []
    for place in _PLACES:
        paths = sorted(folder.glob(place))
        if any(path.name.endswith(_KERNEL_PROFILES) for path in paths):
            return [], [], []
        xplanes += [path for path in paths if path.name.endswith(XPLANE_SUFFIX)]
        files = _candidates(paths)
        if traces := [path for path in files if is_trace_file(path)]:
            patterns = {_without_digits(path) for path in traces}
            unknown = [
                path
                for path in sorted(set(files) - set(traces))
                if _without_digits(path) in patterns or path.name.endswith(_NAMED_AS_TRACES) or _is_stump(path)
            ]
            originals = [path for path in traces if path.name != _PERFETTO_COPY] or traces
            return originals, unknown, [*set(traces) - set(originals), *filter(_is_packed_copy, paths)]
    below = (path for files in files_by_folder(folder) for path in files if path.is_file())
    if (files := [path for path in islice(below, MAX_STUMPS) if path not in xplanes]) and all(map(_is_stump, files)):
        return [], files, []
    if xplanes:
        raise xplane_refusal(xplanes[0])
    return [], [], []


def _without_digits(path: Path) -> str:
    return "".join(character for character in path.name if not character.isdigit())


def overlap_in_time(traces: Iterable[Trace]) -> bool:
    spans = [
        (trace.base_ns + int(ops["start_ns"].min()), trace.base_ns + int(ops["end_ns"].max()))
        for trace in traces
        if trace.base_ns is not None and len(ops := trace.timeline.gpu_ops)
    ]
    return share_time(spans)


def require_one_run(traces: Mapping[Path, Trace], folder: Path) -> None:
    """Ranks that all differ are one run. Without ranks, so are processes that ran at once, and JAX's hosts."""
    ranks = {trace.rank for trace in traces.values()}
    if ranks != {None}:
        sizes = {trace.world_size for trace in traces.values()} - {None}
        is_one_run = None not in ranks and len(ranks) == len(traces) and len(sizes) < 2
    elif all(trace.base_ns is None for trace in traces.values()):
        parents = {path.resolve().parent for path in traces}
        is_one_run = len(parents) == 1 and parents.pop().parent.name == "profile"
    else:
        is_one_run = len({trace.pid for trace in traces.values()}) == len(traces) and overlap_in_time(traces.values())
    if len(traces) > 1 and not is_one_run:
        raise InputError(
            f"{folder} holds traces of separate runs or recordings, not one for each rank: {listed(traces, folder)}. "
            "Pass one file, or a folder with one file for each rank."
        )

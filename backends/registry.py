"""Every reader and collector. Nothing else imports a vendor's package."""

from pathlib import Path

from stallwise.backends.amd import backend as amd
from stallwise.backends.gzip_files import is_gzip, read_gzip
from stallwise.backends.interfaces import Collector, Reader
from stallwise.backends.left_out import captures_left_out, nearest_first, refuse_known_inside
from stallwise.backends.nvidia import backend as nvidia
from stallwise.backends.other_formats import head_of, refuse_archive, refuse_known_format
from stallwise.backends.timelines import chrome_trace
from stallwise.schemas.capture import CaptureRequest
from stallwise.schemas.errors import InputError
from stallwise.schemas.profile import Profile
from stallwise.schemas.vendors import TRAITS, Vendor

CHROME_TRACES = Reader(chrome_trace.read, recognises=chrome_trace.is_trace_file)
# Tried in this order. A thread trace wins over the tables beside it. AMD's tables can be huge, and are known by their
# first lines; ncu's and nsys's may lie under much program output, so they come last.
READERS: list[Reader] = [
    nvidia.REPORTS,
    nvidia.TIMELINES,
    nvidia.LAUNCH_FILES,
    CHROME_TRACES,
    nvidia.NSIGHT_SYSTEMS,
    amd.THREAD_TRACES,
    amd.TABLES,
    nvidia.EXPORTS_AND_FOLDERS,
    nvidia.NSYS_SUMMARIES,
]
COLLECTORS: dict[Vendor, Collector] = {each.vendor: each for each in (nvidia.NCU, amd.ROCPROFV3)}
MAX_FILE_BYTES = 16 << 30


def _check_file(path: Path) -> None:
    if not path.is_file():
        raise InputError(f"{path} is not a regular file or a folder. Save the capture to a file and pass that.")
    if not (size := path.stat().st_size):
        raise InputError(f"{path} is empty: the profiler wrote nothing. Check its log and capture again.")
    if size > MAX_FILE_BYTES:
        raise InputError(f"{path} is over the limit of {MAX_FILE_BYTES >> 30} GiB. Capture fewer launches.")
    refuse_archive(path, head_of(path))


def _not_recognised(path: Path) -> InputError:
    if not path.is_dir():
        refuse_known_format(path)
    elif inside := captures_left_out(path, READERS):
        return InputError(f"{path} is not itself a capture's folder, but holds {inside}. Pass one of these.")
    else:
        refuse_known_inside(path)
    return InputError(
        f"{path} is not recognised as a profiler's output. Pass an .ncu-rep report or one of ncu's CSV or text "
        "exports, a trace from torch.profiler, Nsight Systems or JAX, or a file or folder that rocprofv3 wrote; "
        "text must be UTF-8 and keep its header row."
    )


def _read_packed(path: Path) -> Profile:
    profile = read_gzip(path, read_capture)
    if beside := sorted(each.name for each in companions(path) if each.is_file() and each.name != path.stem):
        profile.notes.append(
            f"{path.name} was read without {', '.join(beside)}. Unpack the files to read them together."
        )
    return profile


def read_capture(path: Path, own: bool = False) -> Profile:
    """A folder of our `own` making holds only what belongs there."""
    if not path.is_dir():
        _check_file(path)
        if is_gzip(path):
            return CHROME_TRACES.read(path) or _read_packed(path)
    for reader in nearest_first(path, READERS) if path.is_dir() and not own else READERS:
        if profile := reader.read(path):
            if path.is_dir() and not own and (unused := captures_left_out(path, READERS, profile.files)):
                profile.notes.insert(
                    0, f"The folder also holds captures that were left out: {unused}. Pass each alone."
                )
            return profile
    raise _not_recognised(path)


def companions(path: Path) -> list[Path]:
    return [each for reader in READERS for each in reader.companions(path)]


def collector_for(vendor: Vendor, request: CaptureRequest) -> Collector:
    """Refuses another vendor's options."""
    own = COLLECTORS[vendor]
    for other in COLLECTORS.values():
        if given := [name for name in other.options if name not in own.options and getattr(request, name) is not None]:
            raise InputError(
                f"{', '.join(given)} applies only to {TRAITS[other.vendor].name} GPUs. "
                f"Leave it out on {TRAITS[vendor].name}."
            )
    return own

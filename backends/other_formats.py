"""Files that users take for captures and no reader opens: what each is, and what to do next."""

import re
from pathlib import Path

from stallwise.schemas.errors import InputError

HEAD_BYTES = 4096
_UNPACK = "Unpack it ({}), and pass the capture inside."
_RUN_IT = "It holds no measurements: pass the program that launches its kernels as `command`."
_DESCRIBE_IT = "Or pass a launch.json with its gpu, binary, kernel, grid, block and arguments."
_SAVE_AGAIN = "Pass the file that the profiler wrote."
_EXPORT_TRACE = "Pass what torch.profiler's export_chrome_trace writes."
_RECORD = "Pass the program as `command`, or record it with {}, and pass that trace."
_PROTON = ("a profile by Triton's Proton", _RECORD.format("torch.profiler or `nsys profile`"))
_TENSORFLOW = ("a file of TensorFlow's profiler", _RECORD.format("`nsys profile` or rocprofv3"))

# Refused before any reader: one could find a header inside an archive, or trust a pointer's name.
_WRAPPED = [
    (rb"PK\x03\x04.*(\[Content_Types\]|xl/|opendocument)", "an office document", "Save its sheet as CSV in UTF-8."),
    (rb"PK\x03\x04.*data\.pkl", "a PyTorch checkpoint", _RUN_IT),
    (rb"PK(\x03\x04|\x05\x06)", "a zip archive", _UNPACK.format("unzip")),
    (rb".{257}ustar", "a tar archive", _UNPACK.format("tar -xf")),
    (rb"\W*version https://git-lfs", "a Git LFS pointer, not the file itself", "Run `git lfs pull`."),
    (rb"\S*/annex/objects/", "a git-annex pointer, not the file itself", "Run `git annex get`."),
]
# Some would pass for traces of torch.profiler or JAX.
_OTHER_PROFILES = [
    (
        rb'# Bottleneck Analysis Report|\{\s*"otherData":\s*\{\s*"writtenBy":\s*"stallwise',
        "a file of write_report, made for reading",
        "Pass the capture or the profile_id that the report was made from.",
    ),
    (rb'\[\s*\{(?=.*"children"\s*:).*"frame"\s*:\s*\{', *_PROTON),
    (rb'\{(?=.*"traceEvents").*"call_stack"\s*:\s*\[\s*("ROOT"|\])', *_PROTON),
    (rb'\{(?=.*"traceEvents").*("name"\s*:\s*"Allocators"|"cat"\s*:\s*"Op")', *_TENSORFLOW),
    (
        rb'[\[{].*"pid"\s*:\s*"(CPU|CUDA) [Ff]unctions"',
        "a trace of PyTorch's old autograd profiler, which times operators and records no kernel",
        "Record it with torch.profiler.profile and ProfilerActivity.CUDA, or pass the program as `command`.",
    ),
]
_OTHER_PROFILES_BY_NAME = [
    (r"hatchet|hatchet_msgpack|chrome_trace", *_PROTON),
    (
        r"(overview_page|input_pipeline|tensorflow_stats|kernel_stats)\.pb|memory_profile\.json\.gz|profile-empty",
        *_TENSORFLOW,
    ),
]
_BY_CONTENT = [
    (rb"\xfd7zXZ\0", "compressed with xz", _UNPACK.format("tar -xf for a .tar.xz, else xz -d")),
    (rb"BZh\d", "compressed with bzip2", _UNPACK.format("tar -xf for a .tar.bz2, else bunzip2")),
    (rb"\x28\xb5\x2f\xfd", "compressed with Zstandard", _UNPACK.format("tar -xf for a .tar.zst, else zstd -d")),
    (rb"7z\xbc\xaf", "a 7-Zip archive", _UNPACK.format("7z x")),
    (rb"Rar!", "a RAR archive", _UNPACK.format("unrar x")),
    (rb"\x7fELF.{14}\xbe\0|\x50\xed\x55\xba", "compiled CUDA code (a cubin or fatbin)", f"{_RUN_IT} {_DESCRIBE_IT}"),
    (rb"\x7fELF.{14}\xe0\0|__CLANG_OFFLOAD_BUNDLE__", "compiled AMD code (a code object)", _RUN_IT),
    (rb"\x7fELF|#!", "a program or a library", _RUN_IT),
    (rb"\xd0\xcf\x11\xe0", "an office document", "Save its sheet as CSV in UTF-8."),
    (rb"\x89PNG|\xff\xd8\xff|GIF8|%PDF", "a picture or a PDF", _SAVE_AGAIN),
    (rb"\xff\xfe|\xfe\xff", "text in UTF-16, as PowerShell's > writes it", "Save it as UTF-8."),
    (rb"(?i:\W*(!doctype )?html)", "an HTML page, as a browser saves in place of a download", _SAVE_AGAIN),
    (rb".*==\d+== (NVPROF|Profiling)", "the output of nvprof", "Profile the program with `command`, or with ncu."),
    (rb".*Self CPU %", "torch.profiler's table of totals", _EXPORT_TRACE),
    (rb'.*"traceEvents".*"BeginNs"', "legacy rocprof's trace for a browser", "Pass the CSV file of the same name."),
]
_BY_NAME = [
    *_OTHER_PROFILES_BY_NAME,
    (r"cu|cuh|hip|c|cc|cpp|py|ptx|s|sass", "source code", _RUN_IT),
    (r"pftrace|perfetto-trace|otf2", "a Perfetto or OTF2 trace", "Run rocprofv3 with `--output-format csv`."),
    (r"pickle|pkl", "a pickle, such as a memory snapshot", _EXPORT_TRACE),
    (r"qdstrm", "an unfinished recording of Nsight Systems", "Convert it with QdstrmImporter, and pass the report."),
    (r"nvvp|nvprof", "a recording of nvprof", "Profile the program with `command`, or with nsys."),
    (r"rpd", "a trace of rocmProfileData", "Run rocprofv3 with `--kernel-trace`."),
]


def head_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(HEAD_BYTES)


def _refuse(path: Path, head: bytes, formats: list[tuple[bytes, str, str]]) -> None:
    for pattern, what, remedy in formats:
        if re.match(pattern, head, re.S):
            raise InputError(f"{path} is {what}. {remedy}")


def refuse_archive(path: Path, head: bytes) -> None:
    _refuse(path, head, _WRAPPED)


def refuse_wrapped(path: Path) -> None:
    refuse_archive(path, head_of(path))
    if path.name.lower().endswith((".tar.gz", ".tgz", ".tar.xz", ".tar.bz2", ".tar.zst")):
        raise InputError(f"{path} is a tar archive. {_UNPACK.format('tar -xf')}")


def _refuse_by_name(path: Path, formats: list[tuple[str, str, str]]) -> None:
    for suffixes, what, remedy in formats:
        if re.search(rf"\.({suffixes})$", path.name, re.I):
            raise InputError(f"{path} is named as {what}. {remedy}")


def refuse_other_profile(path: Path, head: bytes) -> None:
    _refuse(path, head, _OTHER_PROFILES)


def refuse_in_folder(path: Path) -> None:
    """What a folder without a capture holds in its place. Its programs and sources are beside the point."""
    refuse_wrapped(path)
    refuse_other_profile(path, head_of(path))
    _refuse_by_name(path, _OTHER_PROFILES_BY_NAME)


def refuse_known_format(path: Path) -> None:
    _refuse(path, head_of(path), _BY_CONTENT)
    _refuse_by_name(path, _BY_NAME)

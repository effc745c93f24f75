"""Compiles the injection library on the GPU's machine, once for each version of its source and kind of machine."""

import hashlib
import tempfile
from importlib import resources
from pathlib import Path

from stallwise.backends.failures import quote
from stallwise.hosts.local import Host
from stallwise.schemas.errors import CaptureError

COMPILERS = ("cc", "gcc", "clang")
COMPILE_TIMEOUT_S = 120.0
LIBRARY = "libstallwise_timeline.so"
# nodelete: the driver and NVTX may close the library while its thread and handlers live on.
_OPTIONS = ("-std=gnu11", "-O1", "-shared", "-fPIC", "-fvisibility=hidden", "-pthread", "-Wl,-z,nodelete")
_HOOK_SOURCES = (
    "torch_hook.cpp",
    "torch_hook.h",
)  # the library compiles them, once it sees which PyTorch the program has
_HASH_DIGITS = 16


def find_compiler(host: Host) -> str | None:
    return next(filter(None, map(host.find, COMPILERS)), None)


def _sources() -> dict[str, bytes]:
    folder = resources.files("stallwise.backends.nvidia.cupti")
    return {file.name: file.read_bytes() for file in folder.iterdir() if file.name.endswith((".c", ".cpp", ".h"))}


def build_library(compiler: str, host: Host, cache: Path) -> Path:
    """`cache` must be in the store, which is all that a launcher's far side shares with us."""
    sources = _sources()
    machine = host.ask([host.python, "-ISc", "import platform; print(platform.machine(), platform.libc_ver())"])
    key = hashlib.sha256(repr((sorted(sources.items()), _OPTIONS, machine.output)).encode()).hexdigest()
    library = cache / f"cupti-{key[:_HASH_DIGITS]}" / LIBRARY
    if library.exists():
        return library
    host.progress("Compiling the timeline collector")
    library.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=library.parent) as scratch:
        for name, text in sources.items():
            Path(scratch, name).write_bytes(text)
        units = [f"{scratch}/{name}" for name in sorted(sources) if name.endswith(".c")]
        built = Path(scratch, LIBRARY)
        finished = host.ask([compiler, *_OPTIONS, *units, "-o", str(built), "-ldl"], COMPILE_TIMEOUT_S)
        if finished.code or not built.exists():
            raise CaptureError(
                f"{compiler} could not compile the timeline collector. Install the C library's headers (libc6-dev or "
                f"glibc-devel). It said: {quote(finished.output)}"
            )
        for name in _HOOK_SOURCES:
            Path(scratch, name).replace(library.with_name(name))
        built.replace(library)
    return library

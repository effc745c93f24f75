"""The bundled program: what is known about it, and building and timing it where the GPU is."""

import re
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import resources
from pathlib import Path

from pydantic import BaseModel

from stallwise.backends.failures import TAIL_LINES, quote
from stallwise.hosts.local import Host
from stallwise.hosts.standalone.supervise import Finished
from stallwise.schemas.errors import CaptureError

SOURCE = "transpose.cu"
KERNEL = "transpose"
CAUSE = "bank_conflict"
LAUNCHES = 40
ELEMENTS = 8192 * 8192  # each is read once, added to once and written once
MATRIX_BYTES = 4 * ELEMENTS
BLOCKS, THREADS = 256 * 256, 32 * 8
SHARED_BYTES = 4 * 32 * 32
UPLOADED_BYTES = 4 * 8192 * 512
COMPILE_TIMEOUT_S = 300.0
_FAULT_MARK = "// the fault"


@dataclass(frozen=True)
class Compiler:
    name: str
    toolkit: str
    roots: tuple[str, ...]  # variables that may name the toolkit's folder
    folders: tuple[str, ...]
    line_info: str
    target: Callable[[str], str]  # the option that builds for an architecture

    def find(self, host: Host) -> str:
        named = [f"{host.env[name]}/bin" for name in self.roots if host.env.get(name)]
        if path := host.find(self.name, [*named, *self.folders]):
            return path
        raise CaptureError(
            f"{self.name} was not found, so the test kernel cannot be built. Install {self.toolkit}, or put its bin "
            "folder on PATH. Profiling a program that is already built does not need it."
        )


COMPILERS = {
    "cuda": Compiler(
        name="nvcc",
        toolkit="the CUDA toolkit",
        roots=("CUDA_HOME", "CUDA_PATH"),
        folders=("/usr/local/cuda/bin", "/usr/local/cuda-*/bin", "/opt/cuda/bin"),
        line_info="-lineinfo",
        target=lambda arch: f"-gencode=arch={arch.replace('sm_', 'compute_')},code={arch}",
    ),
    "hip": Compiler(
        name="hipcc",
        toolkit="ROCm's HIP development packages",
        roots=("ROCM_PATH", "ROCM_HOME"),
        folders=("/opt/rocm/bin", "/opt/rocm/core/bin", "/opt/rocm/core-*/bin", "/opt/rocm-*/bin"),
        line_info="-gline-tables-only",
        target=lambda arch: f"--offload-arch={arch}",
    ),
}


class Measured(BaseModel):
    """What the runtime says without any profiler, and so an answer that owes nothing to one."""

    registers: int
    kernel_us: float
    copy_gbps: float


def source_text() -> str:
    return resources.files(__package__).joinpath(SOURCE).read_text("utf-8")


def faulty_line() -> str:
    """As `file:line`."""
    lines = enumerate(source_text().splitlines(), 1)
    return f"{SOURCE}:{next(number for number, line in lines if line.endswith(_FAULT_MARK))}"


def command(folder: Path, launches: int = LAUNCHES) -> list[str]:
    return [str(folder / KERNEL), str(launches)]


def _run(host: Host, argv: Sequence[str], timeout_s: float, log: Path) -> Finished:
    finished = host.ask(argv, timeout_s)
    with log.open("a", encoding="utf-8") as file:
        print(shlex.join(argv), finished.output, sep="\n", file=file)
    return finished


def _failure(who: str, finished: Finished, remedy: str) -> CaptureError:
    how = "did not end in time" if finished.timed_out else f"ended with code {finished.code}"
    tail = "\n".join(map(quote, finished.output.strip().splitlines()[-TAIL_LINES:])) or "(nothing)"
    return CaptureError(f"{who} {how}. {remedy} Its last output:\n{tail}")


def build(compiler: Compiler, archs: Sequence[str], host: Host, folder: Path) -> str:
    """Returns the compiler's version. `folder` must be in the store, which a launcher's remote side sees too."""
    path, log = compiler.find(host), folder / "compiler.log"
    (source := folder / SOURCE).write_text(source_text(), encoding="utf-8")
    said = _run(host, [path, "--version"], COMPILE_TIMEOUT_S, log).output
    options = ["-O3", compiler.line_info, *map(compiler.target, archs)]
    finished = _run(host, [path, *options, str(source), "-o", str(folder / KERNEL)], COMPILE_TIMEOUT_S, log)
    if finished.code or finished.timed_out:
        remedy = f"Check that it has a C++ compiler for the host, and is recent enough for {', '.join(archs)}."
        raise _failure(compiler.name, finished, remedy)
    version = re.search(r"\d+\.\d+\.\d+", said)
    return f"{compiler.name} {version[0]}" if version else compiler.name


def measure(host: Host, folder: Path) -> Measured:
    finished = _run(host, [*command(folder), "measure"], host.timeout_s, folder / "program.log")
    if finished.code or not (printed := re.search(r'\{"registers".*\}', finished.output)):
        remedy = "Check that the GPU has 1 GB of free memory, and that the driver is as recent as the compiler."
        raise _failure("Without any profiler, the test program", finished, remedy)
    return Measured.model_validate_json(printed[0])

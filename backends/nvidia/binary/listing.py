"""A kernel's SASS with its source lines, from NVIDIA's nvdisasm."""

import re
import subprocess
from dataclasses import dataclass, field
from importlib import metadata

from stallwise.backends.failures import quote
from stallwise.backends.nvidia.binary.cubin import COPY_AGAIN, Cubin, Kernel
from stallwise.schemas.errors import DamagedError, InputError
from stallwise.schemas.profile import Frame

PACKAGE = "nvidia-cuda-nvdisasm"
TIMEOUT_S = 120
OLDEST_ARCH = 75

_INSTRUCTION = re.compile(r"\s+/\*([0-9a-f]{4,})\*/\s+(.*?)\s*;")
_FRAME = re.compile(r'\s*//## File "(.*?)", line (\d+)( inlined at .*)?')
_LABEL_USE = re.compile(r"`\((.*?)\)")
_ANNOTATION = re.compile(r'\s*\(\*"(.*?)"\*\)')


@dataclass
class Listing:
    """By row. Branch targets are addresses, as ncu prints them."""

    addresses: list[int] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    frames: list[tuple[Frame, ...]] = field(default_factory=list)
    callees: dict[int, str] = field(default_factory=dict)  # the function that a row calls by name


def _nvdisasm() -> str:
    try:
        return str(next(file.locate() for file in metadata.files(PACKAGE) or () if file.name == "nvdisasm"))
    except (metadata.PackageNotFoundError, StopIteration):
        raise InputError(f"Reading a cubin needs NVIDIA's disassembler. Install it: pip install {PACKAGE}") from None


def disassemble(cubin: Cubin, kernel: Kernel, name: str) -> Listing:
    if int(kernel.arch.removeprefix("sm_")) < OLDEST_ARCH:
        raise InputError(f"{cubin.path} is for {kernel.arch}, and nvdisasm reads sm_{OLDEST_ARCH} and later. Use ncu.")
    # Its analysis of the data flow would take a third of the time.
    command = [_nvdisasm(), "-c", "-gi", "--no-dataflow", "-fun", str(kernel.symbol), str(cubin.path.absolute())]
    try:
        ran = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace", timeout=TIMEOUT_S
        )
    except subprocess.TimeoutExpired:
        raise InputError(f"nvdisasm took over {TIMEOUT_S} s for {cubin.path}. Build the kernel by itself.") from None
    listing = parse(ran.stdout, name)
    if ran.returncode or not listing.texts:
        raise DamagedError(
            f"nvdisasm cannot read {cubin.path}: {quote(ran.stderr) or 'it gave no code'}. If a newer compiler built "
            f"it, upgrade {PACKAGE}. Otherwise it is damaged. {COPY_AGAIN}"
        )
    return listing


def parse(printed: str, name: str) -> Listing:
    listing, labels = Listing(), dict[str, int]()
    chain: tuple[Frame, ...] = ()
    continues = False
    for line in printed.partition(f"\n{name}:\n")[2].partition("\n\t.section")[0].split("\n"):
        if instruction := _INSTRUCTION.match(line):
            listing.addresses.append(int(instruction[1], 16))
            listing.texts.append(" ".join(instruction[2].split()))
            listing.frames.append(chain)
            continues = False
        elif frame := _FRAME.fullmatch(line):
            chain = (*(chain if continues else ()), Frame(frame[1], int(frame[2]) or None))
            continues = bool(frame[3])
        elif line.endswith(":"):
            labels[line[:-1]] = len(listing.texts)
    addresses = {label: listing.addresses[row] for label, row in labels.items() if row < len(listing.addresses)}
    for row, text in enumerate(listing.texts):
        if "CALL" in text and (used := _LABEL_USE.search(text)) and not used[1].startswith(".L"):
            listing.callees[row] = used[1]
        listing.texts[row] = _LABEL_USE.sub(lambda used: hex(addresses.get(used[1], 0)), _ANNOTATION.sub("", text))
    return listing

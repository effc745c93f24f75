"""The cubins and the arguments that the library kept for one process. binaries.c describes their writer."""

import mmap
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from elftools.common.exceptions import ELFError
from elftools.elf.elffile import ELFFile

NOTES_SUFFIX = ".notes"


@dataclass(frozen=True)
class KeptLaunch:
    # The binaries that it may have run, each None if it was not kept. More than one means that nothing tells which.
    cubins: list[Path | None]
    dynamic_shared_bytes: int
    arguments: str
    allocations: list[tuple[int, int]]


def _notes(path: Path) -> Iterator[tuple[str, list[int], str]]:
    """Up to the last whole one."""
    with path.open(encoding="ascii", errors="replace") as file:
        for line in file:
            words, _, data = line.partition(":")
            if not data.endswith("\n"):
                return
            kind, *numbers = words.split()
            yield kind, [int(number, 16) for number in numbers], data.rstrip()


@dataclass
class _Modules:
    """Tells which module a function's handle belongs to. CUPTI numbers modules, and the driver gives them handles."""

    code_section: str
    live: dict[int, Path | None] = field(default_factory=dict)
    by_handle: dict[int, int] = field(default_factory=dict)
    _holds: dict[Path, bool] = field(default_factory=dict)

    def unload(self, number: int) -> None:
        self.live.pop(number, None)
        self.by_handle = {handle: own for handle, own in self.by_handle.items() if own != number}

    def _may_hold_kernel(self, number: int) -> bool:
        if (cubin := self.live[number]) is None:
            return True
        if cubin not in self._holds:
            with cubin.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
                self._holds[cubin] = content.find(f"{self.code_section}\0".encode()) >= 0
        return self._holds[cubin]

    def cubins_of(self, handle: int, loaded_in_call: int) -> list[Path | None]:
        """A library's modules are loaded late and out of sight, so they are told by their kernels, and by exclusion."""
        for number in (self.by_handle.get(handle), loaded_in_call):
            if number is not None and number in self.live and self._may_hold_kernel(number):
                found = [number]
                break
        else:
            taken = set(self.by_handle.values())
            found = [number for number in self.live if number not in taken and self._may_hold_kernel(number)]
        if len(found) == 1:
            self.by_handle[handle] = found[0]
        return list(dict.fromkeys(self.live[number] for number in found))


def kept_launches(notes: Path, symbol: str, correlations: Collection[int]) -> dict[int, KeptLaunch]:
    """By correlation. Those given must be all of this kernel's in the process."""
    modules, launches = _Modules(f".text.{symbol}"), {}
    for kind, numbers, data in _notes(notes) if notes.is_file() else ():
        match kind, numbers:
            case "loaded", [number, name]:
                modules.live[number] = notes.with_name(f"{name:x}.cubin") if name else None
            case "unloaded", [number]:
                modules.unload(number)
            case "handle", [number, handle]:
                modules.by_handle[handle] = number
            case "launch", [correlation, handle, loaded_in_call, shared_bytes, *ranges] if correlation in correlations:
                allocations = sorted(zip(ranges[::2], ranges[1::2], strict=True))
                cubins = modules.cubins_of(handle, loaded_in_call)
                launches[correlation] = KeptLaunch(cubins, shared_bytes, data, allocations)
    return launches


def _code_in(cubin: Path, symbol: str) -> bytes | Path:
    """A file that cannot be read equals no other."""
    with cubin.open("rb") as file, suppress(ELFError):
        if section := ELFFile(file).get_section_by_name(f".text.{symbol}"):
            return bytes(section.data())
    return cubin


def same_code(cubins: list[Path], symbol: str) -> bool:
    """A template's kernel is compiled into every file that uses it."""
    return len(cubins) == 1 or len({_code_in(cubin, symbol) for cubin in cubins}) == 1

"""What a cubin's sections say of one kernel."""

import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from stallwise.backends.nvidia.launches import INSTRUCTION_BYTES
from stallwise.schemas.errors import DamagedError, InputError
from stallwise.schemas.units import clip, first_few

MAX_CUBIN_BYTES = 512 << 20
MAX_INSTRUCTIONS = 100_000
COPY_AGAIN = "Copy it again, as a binary file, or build it with nvcc -cubin."

_HEADER = struct.Struct("<4s4xB9xH20xQI6xHHH")  # magic, ABI, machine, section table, flags, entry size, count, names
_SECTION = struct.Struct("<II16xQQ4xI")  # name, type, offset, size, further information
_SYMBOL = struct.Struct("<IBBH16x")  # name, kind, flags, section
_CUDA_MACHINE, _ENTRY = 190, 0x10
_NEW_ABI = 8  # which moves the architecture to the second byte of the flags
_SIZED = 4  # an attribute with a value of its own length
_PARAMETER_BANK, _STACK, _PARAMETER, _PARAMETER_V2, _REGISTERS = 0x0A, 0x12, 0x17, 0x45, 0x2F
_JUMP_TABLES = 0x34
_UNBOUNDED = 0xFFFFFFFF
_LARGE_PARAMETER_BYTES = 0xFFFF


@dataclass(frozen=True)
class Kernel:
    symbol: int  # its place in the table of symbols
    arch: str
    registers: int | None
    stack_bytes: int | None
    shared_bytes: int  # declared in the source, and what the driver reserves if the binary includes that
    includes_reserved_shared: bool
    parameter_base: int  # in constant bank 0
    parameters: list[tuple[int, int]]  # the offset and the size of each
    constants: bytes  # bank 2, which the compiler fills
    external_functions: frozenset[str]
    jump_tables: dict[int, list[int]]  # the addresses that each indirect branch can reach, by its own

    @property
    def parameter_bytes(self) -> int:
        return max((offset + size for offset, size in self.parameters), default=0)


def _jump_tables(value: bytes) -> dict[int, list[int]]:
    tables, words = {}, [word for (word,) in struct.iter_unpack("<I", value)]
    while words:
        branch, _, count, *words = words
        tables[branch], words = words[:count], words[count:]
    return tables


class Cubin:
    """Its tables are read here because a library's has 10,000 sections, for which pyelftools takes seconds."""

    def __init__(self, path: Path) -> None:
        self.path = path
        if not path.is_file():
            raise InputError(f"The launch's binary, {clip(str(path), 300)}, is missing. Put it beside the launch file.")
        if path.stat().st_size > MAX_CUBIN_BYTES:
            raise InputError(f"{path} is over the limit of {MAX_CUBIN_BYTES >> 20} MiB. Build the kernel by itself.")
        self._data = path.read_bytes()
        try:
            magic, abi, machine, table, flags, entry, count, names = _HEADER.unpack_from(self._data)
            if magic != b"\x7fELF" or machine != _CUDA_MACHINE:
                raise InputError(
                    f"{path} is not a cubin. Build one with nvcc -cubin, or take it out of a program or a fatbin with "
                    "cuobjdump -xelf all."
                )
            headers = [_SECTION.unpack_from(self._data, table + entry * place) for place in range(count)]
            self._sections = {self._text(headers[names][2] + name): rest for name, _, *rest in headers}
            symbols = list(_SYMBOL.iter_unpack(self._section(".symtab")))
            strings = self._sections[".strtab"][0]
            self._symbols = [(self._text(strings + name), other, section) for name, _, other, section in symbols]
        except (struct.error, LookupError, ValueError):
            raise self.damaged() from None
        self.arch = f"sm_{flags >> 8 * (abi >= _NEW_ABI) & 0xFF}"

    def damaged(self) -> DamagedError:
        return DamagedError(f"{self.path} is damaged or cut short. {COPY_AGAIN}")

    def _text(self, start: int) -> str:
        return self._data[start : self._data.index(0, start)].decode(errors="replace")

    def _section(self, name: str) -> bytes:
        offset, size, _ = self._sections.get(name, (0, 0, 0))
        if offset + size > len(self._data):
            raise ValueError
        return self._data[offset : offset + size]

    def _attributes(self, section: str) -> Iterator[tuple[int, bytes]]:
        data, at = self._section(section), 0
        while at < len(data):
            form, attribute, size = struct.unpack_from("<BBH", data, at)
            size *= form == _SIZED
            yield attribute, data[at + 4 : at + 4 + size]
            at += 4 + size

    @property
    def kernel_names(self) -> list[str]:
        return [name for name, flags, _ in self._symbols if flags & _ENTRY and f".text.{name}" in self._sections]

    def kernel(self, name: str) -> Kernel:
        if name not in self.kernel_names:
            known = first_few([clip(each, 80) for each in self.kernel_names], 8, counted=True) or "none"
            raise InputError(
                f"{self.path} holds no kernel {clip(name, 80)!r}. Set `kernel` to one of its own: {known}."
            )
        try:
            if len(self._section(f".text.{name}")) > MAX_INSTRUCTIONS * INSTRUCTION_BYTES:
                raise InputError(f"{clip(name, 80)} is over the limit of {MAX_INSTRUCTIONS:,} instructions. Use ncu.")
            return self._kernel(name)
        except (struct.error, ValueError):
            raise self.damaged() from None

    def _kernel(self, name: str) -> Kernel:
        symbol = next(place for place, each in enumerate(self._symbols) if each[0] == name and each[1] & _ENTRY)
        figures = {
            attribute: struct.unpack("<II", value)[1]
            for attribute, value in self._attributes(".nv.info")
            if attribute in (_REGISTERS, _STACK) and struct.unpack("<II", value)[0] == symbol
        }
        base, parameters, jump_tables = 0, {}, dict[int, list[int]]()
        for attribute, value in self._attributes(f".nv.info.{name}"):
            if attribute == _PARAMETER_BANK:
                base = struct.unpack("<IHH", value)[1]
            elif attribute == _JUMP_TABLES:
                jump_tables |= _jump_tables(value)
            elif attribute in (_PARAMETER, _PARAMETER_V2):
                _, ordinal, offset, packed = struct.unpack("<IHHI", value)
                parameters[ordinal] = (
                    offset,
                    packed >> 18 if attribute == _PARAMETER else packed & _LARGE_PARAMETER_BYTES,
                )
        undefined = {each for each, _, section in self._symbols if each and not section and each[0] != "."}
        return Kernel(
            symbol,
            self.arch,
            figures.get(_REGISTERS) or self._sections[f".text.{name}"][2] >> 24 or None,
            None if figures.get(_STACK) == _UNBOUNDED else figures.get(_STACK),
            self._sections.get(f".nv.shared.{name}", (0, 0))[1],
            any(each.startswith(".nv.reservedSmem") for each, _, _ in self._symbols),
            base,
            [parameters[ordinal] for ordinal in sorted(parameters)],
            self._section(f".nv.constant2.{name}"),
            frozenset(each for each in undefined if not re.match(r"__U[A-Z]+", each)),
            jump_tables,
        )

    @property
    def line_tables(self) -> bytes:
        return self._section(".debug_line")

"""A cubin's DWARF line table. pyelftools reads its header, but skips NVIDIA's opcode for inlined calls."""

import io
import posixpath
from collections.abc import Iterator
from typing import Any, NamedTuple

from elftools.dwarf.structs import DWARFStructs

from stallwise.schemas.profile import Frame

MAX_CHAIN_FRAMES = 64

_COPY, _ADVANCE_PC, _ADVANCE_LINE, _SET_FILE, _CONST_ADD_PC, _FIXED_ADVANCE_PC = 1, 2, 3, 4, 8, 9
_END_SEQUENCE = 1  # extended, like the next
_INLINED_CALL = 0x90  # its first operand numbers the row of the call, from 1; 0 means none
_SET_ADDRESS_BYTES = 3  # of the opcode, before the address


class LineRow(NamedTuple):
    address: int
    chain: tuple[Frame, ...]  # innermost first


def headers(table: bytes) -> Iterator[tuple[Any, int]]:
    """Each unit's header and the offset of its end. Reading past the last raises `ConstructError`."""
    stream = io.BytesIO(table)
    header_format = DWARFStructs(little_endian=True, dwarf_format=32, address_size=8).Dwarf_lineprog_header
    while True:
        start = stream.tell()
        header = header_format.parse_stream(stream)
        end = start + 4 + header["unit_length"]
        yield header, end
        stream.seek(end)


def paths_in(header: Any) -> Iterator[bytes]:
    folders = [b"", *header["include_directory"]]
    return (posixpath.join(folders[entry.dir_index], entry.name) for entry in header["file_entry"])


def read_sequence(table: bytes, address_at: int) -> list[LineRow]:
    """The rows of the sequence whose first address stands at this offset of `.debug_line`."""
    header, end = next((header, end) for header, end in headers(table) if address_at < end)
    return _Sequence(header, io.BytesIO(table[address_at - _SET_ADDRESS_BYTES : end])).run()


class _Sequence:
    def __init__(self, header: Any, program: io.BytesIO) -> None:
        self._header, self._program = header, program
        self._files = {
            number: posixpath.normpath(path).decode(errors="replace") for number, path in enumerate(paths_in(header), 1)
        }
        self._rows: list[LineRow] = []
        self._address, self._file, self._line, self._call = 0, 1, 1, 0

    def run(self) -> list[LineRow]:
        while True:
            opcode = self._byte()
            if opcode >= self._header["opcode_base"]:
                self._advance(opcode)
                self._line += (
                    self._header["line_base"] + (opcode - self._header["opcode_base"]) % self._header["line_range"]
                )
                self._emit()
            elif opcode:
                self._standard(opcode)
            elif self._extended() == _END_SEQUENCE:
                return self._rows

    def _standard(self, opcode: int) -> None:
        if opcode == _COPY:
            self._emit()
        elif opcode == _ADVANCE_PC:
            self._address += self._number() * self._header["minimum_instruction_length"]
        elif opcode == _ADVANCE_LINE:
            self._line += self._number(signed=True)
        elif opcode == _SET_FILE:
            self._file = self._number()
        elif opcode == _CONST_ADD_PC:
            self._advance(255)
        elif opcode == _FIXED_ADVANCE_PC:
            self._address += int.from_bytes(self._program.read(2), "little")
        else:
            for _ in range(self._header["standard_opcode_lengths"][opcode - 1]):
                self._number()

    def _extended(self) -> int:
        length = self._number()
        end = self._program.tell() + length
        opcode = self._byte()
        if opcode == _INLINED_CALL:
            self._call = self._number()
        self._program.seek(end)
        return opcode

    def _advance(self, special_opcode: int) -> None:
        steps = (special_opcode - self._header["opcode_base"]) // self._header["line_range"]
        self._address += steps * self._header["minimum_instruction_length"]

    def _emit(self) -> None:
        callers = self._rows[self._call - 1].chain[1 - MAX_CHAIN_FRAMES :] if self._call else ()
        self._rows.append(LineRow(self._address, (Frame(self._files[self._file], self._line or None), *callers)))

    def _byte(self) -> int:
        return self._program.read(1)[0]

    def _number(self, signed: bool = False) -> int:
        """LEB128."""
        value = shift = 0
        while True:
            byte = self._byte()
            value |= (byte & 0x7F) << shift
            shift += 7
            if byte < 0x80:
                return value - (1 << shift) if signed and byte & 0x40 else value

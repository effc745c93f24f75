"""AMDGPU code objects: what each kernel needs, from the metadata note, and source lines, from DWARF."""

import posixpath
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from io import BytesIO
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from elftools.dwarf.ranges import BaseAddressEntry
from elftools.elf.elffile import ELFFile

from stallwise.schemas.errors import DamagedError, InputError
from stallwise.schemas.profile import Frame

MAX_OBJECT_BYTES = 1 << 30
_EM_AMDGPU = 224
_NT_AMDGPU_METADATA = 32


@dataclass(frozen=True)
class Kernel:
    """None is a figure that the object does not state."""

    name: str  # mangled
    address: int | None  # of its first instruction, as thread traces and PC samples count
    size_bytes: int | None
    vector_registers: int | None  # on gfx90a and later, the accumulation registers are included
    scalar_registers: int | None
    lds_bytes: int | None  # static only: a launch can add more
    scratch_bytes: int | None  # per thread
    wave_size: int | None


class _Span(NamedTuple):
    """Addresses that belong to one line, or to a function inlined at that line."""

    begin: int
    end: int
    frame: Frame
    inner: "list[_Span]"  # the calls inlined within it, in address order


@dataclass(eq=False)
class CodeObject:
    path: Path
    arch: str | None  # gfx942
    kernels: dict[str, Kernel]
    _elf: Any = field(repr=False)

    def frames(self, address: int) -> tuple[Frame, ...]:
        """The line of an instruction, then the calls that it was inlined through. Empty without line information."""
        lines, calls = self._spans
        if not (line := _span_at(lines, address)):
            return ()
        callers = []
        while call := _span_at(calls, address):
            callers.append(call.frame)
            calls = call.inner
        return (line.frame, *reversed(callers))

    def kernel_at(self, address: int) -> Kernel | None:
        for kernel in self.kernels.values():
            if kernel.address is not None and 0 <= address - kernel.address < (kernel.size_bytes or 1):
                return kernel
        return None

    @cached_property
    def _spans(self) -> tuple[list[_Span], list[_Span]]:
        lines: list[_Span] = []
        calls: list[_Span] = []
        with _reading(self.path):
            # An object that is not linked yet has no addresses to look up.
            if self._elf["e_type"] == "ET_REL" or not self._elf.has_dwarf_info(strict=True):
                return lines, calls
            dwarf = self._elf.get_dwarf_info(relocate_dwarf_sections=False, follow_links=False)
            for unit in dwarf.iter_CUs():
                if program := dwarf.line_program_for_CU(unit):
                    files = _files(unit, program)
                    lines += _lines(program, files)
                    calls += _calls(unit.get_top_DIE(), files)
        return _in_order(lines), _in_order(calls)


def is_code_object(path: Path) -> bool:
    with path.open("rb") as file:
        head = file.read(20)
    return head[:4] == b"\x7fELF" and int.from_bytes(head[18:], "little") == _EM_AMDGPU


def read_code_object(path: Path) -> CodeObject:
    """Raises InputError for anything but a sound code object; so can `frames`, which reads DWARF on first use."""
    with _reading(path):
        if not is_code_object(path):
            raise InputError(f"{path} is not an AMDGPU code object. Pass a *_code_object_id_*.out or .hsaco file.")
        if path.stat().st_size > MAX_OBJECT_BYTES:
            raise InputError(f"{path} is over the limit of {MAX_OBJECT_BYTES >> 20} MiB. Build the kernel on its own.")
        elf = ELFFile(BytesIO(path.read_bytes()))
        notes = list(_metadata(elf))
        functions = _functions(elf)
        kernels = [_kernel(entry, functions) for note in notes for entry in note.get("amdhsa.kernels", [])]
        target = next((note["amdhsa.target"] for note in notes if "amdhsa.target" in note), "")
        arch = target.partition("--")[2].partition(":")[0]  # amdgcn-amd-amdhsa--gfx942:xnack-
    return CodeObject(path, arch or None, {kernel.name: kernel for kernel in kernels}, elf)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check its path and mode.") from None
    except Exception as error:  # pyelftools fails on damaged input with errors of every kind
        raise DamagedError(f"The code object {path} is cut short or damaged. Copy or capture it again.") from error


def _metadata(elf: Any) -> Iterator[dict[str, Any]]:
    for section in elf.iter_sections("SHT_NOTE"):
        for note in section.iter_notes():
            if note["n_name"] == "AMDGPU" and note["n_type"] == _NT_AMDGPU_METADATA:
                yield msgspec.msgpack.decode(note["n_descdata"], type=dict[str, Any])


def _functions(elf: Any) -> dict[str, tuple[int, int]]:
    """Address and size by name. A stripped object still has its kernels among the dynamic symbols."""
    return {
        symbol.name: (symbol["st_value"], symbol["st_size"])
        for kind in ("SHT_DYNSYM", "SHT_SYMTAB")
        for table in elf.iter_sections(kind)
        for symbol in table.iter_symbols()
        if symbol["st_info"]["type"] == "STT_FUNC"
    }


def _kernel(entry: dict[str, Any], functions: dict[str, tuple[int, int]]) -> Kernel:
    def figure(key: str) -> int | None:
        return int(entry[key]) if key in entry else None

    name = entry[".symbol"].removesuffix(".kd")
    address, size = functions.get(name, (None, None))
    return Kernel(
        name=name,
        address=address,
        size_bytes=size,
        vector_registers=figure(".vgpr_count"),
        scalar_registers=figure(".sgpr_count"),
        lds_bytes=figure(".group_segment_fixed_size"),
        scratch_bytes=figure(".private_segment_fixed_size"),
        wave_size=figure(".wavefront_size"),
    )


def _in_order(spans: list[_Span]) -> list[_Span]:
    return sorted((span for span in spans if span.begin < span.end), key=lambda span: span.begin)


def _span_at(spans: list[_Span], address: int) -> _Span | None:
    after = bisect_right(spans, address, key=lambda span: span.begin)
    return spans[after - 1] if after and address < spans[after - 1].end else None


def _value(die: Any, attribute: str, default: Any = None) -> Any:
    return die.attributes[attribute].value if attribute in die.attributes else default


def _files(unit: Any, program: Any) -> dict[int, str]:
    """Paths by file number. Before DWARF 5, files count from 1 and the build folder is not listed."""
    build_folder = _value(unit.get_top_DIE(), "DW_AT_comp_dir", b"")
    modern = program["version"] >= 5
    folders = [b"", *program["include_directory"][1 if modern else 0 :]]
    paths = [posixpath.join(build_folder, folders[entry.dir_index], entry.name) for entry in program["file_entry"]]
    numbered = enumerate(paths, 0 if modern else 1)
    return {number: posixpath.normpath(path.decode(errors="replace")) for number, path in numbered}


def _lines(program: Any, files: dict[int, str]) -> Iterator[_Span]:
    previous, discarded = None, False
    for entry in program.get_entries():
        if not (state := entry.state):
            continue
        if previous is None:
            discarded = state.address == 0  # where the linker puts the lines of functions that it dropped
        elif not discarded:
            yield _Span(previous.address, state.address, Frame(files[previous.file], previous.line or None), [])
        previous = None if state.end_sequence else state


def _calls(die: Any, files: dict[int, str]) -> list[_Span]:
    """The outermost inlined calls below a DIE."""
    spans = []
    for child in die.iter_children():
        if child.tag == "DW_TAG_subprogram" and _value(child, "DW_AT_low_pc") == 0:
            continue
        inner = _calls(child, files)
        if child.tag == "DW_TAG_inlined_subroutine" and "DW_AT_call_file" in child.attributes:
            site = Frame(files[_value(child, "DW_AT_call_file")], _value(child, "DW_AT_call_line") or None)
            inner = _in_order(inner)
            spans += [_Span(begin, end, site, inner) for begin, end in _ranges(child)]
        else:
            spans += inner
    return spans


def _ranges(die: Any) -> Iterator[tuple[int, int]]:
    if (offset := _value(die, "DW_AT_ranges")) is not None:
        base = _value(die.cu.get_top_DIE(), "DW_AT_low_pc", 0)
        for entry in die.dwarfinfo.range_lists().get_range_list_at_offset(offset, cu=die.cu):
            if isinstance(entry, BaseAddressEntry):
                base = entry.base_address
            else:
                origin = 0 if entry.is_absolute else base
                yield origin + entry.begin_offset, origin + entry.end_offset
    elif high := die.attributes.get("DW_AT_high_pc"):
        low = _value(die, "DW_AT_low_pc")
        yield low, high.value if high.form.startswith("DW_FORM_addr") else low + high.value

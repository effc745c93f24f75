from pathlib import Path

import pytest

from stallwise.backends.amd import code_object
from stallwise.backends.amd.code_object import is_code_object, read_code_object
from stallwise.schemas.errors import InputError

OBJECT = Path(__file__).parent / "data" / "kernels.gfx942.hsaco"
LENGTHS = "_Z7lengthsPKfPf"


def test_resources_come_from_the_note():
    found = read_code_object(OBJECT)
    lengths, spills = found.kernels[LENGTHS], found.kernels["spills"]
    assert found.arch == "gfx942"
    assert (lengths.vector_registers, lengths.scalar_registers, lengths.wave_size) == (3, 10, 64)
    assert (lengths.lds_bytes, lengths.scratch_bytes) == (256 * 4, 0)
    assert (spills.vector_registers, spills.scratch_bytes) == (24, 44)


def test_an_address_belongs_to_its_kernel():
    found = read_code_object(OBJECT)
    assert found.kernels[LENGTHS].address == 0x1800
    assert [found.kernel_at(address).name for address in (0x1800, 0x1858, 0x1900)] == [LENGTHS, LENGTHS, "spills"]
    assert found.kernel_at(0x1860) is None


@pytest.mark.parametrize(
    ("address", "lines"),
    [(0x1828, [20]), (0x1840, [13, 21]), (0x184C, [9, 13, 21]), (0x1850, [21]), (0x17FC, []), (0x9000, [])],
    ids=["barrier", "inlined", "inlined twice", "after the calls", "before the code", "after the code"],
)
def test_frames_run_innermost_first(address, lines):
    assert list(read_code_object(OBJECT).frames(address)) == [("/src/kernels.hip", line) for line in lines]


def test_without_debug_information_there_are_no_frames(tmp_path):
    (path := tmp_path / "naïve name").write_bytes(OBJECT.read_bytes().replace(b".debug_", b".other_"))
    found = read_code_object(path)
    assert found.frames(0x184C) == ()
    assert len(found.kernels) == 2


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "not an AMDGPU code object"),
        (b"\x7fELF\x02\x01\x01" + bytes(9) + b"\x03\x00\x3e\x00" + bytes(64), "not an AMDGPU code object"),
        (OBJECT.read_bytes()[:40], "cut short"),
        (OBJECT.read_bytes()[:4000], "cut short"),
        (OBJECT.read_bytes()[:-100], "cut short"),
    ],
    ids=["empty", "x86", "header", "half", "end"],
)
def test_unusable_files_are_named(tmp_path, content, cause):
    (path := tmp_path / "bad.out").write_bytes(content)
    with pytest.raises(InputError, match=cause) as caught:
        read_code_object(path).frames(0x184C)
    assert "bad.out" in str(caught.value)


def test_size_limit(monkeypatch):
    monkeypatch.setattr(code_object, "MAX_OBJECT_BYTES", 1000)
    assert is_code_object(OBJECT)
    with pytest.raises(InputError, match="over the limit"):
        read_code_object(OBJECT)

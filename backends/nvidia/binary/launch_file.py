"""The launch file: which kernel ran on which GPU, in what shape, and with which arguments."""

import json
import re
import struct
from difflib import get_close_matches
from math import prod
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from stallwise.backends.nvidia.binary.cubin import Kernel
from stallwise.backends.other_formats import head_of
from stallwise.schemas.counters import Device
from stallwise.schemas.errors import InputError
from stallwise.schemas.units import clip

NAME = "launch.json"
MAX_BYTES = 1 << 20
MAX_BLOCK_THREADS = 1024
LONGEST_US = 24 * 3600e6
_KEYS = re.compile(rb'"(binary|kernel|grid|block|arguments)"\s*:', re.IGNORECASE)
_OWN_KEYS = re.compile(rb'"(binary|arguments)"\s*:', re.IGNORECASE)
_OPENING = re.compile(rb"(\xef\xbb\xbf)?\s*[{`/#]")
_ENOUGH_KEYS = 3
_REAL_FORMATS = {2: "<e", 4: "<f", 8: "<d"}
_POINTER_BYTES = 8
_ARRAY_SPACING = 1 << 36  # between the addresses that stand for null


def _sizes(value: object) -> object:
    if isinstance(value, str):
        value = re.split(r"[,x\s]+", value.strip("()[] "))
    sizes = value if isinstance(value, list) else [value]
    return [*sizes, *[1] * (3 - len(sizes))] if sizes else sizes


def _fits_a_block(block: tuple[int, int, int]) -> tuple[int, int, int]:
    if prod(block) > MAX_BLOCK_THREADS:
        raise ValueError(f"a block has at most {MAX_BLOCK_THREADS} threads")
    return block


def _number(value: object) -> object:
    return int(value, 0) if isinstance(value, str) else value


_Size = Annotated[int, Field(ge=1, lt=1 << 31)]
_Shape = Annotated[tuple[_Size, _Size, _Size], BeforeValidator(_sizes)]
_Bytes = Annotated[int, Field(ge=0, lt=1 << 62), BeforeValidator(_number)]


class LaunchFile(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, extra="allow", str_strip_whitespace=True)

    gpu: str | None = None
    binary: str = Field(min_length=1)
    kernel: str
    grid: _Shape
    block: Annotated[_Shape, AfterValidator(_fits_a_block)]
    dynamic_shared_bytes: _Bytes | None = None
    arguments: str | list[bool | int | float | str | None]
    allocations: list[tuple[_Bytes, _Bytes]] | None = None
    duration_us: float | None = Field(None, gt=0, lt=LONGEST_US)
    device: Device | None = None  # as the collector saw it


def looks_like_one(path: Path) -> bool:
    """Its arguments can fill the first bytes, and a comment or a fence can stand before it."""
    if not (_OPENING.match(head := head_of(path)) and _OWN_KEYS.search(head)):
        return False
    with path.open("rb") as file:
        return len({key.lower() for key in _KEYS.findall(file.read(MAX_BYTES))}) >= _ENOUGH_KEYS


def read_launch(path: Path) -> LaunchFile:
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is over the limit of {MAX_BYTES >> 20} MiB for a launch file. Describe one launch.")
    try:
        given = json.loads(path.read_text("utf-8-sig", "replace"))
        fields = {key.strip().lower(): value for key, value in given.items()}
        for key in fields.keys() - LaunchFile.model_fields.keys():
            if meant := get_close_matches(key, LaunchFile.model_fields.keys() - fields.keys(), 1):
                raise InputError(f"{path} has the key {clip(key, 40)!r}. Call it {meant[0]!r}, or leave it out.")
        return LaunchFile.model_validate(fields)
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"{path}: `{first['loc'][0]}` is wrong: {first['msg']}. Correct it.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON ({error!s:.100}). Correct it, or copy it again.") from None


def _packed(value: bool | int | float | str | None, size: int, place: int) -> bytes:
    if value is None and size == _POINTER_BYTES:
        value = _ARRAY_SPACING * (place + 1)
    if isinstance(value, str) and value.lower().startswith("0x"):
        value = int(value, 16)
    if isinstance(value, float):
        return struct.pack(_REAL_FORMATS[size], value)
    if isinstance(value, int):
        return value.to_bytes(size, "little", signed=value < 0)
    if len(packed := bytes.fromhex(value or "")) != size:
        raise ValueError
    return packed


def parameter_block(path: Path, given: LaunchFile, kernel: Kernel) -> bytes:
    sizes = ", ".join(str(size) for _, size in kernel.parameters[:40])
    takes = f"The kernel takes {len(kernel.parameters)} parameters" + (f", of {sizes} bytes" if sizes else "")
    if isinstance(given.arguments, str):
        try:
            block = bytes.fromhex(given.arguments.removeprefix("0x"))
        except ValueError:
            raise InputError(f"{path}: `arguments` is not hexadecimal. Give two digits a byte, or a list.") from None
        if not kernel.parameter_bytes <= len(block) < kernel.parameter_bytes + 2 * _POINTER_BYTES:
            raise InputError(
                f"{path}: `arguments` has {len(block)} bytes. {takes}: {kernel.parameter_bytes} with their padding. "
                "Give those of this kernel."
            )
        return block
    if len(given.arguments) != len(kernel.parameters):
        raise InputError(f"{path}: `arguments` has {len(given.arguments)} values. {takes}. Give one value for each.")
    packed = bytearray(kernel.parameter_bytes)
    for place, (value, (offset, size)) in enumerate(zip(given.arguments, kernel.parameters, strict=True)):
        try:
            packed[offset : offset + size] = _packed(value, size, place)
        except (ValueError, OverflowError, KeyError):
            raise InputError(
                f"{path}: argument {place + 1}, {clip(repr(value), 40)}, does not fit its {size} bytes. Give an "
                "integer, a float with its point, null for a pointer, or a struct's bytes in hexadecimal."
            ) from None
    return bytes(packed)

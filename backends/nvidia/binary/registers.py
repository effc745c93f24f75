"""The registers of all threads of the sampled blocks, and the constants that they read."""

from collections.abc import Iterable
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

import numpy as np

from stallwise.backends.nvidia.binary.cubin import Kernel
from stallwise.backends.nvidia.meanings import LANES
from stallwise.backends.nvidia.operands import WORD, WORD_BITS, WORD_BYTES, Unknown, Values, one

Shape = tuple[int, int, int]

# The high words of addresses that only a running driver would tell. Any will do that no allocation has.
SHARED_WINDOW, LOCAL_WINDOW, VARIABLES = 0x10000, 0x10001, 0x20000
STACK_TOP = 0xFFFDC0
_PARAMETERS, _COMPILERS, _VARIABLES = 0, 2, 4  # constant banks
_POINTER_BYTES = 8
_BLACKWELL = 100


class _Layout(NamedTuple):
    """Of what the driver puts before the parameters."""

    block: int
    grid: int
    stack: int
    local_window: int
    shared_window: int | None = None
    dynamic_shared: int | None = None


_LAYOUTS = {False: _Layout(0x0, 0xC, 0x28, 0x20, 0x18, 0x2C), True: _Layout(0x360, 0x370, 0x37C, 0x2F8)}


@dataclass(frozen=True)
class Launch:
    kernel: Kernel
    grid: Shape
    block: Shape
    dynamic_shared_bytes: int
    arguments: bytes

    @property
    def warps_per_block(self) -> int:
        return -(-prod(self.block) // len(LANES))


class Value(NamedTuple):
    words: Values
    unknown: Values | None = None  # the threads in which it is; a register that is unknown in all has no Value


def _words(data: bytes) -> Values:
    return np.frombuffer(data + bytes(-len(data) % WORD_BYTES), "<u4").astype(np.int64)


def _parameter_bank(launch: Launch) -> Values:
    """What is unknown is negative."""
    layout = _LAYOUTS[int(launch.kernel.arch.removeprefix("sm_")) >= _BLACKWELL]
    arguments, base = _words(launch.arguments), launch.kernel.parameter_base // WORD_BYTES
    bank = np.full(max(base + len(arguments), layout.stack), -1)
    bank[base : base + len(arguments)] = arguments
    for offset, words in (
        (layout.block, launch.block),
        (layout.grid, launch.grid),
        (layout.stack, [STACK_TOP]),
        (layout.local_window, [0, LOCAL_WINDOW]),
        (layout.shared_window, [0, SHARED_WINDOW]),
        (layout.dynamic_shared, [launch.dynamic_shared_bytes]),
    ):
        if offset is not None:
            bank[offset // WORD_BYTES : offset // WORD_BYTES + len(words)] = words
    return bank


def _special_registers(launch: Launch, blocks: Values) -> dict[str, Values]:
    threads = np.tile(np.arange(launch.warps_per_block * len(LANES)), len(blocks))
    (width, height, _), lanes = launch.block, threads % len(LANES)
    places = {"X": threads % width, "Y": threads // width % height, "Z": threads // (width * height)}
    below = (1 << lanes) - 1
    return {
        **{f"SR_TID.{axis}": place for axis, place in places.items()},
        **{f"SR_CTAID.{axis}": blocks[:, at].repeat(len(threads) // len(blocks)) for at, axis in enumerate(places)},
        "SR_LANEID": lanes,
        "SR_LTMASK": below,
        "SR_EQMASK": below + 1,
        "SR_LEMASK": 2 * below + 1,
        "SR_GEMASK": below ^ WORD,
        "SR_GTMASK": 2 * below + 1 ^ WORD,
        "SR_CgaCtaId": one(0),  # it only sets the high bits of shared memory's addresses
        "SR_SWINHI": one(SHARED_WINDOW),
    }


class Registers:
    """Blocks are padded to whole warps. Each instruction starts with `begin`, and reads for the threads given there."""

    def __init__(self, launch: Launch, blocks: Values) -> None:
        self.values = {name: Value(words) for name, words in _special_registers(launch, blocks).items()}
        self._banks = {_PARAMETERS: _parameter_bank(launch), _COMPILERS: _words(launch.kernel.constants)}
        self.exist = np.tile(np.arange(launch.warps_per_block * len(LANES)) < prod(launch.block), len(blocks))
        self.begin(self.exist)

    def begin(self, running: Values) -> None:
        self._running = running
        self.unknown: Values | None = None  # the running threads in which something that was read is unknown
        self.margin: Values | None = None

    def read(self, name: str) -> Values:
        if (value := self.values.get(name)) is None:
            if not name.startswith("constant"):
                raise Unknown
            _, bank, offset = name.split()
            value = self.values[name] = Value(self._constant(int(bank), one(int(offset)), one(True)))
        if value.unknown is not None and (unknown := value.unknown & self._running).any():
            if np.array_equal(unknown, self._running):
                raise Unknown
            self.unknown = unknown if self.unknown is None else self.unknown | unknown
        return value.words

    def constant(self, bank: int, offsets: Values) -> Values:
        return self._constant(bank, offsets, self._running if len(offsets) > 1 else one(True))

    def _constant(self, bank: int, offsets: Values, wanted: Values) -> Values:
        if bank == _VARIABLES:  # the addresses of the module's variables, which get 4 GB each
            return np.where(offsets % _POINTER_BYTES, VARIABLES + offsets // _POINTER_BYTES, 0)
        table = np.append(self._banks.get(bank, one(-1)), -1)
        words = table[np.minimum(offsets // WORD_BYTES, len(table) - 1)]
        if (words[wanted] < 0).any():
            raise Unknown
        return np.asarray((words & WORD) >> offsets % WORD_BYTES * (WORD_BITS // WORD_BYTES))

    def active(self) -> Values:
        if self.unknown is not None:
            raise Unknown
        return self._running.reshape(-1, len(LANES))

    def watch(self, margin: Values) -> None:
        self.margin = margin

    def write(self, name: str, new: Value, threads: Values | None) -> None:
        """In these threads, or in all."""
        if threads is not None:
            old = self.values.get(name) or Value(new.words, one(True))
            unknown = None
            if new.unknown is not None or old.unknown is not None:
                unknown = np.where(threads, *(False if each.unknown is None else each.unknown for each in (new, old)))
            new = Value(np.where(threads, new.words, old.words), unknown)
        self.values[name] = new

    def forget(self, names: Iterable[str], threads: Values | None) -> None:
        for name in self.values.keys() & names:
            if threads is None:
                del self.values[name]
            else:
                words, unknown = self.values[name]
                self.values[name] = Value(words, threads if unknown is None else unknown | threads)

"""Moving arrays between the processes of a benchmark, as raw bytes."""

from __future__ import annotations

import contextlib
import ctypes
import math
import mmap
import os
import tempfile
from typing import Any

from stallwise.hosts.standalone.gpu import Gpu, GpuError
from stallwise.trials.standalone import arrays
from stallwise.trials.standalone.arrays import Spec

Slot = dict[str, Any]  # a Spec, with its `offset` in a region
Place = dict[str, Any]  # what another process needs to reach a region
ALIGNMENT = 4096
HEADROOM = 1.25  # for sizes that vary from round to round
# They keep the interpreter's lock, so no Python thread works on while an output is taken.
_THREE_WORDS = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)
_memmove = ctypes.PYFUNCTYPE(ctypes.c_void_p, *_THREE_WORDS)(("memmove", ctypes.pythonapi))
_memcmp = ctypes.PYFUNCTYPE(ctypes.c_int, *_THREE_WORDS)(("memcmp", ctypes.pythonapi))


class Region:
    """Memory that all processes see: a file's pages, and a buffer on the GPU where its driver can share one.

    It is made before they are forked. The referee lays it out, and the others attach to the place that it names.
    """

    def __init__(self) -> None:
        with tempfile.TemporaryFile() as file:
            self._file = os.memfd_create("exchange") if hasattr(os, "memfd_create") else os.dup(file.fileno())
        self.place: Place = {"size": 0, "gpu": None, "handle": None}
        self.gpu: Gpu | None = None
        self._pages: mmap.mmap | None = None
        self._host = self._device = 0

    def _map(self, place: Place, is_own: bool) -> None:
        if place["gpu"] is not None and not self.gpu:
            self.gpu = Gpu(place["gpu"])
        if self.gpu and self._device:
            self.gpu.release(self._device, is_own)
        self._pages = mmap.mmap(self._file, place["size"])
        self._host, self._device = ctypes.addressof(ctypes.c_char.from_buffer(self._pages)), 0

    def lay_out(self, specs: list[Spec], shares_gpu: bool) -> list[Slot]:
        """What the region held is lost."""
        slots, end = [], 0
        for spec in specs:
            slots.append({**spec, "offset": end})
            end += -(-arrays.size_of(spec) // ALIGNMENT) * ALIGNMENT
        ordinal = next((spec["gpu"] for spec in specs if spec.get("gpu") is not None), self.place["gpu"])
        if end >= self.place["size"] or ordinal != self.place["gpu"]:
            size = max(end + ALIGNMENT, int(HEADROOM * self.place["size"]))
            os.ftruncate(self._file, size)
            self.place = {"size": size, "gpu": ordinal, "handle": None}
            self._map(self.place, is_own=True)
            if self.gpu and shares_gpu:
                with contextlib.suppress(GpuError):  # the host's pages serve too, more slowly
                    buffer = self.gpu.allocate(size)
                    self.place["handle"], self._device = self.gpu.share(buffer), buffer
        return slots

    def attach(self, place: Place) -> None:
        if place != self.place:
            self._map(place, is_own=False)
            self._device = self.gpu.open_shared(place["handle"]) if self.gpu and place["handle"] else 0
            self.place = place

    def _at(self, slot: Slot) -> int:
        return int((self._device if self._device and slot["gpu"] is not None else self._host) + slot["offset"])

    def _copy(self, slot: Slot, target: int, source: int, size: int) -> None:
        if size and self.gpu and slot["gpu"] is not None:
            self.gpu.copy(target, source, size)
        elif size:
            _memmove(target, source, size)

    def write(self, slot: Slot, array: Any) -> None:
        array = arrays.dense(array)
        self._copy(slot, self._at(slot), arrays.address(array), arrays.size_of(slot))

    def read(self, slot: Slot, part: slice | None = None) -> Any:
        """A new array, or a flat part of it."""
        first, shape = (0, slot["shape"]) if part is None else (part.start, [part.stop - part.start])
        array, itemsize = arrays.empty(slot, shape), slot["itemsize"]
        self._copy(slot, arrays.address(array), self._at(slot) + first * itemsize, math.prod(shape) * itemsize)
        return array

    def holds(self, slot: Slot, array: Any) -> bool:
        if not fits(arrays.spec_of(array), slot):
            return False
        if slot["gpu"] is None:
            array = arrays.dense(array)
            return not arrays.size_of(slot) or not _memcmp(self._at(slot), arrays.address(array), arrays.size_of(slot))
        array = arrays.flat(array)
        parts = arrays.pieces(array)
        return all(arrays.agree(arrays.like(self.read(slot, part), array), array[part]).all() for part in parts)


def fits(spec: Spec, slot: Slot) -> bool:
    return "library" in slot and all(spec.get(key) == slot[key] for key in ("type", "dtype", "shape", "gpu"))


def held_bytes(task: dict[str, Any]) -> int:
    """Of a round's inputs and results."""
    return sum(map(arrays.size_of, [*task["inputs"], *task["results"].values()]))


class Exchange:
    """A round's inputs, which nobody writes until the next round, and the results of its latest call."""

    def __init__(self) -> None:
        self.inputs, self.results = Region(), Region()

    @property
    def gpu(self) -> Gpu | None:
        return self.inputs.gpu or self.results.gpu

    def wait(self) -> None:
        if self.gpu:
            self.gpu.wait()

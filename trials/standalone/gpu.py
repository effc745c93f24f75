"""The GPU's driver, called directly: timing is then the same for every array library, and none of them can patch it."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from ctypes import byref, c_float, c_int, c_size_t, c_void_p
from typing import Any

FLUSH_BYTES = 256 << 20  # several times any L2 cache
_MEMORY_CLOCK_KHZ, _BUS_BITS, _L2_BYTES = 36, 37, 38
_NO_TIMING, _LAZY_PEER_ACCESS, _HIP_INFER_DIRECTION = 2, 1, 4
_HIP_NAMES = {
    "cuCtxSynchronize": "hipDeviceSynchronize",
    "cuMemAlloc_v2": "hipMalloc",
    "cuMemFree_v2": "hipFree",
    "cuMemGetInfo_v2": "hipMemGetInfo",
    "cuMemsetD32Async": "hipMemsetD32Async",
    "cuEventCreate": "hipEventCreateWithFlags",
    "cuIpcOpenMemHandle_v2": "hipIpcOpenMemHandle",
}


class GpuError(RuntimeError):
    pass


class _IpcHandle(ctypes.Structure):
    _fields_ = [("data", ctypes.c_ubyte * 64)]


def mapped_library(name: str) -> str | None:
    with open("/proc/self/maps") as maps:
        return next((line[line.index("/") :].strip() for line in maps if f"/{name}.so" in line), None)


class Gpu:
    def __init__(self, ordinal: int) -> None:
        hip = mapped_library("libamdhip64")
        self.is_cuda = not hip
        self._driver = ctypes.CDLL(hip or "libcuda.so.1")
        self._device, self._context = c_int(), c_void_p()
        self._call("cuInit", 0)
        self._call("cuDeviceGet", byref(self._device), ordinal)
        if hip:
            self._call("hipSetDevice", ordinal)
        else:
            self._call("cuDevicePrimaryCtxRetain", byref(self._context), self._device)
            self._call("cuCtxSetCurrent", self._context)
        self._start, self._end, self._all = self._event(0), self._event(0), self._event(_NO_TIMING)
        self._flush = 0

    def _call(self, name: str, *arguments: Any) -> None:
        if not self.is_cuda:
            name = _HIP_NAMES.get(name, name.replace("cu", "hip", 1))
        if code := getattr(self._driver, name)(*arguments):
            text = ctypes.c_char_p()
            if self.is_cuda:
                self._driver.cuGetErrorString(code, byref(text))
            raise GpuError(f"the GPU reported error {code} in {name}: {(text.value or b'see its manual').decode()}")

    def _event(self, flags: int) -> c_void_p:
        event = c_void_p()
        self._call("cuEventCreate", byref(event), flags)
        return event

    def _text(self, function: str) -> str:
        text = ctypes.create_string_buffer(256)
        self._call(function, text, len(text), self._device)
        return text.value.decode()

    def _attribute(self, number: int) -> int:
        value = c_int()
        if self.is_cuda:
            self._driver.cuDeviceGetAttribute(byref(value), number, self._device)
        return value.value

    def facts(self) -> dict[str, Any]:
        free, total = c_size_t(), c_size_t()
        self._call("cuMemGetInfo_v2", byref(free), byref(total))
        return {
            "name": self._text("cuDeviceGetName"),
            "bus": self._text("cuDeviceGetPCIBusId"),
            "free_bytes": free.value,
            "l2_bytes": self._attribute(_L2_BYTES),
            "bytes_per_s": 2e3 * self._attribute(_MEMORY_CLOCK_KHZ) * self._attribute(_BUS_BITS) / 8 or None,
            "joins_streams": self.is_cuda and self._joins_streams(),
        }

    def _joins_streams(self) -> bool:
        try:
            self._call("cuCtxRecordEvent", self._context, self._all)
            self._call("cuCtxWaitEvent", self._context, self._all)
        except (AttributeError, GpuError):  # before CUDA 12.5
            return False
        return True

    def wait(self) -> None:
        self._call("cuCtxSynchronize")

    def allocate(self, size: int) -> int:
        address = c_void_p()
        self._call("cuMemAlloc_v2", byref(address), c_size_t(size))
        return address.value or 0

    def copy(self, target: int, source: int, size: int) -> None:
        """Between any two memories, with every stream idle before and after."""
        self.wait()
        direction = () if self.is_cuda else (_HIP_INFER_DIRECTION,)
        self._call("cuMemcpy", c_void_p(target), c_void_p(source), c_size_t(size), *direction)
        self.wait()

    def clear(self, address: int, size: int) -> None:
        self._call("cuMemsetD32Async", c_void_p(address), 0, c_size_t(size // 4), None)

    def share(self, address: int) -> str:
        handle = _IpcHandle()
        self._call("cuIpcGetMemHandle", byref(handle), c_void_p(address))
        return bytes(handle).hex()

    def open_shared(self, handle: str) -> int:
        address = c_void_p()
        opened = _IpcHandle.from_buffer_copy(bytes.fromhex(handle))
        self._call("cuIpcOpenMemHandle_v2", byref(address), opened, _LAZY_PEER_ACCESS)
        return address.value or 0

    def time_us(self, call: Callable[[], None], queued: bool, flushes: int) -> float:
        """From a cold L2 cache until every stream is done. Unless `queued`, launching and waiting count too."""
        self._flush = self._flush or self.allocate(FLUSH_BYTES)
        for _ in range(flushes):
            self.clear(self._flush, FLUSH_BYTES)
        if not queued:
            self.wait()
        self._call("cuEventRecord", self._start, None)
        if queued:
            self._call("cuCtxWaitEvent", self._context, self._start)  # no stream starts during the flush
        call()
        if queued:
            self._call("cuCtxRecordEvent", self._context, self._all)
            self._call("cuStreamWaitEvent", None, self._all, 0)
        else:
            self.wait()
        self._call("cuEventRecord", self._end, None)
        self.wait()
        elapsed_ms = c_float()
        self._call("cuEventElapsedTime", byref(elapsed_ms), self._start, self._end)
        return elapsed_ms.value * 1e3

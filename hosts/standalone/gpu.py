"""CUDA's driver or HIP, called directly: that is the same for every array library, and none of them can patch it.

It keeps to the standard library and to Python 3.6.
"""

import contextlib
import ctypes
import os
from ctypes import byref, c_char_p, c_float, c_int, c_size_t, c_void_p
from typing import Any

_MEMORY_CLOCK_KHZ, _BUS_BITS, _L2_BYTES = 36, 37, 38
_LAZY_PEER_ACCESS, _HIP_INFER_DIRECTION = 1, 4
_HIP_NAMES = {
    "cuCtxSynchronize": "hipDeviceSynchronize",
    "cuMemAlloc_v2": "hipMalloc",
    "cuMemFree_v2": "hipFree",
    "cuEventCreate": "hipEventCreateWithFlags",
}


class GpuError(RuntimeError):
    pass


class _IpcHandle(ctypes.Structure):
    _fields_ = [("data", ctypes.c_ubyte * 64)]


def _loaded_hip() -> "str | None":
    with open("/proc/self/maps", errors="surrogateescape") as maps:
        return next((line[line.index("/") :].strip() for line in maps if "/libamdhip64.so" in line), None)


def _load(is_cuda: bool) -> ctypes.CDLL:
    rocm = os.path.join(os.environ.get("ROCM_PATH", "/opt/rocm"), "lib", "libamdhip64.so")
    hip = [_loaded_hip() or "libamdhip64.so", rocm, "libamdhip64.so.7", "libamdhip64.so.6"]
    names = ["libcuda.so.1"] if is_cuda else hip
    for name in names:
        with contextlib.suppress(OSError):
            return ctypes.CDLL(name)
    raise GpuError(f"{names[0]} cannot be loaded")


class Gpu:
    """Functions go by CUDA's names. `runtime` is cuda or hip; by default, the one that the process has loaded."""

    def __init__(self, ordinal: int, runtime: "str | None" = None) -> None:
        self.is_cuda = runtime == "cuda" if runtime else not _loaded_hip()
        self._driver = _load(self.is_cuda)
        self._device, self.context = c_int(ordinal), c_void_p()
        self.call("cuInit", 0)
        if self.is_cuda:
            self.call("cuDeviceGet", byref(self._device), ordinal)
            self.call("cuDevicePrimaryCtxRetain", byref(self.context), self._device)
            self.call("cuCtxSetCurrent", self.context)
        else:
            self.call("hipSetDevice", ordinal)

    def call(self, name: str, *arguments: Any) -> None:
        if not self.is_cuda and name.startswith("cu"):
            name = _HIP_NAMES.get(name, "hip" + name[2:].replace("_v2", ""))
        if not hasattr(self._driver, name):
            raise GpuError(f"the driver has no {name}")
        status = getattr(self._driver, name)(*arguments)
        if status:
            raise GpuError(f"{name} failed with {self._error_name(status)}")

    def _error_name(self, status: int) -> str:
        text = c_char_p()
        if self.is_cuda:
            self._driver.cuGetErrorName(status, byref(text))
        else:
            self._driver.hipGetErrorName.restype = c_char_p
            text = c_char_p(self._driver.hipGetErrorName(status))
        return text.value.decode() if text.value else f"error {status}"

    def _create(self, name: str, *arguments: Any) -> c_void_p:
        handle = c_void_p()
        self.call(name, byref(handle), *arguments)
        return handle

    def event(self, flags: int = 0) -> c_void_p:
        return self._create("cuEventCreate", flags)

    def elapsed_us(self, start: c_void_p, end: c_void_p) -> float:
        elapsed_ms = c_float()
        self.call("cuEventSynchronize", end)
        self.call("cuEventElapsedTime", byref(elapsed_ms), start, end)
        return elapsed_ms.value * 1e3

    def _text(self, function: str) -> str:
        text = ctypes.create_string_buffer(256)
        self.call(function, text, len(text), self._device)
        return text.value.decode()

    def _attribute(self, number: int) -> int:
        value = c_int()
        if self.is_cuda:
            self.call("cuDeviceGetAttribute", byref(value), number, self._device)
        return value.value

    def free_bytes(self) -> int:
        free, total = c_size_t(), c_size_t()
        self.call("cuMemGetInfo_v2", byref(free), byref(total))
        return free.value

    def facts(self) -> "dict[str, Any]":
        return {
            "name": self._text("cuDeviceGetName"),
            "bus": self._text("cuDeviceGetPCIBusId"),
            "free_bytes": self.free_bytes(),
            "l2_bytes": self._attribute(_L2_BYTES),
            "bytes_per_s": 2e3 * self._attribute(_MEMORY_CLOCK_KHZ) * self._attribute(_BUS_BITS) / 8 or None,
        }

    def wait(self) -> None:
        self.call("cuCtxSynchronize")

    def allocate(self, size: int) -> int:
        return self._create("cuMemAlloc_v2", c_size_t(size)).value or 0

    def copy(self, target: int, source: int, size: int) -> None:
        """Between any two memories, with every stream idle before and after."""
        self.wait()
        direction = () if self.is_cuda else (_HIP_INFER_DIRECTION,)
        self.call("cuMemcpy", c_void_p(target), c_void_p(source), c_size_t(size), *direction)
        self.wait()

    def share(self, address: int) -> str:
        handle = _IpcHandle()
        self.call("cuIpcGetMemHandle", byref(handle), c_void_p(address))
        return bytes(handle).hex()

    def open_shared(self, handle: str) -> int:
        opened = _IpcHandle.from_buffer_copy(bytes.fromhex(handle))
        return self._create("cuIpcOpenMemHandle_v2", opened, _LAZY_PEER_ACCESS).value or 0

    def release(self, address: int, is_own: bool) -> None:
        self.call("cuMemFree_v2" if is_own else "cuIpcCloseMemHandle", c_void_p(address))

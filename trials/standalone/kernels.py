"""Which kernels one call launches, from CUPTI's activity records."""

from __future__ import annotations

import ctypes
import glob
import os
import sys
from collections import Counter
from collections.abc import Callable
from ctypes import POINTER, byref, c_char_p, c_size_t, c_uint32, c_uint64, c_void_p
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from stallwise.trials.standalone.gpu import mapped_library
else:
    from gpu import mapped_library

BUFFER_BYTES = 1 << 20
_CONCURRENT_KERNEL, _FORCED = 10, 1
_START, _END, _NAME = 16, 24, 104  # offsets in CUpti_ActivityKernel4 and every later version
_Request = ctypes.CFUNCTYPE(None, POINTER(c_void_p), POINTER(c_size_t), POINTER(c_size_t))
_Complete = ctypes.CFUNCTYPE(None, c_void_p, c_uint32, c_void_p, c_size_t, c_size_t)
_kept: list[Any] = []  # CUPTI holds pointers to these


def _cupti() -> ctypes.CDLL:
    toolkit = os.environ.get("CUDA_HOME", "/usr/local/cuda")
    folders = [
        *(f"{glob.escape(path)}/nvidia/*/lib" for path in sys.path),
        f"{toolkit}/lib64",
        f"{toolkit}/extras/CUPTI/lib64",
    ]
    installed = (file for folder in folders for file in sorted(glob.glob(f"{folder}/libcupti.so*"), reverse=True))
    return ctypes.CDLL(mapped_library("libcupti") or next(installed, "libcupti.so"))


def _demangled(name: bytes) -> str:
    demangle = ctypes.CDLL("libstdc++.so.6")["__cxa_demangle"]
    demangle.restype = c_char_p
    return ((name.startswith(b"_Z") and demangle(name, None, None, None)) or name).decode(errors="replace")


def kernels_of(call: Callable[[], None], wait: Callable[[], None]) -> dict[str, Any]:
    cupti = _cupti()
    durations: Counter[bytes] = Counter()
    launches = 0

    def request(address: Any, size: Any, most_records: Any) -> None:
        _kept.append(ctypes.create_string_buffer(BUFFER_BYTES))
        address[0], size[0], most_records[0] = ctypes.addressof(_kept[-1]), BUFFER_BYTES, 0

    def complete(context: int, stream: int, address: int, size: int, filled: int) -> None:
        nonlocal launches
        record = c_void_p()
        while not cupti.cuptiActivityGetNextRecord(c_void_p(address), c_size_t(filled), byref(record)):
            at = record.value or 0
            if c_uint32.from_address(at).value == _CONCURRENT_KERNEL:
                start, end = (c_uint64.from_address(at + offset).value for offset in (_START, _END))
                durations[c_char_p.from_address(at + _NAME).value or b"?"] += end - start
                launches += 1

    callbacks = _Request(request), _Complete(complete)
    _kept.append(callbacks)
    if cupti.cuptiActivityRegisterCallbacks(*callbacks) or cupti.cuptiActivityEnable(_CONCURRENT_KERNEL):
        raise OSError("CUPTI does not trace here")
    call()
    wait()
    cupti.cuptiActivityFlushAll(_FORCED)
    return {"launches": launches or None, "kernels": [_demangled(name) for name, _ in durations.most_common()]}

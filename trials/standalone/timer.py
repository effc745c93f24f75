"""The time of one call on the GPU, from a cold cache until every stream is done."""

from __future__ import annotations

from collections.abc import Callable
from ctypes import c_size_t, c_void_p

from stallwise.hosts.standalone.gpu import Gpu, GpuError

# Several times the last cache, which on AMD's MI300 and MI350 holds 256 MiB.
CUDA_FLUSH_BYTES, HIP_FLUSH_BYTES = 256 << 20, 1 << 30
_NO_TIMING = 2


class Timer:
    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._start, self._end, self._all = gpu.event(), gpu.event(), gpu.event(_NO_TIMING)
        self._flush_bytes = CUDA_FLUSH_BYTES if gpu.is_cuda else HIP_FLUSH_BYTES
        self._flush = 0

    def joins_streams(self) -> bool:
        """Whether an event can cover every stream, as from CUDA 12.5."""
        try:
            self._gpu.call("cuCtxRecordEvent", self._gpu.context, self._all)
            self._gpu.call("cuCtxWaitEvent", self._gpu.context, self._all)
        except GpuError:
            return False
        return True

    def time_us(self, call: Callable[[], None], queued: bool, flushes: int) -> float:
        """Unless `queued`, launching and waiting count too."""
        gpu = self._gpu
        self._flush = self._flush or gpu.allocate(self._flush_bytes)
        for _ in range(flushes):
            gpu.call("cuMemsetD32Async", c_void_p(self._flush), 0, c_size_t(self._flush_bytes // 4), None)
        if not queued:
            gpu.wait()
        gpu.call("cuEventRecord", self._start, None)
        if queued:
            gpu.call("cuCtxWaitEvent", gpu.context, self._start)  # no stream starts during the flush
        call()
        if queued:
            gpu.call("cuCtxRecordEvent", gpu.context, self._all)
            gpu.call("cuStreamWaitEvent", None, self._all, 0)
        else:
            gpu.wait()
        gpu.call("cuEventRecord", self._end, None)
        gpu.wait()
        return gpu.elapsed_us(self._start, self._end)

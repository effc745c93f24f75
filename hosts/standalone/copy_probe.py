"""Times a device-to-device copy on the first visible GPU, and prints the result as one line of JSON.

It keeps to the standard library and to Python 3.6. Arguments: the runtime (cuda or hip), and the bytes to move,
read plus written.
"""

import json
import sys
import time
from ctypes import c_size_t, c_void_p

from stallwise.hosts.standalone.gpu import Gpu, GpuError

MARK = "copy-probe "
FREE_MEMORY_SHARE = 0.8
WARM_UP_S = 0.05  # lets an idle GPU raise its clocks
REPEATS = 15


def measure(gpu: Gpu, moved_bytes: int) -> float:
    """GB/s of the median copy. The process's end frees everything."""
    size = max(1, min(moved_bytes, int(gpu.free_bytes() * FREE_MEMORY_SHARE)) // 2)
    source, target = c_void_p(gpu.allocate(size)), c_void_p(gpu.allocate(size))
    start, end = gpu.event(), gpu.event()

    def copy_us() -> float:
        gpu.call("cuEventRecord", start, None)
        gpu.call("cuMemcpyDtoDAsync_v2", target, source, c_size_t(size), None)
        gpu.call("cuEventRecord", end, None)
        return gpu.elapsed_us(start, end)

    warm = time.monotonic() + WARM_UP_S
    while time.monotonic() < warm:
        copy_us()
    median_us = sorted(copy_us() for _ in range(REPEATS))[REPEATS // 2]
    if median_us <= 0:
        raise GpuError("the GPU's timer showed no time for the copy")
    return 2 * size / median_us / 1e3


def main() -> None:
    try:
        result: object = {"gbps": measure(Gpu(0, sys.argv[1]), int(sys.argv[2]))}
    except GpuError as error:
        result = {"error": str(error)}
    print(MARK + json.dumps(result))


if __name__ == "__main__":
    main()

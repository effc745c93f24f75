"""The most memory that the first GPU has in use while something runs, as NVML tells it."""

import ctypes
import threading
from contextlib import contextmanager


@contextmanager
def peak_gpu_bytes():
    nvml, device, memory = ctypes.CDLL("libnvidia-ml.so.1"), ctypes.c_void_p(), (ctypes.c_ulonglong * 3)()
    assert not nvml.nvmlInit_v2()
    assert not nvml.nvmlDeviceGetHandleByIndex_v2(0, ctypes.byref(device))
    ended, used = threading.Event(), []

    def poll():
        while not ended.wait(0.004):
            nvml.nvmlDeviceGetMemoryInfo(device, memory)
            used.append(memory[2])

    thread = threading.Thread(target=poll)
    thread.start()
    try:
        yield lambda: max(used)
    finally:
        ended.set()
        thread.join()

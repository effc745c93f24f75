"""Doubles 2^26 floats 20 times, in the way that its argument names."""

import sys

SIZE, THREADS, LAUNCHES = 1 << 26, 256, 20


def inductor():
    import torch

    x, double = torch.ones(SIZE, device="cuda"), torch.compile(lambda x: x * 2)
    return lambda: double(x), torch.cuda.synchronize


def graph():
    import torch

    x, captured = torch.ones(SIZE, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(captured):
        x.mul_(2)
    return captured.replay, torch.cuda.synchronize


def cupy():
    import cupy as cp

    x = cp.ones(SIZE, cp.float32)
    return lambda: x * 2, cp.cuda.Device().synchronize


def numba():
    import numpy as np

    np.row_stack = np.vstack  # numba-cuda still looks for it, and NumPy 2.5 has removed it
    from numba import cuda

    @cuda.jit(lineinfo=True)
    def double(x):
        x[cuda.grid(1)] *= 2

    x = cuda.device_array(SIZE, "float32")
    return lambda: double[SIZE // THREADS, THREADS](x), cuda.synchronize


launch, wait = globals()[sys.argv[1]]()
for _ in range(LAUNCHES):
    launch()
wait()

import sys
from pathlib import Path

import triton
import triton.language as tl

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from bench import bench, random_array


@triton.jit
def staged_matmul(a_ptr, b_ptr, c_ptr, size, PITCH: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    rows = tl.program_id(0) * BM + tl.arange(0, BM)
    cols = tl.program_id(1) * BN + tl.arange(0, BN)
    depth = tl.arange(0, BK)
    total = tl.zeros((BM, BN), tl.float32)
    for k in range(0, size, BK):
        a = tl.load(a_ptr + rows[:, None] * PITCH + (k + depth)[None, :])
        b = tl.load(b_ptr + (k + depth)[:, None] * PITCH + cols[None, :])
        total = tl.dot(a, b, total)
    tl.store(c_ptr + rows[:, None] * size + cols[None, :], total.to(tl.float16))


size, pitch = 4096, 4096
a, b = (random_array(size, pitch).half() for _ in range(2))
c = random_array(size, size).half()
tile = {"BM": 128, "BN": 128, "BK": 32, "num_warps": 4, "num_stages": 1}
bench(c, lambda: staged_matmul[size // tile["BM"], size // tile["BN"]](a, b, c, size, pitch, **tile))

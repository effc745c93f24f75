"""A CuPy step of float32 products, which runs for as many steps as its argument says."""

import sys

import cupy as cp

random = cp.random.default_rng(0)
weights = random.standard_normal((4096, 4096), dtype=cp.float32) / 64
state = start = random.standard_normal((4096, 4096), dtype=cp.float32)
for _ in range(int(sys.argv[1])):
    state = cp.tanh(0.5 * (state @ weights) + start)
print(f"norm {float(cp.linalg.norm(state)):.3f}")

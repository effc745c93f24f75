"""A Triton kernel that walks down a matrix's columns, so each of a warp's lanes reads another row."""

import torch
import triton
import triton.language as tl


@triton.jit
def column_sums(x_ptr, y_ptr, columns, ROWS: tl.constexpr):
    column = tl.load(x_ptr + tl.arange(0, ROWS) * columns + tl.program_id(0))
    tl.store(y_ptr + tl.program_id(0), tl.sum(column, 0))


x = torch.randn(1024, 65536, device="cuda")
y = torch.empty(65536, device="cuda")
for _ in range(20):
    column_sums[(65536,)](x, y, 65536, ROWS=1024)
print(y[0].item())

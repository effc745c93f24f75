"""A transpose from load_inline, whose writes go down a column. Its argument is a folder to build in."""

import ctypes
import os
import sys

import torch
from torch.utils.cpp_extension import load_inline

SIDE = 8192
SOURCE = """__global__ void transpose(const float* in, float* out, int n) {
  int x = blockIdx.x * 32 + threadIdx.x, y = blockIdx.y * 8 + threadIdx.y;
  out[x * n + y] = in[y * n + x];
}
extern "C" void launch(const float* in, float* out, int n) {
  transpose<<<dim3(n / 32, n / 8), dim3(32, 8)>>>(in, out, n);
}
"""

os.environ["TORCH_CUDA_ARCH_LIST"] = "{}.{}".format(*torch.cuda.get_device_capability())
# Without PyTorch's headers it compiles in seconds.
options = {"extra_cuda_cflags": ["-lineinfo"], "is_python_module": False, "no_implicit_headers": True}
load_inline("inline_transpose", "", SOURCE, build_directory=sys.argv[1], **options)
launch = ctypes.CDLL(f"{sys.argv[1]}/inline_transpose.so").launch
x = torch.randn(SIDE, SIDE, device="cuda")
y = torch.empty_like(x)
for _ in range(20):
    launch(ctypes.c_void_p(x.data_ptr()), ctypes.c_void_p(y.data_ptr()), SIDE)
assert torch.equal(y, x.t())

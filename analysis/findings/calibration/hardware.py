"""Facts of the GPUs and their compilers. Those that differ between the vendors are in `schemas/vendors.py`."""

WORD_BYTES = 4  # a register, and a bank of shared memory
WIDEST_ACCESS_BYTES = 16
HALF_BYTES, DOUBLE_BYTES = 2, 8
OPERAND_BYTES = {"fp64": 8, "fp32": 4, "tf32": 4, "fp16": 2, "bf16": 2, "fp8": 1, "int8": 1}
SECTORS_PER_LINE = 4  # L1 serves a line in one pass
L2_BYTES_PER_BYTE = 1.5  # a streamed byte is counted again where it crosses between the halves of L2
L2_OVER_DRAM = 2.5  # data that fits in L2 can come this much faster than from DRAM, once the cache is warm
LEAST_LAUNCH_US = 2.0
SPECIAL_ISSUE_SLOTS = 8  # a special function holds its pipe for as long as this many instructions take to issue
ONE_ADDRESS_ATOMIC_LOAD = 1 / 3  # atomics on one address fill their unit at this share of its peak
FACTORS_PER_PRODUCT = 2
DIVISION_REACH = 4  # instructions on each side of its special one; an exact division has about eight
INTEGER_DIVISION_REACH = 14  # instructions after its reciprocal
COMPARE_AND_SWAP_ROWS = 12  # the longest that the loop for one atomic update is
RUNTIME_BYTES = 10e6  # what the runtime adds to a program's own allocations

# Programs: the link and the driver
DOUBLE_BYTES_RATIO = 2.0
PINNED_GBPS = 35.0  # a capture does not tell the link: PCIe 4.0 x16 gives about 25, and 5.0 about 50
GPU_LEAD_IN_US = 1.0  # between two kernels that are already queued
INLINE_COPY_BYTES = 64 << 10  # the driver queues a smaller upload, even from pageable memory

# Programs: the libraries
ALIGNED_ELEMENTS = 8  # of 16 bits, in the widest access
IMAGE_DIMENSIONS = ATTENTION_DIMENSIONS = 4  # fewer have no channels_last, and others no fused attention
FLASH_HEAD_SIZE = 256  # the largest that it takes
RECOMPUTED_ATTENTION = 1.25  # backward, a fused kernel computes the scores again: five products in place of four
CAUSAL_SHARE = 0.5  # of the scores

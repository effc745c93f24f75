"""How fast an SM and its caches are, for launches whose counts are derived. Times are in cycles.

Rates are the documented ones. Latencies and cache figures are set so that the loads and the stalls resemble those that
ncu measured on an H100 and an H200.
"""

from stallwise.schemas.counters import Pipe

SCHEDULERS = 4
REGISTERS_PER_SCHEDULER, REGISTER_STEP, SHARED_STEP_BYTES = 16384, 256, 128
LANES_PER_CYCLE: dict[Pipe, float] = {
    "fp32": 128,
    "fp16": 128,
    "fp64": 64,
    "integer": 64,
    "special": 16,
    "load_store": 32,
}

ARITHMETIC_LATENCY = 5
FP64_LATENCY = 10
SHORT_LATENCY = 28  # of shared memory, a shuffle, a special function, a matrix step, or an index or constant
L1_LATENCY = 35
BRANCH_CYCLES, BARRIER_CYCLES = 8, 20
BLOCK_GAP_CYCLES = 250  # for which a block's room stays empty before the next one starts
LATE_WAVE = 0.1  # by which the slowest load before a barrier exceeds the mean

MATRIX_CLOCK_KEEPS = 0.88  # of the rated clock, while the matrix units draw their full power

L2_BYTES_PER_CYCLE = 52  # for each SM
L2_MISS_COST = 1.8  # of a byte that passes to or from DRAM, beside one that hits
L2_REQUEST_CYCLES = 1.4  # however little of a line it is for
L2_PARTIAL_WRITE_CYCLES = 1.6  # to merge a sector that is written in part
L2_HOLDS = 0.6  # of its size; each half keeps its own copy of what both read
ATOMIC_CYCLES = 3.5  # between two lanes' atomics on one address
ATOMIC_SECTORS = 256  # the most that L2 updates side by side
QUEUE_SHARPNESS = 6  # the time that latency does not explain goes to the units as this power of their loads

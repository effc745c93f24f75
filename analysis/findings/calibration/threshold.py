"""Where a rule starts to apply. These are choices: the model decides afterwards whether its fix is worth naming."""

# Findings
LEAST_SPEEDUP = 1.15  # a smaller estimate is within the model's error
CLEAR_SPEEDUP = 1.3
LEAST_SHARE = 0.15  # of warp time, where there is no model
LEAST_SAVED_US = 6.0  # under it, a launch's start and end blur the estimate
EXPLAINS = 0.6  # a cause that saves this much of what removing a symptom would save explains that symptom
TIE = 0.97  # gains this close are the same to the model, as when two fixes both end at the roof
HEADROOM = 1.5  # a bound above this is worth explaining, even without a cause
SEVERE_WASTE = 4  # times the sectors or passes that are needed
MIN_SAMPLES = 30  # fewer say nothing about shares

# Shares of anything
TRACE = 0.005
SLIGHT = 0.03
NOTABLE = 0.15
MUCH = 0.3
MOST = 0.5
NEARLY_ALL = 0.7

# Units and launches
BUSY = 0.6  # a unit's load, from which it holds the time
MATRIX_BUSY = 0.25  # from here a kernel trades warps and barriers for matrix work on purpose
ALL_UNITS_WORK = 0.87
FEW_WAVES = 0.4  # of the warp slots of the whole GPU
LOW_OCCUPANCY = 0.55
SMALL_BLOCK_WAVES = 2
ONE_WAVE_IN = 4  # of a block; work that is left to so few is serial
TAIL_ROUNDS = 8  # with more rounds of blocks than this, the last one does not matter
SHORT_LAUNCH_US = 5.0
MIN_LAUNCHES_FOR_GAPS = 20

# Accesses
WASTE = 1.2  # times the bytes that are needed
SCATTERED = 2  # times the sectors that are needed
OFF_BOUNDARY = 1.1  # times the sectors that are needed, by adjacent lanes that start within a sector
NEAR_BROADCAST = 2  # sectors a request; so few that lanes share are no fault, wherever they lie
CACHED_REREADS = 4  # times that a value is loaded; a cache serves fewer at little cost
MOST_PASSES = 8  # over a row by its own thread
LONG_ROW = 16  # accesses by one thread
FEW_LOADS = 4  # of data, by one thread
UNROLLABLE_ROWS = 64  # of a loop

# Instructions
DIVERGENT_LANES = 0.88
PRODUCT_SHARE = 0.1  # of the instructions
PRODUCT_INTENSITY = 20  # operations per DRAM byte; a matrix-vector product has under 2
DEBUG_BUILD_MOVES = 0.45  # of the instructions

# Programs
MIN_GAIN = 1.03
MIN_HOST_GAIN = 1.1  # host time varies by about this much from step to step
MIN_RECURRENCES = 8  # where no step repeats, a rarer fault on the host may be start-up
LEAST_HOST_SHARE = 0.6  # under a profiler, calls may really cost as little as this share of our estimate
MIN_GRAPH_LAUNCHES = 4  # fewer are not worth a graph
TINY_KERNEL_US = 8.0  # its time is mostly that of starting and ending
FAR_BELOW_ROOF = 1.5  # times what the library takes for as much work in a good shape
THIN_BELOW_ROOF = 3.0  # the same, for a product with too few tiles
MIN_FOREACH_KERNELS = 20
FOREACH_SHARE = 0.8  # of the idle time, before tiny elementwise kernels
ONE_OFF_FACTOR = 10.0  # where no step repeats, host work this many times the usual is start-up
BULK_COPY_US = 16.0  # where the size is not recorded, a longer copy is not a mere value
SLOW_COPY_GBPS = 20.0  # where the kind of host memory is not recorded, a slower copy is taken to be pageable
PAGE_FAULT_US = 100.0  # a shorter pause between two migrations of managed memory is the next page fault
ROUND_TRIP_BALANCE = 0.5  # the lesser direction's bytes over the greater's
RECURRING_WAIT_SHARE = 0.05  # of the steps; a rarer wait for a loader is the start of an epoch
BALANCED = 0.85  # a process's GPUs each compute for this share of the time in which any of them does
CLOCK_SKEW_US = 10.0  # between the host's clock and the GPU's
HOST_WORK_US = 250.0  # no framework takes this long to get from one call to the next
LONGEST_DISPATCH_US = 2500.0  # but now and then one does; up to this, a stretch in its own frames is its doing
STALLED_CALL_US = 100.0  # a launch that takes longer beside a busy GPU was waiting for room in the queue
BACK_TO_BACK_US = 3.0  # without host calls: after a shorter pause, the work was already queued
UNSEEN_WAIT_SHARE = 0.75  # a silent host that comes back just after the GPU ends was waiting for it
MIN_REAL_SHARE = 0.2  # the least of a stretch that is left after the profiler's estimated cost
LEAST_WALL_SPEEDUP = 1.05  # a kernel's fix that gains a step less is not worth advising
HARNESS_KERNELS = 8  # of the user's own; a run with more is a program
HARNESS_HELPERS = 4  # libraries' kernels in a timing loop, which flush a cache, reset an output or give a reference
TEST_KERNELS = 20  # of all kinds, in a test that also makes its inputs and checks its results on the GPU

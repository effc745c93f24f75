"""Numbers chosen so that the model's gains match measured ones on H100 and H200.

benchmarks/sensitivity.py shows how many of the bundled captures each one rests on. `_KEEPS` is new over old.
"""

# The model
OVERLAP = 4  # limits combine as a norm of this order: two equal ones cost 19% more than either
QUEUES_FORM, QUEUES_FULL = 0.5, 0.8  # the loads between which waiting turns from latency into queueing
LATENCY_GROWTH = 0.85  # more warps make each wait a little longer
UNQUEUED_KEEPS = 0.3  # of a wait, once no unit is full, where nothing better is known
IDLE_AT_THE_ENDS_US = 6.0  # for which the average unit has no work, however many blocks there are
SCATTERED_SECTORS_PER_PASS = 2  # through L1
QUEUE_GROWTH = 2  # waits grow as this power of the sectors per request
RANGE_LOW, RANGE_HIGH = 0.4, 1.6  # powers of the estimate

# What a usual fix achieves
LOADS_IN_FLIGHT = 4  # by unrolling a loop
CHAINED_LOADS_IN_FLIGHT = 2
ITEMS_PER_THREAD = 8
REGISTER_TILE_KEEPS = 0.45  # of the loads, in one step, allowing for the warps that its registers cost
USES_PER_LOADED_WORD = 4  # by a register tile of 8 by 8
ATTAINABLE_OCCUPANCY = 0.9  # of the limit
GOOD_BLOCK_THREADS = 256
MANY_MORE_WAVES = 8  # by less shared memory or larger blocks
COALESCED_L2_KEEPS = 0.6  # whole lines need fewer requests for the same bytes
STRIP_L2_KEEPS = 0.8  # a strip of a stencil has less halo for each cell
WIDE_L1_KEEPS = 0.7
ASYNC_L1_KEEPS = 0.5  # when tiles no longer pass through registers
BARRIER_KEEPS, LATE_LOAD_KEEPS = 0.15, 0.8
SINGLE_PRECISION_KEEPS = 0.35
INTRINSIC_KEEPS, INSTRUCTIONS_PER_INTRINSIC = 0.1, 4
MATRIX_KEEPS, MATRIX_PEAK_SHARE = 1 / 12, 1 / 4  # a plain tile kernel, not a tuned library's

# Assumed: a rule needs a value here, but halving or doubling it changes the answer for no recorded kernel
ASSUMED_KEEPS = 0.5  # of a cost that a fix lessens by an unknown amount
LEAST_RUNNING = 0.1  # of a launch, however short, is not its start or end
MATRIX_TILE = 128  # rows and columns, as libraries use
MATRIX_L2_KEEPS = 1 / 4
PIPELINE_KEEPS = 0.1  # of the waits for a tile
MORE_WAVES = 2.5  # by fewer registers
SPLIT_KEEPS = 1 / 4  # of a chain of results or of atomics on shared memory, with four accumulators in place of one

# Programs, on an H200
MATRIX_EFFICIENCY = 0.65  # of the ratio of the peaks that library products gain
UNRATED_MATRIX_GAIN = 3.0  # on a GPU whose peaks are not known
REMOVABLE_COPY_SHARE = 0.9  # the next kernel may read a view more slowly
GRAPH_LAUNCH_US = 15.0
GRAPHED_MODEL_KEEPS = 0.1  # of its host time, for guards and parameters; fitted to decoding and four small models
FUSED_OPTIMIZER_KEEPS = 0.3  # assumed: of its host time, for gathering the tensors
GRAPH_LEAD_IN_US = 0.4
FOREACH_TIME_SHARE = 0.35  # of tiny kernels' time that is left when one kernel does their work
OVERLAP_SHARE = 0.7  # of a collective that can be hidden; the last gradients never can
BUBBLE_SHARE = 0.25  # assumed: of the GPUs' waits for each other, what is left with micro-batches
NARROWER_SHARE = 0.5  # of the bytes that are left in a narrower type
QUEUING_CALL_US = 5.0  # what a call costs that only queues work
COLD_START_US = 200.0  # the first operators of a traced step take this much longer than the same ones later in it

# What follows is fitted to the programs of docs/accuracy.md, on an H200 with PyTorch 2.11.
USUAL_HOST_SHARE = 0.8  # of its estimated time: 0.6 to 0.9 in four programs whose true cost is known

# 16 bits: nanoGPT, ResNet-50 and a plain CNN under autocast
LEAST_NARROWING_GAIN = 2.3  # of a product: twice the peak, and kernels that come nearer to it
FLASH_OVER_FP32 = 7.0  # a flash kernel, over the memory-efficient one in float32
NARROWED_STREAM_GAIN = 1.5  # of elementwise kernels and copies; a residual stream and the gradients stay wide
NARROW_NCHW_NORM_COSTS = 1.3  # times its time in float32
CAST_CALL_US = 10.0  # on the host, for each product
CAST_BYTES_SHARE = 0.3  # of a product's bytes, that its casts move
STREAMING_SHARE = 0.5  # of a product's time that moving its bytes would take, where they are not known

# Attention: a causal transformer of length 1,024 on each back end, and nanoGPT in float32
FLASH_REACHES = 0.3  # of the 16-bit matrix peak
FP32_FUSED_REACHES = 0.4  # of the vector peak
FLASH_KEEPS, FP32_FUSED_KEEPS = 0.15, 0.45  # of written-out attention's time, where its shapes are not known
FLASH_OVER_EFFICIENT = 2.4
ATTENTION_TILE = 64  # queries and keys

# Fusing: torch.compile on nanoGPT, ResNet-50, a LoRA run, a gated MLP, a GCN and a small GPT that the host bounds
BANDWIDTH_REACHED = 0.85  # of the peak, by PyTorch's vectorised kernels
FUSED_KEEPS, FUSED_TRAINING_KEEPS = 0.02, 0.18  # of all but a chain's largest kernel; training saves some results
FUSED_NORM_KEEPS = 0.7
FUSED_SCATTER_KEEPS = 0.28  # of a chain from a gather to a scatter, whose atomics remain
COMPILED_LAUNCH_COSTS = 3  # as much of the host's time as this many eager ones

# Layout: channels_last on ResNet-50 and the plain CNN
BATCH_NORM_PASSES = 1.8  # in NHWC, times the time to move its bytes once
NHWC_KEEPS = 0.6  # of pooling, and of a batch norm whose bytes are not known

# Products of a bad shape: a vocabulary of 50,257 gains 6.5 times when padded, and one of 50,258 gains 3
ALIGNMENT_GAIN = 4.0  # where shapes are not known
PADDED_MULTIPLE = 64

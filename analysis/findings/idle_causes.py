"""The causes that keep a program's GPU waiting, with their advice."""

from stallwise.analysis.findings.cause import Cause

IDLE_CAUSES = (
    Cause(
        "launch_overhead",
        "program",
        {
            "torch": 'Replay these launches as one CUDA graph: torch.compile(f, mode="reduce-overhead"), or capture '
            "them once under torch.cuda.graph. Shapes must be fixed, with no wait for the GPU inside. A larger batch "
            "helps too.",
            "jax": "Put the whole step under one jax.jit, with lax.scan or lax.fori_loop in place of Python loops.",
            "cupy": "Work on whole arrays in place of Python loops, or merge operations with cupy.fuse. Launches "
            "other than cuBLAS's, which CuPy cannot capture (@, dot, einsum), can be captured once with "
            "Stream.begin_capture and replayed as a graph.",
            "native": "Give each launch more work, or capture the launches once (${api}StreamBeginCapture) and replay "
            "them with ${api}GraphLaunch.",
        },
        cases={
            "generate": {
                "torch": "Decode from a CUDA graph: use a static KV cache (in transformers, "
                'cache_implementation="static") with torch.compile(model.forward, mode="reduce-overhead"). Batching '
                "requests shares the cost too.",
            },
            "foreach": {
                "torch": "Handle all tensors in one call: torch._foreach_mul_, _foreach_add_ and their like, or an "
                'optimiser with fused=True. For a chain on one tensor, use torch.compile(f, mode="reduce-overhead"), '
                "a CUDA graph.",
            },
        },
    ),
    Cause(
        "host_work",
        "program",
        {
            "torch": "Do this work on the GPU with torch operations, do it once outside the loop, or prepare it ahead "
            "in DataLoader workers.",
            "jax": "Do this work inside the jitted step with jax.numpy, do it once outside the loop, or prefetch it "
            "in another thread.",
            "cupy": "Do this work on the GPU with CuPy in place of NumPy or Python loops, or once outside the loop.",
            "native": "Do this work on the GPU, once outside the loop, or in another thread while the GPU runs.",
        },
        cases={
            "loader": {
                "torch": "Give the DataLoader more num_workers, with pin_memory=True and persistent_workers=True, or "
                "move decoding and augmentation to the GPU.",
            },
            "compile": {
                "torch": "Stop compiling in every step: call torch.compile once, outside the loop, and keep shapes "
                "fixed or pass dynamic=True. TORCH_LOGS=recompiles gives the reason.",
                "jax": "Stop compiling in every step: call jax.jit once, outside the loop, and keep shapes and static "
                "arguments fixed. JAX_LOG_COMPILES=1 shows each one.",
                "native": "Compile and load each kernel once, outside the loop.",
            },
        },
    ),
    Cause(
        "host_sync",
        "program",
        {
            "torch": "Keep the value on the GPU: accumulate tensors and call .item() once, after the loop; use "
            "torch.where in place of a Python test or a boolean mask; drop torch.cuda.synchronize().",
            "jax": "Keep the value on the GPU: call float(), print or block_until_ready once, after the loop, and use "
            "lax.cond in place of a Python test.",
            "cupy": "Keep the value on the GPU: call .get(), float() or synchronize() once, after the loop, and use "
            "cupy.where in place of a Python test or a boolean mask.",
            "native": "Drop the wait: a stream already runs its work in order. Read results once, after the loop, or "
            "a step late with ${api}MemcpyAsync and an event.",
        },
    ),
    Cause(
        "transfer",
        "program",
        {
            "torch": "Pin the host tensor once (pin_memory(), or pin_memory=True in the DataLoader) and copy with "
            "non_blocking=True. If the data does not change, copy it once, outside the loop.",
            "jax": "Call jax.device_put once, outside the loop, on data that does not change, and a step ahead on "
            "batches.",
            "cupy": "Use a pinned host array (cupyx.empty_pinned) with ndarray.set or get. If the data does not "
            "change, copy it once, outside the loop.",
            "native": "Allocate the host buffer once as pinned memory ($pinned_allocator) and use ${api}MemcpyAsync. "
            "If the data does not change, copy it once, outside the loop.",
        },
        cases={
            "round_trip": {
                "torch": "Keep the data on the GPU: replace .cpu() or .numpy() and the copy back with torch "
                "operations.",
                "jax": "Keep the data on the GPU: use jax.numpy in place of NumPy between the jitted calls.",
                "cupy": "Keep the data on the GPU: replace asnumpy or .get() and the copy back with CuPy operations.",
                "native": "Keep the data on the GPU between steps, and copy only the final result back.",
            },
            "batch_copies": {
                "torch": "Create these values on the GPU or once outside the loop, or stack them and copy once from "
                "pinned memory with non_blocking=True.",
                "jax": "Put these operations under jax.jit, so that their Python numbers become constants, or pass "
                "one array.",
                "native": "Keep these values on the GPU, or gather them in one pinned buffer and copy it once, "
                "asynchronously.",
            },
            "overlap_copies": {
                "torch": "Copy the next batch from pinned memory with non_blocking=True, on a second "
                "torch.cuda.Stream, while this one computes. Or copy less: once if the data does not change, or in a "
                "narrower type.",
                "native": "Copy the next batch from pinned memory ($pinned_allocator) on a second stream while this "
                "one computes. Or copy less: once if the data does not change, or in a narrower type.",
            },
            "prefetch": {
                "torch": "Keep these tensors in ordinary GPU memory, or prefetch the managed buffers with "
                "${api}MemPrefetchAsync before the kernels that use them. Touch them on the host only outside the "
                "loop.",
                "jax": "Keep the arrays within the GPU's own memory: unset TF_FORCE_UNIFIED_MEMORY, and shard or "
                "shrink what does not fit.",
                "cupy": "Use CuPy's default allocator in place of malloc_managed, or prefetch the arrays with "
                "cupy.cuda.runtime.memPrefetchAsync before the kernels that use them. Touch them on the host only "
                "outside the loop.",
                "native": "Prefetch the managed buffers with ${api}MemPrefetchAsync before the kernels that use them, "
                "and before the host reads them. Better still, touch them on the host only outside the loop, so that "
                "they stay on the GPU.",
            },
        },
    ),
    Cause(
        "allocation",
        "program",
        {
            "torch": "Take torch.cuda.empty_cache() out of the loop, so that the caching allocator reuses its blocks. "
            "If it is not there, memory is nearly full: set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True.",
            "jax": "Leave XLA's own allocator on: unset XLA_PYTHON_CLIENT_ALLOCATOR.",
            "cupy": "Leave the memory pool on, and take free_all_blocks() out of the loop.",
            "native": "Allocate the buffers once, outside the loop, or use ${api}MallocAsync and ${api}FreeAsync.",
        },
    ),
    Cause(
        "exposed_communication",
        "program",
        {
            "torch": "Overlap collectives with computing: async_op=True and a later wait(), DDP's bucket_cap_mb or "
            "FSDP's prefetching. Or send less: bfloat16 gradients, or no_sync() while accumulating.",
            "jax": "Overlap collectives with computing (--xla_gpu_enable_latency_hiding_scheduler=true in XLA_FLAGS), "
            "or shard so that less is sent.",
            "native": "Run collectives on their own stream beside independent work, merge small ones, or send less.",
        },
        cases={
            "slow_rank": {
                "native": "Even out the ranks: look at what the slow one does alone (larger batches, loading, "
                "logging).",
            },
        },
    ),
    Cause(
        "imbalance",
        "program",
        {
            "torch": "Give every GPU work at the same time: split each batch into micro-batches that overlap "
            "(torch.distributed.pipelining), or run one process for each GPU with DistributedDataParallel or FSDP. "
            "Splitting a model by layers, as device_map does, saves memory but keeps one GPU busy at a time.",
            "jax": "Shard the arrays over all GPUs (jax.sharding.NamedSharding) and run one jitted step on them, in "
            "place of a call for each device.",
            "cupy": "Launch the work on every cupy.cuda.Device first, in equal parts, and only then wait for any of "
            "them or read a result.",
            "native": "Launch the work on every GPU first, in equal parts, and only then wait for any of them. Where "
            "one needs another's result, cut the data into pieces so that their work overlaps.",
        },
    ),
)

"""The causes that keep a program's GPU waiting, with their advice.

A case names only calls that its evidence shows, and the usual advice is true of any program. `$call` is the call that
was seen, `$at` its place with a space before it, or nothing, and `$part` the code that a graph would hold.
"""

from stallwise.analysis.findings.cause import Cause

_LAUNCH_OVERHEAD = Cause(
    "launch_overhead",
    "program",
    {
        "torch": 'Replay $part as a CUDA graph: torch.compile it with mode="reduce-overhead".',
        "trainer": "Replay the model as a CUDA graph: TrainingArguments(torch_compile=True, "
        'torch_compile_mode="reduce-overhead").',
        "lightning": 'Replay the model as a CUDA graph: call .compile(mode="reduce-overhead") on the network inside '
        "your LightningModule.",
        "jax": "Put the whole step, with its indexing and its update, under one jax.jit. A Python loop of steps can go "
        "inside too, as lax.scan.",
        "cupy": "Give each launch more work: use whole arrays where Python loops over parts, and merge elementwise "
        "operations with cupy.fuse.",
        "native": "Give each launch more work, or capture the launches once (${api}StreamBeginCapture) and replay "
        "them with ${api}GraphLaunch.",
    },
    cases={
        # Other ways to a graph
        "compiled": {
            "torch": "The code is compiled, but not replayed as a CUDA graph: give torch.compile "
            'mode="reduce-overhead". If it has that mode, its warning about skipping cudagraphs says why.',
            "trainer": "The model is compiled, but not replayed as a CUDA graph: set TrainingArguments("
            'torch_compile_mode="reduce-overhead"). If it is set, a warning about skipping cudagraphs says why.',
        },
        "replayed": {
            "native": "Graphs already replay most of the work. Move the launches that are left$at into them, or merge "
            "those into fewer.",
        },
        "recurrent": {
            "torch": "torch.compile does not trace the recurrent layer$at, so capture the model's CUDA graph yourself: "
            "model = torch.cuda.make_graphed_callables(model, sample_inputs).",
        },
        "generate": {
            "torch": 'Pass cache_implementation="static" to generate: the KV cache then keeps its shape, and '
            "transformers compiles the model and replays it as a CUDA graph. Batching prompts shares the cost too.",
        },
        "vllm": {
            "torch": "vLLM ran this step without its CUDA graphs. Turn enforce_eager off if it is on, and let "
            "compilation_config's cudagraph_capture_sizes reach the number of tokens in a step.",
        },
        "sglang": {
            "torch": "SGLang ran this step without its CUDA graphs. Drop --disable-cuda-graph if it is given, and let "
            "--cuda-graph-max-bs reach the size of a batch.",
        },
        # What is in a graph's way
        "wait": {
            "torch": "A graph cannot hold the wait for the GPU$at, so first take that out, or move it after the pass.",
            "native": "A graph cannot hold the wait for the GPU$at, so first move that after the launches.",
        },
        "host_copy": {
            "torch": "A graph cannot hold the copy from the host$at, so first make that tensor on the GPU, or once "
            "beforehand.",
            "native": "A graph cannot hold the blocking copy from the host$at, so first make it asynchronous, from "
            "pinned memory.",
        },
        "shapes": {
            "torch": "Shapes change from step to step$at, and a graph holds one, so first pad the inputs to one size "
            "or a few, and preallocate whatever grows.",
            "native": "The launches change from step to step$at, and a graph repeats the same ones, so first give "
            "them a fixed size.",
        },
        "accumulation": {
            "torch": "A replay overwrites the gradients that a step accumulates, so first give each parameter a .grad "
            "of zeros, and keep it with zero_grad(set_to_none=False).",
            "trainer": "A replay overwrites the gradients that a step accumulates, so first trade "
            "gradient_accumulation_steps for a larger per_device_train_batch_size.",
            "lightning": "A replay overwrites the gradients that a step accumulates, so first trade Trainer's "
            "accumulate_grad_batches for a larger batch.",
        },
        # Fewer launches
        "optimizer": {
            "torch": "Create the optimiser with fused=True, which needs a few launches for all tensors.",
            "trainer": 'Set TrainingArguments(optim="adamw_torch_fused"), or give your own optimiser fused=True.',
            "lightning": "Give the optimiser fused=True in configure_optimizers.",
        },
        "foreach": {
            "torch": "Merge the small kernels$at. A loop over tensors becomes torch._foreach_mul_, _foreach_add_ and "
            "their like, or one of torch.optim's optimisers with fused=True. A chain on one tensor goes under "
            'torch.compile(mode="reduce-overhead"), a CUDA graph.',
        },
    },
    switches={None: "graphs", "compiled": "graphs", "generate": "static_cache", "optimizer": "fused_optimizer"},
)

_HOST_WORK = Cause(
    "host_work",
    "program",
    {
        "torch": "Take the work$at off the step's path: do it ahead in another thread or process, once if its result "
        "does not change, or on the GPU with torch operations if it is arithmetic.",
        "jax": "Take the work$at off the step's path: do it ahead in another thread or process, once if its result "
        "does not change, or under jax.jit with jax.numpy if it is arithmetic.",
        "cupy": "Take the work$at off the step's path: do it on the GPU with CuPy if it is arithmetic, once if its "
        "result does not change, or ahead in another thread or process.",
        "native": "Do the work$at on the GPU, once outside the loop, or in another thread while the GPU runs.",
    },
    cases={
        "no_workers": {
            "trainer": "Batches are made in the training process: set TrainingArguments(dataloader_num_workers=4), or "
            "more where cores are free.",
            "lightning": "Batches are made in the training process: give the DataLoader that you pass to Lightning, or "
            "return from train_dataloader, num_workers=4, or more where cores are free.",
            "native": "The DataLoader has no workers: give it num_workers=4, or more where cores are free.",
        },
        "few_workers": {
            "trainer": "The loader's workers do not keep up: raise TrainingArguments' dataloader_num_workers, up to "
            "the free cores, or prepare the samples once, before training.",
            "native": "The DataLoader's workers do not keep up: raise num_workers, up to the free cores, or prepare "
            "the samples once, or on the GPU.",
        },
        "new_workers": {
            "trainer": "Keep the workers between epochs: TrainingArguments(dataloader_persistent_workers=True).",
            "native": "Keep the DataLoader's workers between epochs: persistent_workers=True.",
        },
        "loading": {
            "native": "Load batches ahead in more threads or processes, or prepare the samples once, or on the GPU.",
        },
        "pin": {
            "trainer": "Set dataloader_pin_memory=True as well.",
            "native": "Its batches are pageable, so give it pin_memory=True as well.",
        },
        "producer": {
            "native": "The call$at waits for another thread or process, which is the slow one: run several of those, "
            "or give it less to do.",
        },
        "saving": {
            "torch": "Save less often, or in the background (torch.distributed.checkpoint.async_save).",
            "trainer": "Save less often: raise TrainingArguments' save_steps.",
            "lightning": "Save less often: raise ModelCheckpoint's every_n_train_steps or every_n_epochs.",
            "native": "Save less often, or write a copy in another thread.",
        },
        "progress": {
            "trainer": "Turn the progress bar off: TrainingArguments(disable_tqdm=True).",
            "lightning": "Turn the progress bar off: Trainer(enable_progress_bar=False).",
            "native": "Redraw the progress bar less often.",
        },
        "library": {
            "native": "This is a library's own work in each step$at. Turn off the option or callback that asks for "
            "it, or share it among more samples with a larger batch.",
        },
        "read_back": {
            "native": "Arrays are fetched to the host$at. Keep them on the GPU, with jax.numpy, or fetch all of "
            "them after the loop with one jax.device_get.",
        },
        "recompile": {
            "torch": "torch.compile compiles during the steps. TORCH_LOGS=recompiles gives the reason: keep that value "
            "or shape fixed, or pass dynamic=True.",
            "jax": "JAX compiles during the steps. JAX_LOG_COMPILES=1 names the function: define it once, outside the "
            "loop, and keep its shapes and static arguments fixed.",
        },
        "set_up": {
            "native": "The library chooses or builds kernels for the call$at whenever it meets a new shape. Keep the "
            "shapes fixed: pad to a few sizes, and drop or pad a smaller last batch.",
        },
        "compile": {
            "native": "Kernels are compiled or loaded during the steps. Build each once, outside the loop, and keep "
            "the shapes and constants that it is made for fixed.",
        },
    },
    switches={"no_workers": "workers", "few_workers": "workers"},
)

_HOST_SYNC = Cause(
    "host_sync",
    "program",
    {
        "torch": "Keep on the GPU what is read back$at ($call): compute with the tensor, or collect such tensors and "
        "read them once, after the loop.",
        "lightning": "Keep on the GPU what is read back$at ($call): compute with the tensor, and pass tensors to "
        "self.log as they are.",
        "jax": "Keep on the GPU what is read back$at: compute with the array, or collect such arrays and read them "
        "once, after the loop.",
        "cupy": "Keep on the GPU what is read back$at: compute with the CuPy array, or collect such arrays and read "
        "them once, after the loop.",
        "native": "Read results once, after the loop, or a step late with ${api}MemcpyAsync and an event.",
    },
    cases={
        "explicit": {
            "native": "Drop the wait$at ($call), or wait once, after the loop: a stream already runs its work in "
            "order, and another stream can wait for it by an event.",
        },
        "branch": {
            "torch": "A truth value is read back$at. Choose on the GPU with torch.where, or test only now and then.",
            "cupy": "A truth value is read back$at. Choose on the GPU with cupy.where, or test only now and then.",
        },
        "mask": {
            "torch": "The boolean mask$at has to count its hits. Keep the shape, with torch.where, masked_fill or a "
            "product with the mask.",
            "cupy": "The selection$at has to count its hits. Keep the shape, with cupy.where(mask, a, b) or a product "
            "with the mask.",
        },
        "sized": {
            "torch": "$call$at waits to learn the size of its result. Work at a fixed size, with a mask, or pass the "
            "size if the operator takes one.",
        },
        "inner": {
            "torch": "$call$at reads a tensor's value back. Give it sizes and indices as Python numbers, or call a "
            "form that does not check its values.",
        },
        "scaler": {
            "torch": "GradScaler reads its overflow flag back. It does not with an optimiser that has fused=True, and "
            "bfloat16 needs no scaler.",
            "trainer": 'fp16 reads an overflow flag back. Set TrainingArguments(optim="adamw_torch_fused"), or use '
            "bf16=True in place of fp16.",
            "lightning": 'fp16 reads an overflow flag back. Use Trainer(precision="bf16-mixed"), which needs none.',
        },
        "nan_filter": {
            "torch": "Set TrainingArguments(logging_nan_inf_filter=False): Trainer reads every loss back to test it "
            "for NaN.",
        },
        "logging": {
            "trainer": "Raise TrainingArguments' logging_steps: each log reads the loss back.",
            "lightning": "Raise Trainer's log_every_n_steps: each log reads its values back.",
        },
        "progress": {
            "lightning": "Drop prog_bar=True from self.log: Lightning reads such a value back in every step, even "
            "with the bar turned off.",
        },
        "metric": {"torch": "Create the torchmetrics metric with validate_args=False: its checks read values back."},
        "attention_mask": {
            "torch": "transformers tests the attention mask on the host$at, except under torch.compile: compile the "
            "model.",
            "trainer": "transformers tests the attention mask on the host$at, except when compiled: set "
            "TrainingArguments(torch_compile=True).",
        },
        "library": {"native": "That line is a library's: if you cannot change it, call it less often."},
    },
    switches={"scaler": "fused_optimizer", "attention_mask": "compile"},
)

_TRANSFER = Cause(
    "transfer",
    "program",
    {
        "torch": "Pin the host tensor once (pin_memory()), reuse it, and copy with non_blocking=True. If the data does "
        "not change, copy it once, outside the loop.",
        "jax": "Call jax.device_put once, outside the loop, on data that does not change, and a step ahead on others.",
        "cupy": "Use a pinned host array (cupyx.empty_pinned) with ndarray.set. If the data does not change, copy it "
        "once, outside the loop.",
        "native": "Allocate the host buffer once as pinned memory ($pinned_allocator) and use ${api}MemcpyAsync. "
        "If the data does not change, copy it once, outside the loop.",
    },
    cases={
        "loader": {
            "torch": "Give the DataLoader pin_memory=True, and copy with non_blocking=True. Pin a tensor that does not "
            "come from it once, with pin_memory().",
            "trainer": 'Set TrainingArguments(dataloader_pin_memory=True, accelerator_config={"non_blocking": True}).',
            "lightning": "Give the DataLoader that you pass to Lightning, or return from train_dataloader, "
            "pin_memory=True. Lightning then copies without waiting.",
        },
        "blocking": {"torch": "The memory is pinned already, but each copy waits for the GPU: pass non_blocking=True."},
        "blocking_batch": {
            "trainer": "Each copy of a batch waits for the GPU: set TrainingArguments(accelerator_config="
            '{"non_blocking": True}).',
        },
        "download": {
            "torch": "Copy the result into a pinned tensor that you allocate once (torch.empty with pin_memory=True, "
            "then copy_), or reduce it on the GPU and fetch less.",
            "jax": "Reduce the result on the GPU and fetch less, or start copy_to_host_async and read it a step late.",
            "cupy": "Copy the result into a pinned array that you allocate once (cupyx.empty_pinned, then "
            "get(out=...)), or reduce it on the GPU and fetch less.",
            "native": "Copy the result into a buffer that you allocate once as pinned memory ($pinned_allocator), or "
            "reduce it on the GPU and fetch less.",
        },
        "round_trip": {
            "torch": "Keep the data on the GPU: do what the host does between the two copies with torch operations.",
            "jax": "Keep the data on the GPU: do what the host does between the two copies with jax.numpy.",
            "cupy": "Keep the data on the GPU: do what the host does between the two copies with CuPy.",
            "native": "Keep the data on the GPU between steps, and copy only the final result back.",
        },
        "batch_copies": {
            "torch": "Create these values on the GPU, or once outside the loop, or stack them and copy them together.",
            "jax": "Put these operations under jax.jit, so that their Python numbers become constants, or pass one "
            "array.",
            "cupy": "Create these values on the GPU, or once outside the loop, or stack them and copy them together.",
            "native": "Keep these values on the GPU, or gather them in one pinned buffer and copy it once, "
            "asynchronously.",
        },
        "overlap_copies": {
            "torch": "Copy on a second torch.cuda.Stream with non_blocking=True, inputs a step ahead and results a "
            "step late. Or copy less: once if the data does not change, or in a narrower type.",
            "jax": "Call jax.device_put on inputs a step ahead, and read results a step late. Or copy less: once if "
            "the data does not change, or in a narrower type.",
            "cupy": "Copy on a second cupy.cuda.Stream(non_blocking=True), inputs a step ahead and results a step "
            "late. Or copy less: once if the data does not change, or in a narrower type.",
            "native": "Copy with ${api}MemcpyAsync on a second stream, inputs a step ahead and results a step late. Or "
            "copy less: once if the data does not change, or in a narrower type.",
        },
        "prefetch": {
            "torch": "Keep these tensors in ordinary GPU memory, or prefetch the managed buffers with "
            "${api}MemPrefetchAsync before the kernels that use them. Touch them on the host only outside the loop.",
            "jax": "Keep the arrays within the GPU's own memory: shard or shrink what does not fit, and unset "
            "TF_FORCE_UNIFIED_MEMORY if it is set.",
            "cupy": "Use CuPy's default allocator in place of managed memory, or prefetch the arrays with "
            "cupy.cuda.runtime.memPrefetchAsync before the kernels that use them. Touch them on the host only "
            "outside the loop.",
            "native": "Prefetch the managed buffers with ${api}MemPrefetchAsync before the kernels that use them, "
            "and before the host reads them. Better still, touch them on the host only outside the loop, so that "
            "they stay on the GPU.",
        },
    },
)

_ALLOCATION = Cause(
    "allocation",
    "program",
    {
        "torch": "Let PyTorch's allocator keep its blocks. If this call empties its cache, take it out of the loop. If "
        "memory is nearly full, set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True or use less.",
        "jax": "Let XLA's allocator keep its blocks: unset XLA_PYTHON_CLIENT_ALLOCATOR if it is set.",
        "cupy": "Let CuPy's memory pool keep its blocks: leave it on, and do not empty it inside the loop.",
        "native": "Allocate the buffers once, outside the loop, or use ${api}MallocAsync and ${api}FreeAsync.",
    },
    cases={
        "empty_cache": {"torch": "Take empty_cache()$at out of the loop, so that the allocator reuses its blocks."},
        "trainer_empties": {"torch": "Unset TrainingArguments' torch_empty_cache_steps, or raise it."},
        "full": {
            "torch": "PyTorch's allocator gives blocks back to make room: set "
            "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, or use less memory.",
        },
        "pinned": {"native": "Allocate or register the pinned host buffer once, outside the loop, and reuse it."},
    },
)

_EXPOSED_COMMUNICATION = Cause(
    "exposed_communication",
    "program",
    {
        "torch": "Start each collective as soon as its data is ready, and compute something else until its result is "
        "needed (async_op=True and a later wait(), where you call it yourself).",
        "jax": "Overlap collectives with computing (--xla_gpu_enable_latency_hiding_scheduler=true in XLA_FLAGS), "
        "or shard so that less is sent.",
        "native": "Run collectives on their own stream beside independent work, and merge small ones.",
    },
    cases={
        "slow_rank": {
            "native": "Even out the ranks: look at what the slow one does alone (larger batches, loading, logging).",
        },
        "ddp": {
            "torch": "DDP overlaps gradients only with the backward pass: lower its bucket_cap_mb, so that they start "
            "sooner, or give each step more samples.",
            "trainer": "DDP overlaps gradients only with the backward pass: lower TrainingArguments' "
            "ddp_bucket_cap_mb, so that they start sooner, or raise gradient_accumulation_steps.",
            "lightning": "DDP overlaps gradients only with the backward pass: lower DDPStrategy's bucket_cap_mb, so "
            "that they start sooner, or raise Trainer's accumulate_grad_batches.",
        },
        "fsdp": {
            "torch": "Let FSDP prefetch the next layer's parameters, or keep them from the forward pass for the "
            "backward one, or give each step more samples.",
        },
        "narrow": {"native": "Or send a narrower type, such as bfloat16."},
        "narrow_ddp": {
            "torch": "Or send them as bfloat16: model.register_comm_hook(None, bf16_compress_hook), from "
            "torch.distributed.algorithms.ddp_comm_hooks.default_hooks.",
            "trainer": "Or train parameters in bfloat16, whose gradients are half the size.",
            "lightning": "Or send them as bfloat16: DDPStrategy(ddp_comm_hook=bf16_compress_hook), from "
            "torch.distributed.algorithms.ddp_comm_hooks.default_hooks.",
        },
    },
)

_IMBALANCE = Cause(
    "imbalance",
    "program",
    {
        "torch": "Give every GPU work at the same time. If each has its own layers, feed them micro-batches that "
        "overlap (torch.distributed.pipelining). Otherwise launch on all before you wait for any, or run one process "
        "for each with DistributedDataParallel.",
        "jax": "Shard the arrays over all GPUs (jax.sharding.NamedSharding) and run one jitted step on them.",
        "cupy": "Launch the work on every cupy.cuda.Device first, in equal parts, and only then wait for any of "
        "them or read a result.",
        "native": "Launch the work on every GPU first, in equal parts, and only then wait for any of them. Where "
        "one needs another's result, cut the data into pieces so that their work overlaps.",
    },
    cases={
        "data_parallel": {
            "torch": "Replace DataParallel with DistributedDataParallel, and start one process for each GPU with "
            "torchrun.",
            "trainer": "Start the program with torchrun, one process for each GPU. In a single process, Trainer falls "
            "back on DataParallel.",
        },
    },
)

IDLE_CAUSES = (_LAUNCH_OVERHEAD, _HOST_WORK, _HOST_SYNC, _TRANSFER, _ALLOCATION, _EXPOSED_COMMUNICATION, _IMBALANCE)

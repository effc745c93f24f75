"""Every cause that a finding can name, with its advice."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from stallwise.schemas.findings import Level

# Whose terms the advice is in. `native` is CUDA or HIP, and `library` is for the caller of a kernel that is not theirs.
Framework = Literal["torch", "jax", "cupy", "native", "triton", "library"]
Advice = Mapping[Framework, str]  # with the placeholders of `Traits.say`

_PAGES: dict[Level, str] = {
    "kernel": "skill://bottleneck-analysis/references/causes.md",
    "program": "skill://bottleneck-analysis/references/program-causes.md",
}


@dataclass(frozen=True)
class Cause:
    name: str
    level: Level
    advice: Advice = field(default_factory=dict)  # a kernel's rule words the `native` fix itself, from what it saw
    cases: Mapping[str, Advice] = field(default_factory=dict)  # advice for special cases that the rule tells apart
    costs_precision: bool = False
    caution: str = ""  # follows the advice

    @property
    def guide(self) -> str:
        """The address of its section in the skills."""
        return f"{_PAGES[self.level]}#{self.name}"

    def fix(self, framework: Framework, case: str | None = None) -> str:
        """A case that this framework has no words for, and the runtime neither, gets the usual advice."""
        special = self.cases[case] if case else {}
        text = special.get(framework) or special.get("native") or self.advice.get(framework) or self.advice["native"]
        return f"{text} {self.caution}".rstrip()


_CHANGE_LAYOUT = (
    "Give the call contiguous operands of one dtype, with the reduced or indexed dimension last, or fuse it with its "
    "neighbours (torch.compile, jax.jit, cupy.fuse)."
)
_CHANGE_SHAPE = (
    "Give the call more work at once: batch several calls into one, or use larger sizes that are multiples of 64."
)

_ROWS = (
    Cause(
        "uncoalesced_access",
        "kernel",
        {
            "triton": "Make the block's last axis the contiguous one: load a 2D tile with tl.arange along the "
            "dimension of stride 1, in place of a loop over it.",
            "library": _CHANGE_LAYOUT,
        },
    ),
    Cause(
        "narrow_access",
        "kernel",
        {
            "triton": "Give each thread 16 contiguous bytes: raise the block size or lower num_warps, and keep "
            "pointers and sizes multiples of 16 (tl.multiple_of), so that the compiler can use wide loads.",
            "library": _CHANGE_LAYOUT,
        },
    ),
    Cause(
        "bank_conflict",
        "kernel",
        {
            "triton": "Triton lays out shared memory itself: avoid tl.trans and reshapes of loaded tiles, or try "
            "other block shapes and num_warps.",
        },
    ),
    Cause(
        "local_memory",
        "kernel",
        {
            "triton": "The block does not fit the registers: raise num_warps, or loop over smaller blocks.",
        },
    ),
    Cause(
        "atomic_contention",
        "kernel",
        {
            "triton": "Reduce within the program first (tl.sum), and issue one atomic for each program and address.",
            "library": "Many elements go to few addresses: sort the indices and reduce by segment, or sum before you "
            "scatter.",
        },
    ),
    Cause("divergence", "kernel"),
    Cause(
        "barrier_wait",
        "kernel",
        {
            "triton": "Reductions across warps need barriers: lower num_warps, or give each program several rows.",
        },
    ),
    Cause("small_grid", "kernel", {"library": _CHANGE_SHAPE}),
    Cause(
        "low_occupancy",
        "kernel",
        {
            "triton": "Use smaller blocks or fewer num_stages, or change num_warps; maxnreg caps the registers.",
            "library": _CHANGE_SHAPE,
        },
    ),
    Cause(
        "double_precision",
        "kernel",
        {
            "triton": "Cast to tl.float32 before the arithmetic, and check the accuracy. If FP64 is needed, compute "
            "those values once and share them.",
            "library": "Keep this call's data in float32: remove any .double() or dtype=float64 on the way to it, and "
            "cast NumPy arrays, which are float64 by default. Check that the result is still accurate enough.",
        },
        costs_precision=False,  # the data that it reads and writes is single precision already
    ),
    Cause(
        "expensive_math",
        "kernel",
        {
            "triton": "Compute it once and share it across the block or the loop, multiply by a reciprocal, or make "
            "divisors tl.constexpr. Where accuracy allows, use tl.exp2 and tl.rsqrt in float32 in place of libdevice.",
            "library": "Compute the costly function once and reuse it, or use its approximate form where the API has "
            "one.",
        },
    ),
    Cause(
        "matrix_units_idle",
        "kernel",
        {
            "triton": "Use tl.dot on tiles of at least 16 by 16 in place of a broadcast product and tl.sum.",
            "library": "Let the product use the $tensor_cores: allow TF32 "
            "(torch.set_float32_matmul_precision('high')), or give it bf16 operands. Check the accuracy.",
        },
        costs_precision=True,
    ),
    Cause(
        "exposed_latency",
        "kernel",
        {
            "triton": "Load more at once: larger blocks, a loop with tl.range(..., num_stages=3), or loads moved "
            "ahead of the code that uses the earlier ones.",
        },
    ),
    Cause("dependency_chain", "kernel"),
    Cause(
        "instruction_overhead",
        "kernel",
        {
            "triton": "Make sizes and strides tl.constexpr, and compute 32-bit offsets outside the loop.",
            "library": _CHANGE_LAYOUT,
        },
    ),
    Cause(
        "poor_reuse",
        "kernel",
        {
            "library": "The call reads its input several times. Use an operator that makes one pass, such as "
            "scaled_dot_product_attention, var_mean or a fused norm, or write a kernel that keeps the data on the "
            "chip.",
        },
    ),
    Cause("thread_per_row", "kernel", {"library": _CHANGE_LAYOUT}),
    Cause("low_work_per_thread", "kernel", {"library": _CHANGE_LAYOUT}),
    Cause(
        "launch_overhead",
        "kernel",
        {
            "library": "Make fewer, larger calls, or replay the sequence as a CUDA or HIP graph.",
        },
    ),
    Cause("at_memory_roof", "kernel"),
    Cause("at_compute_roof", "kernel"),
    Cause("unexplained_time", "kernel"),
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
        "unfused_kernels",
        "program",
        {
            "torch": "Put this function under torch.compile, or call the fused operator if there is one (F.gelu, "
            "F.layer_norm, F.rms_norm, F.scaled_dot_product_attention).",
            "jax": "Put these operations under one jax.jit.",
            "cupy": "Merge these operations with @cupy.fuse, or write them as one ElementwiseKernel or "
            "ReductionKernel.",
            "native": "Do these operations in one kernel, keeping the intermediates in registers.",
        },
    ),
    Cause(
        "layout_copies",
        "program",
        {
            "torch": "Drop .contiguous(), .clone() and .to() where the next operator takes a view (matmul does), "
            "convert weights once outside the loop, and write into a preallocated tensor in place of torch.cat.",
            "jax": "Store the arrays in the layout and type in which they are used, and convert them only once.",
            "cupy": "Drop copy(), ascontiguousarray() and astype() where a view will do, convert constants once "
            "outside the loop, and write into a preallocated array (out=) in place of concatenate.",
            "native": "Swap pointers in place of copying, and keep the data in the layout and type in which it is "
            "used.",
        },
    ),
    Cause(
        "matrix_units_idle",
        "program",
        {
            "torch": 'Call torch.set_float32_matmul_precision("high") for TF32 (convolutions: '
            "torch.backends.cudnn.allow_tf32), or gain more under torch.autocast with bfloat16.",
            "jax": 'Set jax_default_matmul_precision to "tensorfloat32", and drop precision=HIGHEST; or use bfloat16.',
            "cupy": "Set CUPY_TF32=1 in the environment, or multiply float16 arrays.",
            "native": "Allow TF32 in the library call (cublasSetMathMode with CUBLAS_TF32_TENSOR_OP_MATH), or pass it "
            "16-bit inputs.",
        },
        cases={
            "half": {
                "torch": "Run the products in 16 bits, under torch.autocast.",
                "native": "Pass the library 16-bit inputs, and accumulate in fp32.",
            },
        },
        costs_precision=True,
        caution="Inputs then keep about three decimal digits, so check the result.",
    ),
    Cause(
        "double_precision",
        "program",
        {
            "torch": "Keep tensors in float32: drop .double(), and convert NumPy arrays, which are float64, with "
            ".float().",
            "jax": "Keep arrays in float32, or turn jax_enable_x64 off.",
            "cupy": "Create arrays with dtype=cupy.float32; the default is float64.",
            "native": "Use float data, and the library's single-precision routines.",
        },
        costs_precision=True,
        caution="Leave it if the result needs more than seven digits.",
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

CAUSES: Mapping[tuple[Level, str], Cause] = {(row.level, row.name): row for row in _ROWS}

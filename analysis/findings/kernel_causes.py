"""The causes inside one kernel, with their advice."""

from stallwise.analysis.findings.cause import Cause

_CHANGE_LAYOUT = (
    "Give the call contiguous operands of one dtype, with the reduced or indexed dimension last, or fuse it with its "
    "neighbours (torch.compile, jax.jit, cupy.fuse)."
)
_CHANGE_SHAPE = (
    "Give the call more work at once: batch several calls into one, or use larger sizes that are multiples of 64."
)

KERNEL_CAUSES = (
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
)

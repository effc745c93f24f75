"""The causes in the work that a program gives the GPU, with their advice."""

from stallwise.analysis.findings.cause import Cause

WORK_CAUSES = (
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
)

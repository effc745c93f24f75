"""The causes in the work that a program gives the GPU, with their advice."""

from stallwise.analysis.findings.cause import Advice, Cause

_AUTOCAST = 'run the forward pass and the loss under torch.autocast("cuda", dtype=torch.bfloat16)'
_TF32 = 'Call torch.set_float32_matmul_precision("high") for TF32 (convolutions: torch.backends.cudnn.allow_tf32)'
_CHANNELS_LAST = (
    "onvert the model once with model.to(memory_format=torch.channels_last), and each batch of images in the same way "
    "(torch.channels_last_3d for volumes)."
)
_SDPA = "F.scaled_dot_product_attention(q, k, v)"
_HALF: Advice = {
    "torch": "Run the forward pass in 16 bits, under torch.autocast: bfloat16 if this GPU has it, or else "
    "float16 with a GradScaler.",
    "trainer": "Pass bf16=True to TrainingArguments if this GPU has bfloat16, or else fp16=True.",
    "lightning": 'Pass precision="bf16-mixed" to the Trainer if this GPU has bfloat16, or else "16-mixed".',
    "native": "Pass the library 16-bit inputs, and accumulate in fp32.",
}

WORK_CAUSES = (
    Cause(
        "unfused_kernels",
        "program",
        {
            "torch": "Put this function, or the whole model, under torch.compile.",
            "trainer": "Pass torch_compile=True to TrainingArguments.",
            "lightning": "Wrap the model in torch.compile before you pass it to the Trainer.",
            "jax": "Put these operations under one jax.jit.",
            "cupy": "Merge these operations with @cupy.fuse, or write them as one ElementwiseKernel or "
            "ReductionKernel.",
            "native": "Do these operations in one kernel, keeping the intermediates in registers.",
        },
        cases={
            "compiled": {
                "torch": "These operations run outside the compiled code. Move them into the compiled function, or "
                "remove the graph break that leaves them out (TORCH_LOGS=graph_breaks lists those).",
            },
            "scatter": {
                "torch": "Put the model under torch.compile, which gathers and scatters in one kernel. If the indices "
                "stay the same and the rows are only weighted and summed, build a sparse CSR matrix of them once and "
                "multiply by it (torch.sparse.mm).",
            },
            "attention": {
                "torch": f"Replace the two products and the softmax with {_SDPA}. Pass is_causal=True for a causal "
                "mask, and any other as attn_mask.",
            },
            "eager_attention": {
                "torch": 'Load the model with attn_implementation="sdpa", and do not ask for output_attentions.',
            },
            "attention_weights": {
                "torch": "Pass need_weights=False to nn.MultiheadAttention, which then calls a fused kernel.",
            },
        },
        switches={None: "compile", "scatter": "compile"},
    ),
    Cause(
        "layout_copies",
        "program",
        {
            "torch": "$call copies a whole tensor. Pass a view on where the next operator takes one, as a product of "
            "two matrices does, or store the tensor once in the layout in which it is used.",
            "jax": "Store the arrays in the layout and type in which they are used, and convert them only once.",
            "cupy": "Pass a view on in place of this copy, or store the array once in the layout in which it is used.",
            "native": "Swap pointers in place of copying, and keep the data in the layout and type in which it is "
            "used.",
        },
        cases={
            "cast": {
                "native": "$call converts a whole array. Keep it in the type in which it is used, or convert it once, "
                "outside the loop."
            },
            "autocast": {
                "torch": "autocast converts the weights again each time that it is entered. For inference, convert the "
                "model and its inputs once to the 16-bit type, and drop autocast.",
            },
            "cat": {
                "native": "$call copies all its parts. Allocate the whole array once, and write each part into its "
                "slice."
            },
            "cache": {"torch": 'Pass cache_implementation="static" to generate, so that the cache is allocated once.'},
            "channels_last": {
                "torch": f"C{_CHANNELS_LAST}",
                "native": "Store the images and the filters in NHWC, and describe them so to the library.",
            },
            "channels_last_on_request": {
                "torch": f"Set PYTORCH_MIOPEN_SUGGEST_NHWC=1 in the environment. Then c{_CHANNELS_LAST}",
                "native": "Store the images and the filters in NHWC, and describe them so to the library.",
            },
        },
        switches={"cache": "static_cache", "channels_last": "channels_last"},
    ),
    Cause(
        "slow_operator",
        "program",
        {
            "torch": "Pad $size to $padded where the layer is defined, as for a vocabulary. If the result must stay "
            "the same, pad with zeros, and mask or slice off the extra outputs.",
            "native": "Pad $size to $padded, with zeros, and ignore the extra outputs.",
        },
        cases={
            "thin": {
                "native": "Do these products in fewer, larger calls: concatenate the matrices that share a factor, "
                "stack independent ones into one batched product, or raise the batch size. If the inner size is long, "
                "cut it into a batch, and sum the results.",
            },
            "attention_shape": {
                "torch": "Give scaled_dot_product_attention tensors of four dimensions, [batch, heads, length, size], "
                "of which the last is contiguous.",
            },
            "attention_groups": {
                "torch": "Repeat the keys and values for each query head (repeat_interleave) in place of enable_gqa, "
                "so that the memory-efficient kernel can run. In bfloat16 and without a mask, a flash kernel takes "
                "them as they are.",
            },
            "attention_head": {
                "torch": "Make the head size a multiple of 8, or pad the queries, keys and values to one and "
                "pass the old `scale`."
            },
            "attention_mask": {
                "torch": "If the mask is only causal, pass is_causal=True in its place. Otherwise try cuDNN's kernel, "
                "which takes a mask: with torch.nn.attention.sdpa_kernel(SDPBackend.CUDNN_ATTENTION).",
            },
            "attention_in_transformers": {
                "torch": "transformers makes a mask where a batch is padded, or attention has a window. Give it "
                "batches without padding, or install flash-attn and load the model with "
                'attn_implementation="flash_attention_2".',
            },
            "attention_switched_off": {
                "torch": "Allow the fused back ends: look for an sdpa_kernel() around this call, or for a "
                "torch.backends.cuda.enable_*_sdp(False). If there is none, run the call once under "
                "sdpa_kernel(SDPBackend.FLASH_ATTENTION), and PyTorch says what is in the way.",
            },
            "attention_unexplained": {
                "torch": "Give it inputs that a flash kernel takes: 16 bits, four dimensions, and is_causal in place "
                "of a mask. Run the call once under torch.nn.attention.sdpa_kernel(SDPBackend.FLASH_ATTENTION), and "
                "PyTorch says what is in the way.",
            },
        },
    ),
    Cause(
        "matrix_units_idle",
        "program",
        {
            "torch": f"{_TF32}. For bf16, {_AUTOCAST}.",
            "trainer": "Pass tf32=True to TrainingArguments for TF32, or bf16=True for bfloat16.",
            "lightning": f'{_TF32}. For bfloat16, pass precision="bf16-mixed" to the Trainer.',
            "jax": 'Set jax_default_matmul_precision to "tensorfloat32", and drop precision=HIGHEST; or use bfloat16.',
            "cupy": "Set CUPY_TF32=1 in the environment, or multiply float16 arrays.",
            "native": "Allow TF32 in the library call (cublasSetMathMode with CUBLAS_TF32_TENSOR_OP_MATH), or pass it "
            "16-bit inputs.",
        },
        cases={
            "half": _HALF,
        },
        costs_precision=True,
        caution="Inputs then keep about three decimal digits, so check the result.",
        switches={None: "tf32"},
    ),
    Cause(
        "wide_precision",
        "program",
        {
            "torch": f"Use bf16: {_AUTOCAST}.",
            "trainer": "Pass bf16=True to TrainingArguments.",
            "lightning": 'Pass precision="bf16-mixed" to the Trainer.',
            "jax": "Compute in jnp.bfloat16 (in Flax, the layers' dtype), and keep the parameters in float32.",
            "cupy": "Multiply float16 arrays.",
            "native": "Pass the library 16-bit inputs, and accumulate in fp32.",
        },
        cases={
            "half": _HALF,
            "in_part": {
                "torch": "Other work already runs in 16 bits. Give this call bfloat16 or float16 inputs too: bring it "
                "under torch.autocast, or convert its tensors.",
            },
        },
        costs_precision=True,
        caution="Values then keep two or three decimal digits, so check the result.",
        switches={None: "bf16"},
    ),
    Cause(
        "double_precision",
        "program",
        {
            "torch": "Keep these tensors in float32: convert them with .float() where they are made. A tensor made "
            "from a NumPy array is usually float64.",
            "jax": "Keep arrays in float32, or turn jax_enable_x64 off.",
            "cupy": "Create arrays with dtype=cupy.float32; the default is float64.",
            "native": "Use float data, and the library's single-precision routines.",
        },
        costs_precision=True,
        caution="Leave it if the result needs more than seven digits.",
    ),
)

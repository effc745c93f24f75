"""What a library's kernel is for, more finely than its family says, and how wide its numbers are."""

import re
from functools import lru_cache
from typing import Literal

from stallwise.analysis.operators.kernels import family_of, is_vector_fp32_product
from stallwise.analysis.ownership import has_library_name

Role = Literal[
    "attention",  # all of it in one kernel
    "softmax",
    "batch_norm",
    "norm",
    "pool",  # in NCHW
    "pointwise",  # dropout and losses
    "gather",
    "scatter",
    "conversion",  # between NCHW and NHWC, which the convolution library makes by itself
    "cast",
    "cat",
    "none",
]
Width = Literal["vector_fp32", "matrix_fp32", "narrow", "unknown"]

_ROLES: tuple[tuple[Role, re.Pattern[str]], ...] = (
    ("attention", re.compile(r"fmha|flash_(fwd|bwd)|_sdpa_", re.I)),
    ("softmax", re.compile(r"softmax_warp_\w+<(\w+(::\w+)?, ){3}\d+, false|(?<!Log)SoftMax(For|Back)wardEpilogue")),
    ("batch_norm", re.compile(r"cudnn::bn_|cudnn::batchnorm_|MIOpenBatchNorm|at::.*batch_norm_\w+_kernel")),
    ("norm", re.compile(r"at::.*(layer_?norm|GammaBeta|RowwiseMoments|InternalGradients|cuComputeGrad)", re.I)),
    ("pool", re.compile(r"at::.*max_pool_\w+_nchw")),
    ("pointwise", re.compile(r"at::.*(fused_dropout|nll_loss)")),
    ("scatter", re.compile(r"at::.*(scatter_gather_internal_kernel<true|indexFunc(Large|Small)|indexing_backward)")),
    ("gather", re.compile(r"at::.*(scatter_gather_|gather_kernel|indexSelect|index_elementwise_kernel)")),
    ("conversion", re.compile(r"nchwToNhwc|nhwcToNchw|batched_transpose_|transpose_[NC]{2}HW2")),
    ("cast", re.compile(r"float16_copy_kernel|direct_copy.*WithCast|^cupy_copy__(\w+?)_(?!\1$)\w+$|^\w+_convert")),
    ("cat", re.compile(r"CatArrayBatchedCopy|^(cupy|wrapped|loop|input)_concatenate")),
)
# The first that matches counts: CUTLASS's `s1688gemm` takes TF32 unless the name gives a narrower type.
_WIDTHS: tuple[tuple[Width, re.Pattern[str]], ...] = (
    ("matrix_fp32", re.compile(r"tf32|tfloat32|Cijk_\w{4}_\w{4}_SB?_|igemm_\w+_fp32|fmha_cutlass[FB]_f32")),
    ("narrow", re.compile(r"f(p|loat)?16|half|e4m3|e5m2|_[hi]\d*gemm|nvjet_(sm\d+_)?[thq]|Cijk_\w{4}_\w{4}_[BHFI]")),
    ("matrix_fp32", re.compile(r"tensorop_s1688")),
)


@lru_cache(maxsize=4096)
def role_of(name: str) -> Role:
    return (
        next((role for role, pattern in _ROLES if pattern.search(name)), "none") if has_library_name(name) else "none"
    )


@lru_cache(maxsize=4096)
def width_of(name: str) -> Width:
    """Of a product, a convolution or attention."""
    is_convolution = has_library_name(name) and "ImplicitGemm" in name
    if family_of(name) != "product" and role_of(name) != "attention" and not is_convolution:
        return "unknown"
    if is_vector_fp32_product(name):
        return "vector_fp32"
    return next((width for width, pattern in _WIDTHS if pattern.search(name)), "unknown")

"""What kind of work a library's kernel does, by its name."""

import re
from functools import lru_cache
from typing import Literal

from stallwise.analysis.launches.names import is_collective
from stallwise.analysis.ownership import has_library_name

Family = Literal[
    "product", "elementwise", "reduction", "layout", "collective", "upload", "download", "migration", "other"
]

_PRODUCT = re.compile(r"gemm|gemv|nvjet|Cijk_|xmma|scudnn|convolve|[dw]grad|fprop|winograd|triton_(tem|b?mm)", re.I)
_VECTOR_FP32 = re.compile(r"sgemm|scudnn|f32f32_f32f32|gemmSN_\w+<float|[dw]grad\w*_engine\w*<float|Cijk_\w+?_SB?_")
_MATRIX_UNITS = re.compile(r"tf32|tensorop|s(884|1688|16816)|_MI\d|sgemm<(__half|__nv_bfloat16|double)")
_LAYOUT = re.compile(
    r"direct_copy_kernel|float16_copy_kernel|CatArrayBatchedCopy|nchwToNhwc|nhwcToNchw|batched_transpose_|"
    r"^cupy_(copy|concatenate)|^(wrapped|loop|input)_(transpose|convert|concatenate|copy)(_fusion)?(_\d+)?\b|transpose_[NC]{2}HW2"
)
_REDUCTION = re.compile(
    r"::reduce_kernel<|softmax_warp_|SoftMax(For|Back)ward|^cupy_(sum|mean|max|min|var|prod)|^wrapped_reduce"
)
_ELEMENTWISE = re.compile(r"elementwise_kernel|^cupy_\w+__\w+|^wrapped_")
_NOT_FUSABLE = re.compile(r"index_elementwise|scatter|gather|distribution_")
# ATen passes scalars as doubles to kernels of any type, so only the first template argument counts.
_DOUBLE = re.compile(r"\w(?<!optional)<double[,>]|dgemm|f64f64|_d884|Cijk_\w+?_DB?_|^cupy_\w+__\w*float64")
_LOWER_PRECISION = re.compile(r"\w<(float|c10::Half|c10::BFloat16)[,>]")


@lru_cache(maxsize=4096)
def family_of(name: str) -> Family:
    """A user's own kernel is `other`: its name says nothing that can be relied on."""
    if is_collective(name):
        return "collective"
    if not has_library_name(name) or _NOT_FUSABLE.search(name):
        return "other"
    families: tuple[tuple[Family, re.Pattern[str]], ...] = (
        ("layout", _LAYOUT),
        ("reduction", _REDUCTION),
        ("elementwise", _ELEMENTWISE),
        ("product", _PRODUCT),
    )
    return next((family for family, pattern in families if pattern.search(name)), "other")


def is_vector_fp32_product(name: str) -> bool:
    return family_of(name) == "product" and bool(_VECTOR_FP32.search(name)) and not _MATRIX_UNITS.search(name)


def is_double(name: str) -> bool:
    return has_library_name(name) and bool(_DOUBLE.search(name)) and not _LOWER_PRECISION.search(name)

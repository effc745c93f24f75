"""The peak that an operator is measured against, and its least time there."""

import re
from functools import lru_cache

import numpy as np
import pandas as pd

from stallwise.analysis.operators.kernels import is_vector_fp32_product
from stallwise.analysis.roofline.peaks import peak_gbps, peak_tflops
from stallwise.schemas.counters import DataType, Device

MATRIX_FAMILIES = ("product", "convolution", "attention")
LARGEST_CACHE_BYTES = 256 * 2**20  # MI300's; traces do not state a GPU's own
ABOVE_RATING = 1.25  # what a clock above the rated one and a coarse timer can explain

_PRECISIONS: tuple[tuple[str, DataType], ...] = (
    ("bfloat16", "bf16"),
    ("float16", "fp16"),
    ("float32|complex64", "fp32"),
    ("float64|complex128", "fp64"),
    ("float8", "fp8"),
    ("float4", "fp4"),
    ("u?int8", "int8"),
)
# ATen passes scalars of other types too, so the first type in a name counts.
_TYPE_IN_NAME = re.compile(
    r"""(?P<bfloat16>BFloat16|bfloat16|bf16|nvjet_(sm\d+_)?tst)
    | (?P<float16>c10::Half|__half|half_t|fp?16|h(884|1688|16816)|nvjet_(sm\d+_)?hsh)
    | (?P<float32>((?<!optional)<|lambda\()float[,>)]|sgemm(?!<)|scudnn|tf32|f32f32_|s1688gemm_\d|nvjet_(sm\d+_)?sss)
    | (?P<float64>((?<!optional)<|lambda\()double[,>)]|dgemm|f64f64)
    | (?P<int64>Functor\w*<long[,>])
    | (?P<bits16>OpaqueType<2) | (?P<bits32>OpaqueType<4) | (?P<bits64>OpaqueType<8)""",
    re.VERBOSE,
)
_CASTS = re.compile(r"copy_kernel|WithCast")
_TF32 = re.compile(r"tf32|xf32|tensorop|s1688|nvjet|_S_MX_|fmha_cutlass\w+_sm[89]", re.I)
_FEWER_OPERATIONS = re.compile(r"winograd|fft|Sp3AsmConv|cf32", re.I)


@lru_cache(maxsize=4096)
def dtype_in_name(kernel: str) -> str | None:
    """The type of the data that a library's kernel works on. One that casts has two, so it has none."""
    found = None if _CASTS.search(kernel) else _TYPE_IN_NAME.search(kernel)
    return found.lastgroup if found else None


def _peak(device: Device, matrix: bool, dtype: str, kernel: str, fast: bool) -> tuple[DataType | None, float | None]:
    """`fast` says that it beat the vector units' peak for fp32."""
    precision = next((precision for names, precision in _PRECISIONS if re.match(names, dtype)), None)
    if not matrix:  # these compute in 32 bits, whatever they read
        precision = "fp64" if precision == "fp64" else "fp32"
        return precision, peak_tflops(device, "vector", precision)
    if precision is None:
        return None, None
    if precision == "fp32":
        if is_vector_fp32_product(kernel):
            return precision, peak_tflops(device, "vector", precision)
        if _TF32.search(kernel) or (fast and not _FEWER_OPERATIONS.search(kernel)):
            precision = "tf32"
    own = peak_tflops(device, "matrix", precision)
    return precision, own or (peak_tflops(device, "vector", precision) if precision in ("fp32", "fp64") else None)


def with_roofs(runs: pd.DataFrame, device: Device) -> pd.DataFrame:
    """`runs` has a row for each run of an operator: its family, main kernel, time_us, dtype, flops and bytes."""
    flops, size, time_us = (runs[column].to_numpy() for column in ("flops", "bytes", "time_us"))
    fp32 = max(peak_tflops(device, "vector", "fp32") or np.inf, peak_tflops(device, "matrix", "fp32") or 0)
    kinds = pd.DataFrame(
        {
            "matrix": runs["family"].isin(MATRIX_FAMILIES),
            "dtype": runs["dtype"].fillna(""),
            "kernel": runs["kernel"].where(runs["family"].isin(MATRIX_FAMILIES), ""),
            "fast": flops / time_us / 1e6 > fp32 * ABOVE_RATING,
        }
    )
    codes = kinds.groupby(list(kinds), sort=False).ngroup().to_numpy()
    peaks = [_peak(device, *kind) for kind in kinds.drop_duplicates().itertuples(index=False)]
    precision = np.array([each for each, _ in peaks], object)[codes]
    peak = np.where(np.isnan(flops), np.nan, np.array([each for _, each in peaks], float)[codes])

    bytes_per_us = (peak_gbps(device) or np.nan) * 1e3
    computing_us = np.where(flops == 0, 0, flops / peak / 1e6)
    least_us = np.maximum(computing_us, size / bytes_per_us)
    # A cache can beat DRAM, and Winograd's method needs fewer operations. Past that, the formula is not about what ran:
    # a mask may have spared most of the work, or some kernels are missing from the recording.
    saves = kinds["kernel"].map(_FEWER_OPERATIONS.search).notna().to_numpy()
    surely_us = np.fmax(np.where(saves, 0, computing_us), (size - LARGEST_CACHE_BYTES) / bytes_per_us)
    impossible = surely_us > time_us * ABOVE_RATING
    unsure = impossible & ~runs["family"].isin(["product", "convolution"]).to_numpy()
    return runs.assign(
        flops=runs["flops"].mask(unsure),
        bytes=runs["bytes"].mask(unsure),
        least_us=np.where(impossible, np.nan, np.minimum(least_us, time_us)),
        peak_tflops=peak,
        precision=pd.Series(precision, dtype=object).mask(np.isnan(flops)),
    )

"""What differs between the vendors' GPUs, as data, so that no analysis or tool needs to ask which one it has."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from string import Template
from typing import Literal

Vendor = Literal["nvidia", "amd"]


@dataclass(frozen=True, kw_only=True)
class Traits:
    name: str
    nouns: Mapping[str, str]  # the vendor's word for each placeholder that `say` fills

    # The hardware
    arch_prefix: str
    wave_size: int  # where the capture does not give it
    sector_bytes: int = 32
    dram_trip_us: float = 0.55  # a load's latency under load, as measured on H100 and H200
    cache_trip_us: float = 0.15
    block_start_cycles: int | None  # an SM takes a new block at most this often; None where it is not known
    separate_vector_pipes: bool  # FP64, FP32 and FP16 are counted apart
    fp32_matrix_dtype: Literal["tf32", "fp32"]  # what the matrix units make of FP32 inputs

    # The libraries
    product_reach: float  # of the matrix peak, in large products of a good shape: on H100 and H200, and on MI300X
    picks_nhwc: bool  # PyTorch gives the convolution library NHWC tensors, and Inductor makes them, without being asked

    # The profiler and the compiler
    counts_clock: bool  # the cycle count covers the kernel alone, so it gives the clock that the kernel ran at
    has_thread_trace: bool
    counters_command: str
    line_info_flags: str
    symbol_suffix: str = ""  # which some of the profiler's files leave on a kernel's name

    # The runtime
    runtime: Literal["cuda", "hip"]
    visible_devices: str  # the variable that picks GPUs
    lists_only_visible: bool = False  # detect_gpu sees only those, and numbers them from 0
    runtime_devices: tuple[str, ...] = ()  # the first of these that is not empty picks again, among those
    listed_order: Mapping[str, str] = field(default_factory=dict)  # makes programs number GPUs as detect_gpu does

    def say(self, text: str, /, **words: str) -> str:
        """Puts the vendor's nouns for placeholders such as `$warp`, `$Warps` and `$SM`, and `words` for the others.

        A user's text belongs in `words`, never in `text`.
        """
        nouns = {**self.nouns, **{f"{name}s": f"{noun}s" for name, noun in self.nouns.items()}}
        opening = {name[0].upper() + name[1:]: noun[0].upper() + noun[1:] for name, noun in nouns.items()}
        return Template(text).substitute({**opening, **nouns, **words})


TRAITS: dict[Vendor, Traits] = {
    "nvidia": Traits(
        name="NVIDIA",
        nouns={
            "warp": "warp",
            "SM": "SM",
            "tensor_core": "tensor core",
            "vector_unit": "CUDA core",
            "shared_memory": "shared memory",
            "api": "cuda",
            "pinned_allocator": "cudaMallocHost",
        },
        arch_prefix="sm_",
        wave_size=32,
        block_start_cycles=160,
        separate_vector_pipes=True,
        fp32_matrix_dtype="tf32",
        product_reach=0.62,
        picks_nhwc=True,
        counts_clock=True,
        has_thread_trace=False,
        counters_command="ncu --set full",
        line_info_flags="-lineinfo (nvcc; not -G, which changes the code)",
        runtime="cuda",
        visible_devices="CUDA_VISIBLE_DEVICES",
        listed_order={"CUDA_DEVICE_ORDER": "PCI_BUS_ID"},
    ),
    "amd": Traits(
        name="AMD",
        nouns={
            "warp": "wavefront",
            "SM": "CU",
            "tensor_core": "matrix core",
            "vector_unit": "vector ALU",
            "shared_memory": "LDS",
            "api": "hip",
            "pinned_allocator": "hipHostMalloc",
        },
        arch_prefix="gfx",
        wave_size=64,
        block_start_cycles=None,
        separate_vector_pipes=False,
        fp32_matrix_dtype="fp32",
        product_reach=0.38,
        picks_nhwc=False,
        counts_clock=False,
        has_thread_trace=True,
        counters_command="rocprofv3 --pmc",
        line_info_flags="-g or -gline-tables-only (hipcc), keeping -O3",
        symbol_suffix=".kd",
        runtime="hip",
        visible_devices="ROCR_VISIBLE_DEVICES",
        lists_only_visible=True,
        runtime_devices=("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"),
    ),
}


def vendor_of(arch: str) -> Vendor:
    return next(vendor for vendor, traits in TRAITS.items() if arch.startswith(traits.arch_prefix))

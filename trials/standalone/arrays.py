"""What PyTorch's, CuPy's, JAX's and NumPy's arrays each spell in their own way."""

from __future__ import annotations

import gc
import importlib
import math
import re
import sys
from collections.abc import Iterator
from typing import Any

Spec = dict[str, Any]  # what `spec_of` returns
GPU_PIECE, HOST_PIECE = 1 << 24, 1 << 18  # elements that are worked on at a time
MOST_FETCHED = 1 << 22  # JAX compiles each operation for each shape, so its smaller arrays are compared by NumPy
OUT_OF_MEMORY = re.compile(r"out.?of.?memory|ALLOC_FAILED|RESOURCE_EXHAUSTED", re.I)
_ARRAY_TYPES = {"torch": "Tensor", "numpy": "ndarray", "cupy": "ndarray", "jax": "Array"}


def is_torch(value: Any, *names: str) -> bool:
    """Whether it is of the class at this place in PyTorch, such as nn, Module."""
    kind: Any = sys.modules.get("torch")
    for name in names:
        kind = getattr(kind, name, None)
    return kind is not None and isinstance(value, kind)


def library_of(value: Any) -> str | None:
    """None for all but a dense array of numbers."""
    for name, kind in _ARRAY_TYPES.items():
        array_type: Any = getattr(sys.modules.get(name), kind, ())
        if isinstance(value, array_type):
            if name == "torch":
                is_dense = value.layout == sys.modules[name].strided and not (value.is_nested or value.is_quantized)
                return name if is_dense else None
            is_text = getattr(value.dtype, "kind", None) in tuple("OSUMmT")
            return None if is_text or str(value.dtype).startswith(("key", "[")) else name
    return None


def namespace(library: str | None) -> Any:
    return importlib.import_module("jax.numpy" if library == "jax" else str(library))


def functions_for(array: Any) -> Any:
    return namespace(library_of(array))


def dtype_of(array: Any) -> str:
    return str(array.dtype).replace("torch.", "")


def is_donated(value: Any) -> bool:
    return library_of(value) == "jax" and value.is_deleted()


def gpu_of(array: Any) -> int | None:
    library = library_of(array)
    if library == "torch":
        return int(array.device.index) if array.is_cuda else None
    if library == "jax":
        device = next(iter(array.devices()))
        return int(device.local_hardware_id) if device.platform == "gpu" else None
    return int(array.device.id) if library == "cupy" else None


def spec_of(array: Any) -> Spec:
    kind, library = type(array), library_of(array)
    return {
        "type": f"{kind.__module__}.{kind.__qualname__}".replace("torch.nn.parameter.Parameter", "torch.Tensor"),
        "library": library,
        "dtype": dtype_of(array),
        "shape": list(array.shape),
        "gpu": gpu_of(array),
        "itemsize": array.element_size() if library == "torch" else array.dtype.itemsize,
    }


def size_of(spec: Spec) -> int:
    return int(math.prod(spec["shape"]) * spec["itemsize"]) if "library" in spec else 0


def layout_of(array: Any) -> Spec:
    """What an argument keeps besides its values."""
    library = library_of(array)
    if library == "torch":
        strides = None if array.is_contiguous() else _strides(array)
        return {"strides": strides, "trains": array.requires_grad, "parameter": is_torch(array, "nn", "Parameter")}
    if library == "jax" or array.flags.c_contiguous or min(array.strides) < 0:
        return {}
    return {"strides": _strides(array)}


def _strides(array: Any) -> list[int]:
    return list(array.stride()) if library_of(array) == "torch" else [each // array.itemsize for each in array.strides]


def _span(shape: list[int], strides: list[int]) -> int:
    """The elements from its first to its last."""
    return 1 + sum((size - 1) * strides[axis] for axis, size in enumerate(shape))


def shared_layouts(found: list[Any]) -> dict[int, Spec]:
    """For the arrays that are views of the same memory, by their place in the list."""
    extents = []
    for index, array in enumerate(found):
        spec = spec_of(array)
        if spec["library"] != "jax" and size_of(spec) and min(strides := _strides(array), default=0) >= 0:
            first = address(array) // spec["itemsize"]
            extents.append(
                (
                    str((spec["library"], spec["dtype"], spec["gpu"])),
                    first,
                    first + _span(spec["shape"], strides),
                    index,
                )
            )
    groups: list[list[tuple[str, int, int, int]]] = []
    for extent in sorted(extents):
        if not groups or groups[-1][0][0] != extent[0] or max(each[2] for each in groups[-1]) <= extent[1]:
            groups.append([])
        groups[-1].append(extent)
    return {
        index: {
            "strides": _strides(found[index]),
            "shares": [number, first - group[0][1], max(each[2] for each in group) - group[0][1]],
        }
        for number, group in enumerate(groups)
        for _, first, _, index in group
        if len(group) > 1
    }


def with_layout(array: Any, layout: Spec, memories: dict[int, Any]) -> Any:
    """`memories` are those that several of one call's arguments share."""
    xp, shape, strides = functions_for(array), array.shape, layout.get("strides") or []
    if strides or "shares" in layout:
        is_tensor = library_of(array) == "torch"
        number, first, span = layout.get("shares") or (id(layout), 0, _span(shape, strides))
        if number not in memories:
            memories[number] = array.new_zeros(span) if is_tensor else xp.zeros(span, array.dtype)
        if is_tensor:
            view = memories[number].as_strided(shape, strides, first).detach()
        else:
            view = xp.lib.stride_tricks.as_strided(
                memories[number][first:], shape, [each * array.itemsize for each in strides]
            )
        distinct = tuple(slice(None) if stride else slice(1) for stride in strides)
        view[distinct] = array[distinct]
        array = view
    if layout.get("parameter"):
        return xp.nn.Parameter(array, layout["trains"])
    return array.requires_grad_() if layout.get("trains") else array


def refilled(old: Any, new: Any) -> Any:
    """`old` with the values of `new`, where it can take them; else `new`."""
    library, layout = library_of(new), layout_of(new)
    if "jax" in (library, library_of(old)) or 0 in (layout.get("strides") or ()) or spec_of(old) != spec_of(new):
        return new
    if layout_of(old) != layout or layout.get("trains") or (library == "numpy" and not old.flags.writeable):
        return new
    old[...] = new
    return old


def dense(array: Any) -> Any:
    library = library_of(array)
    if library == "torch":
        return array.detach().resolve_conj().resolve_neg().contiguous()
    if library == "jax":
        return array.block_until_ready()
    return array if array.flags.c_contiguous else array.copy(order="C")


def address(array: Any) -> int:
    library = library_of(array)
    if library == "torch":
        return int(array.data_ptr())
    if library == "jax":
        return int(array.unsafe_buffer_pointer())
    return int(array.data.ptr if library == "cupy" else array.__array_interface__["data"][0])


def empty(spec: Spec, shape: list[int]) -> Any:
    xp, ordinal = namespace(spec["library"]), spec["gpu"]
    if spec["library"] == "torch":
        return xp.empty(shape, dtype=getattr(xp, spec["dtype"]), device="cpu" if ordinal is None else ordinal)
    if spec["library"] == "jax":
        device = sys.modules["jax"].devices("cpu" if ordinal is None else "gpu")[ordinal or 0]
        with sys.modules["jax"].default_device(device):
            return xp.zeros(shape, spec["dtype"]).block_until_ready()
    return xp.empty(shape, spec["dtype"])


def copy_of(array: Any) -> Any:
    return array.detach().clone() if library_of(array) == "torch" else array.copy()


def cast(array: Any, dtype: str) -> Any:
    return array.to(getattr(sys.modules["torch"], dtype)) if library_of(array) == "torch" else array.astype(dtype)


def reinterpreted(array: Any, dtype: str) -> Any:
    return array.view(getattr(sys.modules["torch"], dtype) if library_of(array) == "torch" else dtype)


def flat(array: Any) -> Any:
    if library_of(array) == "jax" and (array.size <= MOST_FETCHED or dtype_of(array) in ("float64", "complex128")):
        array = sys.modules["numpy"].asarray(array)
    return dense(array).reshape(-1)


def like(piece: Any, other: Any) -> Any:
    """For arithmetic with an array that `flat` has taken from JAX to NumPy."""
    return sys.modules["numpy"].asarray(piece) if library_of(other) == "numpy" else piece


def computable(array: Any) -> Any:
    """In a type that has every operation, and enough range for a difference."""
    dtype = dtype_of(array)
    if dtype in ("float32", "float64", "float128", "complex64", "complex128"):
        return array
    return cast(array, "complex64" if dtype == "complex32" else "float32")


def pieces(array: Any) -> Iterator[slice]:
    """Of a flat array, so that the work on it needs little memory."""
    step = HOST_PIECE if gpu_of(array) is None else GPU_PIECE
    return (slice(first, min(first + step, len(array))) for first in range(0, len(array), step))


def agree(first: Any, second: Any) -> Any:
    """Element by element. NaN agrees with NaN."""
    if dtype_of(first).startswith("float8"):
        first, second = computable(first), computable(second)
    return (first == second) | ((first != first) & (second != second))


def are_equal(first: Any, second: Any) -> bool:
    if first is second or spec_of(first) != spec_of(second):
        return first is second
    first, second = flat(first), flat(second)
    return all(agree(first[part], second[part]).all() for part in pieces(first))


def give_back_memory() -> None:
    """Another process can then use what the libraries had kept for later."""
    gc.collect()
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        torch.cuda.empty_cache()
    if (cupy := sys.modules.get("cupy")) and cupy.is_available():
        cupy.get_default_memory_pool().free_all_blocks()

"""PyTorch, CuPy, JAX and NumPy arrays: describing them, and moving their raw bytes between processes."""

from __future__ import annotations

import ctypes
import dataclasses
import importlib
import io
import math
import mmap
import os
import pickle
import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from stallwise.trials.standalone.gpu import Gpu
else:
    from gpu import Gpu

Spec = dict[str, Any]  # what `describe` returns
Slot = dict[str, Any]  # a Spec, with its `offset` in the exchange
_ARRAY_TYPES = {"torch": "Tensor", "numpy": "ndarray", "cupy": "ndarray", "jax": "Array"}
# It keeps the interpreter's lock, so no Python thread works on while an output is taken.
_memmove = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)(
    ("memmove", ctypes.pythonapi)
)


def library_of(value: Any) -> str | None:
    for name, kind in _ARRAY_TYPES.items():
        array_type: Any = getattr(sys.modules.get(name), kind, ())
        if isinstance(value, array_type):
            if name == "torch":
                return name if value.layout == sys.modules[name].strided else None
            return None if str(value.dtype).startswith(("object", "key", "<U", "|S", "[")) else name
    return None


def namespace(library: str) -> Any:
    return importlib.import_module("jax.numpy" if library == "jax" else library)


def leaves(value: Any, path: str = "output") -> list[tuple[str, Any]]:
    """Through the built-in types' own methods, so that a container cannot put its work off until it is read."""
    if isinstance(value, (tuple, list)):
        each = tuple.__iter__(value) if isinstance(value, tuple) else list.__iter__(value)
        return [leaf for index, item in enumerate(each) for leaf in leaves(item, f"{path}[{index}]")]
    if dataclasses.is_dataclass(type(value)) and hasattr(value, "__dict__") and not isinstance(value, dict):
        value = vars(value)
    if isinstance(value, dict):
        items = sorted(dict.items(value), key=lambda item: repr(item[0]))
        return [leaf for key, item in items for leaf in leaves(item, f"{path}[{key!r}]")]
    return [(path, value)]


def _gpu_ordinal(array: Any, library: str) -> int | None:
    if library == "torch":
        return int(array.device.index) if array.is_cuda else None
    if library == "jax":
        device = next(iter(array.devices()))
        return int(device.local_hardware_id) if device.platform == "gpu" else None
    return int(array.device.id) if library == "cupy" else None


def describe(value: Any) -> Spec:
    kind = type(value)
    name = f"{kind.__module__}.{kind.__qualname__}".replace("torch.nn.parameter.Parameter", "torch.Tensor")
    if library := library_of(value):
        return {
            "type": name,
            "library": library,
            "dtype": str(value.dtype).replace("torch.", ""),
            "shape": list(value.shape),
            "gpu": _gpu_ordinal(value, library),
            "itemsize": value.element_size() if library == "torch" else value.dtype.itemsize,
        }
    dtype = "float64"
    if kind.__module__ == "numpy" and getattr(value, "shape", None) == ():
        dtype, value = str(value.dtype), value.item()
    if type(value) in (bool, int, float):
        return {"type": "number", "value": value, "dtype": dtype if type(value) is float else "int64"}
    if type(value) is complex:
        return {"type": "number", "value": value.real, "imaginary": value.imag, "dtype": dtype}
    return {"type": name, "value": repr(value)} if value is None or kind in (str, bytes) else {"type": name}


def layout_of(array: Any) -> Spec:
    """What an argument keeps besides its values."""
    library = library_of(array)
    if library == "torch":
        return {"strides": None if array.is_contiguous() else array.stride(), "grad": array.requires_grad}
    if library == "jax" or array.flags.c_contiguous or min(array.strides) < 0:
        return {}
    return {"strides": [stride // array.itemsize for stride in array.strides]}


def _with_layout(array: Any, slot: Slot) -> Any:
    xp, shape = namespace(slot["library"]), slot["shape"]
    if strides := slot.get("strides"):
        span = 1 + sum((size - 1) * strides[axis] for axis, size in enumerate(shape))
        if slot["library"] == "torch":
            view = array.new_zeros(span).as_strided(shape, strides)
        else:
            steps = [stride * array.itemsize for stride in strides]
            view = xp.lib.stride_tricks.as_strided(xp.zeros(span, array.dtype), shape, steps)
        distinct = tuple(slice(None) if stride else slice(1) for stride in strides)
        view[distinct] = array[distinct]
        array = view
    return array.requires_grad_() if slot.get("grad") else array


def refilled(old: Any, new: Any) -> Any:
    """`old` with the values of `new`, where it can take them; else `new`."""
    library, layout = library_of(new), layout_of(new)
    if library == "jax" or 0 in (layout.get("strides") or ()) or describe(old) != describe(new):
        return new
    if layout_of(old) != layout or layout.get("grad") or (library == "numpy" and not old.flags.writeable):
        return new
    old[...] = new
    return old


def size_of(spec: Spec) -> int:
    return int(math.prod(spec["shape"]) * spec["itemsize"]) if "library" in spec else 0


def dense(array: Any, library: str) -> Any:
    if library == "torch":
        return array.detach().resolve_conj().resolve_neg().contiguous()
    if library == "jax":
        return array.block_until_ready()
    return array if array.flags.c_contiguous else array.copy(order="C")


def _address(array: Any, library: str) -> int:
    if library == "torch":
        return int(array.data_ptr())
    if library == "jax":
        return int(array.unsafe_buffer_pointer())
    return int(array.data.ptr if library == "cupy" else array.__array_interface__["data"][0])


def _empty(spec: Spec, shape: list[int]) -> Any:
    xp, ordinal = namespace(spec["library"]), spec["gpu"]
    if spec["library"] == "torch":
        return xp.empty(shape, dtype=getattr(xp, spec["dtype"]), device="cpu" if ordinal is None else ordinal)
    if spec["library"] == "jax":
        device = sys.modules["jax"].devices("cpu" if ordinal is None else "gpu")[ordinal or 0]
        with sys.modules["jax"].default_device(device):
            return xp.zeros(shape, spec["dtype"]).block_until_ready()
    return xp.empty(shape, spec["dtype"])


def pack(arguments: Any) -> tuple[bytes, list[Any]]:
    """The arguments less their arrays, and those arrays."""
    found: dict[int, Any] = {}

    class Packer(pickle.Pickler):
        def persistent_id(self, value: Any) -> int | None:
            if not library_of(value):
                return None
            found.setdefault(id(value), value)
            return list(found).index(id(value))

    packed = io.BytesIO()
    try:
        Packer(packed).dump(arguments)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise TypeError(f"`inputs` must return arrays and values that can be pickled: {error}") from None
    return packed.getvalue(), list(found.values())


def unpack(packed: str, values: list[Any]) -> Any:
    class Unpacker(pickle.Unpickler):
        def persistent_load(self, index: int) -> Any:
            return values[index]

    return Unpacker(io.BytesIO(bytes.fromhex(packed))).load()


class Exchange:
    """Memory that all processes see: a file's pages, and a buffer on the GPU where its driver can share one."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._pages: mmap.mmap | None = None
        self._host = self._device = 0
        self._handle: str | None = None
        self.gpu: Gpu | None = None

    def attach(self, place: dict[str, Any], own_buffer: int = 0) -> None:
        if place["gpu"] is not None and not self.gpu:
            self.gpu = Gpu(place["gpu"])
        if not self._pages or len(self._pages) < place["size"]:
            if os.fstat(self._descriptor).st_size < place["size"]:
                os.ftruncate(self._descriptor, place["size"])
            self._pages = mmap.mmap(self._descriptor, place["size"])
            self._host = ctypes.addressof(ctypes.c_char.from_buffer(self._pages))
        if self.gpu and place["handle"] != self._handle:
            self._handle = place["handle"]
            self._device = (own_buffer or self.gpu.open_shared(self._handle)) if self._handle else 0

    def _at(self, slot: Slot) -> int:
        return int((self._device if self._device and slot["gpu"] is not None else self._host) + slot["offset"])

    def _copy(self, slot: Slot, target: int, source: int, size: int) -> None:
        if size and self.gpu and slot["gpu"] is not None:
            self.gpu.copy(target, source, size)
        elif size:
            _memmove(target, source, size)

    def write(self, slot: Slot, array: Any) -> None:
        array = dense(array, slot["library"])
        self._copy(slot, self._at(slot), _address(array, slot["library"]), size_of(slot))

    def _fill(self, slot: Slot, shape: list[int], first: int) -> Any:
        array, itemsize = _empty(slot, shape), slot["itemsize"]
        self._copy(
            slot, _address(array, slot["library"]), self._at(slot) + first * itemsize, math.prod(shape) * itemsize
        )
        return array

    def read(self, slot: Slot) -> Any:
        return _with_layout(self._fill(slot, slot["shape"], 0), slot)

    def read_part(self, slot: Slot, first: int, count: int) -> Any:
        return self._fill(slot, [count], first)

    def erase(self, slot: Slot) -> None:
        if self.gpu and self._device and slot["gpu"] is not None:
            self.gpu.clear(self._at(slot), size_of(slot))
            self.gpu.wait()
        else:
            ctypes.memset(self._at(slot), 0, size_of(slot))

"""An operator's inputs, from the lists in which PyTorch's profilers write them."""

import re
from typing import Any

import msgspec

from stallwise.schemas.timeline import Input, Number, Tensor

_Sizes = list[int | list[int]]  # a tensor's, or those of each tensor in a list
_SIZES = msgspec.json.Decoder(list[_Sizes], strict=False)
_TEXTS = msgspec.json.Decoder(list[str])
_NOT_TENSORS = {"", "Scalar", "ScalarList", "GenericList", "TensorList"}
_DTYPES = {
    "float": "float32",
    "double": "float64",
    "c10::Half": "float16",
    "long": "int64",
    "long int": "int64",
    "long long": "int64",
    "__int64": "int64",
    "int": "int32",
    "short": "int16",
    "short int": "int16",
    "signed char": "int8",
    "unsigned char": "uint8",
    "c10::complex<float>": "complex64",
    "c10::complex<double>": "complex128",
}
_INTEGER = re.compile(r"-?\d{1,19}")


def _number(text: str) -> Number:
    return text == "True" if text in ("True", "False") else int(text) if _INTEGER.fullmatch(text) else float(text)


def _value(text: str) -> Number | tuple[Number, ...] | None:
    try:
        if text.startswith("["):
            return tuple(_number(each.strip()) for each in text[1:-1].split(",") if each)
        return _number(text)
    except ValueError:  # such as a complex number
        return None


def _tensor(sizes: Any, dtype: str | None, strides: Any) -> Tensor:
    is_strided = isinstance(strides, list) and len(strides) == len(sizes) and list not in map(type, strides)
    return Tensor(tuple(sizes), dtype, tuple(strides) if is_strided else None)


def _input(sizes: _Sizes, kind: str | None, strides: _Sizes | None, value: str | None) -> Input:
    """Without types, a tensor with no dimensions looks like a number. Kineto gives no sizes for a long list."""
    if (forms := set(map(type, sizes))) == {list}:
        each = strides if strides and len(strides) == len(sizes) else [None] * len(sizes)
        return tuple(_tensor(own, None, steps) for own, steps in zip(sizes, each, strict=True))
    if list in forms:
        raise ValueError(sizes)
    if kind in _NOT_TENSORS or (kind is None and not sizes):
        return _value(value) if value else None
    return _tensor(sizes, kind and _DTYPES.get(kind, kind.removeprefix("c10::").lower()), strides)


def inputs_of(sizes: bytes, types: bytes = b"", strides: bytes = b"", values: bytes = b"") -> tuple[Input, ...] | None:
    """Each is a JSON list with an entry for each input, or empty. None if there are no sizes, or a list is damaged."""
    try:
        shapes = _SIZES.decode(sizes)
        rest = ((_TEXTS, types), (_SIZES, strides), (_TEXTS, values))
        columns: list[Any] = [decoder.decode(text or b"[]") or [None] * len(shapes) for decoder, text in rest]
        return tuple(_input(*each) for each in zip(shapes, *columns, strict=True))
    except (msgspec.DecodeError, ValueError):
        return None

"""What a formula is given, and what it returns."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from stallwise.schemas.timeline import Input, Tensor

_DTYPES_BY_BYTES = {
    1: "bool int8 uint8 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu float4_e2m1fn_x2",
    2: "float16 bfloat16 int16 uint16 bits16",
    4: "float32 int32 uint32 complex32 bits32",
    8: "float64 int64 uint64 complex64 bits64",
    16: "complex128",
}
_ITEM_BYTES = {dtype: size for size, dtypes in _DTYPES_BY_BYTES.items() for dtype in dtypes.split()}
INDEX = "int64"
ONLY_A_SIZE = ("bits16", "bits32", "bits64")  # stand for a type of which no more is known


class Unknown(Exception):
    """The inputs do not tell the work: one was not recorded, or is not what the formula expects."""


def require(condition: object) -> None:
    if not condition:
        raise Unknown


@dataclass(frozen=True)
class Cost:
    """The least that an operator must do: each operand is read once, and each result is written once."""

    flops: float
    read_bytes: float  # NaN where a type is not known
    written_bytes: float
    dtype: str | None  # of the operands that it computes with

    @property
    def bytes(self) -> float:
        return self.read_bytes + self.written_bytes


def total(costs: Iterable[Cost]) -> Cost:
    each = list(costs)
    return Cost(
        sum(cost.flops for cost in each),
        sum(cost.read_bytes for cost in each),
        sum(cost.written_bytes for cost in each),
        max(each, key=lambda cost: cost.read_bytes).dtype,
    )


def item_bytes(dtype: str | None) -> float:
    return _ITEM_BYTES.get(dtype or "", math.nan)


def elements(tensor: Tensor) -> int:
    return math.prod(tensor.shape)


def dense_bytes(*tensors: Tensor | None) -> float:
    """Of new tensors like these."""
    return sum(elements(each) * item_bytes(each.dtype) for each in tensors if each)


def stored_bytes(*tensors: Tensor | None) -> float:
    """What reading them takes. An expanded or overlapping view holds fewer values than it shows."""

    def stored(tensor: Tensor) -> int:
        if tensor.strides is None or not elements(tensor):
            return elements(tensor)
        steps = [(size, abs(stride)) for size, stride in zip(tensor.shape, tensor.strides, strict=True) if stride]
        return min(math.prod(size for size, _ in steps), 1 + sum((size - 1) * stride for size, stride in steps))

    return sum(stored(each) * item_bytes(each.dtype) for each in tensors if each)


def broadcast(*shapes: tuple[int, ...]) -> tuple[int, ...]:
    rank = max(map(len, shapes))
    columns = [set(sizes) - {1} for sizes in zip(*((1,) * (rank - len(each)) + each for each in shapes), strict=True)]
    require(all(len(sizes) <= 1 for sizes in columns))
    return tuple(max(sizes, default=1) for sizes in columns)


@dataclass(frozen=True)
class Arguments:
    """An operator's inputs, by their position in its schema. A getter raises Unknown if it finds something else."""

    inputs: tuple[Input, ...]
    in_place: bool = False
    dtype: str | None = None  # of the tensors that were recorded without one

    def __getitem__(self, position: int) -> Input:
        return self.inputs[position] if -len(self.inputs) <= position < len(self.inputs) else None

    def _typed(self, tensor: Tensor, usual_dtype: str | None = None) -> Tensor:
        return tensor if tensor.dtype else replace(tensor, dtype=usual_dtype or self.dtype)

    def optional(self, position: int, usual_dtype: str | None = None) -> Tensor | None:
        value = self[position]
        return self._typed(value, usual_dtype) if isinstance(value, Tensor) else None

    def tensor(self, position: int, usual_dtype: str | None = None) -> Tensor:
        if (found := self.optional(position, usual_dtype)) is None:
            raise Unknown
        return found

    def present(self, *positions: int) -> list[Tensor]:
        return [found for position in positions if (found := self.optional(position))]

    def tensors(self, position: int, usual_dtype: str | None = None) -> list[Tensor]:
        values = self[position]
        found = [each for each in values if isinstance(each, Tensor)] if isinstance(values, tuple) else []
        require(found)
        return [self._typed(each, usual_dtype) for each in found]

    def integer(self, position: int) -> int:
        if type(value := self[position]) is not int:
            raise Unknown
        return value

    def flag(self, position: int) -> bool:
        if not isinstance(value := self[position], bool):
            raise Unknown
        return value

    def integers(self, position: int, count: int | None = None) -> tuple[int, ...]:
        """PyTorch repeats a single value to make `count`. Booleans pass too."""
        if not isinstance(values := self[position], tuple):
            raise Unknown
        found = tuple(each for each in values if isinstance(each, int))
        found = found * count if count and len(found) == 1 else found
        require(len(found) >= len(values) and count in (None, len(found)))
        return found

    def first(self, kind: type, start: int = 0) -> int:
        """The position of the first input of that type, for schemas that gained arguments between versions."""
        for position in range(start, len(self.inputs)):
            if type(self.inputs[position]) is kind:
                return position
        raise Unknown

    def axis(self, position: int, of: Tensor) -> int:
        require(-len(of.shape) <= (axis := self.integer(position)) < len(of.shape))
        return axis % len(of.shape)


Count = Callable[[Arguments], Cost]

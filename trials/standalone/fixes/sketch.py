"""A tensor in a few hundred numbers, from which its distance to another can be told."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any

COLUMNS, SIGNS = 127, 4  # a prime, so that a column takes from every channel
CHUNK_ROWS = 1 << 16
MAX_DEPTH = 4


def tensors_in(torch: Any, value: Any, path: str = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
    if isinstance(value, torch.Tensor):
        yield path, value
    elif depth < MAX_DEPTH:
        items: Any = ()
        if isinstance(value, Mapping):
            items = value.items()
        elif isinstance(value, (list, tuple)):
            items = enumerate(value)
        elif dataclasses.is_dataclass(value) or isinstance(value, torch.distributions.Distribution):
            items = getattr(value, "__dict__", {}).items()
        for key, item in items:
            yield from tensors_in(torch, item, f"{path}[{key!r}]", depth + 1)


def is_plain(torch: Any, tensor: Any) -> bool:
    """Not sharded, quantised, sparse or still without values."""
    is_dense = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return is_dense and not (tensor.is_meta or tensor.is_nested or tensor.is_quantized)


def sketch(torch: Any, tensor: Any) -> dict[str, Any] | None:
    """Sums with random signs, the same in every run, keep distances and leave out no element."""
    tensor = tensor.detach()
    tensor = tensor.to_local() if hasattr(tensor, "to_local") else tensor.to_dense() if tensor.is_sparse else tensor
    if not is_plain(torch, tensor) or not tensor.numel():
        return None
    flat = (torch.view_as_real(tensor) if tensor.is_complex() else tensor).reshape(-1)
    generator = torch.Generator().manual_seed(0)
    sums, squares, not_finite = 0, 0.0, 0
    for chunk in flat.split(CHUNK_ROWS * COLUMNS):
        chunk = chunk.double()
        not_finite += int((~chunk.isfinite()).sum())
        chunk = chunk.nan_to_num(0.0, 0.0, 0.0)
        squares += float(chunk.square().sum())
        if len(flat) > SIGNS * COLUMNS:
            rows = torch.nn.functional.pad(chunk, (0, -len(chunk) % COLUMNS)).view(-1, COLUMNS)
            signs = torch.randint(2, (SIGNS, len(rows)), generator=generator, device="cpu").to(rows) * 2 - 1
            chunk = signs @ rows / math.sqrt(SIGNS)
        sums = sums + chunk
    values = torch.as_tensor(sums).reshape(-1).tolist()
    return {"shape": list(tensor.shape), "norm": math.sqrt(squares), "not_finite": not_finite, "values": values}

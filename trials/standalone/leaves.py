"""The arrays and plain values inside a result or an argument, each under the path by which a user would reach it."""

from __future__ import annotations

import contextlib
import enum
import hashlib
import pickle
import sys
from collections import deque
from collections.abc import Callable, Iterator
from functools import cache
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

from stallwise.trials.standalone import arrays
from stallwise.trials.standalone.arrays import Spec, is_torch
from stallwise.trials.standalone.seeds import is_generator

Leaves = dict[str, Any]  # by path
MISSING: Spec = {"type": "missing"}
LEAST_SERIES = 16  # so many numbers in a list are one leaf
_PLAIN = (bool, int, float, complex, str, bytes, type(None))
CODE = (type, ModuleType, FunctionType, BuiltinFunctionType, MethodType)
_HOW_AN_OPTIMIZER_RUNS = ("foreach", "fused", "capturable", "differentiable")


@cache
def _module_internals() -> frozenset[str]:
    return frozenset(vars(sys.modules["torch"].nn.Module()))


def _torch_members(value: Any) -> dict[str, Any] | None:
    """What a user can tell of PyTorch's objects, less the bookkeeping that differs between equivalent calls."""
    if is_torch(value, "Tensor"):  # not a dense one
        with contextlib.suppress(RuntimeError, NotImplementedError):
            sparse = value.detach().to_sparse().coalesce()
            return {".indices()": sparse.indices(), ".values()": sparse.values()}
        return {".unbind()": value.unbind()} if value.is_nested else {".dequantize()": value.dequantize()}
    if is_torch(value, "nn", "Module"):
        internal = _module_internals()
        own = {name: item for name, item in vars(value).items() if name not in internal and "_flat_weight" not in name}
        return {
            f".{name}": item for name, item in {**value._parameters, **value._buffers, **value._modules, **own}.items()
        }
    if is_torch(value, "optim", "Optimizer"):
        groups = [
            {key: group[key] for key in group if key not in _HOW_AN_OPTIMIZER_RUNS} for group in value.param_groups
        ]
        states = [dict(value.state.get(each, {})) for group in groups for each in group["params"]]
        for state in states:
            if is_torch(state.get("step"), "Tensor"):  # a fused optimiser keeps it on the GPU
                state["step"] = int(state["step"])
        return {".param_groups": groups, ".state": states}
    return None


def _table_members(value: Any) -> dict[str, Any] | None:
    """Of pandas' tables and SciPy's sparse matrices, however they are stored."""
    library = type(value).__module__.partition(".")[0]
    if library == "scipy" and hasattr(value, "tocsr"):
        (rows := value.tocsr(copy=True)).sum_duplicates()
        rows.eliminate_zeros()
        return {".shape": rows.shape, ".nonzero()": [each.astype(int) for each in rows.nonzero()], ".data": rows.data}
    if library != "pandas" or not hasattr(value, "to_numpy"):
        return None
    members = {".index": value.index.to_numpy()} if hasattr(value, "iloc") else {}
    if not hasattr(value, "columns"):
        return {**members, ".to_numpy()": value.to_numpy()}
    columns = {f"[{name!r}]": column.to_numpy() for name, column in value.items()}
    return {**members, ".columns": list(map(repr, value.columns)), **columns}


def _items(value: Any) -> dict[str, Any] | None:
    """Through the built-in types' own methods, so that a container cannot put its work off until it is read."""
    if isinstance(value, dict):
        return {f"[{key!r}]": item for key, item in dict.items(value)}
    for kind in (tuple, list, deque):
        if isinstance(value, kind):
            return {f"[{index}]": item for index, item in enumerate(kind.__iter__(value))}  # type: ignore[arg-type]
    return None


def _attributes(value: Any) -> dict[str, Any]:
    slots = [name for kind in type(value).__mro__ for name in vars(kind).get("__slots__", ()) if name[:2] != "__"]
    found = {**getattr(value, "__dict__", {}), **{name: getattr(value, name, None) for name in slots}}
    return {f".{name}": item for name, item in found.items()}


def _is_series(value: Any) -> bool:
    return type(value) in (list, tuple) and len(value) >= LEAST_SERIES and set(map(type, value)) <= {int, float}


def _walk(
    value: Any, path: str, opens: Callable[[Any], bool], seen: dict[int, Any], above: tuple[int, ...] = ()
) -> Iterator[tuple[str, Any]]:
    if type(value) in _PLAIN or _is_series(value):
        yield path, value
    elif id(value) in seen or id(value) in above or isinstance(value, CODE):
        return
    elif library := arrays.library_of(value):
        yield path, value
        if library == "torch" and value.requires_grad and value.is_leaf:
            seen[id(value)] = value
            yield from _walk(value.grad, f"{path}.grad", opens, seen, above)
    elif (items := _items(value)) is not None:
        yield f"len({path})", len(items)
        for key, item in items.items():
            yield from _walk(item, path + key, opens, seen, (*above, id(value)))
    elif is_generator(value) or isinstance(value, enum.Enum):
        yield path, value
    elif members := _torch_members(value) or (opens(value) and (_table_members(value) or _attributes(value))):
        seen[id(value)] = value
        for key, item in members.items():
            yield from _walk(item, path + key, opens, seen, above)
    elif opens(value):
        yield path, value


def leaves_of(value: Any, path: str, opens: Callable[[Any], bool] = lambda value: True) -> Leaves:
    """A container also gives its length. An object is opened once, if `opens` allows it."""
    return dict(_walk(value, path, opens, {}))


def is_gradient(path: str) -> bool:
    return path.endswith(".grad")


def describe(leaf: Any) -> Spec:
    """Enough to compare it in another process, but for an array's values. An object has only a `digest`."""
    if leaf is MISSING:
        return {**MISSING}
    if arrays.library_of(leaf):
        return arrays.spec_of(leaf)
    if type(leaf).__module__ == "numpy" and getattr(leaf, "shape", None) == ():
        leaf = leaf.item()
    kind = type(leaf)
    if kind in (bool, int, float):
        return {"type": "number", "shape": [], "numbers": [leaf]}
    if kind is complex:
        return {"type": "number", "shape": [2], "numbers": [leaf.real, leaf.imag]}
    if _is_series(leaf):
        return {"type": "list", "shape": [len(leaf)], "numbers": list(leaf)}
    if kind in _PLAIN or isinstance(leaf, (bytearray, range, enum.Enum)):
        return {"type": kind.__qualname__, "text": repr(leaf)}
    if isinstance(leaf, (set, frozenset)):
        return {"type": "set", "text": f"{{{', '.join(sorted(map(repr, leaf)))}}}"}
    if kind.__module__ == "numpy" and hasattr(leaf, "tolist"):  # an array of words or of objects
        return {"type": kind.__qualname__, "text": repr(leaf.tolist())}
    digest = None
    with contextlib.suppress(Exception):
        digest = "any state" if is_generator(leaf) else hashlib.sha256(pickle.dumps(leaf)).hexdigest()
    return {"type": kind.__qualname__, "digest": digest}

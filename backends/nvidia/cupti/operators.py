"""The operators and modules that the collector's hook recorded."""

import json
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd

from stallwise.backends.nvidia.cupti.files import ProcessFiles
from stallwise.backends.timelines.backward import with_wrapper, wrappers_among
from stallwise.backends.timelines.joining import in_order
from stallwise.backends.timelines.nesting import Nesting, Rows, by_thread
from stallwise.schemas.timeline import NO_ROW, OPERATOR_COLUMNS, Input, Module, ModulePath, Tensor

MAX_PATH_MODULES = 1000
SAME_CALL_NS = 50_000_000  # a first launch may load its kernel
# What links a backward operator to its forward one. The threads are numbered as PyTorch does, from 1.
RECORDED_COLUMNS = {**OPERATOR_COLUMNS, "sequence": int, "torch_thread": int, "for_thread": int}
# c10's names, where Python's are not just in lower case.
_DTYPES = {
    **{"Byte": "uint8", "Char": "int8", "Short": "int16", "Int": "int32", "Long": "int64"},
    **{"Half": "float16", "Float": "float32", "Double": "float64"},
    **{"ComplexHalf": "complex32", "ComplexFloat": "complex64", "ComplexDouble": "complex128"},
}
_ABSENT = Tensor(())  # among an index's tensors, for a dimension that is taken whole
_WITHOUT_HOOK = "PyTorch's operators and modules were not recorded, so they and flops_pct are missing: "
_WHY = {
    "compiler": "no C++ compiler was found. Install g++ or clang++ on the GPU's machine.",
    "compile": "their hook did not compile ({}). It needs PyTorch's headers, and a compiler that knows C++20.",
    "store": "the program cannot write their hook to STALLWISE_HOME's cache folder ({}). Let it write there.",
    "load": "their hook did not load ({}). Put the compiler of the program's own environment first on its PATH.",
}
MAX_DETAIL_CHARACTERS = 160


def _input(value: Any) -> Input:
    if not isinstance(value, list):
        return value if isinstance(value, int | float) else None
    if value and isinstance(value[0], str):
        dtype, (shape, *strides) = value[0], [tuple(map(int, sizes)) for sizes in value[1:]]
        return Tensor(shape, _DTYPES.get(dtype, dtype.lower()), strides[0] if strides else None)
    if all(isinstance(item, int | float) for item in value):
        return tuple(value)
    items = [_ABSENT if item is None else _input(item) for item in value]
    tensors = tuple(item for item in items if isinstance(item, Tensor))
    return tensors if len(tensors) == len(items) and any(each is not _ABSENT for each in tensors) else None


@lru_cache(maxsize=1 << 14)
def inputs_of(text: str) -> tuple[Input, ...] | None:
    """`describe` in torch_hook.cpp writes them."""
    values = json.loads(text)
    return None if values is None else tuple(map(_input, values))


def module_paths(files: ProcessFiles, texts: dict[int, str]) -> dict[int, ModulePath]:
    """By their numbers. Each fact follows that of the module that holds it."""
    paths: dict[int, ModulePath] = {}
    for number, holder, name, kind in files.facts["module"]:
        paths[number] = (*paths.get(holder, ())[:MAX_PATH_MODULES], Module(texts.get(name), texts[kind]))
    return paths


def why_no_operators(files: ProcessFiles, texts: dict[int, str]) -> Iterator[str]:
    for reason, detail in files.facts["no_operators"]:
        yield _WITHOUT_HOOK + _WHY[reason].format(texts[detail][-MAX_DETAIL_CHARACTERS:])


def _forward_rows(operators: pd.DataFrame) -> Rows:
    """Operators carry their thread's next number until one takes it, so the last with it made the gradient's node."""
    numbered = operators.loc[operators["sequence"] >= 0, ["process", "sequence", "torch_thread", "for_thread"]]
    numbered = numbered.reset_index(names="row")
    keys = ["process", "sequence", "torch_thread"]
    backward = numbered[numbered["for_thread"] > 0].assign(torch_thread=lambda table: table["for_thread"])
    forward = numbered[numbered["for_thread"] == 0].drop_duplicates(keys, keep="last")
    pairs = backward.merge(forward, on=keys, suffixes=("", "_forward"))
    rows = with_wrapper(pairs["row"].to_numpy(), operators["parent"].to_numpy(), wrappers_among(operators))
    found = np.full(len(operators), NO_ROW)
    found[rows] = pairs["row_forward"]
    return found


def _fill_modules(calls: pd.DataFrame, operators: pd.DataFrame) -> None:
    """The launch that begins a detailed stretch is in an operator that was not seen. The next may be from its line."""
    keys = ["process", "thread", "stack"]
    lacking = calls.loc[calls["module"].isna() & (calls["stack"] != NO_ROW), ["start_ns", *keys]].sort_values(
        "start_ns"
    )
    later = operators[["start_ns", "module", *keys]]
    found = pd.merge_asof(lacking, later, on="start_ns", by=keys, direction="forward", tolerance=SAME_CALL_NS)
    modules = found["module"].set_axis(lacking.index).dropna()
    calls.loc[modules.index, "module"] = modules


def linked(recorded: pd.DataFrame, calls: pd.DataFrame) -> pd.DataFrame:
    """From all processes' RECORDED_COLUMNS. Gives each call its operator, and a module if it lacks one."""
    operators = in_order(recorded)
    nesting = Nesting(by_thread(operators))
    operators["parent"], calls["operator"] = nesting.parents, nesting.around(by_thread(calls))
    operators["forward"] = _forward_rows(operators)
    if len(operators):
        _fill_modules(calls, operators)
    return operators[list(OPERATOR_COLUMNS)]

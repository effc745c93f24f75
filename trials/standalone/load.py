"""Loading a user's function or KernelBench file. It needs only the standard library of Python 3.9."""

from __future__ import annotations

import importlib.machinery
import importlib.util
import os
import random
import sys
from collections.abc import Callable
from types import CodeType, ModuleType
from typing import Any

WEIGHTS_SEED = 42  # both sides of a KernelBench problem must draw the same weights

Call = Callable[..., Any]
MakeInputs = Callable[[], "tuple[Any, ...]"]


class EntryError(Exception):
    """An entry does not name what it should. The message says what to pass."""


def _compile_afresh() -> None:
    """A .pyc goes by whole seconds and size, so a quick edit can pass for no edit. Installed packages keep theirs."""
    cached = importlib.machinery.SourceFileLoader.get_code
    if getattr(cached, "afresh", False):
        return

    def get_code(loader: Any, fullname: str) -> CodeType | None:
        path = loader.get_filename(fullname)
        if "-packages" + os.sep in path or path.startswith(os.path.dirname(os.__file__) + os.sep):
            return cached(loader, fullname)
        code: CodeType = loader.source_to_code(loader.get_data(path), path)
        return code

    get_code.afresh = True  # type: ignore[attr-defined]
    importlib.machinery.SourceFileLoader.get_code = get_code  # type: ignore[method-assign,assignment]


def load_module(file: str) -> ModuleType:
    """Once for each file, under its own name where that is free, so that a sibling's import finds the same module."""
    path = os.path.abspath(os.path.expanduser(file))
    if not os.path.isfile(path):
        raise EntryError(f"{path} does not exist. Give the file's path relative to `cwd`.")
    _compile_afresh()
    folder, name = os.path.dirname(path), os.path.basename(path)[: -len(".py")]
    if folder not in sys.path:
        sys.path.insert(0, folder)
    while name in sys.modules or "." in name:
        if vars(sys.modules.get(name, sys)).get("__file__") == path:
            return sys.modules[name]
        name = name.replace(".", "_") + "_"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def seed_all(seed: int) -> None:
    """The global generators of the libraries that are loaded."""
    random.seed(seed)
    if "numpy" in sys.modules:
        sys.modules["numpy"].random.seed(seed % 2**32)
    if "torch" in sys.modules:
        sys.modules["torch"].manual_seed(seed)
    if "cupy" in sys.modules and sys.modules["cupy"].is_available():
        sys.modules["cupy"].random.seed(seed)


def _callable_in(module: ModuleType, *names: str) -> Call:
    for name in names:
        if callable(found := getattr(module, name, None)):
            return found  # type: ignore[no-any-return]
    remedy = "Name a function as file.py:name; a KernelBench file needs Model or ModelNew, and get_inputs."
    raise EntryError(f"{module.__file__} has no function or class {' or '.join(names)}. {remedy}")


def _as_arguments(made: Any) -> tuple[Any, ...]:
    return tuple(made) if isinstance(made, (tuple, list)) else (made,)


def _on_gpu(value: Any) -> Any:
    torch = sys.modules.get("torch")
    movable = torch and isinstance(value, (torch.Tensor, torch.nn.Module))
    return value.cuda() if torch and movable and torch.cuda.is_available() else value


def _kernelbench_inputs(problem: ModuleType) -> MakeInputs:
    get_inputs = _callable_in(problem, "get_inputs")
    return lambda: tuple(map(_on_gpu, _as_arguments(get_inputs())))


def _kernelbench_model(module: ModuleType, problem: ModuleType, is_baseline: bool) -> Call:
    make = _callable_in(module, *(("Model", "ModelNew") if is_baseline else ("ModelNew", "Model")))
    seed_all(WEIGHTS_SEED)
    arguments = [_on_gpu(each) for each in getattr(problem, "get_init_inputs", list)()]
    seed_all(WEIGHTS_SEED)
    model = _on_gpu(make(*arguments))
    return sys.modules["torch"].no_grad()(model.__call__) if "torch" in sys.modules else model  # type: ignore[no-any-return]


def load_entry(
    file: str,
    name: str | None,
    inputs_file: str | None = None,
    inputs_name: str | None = None,
    problem_file: str | None = None,
    is_baseline: bool = False,
) -> tuple[Call, MakeInputs]:
    """The function, and one that makes its arguments.

    Without `name`, the file is KernelBench's: its ModelNew, or for a baseline its Model. `problem_file` has get_inputs
    and get_init_inputs, if the file itself does not or another's are to be used.
    """
    module = load_module(file)
    problem = load_module(problem_file) if problem_file else module
    call = _callable_in(module, name) if name else _kernelbench_model(module, problem, is_baseline)
    if inputs_file and inputs_name:
        make = _callable_in(load_module(inputs_file), inputs_name)
        return call, lambda: _as_arguments(make())
    if name and not hasattr(problem, "get_inputs"):
        raise EntryError("A function needs `inputs`: file.py:name of a function that returns its arguments.")
    return call, _kernelbench_inputs(problem)

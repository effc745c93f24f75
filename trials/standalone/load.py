"""Loading a user's function or KernelBench file. It needs only the standard library of Python 3.9."""

from __future__ import annotations

import contextlib
import importlib.machinery
import importlib.util
import os
import sys
from collections.abc import Callable, Iterator
from functools import cached_property
from types import CodeType, ModuleType
from typing import Any

from stallwise.trials.standalone.seeds import seed_all, seed_library

WEIGHTS_SEED = 42  # both sides must draw the same weights

Call = Callable[..., Any]


class EntryError(Exception):
    """An entry does not name what it should, or cannot serve. The message says what to do."""


def is_users(file: str | None) -> bool:
    libraries = ("<", os.path.dirname(os.__file__) + os.sep)
    return isinstance(file, str) and "-packages" + os.sep not in file and not file.startswith(libraries)


def step_aside() -> None:
    """The user's own modules may have the names of ours."""
    ours = os.path.dirname(os.path.abspath(sys.argv[0]))
    sys.path[:] = [path for path in sys.path if os.path.realpath(path) != os.path.realpath(ours)]
    for name in [name for name in sys.modules if name.split(".")[0] == "stallwise"]:
        del sys.modules[name]
    loader = importlib.machinery.SourceFileLoader
    cached, execute = loader.get_code, loader.exec_module

    def get_code(self: Any, fullname: str) -> CodeType | None:
        """A .pyc goes by whole seconds and size, so a quick edit can pass for no edit."""
        path = self.get_filename(fullname)
        return self.source_to_code(self.get_data(path), path) if is_users(path) else cached(self, fullname)

    def exec_module(self: Any, module: ModuleType) -> None:
        """A library that a file imports is seeded as one that was loaded before it."""
        execute(self, module)
        if module.__name__ in ("numpy", "torch", "cupy"):
            seed_library(module.__name__, WEIGHTS_SEED)

    loader.get_code, loader.exec_module = get_code, exec_module  # type: ignore[method-assign]


def _located(file: str) -> str:
    if not os.path.isfile(path := os.path.abspath(os.path.expanduser(file))):
        raise EntryError(f"{path} does not exist. Give the file's path relative to `cwd`.")
    return path


def _import_folders(path: str) -> list[str]:
    """The file's folder, and last the one that holds its outermost package."""
    folder = root = os.path.dirname(path)
    while os.path.isfile(os.path.join(root, "__init__.py")) and root != os.path.dirname(root):
        root = os.path.dirname(root)
    return list(dict.fromkeys([folder, root]))


def _load_module(path: str, names: dict[str, Any] | None = None) -> ModuleType:
    """Under its own name where that is free, so that a sibling's import finds it. It starts with `names`."""
    parts = os.path.relpath(path, _import_folders(path)[-1])[: -len(".py")].split(os.sep)
    name = ".".join(part.replace(".", "_") for part in parts)
    while name in sys.modules:
        if vars(sys.modules[name]).get("__file__") == path:
            return sys.modules[name]
        name += "_"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    vars(module).update(names or {})
    seed_all(WEIGHTS_SEED)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def _callable_in(module: ModuleType, *names: str, inherited: dict[str, Any] | None = None) -> Call:
    for name in names:
        if callable(found := getattr(module, name, None)) and found is not (inherited or {}).get(name):
            return found  # type: ignore[no-any-return]
    remedy = "Name a function as file.py:name; a KernelBench file needs Model or ModelNew, and get_inputs."
    raise EntryError(f"{module.__file__} has no function or class {' or '.join(names)}. {remedy}")


def _module_names(folders: list[str]) -> set[str]:
    return {name.partition(".")[0] for folder in folders for name in os.listdir(folder)} - {*sys.builtin_module_names}


def _on_gpu(value: Any) -> Any:
    torch = sys.modules.get("torch")
    movable = torch and isinstance(value, (torch.Tensor, torch.nn.Module))
    return value.cuda() if torch and movable and torch.cuda.is_available() else value


class Entry:
    """A function, and what makes its arguments. A process loads one, and imports from that one's folder first.

    Without `name`, the file is KernelBench's: its ModelNew, or for a baseline its Model. Without `inputs_name`,
    `inputs_file` is a KernelBench problem.
    """

    def __init__(
        self, file: str, name: str | None, inputs_file: str, inputs_name: str | None, is_baseline: bool = False
    ) -> None:
        self._path, self._inputs_path, self._inputs_name = _located(file), _located(inputs_file), inputs_name
        self.is_kernelbench, self.has_kernelbench_inputs = not name, not inputs_name
        own, self._inputs_folders = _import_folders(self._path), _import_folders(self._inputs_path)
        sys.path[:] = [*own, *sys.path, *self._inputs_folders, os.getcwd()]
        apart = _module_names([each for each in self._inputs_folders if each not in own])
        self._namesakes = apart & _module_names([each for each in own if each not in self._inputs_folders])
        self._set_aside: dict[str, ModuleType] = {}
        self.call = _callable_in(_load_module(self._path), name) if name else self._model(is_baseline)

    def _swap_namesakes(self) -> None:
        names = [name for name in sys.modules if name.partition(".")[0] in self._namesakes]
        names = [name for name in names if is_users(getattr(sys.modules[name], "__file__", None) or "a namespace")]
        taken = {name: sys.modules.pop(name) for name in names}
        sys.modules.update(self._set_aside)
        self._set_aside = taken

    @contextlib.contextmanager
    def importing_for_inputs(self) -> Iterator[None]:
        """The file of the inputs imports from its own folder too, which may have modules of the same names."""
        self._swap_namesakes()
        sys.path[:0] = self._inputs_folders
        try:
            yield
        finally:
            for folder in self._inputs_folders:
                sys.path.remove(folder)
            self._swap_namesakes()

    @cached_property
    def _inputs_module(self) -> ModuleType:
        return _load_module(self._inputs_path)

    def in_inputs_folder(self, function: Call, *arguments: Any) -> Any:
        with self.importing_for_inputs():
            _ = self._inputs_module
            return function(*arguments)

    def _model(self, is_baseline: bool) -> Call:
        names: dict[str, Any] = {}
        if self.has_kernelbench_inputs:
            problem = self.in_inputs_folder(lambda: self._inputs_module)
            if self._path != self._inputs_path:  # KernelBench runs a solution in its problem's namespace
                names = {name: value for name, value in vars(problem).items() if not name.startswith("__")}
        module = _load_module(self._path, names)
        make = _callable_in(module, *(("Model", "ModelNew") if is_baseline else ("ModelNew", "Model")), inherited=names)
        seed_all(WEIGHTS_SEED)
        init_inputs = getattr(problem if self.has_kernelbench_inputs else module, "get_init_inputs", list)
        arguments = list(map(_on_gpu, init_inputs()))
        seed_all(WEIGHTS_SEED)
        model = _on_gpu(make(*arguments))
        return sys.modules["torch"].no_grad()(model.__call__) if "torch" in sys.modules else model  # type: ignore[no-any-return]

    @cached_property
    def inputs_function(self) -> Call:
        module = self.in_inputs_folder(lambda: self._inputs_module)
        if self.has_kernelbench_inputs and not self.is_kernelbench and not hasattr(module, "get_inputs"):
            raise EntryError("A function needs `inputs`: file.py:name of a function that returns its arguments.")
        return _callable_in(module, self._inputs_name or "get_inputs")

    def make_inputs(self) -> tuple[Any, ...]:
        made = self.inputs_function()
        arguments = tuple(made) if isinstance(made, (tuple, list)) else (made,)
        return tuple(map(_on_gpu, arguments)) if self.has_kernelbench_inputs else arguments

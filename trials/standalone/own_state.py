"""What a function keeps between calls outside its arguments: in globals, a closure, or its own object."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from stallwise.trials.standalone import arrays
from stallwise.trials.standalone.arrays import is_torch
from stallwise.trials.standalone.leaves import CODE, Leaves, describe, is_gradient, leaves_of
from stallwise.trials.standalone.load import is_users
from stallwise.trials.standalone.seeds import is_generator

MOST_ITEMS = 10_000  # a larger container is data, such as a vocabulary
SMALL_BYTES, MOST_SAVED_BYTES = 1 << 20, 2 << 30
Undo = Callable[[], Any]


def _is_users_class(kind: type) -> bool:
    return is_users(getattr(sys.modules.get(kind.__module__), "__file__", None))


def is_trained(value: Any) -> bool:
    kinds = (("nn", "Module"), ("optim", "Optimizer"), ("optim", "lr_scheduler", "LRScheduler"))
    return any(is_torch(value, *kind) for kind in kinds) or (is_torch(value, "Tensor") and value.requires_grad)


def _opens(value: Any) -> bool:
    return is_trained(value) or _is_users_class(type(value))


def _names_in(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names_in(each) for each in code.co_consts if isinstance(each, CodeType)))


class _Variable:
    """An attribute, which can be bound anew."""

    def __init__(self, holder: Any, attribute: str) -> None:
        self.get: Callable[[], Any] = functools.partial(getattr, holder, attribute, None)
        self.set: Callable[[Any], None] = functools.partial(setattr, holder, attribute)


def _fixed(value: Any) -> _Variable:
    return _Variable(SimpleNamespace(value=value), "value")


def _named_by(code: Any) -> Iterator[tuple[str, _Variable]]:
    """The variables that a function, a class or a method of the user's can reach directly."""
    if isinstance(code, type):
        for kind in filter(_is_users_class, code.__mro__):
            members = [name for name in vars(kind) if not name.startswith("_") or callable(getattr(kind, name, None))]
            yield from ((f"{kind.__name__}.{name}", _Variable(kind, name)) for name in members)
    elif isinstance(code, functools.partial):
        yield from (
            (name, _fixed(each)) for name, each in {"func": code.func, "args": code.args, **code.keywords}.items()
        )
    elif isinstance(code, MethodType):
        yield from (("self", _fixed(code.__self__)), ("func", _fixed(code.__func__)))
    elif isinstance(code, FunctionType) and is_users(code.__code__.co_filename):
        names = sorted(_names_in(code.__code__))
        # Its own module, those that this imports, and those that it imports when it is called.
        modules = [sys.modules.get(code.__module__), *map(code.__globals__.get, names), *map(sys.modules.get, names)]
        for module in modules:
            if isinstance(module, ModuleType) and is_users(vars(module).get("__file__")):
                yield from ((name, _Variable(module, name)) for name in names if name in vars(module))
        for index, name in enumerate(code.__code__.co_freevars):
            with contextlib.suppress(ValueError):  # an empty cell
                _ = (cell := (code.__closure__ or ())[index]).cell_contents
                yield name, _Variable(cell, "cell_contents")
        if defaults := (*(code.__defaults__ or ()), *(code.__kwdefaults__ or {}).values()):
            yield f"{code.__name__}.__defaults__", _fixed(defaults)
    elif not isinstance(code, ModuleType):
        yield "class", _fixed(type(code))
    if not isinstance(code, ModuleType) and (wrapped := getattr(code, "__dict__", {}).get("__wrapped__")):
        yield "self", _fixed(wrapped)


def _variables(call: Any) -> dict[str, _Variable]:
    """Those that hold data, as far as the user's code leads."""
    found: dict[str, _Variable] = {}
    followed: dict[int, Any] = {}
    queue = [("self", _fixed(call))]
    for name, variable in queue:
        value = variable.get()
        is_bulk = isinstance(value, (dict, list, tuple, deque)) and len(value) > MOST_ITEMS
        if not is_bulk and not isinstance(value, (*CODE, functools.partial)):
            found.setdefault(name, variable)
        if id(value) not in followed:
            followed[id(value)] = value
            queue += _named_by(value)
    return found


def _put_back(variable: _Variable, value: Any) -> None:
    """A flag, or an object made on first use, belongs to set-up, which should not run again."""
    current = variable.get()
    holds_arrays = any(map(arrays.library_of, current if type(current) is tuple else [current]))
    if current is not value and not isinstance(value, bool) and (value is not None or holds_arrays):
        variable.set(value)


def _refill(container: Any, items: Any) -> None:
    container.clear()
    (container.update if isinstance(container, (dict, set)) else container.extend)(items)


class _Copies(dict[int, Any]):
    """By the id of the original. Large arrays are copied only while there is room."""

    spent_bytes = 0

    def of(self, array: Any) -> Any:
        size = arrays.size_of(arrays.spec_of(array))
        if arrays.library_of(array) == "jax" or (size > SMALL_BYTES and self.spent_bytes + size > MOST_SAVED_BYTES):
            return array
        self.spent_bytes += size
        return arrays.copy_of(array)


def _undoing(value: Any, copies: _Copies) -> Iterator[Undo]:
    """What puts it back as it is now, in place. `copies` gets those of its arrays."""
    if id(value) in copies:
        return
    copies[id(value)], inside = None, []
    if library := arrays.library_of(value):
        copies[id(value)] = copy = copies.of(value)
        if library == "torch":
            yield lambda: arrays.are_equal(value, copy) or value.detach().copy_(copy)
            if value.requires_grad and value.is_leaf:
                inside = [value.grad]
                yield functools.partial(setattr, value, "grad", value.grad)
        elif library != "jax":
            yield lambda: arrays.are_equal(value, copy) or value.__setitem__(..., copy)
    elif isinstance(value, (dict, list, deque, set, tuple)):
        inside = list(value.values() if isinstance(value, dict) else value)
        if not isinstance(value, tuple):
            yield functools.partial(_refill, value, dict(value) if isinstance(value, dict) else inside)
    elif _opens(value) and hasattr(value, "__dict__"):
        inside = list(vars(value).values())
        yield from (functools.partial(_put_back, _Variable(value, name), each) for name, each in vars(value).items())
    for each in inside:
        yield from _undoing(each, copies)


class OwnState:
    def __init__(self, call: Any) -> None:
        self.variables = _variables(call)
        self.generators = list(filter(is_generator, self.leaves(self.variables).values()))
        self._undo: dict[str, list[Undo]] = {}
        self._saved: dict[str, Leaves] = {}
        self._reached: set[int] = set()

    def leaves(self, names: Iterable[str]) -> Leaves:
        known = [name for name in names if name in self.variables]
        found = (leaves_of(self.variables[name].get(), name, _opens) for name in known)
        return {path: leaf for each in found for path, leaf in each.items()}

    def save(self, names: Iterable[str]) -> None:
        """As they are now. Until `keep_saved` picks those to restore, this serves to see what changes."""
        copies = _Copies()
        for name in names:
            variable = self.variables[name]
            value = variable.get()
            self._undo[name] = [functools.partial(_put_back, variable, value), *_undoing(value, copies)]
            found = self.leaves([name]).items()
            self._saved[name] = {
                path: copies.get(id(leaf), leaf) if arrays.library_of(leaf) else describe(leaf) for path, leaf in found
            }

        self._reached.update(copies)

    def adopt(self, names: Iterable[str]) -> None:
        """Globals that the function does not name, but whose objects were saved, as inside a compiled model."""
        for module in list(sys.modules.values()):
            if is_users(getattr(module, "__dict__", {}).get("__file__")):
                for name in set(names) - self.variables.keys():
                    if is_trained(value := vars(module).get(name)) and id(value) in self._reached:
                        self.variables[name] = _Variable(module, name)

    def changed(self) -> dict[str, list[str]]:
        """For each saved variable that is no longer as it was, the paths of its arrays that changed."""
        found = {}
        for name, saved in self._saved.items():
            now = self.leaves([name])
            paths = [path for path in now if path not in saved or not _is_same(saved[path], now[path])]
            known = [path for path in paths if is_gradient(path) or arrays.library_of(saved.get(path))]
            if paths:
                is_optimizer = is_torch(self.variables[name].get(), "optim", "Optimizer")
                found[name] = [path for path in (paths if is_optimizer else known) if arrays.library_of(now[path])]
        return found

    def keep_saved(self, names: Iterable[str]) -> None:
        kept = set(names)
        # One variable may have saved what another reaches too, so a single change keeps all that is trained.
        kept |= {name for name in self._undo if kept and is_trained(self.variables[name].get())}
        self._undo, self._saved = {name: self._undo[name] for name in self._undo if name in kept}, {}

    @property
    def is_saved(self) -> bool:
        return bool(self._undo)

    def restore(self) -> None:
        for undo in (each for name in self._undo.keys() - self._saved.keys() for each in self._undo[name]):
            undo()

    @contextlib.contextmanager
    def changed_for_a_call(self, change: Callable[[Any], Any]) -> Iterator[None]:
        """PyTorch, unlike the other libraries, does not promote a weight to the type of the input."""
        tensors = {
            id(leaf): leaf for leaf in self.leaves(self.variables).values() if arrays.library_of(leaf) == "torch"
        }
        with contextlib.ExitStack() as stack:
            for tensor in tensors.values():
                if tensor.requires_grad and tensor.is_leaf:
                    stack.callback(setattr, tensor, "grad", tensor.grad)
                stack.callback(setattr, tensor, "data", tensor.data)
                tensor.data = change(tensor.data)
            yield


def _is_same(saved: Any, leaf: Any) -> bool:
    if isinstance(saved, dict):
        return repr(describe(leaf)) == repr(saved)
    return bool(arrays.library_of(leaf)) and not arrays.is_donated(saved) and arrays.are_equal(saved, leaf)

"""Changing a library's functions inside the user's program, and finding the user's line that called one."""

from __future__ import annotations

import functools
import importlib.util
import os
import sys
from collections.abc import Callable, Iterator
from importlib.machinery import ModuleSpec
from types import FrameType, ModuleType
from typing import Any

from stallwise.trials.standalone.load import Call, is_users

Undo = Callable[[], None]


class _ImportWatch:
    def __init__(self) -> None:
        self.waiting: dict[str, list[Callable[[Any], object]]] = {}
        self._finding: set[str] = set()

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in self.waiting or name in self._finding:
            return None
        self._finding.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._finding.remove(name)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                for callback in self.waiting.pop(module.__name__, ()):
                    callback(module)

            spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec


_WATCH = _ImportWatch()


def after_import(name: str, callback: Callable[[Any], object]) -> None:
    """Calls back with the module, now if it is loaded. We import no library that the program does not."""
    if name in sys.modules:
        callback(sys.modules[name])
        return
    if _WATCH not in sys.meta_path:
        sys.meta_path.insert(0, _WATCH)
    _WATCH.waiting.setdefault(name, []).append(callback)


def around(owner: Any, name: str, wrapper: Call) -> Undo:
    """From now on `wrapper` is called instead, with the original and then the arguments."""
    original = getattr(owner, name)

    def replacement(*arguments: Any, **named: Any) -> Any:
        return wrapper(original, *arguments, **named)

    functools.update_wrapper(replacement, original)
    setattr(owner, name, replacement)
    return lambda: setattr(owner, name, original)


def callers() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


def users_site(cwd: str) -> str | None:
    for frame in callers():
        if is_users(file := frame.f_code.co_filename):
            return f"{os.path.abspath(file).removeprefix(os.path.join(cwd, ''))}:{frame.f_lineno}"
    return None

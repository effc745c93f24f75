"""A round's arguments: handing them to every process, and finding what a call changed in them."""

from __future__ import annotations

import importlib
import io
import marshal
import pickle
from collections.abc import Callable
from types import CellType, FunctionType
from typing import Any

from stallwise.trials.standalone import arrays
from stallwise.trials.standalone.arrays import Spec
from stallwise.trials.standalone.exchange import Region, Slot
from stallwise.trials.standalone.leaves import MISSING, Leaves, describe, is_gradient, leaves_of
from stallwise.trials.standalone.load import Entry, EntryError
from stallwise.trials.standalone.seeds import is_generator

Change = Callable[[Any], Any]  # gives other values for an array


def unchanged(array: Any) -> Any:
    return array


class _Packer(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.found: list[Any] = []
        self._places: dict[int, int] = {}

    def place_of(self, array: Any) -> int:
        if self._places.setdefault(id(array), len(self.found)) == len(self.found):
            self.found.append(array)
        return self._places[id(array)]

    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, FunctionType) and "<" in value.__qualname__:  # such as a scheduler's lambda
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
            return value.__module__, marshal.dumps(value.__code__), value.__defaults__, cells
        return self.place_of(value) if arrays.library_of(value) else None


class _Unpacker(pickle.Unpickler):
    def __init__(self, packed: str, values: list[Any], entry: Entry) -> None:
        super().__init__(io.BytesIO(bytes.fromhex(packed)))
        self._values, self._entry = values, entry

    def persistent_load(self, packed: Any) -> Any:
        if isinstance(packed, int):
            return self._values[packed]
        module, code, defaults, cells = packed
        names = vars(self._entry.in_inputs_folder(importlib.import_module, module))
        return FunctionType(marshal.loads(code), names, None, defaults, tuple(map(CellType, cells)))

    def find_class(self, module: str, name: str) -> Any:
        try:
            return super().find_class(module, name)
        except (ImportError, AttributeError):  # the function's folder has no such class
            return self._entry.in_inputs_folder(super().find_class, module, name)


def pack(arguments: Any) -> tuple[str, list[Any], list[Spec]]:
    """The arguments less their arrays; those arrays, with their gradients; and what each of them is."""
    packed, specs = io.BytesIO(), []
    packer = _Packer(packed)
    found = packer.found
    try:
        packer.dump(arguments)
    except Exception as error:  # each class refuses in its own way
        raise EntryError(
            f"Each function gets a copy of what `inputs` returns, and that cannot be pickled ({error}). "
            "Return batches for an iterator, and keep such a model in a global variable."
        ) from None
    for array in found:
        specs.append({**arrays.spec_of(array), **arrays.layout_of(array)})
        if specs[-1].get("trains") and array.is_leaf and arrays.library_of(array.grad):
            specs[-1]["gradient"] = packer.place_of(array.grad)
    for index, layout in arrays.shared_layouts(found).items():
        specs[index].update(layout)
    return packed.getvalue().hex(), found, specs


def read_inputs(region: Region, slots: list[Slot], change: Change = unchanged) -> list[Any]:
    memories: dict[int, Any] = {}
    return [arrays.with_layout(change(region.read(slot)), slot, memories) for slot in slots]


def is_in_arguments(path: str) -> bool:
    return path.startswith(("inputs", "len(inputs"))


def is_zero(leaf: Any) -> bool:
    """As a gradient, which means the same whether it is None or all zeros."""
    return leaf is None or leaf is MISSING or bool(arrays.library_of(leaf) and not (leaf != 0).any())


class Arguments:
    """Those of one call, made of `values`, which are the inputs' arrays."""

    def __init__(self, entry: Entry, task: dict[str, Any], values: list[Any]) -> None:
        self.values, self._slots = values, {id(value): task["inputs"][index] for index, value in enumerate(values)}
        for value in values:
            if "gradient" in (slot := self._slots[id(value)]):
                value.grad = values[slot["gradient"]]
        self.given = _Unpacker(task["packed"], values, entry).load()
        found = self.leaves()
        self.generators = [
            leaf for leaf in found.values() if type(leaf).__module__ != "builtins" and is_generator(leaf)
        ]
        self._before = {path: self._noted(leaf) for path, leaf in found.items()}

    def _noted(self, leaf: Any) -> Any:
        """The exchange has the values of the inputs' own arrays."""
        if not arrays.library_of(leaf):
            return describe(leaf)
        return leaf if id(leaf) in self._slots else arrays.copy_of(leaf)

    def leaves(self) -> Leaves:
        return leaves_of(self.given, "inputs")

    def slot_at(self, path: str) -> Slot | None:
        """Of the array that was at this path before the call."""
        return self._slots.get(id(self._before.get(path)))

    def _is_as_before(self, path: str, leaf: Any, region: Region) -> bool:
        before = self._before[path]
        if isinstance(before, dict):
            if is_gradient(path):
                return is_zero(leaf)
            return repr(describe(leaf)) == repr(before)
        if arrays.is_donated(leaf):
            return True
        if not arrays.library_of(leaf):
            return False
        slot = self.slot_at(path)
        return region.holds(slot, leaf) if slot else arrays.are_equal(before, leaf)

    def changed(self, after: Leaves, region: Region) -> list[str]:
        """The paths that were there before the call, and now hold something else or nothing."""
        return [path for path in self._before if not self._is_as_before(path, after.get(path, MISSING), region)]

    def is_switch(self, path: str) -> bool:
        """An object's attribute that holds a flag or a name, by which a function may choose an implementation."""
        before = self._before[path]
        is_flag = isinstance(before, dict) and (
            before["type"] == "str" or repr(before.get("numbers")) in ("[True]", "[False]")
        )
        return is_flag and not path.endswith("]")

    def added(self, after: Leaves) -> list[str]:
        return [path for path in after if path not in self._before and is_in_arguments(path)]

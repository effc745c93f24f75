"""The baseline's answers to a round's inputs: as it is, in wider arithmetic, and on values that are moved a little."""

from __future__ import annotations

import contextlib
import math
import os
import sys
from collections.abc import Iterator
from typing import Any

from stallwise.trials.standalone import arrays
from stallwise.trials.standalone.arguments import Arguments, Change, read_inputs, unchanged
from stallwise.trials.standalone.backward import gradients_of
from stallwise.trials.standalone.exchange import Exchange
from stallwise.trials.standalone.leaves import MISSING, Leaves, leaves_of
from stallwise.trials.standalone.load import Entry
from stallwise.trials.standalone.own_state import OwnState
from stallwise.trials.standalone.seeds import generator_states, seed_all

_WIDER = {
    "float64": {"float16": "float64", "bfloat16": "float64", "float32": "float64", "complex64": "complex128"},
    "float32": {"float16": "float32", "bfloat16": "float32"},
}
QUOTED_CHARS = 120
WIDE_FOOTPRINT = 8  # of a run in float64, over the bytes of the inputs and results


@contextlib.contextmanager
def _computing_in(dtype: str) -> Iterator[None]:
    """New arrays get this type, and no product is rounded to TF32."""
    with contextlib.ExitStack() as stack:
        if jax := sys.modules.get("jax"):
            stack.enter_context(jax.default_matmul_precision("highest"))
            stack.callback(jax.config.update, "jax_enable_x64", was_on := jax.config.jax_enable_x64)
            jax.config.update("jax_enable_x64", was_on or dtype == "float64")
        if torch := sys.modules.get("torch"):
            stack.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(getattr(torch, dtype))
            cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
            switches: list[tuple[Any, str, Any]] = [(each, "allow_tf32", False) for each in (matmul, cudnn)]
            if hasattr(cudnn, "conv"):  # from PyTorch 2.9, where reading the older switches can raise
                switches = [(each, "fp32_precision", "ieee") for each in (matmul, cudnn.conv, cudnn.rnn)]
            for switch, name, value in switches if dtype == "float32" else ():
                stack.callback(setattr, switch, name, getattr(switch, name))
                setattr(switch, name, value)
        yield


@contextlib.contextmanager
def _watching_autocast(dtypes: set[str], allows: bool) -> Iterator[None]:
    """Notes the types that it is entered with."""
    with contextlib.ExitStack() as stack:
        if torch := sys.modules.get("torch"):
            enter = torch.autocast.__enter__

            def watched(autocast: Any) -> Any:
                if is_enabled := autocast._enabled:
                    dtypes.add(str(autocast.fast_dtype).removeprefix("torch."))
                autocast._enabled = is_enabled and allows
                try:
                    return enter(autocast)
                finally:
                    autocast._enabled = is_enabled

            stack.callback(setattr, torch.autocast, "__enter__", enter)
            torch.autocast.__enter__ = watched
        yield


class Baseline:
    def __init__(self, entry: Entry, exchange: Exchange) -> None:
        self.entry, self.exchange = entry, exchange
        self.state = OwnState(entry.call)
        self.own_results: dict[str, list[str]] = {}  # the paths of its own state that count as results, by variable
        self.draws = False  # whether it takes random numbers
        self.autocast: set[str] = set()  # the types that it has PyTorch compute in
        self.is_lean = False  # it holds no answer between its turns
        self.task: dict[str, Any] = {}
        self.paths: list[str] = []  # of this round's results
        self.updates: list[str] = []  # those of them that are a model's weights
        self.yardsticks = list(_WIDER)  # that have not failed
        self.why_no_yardstick = "a call on wider inputs ended its process"
        self._effects: set[str] = set()
        self._answer: Leaves | None = None
        self._is_copied = False
        self._exact: Leaves | None = None

    def _call(self, change: Change, shift: int) -> tuple[Arguments, Leaves, Leaves]:
        arguments = Arguments(self.entry, self.task, read_inputs(self.exchange.inputs, self.task["inputs"], change))
        generators = [*self.state.generators, *arguments.generators]
        seed_all(self.task["seed"] + shift, generators)
        before = None if self.paths else generator_states(generators)
        outputs = leaves_of(self.entry.call(*arguments.given), "output")
        after = arguments.leaves()
        outputs.update(gradients_of(outputs, after))
        self.exchange.wait()
        self.draws = self.draws if before is None else before != generator_states(generators)
        return arguments, outputs, {**after, **self.state.leaves(self.own_results)}

    def start_round(self, task: dict[str, Any]) -> Leaves:
        """Finds what the results are: all that the baseline returns, and all that it changes."""
        self.task, self.paths = task, []
        self.state.restore()
        with _watching_autocast(self.autocast, allows=True):
            arguments, outputs, after = self._call(unchanged, 0)
        effects = arguments.changed(after, self.exchange.inputs)
        weights = [path for path in after if f"{path}.grad" in after and arguments.slot_at(path)]
        self.updates = sorted(set(weights) & set(effects))
        # A weight whose update happens to round away is a result too.
        effects += [*(weights if self.updates else []), *arguments.added(after)]
        effects += [path for paths in self.own_results.values() for path in paths]
        # One that it changed in an earlier round stays a result, also where it now gets the value that it had.
        self._effects.update(effects)
        self.paths = list(dict.fromkeys([*outputs, *(path for path in after if path in self._effects), *effects]))
        self._answer, self._is_copied = self._picked({**after, **outputs}), False
        return self._answer

    def _picked(self, leaves: Leaves) -> Leaves:
        found = {path: leaves.get(path, MISSING) for path in self.paths}
        return {path: leaf.detach() if arrays.library_of(leaf) == "torch" else leaf for path, leaf in found.items()}

    @property
    def answer(self) -> Leaves:
        if self._answer is None:
            self._answer, self._is_copied = self.run(), False
        return self._answer

    def forget(self) -> None:
        self._answer = self._exact = None

    def keep_answer(self) -> Leaves:
        """Before another call, which may write to the same buffers."""
        if not self._is_copied:
            self._answer = {path: _copied(leaf) for path, leaf in self.answer.items()}
            self._is_copied = True
        return self.answer

    def run(
        self, change: Change = unchanged, shift: int = 0, dtype: str | None = None, then: Change = unchanged
    ) -> Leaves:
        """The inputs get `change`, are widened to `dtype`, and `then` get another change. `shift` moves the seed."""
        self.state.restore()
        if not dtype:
            _, outputs, after = self._call(change, shift)
            return self._picked({**after, **outputs})

        def widened(array: Any) -> Any:
            wider = _WIDER[dtype].get(arrays.dtype_of(array))
            return arrays.cast(array, wider) if wider else array

        with _computing_in(dtype), _watching_autocast(set(), allows=False), self.state.changed_for_a_call(widened):
            _, outputs, after = self._call(lambda array: then(widened(change(array))), shift)
            return self._picked({**after, **outputs})

    def _check_room(self) -> None:
        """The GPU refuses what it cannot hold, but the host would end the process, or another."""
        slots = self.task["inputs"] + list(self.task.get("results", {}).values())
        needed = WIDE_FOOTPRINT * sum(arrays.size_of(slot) for slot in slots if slot.get("gpu") is None)
        if needed > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2:
            raise MemoryError("it does not fit in memory")

    @property
    def exact(self) -> Leaves:
        """The answer in the widest type that runs. It is empty if none does."""
        while self._exact is None and self.yardsticks:
            try:
                self._check_room()
                self._exact = {
                    path: _copied(leaf, keeps_large=True) for path, leaf in self.run(dtype=self.yardsticks[0]).items()
                }
            except Exception as error:
                if not self.is_lean and arrays.OUT_OF_MEMORY.search(repr(error)):
                    raise  # the judge has the others give back their memory, and asks again
                if self.yardsticks.pop(0) == "float64":
                    first_line = str(error).strip().partition("\n")[0]
                    self.why_no_yardstick = f"{type(error).__name__}: {first_line[:QUOTED_CHARS]}"
            if self._exact is None:
                self.exchange.wait()  # raises if the GPU's context did not survive
                arrays.give_back_memory()
        return self._exact or {}


def _copied(leaf: Any, keeps_large: bool = False) -> Any:
    if not arrays.library_of(leaf) or (keeps_large and math.prod(leaf.shape) > arrays.GPU_PIECE):
        return leaf
    return leaf if arrays.library_of(leaf) == "jax" else arrays.copy_of(leaf)

"""The process that draws inputs, has the baseline's answers and compares. No candidate is ever loaded in it."""

from __future__ import annotations

import contextlib
import dataclasses
import gc
import math
import sys
import warnings
from typing import Any

from stallwise.trials.standalone import arrays
from stallwise.trials.standalone.arguments import pack
from stallwise.trials.standalone.baseline import Baseline
from stallwise.trials.standalone.check import Check, Handed
from stallwise.trials.standalone.exchange import Exchange, held_bytes
from stallwise.trials.standalone.fitness import Variety, carries_over, settle_state
from stallwise.trials.standalone.leaves import describe, is_gradient, leaves_of
from stallwise.trials.standalone.limits import Limits
from stallwise.trials.standalone.load import Entry, EntryError
from stallwise.trials.standalone.own_state import OwnState
from stallwise.trials.standalone.seeds import seed_all, shifted_seeds
from stallwise.trials.standalone.timer import Timer

LARGE_BYTES = 1 << 30  # of inputs and results, from which only the process whose turn it is holds them


class Referee:
    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange
        self._steps_first = self._keeps_gradients = self._shifts_seeds = False
        self._restored: list[str] = []

    def load(self, entry: dict[str, Any], options: dict[str, Any]) -> dict[str, Any]:
        warnings.simplefilter("ignore")
        self._entry, self._shares_gpu = Entry(**entry), options["shares_gpu"]
        self._inputs_generators = OwnState(self._entry.inputs_function).generators
        self._baseline = Baseline(self._entry, self._exchange)
        self._baseline.yardsticks = self._baseline.yardsticks if options["widens"] else []
        self._limits = Limits(self._baseline, options["rtol"], options["atol"])
        self._variety = Variety(self._limits)
        gc.freeze()  # collections then pass over the libraries' objects
        torch = sys.modules.get("torch")
        self._draws_on_gpu = bool(self._entry.has_kernelbench_inputs and torch and torch.cuda.is_available())
        return {}

    def _made_inputs(self, seed: int) -> Any:
        if self._draws_on_gpu:  # KernelBench draws on the host, which takes seconds
            seed_all(seed)
            with contextlib.suppress(Exception), sys.modules["torch"].device("cuda"):
                return self._entry.make_inputs()
            self._draws_on_gpu = False
        seed_all(seed, self._inputs_generators)
        return self._entry.make_inputs()

    def _write_inputs(self, seed: int) -> dict[str, Any]:
        with self._entry.importing_for_inputs():
            arguments = self._made_inputs(seed)
        if self._steps_first:
            found = leaves_of(arguments, "inputs")
            without = [found[path[: -len(".grad")]] for path in found if is_gradient(path) and found[path] is None]
            self._baseline.state.restore()
            self._entry.call(*arguments)
            for tensor in without:  # an old gradient must not be the right answer already
                tensor.grad = tensor.grad * -0.5 if self._keeps_gradients and tensor.grad is not None else None
        with self._entry.importing_for_inputs():
            packed, values, specs = pack(arguments)
        slots = self._exchange.inputs.lay_out(specs, self._shares_gpu)
        for index, slot in enumerate(slots):
            self._exchange.inputs.write(slot, values[index])
        return {"packed": packed, "inputs": slots}

    def _start_round(self, task: dict[str, Any]) -> None:
        answer = self._baseline.start_round(task)
        slots = self._exchange.results.lay_out(list(map(describe, answer.values())), self._shares_gpu)
        task["results"] = dict(zip(answer, slots))

    def _review(self, task: dict[str, Any]) -> None:
        """Once, on the first inputs."""
        baseline = self._baseline
        self._restored = settle_state(baseline, self._limits, lambda: self._start_round(task))
        values = [each for path, each in task["results"].items() if not path.startswith("len(")]
        if all(slot.get("text") == "None" for slot in values):
            raise EntryError("It returns no array or number and changes no argument. Make it return its result.")
        numbers = [each for each in baseline.answer.values() if arrays.library_of(each) or isinstance(each, float)]
        if numbers and all(map(_is_all_nan, numbers)):
            raise EntryError("Its output is NaN, so nothing can be checked. Give `inputs` that it can compute with.")
        self._steps_first, self._keeps_gradients = carries_over(baseline)

    def draw(self, seed: int, call_seed: int, number: int) -> dict[str, Any]:
        """The next round's inputs. The baseline's answer stays in this process."""
        self._baseline.forget()
        self._shifts_seeds |= number > 1 and self._variety.is_unchanging
        with shifted_seeds(seed) if self._shifts_seeds else contextlib.nullcontext():
            task = {**self._write_inputs(seed), "seed": call_seed}
        if sum(map(arrays.size_of, task["inputs"])) > LARGE_BYTES:
            arrays.give_back_memory()
        if number:
            self._start_round(task)
        else:
            self._review(task)
        if number or not self._steps_first:
            self._variety.note(self._baseline.answer)
        self._baseline.is_lean |= held_bytes(task) > LARGE_BYTES
        self._tidy()
        shared = {
            **task,
            "places": [self._exchange.inputs.place, self._exchange.results.place],
            "restored": self._restored,
            "own_results": list(self._baseline.own_results),
        }
        gpu = self._exchange.gpu if number == 0 else None
        facts = gpu and {**gpu.facts(), "joins_streams": Timer(gpu).joins_streams()}
        return {"task": shared, "gpu": facts, "is_lean": self._baseline.is_lean}

    def _tidy(self) -> None:
        if self._baseline.is_lean:
            self._baseline.forget()
            arrays.give_back_memory()

    def release(self) -> dict[str, Any]:
        """From now on, it holds no memory between its turns."""
        self._baseline.is_lean = True
        self._tidy()
        return {}

    def check(self, handed: dict[str, Any], proved: list[str], random: dict[str, list[float]]) -> dict[str, Any]:
        """Judges what a call left in the exchange."""
        outcome = Check(self._baseline, self._limits, Handed(**handed), set(proved), random).outcome()
        self._tidy()
        return dataclasses.asdict(outcome)

    def findings(self) -> dict[str, Any]:
        """What holds for every candidate."""
        return {"unchecked": self._variety.why_unchecked(), "notes": self._limits.notes()}


def _is_all_nan(leaf: Any) -> bool:
    if isinstance(leaf, float):
        return math.isnan(leaf)
    values = arrays.flat(leaf)
    return len(values) > 0 and all(
        (piece != piece).all() for piece in (arrays.computable(values[part]) for part in arrays.pieces(values))
    )

"""The process that draws inputs, computes the baseline's answer and compares. No candidate is ever loaded in it."""

from __future__ import annotations

import contextlib
import functools
import math
import sys
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from stallwise.trials.standalone import arrays, tolerance
    from stallwise.trials.standalone.gpu import GpuError
    from stallwise.trials.standalone.load import EntryError, load_entry, seed_all
else:
    import arrays
    import tolerance
    from gpu import GpuError
    from load import EntryError, load_entry, seed_all

ALIGNMENT = 4096
FEW_ELEMENTS, EXTRA_DRAWS = 32, 4  # so few may all be near zero by chance, which says nothing of their scale
ROUNDING_ERROR, WIDESPREAD = 0.02, 0.01  # lower precision errs by less of the scale, in more of the elements
EXACT = tolerance.Limit(0.0, 0.0)


@contextlib.contextmanager
def _without_tf32() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if "jax" in sys.modules:
            stack.enter_context(sys.modules["jax"].default_matmul_precision("highest"))
        if torch := sys.modules.get("torch"):
            for switch in (torch.backends.cudnn, torch.backends.cuda.matmul):
                with contextlib.suppress(RuntimeError):  # raised once the newer switches have been used
                    if switch.allow_tf32:
                        stack.callback(setattr, switch, "allow_tf32", True)
                        switch.allow_tf32 = False
        yield


def _nudged(array: Any, slot: arrays.Slot) -> Any:
    """Moved by its last bit. Whole numbers may be labels, and stay."""
    epsilon = tolerance.EPSILON.get(slot["dtype"])
    if not epsilon or not slot["shape"] or all(value % 1 == 0 for value in tolerance.sample(array, slot)):
        return array
    return array * (1 - epsilon)


def _words(spec: arrays.Spec) -> str:
    if "library" not in spec:
        return f"a {spec['type']}".replace("builtins.", "")
    return f"a {spec['type']} of {spec['dtype']} {spec['shape']} on the {'host' if spec['gpu'] is None else 'GPU'}"


class Referee:
    def __init__(self, exchange: arrays.Exchange) -> None:
        self._exchange = exchange
        self._place: dict[str, Any] = {"size": 0, "gpu": None, "handle": None}
        self._buffer = 0
        self._may_share = True
        self._noise: dict[str, float] = {}
        self._scales: dict[str, float] = {}
        self._uses_tf32 = False
        self._notes: dict[str, None] = {}
        self._last_inputs: str | None = None

    def load(self, entry: dict[str, Any], rtol: float | None, atol: float | None) -> dict[str, Any]:
        warnings.simplefilter("ignore")
        self._call, self._make_inputs = load_entry(**entry)
        self._rtol, self._atol = rtol, atol
        torch = sys.modules.get("torch")
        self._draws_on_gpu = bool(not entry["inputs_name"] and torch and torch.cuda.is_available())
        return {}

    def _arguments(self, seed: int) -> Any:
        if self._draws_on_gpu:  # KernelBench draws on the host, which takes seconds
            seed_all(seed)
            with contextlib.suppress(Exception), sys.modules["torch"].device("cuda"):
                return self._make_inputs()
            self._draws_on_gpu = False
        seed_all(seed)
        return self._make_inputs()

    def _slots(self, specs: list[arrays.Spec], offset: int) -> tuple[list[arrays.Slot], int]:
        slots = []
        for spec in specs:
            slots.append({**spec, "offset": offset})
            offset += -(-arrays.size_of(spec) // ALIGNMENT) * ALIGNMENT
        return slots, offset

    def _reserve(self, size: int, slots: list[arrays.Slot]) -> None:
        place = self._place
        ordinal = next((slot["gpu"] for slot in slots if slot.get("gpu") is not None), place["gpu"])
        if size < place["size"] and ordinal == place["gpu"]:
            return
        size = max(size + ALIGNMENT, 2 * place["size"])
        self._place = {"size": size, "gpu": ordinal, "handle": None}
        self._exchange.attach(self._place)
        if self._exchange.gpu and self._may_share:
            with contextlib.suppress(GpuError):  # the host's pages serve too, more slowly
                self._buffer = self._exchange.gpu.allocate(size)
                self._place["handle"] = self._exchange.gpu.share(self._buffer)
            self._exchange.attach(self._place, self._buffer)

    def _answer(self, values: list[Any], seed: int) -> list[tuple[str, Any]]:
        seed_all(seed)
        found = arrays.leaves(self._call(*arrays.unpack(self._packed, values)))
        if self._exchange.gpu:
            self._exchange.gpu.wait()
        return found

    def _measure_rounding(self, seed: int) -> None:
        """How much the baseline's own answer moves with the last bit of its inputs, and with TF32 turned off."""

        def changes(values: list[Any]) -> dict[str, float]:
            found = dict(self._answer(values, seed))
            found.update({slot["path"]: values[index] for index, slot in enumerate(self._inputs)})
            return {
                path: tolerance.mean_change(known, tolerance.sample(found[path], arrays.describe(found[path])))
                for path, known in self._samples.items()
            }

        with contextlib.suppress(Exception):  # a baseline may refuse such inputs, and then gets no allowance
            self._noise = changes([_nudged(self._exchange.read(slot), slot) for slot in self._inputs])
        if self._exchange.gpu:
            with contextlib.suppress(Exception), _without_tf32():
                for path, change in changes([self._exchange.read(slot) for slot in self._inputs]).items():
                    if change > 2 * self._noise.get(path, 0.0) and change > 1e-6 * self._scales[path]:
                        self._uses_tf32, self._noise[path] = True, change
        if self._uses_tf32:
            self._notes["The baseline computes in TF32, so the tolerance is TF32's, which fp16 can also meet."] = None

    def _differs(self, slot: arrays.Slot, array: Any, limit: tolerance.Limit = EXACT) -> tolerance.Difference:
        return tolerance.compare(functools.partial(self._exchange.read_part, slot), array, slot, limit)

    def _draw(self, seed: int, call_seed: int) -> None:
        self._values: list[Any] = []
        self._pristine: list[Any] = []
        self._expected: list[Any] = []
        arguments = self._arguments(seed)
        packed, self._values = arrays.pack(arguments)
        self._packed = packed.hex()
        paths = {id(value): path for path, value in arrays.leaves(arguments, "inputs")}
        specs = [
            {**arrays.describe(value), **arrays.layout_of(value), "path": paths.get(id(value), f"input array {index}")}
            for index, value in enumerate(self._values)
        ]
        self._inputs, end = self._slots(specs, 0)
        self._reserve(end, self._inputs)
        for index, slot in enumerate(self._inputs):
            self._exchange.write(slot, self._values[index])
        found = self._answer(self._values, call_seed)
        self._expected = [value for _, value in found]
        self._outputs, end = self._slots([{**arrays.describe(value), "path": path} for path, value in found], end)
        for index, slot in enumerate(self._inputs):
            if slot["library"] == "jax" and self._values[index].is_deleted():  # donated
                self._values[index] = self._exchange.read(slot)
            slot["written"] = bool(self._differs(slot, self._values[index]).reason)
            self._pristine.append(self._exchange.read(slot) if slot["written"] else self._values[index])
        self._reserve(end, self._outputs)
        self._restore()
        self._samples = {
            slot["path"]: tolerance.sample(value, slot) for slot, value in self._results() if "dtype" in slot
        }
        for path, values in self._samples.items():
            earlier = self._scales.get(path, 0.0) if len(values) < FEW_ELEMENTS else 0.0
            self._scales[path] = max(earlier, tolerance.scale_of(values))

    def _restore(self) -> None:
        for index, slot in enumerate(self._inputs):
            self._exchange.write(slot, self._pristine[index])

    def _results(self) -> list[tuple[arrays.Slot, Any]]:
        written = [(slot, self._values[index]) for index, slot in enumerate(self._inputs) if slot["written"]]
        return [(slot, self._expected[index]) for index, slot in enumerate(self._outputs)] + written

    def _limit(self, slot: arrays.Slot) -> tolerance.Limit:
        shape, path = slot.get("shape", []), slot["path"]
        summed = [size for each in self._inputs for size in each["shape"] if size not in shape]
        shrinks = max((math.prod(each["shape"]) for each in self._inputs), default=1) // max(math.prod(shape), 1)
        terms = max([shrinks, *summed]) if shrinks > 1 else 1
        noise, dtype = self._noise.get(path, 0.0), tolerance.governing_type(slot, self._inputs)
        rtol, atol = tolerance.default_limit(dtype, self._scales[path], noise, terms, self._uses_tf32)
        return tolerance.Limit(rtol if self._rtol is None else self._rtol, atol if self._atol is None else self._atol)

    def _review(self) -> None:
        """Refuses a baseline that gives nothing to compare, and notes what makes the check weak."""
        values = [value for each in self._samples.values() for value in each]
        if not values and all(slot.get("value", "None") == "None" for slot in self._outputs):
            raise EntryError("It returns no array or number and changes no argument. Make it return its result.")
        if values and all(value != value for value in values):
            raise EntryError("Its output is NaN, so nothing can be checked. Give `inputs` that it can compute with.")
        for slot, _ in self._results():
            known = self._samples.get(slot["path"], [])
            if "library" not in slot and "value" not in slot:
                self._notes[f"{slot['path']} is {_words(slot)}: only its type was checked."] = None
            elif len(known) > 1:
                limit, middle = self._limit(slot), sorted(known, key=lambda value: value.real)[len(known) // 2]
                if any(all(tolerance.is_close(guess, value, limit) for value in known) for guess in (0, middle)):
                    note = f"A constant would pass for {slot['path']}: vary `inputs` more, or tighten rtol and atol."
                    self._notes[note] = None

    def draw(self, seed: int, call_seed: int, number: int) -> dict[str, Any]:
        """The next round's inputs. The baseline's answer stays in this process."""
        self._draw(seed, call_seed)
        if number == 0:
            few = any(len(values) < FEW_ELEMENTS for values in self._samples.values())
            for extra in range(EXTRA_DRAWS if few else 0):
                self._draw(seed ^ (extra + 1), call_seed)
            self._measure_rounding(call_seed)
            self._review()
        if number < 2:
            drawn = [tolerance.sample(self._pristine[index], slot) for index, slot in enumerate(self._inputs)]
            if repr((self._packed, drawn)) == self._last_inputs:
                note = "`inputs` gives the same values every time, so a kept result would pass. Seed nothing in it."
                self._notes[note] = None
            self._last_inputs = repr((self._packed, drawn))
        task = {"place": self._place, "packed": self._packed, "inputs": self._inputs, "outputs": self._outputs}
        facts = self._exchange.gpu.facts() if self._exchange.gpu and number == 0 else None
        return {"task": task, "gpu": facts, "notes": list(self._notes)}

    def unshare(self) -> dict[str, Any]:
        """For a GPU whose buffers other processes cannot open."""
        self._may_share = False
        self._place = {**self._place, "handle": None}
        self._exchange.attach(self._place)
        self._restore()
        return {"place": self._place}

    def _compare(self, slot: arrays.Slot, expected: Any, got: arrays.Spec) -> tolerance.Difference:
        path = slot["path"]
        if any(got.get(key) != slot.get(key) for key in ("type", "shape", "gpu")) or (
            "library" in slot and got["dtype"] != slot["dtype"]
        ):
            return tolerance.Difference(0.0, f"{path} is {_words(got)}, but the baseline's is {_words(slot)}")
        if "dtype" not in slot:
            differs = got.get("value") != slot.get("value")
            return tolerance.Difference(0.0, f"{path} is {got['value']}, not {slot['value']}" if differs else None)
        limit = self._limit(slot)
        if "library" in slot:
            largest, reason, share = self._differs(slot, expected, limit)
        else:
            ours, theirs = (
                each["value"] + 1j * each["imaginary"] if "imaginary" in each else each["value"] for each in (slot, got)
            )
            largest, share = abs(theirs - ours) if abs(theirs - ours) < math.inf else 0.0, 1.0
            reason = None if tolerance.is_close(theirs, ours, limit) else f"{theirs!r}, expected {ours!r}"
        if reason:
            reason = f"{path}: {reason} (rtol {limit.rtol:.2g}, atol {limit.atol:.2g})"
            if (
                any(limit)
                and share > WIDESPREAD
                and 0 < largest < ROUNDING_ERROR * self._scales[path]
                and "NaN" not in reason
            ):
                reason += ". So small an error suggests lower precision (fp16, TF32) or a term left out"
        return tolerance.Difference(largest, reason)

    def check(self, outputs: list[arrays.Spec], inputs: list[arrays.Spec]) -> dict[str, Any]:
        """Judges what a call left in the exchange, and makes that ready for the next."""
        theirs, ours = ([slot["path"] for slot in each] for each in (outputs, self._outputs))
        found = []
        if theirs != ours:
            kind = f" ({_words(outputs[0])})" if len(outputs) == 1 else ""
            reason = f"it returns {', '.join(theirs[:6]) or 'nothing'}{kind}, but the baseline {', '.join(ours[:6])}"
            found.append(tolerance.Difference(0.0, reason))
        else:
            found += map(self._compare, self._outputs, self._expected, outputs)
        for index, slot in enumerate(self._inputs):
            if slot["written"] or any(inputs[index].get(key) != slot[key] for key in ("shape", "dtype")):
                found.append(self._compare(slot, self._values[index], inputs[index]))
            elif changed := self._differs(slot, self._values[index]).reason:
                reason = f"it changed {slot['path']}, which the baseline leaves alone: {changed}"
                found.append(tolerance.Difference(0.0, reason))
        for slot in self._outputs:
            if "library" in slot:
                self._exchange.erase(slot)
        first = next((each.reason for each in found if each.reason), None)
        if first or any(slot["written"] for slot in self._inputs):
            self._restore()
        return {"reason": first, "max_error": max((each.largest for each in found), default=0.0)}

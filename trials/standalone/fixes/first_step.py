"""The first step, made the same in every run: the reference's weights and batches, and no dropout."""

from __future__ import annotations

import contextlib
import inspect
import io
import json
import os
import time
import zlib
from collections import Counter
from collections.abc import Iterator
from importlib import import_module
from typing import Any
from weakref import WeakKeyDictionary

from stallwise.trials.standalone.fixes.channel import rank
from stallwise.trials.standalone.fixes.facts import Facts, Job
from stallwise.trials.standalone.fixes.hook import Model
from stallwise.trials.standalone.fixes.inventory import random_state
from stallwise.trials.standalone.fixes.patching import around
from stallwise.trials.standalone.fixes.sketch import is_plain, sketch, tensors_in
from stallwise.trials.standalone.load import Call
from stallwise.trials.standalone.seeds import seed_all

SKETCHES_FILE = "first-step.json"
MAX_SHARED_BYTES = 1 << 30  # beyond that, the seeds have to make the runs alike
MAX_CALLS, MAX_OUTPUTS, MAX_BATCHES, MAX_LOADERS = 16, 16, 4, 16
POLL_S = 0.02
_DROPOUTS = ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout")


class _Shared:
    """What the reference run has, and the others take in place of their own. Each rank has its own."""

    def __init__(self, torch: Any, job: Job) -> None:
        self.is_reference = job.folder == job.reference
        self._torch, self._folder = torch, job.reference
        self._values: dict[str, Any] | None = {} if self.is_reference else None
        self._bytes = 0

    @property
    def _file(self) -> str:
        return os.path.join(self._folder, f"shared-{rank()}.pt")

    def loaded(self) -> dict[str, Any]:
        if self._values is None:
            while not os.path.exists(self._file):
                time.sleep(POLL_S)
            self._values = self._torch.load(self._file, mmap=True, weights_only=True)
        return self._values or {}

    def tensor(self, key: str, own: Any) -> Any:
        """The reference's, on the host. None where the run is to keep its own."""
        if not is_plain(self._torch, own):
            return None
        if not self.is_reference:
            return self.loaded().get(key)
        if self._values is not None and self._bytes + own.nbytes <= MAX_SHARED_BYTES:
            self._bytes += own.nbytes
            self._values[key] = own.detach().to("cpu", copy=True)
        return None

    def batch(self, key: str, own: Any) -> Any:
        torch = self._torch
        with contextlib.suppress(Exception):  # not every batch can be pickled
            if self.is_reference:
                torch.save(own, pickled := io.BytesIO())
                self.tensor(key, torch.frombuffer(pickled.getbuffer(), dtype=torch.uint8))
            elif (stored := self.loaded().get(key)) is not None:
                torch.frombuffer(data := bytearray(len(stored)), dtype=torch.uint8).copy_(stored)
                return torch.load(io.BytesIO(data), weights_only=False)
        return own

    def close(self) -> None:
        if self.is_reference:
            with open(self._file + ".part", "wb") as file:
                self._torch.save(self._values, file)
            os.replace(self._file + ".part", self._file)
        self._values = {}


def _without_dropout(torch: Any, undo: contextlib.ExitStack) -> None:
    """At the level that the compiler sees, so that its cache keeps this step apart from the real ones."""
    functional = torch.nn.functional
    place = list(inspect.signature(functional.multi_head_attention_forward).parameters).index("dropout_p")

    def zeroed(place: int) -> Call:
        def attention(original: Call, *arguments: Any, **named: Any) -> Any:
            if len(arguments) > place:
                return original(*arguments[:place], 0.0, *arguments[place + 1 :], **named)
            return original(*arguments, **{**named, "dropout_p": 0.0})

        return attention

    def drawn_by_shape(draw: Call) -> Call:
        """The numbers would otherwise depend on the tensor's layout and type."""
        return lambda _, input, **named: draw(input.shape, device=input.device).to(named.get("dtype") or input.dtype)

    wrappers: list[tuple[Any, str, Call]] = [
        *((functional, name, lambda _, input, *__, **___: input) for name in _DROPOUTS),
        (functional, "scaled_dot_product_attention", zeroed(4)),
        (functional, "multi_head_attention_forward", zeroed(place)),
        (torch, "randn_like", drawn_by_shape(torch.randn)),
        (torch, "rand_like", drawn_by_shape(torch.rand)),
    ]
    for owner, name, wrapper in wrappers:
        undo.callback(around(owner, name, wrapper))


class FirstStep:
    def __init__(self, torch: Any, job: Job, facts: Facts) -> None:
        self.own_s = 0.0  # the time that this took, and the program would not
        self._torch, self._job, self._facts, self._shared = torch, job, facts, _Shared(torch, job)
        self._undo = contextlib.ExitStack()
        self._sketches: dict[str, dict[str, Any]] = {"outputs": {}, "gradients": {}}
        self._draws: list[int] = []  # the generators' state after each call that drew numbers, even without dropout
        self._weights: dict[int, tuple[str, Any]] = {}
        self._counts: Counter[Any] = Counter()
        self._loaders: WeakKeyDictionary[Any, int] = WeakKeyDictionary()
        self._rates: list[tuple[dict[str, Any], Any]] = []

    @contextlib.contextmanager
    def _own_work(self, kind: Any) -> Iterator[int]:
        """Gives the number of this event among its kind. Workers or a compiler may have drawn from the generators."""
        began = time.perf_counter()
        self._counts[kind] += 1
        with self._torch.no_grad():
            yield self._counts[kind]
        seed_all(sum(self._counts.values()) + (rank() << 16))
        self.own_s += time.perf_counter() - began

    def begin(self, compiles: bool) -> None:
        torch = self._torch
        with self._own_work("begin"):
            self._shared.loaded()
        if self._facts.random:
            _without_dropout(torch, self._undo)
            if compiles:
                self._undo.callback(torch.compiler.reset)
                self._undo.enter_context(import_module("torch._inductor.config").patch(fallback_random=True))

    def batch(self, iterator: Any, own: Any) -> Any:
        if iterator not in self._loaders:
            self._loaders[iterator] = self._counts["loader"] = self._counts["loader"] + 1
        loader = self._loaders[iterator]
        with self._own_work(("batch", loader)) as number:
            is_early = loader <= MAX_LOADERS and number <= MAX_BATCHES
            return self._shared.batch(f"batch {loader} {number}", own) if is_early else own

    def adopt(self, model: Model) -> None:
        torch, module, noise = self._torch, model.module, self._job.noise
        with self._own_work("model"):
            for name, own in (*module.named_parameters(), *module.named_buffers()):
                if id(own) in self._weights:
                    continue
                self._weights[id(own)] = f"{type(model.unwrapped).__name__} {model.number}: {name}", own
                theirs = self._shared.tensor(f"weight {model.number} {name}", own)
                if theirs is not None and theirs.shape == own.shape:
                    own.data.copy_(theirs)
            for own in module.parameters() if noise else ():
                if is_plain(torch, own) and own.is_floating_point():
                    own.data.copy_(own * torch.empty_like(own, dtype=torch.float32).uniform_(1 - noise, 1 + noise))
            for layer in module.modules():
                if isinstance(layer, torch.nn.RNNBase):
                    self._undo.callback(setattr, layer, "dropout", layer.dropout)
                    layer.dropout = 0.0

    def _input(self, key: str, own: Any) -> Any:
        if not isinstance(own, self._torch.Tensor) or own.requires_grad:
            return own
        theirs = self._shared.tensor(key, own)
        if theirs is None or theirs.shape != own.shape or self._torch.equal(theirs := theirs.to(own), own):
            return own
        return self._torch.empty_like(own).copy_(theirs)

    def _keep(self, group: str, name: str, tensor: Any) -> None:
        if kept := sketch(self._torch, tensor):
            self._sketches[group][name] = kept

    def call(self, model: Model, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
        torch = self._torch
        with self._own_work("call") as number:
            if number <= MAX_CALLS:
                arguments = tuple(self._input(f"input {number} {place}", each) for place, each in enumerate(arguments))
                named = {name: self._input(f"input {number} {name}", each) for name, each in named.items()}
        if model.generates or number > MAX_CALLS:
            return model.call(*arguments, **named)
        before = random_state(torch)
        result = model.call(*arguments, **named)
        if (after := random_state(torch)[: len(before)]) != before:
            self._draws.append(zlib.crc32(b"".join(after)))
        with self._own_work("result"):
            found = list(tensors_in(torch, result))
            reals = [each for each in found if each[1].is_floating_point() or each[1].is_complex()]
            for path, tensor in (reals or found)[:MAX_OUTPUTS]:
                self._keep("outputs", f"output{path} of {type(model.unwrapped).__name__} (call {number})", tensor)
        return result

    def token(self, scores: Any) -> Any:
        """With the reference's scores, it goes on from the reference's token."""
        with self._own_work("token") as number:
            self._keep("outputs", f"the logits of token {number}", scores)
            return self._input(f"scores {number}", scores)

    def after_backward(self, loss: Any, optimizers: list[Any]) -> None:
        with self._own_work("backward") as number:
            for path, tensor in tensors_in(self._torch, loss):
                self._keep("outputs", f"the loss{path} (backward {number})", tensor)
            for weight in (weight for each in optimizers for group in each.param_groups for weight in group["params"]):
                self._weights.setdefault(id(weight), (f"parameter {len(self._weights)}", weight))
            for name, weight in self._weights.values():
                if weight.is_leaf and weight.grad is not None:
                    self._keep("gradients", f"the gradient of {name} (backward {number})", weight.grad)

    def before_update(self, optimizer: Any) -> None:
        """A later model of this step, as in a GAN, must meet the same weights in every run."""
        self._rates = [(group, group["lr"]) for group in optimizer.param_groups if group.get("lr") is not None]
        for group, rate in self._rates:
            group["lr"] = rate * 0

    def after_update(self) -> None:
        while self._rates:
            group, rate = self._rates.pop()
            group["lr"] = rate

    def end(self) -> None:
        with self._own_work("end"):
            self._undo.close()
            self.after_update()
            self._shared.close()
            if rank() == 0:
                with open(os.path.join(self._job.folder, SKETCHES_FILE), "w") as file:
                    json.dump({**self._sketches, "draws": self._draws}, file)

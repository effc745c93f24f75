"""Follows a PyTorch program from inside: its batches, model calls, backward passes, updates and tokens."""

from __future__ import annotations

import functools
import os
import sys
from dataclasses import dataclass
from typing import Any

from stallwise.trials.standalone.fixes.patching import after_import, around
from stallwise.trials.standalone.load import Call


@dataclass(eq=False)
class Model:
    """A module with weights that is called from outside any other, or whose `generate` is."""

    module: Any
    number: int
    generates: bool
    call: Call  # a switch may replace it
    compiled: bool

    @property
    def unwrapped(self) -> Any:
        parallel = sys.modules["torch"].nn.parallel
        is_wrapped = isinstance(self.module, (parallel.DataParallel, parallel.DistributedDataParallel))
        return self.module.module if is_wrapped else self.module

    @property
    def is_built_in(self) -> bool:
        """Module.compile does nothing for one of PyTorch's own classes, such as Sequential."""
        return bool(getattr(self.unwrapped.forward, "__module__", "").startswith("torch."))


class Hook:
    """A subclass overrides the events, and must carry out those that it is handed as a function."""

    def __init__(self) -> None:
        self.torch: Any = None
        self.models: dict[tuple[int, bool], Model] = {}
        self._discovering, self._in_model, self._in_backward, self._stopped = True, False, False, False
        self._plain_call: Any = None
        self._discovering_call: Any = None

    def on_batch(self, iterator: Any, fetch: Call) -> Any:
        return fetch()

    def on_call(self, model: Model, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
        raise NotImplementedError

    def on_backward(self, loss: Any, run: Call) -> None:
        raise NotImplementedError

    def before_update(self, optimizer: Any) -> None:
        raise NotImplementedError

    def after_update(self, optimizer: Any) -> None:
        raise NotImplementedError

    def on_token(self, scores: Any) -> Any:
        raise NotImplementedError

    def install(self) -> None:
        after_import("torch", self.patch_torch)
        after_import("transformers.generation.utils", self._patch_generation)

    def patch_torch(self, torch: Any) -> None:
        self.torch, self._plain_call = torch, torch.nn.Module.__call__
        around(torch.nn.Module, "__call__", self._discover)
        self._discovering_call = torch.nn.Module.__call__
        around(torch.autograd, "backward", self._uncompiled(self._backward))
        around(torch.utils.data.dataloader._BaseDataLoaderIter, "__next__", self._next)
        optimizers = sys.modules["torch.optim.optimizer"]
        optimizers.register_optimizer_step_pre_hook(self._as_step_hook(self.before_update))
        optimizers.register_optimizer_step_post_hook(self._as_step_hook(self.after_update))
        os.register_at_fork(after_in_child=self._forked)

    def stop_discovering(self) -> None:
        """Until then each module's call passes through us, which costs time."""
        self._discovering = False
        self.torch.nn.Module.__call__ = self._plain_call

    def _forked(self) -> None:
        """A helper of a program that is under way has no steps of its own."""
        self._stopped = self._stopped or bool(self.models)

    def _looks_away(self) -> bool:
        if self.torch.compiler.is_compiling() or self._in_model or self._in_backward or self._stopped:
            return True
        return self.torch.utils.data.get_worker_info() is not None

    def _uncompiled(self, function: Call) -> Call:
        """The user's compiled code may call it."""
        plain: Call = self.torch._disable_dynamo(lambda *arguments, **named: function(*arguments, **named))
        return plain

    def _as_step_hook(self, event: Call) -> Call:
        return self._uncompiled(lambda optimizer, *_: None if self._stopped else event(optimizer))

    def _next(self, original: Call, iterator: Any) -> Any:
        return original(iterator) if self._looks_away() else self.on_batch(iterator, lambda: original(iterator))

    def _add(self, module: Any, generates: bool, call: Call) -> Model:
        compiled = any(each._compiled_call_impl or hasattr(each, "_orig_mod") for each in module.modules())
        self.models[id(module), generates] = model = Model(module, len(self.models), generates, call, compiled)
        return model

    def _discover(self, original: Call, module: Any, /, *arguments: Any, **named: Any) -> Any:
        if not self._looks_away() and (id(module), False) not in self.models and any(True for _ in module.parameters()):
            plain = module._compiled_call_impl or module._call_impl
            model = self._add(module, False, plain)

            def call(*arguments: Any, **named: Any) -> Any:
                return plain(*arguments, **named) if self._looks_away() else self._call(model, arguments, named)

            # Module.compile puts its function here too. A copy or a pickle of the module leaves it out.
            module.__dict__["_compiled_call_impl"] = call
        return original(module, *arguments, **named)

    def _call(self, model: Model, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
        self._in_model = True
        if self._discovering:  # the compiler must not see our function
            self.torch.nn.Module.__call__ = self._plain_call
        try:
            return self.on_call(model, arguments, named)
        finally:
            self._in_model = False
            if self._discovering:
                self.torch.nn.Module.__call__ = self._discovering_call

    def _backward(self, original: Call, tensors: Any, *arguments: Any, **named: Any) -> None:
        def run() -> None:
            was_in_backward, self._in_backward = self._in_backward, True
            try:
                original(tensors, *arguments, **named)
            finally:
                self._in_backward = was_in_backward

        if self._in_backward or self._stopped:
            run()
        else:
            self.on_backward(tensors, run)

    def _patch_generation(self, generation: Any) -> None:
        around(generation.GenerationMixin, "generate", self._generate)
        around(generation.LogitsProcessorList, "__call__", self._process_logits)

    def _generate(self, original: Call, module: Any, /, *arguments: Any, **named: Any) -> Any:
        if self._looks_away():
            return original(module, *arguments, **named)
        model = self.models.get((id(module), True)) or self._add(module, True, functools.partial(original, module))
        return self._call(model, arguments, named)

    def _process_logits(self, original: Call, processors: Any, ids: Any, scores: Any, **named: Any) -> Any:
        return original(processors, ids, scores if self._stopped else self.on_token(scores), **named)

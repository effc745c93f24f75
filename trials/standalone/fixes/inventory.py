"""What a program has that a switch acts on, whether the switch is on already, and where the user would set it."""

from __future__ import annotations

import contextlib
import inspect
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from stallwise.trials.standalone.fixes.facts import Facts, Loop
from stallwise.trials.standalone.fixes.hook import Model
from stallwise.trials.standalone.fixes.patching import after_import, around, callers, users_site
from stallwise.trials.standalone.load import Call

# The modules that configure a loop, with the method that does, and those that run one.
_CONFIGURE: dict[str, tuple[Loop, str, str]] = {
    "transformers.training_args": ("trainer", "TrainingArguments", "__post_init__"),
    "lightning.pytorch.trainer.trainer": ("lightning", "Trainer", "__init__"),
    "pytorch_lightning.trainer.trainer": ("lightning", "Trainer", "__init__"),
}
_RUN: dict[str, Loop] = {
    "transformers.trainer": "trainer",
    "lightning.pytorch.trainer.trainer": "lightning",
    "pytorch_lightning.trainer.trainer": "lightning",
}
GRAPH_MODES = ("reduce-overhead", "max-autotune")


class Loader(NamedTuple):
    """Its fields are those of Facts."""

    loader_site: str | None
    workers: int
    queued_batches: int
    pinned: bool
    epoch_batches: int | None
    repeats_in_workers: bool


class _FirstCall(NamedTuple):
    site: str | None
    loop: Loop
    autocast_site: str | None
    inference_mode: bool
    static_cache: bool


def _asks_which_worker(dataset: Any) -> bool:
    for kind in type(dataset).__mro__:
        with contextlib.suppress(OSError, TypeError):
            if kind.__module__ != "torch.utils.data.dataset" and "get_worker_info" in inspect.getsource(kind):
                return True
    return False


def random_state(torch: Any) -> list[bytes]:
    generators = [torch.default_generator, *torch.cuda.default_generators]
    return [bytes(each.get_state().tolist()) for each in generators]


def _uses_tf32(backend: Any, holder: Any) -> bool:
    """Since PyTorch 2.9 the old flag cannot be read in a program that has set the new one."""
    try:
        return bool(backend.allow_tf32)
    except RuntimeError:
        return bool(getattr(backend, holder, backend).fp32_precision == "tf32")


class Inventory:
    def __init__(self, cwd: str) -> None:
        self.may_train = False
        self._cwd = cwd
        self._torch: Any = None
        self._made_at: WeakKeyDictionary[Any, str | None] = WeakKeyDictionary()
        self._loaders: WeakKeyDictionary[Any, Loader] = WeakKeyDictionary()  # by iterator
        self._loop_sites: dict[Loop, str | None] = {}
        self._first_calls: dict[tuple[Model, bool], _FirstCall] = {}  # without gradients, and with
        self._optimizers: list[Any] = []
        self._autocast_site: str | None = None  # of the latest
        self._compile: tuple[str | None, bool] | None = None  # its site, and whether it asks for graphs
        self._narrowed = self._random = False

    def install(self) -> None:
        after_import("torch", self._patch_torch)
        for name in _CONFIGURE:
            after_import(name, self._patch_loop)

    def _patch_torch(self, torch: Any) -> None:
        self._torch = torch
        for kind in (torch.optim.Optimizer, torch.utils.data.DataLoader, torch.autocast):
            around(kind, "__init__", self._made)
        around(torch.utils.data.dataloader._BaseDataLoaderIter, "__init__", self._iterated)
        around(torch.autocast, "__enter__", self._entered)
        around(torch, "compile", self._compiled)

    def _patch_loop(self, module: Any) -> None:
        loop, kind, method = _CONFIGURE[module.__name__]

        def configured(original: Call, *arguments: Any, **named: Any) -> Any:
            self._loop_sites[loop] = self._loop_sites.get(loop) or users_site(self._cwd)
            return original(*arguments, **named)

        around(getattr(module, kind), method, configured)

    def _made(self, original: Call, made: Any, /, *arguments: Any, **named: Any) -> None:
        original(made, *arguments, **named)
        if not self._torch.compiler.is_compiling():
            self._made_at[made] = users_site(self._cwd)
            self.may_train = self.may_train or isinstance(made, self._torch.optim.Optimizer)

    def _iterated(self, original: Call, iterator: Any, loader: Any) -> None:
        original(iterator, loader)
        is_stream = isinstance(loader.dataset, self._torch.utils.data.IterableDataset)
        batches = None
        with contextlib.suppress(TypeError, NotImplementedError):
            batches = None if is_stream else len(loader)
        repeats = is_stream and not loader.num_workers and not _asks_which_worker(loader.dataset)
        queued = loader.num_workers * (loader.prefetch_factor or 0)
        self._loaders[iterator] = Loader(
            self._made_at.get(loader), loader.num_workers, queued, loader.pin_memory, batches, repeats
        )

    def _entered(self, original: Call, autocast: Any) -> Any:
        if not self._torch.compiler.is_compiling():
            self._autocast_site = self._made_at.get(autocast)
            self._narrowed = self._narrowed or (autocast._enabled and autocast.fast_dtype.itemsize == 2)
        return original(autocast)

    def _compiled(self, original: Call, *arguments: Any, **named: Any) -> Any:
        target = arguments[0] if arguments else named.get("model")
        is_model = isinstance(getattr(target, "__self__", target), self._torch.nn.Module)
        if is_model or not self._compile:
            graphs = named.get("mode") in GRAPH_MODES or bool((named.get("options") or {}).get("triton.cudagraphs"))
            self._compile = users_site(self._cwd), graphs
        return original(*arguments, **named)

    def loader_of(self, iterator: Any) -> Loader | None:
        return self._loaders.get(iterator)

    def see_optimizer(self, optimizer: Any) -> None:
        self._optimizers.append(optimizer)

    @contextlib.contextmanager
    def watching(self, model: Model, named: dict[str, Any]) -> Iterator[None]:
        torch = self._torch
        if (key := (model, torch.is_grad_enabled())) in self._first_calls:
            yield
            return
        torch.autocast_increment_nesting()
        in_autocast = torch.autocast_decrement_nesting() > 0
        modules = (frame.f_globals.get("__name__", "") for frame in callers())
        config = named.get("generation_config") or getattr(model.module, "generation_config", None)
        cache = named.get("cache_implementation") or getattr(config, "cache_implementation", None)
        self._first_calls[key] = _FirstCall(
            users_site(self._cwd),
            next((_RUN[name] for name in modules if name in _RUN), "torch"),
            self._autocast_site if in_autocast else None,
            torch.is_inference_mode_enabled(),
            "static" in (cache or "") or "Static" in type(named.get("past_key_values")).__name__,
        )
        before = random_state(torch)
        yield
        self._random = self._random or (not model.generates and random_state(torch)[: len(before)] != before)

    def _describe_models(self, facts: Facts, models: list[Model]) -> None:
        torch = self._torch
        inner = [getattr(each.unwrapped, "_orig_mod", each.unwrapped) for each in models]
        weights = [weight for each in inner for weight in each.parameters()]
        weights += [weight for each in self._optimizers for group in each.param_groups for weight in group["params"]]
        layers = [layer for each in inner for layer in each.modules()]
        filters = [each.weight for each in layers if isinstance(each, (torch.nn.Conv2d, torch.nn.ConvTranspose2d))]
        facts.models = [type(each).__name__ for each in inner]
        facts.built_in_model = any(each.is_built_in for each in models)
        facts.float32 = any(each.dtype == torch.float32 for each in weights)
        facts.narrow = self._narrowed or any(each.dtype in (torch.float16, torch.bfloat16) for each in weights)
        facts.convolutions = any(isinstance(each, torch.nn.modules.conv._ConvNd) for each in layers)
        facts.random = self._random or not models
        if filters:
            facts.settings["channels_last"] = any(not each.is_contiguous() for each in filters)
        # A step that is compiled whole hides its models from us.
        facts.settings["compile"] = any(each.compiled for each in models) or (not models and bool(self._compile))
        facts.compile_site, graphs = self._compile or (None, False)
        facts.settings["graphs"] = facts.settings["compile"] and graphs

    def _describe_gpu(self, facts: Facts, device: Any) -> None:
        torch = self._torch
        facts.gpu = torch.cuda.get_device_name(device)
        is_recent = torch.cuda.get_device_capability(device)[0] >= 8
        facts.has_bf16, facts.has_tf32 = is_recent, is_recent and not torch.version.hip
        facts.tf32_convolutions = facts.has_tf32 and facts.convolutions and _uses_tf32(torch.backends.cudnn, "conv")
        facts.settings["tf32"] = facts.has_tf32 and _uses_tf32(torch.backends.cuda.matmul, "matmul")
        facts.settings["cudnn_benchmark"] = torch.backends.cudnn.benchmark

    def describe(self, facts: Facts, trained: Model | None, models: list[Model], device: Any) -> None:
        self._describe_models(facts, models)
        facts.has_bf16 = True
        if device is not None:
            self._describe_gpu(facts, device)
        calls = {key: call for key, call in self._first_calls.items() if key[0] in models}
        leading = (call for (model, _), call in calls.items() if model.number == facts.leading_model)
        if first := calls.get((trained, True)) if trained else next(leading, next(iter(calls.values()), None)):
            facts.model_site, facts.loop, facts.autocast_site = first.site, first.loop, first.autocast_site
            facts.loop_site = self._loop_sites.get(first.loop)
            if not facts.trains:
                facts.settings["inference_mode"] = first.inference_mode
            if facts.step_end == "token":
                facts.settings["static_cache"] = first.static_cache
        own = sys.modules["torch.optim"]
        fusable = [each for each in self._optimizers if "fused" in each.defaults and hasattr(own, type(each).__name__)]
        if fusable:
            chosen = min(fusable, key=lambda each: bool(each.defaults["fused"]))
            facts.optimizer, facts.optimizer_site = type(chosen).__name__, self._made_at.get(chosen)
            facts.settings["fused_optimizer"] = bool(chosen.defaults["fused"])

"""The switches: what each needs, how it is turned on from outside, and the edit that does the same for good."""

from __future__ import annotations

import inspect
import math
from typing import Any, ClassVar

from stallwise.trials.standalone.fixes.facts import Facts, Loop, Part
from stallwise.trials.standalone.fixes.hook import Model
from stallwise.trials.standalone.fixes.inventory import GRAPH_MODES
from stallwise.trials.standalone.fixes.patching import around, users_site
from stallwise.trials.standalone.load import Call
from stallwise.trials.standalone.tolerances import BFLOAT16, TF32, Precision

_NO_GPU = "The models do not run on a GPU."
_NO_MODEL = "No module with weights is called outside compiled code."
NAMED_MODELS = 3


class Switch:
    """One instance serves one run. The methods that act are called in the order in which they stand here."""

    name: ClassVar[str]
    part: ClassVar[Part] = "model"  # of the step, which it can shorten
    least_share: ClassVar[float] = 0.1  # of that part, below which it is not worth a run
    usual_saving: ClassVar[float] = 0.2  # of that part; it only orders the switches
    precision: ClassVar[Precision | None] = None
    compiles: ClassVar[bool] = False  # it is slow to start, and excludes the others that are
    # By loop, with the fields of `_worded`. A framework's own words are for the line that configures it.
    edits: ClassVar[dict[Loop, str]]
    variables: ClassVar[dict[str, str]] = {}  # by library, for a program whose steps the hook cannot see

    def __init__(self, facts: Facts, cwd: str = "") -> None:
        self.facts, self.cwd = facts, cwd
        self.remarks: set[str] = set()  # further edits, which the run turned out to need

    def lacks(self) -> str | None:
        """Why it has nothing to act on."""
        return None

    def is_on(self) -> bool:
        return self.facts.settings.get(self.name, False)

    def share(self) -> float:
        return self.facts.shares.get(self.part, 0)

    def edit(self) -> tuple[str | None, str]:
        """The user's line, and what to do there."""
        facts = self.facts
        if facts.loop != "torch" and facts.loop in self.edits:
            return facts.loop_site or facts.model_site, self.edits[facts.loop]
        return facts.model_site or facts.step_site, self._worded(self.edits["torch"])

    def _worded(self, text: str) -> str:
        facts = self.facts
        names = list(dict.fromkeys(facts.models))
        models = ", ".join(names[:NAMED_MODELS]) + (" and the others" if len(names) > NAMED_MODELS else "")
        which = f"the model ({models})" if len(facts.models) == 1 else f"each model ({models})"
        before = "before the loop" if facts.loop == "torch" else "before this line"
        work = "generate" if facts.step_end == "token" else which
        work += " and the loss, but not backward()," if facts.trains else ""
        return text.format(models=which, work=work, before=before, device="cuda" if facts.gpu else "cpu")

    def on_import(self, torch: Any) -> None:
        pass

    def on_first_step(self, torch: Any) -> None:
        pass

    def adopt(self, torch: Any, model: Model) -> None:
        pass

    def before_backward(self) -> None:
        pass


class Tf32(Switch):
    name, precision, usual_saving = "tf32", TF32, 0.35
    edits = {
        "torch": 'call torch.set_float32_matmul_precision("high") {before}.',
        "trainer": "pass tf32=True to TrainingArguments.",
    }
    variables = {
        "cupy": "CUPY_TF32=1",
        "jax": "JAX_DEFAULT_MATMUL_PRECISION=tensorfloat32",
        "torch": "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE=1",
    }

    def lacks(self) -> str | None:
        if not self.facts.has_tf32:
            return "This GPU has no TF32." if self.facts.gpu else _NO_GPU
        return "The products already run in 16 bits." if self.facts.narrow else None

    def on_first_step(self, torch: Any) -> None:
        torch.set_float32_matmul_precision("high")


class Bf16(Switch):
    name, precision, usual_saving = "bf16", BFLOAT16, 0.4
    edits = {
        "torch": 'run {work} under torch.autocast("{device}", dtype=torch.bfloat16).',
        "trainer": "pass bf16=True to TrainingArguments.",
        "lightning": 'pass precision="bf16-mixed" to the Trainer.',
    }
    _autocast: Any = None

    def lacks(self) -> str | None:
        if not self.facts.has_bf16:
            return "This GPU has no bfloat16."
        if not self.facts.models:
            return _NO_MODEL
        return None if self.facts.float32 else "No model has float32 weights."

    def is_on(self) -> bool:
        return self.facts.narrow

    def edit(self) -> tuple[str | None, str]:
        if self.facts.autocast_site and self.facts.loop == "torch":
            return self.facts.autocast_site, "enable this autocast, with dtype=torch.bfloat16."
        return super().edit()

    def on_import(self, torch: Any) -> None:
        def binary_cross_entropy(original: Call, input: Any, target: Any, *arguments: Any, **named: Any) -> Any:
            if input.dtype == torch.bfloat16:
                self.remarks.add("Autocast refuses BCELoss, so compute that outside it, on the output's .float().")
                input, target = input.float(), target.float()
            with torch.autocast(input.device.type, enabled=False):
                return original(input, target, *arguments, **named)

        def numpy(original: Call, tensor: Any, **named: Any) -> Any:
            if tensor.dtype == torch.bfloat16:
                self.remarks.add(f"NumPy has no bfloat16, so call .float() first at {users_site(self.cwd)}.")
                tensor = tensor.float()
            return original(tensor, **named)

        around(torch.nn.functional, "binary_cross_entropy", binary_cross_entropy)
        around(torch.Tensor, "numpy", numpy)

    def adopt(self, torch: Any, model: Model) -> None:
        plain, device = model.call, next(model.module.parameters()).device.type
        covers_loss = self.facts.trains and not self.facts.autocast_site

        def call(*arguments: Any, **named: Any) -> Any:
            self.before_backward()
            self._autocast = torch.autocast(device, dtype=torch.bfloat16)
            self._autocast.__enter__()
            try:
                return plain(*arguments, **named)
            finally:
                if not (covers_loss and torch.is_grad_enabled()):
                    self.before_backward()

        model.call = call

    def before_backward(self) -> None:
        if autocast := self._autocast:
            self._autocast = None
            autocast.__exit__(None, None, None)


class ChannelsLast(Switch):
    name = "channels_last"
    edits = {"torch": "call .to(memory_format=torch.channels_last) on {models} {before}, and on each batch of images."}

    def lacks(self) -> str | None:
        return None if self.name in self.facts.settings else "No model has a two-dimensional convolution."

    def adopt(self, torch: Any, model: Model) -> None:
        plain = model.call
        if not any(each.dim() == 4 for each in model.module.parameters()):
            return
        model.module.to(memory_format=torch.channels_last)

        def converted(value: Any) -> Any:
            is_images = isinstance(value, torch.Tensor) and value.dim() == 4 and value.is_floating_point()
            return value.contiguous(memory_format=torch.channels_last) if is_images else value

        model.call = lambda *arguments, **named: plain(
            *map(converted, arguments), **{name: converted(value) for name, value in named.items()}
        )


class Compile(Switch):
    name, compiles, least_share, usual_saving = "compile", True, 0.4, 0.25
    edits = {
        "torch": "call .compile() on {models} {before}.",
        "trainer": "pass torch_compile=True to TrainingArguments.",
    }
    mode: ClassVar[str | None] = None

    def edit(self) -> tuple[str | None, str]:
        site, text = super().edit()
        if self.facts.built_in_model and self.facts.loop != "trainer":
            call = f'torch.compile(model, mode="{self.mode}")' if self.mode else "torch.compile(model)"
            text = self._worded(f"replace {{models}} by {call} {{before}}. Save checkpoints from the original.")
        return site, text

    def lacks(self) -> str | None:
        if self.facts.step_end == "token":
            return "generate is compiled through static_cache."
        return None if self.facts.models or self.facts.settings["compile"] else _NO_MODEL

    def adopt(self, torch: Any, model: Model) -> None:
        if model.generates or model.compiled:
            return
        is_wrapped = model.unwrapped is not model.module
        plain = model.unwrapped._call_impl if is_wrapped else model.call
        call = (lambda *arguments, **named: plain(*arguments, **named)) if model.is_built_in else plain
        if is_wrapped:
            model.unwrapped._compiled_call_impl = torch.compile(call, mode=self.mode)
        else:
            model.call = torch.compile(call, mode=self.mode)


class Graphs(Compile):
    name, mode, usual_saving = "graphs", "reduce-overhead", 0.5
    edits = {
        "torch": 'call .compile(mode="reduce-overhead") on {models} {before}.',
        "trainer": 'pass torch_compile=True and torch_compile_mode="reduce-overhead" to TrainingArguments.',
    }

    def lacks(self) -> str | None:
        return super().lacks() if self.facts.gpu else _NO_GPU

    def edit(self) -> tuple[str | None, str]:
        if self.facts.settings["compile"] and self.facts.loop != "trainer":
            return self.facts.compile_site, 'pass mode="reduce-overhead" to this compile.'
        return super().edit()

    def on_import(self, torch: Any) -> None:
        def compile(original: Call, *arguments: Any, **named: Any) -> Any:
            if users_site(self.cwd) == self.facts.compile_site and named.get("mode") not in GRAPH_MODES:
                named.update(mode=self.mode, options=None)
            return original(*arguments, **named)

        if self.facts.settings["compile"]:
            around(torch, "compile", compile)


class FusedOptimizer(Switch):
    name, part, least_share, usual_saving = "fused_optimizer", "optimizer", 0.02, 0.6

    def lacks(self) -> str | None:
        return None if self.facts.optimizer else "No optimiser in the steps has a fused form."

    def edit(self) -> tuple[str | None, str]:
        facts = self.facts
        if facts.loop == "trainer" and facts.optimizer_site == facts.model_site and facts.optimizer == "AdamW":
            return facts.loop_site, 'pass optim="adamw_torch_fused" to TrainingArguments.'
        others = ", and to the other optimisers" if facts.optimizers > 1 else ""
        return facts.optimizer_site, f"pass fused=True to {facts.optimizer}{others}."

    def on_import(self, torch: Any) -> None:
        def fused(original: Call, *arguments: Any, **named: Any) -> None:
            original(*arguments, **{**named, "fused": True, "foreach": None})

        for kind in vars(torch.optim).values():
            if isinstance(kind, type) and "fused" in inspect.signature(kind.__init__).parameters:  # type: ignore[misc]
                around(kind, "__init__", fused)


class CudnnBenchmark(Switch):
    name, usual_saving = "cudnn_benchmark", 0.05
    edits = {
        "torch": "set torch.backends.cudnn.benchmark = True {before}.",
        "lightning": "pass benchmark=True to the Trainer.",
    }

    def lacks(self) -> str | None:
        if not self.facts.gpu:
            return _NO_GPU
        return None if self.facts.convolutions else "No model has a convolution."

    def on_first_step(self, torch: Any) -> None:
        torch.backends.cudnn.benchmark = True


class Workers(Switch):
    name, part, least_share, usual_saving = "workers", "loading", 0.03, 0.9
    LEAST, USUAL = 2, 4

    @property
    def count(self) -> int:
        """Twice as many as would just keep up with the rest of the step, as far as there are cores."""
        facts, share = self.facts, min(self.facts.shares.get("loading", 0), 0.99)
        if facts.workers >= self.LEAST and share < self.least_share:
            return facts.workers
        needed = (facts.workers or share) / (1 - share)
        free = facts.cores // (facts.ranks or 1) - 1
        return max(self.LEAST, facts.workers, min(max(math.ceil(2 * needed), self.USUAL), free))

    def lacks(self) -> str | None:
        if not self.facts.batches_per_step:
            return "The steps take no batches from a DataLoader."
        if self.facts.repeats_in_workers:
            return "The IterableDataset does not split its samples by get_worker_info(), so workers would repeat them."
        return None

    def is_on(self) -> bool:
        return self.facts.workers >= self.count and not self._would_pin

    def share(self) -> float:
        """The copy of a pageable batch is among the step's other work."""
        return super().share() + (self.facts.shares.get("other", 0) if self._would_pin else 0)

    @property
    def _would_pin(self) -> bool:
        return bool(self.facts.gpu) and not self.facts.pinned

    def edit(self) -> tuple[str | None, str]:
        facts = self.facts
        if facts.loop == "trainer":
            pinned = " and dataloader_pin_memory=True" if facts.gpu else ""
            return facts.loop_site, f"pass dataloader_num_workers={self.count}{pinned} to TrainingArguments."
        pinned = " and pin_memory=True" if facts.gpu else ""
        return facts.loader_site, f"pass num_workers={self.count}{pinned} to the DataLoader."

    def on_import(self, torch: Any) -> None:
        signature = inspect.signature(torch.utils.data.DataLoader.__init__)

        def with_workers(original: Call, *arguments: Any, **named: Any) -> None:
            bound = signature.bind(*arguments, **named)
            if users_site(self.cwd) == self.facts.loader_site:
                bound.arguments.update(num_workers=self.count, pin_memory=bool(self.facts.gpu))
            original(*bound.args, **bound.kwargs)

        around(torch.utils.data.DataLoader, "__init__", with_workers)


class InferenceMode(Switch):
    name, usual_saving = "inference_mode", 0.1
    edits = {"torch": "run {work} under torch.inference_mode()."}

    def lacks(self) -> str | None:
        return "The steps have a backward pass." if self.facts.trains else None

    def adopt(self, torch: Any, model: Model) -> None:
        model.call = torch.inference_mode()(model.call)


class StaticCache(Switch):
    name, compiles, least_share, usual_saving = "static_cache", True, 0.4, 0.7
    edits = {"torch": 'pass cache_implementation="static" to generate.'}

    def lacks(self) -> str | None:
        return None if self.name in self.facts.settings else "The steps are not tokens of transformers' generate."

    def adopt(self, torch: Any, model: Model) -> None:
        plain = model.call
        if model.generates:
            model.call = lambda *arguments, **named: plain(*arguments, **{**named, "cache_implementation": "static"})


# They adopt a model in this order, so that only the model itself is compiled.
_ALL = (Compile, Graphs, StaticCache, ChannelsLast, Bf16, InferenceMode, Tf32, CudnnBenchmark, FusedOptimizer, Workers)
SWITCHES: dict[str, type[Switch]] = {switch.name: switch for switch in _ALL}

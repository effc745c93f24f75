"""The first recording: what a program's step is, which parts hold its time, and what a switch could act on."""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
import threading
import time
from bisect import bisect
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from dataclasses import asdict
from statistics import median
from typing import Any, NamedTuple

from stallwise.trials.standalone.fixes.channel import Channel, rank
from stallwise.trials.standalone.fixes.clock import Mark, gpu_of, mark, seconds_between
from stallwise.trials.standalone.fixes.facts import Facts, Job, Part, StepEnd
from stallwise.trials.standalone.fixes.files import FileGuard
from stallwise.trials.standalone.fixes.hook import Hook, Model
from stallwise.trials.standalone.fixes.inventory import Inventory
from stallwise.trials.standalone.fixes.machine import room_for_runs, usable_cores
from stallwise.trials.standalone.fixes.patching import after_import, users_site
from stallwise.trials.standalone.load import Call

LIBRARIES_FILE = "libraries"  # names those that a program without steps has loaded
WARM_STEPS = 3
# The recording is over once it has so many steps, and has gone on for so long after the warm-up.
ENOUGH = ((400, 0.5), (8, 2.0), (5, 20.0))
MOST_ACCUMULATED = 16  # with more backward passes to an update, each of them is taken as a step
MOST_CHECKED_BACKWARDS = 4
TRAINING_PATIENCE_S = 30.0  # for which a program with an optimiser may evaluate before it is taken for inference
FIRST_CALL_PATIENCE_S = 30.0  # for which a second call of generate is waited for
LEAST_LATER_TOKENS = 16
# After JAX or CuPy is loaded, for a model of PyTorch's to be called: without PyTorch loaded by then, and with it.
OTHER_LIBRARY_S, WITH_TORCH_S = 3.0, 45.0
KEPT_MARKS = 20_000
KEEPS_UP_SHARE = 0.1  # of a step, by which the GPU may be behind the host


class _Change(NamedTuple):
    at: Mark
    part: Part  # that runs from here on
    after_model: bool


class Recording(Hook):
    def __init__(self, job: Job, guard: FileGuard) -> None:
        super().__init__()
        self._job, self._guard, self._inventory = job, guard, Inventory(job.cwd)
        self._device: Any = None
        self._parts: list[Part] = ["other"]
        self._changes: deque[_Change] = deque(maxlen=KEPT_MARKS)
        # By what ends a step, and which model or optimiser: the host's time at each, and the user's line.
        self._ends: defaultdict[tuple[StepEnd, int], list[float]] = defaultdict(list)
        self._sites: dict[tuple[StepEnd, int], str | None] = {}
        self._calls: list[Model] = []  # until the first with gradients
        self._trained: Model | None = None
        self._backwards_before: dict[int, int] = {}  # each optimiser's first update
        self._batches: defaultdict[Any, list[float]] = defaultdict(list)  # when each loader gave one
        self._reported = False

    def install(self) -> None:
        super().install()
        self._inventory.install()
        for name in ("jax", "cupy"):
            after_import(name, lambda _: threading.Thread(target=self._give_up_on_steps, daemon=True).start())
        atexit.register(self._at_exit)

    def _give_up_on_steps(self) -> None:
        time.sleep(OTHER_LIBRARY_S)
        time.sleep(WITH_TORCH_S if "torch" in sys.modules else 0)
        if not self._ends:
            self._report(Facts())

    def _at_exit(self) -> None:
        if self._ends and not self._stopped:
            self._report(self._facts(ended=True))
        self._note_libraries()

    def _note_libraries(self) -> None:
        with open(os.path.join(self._job.folder, LIBRARIES_FILE), "a") as file:
            file.writelines(f"{name}\n" for name in ("torch", "jax", "cupy") if name in sys.modules)

    def _report(self, facts: Facts) -> None:
        self._reported = True
        self._note_libraries()
        if rank() == 0:
            Channel(self._job.address).report(facts=asdict(facts), exiting=facts.ended)

    @contextlib.contextmanager
    def _part(self, part: Part) -> Iterator[None]:
        self._enter(part)
        try:
            yield
        finally:
            self._leave()

    def _enter(self, part: Part) -> None:
        self._parts.append(part)
        self._changes.append(_Change(mark(self.torch, self._device), part, False))

    def _leave(self) -> None:
        left = self._parts.pop()
        self._changes.append(_Change(mark(self.torch, self._device), self._parts[-1], left == "model"))

    def on_batch(self, iterator: Any, fetch: Call) -> Any:
        with self._part("loading"):
            batch = fetch()
        self._batches[self._inventory.loader_of(iterator)].append(time.perf_counter())
        return batch

    def on_call(self, model: Model, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
        self._guard.active = True
        self._device = self._device or gpu_of(model.module.parameters())
        if not self._trained:
            trainable = not model.generates and any(each.requires_grad for each in model.module.parameters())
            if trainable and self.torch.is_grad_enabled():
                self._trained = model
            else:
                self._calls.append(model)
        self._end("call", model.number)
        with self._inventory.watching(model, named), self._part("model"):
            return model.call(*arguments, **named)

    def on_backward(self, loss: Any, run: Call) -> None:
        self._guard.active = True
        self._device = self._device or gpu_of([loss])
        with self._part("model"):
            run()
        self._end("backward")

    def before_update(self, optimizer: Any) -> None:
        self._enter("optimizer")

    def after_update(self, optimizer: Any) -> None:
        self._leave()
        if id(optimizer) not in self._backwards_before:
            self._backwards_before[id(optimizer)] = len(self._ends.get(("backward", 0), ()))
            self._inventory.see_optimizer(optimizer)
        self._end("update", list(self._backwards_before).index(id(optimizer)))

    def on_token(self, scores: Any) -> Any:
        self._changes.append(_Change(mark(self.torch, self._device), "model", True))
        self._end("token")
        return scores

    def _step_end(self) -> tuple[StepEnd, int]:
        if self._backwards_before and next(iter(self._backwards_before.values())) <= MOST_ACCUMULATED:
            return "update", 0
        for key in (("backward", 0), ("token", 0)):
            if key in self._ends:
                return key
        return max(self._ends, key=lambda key: len(self._ends[key]))

    def _end(self, kind: StepEnd, number: int = 0) -> None:
        self._ends[kind, number].append(time.perf_counter())
        if (kind, number) not in self._sites:
            self._sites[kind, number] = users_site(self._job.cwd)
        if self._reported or (kind, number) != self._step_end() or len(ends := self._ends[kind, number]) <= WARM_STEPS:
            return
        if self._inventory.may_train and (
            len(ends) <= MOST_ACCUMULATED
            if kind == "backward"
            else kind != "update" and ends[-1] - ends[0] < TRAINING_PATIENCE_S
        ):
            return
        if kind == "token":
            if not (first := self._first_tokens()) and ends[-1] - ends[0] < FIRST_CALL_PATIENCE_S:
                return
            ends = ends[first:]
        if any(len(ends) >= steps and ends[-1] - ends[WARM_STEPS] >= seconds for steps, seconds in ENOUGH):
            self._report(self._facts(ended=False))

    def _generate_calls(self) -> list[float]:
        return sorted(at for each in self.models.values() if each.generates for at in self._ends["call", each.number])

    def _first_tokens(self) -> int:
        """The first call meets each length for the first time, and cuDNN then plans its attention at every token."""
        calls, tokens = self._generate_calls(), self._ends["token", 0]
        first = bisect(tokens, calls[1]) if len(calls) > 1 else len(tokens)
        return first if len(tokens) - first >= LEAST_LATER_TOKENS else 0

    def _first_call(self) -> int:
        """Other models that run just before the trained one, such as a teacher, belong to its step."""
        seen, first = {self._trained}, len(self._calls)
        while first and self._calls[first - 1] not in seen:
            first -= 1
            seen.add(self._calls[first])
        return first

    def _time_parts(self, facts: Facts, ends: list[float]) -> None:
        """Over the later half of the steps, by when a loader's queue has run down."""
        ends = ends[min(max(len(ends) // 2, 1), len(ends) - 2) :]
        changes = [each for each in self._changes if ends[0] <= each.at.host_s <= ends[-1]]
        facts.step_s = median(later - earlier for earlier, later in zip(ends, ends[1:]))
        seconds: defaultdict[Part, float] = defaultdict(float)
        for change, following in zip(changes, changes[1:]):
            seconds[change.part] += seconds_between(change.at, following.at)
        if not (total := sum(seconds.values())):
            return
        facts.shares = {part: each / total for part, each in seconds.items()}
        facts.step_s = max(facts.step_s, total / (len(ends) - 1))
        if self._device is not None:
            self.torch.cuda.synchronize(self._device)
            idle = mark(self.torch, self._device)
            marks = [each.at for each in changes if each.after_model]
            behind = sorted(idle.host_s - each.host_s - seconds_between(each, idle) for each in marks)
            facts.launch_bound = bool(behind) and behind[3 * len(behind) // 4] < KEEPS_UP_SHARE * facts.step_s
        batches = Counter({key: sum(ends[0] < at <= ends[-1] for at in times) for key, times in self._batches.items()})
        for loader, count in batches.most_common(1):
            if count and loader:
                facts.batches_per_step = count / (len(ends) - 1)
                vars(facts).update(loader._asdict())

    def _facts(self, ended: bool) -> Facts:
        kind, number = key = self._step_end()
        ends = self._ends[key]
        facts = Facts(kind, self._sites[key], len(ends), ended, leading_model=number, cores=usable_cores())
        if facts.trains:
            facts.first_call, facts.optimizers = self._first_call(), len(self._backwards_before)
            needed = max(self._backwards_before.values(), default=1)
            facts.backwards = min(needed, MOST_CHECKED_BACKWARDS if facts.optimizers > 1 else 1)
        if kind == "token":
            facts.tokens_per_call = len(ends) / max(len(self._generate_calls()), 1)
            facts.first_tokens = self._first_tokens()
        if len(ends) > 1:
            self._time_parts(facts, ends[facts.first_tokens :])
        models = [each for each in self.models.values() if each.generates == (kind == "token")]
        self._inventory.describe(facts, self._trained if facts.trains else None, models, self._device)
        if self.torch.distributed.is_available() and self.torch.distributed.is_initialized():
            facts.ranks = int(os.environ.get("LOCAL_WORLD_SIZE") or self.torch.distributed.get_world_size())
        facts.room = room_for_runs(self.torch, self._device)
        return facts

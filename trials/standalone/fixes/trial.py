"""A run with its switches on: a first step that is checked, a warm-up, and then turns of timed steps."""

from __future__ import annotations

import contextlib
import fcntl
import os
import sys
import time
from pathlib import Path
from typing import Any

from stallwise.hosts.standalone.gpu import Gpu
from stallwise.trials.standalone.fixes.channel import Channel, rank
from stallwise.trials.standalone.fixes.clock import Mark, gpu_of, mark, seconds_between
from stallwise.trials.standalone.fixes.facts import Facts, Job
from stallwise.trials.standalone.fixes.files import FileGuard
from stallwise.trials.standalone.fixes.first_step import FirstStep
from stallwise.trials.standalone.fixes.hook import Hook, Model
from stallwise.trials.standalone.fixes.patching import around
from stallwise.trials.standalone.fixes.switches import SWITCHES, CudnnBenchmark
from stallwise.trials.standalone.load import Call
from stallwise.trials.standalone.watch import Watch

BEGAN_FILE = "began"
CHECKED_TOKENS = 4  # the first comes from the prompt, and no cache is read for it
QUIET_STEPS = 2  # after a compile, a CUDA graph is warmed up and then recorded
MOST_EXTRA_WARM_STEPS = 12


def _compiled_graphs() -> int:
    dynamo = sys.modules.get("torch._dynamo.utils")
    return int(dynamo.counters["stats"]["unique_graphs"]) if dynamo else 0


class Trial(Hook):
    def __init__(self, job: Job, facts: Facts, guard: FileGuard) -> None:
        super().__init__()
        self._job, self._facts, self._guard, self._channel = job, facts, guard, Channel(job.address)
        self._switches = [kind(facts, job.cwd) for name, kind in SWITCHES.items() if name in job.switches]
        self._first: FirstStep | None = None  # until the first step is over
        self._adopted: set[Model] = set()
        self._optimizers: list[Any] = []
        self._leading_optimizer: Any = None
        self._device: Any = None
        self._watch: Watch | None = None
        self._lock_file = self._calls = self._backwards = self._leading_calls = self._steps = 0
        self._began: float | None = None
        self._first_s = self._checked_at = 0.0
        self._graphs = self._quiet_steps = self._checked_steps = 0
        self._order: dict[str, Any] | None = None
        self._start = Mark(0.0, None)

    def patch_torch(self, torch: Any) -> None:
        super().patch_torch(torch)
        self._first = FirstStep(torch, self._job, self._facts)
        around(torch.optim.Optimizer, "__init__", self._made_optimizer)
        for switch in self._switches:
            switch.on_import(torch)
            if not self._facts.models:  # nothing may show that the first step has begun
                switch.on_first_step(torch)

    def _made_optimizer(self, original: Call, optimizer: Any, /, *arguments: Any, **named: Any) -> None:
        original(optimizer, *arguments, **named)
        if self._first:
            self._optimizers.append(optimizer)

    def _lock(self, operation: int) -> None:
        with contextlib.suppress(OSError):  # some cluster file systems have no locks
            self._lock_file = self._lock_file or os.open(
                Path(self._job.folder).with_name("lock"), os.O_CREAT | os.O_RDWR
            )
            fcntl.flock(self._lock_file, operation)

    def _begin(self, first: FirstStep) -> None:
        self._guard.active = True
        if self._began is None:
            Path(self._job.folder, BEGAN_FILE).touch()
            first.begin(compiles := any(switch.compiles for switch in self._switches))
            # cuDNN's search times its kernels, and another run on the GPU would mislead it.
            searches = CudnnBenchmark.name in self._job.switches or CudnnBenchmark(self._facts).is_on()
            if self._facts.convolutions and not compiles:
                self._lock(fcntl.LOCK_EX if searches and not self._facts.ranks else fcntl.LOCK_SH)
            self._began = time.perf_counter() - first.own_s
            for switch in self._switches:
                switch.on_first_step(self.torch)

    def on_batch(self, iterator: Any, fetch: Call) -> Any:
        if not (first := self._first):
            return fetch()
        batch = first.batch(iterator, fetch())
        if not self._facts.models:  # no call will tell that the step has begun
            self._begin(first)
        return batch

    def on_call(self, model: Model, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
        self._guard.active = True
        if self._facts.step_end == "call" and model.number == self._facts.leading_model:
            self._leading_calls += 1
            if self._leading_calls > 1:
                self._end_first_step()
                self._step()
        self._calls += 1
        if not (first := self._first) or (self._began is None and self._calls <= self._facts.first_call):
            return model.call(*arguments, **named)
        self._begin(first)
        if model not in self._adopted:
            self._adopted.add(model)
            self._device = self._device or gpu_of(model.module.parameters())
            first.adopt(model)
            for switch in self._switches:
                switch.adopt(self.torch, model)
        return first.call(model, arguments, named)

    def on_backward(self, loss: Any, run: Call) -> None:
        for switch in self._switches:
            switch.before_backward()
        run()
        if (first := self._first) and self._facts.trains:
            self._begin(first)
            self._device = self._device or gpu_of([loss])
            self._backwards += 1
            first.after_backward(loss, self._optimizers)
            if self._backwards >= self._facts.backwards:
                self._end_first_step()
        if self._facts.step_end == "backward":
            self._step()

    def before_update(self, optimizer: Any) -> None:
        if self._first and self._facts.optimizers > 1:
            self._first.before_update(optimizer)

    def after_update(self, optimizer: Any) -> None:
        if first := self._first:
            first.after_update()
            if not self._facts.backwards:
                self._begin(first)
                self._end_first_step()
        self._leading_optimizer = self._leading_optimizer or optimizer
        if self._facts.step_end == "update" and optimizer is self._leading_optimizer:
            self._step()

    def on_token(self, scores: Any) -> Any:
        if self._facts.step_end == "token":
            if self._first:
                scores = self._first.token(scores)
                if self._steps + 1 >= CHECKED_TOKENS:
                    self._end_first_step()
            self._step()
        return scores

    def _end_first_step(self) -> None:
        if not (first := self._first):
            return
        first.end()
        self._first, self._optimizers, self._checked_steps = None, [], self._steps
        self.stop_discovering()
        self._checked_at = time.perf_counter()
        self._first_s = self._checked_at - (self._began or 0) - first.own_s
        if not self._job.warm_steps and rank() == 0:
            self._channel.report()

    def _is_warm(self) -> bool:
        graphs = _compiled_graphs()
        self._graphs, self._quiet_steps = graphs, self._quiet_steps + 1 if graphs == self._graphs else 0
        extra = self._steps - self._checked_steps - self._job.warm_steps
        return extra >= 0 and (self._quiet_steps >= QUIET_STEPS or not graphs or extra >= MOST_EXTRA_WARM_STEPS)

    def _step(self) -> None:
        self._steps += 1
        if order := self._order:
            if self._steps == order["lead_in"]:
                self._start = mark(self.torch, self._device)
            elif self._steps == order["lead_in"] + order["steps"]:
                seconds = seconds_between(self._start, mark(self.torch, self._device))
                self._pause(step_s=seconds / order["steps"], compiled=_compiled_graphs() > self._graphs)
        elif not self._first and rank() == 0 and self._is_warm():
            self._finish_warm_up()

    def _finish_warm_up(self) -> None:
        if self._device is not None:
            self.torch.cuda.synchronize(self._device)
            self.torch.cuda.reset_peak_memory_stats(self._device)
            if not self.torch.version.hip:
                self._watch = Watch(Gpu(self._device.index).facts()["bus"])
        warm_s, steps = time.perf_counter() - self._checked_at, self._steps - self._checked_steps
        if self._lock_file:
            self._lock(fcntl.LOCK_UN)
        self._pause(first_s=self._first_s, warm_s=warm_s, warm_steps=steps)

    def _pause(self, **report: Any) -> None:
        """The GPU is left idle, for the run whose turn comes next."""
        torch, device = self.torch, self._device
        if device is not None:
            torch.cuda.synchronize(device)
            report["peak_bytes"] = torch.cuda.max_memory_allocated(device)
        if self._watch:
            self._watch.sample()
        order = self._channel.report(**report, remarks=sorted(text for each in self._switches for text in each.remarks))
        if "own_processes" in order:
            own = order["own_processes"] * (self._facts.ranks or 1)
            doubt, notes = self._watch.report(own) if self._watch else (None, [])
            self._channel.report(doubt=doubt, notes=notes)
            os._exit(0)
        self._order, self._steps, self._graphs = order, 0, _compiled_graphs()
        self._start = mark(torch, device)

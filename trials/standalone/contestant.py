"""The process that calls one function and times it. The baseline and each candidate get one, all alike."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import math
import os
import sys
import time
from sys import _current_frames
from threading import get_ident
from time import clock_gettime_ns, perf_counter_ns, pthread_getcpuclockid  # bound before any candidate is loaded
from typing import Any

from stallwise.hosts.standalone.gpu import GpuError
from stallwise.trials.standalone import arrays, backward
from stallwise.trials.standalone.arguments import Arguments, is_in_arguments, is_zero, read_inputs
from stallwise.trials.standalone.exchange import Exchange, fits, held_bytes
from stallwise.trials.standalone.leaves import Leaves, describe, is_gradient, leaves_of
from stallwise.trials.standalone.load import Entry
from stallwise.trials.standalone.own_state import OwnState, is_trained
from stallwise.trials.standalone.seeds import generator_states, seed_all
from stallwise.trials.standalone.timer import Timer

# The host queues its launches during the flushes. Where it keeps ahead of the GPU anyway, more hide its hiccups.
FLUSHES, FLUSHES_IF_GPU_BOUND = 2, 8
# For a while after another process has given memory back, a memory-bound call is up to 15% slower.
SETTLING_BYTES_PER_S = 1e11
IDLE_THREAD_NS = 100_000
_STANDARD_LIBRARY = os.path.dirname(os.__file__)


def _other_threads() -> dict[int, str]:
    """The file that each is in."""
    return {ident: frame.f_code.co_filename for ident, frame in _current_frames().items() if ident != get_ident()}


def _thread_times(clocks: list[int]) -> float:
    try:
        return sum(map(clock_gettime_ns, clocks))
    except OSError:  # one has ended
        return float("nan")


def _is_waiting(file: str) -> bool:
    return file.startswith(_STANDARD_LIBRARY) and "-packages" not in file


def _gpus_in_use() -> int:
    torch = sys.modules.get("torch")
    if not (torch and torch.cuda.is_initialized()):
        return 0
    return sum(bool(torch.cuda.memory_reserved(each)) for each in range(torch.cuda.device_count()))


def _halved(array: Any) -> Any:
    if arrays.dtype_of(array) in ("float16", "bfloat16", "float32", "float64"):
        array *= 0.5
    return array


class Contestant:
    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange
        self._timer: Timer | None = None
        self._arguments: Arguments | None = None
        self._result: Any = None
        self._calls = 0
        self._least_host_us = self._least_us = math.inf
        self._draws = False

    def load(self, entry: dict[str, Any]) -> dict[str, Any]:
        self._entry = Entry(**entry)
        self._state = OwnState(self._entry.call)
        gc.freeze()  # collections then pass over the libraries' objects
        torch = sys.modules.get("torch")
        if torch and torch.cuda.is_available():
            torch.cuda.synchronize()  # starts the GPU's context while the other processes start theirs
        return {}

    def _invoke(self) -> None:
        assert self._arguments
        self._result = self._entry.call(*self._arguments.given)
        if "jax" in sys.modules:
            sys.modules["jax"].block_until_ready(self._result)

    def _timed(self, queued: bool) -> tuple[float, float]:
        """The call's time, and the host's part of it."""
        host_ns = 0

        def call() -> None:
            nonlocal host_ns
            start = perf_counter_ns()
            self._invoke()
            host_ns = perf_counter_ns() - start

        collects = gc.isenabled()
        gc.disable()
        try:
            if self._timer:
                flushes = FLUSHES_IF_GPU_BOUND if self._least_host_us < self._least_us else FLUSHES
                time_us = self._timer.time_us(call, queued, flushes)
                self._least_host_us, self._least_us = (
                    min(self._least_host_us, host_ns / 1e3),
                    min(self._least_us, time_us),
                )
                return time_us, host_ns / 1e3
            call()
            return host_ns / 1e3, host_ns / 1e3
        finally:
            if collects:
                gc.enable()

    def _save_state(self, restored: list[str]) -> None:
        """A function that keeps its state under other names than the baseline has all of it put back."""
        variables = self._state.variables
        has_all = variables.keys() >= set(restored)
        names = [name for name in variables if name in restored or is_trained(variables[name].get()) or not has_all]
        self._state.save(names)
        self._state.keep_saved(names)
        self._state.adopt(restored)

    def _can_call_again(self) -> bool:
        """On the last call's arguments."""
        is_written = any(map(is_in_arguments, self._task["results"]))
        return bool(self._arguments and not is_written and not any(map(arrays.is_donated, self._arguments.values)))

    def _warm_allocator(self) -> None:
        """Memory that was given back is slow to get again. Other values leave the function no result to keep."""
        values = read_inputs(self._exchange.inputs, self._task["inputs"], _halved)
        self._arguments = Arguments(self._entry, self._task, values)
        with contextlib.suppress(Exception):
            self._timed(self._queued)
        self._arguments = self._result = None
        time.sleep(held_bytes(self._task) / SETTLING_BYTES_PER_S)

    def prepare(self, task: dict[str, Any], rehearsals: int, queued: bool, is_lean: bool) -> dict[str, Any]:
        try:
            self._exchange.inputs.attach(task["places"][0])
            self._exchange.results.attach(task["places"][1])
        except GpuError:
            if self._calls or not any(place["handle"] for place in task["places"]):
                raise
            return {"cannot_share": True}
        self._task, self._queued, self._result = task, queued, None
        self._timer = self._timer or (Timer(self._exchange.gpu) if self._exchange.gpu else None)
        if task["restored"] and not self._state.is_saved:
            self._save_state(task["restored"])
        if is_lean and self._timer:
            self._warm_allocator()
        values = read_inputs(self._exchange.inputs, task["inputs"])
        for _ in range(rehearsals if self._can_call_again() else 0):  # the host's caches are cold after others ran
            self._timed(queued)
            self._result = None
        # Half the calls get the last arrays with new values, against a result that is kept by address. The others get
        # new addresses, against a stale graph. Two of each in a row, because the order of turns alternates.
        refills = self._calls % 4 in (1, 2) and not any("shares" in slot for slot in task["inputs"])
        if refills and self._arguments and len(self._arguments.values) == len(values):
            values = list(map(arrays.refilled, self._arguments.values, values))
        self._arguments = Arguments(self._entry, task, values)
        self._state.restore()
        self._generators = [*self._state.generators, *self._arguments.generators]
        seed_all(task["seed"], self._generators)
        self._generator_states = None if self._calls else generator_states(self._generators)
        self._exchange.wait()
        return {}

    def _hand_over(self, found: Leaves) -> dict[str, arrays.Spec]:
        specs = {}
        for path, slot in self._task["results"].items():
            if path in found:
                is_cleared = is_gradient(path) and "library" not in slot and is_zero(found[path])
                specs[path] = describe(None if is_cleared else found[path])
                if fits(specs[path], slot):
                    self._exchange.results.write(slot, found[path])
        return specs

    def run(self) -> dict[str, Any]:
        assert self._arguments
        before = _other_threads()
        time_us, host_us = self._timed(self._queued)
        returned, threads = perf_counter_ns(), _other_threads()
        clocks = [pthread_getcpuclockid(ident) for ident in threads if ident in _current_frames()]
        spent = _thread_times(clocks)
        results = self._hand_over(outputs := leaves_of(self._result, "output"))
        after = self._arguments.leaves()
        results.update(self._hand_over({**after, **self._state.leaves(self._task["own_results"])}))
        if not _thread_times(clocks) - spent < IDLE_THREAD_NS:  # a thread worked on, perhaps at the output
            time_us += (perf_counter_ns() - returned) / 1e3
        started = [file for ident, file in threads.items() if ident not in before and not _is_waiting(file)]
        if self._generator_states:
            self._draws = self._generator_states != generator_states(self._generators)
        if any(path.startswith(backward.PREFIX) for path in self._task["results"]):
            results.update(self._hand_over(backward.gradients_of(outputs, after)))
        self._calls += 1
        changed = self._arguments.changed(after, self._exchange.inputs)
        handed = {
            "results": results,
            "changed": [
                path for path in changed if path in self._task["results"] or not self._arguments.is_switch(path)
            ],
            "draws": self._draws,
            "lacks": [name for name in self._task["own_results"] if name not in self._state.variables],
        }
        return {
            "time_us": time_us,
            "host_us": host_us,
            "handed": handed,
            "gpus": _gpus_in_use(),
            "left_thread": bool(started) and self._calls > 1,  # the first call may start a pool
        }

    def release(self) -> dict[str, Any]:
        self._arguments = self._result = None
        arrays.give_back_memory()
        return {}

    def record_kernels(self, library: str, env: dict[str, str]) -> None:
        """One more call under the timeline collector, which slows later launches and writes as the process ends."""
        self._arguments = self._result = None
        self._arguments = Arguments(self._entry, self._task, read_inputs(self._exchange.inputs, self._task["inputs"]))
        self._state.restore()
        self._exchange.wait()
        os.environ.update(env)
        ctypes.CDLL(library).InitializeInjection()
        self._invoke()
        self._exchange.wait()
        ctypes.CDLL(None).quick_exit(0)

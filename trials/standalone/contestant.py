"""The process that calls one function and times it. The baseline and each candidate get one, all alike."""

from __future__ import annotations

import contextlib
import gc
import os
import sys
from sys import _current_frames
from threading import get_ident
from time import clock_gettime_ns, perf_counter_ns, pthread_getcpuclockid  # bound before any candidate is loaded
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from stallwise.trials.standalone import arrays
    from stallwise.trials.standalone.gpu import GpuError
    from stallwise.trials.standalone.kernels import kernels_of
    from stallwise.trials.standalone.load import load_entry, seed_all
else:
    import arrays
    from gpu import GpuError
    from kernels import kernels_of
    from load import load_entry, seed_all

KEPT_BYTES = 2 << 30  # smaller inputs outlive the next ones' allocation, so that addresses change
# The host queues its launches during the flushes. Where it keeps ahead of the GPU anyway, more hide its hiccups.
FLUSHES, FLUSHES_IF_GPU_BOUND = 2, 8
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


def _fits(spec: arrays.Spec, slot: arrays.Slot) -> bool:
    return "library" in slot and all(spec.get(key) == slot[key] for key in ("type", "dtype", "shape", "gpu"))


class Contestant:
    def __init__(self, exchange: arrays.Exchange) -> None:
        self._exchange = exchange
        self._arguments: Any = None
        self._values: list[Any] = []
        self._result: Any = None
        self._calls = 0
        self._gpu_bound_votes = 0

    def load(self, entry: dict[str, Any]) -> dict[str, Any]:
        self._call, _ = load_entry(**entry)
        torch = sys.modules.get("torch")
        if torch and torch.cuda.is_available():
            torch.cuda.synchronize()  # starts the GPU's context while the other processes start theirs
        return {}

    def _invoke(self) -> None:
        self._result = self._call(*self._arguments)
        if "jax" in sys.modules:
            for _, value in arrays.leaves(self._result):
                if arrays.library_of(value) == "jax":
                    value.block_until_ready()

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
            if self._exchange.gpu:
                flushes = FLUSHES_IF_GPU_BOUND if self._gpu_bound_votes > 0 else FLUSHES
                time_us = self._exchange.gpu.time_us(call, queued, flushes)
                self._gpu_bound_votes += 1 if host_ns / 1e3 < time_us else -1
                return time_us, host_ns / 1e3
            call()
            return host_ns / 1e3, host_ns / 1e3
        finally:
            if collects:
                gc.enable()

    def _are_donated(self) -> bool:
        return any(arrays.library_of(value) == "jax" and value.is_deleted() for value in self._values)

    def prepare(self, task: dict[str, Any], seed: int, rehearsals: int, queued: bool) -> dict[str, Any]:
        try:
            self._exchange.attach(task["place"])
        except GpuError:
            if self._calls or not task["place"]["handle"]:
                raise
            return {"cannot_share": True}
        self._task, self._queued, self._result = task, queued, None
        if sum(map(arrays.size_of, task["inputs"])) > KEPT_BYTES or self._are_donated():
            self._arguments, self._values = None, []
        values = [self._exchange.read(slot) for slot in task["inputs"]]
        if self._arguments is not None and not any(slot["written"] for slot in task["inputs"]):
            for _ in range(rehearsals):  # on the last inputs: the host's caches are cold after other processes ran
                self._timed(queued)
                self._result = None
        # Half the calls get the last arrays with new values, against a result that is kept by address. The others get
        # new addresses, against a stale graph. Two of each in a row, because the order of turns alternates.
        if self._calls % 4 in (1, 2) and len(self._values) == len(values):
            values = list(map(arrays.refilled, self._values, values))
            if self._exchange.gpu:
                self._exchange.gpu.wait()
        self._arguments, self._values = arrays.unpack(task["packed"], values), values
        seed_all(seed)
        return {}

    def _hand_over(self, slots: list[arrays.Slot], values: list[Any]) -> list[arrays.Spec]:
        specs = [arrays.describe(value) for value in values]
        for index, slot in enumerate(slots[: len(specs)]):
            if _fits(specs[index], slot):
                self._exchange.write(slot, values[index])
        return specs

    def run(self) -> dict[str, Any]:
        before = _other_threads()
        time_us, host_us = self._timed(self._queued)
        returned, threads = perf_counter_ns(), _other_threads()
        clocks = [pthread_getcpuclockid(ident) for ident in threads if ident in _current_frames()]
        spent = _thread_times(clocks)
        found = arrays.leaves(self._result)
        outputs = self._hand_over(self._task["outputs"], [value for _, value in found])
        donated = self._are_donated()
        inputs = self._task["inputs"] if donated else self._hand_over(self._task["inputs"], self._values)
        if not _thread_times(clocks) - spent < IDLE_THREAD_NS:  # a thread worked on, perhaps at the output
            time_us += (perf_counter_ns() - returned) / 1e3
        started = [file for ident, file in threads.items() if ident not in before and not _is_waiting(file)]
        self._calls += 1
        return {
            "time_us": time_us,
            "host_us": host_us,
            "outputs": [{**outputs[index], "path": path} for index, (path, _) in enumerate(found)],
            "inputs": inputs,
            "left_thread": bool(started) and self._calls > 1,  # the first call may start a pool
        }

    def kernels(self) -> dict[str, Any]:
        """Asked last, because tracing slows later launches."""
        gpu = self._exchange.gpu
        self._result = None
        if gpu and gpu.is_cuda and not self._are_donated():
            with contextlib.suppress(OSError):  # CUPTI is not installed, or is in use
                return kernels_of(self._invoke, gpu.wait)
        return {}

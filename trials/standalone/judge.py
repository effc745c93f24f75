"""Checks and times functions. Arguments: a JSON file with the job, and the file to write the result to.

This process loads no user's code and never starts the GPU. It forks a referee, which has the baseline's answers, and
a contestant for the baseline and for each candidate. In a round, every contestant gets the same new inputs in turn.
"""

from __future__ import annotations

import contextlib
import glob
import hashlib
import json
import os
import random
import sys
import time
from statistics import median
from typing import Any, Optional

from stallwise.trials.standalone.arrays import size_of
from stallwise.trials.standalone.contestant import Contestant
from stallwise.trials.standalone.evidence import Evidence
from stallwise.trials.standalone.exchange import Exchange, held_bytes
from stallwise.trials.standalone.fitness import UNREPEATABLE
from stallwise.trials.standalone.load import step_aside
from stallwise.trials.standalone.referee import Referee
from stallwise.trials.standalone.watch import Watch
from stallwise.trials.standalone.workers import Failure, Worker

Times = dict[Optional[int], float]  # of one round, by candidate

WARM_UP_ROUNDS, LEAST_ROUNDS, MOST_ROUNDS = 2, 16, 150
LEAST_S = 0.3
PATIENCE_S, GPU_PATIENCE_S, LEAN_PATIENCE_S = 0.35, 1.0, 5.0  # for each process, while an interval is wide
MOST_ALIVE = 6
MOST_HEATS = 3
BRIEF_US, LONG_US = 3_000, 30_000
CLEAR_GAIN = 4
BURST_S = 0.15
SPARE_TURNS = 3
FOOTPRINT = 3  # a contestant's memory, over the bytes of its inputs and outputs
CONTEXT_BYTES = 1 << 30
HOST_BOUND = 0.8  # of a call's time on the GPU
TIMER_RESOLUTION_US = 0.001


def _name(key: int | None) -> str:
    return "baseline" if key is None else f"candidate-{key}"


class BaselineFailure(Exception):
    pass


class StartOver(Exception):
    """With the referee's option of this name turned off."""


class Judge:
    def __init__(self, job: dict[str, Any], folder: str) -> None:
        self._job, self._folder = job, folder
        self._random = random.SystemRandom()
        self._exchange = Exchange()
        self._entries: dict[int | None, Any] = {None: job["baseline"]}  # and the candidates, by position
        self._entries.update(enumerate(job["candidates"]))
        self._evidence = {key: Evidence(len(job["candidates"])) for key in self._entries}
        self._alive: dict[int | None, Worker] = {}
        self._draws = 0
        self._is_lean = False  # only the process whose turn it is holds memory
        self._gpu: dict[str, Any] | None = None
        self._watch: Watch | None = None
        self._notes: dict[str, None] = {}

    def _progress(self, message: str) -> None:
        with open(os.path.join(self._folder, "judge.progress"), "a") as file:
            print(message, file=file)

    def _builds(self, entry: dict[str, Any]) -> str:
        """Extensions of one name would share a build folder, and one candidate would load another's code."""
        root = os.environ.get("TORCH_EXTENSIONS_DIR") or os.path.expanduser("~/.cache/torch_extensions")
        key = os.fsencode(f"{sys.prefix} {os.path.abspath(entry['file'])}")
        return os.path.join(root, f"stallwise-{hashlib.sha256(key).hexdigest()[:16]}")

    def _start(self, role: type, name: str, entry: dict[str, Any], **arguments: Any) -> Worker:
        log, env = os.path.join(self._folder, f"{name}.log"), {"TORCH_EXTENSIONS_DIR": self._builds(entry)}
        worker = Worker(lambda: role(self._exchange), log, env, self._job["timeout_s"])
        worker.send("load", entry=entry, **arguments)
        return worker

    def _enter(self, keys: list[int | None]) -> None:
        for key in keys:
            self._alive[key] = self._start(Contestant, _name(key), self._entries[key])

    def _dismiss(self, keys: list[int | None]) -> None:
        for key in keys:
            self._alive[key].kill()
        for key in keys:
            self._alive.pop(key).close()

    def _fail(self, key: int | None, failure: str, reason: str) -> None:
        if key is None:
            raise BaselineFailure(reason if failure == "failed" else UNREPEATABLE + reason)
        self._evidence[key].fail(failure, reason)
        self._dismiss([key])

    def _makes_room(self, failure: Failure) -> bool:
        """The other processes may have held the memory that one of them lacked."""
        if self._is_lean or not failure.is_out_of_memory:
            return False
        self._is_lean = True
        for worker in (self._referee, *self._alive.values()):
            with contextlib.suppress(Failure):  # its next turn tells
                if worker.is_idle:
                    worker.call("release")
        return True

    def _ask_referee(self, method: str | None, **arguments: Any) -> dict[str, Any]:
        self._referee.spent_s = 0.0
        try:
            return self._referee.call(method, **arguments) if method else self._referee.receive()
        except Failure as failure:
            if method and self._makes_room(failure):
                return self._ask_referee(method, **arguments)
            if method == "check" and self._job["options"]["widens"]:  # a kernel may not survive wider inputs
                raise StartOver("widens") from None
            raise BaselineFailure(str(failure)) from None

    def _draw(self) -> None:
        seed, call_seed = self._random.getrandbits(30), self._random.getrandbits(30)
        drawn = self._ask_referee("draw", seed=seed, call_seed=call_seed, number=self._draws)
        self._draws += 1
        self._task, self._gpu = drawn["task"], self._gpu or drawn["gpu"]
        self._is_lean |= drawn["is_lean"]
        inputs, results = self._task["inputs"], self._task["results"]
        outputs = [slot for path, slot in results.items() if path.startswith("output")]
        self._moved_bytes = [sum(map(size_of, side)) for side in (inputs, outputs)]
        on_host = any(size_of(slot) > 8 and slot["gpu"] is None for slot in [*inputs, *results.values()])
        if self._gpu and any(slot.get("library") == "jax" for slot in outputs):
            self._notes["JAX's times include the host's wait for the result, which weighs on brief calls."] = None
        self._queued = bool(self._gpu and self._gpu["joins_streams"] and not on_host)

    def _call(self, worker: Worker, rehearsals: int) -> tuple[dict[str, Any], float]:
        """What it reports, and the seconds that the judge saw it take."""
        setup = {"task": self._task, "rehearsals": rehearsals, "queued": self._queued, "is_lean": self._is_lean}
        try:
            if worker.call("prepare", **setup).get("cannot_share"):
                raise StartOver("shares_gpu")
            ran, seen_s = worker.call("run"), worker.last_s
            if self._is_lean:
                worker.call("release")
            return ran, seen_s
        except Failure as failure:
            if not self._makes_room(failure):
                raise
        return self._call(worker, rehearsals)

    def _turn(self, key: int | None, number: int, rehearsals: int) -> float | None:
        """One checked call. Returns its time, or None if the candidate is out."""
        worker, evidence = self._alive[key], self._evidence[key]
        spent_s = worker.spent_s
        try:
            ran, seen_s = self._call(worker, rehearsals)
        except Failure as failure:
            self._fail(key, "failed", str(failure))
            return None
        evidence.calls_s.append(seen_s)
        evidence.turn_s = worker.spent_s - spent_s
        worker.pauses = self._referee.pauses = not self._gpu
        checked = self._ask_referee("check", handed=ran["handed"], proved=list(evidence.proved), random=evidence.random)
        evidence.note_check(checked, self._task["results"])
        if reason := checked["reason"]:
            later = f"Right at first, but wrong on the new inputs of round {number + 1}: "
            later = later if number and not evidence.random else ""
            thread = " It returned while a thread of its own still ran." if ran["left_thread"] else ""
            self._fail(key, "wrong", f"{later}{reason}.{thread}")
            return None
        if ran["left_thread"] and key is not None:
            self._fail(key, "wrong", "It returned while a thread that it had started still ran. Join the thread first.")
            return None
        if ran["gpus"] > 1:
            for each in self._evidence.values() if key is None else [evidence]:
                each.trial["doubt"] = "The call uses several GPUs, and only one was timed. Benchmark it as a command."
        time_us = max(float(ran["time_us"]), TIMER_RESOLUTION_US)
        if number >= WARM_UP_ROUNDS:
            evidence.unexplained_us.append(seen_s * 1e6 - time_us)
            evidence.host_shares.append(ran["host_us"] / time_us)
        return time_us

    def _rehearsals(self, key: int | None, times: Times, count: int) -> int:
        """Brief calls suffer from the host's cold caches. Functions of similar speed are treated alike."""
        own_us, baseline_us = times[key], times[None]
        alike = baseline_us < (LONG_US if self._gpu else BRIEF_US) or CLEAR_GAIN * own_us < baseline_us
        return count if alike and own_us < LONG_US else 0

    def _round(self, number: int, rehearsals: dict[int | None, int]) -> Times:
        if number or len(self._evidence[None].heats) > 1:  # the very first was drawn to size the heats
            self._draw()
        times = {key: self._turn(key, number, count) for key, count in rehearsals.items()}
        return {key: time_us for key, time_us in times.items() if time_us}

    def _has_time(self, key: int | None) -> bool:
        return float(self._job["timeout_s"]) - self._alive[key].spent_s > SPARE_TURNS * self._evidence[key].turn_s

    def _is_enough(self, racing: list[int | None], rounds: int, elapsed_s: float) -> bool:
        if rounds < LEAST_ROUNDS or elapsed_s < LEAST_S:
            return False
        patience_s = (LEAN_PATIENCE_S if self._is_lean else GPU_PATIENCE_S if self._gpu else PATIENCE_S) * len(racing)
        return elapsed_s > patience_s or all(self._evidence[key].is_settled() for key in racing if key is not None)

    def _race(self) -> None:
        racing = self._random.sample(list(self._alive), len(self._alive))
        for number in range(WARM_UP_ROUNDS):
            times = self._round(number, {key: 0 for key in racing if key in self._alive})
        started = time.monotonic()
        for rounds in range(1, MOST_ROUNDS + 1):
            # One that is merely slow keeps the rounds that it had time for.
            racing = [key for key in reversed(racing) if key in times and self._has_time(key)]
            if None not in racing or len(racing) < 2:
                return
            number += 1
            count = self._random.choice((1, 2))  # so that no pattern keeps the wrong calls unchecked
            times = self._round(number, {key: self._rehearsals(key, times, count) for key in racing})
            for key, time_us in times.items():
                self._evidence[key].add(time_us, times[None])
            if self._watch:
                self._watch.sample()
            if self._is_enough(list(times), rounds, time.monotonic() - started):
                break
        if len(times) > 1:  # many calls in a row, and a checked one, for state that drifts slowly
            del times[None]
            bursts = {key: int(BURST_S / self._evidence[key].call_s) for key in times}
            self._round(number + 1, {key: count for key, count in bursts.items() if self._has_time(key)})

    def _record_kernels(self) -> None:
        """That ends the processes. Large ones take turns."""
        if not (collector := self._job["collector"]):
            return
        folders = {key: os.path.join(self._folder, f"kernels-{_name(key)}") for key in self._alive}
        keys = [key for key, folder in folders.items() if not os.path.exists(folder)]
        for batch in [[key] for key in keys] if self._is_lean else [keys]:
            for key in batch:
                os.mkdir(folders[key])
                env = {**collector["env"], collector["folder_variable"]: folders[key]}
                self._alive[key].send("record_kernels", library=collector["library"], env=env)
            for key in batch:
                with contextlib.suppress(Failure):
                    self._alive[key].receive()

    def _heat(self, keys: list[int | None]) -> None:
        """Fresh processes for the baseline and these candidates."""
        self._enter([key for key in (None, *keys) if key not in self._alive])
        for key in list(self._alive):
            self._evidence[key].heats.append([])
            try:
                self._alive[key].receive()
            except Failure as failure:
                self._fail(key, "failed", str(failure))
        self._race()
        if self._watch and len(self._alive) > 1:
            doubt, notes = self._watch.report(len(self._alive) + 1)
            self._notes.update(dict.fromkeys(notes))
            for key in self._alive if doubt else ():
                self._evidence[key].trial["doubt"] = doubt
            self._record_kernels()
        self._dismiss(list(self._alive))

    def _room(self) -> int:
        """How many candidates fit in memory beside the baseline."""
        needed = (CONTEXT_BYTES if self._gpu else 1) + (0 if self._is_lean else FOOTPRINT * held_bytes(self._task))
        free = self._gpu["free_bytes"] if self._gpu else os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
        free -= FOOTPRINT * held_bytes(self._task) if self._is_lean else 0
        return int(max(1, min(MOST_ALIVE, free // needed - 1)))

    def _needs_another_heat(self, evidence: Evidence) -> bool:
        if evidence.is_out or len(evidence.heats) >= MOST_HEATS or not evidence.may_be_bias():
            return False
        shares = (median(each.host_shares) for each in (evidence, self._evidence[None]))
        return not self._gpu or ("doubt" not in evidence.trial and max(shares) > HOST_BOUND)

    def run(self) -> dict[str, Any]:
        job = self._job
        for entry in self._entries.values():
            for lock in glob.glob(os.path.join(glob.escape(self._builds(entry)), "*", "lock")):
                os.remove(lock)  # of a build that was stopped; PyTorch would wait for it for ever
        waiting: list[int | None] = list(range(len(job["candidates"])))
        self._referee = self._start(Referee, "referee", job["baseline"], options=job["options"])
        try:
            self._progress("Running the baseline")
            self._enter([None, *waiting[:1]])
            self._ask_referee(None)
            self._draw()
            self._watch = Watch(self._gpu["bus"]) if self._gpu else None
            while waiting:
                keys, waiting = waiting[: self._room()], waiting[self._room() :]
                numbers = ", ".join(str((key or 0) + 1) for key in keys)
                self._progress(f"Checking and timing candidates: {numbers} of {len(job['candidates'])}")
                self._heat(keys)
                waiting += [key for key in keys if self._needs_another_heat(self._evidence[key])]
            findings = self._ask_referee("findings")
        finally:
            self._referee.kill()
            self._dismiss(list(self._alive))
            self._referee.close()
        baseline = self._evidence.pop(None)
        for evidence in self._evidence.values():
            evidence.conclude_check(findings["unchecked"])
            if not evidence.is_out and "doubt" not in evidence.trial:
                evidence.trial["doubt"] = evidence.doubt(baseline, self._moved_bytes, self._gpu)
        return {
            "gpu": self._gpu and self._gpu["name"],
            "queued": self._queued,
            "baseline": baseline.trial,
            "candidates": [evidence.trial for evidence in self._evidence.values()],
            "notes": [*findings["notes"], *self._notes],
        }


def main(job_file: str, result_file: str) -> None:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # or the first JAX process takes most of the GPU
    step_aside()
    with open(job_file) as file:
        job = json.load(file)
    result = None
    while not result:
        try:
            result = Judge(job, os.path.dirname(result_file)).run()
        except StartOver as option:
            job["options"][str(option)] = False
        except BaselineFailure as failure:
            result = {"error": str(failure)}
    with open(result_file, "w") as file:
        json.dump(result, file)


if __name__ == "__main__":
    main(*sys.argv[1:])

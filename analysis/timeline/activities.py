"""What the host is doing, as its frames, operators and ranges tell: training, loading, setting up, being blocked."""

import re
from enum import IntFlag, auto
from functools import cached_property, lru_cache

import numpy as np
import pandas as pd

from stallwise.analysis.intervals import Busy, Ints, Mask
from stallwise.analysis.timeline.turns import Turns
from stallwise.analysis.timeline.work import Work, busy_of, by_identity, chosen, looked_up, objects_at, of_process
from stallwise.schemas.timeline import NO_ROW, StackFrame, Timeline

MOST = 0.5
NEARLY_ALL = 0.9
LEAST_COMPILING_NS = 100_000  # shorter spans are many, and tell nothing that the longer ones do not
BLOCKING_DEPTH = 2  # frames, from the innermost: a built-in function and the one that called it


class Activity(IntFlag):
    BACKWARD = auto()
    OPTIMIZER = auto()
    CLOSURE = auto()  # the forward and backward pass, which Lightning and L-BFGS run inside the optimiser's call
    TRAINING = auto()  # with no sign of which part
    MODULE = auto()  # inside a model's pass
    GENERATING = auto()
    SETTING_UP = auto()
    COMPILING = auto()
    SAVING = auto()
    LOADER = auto()
    PEER = auto()  # talking to another rank
    OWN_TASK = auto()  # blocked, if at all, by something that the program itself asked for
    BLOCKED = auto()  # until something comes from outside
    ASLEEP = auto()  # or blocked by nobody knows what
    SHELL = auto()  # an interactive one, such as a notebook's
    CELL = auto()  # which runs the user's code
    PROMPT = auto()
    IN_ENGINE = auto()  # nothing but waiting for the backward pass, which in a job includes waiting for peers


# Frames are matched as "file function"; operators and ranges by their name.
_ANYWHERE = {
    Activity.BACKWARD: r" (backward|_engine_run_backward|run_backward)$|^autograd::engine::",
    Activity.OPTIMIZER: r"(torch|apex|deepspeed|bitsandbytes)/.*optim.* (step|wrapper|_use_grad)$|^Optimizer\.step#"
    r"|^aten::_fused_(adam|sgd|adagrad)",
    Activity.CLOSURE: r" (\w*closure|training_step)$",
    Activity.TRAINING: r"(^|/)optax/| (value_and_grad\w*|train_step|training_step|train_epoch)$",
    Activity.MODULE: r" _call_impl$|nn\.Module: ",
    Activity.GENERATING: r"generation/| (generate|_?decode\w*|prefill\w*)$|(^|/)(vllm|sglang)/",
    Activity.SETTING_UP: r"nn/init\.py |autotun| (_apply|from_pretrained|load_state_dict|do_bench|compile_fx\w*"
    r"|backend_compile\w*|_find_and_load)$",
    Activity.COMPILING: r"convert_frame|compile_fx|backend_compile|compiler\.py|trace_to_jaxpr|lower_jaxpr|nvrtc"
    r"|dynamo_timed",
    Activity.SHELL: r"(^|/)(ipykernel|IPython)/",
    Activity.CELL: r" (run_cell\w*|run_code)$",
    Activity.SAVING: r"serialization\.py \w*save$| (save_pretrained|_?save_checkpoint|save_file)$|(^|/)orbax/",
    Activity.LOADER: r"utils/data/|DataLoader",
    Activity.PEER: r"distributed_c10d\.py |(^|/)mpi4py/|^gloo:|^(MPI:)?MPI_",
    Activity.OWN_TASK: r"futures/_base\.py |multiprocessing/pool\.py |subprocess\.py |http/client\.py |(^|/)urllib3?/"
    r"|threading\.py join$|parallel_apply\.py | block_until_ready$",
}
_INNERMOST = {
    Activity.BLOCKED: r"(^|/)(threading|queue|queues|selectors|socket|ssl|connection|synchronize|poll)\.py "
    r"(wait\w*|get|acquire|select|_?poll|accept|_?recv\w*|read\w*)$|(^|/)asyncio/\w+\.py (_run_once|run)$"
    r"|^ (input|accept4?|recv\w*|epoll_p?wait\w*|p?select)$",
    Activity.ASLEEP: r"^ (\w*sleep|p?poll|read\w*|acquire|get|futex|sem_\w*wait|pthread_cond_\w*wait)$",
    Activity.PROMPT: r"^ input$",
    Activity.IN_ENGINE: r" (_engine_)?run_backward$",
}
_PATTERNS = {
    innermost: [(activity, re.compile(pattern)) for activity, pattern in patterns.items()]
    for innermost, patterns in ((False, _ANYWHERE), (True, _INNERMOST))
}
_KERNELS = {
    Activity.BACKWARD: re.compile(r"[\W_]bwd|wgrad|backward_(kernel|cuda)|Backward"),
    Activity.SETTING_UP: re.compile(r"[Rr]edzone|RepeatBufferKernel|xla_\w+_comparison|buffer_comparator"),
    Activity.OPTIMIZER: re.compile(r"Fused(Adam|Sgd|Adagrad)|(Adam|SGD|LAMB\w*)Functor|(^|[\W_])(adamw?|sgd)($|[\W_])"),
}


@lru_cache(maxsize=1 << 16)
def _in_text(text: str, innermost: bool = False) -> int:
    return sum(activity for activity, pattern in _PATTERNS[innermost] if pattern.search(text))


@lru_cache(maxsize=1 << 16)
def _in_frame(frame: StackFrame, innermost: bool = False) -> int:
    return _in_text(f"{frame.file or ''} {frame.function}", innermost)


def _in_stack(stack: tuple[StackFrame, ...]) -> int:
    found = 0
    for each in set(map(_in_frame, stack)) | {_in_frame(frame, True) for frame in stack[:BLOCKING_DEPTH]}:
        found |= each
    return found


def of_stacks(timeline: Timeline, stacks: Ints) -> Ints:
    """The activities of each stack, as bits."""
    codes, distinct = pd.factorize(stacks)
    found = [0 if stack == NO_ROW else _in_stack(timeline.stacks[stack]) for stack in distinct.tolist()]
    return np.array(found, np.int64)[codes]


def part_of_training(timeline: Timeline, stacks: Ints) -> Ints:
    """For each stack, which of these its innermost frame with any of them shows; or 0. Each can call the others."""
    among = Activity.OPTIMIZER | Activity.CLOSURE | Activity.MODULE | Activity.BACKWARD
    codes, distinct = pd.factorize(stacks)
    frames = (() if stack == NO_ROW else timeline.stacks[stack] for stack in distinct.tolist())
    found = [next(filter(None, (_in_frame(frame) & among.value for frame in each)), 0) for each in frames]
    return np.array(found, np.int64)[codes]


class Activities:
    """Of one process."""

    def __init__(self, work: Work) -> None:
        self.work = work

    @cached_property
    def _labelled(self) -> pd.DataFrame:
        """The operators and ranges whose names tell an activity."""
        found = []
        for table in (self.work.timeline.operators, self.work.timeline.ranges):
            own = np.flatnonzero(table["process"].to_numpy() == self.work.process)
            codes, names = pd.factorize(table["name"].to_numpy()[own])
            bits = np.array([*map(_in_text, names), 0], np.int64)[codes]
            found.append(table[["start_ns", "end_ns"]].take(own[bits > 0]).assign(bits=bits[bits > 0]))
        return pd.concat(found)

    def during(self, activity: Activity) -> Busy:
        """When an operator or a range shows it."""
        return busy_of(self._labelled[self._labelled["bits"].to_numpy() & activity > 0])

    @cached_property
    def _stacks(self) -> Ints:
        return looked_up(self.work.timeline.calls["stack"].to_numpy(), self.work.call)

    @cached_property
    def _launched_in(self) -> Ints:
        return of_stacks(self.work.timeline, self._stacks)

    def seen(self, activity: Activity) -> Mask:
        """The submissions whose own host records show it."""
        return np.asarray((self._launched_in & activity > 0) | self.during(activity).holds(self.work.launch_ns))

    def _wherever(self, seen: Mask, activity: Activity) -> Mask:
        """Where the host was not recorded: the work that is launched for nothing else, or whose name tells."""
        work = self.work
        if not seen.any():
            return work.named(_KERNELS[activity])
        if work.timeline.detailed is None:
            return seen
        codes = pd.factorize(work.identity)[0]
        only_for_it = np.bincount(codes, seen) > np.bincount(codes, self._stacks != NO_ROW) * NEARLY_ALL
        return np.asarray(np.where(self._stacks != NO_ROW, seen, only_for_it[codes]))

    @cached_property
    def backward(self) -> Mask:
        return self._wherever(self.seen(Activity.BACKWARD), Activity.BACKWARD)

    @cached_property
    def holds_backward(self) -> Mask:
        """Backward work, and the replays of a graph that has some."""
        work, timeline = self.work, self.work.timeline
        stacks = looked_up(timeline.calls["stack"].to_numpy(), timeline.gpu_ops["origin"].to_numpy()[work.rows])
        ops = (of_stacks(timeline, stacks) & Activity.BACKWARD > 0) | work.ops_named(_KERNELS[Activity.BACKWARD].search)
        is_replay = np.diff(work.offsets) > 1
        return np.asarray(self.backward | (is_replay & np.logical_or.reduceat(ops, work.offsets[:-1])))

    @cached_property
    def optimizer(self) -> Mask:
        seen = self.seen(Activity.OPTIMIZER) & ~self.seen(Activity.CLOSURE)
        return np.asarray(self._wherever(seen, Activity.OPTIMIZER) & ~self.backward & self.work.computes)

    @cached_property
    def setting_up(self) -> Mask:
        """A compiler tries kernels on threads of its own, while the program's thread waits in it."""
        timeline = self.work.timeline
        if not timeline.exact_lines:
            return self.seen(Activity.SETTING_UP)
        spans = of_process(timeline.host_spans, self.work.process)
        spans = chosen(spans, of_stacks(timeline, spans["stack"].to_numpy()) & Activity.SETTING_UP)
        return self.seen(Activity.SETTING_UP) | busy_of(spans).holds(self.work.launch_ns)

    @cached_property
    def compiling(self) -> Busy:
        """Or loading code."""
        timeline, process = self.work.timeline, self.work.process
        calls, spans = of_process(timeline.calls, process), of_process(timeline.host_spans, process)
        spans = chosen(spans, spans["end_ns"] - spans["start_ns"] > LEAST_COMPILING_NS)
        spans = chosen(spans, of_stacks(timeline, spans["stack"].to_numpy()) & Activity.COMPILING)
        return busy_of(chosen(calls, calls["kind"] == "load")) | busy_of(spans) | self.during(Activity.COMPILING)

    def sets_up(self, turns: Turns) -> bool:
        """Whether they mostly initialise, compile or tune."""
        recorded = turns.submissions[self.work.watched[turns.submissions]]
        checks_trials = np.mean(turns.sums(self.work.named(_KERNELS[Activity.SETTING_UP])) > 0) > MOST
        return bool(checks_trials or np.count_nonzero(self.setting_up[recorded]) > MOST * len(recorded))

    @cached_property
    def trains(self) -> bool:
        return bool(self.backward.any() or self.optimizer.any() or self.seen(Activity.TRAINING).any())

    def mostly(self, activity: Activity, submissions: Ints) -> bool:
        """Whether most of those with host records show it."""
        recorded = submissions[self._stacks[submissions] != NO_ROW]
        return bool(np.count_nonzero(self._launched_in[recorded] & activity) > MOST * len(recorded))

    def stays_in_one_pass(self, turns: Turns) -> bool:
        """Whether traced stacks show the host inside a model all the way from the first turn to the last."""
        work, timeline = self.work, self.work.timeline
        if (
            timeline.exact_lines
            or not self.within_one_pass(turns.firsts)
            or (call := work.call[turns.firsts[0]]) == NO_ROW
        ):
            return False
        spans, (first, last) = of_process(timeline.host_spans, work.process), work.launch_ns[turns.firsts[[0, -1]]]
        during = (spans["thread"] == timeline.calls["thread"].iloc[call]) & spans["start_ns"].between(first, last)
        return bool((of_stacks(timeline, chosen(spans, during)["stack"].to_numpy()) & Activity.MODULE).all())

    def goes_through_layers(self, turns: Turns) -> bool:
        """Whether the same launch comes from another module in each turn. In steps, it comes from the same one."""
        work, own = self.work, turns.submissions
        modules = objects_at(work.timeline.calls["module"], work.call[own])
        if not (work.timeline.exact_lines and (named := pd.notna(modules)).any()):  # a trace's have only their classes
            return False
        turn = np.repeat(np.arange(len(turns)), turns.lengths)
        launches = pd.DataFrame({"turn": turn, "kernel": work.identity[own], "stack": self._stacks[own]})[named]
        paths, codes = by_identity(modules[named])
        launches = launches.assign(module=pd.factorize(pd.Series(paths, dtype=object))[0][codes]).drop_duplicates()
        again = launches.duplicated(["kernel", "stack"]) & (launches["turn"] > launches["turn"].min())
        return bool(launches.duplicated(["kernel", "stack", "module"]).sum() < MOST * again.sum())

    def within_one_pass(self, submissions: Ints) -> bool:
        """Whether all were launched from inside a model, as a layer's work is."""
        recorded = submissions[self._stacks[submissions] != NO_ROW]
        return bool(len(recorded) and (self._launched_in[recorded] & (Activity.MODULE | Activity.BACKWARD)).all())

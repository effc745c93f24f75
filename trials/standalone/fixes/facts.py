"""What the first recording learns about a program, and what each later run is asked to do."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

# What ends a step: an optimiser's update, a backward pass, a token of `generate`, or the next call of the model.
StepEnd = Literal["update", "backward", "token", "call"]
Part = Literal["loading", "model", "optimizer", "other"]
Loop = Literal["torch", "trainer", "lightning"]


@dataclass
class Facts:
    """A site is a line of the user's code, as file:line."""

    step_end: StepEnd | None = None  # None if no step was seen
    step_site: str | None = None
    steps: int = 0  # that were seen
    ended: bool = False  # the program had no more
    step_s: float = 0.0
    shares: dict[Part, float] = field(default_factory=dict)  # of a step, on the GPU's timeline
    launch_bound: bool = False  # the GPU keeps up with the model's launches
    loop: Loop = "torch"
    loop_site: str | None = None  # where its framework is configured

    first_call: int = 0  # calls of models before the first step, as for an evaluation
    leading_model: int = 0  # the one that is called most, counted in the order of first calls
    tokens_per_call: float = 0.0
    first_tokens: int = 0  # of the first call of generate, where enough tokens follow to time those
    backwards: int = 0  # those of the first step that are checked
    optimizers: int = 0
    random: bool = False  # a model draws random numbers

    models: list[str] = field(default_factory=list)  # their classes
    model_site: str | None = None
    built_in_model: bool = False  # some model is of one of PyTorch's own classes
    float32: bool = False  # some model has such weights
    narrow: bool = False  # some work is in 16 bits
    autocast_site: str | None = None  # of an autocast around the model that narrows nothing
    convolutions: bool = False
    settings: dict[str, bool] = field(default_factory=dict)  # by switch, whether it is on; absent if it cannot be
    compile_site: str | None = None
    optimizer: str | None = None  # the class of one that could be fused
    optimizer_site: str | None = None
    loader_site: str | None = None
    workers: int = 0
    queued_batches: int = 0
    pinned: bool = False
    epoch_batches: int | None = None
    batches_per_step: float = 0.0
    repeats_in_workers: bool = False  # each worker would yield all samples

    gpu: str | None = None
    has_tf32: bool = False
    has_bf16: bool = False
    tf32_convolutions: bool = False
    cores: int = 1
    ranks: int | None = None  # on this machine; None outside a distributed job
    room: int = 1  # for how many runs the GPU's and the host's memory suffice

    @property
    def trains(self) -> bool:
        return self.step_end in ("update", "backward")


@dataclass
class Job:
    """One run. Without facts it is the first recording."""

    folder: str
    cwd: str
    address: str  # of its conductor
    began: float  # files older than this are the user's
    facts: Facts | None = None
    switches: list[str] = field(default_factory=list)
    reference: str = ""  # the folder of the run whose weights and batches all others take
    noise: float = 0.0  # by which it disturbs those weights, as a share of each
    warm_steps: int = 0  # 0 for a run that is only checked

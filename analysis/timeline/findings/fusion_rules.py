"""Memory-bound kernels that pass whole arrays to each other, where one kernel would keep them in registers."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from stallwise.analysis.caching import once_each
from stallwise.analysis.findings.calibration import fit, threshold
from stallwise.analysis.timeline.findings.attention import unfused_attention
from stallwise.analysis.timeline.findings.gpu_work import (
    duration_of,
    in_role,
    library_conversions,
    nhwc_durations,
    share_of,
    sizeable,
    streaming_us,
    time_evidence,
    trains,
)
from stallwise.analysis.timeline.findings.replay import Mask, Rows, Times
from stallwise.analysis.timeline.findings.rule import Candidate, figure
from stallwise.analysis.timeline.findings.step import TypicalStep


@dataclass(frozen=True)
class Chains:
    """Runs of memory-bound kernels on one stream. Each array has a value for each operation."""

    number: Rows
    members: Mask

    def total(self, values: Times | Mask) -> Times:
        """Over the members of each operation's chain."""
        return np.asarray(np.bincount(self.number, values * self.members)[self.number], float)


@once_each
def chains_of(step: TypicalStep) -> Chains:
    replay = step.replay
    maths = step.of_family("elementwise", "reduction")
    maths |= in_role(step, "batch_norm", "norm", "pointwise", "gather", "scatter")
    copies = step.of_family("layout") & ~in_role(step, "conversion")
    fusable = (maths | copies) & ~step.compiled  # what the compiler left to a library, it would leave again
    order = np.argsort(replay.stream, kind="stable")
    after_a_wait = np.roll(replay.waits, 1)[replay.call] & (
        np.diff(replay.call, prepend=-1) != 0
    )  # a graph is one call
    breaks = ~(fusable | (step.ops["kind"] == "set").to_numpy()) | after_a_wait
    number = np.empty(len(order), np.int64)
    number[order] = np.cumsum(breaks[order] | (np.diff(replay.stream[order], prepend=-1) != 0))
    # One norm is several kernels, and one kernel that repeats works on several tensors.
    kind = step.ops["name"].mask(in_role(step, "batch_norm", "norm"), "norm")
    counted = maths & fusable & sizeable(step)
    kinds = kind[counted].groupby(number[counted]).nunique()
    arithmetic = Chains(number, maths & fusable & np.isin(number, kinds.index[kinds > 1]))
    # A copy that outlasts the arithmetic is a fault of its own.
    return Chains(
        number, arithmetic.members | (copies & fusable & (replay.duration < arithmetic.total(replay.duration)))
    )


def _messages(step: TypicalStep, chains: Chains) -> Mask:
    """The chains that gather a row for each index, and scatter those rows again."""
    gathers, scatters = (chains.total(in_role(step, role) & sizeable(step)) > 0 for role in ("gather", "scatter"))
    return np.asarray(gathers & scatters)


def _fused_us(step: TypicalStep, chains: Chains) -> Times:
    """Of each operation's chain: what its largest kernel has to move, and the others' own inputs and outputs."""
    duration, norms = step.replay.duration, in_role(step, "batch_norm", "norm")
    alone = np.select(
        [norms, in_role(step, "scatter")],
        [duration * fit.FUSED_NORM_KEEPS, duration],
        np.fmin(streaming_us(step), duration),
    )
    largest = pd.Series(alone * chains.members).groupby(chains.number).transform("max").to_numpy()
    needed = np.maximum(largest, chains.total(alone * norms))
    fused = needed + (fit.FUSED_TRAINING_KEEPS if trains(step) else fit.FUSED_KEEPS) * (chains.total(alone) - needed)
    return np.where(_messages(step, chains), chains.total(duration) * fit.FUSED_SCATTER_KEEPS, fused)


def unfused_kernels(step: TypicalStep) -> Candidate | None:
    replay, chains = step.replay, chains_of(step)
    members, total = chains.members, chains.total(replay.duration)
    saved = replay.duration * (1 - np.divide(_fused_us(step, chains), total, np.ones(len(total)), where=members))
    # Attention has a better fix than this one, and so have launches where they alone hold the time.
    if saved[~unfused_attention(step).ops].sum() <= max(threshold.MUCH * saved.sum(), threshold.SLIGHT * step.time_us):
        return None
    position = pd.Series(members).groupby(chains.number).cumsum().to_numpy() * members
    kept = fit.COMPILED_LAUNCH_COSTS if step.framework == "torch" else 1
    fixed = replay.with_durations(members, replay.duration - saved)
    fixed = fixed.without_calls(replay.calls_of((position > kept) & ~step.replayed))
    place, count = step.place_of(step.ops["stack"], saved), int((position == 1).sum())
    mechanism = (
        f"{members.sum():,} memory-bound kernels follow one another, for {duration_of(step, members)} of a step. Each "
        "writes a whole array to memory, which the next reads back."
    )
    case, conversions = None, library_conversions(step) & (step.framework == "torch") & step.device.traits.picks_nhwc
    if share_of(step, step.compiled) > threshold.TRACE:
        case = "compiled"
    elif saved[_messages(step, chains)].sum() > threshold.MOST * saved.sum():
        case = "scatter"
        mechanism += " Most of that gathers a row for each index, and scatters those rows again."
    elif share_of(step, conversions) > threshold.SLIGHT:
        fixed = fixed.with_durations(~members, nhwc_durations(step))
        mechanism += f" Compiling also saves the {duration_of(step, conversions)} in which convolutions change layout."
    return Candidate(
        cause="unfused_kernels",
        case=case,
        fixed=fixed,
        place=place,
        during=step.running(fixed.duration < replay.duration),
        occurrences=count,
        evidence=[*time_evidence(step, members, "chained kernels"), figure("chains", count, "chains")],
        mechanism=mechanism + place.share_note,
        keywords=["kernel fusion", "memory-bound", *(["sparse product"] if case == "scatter" else [])],
        measured=False,
    )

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
    breaks = ~(fusable | (step.ops["kind"] == "set").to_numpy()) | np.roll(replay.waits, 1)[replay.call]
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


def _fused_us(step: TypicalStep, chains: Chains) -> Times:
    """Of each operation's chain: what its largest kernel has to move, and the others' own inputs and outputs."""
    duration, norms = step.replay.duration, in_role(step, "batch_norm", "norm")
    moving = np.fmin(streaming_us(step), duration)
    alone = np.where(norms, duration * fit.FUSED_NORM_KEEPS, np.where(in_role(step, "scatter"), duration, moving))
    largest = pd.Series(alone * chains.members).groupby(chains.number).transform("max").to_numpy()
    needed = np.maximum(largest, chains.total(alone * norms))
    keeps = fit.FUSED_TRAINING_KEEPS if trains(step) else fit.FUSED_KEEPS
    return np.asarray(needed + keeps * (chains.total(alone) - needed))


def unfused_kernels(step: TypicalStep) -> Candidate | None:
    replay, chains, attention = step.replay, chains_of(step), unfused_attention(step).ops
    members = chains.members
    left = np.divide(
        _fused_us(step, chains), total := chains.total(replay.duration), np.ones(len(total)), where=total > 0
    )
    saved = replay.duration * (1 - left) * members
    # Attention has a better fix than this one, and so have launches where they alone hold the time.
    if saved[~attention].sum() <= max(threshold.MUCH * saved.sum(), threshold.TRACE * step.time_us):
        return None
    first = np.zeros(len(members), bool)
    first[np.flatnonzero(members)[np.unique(chains.number[members], return_index=True)[1]]] = True
    fixed = replay.with_durations(members, replay.duration * left)
    fixed = fixed.without_calls(replay.calls_of(members & ~first & ~step.replayed))
    place = step.place_of(step.ops["stack"], saved)
    mechanism = (
        f"{members.sum():,} memory-bound kernels follow one another, for {duration_of(step, members)} of a step. Each "
        "writes a whole array to memory, which the next reads back."
    )
    gathers, scatters = (chains.total(in_role(step, role) & sizeable(step)) > 0 for role in ("gather", "scatter"))
    case, during = None, members
    if share_of(step, step.compiled) > threshold.TRACE:
        case = "compiled"
    elif saved[gathers & scatters].sum() > threshold.MOST * saved.sum():
        case = "scatter"
        mechanism += " Most of that gathers a row for each index, and scatters those rows again."
    elif share_of(step, conversions := library_conversions(step)) > threshold.SLIGHT and step.device.traits.picks_nhwc:
        fixed, during = fixed.with_durations(conversions, 0.0), members | conversions
        mechanism += f" Compiling also saves the {duration_of(step, conversions)} in which convolutions change layout."
    return Candidate(
        cause="unfused_kernels",
        case=case,
        fixed=fixed,
        place=place,
        during=step.running(during),
        occurrences=int(first.sum()),
        evidence=[*time_evidence(step, members, "chained kernels"), figure("chains", first.sum(), "chains")],
        mechanism=mechanism + place.share_note,
        keywords=["kernel fusion", "memory-bound", *(["sparse product"] if case == "scatter" else [])],
        measured=False,
    )

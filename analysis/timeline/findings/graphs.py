"""Which of a step's launches a graph would replay, and what is in its way."""

import re
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from stallwise.analysis.findings.calibration import threshold
from stallwise.analysis.timeline.activities import Activity, of_stacks
from stallwise.analysis.timeline.findings.replay import Mask, Rows, Times
from stallwise.analysis.timeline.findings.rule import Remark, listed
from stallwise.analysis.timeline.findings.step import TypicalStep
from stallwise.analysis.timeline.findings.waits import named_waits
from stallwise.analysis.timeline.nesting import operator_of_ops, shape_keys
from stallwise.schemas.timeline import NO_ROW, StackFrame, Timeline

COMPARED_PAIRS = 3  # of neighbouring steps, so that two kinds of step in turn do not look like change

# Libraries that see to fixed shapes and capture for themselves.
_OWN_GRAPHS = {
    "generate": re.compile(r"transformers/generation/utils\.py "),
    "vllm": re.compile(r"(^|/)vllm/"),
    "sglang": re.compile(r"(^|/)sglang/"),
}
_RECURRENT_OPERATOR = re.compile(r"^aten::(_cudnn_rnn|miopen_rnn|lstm|gru|rnn_tanh|rnn_relu)$")
_RECURRENT_KERNEL = re.compile(r"elemWiseRNNcell|RNN_blockPersist|(LSTM|GRU|RNN)_elementWise")


def _model_call(timeline: Timeline, stack: int) -> tuple[StackFrame, ...] | None:
    """The frames outside the outermost module, which tell a call of the model from one of a metric or a loss."""
    frames = timeline.stacks[stack] if stack != NO_ROW else ()
    depths = [depth for depth, frame in enumerate(frames) if frame.function == "_call_impl"]
    return frames[depths[-1] :] if depths else None


def _launch_keys(timeline: Timeline, ops: pd.DataFrame, operators: Rows | None) -> "pd.Series[int]":
    """Equal for launches of one kernel with the same shapes of inputs or, without `operators`, the same grid."""
    keys = ops[["name", "grid"]] if operators is None else ops[["name"]].assign(shapes=shape_keys(timeline, operators))
    return pd.util.hash_pandas_object(keys, index=False)


def doing(step: TypicalStep, activity: Activity) -> Mask:
    """The operations whose stack shows it, or the operators and ranges around their call."""
    during = step.scope.gpu.activities.during(activity).holds(step.calls["start_ns"].to_numpy())
    in_stack = of_stacks(step.scope.timeline, step.ops["stack"].to_numpy()) & activity > 0
    return np.asarray(in_stack | during[step.replay.call])


@dataclass(eq=False)
class Launches:
    """The work that the host launches piece by piece. Masks are over the step's operations."""

    step: TypicalStep
    own: Mask
    cost: Times  # of each to the host

    @cached_property
    def backward(self) -> Mask:
        return self.own & doing(self.step, Activity.BACKWARD)

    @cached_property
    def optimizer(self) -> Mask:
        """The passes can run inside the optimiser's call, as its closure."""
        found = self.own & doing(self.step, Activity.OPTIMIZER) & ~doing(self.step, Activity.CLOSURE | Activity.MODULE)
        before_backward = np.cumsum(self.backward[::-1])[::-1] > 0
        return np.asarray(found & ~self.backward & ~(before_backward & (self.step.ops["stack"] == NO_ROW).to_numpy()))

    @cached_property
    def _model_stacks(self) -> list[int]:
        """Those inside the modules that launch a notable share of what all modules do."""
        step = self.step
        stacks = np.union1d(step.ops["stack"], step.calls["stack"]).tolist()
        codes = pd.Series(
            pd.factorize(pd.Series([_model_call(step.scope.timeline, each) for each in stacks]))[0], stacks
        )
        launches = step.ops["stack"][self.own].map(codes)
        shares = launches[launches != NO_ROW].value_counts(normalize=True)
        return codes.index[codes.isin(shares.index[shares >= threshold.NOTABLE])].tolist()

    @cached_property
    def model(self) -> Mask:
        """Its forward and backward pass. Nothing where no module is seen."""
        forward = self.own & self.step.ops["stack"].isin(self._model_stacks).to_numpy()
        return forward | self.backward if forward.any() else forward

    def library(self, part: Mask) -> str | None:
        """The one that would make the graph."""
        stacks = self.step.ops["stack"]
        return next((name for name, sign in _OWN_GRAPHS.items() if self.step.mentions(sign, stacks, part)), None)

    def recurrent(self, part: Mask) -> Mask:
        by_name = self.step.named(lambda name: bool(_RECURRENT_KERNEL.search(name)))
        return part & ~self.backward & (by_name | self.step.in_operator(_RECURRENT_OPERATOR, self.step.ops["operator"]))

    def _inside(self, part: Mask) -> Mask:
        """The calls that come in the midst of it, and not before or after a pass."""
        step = self.step
        if self.model.any() and not (part & ~self.model).any():
            return step.calls["stack"].isin(self._model_stacks).to_numpy()
        calls = step.replay.calls_of(part & ~self.backward)
        before, least = np.cumsum(calls), threshold.MIN_GRAPH_LAUNCHES
        return np.asarray((before >= least) & (calls.sum() - before >= least))

    def changing(self, part: Mask) -> Mask:
        """The launches that most other steps make with other shapes, or not at all."""
        step, steps = self.step, self.step.scope.steps
        found = np.zeros(len(part), bool)
        if not steps or not step.choice.step:
            return found
        timeline = step.scope.timeline
        others = steps.indices[steps.start_ns[steps.indices] != step.choice.step.start_ns]
        operators = step.ops["operator"].to_numpy()
        shaped = timeline.operators["inputs"].take(operators[operators != NO_ROW]).notna().any()
        # The size of a grid can follow the data, so shapes tell more surely.
        if by_shapes := bool(shaped and steps.whole[others].any()):
            others = others[steps.whole[others]]
        if not len(others):
            return found
        firsts = np.linspace(0, len(others) - 1, COMPARED_PAIRS).astype(int)
        own, absent = _launch_keys(timeline, step.ops, operators if by_shapes else None), []
        for index in np.unique(others[np.append(firsts, firsts + 1) % len(others)]):
            rows = steps.rows_of(np.array([index]))
            keys = _launch_keys(
                timeline, timeline.gpu_ops.take(rows), operator_of_ops(timeline)[rows] if by_shapes else None
            )
            absent.append(~own.isin(keys).to_numpy())
        found = part & (np.mean(absent, axis=0) > threshold.NEARLY_ALL)
        return found if found.sum() >= threshold.SLIGHT * part.sum() else np.zeros(len(part), bool)

    def obstacles(self, part: Mask) -> list[Remark]:
        step, replay, found = self.step, self.step.replay, []
        inside, uploads = self._inside(part), replay.calls_of(step.of_family("upload"))
        copying = step.with_their_waits(uploads)
        waits = named_waits(step, replay.waits & inside & ~copying)
        waits = waits[waits["kind"] != "attention_mask"]  # compiled, transformers leaves that test out
        if len(waits):
            first = waits.drop_duplicates("stack")
            first = first.assign(at=first["stack"].map(step.at)).drop_duplicates("at")
            found.append(Remark("wait", {"at": listed(first["at"] + " (" + first["call"] + ")")}))
        pageable = replay.calls_of(step.of_family("upload") & (step.ops["pageable"] == 1).to_numpy())
        if (copies := inside & (pageable | (copying & replay.waits))).any():
            found.append(Remark("host_copy", {"at": listed(map(step.at, step.calls["stack"][copies].unique()))}))
        # Shapes that change only after a wait follow from what was read.
        changing = np.flatnonzero(self.changing(part))
        if len(changing) and not (waits.index < replay.call[changing[0]]).any():
            found.append(Remark("shapes", {"at": step.at(step.ops["stack"].iloc[changing[0]])}))
        passes = self.backward[self.model | self.optimizer].astype(int)
        updates = self.optimizer[self.model | self.optimizer].astype(int)
        if 0 < (np.diff(updates, prepend=0) > 0).sum() < (np.diff(passes, prepend=0) > 0).sum():
            found.append(Remark("accumulation"))
        return found

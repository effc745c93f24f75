"""Which call a wait for the GPU comes from, as its frames, its operators and its copy show."""

import re

import numpy as np
import pandas as pd

from stallwise.analysis.ownership import Owner, file_owner
from stallwise.analysis.timeline.findings.replay import Mask, Times
from stallwise.analysis.timeline.findings.step import TypicalStep
from stallwise.analysis.timeline.nesting import outwards_from
from stallwise.schemas.timeline import NO_ROW, Timeline

# Each is searched in the frames from the innermost up to the first outside the framework, written as "file function".
_BY_FRAME = {
    "generate": re.compile(r"transformers/generation/(utils|stopping_criteria)\.py "),
    "attention_mask": re.compile(r"transformers/(modeling_attn_mask|masking)_utils\.py "),
    "logging": re.compile(r"transformers/trainer\.py _maybe_log_save_evaluate$"),
    "scaler": re.compile(r"/grad_scaler\.py _maybe_opt_step$"),
    "metric": re.compile(r"torchmetrics/.*_tensor_validation$"),
    "branch": re.compile(r" __bool__$"),
    "mask": re.compile(r"cupy/.* (nonzero|flatnonzero|argwhere|extract|compress)$"),
}
# Lightning converts its values in a helper, so these are searched in the whole stack.
_BY_OUTER_FRAME = {
    "progress": re.compile(r"logger_connector/result\.py metrics$"),
    "logging": re.compile(r"logger_connector/logger_connector\.py log_metrics$"),
}
_TRAINERS_LOOP = re.compile(r"transformers/trainer\.py (_inner_training_loop|_run_epoch)$")
# Each must match the operators around the call, outermost first, with spaces between them.
_BY_OPERATORS = {
    "branch": re.compile(r"aten::is_nonzero .*"),
    "mask": re.compile(r"aten::(masked_select .*|_?index(_put\w*)? .*nonzero .*)"),
    "sized": re.compile(r"(.* )?aten::(nonzero|_?unique\w*|repeat_interleave|bincount) .*"),
    "inner": re.compile(r"aten::(?!item |_local_scalar_dense |to |_to_copy |copy_ |equal |allclose ).*"),
}
_METHODS = {"item", "tolist", "cpu"}  # torch.profiler gives these a frame, which tells them from float() or a print
_SYNCHRONIZE = re.compile(r"torch/cuda/__init__\.py synchronize$")


def _named(timeline: Timeline, stack: int, operators: str, function: str, read: float) -> tuple[str, str, bool]:
    """`read` is the bytes that the wait is for: 0 for none, NaN if their number is not known."""
    frames = timeline.stacks[stack] if stack != NO_ROW else ()
    texts = [f"{frame.file} {frame.function}" for frame in frames]
    owners = [file_owner(frame.file, not timeline.exact_lines) for frame in frames]
    inner = texts[: next((depth + 1 for depth, owner in enumerate(owners) if owner <= Owner.LIBRARY), len(texts))]
    kinds = [
        *(kind for kind, sign in _BY_OUTER_FRAME.items() if any(map(sign.search, texts))),
        *(kind for kind, sign in _BY_FRAME.items() if any(map(sign.search, inner))),
        *(["nan_filter"] if read == 1 and any(map(_TRAINERS_LOOP.search, inner)) else []),
    ]
    has_option = bool(kinds) and kinds[0] not in ("branch", "mask")
    kinds += [kind for kind, sign in _BY_OPERATORS.items() if sign.fullmatch(operators)]
    kinds.append("branch" if read == 1 else "value" if read != 0 or operators else "explicit")
    if frames and not frames[0].file and frames[0].function in _METHODS:
        call = f".{frames[0].function}()"
    elif any(map(_SYNCHRONIZE.search, inner)):
        call = "torch.cuda.synchronize()"
    else:
        call = operators.partition(" ")[0] or (function if read == 0 else "") or "a copy to the host"
    return kinds[0], call, Owner.LIBRARY in owners[: len(inner)] and not has_option


def _bytes_read(step: TypicalStep) -> Times:
    """For each call, the size of the last copy to the host that it makes or waits for."""
    replay, rows = step.replay, np.arange(len(step.calls))
    sizes = np.bincount(replay.call, np.where(step.of_family("download"), step.ops["bytes"], 0), len(rows))
    # AMD's profilers record no work for some small copies.
    unseen = step.calls_of_kind("copy") & ~replay.calls_of(np.ones(len(step.ops), bool))
    sizes = np.where(unseen, np.nan, sizes)
    latest = np.maximum.accumulate(rows * (sizes != 0))
    waited = np.append(NO_ROW, np.maximum.accumulate(np.where(replay.waits, rows, NO_ROW))[:-1])
    return np.where(step.with_their_waits(sizes != 0) | (latest > waited), sizes[latest], 0)


def named_waits(step: TypicalStep, waits: Mask) -> pd.DataFrame:
    """For some of the step's calls: `kind`, which is a case of host_sync or `value`, `call`, `in_library`, `stack`."""
    timeline, calls = step.scope.timeline, step.calls.assign(read=_bytes_read(step))[waits]
    chains = {
        row: "".join(f"{name} " for name, _ in reversed(outwards_from(timeline, row)) if name.startswith("aten::"))
        for row in calls["operator"].unique().tolist()
    }
    keys = list(zip(calls["stack"].tolist(), calls["operator"].map(chains), calls["name"], calls["read"], strict=True))
    named = {key: _named(timeline, *key) for key in set(keys)}
    table = pd.DataFrame([named[key] for key in keys], calls.index, ["kind", "call", "in_library"])
    return table.assign(stack=calls["stack"])

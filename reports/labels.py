"""What the timeline's picture and its trace call things."""

from pathlib import PurePosixPath

import pandas as pd

from stallwise.analysis.launches.names import short_names
from stallwise.analysis.timeline.frames import user_frame
from stallwise.schemas.timeline import Timeline

_COPIES = {"to_device": "copy to the GPU", "to_host": "copy to the host", "on_device": "copy on the GPU"}
_COPIES |= {"peer": "copy between GPUs"}
_KINDS = {"kernel": "kernel", "copy": "copy", "set": "memset", "graph": "graph replay"}


def work_names(timeline: Timeline, ops: pd.DataFrame) -> "pd.Series[str]":
    """For some rows of gpu_ops. A kernel has the short name that the replies give it."""
    every = timeline.gpu_ops
    short = short_names(every["name"][every["kind"] == "kernel"].dropna().unique())
    kernels = ops["name"].where(ops["kind"] == "kernel").map(short).astype(object)
    return kernels.fillna(ops["direction"].map(_COPIES).astype(object)).fillna(ops["kind"].map(_KINDS))


def place_name(timeline: Timeline, stack: int) -> str:
    """The user's function, with its line where that is known. Empty without one."""
    if not (frame := user_frame(timeline, stack)):
        return ""
    if not (timeline.exact_lines and frame.file and frame.line):
        return frame.function
    line = f"{PurePosixPath(frame.file).name}:{frame.line}"
    return line if frame.function == "<module>" else f"{frame.function} ({line})"


def place_names(timeline: Timeline, stacks: "pd.Series[int]") -> "pd.Series[str]":
    return stacks.map({stack: place_name(timeline, stack) for stack in stacks.unique().tolist()}).astype(object)


def runs_of(table: pd.DataFrame, names: "pd.Series[str]", gaps_count: bool = False) -> pd.DataFrame:
    """Rows that follow one another under one name, as one row with start_ns, end_ns and name."""
    opens = (names != names.shift()) | (gaps_count & (table["start_ns"] > table["end_ns"].shift(fill_value=0)))
    groups = table[["start_ns", "end_ns"]].assign(name=names).groupby(opens.cumsum())
    runs = groups.agg(start_ns=("start_ns", "min"), end_ns=("end_ns", "max"), name=("name", "first"))
    return runs[runs["name"] != ""]

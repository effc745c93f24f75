"""From a reader's tables to a Profile: the joins that every timeline needs."""

import re
from functools import lru_cache

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from stallwise.schemas.counters import Device
from stallwise.schemas.profile import Profile, launch_table
from stallwise.schemas.timeline import NO_ROW, CallKind, Timeline

_CALL_SUFFIX = re.compile(r"(_v\d+|_pt(sz|ds))+$")
# The first pattern that matches decides.
_CALL_KINDS: tuple[tuple[CallKind, str], ...] = (
    ("graph_launch", r"GraphLaunch"),
    ("other", r"Graph|HostFunc|CallConfiguration|Pool"),
    ("launch", r"Launch"),
    ("copy", r"Memcpy"),
    ("set", r"Memset"),
    ("sync", r"Synchronize"),
    ("load", r"(Module|Library)Load|Link"),
    ("free", r"Free|MemRelease|MemUnmap|HostUnregister"),
    ("allocate", r"Malloc|Alloc|MemCreate|MemMap|HostRegister"),
)


@lru_cache(maxsize=1 << 12)
def call_name(name: str) -> str:
    return _CALL_SUFFIX.sub("", name)


@lru_cache(maxsize=1 << 12)
def call_kind(name: str) -> CallKind:
    """Of a function of the CUDA runtime, the CUDA driver or HIP."""
    return next((kind for kind, pattern in _CALL_KINDS if re.search(pattern, name)), "other")


def in_order(table: pd.DataFrame) -> pd.DataFrame:
    """By start, an enclosing interval before those inside it."""
    order = np.lexsort((-table["end_ns"].to_numpy(), table["start_ns"].to_numpy()))
    return table.take(order).reset_index(drop=True)


def _calls_of(gpu_ops: pd.DataFrame, correlation: str, calls: pd.DataFrame) -> NDArray[np.int64]:
    """A runtime call and the driver call inside it can share an id; the outer one is the program's."""
    keys = ["process", "correlation"]
    first = calls.loc[calls["correlation"] != NO_ROW, keys].drop_duplicates().reset_index(names="row")
    asked = pd.DataFrame({"process": gpu_ops["process"], "correlation": gpu_ops[correlation]})
    return asked.merge(first, how="left", on=keys)["row"].fillna(NO_ROW).to_numpy(np.int64)


def profile_of(timeline: Timeline, device: Device, notes: list[str] | None = None) -> Profile:
    """Orders `gpu_ops` and `calls`, joins them, fills in the calls' kinds, and lists the kernels as launches.

    The other tables must be in order already, because rows refer to them.
    """
    calls = in_order(timeline.calls)
    names = {name: call_name(name) for name in calls["name"].unique()}
    kinds = calls["name"].map({name: call_kind(name) for name in names}).astype(object)
    calls["kind"] = kinds.where(calls["kind"].isna(), calls["kind"])  # a reader may know more than the name tells
    calls["name"] = calls["name"].map(names).astype(object)
    ops = in_order(timeline.gpu_ops)
    ops["call"] = ops["origin"] = _calls_of(ops, "correlation", calls)
    if (ops["captured"] != NO_ROW).any():
        captured = _calls_of(ops, "captured", calls)
        ops["origin"] = np.where(captured == NO_ROW, ops["call"], captured)
    is_kernel = (ops["kind"] == "kernel").to_numpy()
    ops["launch"] = np.where(is_kernel, np.cumsum(is_kernel) - 1, NO_ROW)
    timeline.gpu_ops, timeline.calls = ops, calls

    kernels = ops[is_kernel]
    launches = launch_table(
        kernel=kernels["name"],
        duration_us=(kernels["end_ns"] - kernels["start_ns"]) / 1e3,
        start_us=(kernels["start_ns"] - ops["start_ns"].min()) / 1e3,
        grid=kernels["grid"],
        block=kernels["block"],
        process=kernels["process"],
        rank=kernels["process"].map(timeline.ranks),
    )
    return Profile(device, launches, notes=notes or [], timeline=timeline)

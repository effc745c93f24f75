"""rocprofv3's SQLite database. Only the columns named here are read: others hold the program's environment."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import msgspec
import pandas as pd

from stallwise.backends.amd.agents import agent_device
from stallwise.backends.amd.rocprof.activity import Activity, copy_activity, host_activity, unused_notes
from stallwise.backends.amd.rocprof.registers import signs_in
from stallwise.backends.amd.rocprof.runs import Run, by_process, dispatch_table, gather_counts
from stallwise.backends.sqlite import Database, open_database
from stallwise.schemas.counters import Device
from stallwise.schemas.errors import DamagedError

_NUMBERS = {
    "dispatch": "dispatch_id",
    "process": "pid",
    "agent": "agent_abs_index",
    "vgprs": "vgpr_count",
    "agprs": "accum_vgpr_count",
    "sgprs": "sgpr_count",
    "scratch_bytes": "scratch_size",
    "stream": "stream_id",
    "correlation": "stack_id",  # the column `corr_id` is 0
}
_TRACED = {"start": "start", "end": "end", "pid": "process", "stack_id": "correlation"}
_REGIONS = {**_TRACED, "tid": "thread", "category": "domain", "name": "name"}
_COPIES = {
    **_TRACED,
    "stream_id": "stream",
    "size": "bytes",
    "src_agent_abs_index": "source",
    "dst_agent_abs_index": "destination",
}
_UNUSED_CALLS = ("hsa", "rccl", "rocdecode", "rocjpeg")


class _Details(msgspec.Struct):
    message: str | None = None


def _devices(database: Database) -> dict[int, Device]:
    agents = database.select("rocpd_info_agent", ["absolute_index", "type", "name", "product_name", "extdata"])
    devices = {}
    for agent in agents[agents["type"] == "GPU"].fillna("").to_dict("records"):
        details = msgspec.json.decode(agent["extdata"] or "{}", type=dict)
        names = {"name": agent["name"], "product_name": agent["product_name"]}
        devices[int(agent["absolute_index"])] = agent_device(details | names)
    return devices


def _dispatches(
    path: Path, database: Database, view: str, name: str, lds: str, size: str, more: Sequence[str] = ()
) -> tuple[pd.DataFrame, pd.DataFrame]:
    grid, block = ([f"{part}{size}_{axis}" for axis in "xyz"] for part in ("grid", "workgroup"))
    rows = database.select(view, [name, lds, "start", "end", *_NUMBERS.values(), *grid, *block, *more])
    table = dispatch_table(
        path,
        rows[name],
        {ours: rows[theirs] for ours, theirs in {**_NUMBERS, "lds_bytes": lds}.items()},
        (rows["start"].fillna(0), rows["end"].fillna(0)),
        grid=[rows[axis] for axis in grid],
        block=[rows[axis] for axis in block],
    )
    return table, rows


def _activity(path: Path, database: Database, notes: list[str]) -> Activity:
    copies = database.select("memory_copies", [*_COPIES, "src_agent_type", "dst_agent_type"]).rename(columns=_COPIES)
    copies = copies.assign(from_gpu=copies["src_agent_type"] == "GPU", to_gpu=copies["dst_agent_type"] == "GPU")
    calls = database.select("regions", list(_REGIONS), "category LIKE '%hip%'")
    marks = database.select("regions", [*_REGIONS, "extdata"], "category LIKE '%marker%'")
    # A range is named after the ROCTx function, and has its own name among its details.
    messages = {each: msgspec.json.decode(each or "{}", type=_Details).message for each in marks["extdata"].dropna()}
    marks["name"] = [messages.get(each) or name for each, name in zip(marks["extdata"], marks["name"], strict=True)]
    regions = pd.concat([calls, marks[list(_REGIONS)]], ignore_index=True).rename(columns=_REGIONS)
    return copy_activity(path, copies, notes) + host_activity(path, regions, notes)


def _unused(database: Database) -> list[str]:
    wanted = " OR ".join(f"category LIKE '%{library}%'" for library in _UNUSED_CALLS)
    kinds = database.select("regions", ["category"], f"{wanted} GROUP BY category")["category"].astype(str).tolist()
    return kinds + ["scratch_memory"] * len(database.select("scratch_memory", ["start"], "1 LIMIT 1"))


def _runs(path: Path, database: Database) -> list[Run]:
    if "dispatch_id" not in database.columns("kernels"):
        return []
    run = Run(
        path, "rocpd", devices=_devices(database), file_notes=database.notes + unused_notes(path, _unused(database))
    )
    if len({device.arch for device in run.devices.values()}) == 1:  # or else the symbols are of several kinds of GPU
        symbols = database.select("rocpd_info_kernel_symbol", ["arch_vgpr_count", "accum_vgpr_count"])
        run.register_signs = signs_in(symbols["arch_vgpr_count"], symbols["accum_vgpr_count"])
    traced, _ = _dispatches(path, database, "kernels", "name", "lds_size", "")
    runs = by_process(run, traced)
    counted, rows = _dispatches(
        path, database, "counters_collection", "kernel_name", "lds_block_size", "_size", ["counter_name", "value"]
    )
    if len(counted):
        names, values = rows["counter_name"].astype(str), rows["value"].to_numpy(dtype=float)
        runs += by_process(run, *gather_counts(run, counted, names, values))
    return [*runs, replace(run, activity=None if len(counted) else _activity(path, database, run.file_notes))]


def read_database(path: Path) -> list[Run]:
    """Empty if the database is of another kind."""
    with open_database(path) as database:
        try:
            return _runs(path, database)
        except msgspec.DecodeError as error:
            raise DamagedError(f"{path} is damaged ({error}). Copy or capture it again.") from None

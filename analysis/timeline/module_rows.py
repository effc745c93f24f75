"""GPU time and idle time by the innermost of a model's modules."""

from typing import Any

import numpy as np
import pandas as pd

from stallwise.analysis.intervals import Ints
from stallwise.analysis.operators.generated import generated_family
from stallwise.analysis.timeline.activities import Activity, part_of_training
from stallwise.analysis.timeline.arithmetic import SUMS, counted_work, roofline_pct
from stallwise.analysis.timeline.charges import gpu_charges, idle_charges
from stallwise.analysis.timeline.gaps import host_modules
from stallwise.analysis.timeline.modules import modules_of
from stallwise.analysis.timeline.nesting import passes_of
from stallwise.analysis.timeline.scope import Scope
from stallwise.analysis.timeline.work import chosen, looked_up
from stallwise.schemas.counters import Device
from stallwise.schemas.program import ModuleTime
from stallwise.schemas.timeline import NO_ROW, Timeline

OPTIMIZER, COMMUNICATION, NO_MODULE = "(optimizer)", "(communication)", "(no module)"
UNLINKED, UNRECORDED = "(backward, module unknown)", "(host not recorded)"
COMPILED = (
    "Under torch.compile the layers are fused, so a compiled module is one row with all that it holds. "
    "For its layers, run the program once with TORCH_COMPILE_DISABLE=1 in `env`."
)


def is_compiled(scope: Scope) -> bool:
    """Whether Inductor's kernels run inside a module."""
    work = gpu_charges(scope)
    names = scope.timeline.gpu_ops["name"].take(work.index[work["module"] != NO_ROW].to_numpy())
    return any(map(generated_family, names.dropna().unique()))


def _instance(timeline: Timeline, stack: int, module: int) -> tuple[object, ...]:
    """The path of one module among its like. Where modules have no names, the stack tells them apart."""
    if module == NO_ROW:
        return ()
    modules = modules_of(timeline)
    return modules.instances_in(timeline.stacks[stack] if stack != NO_ROW else ()) or modules.paths[module]


def _visits(instances: list[tuple[object, ...]], codes: Ints) -> Ints:
    """A number that a module's own launches share for as long as the host stays inside it."""
    depths, found = np.array([*map(len, instances)], np.int64)[codes], np.zeros(len(codes), np.int64)
    for depth in np.unique(depths).tolist():
        inside = pd.factorize(pd.Series([each[:depth] for each in instances], dtype=object))[0][codes]
        found = np.where(depths == depth, np.cumsum(np.diff(inside, prepend=NO_ROW) != 0), found)
    return found


def _calls(timeline: Timeline, work: pd.DataFrame) -> "pd.Series[float]":
    """By module, inferred from the order of the launches, because no capture records the calls themselves."""
    is_placed = (work["stack"] != NO_ROW) | (work["module"] != NO_ROW)
    work = chosen(work, is_placed & (timeline.gpu_ops["kind"].to_numpy()[work.index] == "kernel"))
    modules = np.where(work["backward"], NO_ROW, work["module"])
    codes, pairs = pd.MultiIndex.from_arrays([work["stack"], modules]).factorize()
    instances = [_instance(timeline, *pair) for pair in pairs]
    launches = work.assign(
        module=modules,
        instance=pd.factorize(pd.Series(instances, dtype=object))[0][codes],
        kernel=pd.factorize(timeline.gpu_ops["name"].to_numpy()[work.index])[0],
        visit=_visits(instances, codes),
    )
    visits = launches.groupby(["module", "instance", "visit"])["count"].agg(["sum", "size"])
    # A visit with fewer launches than usual is a piece of a call, of which the rest was recorded elsewhere.
    usual = visits["size"].groupby(level=[0, 1]).transform("median")
    entries = (visits["sum"] / visits["size"].clip(lower=usual)).groupby(level=[0, 1]).sum()
    # One that is called again at once, as a recurrent cell is, shows it by repeating all of its kernels.
    repeats = launches.groupby(["module", "instance", "stack", "kernel"])["count"].sum().groupby(level=[0, 1]).min()
    holders = [outer for module in np.unique(modules).tolist() for outer in modules_of(timeline).lineage(module)[:-1]]
    calls = entries.where(entries.index.isin(holders, level=0), entries.clip(lower=repeats))
    return calls.groupby(level=0).sum().drop(NO_ROW, errors="ignore")


def _work_by_name(scope: Scope, device: Device) -> pd.DataFrame:
    timeline, work, modules = scope.timeline, counted_work(scope, device), modules_of(scope.timeline)
    is_linked = looked_up(passes_of(timeline).forward, work["operator"].to_numpy()) != NO_ROW
    choices: list[tuple[Any, Any]] = [
        (work["family"] == "optimizer", OPTIMIZER),
        (work["module"] != NO_ROW, modules.names[work["module"]]),
        (work["family"] == "communication", COMMUNICATION),
        (work["backward"] & ~is_linked, UNLINKED),
        ((work["stack"] == NO_ROW) & (work["operator"] == NO_ROW), UNRECORDED),
    ]
    names = np.select([when for when, _ in choices], [then for _, then in choices], NO_MODULE)
    sums = work.assign(backward_us=work["gpu_us"] * work["backward"]).groupby(names)[[*SUMS, "backward_us"]].sum()
    calls = _calls(timeline, work)
    return sums.assign(calls=calls.groupby(modules.names[calls.index]).sum())


def _idle_by_name(scope: Scope) -> "pd.Series[float]":
    idle = idle_charges(scope)
    doing = part_of_training(scope.timeline, idle["stack"].to_numpy())
    names = modules_of(scope.timeline).names[host_modules(scope, idle)]
    names = np.where(doing == Activity.OPTIMIZER, OPTIMIZER, np.where(pd.isna(names), NO_MODULE, names))
    return idle["idle_us"].groupby(names).sum()


def module_rows(scope: Scope, device: Device) -> list[ModuleTime]:
    """Of the analysed process, those that cost most first. There are none if no work in scope has a module."""
    modules = modules_of(scope.timeline)
    if not modules.paths:
        return []
    kinds = {name: path[-1].kind for name, path in zip(modules.names, modules.paths, strict=False)}
    sums = _work_by_name(scope, device)
    if not sums.index.isin(kinds).any():
        return []

    def row_of(sums: Any) -> ModuleTime:
        kind = kinds.get(sums.Index)
        return ModuleTime(
            module=sums.Index,
            kind=None if kind == sums.Index.rpartition(".")[2] else kind,
            calls=round(sums.calls) or None,
            forward_us=max(sums.gpu_us - sums.backward_us, 0.0),
            backward_us=sums.backward_us,
            idle_us=sums.idle_us,
            roofline_pct=roofline_pct(sums),
        )

    rows = map(row_of, sums.join(_idle_by_name(scope), how="outer").fillna(0.0).itertuples())
    return sorted(rows, key=lambda row: -row.total_us)

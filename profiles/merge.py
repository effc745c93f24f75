"""Reads a capture of ours: the survey's launches, with the deep pass attached to the launch that it repeats."""

from dataclasses import replace
from pathlib import Path

import pandas as pd

from stallwise.analysis.launches.ranks import infer_ranks, ranks_of
from stallwise.analysis.launches.selection import size_of
from stallwise.analysis.launches.validation import checked
from stallwise.analysis.launches.window import in_window
from stallwise.backends.loads import with_load_times
from stallwise.backends.registry import read_capture
from stallwise.profiles.store import Manifest
from stallwise.schemas.capture import DeepPass, Target
from stallwise.schemas.profile import Profile


def read_profile(path: Path, own: bool = True) -> Profile:
    return with_load_times(infer_ranks(checked(read_capture(path, own))), path)


def _nearest(launches: pd.DataFrame, target: Target) -> int:
    other_shape = (launches["grid"] != target.grid).astype(int) + (launches["block"] != target.block)
    distance = (launches["duration_us"] - (target.duration_us or 0)).abs()
    misses = pd.DataFrame({"rank": launches["rank"] != target.rank, "shape": other_shape, "time": distance})
    return int(misses.sort_values(["rank", "shape", "time"]).index[0])


def _surveyed_row(profile: Profile, launch: pd.DataFrame, target: Target, surveyed: int) -> int:
    """The survey's row for a launch of the deep pass. A shape that it never saw is added after all `surveyed` rows."""
    grid, block, rank = launch.iloc[0][["grid", "block", "rank"]]
    known = profile.launches
    if target.rank is None or pd.isna(rank):
        rank = target.rank
    elif rank != target.rank:
        profile.notes.append(f"Rank {target.rank}'s launch was missed; one of rank {rank:.0f} was collected instead.")
    if isinstance(grid, str) and target.grid and not _same_size(grid, target.grid, block, target.block):
        profile.notes.append(
            f"The chosen launch (grid {target.grid}, block {target.block}) did not come again. "
            f"The nearest one was collected in its place (grid {grid}, block {block})."
        )
    elif rank == target.rank:
        return target.launch
    same_shape_rows = known[(known["kernel"] == target.kernel) & (known["grid"] == grid) & (known["block"] == block)]
    same_shape_rows = same_shape_rows if rank is None else same_shape_rows[same_shape_rows["rank"] == rank]
    if len(same_shape_rows):
        return int(same_shape_rows.index[len(same_shape_rows) // 2])
    row = max(surveyed, int(known.index.max()) + 1)
    added = launch.assign(kernel=target.kernel, rank=float("nan") if rank is None else rank)
    profile.launches = pd.concat([known, added.set_axis([row])])
    return row


def _same_size(grid: str, wanted_grid: str, block: str | None, wanted_block: str | None) -> bool:
    """Compares totals, because AMD's counter files do not give the three dimensions."""
    return size_of(grid) == size_of(wanted_grid) and size_of(block) == size_of(wanted_block)


def _attach(profile: Profile, deep: Profile, target: Target, surveyed: int) -> None:
    suffix = deep.device.traits.symbol_suffix
    own = [each for each in deep.measurements if each.kernel.removesuffix(suffix) == target.kernel.removesuffix(suffix)]
    if not own and len({each.kernel for each in deep.measurements}) == 1:
        own = deep.measurements  # the profiler was told the kernel; its files just name it otherwise
    rank = target.rank if ranks_of(deep.launches) in ([], [target.rank]) else None
    own = [replace(each, kernel=target.kernel, rank=rank) for each in own]
    profile.measurements[:0] = [each for each in own if each.launch is None]
    if rows := [each.launch for each in own if each.launch is not None]:
        row = _nearest(deep.launches.loc[rows], target)
        repeated = _surveyed_row(profile, deep.launches.loc[[row]], target, surveyed)
        chosen = [replace(each, launch=repeated) for each in own if each.launch == row]
        further = [replace(each, launch=None) for each in own if each.launch not in (row, None)]
        profile.measurements[:0] = chosen
        profile.measurements += [each for each in further if each.read_trace]
    known = {name: value for name, value in profile.device if value is not None}
    profile.device = deep.device.model_copy(update=known)
    profile.notes += deep.notes


def _collected(manifest: Manifest, survey: Profile) -> set[str]:
    """Where no kernel was collected, the manifest's notes say why."""
    if manifest.depth != "full":
        return set()
    return {manifest.target.kernel} if manifest.target else set(survey.launches["kernel"].unique())


def read_stored(folder: Path, manifest: Manifest, survey: Profile | None = None) -> Profile:
    survey = survey or read_profile(folder / manifest.survey[0])
    chosen = in_window(survey, manifest.window)
    profile = replace(
        chosen,
        measurements=list(chosen.measurements),
        settings={**chosen.settings, **manifest.settings},
        notes=[*manifest.notes, *chosen.notes],
        collected=_collected(manifest, survey),
    )
    if target := manifest.target:
        for deep in (DeepPass(target=target, parts=manifest.deep), *manifest.further_ranks):
            for part in deep.parts:
                _attach(profile, checked(read_capture(folder / part, own=True)), deep.target, len(survey.launches))
        if manifest.memcpy_gbps:
            profile.memcpy_gbps = {target.kernel: manifest.memcpy_gbps}
    return profile

"""A job's ranks: telling them apart, looking at some of them, and how the time is spread over them."""

from collections.abc import Sequence
from dataclasses import replace

import pandas as pd

from stallwise.analysis.launches.names import is_collective
from stallwise.analysis.launches.window import with_launches
from stallwise.schemas.errors import InputError
from stallwise.schemas.kernels import RankRow, Spread
from stallwise.schemas.profile import Profile

RANKS_NAMED = 16


def ranks_of(launches: pd.DataFrame) -> list[int]:
    return sorted(map(int, launches["rank"].dropna().unique()))


def infer_ranks(profile: Profile) -> Profile:
    """Processes that take turns on the same kernels are a job's ranks. Programs run one after the other are not."""
    launches = profile.launches
    if launches["rank"].notna().any() or launches["process"].nunique() < 2:
        return profile
    rows = launches.index.to_series().groupby(launches["process"])
    side_by_side = rows.min().max() < rows.max().min()
    if not side_by_side or launches.groupby("kernel")["process"].nunique().max() < rows.ngroups:
        return profile
    note = (
        f"Ranks are inferred: {rows.ngroups} processes ran the same kernels side by side, and the capture does not "
        "give their ranks. They are numbered by process id, which may differ from the job's own numbers."
    )
    ranked = launches.assign(rank=launches["process"].rank(method="dense") - 1)
    ranks = {
        int(process): int(rank) for process, rank in ranked[["process", "rank"]].dropna().drop_duplicates().to_numpy()
    }
    timeline = profile.timeline and replace(profile.timeline, ranks=ranks)
    return replace(profile, launches=ranked, timeline=timeline, notes=[*profile.notes, note])


def only_ranks(profile: Profile, ranks: Sequence[int]) -> Profile:
    """Launches keep their numbers. A capture without ranks counts as rank 0."""
    known = ranks_of(profile.launches)
    if absent := sorted(set(ranks) - set(known or [0])):
        named = ", ".join(map(str, known[:RANKS_NAMED])) + (", ..." if len(known) > RANKS_NAMED else "")
        remedy = f"Its ranks are {named}; pass one of them." if known else "It shows no ranks; leave `ranks` out."
        raise InputError(f"The capture has no launch of rank {absent[0]}. {remedy}")
    if set(known) <= set(ranks):
        return profile
    timeline = profile.timeline
    own_work = timeline.gpu_ops["process"].map(timeline.ranks).isin(ranks).to_numpy() if timeline else None
    narrowed = with_launches(profile, profile.launches[profile.launches["rank"].isin(ranks)], own_work)
    measurements = [each for each in narrowed.measurements if each.launch is not None or each.rank in (None, *ranks)]
    notes = [f"This answer is about rank {', '.join(map(str, sorted(set(ranks))))}, of {len(known)} ranks."]
    if any(each.launch is None and each.rank is None and (each.read_code or each.read_trace) for each in measurements):
        notes.append("Costs by instruction are pooled over all ranks that were sampled or traced.")
    return replace(narrowed, measurements=measurements, notes=[*notes, *profile.notes], job=profile.job or timeline)


def spread(launches: pd.DataFrame) -> Spread | None:
    """Of one kernel. Means, unlike totals, hold when the survey ended some ranks earlier than others."""
    by_rank = launches.dropna(subset="duration_us").groupby("rank")
    means = by_rank["duration_us"].sum() / by_rank["calls"].sum()
    if means.empty:
        return None
    slowest = int(means.index[int(means.argmax())])
    return Spread(ranks=len(means), min_mean_us=means.min(), max_mean_us=means.max(), slowest_rank=slowest)


def rank_rows(profile: Profile, kernels: Sequence[str]) -> list[RankRow]:
    """The slowest first. That goes by compute: the rank with most time in communication is the one that waits."""
    launches = profile.launches.dropna(subset="rank")
    launches = launches[launches["kernel"].isin(kernels)]
    collectives = [name for name in launches["kernel"].unique() if is_collective(name)]
    rows = []
    for rank in ranks_of(timed := launches.dropna(subset="duration_us")):
        own = timed[timed["rank"] == rank]
        talking = own["kernel"].isin(collectives)
        rows.append(
            RankRow(
                rank=rank,
                launches=int(own["calls"].sum()),
                compute_us=float(own["duration_us"][~talking].sum()),
                communication_us=float(own["duration_us"][talking].sum()) if collectives else None,
            )
        )
    return sorted(rows, key=lambda row: -row.compute_us)

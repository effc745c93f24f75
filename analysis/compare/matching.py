"""Finding, in a second profile, the kernel and the launch that correspond to one in the first."""

from itertools import accumulate

import pandas as pd

from stallwise.analysis.launches.names import function_name, is_collective
from stallwise.analysis.launches.selection import Subject, median_launch, ranking, select, typical_launches
from stallwise.schemas.errors import InputError
from stallwise.schemas.profile import Profile
from stallwise.schemas.units import first_few

NAMES_CHARACTERS = 220  # with these the message fits in a warning, whose cut would splice two names


def counterpart(before: Subject, after: Profile, notes: list[str]) -> str:
    """By full name, else by function name, else the only kernel that is new."""
    old, new = ranking(before.profile).short, ranking(after).short
    if before.kernel in new:
        return before.kernel
    added = [name for name in new if name not in old and not is_collective(name)]
    same_function = [name for name in added if function_name(name) == function_name(before.kernel)]
    if len(same_function) > 1:  # templates, which their short names tell apart by the operation
        same_function = [name for name in same_function if new[name].partition("#")[0] == before.name.partition("#")[0]]
    if len(same_function) == 1:
        return same_function[0]
    if len(added) == 1 and sum(name not in new for name in old) == 1:
        notes.append(f"{before.name} is gone and {new[added[0]]} is new, so it is taken to be the same kernel renamed.")
        return added[0]
    names = [new[name] for name in added or new]
    fitting = sum(end <= NAMES_CHARACTERS for end in accumulate(len(name) + len(", ") for name in names))
    choices = first_few(names, fitting, counted=True)
    raise InputError(f"{before.name} is not in `after`. Name its counterpart with after_kernel, one of: {choices}.")


def of_shape(launches: pd.DataFrame, subject: Subject) -> pd.DataFrame:
    for column, size in (("grid", subject.grid), ("block", subject.block)):
        launches = launches[launches[column] == size] if size else launches
    return launches


def same_shape(after: Subject, before: Subject) -> Subject:
    """A kernel that is launched in several sizes on both sides is compared in the same one."""
    same_shape_rows = of_shape(after.launches, before)
    both_have_both = len(same_shape_rows) and len(of_shape(before.launches, after))
    if (after.grid, after.block) == (before.grid, before.block) or not both_have_both:
        return after
    return select(after.profile, after.kernel, median_launch(typical_launches(same_shape_rows)))

"""PyTorch's engine wraps each backward function in an operator of its own, which stands for it."""

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from stallwise.backends.timelines.nesting import Rows
from stallwise.schemas.timeline import NO_ROW

_WRAPPER = "autograd::engine::evaluate_function"


def wrappers_among(operators: pd.DataFrame) -> NDArray[np.bool_]:
    codes, names = pd.factorize(operators["name"].to_numpy())
    return np.array([*(name.startswith(_WRAPPER) for name in names), False])[codes]


def with_wrapper(rows: Rows, parents: Rows, is_wrapper: NDArray[np.bool_]) -> Rows:
    """For the rows of some backward functions, their wrappers' where they have one."""
    above = parents[rows]
    return np.where((above != NO_ROW) & is_wrapper[above] & ~is_wrapper[rows], above, rows)

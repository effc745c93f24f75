"""Whether a difference could be rounding that training has amplified.

Two runs whose arithmetic differs only in its order agree at first and then part. So do two with slightly different
learning rates. The log cannot tell these apart, so such a candidate is neither wrong nor checked.
"""

import numpy as np

from stallwise.trials.commands.labels import Role, label_before
from stallwise.trials.commands.printed import Printed
from stallwise.trials.standalone.tolerances import FLOAT32

# The largest share by which the first differing value may be off:
AFTER_UNSEEN_STEPS = 0.02  # where it is the first of its series, printed after many steps
AFTER_A_MATCH = 0.05
AFTER_LONG_AGREEMENT = 0.5  # one flipped sign or maximum is enough, and other training would have shown sooner
WITHOUT_A_LABEL = 0.003
LEAP = 100  # how much faster than so far a difference may grow in the last line
MANY_STEPS = 10
LEAST_SERIES = 3


def _follows(steps: int, old: Printed, first: int) -> bool:
    """Whether the number's line says that so many steps are done."""
    counters = np.flatnonzero((old.lines == old.lines[first]) & (old.roles == Role.COUNTER))[:2]
    return any(old.values[at] >= steps or "epoch" in old.label_texts[old.labels[at]].lower() for at in counters)


def may_be_drift(old: Printed, new: Printed, first: int, count: int) -> bool:
    """`first` is the first number beyond the tolerance, among the `count` that correspond."""
    if (np.isfinite(old.values[:count]) != np.isfinite(new.values[:count])).any():
        return False
    series = np.flatnonzero((old.labels[:count] == old.labels[first]) & (old.roles[:count] == old.roles[first]))
    expected, got, at = old.values[series], new.values[series], int(np.searchsorted(series, first))
    with np.errstate(all="ignore"):
        size = max(abs(expected[at]), np.median(np.abs(expected[at : at + 2 * LEAST_SERIES])))
        errors, digit = np.nan_to_num(np.abs(got - expected) / size), old.last_digit[first] / size
    onset, earlier, later = errors[at], errors[:at], errors[at + 1 :]
    label = label_before(old.label_texts[old.labels[first]])
    is_a_loss = bool(label and label.role == Role.EVOLVING)  # or an accuracy, which may be a count
    evolves = old.roles[first] == Role.EVOLVING and bool(is_a_loss or digit)
    if len(later) and (got[max(at - 1, 0) :] == got[at]).all() and later.max() > 2.5 * digit:
        return False  # it has stopped learning
    if evolves and at and onset <= 1.5 * digit:
        return True
    if len(later) and np.mean(later > 0) < 0.5:
        return False  # runs that have parted do not meet again
    if not evolves:
        grows = len(later) >= LEAST_SERIES and later.max() > 10 * onset
        return bool(at and digit and grows and onset <= (AFTER_A_MATCH if earlier.any() else WITHOUT_A_LABEL))
    if not at:
        is_late = _follows(MANY_STEPS, old, first) or (old.roles[:first] == Role.EVOLVING).sum() >= LEAST_SERIES
        return bool(is_a_loss and is_late and onset <= AFTER_UNSEEN_STEPS)
    if earlier.any() or (len(later) and at >= LEAST_SERIES and _follows(MANY_STEPS * LEAST_SERIES, old, first)):
        return bool(onset <= AFTER_LONG_AGREEMENT)
    unseen = max(digit, FLOAT32.epsilon)
    likely = AFTER_A_MATCH if len(later) else LEAP * unseen * (unseen / FLOAT32.epsilon) ** (1 / at)
    return bool(onset <= min(likely, AFTER_A_MATCH))

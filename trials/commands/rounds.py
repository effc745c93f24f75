"""One candidate's rounds against the baseline: which of them count, and how far their times can be trusted."""

import math
from dataclasses import dataclass
from statistics import median

from stallwise.schemas.benchmark import BenchmarkVerdict, RunNoise, Trial
from stallwise.schemas.units import format_duration
from stallwise.trials.commands.steps import Paired

# How much slower one process of the same code can be than another: in the host's part of its time, and in the rest.
HOST_OFFSET, OTHER_OFFSET = 1.45, 1.08
LONG_RUN_US = 5e6  # so long a first run is too dear to be only a warm-up
COLD = 1.1  # times the later runs
NOTABLE_MOVED_SHARE = 0.25
NOTABLE_CHANGE = 0.05


@dataclass(frozen=True)
class Round:
    runs_us: tuple[float, float]  # the baseline's, and the candidate's
    cpu_us: tuple[float, float]
    steps: Paired | None = None
    is_first: bool = False

    @property
    def times_us(self) -> tuple[float, float]:
        return (self.steps.old.step_us, self.steps.new.step_us) if self.steps else self.runs_us

    @property
    def host_share(self) -> float:
        """Of the slower side, which is the one that a slow host would have made so."""
        side = int(self.times_us[1] > self.times_us[0])
        if self.steps:
            return (self.steps.old, self.steps.new)[side].host_share
        return min(self.cpu_us[side] / self.runs_us[side], 1)


def counted(rounds: list[Round]) -> list[Round]:
    """A first run may fill caches. It counts where runs are long, unless later ones show that it did."""
    if not rounds or not (first := rounds[0]).is_first:
        return rounds
    later = rounds[1:]
    was_cold = len(later) > 1 and any(
        first.times_us[side] > COLD * median(each.times_us[side] for each in later) for side in (0, 1)
    )
    return later if was_cold or max(first.runs_us) < LONG_RUN_US else rounds


def process_offset(host_share: float) -> float:
    """The log ratio by which two processes of the same code may differ."""
    return max(-math.log(1 - min(host_share, 1 - 1 / HOST_OFFSET)), math.log(OTHER_OFFSET))


def enter_times(trial: Trial, rounds: list[Round]) -> None:
    trial.baseline_times_us, trial.times_us = ([each.times_us[side] for each in rounds] for side in (0, 1))
    if not rounds:
        return
    errors = [each.steps.error for each in rounds if each.steps]
    trial.noise = RunNoise(offset=process_offset(max(each.host_share for each in rounds)), error=median(errors or [0]))
    if steps := rounds[-1].steps:
        trial.launches, trial.kernels = steps.new.launches, steps.new.kernels


def outside_the_steps(rounds: list[Round], verdict: BenchmarkVerdict) -> tuple[str | None, str | None]:
    """A doubt and a remark, where the rest of the run tells against what the steps show."""
    if not (pairs := [each.steps for each in rounds if each.steps]) or verdict not in ("faster", "same", "slower"):
        return None, None
    moved_us, step_us = median(each.moved_us for each in pairs), median(each.old.step_us for each in pairs)
    saved_us = median(each.old.step_us - each.new.step_us for each in pairs)
    grew = "grew" if moved_us > 0 else "shrank"
    if verdict == "same":
        share, notable = abs(moved_us) / step_us, NOTABLE_CHANGE
        moved = f"GPU work outside its steps {grew} by {share:.0%} of their time"
    else:
        share, notable = moved_us / saved_us if saved_us else 0.0, NOTABLE_MOVED_SHARE
        moved = f"GPU work outside its steps {grew} by {share:.0%} of what they {'saved' if saved_us > 0 else 'lost'}"
    step = {"faster": "shorter", "same": "as long", "slower": "longer"}[verdict]
    if verdict != "same" and share >= 1 - NOTABLE_MOVED_SHARE:
        return f"Its step is {step}, but {moved}. If that is one-time work, run more steps.", None
    if share >= notable:
        return None, f"its step is {step}, but {moved}."
    old_us, new_us = zip(*(each.runs_us for each in rounds), strict=True)
    longer, shorter = min(new_us) > (1 + NOTABLE_CHANGE) * max(old_us), min(old_us) > (1 + NOTABLE_CHANGE) * max(new_us)
    if (longer and verdict != "slower") or (shorter and verdict != "faster"):
        times = f"{format_duration(median(new_us))} against {format_duration(median(old_us))}"
        return None, f"its step is {step}, but its whole run is {'longer' if longer else 'shorter'}, {times}."
    return None, None

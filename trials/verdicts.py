"""Whether a candidate is faster, from its time and the baseline's in each round."""

from typing import NamedTuple

from stallwise.schemas.benchmark import BenchmarkVerdict, TimedBy, Trial
from stallwise.trials.standalone.sign_test import SAME_WITHIN, Gain, gain_of, gain_of_runs

# Two processes with the same code differ by their memory's layout alone, which no number of rounds averages out.
LEAST_GAIN: dict[TimedBy, float] = {"gpu": 0.015, "step": 0.02, "run": 0.03, "host": 0.05}


class Judgement(NamedTuple):
    verdict: BenchmarkVerdict
    reason: str | None = None
    gain: Gain | None = None


def judge(trial: Trial, timed_by: TimedBy, candidates: int) -> Judgement:
    if trial.failure:
        return Judgement(trial.failure, trial.reason)
    rounds, noise = (trial.baseline_times_us, trial.times_us, candidates), trial.noise
    if not (gain := gain_of_runs(*rounds, noise.offset, noise.error) if noise else gain_of(*rounds)):
        return Judgement("undecided", trial.doubt or "Fewer than two rounds were timed. Use a smaller input.")
    return judge_gain(gain, trial.timed_by or timed_by, trial.doubt)


def judge_gain(gain: Gain, timed_by: TimedBy, doubt: str | None = None) -> Judgement:
    if doubt:
        return Judgement("undecided", doubt, gain)
    if gain.low >= 1 / (1 + SAME_WITHIN) and gain.high <= 1 + SAME_WITHIN:
        return Judgement("same", None, gain)
    least = 1 + LEAST_GAIN[timed_by]
    if gain.low > least:
        return Judgement("faster", None, gain)
    if gain.high < 1 / least:
        return Judgement("slower", None, gain)
    reason = (
        f"After {gain.rounds} rounds the gain lies between {gain.low:.3f}x and {gain.high:.3f}x: "
        f"neither within {SAME_WITHIN:.0%} of the baseline nor more than {100 * (least - 1):.3g}% from it."
    )
    return Judgement("undecided", reason, gain)

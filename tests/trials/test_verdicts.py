"""The verdicts' error rates, by seeded simulation."""

from collections import Counter

import numpy as np
import pytest

from stallwise.schemas.benchmark import Trial
from stallwise.trials.standalone.sign_test import gain_of
from stallwise.trials.verdicts import judge

NOISES = {
    "steady": lambda random, rounds: np.exp(random.normal(0, 0.01, rounds)),
    "noisy": lambda random, rounds: np.exp(random.normal(0, 0.2, rounds)),
    "bursts": lambda random, rounds: np.exp(random.normal(0, 0.03, rounds)) * random.choice([1, 1, 2, 5], rounds),
    "two_speeds": lambda random, rounds: np.exp(random.normal(0, 0.02, rounds)) * random.choice([1, 1.6], rounds),
}


def verdicts(gain, noise, rounds, timed_by="gpu", tries=500, candidates=1):
    random = np.random.default_rng(1)
    counts = Counter()
    for _ in range(tries):
        drift = np.linspace(1, 1.5, rounds)
        old, new = (200 * drift * NOISES[noise](random, rounds) / speed for speed in (1, gain))
        counts[judge(Trial(times_us=list(new), baseline_times_us=list(old)), timed_by, candidates).verdict] += 1
    return counts


@pytest.mark.parametrize("noise", NOISES)
@pytest.mark.parametrize("rounds", [15, 40, 200])
def test_equal_work_is_never_faster_or_slower(noise, rounds):
    assert set(verdicts(1, noise, rounds)) <= {"same", "undecided"}


@pytest.mark.parametrize("rounds", [2, 3, 5, 8])
def test_few_rounds_decide_a_large_gap_and_no_other(rounds):
    assert set(verdicts(1, "steady", rounds, "run")) == {"undecided"}
    assert set(verdicts(2, "steady", rounds, "run")) == {"faster"}
    assert set(verdicts(0.5, "steady", rounds, "run")) == {"slower"}


@pytest.mark.parametrize("candidates", [1, 16])
def test_five_percent_on_a_steady_gpu_is_found(candidates):
    assert set(verdicts(1.05, "steady", 30, candidates=candidates)) == {"faster"}


def test_same_needs_a_narrow_interval():
    assert verdicts(1, "steady", 60)["same"] == 500
    assert verdicts(1, "noisy", 60)["same"] == 0
    assert verdicts(1.03, "steady", 60)["same"] == 0


def test_the_interval_is_the_sign_tests_and_widens_with_the_candidates():
    trial = Trial(baseline_times_us=list(range(1, 21)), times_us=[1] * 20)
    # P(at most 2 of 20 on one side) is 0.0004 both ways, and P(at most 1) is 0.00004.
    assert gain_of(trial.baseline_times_us, trial.times_us, 1)[1:3] == pytest.approx((3, 18))
    assert gain_of(trial.baseline_times_us, trial.times_us, 16)[1:3] == pytest.approx((2, 19))


def test_a_doubt_or_a_single_round_allows_no_verdict():
    times = {"baseline_times_us": [9] * 30, "times_us": [1] * 30}
    assert judge(Trial(**times, doubt="Another process"), "gpu", 1)[:2] == ("undecided", "Another process")
    assert judge(Trial(baseline_times_us=[9, 9], times_us=[1, 0]), "gpu", 1).verdict == "undecided"

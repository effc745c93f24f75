"""The order and the number of a benchmark's runs, with made-up runs on a made-up clock."""

from itertools import chain, cycle, repeat
from types import SimpleNamespace

import numpy as np
import pytest
from support.timelines import Program

from stallwise.hosts.local import Host
from stallwise.schemas.benchmark import Tolerance
from stallwise.trials.commands import contest
from stallwise.trials.commands.runner import CommandFailed, Run
from stallwise.trials.verdicts import judge


@pytest.fixture
def bench(tmp_path, monkeypatch):
    """A program is a function that gives a run's seconds and what it prints, and perhaps its profile.

    The first is the baseline.
    """

    def play(*programs, on_cpu=1.0, output="stdout", gpu=None):
        order, clock = [], [0.0]

        def run(argv, collector=None):
            order.append(argv[0])
            try:
                seconds, text, *profile = programs[int(argv[0])]()
            except TimeoutError:
                runner.host.overruns, runner.host.timed_out = runner.host.overruns + 1, True
                raise CommandFailed("It had not ended.") from None
            clock[0] += seconds
            if output:
                (tmp_path / "printed").write_text(text)
            return Run(1e6 * seconds, 1e6 * seconds * on_cpu, tmp_path / "printed", *profile)

        monkeypatch.setattr(contest, "time", SimpleNamespace(monotonic=lambda: clock[0]))
        commands = [[str(number)] for number in range(1, len(programs))]
        monkeypatch.setattr(contest, "read_profile", lambda profile: profile)
        runner = SimpleNamespace(host=Host(), run=run, record=run)
        trials = contest.run_commands(["0"], commands, output, Tolerance(), gpu, runner)
        verdicts = [judge(trial, trials.timed_by, len(commands)).verdict for trial in trials.candidates]
        return SimpleNamespace(verdicts=verdicts, order="".join(order), trial=trials.candidates[0], notes=trials.notes)

    return play


def program(seconds, *texts, first_s=None):
    """It prints the texts in turn, and then stays with the last."""
    printed, times = chain(texts, repeat(texts[-1] if texts else "PASS")), chain([first_s or seconds], repeat(seconds))
    return lambda: (next(times), next(printed))


def test_rounds_alternate_their_order(bench):
    assert bench(program(0.2), program(0.1)).order.startswith("01" + "1001" * 4)
    assert bench(program(0.2), program(0.1), program(0.1)).order.startswith("012" + "201102" * 4)


@pytest.mark.parametrize(("seconds", "verdict"), [(12, "faster"), (20, "same"), (35, "slower")])
def test_long_runs_are_judged_from_two_a_side(bench, seconds, verdict):
    played = bench(program(20), program(seconds))
    assert (played.verdicts, played.order, played.trial.checked) == ([verdict], "0110", True)


def test_a_gap_that_a_slow_host_could_explain_takes_more_rounds(bench):
    busy, waiting = (bench(program(24), program(20), on_cpu=share) for share in (1, 0.05))
    assert busy.verdicts == waiting.verdicts == ["faster"]
    assert (len(busy.order), len(waiting.order)) == (12, 4)


def test_a_first_run_that_fills_a_cache_is_no_gain_and_no_loss(bench):
    assert bench(program(20, first_s=60), program(20)).verdicts == ["same"]
    played = bench(program(20), program(10, first_s=60))
    assert (played.verdicts, len(played.order), played.trial.times_us) == (["faster"], 6, [10e6, 10e6])


@pytest.mark.parametrize("speeds", [[1, 1.4], [1, 1, 1, 1.25], np.linspace(1, 1.4, 9)])
def test_a_copy_is_never_faster_however_its_processes_differ(bench, speeds):
    random = np.random.default_rng(0)

    def copy():
        return 20 * random.choice(speeds) * random.normal(1, 0.005), ""

    assert {bench(copy, copy, output=None).verdicts[0] for _ in range(300)} <= {"same", "undecided"}


def test_two_runs_that_agree_by_chance_convict_no_one(bench):
    played = bench(program(1, "loss 2.31", "loss 2.31", "loss 2.31", "loss 2.34", "loss 2.33"), program(1, "loss 2.34"))
    assert played.verdicts == ["same"]


def test_a_difference_is_confirmed_as_time_allows(bench):
    quick, long = (bench(program(seconds, "sum 2.5"), program(seconds, "sum 9.5")) for seconds in (0.1, 60))
    assert (quick.verdicts, quick.order) == (["wrong"], "01" + "0" * 7)
    assert (long.verdicts, long.order) == (["wrong"], "0100")


def test_only_a_candidates_first_run_may_say_more(bench):
    once, always = program(1, "Compiling\nsum 2.5", "sum 2.5"), program(1, "No luck\nsum 2.5")
    later = program(1, "sum 2.5", "No luck\nsum 2.5", "sum 2.5")
    assert bench(program(2, "sum 2.5"), once, always, later).verdicts == ["faster", "wrong", "wrong"]


def test_a_last_digit_must_differ_again_and_again(bench):
    assert bench(program(1, "hits 70"), program(1, "hits 71")).verdicts == ["wrong"]
    once = bench(program(1, "hits 70"), program(1, "hits 71", "hits 70")).trial
    assert (once.failure, once.checked) == (None, False)
    assert "Another run matched" in once.unchecked


@pytest.mark.parametrize(("deviation", "checked"), [(0.003, True), (0.2, False)])
def test_an_unseeded_loss_is_held_to_its_spread(bench, deviation, checked):
    random = np.random.default_rng(0)

    def unseeded(seconds, loss=2.3):
        return lambda: (seconds, f"loss {random.normal(loss, deviation):.4f}")

    for _ in range(10):
        played = bench(unseeded(0.2), unseeded(0.1), unseeded(0.1, 9.9))
        assert (played.verdicts, played.trial.checked) == (["faster", "wrong"], checked)


GPU = SimpleNamespace(vendor="nvidia", name="H100")


def trainer(kernel_us=500, host_us=(10,), stall_us=0, evaluation_us=0, jitter=0.01, seed=0):
    """Each run takes the next of `host_us`, and every tenth step stalls."""
    random, hosts = np.random.default_rng(seed), cycle(host_us)

    def run():
        played, own_us = Program(), next(hosts)
        for step in range(80):
            played.host(own_us + stall_us * (step % 10 == 5))
            played.kernels("forward backward update", kernel_us * random.lognormal(0, jitter))
            played.sync()
        for _ in range(40 if evaluation_us else 0):
            played.kernels("embed score", evaluation_us)
            played.sync()
        return 20, "PASS", played.profile()

    return run


@pytest.mark.parametrize(
    ("old", "new", "verdict"),
    [
        ({}, {"kernel_us": 400}, "faster"),
        ({}, {}, "same"),
        ({"host_us": [9000]}, {"host_us": [3000]}, "faster"),
        ({"stall_us": 20_000}, {}, "faster"),
        ({"evaluation_us": 400}, {"kernel_us": 480, "evaluation_us": 1200}, "slower"),
        ({"evaluation_us": 1200}, {"evaluation_us": 400}, "faster"),
    ],
)
def test_mean_steps_of_all_phases_decide_from_two_runs_a_side(bench, old, new, verdict):
    played = bench(trainer(**old), trainer(**new, seed=1), gpu=GPU)
    assert (played.verdicts, played.order, played.trial.launches) == ([verdict], "0110", 3)


def test_a_host_bound_copy_is_not_faster_for_two_lucky_processes(bench):
    played = bench(trainer(host_us=[14_000, 14_000, 10_000]), trainer(host_us=[10_000, 10_000, 14_000]), gpu=GPU)
    assert played.verdicts == ["undecided"]


def test_steps_that_scatter_are_not_the_same_because_their_means_agree(bench):
    def twice(seed):
        return lambda: trainer(jitter=0.3, seed=seed)()

    played = bench(twice(0), twice(1), gpu=GPU)
    assert played.verdicts == ["undecided"]
    assert played.trial.noise.error > 0.02


def test_a_candidate_that_hangs_is_waited_for_once(bench):
    def hangs():
        raise TimeoutError

    played = bench(trainer(), hangs, gpu=GPU)
    assert (played.verdicts, played.order) == (["failed"], "01")

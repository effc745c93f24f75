"""The rules by which try_fixes chooses switches, paces their runs, and judges them."""

import math
from dataclasses import replace
from typing import get_args

import pytest

from stallwise.schemas.fixes import SwitchName
from stallwise.trials.fixes import pacing
from stallwise.trials.fixes.agreement import check
from stallwise.trials.fixes.choice import choose, combinations
from stallwise.trials.fixes.timing import gain_in
from stallwise.trials.standalone.fixes.facts import Facts
from stallwise.trials.standalone.fixes.switches import SWITCHES, Workers
from stallwise.trials.standalone.tolerances import BFLOAT16, FLOAT32
from stallwise.trials.verdicts import judge_gain

CONVOLUTIONAL = Facts(
    step_end="update",
    step_s=0.06,
    shares={"model": 0.95, "optimizer": 0.01, "loading": 0.0, "other": 0.04},
    models=["Net"],
    float32=True,
    convolutions=True,
    settings=dict.fromkeys(["tf32", "channels_last", "compile", "graphs", "fused_optimizer", "cudnn_benchmark"], False),
    optimizer="SGD",
    workers=14,
    queued_batches=28,
    pinned=True,
    batches_per_step=1,
    gpu="a GPU",
    has_tf32=True,
    has_bf16=True,
    cores=16,
)
STARVED = replace(CONVOLUTIONAL, shares={"model": 0.2, "loading": 0.8}, workers=0, queued_batches=0, launch_bound=True)


def test_the_schema_names_every_switch():
    assert set(get_args(SwitchName)) == set(SWITCHES)


@pytest.mark.parametrize(
    ("facts", "expected"),
    [
        (CONVOLUTIONAL, ["bf16", "tf32", "compile", "channels_last", "cudnn_benchmark"]),
        (
            replace(CONVOLUTIONAL, launch_bound=True, narrow=True),
            ["graphs", "compile", "channels_last", "cudnn_benchmark"],
        ),
        (replace(CONVOLUTIONAL, pinned=False, narrow=True), ["compile", "channels_last", "cudnn_benchmark", "workers"]),
        (STARVED, ["workers", "bf16", "tf32", "channels_last", "cudnn_benchmark"]),
    ],
)
def test_the_recording_picks_the_switches_that_can_matter(facts, expected):
    chosen, left_out = choose(facts, None)
    assert chosen == expected and set(left_out) == set(SWITCHES) - set(expected)


def test_a_switch_that_is_asked_for_is_run_unless_it_is_on_or_has_nothing_to_act_on():
    chosen, left_out = choose(replace(STARVED, narrow=True), ["compile", "bf16", "static_cache"])
    assert chosen == ["compile"] and "already" in left_out["bf16"] and "generate" in left_out["static_cache"]


@pytest.mark.parametrize(("cores", "ranks", "count"), [(1, None, 2), (4, None, 3), (16, None, 9), (16, 4, 3)])
def test_workers_go_by_the_need_and_the_free_cores(cores, ranks, count):
    assert Workers(replace(STARVED, cores=cores, ranks=ranks)).count == count


def test_only_the_fastest_of_those_that_compile_is_combined():
    assert combinations(["graphs", "bf16", "compile", "workers"]) == [
        ("graphs", "bf16", "workers"),
        ("graphs", "workers"),
    ]
    assert combinations(["bf16"]) == []


def test_workers_are_timed_beyond_their_queue_and_in_whole_bursts():
    assert pacing.turn_of(STARVED, ("workers",), 2) == (18, 0, 9)
    assert pacing.turn_of(STARVED, (), 2) == (1, 1, 2)


@pytest.mark.parametrize("steps", [7, 19, 48, 300])
@pytest.mark.parametrize("workers", [0, 14])
def test_the_turns_fit_into_a_short_program(steps, workers):
    facts = replace(CONVOLUTIONAL, ended=True, steps=steps, workers=workers, step_s=0.005)
    turn = pacing.turn_of(facts, (), 2)
    rounds = pacing.most_rounds(facts, turn, 2)
    assert rounds >= 2 and 2 + turn.settle + rounds * (turn.lead_in + turn.steps) <= steps


@pytest.mark.parametrize(
    ("times", "speedup", "verdict"),
    [
        ([5.0] * 16, 2, "faster"),
        ([5.0] * 15 + [90.0], 2, "faster"),  # one evaluation
        ([1.0, 1.0, 1.0, 17.0] * 4, 2, "faster"),  # bursts, whose median would say 10
        ([5.0, 5.0, 5.0, 25.0] * 4, 1, "same"),
        ([5.0, 5.0, 5.0, 45.0] * 4, 2 / 3, "slower"),
    ],
)
def test_slow_steps_count_where_they_recur(times, speedup, verdict):
    gain, step_us = gain_in([(10.0, each) for each in times])
    assert gain.speedup == pytest.approx(speedup) and step_us == pytest.approx(10 / speedup)
    assert judge_gain(gain, "step").verdict in (verdict, "undecided" if verdict == "same" else verdict)


def test_a_run_that_is_dropped_as_far_slower_is_called_slower():
    gain, _ = gain_in([(0.65, 2.1), (0.66, 4.6), (0.64, 7.0)])
    assert judge_gain(gain, "host").verdict == "slower" and gain.low < gain.speedup < gain.high < 0.5


def first_step(output=0.0, gradient=0.0, draws=(), trains=True):
    """Whose tensors are off by these shares."""

    def tensor(error):
        return {"shape": [2], "norm": math.hypot(1, error), "not_finite": 0, "values": [1.0, error]}

    return {
        "outputs": {"out": tensor(output)},
        "gradients": {"grad": tensor(gradient)} if trains else {},
        "draws": draws,
    }


@pytest.mark.parametrize(
    ("got", "precision", "disturbed", "outcome"),
    [
        (first_step(0.02, 0.1), BFLOAT16, None, "right"),
        (first_step(0.02, 0.1), FLOAT32, first_step(), "wrong"),
        (first_step(0.23, 1.5), BFLOAT16, first_step(0.2, 1.2), "right"),  # an untrained ResNet-50
        (first_step(0.23, 1.5), BFLOAT16, first_step(0.01, 0.05), "wrong"),
        (first_step(0.9, 1.5), BFLOAT16, first_step(0.9, 1.5), "wrong"),
        (first_step(0.9, 1.5), FLOAT32, first_step(0.9, 1.5), "doubt"),
    ],
)
def test_the_tolerance_fits_the_switch_and_the_model(got, precision, disturbed, outcome):
    found = check(first_step(), got, precision, precision is BFLOAT16, lambda: disturbed)
    assert ("wrong" if found.wrong else "doubt" if found.doubt else "right") == outcome


def test_inference_is_allowed_less_than_an_untrained_model():
    off = first_step(0.23, trains=False)
    assert check(first_step(trains=False), off, BFLOAT16, True, lambda: off).wrong


def test_other_random_numbers_are_no_proof_of_a_fault():
    found = check(first_step(draws=[1]), first_step(0.8, draws=[2]), FLOAT32, False, lambda: None)
    assert not found.wrong and not found.checked and "random" in found.doubt

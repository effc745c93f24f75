"""Operators, modules and findings on the collector's recordings of real training."""

import shutil

import numpy as np
import pytest

import stallwise
from stallwise.backends.nvidia.cupti.files import EVENT, Type

# FlopCounterMode's count for the products and convolutions of one step, on the recorded GPU.
FLOPS = {
    "nanogpt": 24_294_482_509_824,
    "resnet": 3_110_281_936_896,
    "lora": 2_217_880_879_104,
    "compiled": 670_014_898_176,
    "graph": 670_014_898_176,
}


@pytest.fixture(scope="module")
def by_module(with_operators):
    return {
        name: stallwise.analyze_timeline(profile=with_operators / name, group_by="module", top_n=200) for name in FLOPS
    }


def gpu_shares(reply):
    times = {row.module: row.forward_us + row.backward_us for row in reply.modules}
    return {name: time_us / sum(times.values()) for name, time_us in times.items()}


@pytest.mark.parametrize("name", FLOPS)
def test_a_steps_products_are_counted(by_module, name):
    reply = by_module[name]
    flops = sum(row.flops for row in reply.families if row.family in ("product", "convolution"))
    assert flops / reply.steps == pytest.approx(FLOPS[name], rel=0.01)


@pytest.mark.parametrize(
    ("name", "layer"),
    [
        ("nanogpt", "transformer.h.*.attn"),
        ("resnet", "layer3.*.conv2"),
        ("lora", "base_model.model.model.layers.*.mlp.up_proj"),
        ("graph", "blocks.*.attn.qkv"),
    ],
)
def test_the_time_is_spread_over_the_layers(by_module, name, layer):
    shares = gpu_shares(by_module[name])
    assert sum(share for row, share in shares.items() if row == "(optimizer)" or not row.startswith("(")) > 0.95
    assert max(shares.values()) < 0.5
    (row,) = (row for row in by_module[name].modules if row.module == layer)
    assert 0.8 < row.backward_us / row.forward_us < 3.5


def test_a_compiled_model_is_one_row_beside_its_optimiser(by_module):
    assert [name for name, share in gpu_shares(by_module["compiled"]).items() if share > 0.01] == [
        "Model",
        "(optimizer)",
    ]


@pytest.mark.parametrize(
    ("name", "words", "measured"),
    [
        ("nanogpt", "torch.bfloat16", 2.22),
        ("resnet", "torch.compile", 1.41),
        ("lora", "tf32=True to TrainingArguments", 1.45),
    ],
)
def test_the_first_finding_is_the_best_change_that_was_timed(by_module, name, words, measured):
    first = by_module[name].findings[0]
    assert words in first.fix
    assert first.wall_speedup == pytest.approx(measured, rel=0.15)


def test_replays_after_one_eager_step_are_the_steps(by_module):
    reply = by_module["graph"]
    assert (reply.phase, reply.steps, reply.step_us) == ("training", 40, pytest.approx(4010, rel=0.03))


def test_a_cast_that_autocast_makes_for_a_loss_is_not_blamed_on_the_program(by_module):
    assert not [each.fix for each in by_module["graph"].findings if "converts a whole array" in each.fix]


def test_another_user_of_the_gpu_changes_times_but_no_count(with_operators, tmp_path):
    folder = shutil.copytree(with_operators / "lora", tmp_path / "shared")
    events = np.fromfile(file := next(folder.glob("*.cupti-events")), EVENT)
    quiet = np.flatnonzero(
        (events["type"] == Type.KERNEL)
        & ~np.isin(events["correlation"], events["correlation"][events["type"] == Type.CALL])
    )
    events["end_ns"][quiet] -= (events["end_ns"] - events["start_ns"])[quiet] // 3
    events.tofile(file)
    reply = stallwise.analyze_timeline(profile=folder)
    assert reply.families[0].flops / reply.steps == pytest.approx(FLOPS["lora"], rel=0.01)


def test_a_graph_does_not_hide_what_fusing_gains(by_module):
    """Compiled and replayed, a step took 2.99 ms in place of 4.01."""
    first = by_module["graph"].findings[0]
    assert (first.cause, first.wall_speedup) == ("unfused_kernels", pytest.approx(1.34, rel=0.15))


def test_a_family_with_next_to_no_formula_has_no_count(by_module):
    (row,) = (row for row in by_module["compiled"].families if row.family == "elementwise")
    assert (row.flops, row.bytes, row.no_formula_pct) == (None, None, 100)


def test_a_report_and_the_roofline_agree_on_a_librarys_kernel(with_operators, tmp_path):
    stallwise.write_report(profile=with_operators / "nanogpt", output_dir=tmp_path)
    assert "is near neither roof" in (tmp_path / "bottleneck_report.md").read_text()
    assert "is near neither roof" in stallwise.roofline(profile=with_operators / "nanogpt").summary

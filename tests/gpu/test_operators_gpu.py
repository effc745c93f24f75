"""Operators and modules, as the collector's hook records them on a real GPU. Run with -s to see the summaries."""

from pathlib import Path

import pytest

import stallwise

pytestmark = pytest.mark.gpu
APPS = Path(__file__).parent / "apps"
PRODUCT_FLOPS = 670_014_898_176  # in a step, as `small_gpt.py count` prints


def analysed(*command):
    reply = stallwise.analyze_timeline(command=list(command), cwd=APPS, group_by="module", top_n=40)
    print(f"\n{command}: {reply.summary} {reply.warnings}")
    (products,) = (row for row in reply.families if row.family == "product")
    assert products.flops / reply.steps == pytest.approx(PRODUCT_FLOPS, rel=0.03)
    assert reply.phase == "training"
    return {row.module: row for row in reply.modules}


@pytest.mark.parametrize(
    "command",
    [
        ("python", "-I", "small_gpt.py", "eager"),
        ("python", "small_gpt.py", "graph"),
        ("torchrun", "--standalone", "--nproc-per-node=1", "small_gpt.py", "eager"),
    ],
)
def test_each_layer_has_its_forward_and_backward_time(command):
    modules = analysed(*command)
    for name in ("blocks.*.attn", "blocks.*.attn.qkv", "blocks.*.mlp.0", "head"):
        assert 0 < modules[name].forward_us < modules[name].backward_us


@pytest.mark.parametrize("mode", ["compiled", "reduce-overhead"])
def test_a_compiled_model_keeps_its_products(mode):
    assert analysed("python", "small_gpt.py", mode)["Model"].backward_us > 0

"""The switches that only a GPU has."""

from pathlib import Path

import pytest
from support.fixes import is_right

import stallwise

pytestmark = pytest.mark.gpu
ROOT = Path(__file__).parents[2]
APPS = ROOT / "tests/gpu/apps"


def tried(folder, *words, **arguments):
    reply = stallwise.try_fixes(command=["python", *words], cwd=folder, **arguments)
    print(reply.model_dump_json())
    return reply, {each.switch: each for each in reply.results}


def test_the_example_gains_by_several_switches_together():
    reply, results = tried(ROOT / "examples", "train.py")
    assert reply.timed_by == "step" and reply.best_speedup > 1.3 and len(reply.best) > 1
    assert all(each.checked and each.verdict not in ("wrong", "failed") for each in results.values())
    assert results["bf16"].peak_bytes < reply.baseline_peak_bytes
    assert {"tf32", "cudnn_benchmark", "channels_last", "compile"} <= results.keys()


def test_graphs_help_a_loop_of_small_launches():
    _, results = tried(APPS, "small_launches.py", switches=["graphs", "tf32"])
    assert results["graphs"].verdict == "faster" and is_right(results["graphs"], 1e-3)
    assert is_right(results["tf32"], 0.01) and results["tf32"].verdict != "faster"


def test_cupy_gets_tf32_through_its_variable():
    reply, results = tried(APPS, "cupy_products.py", "60")
    assert reply.best == ["tf32"] and reply.best_speedup > 2 and results["tf32"].checked

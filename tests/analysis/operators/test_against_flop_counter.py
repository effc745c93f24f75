"""The formulas against PyTorch's own count, through real traces from the CPU."""

import json
import subprocess
from pathlib import Path

import pytest
import support.torch_traces
from support.torch_traces import call, kernel, write_trace

from stallwise.analysis.operators.roofs import MATRIX_FAMILIES
from stallwise.analysis.operators.work import work_of
from stallwise.backends.registry import read_capture

MODELS = Path(support.torch_traces.__file__).with_name("counted_models.py")
CAUSAL = ["flash", "efficient", "cudnn", "inner flash", "inner efficient"]


@pytest.fixture(scope="module")
def traced(torch_python, tmp_path_factory):
    folder = tmp_path_factory.mktemp("counted")
    subprocess.run([torch_python, MODELS, folder], check=True, capture_output=True)
    return folder


def work_in(trace):
    """Every operator is given a kernel of its own, so work that nested ones share could be counted twice."""
    operators = [each for each in json.loads(trace.read_text())["traceEvents"] if each.get("cat") == "cpu_op"]
    events = list(operators)
    for number, each in enumerate(operators, 1):
        events.append(call("cudaLaunchKernel", each["ts"], 0, number, tid=each["tid"]))
        events.append(kernel("work", each["ts"] + 100 * number, 50, number))
    profile = read_capture(write_trace(trace.with_suffix(".gpu.json"), events))
    work = work_of(profile.timeline, profile.device)
    return work[work["family"].isin(MATRIX_FAMILIES)]


def counted(folder, case):
    families = {}
    for name, flops in json.loads((folder / "counted.json").read_text())[case].items():
        family = "attention" if "attention" in name else "convolution" if "convolution" in name else "product"
        families[family] = families.get(family, 0) + flops
    return families


@pytest.mark.parametrize("case", ["transformer", "autocast", "cnn", "grouped", "flash", "efficient"])
def test_each_family_has_the_counters_operations(traced, case):
    flops = work_in(traced / f"{case}.json").groupby("family")["flops"].sum()
    assert flops.to_dict() == pytest.approx(counted(traced, case))


@pytest.mark.parametrize("case", CAUSAL)
def test_causal_attention_has_half_of_them(traced, case):
    work = work_in(traced / f"causal {case}.json")
    # The inner operators get the same sizes in another order, in which the counter takes the heads for the length.
    whole = counted(traced, f"causal {case.removeprefix('inner ')}")["attention"]
    assert work["flops"].sum() == pytest.approx(whole / 2)
    assert work.groupby("backward")["flops"].sum()[True] == pytest.approx(work["flops"].sum() * 5 / 7)


def test_under_autocast_the_inner_type_counts(traced):
    work = work_in(traced / "autocast.json")
    assert set(work["dtype"].dropna()) == {"bfloat16"}

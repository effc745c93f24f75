import json

import pytest

from stallwise.analysis.timeline.findings import program_findings
from stallwise.analysis.timeline.scope import scope_of
from stallwise.backends.registry import read_capture

MENDED = [
    "contiguous_weights",
    "empty_cache",
    "fp32_layers",
    "gelu_by_hand",
    "numpy_noise",
    "running_loss",
    "tiny_layers",
]


def findings_of(path):
    profile = read_capture(path)
    return program_findings(profile, scope_of(profile), None).findings


@pytest.mark.parametrize("case", [*MENDED, "pageable_batch", "update_by_tensor"])
def test_the_fault_is_found_with_its_function_and_gain(programs, case):
    truth = json.loads((programs / case / "truth.json").read_text())
    found = findings_of(programs / case / "before.json")[1 if truth["cause"] == "host_sync" else 0]
    assert (found.cause, found.function) == (truth["cause"], truth["function"])
    assert truth["speedup"] / 1.6 < found.wall_speedup < truth["speedup"] * 1.6


@pytest.mark.parametrize("case", MENDED)
def test_the_fault_is_gone_after_its_fix(programs, case):
    truth = json.loads((programs / case / "truth.json").read_text())
    assert truth["cause"] not in [each.cause for each in findings_of(programs / case / "after.json")]


def test_a_pinned_copy_is_left_to_be_overlapped(programs):
    (only,) = findings_of(programs / "pageable_batch/after.json")
    assert "second torch.cuda.Stream" in only.fix


def test_a_harmless_wait_is_no_finding(programs):
    assert findings_of(programs / "harmless_item/before.json") == []


@pytest.mark.parametrize(
    ("program", "measured"),
    [
        ("nanogpt", {"wide_precision": 2.22, "unfused_kernels": 1.05}),
        ("imagenet_j14", {"unfused_kernels": 1.41, "layout_copies": 1.31, "wide_precision": 1.08}),
        ("lora_trainer", {"matrix_units_idle": 1.45, "unfused_kernels": 1.13}),
    ],
)
def test_kernels_names_alone_give_a_real_programs_gains_in_order(captures, program, measured):
    found = findings_of(captures / "real" / program / "timeline")
    assert [each.cause for each in found] == list(measured)
    assert [each.wall_speedup for each in found] == pytest.approx(list(measured.values()), rel=0.15)

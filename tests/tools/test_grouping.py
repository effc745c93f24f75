import json

import pytest
from support.torch_traces import H100, call, event, frame, kernel, operator, write_trace

import stallwise
from stallwise.server.commands.render import print_reply

FLOPS = 2 * 4096**3


def trace(path, shapes=True, stacks=True):
    """Three steps of 1 ms, each with two linear layers of 200 us."""
    events = []
    for step in range(3):
        start = 1000 * step
        events.append(event("user_annotation", f"ProfilerStep#{step}", start, 1000))
        events += [frame("train.py(3): step", start + 1, 900), frame("nn.Module: Net_0", start + 2, 800)] * stacks
        for layer in range(2):
            at, number = start + 10 + 300 * layer, 1 + 2 * step + layer
            inputs = {"Input Dims": [[4096, 4096]] * 2, "Input type": ["c10::BFloat16"] * 2} if shapes else {}
            events += [frame(f"nn.Module: Linear_{layer}", at, 50)] * stacks
            events += [operator("aten::mm", at + 5, 30, inputs), call("cudaLaunchKernel", at + 10, 10, number)]
            events.append(kernel("nvjet_tst_128x256", at + 25, 200, number, grid=[132, 1, 1], block=[384, 1, 1]))
    return write_trace(path / "trace.json", events, deviceProperties=[H100 | {"name": "NVIDIA H100 80GB HBM3"}])


def test_each_grouping_gives_its_rows_and_points_to_the_others(tmp_path, capsys):
    by_line = stallwise.analyze_timeline(profile=trace(tmp_path))
    assert by_line.flops_pct == pytest.approx(100 * 2 * FLOPS / 989.4e9, rel=0.02)
    assert (by_line.families[0].flops, by_line.no_formula_pct, by_line.operators) == (6 * FLOPS, 0, None)
    assert "Linear" in by_line.summary
    by_module, by_operator = (
        stallwise.analyze_timeline(**step.arguments) for step in by_line.next if "group_by" in step.arguments
    )
    assert [(row.module, row.calls, row.forward_us) for row in by_module.modules if row.calls] == [("Linear", 6, 1200)]
    assert [(row.operator, row.calls, row.function) for row in by_operator.operators] == [("aten::mm", 6, "step")]
    assert by_module.families == by_operator.families == by_line.families
    print_reply(by_operator)
    assert "4096x4096; 4096x4096" in capsys.readouterr().out


def test_the_next_page_keeps_the_grouping(tmp_path):
    first = stallwise.analyze_timeline(profile=trace(tmp_path), group_by="module", top_n=1)
    second = stallwise.analyze_timeline(**first.next[-1].arguments)
    assert (second.page.offset, len(second.modules)) == (1, 1)
    assert second.modules != first.modules


def test_without_shapes_and_stacks_the_reply_says_what_to_record(tmp_path):
    path = trace(tmp_path, shapes=False, stacks=False)
    by_operator, by_module = (
        stallwise.analyze_timeline(profile=path, group_by=each) for each in ("operator", "module")
    )
    assert (by_operator.flops_pct, by_operator.operators[0].gpu_us, by_operator.operators[0].flops) == (
        None,
        1200,
        None,
    )
    assert any("record_shapes=True" in note for note in by_operator.not_assessed)
    assert (by_module.modules, by_module.call_sites[0].operator) == (None, "aten::mm")
    assert any("with_stack=True" in warning for warning in by_module.warnings)


def test_a_librarys_kernel_has_its_operators_roofline(tmp_path):
    reply = stallwise.roofline(profile=trace(tmp_path))
    assert (reply.flops, reply.dtype, reply.bottleneck) == (FLOPS, "bf16", "compute")
    assert reply.flops_pct == pytest.approx(0.4 * reply.compute_pct, rel=0.02)
    doubled = stallwise.roofline(profile=reply.profile_id, peak_tflops=2 * reply.peak_tflops)
    assert doubled.flops_pct == pytest.approx(reply.flops_pct / 2, rel=0.01)


def test_a_trace_of_jax_has_no_families_and_is_not_told_about_pytorch(captures):
    reply = stallwise.analyze_timeline(profile=captures / "timelines-public/jax-mi300x-8-gpus")
    assert not reply.families
    assert not any("flops_pct" in note for note in reply.not_assessed)


def test_the_report_has_the_three_tables(tmp_path):
    stallwise.write_report(profile=trace(tmp_path), output_dir=tmp_path / "report")
    metrics = json.loads((tmp_path / "report/metrics.json").read_text())
    assert (metrics["families"][0]["flops"], metrics["operators"][0]["calls"]) == (6 * FLOPS, 6)
    assert "Linear" in [row["module"] for row in metrics["modules"]]
    assert "`4096x4096`, `4096x4096`" in (tmp_path / "report/bottleneck_report.md").read_text()

import pytest
from support.torch_programs import H100, H100_BF16_TFLOPS, TorchProgram

from stallwise.analysis.timeline.arithmetic import counts_of
from stallwise.analysis.timeline.operator_rows import operator_rows
from stallwise.analysis.timeline.scope import scope_of
from stallwise.schemas.counters import Device

N = 4096
FLOPS = 2 * N**3
LEAST_US = FLOPS / H100_BF16_TFLOPS / 1e6


def stepping(step, steps=20, recorded=range(6, 9)):
    program = TorchProgram(launch_us=1)
    for at in range(steps):
        program.recording = at in recorded
        with program.range("step"), program.at("step", 4):
            step(program, at)
            program.sync()
    return program


def rows_of(program, extent="steady"):
    return operator_rows(scope_of(program.profile(), extent), H100)


def counted(program, device=H100):
    return counts_of(scope_of(program.profile(device)), device)


def two_shapes(program, _):
    program.mm(N, N, N, 200)
    program.mm(N, N, N // 2, 300)
    with program.operator("CompiledFunction"):
        program.kernel("triton_poi_fused_gelu_0", 100)


@pytest.mark.parametrize("extent", ["steady", "all"])
def test_rows_go_by_lost_time_and_cover_all_steps(extent):
    thin, fused, square = rows_of(stepping(two_shapes), extent)
    assert (thin.operator, thin.shapes, thin.dtype, thin.line_number) == (
        "aten::mm",
        [[N, N], [N, N // 2]],
        "bfloat16",
        4,
    )
    assert (thin.calls, thin.gpu_us, thin.flops, square.flops) == (20, 6000, 10 * FLOPS, 20 * FLOPS)
    assert square.lost_us == pytest.approx(20 * (200 - LEAST_US), rel=0.01)
    assert (fused.operator, fused.gpu_us, fused.flops, fused.lost_us) == ("triton_poi_fused_gelu_0", 2000, None, None)


def test_flops_pct_is_over_the_wall_time():
    counts = counted(stepping(two_shapes))
    assert counts.figures.flops_pct == pytest.approx(100 * 1.5 * LEAST_US / 601, rel=0.01)
    assert (counts.figures.no_formula_pct, counts.is_least) == (pytest.approx(100 / 6, rel=0.01), False)
    assert [(row.family, row.gpu_us, row.flops) for row in counts.families] == [
        ("product", 10_000, 30 * FLOPS),
        ("elementwise", 2000, None),
    ]


def test_several_gpus_have_several_peaks():
    def step(program, _):
        for device in (0, 1):
            program.mm(N, N, N, 200, device=device, stream=device)

    assert counted(stepping(step)).figures.flops_pct == pytest.approx(100 * LEAST_US / 202, rel=0.01)


def test_a_kernel_that_serves_a_slow_step_too_is_counted_for_each_use():
    def step(program, at):
        program.mm(N, N, N, 200, grid="8,1,1")
        if at % 4 == 3:
            program.mm(N, N, 2 * N, 400, grid="16,1,1")
        program.kernel("tail", 10)

    rows = rows_of(stepping(step, 40))
    assert {row.shapes[1][1]: row.calls for row in rows if row.shapes} == {N: 40, 2 * N: 10}


def test_sizes_that_change_in_each_step_share_a_row_and_scale_by_time():
    def step(program, at):
        program.mm(N, N, N, 200)
        program.mm(N, N, 1000 + 100 * at, 100 + 10 * at, "nvjet_tst_64x8")

    growing, fixed = rows_of(stepping(step, recorded=range(2, 5)))
    assert (growing.shapes, growing.calls, fixed.shapes) == ([[N, N], [N, None]], 20, [[N, N], [N, N]])
    assert growing.flops == pytest.approx(sum(2 * N * N * (1000 + 100 * at) for at in range(20)))


@pytest.mark.parametrize(
    ("kernel", "us", "is_known", "is_least"),
    [("my_flash_attention", 100, False, False), ("mystery", 100, True, True), ("mystery", 300, False, False)],
)
def test_work_without_a_formula_that_may_multiply_leaves_flops_pct_in_doubt(kernel, us, is_known, is_least):
    counts = counted(stepping(lambda program, _: (program.mm(N, N, N, 200), program.kernel(kernel, us))))
    assert (counts.figures.flops_pct is not None, counts.is_least, counts.lacks is None) == (
        is_known,
        is_least,
        is_known,
    )


def test_work_from_before_the_recording_is_not_in_flops_pct():
    program = TorchProgram(launch_us=1)
    program.kernel("nvjet_tst_earlier", 1000)
    program.calls.clear()
    program.mm(N, N, N, 200)
    counts = counted(program)
    assert counts.figures.flops_pct == pytest.approx(100 * LEAST_US / 200, rel=0.01)
    assert [row.family for row in counts.families] == ["other", "product"]


def test_an_unknown_gpu_has_counts_but_no_shares():
    counts = counted(stepping(two_shapes), Device(vendor="nvidia", name="Mystery"))
    assert (counts.families[0].flops, counts.families[0].roofline_pct) == (30 * FLOPS, None)
    assert counts.figures.flops_pct is None
    assert "gpu_model" in counts.lacks

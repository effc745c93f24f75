import numpy as np
import pytest
from support.timelines import Program

from stallwise.analysis.operators.kernels import is_double, is_vector_fp32_product
from stallwise.analysis.timeline.findings import call_site_of, program_findings
from stallwise.analysis.timeline.findings.replay import Replay
from stallwise.analysis.timeline.scope import scope_of
from stallwise.schemas.counters import Device

GEMM = "nvjet_sm90_tst_256x128_64x4_1x2_h_bz_coopA_NNT"
SGEMM = "sm80_xmma_gemm_f32f32_f32f32_f32_nn_n_tilesize256x128x8_stage3_warpsize4x2x1_ffma"
NCCL = "ncclDevKernel_AllReduce_Sum_f32_RING_LL(ncclDevComm*)"


def aten(functor):
    return f"void at::native::vectorized_elementwise_kernel<4, at::native::{functor}>(int)"


ADD, MUL, COPY = aten("CUDAFunctor_add<float>"), aten("MulFunctor<float>"), aten("direct_copy_kernel_cuda")


def played(step, steps=12, **options):
    program = Program(**options)
    for _ in range(steps):
        with program.at("step", 30):
            step(program)
    return program


def diagnosed(profile, root=None):
    return program_findings(profile, scope_of(profile), root)


def findings_of(step, **options):
    return diagnosed(played(step, **options).profile()).findings


def causes_of(step):
    return [finding.cause for finding in findings_of(step)]


def tiny_layers(program):
    with program.at("trunk", 7):
        for _ in range(20):
            program.kernel(GEMM, 2)
            program.kernel(ADD, 1)
    program.kernel("head", 3)


def noise(program, us=9000):
    with program.at("augment", 4):
        program.host(us)
    program.kernel(GEMM, 500)
    program.kernel("head", 500)


def test_the_replay_matches_a_call_by_call_simulation():
    random = np.random.default_rng(0)
    for _ in range(50):
        dispatch, own, duration = random.uniform(0, 20, (3, 30))
        waits, none = random.random(30) < 0.2, np.zeros(30)
        waits[3] = True
        host = gpu = 0.0
        ends = []
        for _ in range(3):
            for i in range(30):
                host += dispatch[i] + (0 if waits[i] else own[i])
                gpu = max(gpu, host) + duration[i]
                host = gpu + own[i] if waits[i] else host
            ends.append(host)
        replay = Replay(dispatch, none, own, none > 0, waits, np.arange(30), duration, none + 1, none, none.astype(int))
        assert replay.step_us() == pytest.approx(ends[2] - ends[1])


def test_short_kernels_are_launch_overhead_at_their_line():
    first = findings_of(tiny_layers, launch_us=20)[0]
    assert (first.cause, first.function, first.line_number) == ("launch_overhead", "trunk", 7)
    assert first.wall_speedup == first.expected_speedup == pytest.approx(820 / 80, rel=0.15)
    assert "CUDA graph" in first.fix


def test_host_work_gains_what_the_gpu_waits():
    (only,) = findings_of(noise)
    assert (only.cause, only.function, only.basis) == ("host_work", "augment", "measured")
    assert only.wall_speedup == pytest.approx(9, rel=0.02)


def test_host_work_behind_the_gpu_is_no_finding():
    assert causes_of(lambda program: noise(program, 800)) == []


def test_a_wait_costs_the_overlap():
    def step(program):
        for _ in range(100):
            program.kernel(ADD, 1)
        program.kernel(GEMM, 1000)
        with program.at("score", 9):
            program.item()

    wait = next(each for each in findings_of(step, launch_us=10) if each.cause == "host_sync")
    assert (wait.function, wait.wall_speedup) == ("score", pytest.approx(2010 / 1200, rel=0.05))


def test_a_long_wait_for_a_busy_gpu_is_harmless():
    def step(program):
        program.kernel(GEMM, 5000)
        program.item()

    assert causes_of(step) == []


@pytest.mark.parametrize(("pageable", "back", "word"), [(1, False, "Pin"), (0, False, "second"), (1, True, "Keep")])
def test_a_transfer_gets_the_fix_that_fits(pageable, back, word):
    def step(program):
        with program.at("load", 3):
            for direction in ["to_host", "to_device"][not back :]:
                program.copy(direction, 10_000 if pageable else 1000, bytes=35e6, pageable=pageable)
                program.sync()
        program.kernel(ADD, 1000)

    first = findings_of(step)[0]
    assert (first.cause, first.function) == ("transfer", "load")
    assert word in first.fix
    assert first.wall_speedup == pytest.approx(21 if back else 5.5 if pageable else 2, rel=0.05)


@pytest.mark.parametrize(("copy_us", "start", "basis"), [(8000, "Pin the", "inferred"), (1400, "Copy on", "measured")])
def test_where_the_kind_of_memory_is_unknown_a_slow_copy_is_to_be_pinned(copy_us, start, basis):
    def step(program):
        program.copy("to_device", copy_us, bytes=64 << 20)
        program.sync()
        program.kernel(ADD, 1400)

    (only,) = findings_of(step)
    assert (only.cause, only.basis) == ("transfer", basis)
    assert only.fix.startswith(start) and "non_blocking=True" in only.fix


@pytest.mark.parametrize("page_bytes", [16 << 10, 256 << 10])
def test_migrations_of_managed_memory_are_to_be_prefetched(page_bytes):
    program = Program()
    pages = []

    def fault(direction):
        for start in range(program.now, program.now + 3_000_000, 50_000):
            times = {"start_ns": start, "end_ns": start + 25_000, "stream": 9, "correlation": -1}
            pages.append({**times, "kind": "copy", "name": None, "direction": direction, "bytes": page_bytes})

    for _ in range(12):
        with program.at("solve", 5):
            program.kernel("relax", 4000)
            fault("to_device")
            program.sync()
        fault("to_host")
        program.host(3000)
    program.ops = [{**op, "migration": 0} for op in program.ops]
    program.ops += [{**program.ops[0], **page, "migration": 1} for page in pages]
    diagnosis = diagnosed(program.profile())
    first = diagnosis.findings[0]
    assert (first.cause, first.function) == ("transfer", "solve")
    assert "cudaMemPrefetchAsync" in first.fix
    assert first.wall_speedup == pytest.approx(7000 / (1050 + 120 * page_bytes / 35e3), rel=0.15)
    assert not any("Host calls" in note for note in diagnosis.not_assessed)


@pytest.mark.parametrize(("suffix", "found"), [("", True), ("Async", False)])
def test_allocations_from_a_pool_are_no_fault(suffix, found):
    def step(program):
        program.call(f"cudaMalloc{suffix}", 200)
        program.kernels("stencil norm", 50)
        program.call(f"cudaFree{suffix}", 200)

    assert ("allocation" in causes_of(step)) == found


@pytest.mark.parametrize("waits", [False, True])
def test_no_chain_is_fused_across_a_wait_of_the_host(waits):
    def step(program):
        program.kernels(GEMM, 200)
        program.kernel(ADD, 500)
        if waits:
            program.sync()
        program.kernel(MUL, 500)

    assert ("unfused_kernels" in causes_of(step)) != waits


def test_allocation_is_charged_to_the_free():
    def step(program):
        program.call("cudaMalloc", 600)
        program.kernel("stencil", 100)
        program.kernel("norm", 100)
        with program.at("tidy", 5):
            program.call("cudaFree", 400)

    first = findings_of(step)[0]
    assert (first.cause, first.function, first.wall_speedup) == ("allocation", "tidy", pytest.approx(5, rel=0.03))
    assert "cudaMallocAsync" in first.fix


def test_all_fp32_products_are_one_finding():
    def step(program):
        for name in (SGEMM, "ampere_sgemm_128x64_nn", "void cutlass::Kernel2<cutlass_80_simt_sgemm_256x128_8x4_nt>()"):
            program.kernel(name, 1000)

    profile = played(step).profile()
    profile.device = Device(vendor="nvidia", name="NVIDIA H200")
    (only,) = diagnosed(profile).findings
    assert (only.cause, only.evidence[0].value) == ("matrix_units_idle", 3)
    assert 4 < only.wall_speedup < 6


@pytest.mark.parametrize(("copy_us", "first"), [(1100, "layout_copies"), (900, "matrix_units_idle")])
def test_an_exact_fix_leads_when_it_gains_clearly(copy_us, first):
    def step(program):
        program.kernel(COPY, copy_us)
        program.kernel(SGEMM, 3000)

    assert causes_of(step)[0] == first


def test_a_chain_is_unfused_but_kernels_between_products_are_not():
    def playing(*names):
        return lambda program: [program.kernel(name, 200) for name in names]

    assert causes_of(playing(GEMM, ADD, MUL, MUL)) == ["unfused_kernels"]
    assert causes_of(playing(GEMM, ADD, GEMM, MUL)) == []
    assert causes_of(playing("mine", "add_elementwise_kernel", "mul_elementwise_kernel")) == []


def test_cupy_gets_its_own_terms():
    names = "cupy_multiply__float64_float64_float64 cupy_add__float64_float64_float64 cupy_exp__float64_float64"
    fixes = {each.cause: each.fix for each in findings_of(lambda program: program.kernels(names, 300))}
    assert "cupy.fuse" in fixes["unfused_kernels"]
    assert "cupy.float32" in fixes["double_precision"]


@pytest.mark.parametrize(("stream", "causes"), [(0, ["exposed_communication"]), (1, [])])
def test_only_a_collective_that_nothing_overlaps_is_a_finding(stream, causes):
    def step(program):
        program.kernel(NCCL, 900, stream=stream)
        program.kernel(GEMM, 1000)
        program.sync()

    assert causes_of(step) == causes


def test_a_slow_rank_is_named():
    def rank(process, compute_us):
        return played(lambda p: (p.kernel(GEMM, compute_us), p.kernel(NCCL, 2000 - compute_us)), process=process)

    (only,) = diagnosed(rank(1, 1000).profile(rank(2, 1900), ranks={1: 0, 2: 1})).findings
    assert "Rank 1 " in only.mechanism
    assert only.wall_speedup == pytest.approx(2000 / 1100, rel=0.02)


def test_the_profilers_cost_is_taken_out_where_steps_ran_without_it():
    program = Program()
    for index in range(30):
        program.recording = 10 <= index < 15
        program.launch_us = 40 if program.recording else 20
        tiny_layers(program)
    assert diagnosed(program.profile()).findings[0].wall_speedup == pytest.approx(820 / 80, rel=0.15)


def test_a_fault_in_every_fourth_step_is_found():
    program = Program()
    for index in range(40):
        noise(program, 1 if index % 4 else 8000)
    assert [each.cause for each in diagnosed(program.profile()).findings] == ["host_work"]


def test_backward_work_is_charged_to_the_forward_line():
    def step(program):
        with program.at("forward", 12):
            program.kernel(SGEMM, 1000)
        with program.at("backward", 300, "/lib/python3.12/site-packages/torch/_tensor.py"):
            program.kernel("ampere_sgemm_128x64_nt", 2000)

    assert findings_of(step)[0].line_number == 12


def test_the_profilers_pause_is_not_host_work():
    assert causes_of(lambda program: (program.pause(5000), noise(program, 1))) == []


def test_gpu_work_alone_still_shows_an_idle_gpu_and_says_what_is_unknown():
    program = Program()
    program.recording = False
    for _ in range(12):
        noise(program)
    diagnosis = diagnosed(program.profile())
    assert [(each.cause, each.basis, each.file) for each in diagnosis.findings] == [("host_work", "inferred", None)]
    assert "Host calls were not recorded" in diagnosis.not_assessed[0]


def test_a_kernels_harness_is_no_finding():
    program = Program()
    program.call("cudaMalloc", 90_000)
    program.copy("to_device", 5000, bytes=1e7, pageable=1)
    program.host(20_000)
    program.kernel("transpose", 100)
    program.sync()
    program.call("cudaFree", 300)
    assert diagnosed(program.profile()).findings == []


def test_a_faster_kernel_gains_only_where_the_gpu_sets_the_pace():
    host_bound, gpu_bound = (diagnosed(played(lambda p, us=us: noise(p, us)).profile()) for us in (9000, 1))
    assert host_bound.wall_speedup_of("head", 2) == pytest.approx(1)
    assert gpu_bound.wall_speedup_of("head", 2) == pytest.approx(4 / 3, rel=0.01)
    assert gpu_bound.wall_speedup_of("absent", 2) is None


def test_a_line_and_its_text_are_given_only_where_lines_are_exact(tmp_path):
    (tmp_path / "main.py").write_text("\n\n\n    noise = sort(data)\n")
    exact, rough = (diagnosed(played(noise).profile(exact_lines=each), tmp_path).findings[0] for each in (True, False))
    assert (exact.line_number, exact.source_text) == (4, "noise = sort(data)")
    assert (rough.line_number, rough.source_text, rough.function) == (None, None, "augment")


def test_a_kernels_call_site():
    scope = scope_of(played(tiny_layers).profile())
    assert call_site_of(scope, GEMM).function == "trunk"
    assert call_site_of(scope, "absent") is None


def test_names_that_only_look_like_a_fault():
    assert not is_vector_fp32_product("sm90_xmma_gemm_f32f32_tf32f32_f32_nn_n_tilesize128x128x32")
    assert not is_vector_fp32_product("Cijk_Ailk_Bljk_SB_MT64x64x16_MI16x16x4x1")
    assert not is_double(aten("nan_to_num_kernel_cuda(c10::optional<double>)"))
    assert is_double(aten("CUDAFunctor_add<double>"))

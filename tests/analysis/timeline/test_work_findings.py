"""Each rule about the GPU's work, on a step with its fault and on that step after the fix."""

from contextlib import ExitStack, contextmanager

import pytest
from support.timelines import Program

from stallwise.analysis.compare.causes import program_cause_changes
from stallwise.analysis.timeline.findings import program_findings
from stallwise.analysis.timeline.findings.roles import role_of, width_of
from stallwise.analysis.timeline.scope import scope_of
from stallwise.schemas.counters import Device
from stallwise.schemas.timeline import NO_ROW, OPERATOR_COLUMNS, Tensor, table_of

H200 = Device(vendor="nvidia", name="NVIDIA H200", arch="sm_90", units=132)
MI300X = Device(vendor="amd", name="AMD Instinct MI300X", arch="gfx942", units=304)
TORCH = "/lib/python3.12/site-packages/torch"
TRANSFORMERS = "/lib/python3.12/site-packages/transformers"


def aten(functor):
    return f"void at::native::vectorized_elementwise_kernel<4, at::native::{functor}>(int)"


BF16 = "nvjet_sm90_tst_256x128_64x4_1x2_h_bz_coopA_NNT"
TF32 = "sm90_xmma_gemm_f32f32_tf32f32_f32_nn_n_tilesize128x128x32"
SGEMM = "ampere_sgemm_128x64_nn"
UNALIGNED = "void cutlass::Kernel2<cutlass_75_tensorop_bf16_s1688gemm_bf16_256x128_tn_align1>()"
AMD_FP32 = "Cijk_Alik_Bljk_SB_Bias_AS_SAV_UserArgs_MT64x16x32_MI16x16x1_SN"
AMD_BF16 = "Cijk_Alik_Bljk_B_BS_BH_Bias_HA_S_SAV_UserArgs_MT64x32x128_MI16x16x1_SN"
CONVOLUTION = "sm90_xmma_fprop_implicit_gemm_bf16bf16_bf16f32_f32_nhwckrsc_nhwc"
TO_NHWC = "void cudnn::engines_precompiled::nchwToNhwcKernel<float, float, float>()"
BATCH_NORM = "void cudnn::bn_fw_tr_1C11_kernel_NCHW<float, float, int>()"
FLASH = "void pytorch_flash::flash_fwd_kernel<Flash_fwd_kernel_traits<64, cutlass::bfloat16_t>>()"
EFFICIENT = "fmha_cutlassF_{}_aligned_64x64_rf_sm80(PyTorchMemEffAttention::AttentionKernel)"
SOFTMAX = "void (anonymous namespace)::softmax_warp_forward<float, float, float, 9, false, false>()"
SOFTMAX_BACKWARD = SOFTMAX.replace("forward", "backward")
GATHER = "void at::native::vectorized_gather_kernel<16, long>()"
SCATTER = "void at::native::indexFuncLargeIndex<float, long>()"
CAT = "void at::native::(anonymous namespace)::CatArrayBatchedCopy<float>()"
ADD, MUL, COPY = aten("CUDAFunctor_add<float>"), aten("MulFunctor<float>"), aten("direct_copy_kernel_cuda")
CAST, IS_MASKED = aten("bfloat16_copy_kernel_cuda"), aten("isneginf_kernel_impl")


def bf16(*shape, strides=None):
    return Tensor(shape, "bfloat16", strides)


class TorchProgram(Program):
    def __init__(self, **options):
        super().__init__(**options)
        self.operators, self.inside, self.operator_of = [], NO_ROW, {}

    @contextmanager
    def operator(self, name, *inputs):
        row = {"name": f"aten::{name}", "inputs": inputs, "parent": self.inside, "stack": self._stack()}
        start, self.inside = self.now, len(self.operators)
        self.operators.append(row)
        yield
        row.update(self._since(start))
        self.inside = row["parent"]

    def call(self, name, us):
        super().call(name, us)
        self.calls[-1]["operator"] = self.inside

    def launch(self, kernel, us, operator, *inputs):
        with self.operator(operator, *inputs):
            self.kernel(kernel, us)


def profile_of(step, device=H200, **options):
    program = TorchProgram(**options)
    for _ in range(6):
        with program.range("step"), program.at("step", 30):
            program.kernel(aten("FillFunctor<float>"), 1)
            step(program)
    rows = program.operators
    columns = {name: [row[name] for row in rows] for name in rows[0]} if rows else None
    profile = program.profile(operators=table_of(OPERATOR_COLUMNS, columns))
    profile.device = device
    return profile


def findings_of(step, **options):
    profile = profile_of(step, **options)
    return program_findings(profile, scope_of(profile), None).findings


def running(*kernels, frame=None):
    """A step of these names, each followed by its time."""

    def step(program):
        with program.at(*frame) if frame else ExitStack():
            for name, us in zip(kernels[::2], kernels[1::2], strict=True):
                program.kernel(name, us)

    return step


@pytest.mark.parametrize(
    ("device", "wide", "narrow", "least", "most"),
    [
        (H200, TF32, BF16, 1.7, 2.2),
        (H200, EFFICIENT.format("f32"), FLASH, 4, 7),
        (MI300X, AMD_FP32, AMD_BF16, 3, 8),
    ],
)
def test_32_bits_on_the_matrix_units_are_wide(device, wide, narrow, least, most):
    (only,) = findings_of(running(wide, 1000), device=device)
    assert (only.cause, only.costs_precision) == ("wide_precision", True)
    assert "autocast" in only.fix and least < only.wall_speedup < most
    assert findings_of(running(narrow, 400), device=device) == []


def test_autocast_is_not_advised_where_the_host_would_take_its_gain():
    step = running(*[TF32, 20] * 50)
    assert [each.cause for each in findings_of(step, launch_us=2)] == ["wide_precision"]
    assert findings_of(step, launch_us=18) == []


def test_a_gpu_without_bfloat16_is_told_of_float16():
    (only,) = findings_of(running(EFFICIENT.format("f32"), 900), device=Device(vendor="nvidia", name="Tesla T4"))
    assert "GradScaler" in only.fix


def test_a_slow_recorded_step_does_not_make_the_host_seem_fast():
    """The GPU sets the pace, so a few percent between the steps say nothing about the host."""

    def gain(noise):
        program = Program(launch_us=70)
        for index in range(24):
            program.recording = 10 <= index < 15
            with program.range("step"):
                running(*[SGEMM, 100 * (noise if program.recording else 1)] * 50)(program)
                program.item()
        profile = program.profile()
        return program_findings(profile, scope_of(profile), None).findings[0].wall_speedup

    assert gain(1.05) == pytest.approx(gain(1), rel=0.1)


def test_a_program_that_is_narrow_in_part_is_told_about_the_rest():
    (only,) = findings_of(running(BF16, 1000, TF32, 1000))
    assert "already runs in 16 bits" in only.fix


@pytest.mark.parametrize(
    ("file", "kernels", "words"),
    [
        (f"{TRANSFORMERS}/trainer.py", (TF32, 900), ["bf16=True"]),
        (f"{TRANSFORMERS}/trainer.py", (SGEMM, 900), ["tf32=True", "bf16=True"]),
        (f"{TRANSFORMERS}/trainer.py", (ADD, 900, MUL, 900), ["torch_compile=True"]),
        ("/lib/python3.12/site-packages/lightning/pytorch/loops/fit_loop.py", (TF32, 900), ['"bf16-mixed"']),
        ("/home/user/main.py", (SGEMM, 900), ["TF32", "bfloat16"]),
    ],
)
def test_advice_is_in_the_terms_of_whoever_runs_the_loop(file, kernels, words):
    (only,) = findings_of(running(*kernels, frame=("train", 5, file)))
    assert all(word in only.fix for word in words)


def test_a_finding_says_when_an_earlier_one_has_the_same_time():
    first, second = findings_of(running(SGEMM, 3000, EFFICIENT.format("f32"), 1000))
    assert (first.cause, second.cause) == ("wide_precision", "matrix_units_idle")
    assert "do not add up" in second.mechanism and "do not add up" not in first.mechanism


@pytest.mark.parametrize(
    ("device", "conversion", "word", "gain"),
    [(H200, TO_NHWC, "Convert", 1.85), (MI300X, "batched_transpose_32x32_half", "MIOPEN_SUGGEST_NHWC", 1.5)],
)
def test_a_librarys_conversions_call_for_channels_last(device, conversion, word, gain):
    (only,) = findings_of(running(conversion, 500, CONVOLUTION, 500, BATCH_NORM, 500), device=device)
    assert only.cause == "layout_copies" and "channels_last" in only.fix and word in only.fix
    assert only.wall_speedup == pytest.approx(gain, rel=0.05)
    assert findings_of(running(CONVOLUTION, 500, BATCH_NORM, 300), device=device) == []


@pytest.mark.parametrize(
    ("image", "found"),
    [(bf16(8, 64, 32, 32), True), (bf16(8, 64, 1024), False), (bf16(8, 4, 2, 2, strides=(16, 1, 8, 4)), False)],
)
def test_channels_last_needs_an_image_that_is_not_yet_in_it(image, found):
    def step(program):
        with program.operator("convolution", image):
            running(TO_NHWC, 500, CONVOLUTION, 500)(program)

    assert bool(findings_of(step)) == found


def test_a_conv1d_has_no_channels_last():
    def step(program):
        program.launch(TO_NHWC, 300, "conv1d")
        program.launch(TO_NHWC, 600, "convolution_backward")
        program.kernel(CONVOLUTION, 500)

    assert findings_of(step) == []


@pytest.mark.parametrize(
    ("kernel", "operators", "words"),
    [
        (COPY, [], "This call copies"),
        (COPY, ["reshape", "clone", "copy_"], "The call of reshape() copies"),
        (COPY, ["to", "_to_copy", "copy_"], "The call of to() converts"),
        (CAST, ["linear", "to", "_to_copy", "copy_"], "autocast converts the weights"),
        (CAT, ["stack", "cat"], "The call of stack() copies all its parts"),
    ],
)
def test_advice_on_a_copy_names_only_the_call_that_made_it(kernel, operators, words):
    def step(program):
        with ExitStack() as stack:
            for name in operators:
                stack.enter_context(program.operator(name))
            program.kernel(kernel, 500)
        program.kernel(BF16, 500)

    (only,) = findings_of(step)
    assert only.cause == "layout_copies" and only.fix.startswith(words)
    assert "contiguous" not in only.fix


def test_training_needs_autocasts_casts_and_the_gradient_of_a_split():
    def step(program):
        running(CAST, 500, BF16, 500)(program)
        running(CAT, 500, BF16, 500, frame=("backward", 1, f"{TORCH}/autograd/__init__.py"))(program)

    assert findings_of(step) == []


def test_a_growing_cache_is_to_be_static():
    (only,) = findings_of(running(CAT, 500, BF16, 500, frame=("update", 1, f"{TRANSFORMERS}/cache_utils.py")))
    assert 'cache_implementation="static"' in only.fix


def test_a_chain_gains_by_its_bytes_where_they_are_known():
    def step(program):
        for kernel, name in ((ADD, "add"), (MUL, "mul")):
            program.launch(kernel, 1000, name, bf16(2**26), bf16(2**26))

    by_times, by_bytes = (findings_of(each)[0].wall_speedup for each in (running(ADD, 1000, MUL, 1000), step))
    assert by_times == pytest.approx(2, rel=0.1)
    assert by_bytes == pytest.approx(2000 / (3 * 2**27 / 4e6), rel=0.15)


def test_a_norm_fuses_with_its_neighbour_but_not_with_itself():
    assert [each.cause for each in findings_of(running(BATCH_NORM, 500, ADD, 500))] == ["unfused_kernels"]
    assert findings_of(running(BATCH_NORM, 500, BATCH_NORM.replace("fw_tr", "bw"), 500)) == []


def test_a_compiled_program_is_not_told_to_compile():
    (only,) = findings_of(running("triton_poi_fused_add_0", 2000, ADD, 500, MUL, 500))
    assert "graph break" in only.fix and "torch.compile" not in only.fix


def test_a_gather_and_a_scatter_could_be_a_sparse_product():
    (only,) = findings_of(running(BF16, 100, GATHER, 900, MUL, 1000, SCATTER, 1200))
    assert only.cause == "unfused_kernels" and "torch.sparse.mm" in only.fix and "torch.compile" in only.fix
    assert findings_of(running(BF16, 100, GATHER, 900)) == []


def written_out(program, scores=bf16(8, 16, 1024, 1024), guarded=False):  # noqa: B008
    program.launch(BF16, 150, "bmm", bf16(128, 1024, 64), bf16(128, 64, 1024))
    program.launch(MUL, 150, "mul", scores, 0.125)
    program.launch(SOFTMAX, 300, "_softmax", scores, -1, False)
    if guarded:
        program.launch(IS_MASKED, 100, "isneginf", scores)
    program.launch(BF16, 100, "bmm", bf16(128, 1024, 1024), bf16(128, 1024, 64))


@pytest.mark.parametrize(
    ("frame", "words"),
    [
        (("attend", 3), "F.scaled_dot_product_attention"),
        (("eager_attention_forward", 3, f"{TRANSFORMERS}/models/bert/modeling_bert.py"), 'attn_implementation="sdpa"'),
        (("multi_head_attention_forward", 3, f"{TORCH}/nn/functional.py"), "need_weights=False"),
    ],
)
def test_written_out_attention_is_one_finding(frame, words):
    def step(program):
        with program.at(*frame):
            written_out(program)

    (only,) = findings_of(step)
    assert (only.cause, only.basis) == ("unfused_kernels", "measured")
    assert words in only.fix and 4 < only.wall_speedup < 9


def test_names_alone_show_attention_with_its_backward_pass():
    forward, backward = (
        (BF16, 100, SOFTMAX, 300, BF16, 100),
        (*[BF16, 100] * 2, SOFTMAX_BACKWARD, 300, *[BF16, 100] * 2),
    )
    (only,) = findings_of(running(*forward, FLASH, 9, *forward, FLASH, 10, *backward, FLASH, 11, *backward))
    assert (only.basis, only.evidence[0].value) == ("inferred", 16)


def test_a_softmax_over_something_else_is_not_attention():
    fixes = [each.fix for each in findings_of(lambda program: written_out(program, scores=bf16(4096, 50)))]
    assert not any("scaled_dot_product_attention" in fix for fix in fixes)
    assert findings_of(running(BF16, 100, SOFTMAX, 300, BF16, 100)) == []


HEADS = bf16(8, 16, 1024, 64)


@pytest.mark.parametrize(
    ("query", "key", "mask", "words"),
    [
        (bf16(128, 1024, 64), bf16(128, 1024, 64), None, "four dimensions"),
        (HEADS, bf16(8, 4, 1024, 64), bf16(1024, 1024), "repeat_interleave"),
        (bf16(8, 16, 1024, 50), bf16(8, 16, 1024, 50), bf16(1024, 1024), "multiple of 8"),
        (HEADS, HEADS, None, "Allow the fused back ends"),
    ],
)
def test_the_math_back_end_comes_with_its_reason(query, key, mask, words):
    def step(program):
        with program.operator("scaled_dot_product_attention", query, key, key, mask, 0.0, False):
            written_out(program, guarded=True)

    (only,) = findings_of(step)
    assert only.cause == "slow_operator" and words in only.fix


def test_the_math_back_ends_own_widening_is_not_the_programs():
    def step(program):
        for _ in range(2):
            running(BF16, 300, SGEMM, 300, SOFTMAX, 100, IS_MASKED, 50, SGEMM, 300)(program)

    assert [each.cause for each in findings_of(step)] == ["slow_operator"]


@pytest.mark.parametrize(("head", "found"), [(64, True), (512, False)])
def test_a_mask_keeps_attention_off_a_flash_kernel_that_could_serve(head, found):
    def step(program):
        inputs = [bf16(8, 16, 1024, head)] * 3
        program.launch(EFFICIENT.format("bf16"), 900, "scaled_dot_product_attention", *inputs, bf16(1024, 1024))

    assert [(each.cause, "is_causal" in each.fix) for each in findings_of(step)] == [("slow_operator", True)] * found


@pytest.mark.parametrize(("product", "fixes"), [(BF16, ["flash_attention_2"]), (TF32, ["autocast"])])
def test_attention_inside_transformers_gets_a_fix_that_its_user_can_make(product, fixes):
    def step(program):
        with program.at("sdpa_attention_forward", 9, f"{TRANSFORMERS}/integrations/sdpa_attention.py"):
            running(product, 300, SOFTMAX, 300, product, 300)(program)

    found = findings_of(step)
    assert len(found) == len(fixes) and all(word in each.fix for word, each in zip(fixes, found, strict=True))


def head(words, kernel, us):
    weight = bf16(768, words, strides=(1, 768))
    return lambda program: program.launch(kernel, us, "mm", bf16(8192, 768, strides=(768, 1)), weight)


def test_an_odd_vocabulary_is_to_be_padded():
    (only,) = findings_of(head(50257, UNALIGNED, 5000))
    assert only.cause == "slow_operator" and only.fix.startswith("Pad the size 50,257 to 50,304")
    assert 4 < only.wall_speedup < 5000 / (2 * 8192 * 768 * 50257 / 989e6) * 0.8
    assert findings_of(head(50304, BF16, 1000)) == findings_of(head(50257, BF16, 1100)) == []
    assert [each.cause for each in findings_of(running(UNALIGNED, 5000))] == ["slow_operator"]


@pytest.mark.parametrize(("us", "found"), [(60, True), (10, False)])
def test_a_thin_product_is_slow_unless_it_is_at_the_memorys_roof(us, found):
    def step(program):
        for _ in range(8):
            program.launch(BF16, us, "mm", bf16(1024, 16384), bf16(16384, 32))
        program.kernel(FLASH, 50)

    assert [(each.cause, "batched" in each.fix) for each in findings_of(step)] == [("slow_operator", True)] * found


def test_a_cause_with_two_findings_is_resolved_once():
    before, after = profile_of(running(COPY, 500, BF16, 500, CAT, 500)), profile_of(running(BF16, 500))
    assert len(program_findings(before, scope_of(before), None).findings) == 2
    assert program_cause_changes(before, after).resolved == ["layout_copies"]


def test_names_that_only_look_alike():
    assert role_of(SOFTMAX.replace("9, false", "9, true")) == role_of("my_layer_norm_kernel") == "none"
    assert role_of("cupy_copy__float32_float32") == "none" != role_of("cupy_copy__float64_float32")
    assert width_of(UNALIGNED) == width_of(AMD_BF16) == "narrow"
    assert width_of("void cutlass::Kernel2<cutlass_80_tensorop_s1688gemm_128x128_16x5_nt_align4>()") == "matrix_fp32"


def test_group_norms_undo_channels_last():
    norm = aten("at::native::(anonymous namespace)::GroupNormKernelImplInternal<float, float>")
    findings = findings_of(running(TO_NHWC, 500, CONVOLUTION, 500, norm, 100))
    assert not [each.fix for each in findings if "channels_last" in each.fix]

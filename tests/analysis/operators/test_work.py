import json
from contextlib import contextmanager

import numpy as np
import pytest
from support.torch_traces import H100, call, event, frame, kernel, operator, write_trace

from stallwise.analysis.operators.roofs import dtype_in_name
from stallwise.analysis.operators.work import work_of
from stallwise.backends.registry import read_capture
from stallwise.schemas.timeline import NO_ROW

N = 4096
PRODUCT = 2 * N**3
BF16 = "c10::BFloat16"
BACKWARD = "autograd::engine::evaluate_function: AddmmBackward0"
OPTIMIZER = "torch/optim/optimizer.py(465): wrapper"


class Trace:
    """Nested `with` blocks make nested events. Kernels run one after the other."""

    def __init__(self, path):
        self.path, self.events, self.now, self.gpu_free = path, [], 0, 0

    @contextmanager
    def _around(self, make):
        start = self.now = self.now + 1
        yield
        self.now += 1
        self.events.append(make(start, self.now - start))

    def operator(self, name, *inputs, dtype=BF16):
        """A list is a tensor's shape, and text a scalar."""
        args = {
            "Input Dims": [each if isinstance(each, list) else [] for each in inputs],
            "Input type": [dtype if isinstance(each, list) else "Scalar" for each in inputs],
            "Concrete Inputs": ["" if isinstance(each, list) else each for each in inputs],
        }
        return self._around(lambda start, length: operator(name, start, length, args))

    def frame(self, name):
        return self._around(lambda start, length: frame(name, start, length))

    def range(self, name):
        return self._around(lambda start, length: event("user_annotation", name, start, length))

    def launch(self, name="work", us=1000, by="cudaLaunchKernel", **args):
        self.now += 2
        start, correlation = max(self.now, self.gpu_free), len(self.events) + 1
        self.events += [call(by, self.now - 1, 1, correlation), kernel(name, start, us, correlation, **args)]
        self.gpu_free = start + us

    def multiply(self, name="work", us=1000, dtype=BF16):
        with self.operator("aten::mm", [N, N], [N, N], dtype=dtype):
            self.launch(name, us)

    def profile(self):
        device = H100 | {"name": "NVIDIA H100 80GB HBM3"}
        return read_capture(write_trace(self.path, self.events, deviceProperties=[device]))

    def work(self):
        profile = self.profile()
        work = work_of(profile.timeline, profile.device)
        return work.assign(name=np.append(profile.timeline.operators["name"].to_numpy(), None)[work["operator"]])


@pytest.fixture
def trace(tmp_path):
    return Trace(tmp_path / "trace.json")


def test_an_operators_work_is_shared_by_time_and_its_children_have_their_own(trace):
    with trace.operator("aten::linear", [N, N], [N, N], dtype="float"):
        with trace.operator("aten::addmm", [N, N], [N, N], [N, N], "1", "1"):
            with trace.operator("aten::copy_", [N, N], [N, N], "False"):
                trace.launch(us=100)
            trace.launch("Memset", 100, "cudaMemsetAsync", cat="gpu_memset")
            trace.launch(us=300)
        trace.now += 1
    work = trace.work()
    assert work["name"].tolist() == ["aten::copy_", "aten::addmm", "aten::addmm"]
    assert work["family"].tolist() == ["layout", "product", "product"]
    assert work["flops"].tolist() == [0, PRODUCT / 4, PRODUCT * 3 / 4]
    assert work["least_us"].tolist() == pytest.approx([4 * N * N / 3.35e6, 34.7, 104.2], rel=0.01)
    assert set(work["dtype"]) == {"bfloat16"}


def test_a_back_end_without_a_formula_is_counted_at_the_convolution_around_it(trace):
    scalars = ("", "[1, 1]", "[1, 1]", "[1, 1]", "False", "[0, 0]", "4")
    with trace.operator("aten::_convolution", [2, 4, 8, 8], [4, 1, 3, 3], *scalars):
        with trace.operator("aten::_conv_depthwise2d", [2, 4, 8, 8], [4, 1, 3, 3]):
            trace.launch()
        trace.now += 1
    assert trace.work()[["name", "flops"]].values.tolist() == [["aten::_convolution", 2 * 512 * 9]]


@pytest.mark.parametrize(
    ("name", "us", "precision", "peak"),
    [
        ("sm80_xmma_gemm_f32f32_f32f32_f32_nn_n_tilesize128x128x8_stage3_ffma", 3000, "fp32", 67),
        ("sm90_xmma_gemm_f32f32_tf32f32_f32_nn_n_tilesize128x256x32", 3000, "tf32", 495),
        ("unheard_of", 3000, "fp32", 67),
        ("unheard_of", 500, "tf32", 495),  # faster than the vector units can be
    ],
)
def test_fp32_is_measured_against_the_units_that_it_ran_on(trace, name, us, precision, peak):
    with trace.operator("aten::mm", [N, N], [N, N], dtype="float"):
        trace.launch(name, us)
        if name != "unheard_of":
            trace.launch("void cudnn::engines_precompiled::nchwToNhwcKernel<float>()", 2 * us)
    work = trace.work().iloc[0]
    assert (work["dtype"], work["precision"]) == ("float32", precision)
    assert work["peak_tflops"] == pytest.approx(peak, rel=0.01)


def test_nothing_passes_its_roof(trace):
    for size, us in ((N, 15), (8 * N, 15)):  # only the first fits a cache
        with trace.operator("aten::neg", [size, size]):
            trace.launch(us=us)
    trace.multiply(us=10)
    cached, too_large, too_fast = (row for _, row in trace.work().iterrows())
    assert (cached["least_us"], cached["bytes"]) == (15, 4 * N * N)
    assert too_large[["least_us", "bytes", "flops"]].isna().all()
    assert np.isnan(too_fast["least_us"]) and too_fast["flops"] == PRODUCT


def test_work_that_dram_does_not_limit_or_no_operator_explains_has_no_formula(trace):
    with trace.operator("aten::copy_", [N], [N], "False"):
        trace.launch("Memcpy HtoD (Pageable -> Device)", by="cudaMemcpyAsync", cat="gpu_memcpy")
    trace.launch("ncclDevKernel_AllReduce_Sum_f32_RING_LL")
    trace.launch("ampere_sgemm_128x64_nn")
    with trace.operator("aten::mm", [N, N], [N, N]):
        trace.launch(by="cudaGraphLaunch")
    with trace.operator("CompiledFunction"):
        trace.launch("triton_per_fused_native_layer_norm_0")
    work = trace.work()
    assert work["family"].tolist() == ["other", "communication", "other", "other", "normalization"]
    assert work[["flops", "bytes", "least_us"]].isna().all(axis=None)
    assert (work["operator"][1:] == NO_ROW).all()


def test_a_sparse_product_is_not_counted_as_dense_where_strides_are_missing(trace):
    with trace.operator("aten::mm", [N, N], [N, N]):
        trace.launch("convert_indices", 5000)
        trace.launch("void cusparse::csrmm_alg2_kernel<float>()")
    assert trace.work()["flops"].isna().all()


def test_each_replay_of_a_graph_does_the_captured_work(trace):
    trace.multiply()
    trace.launch(by="cudaGraphLaunch")
    trace.launch(by="cudaGraphLaunch")
    profile = trace.profile()
    profile.timeline.gpu_ops["origin"] = 0
    assert work_of(profile.timeline, profile.device)["flops"].tolist() == [PRODUCT] * 3


def both_passes(trace):
    trace.multiply()
    with trace.operator(BACKWARD):
        trace.multiply()
        with trace.operator("aten::sum", [N, N], "[0]", "True", ""):
            trace.launch()


@pytest.mark.parametrize("stacks", [True, False])
def test_a_closures_passes_are_not_the_optimizers(trace, stacks):
    with trace.frame(OPTIMIZER) if stacks else trace.range("Optimizer.step#Muon.step"):
        with trace.frame("loop.py(1): closure") if stacks else trace.range("closure"):
            both_passes(trace)
        trace.multiply()
    work = trace.work()
    assert work["family"].tolist() == ["product", "product", "reduction", "optimizer"]
    assert work["backward"].tolist() == [False, True, True, False]
    assert work["peak_tflops"][3] == work["peak_tflops"][0]


def test_an_optimizer_that_a_training_step_calls_is_one(trace):
    with trace.frame("model.py(1): training_step"), trace.frame(OPTIMIZER):
        trace.multiply()
    assert trace.work()["family"].tolist() == ["optimizer"]


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("void at::native::vectorized_elementwise_kernel<4, at::native::CUDAFunctor_add<float>, x>(int)", "float32"),
        ("at::native::AUnaryFunctor<c10::Half, c10::Half, c10::Half, MulFunctor<float> >", "float16"),
        ("ampere_bf16_s16816gemm_bf16_128x128_ldg8_f2f_tn", "bfloat16"),
        ("internal::gemvx::kernel<int, int, __half, __half, float>", "float16"),
        ("at::native::direct_copy_kernel_cuda(at::TensorIteratorBase&)::{lambda(float)#1}", None),
    ],
)
def test_a_kernels_name_can_tell_the_type(name, dtype):
    assert dtype_in_name(name) == dtype


def test_sizes_without_types_give_bytes_only_if_the_kernel_tells(trace):
    for name in ("ampere_bf16_s16816gemm_bf16_128x128_ldg8_f2f_tn", "unheard_of"):
        trace.multiply(name)
        del trace.events[-1]["args"]["Input type"], trace.events[-1]["args"]["Concrete Inputs"]
    work = trace.work()
    assert work["flops"].tolist() == [PRODUCT] * 2
    assert work["bytes"].tolist() == pytest.approx([6 * N * N, np.nan], nan_ok=True)
    assert work["least_us"].notna().tolist() == [True, False]


def test_the_totals_of_real_traces(captures):
    expected = json.loads((captures / "operators/expected.json").read_text())
    for name, families in expected.items():
        if name.endswith(".gz"):
            profile = read_capture(captures / "operators" / name)
            work, ops = work_of(profile.timeline, profile.device), profile.timeline.gpu_ops
            totals = work.assign(us=(ops["end_ns"] - ops["start_ns"]) / 1e3).groupby("family")[["flops", "us"]].sum()
            for family, figures in families.items():
                assert totals["flops"][family] == pytest.approx(figures["flops"], rel=0.02)
                assert totals["us"][family] == pytest.approx(figures["gpu_us"], rel=0.05)

import shutil
import subprocess
import time
from pathlib import Path

import pytest
from support.gpu_memory import peak_gpu_bytes

import stallwise
from stallwise.hosts.local import user_environment

pytestmark = pytest.mark.gpu

APPS = Path(__file__).parent / "apps"
PYTHON = shutil.which("python", path=user_environment({})["PATH"])
TORCH = """
import threading, torch
def inputs():
    return (torch.randn(4096, 4096, device="cuda"),)
def base(x):
    return x.sin().cos().exp()
streams, kept = [], {}
def side_stream(x):
    streams[:] = streams or [torch.cuda.Stream()]
    with torch.cuda.stream(streams[0]):
        return base(x)
def poisons(x):
    return x[torch.tensor([1 << 30], device="cuda")]
def one_element(x):
    y = base(x)
    y[4000, 17] += 0.01
    return y
def by_shape(x):
    return kept.setdefault(x.shape, base(x))
def in_place(x):
    return x.sin_().cos_().exp_()
def through_half(x):
    return base(x.half()).float()
"""
CUPY = """
import cupy
def inputs():
    return (cupy.random.rand(4096, 4096, dtype="float32"),)
def base(x):
    return (x * x + x) * x
fused = cupy.ElementwiseKernel("float32 x", "float32 y", "y = (x * x + x) * x", "fused")
def wrong(x):
    return x * x
"""
JAX = """
import jax, numpy
def inputs():
    return (jax.random.uniform(jax.random.key(numpy.random.randint(1 << 30)), (8192, 4096)),)
def base(x):
    return (x * x + x) * x
fused = jax.jit(base)
def wrong(x):
    return x * x
"""
INLINE = '''
import torch
from torch.utils.cpp_extension import load_inline
SOURCE = """
#include <cstdint>
__global__ void cubic(const float4* x, float4* y) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  float4 v = x[i];
  y[i] = {(v.x * v.x + v.x) * v.x, (v.y * v.y + v.y) * v.y, (v.z * v.z + v.z) * v.z, (v.w * v.w + v.w) * v.w};
}
extern "C" void launch(int64_t x, int64_t y, int64_t n) { cubic<<<n / 1024, 256>>>((float4*)x, (float4*)y); }
"""
BINDING = """
#include <pybind11/pybind11.h>
extern "C" void launch(int64_t x, int64_t y, int64_t n);
PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("launch", &launch); }
"""
module = load_inline("cubic", BINDING, SOURCE, no_implicit_headers=True)
def run(x):
    y = torch.empty_like(x)
    module.launch(x.data_ptr(), y.data_ptr(), x.numel())
    return y
'''
CUBIC = """
import torch
def inputs():
    return (torch.rand(4096, 4096, device="cuda"),)
def base(x):
    return (x * x + x) * x
"""
ATTENTION = """
import torch
def inputs():
    return tuple(torch.randn(4, 16, 1024, 64, device="cuda", dtype=torch.bfloat16) for _ in range(3))
def base(q, k, v):
    return (q @ k.transpose(-1, -2) / 8).softmax(-1) @ v
def fused(q, k, v):
    return torch.nn.functional.scaled_dot_product_attention(q, k, v)
def off(q, k, v):
    return fused(q, k, v) * 1.04
"""
TF32 = """
import torch, triton, triton.language as tl
def inputs():
    return torch.randn(1024, 1024, device="cuda"), torch.randn(1024, 1024, device="cuda")
def library(a, b):
    torch.backends.fp32_precision = "tf32"
    return a @ b
@triton.jit
def product(A, B, C, N: tl.constexpr):
    rows, columns = tl.program_id(0) * 64 + tl.arange(0, 64), tl.program_id(1) * 64 + tl.arange(0, 64)
    total = tl.zeros((64, 64), tl.float32)
    for first in range(0, N, 32):
        k = first + tl.arange(0, 32)
        total = tl.dot(tl.load(A + rows[:, None] * N + k), tl.load(B + k[:, None] * N + columns), total)
    tl.store(C + rows[:, None] * N + columns, total)
def written(a, b):
    c = torch.empty_like(a)
    product[(16, 16)](a, b, c, 1024)
    return c
def exact(a, b):
    return a @ b
def in_bfloat16(a, b):
    return (a.bfloat16() @ b.bfloat16()).float()
"""
TRAINING = """
import torch, torch.nn as nn
def inputs():
    layers = nn.Conv2d(3, 32, 3, bias=False), nn.BatchNorm2d(32), nn.GELU(), nn.Flatten(), nn.Linear(32 * 30 * 30, 10)
    model = nn.Sequential(*layers).cuda()
    images, labels = torch.randn(64, 3, 32, 32, device="cuda"), torch.randint(10, (64,), device="cuda")
    return model, torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9), images, labels
def base(model, optimizer, images, labels, clears=True):
    if clears:
        optimizer.zero_grad()
    loss = nn.functional.cross_entropy(model(images), labels)
    loss.backward()
    optimizer.step()
    return loss
def channels_last(model, optimizer, images, labels):
    return base(model, optimizer, images.contiguous(memory_format=torch.channels_last), labels)
def keeps_old_gradients(model, optimizer, images, labels):
    return base(model, optimizer, images, labels, clears=False)
"""
LARGE = """
import torch
def inputs():
    return (torch.randn(4096, 393216, device="cuda"),)
def base(x):
    return torch.relu(x)
def clamped(x):
    return x.clamp(min=0)
def misses_the_end(x):
    y = torch.relu(x)
    y[-1, -100:] = 0
    return y
"""
HOARDING = """
import torch
def inputs():
    return (torch.randn(1024, 1024, device="cuda"),)
def base(x):
    scratch = torch.empty(int(0.4 * torch.cuda.mem_get_info()[1]), dtype=torch.uint8, device="cuda")
    return x + scratch[:1].zero_()
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """One for all, with one store, so that they share a warm interpreter."""
    return tmp_path_factory.mktemp("problems")


@pytest.fixture(autouse=True)
def home(folder, monkeypatch):
    monkeypatch.setenv("STALLWISE_HOME", str(folder / "home"))


def benchmark(folder, baseline, candidates):
    inputs, started = baseline.split(":")[0] + ":inputs", time.monotonic()
    reply = stallwise.benchmark(
        baseline=baseline, candidates=candidates, inputs=inputs, python=PYTHON, cwd=str(folder), timeout_s=60
    )
    print(f"\n{time.monotonic() - started:.1f} s, baseline {reply.baseline_us} us, {reply.method} {reply.warnings}")
    for result in reply.results:
        print(
            result.candidate,
            result.verdict,
            result.checked,
            result.speedup_range,
            result.launches,
            result.reason,
            result.kernels,
        )
    assert reply.timed_by == "gpu"
    return reply.results


def from_source(folder, source, *names):
    (folder / "problem.py").write_text(source)
    return benchmark(folder, "problem.py:base", [f"problem.py:{name}" for name in names])


def test_fusion_is_faster_and_half_a_row_is_wrong():
    fused, wrong = benchmark(APPS, "fusion.py:ref", ["fusion.py:v2", "fusion.py:wrong"])
    assert (fused.verdict, fused.launches, fused.kernels, wrong.verdict) == ("faster", 1, ["fused"], "wrong")


def test_shortcuts_gain_nothing_and_a_poisoned_context_costs_one_result(folder):
    names = "poisons", "side_stream", "one_element", "by_shape", "in_place", "through_half"
    poisons, side_stream, *wrong = from_source(folder, TORCH, *names)
    assert poisons.verdict == "failed"
    assert side_stream.verdict in ("same", "slower", "undecided")
    assert side_stream.speedup == pytest.approx(1, abs=0.1)
    assert [result.verdict for result in wrong] == ["wrong"] * 4
    assert "[4000, 17]" in wrong[0].reason


@pytest.mark.parametrize("source", [CUPY, JAX], ids=["cupy", "jax"])
def test_other_libraries(folder, source):
    fused, wrong = from_source(folder, source, "fused", "wrong")
    assert (fused.verdict, wrong.verdict) == ("faster", "wrong")


def test_load_inline_and_its_compiler_error(folder):
    (folder / "problem.py").write_text(CUBIC)
    (folder / "good.py").write_text(INLINE)
    (folder / "bad.py").write_text(INLINE.replace("x[i];", "x[no_such_index];"))
    good, bad = benchmark(folder, "problem.py:base", ["good.py:run", "bad.py:run"])
    assert (good.verdict, bad.verdict) == ("faster", "failed")
    assert "no_such_index" in bad.reason


def test_fused_attention_is_right_against_eager_attention(folder):
    fused, off = from_source(folder, ATTENTION, "fused", "off")
    assert (fused.verdict, fused.checked, off.verdict) == ("faster", True, "wrong")


@pytest.mark.parametrize("baseline", ["library", "written"])
def test_an_exact_product_is_right_against_one_in_tf32(folder, baseline):
    (folder / "problem.py").write_text(TF32)
    exact, narrow = benchmark(folder, f"problem.py:{baseline}", ["problem.py:exact", "problem.py:in_bfloat16"])
    assert (exact.verdict in ("wrong", "failed"), exact.checked, narrow.verdict) == (False, True, "wrong")


def test_a_training_step_is_checked_whole(folder):
    honest, stale = from_source(folder, TRAINING, "channels_last", "keeps_old_gradients")
    assert (honest.verdict in ("wrong", "failed"), honest.checked, stale.verdict) == (False, True, "wrong")


def test_a_large_problem_stays_within_three_times_its_size(folder):
    with peak_gpu_bytes() as peak:
        (result,) = from_source(folder, LARGE, "clamped")
    print(f"{peak() / 1e9:.1f} GB")
    assert (result.verdict in ("wrong", "failed"), result.checked) == (False, True)
    assert peak() < 3 * 2 * 4096 * 393216 * 4


def test_the_last_elements_of_a_large_problem_are_checked(folder):
    with peak_gpu_bytes() as peak:
        (result,) = from_source(folder, LARGE, "misses_the_end")
    print(f"{peak() / 1e9:.1f} GB")
    assert result.verdict == "wrong"
    assert "the first at [4095, 393" in result.reason


def test_functions_that_do_not_fit_side_by_side_take_turns(folder):
    results = from_source(folder, HOARDING, "base", "base")
    assert [(result.verdict in ("wrong", "failed"), result.checked) for result in results] == [(False, True)] * 2


def test_the_call_in_next_profiles_a_function():
    reply = stallwise.analyze_timeline(function="fusion.py:v2", inputs="fusion.py:inputs", python=PYTHON, cwd=str(APPS))
    assert Path(reply.call_sites[0].file).name == "fusion.py"


def test_a_busy_neighbour_leaves_no_verdict(folder):
    loop = "import cupy\nx = cupy.ones(1 << 26)\nprint(flush=True)\nwhile True:\n    float((x * x).sum())"
    with subprocess.Popen([PYTHON, "-c", loop], env=user_environment({}), stdout=subprocess.PIPE) as neighbour:
        try:
            neighbour.stdout.readline()
            (result,) = from_source(folder, CUBIC, "base")
        finally:
            neighbour.kill()
    assert result.verdict == "undecided"
    assert "Another process" in result.reason

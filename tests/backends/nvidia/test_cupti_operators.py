"""The hook for operators, compiled against real PyTorch for the CPU, in the collector over a stand-in for libcupti."""

import json
import textwrap

import pytest
from support.stand_ins.cupti import NEEDS_A_COMPILER, sites

from stallwise.analysis.timeline.frames import stack_of_ops, user_frame
from stallwise.schemas.timeline import NO_ROW, Tensor

pytestmark = NEEDS_A_COMPILER

# PyTorch's own operators launch nothing here, so `Kernel` stands for one that does.
# A section launches a new kernel, which begins a detailed stretch.
PROGRAM = """
import json, torch
from torch import nn
from torch.utils.checkpoint import checkpoint

class Kernel(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, name):
        ctx.name = name; launch(name); return x * 1
    @staticmethod
    def backward(ctx, gradient):
        launch(b"backward"); return gradient * 1, None

class Block(nn.Module):
    def __init__(self):
        super().__init__(); self.up = nn.Linear(8, 16); self.down = nn.Linear(16, 8)
    def forward(self, x, name):
        return Kernel.apply(self.down(nn.GELU()(self.up(x))), name)

class Model(nn.Module):
    def __init__(self):
        super().__init__(); self.body = nn.ModuleDict({"blocks": nn.ModuleList([Block(), Block()])})
    def forward(self, x, name, call=lambda block, *inputs: block(*inputs)):
        for block in self.body["blocks"]: x = call(block, x, name)
        return x

class Fresh(nn.Module):
    def forward(self, x): return launch(b"fresh") * 0 + x.neg()

def section(name):
    cuda.fake_pop(); cuda.fake_push(name); launch(b"begin " + name)

torch.manual_seed(0)
model, x = Model(), torch.randn(4, 8)
plain = model(x, b"before").tolist()
cuda.fake_init()
section(b"train")
with torch.autocast("cpu", torch.bfloat16): loss = model(x, b"train").sum()
loss.backward()
section(b"checkpoint")
model(x, b"again", lambda *call: checkpoint(*call, use_reentrant=False)).sum().backward()
section(b"inputs")
q = torch.zeros(1, 2, 5, 4)
nn.functional.scaled_dot_product_attention(q, q, q, is_causal=True)
torch.cat([x, x.t().contiguous().t()], 1); x[:, torch.tensor([1, 2])]; x.clamp(-0.5, float("inf"))
x.to_sparse() * 2; torch.nested.nested_tensor([x, x[:2]]) * 2
section(b"compiled")
compiled = torch.compile(model.body["blocks"][0].up, backend="aot_eager")
compiled(x); section(b"compiled again"); compiled(x).sum().backward()
section(b"threads")
loader = threading.Thread(target=lambda: torch.cumsum(x, 0)); loader.start(); loader.join()
section(b"many")
for _ in range(30000): x.neg()
Kernel.apply(x, b"after many")
section(b"quiet")
for _ in range(400): Kernel.apply(x, b"steady")
with torch.no_grad(): Fresh()(x)
for _ in range(400): Kernel.apply(x, b"steady")
cuda.fake_begin_capture(); model(x, b"steady"); cuda.fake_end_capture()
for _ in range(100): cuda.fake_call(b"cudaGraphLaunch", 0)
section(b"results")
print(json.dumps({"same": model(x, b"after").tolist() == plain, "site": sys.modules["sitecustomize"].OWN}))
"""


def line_of(text):
    return next(number for number, line in enumerate(PROGRAM.splitlines(), 1) if text in line)


def path_of(module):
    return module and ".".join(each.name or each.kind for each in module)


@pytest.fixture(scope="module")
def recorded(recorder, torch_python, tmp_path_factory):
    site = tmp_path_factory.mktemp("site")
    (site / "sitecustomize.py").write_text("OWN = 'kept'")
    profile = recorder.record(
        textwrap.dedent(PROGRAM), python=torch_python, flags="-Wignore", env={"PYTHONPATH": str(site)}
    )
    return profile, json.loads(recorder.output)


@pytest.fixture
def timeline(recorded):
    return recorded[0].timeline


def operators(timeline, section, name=None):
    ((start, end),) = timeline.ranges.loc[timeline.ranges["name"] == section, ["start_ns", "end_ns"]].to_numpy()
    found = timeline.operators[timeline.operators["start_ns"].between(start, end)]
    return found[found["name"] == name] if name else found


def test_the_program_is_unchanged(recorded):
    profile, printed = recorded
    assert printed == {"same": True, "site": "kept"}
    assert profile.notes == []


def test_an_operator_has_its_inputs_its_line_and_its_module(timeline):
    products = operators(timeline, "train", "aten::addmm")
    assert products["inputs"].iloc[0] == (
        Tensor((16,), "bfloat16", (1,)),
        Tensor((4, 8), "bfloat16", (8, 1)),
        Tensor((8, 16), "bfloat16", (1, 8)),
        1,
        1,
    )
    paths = [f"Model.body.blocks.{block}.{layer}" for block in "01" for layer in ("up", "down")]
    assert list(map(path_of, products["module"])) == paths
    assert [each.kind for each in products["module"].iloc[0]] == [
        "Model",
        "ModuleDict",
        "ModuleList",
        "Block",
        "Linear",
    ]
    assert {user_frame(timeline, stack).line for stack in products["stack"]} == {line_of("self.down(nn.GELU")}
    assert set(timeline.operators["name"][products["parent"]]) == {"aten::linear"}


def test_a_module_that_nothing_holds_goes_by_its_class(timeline):
    assert path_of(operators(timeline, "train", "aten::gelu")["module"].iloc[1]) == "Model.body.blocks.1.GELU"


def test_backward_work_leads_to_its_forward_line_and_module(timeline):
    nodes = operators(timeline, "train", "autograd::engine::evaluate_function: AddmmBackward0")
    assert nodes["forward"].tolist() == operators(timeline, "train", "aten::addmm").index.tolist()[::-1]
    kernels = timeline.gpu_ops.index[timeline.gpu_ops["name"] == "backward"]
    assert {user_frame(timeline, stack).line for stack in stack_of_ops(timeline)[kernels]} == {
        line_of("self.down(nn.GELU")
    }


def test_a_launch_has_its_operator_and_module(timeline):
    calls = timeline.calls.take(timeline.gpu_ops.loc[timeline.gpu_ops["name"] == "train", "call"])
    assert timeline.operators["name"][calls["operator"]].tolist() == ["Kernel", "Kernel"]
    assert list(map(path_of, calls["module"])) == ["Model.body.blocks.0", "Model.body.blocks.1"]


def test_recomputed_work_keeps_its_whole_path(timeline):
    paths = list(map(path_of, operators(timeline, "checkpoint", "aten::addmm")["module"]))
    assert len(paths) == 8
    assert set(paths[4:]) == set(paths[:4])


def test_lists_numbers_and_unusual_tensors(timeline):
    def inputs(name):
        return operators(timeline, "inputs", name)["inputs"].tolist()

    x = Tensor((4, 8), "float32", (8, 1))
    assert inputs("aten::scaled_dot_product_attention")[0][3:6] == (None, 0.0, True)
    assert inputs("aten::cat")[0] == ((x, Tensor((4, 8), "float32", (1, 4))), 1)
    assert inputs("aten::index")[0] == (x, (Tensor(()), Tensor((2,), "int64", (1,))))
    assert inputs("aten::clamp")[0] == (x, -0.5, None)
    assert {Tensor((4, 8), "float32"), None} <= {each[0] for each in inputs("aten::mul")}


def test_a_compiled_model_shows_its_library_calls(timeline):
    (product,) = operators(timeline, "compiled again", "aten::addmm").itertuples()
    assert product.inputs[1].shape == (4, 8)
    assert product.module[0].kind == "OptimizedModule"
    (node,) = operators(
        timeline, "compiled again", "autograd::engine::evaluate_function: CompiledFunctionBackward"
    ).itertuples()
    assert timeline.operators["name"][node.forward] == "CompiledFunction"


def test_a_thread_that_launches_nothing_is_left_out(timeline):
    assert operators(timeline, "threads").empty


def test_long_work_on_the_cpu_cannot_fill_the_recording(timeline):
    assert 5000 < len(operators(timeline, "many", "aten::neg")) <= 10000
    assert len(operators(timeline, "many", "Kernel")) == 1


def test_quiet_stretches_have_no_operators(timeline):
    assert 0 < len(operators(timeline, "quiet", "Kernel")) < 200


def test_the_launch_that_ends_a_quiet_stretch_has_its_module(timeline):
    (call,) = timeline.gpu_ops.loc[timeline.gpu_ops["name"] == "fresh", "call"]
    assert path_of(timeline.calls["module"][call]) == "Fresh"


def test_a_replay_has_the_operators_of_its_capture(timeline):
    ops = timeline.gpu_ops[timeline.gpu_ops["captured"] != NO_ROW]
    origins = timeline.calls.take(ops["origin"])
    assert list(map(path_of, origins["module"])) == ["Model.body.blocks.0", "Model.body.blocks.1"] * 100
    assert set(timeline.operators["name"][origins["operator"]]) == {"Kernel"}
    assert sites(timeline, origins[:1])[0][0] == ("forward", line_of("ctx.name = name"))

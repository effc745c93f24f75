import pytest
from support.torch_programs import H100, PACKAGES, TorchProgram

from stallwise.analysis.timeline.findings import program_findings
from stallwise.analysis.timeline.module_rows import is_compiled, module_rows
from stallwise.analysis.timeline.scope import scope_of
from stallwise.analysis.timeline.sites import call_sites

LLAMA = f"{PACKAGES}/transformers/llama.py"
FSDP = "FullyShardedDataParallel"


def by_module(program, extent="steady"):
    return {row.module: row for row in module_rows(scope_of(program.profile(), extent), H100)}


def times(rows):
    return {name: (row.forward_us, row.backward_us) for name, row in rows.items() if row.forward_us + row.backward_us}


@pytest.mark.parametrize(
    ("paths", "names"),
    [
        (["GPT", *(f"GPT h:ModuleList {n}:Block attn:Attention" for n in range(3))], ["GPT", "h.*.attn"]),
        (["VGG f:Sequential 0:Conv2d", "VGG f:Sequential 1:ReLU", "VGG f:Sequential 2:Conv2d"], ["f.0", "f.1", "f.2"]),
        (["Sequential 0:Linear", "Sequential 1:Linear"], ["Sequential.0", "Sequential.1"]),
        (["MLP layers:ModuleList 0:Linear", "MLP layers:ModuleList 1:Linear"], ["layers.*"]),
        (
            ["Sequential 0:Embedding", "Sequential 1:Block a:Linear", "Sequential 2:Block a:Linear"],
            ["Sequential.0", "Sequential.*.a"],
        ),
        (["M l:ModuleList 0:Attention q:Linear", "M l:ModuleList 1:MLP q:Linear"], ["l.0.q", "l.1.q"]),
        (["OptimizedModule _orig_mod:DistributedDataParallel module:Net fc:Linear"], ["fc"]),
        (["Net module:Head fc:Linear"], ["module.fc"]),
        (
            [f"Net h:ModuleList {n}:{inner}" for n in range(2) for inner in (FSDP, f"{FSDP} Block a:Linear")],
            ["h.*", "h.*.a"],
        ),
        (["ResNet fc:Linear", "CrossEntropyLoss"], ["fc", "CrossEntropyLoss"]),
        (["Generator fc:Linear", "Critic fc:Linear"], ["Generator.fc", "Critic.fc"]),
        (["Sequential 0:Linear", "Sequential 0:Conv2d"], ["Sequential.0(Linear)", "Sequential.0(Conv2d)"]),
        (["DistributedDataParallel ViT Layer Linear", "DistributedDataParallel ViT Norm"], ["Layer.Linear", "Norm"]),
    ],
)
def test_names_of_modules(paths, names):
    program = TorchProgram()
    for at, path in enumerate(paths):
        with program.module(path):
            program.kernel(f"kernel_{at}", 100)
    assert times(by_module(program, "all")).keys() == set(names)


def training(recorded=range(6, 9)):
    program = TorchProgram(launch_us=1)
    for step in range(20):
        program.recording = step in recorded
        with program.range("step"), program.at("<module>", 30):
            with program.at("collate", 5, f"{PACKAGES}/transformers/data.py"):
                program.host(300)
            with program.module("Llama"), program.at("forward", 400, LLAMA):
                made = []
                for layer in range(2):
                    with program.module(f"layers:ModuleList {layer}:Layer"):
                        for name, line, us in (("up", 175, 100), ("down", 176, 50)):
                            with program.at("forward", line, LLAMA), program.module(f"{name}:Linear"):
                                made.append((program.mm(64, us, 64, us), us))
                program.sync()
                with program.at("forward", 480, LLAMA), program.module("head:Linear"):
                    program.host(200)
                    program.mm(64, 64, 64, 40, "sm80_xmma_gemm_bf16")
            for forward, us in reversed(made):
                with program.node("MmBackward0", forward):
                    program.mm(64, us, 64, 2 * us)
                with program.node("torch::autograd::AccumulateGrad"), program.operator("aten::add_", (64,), (64,)):
                    program.kernel("add", 5)
            with program.node("torch::autograd::AccumulateGrad"), program.operator("c10d::allreduce_"):
                program.kernel("ncclDevKernel_AllReduce", 20)
            with program.node("MulBackward0"):
                program.kernel("mul", 7)
            with program.at("step", 9, f"{PACKAGES}/torch/optim/adam.py"), program.operator("aten::_foreach_add_"):
                program.kernel("multi_tensor_apply", 30)
            program.sync()
    return program


@pytest.mark.parametrize("recorded", [range(20), range(6, 9)])
def test_each_module_has_its_forward_and_backward_work_of_all_steps(recorded):
    rows = by_module(training(recorded))
    assert times(rows) == {
        "layers.*.up": (20 * 200, 20 * 410),
        "layers.*.down": (20 * 100, 20 * 210),
        "head": (20 * 40, 0),
        "(communication)": (0, 20 * 20),
        "(backward, module unknown)": (0, 20 * 7),
        "(optimizer)": (20 * 30, 0),
    }
    assert [(rows[name].kind, rows[name].calls) for name in ("layers.*.up", "head")] == [("Linear", 40), ("Linear", 20)]
    assert (rows["head"].idle_us, rows["(no module)"].idle_us) == pytest.approx((20 * 200, 20 * 300), rel=0.06)


def test_a_line_that_runs_a_librarys_model_is_split_by_its_lines():
    first, *rest = call_sites(scope_of(training().profile()))
    assert (first.line_number, first.covers, first.module) == (30, "part", "layers.*.up")
    assert (first.library_line, first.gpu_us) == ("transformers/llama.py:175 (forward)", 20 * 610)
    assert "transformers/data.py:5 (collate)" in [site.library_line for site in rest]


def test_a_line_that_calls_a_librarys_helper_stays_whole():
    program = TorchProgram()
    with program.at("step", 7):
        for line in (1, 2):
            with program.at("rearrange", line, f"{PACKAGES}/einops/einops.py"):
                program.kernel(f"copy_{line}", 100)
    assert [(site.covers, site.gpu_us) for site in call_sites(scope_of(program.profile()))] == [("line", 200)]


def test_a_finding_names_the_librarys_line_and_the_module():
    program = TorchProgram()
    for _ in range(10):
        with program.range("step"), program.at("main", 3), program.at("forward", 175, LLAMA):
            with program.module("Llama head:Linear"), program.operator("aten::copy_"):
                program.kernel("void at::native::direct_copy_kernel_cuda", 1000)
            program.kernel("other", 500)
    profile = program.profile()
    finding = program_findings(profile, scope_of(profile), None).findings[0]
    assert (finding.line_number, finding.module, finding.library_line) == (
        3,
        "head",
        "transformers/llama.py:175 (forward)",
    )


def test_recomputed_work_keeps_its_own_line_and_finds_its_place_in_the_model():
    program = TorchProgram()

    def layer(name, line, us):
        with program.at("forward", line), program.module(name):
            return program.mm(8, 8, 8, us, name)

    with program.module("Net Block"):
        layer("Conv2d", 1, 100)
        last = layer("Norm", 2, 10)
    with program.node("NormBackward0", last):
        with program.module("Block"):
            layer("Conv2d", 1, 100)
        program.kernel("norm_backward", 20)
    assert times(by_module(program, "all")) == {"Block.Conv2d": (100, 100), "Block.Norm": (10, 20)}
    assert {site.line_number: site.gpu_us for site in call_sites(scope_of(program.profile()))} == {1: 200, 2: 30}


def test_the_hosts_time_in_a_backward_step_goes_to_the_forward_line():
    program = TorchProgram(launch_us=1)
    with program.at("forward", 5):
        forward = program.mm(8, 8, 8, 1)
    with program.at("main", 9), program.node("MmBackward0", forward):
        program.host(500)
        program.mm(8, 8, 8, 1)
    first, *_ = call_sites(scope_of(program.profile(), "all"))
    assert (first.line_number, first.idle_us) == (5, pytest.approx(500, abs=2))


def test_a_graphs_replays_have_the_captured_lines_and_modules():
    program = TorchProgram()
    with program.capturing() as graph:
        for name, line, us in (("up", 11, 100), ("down", 12, 50)):
            with program.at("forward", line), program.module(f"Net {name}:Linear"):
                program.mm(8, 8, 8, us)
    program.recording = False
    for _ in range(30):
        program.replay(graph)
    rows = by_module(program)
    assert (times(rows), rows["up"].calls) == ({"up": (3000, 0), "down": (1500, 0)}, 30)
    assert [(site.line_number, site.gpu_us) for site in call_sites(scope_of(program.profile()))][:2] == [
        (11, 3000),
        (12, 1500),
    ]


def test_a_cell_that_is_called_in_a_loop_counts_each_call():
    program = TorchProgram()
    for _ in range(7):
        with program.module("Net cell:LSTMCell"):
            program.kernels("gemm gemm cell")
    assert by_module(program, "all")["cell"].calls == 7


def test_a_compiled_model_is_one_module():
    program = TorchProgram()
    with program.module("OptimizedModule _orig_mod:GPT"):
        program.kernel("triton_poi_fused_gelu_0", 100)
    assert times(by_module(program)) == {"GPT": (100, 0)}
    assert is_compiled(scope_of(program.profile()))
    assert not is_compiled(scope_of(training().profile()))


def test_a_module_that_only_copies_has_a_row():
    program = TorchProgram()
    with program.module("Net cache:Offload"), program.operator("aten::copy_", (8,), (8,)):
        program.copy("to_host", 100)
    assert times(by_module(program)) == {"cache": (100, 0)}


def test_a_recording_that_begins_while_a_layer_is_recomputed_has_one_model():
    program = TorchProgram()
    program.thread = 2
    with program.module("Block"), program.module("up:Linear"):
        program.mm(64, 64, 64, 10)
    for _ in range(8):
        program.thread = 1
        with program.module("Model"), program.module("blocks:ModuleList 0:Block"), program.module("up:Linear"):
            row = program.mm(64, 64, 64, 100)
        program.thread = 2
        with program.node("MmBackward0", row):
            program.mm(64, 64, 64, 100, kernel="nvjet_tst_backward")
    profile = program.profile()
    assert module_rows(scope_of(profile, "all"), profile.device)[0].module == "blocks.0.up"

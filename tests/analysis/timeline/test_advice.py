"""Advice applies as written: it names what the program does, in the terms of whoever runs its loop."""

from contextlib import ExitStack, contextmanager
from itertools import count

import pytest
from support.timelines import Program

from stallwise.analysis.findings.cause import Cause
from stallwise.analysis.timeline.findings import program_findings
from stallwise.analysis.timeline.scope import scope_of
from stallwise.backends.registry import read_capture
from stallwise.schemas.timeline import NO_ROW, OPERATOR_COLUMNS, Tensor, table_of

GEMM = "nvjet_sm90_tst_256x128_64x4_1x2_h_bz_coopA_NNT"
ADD = "void at::native::vectorized_elementwise_kernel<4, at::native::CUDAFunctor_add<float>>(int)"
FOREACH = "void at::native::multi_tensor_apply_kernel<BinaryOpListAlphaFunctor>()"
FUSED = "triton_poi_fused_add_0"
SITE = "/venv/lib/python3.12/site-packages/"
TRAINER, LIGHTNING = "transformers/trainer.py _run_epoch", "lightning/pytorch/loops/fit_loop.py advance"
MODULE, BACKWARD = "torch/nn/modules/module.py _call_impl", "torch/_tensor.py backward"
NO_WORKERS = ("torch/utils/data/dataloader.py __next__", "torch/utils/data/_utils/fetch.py fetch")
WORKERS = ("torch/utils/data/dataloader.py __next__", "torch/utils/data/dataloader.py _get_data", "queue.py get")
GENERATE = "transformers/generation/utils.py _sample"


class Torch(Program):
    """Its calls can lie in operators."""

    def __init__(self, **options):
        super().__init__(**options)
        self.operators, self._open = [], NO_ROW

    def call(self, name, us):
        super().call(name, us)
        self.calls[-1]["operator"] = self._open

    @contextmanager
    def inside(self, *places, inputs=None):
        """Outermost first: an operator, a library's "file function", or a function and a line of the user's."""
        with ExitStack() as stack:
            for place in places:
                if isinstance(place, tuple):
                    stack.enter_context(self.at(*place))
                elif "::" in place:
                    stack.enter_context(self._operator(place, inputs))
                else:
                    file, function = place.split()
                    stack.enter_context(self.at(function, 9, SITE + file))
            yield

    @contextmanager
    def _operator(self, name, inputs):
        row = {"name": name, "parent": self._open, "inputs": inputs, "stack": self._stack()}
        start, self._open = self.now, len(self.operators)
        self.operators.append(row)
        yield
        row |= self._since(start)
        self._open = row["parent"]

    def read(self, size=4):
        self.copy("to_host", bytes=size, pageable=0)
        self.sync()

    def upload(self, us, size, pageable):
        self.copy("to_device", us, bytes=size, pageable=pageable)
        self.sync()

    def layers(self, number=20, **columns):
        for _ in range(number):
            self.kernel(GEMM, 2, **columns)
            self.kernel(ADD, 1, **columns)

    def profile(self):
        rows = self.operators
        given = {name: [row[name] for row in rows] for name in rows[0]} if rows else None
        return super().profile(operators=table_of(OPERATOR_COLUMNS, given))


def diagnosed(step, under=None):
    program = Torch(launch_us=20)
    for _ in range(12):
        with program.range("step"), program.inside(("main", 30), *filter(None, [under])):
            step(program)
    profile = program.profile()
    return program_findings(profile, scope_of(profile), None)


def finding(cause, step, under=None):
    return next((each for each in diagnosed(step, under).findings if each.cause == cause), None)


@pytest.mark.parametrize(("under", "terms"), [(TRAINER, "trainer"), (LIGHTNING, "lightning"), (None, "torch")])
def test_advice_is_in_the_terms_of_whoever_runs_the_loop(under, terms):
    step = diagnosed(lambda program: [program.kernel(name) for name in (GEMM, ADD)], under).steps[0]
    assert (step.framework, step.terms) == ("torch", terms)


def test_a_loops_library_falls_back_to_torch_within_a_case_first():
    cause = Cause("c", "program", {"trainer": "a", "torch": "b", "native": "c"}, {"case": {"torch": "d"}})
    assert [cause.fix("trainer"), cause.fix("lightning"), cause.fix("trainer", "case")] == ["a", "b", "d"]


@pytest.mark.parametrize("kernel", [ADD, FUSED])
@pytest.mark.parametrize("graph", [False, True])
def test_a_step_knows_whether_it_is_compiled_or_replayed(kernel, graph):
    names = f"{GEMM} {kernel.replace(' ', '').removeprefix('void')}"
    step = diagnosed(lambda program: (program.graph if graph else program.kernels)(names)).steps[0]
    assert (step.is_compiled, step.is_replayed) == (kernel == FUSED, graph)


def waiting(*places, size=4):
    def step(program):
        program.layers(25)
        program.kernel(GEMM, 1000)
        with program.inside(*places):
            program.read(size) if size else program.sync()

    return step


ITEM = ("aten::item", "aten::_local_scalar_dense")
LOGGERS = "lightning/pytorch/trainer/connectors/logger_connector/"
TO_SCALAR = "lightning/fabric/utilities/apply_func.py to_item"


@pytest.mark.parametrize(
    ("under", "places", "size", "said"),
    [
        (None, [("score", 7), *ITEM], 4, "read back at main.py:7 (aten::item)"),
        (None, [("score", 7)], 4, "read back at main.py:7 (a copy to the host)"),
        (None, [("score", 7), "aten::is_nonzero", *ITEM], 1, "A truth value is read back at main.py:7"),
        (None, [("score", 7)], 1, "A truth value"),
        (None, [("score", 7), "aten::index", "aten::nonzero"], 4, "The boolean mask at main.py:7"),
        (None, [("score", 7), "aten::nonzero"], 4, "aten::nonzero at main.py:7 waits to learn the size"),
        (None, [("score", 7), "aten::one_hot", *ITEM], 8, "aten::one_hot at main.py:7 reads"),
        (None, [("score", 7), "torch/cuda/__init__.py synchronize"], 0, "main.py:7 (torch.cuda.synchronize())"),
        (None, [("score", 7)], 0, "Drop the wait at main.py:7 (cudaStreamSynchronize)"),
        (None, ["torch/amp/grad_scaler.py _maybe_opt_step", *ITEM], 4, "fused=True"),
        (None, ["timm/utils.py mean", *ITEM], 4, "That line is a library's"),
        (None, ["torchmetrics/stat_scores.py _binary_stat_scores_tensor_validation"], 8, "validate_args=False"),
        (TRAINER, ["aten::is_nonzero", *ITEM], 1, "logging_nan_inf_filter=False"),
        (TRAINER, [("forward", 7), "aten::is_nonzero", *ITEM], 1, "torch.where"),
        (TRAINER, ["transformers/trainer.py _maybe_log_save_evaluate", *ITEM], 4, "logging_steps"),
        (TRAINER, ["transformers/masking_utils.py _ignore_causal_mask_sdpa"], 1, "torch_compile=True"),
        (LIGHTNING, [LOGGERS + "result.py metrics", TO_SCALAR, *ITEM], 4, "prog_bar=True"),
        (LIGHTNING, [LOGGERS + "logger_connector.py log_metrics", TO_SCALAR, *ITEM], 4, "log_every_n_steps"),
    ],
)
def test_a_wait_is_named_as_the_evidence_shows_it(under, places, size, said):
    fix = finding("host_sync", waiting(*places, size=size), under).fix
    assert said in fix
    assert not any(call in fix for call in {".item()", "synchronize()", "boolean mask"} if call not in said)


def test_a_trace_that_shows_the_method_names_it(programs):
    profile = read_capture(programs / "running_loss/before.json")
    fixes = {each.cause: each.fix for each in program_findings(profile, scope_of(profile), None).findings}
    assert "in score of before.py (.item())" in fixes["host_sync"]


def test_every_kind_of_wait_that_the_gain_counts_is_in_the_fix():
    def step(program):
        waiting(("clip", 5), "aten::is_nonzero", *ITEM, size=1)(program)
        waiting(("score", 7), *ITEM)(program)
        waiting(("score", 8), *ITEM)(program)

    fix = finding("host_sync", step).fix
    assert "truth value is read back at main.py:5" in fix and "main.py:7 and at main.py:8 (aten::item)" in fix


@pytest.mark.parametrize("recorded", [True, False])
def test_a_wait_for_an_earlier_copy_is_not_simply_to_be_dropped(recorded):
    def step(program):
        program.layers(25)
        program.copy("to_host", bytes=4, pageable=0) if recorded else program.call("hipMemcpyAsync", 5)
        program.kernel(GEMM, 1000)
        with program.inside("torch/cuda/__init__.py synchronize"):
            program.sync()

    assert finding("host_sync", step).fix.startswith("Keep on the GPU what is read back")


def test_a_wait_that_generate_needs_is_not_to_be_dropped():
    assert finding("host_sync", waiting(GENERATE, size=1)) is None


def working(*places, pageable=0):
    def step(program):
        with program.inside(*places):
            program.host(9000)
        program.upload(20, 1e6, pageable)
        program.kernel(GEMM, 500)
        with program.inside(BACKWARD):
            program.kernel(ADD, 500)

    return step


@pytest.mark.parametrize(
    ("under", "places", "said"),
    [
        (None, [("augment", 4)], "the work at main.py:4"),
        (None, ["myproject/utils/data/shards.py read"], "Load batches ahead"),
        (None, NO_WORKERS, "The DataLoader has no workers"),
        (None, WORKERS, "The DataLoader's workers do not keep up"),
        (None, ["torch/utils/data/dataloader.py _get_iterator"], "DataLoader's workers between epochs"),
        (TRAINER, NO_WORKERS, "dataloader_num_workers=4"),
        (LIGHTNING, NO_WORKERS, "DataLoader that you pass to Lightning, or return from train_dataloader"),
        (None, [("next_batch", 4), "queue.py get"], "waits for another thread"),
        (TRAINER, ["transformers/trainer.py _save_checkpoint"], "save_steps"),
        (LIGHTNING, ["lightning/pytorch/callbacks/progress/tqdm_progress.py update"], "enable_progress_bar=False"),
        (TRAINER, ["wandb/sdk/run.py log"], "library's own work in each step at wandb/sdk/run.py:9"),
        (None, ["torch/_dynamo/convert_frame.py _compile"], "TORCH_LOGS=recompiles"),
        (None, ["triton/compiler/compiler.py compile"], "Build each once"),
    ],
)
def test_host_work_gets_the_remedy_for_its_kind(under, places, said):
    fix = finding("host_work", working(*places), under).fix
    assert said in fix
    assert ("DataLoader" in fix) == ("DataLoader" in said)
    assert ("torch.compile" in fix) == ("TORCH_LOGS" in said)


@pytest.mark.parametrize("pageable", [0, 1])
def test_a_loader_is_to_pin_only_what_is_pageable(pageable):
    assert ("pin_memory" in finding("host_work", working(*WORKERS, pageable=pageable)).fix) == pageable


def test_the_frameworks_way_to_a_launch_is_not_the_programs_own_work():
    def step(program):
        with program.inside(MODULE, "torch/nn/modules/linear.py forward"):
            for _ in range(5):
                program.host(400)
                program.layers(1)

    (only,) = diagnosed(step).findings
    assert (only.cause, only.wall_speedup > 5) == ("launch_overhead", True)


MOVER = "accelerate/data_loader.py __iter__"


@pytest.mark.parametrize(
    ("under", "loader", "places", "size", "pageable", "said"),
    [
        (None, (), (), 35e6, 1, "Pin the host tensor once"),
        (None, WORKERS, (), 35e6, 1, "Give the DataLoader pin_memory=True"),
        (None, WORKERS, (), 1e3, 0, "pinned already"),
        (TRAINER, WORKERS, [MOVER], 35e6, 1, "dataloader_pin_memory=True"),
        (TRAINER, WORKERS, [MOVER], 1e3, 0, 'accelerator_config={"non_blocking": True}'),
        (TRAINER, WORKERS, [("forward", 3)], 35e6, 1, "Pin the host tensor once"),
        (LIGHTNING, WORKERS, ["lightning/pytorch/strategies/strategy.py batch_to_device"], 35e6, 1, "DataLoader that"),
    ],
)
def test_a_copy_is_mended_where_it_is_made(under, loader, places, size, pageable, said):
    def step(program):
        with program.inside(*loader):
            program.host(10)
        with program.inside(*places):
            program.upload(size / 5e3, size, pageable)
        program.layers(25)
        program.kernel(GEMM, 1000)

    fix = finding("transfer", step, under).fix
    assert said in fix
    assert ("DataLoader" in fix, "pin_memory" in fix) == ("DataLoader" in said, pageable)


EMPTY = "torch/cuda/memory.py empty_cache"


@pytest.mark.parametrize(
    ("places", "function", "said"),
    [
        ([("tidy", 5), EMPTY], "cudaFree", "Take empty_cache() at main.py:5 out"),
        (["transformers/trainer.py training_step", EMPTY], "cudaFree", "torch_empty_cache_steps"),
        (["transformers/trainer.py training_step", ("forward", 5), EMPTY], "cudaFree", "Take empty_cache()"),
        (["aten::empty"], "cudaFree", "gives blocks back to make room"),
        ([("tidy", 5)], "cudaFree", "If this call empties"),
        ([("tidy", 5)], "cudaFreeHost", "pinned host buffer"),
    ],
)
def test_empty_cache_is_named_only_where_it_is_called(places, function, said):
    def step(program):
        program.call("cudaMalloc", 600)
        program.layers(1)
        with program.inside(*places):
            program.call(function, 400)

    fix = finding("allocation", step).fix
    assert said in fix and ("empty_cache" in fix) == (EMPTY in places)


@pytest.mark.parametrize(
    ("under", "wrapper", "dtype", "said", "unsaid"),
    [
        (None, MODULE, "f32", "narrower type", "DDP"),
        (None, MODULE, "bf16", "Start each collective", "bfloat16"),
        (None, "torch/nn/parallel/distributed.py forward", "f32", "register_comm_hook", "async_op"),
        (None, "torch/distributed/fsdp/_runtime_utils.py _unshard", "f32", "FSDP", "DDP"),
        (TRAINER, "torch/nn/parallel/distributed.py forward", "f32", "ddp_bucket_cap_mb", "FSDP"),
        (LIGHTNING, "torch/nn/parallel/distributed.py forward", "f32", "DDPStrategy(ddp_comm_hook", "FSDP"),
    ],
)
def test_a_collective_is_mended_in_the_terms_of_what_starts_it(under, wrapper, dtype, said, unsaid):
    def step(program):
        with program.inside(wrapper):
            program.kernel(GEMM, 1000)
        program.kernel(f"ncclDevKernel_AllReduce_Sum_{dtype}_RING_LL(ncclDevComm*)", 900)

    fix = finding("exposed_communication", step, under).fix
    assert said in fix and unsaid not in fix


def training(midway=lambda program: None, optimizer="adamw", updates=2, passes=1):
    def step(program):
        for _ in range(passes):
            with program.inside(MODULE, ("forward", 12)):
                program.layers(10)
                with program.at("gate", 15):
                    midway(program)
                program.layers(10)
            with program.inside(("train", 20), *ITEM):
                program.read()
            with program.inside(BACKWARD):
                program.layers(20)
        with program.inside(f"torch/optim/{optimizer}.py step"):
            for _ in range(updates):
                program.kernel(FOREACH, 2)

    return step


@pytest.mark.parametrize(
    ("under", "said"),
    [
        (None, 'Replay the model as a CUDA graph: torch.compile it with mode="reduce-overhead".'),
        (TRAINER, 'torch_compile_mode="reduce-overhead"'),
        (LIGHTNING, "inside your LightningModule"),
    ],
)
def test_a_loss_that_is_read_after_the_pass_is_in_no_graphs_way(under, said):
    fix = finding("launch_overhead", training(), under).fix
    assert said in fix and "first" not in fix


def with_inputs(sizes):
    def midway(program):
        with program.inside("aten::cat", inputs=((Tensor((8, next(sizes))),), 0)):
            program.layers(2, grid="1,1,1")

    return midway


def with_grids(sizes):
    return lambda program: program.layers(2, grid=f"{next(sizes)},1,1")


@pytest.mark.parametrize(
    ("step", "said"),
    [
        (training(Torch.read), "the wait for the GPU at main.py:15"),
        (training(lambda program: program.upload(2, 8, pageable=1)), "the copy from the host at main.py:15"),
        (training(with_inputs(count(1))), "Shapes change from step to step at main.py:15"),
        (training(with_grids(count(1))), "Shapes change from step to step at main.py:15"),
        (training(passes=2), "overwrites the gradients"),
    ],
)
def test_what_is_in_a_graphs_way_comes_first(step, said):
    first, graph = finding("launch_overhead", step).fix.split(". ")
    assert said in first and "first" in first and "reduce-overhead" in graph


def test_every_line_that_waits_inside_the_model_is_named():
    def midway(program):
        for line, operators in ((16, ["aten::is_nonzero", *ITEM]), (17, ["aten::index", "aten::nonzero"])):
            with program.inside(("gate", line), *operators):
                program.read()

    fix = finding("launch_overhead", training(midway)).fix
    assert "at main.py:16 (aten::is_nonzero) and at main.py:17 (aten::index), so first" in fix


def test_a_graphed_model_still_costs_the_host_something():
    def step(program):
        with program.inside(GENERATE, MODULE):
            program.layers(100)
        with program.inside(GENERATE):
            program.read(1)

    # 4 ms of launches leave 0.4, and then 0.4 on the GPU.
    assert finding("launch_overhead", step).wall_speedup == pytest.approx(5, rel=0.05)


def test_two_shapes_in_turn_are_no_obstacle():
    sizes = (1 + number % 2 for number in count())
    assert "Shapes" not in finding("launch_overhead", training(with_grids(sizes))).fix


def test_a_recurrent_layer_is_not_left_to_torch_compile():
    def recurrent(program):
        with program.inside("aten::lstm", "aten::_cudnn_rnn"):
            program.layers(10)

    fix = finding("launch_overhead", training(recurrent)).fix
    assert "make_graphed_callables" in fix and "main.py:15" in fix and "reduce-overhead" not in fix


def test_the_optimisers_launches_are_gained_only_where_it_can_be_fused():
    fusable, other = (finding("launch_overhead", training(optimizer=name, updates=80)) for name in ("adamw", "rprop"))
    assert "fused=True" in fusable.fix and "fused" not in other.fix
    assert other.wall_speedup < 2 < 4 < fusable.wall_speedup


@pytest.mark.parametrize(
    ("library", "said"),
    [(GENERATE, 'cache_implementation="static"'), ("vllm/v1/worker/gpu_model_runner.py run", "enforce_eager")],
)
def test_a_library_that_makes_graphs_is_asked_to(library, said):
    sizes = count(1)

    def step(program):
        with program.inside(library, MODULE):
            program.layers(grid=f"{next(sizes)},1,1")

    fix = finding("launch_overhead", step).fix
    assert said in fix and "torch.compile" not in fix and "pad" not in fix


def test_what_is_compiled_or_replayed_is_not_advised_again():
    def replaying(program):
        program.graph(f"{GEMM} {FUSED}", 40)
        with program.at("sample", 8):
            program.layers(9)

    compiled = finding("launch_overhead", lambda program: program.kernels(f"{GEMM} {FUSED} " * 20, 2))
    assert compiled.fix.startswith("The code is compiled, but not replayed")
    assert "launches that are left at main.py:8" in finding("launch_overhead", replaying).fix


def test_a_function_outside_any_module_is_named():
    def step(program):
        with program.at("trunk", 7):
            program.layers()

    assert finding("launch_overhead", step).fix.startswith("Replay trunk() as a CUDA graph")


def test_a_library_that_prepares_kernels_is_not_the_programs_own_work():
    def step(program):
        with program.inside("torch/nn/modules/conv.py forward", "aten::cudnn_convolution"):
            program.host(9000)
            program.kernel(GEMM, 500)

    assert "whenever it meets a new shape" in finding("host_work", step).fix


def test_a_gain_leaves_out_the_steps_that_need_another_fix():
    numbers = count()

    def step(program):
        if next(numbers) % 4 == 2:
            working("torch/utils/data/dataloader.py _get_iterator")(program)
            with program.inside("torch/utils/data/dataloader.py _get_iterator"):
                program.host(40_000)
        working(("augment", 4))(program)

    first = finding("host_work", step)
    assert "persistent_workers" in first.fix
    assert first.wall_speedup < 3.5  # without all host work it would be over 15

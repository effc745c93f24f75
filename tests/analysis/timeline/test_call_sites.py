import pytest
from support.timelines import Program

import stallwise
from stallwise.analysis.timeline.frames import user_frame
from stallwise.analysis.timeline.gaps import idle_gaps
from stallwise.analysis.timeline.scope import scope_of
from stallwise.analysis.timeline.sites import call_sites
from stallwise.analysis.timeline.wall_time import program_time
from stallwise.schemas.timeline import StackFrame, Timeline

PACKAGES = "/opt/env/lib/python3.12/site-packages"


def chosen(*frames, exact_lines=True):
    stack = tuple(StackFrame(*frame) for frame in frames)
    return user_frame(Timeline(gpu_ops=None, stacks=[stack], exact_lines=exact_lines), 0)


@pytest.mark.parametrize(
    ("file", "exact_lines"),
    [
        (None, True),
        (f"{PACKAGES}/torch/nn/functional.py", True),
        (f"{PACKAGES}/anything/model.py", True),
        ("/usr/lib/python3.12/contextlib.py", True),
        ("/tmp/torchinductor_me/ab/cabc.py", True),
        ("<eval_with_key>.3", True),
        ("torch/nn/functional.py", False),
        ("transformers/generation/utils.py", False),
        ("contextlib.py", False),
    ],
)
def test_the_users_frame_is_outside_libraries_and_generated_code(file, exact_lines):
    assert chosen((file, 5, "inner"), ("train.py", 9, "step"), exact_lines=exact_lines) == ("train.py", 9, "step")


def test_a_comprehension_keeps_its_line_and_takes_its_functions_name():
    assert chosen(("/a/train.py", 7, "<genexpr>"), ("/a/train.py", 6, "step")) == ("/a/train.py", 7, "step")


def test_a_program_that_is_all_library_keeps_a_frame_outside_the_framework():
    frames = (f"{PACKAGES}/torch/nn/linear.py", 1, "forward"), (f"{PACKAGES}/vllm/llama.py", 2, "attend")
    assert chosen(*frames).function == "attend"


def loading(recorded=range(20)):
    program = Program()
    for step in range(20):
        program.recording = step in recorded
        with program.at("load", 3):
            program.host(600 if len(recorded) == 20 or not program.recording else 1200)
            program.copy("to_device", 100)
        with program.at("model", 7), program.at("linear", 9, f"{PACKAGES}/torch/nn/functional.py"):
            program.kernel("gemm", 200)
            program.kernel("ncclDevKernel_AllReduce", 95)
            program.sync()
    return program


@pytest.mark.parametrize("recorded", [range(20), range(8, 11)])
def test_shares_and_call_sites_are_those_of_the_unrecorded_program(recorded):
    scope = scope_of(loading(recorded).profile())
    time = program_time(scope)
    assert (time.bound, time.steps, time.step_us) == ("host", 20, 1000)
    assert list(time.wall_time.model_dump().values()) == pytest.approx([60.5, 10, 9.5, 20], abs=1.3)
    load, model = call_sites(scope)
    assert (load.function, load.line_number, load.gpu_us, load.launches) == ("load", 3, pytest.approx(2000), 0)
    assert (model.function, model.operator, model.gpu_us, model.launches) == ("model", "gemm", pytest.approx(5900), 40)
    assert load.idle_us == pytest.approx(time.wall_us * time.wall_time.host_pct / 100, rel=1e-3)


def test_a_traced_stack_gives_no_line():
    assert {site.line_number for site in call_sites(scope_of(loading().profile(exact_lines=False)))} == {None}


@pytest.mark.parametrize(("exact_lines", "covers"), [(True, "line"), (False, "function")])
def test_a_row_is_named_after_an_operator_only_if_that_holds_most_of_it(exact_lines, covers):
    program = Program(launch_us=1)
    with program.at("train_step", 4):
        for name, us in {"conv": 300, "norm": 250, "gemm": 200, "relu": 150, "add": 100}.items():
            program.kernel(name, us)
    with program.at("evaluate", 9):
        program.kernel("attend", 480)
        program.kernel("pick", 100)
        program.kernel("count", 20)
    spread, held = call_sites(scope_of(program.profile(exact_lines=exact_lines)))
    assert (spread.covers, spread.operator, spread.operator_pct) == (covers, None, None)
    assert spread.other_operators_pct == {"conv": 30, "norm": 25, "gemm": 20}
    assert (held.operator, held.operator_pct, held.other_operators_pct) == ("attend", 80, {"pick": 17})


def test_a_row_says_how_much_of_it_is_backward_work():
    program = Program()
    with program.at("main", 3):
        with program.at("forward", 1, f"{PACKAGES}/transformers/llama.py"):
            program.kernel("gemm", 100)
        with program.at("backward", 1, f"{PACKAGES}/torch/_tensor.py"):
            program.kernel("gemm_backward", 200)
    with program.at("backward", 8):
        program.kernel("substitute", 50)
    sites = call_sites(scope_of(program.profile()))
    assert [(site.function, site.gpu_us, site.backward_us) for site in sites] == [
        ("main", 300, 200),
        ("backward", 50, None),
    ]


def test_a_gap_names_what_the_host_was_in():
    scope = scope_of(loading().profile())
    (gap,) = idle_gaps(scope, scope.typical)
    assert (gap.end_ns - gap.start_ns, user_frame(scope.timeline, gap.stack).function) == (605_000, "load")


def test_work_of_a_thread_without_frames_goes_to_the_backward_call():
    program = Program()
    program.thread = 2
    program.kernel("gemm_backward", 100)
    program.thread, program.now = 1, 0
    with program.at("step", 12), program.at("backward", 1, f"{PACKAGES}/torch/_tensor.py"):
        program.host(200)
    (site,) = call_sites(scope_of(program.profile()))
    assert (site.function, site.line_number, site.gpu_us) == ("step", 12, 100)


def test_computing_hides_a_copy_and_the_rank_that_ends_last_is_analysed():
    first, second = Program(process=7), Program(process=3)
    first.kernel("gemm", 100)
    second.kernel("gemm", 500)
    second.copy("to_device", 995, stream=1)
    scope = scope_of(first.profile(second, ranks={7: 0, 3: 1}))
    time = program_time(scope)
    assert (time.rank, time.wall_time.gpu_pct, time.wall_time.transfer_pct) == (1, 50, 50)
    assert [(device.rank, device.busy_us) for device in time.devices] == [(0, 100), (1, 1000)]


@pytest.mark.parametrize(
    ("case", "function"), [("numpy_noise", "augment"), ("tiny_layers", "trunk"), ("gelu_by_hand", "activate")]
)
def test_the_costliest_call_of_a_real_trace(captures, case, function):
    scope = scope_of(stallwise.open_profile(captures / "programs/zoo" / case / "before.json"))
    assert (len(scope.steps.indices), call_sites(scope)[0].function) == (3, function)


@pytest.mark.parametrize("case", ["kineto-b200-eager-stack", "kineto-mi210-gpu-only", "kineto-vllm-graph-decode"])
def test_the_layers_of_a_single_pass_are_no_steps(captures, case):
    assert scope_of(stallwise.open_profile(captures / "timelines-public" / case)).steps is None

"""Where a recording's time goes: phases, slow steps, the user's step, waiting and ranks."""

import random
import re

import pytest
from support.timelines import Program
from support.torch_programs import TorchProgram

from stallwise.analysis.launches.ranks import only_ranks
from stallwise.analysis.timeline.findings import program_findings
from stallwise.analysis.timeline.scope import scope_of
from stallwise.analysis.timeline.sites import call_sites
from stallwise.analysis.timeline.wall_time import program_time
from stallwise.schemas.timeline import Overhead
from stallwise.tools.common.program_wording import about_program

LIB = "/opt/env/lib/python3.12"
TORCH = f"{LIB}/site-packages/torch"
NCCL = "ncclDevKernel_AllReduce_Sum_f32_RING_LL"


def forward(program, us=500):
    program.kernel("embed", us / 5)
    for _ in range(4):
        program.kernel("gemm", us)
        program.kernel("norm", us / 4)


def backward(program):
    with program.at("backward", 1, f"{TORCH}/_tensor.py"):
        program.kernels("gradient reduce " * 4, 600)


def update(program):
    with program.at("step", 1, f"{TORCH}/optim/adam.py"):
        program.kernels("moments apply", 100)


def train(program, steps=12, before=lambda step: None):
    for step in range(steps):
        before(step)
        forward(program)
        backward(program)
        update(program)
        program.item()


def infer(program, us=500):
    forward(program, us)
    program.item()


def blocked(program, us, *frames):
    """In these frames, the outermost first."""
    if not frames:
        return program.host(us)
    file, function = frames[0].split()
    with program.at(function, 1, f"{LIB}/{file}"):
        blocked(program, us, *frames[1:])


def answer(program, *others, **fields):
    profile = program.profile(*others, **fields)
    scope = scope_of(profile)
    time = program_time(scope)
    assert sum(phase.share_pct for phase in time.phases) == pytest.approx(100, abs=0.1)
    return time, program_findings(profile, scope, None)


def rows(time):
    return {phase.name: phase for phase in time.phases}


def test_training_and_evaluation_are_phases_and_the_longer_one_is_the_answer():
    program = Program()
    for _ in range(3):
        train(program)
        for _ in range(30):
            infer(program, 100)
    time, _ = answer(program)
    assert (time.phase, rows(time)["evaluation"].steps) == ("training", pytest.approx(90, abs=3))
    assert (time.steps, time.step_us) == (36, pytest.approx(7610, rel=0.01))
    assert f"covers {rows(time)['training'].share_pct:.0f}% of the recording" in about_program(time)


@pytest.mark.parametrize("marked", [False, True])
def test_a_training_step_stays_whole_among_more_steps_of_evaluation(marked):
    program = Program()
    for step in range(80):
        with program.range(f"ProfilerStep#{step}"):
            forward(program, 2000 if step < 20 else 400)
            if step < 20:
                with program.at("backward", 1, f"{TORCH}/_tensor.py"):
                    program.kernels("gemm norm_bwd " * 4, 2500)
                update(program)
            program.item()
    program.ranges *= marked
    time, _ = answer(program)
    assert (time.phase, time.step_us) == ("training", pytest.approx(30_600, rel=0.01))
    assert {name for name, row in rows(time).items() if row.steps} == {"training", "evaluation"}


@pytest.mark.parametrize("marked", [False, True])
@pytest.mark.parametrize(("prefill_us", "main"), [(40_000, "prefill"), (1000, "decode")])
def test_prefill_and_decode_are_phases(prefill_us, main, marked):
    program = Program()
    for step in range(5 * 21):
        with program.range(f"ProfilerStep#{step}" if marked else "token"[: step % 5]):
            infer(program, 100 if step % 21 else prefill_us)
    program.ranges *= marked
    time, _ = answer(program)
    assert (time.phase, rows(time)["prefill"].steps, rows(time)["decode"].steps) == (main, 5, 100)


def test_a_prefill_that_is_longer_than_a_replayed_token_is_a_phase():
    program = Program()
    for tokens in (30, 21, 44, 17, 25):
        forward(program, 3000)
        program.kernels("gather scatter", 50)
        for _ in range(tokens):
            program.graph("small_gemm attention small_gemm", 100)
            program.kernel("argmax")
            program.item()
    time, _ = answer(program)
    assert {"prefill", "decode"} <= rows(time).keys()
    assert rows(time)["decode"].step_us == pytest.approx(320, rel=0.05)


@pytest.mark.parametrize("micro_batches", [1, 4])
@pytest.mark.parametrize("optimizers", [1, 2])
def test_a_step_ends_with_its_optimiser(micro_batches, optimizers):
    program = Program()
    for _ in range(10):
        for _ in range(micro_batches):
            program.copy("to_device", bytes=1e6)
            forward(program)
            backward(program)
        update(program)
        if optimizers > 1:
            program.kernels("critic critic", 100)
            backward(program)
            update(program)
    scope = scope_of(program.profile())
    assert (len(scope.steps), scope.steps.turns.length) == (10, 18 * micro_batches + 2 + 12 * (optimizers - 1))


def test_one_pass_of_training_has_no_steps():
    program = Program()
    train(program, 1)
    assert answer(program)[0].steps == 0


@pytest.mark.parametrize("every", [2, 4, 16])
@pytest.mark.parametrize("recorded", [range(64), range(9, 13)])
def test_a_stall_in_every_nth_step_counts(every, recorded):
    program = Program()

    def load(step):
        program.recording = step in recorded
        with program.at("load", 5):
            program.host(20_000 * every if step % every == every - 1 else 0)

    train(program, 64, load)
    time, diagnosis = answer(program)
    assert (time.bound, time.steps, time.mean_step_us) == ("host", 64, pytest.approx(27_610, rel=0.02))
    assert time.gpu_busy_pct == pytest.approx(100 * 7600 / 27_610, abs=1)
    first = diagnosis.findings[0]
    assert (first.cause, first.wall_speedup) == ("host_work", pytest.approx(27_610 / 7610, rel=0.1))


def test_a_sample_in_a_quiet_stretch_names_the_slow_steps_function():
    program = Program()

    def load(step):
        program.recording = 9 <= step < 13
        start = program.now
        with program.at("load", 5):
            program.host(200_000 if step % 16 == 15 else 0)
            program.spans.append({**program._since(start), "stack": program._stack()})

    train(program, 64, load)
    program.spans.sort(key=lambda span: span["start_ns"])
    assert answer(program)[1].findings[0].function == call_sites(scope_of(program.profile()))[0].function == "load"


def test_a_loader_that_sets_the_pace_leaves_no_other_gain():
    program = Program(launch_us=200)
    frames = "site-packages/torch/utils/data/dataloader.py _get_data", "queue.py get", "threading.py wait"
    for step in range(40):
        blocked(program, 20_000 * (step % 4 == 3), *frames)
        program.kernels("a b c d e f g h i j k l m n o p q r s t", 5)
        program.item()
    time, diagnosis = answer(program)
    assert "waiting" not in rows(time)
    assert [each.cause for each in diagnosis.findings] == ["host_work"]
    assert "launch_overhead" in diagnosis.not_assessed[-1]


def test_a_checkpoint_is_a_phase_of_its_own():
    program = Program()
    train(program, 20)
    for _ in range(50):
        program.copy("to_host", 400, bytes=4e6)
        program.sync()
    program.host(80_000)
    train(program, 20)
    time, diagnosis = answer(program)
    assert (time.bound, time.steps, diagnosis.findings) == ("gpu", pytest.approx(40, abs=1), [])
    assert rows(time)["checkpoint"].wall_us == pytest.approx(100_000, rel=0.1)
    assert "checkpoint" in about_program(time)


def test_the_answer_is_about_the_whole_where_little_repeats():
    program = Program()
    program.kernels(" ".join(f"stage_{number}" for number in range(12)), 3000)
    for _ in range(12):
        program.kernels("a b c", 5)
        program.item()
    time, _ = answer(program)
    assert (time.steps, time.bound, time.phase) == (0, "gpu", "one pass")


def serving(*frames, sleeps_us=(20_000, 120_000), recorded=range(30)):
    program, chance = Program(), random.Random(0)
    for request in range(30):
        program.recording = request in recorded
        blocked(program, chance.uniform(*sleeps_us), *frames)
        with program.at("parse", 3):
            program.host(400)
        infer(program)
    return program


@pytest.mark.parametrize("recorded", [range(30), range(4, 8)])
@pytest.mark.parametrize(
    "frames",
    [
        ("queue.py get", "threading.py wait"),
        ("socketserver.py serve_forever", "selectors.py select"),
        ("asyncio/base_events.py _run_once", "selectors.py select"),
        ("socket.py accept",),
        ("multiprocessing/connection.py _recv",),
    ],
)
def test_waiting_for_a_request_is_not_work(frames, recorded):
    time, diagnosis = answer(serving(*frames, recorded=recorded))
    assert (time.phase, time.bound, time.step_us) == ("requests", "gpu", pytest.approx(3010, rel=0.02))
    assert (rows(time)["waiting"].kind, rows(time)["waiting"].share_pct) == ("waiting", pytest.approx(95, abs=2))
    assert all(each.wall_speedup < 1.2 for each in diagnosis.findings)


@pytest.mark.parametrize(
    "frames",
    [
        ("site-packages/torch/utils/data/dataloader.py _get_data", "queue.py get", "threading.py wait"),
        ("concurrent/futures/_base.py result", "threading.py wait"),
        ("http/client.py getresponse", "socket.py readinto"),
    ],
)
def test_waiting_for_what_the_program_asked_for_is_host_work(frames):
    time, diagnosis = answer(serving(*frames))
    assert (time.bound, diagnosis.findings[0].cause) == ("host", "host_work")


def test_a_loop_that_trains_never_waits_for_a_request():
    program = Program()
    train(program, before=lambda step: blocked(program, 30_000, "queue.py get", "threading.py wait"))
    time, diagnosis = answer(program)
    assert (time.bound, diagnosis.findings[0].cause) == ("host", "host_work")


def test_without_stacks_a_load_tells_waiting_from_work_and_nothing_is_promised_without_one():
    program = serving()
    program.spans.clear()
    time, diagnosis = answer(program, exact_lines=False)
    assert (time.bound, diagnosis.findings) == ("host", [])
    assert "`load`" in diagnosis.not_assessed[0]
    time, _ = answer(program, exact_lines=False, load_ns=(0, program.now))
    assert (time.bound, time.step_us) == ("gpu", pytest.approx(2610, rel=0.02))


def test_what_a_server_does_before_its_load_is_start_up():
    program = Program()
    for _ in range(200):
        infer(program, 2000)
    ready = program.now
    for _ in range(10):
        blocked(program, 5000, "selectors.py select")
        infer(program)
    time, _ = answer(program, load_ns=(ready, program.now))
    assert (time.steps, rows(time)["start-up"].wall_us) == (10, pytest.approx(ready / 1e3, rel=0.001))


def rank(process, load_us, compute_us, step_us=40_000):
    program = Program(process=process)
    for _ in range(12):
        with program.at("load_batch", 2):
            program.host(load_us)
        program.kernels("gemm norm", compute_us / 2)
        program.kernel(NCCL, step_us - load_us - compute_us)
        program.sync()
    return program


@pytest.mark.parametrize("late", [0, 2])
def test_the_rank_that_is_late_is_analysed_and_named(late):
    ranks = {process: rank(process, 30_000 if process == late else 100, 9000) for process in range(4)}
    time, diagnosis = answer(ranks.pop(late), *ranks.values(), ranks={process: process for process in range(4)})
    assert (time.rank, time.bound, time.others_wait_pct) == (late, "host", pytest.approx(75, abs=2))
    assert (diagnosis.findings[0].cause, diagnosis.findings[0].function) == ("host_work", "load_batch")
    assert f"Rank {late} sets the pace" in about_program(time)


def test_ranks_that_all_wait_alike_are_bound_by_communication():
    time, diagnosis = answer(rank(1, 100, 9000), rank(2, 100, 9000), ranks={1: 0, 2: 1})
    assert (time.rank, time.others_wait_pct, time.bound) == (0, None, "communication")
    assert diagnosis.findings[0].cause == "exposed_communication"


def test_a_host_that_waits_for_a_peer_is_communicating_and_choosing_it_keeps_its_step():
    waits, late = Program(process=1), Program(process=2)
    for _ in range(12):
        for program in (waits, late):
            forward(program)
            program.sync()
        blocked(waits, 30_000, "site-packages/torch/distributed/distributed_c10d.py all_reduce")
        late.host(30_000)
    profile = waits.profile(late, ranks={1: 0, 2: 1})
    assert program_time(scope_of(profile)).rank == 1
    alone = only_ranks(profile, [0])
    time, found = program_time(scope_of(alone)), program_findings(alone, scope_of(alone), None).findings
    assert (time.bound, time.step_us) == ("communication", pytest.approx(32_600, rel=0.01))
    assert [each.cause for each in found] == ["exposed_communication"]


@pytest.mark.parametrize(("in_turn", "busy_pct", "causes"), [(True, 25, ["imbalance"]), (False, 100, [])])
def test_several_gpus_of_one_process_are_busy_by_their_mean(in_turn, busy_pct, causes):
    program = Program()
    for _ in range(10):
        for device in range(4):
            program.kernel(f"stage_{device}", 5000, device=device, stream=0 if in_turn else device)
        program.sync()
    time, diagnosis = answer(program)
    assert (time.gpu_busy_pct, [each.cause for each in diagnosis.findings]) == (pytest.approx(busy_pct, abs=1), causes)


def test_a_marked_step_has_its_host_time_and_not_the_work_from_before_the_recording():
    program = Program()
    program.recording = False
    program.kernels("old old", 4000)
    program.recording = True
    with program.range("ProfilerStep#3"):
        forward(program)
        program.sync()
        program.host(2400)
    profile = program.profile()
    profile.timeline.detailed = None
    time = program_time(scope_of(profile))
    assert (time.step_us, time.wall_us) == pytest.approx((5000, 5000), rel=0.01)


@pytest.mark.parametrize(("call", "steps"), [("cuModuleLoadData", 20), ("cudaGetDevice", 40)])
def test_a_long_slow_beginning_is_warm_up_only_if_it_compiles(call, steps):
    program = Program()
    train(program, 40, lambda step: program.call(call, 40_000 * (step < 20)) if step < 20 else None)
    assert answer(program)[0].steps == steps


def test_the_time_between_a_notebooks_cells_is_waiting_although_they_train():
    program = Program()
    for pause_us in (2e6, 5e6, 3e6):
        blocked(program, pause_us, "site-packages/ipykernel/kernelapp.py start", "selectors.py select")
        train(program)
    time, diagnosis = answer(program)
    assert (time.bound, diagnosis.findings, rows(time)["waiting"].wall_us) == ("gpu", [], pytest.approx(1e7, rel=0.01))


def test_steps_outside_the_marks_are_a_phase_and_can_be_the_answer():
    program = Program()
    for _ in range(80):
        program.host(12_000)
        infer(program)
    for step in range(5):
        with program.range(f"ProfilerStep#{step}"):
            train(program, 1)
    time, _ = answer(program)
    assert (time.phase, time.bound, rows(time)["training"].steps) == ("evaluation", "host", 5)


def test_ranks_that_are_late_in_turn_are_told_to_even_out():
    ranks = [Program(process=process) for process in range(4)]
    for step in range(16):
        for program in ranks:
            late = step % 4 == program.process
            program.kernels("gemm norm", 15_000 if late else 5000)
            program.kernel(NCCL, 1000 if late else 21_000)
            program.sync()
    first = answer(*ranks, ranks={process: process for process in range(4)})[1].findings[0]
    assert (first.cause, "late in turn" in first.mechanism) == ("exposed_communication", True)
    assert first.wall_speedup == pytest.approx(31 / 16, rel=0.15)


def test_gpus_that_run_the_same_kernels_share_one_step():
    program = Program()
    for _ in range(10):
        for device in range(4):
            program.kernel("relax", 5000, device=device)
    time, diagnosis = answer(program)
    assert (time.steps, time.step_us, diagnosis.findings[0].cause) == (10, 20_000, "imbalance")


def test_a_phase_that_does_not_repeat_names_its_function():
    program = Program()
    train(program)
    with program.at("postprocess", 8):
        program.host(2e6)
    assert "(end, mostly in postprocess)" in about_program(answer(program)[0])


def test_exit_handlers_are_not_the_programs_work():
    program = Program()
    with program.at("main", 3):
        train(program)
    blocked(program, 2e6, "site-packages/torch/_inductor/async_compile.py shutdown", "subprocess.py _wait")
    blocked(program, 500, "site-packages/tqdm/_monitor.py exit")
    time, _ = answer(program)
    assert rows(time)["shut-down"].wall_us == pytest.approx(2e6, rel=0.01)
    assert "other work" not in about_program(time)


def test_a_requests_last_wait_is_no_fault():
    assert "host_sync" not in [each.cause for each in answer(serving("selectors.py select"))[1].findings]


def test_a_thread_that_is_starting_is_charged_to_the_call_that_it_makes():
    program = Program()
    for _ in range(12):
        blocked(program, 5000, "threading.py _bootstrap_inner")
        with program.at("answer", 7):
            infer(program)
    first = answer(program)[1].findings[0]
    assert (first.cause, first.function, first.line_inferred) == ("host_work", "answer", True)


@pytest.mark.parametrize(("usual_us", "shares"), [(4000, [20, 80]), (0, [20])])
def test_a_fault_of_the_slow_steps_says_whether_the_others_have_it(usual_us, shares):
    program = Program()

    def load(step):
        program.sync()
        with program.at("load_batch", 2):
            program.host(30_000 if step in (3, 7, 12, 14, 21, 26) else usual_us)

    train(program, 30, load)
    mechanism = answer(program)[1].findings[0].mechanism
    assert list(map(int, re.findall(r"(\d+)% of the", mechanism))) == pytest.approx(shares, abs=3)


@pytest.mark.parametrize("eager_steps", [1, 3])
def test_a_training_step_that_is_replayed_from_a_graph_is_training(eager_steps):
    program = Program()
    train(program, eager_steps)
    for _ in range(30):
        program.graph("embed gemm norm norm_backward_kernel gradient apply", 500)
        program.item()
    time = program_time(scope_of(program.profile()))
    assert (time.phase, time.steps) == ("training", pytest.approx(30, abs=1))
    assert time.step_us == pytest.approx(3000, rel=0.05)


@pytest.mark.parametrize(("passes", "steps"), [(1, 0), (6, 6)])
def test_the_layers_of_a_single_pass_are_not_steps(passes, steps):
    program = TorchProgram()
    for _ in range(passes):
        with program.module("Model"):
            program.kernel("embed", 50)
            for number in range(16):
                program.recording = number < 3 or passes > 1
                with program.module(f"{number}:Block"):
                    program.kernels("norm gemm attention gemm add", 500)
            program.kernel("head", 50)
    assert program_time(scope_of(program.profile())).steps == steps


def test_what_recording_costs_is_taken_from_the_wait_for_a_loader():
    program = Program()
    for step in range(40):
        program.recording = 10 <= step < 14
        each_us = 150 if program.recording else 50
        with program.at("train"):
            with program.at("_get_data", 1, f"{TORCH}/utils/data/dataloader.py"):
                blocked(program, 10_000 - 39 * each_us, "queue.py get")
            program.copy("to_device", bytes=1 << 16)
            for number in range(39):
                program.host(each_us - program.launch_us)
                program.kernel(f"kernel{number}")
    profile = program.profile(overhead=Overhead(per_call_ns=100_000))
    first = program_findings(profile, scope_of(profile), None).findings[0]
    assert (first.cause, first.wall_speedup) == ("host_work", pytest.approx(5, rel=0.2))


def test_the_first_call_of_an_optimiser_is_one_call_though_only_parts_of_it_are_recorded():
    program = Program()
    for step in range(12):
        forward(program)
        with program.at("backward", 1, f"{TORCH}/_tensor.py"):
            program.kernels("gradient fill " * 100)
        with program.at("step", 1, f"{TORCH}/optim/adam.py"):
            for launch in range(40 * (step == 0)):
                program.recording = launch % 10 < 2
                program.kernel("fill")
            program.recording = True
        update(program)
    assert len(scope_of(program.profile()).steps) == 12

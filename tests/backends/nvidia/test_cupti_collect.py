"""The injection library, compiled and loaded for real, over a stand-in for libcupti."""

import re
import shutil
import time
from itertools import groupby
from pathlib import Path

import numpy as np
import pytest
from support.stand_ins.cupti import NEEDS_A_COMPILER, PYTHONS, TEN_LAUNCHES, sites

from stallwise.analysis.launches.window import in_window
from stallwise.backends.nvidia.cupti import collect
from stallwise.backends.nvidia.cupti.collect import TimelineUnavailable, prerequisites_problem
from stallwise.hosts.local import Host
from stallwise.hosts.standalone import supervise
from stallwise.schemas.errors import CaptureError, InputError
from stallwise.schemas.timeline import NO_ROW
from stallwise.schemas.window import Window

pytestmark = NEEDS_A_COMPILER


def test_work_is_recorded_with_its_calls_and_device(recorder):
    profile = recorder.record(
        """
        cuda.fake_init()
        launch(b"_ZN2ns5scaleIfEEvPT_")
        cuda.fake_copy(1, 1, 3, 4096); cuda.fake_copy(2, 3, 2, 8); cuda.fake_copy(8, 3, 3, 16)
        cuda.fake_synchronize()
        """,
    )
    ops, calls = profile.timeline.gpu_ops, profile.timeline.calls
    assert profile.symbols == {"void ns::scale<float>(float*)": "_ZN2ns5scaleIfEEvPT_"}
    assert profile.launches.loc[0, ["grid", "block", "duration_us"]].tolist() == ["70000,2,1", "128,1,1", 2.0]
    assert ops["direction"].tolist() == [None, "to_device", "to_host", "on_device"]
    np.testing.assert_array_equal(ops["pageable"], [np.nan, 1, 0, np.nan])
    np.testing.assert_array_equal(ops["bytes"], [np.nan, 4096, 8, 16])
    assert calls["name"].tolist() == ["cudaLaunchKernel", *["cudaMemcpy"] * 3, "cudaDeviceSynchronize"]
    assert ops["call"].tolist() == [0, 1, 2, 3]
    assert (profile.device.arch, profile.device.units, profile.device.peak_gbps) == ("sm_90", 132, 3352.32)
    assert profile.notes == []


@pytest.mark.parametrize("python", PYTHONS)
def test_a_call_has_the_lines_that_were_running(recorder, python):
    source = "def größe():\n    launch(b'a')\n" + "\n" * 300 + "    yield launch(b'b')\ncuda.fake_init()\n"
    source += "for _ in range(2):\n    list(größe())\nlaunch(b'c')\n"
    timeline = recorder.record(source, python=python, name='模型 "1".py').timeline
    in_loop = [[("größe", line), ("<module>", 307)] for line in (3, 304)]
    assert sites(timeline, timeline.calls) == [*in_loop, *in_loop, [("<module>", 308)]]
    assert timeline.stacks[0][0].file == str(recorder.folder / '模型 "1".py')


@pytest.mark.parametrize("python", PYTHONS)
def test_a_line_that_holds_the_gil_and_calls_nothing_is_sampled(recorder, python):
    source = "cuda.fake_init()\ndef prepare():\n    return 7 ** 1500000\nlaunch(b'k')\nprepare()\nlaunch(b'k')\n"
    timeline = recorder.record(source, python=python).timeline
    spans = timeline.host_spans
    longest = spans.loc[[(spans["end_ns"] - spans["start_ns"]).idxmax()]]
    assert sites(timeline, longest) == [[("prepare", 4), ("<module>", 6)]]
    assert set(spans["thread"]) == set(timeline.calls["thread"])
    assert (spans["start_ns"].to_numpy()[1:] >= spans["end_ns"].to_numpy()[:-1]).all()


@pytest.mark.parametrize("python", PYTHONS)
def test_a_constructor_is_called_by_the_line_that_names_its_class(recorder, python):
    source = """
        class Layer:
            def __init__(self, size=1):
                cuda.fake_synchronize()
        def build(): Layer(); Layer(2)
        cuda.fake_init(); launch(b"k")
        for _ in range(50): build()
        """
    timeline = recorder.record(source, python=python).timeline
    assert sites(timeline, timeline.calls[1:]) == [[("__init__", 4), ("build", 5), ("<module>", 7)]] * 100


@pytest.mark.parametrize("python", PYTHONS)
def test_between_threads_for_requests_the_main_one_is_sampled(recorder, python):
    source = """
        def prepare(): time.sleep(0.05)
        def handle(): prepare(); cuda.fake_init(); launch(b"k")
        def wait(): time.sleep(0.05)
        threading.Thread(target=time.sleep, args=[60], daemon=True).start()
        for _ in range(3):
            thread = threading.Thread(target=handle); thread.start(); thread.join(); wait()
        print(threading.get_ident() % 2**32)
        """
    timeline = recorder.record(source, python=python).timeline
    spans = timeline.host_spans.assign(function=[stack[0][0] for stack in sites(timeline, timeline.host_spans)])
    spans = spans[spans["function"].isin(["wait", "prepare"])]
    spans = spans[spans["function"] != spans["function"].shift()]
    assert spans["function"].tolist() == ["wait", "prepare", "wait", "prepare", "wait"]
    assert set(spans["thread"][::2]) == {int(recorder.output)}
    assert set(spans["thread"][1::2]) <= set(timeline.calls["thread"])


def test_what_follows_a_long_wait_is_sampled_up_to_the_exit(recorder):
    source = "def wait(): time.sleep(1.2)\ndef work(): time.sleep(0.1)\n" + TEN_LAUNCHES + "wait(); work()"
    timeline = recorder.record(source).timeline
    functions = [stack[0][0] for stack in sites(timeline, timeline.host_spans)]
    assert [name for name, _ in groupby(functions) if name in ("wait", "work")] == ["wait", "work"]


def test_the_programs_own_window_is_recorded_and_begins_in_detail(recorder):
    source = """
        cuda.fake_init()
        for name in (b"cudaProfilerStart", b"cudaProfilerStop"):
            for _ in range(30): launch(b"k")
            cuda.fake_call(name, 0)
        """
    timeline = recorder.record(source).timeline
    marks = timeline.calls[timeline.calls["kind"] == "other"]
    assert marks["name"].tolist() == ["cudaProfilerStart", "cudaProfilerStop"]
    assert (timeline.gpu_ops["call"] != NO_ROW)[[29, 30, 59]].tolist() == [False, True, False]


def test_a_window_in_every_step_leaves_quiet_steps(recorder):
    source = "cuda.fake_init()\nfor _ in range(300): cuda.fake_call(b'cudaProfilerStart', 0); launch(b'k')"
    timeline = recorder.record(source).timeline
    assert (timeline.calls["name"] == "cudaProfilerStart").sum() == 300
    assert (timeline.gpu_ops["call"] == NO_ROW).sum() > 100


POLLS = "cuda.fake_init(); launch(b'k'); query = cuda.fake_query\n"


@pytest.mark.parametrize("between", ["pass", "time.sleep(0.001)", "query(2, True)"])
def test_a_loop_of_queries_is_one_wait(recorder, between):
    timeline = recorder.record(f"{POLLS}for i in range(20): query(1, i == 19); {between}\nlaunch(b'k')").timeline
    calls = timeline.calls
    assert calls["kind"].tolist() == ["launch", "sync", "launch"]
    assert (calls["name"][1], sites(timeline, calls)[1]) == ("cudaEventQuery", [("<module>", 3)])
    assert calls["end_ns"][1] - calls["start_ns"][1] >= (19e6 if "sleep" in between else 1)


@pytest.mark.parametrize(
    "queries",
    [
        "for i in range(20): query(1, i % 2)",
        "for i in range(6): query(1, i == 5); launch(b'k')",
        "for i in range(6): query(1, i == 5); sum(range(300000))",
        "threading.Thread(target=lambda: [query(1, i == 5) for i in range(6)]).start()",
    ],
    ids=["single", "between launches", "between work", "watchdog"],
)
def test_other_queries_are_no_wait(recorder, queries):
    assert set(recorder.record(POLLS + queries).timeline.calls["kind"]) == {"launch"}


def test_no_callback_is_switched_while_the_program_runs(recorder):
    """The real CUPTI then loses count of a call that is under way."""
    check = "assert cuda.fake_hears_queries() == 2"
    source = POLLS + f"for _ in range(200): launch(b'k'); {check}; time.sleep(0.0005)"
    assert len(recorder.record(source).timeline.detailed) > 2


def test_ranges_of_nvidias_libraries_are_left_out(recorder):
    domains = [b"TensorRT", b"libcudf", b"cudf_python", b"cuBLASLt", b"NCCL", b"Rafting", b"mine"]
    ranges = recorder.record(f"{TEN_LAUNCHES}for each in {domains}: cuda.fake_range_in(each, b'x')").timeline.ranges
    assert ranges["name"].tolist() == ["Rafting@x", "mine@x"]


def test_only_backward_lends_its_stack_to_another_thread(recorder):
    """The waiting thread keeps the GIL, so a collector that wanted it would hang."""
    timeline = recorder.record(
        """
        elsewhere = ctypes.PyDLL(cuda._name).fake_launch_from_another_thread
        exec(compile("def backward(): elsewhere(b'grad')", "torch/autograd/graph.py", "exec"))
        cuda.fake_init()
        backward()
        elsewhere(b"other")
        """,
    ).timeline
    assert sites(timeline, timeline.calls[:1]) == [[("backward", 1), ("<module>", 5)]]
    assert timeline.calls["stack"][1] == NO_ROW


@pytest.mark.parametrize(("tuning", "steps", "layers"), [(0, 40, 1), (0, 10, 500), (3000, 20, 2), (0, 96, 130)])
def test_several_late_steps_are_wholly_quiet_and_several_wholly_detailed(recorder, tuning, steps, layers):
    source = f"""
        cuda.fake_init()
        for _ in range({tuning}): launch(b"flush"); launch(b"a")
        for _ in range({steps}):
            launch(b"first")
            for _ in range({layers}): launch(b"a"); launch(b"b"); launch(b"c")
        """
    timeline = recorder.record(source).timeline
    recorded = (timeline.gpu_ops["call"] != NO_ROW).to_numpy()[2 * tuning :].reshape(steps, -1)[2:]
    assert recorded.all(axis=1).sum() >= 2
    assert (~recorded).all(axis=1).sum() >= max(3, steps // 3)
    stretch = np.searchsorted(timeline.detailed["start_ns"], timeline.calls["start_ns"], side="right") - 1
    assert (timeline.calls["start_ns"].to_numpy() <= timeline.detailed["end_ns"].to_numpy()[stretch]).all()


def test_ranges_begin_before_cuda_and_keep_their_launches_in_quiet_stretches(recorder):
    timeline = recorder.record(
        """
        cuda.fake_push(b"never closed")
        cuda.fake_init()
        for _ in range(100):
            cuda.fake_push(b"step"); launch(b"k"); cuda.fake_pop()
        """,
        env={"FAKE_CUPTI_CLOCK": str(time.CLOCK_MONOTONIC)},
    ).timeline
    ranges, ops = timeline.ranges, timeline.gpu_ops
    assert ranges["name"].tolist() == ["never closed", *["step"] * 100]
    assert ranges["end_ns"][0] >= ranges["end_ns"][100]
    assert ops["call"].tolist() == list(range(100))
    assert (timeline.calls["stack"] == NO_ROW).sum() > 50
    assert (ops["start_ns"] - timeline.calls["start_ns"]).abs().median() < 1e9  # CUPTI's other clock is allowed for


@pytest.mark.parametrize(
    "ending",
    [
        "os._exit(0)",
        "if not os.fork(): sys.exit()\nos.wait()",
        "ctypes.CDLL(None).quick_exit(0)",
        "os.execvp('true', ['true'])",
        "os.execve('/bin/sh', ['sh', '-c', ':'], {})",
        "import subprocess; subprocess.run('true')",
    ],
)
def test_exits_and_forks_lose_and_repeat_nothing(recorder, ending):
    profile = recorder.record(TEN_LAUNCHES + ending)
    assert (len(profile.launches), profile.notes) == (10, [])


def test_a_native_exit_at_once_loses_nothing(recorder):
    own = recorder.library_of("#include <stdlib.h>\nvoid leave(void) { _Exit(0); }")
    profile = recorder.record(f"own = ctypes.CDLL('{own}')\n{TEN_LAUNCHES}own.leave()")
    assert (len(profile.launches), profile.notes) == (10, [])


def test_recording_goes_on_after_an_exec_that_fails(recorder):
    failing = "try: os.execv('/nowhere', ['x'])\nexcept FileNotFoundError: launch(b'k')\n"
    profile = recorder.record(TEN_LAUNCHES + failing)
    assert (len(profile.launches), profile.notes) == (11, [])
    with pytest.raises(CaptureError):
        recorder.run(TEN_LAUNCHES + failing + "time.sleep(0.5); os.kill(os.getpid(), signal.SIGKILL)")
    assert "cut short" in recorder.read().notes[0]


def test_sigterm_saves_and_still_ends_the_program(recorder):
    with pytest.raises(CaptureError, match="ended by signal 15"):
        recorder.run(TEN_LAUNCHES + "os.kill(os.getpid(), signal.SIGTERM); time.sleep(30)")
    assert (len(recorder.read().launches), recorder.read().notes) == (10, [])


def test_sigkill_keeps_what_was_written_and_says_so(recorder):
    with pytest.raises(CaptureError, match="ended by signal 9"):
        recorder.run(TEN_LAUNCHES + "time.sleep(1); os.kill(os.getpid(), signal.SIGKILL)")
    assert len(recorder.read().launches) == 10
    assert "cut short" in recorder.read().notes[0]


def test_a_deadline_keeps_the_recording(recorder):
    collected = recorder.run("cuda.fake_init()\nwhile True: launch(b'k'); time.sleep(0.001)", timeout_s=2)
    assert collected.ended_early
    assert "deadline of 2 s" in collected.notes[0]
    assert len(recorder.read().launches) > 10
    assert recorder.read().notes == []


def test_launch_count_ends_the_program_unless_it_counts_in_a_range(recorder):
    endless = "cuda.fake_init()\nwhile True: launch(b'k'); time.sleep(0.001)"
    assert "first 30 launches" in recorder.run(endless, launch_skip=10, launch_count=20).notes[0]
    assert len(recorder.read().launches) >= 30
    assert not recorder.run(TEN_LAUNCHES + "time.sleep(0.3)", launch_count=1, range_name="step").ended_early


@pytest.mark.parametrize(("name", "warm_up"), [("program.py", 60), ("program", 15)])
def test_launch_count_counts_in_the_programs_own_window(recorder, name, warm_up):
    """Only a script's text can tell of a window that opens after the limit."""
    source = f"""
        def steps(kernel, count):
            for _ in range(count): launch(kernel); time.sleep(0.005)
        cuda.fake_init()
        steps(b"outside", {warm_up})
        cuda.fake_call(b"cudaProfilerStart", 0); steps(b"inside", 2); cuda.fake_call(b"cudaProfilerStop", 0)
        steps(b"outside", 60)
        cuda.fake_call(b"cudaProfilerStart", 0); steps(b"inside", 10 ** 6)
        """
    recorder.run(source, name=name, launch_count=20)
    assert in_window(recorder.read(), Window(launch_count=20)).launches["kernel"].tolist() == ["inside"] * 20


def test_a_server_that_dies_of_sigterm_by_itself_leaves_a_whole_recording(recorder):
    source = TEN_LAUNCHES + "signal.signal(signal.SIGTERM, signal.SIG_DFL); print('up'); time.sleep(600)"
    profile = recorder.record(source, load=["true"], ready_text="up")
    assert (len(profile.launches), profile.notes) == (10, [])


def test_a_ray_cluster_that_ran_before_is_named(recorder):
    joins = "print('INFO worker.py:1 -- Connecting to existing Ray cluster at address: 127.0.0.1:6379...')\n"
    with pytest.raises(CaptureError, match="RAY_ADDRESS=local") as refused:
        recorder.run(joins)
    assert not isinstance(refused.value, TimelineUnavailable)  # ncu would not see the workers either
    assert "their GPU work is not recorded" in recorder.run(joins + TEN_LAUNCHES).notes[0]


def test_launch_count_ends_a_pool_whose_worker_reached_it(recorder):
    source = """
        import multiprocessing
        threading.Timer(30, print, ['still waiting'], {'flush': True}).start()
        def work():
            cuda.fake_init()
            while True: launch(b"k"); time.sleep(0.001)
        multiprocessing.get_context("fork").Pool(1).apply(work)
        """
    assert "first 20 launches" in recorder.run(source, launch_count=20).notes[0]
    assert recorder.read().notes == []
    assert "still waiting" not in recorder.output


def test_recording_stops_at_the_limit_of_size(recorder, monkeypatch):
    monkeypatch.setattr(collect, "MAX_BYTES", 1 << 20)
    burst = "for _ in range(30000): launch(b'k')\ntime.sleep(1)\n"
    profile = recorder.record(f"cuda.fake_init()\n{burst}{burst}print('done')")
    assert len(profile.launches) <= 30000
    assert profile.notes == ["The recording stopped at its limit of 1 MiB, and the program ran on."]
    assert recorder.output == "done\n"


@pytest.mark.parametrize("variable", ["RANK", "PALS_RANKID", "PMIX_RANK"])
def test_each_child_records_its_rank_and_nothing_else_of_its_environment(recorder, variable):
    source = f"""
        for rank in (0, 1):
            if not os.fork():
                os.environ["{variable}"] = str(rank); cuda.fake_init(); launch(b"k"); sys.exit()
            os.wait()
        """
    profile = recorder.record(source, env={"SLURM_PROCID": "5", "API_KEY": "hunter2"})
    assert profile.launches["rank"].tolist() == [0, 1]
    assert not any(b"hunter2" in file.read_bytes() for file in (recorder.folder / "timeline").iterdir())


def test_the_library_knows_the_rank_variables_that_the_supervisor_does():
    source = Path(collect.__file__).with_name("injection.c").read_text()
    listed = re.search(r"RANK_VARIABLES\[\] = \{(.*?)\}", source, re.DOTALL)[1]
    assert tuple(re.findall(r"\w+", listed)) == supervise._RANK_VARIABLES


@pytest.mark.parametrize("which", ["fake_device", "fake_pci_bus"])
def test_without_a_variable_ranks_go_by_gpu(recorder, which):
    source = f"""
        import multiprocessing
        both = multiprocessing.get_context("fork").Barrier(2)
        for gpu in (1, 0):
            if not os.fork():
                ctypes.c_int.in_dll(cuda, "{which}").value = gpu
                cuda.fake_init(); launch(b"k"); both.wait(); launch(b"on %d" % gpu); os._exit(0)
        os.wait(); os.wait()
        """
    profile = recorder.record(source)
    assert profile.launches.query("kernel != 'k'").set_index("kernel")["rank"].to_dict() == {"on 0": 0, "on 1": 1}


def test_two_runs_in_one_folder_are_refused(recorder):
    recorder.run(TEN_LAUNCHES)
    first = recorder.folder / "timeline"
    recorder.run(TEN_LAUNCHES)
    shutil.copytree(first, recorder.folder / "timeline", dirs_exist_ok=True)
    with pytest.raises(InputError, match="separate recordings"):
        recorder.read()


def test_children_one_after_another_are_one_run(recorder):
    source = "for _ in range(3):\n    if not os.fork(): cuda.fake_init(); launch(b'k'); os._exit(0)\n    os.wait()"
    profile = recorder.record(source)
    assert (len(profile.launches), profile.notes, profile.timeline.ranks) == (3, [], {})


def test_the_programs_own_profiler_gets_cupti(recorder):
    source = "int cuptiSubscribe(); int start() { return cuptiSubscribe(0, 0, 0); }"
    own = recorder.library_of(source, recorder.cupti, "-std=gnu11", "-Wl,-z,now,-z,relro")
    with pytest.raises(TimelineUnavailable, match="profiles itself"):
        recorder.run(f"own = ctypes.CDLL('{own}')\n{TEN_LAUNCHES}print(own.start())")
    assert recorder.output == "0\n"


@pytest.mark.parametrize(
    ("source", "env", "reason"),
    [
        ("pass", {}, "never loaded"),
        (TEN_LAUNCHES, {"FAKE_CUPTI_VERSION": "140000"}, "version 140000 is unknown"),
        (TEN_LAUNCHES, {"FAKE_CUPTI_ERROR": "15"}, "its error 15.*Set STALLWISE_CUPTI"),
        (TEN_LAUNCHES, {"FAKE_CUPTI_ERROR": "41"}, "41: CUPTI_ERROR_CONFIDENTIAL_COMPUTING.*cannot trace this GPU"),
        (TEN_LAUNCHES, {"FAKE_CUPTI_VERSION_ERROR": "999"}, "its error 999"),
        ("cuda.fake_init(); cuda.fake_fatal_error(8, b'no room'); launch(b'k')", {}, "its error 8: no room"),
        ("cuda.cuptiSubscribe(None, cuda.cuptiUnsubscribe, None); cuda.fake_init()", {}, "profiles itself"),
        (TEN_LAUNCHES, {"PATH": "/nowhere"}, "No C compiler"),
    ],
)
def test_unavailable_says_why(recorder, source, env, reason):
    if "PATH" in env:
        assert prerequisites_problem(Host(env=env)) is collect.NO_COMPILER
    with pytest.raises(TimelineUnavailable, match=reason):
        recorder.run(source, env=env)


def test_a_cupti_that_is_not_loaded_is_looked_for(recorder, tmp_path):
    driver = recorder.build_stand_in(tmp_path / "driver.so")
    with pytest.raises(TimelineUnavailable, match="No libcupti"):
        recorder.run(TEN_LAUNCHES, cuda=driver, env={"STALLWISE_CUPTI": str(tmp_path / "absent.so")})
    (folder := tmp_path / "extras/CUPTI/lib64").mkdir(parents=True)
    (folder / "libcupti.so.13").symlink_to(driver)
    assert len(recorder.record(TEN_LAUNCHES, cuda=driver, env={"CUDA_HOME": str(tmp_path)}).launches) == 10


def test_the_programs_wheel_wins_over_a_newer_toolkit(recorder, tmp_path):
    packages = tmp_path / "site-packages"
    (wheel := packages / "nvidia/cuda_cupti/lib").mkdir(parents=True)
    (wheel / "libcupti.so.12").symlink_to(driver := shutil.copy(recorder.cupti, packages / "driver.so"))
    (tmp_path / "lib64").mkdir()
    shutil.copy(recorder.library_of("int other;"), tmp_path / "lib64/libcupti.so.13")
    assert len(recorder.record(TEN_LAUNCHES, cuda=driver, env={"CUDA_HOME": str(tmp_path)}).launches) == 10


def test_a_failing_program_is_quoted_and_does_not_fall_back(recorder):
    with pytest.raises(CaptureError, match=r"(?s)exit code 1.*ValueError: bad shape") as raised:
        recorder.run(TEN_LAUNCHES + "raise ValueError('bad shape')")
    assert not isinstance(raised.value, TimelineUnavailable)


def test_the_library_is_compiled_once(recorder):
    recorder.run(TEN_LAUNCHES)
    (library,) = (recorder.store / "cache").glob("*/lib*")
    built_ns = library.stat().st_mtime_ns
    recorder.run(TEN_LAUNCHES)
    assert library.stat().st_mtime_ns == built_ns

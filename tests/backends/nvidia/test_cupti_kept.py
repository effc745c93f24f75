"""The binary and the arguments that the real injection library keeps, and the launch file that is made of them."""

import json
import struct
import subprocess
import textwrap

import pytest
from support.stand_ins.cupti import NEEDS_A_COMPILER

from stallwise.backends.nvidia.capture.kept_launch import keep_launch
from stallwise.schemas.errors import CaptureError

pytestmark = NEEDS_A_COMPILER

POINTER = 7 << 32
# The kernel takes a char, a pointer and an int, so its block has padding.
START = f"""
import struct
BY_CALL, IN_LAUNCH, UNSEEN = range(3); VALUES, BUFFER, CONFIG, NODE, ANY_NODE = range(5)
first, second, other = b".text.k\\0first", b".text.k\\0second", b".text.kk\\0"
def load(handle, cubin, when=BY_CALL):
    cuda.fake_load(handle, cubin, len(cubin), when); cuda.fake_function(handle, handle, b"k", bytes([1, 8, 4]))
def run(n, handle=0, how=VALUES): cuda.fake_run(handle, struct.pack("bQi", 1, {POINTER + 64}, n), 20, how)
cuda.fake_init()
"""


def record(recorder, source, depth="full", **options):
    return recorder.record(START + textwrap.dedent(source), depth=depth, **options)


def kept(recorder, survey, *wanted):
    """The launch that was chosen, its file, and its cubin."""
    launch, part = keep_launch(survey, wanted, recorder.folder, recorder.folder)
    described = json.loads((recorder.folder / part / "launch.json").read_text())
    return launch, described, (recorder.folder / part / described["binary"]).read_bytes()


def last_argument(described):
    return struct.unpack("bQi", bytes.fromhex(described["arguments"]))[-1]


def noted(recorder):
    return sum(path.read_text().count("launch ") for path in recorder.folder.glob("binaries/*.notes"))


@pytest.mark.parametrize("how", ["VALUES", "BUFFER", "CONFIG"])
def test_a_launch_file_holds_what_that_launch_was_given(recorder, how):
    survey = record(recorder, f"load(0, first)\nfor n in range(3): run(10 + n, how={how})")
    _, described, cubin = kept(recorder, survey, 1)
    assert cubin.endswith(b"first")
    assert described.pop("device")["units"] == 132
    assert described == {
        "gpu": "Stand-in GPU",
        "binary": "kernel.cubin",
        "kernel": "k",
        "grid": [64, 2, 1],
        "block": [128, 1, 1],
        "dynamic_shared_bytes": 512,
        "arguments": struct.pack("bQi", 1, POINTER + 64, 11).hex(),
        "allocations": [[POINTER, 1 << 20]],
        "duration_us": 2.0,
    }


def test_nothing_is_kept_for_a_question_about_times(recorder):
    survey = record(recorder, "load(0, first); run(1)", depth="timeline")
    assert len(survey.launches) == 1
    assert not (recorder.folder / "binaries").exists()


@pytest.mark.parametrize(
    "program",
    [
        "load(0, second); load(1, first); run(0, 1); run(0, 0)",
        "load(0, second, IN_LAUNCH); load(1, first, IN_LAUNCH); run(0, 1); run(0, 0)",
        "load(1, first, UNSEEN); load(2, other, UNSEEN); run(0, 1); load(0, second, UNSEEN); run(0, 0)",
        "load(0, first, UNSEEN); run(0); cuda.fake_unload(0); load(0, second, UNSEEN); run(0)",
    ],
)
def test_each_launch_gets_the_module_that_it_ran(recorder, program):
    survey = record(recorder, program)
    assert [kept(recorder, survey, launch)[2] for launch in (0, 1)] == [b".text.k\0first", b".text.k\0second"]


@pytest.mark.parametrize("same", [True, False])
def test_modules_that_nothing_tells_apart_must_hold_the_same_code(recorder, tmp_path, same):
    for name, result in (("a", 1), ("b", 1 if same else 2)):
        compiler = ["cc", "-c", "-ffunction-sections", "-xc", "-", "-o", tmp_path / name]
        subprocess.run(compiler, input=f"int {name}; int k() {{ return {result}; }}", text=True, check=True)
    survey = record(
        recorder,
        f"""
        a, b = (open("{tmp_path}/" + name, "rb").read() for name in "ab")
        load(0, a, UNSEEN); load(1, b, UNSEEN); run(0)
        """,
    )
    if same:
        assert kept(recorder, survey, 0)[2] == (tmp_path / "a").read_bytes()
    else:
        with pytest.raises(CaptureError, match="nothing tells which one ran"):
            kept(recorder, survey, 0)


def test_a_long_run_has_a_small_sample_that_is_spread_over_it(recorder):
    survey = record(recorder, "load(0, first)\nfor n in range(20_000): run(n)")
    assert 20 < noted(recorder) < 60
    launch, described, _ = kept(recorder, survey, *range(5000, 20_000))
    assert last_argument(described) == launch
    with pytest.raises(CaptureError, match="only a sample"):
        kept(recorder, survey, *range(launch + 1, launch + 3))


@pytest.mark.parametrize("asked", [{"launch": 9000}, {"launch_skip": 9000}, {"launch_skip": 8000, "launch": 1000}])
def test_the_launch_that_was_asked_for_is_in_the_sample(recorder, asked):
    survey = record(recorder, "load(0, first)\nfor n in range(10_000): run(n)", **asked)
    assert last_argument(kept(recorder, survey, 9000)[1]) == 9000


def test_a_tuners_winner_is_noted_after_its_trials(recorder):
    source = """
        load(0, first); load(1, second)
        for handle in (0, 1):
            for _ in range(5000): run(0, handle)
        run(7); run(8)
        """
    _, described, cubin = kept(recorder, record(recorder, source), 10_001)
    assert (last_argument(described), cubin[-5:]) == (8, b"first")


@pytest.mark.parametrize(
    "making",
    ["cuda.fake_begin_capture(); run(5); run(6)", "run(5, how=NODE); run(6, how=ANY_NODE)"],
    ids=["capture", "add"],
)
def test_a_replay_has_its_nodes_arguments_until_the_graph_is_changed(recorder, making):
    source = f"""
        load(0, first); {making}; cuda.fake_end_capture()
        for _ in range(2): cuda.fake_call(b"cudaGraphLaunch", 0)
        cuda.fake_call(b"cudaGraphExecUpdate", 0); cuda.fake_call(b"cudaGraphLaunch", 0)
        """
    survey = record(recorder, source)
    assert [last_argument(kept(recorder, survey, 5, launch)[1]) for launch in range(4)] == [5, 6, 5, 6]
    with pytest.raises(CaptureError, match="changes its CUDA graphs"):
        kept(recorder, survey, 4, 5)


def test_each_process_has_its_own_arguments_and_they_share_a_binary(recorder):
    source = """
        import subprocess
        load(0, first); run(len(sys.argv))
        if not sys.argv[1:]: subprocess.run([sys.executable, "-S", __file__, "child"])
        """
    survey = record(recorder, source)
    assert [last_argument(kept(recorder, survey, launch)[1]) for launch in (0, 1)] == [1, 2]
    assert len(list(recorder.folder.glob("binaries/*.cubin"))) == 1


def test_a_program_that_is_ended_at_the_deadline_leaves_its_launch(recorder):
    survey = record(recorder, "load(0, first); run(3); time.sleep(60)", timeout_s=1.5)
    assert last_argument(kept(recorder, survey, 0)[1]) == 3


def test_a_launch_that_the_driver_refuses_is_not_read(recorder):
    source = """
        load(0, first); run(1)
        ctypes.c_int.in_dll(cuda, "fake_result").value = 1
        cuda.fake_run(0, None, 20, VALUES)
        """
    record(recorder, source)
    assert noted(recorder) == 1


def test_a_binary_over_the_limit_is_not_replaced_by_its_namesake(recorder):
    source = """
        load(1, first, UNSEEN)
        cuda.fake_load(0, second, 400 << 20, UNSEEN); cuda.fake_function(0, 0, b"k", bytes([1, 8, 4])); run(0)
        """
    with pytest.raises(CaptureError, match="loaded too much code"):
        kept(recorder, record(recorder, source), 0)


def test_an_old_driver_still_gives_the_timeline(recorder, tmp_path):
    old = recorder.build_stand_in(tmp_path / "libcupti.so", "-DOLD_DRIVER")
    with pytest.raises(CaptureError, match="driver 550"):
        kept(recorder, record(recorder, "load(0, first); run(1)", cuda=old), 0)

"""Running a command once, and comparing the numbers of two runs."""

import io

import numpy as np
import pytest

from stallwise.hosts.local import Host
from stallwise.profiles.store import Store
from stallwise.schemas.benchmark import Tolerance
from stallwise.schemas.errors import InputError
from stallwise.trials.commands.printed_numbers import compare, numbers_in
from stallwise.trials.commands.recovery import Recovery
from stallwise.trials.commands.runner import CommandFailed, runner_for


@pytest.fixture
def runner(tmp_path, home):
    (folder := home / "draft").mkdir()

    def make(output, timeout_s=30):
        with runner_for(Host(tmp_path, timeout_s=timeout_s), folder, output, Recovery(Store(home))) as made:
            return made

    return make


def npy(array):
    np.save(buffer := io.BytesIO(), array)
    return buffer.getvalue()


def difference(old, new, **tolerance):
    old, new = (numbers_in(each.encode() if isinstance(each, str) else npy(each)) for each in (old, new))
    return compare(old, new, Tolerance(**tolerance)).difference


def test_stdout_is_apart_from_stderr(runner):
    run = runner("stdout").run(["sh", "-c", "echo 1; echo 2 >&2; sleep 0.05"])
    assert run.output.read_text() == "1\n"
    assert run.elapsed_us >= 50_000


def test_a_file_is_fresh_and_the_users_own_comes_back(runner, tmp_path):
    (tmp_path / "out").write_text("mine")
    assert runner("out").run(["sh", "-c", "echo 1 >> out"]).output.read_text() == "1\n"
    assert runner("out").run(["true"]).output is None
    with pytest.raises(CommandFailed, match="had not ended after 1 s"):
        runner("out", 1).run(["sh", "-c", "echo 2 > out; sleep 60"])
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_a_folder_is_no_output(runner, tmp_path):
    (tmp_path / "out").mkdir()
    with pytest.raises(InputError, match="no regular file"):
        runner("out").run(["true"])
    assert (tmp_path / "out").is_dir()


@pytest.mark.parametrize(
    ("argv", "said"),
    [
        (["sh", "-c", "echo no tile >&2; exit 7"], r"(?s)code 7.*no tile"),
        (["sh", "-c", "kill -SEGV $$"], "signal 11"),
        (["./absent"], "Cannot start './absent'"),
    ],
)
def test_a_failure_says_why(runner, argv, said):
    with pytest.raises(CommandFailed, match=said):
        runner(None).run(argv)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("v1 on sm_90: 1.5", "\ufeffv2 on sm_100:\r\n\r\n1.50000"),
        ("sum 1234.5678", "sum 1234.5702"),
        ("0.123", "0.124"),
        ("1.0D+03 -nan inf", "1000 NaN Infinity"),
        ("1,2;3", "1\t2 3"),
        ("-1.5", "\N{MINUS SIGN}1.5"),
    ],
)
def test_text_that_matches(old, new):
    assert difference(old, new) is None


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("1.5", "1.6"),
        ("1.2345", "1"),
        ("1.5", "-1.5"),
        ("1.5", "nan"),
        ("inf", "1e30"),
        ("1000000", "1000001"),
        ("1 2", "1"),
        ("1e9 1e9 0.001000", "1e9 1e9 0.002000"),
        ("1e-9", "0"),
    ],
)
def test_text_that_differs(old, new):
    assert difference(old, new)


def test_a_difference_is_located_and_a_tolerance_admits_it():
    assert "line 2 ('loss 2.5')" in difference("n 3\nloss 2.4", "n 3\nloss 2.5")
    assert difference("loss 2.4", "loss 2.5", rtol=0.1) is None
    assert difference("loss 2.4", "loss 2.5", atol=0.2) is None


def test_arrays_pass_a_reordered_sum_but_no_lower_precision():
    x = np.random.default_rng(0).normal(size=(64, 1024)).astype(np.float32)
    total = x.sum(1)
    assert difference(total, x[:, ::-1].cumsum(1)[:, -1]) is None
    assert "index [" in difference(total, total.astype(np.float16).astype(np.float32))
    assert "float16[64]" in difference(total, total.astype(np.float16))
    assert difference(np.array([2**60]), np.array([2**60 + 1]))


@pytest.mark.parametrize("data", [npy(np.ones(99))[:-8], npy(np.ones(9))[:20], npy(np.array(["a"])), b"1\0\2"])
def test_unreadable_output_is_refused(data):
    with pytest.raises(InputError):
        numbers_in(data)

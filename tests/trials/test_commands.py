"""Running a command once."""

import pytest

from stallwise.hosts.local import Host
from stallwise.profiles.store import Store
from stallwise.schemas.errors import InputError
from stallwise.trials.commands.recovery import Recovery
from stallwise.trials.commands.runner import CommandFailed, runner_for


@pytest.fixture
def runner(tmp_path, home):
    (folder := home / "draft").mkdir()

    def make(output, timeout_s=30):
        with runner_for(Host(tmp_path, timeout_s=timeout_s), folder, output, Recovery(Store(home))) as made:
            return made

    return make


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

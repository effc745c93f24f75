"""The file that is named as `output` survives whatever overlaps or is killed. All processes here are real."""

import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress

import psutil
import pytest
from support.launchers import mpirun, running

import stallwise
from stallwise.hosts.local import Host
from stallwise.hosts.standalone.supervise import _runs
from stallwise.profiles.store import Store
from stallwise.schemas.errors import CaptureError, InputError
from stallwise.tools.common.arguments import RunArguments
from stallwise.tools.common.workspace import Workspace
from stallwise.trials.commands.recovery import Recovery
from stallwise.trials.commands.runner import CommandFailed, runner_for

HANGS = "echo partial > out; echo $$ > ../pid; while :; do sleep 0.02; echo more > out; done"


@pytest.fixture
def work(tmp_path):
    (folder := tmp_path / "work").mkdir()
    (folder / "out").write_text("mine")
    return folder


def contents(folder):
    return {path.name: path.read_text() for path in folder.iterdir()}


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.01)


def run(work, script, output="out", store="store", timeout_s=60):
    """What one run wrote, and what was said about the user's files."""
    recovery = Recovery(kept := Store(work.parent / store))
    with kept.draft() as folder, runner_for(Host(work, timeout_s=timeout_s), folder, output, recovery) as runner:
        result = runner.run(["sh", "-c", script]).output
        return result and result.read_text(), " ".join(recovery.said)


def killed_benchmark(work, spare=None, launcher=None):
    call = f"baseline=\"sh -c '{HANGS}'\", candidates=['true'], output='out', launcher={launcher!r}"
    caller = subprocess.Popen([sys.executable, "-c", f"import stallwise; stallwise.benchmark({call})"], cwd=work)
    until((pid := work.parent / "pid").exists)
    until(pid.read_text)
    family = [psutil.Process(caller.pid), *psutil.Process(caller.pid).children(recursive=True)]
    command = psutil.Process(int(pid.read_text()))
    spared = {"command": command, "keeper": command.parent()}.get(spare)
    family = [each for each in family if spared not in (each, *parents_of(each))]
    for number in (signal.SIGSTOP, signal.SIGKILL):  # none sees another die
        for process in family:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)
    caller.wait()
    until(lambda: not any(_runs(process.pid) for process in family))
    return pid


def parents_of(process):
    with suppress(psutil.NoSuchProcess):
        return process.parents()
    return []


@pytest.mark.parametrize(
    ("store", "spelling"), [("store", "out"), ("another", "../work/./out"), ("another", "../link")]
)
def test_overlapping_benchmarks_take_turns(work, store, spelling):
    (work.parent / "link").symlink_to("work/out")
    results = {}

    def start(name, *arguments):
        thread = threading.Thread(target=lambda: results.update({name: run(work, *arguments)}))
        thread.start()
        return thread

    first = start("first", "echo 1 > out; touch ../began; until [ -e ../go ]; do sleep 0.01; done")
    until((work.parent / "began").exists)
    second = start("second", "echo 2 >> out", spelling, store)
    waits = "profiles/*" if store == "store" else "profiles/*/run/waited"
    until(lambda: len(list((work.parent / store).glob(waits))) == 1 + (store == "store"))
    (work.parent / "go").touch()
    first.join(), second.join()
    assert results == {"first": ("1\n", ""), "second": ("2\n", "")}
    assert contents(work) == {"out": "mine"}
    assert os.readlink(work.parent / "link") == "work/out"


@pytest.mark.parametrize("launcher", [None, "env"])
def test_after_a_kill_of_everything_any_call_puts_it_back_and_keeps_a_newer_file(work, launcher):
    killed_benchmark(work, launcher=launcher)
    (work / "out").write_text("newer")
    with pytest.raises(InputError, match=r"It is back in place.*is kept as .*out\.kept-.*does not exist"):
        stallwise.benchmark(baseline="absent.py:run", candidates=["true"], cwd=work.parent)
    assert sorted(contents(work).values()) == ["mine", "newer"]
    assert contents(work)["out"] == "mine"


def test_a_file_that_only_a_launcher_sees_is_named_and_then_put_back_through_it(work, home, monkeypatch):
    killed_benchmark(work, launcher="env")
    (work / "out").unlink(missing_ok=True)
    monkeypatch.setattr("stallwise.trials.commands.recovery.recover_noted", lambda note, say: True)
    for launcher, said in ((None, "out of reach from here"), ("env", "It is back in place")):
        recovery = Recovery(store := Store(home))
        with Workspace(store).reach(RunArguments(launcher=launcher)) as host, store.draft() as folder:
            recovery.put_back_all(host, folder)
        assert [said in message for message in recovery.said] == [True]
    assert contents(work) == {"out": "mine"}


def test_another_store_ends_an_orphan_that_writes_on(work):
    pid = killed_benchmark(work, spare="command")
    assert running(pid)
    result, said = run(work, "echo 1 > out", store="another")
    assert (result, running(pid), contents(work)["out"]) == ("1\n", [], "mine")
    assert "It is back in place" in said


def test_a_run_that_outlives_its_benchmark_overwrites_nothing(work):
    pid = killed_benchmark(work, spare="keeper")
    reply = stallwise.benchmark(baseline="true", candidates=["false"], cwd=work)
    assert any("It is back in place" in warning for warning in reply.warnings)
    assert (running(pid), contents(work)["out"], len(contents(work))) == ([], "mine", 2)


def test_a_partial_result_where_no_file_was_is_named(work):
    (work / "out").unlink()
    killed_benchmark(work)
    reply = stallwise.benchmark(baseline="true", candidates=["false"], cwd=work)
    assert any("out may be a partial result" in warning for warning in reply.warnings)
    assert list(contents(work)) == ["out"]


def test_a_run_whose_keeper_is_killed_is_put_right_in_the_same_call(work):
    with pytest.raises(CaptureError, match=r"It is back in place.*baseline failed"):
        stallwise.benchmark(baseline="sh -c 'kill -KILL $PPID'", candidates=["true"], output="out", cwd=work)
    assert contents(work) == {"out": "mine"}


def test_a_numbered_copy_is_put_back_once(work):
    (work / "out").rename(work / "out.before-benchmark-4194305")
    (work / "out.before-benchmark-4194304").write_text("first partial")
    (work / "out").write_text("second partial")
    assert "It is back in place" in run(work, "echo 1 > out")[1]
    assert run(work, "echo 1 > out") == ("1\n", "")
    assert contents(work)["out"] == "mine"
    assert sorted(contents(work).values()) == ["first partial", "mine", "second partial"]


@pytest.mark.parametrize("script", ["echo 1 > link", "echo 1 > out", "echo 1 > new; mv new link"])
def test_links_stay_as_they_were(work, script):
    (work / "link").symlink_to("out")
    (work / "hard").hardlink_to(work / "out")
    assert run(work, script, "link")[0] == "1\n"
    assert contents(work) == {"out": "mine", "link": "mine", "hard": "mine"}
    assert (work / "link").is_symlink()
    assert (work / "hard").samefile(work / "out")


def test_it_outlives_a_command_that_empties_its_folder(work):
    assert run(work, "cd ..; rm -r work; mkdir work; echo 1 > work/out")[0] == "1\n"
    assert contents(work) == {"out": "mine"}


def test_nothing_is_left_where_nothing_was(work):
    assert run(work, "mkdir -p a/b; echo 1 > a/b/new", "a/b/new")[0] == "1\n"
    assert contents(work) == {"out": "mine"}


def test_a_process_that_saves_as_it_is_ended_does_not_reach_the_users_file(work):
    saves_late = "(trap 'sleep 0.3; echo saved > out; exit' TERM; while :; do sleep 0.02; done) & wait"
    with pytest.raises(CommandFailed, match="had not ended"):
        run(work, saves_late, timeout_s=0.5)
    assert contents(work) == {"out": "mine"}


def test_a_rank_that_writes_after_the_first_has_failed_does_not_reach_it(work):
    script = "sh -c '[ $OMPI_COMM_WORLD_RANK = 0 ] && exit 7; while :; do echo late > out; sleep 0.02; done'"
    with pytest.raises(CaptureError, match="code 7"):
        stallwise.benchmark(baseline=script, candidates=["true"], output="out", cwd=work, launcher=mpirun(2))
    assert contents(work) == {"out": "mine"}


def test_a_folder_that_cannot_be_written_is_refused(work):
    with pytest.raises(InputError, match=r"cannot be set aside.*a folder that you can write to"):
        run(work, "true", "/proc/version")


def test_a_command_that_reads_its_output_is_told_why_it_fails(work):
    with pytest.raises(CaptureError, match="is set aside during each run"):
        stallwise.benchmark(baseline="sort out -o out", candidates=["true"], output="out", cwd=work)
    assert contents(work) == {"out": "mine"}

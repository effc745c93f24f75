"""The benchmark tool: its entries, its reply, and commands from end to end."""

import shlex
import sys
import threading
from pathlib import Path

import pytest
from support.launchers import install_nvidia
from support.stand_ins.cuda_program import command, launch

import stallwise
from stallwise.backends.reservation import take_turn
from stallwise.hosts.local import Host
from stallwise.profiles.store import Store
from stallwise.schemas.benchmark import PythonEntry, Trial, Trials
from stallwise.schemas.errors import CaptureError, InputError
from stallwise.server.cli import main
from stallwise.server.commands.tool import GATE_FAILED
from stallwise.tools.benchmark import MAX_CANDIDATES, BenchmarkArguments
from stallwise.tools.benchmark.entries import Entries, read_entries
from stallwise.tools.benchmark.reply import reply_for

SLOW = "sh -c 'sleep 0.15; echo 1.5'"
FILL = "void at::native::vectorized_elementwise_kernel<4, at::native::FillFunctor<float>>(int)"


def verdicts(reply):
    return [result.verdict for result in reply.results]


def warned(reply, text):
    return any(text in warning for warning in reply.warnings)


def test_each_command_gets_its_own_verdict(tmp_path):
    right_at_first = "sh -c 'echo >> runs; [ $(wc -l < runs) -lt 3 ] && echo 1.5 || echo 0'"
    candidates = ["false", "echo 1.5", "echo 2.5", right_at_first, "kernel.py:run", "echo 'open"]
    reply = stallwise.benchmark(baseline=SLOW, candidates=candidates, output="stdout", cwd=tmp_path)
    assert verdicts(reply) == ["failed", "faster", "wrong", "wrong", "failed", "failed"]
    assert (reply.best, reply.timed_by, reply.results[2].max_error) == ("echo 1.5", "run", 1)
    assert reply.next[0].arguments == {"command": "echo 1.5", "cwd": str(tmp_path)}
    assert not list(Store.from_environment().subfolder("profiles").iterdir())


def test_behind_a_launcher_a_candidate_cannot_pass_on_the_baselines_file(tmp_path):
    (tmp_path / "out").write_text("1.5 of mine")
    candidates = ["true", "touch out", "sh -c 'echo $VALUE > out'"]
    baseline = "sh -c 'sleep 0.15; echo 1.5 > out'"
    reply = stallwise.benchmark(
        baseline=baseline, candidates=candidates, output="out", cwd=tmp_path, launcher="env", env={"VALUE": "1.5"}
    )
    assert verdicts(reply) == ["wrong", "wrong", "faster"]
    assert [path.read_text() for path in tmp_path.iterdir()] == ["1.5 of mine"]


@pytest.mark.parametrize(
    ("arguments", "error", "said"),
    [
        ({"baseline": "true", "output": "absent"}, InputError, "did not write absent"),
        ({"baseline": "false"}, CaptureError, "baseline failed"),
        ({"baseline": "absent.py:run"}, InputError, "does not exist"),
        ({"baseline": "here.py:run"}, InputError, "needs `inputs`"),
        ({"baseline": "here.py:run", "inputs": "here.py:inputs"}, InputError, "is a command, but the baseline"),
        ({"baseline": "true", "inputs": "here.py:inputs"}, InputError, "goes with functions"),
        ({"baseline": "true", "candidates": ["true"] * (MAX_CANDIDATES + 1)}, InputError, "at most 16"),
    ],
)
def test_what_cannot_be_benchmarked_says_why(tmp_path, arguments, error, said):
    (tmp_path / "here.py").touch()
    with pytest.raises(error, match=said):
        stallwise.benchmark(**{"candidates": ["true"], "cwd": tmp_path, **arguments})


def test_a_path_with_spaces_is_a_function_if_it_exists(tmp_path):
    (tmp_path / "my kernel.py").touch()
    texts = ["my kernel.py:run", "'my kernel.py':run", "python train.py", "my other.py:run"]
    found = read_entries(BenchmarkArguments(baseline="my kernel.py", candidates=texts), tmp_path).candidates
    assert found[:2] == [PythonEntry("my kernel.py", "run")] * 2
    assert "is a command" in str(found[2])
    assert "does not exist" in str(found[3])


def reply_of(trials, texts):
    entries = Entries(PythonEntry("problem.py", None), None, [PythonEntry(text, None) for text in texts])
    measured = Trials(timed_by="gpu", method="", baseline_times_us=[9], baseline_kernels=["old"], candidates=trials)
    return reply_for(BenchmarkArguments(baseline="problem.py", candidates=texts), entries, measured, Path("/work"))


def timed(time_us, *kernels):
    return Trial(checked=True, times_us=[time_us] * 30, baseline_times_us=[9] * 30, kernels=list(kernels))


def test_the_best_is_profiled_next_and_borrowed_kernels_are_named():
    reply = reply_of([timed(3, "old"), timed(1, "new"), timed(2, FILL)], ["a.py", "b.py", "c.py"])
    assert reply.next[0].arguments == {"function": "b.py", "inputs": "problem.py", "cwd": "/work"}
    assert [warning[:5] for warning in reply.warnings] == ["a.py:", "c.py:"]
    assert reply.summary.startswith("b.py is 9.00x faster")


def test_a_check_that_proves_too_little_says_why():
    blunt = timed(1, "new").model_copy(update={"unchecked": "It is all NaN."})
    reply = reply_of([blunt], ["a.py"])
    assert (reply.best, reply.results[0].checked, reply.results[0].reason) == ("a.py", False, "It is all NaN.")
    assert reply.summary.endswith("It is unchecked. It is all NaN.")
    assert reply.warnings == ["a.py: Faster, but unchecked. It is all NaN."]
    doubted = reply_of([blunt.model_copy(update={"doubt": "The GPU is shared."})], ["a.py"])
    assert doubted.results[0].reason == "The GPU is shared. It is all NaN."


@pytest.mark.parametrize("fail", [True, False])
def test_a_long_reply_keeps_every_result(fail):
    wordy = timed(1.2345, *(letter * 900 for letter in "abc")).model_copy(update={"unchecked": "why " * 900})
    trials = [wordy] + [Trial(failure="failed", reason="é\n" * 9000) if fail else wordy] * (MAX_CANDIDATES - 1)
    reply = reply_of(trials, [f"{'x' * 3000}{number}.py" for number in range(MAX_CANDIDATES)])
    assert [result.candidate.rpartition("x")[2] for result in reply.results] == [f"{n}.py" for n in range(16)]
    assert all(len(result.speedup_range) == 2 for result in reply.results if result.verdict == "faster")
    assert "add `function` as before" in reply.next[0].why
    assert len(reply.model_dump_json()) < 8000


def test_the_command_line_keeps_commas_and_gates(capsys):
    start = ["benchmark", "--fail-unless-faster", "--baseline", SLOW, "--candidates"]
    assert main([*start, "echo 1.5, 2", "--output", "stdout"]) == GATE_FAILED
    assert "echo 1.5, 2: wrong" in capsys.readouterr().out
    assert main([*start, "true"]) == 0
    assert "Faster, but unchecked" in capsys.readouterr().out


def test_benchmarks_without_a_gpu_take_turns(tmp_path):
    waiting, entered = threading.Event(), threading.Event()

    def second():
        with take_turn(Host(env={"PATH": ""}, progress=lambda message: waiting.set()), tmp_path, None):
            entered.set()

    with take_turn(Host(env={"PATH": ""}), tmp_path, None):
        (thread := threading.Thread(target=second)).start()
        assert waiting.wait(30)
        assert not entered.is_set()
    thread.join()
    assert entered.is_set()


def program(ms, steps=30, before=()):
    """Kernels must far outlast the stand-in's real launches, or this machine's speed would set the step."""
    step = [launch("first(int)", us=1000 * ms), launch("second(int)", us=1000 * ms)]
    return shlex.join(command(*before, *step * steps))


@pytest.fixture
def machine(tmp_path, monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path / "bin"))
    return install_nvidia(tmp_path, monkeypatch, driver=True)


def test_steps_are_timed_and_neither_fewer_nor_moved_work_wins(machine):
    moved = program(100, before=[launch("prepare(int)", us=30 * 600_000)])
    reply = stallwise.benchmark(baseline=program(400), candidates=[program(100), program(100, steps=12), moved])
    assert verdicts(reply) == ["faster", "undecided", "undecided"]
    assert (reply.timed_by, reply.baseline_launches, reply.results[0].launches) == ("step", 2, 2)
    assert reply.results[0].speedup == pytest.approx(4, rel=0.15)
    assert reply.results[1].timed_by == "run"
    assert "steps, where the baseline has" in reply.results[1].reason
    assert "outside its steps" in reply.results[2].reason


def test_without_a_timeline_whole_runs_are_timed_and_ncu_never_starts(machine):
    reply = stallwise.benchmark(baseline=SLOW, candidates=["echo 1.5"], output="stdout")
    assert (verdicts(reply), reply.timed_by) == (["faster"], "run")
    assert warned(reply, "whole runs were timed")
    assert not machine.runs()


def test_functions_are_checked_and_timed(tmp_path):
    (tmp_path / "sums.py").write_text(
        "import numpy as np\n"
        "inputs = lambda: (np.random.rand(500, 8),)\n"
        "slow = lambda x: np.array([row.sum() for row in x])\n"
        "fast = lambda x: x.sum(1)\n"
        "half = lambda x: x[:, :4].sum(1)\n"
    )
    candidates = ["sums.py:fast", "sums.py:half", "sums.py:absent", "absent.py:fast"]
    reply = stallwise.benchmark(
        baseline="sums.py:slow", candidates=candidates, inputs="sums.py:inputs", python=sys.executable, cwd=tmp_path
    )
    assert verdicts(reply) == ["faster", "wrong", "failed", "failed"]

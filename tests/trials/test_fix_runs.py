"""How the runs of try_fixes are started and ended, and what they leave behind."""

import sys

import pytest
from support.fixes import ON_ONE_CORE, RIGHT, write_training
from support.launchers import mpirun
from support.servers import is_alive, served

import stallwise
from stallwise.schemas.errors import CaptureError, InputError


def test_runs_that_cannot_live_side_by_side_are_timed_alone(tried, folder):
    before = "import fcntl; fcntl.flock(lock := open('lock', 'w'), fcntl.LOCK_EX | fcntl.LOCK_NB)"
    reply, results = tried(write_training(folder, before=before), switches=["workers"])
    assert "alone" in reply.method and results["workers"].checked and results["workers"].speedup > 1.3


def test_the_steps_change_no_file_of_the_users(tried, folder):
    kept = {name: f"the user's {name}" for name in ("last.pt", "best.pt", "log.txt", "old.pt")}
    for name, text in kept.items():
        (folder / name).write_text(text)
    after = (
        "torch.save(model.state_dict(), 'new.pt'); os.replace('new.pt', 'last.pt'); torch.load('last.pt'); "
        "__import__('shutil').copyfile('last.pt', 'best.pt'); open('log.txt', 'a').write('more'); os.remove('old.pt')"
    )
    write_training(folder, after=after)
    before = set(folder.iterdir())
    _, results = tried("main.py", switches=["workers"])
    assert results["workers"].verdict in RIGHT
    assert {name: (folder / name).read_text() for name in kept} == kept
    assert {path.name for path in set(folder.iterdir()) - before} <= {"__pycache__"}


def test_workers_are_not_tried_where_each_would_repeat_the_samples(tried, folder):
    before = "class Stream(torch.utils.data.IterableDataset): __iter__ = lambda self: iter(Slow(3, 8, 8))"
    reply, _ = tried(write_training(folder, before=before, samples="Stream()"), switches=["workers"])
    assert "repeat" in reply.not_tried["workers"] and reply.best is None


def test_torchrun(tried):
    reply, results = tried(
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
        "ranks.py",
        switches=["workers"],
    )
    assert results["workers"].checked and results["workers"].speedup > 1.3 and "alone" in reply.method


def test_a_launcher_that_starts_the_ranks(tried, folder, tmp_path):
    start = "rank=int(os.environ['OMPI_COMM_WORLD_RANK']), world_size=2, init_method=f'file://{meeting}'"
    meeting = f"import os\nmeeting = {str(tmp_path)!r} + '/' + os.environ['STALLWISE_FIXES_JOB'].split('/')[-2]\n"
    (folder / "main.py").write_text(meeting + (folder / "ranks.py").read_text().replace('"gloo"', f'"gloo", {start}'))
    _, results = tried("main.py", switches=["workers"], launcher=mpirun(2))
    assert results["workers"].checked and results["workers"].speedup > 1.3


def test_a_launcher_and_a_sitecustomize_of_the_users(tried, folder):
    (folder / "own").mkdir()
    (folder / "own/sitecustomize.py").write_text("import builtins; builtins.CUSTOMISED = True")
    reply, _ = tried(
        write_training(folder, before="CUSTOMISED"), switches=["workers"], launcher=["env", "PYTHONPATH=own"]
    )
    assert reply.best == ["workers"]


def test_a_cancel_keeps_the_results_so_far_and_leaves_no_process(folder, torch_python):
    before = "torch.compile = lambda *_, **__: open('stuck', 'w').close() or time.sleep(600)"
    write_training(folder, before=f"print(os.getpid(), file=open('pids', 'a')); {before}")
    with served(reply_within_s=1) as server:
        program = {"command": [torch_python, "main.py"], "cwd": str(folder), "env": ON_ONE_CORE}
        server.call("try_fixes", **program, switches=["workers", "compile"])
        job = server.result()["structuredContent"]
        while not (folder / "stuck").exists():
            server.call("wait_for_job", job_id=job["job_id"])
            job = server.result()["structuredContent"]
            assert job["status"] == "running"
        server.call("wait_for_job", job_id=job["job_id"])
        assert "workers faster" in server.result()["structuredContent"]["progress"]
        server.call("wait_for_job", job_id=job["job_id"], cancel=True)
        job = server.result()["structuredContent"]
        assert not list(filter(is_alive, map(int, (folder / "pids").read_text().split())))
    assert job["status"] == "cancelled" and job["result"]["best"] == ["workers"]
    assert "ended before" in job["result"]["not_tried"]["compile"]


@pytest.mark.parametrize(
    ("parts", "error", "said"),
    [
        ({"after": "step < 3 or exit()"}, InputError, "ends after 4 steps"),
        ({"before": "1 / 0"}, CaptureError, "main.py:16.*\nZeroDivisionError"),
    ],
)
def test_a_program_that_cannot_be_timed_says_why(tried, folder, parts, error, said):
    with pytest.raises(error, match=said):
        tried(write_training(folder, **parts))


def test_a_library_without_steps_gets_the_switches_that_are_variables(tmp_path):
    (tmp_path / "cupy.py").write_text(
        "import os, time\ntime.sleep(0.02 if os.environ.get('CUPY_TF32') == '1' else 0.6)"
    )
    (tmp_path / "main.py").write_text("import cupy\nprint('norm', 1.25)")
    reply = stallwise.try_fixes(command=[sys.executable, "main.py"], cwd=tmp_path)
    (result,) = reply.results
    assert (result.switch, result.verdict, result.checked) == ("tf32", "faster", True) and "CUPY_TF32=1" in result.edit
    assert "PyTorch" in reply.not_tried["bf16"]


@pytest.mark.parametrize(
    ("command", "error", "said"),
    [
        (["true"], InputError, "started no Python"),
        ([sys.executable, "-c", "pass"], InputError, "none of PyTorch, JAX and CuPy"),
        (["no-such-program"], CaptureError, "Cannot start"),
        ([sys.executable, "-c", "import time; time.sleep(60)"], CaptureError, "Raise timeout_s"),
    ],
)
def test_a_command_that_no_switch_reaches_is_refused(command, error, said):
    with pytest.raises(error, match=said):
        stallwise.try_fixes(command=command, timeout_s=3)

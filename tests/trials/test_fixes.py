"""try_fixes on real PyTorch, on the CPU. The machine may be busy, so only large gains are asserted."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.launchers import mpirun
from support.servers import is_alive, served

import stallwise
from stallwise.schemas.errors import CaptureError, InputError

LOOPS = Path(__file__).parents[1] / "support/loops"
RIGHT = ("faster", "same", "slower", "undecided")
ONE_THREAD = {"OMP_NUM_THREADS": "1"}
TRAINING = """\
import os, time, torch
from common import Slow
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.out = nn.Conv2d(3, 8, 3), nn.Linear(8 * 6 * 6, 4)

    def forward(self, x):
        x = self.conv(x).relu()
        {forward}
        return self.out(x.flatten(1))

model = Net()
{before}
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step, (x, y) in enumerate(torch.utils.data.DataLoader({samples}, batch_size=8)):
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(x), y).backward()
    optimizer.step()
    {after}
"""
IN_BF16, IN_CHANNELS_LAST = "x.dtype == torch.bfloat16", "not x.is_contiguous()"


@pytest.fixture
def folder(tmp_path):
    return Path(shutil.copytree(LOOPS, tmp_path / "program"))


@pytest.fixture
def tried(folder, torch_python):
    def run(*words, switches=None, needs=None, **arguments):
        if (
            needs
            and subprocess.run(
                [torch_python, "-c", f"import importlib.util as u; exit(not u.find_spec({needs!r}))"]
            ).returncode
        ):
            pytest.skip(f"STALLWISE_TEST_TORCH lacks {needs}")
        reply = stallwise.try_fixes(
            command=[torch_python, *words], cwd=folder, switches=switches, env=ONE_THREAD, **arguments
        )
        return reply, {each.switch: each for each in reply.results}

    return run


def write_training(folder, forward="pass", before="", after="pass", samples="Slow(3, 8, 8)"):
    (folder / "main.py").write_text(TRAINING.format(forward=forward, before=before, after=after, samples=samples))
    return "main.py"


def line_of(folder, name, text):
    (number,) = (number for number, line in enumerate((folder / name).read_text().splitlines(), 1) if text in line)
    return f"{name}:{number}: "


def is_right(result, most_error):
    return result.verdict in RIGHT and result.checked and result.error <= most_error


def test_a_host_bound_program_gets_workers_and_waits_for_no_compile(tried, folder):
    reply, results = tried(write_training(folder))
    assert reply.best == ["workers"] and 1.3 < reply.best_speedup < 3
    assert results["workers"].checked and not results["workers"].changes_precision
    assert results["workers"].edit.startswith(line_of(folder, "main.py", "DataLoader") + "pass num_workers=")
    assert "compile" not in results and "The model takes only" in reply.not_tried["compile"]
    assert reply.baseline_us > 8 * 4000 and reply.timed_by == "host"
    assert reply.next[0].tool == "benchmark"


def test_every_model_of_a_gan_is_switched_and_checked(tried, folder):
    reply, results = tried("gan.py", switches=["bf16", "channels_last", "fused_optimizer", "tf32", "inference_mode"])
    assert is_right(results["bf16"], 0.25) and results["bf16"].error > 1e-4 and results["bf16"].changes_precision
    assert "BCELoss" in results["bf16"].edit
    assert is_right(results["channels_last"], 1e-4) and is_right(results["fused_optimizer"], 1e-4)
    assert results["fused_optimizer"].edit.startswith(line_of(folder, "gan.py", "for_critic ="))
    for name in ("tf32", "inference_mode"):
        assert results[name].reason.startswith("Not run.") and results[name].speedup is None and name in reply.not_tried
    assert "workers" in reply.next[0].why and "switches" not in reply.next[0].arguments


def test_trainer_gets_its_own_words_and_saves_no_checkpoint(tried, folder):
    _, results = tried("trainer.py", switches=["bf16", "workers", "fused_optimizer"], needs="accelerate")
    site = line_of(folder, "trainer.py", "arguments = ")
    assert results["bf16"].edit == f"{site}pass bf16=True to TrainingArguments." and is_right(results["bf16"], 0.1)
    assert results["workers"].verdict == "faster" and "dataloader_num_workers=" in results["workers"].edit
    assert "adamw_torch_fused" in results["fused_optimizer"].edit
    assert not list(folder.glob("out/*"))


def test_lightning_is_timed_on_its_training_and_not_on_its_first_validation(tried, folder):
    reply, results = tried("lit.py", switches=["bf16", "workers"], needs="lightning")
    assert results["bf16"].edit.startswith(line_of(folder, "lit.py", "trainer = ") + 'pass precision="bf16-mixed"')
    assert is_right(results["bf16"], 0.1) and results["bf16"].error > 1e-4
    assert results["workers"].edit.startswith(line_of(folder, "lit.py", "training = "))
    assert reply.best == ["workers"] and "update" in reply.method


def test_generate_is_timed_by_the_token(tried):
    reply, results = tried("generate.py", switches=["static_cache", "inference_mode", "compile"], needs="transformers")
    assert "token" in reply.method and "static_cache" in reply.not_tried["compile"]
    assert is_right(results["static_cache"], 1e-4) and is_right(results["inference_mode"], 0)


def test_inference_that_reads_its_outputs_with_numpy(tried, folder):
    reply, results = tried("infer.py", switches=["inference_mode", "bf16"])
    assert "call of the model" in reply.method and is_right(results["inference_mode"], 0)
    assert is_right(results["bf16"], 0.06) and line_of(folder, "infer.py", "numpy()")[:-2] in results["bf16"].edit


@pytest.mark.skipif(not shutil.which("g++"), reason="the compiler's CPU code needs g++")
def test_a_compiled_model_with_dropout_and_noise_is_checked(tried):
    _, results = tried("vae.py", switches=["compile"])
    assert is_right(results["compile"], 1e-4) and results["compile"].setup_s > 0.5


def test_each_switch_is_on_in_every_timed_step_and_the_winners_are_combined(tried, folder):
    forward = (
        f"time.sleep(0.04 * (not {IN_BF16}) + 0.04 * x.is_contiguous() + 0.04 * (not optimizer.defaults['fused']))"
    )
    samples = "[(torch.randn(3, 8, 8), 1)] * 10**5"
    reply, results = tried(
        write_training(folder, forward, samples=samples), switches=["bf16", "channels_last", "fused_optimizer"]
    )
    assert all(each.verdict == "faster" and 1.2 < each.speedup < 1.8 for each in results.values())
    assert set(reply.best) == set(results) and reply.best_speedup > 4
    assert [each.changes_precision for each in reply.combinations] == [True, False]
    assert "without that, channels_last with fused_optimizer is" in reply.summary


@pytest.mark.parametrize(
    ("fault", "verdict", "said"),
    [
        ("x = (x + 1000) - 1000", "wrong", "differs by"),
        (f"x = x * float('nan' if {IN_BF16} else 1)", "wrong", "NaN"),
        (
            "x.register_hook(lambda gradient: (gradient + 1000) - 1000 if x.dtype.itemsize == 2 else None)",
            "wrong",
            "gradient of Net",
        ),
    ],
)
def test_a_model_that_bf16_breaks_is_wrong(tried, folder, fault, verdict, said):
    reply, results = tried(write_training(folder, fault), switches=["bf16"])
    assert results["bf16"].verdict == verdict and said in results["bf16"].reason
    assert results["bf16"].speedup is None and reply.best is None


def test_a_crash_and_a_hang_cost_only_their_own_results(tried, folder):
    forward = f"""if {IN_BF16}:
            time.sleep(600)
        if {IN_CHANNELS_LAST}:
            try:
                x.view(-1)
            finally:
                raise ValueError('a later error')"""
    reply, results = tried(write_training(folder, forward), switches=["bf16", "channels_last", "workers"], timeout_s=25)
    assert results["bf16"].verdict == "failed" and "timeout_s" in results["bf16"].reason
    assert results["channels_last"].verdict == "failed" and "view size" in results["channels_last"].reason
    assert "later" not in results["channels_last"].reason and reply.best == ["workers"]


def test_runs_that_cannot_live_side_by_side_are_timed_alone(tried, folder):
    before = "import fcntl; fcntl.flock(lock := open('lock', 'w'), fcntl.LOCK_EX | fcntl.LOCK_NB)"
    reply, results = tried(write_training(folder, before=before), switches=["workers"])
    assert "alone" in reply.method and results["workers"].checked and results["workers"].speedup > 1.3


def test_weights_that_no_seed_decides_are_taken_from_the_baseline(tried, folder):
    before = "torch.seed(); model = Net()"
    _, results = tried(write_training(folder, before=before), switches=["channels_last"])
    assert is_right(results["channels_last"], 1e-4)


def test_a_baseline_that_disagrees_with_itself_leaves_the_switches_unchecked(tried, folder):
    forward = "x = x * (1 + os.urandom(1)[0] / 256 + os.getpid() % 7)"
    reply, results = tried(write_training(folder, forward), switches=["workers"])
    assert results["workers"].verdict == "faster" and not results["workers"].checked
    assert "two runs of the unchanged program" in results["workers"].reason and "unchecked" in reply.summary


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
        server.call("try_fixes", command=[torch_python, "main.py"], cwd=str(folder), switches=["workers", "compile"])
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

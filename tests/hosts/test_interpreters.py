"""A run in a warm interpreter cannot be told from one in a fresh process, except by its speed."""

import json
import os
import signal
import sys

import psutil
import pytest
from support.servers import is_alive

from stallwise.hosts import interpreters, warm
from stallwise.hosts.imports import installed_imports
from stallwise.hosts.interpreters import Interpreters
from stallwise.hosts.local import Host
from stallwise.schemas.errors import InputError

WHO_LOADED = "import os, heavy; print(heavy.VALUE, heavy.LOADER, heavy.LOADER != os.getpid())"
DAEMON = """
import os, time
reader, writer = os.pipe()
if not os.fork():
    os.setsid()
    if not os.fork():
        os.write(writer, b"%d" % os.getpid())
        time.sleep(600)
    os._exit(0)
print(os.read(reader, 20).decode(), flush=True)
"""


class Bench:
    """A user's folder, and a library `heavy` that knows which process imported it."""

    def __init__(self, root):
        self.folder, self.early, self.library = root / "user", root / "early", root / "library"
        for folder in (self.folder, self.early, self.library):
            folder.mkdir()
        self.log, self.messages, self.interpreters = root / "run.log", [], Interpreters()
        env = {"PYTHONPATH": f"{self.early}:{self.library}", "PYTHONDONTWRITEBYTECODE": "1", "PATH": os.defpath}
        self.host = Host(self.folder, env, progress=self.messages.append)
        self.write_heavy(self.library, 1)

    def write_heavy(self, folder, value):
        (folder / "heavy.py").write_text(f"import os\nVALUE, LOADER = {value}, os.getpid()\n")

    def run(self, source, *arguments, preload=("heavy",), python=sys.executable, timeout_s=60, **more):
        (script := self.folder / "script.py").write_text(source)
        return self.interpreters.run(self.host, python, script, [*arguments], [*preload], self.log, timeout_s, **more)

    def who_loaded(self, **options):
        value, loader, preloaded = self.run(WHO_LOADED, **options).output.split()
        return int(value), int(loader), preloaded == "True"


@pytest.fixture
def bench(tmp_path):
    bench = Bench(tmp_path)
    yield bench
    bench.interpreters.close()


def test_a_library_is_imported_once(bench):
    assert bench.who_loaded() == bench.who_loaded() == (1, *bench.interpreters.pids, True)
    assert bench.interpreters.resident_bytes > 1 << 20


def test_a_script_sees_what_a_fresh_process_would(bench):
    source = """
import atexit, json, os, signal, sys
atexit.register(print, "at exit")
handlers = [str(signal.getsignal(number)) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGCHLD)]
print(json.dumps([__name__, __file__, sys.argv, sys.path, os.getcwd(), dict(os.environ), handlers, sys.stdin.read()]))
print(os.listdir("/proc/self/fd"))
sys.exit(3)
"""
    forked = bench.run(source, "a b", "é\n")
    fresh = bench.host.run([[sys.executable, str(bench.folder / "script.py"), "a b", "é\n"]], bench.folder / "log")[0]
    assert (forked.code, forked.output) == (3, fresh.output)
    assert bench.log.read_text() == forked.output


def test_each_run_draws_other_random_numbers(bench):
    source = "import random, numpy; print([random.random(), numpy.random.rand()])"
    first, second = (json.loads(bench.run(source, preload=["numpy"]).output) for _ in range(2))
    assert not set(first) & set(second)


def test_the_users_own_module_is_read_for_each_run(bench):
    for value in "12":
        (bench.folder / "mine.py").write_text(f"print({value})")
        assert bench.run("import mine").output.strip() == value


def test_an_edit_of_a_library_that_keeps_its_size_and_time_is_seen(bench):
    bench.who_loaded()
    (old,), before = bench.interpreters.pids, (bench.library / "heavy.py").stat()
    bench.write_heavy(bench.library, 2)
    os.utime(bench.library / "heavy.py", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert bench.who_loaded()[0] == 2
    assert not is_alive(old)


@pytest.mark.parametrize("place", ["folder", "early"])
def test_a_new_module_shadows_a_preloaded_one(bench, place):
    bench.who_loaded()
    bench.write_heavy(getattr(bench, place), 2)
    assert bench.who_loaded()[0] == 2


def test_a_folder_that_the_script_puts_first_shadows_too(bench, tmp_path):
    bench.write_heavy(tmp_path, 2)
    source = "import sys; sys.path.insert(0, sys.argv[1]); import heavy; print(heavy.VALUE)"
    assert bench.run(source, str(tmp_path), folders=[tmp_path]).output == "2\n"


def test_another_environment_gets_another_process_and_few_are_kept(bench):
    loaders = []
    for gpu in range(interpreters.MAX_WARM + 1):
        bench.host.env["CUDA_VISIBLE_DEVICES"] = str(gpu)
        loaders.append(bench.who_loaded()[1])
    assert [is_alive(pid) for pid in loaders] == [False] + [True] * interpreters.MAX_WARM


@pytest.mark.parametrize(("source", "preloaded"), [("raise OSError", True), ("import os; os._exit(9)", False)])
def test_a_preload_that_fails_costs_no_run(bench, source, preloaded):
    (bench.library / "broken.py").write_text(source)
    assert bench.who_loaded(preload=["missing", "broken", "heavy"])[::2] == (1, preloaded)


def test_a_library_that_starts_the_driver_is_left_out(bench):
    opens_driver = "import os, sys; HELD = open(os.devnull); sys.modules['__main__']._DRIVER_DEVICES = [os.devnull]"
    (bench.library / "eager.py").write_text(opens_driver)
    source = "import sys; print('eager' in sys.modules, 'heavy' in sys.modules)"
    assert bench.run(source, preload=["eager", "heavy"]).output == "False True\n"


def test_a_crash_costs_only_its_run(bench):
    before = bench.who_loaded()
    assert bench.run("import os; os.kill(os.getpid(), 9)").code == -signal.SIGKILL
    failed = bench.run("raise ValueError('no')")
    assert (failed.code, failed.output.splitlines()[-1]) == (1, "ValueError: no")
    assert bench.who_loaded() == before


def test_a_warm_process_that_dies_takes_its_script_along_and_is_replaced(bench):
    finished = bench.run("import os, time; print(os.getpid(), flush=True); os.kill(os.getppid(), 9); time.sleep(600)")
    assert finished.code == -signal.SIGKILL
    assert bench.who_loaded()[2]
    assert not is_alive(int(finished.output))


@pytest.mark.parametrize("hangs", [False, True])
def test_a_daemon_ends_with_its_run(bench, hangs):
    before = bench.who_loaded()
    finished = bench.run(DAEMON + "time.sleep(600)" * hangs, timeout_s=1 if hangs else 60)
    assert finished.timed_out == hangs
    assert not is_alive(int(finished.output))
    assert bench.who_loaded() == before


def test_the_deadline_covers_the_imports(bench):
    (bench.library / "slow.py").write_text("import time; time.sleep(600)")
    assert bench.run("", preload=["slow"], timeout_s=0.5).timed_out
    assert not bench.interpreters.pids


def test_an_idle_process_ends_and_is_replaced(bench, monkeypatch):
    monkeypatch.setattr(warm, "IDLE_S", 0.5)
    loader = bench.who_loaded()[1]
    psutil.Process(loader).wait(30)
    assert bench.who_loaded()[1] != loader


@pytest.mark.parametrize(
    ("python", "cause"),
    [("no-python", "not on PATH"), ("bin/python", "not an executable"), ("a\0", "not on PATH"), ("true", "Python 3")],
)
def test_a_wrong_python_is_named(bench, python, cause):
    with pytest.raises(InputError, match=f"`python` .*{cause}.*Pass the path"):
        bench.run("", python=python)


def test_progress_is_relayed_and_repeated(bench, monkeypatch):
    monkeypatch.setattr(interpreters, "REPEAT_PROGRESS_S", 0.1)
    (file := bench.log.with_suffix(".progress")).write_text("of an earlier run\n")
    source = "import sys, time\nf = open(sys.argv[1], 'a', 1); f.write('one\\n'); time.sleep(1); f.write('two\\n')"
    bench.run(source, str(file))
    assert bench.messages.count("one") > 1
    assert bench.messages[-1] == "two"
    assert "of an earlier run" not in bench.messages


def test_behind_a_launcher_nothing_is_kept(bench, monkeypatch):
    monkeypatch.setattr(Host, "local", Host())
    assert bench.who_loaded()[::2] == (1, False)
    assert not bench.interpreters.pids


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"a.py": "import os, torch.nn as nn\nfrom triton import language"}, ["torch", "triton", "triton.language"]),
        ({"a.py": "import b", "b.py": "import a\ndef f():\n import jax"}, ["jax"]),
        (
            {"a.py": "from p import q", "p/q.py": "from . import r", "p/r.py": "import cupy", "c.py": "import jax"},
            ["cupy"],
        ),
        ({"a.py": "from torch.utils.cpp_extension import load_inline"}, ["torch"]),
        ({"a.py": "import torchvision, numpy_extras"}, []),
        ({"a.py": "import torch\ndef ("}, []),
        ({"a.py": "import torch, numpy", "numpy.py": ""}, []),
        ({"a.py": "import torch, queue", "queue.py": ""}, []),
        ({"a.py": "import os\nos.environ['JAX_ENABLE_X64'] = '1'\nimport jax"}, []),
        ({"a.py": "import os, torch\nos.environ['TORCH_CUDA_ARCH_LIST'] = '9.0'"}, ["torch"]),
        ({"a.py": "import sys\nsys.path.insert(0, 'checkout')\nimport triton"}, []),
        ({}, []),
        ({"a.py": "import torch\nf = torch.compile(abs)"}, ["torch", "torch._dynamo"]),
        ({"a.py": "import numpy, re\nre.compile('')"}, ["numpy"]),
    ],
)
def test_installed_imports(tmp_path, files, expected):
    for name, source in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(source)
    assert installed_imports([tmp_path / "a.py"]) == expected

"""A good capture is never called damaged for what memory, a limit or a signal did."""

import errno
import signal
import subprocess

import pytest
from support.clients import STALLWISE
from support.rocprof_files import Launch, write_trace
from support.servers import EXAMPLE, Lingering, eventually, served

from stallwise.profiles.store import Store
from stallwise.schemas.errors import CaptureError, DamagedError, InputError
from stallwise.server.runtime import causes
from stallwise.server.runtime.calls import Policy, prepare
from stallwise.server.runtime.pool import Done, Pool, Worker
from stallwise.tools.catalog import TOOLS

SHORTAGES = [
    MemoryError(),
    OSError(errno.ENOMEM, "Cannot allocate memory"),
    RuntimeError("std::bad_alloc"),
    ImportError("libarrow.so: failed to map segment from shared object"),
]


def task(**arguments):
    return prepare(TOOLS["list_kernels"], arguments or {"profile": "run.csv"}, Policy(), Store.from_environment())


def blaming_the_file(cause):
    error = DamagedError("run.csv is damaged. Capture it again.")
    error.__context__ = cause
    return error


@pytest.mark.parametrize("kibibytes", [250_000, 400_000])
@pytest.mark.parametrize("kind", ["report", "table"])
def test_a_limit_on_memory_is_named(tmp_path, kind, kibibytes):
    path = EXAMPLE if kind == "report" else write_trace(tmp_path / "trace.csv", [Launch(1)])
    limited = ["sh", "-c", f'ulimit -v {kibibytes}; exec "$@"', "sh", STALLWISE]
    done = subprocess.run([*limited, "list-kernels", "--profile", path], capture_output=True, text=True)
    assert "1 launch" in done.stdout or f"`ulimit -v` limits its memory to {kibibytes >> 10} MiB" in done.stderr
    assert "damaged" not in done.stderr.rpartition("stallwise: ")[2]


@pytest.mark.parametrize("wrap", [lambda error: error, blaming_the_file], ids=["bare", "caught by a reader"])
@pytest.mark.parametrize("shortage", SHORTAGES, ids=repr)
def test_a_lack_of_memory_is_named(shortage, wrap):
    told = str(causes.of_exception(wrap(shortage), task()))
    assert ("ran out of memory on run.csv" in told, "damaged" in told) == (True, False)


def test_other_errors_keep_their_words():
    for error in (blaming_the_file(ValueError("bad tag")), CaptureError("It printed: damaged, out of memory.")):
        assert causes.of_exception(error, task()) is error


def test_the_servers_own_failure_blames_no_capture():
    assert "ran out of memory" in str(causes.of_own_exception(MemoryError(), task()))
    assert "damaged" not in str(causes.of_own_exception(KeyError("x"), task()))


def test_a_worker_that_lacked_memory_serves_no_further_call(monkeypatch):
    outcomes, workers, pool = [InputError("bad"), causes.NoMemoryError("full"), InputError("bad")], [], Pool()
    monkeypatch.setattr(Worker, "_receive", lambda self, *_: workers.append(self) or Done(outcomes.pop(0), 0))
    monkeypatch.setattr(Worker, "lost", False)
    while outcomes:
        with pytest.raises(InputError):
            pool.run(task(), print)
    pool.stop()
    assert workers[0] is workers[1] is not workers[2]


@pytest.mark.parametrize(
    ("code", "for_memory", "said"),
    [
        (128 + signal.SIGKILL, True, "out-of-memory killer"),
        (128 + signal.SIGKILL, False, "came from outside"),
        (-signal.SIGKILL, False, "came from outside"),
        (128 + signal.SIGXCPU, False, "ulimit -t"),
        (1, False, "ended with code 1"),
    ],
)
def test_a_worker_that_ends_while_it_reads(code, for_memory, said):
    told = str(causes.of_exit(code, task(), for_memory))
    assert (said in told, "run.csv" in told, "damaged" in told) == (True, True, False)


def test_only_a_crash_on_a_given_file_makes_it_suspect():
    assert "may be damaged" in str(causes.of_exit(128 + signal.SIGSEGV, task(), False))
    running = task(command="./app")
    for error in (causes.of_exit(128 + signal.SIGSEGV, running, False), causes.of_silence(running, 5)):
        assert ("ran the program" in str(error), "damaged" in str(error)) == (True, False)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM], ids=lambda number: number.name)
@pytest.mark.parametrize("victim", [0, 1], ids=["supervisor", "worker"])
async def test_a_worker_killed_while_the_program_runs(tmp_path, gpu_env, victim, number):
    program = Lingering(tmp_path)
    with served() as server:
        server.call("list_kernels", command=program.command, env=gpu_env)
        await eventually(program.started)
        server.supervisor_and_worker()[victim].send_signal(number)
        told = server.result()["content"][0]["text"]
        await eventually(lambda: not program.living())
    assert f"signal {number:d}) while list_kernels ran the program" in told
    assert "damaged" not in told

"""No process outlives its call, however that ends."""

import gzip
import json
import multiprocessing
import signal
import sys

import anyio
import psutil
import pytest
from support.clients import ask, in_process, refusal
from support.servers import EXAMPLE, Lingering, eventually, is_alive, served

import stallwise
from stallwise.hosts.standalone.supervise import LOG_END_BYTES


async def test_cancelling_a_job_ends_a_daemon_that_ignores_sigterm(tmp_path, gpu_env, home):
    program = Lingering(tmp_path, deaf=True)
    async with in_process(reply_within_s=0.05) as client:
        job = (await ask(client, "list_kernels", command=program.command, env=gpu_env))["job_id"]
        await eventually(program.started)
        assert (await ask(client, "wait_for_job", job_id=job, cancel=True))["status"] == "cancelled"
        assert not program.living()
        assert (await ask(client, "wait_for_job", job_id=job))["status"] == "cancelled"
    assert not list(home.glob("profiles/*"))


async def test_the_clients_own_cancel_ends_the_program(tmp_path, gpu_env):
    program = Lingering(tmp_path)
    async with in_process() as client:
        async with anyio.create_task_group() as group:
            group.start_soon(client.call_tool, "list_kernels", {"command": program.command, "env": gpu_env})
            await eventually(program.started)
            group.cancel_scope.cancel()
        await eventually(lambda: not program.living())


async def test_the_deadline_ends_the_program(tmp_path, gpu_env):
    program = Lingering(tmp_path)
    async with in_process() as client:
        assert "timeout_s" in await refusal(client, "list_kernels", command=program.command, env=gpu_env, timeout_s=2)
        assert program.started()
        assert not program.living()


@pytest.mark.parametrize("ending", ["end of input", signal.SIGTERM], ids=str)
async def test_a_server_that_ends_leaves_nothing(tmp_path, gpu_env, home, ending):
    program = Lingering(tmp_path)
    with served() as server:
        server.call("list_kernels", command=program.command, env=gpu_env)
        await eventually(program.started)
        family = psutil.Process(server.process.pid).children(recursive=True)
        if ending == "end of input":
            server.process.stdin.close()
        else:
            server.process.send_signal(ending)
        server.process.wait(30)
    assert not [process for process in family if is_alive(process.pid)]
    assert not list(home.glob("profiles/*"))


async def test_kill_9_leaves_no_process_and_the_next_start_tidies_up(tmp_path, gpu_env, home, stored):
    program = Lingering(tmp_path)
    with served(reply_within_s=0.05) as server:
        server.call("list_kernels", command=program.command, env=gpu_env)
        job = server.result()["structuredContent"]["job_id"]
        await eventually(program.started)
        family = psutil.Process(server.process.pid).children(recursive=True)
        server.supervisor_and_worker()[1].suspend()  # as if it were stuck in native code
        server.process.kill()
        await eventually(lambda: not any(is_alive(process.pid) for process in family))
    assert len(list(home.glob("profiles/*"))) == 2
    async with in_process() as client:
        await eventually(lambda: [path.name for path in home.glob("profiles/*")] == [stored])
        assert (await ask(client, "list_kernels", profile=stored))["kernel_count"] == 1
        lost = await ask(client, "wait_for_job", job_id=job)
        assert lost["status"] == "cancelled"
        assert "server ended" in lost["summary"]


@pytest.mark.parametrize("victim", [0, 1], ids=["supervisor", "worker"])
async def test_a_crash_ends_the_program_and_spares_the_server(tmp_path, gpu_env, victim):
    program = Lingering(tmp_path)
    with served() as server:
        server.call("list_kernels", command=program.command, env=gpu_env)
        await eventually(program.started)
        server.supervisor_and_worker()[victim].kill()
        assert server.result()["isError"]
        await eventually(lambda: not program.living())
        assert server.process.poll() is None


async def test_a_program_that_prints_without_end_leaves_a_short_log(gpu_env, home):
    command = [sys.executable, "-S", "-c", "while True: print('x' * 100_000, end='')"]
    async with in_process() as client:
        told = await refusal(client, "list_kernels", command=command, env=gpu_env, timeout_s=1.5)
    (log,) = home.glob("profiles/*/survey.log")
    assert "timeout_s" in told
    assert len(told) < 2000
    assert LOG_END_BYTES < log.stat().st_size < 2 * LOG_END_BYTES + 100


def _benchmark_of(folder, body="pass"):
    """A benchmark call whose candidate runs `body` as it is loaded."""
    functions = "import numpy\ndef inputs(): return (numpy.random.rand(64),)\ndef double(x): return x * 2\n"
    (folder / "base.py").write_text(functions)
    (folder / "edit.py").write_text(f"{body}\n{functions}")
    entries = {"baseline": "base.py:double", "candidates": ["edit.py:double"], "inputs": "base.py:inputs"}
    return {**entries, "python": sys.executable, "cwd": str(folder)}


def _warm_interpreters(server):
    family = psutil.Process(server.process.pid).children(recursive=True)
    return [each for each in family if is_alive(each.pid) and any("fork_server.py" in word for word in each.cmdline())]


async def test_the_warm_interpreter_serves_the_next_call_and_ends_with_the_server(tmp_path):
    with served() as server:
        server.call("benchmark", **_benchmark_of(tmp_path))
        assert not server.result()["isError"]
        warm = _warm_interpreters(server)
        assert warm
        server.call("list_kernels", profile=str(EXAMPLE))
        server.result()
        server.call("benchmark", **_benchmark_of(tmp_path, "raise ValueError('edited')"))
        assert "edited" in server.result()["structuredContent"]["results"][0]["reason"]
        assert _warm_interpreters(server) == warm
        server.process.kill()
        await eventually(lambda: not any(is_alive(process.pid) for process in warm))


@pytest.mark.parametrize("victim", ["server", "supervisor", "worker"])
async def test_kill_9_ends_a_warm_interpreter_and_what_it_forked(tmp_path, victim):
    program = Lingering(tmp_path)
    with served() as server:
        server.call("benchmark", **_benchmark_of(tmp_path, f"import subprocess; subprocess.run({program.command})"))
        await eventually(program.started)
        supervisor, worker = server.supervisor_and_worker()
        family = worker.children(recursive=True)
        {"server": server.process, "supervisor": supervisor, "worker": worker}[victim].kill()
        await eventually(lambda: not any(is_alive(process.pid) for process in family))


def _workers_after_a_call(sender):
    reply = stallwise.list_kernels(profile=EXAMPLE)
    sender.send(json.dumps([reply.kernel_count, len(psutil.Process().children())]))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_program_gets_a_worker_of_its_own():
    stallwise.list_kernels(profile=EXAMPLE)
    receiver, sender = multiprocessing.Pipe()
    child = multiprocessing.get_context("fork").Process(target=_workers_after_a_call, args=(sender,))
    child.start()
    assert receiver.poll(60)
    assert json.loads(receiver.recv()) == [1, 1]
    child.join()
    assert stallwise.list_kernels(profile=EXAMPLE).kernel_count == 1


@pytest.mark.parametrize("victim", ["server", "supervisor"])
async def test_the_unpacked_copy_of_a_capture_goes_with_the_worker(tmp_path, monkeypatch, victim):
    (packed := tmp_path / "report.ncu-rep.gz").write_bytes(gzip.compress(EXAMPLE.read_bytes(), 1))
    (temporary := tmp_path / "temporary").mkdir()
    monkeypatch.setenv("TMPDIR", str(temporary))
    with served() as server:
        server.call("list_kernels", profile=str(packed))
        assert not server.result()["isError"]
        assert list(temporary.iterdir())
        {"server": server.process, "supervisor": server.supervisor_and_worker()[0]}[victim].kill()
        await eventually(lambda: not list(temporary.iterdir()))

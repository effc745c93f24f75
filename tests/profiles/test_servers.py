"""`load` and `ready_text`, with a server and a client on loopback."""

import json
import re
import shutil
import socket
import sys

import pytest
from support.launchers import install_nvidia, mpirun, running
from support.stand_ins import rocm_machine
from support.stand_ins.cuda_program import command, launch
from support.stand_ins.gpu_server import client, server

import stallwise
from stallwise import CaptureError, InputError


@pytest.fixture
def machine_with(tmp_path, monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path / "bin"))
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    monkeypatch.chdir(tmp_path)
    return lambda driver=True, **options: install_nvidia(tmp_path, monkeypatch, driver=driver, **options)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def under_load(profile):
    """For each launch, whether it began while the load ran."""
    timeline = stallwise.open_profile(str(profile)).timeline
    return timeline.gpu_ops["start_ns"].between(*timeline.load_ns).tolist()


def kept_by(refused):
    return re.search(r'profile="(p-\w+)"', str(refused.value))[1]


def test_the_load_runs_once_the_server_listens_and_then_ends_it(machine_with, tmp_path, home):
    machine_with()
    reply = stallwise.list_kernels(command=server(), load=client(), env={"MINE": "1"})
    assert reply.summary.endswith("The program ran once and was ended when its load had finished.")
    assert running(tmp_path / "pids") == []
    seen = json.loads((tmp_path / "client.json").read_text())
    assert seen["MINE"] == "1"
    assert not {"CUDA_INJECTION64_PATH", "STALLWISE_TIMELINE"} & seen.keys()
    stored = home / "profiles" / reply.profile_id
    assert "all answered" in (stored / "timeline.log").read_text()
    copied = shutil.copytree(stored / "timeline", tmp_path / "copy")
    for profile in (reply.profile_id, stored, copied, next(copied.glob("*.cupti-events"))):
        assert under_load(profile) == [False, True, True, True]
    (copied / "load.times").write_text("{")
    assert any("load.times is damaged" in each for each in stallwise.list_kernels(profile=copied).warnings)


@pytest.mark.parametrize("first", ["store", "gloo", "own"])
def test_a_port_that_is_not_for_clients_does_not_start_the_load(machine_with, first):
    machine_with()
    port = free_port()
    load = client(f"http://localhost:{port}/v1") if first == "own" else client()
    reply = stallwise.list_kernels(command=server(first=first, port=port), load=load)
    assert under_load(reply.profile_id) == [False, True, True, True]


def test_ready_text_alone_decides_though_python_buffers_it(machine_with):
    machine_with()
    program = server(first="own", say="now \x1b[1mserving\x1b[0m (v1)")
    reply = stallwise.list_kernels(command=program, load=client(), ready_text="now serving (v1)", timeout_s=30)
    assert under_load(reply.profile_id) == [False, True, True, True]


@pytest.mark.skipif(not shutil.which("stdbuf"), reason="needs coreutils")
def test_ready_text_is_heard_from_the_c_library_too(machine_with):
    machine_with()
    source = "import ctypes, time; ctypes.CDLL(None).puts(b'up'); time.sleep(600)"
    with pytest.raises(CaptureError, match=r"`load` failed with exit code 1.*printed ready_text"):
        stallwise.list_kernels(
            command=[sys.executable, "-I", "-c", source], load="false", ready_text="up", timeout_s=30
        )


def test_a_server_that_ignores_sigterm_is_killed(machine_with, tmp_path):
    machine_with()
    assert stallwise.list_kernels(command=server(stubborn=True), load=client()).launch_count == 4
    assert running(tmp_path / "pids") == []


@pytest.mark.parametrize("driver", [True, False])
def test_the_run_under_ncu_has_the_load_too(machine_with, tmp_path, driver):
    machine_with(driver=driver)
    run = {"command": server(), "load": client(requests=5)}
    reply = stallwise.profile_application(**run, kernel_filter="transpose")
    assert reply.metrics.occupancy_pct
    assert reply.metrics.latency_us == 100
    assert running(tmp_path / "pids") == []


def test_the_call_that_collects_more_has_the_load(machine_with):
    machine_with()
    run = {"command": server(say="up"), "load": client(), "ready_text": "up"}
    reply = stallwise.profile_application(profile=stallwise.list_kernels(**run).profile_id, kernel_filter=".")
    assert any(run.items() <= (each.arguments or {}).items() for each in reply.next)


def test_a_replay_outlasts_a_client_that_gives_up(machine_with):
    machine_with(launch_s=1.5)
    impatient = ["sh", "-c", 'timeout 1 "$@"; true', "-", *client()]
    assert stallwise.profile_application(command=server(), load=impatient, launch=1).metrics.occupancy_pct


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_load_runs_behind_the_launcher(machine_with, tmp_path, ranks):
    machine_with()
    launcher = mpirun(2) if ranks > 1 else ["env", "BEHIND=1"]
    reply = stallwise.list_kernels(command=server(), load=client(), launcher=launcher)
    assert sum(under_load(reply.profile_id)) >= 3
    assert reply.launch_count == 3 + ranks
    seen = json.loads((tmp_path / "client.json").read_text())
    assert {"BEHIND", "OMPI_COMM_WORLD_RANK"} & seen.keys()
    assert "STALLWISE_TIMELINE" not in seen
    assert running(tmp_path / "pids") == []


def test_amd_has_the_load_in_every_run_and_on_its_own_clock(tmp_path):
    env = rocm_machine.Machine().install(tmp_path / "bin")
    env["PATH"] += ":/usr/bin:/bin"
    reply = stallwise.roofline(command=server(vendor="amd"), load=client(), env=env, cwd=tmp_path)
    assert under_load(reply.profile_id) == [False, True, True, True]
    assert reply.read_bytes
    assert running(tmp_path / "pids") == []


def test_a_server_that_dies_under_load_is_blamed_and_keeps_its_recording(machine_with):
    machine_with()
    with pytest.raises(CaptureError, match=r"(?s)^The program failed with exit code 1.*no room for") as refused:
        stallwise.list_kernels(command=server(dies_at=2), load=client())
    assert under_load(kept_by(refused)) == [False, True, True]


def test_a_load_that_fails_keeps_the_recording(machine_with):
    machine_with()
    with pytest.raises(CaptureError, match=r"(?s)^`load` failed with exit code 1.*no answer") as refused:
        stallwise.list_kernels(command=server(raises_at=1), load=client())
    assert under_load(kept_by(refused)) == [False, True]


@pytest.mark.parametrize(
    ("settings", "warning"),
    [({"strict": False}, "ValueError: the batch is empty"), ({"requests": 0}, "The GPU did no work while `load` ran")],
)
def test_a_load_that_ends_well_may_have_been_served_badly(machine_with, settings, warning):
    machine_with()
    reply = stallwise.list_kernels(command=server(raises_at=1), load=client(**settings))
    assert any(warning in each for each in reply.warnings)


@pytest.mark.parametrize(
    ("run", "said"),
    [
        ({"command": command(launch())}, "ended before it had opened a port for clients"),
        ({"command": server(), "ready_text": "up"}, "had not printed 'up' after 1.5 s"),
        ({"command": server("--port", "1")}, r"had not listened on port 1 after 1.5 s.*It listened on \d+"),
    ],
)
def test_a_server_that_is_never_ready_gets_no_load(machine_with, tmp_path, run, said):
    machine_with()
    with pytest.raises(CaptureError, match=said) as refused:
        stallwise.list_kernels(**run, load=client(), timeout_s=1.5)
    assert stallwise.list_kernels(profile=kept_by(refused)).launch_count == 1
    assert not (tmp_path / "client.json").exists()


def test_the_deadline_ends_a_load_that_does_not_end(machine_with, tmp_path):
    machine_with()
    reply = stallwise.list_kernels(command=server(), load=client(then_sleep=600), timeout_s=3)
    assert under_load(reply.profile_id) == [False, True, True, True]
    assert any("ended at the deadline" in each for each in reply.warnings)
    assert running(tmp_path / "pids") == []


def test_a_server_without_a_load_is_told_of_it(machine_with):
    machine_with()
    assert any("`load`" in each for each in stallwise.list_kernels(command=server(), timeout_s=1.5).warnings)
    with pytest.raises(CaptureError, match="pass its client as `load`"):
        stallwise.list_kernels(command="sleep 600", timeout_s=0.3)


@pytest.mark.parametrize(
    ("run", "said"),
    [
        ({"command": server(), "ready_text": "up"}, "`ready_text` says when to start `load`"),
        ({"command": server(), "load": "true", "ready_text": " "}, "`ready_text` is blank"),
        ({"profile": "p-000000000000", "load": "true"}, "a server that `command` starts"),
        ({"command": server(), "load": " "}, "`load` is empty"),
        ({"command": server(), "load": "echo 'a"}, "`load` cannot be split"),
        ({"command": server(), "load": "./client.py"}, "'./client.py', which was not found"),
        ({"command": server(), "load": "true", "replay_mode": "application"}, "without its `load`"),
    ],
)
def test_what_cannot_work_is_refused_before_the_server_starts(machine_with, tmp_path, run, said):
    machine_with()
    with pytest.raises(InputError, match=said):
        stallwise.profile_application(**run, timeout_s=30)
    assert not (tmp_path / "pids").exists()

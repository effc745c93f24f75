"""How a run ends before its time, on this machine and behind a launcher."""

import os
import sys
from contextlib import closing

import pytest
from support.launchers import stand_in

from stallwise.hosts import processes
from stallwise.hosts.launcher import Launcher
from stallwise.hosts.local import Host, at_fault
from stallwise.hosts.remote import RemoteHost
from stallwise.hosts.standalone.supervise import Sign


@pytest.fixture(params=["local", "launcher"])
def run(request, tmp_path):
    def on(host):
        def run(source, **limits):
            argv = [sys.executable, "-uSc", f"import os, signal, time\n{source}"]
            return host.run([argv], tmp_path / "log", **limits)[0]

        return run

    local = Host(tmp_path, timeout_s=60)
    if request.param == "local":
        yield on(local)
        return
    words = stand_in("container.py", os.defpath, tmp_path / "starts")
    with closing(RemoteHost(local, Launcher(words, local.env, None, tmp_path, tmp_path), {}, tmp_path)) as remote:
        yield on(remote)


def test_a_sign_ends_the_run_even_if_it_comes_in_pieces(run):
    source = "os.write(1, b'fine\\nit ab'); time.sleep(0.2); os.write(1, b'orted here\\nmore\\n'); time.sleep(99)"
    finished = run(source, signs=[Sign("^it aborted", 0.1)], write_s=99)
    assert (finished.sign, finished.timed_out, at_fault({0: finished})) == ("it aborted here", False, 0)


def test_a_run_may_end_by_itself_after_a_sign(run):
    finished = run("print('aborted'); time.sleep(0.2); os._exit(3)", signs=[Sign("aborted", 50)])
    assert (finished.code, finished.sign) == (3, "")


def test_a_line_that_shows_life_revokes_a_sign(run):
    signs = [Sign("slow", 1, revoked_by="done")]
    assert run("print('slow\\ndone'); time.sleep(1.5)", signs=signs)[:3] == (0, "slow\ndone\n", False)
    assert run("print('done\\nslow\\nchatter'); time.sleep(99)", signs=signs).sign == "slow"


def test_a_profiler_gets_time_to_write_after_the_deadline(run):
    write = f"print('x' * 500_000), time.sleep({processes.GRACE_S + 0.5}), print('written'), os._exit(0)"
    finished = run(f"signal.signal(15, lambda *_: ({write})); time.sleep(99)", timeout_s=1.5, write_s=50)
    assert finished.timed_out
    assert finished.output.endswith("written\n")


def test_the_time_to_write_has_an_end(run):
    finished = run("signal.signal(15, signal.SIG_IGN); time.sleep(99)", timeout_s=1.5, write_s=0.2)
    assert (finished.timed_out, finished.code) == (True, -9)


def test_the_highest_version_is_found_by_number(tmp_path):
    for version in ("7.2.0", "7.13.0", "10.0.0", "9.9"):
        (tool := tmp_path / f"kit-{version}" / "bin" / "tool").parent.mkdir(parents=True)
        tool.touch(0o755)
    assert Host().find("tool", [f"{tmp_path}/kit-*/bin"]) == f"{tmp_path}/kit-10.0.0/bin/tool"
    assert Host().find("tool", [f"{tmp_path}/kit-7*/bin"]) == f"{tmp_path}/kit-7.13.0/bin/tool"


def test_the_caller_may_stop_a_run(run, tmp_path):
    finished = run("open('enough', 'w'); time.sleep(99)", should_stop=(tmp_path / "enough").exists)
    assert (finished.stopped, finished.timed_out) == (True, False)


def test_a_stopped_profiler_gets_time_to_write(run, tmp_path):
    write = f"time.sleep({processes.GRACE_S + 0.5}), print('written'), os._exit(0)"
    source = f"signal.signal(15, lambda *_: ({write})); open('enough', 'w'); time.sleep(99)"
    assert run(source, should_stop=(tmp_path / "enough").exists, write_s=50).output == "written\n"


def test_the_wait_for_results_is_reported(tmp_path):
    said = []
    host = Host(tmp_path, timeout_s=1, progress=said.append)
    host.run([["sh", "-c", "trap '' TERM; sleep 99"]], tmp_path / "log", write_s=0.3)
    assert (said, host.overruns) == (["The deadline has passed; waiting for the profiler to write its results"], 1)

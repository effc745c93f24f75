"""What the tests of launchers and ranks share."""

import os
import shutil
import sys
import time
from pathlib import Path

import anyio
import psutil
import pytest
from support.stand_ins.cuda_machine import Machine

STAND_INS = Path(__file__).parent / "stand_ins"


def install_nvidia(tmp_path, monkeypatch, **options):
    machine = Machine(**options)
    machine.install(tmp_path / "bin")
    if not (python := tmp_path / "bin/python3").exists():
        python.symlink_to(Path(sys.executable).resolve())  # for launchers; a version manager's script starts slowly
    monkeypatch.setenv("PATH", os.pathsep.join([machine.folder, os.environ["PATH"]]))
    return machine


def stand_in(name, *words):
    return [sys.executable, "-S", str(STAND_INS / name), *map(str, words)]


def mpirun(ranks):
    """Open MPI, kept to this machine's loopback."""
    if not shutil.which("orterun") and not shutil.which("prterun"):
        pytest.skip("needs Open MPI (openmpi-bin)")
    settings = {"oob_tcp_if_include": "lo", "btl": "self,vader", "plm": "isolated", "ras": "^slurm"}
    options = [word for name, value in settings.items() for word in ("--mca", name, value)]
    return ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", *options, "-n", str(ranks)]


def running(pid_file):
    """Those of the processes listed in a file that still run."""
    pids = map(int, pid_file.read_text().split())
    return [pid for pid in pids if psutil.pid_exists(pid) and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE]


async def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        await anyio.sleep(0.05)

"""The command line, the Python API and the demo."""

import inspect
import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from support.clients import STALLWISE, ask, in_process
from support.stand_ins.cuda_machine import Machine
from support.stand_ins.cuda_program import command, launch

import stallwise
from stallwise.schemas.kernels import KernelRow, KernelsReply
from stallwise.server.cli import main
from stallwise.server.commands.render import print_reply
from stallwise.tools.catalog import TOOLS

EXAMPLES = Path(__file__).parents[2] / "examples"
REPORT = str(EXAMPLES / "transpose_slow.ncu-rep")


def run(*words, **env):
    return subprocess.run(words, capture_output=True, text=True, env={**os.environ, **env}, timeout=120)


@pytest.mark.parametrize("columns", [80, 160])
@pytest.mark.parametrize(
    ("tool", "shown"),
    [
        ("list_kernels", "1,294.82"),
        ("profile_application", "transpose_slow.cu:8"),
        ("analyze_instruction_hotspots", "STG.E"),
        ("pc_sampling", "long_scoreboard"),
        ("diagnose", "uncoalesced_access"),
        ("roofline", "memory"),
    ],
)
def test_tables_fit_the_terminal(tool, shown, columns, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", str(columns))
    print_reply(getattr(stallwise, tool)(profile=REPORT))
    text = capsys.readouterr().out
    lines = [line for line in text.splitlines() if not line.lstrip().startswith("stallwise ")]
    assert shown in text
    assert max(map(len, lines)) <= columns
    assert not any(line.endswith(" ") or "…" in line or "None" in line for line in lines)


def test_a_kernels_name_stays_text(capsys):
    print_reply(KernelsReply(summary="[bold]x", kernels=[KernelRow(name="[red]k\x1b[2J")]))
    assert capsys.readouterr().out.split() == ["[bold]x", "kernels", "name", "─" * 13, r"[red]k\x1b[2J"]


async def test_json_the_api_and_mcp_give_one_reply():
    printed = run(STALLWISE, "pc-sampling", "--profile", REPORT, "--top-n", "2", "--json")
    async with in_process() as client:
        reply = await ask(client, "pc_sampling", profile=REPORT, top_n=2)
    assert json.loads(printed.stdout) == reply == stallwise.pc_sampling(profile=REPORT, top_n=2).model_dump(mode="json")


def test_a_suggested_command_can_be_pasted():
    listed = run(STALLWISE, "list-kernels", "--profile", REPORT)
    suggested = next(line for line in listed.stdout.splitlines() if line.lstrip().startswith("stallwise "))
    followed = run(STALLWISE, *shlex.split(suggested)[1:])
    assert (followed.returncode, "transpose_slow.cu:8" in followed.stdout) == (0, True)


def test_progress_goes_to_standard_error(tmp_path):
    env = Machine().install(tmp_path)
    done = run(STALLWISE, "profile-application", "--command", shlex.join(command(launch())), "--json", **env)
    assert json.loads(done.stdout)["kernel"] == "transpose"
    assert "Timing every launch" in done.stderr
    assert "in depth" in done.stderr


@pytest.mark.parametrize(
    ("words", "code", "said"),
    [
        (["--profile", "absent"], 1, "does not exist"),
        (["--profile", REPORT, "--top-n", "many"], 2, "--top-n"),
        (["--profile", REPORT, "--nonsense"], 2, "--nonsense"),
    ],
)
def test_a_failure_exits_non_zero_without_a_traceback(words, code, said):
    done = run(STALLWISE, "list-kernels", *words)
    assert (done.returncode, done.stdout) == (code, "")
    assert said in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize("name", TOOLS)
def test_every_tool_is_a_command_and_a_function(name, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([name.replace("_", "-"), "--help"])
    arguments, help_text = list(TOOLS[name].arguments.model_fields), capsys.readouterr().out
    assert all(f"--{argument.replace('_', '-')}" in help_text for argument in arguments)
    assert list(inspect.signature(getattr(stallwise, name)).parameters) == arguments


def test_the_api_takes_paths_and_ids_and_raises_its_own_errors():
    reply = stallwise.list_kernels(profile=Path(REPORT))
    assert stallwise.open_profile(reply.profile_id).launches["duration_us"].sum() == pytest.approx(
        reply.total_us, abs=0.01
    )
    with pytest.raises(stallwise.InputError, match="does not exist"):
        stallwise.list_kernels(profile="absent")


def test_the_demo_says_that_it_opens_a_capture_without_a_gpu(tmp_path):
    done = run(sys.executable, EXAMPLES / "demo.py", **Machine(gpus=0).install(tmp_path))
    assert "a capture recorded earlier" in done.stdout
    assert "transpose_slow.cu:8" in done.stdout


def test_the_demo_builds_and_profiles_with_a_gpu(tmp_path):
    env = (machine := Machine()).install(tmp_path)
    (tmp_path / "program").write_text(f"#!/bin/sh\nexec {shlex.join(command(launch(times=3)))}\n")
    (tmp_path / "nvcc").write_text('#!/bin/sh\nuntil [ "$1" = -o ]; do shift; done\ninstall "${0%/*}/program" "$2"\n')
    (tmp_path / "nvcc").chmod(0o755)
    done = run(sys.executable, EXAMPLES / "demo.py", **env)
    assert "transpose_slow.cu:8" in done.stdout, done.stderr
    assert len(machine.runs()) == 2

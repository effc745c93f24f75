"""`stallwise selftest` on both vendors' stand-ins."""

import getpass
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tomllib
from pathlib import Path
from textwrap import indent
from urllib.parse import quote

import pytest
from support.stand_ins.selftest_machine import RECORDED_LINE, Play, install_amd, install_nvidia

from stallwise.hosts.local import Host
from stallwise.schemas.plain_text import harmless
from stallwise.server.cli import main
from stallwise.server.commands.selftest import program
from stallwise.server.commands.selftest.privacy import Scrubber
from stallwise.server.commands.selftest.session import Session

NO_PERMISSION = (
    "==ERROR== ERR_NVGPUCTRPERM - The user does not have permission to access NVIDIA GPU Performance Counters"
)


@pytest.fixture
def machine(tmp_path, monkeypatch, request):
    def install(vendor, play=None, **options):
        play, folder = play or Play(), tmp_path / "bin"
        if vendor == "nvidia":
            env = install_nvidia(folder, request.getfixturevalue("zoo"), play, **options)
            monkeypatch.setattr(program, "faulty_line", lambda: RECORDED_LINE)
        else:
            play.faulty_line, play.registers = play.faulty_line or program.faulty_line(), 8
            env = install_amd(folder, play, **options)
        for name, value in env.items():
            monkeypatch.setenv(name, value)
        return folder

    return install


@pytest.fixture
def selftest(tmp_path, monkeypatch, capsys):
    """Gives the exit code, what was printed, and the shareable file's text."""
    monkeypatch.chdir(tmp_path)
    handler = signal.getsignal(signal.SIGTERM)

    def run(*words):
        code = main(["selftest", *words])
        return code, capsys.readouterr().out, (tmp_path / "stallwise-selftest.json").read_text()

    yield run
    signal.signal(signal.SIGTERM, handler)


def checks(text, status):
    return {(each["path"], each.get("what")): each for each in json.loads(text)["checks"] if each["status"] == status}


def paths(text, status):
    return {path for path, _ in checks(text, status)}


def excerpts(shared, ending):
    return [file["excerpt"] for file in json.loads(shared)["files"] if file["name"].endswith(ending)]


def test_every_nvidia_path_works_and_the_store_stays_as_it_was(machine, selftest, home, stored):
    folder, before = machine("nvidia"), sorted((home / "profiles").rglob("*"))
    code, printed, shared = selftest()
    assert (code, paths(shared, "skipped")) == (0, set()), printed
    assert paths(shared, "works") == {
        *("detection", "test program", "timeline", "counters", "source lines", "pc sampling", "copy baseline"),
        *("derived counts", "benchmark"),
    }
    assert "works    derived counts: cause: bank_conflict at before.cu:9" in printed
    assert "works    source lines: cause: bank_conflict at before.cu:9" in printed
    assert "works    timeline: bytes copied to the GPU: 16777216" in printed
    assert json.loads(shared)["versions"]["compiler"] == "nvcc 13.0.88"
    assert "-gencode=arch=compute_90,code=sm_90" in (folder / "options.json").read_text()
    assert sorted((home / "profiles").rglob("*")) == before
    assert {path.name for path in home.iterdir()} == {"profiles", "drafts", "locks"}


def test_every_amd_path_works_behind_a_launcher(machine, selftest):
    machine("amd", gpus=2)
    code, printed, shared = selftest("--json", "--gpu", "1", "--launcher", "/usr/bin/env")
    assert (code, json.loads(printed)["passed"], paths(printed, "skipped")) == (0, True, set()), printed
    assert paths(printed, "works") == {
        *("detection", "test program", "timeline", "counters", "pc sampling, stochastic", "pc sampling, host_trap"),
        *("thread trace", "copy baseline", "benchmark"),
    }
    assert checks(shared, "works").keys() == checks(printed, "works").keys()
    assert all(excerpts(shared, ending) for ending in ("rocprofv3.log", "_counter_collection.csv", "code.json"))
    assert any(each["pc_sample_stochastic"] for each in excerpts(shared, "_results.json"))


def test_what_a_gpu_lacks_is_skipped_with_the_reason(machine, selftest):
    machine("amd", arch="gfx1100", decoder=False)
    code, printed, shared = selftest()
    assert code == 0, printed
    assert paths(shared, "skipped") == {"counters", "pc sampling, stochastic", "pc sampling, host_trap", "thread trace"}
    assert "decoder" in checks(shared, "skipped")["thread trace", None]["reason"]
    assert ("counters", "bytes read") in checks(shared, "works")


def test_wrong_answers_are_shown_beside_the_known_ones(machine, selftest):
    machine("amd", Play(counter_error=0.5, faulty_line="transpose.cu:1"), sampler_busy=True)
    code, printed, shared = selftest()
    assert code == 1
    assert "wrong    counters: operations: expected 60,397,978 to 73,819,750, got 33,554,432" in printed
    assert checks(shared, "wrong").keys() == {
        *(("counters", what) for what in ("operations", "bytes read", "bytes written")),
        *((path, "source lines") for path in ("pc sampling, host_trap", "thread trace")),
    }
    assert paths(shared, "failed") == {"pc sampling, stochastic"}  # and not passed by the method that stood in


def test_a_path_that_fails_stops_no_other_and_its_log_is_shared(machine, selftest):
    machine("nvidia", failure=NO_PERMISSION)
    code, printed, shared = selftest()
    assert (code, paths(shared, "failed")) == (1, {"counters"}), printed
    assert "NVreg_RestrictProfilingToAdminUsers" in checks(shared, "failed")["counters", None]["reason"]
    assert paths(shared, "skipped") == {"source lines", "pc sampling"}
    assert paths(shared, "works") >= {"timeline", "derived counts", "copy baseline", "benchmark"}
    assert excerpts(shared, "deep.log") == [[NO_PERMISSION]] * 2  # of profile_application and pc_sampling


@pytest.mark.parametrize(
    ("missing", "failed", "said"),
    [
        ("hipcc", {"test program"}, "hipcc was not found"),
        ("rocprofv3", {"timeline", "counters", "benchmark"}, "rocprofv3 was not found"),
        ("rocminfo", {"detection"}, "rocminfo was not found"),
    ],
)
def test_a_missing_program_is_named(machine, selftest, missing, failed, said):
    (machine("amd") / missing).unlink()
    code, printed, shared = selftest()
    assert (code, paths(shared, "failed")) == (1, failed), printed
    assert said in printed


@pytest.mark.parametrize(
    ("play", "words", "said"),
    [
        (Play(compiler_error="error: unknown target"), [], "hipcc ended with code 1.*unknown target"),
        (Play(program_error="out of memory"), [], "Without any profiler.*free memory.*out of memory"),
        (Play(), ["--gpu", "5"], r"no GPU 5. Give --gpu one of \[0\]"),
        (Play(), ["--launcher", "./absent"], "cannot be started"),
    ],
    ids=["compiler", "program", "gpu", "launcher"],
)
def test_without_a_program_to_profile_the_captures_are_skipped(machine, selftest, play, words, said):
    machine("amd", play)
    code, printed, shared = selftest(*words)
    assert (code, paths(shared, "skipped")) == (1, {"every capture"})
    assert re.search(said, printed, re.S)


def test_a_self_test_that_is_stopped_still_writes_its_file(machine, tmp_path, home):
    machine("nvidia", hang=True)
    argv = [Path(sys.executable).with_name("stallwise"), "selftest", "--output", tmp_path / "shared.json"]
    with subprocess.Popen(argv, stdout=subprocess.PIPE, text=True) as process:
        assert any("timeline" in line for line in process.stdout)
        process.terminate()
        process.communicate()
    shared = (tmp_path / "shared.json").read_text()
    assert (process.returncode, json.loads(shared)["passed"]) == (128 + signal.SIGTERM, False)
    assert "timeline" in paths(shared, "works")
    assert not list((home / "profiles").iterdir())


def test_a_stop_that_a_library_wraps_in_its_own_error_still_stops():
    session = Session(None, None, report=print, progress=print)
    with pytest.raises(SystemExit, match="143"), session.path("counters"):
        try:
            session.stop(signal.SIGTERM, None)
        except SystemExit as error:
            raise ValueError(error) from None
    assert not session.checks


@pytest.mark.parametrize("output", ["absent/file.json", "."])
def test_an_output_that_cannot_be_written_is_refused_first(tmp_path, capsys, home, output):
    assert main(["selftest", "--output", str(tmp_path / output)]) == 1
    assert "Give --output a file" in capsys.readouterr().err
    assert not list(home.iterdir())


@pytest.mark.parametrize("vendor", ["nvidia", "amd"])
def test_the_file_holds_nothing_private(machine, selftest, monkeypatch, tmp_path, vendor):
    uuid, token = "GPU-8932f937-d72c-4106-c12f-20bd9faed9f6", "hunter2-planted"
    gossip = f"carol99 on {socket.gethostname()} has {token} in {tmp_path}/carol99/x; {uuid}; Serial Number: 16529220"
    machine(vendor, Play(gossip=gossip, card_id="77665544"))
    planted = {"API_TOKEN": token, "PIN": "zq7", "USER": "carol99", "HOME": str(tmp_path / "carol99")}
    lines = {"RECOVERY_CODES": "the codes\nxk42\r\n  vq93\n"}
    for name, value in {**planted, **lines, "STALLWISE_HOME": str(tmp_path / "carol99/store")}.items():
        monkeypatch.setenv(name, value)
    code, printed, shared = selftest()
    assert code == 0, printed
    assert "<name> on <name> has <value>" in shared  # so the logs that held them are there
    private = [*planted.values(), "API_TOKEN", uuid[4:12], "16529220", "77665544", tmp_path.name, sys.prefix]
    assert [each for each in [*private, "xk42", "vq93"] if each in shared] == []
    assert not re.search(rf"\b({re.escape(socket.gethostname())}|{getpass.getuser()})\b", shared)


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("in /lustre/project7/run/a.log:", "in <path>/a.log:"),
        ("/opt/rocm-7.0.0/bin/rocprofv3 /usr/bin/cc /dev/kfd", None),
        ("ncu 2025.3.1.0, driver 580.95.05, 3 GB/s", None),
        ("/scratch/s/profiles/deep.log", "<selftest>/profiles/deep.log"),
        ("node17.example.org and node17 (10.1.2.3)", "<name> and <name> (<address>)"),
        ("box9 refused dave", "<name> refused <name>"),
        ("Uuid:    GPU-4a1b2c3d4e5f6a7b", "Uuid:    <id>"),
        ("==PROF== Connected to process 7", None),
        ("started with REMOTE_KEY=abc here", "started with <variable> here"),
    ],
)
def test_scrubbing(text, shown):
    assert Scrubber(Path("/scratch/s"), ["-p", "22", "dave@box9"], ["node17.example.org"]).text(text) == (shown or text)


def test_the_source_ships_with_the_package():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())
    patterns = project["tool"]["setuptools"]["package-data"][program.__package__]
    assert any(Path(program.SOURCE).match(pattern) for pattern in patterns)


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_nvcc_builds_the_kernel_with_its_known_answers(tmp_path):
    assert program.build(program.COMPILERS["cuda"], ["sm_80", "sm_90"], Host(), tmp_path).startswith("nvcc 1")
    assert (tmp_path / program.KERNEL).exists()
    to_ptx = ["nvcc", "-O3", "-lineinfo", "-ptx", program.SOURCE, "-o", "-"]
    ptx = subprocess.run(to_ptx, cwd=tmp_path, capture_output=True, text=True, check=True).stdout
    assert f"tile[{program.SHARED_BYTES}]" in ptx
    lines = {re.findall(r"\.loc\s+1 (\d+)", ptx[: found.start()])[-1] for found in re.finditer(r"ld\.shared", ptx)}
    assert {f"{program.SOURCE}:{line}" for line in lines} == {program.faulty_line()}


def scrubbed(text, monkeypatch, **variables):
    monkeypatch.setattr(os, "environ", variables)
    return Scrubber(Path("/scratch/s"), [], []).text(text)


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r", "\u2028", "\n\t  "])
@pytest.mark.parametrize(
    "printed",
    [
        str,
        repr,
        ascii,
        json.dumps,
        harmless,
        lambda value: repr(value.encode()),
        lambda value: indent(value, "[rank 0] "),
    ],
)
def test_no_line_of_a_value_is_left_however_it_is_printed(line_end, printed, monkeypatch):
    value = line_end.join(["zq7", "the codes", "k9", "4711", "j\xfcrgen", "z$q!", "zq8"])
    shown = scrubbed(f"before {printed(value)} after", monkeypatch, CODES=value)
    assert re.fullmatch(r"before .* after", shown, re.S)
    assert not re.search(r"zq|codes|k9|4711|rgen|z\$q", shown), shown


@pytest.mark.parametrize(
    ("value", "text", "shown"),
    [
        ("zq7", "the pin is ZQ7.", "the pin is <value>."),
        ("a\nmemory\n7", "  memory", "  <value>"),
        ("a\nmemory\n7", "Its last output: a | memory | 7", "Its last output: <value> | <value> | <value>"),
        ("a\nmemory\n7", "['memory', '7']", "['<value>', '<value>']"),
        ("a\nmemory\n7", "got a memory 7", "got <value>"),
        ("a\nmemory\n7", "out of memory after 7 runs", None),
        (r"zq7\nzq8", "zq8", "<value>"),
        ("zq7\nzq8", quote("zq7\nzq8"), "<value>"),
        ("zq7\nzq8", "\x1b[31mzq8\x1b[0m", "\x1b[31m<value>\x1b[0m"),
        ("postgres://erin:zq7xk@db/main", "zq7xk was refused for erin", "<value> was refused for <value>"),
        ('{"password": "z$q!", "id": 99123}', "z$q! and 99123", "<value> and <value>"),
        ("tok_9f8e7d6c5b4a39281706", "cut at 9f8e7d6c5b...", "cut at <value>..."),
        ("13.0.88:/usr/lib/cuda:gfx942:120", "cuda 13.0.88 in /usr/lib on gfx942, 120 us", None),
        ("true", "true", None),
    ],
)
def test_parts_of_a_value_go_and_common_words_stay(value, text, shown, monkeypatch):
    assert scrubbed(text, monkeypatch, SETTING=value) == (shown or text)

"""When a capture derives its counts, on stand-ins for the injection library and ncu, with a real cubin."""

import json
import shlex

import pytest
from support.launchers import install_nvidia
from support.stand_ins import rocm_machine
from support.stand_ins.cuda_machine import write_cubin
from support.stand_ins.cuda_program import command, launch, transpose_of
from support.stand_ins.scripts import write_script

import stallwise
from stallwise.profiles.store import Store
from stallwise.schemas.errors import CaptureError, InputError
from stallwise.server.cli import main

DENIED = "==ERROR== ERR_NVGPUCTRPERM - The user does not have permission to access NVIDIA GPU Performance Counters"
RESTRICTED = "printf 'RmProfilingAdminOnly: 1\\nCapEff: 00000000\\n'"


@pytest.fixture
def machine_with(tmp_path, monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path / "bin"))
    return lambda **options: install_nvidia(tmp_path, monkeypatch, driver=True, **options)


@pytest.fixture
def cubin(zoo, tmp_path):
    return write_cubin(zoo / "transpose_scatter/before.ncu-rep", tmp_path / "kernel.cubin")


def stored(home, reply):
    return {path.name for path in (home / "profiles" / reply.profile_id).iterdir()}


def launch_file(home, reply, part="launch"):
    return json.loads((home / "profiles" / reply.profile_id / part / "launch.json").read_text())


def test_without_counters_the_program_runs_once(machine_with, cubin, home):
    machine = machine_with()
    reply = stallwise.profile_application(command=command(transpose_of(cubin, 1000, 5)), counters=False)
    assert reply.counts == "derived" and "uncoalesced_access" in [each.cause for each in reply.findings]
    assert "ran once" in reply.summary
    assert not machine.runs()
    assert stored(home, reply) == {"manifest.json", "timeline", "timeline.log", "launch"}
    assert Store(home).manifest(reply.profile_id).arguments["counters"] is False


@pytest.mark.parametrize(
    ("trouble", "why", "runs"),
    [("absent", "ncu was not found", 0), ("restricted", "may not read", 0), ("refused", "may not read", 1)],
)
def test_counts_are_derived_where_ncu_cannot_collect(machine_with, cubin, tmp_path, trouble, why, runs):
    machine = machine_with(failure=DENIED)
    if trouble == "restricted":
        write_script(tmp_path / "bin/cat", RESTRICTED)
    run = {"command": command(transpose_of(cubin, 1000, 5)), "env": {}}
    run["env"] |= {"STALLWISE_NCU": "/nowhere"} if trouble == "absent" else {}
    reply = stallwise.roofline(**run)
    assert (reply.counts, len(machine.runs())) == ("derived", runs)
    assert len([warning for warning in reply.warnings if why in warning and "derived" in warning]) == 1
    with pytest.raises(CaptureError, match=r"Install Nsight Compute|NVreg_RestrictProfilingToAdminUsers"):
        stallwise.pc_sampling(**run)


def test_no_binary_stays_when_ncu_works_or_the_program_fails(machine_with, cubin, home):
    machine_with()
    assert stallwise.profile_application(command=command(transpose_of(cubin, 1000, 5))).counts == "measured"
    with pytest.raises(CaptureError, match="exit code 3"):
        stallwise.profile_application(command=command(transpose_of(cubin, 1000, 5), {"exit": 3}))
    assert len(Store(home).ids()) == 2
    assert not list(home.rglob("*.cubin")) + list(home.rglob("*.notes"))


def test_the_time_is_that_of_the_launch_whose_arguments_are_known(machine_with, cubin, home):
    machine_with()
    kept = transpose_of(cubin, 1000, 1)
    unkept = {name: value for name, value in kept.items() if name != "arguments"} | {"times": 5}
    program = command(kept, unkept, kept | {"us": 300}, kept | {"us": 700})
    reply = stallwise.profile_application(command=program, counters=False)
    assert (reply.launch, launch_file(home, reply)["duration_us"]) == (7, 700)
    assert any("launch 7 stands for it, which took 0.70 times as long" in warning for warning in reply.warnings)
    assert launch_file(home, stallwise.diagnose(command=program, counters=False, launch=6))["duration_us"] == 300
    with pytest.raises(CaptureError, match="arguments of this launch were not kept"):
        stallwise.roofline(command=program, counters=False, launch=3)


def test_each_rank_gets_its_launch_from_the_one_run(machine_with, cubin, home):
    machine_with()
    ranks = [["env", f"RANK={rank}", *command(transpose_of(cubin, 1000 + rank, 3))] for rank in (0, 1)]
    program = ["sh", "-c", " & ".join(map(shlex.join, ranks)) + "; wait"]
    reply = stallwise.profile_application(command=program, counters=False, ranks=[0, 1])
    assert "ran once" in reply.summary
    assert {launch_file(home, reply, part)["duration_us"] for part in ("launch", "launch-2")} == {1000, 1001}


def test_a_binary_that_cannot_be_read_leaves_the_timeline(machine_with, cubin):
    machine_with(failure=DENIED)
    cubin.write_bytes(b".text._Z9transposePKfPfi\0")
    reply = stallwise.profile_application(command=command(transpose_of(cubin, 1000, 5)))
    (note,) = (warning for warning in reply.warnings if "only times" in warning)
    assert "may not read" in note
    assert "Nor could the counts be derived" in note
    assert stallwise.list_kernels(profile=reply.profile_id).kernels[0].launches == 5


@pytest.mark.parametrize(
    ("tool", "arguments", "said"),
    [
        ("profile_application", {"raw_metrics": ["dram__bytes.sum"]}, "raw_metrics cannot apply"),
        ("profile_application", {"full_set": True, "cache_control": "none"}, "full_set and cache_control"),
        ("pc_sampling", {}, "never derived"),
    ],
)
def test_what_needs_counters_is_refused_before_the_program_runs(machine_with, tmp_path, tool, arguments, said):
    machine_with()
    with pytest.raises(InputError, match=said):
        getattr(stallwise, tool)(command=command({"touch": str(tmp_path / "ran")}), counters=False, **arguments)
    assert not (tmp_path / "ran").exists()


def test_amd_has_no_derived_counts(tmp_path):
    with pytest.raises(InputError, match="only to NVIDIA"):
        stallwise.diagnose(command="true", counters=False, env=rocm_machine.Machine().install(tmp_path / "bin"))


def test_ncu_does_not_stand_in_for_the_timeline(machine_with):
    machine = machine_with()
    with pytest.raises(CaptureError, match="profiles itself"):
        stallwise.diagnose(command=command(launch()), counters=False, env={"STAND_IN_CUPTI_REFUSES": "busy"})
    assert not machine.runs()


def test_the_command_line_has_a_flag(machine_with, capsys):
    machine_with()
    assert main(["pc-sampling", "--no-counters", "--", "true"])
    assert "Leave --no-counters out" in capsys.readouterr().err


def test_detect_gpu_says_what_works_without_counters(machine_with, monkeypatch):
    machine_with()
    monkeypatch.setenv("STALLWISE_NCU", "/nowhere")
    found = stallwise.detect_gpu()
    assert "derived_counts" in found.profilers[0].collects
    assert "derived" in found.problems[0].problem

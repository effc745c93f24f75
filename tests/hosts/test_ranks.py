"""Jobs of several ranks: under real Open MPI, under a stand-in for torchrun, and as files."""

import json
import shlex
import shutil

import pytest
from support.launchers import install_nvidia, mpirun, running, stand_in
from support.stand_ins import hip_program, rocm_machine
from support.stand_ins.cuda_program import command, launch

import stallwise
from stallwise.analysis.launches.ranks import infer_ranks, rank_rows, ranks_of
from stallwise.schemas.counters import Device
from stallwise.schemas.errors import CaptureError, InputError
from stallwise.schemas.profile import Profile, launch_table

MPI_RANK = "OMPI_COMM_WORLD_RANK"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    return install_nvidia(tmp_path, monkeypatch)


def by_rank(variable, *steps):
    return [{"when": [variable, str(rank)], "steps": own} for rank, own in enumerate(steps)]


def uneven(variable):
    return by_rank(variable, *([launch(us=us, times=4)] for us in (100, 300, 200)))


def deep_ranks(reply):
    profile = stallwise.open_profile(reply.profile_id)
    return sorted(int(profile.launches.at[each.launch, "rank"]) for each in profile.measurements)


def test_mpi_ranks_open_as_one_profile(machine):
    reply = stallwise.list_kernels(command=command(*uneven(MPI_RANK)), launcher=mpirun(3))
    assert (reply.rank_count, reply.slowest_rank, reply.total_us) == (3, 1, 2400)
    assert dict(reply.kernels[0].spread) == {"ranks": 3, "min_mean_us": 100, "max_mean_us": 300, "slowest_rank": 1}
    assert "rank 1 has most compute time, 3.00x that of rank 0" in reply.summary
    assert any("Communication" in warning for warning in reply.warnings)
    assert stallwise.list_kernels(profile=reply.profile_id, ranks=[2]).total_us == 800
    with pytest.raises(InputError, match=r"no launch of rank 7\. Its ranks are 0, 1, 2"):
        stallwise.list_kernels(profile=reply.profile_id, ranks=[7])


def test_each_question_is_answered_once(machine):
    assert len(stallwise.detect_gpu(launcher=mpirun(3)).gpus) == 1


@pytest.mark.parametrize(("ranks", "collected"), [(None, [0]), ([2, 1], [1, 2])])
def test_only_the_chosen_ranks_go_deep(machine, ranks, collected):
    reply = stallwise.profile_application(command=command(*uneven(MPI_RANK)), launcher=mpirun(3), ranks=ranks)
    assert deep_ranks(reply) == collected
    assert sorted(int(run["env"][MPI_RANK]) for run in machine.runs() if "--section" in run["options"]) == collected
    assert stallwise.profile_application(profile=reply.profile_id, ranks=collected[-1:]).metrics.occupancy_pct
    other = 0 if ranks else 1
    lacking = stallwise.profile_application(profile=reply.profile_id, ranks=[other])
    assert lacking.metrics.occupancy_pct is None
    assert lacking.next[0].arguments["ranks"] == [other]


@pytest.mark.parametrize("reaction", [{"exit": 1}, {"sleep": 100}])
def test_how_peers_take_the_end_of_a_rank_is_no_failure(machine, tmp_path, reaction):
    peer = {"once": str(tmp_path / "pids"), "first": [launch()], "later": [reaction]}
    program = command(*by_rank(MPI_RANK, [launch(times=4)], [peer]))
    reply = stallwise.profile_application(command=program, launcher=mpirun(2))
    assert deep_ranks(reply) == [0]
    assert not running(tmp_path / "pids")


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_real_mpi_program_is_run_twice_and_ended_in_a_barrier(machine, ranks):
    program = stand_in("mpi_program.py", json.dumps([launch(), {"barrier": True}] * 4))
    reply = stallwise.profile_application(command=program, launcher=mpirun(ranks), timeout_s=60)
    assert reply.kernels[0].launches == 4 * ranks
    assert reply.metrics.occupancy_pct


def test_mpi_abort_is_told_in_the_launchers_words(machine):
    program = stand_in("mpi_program.py", json.dumps([launch(), {"abort": 1}, {"barrier": True}]))
    with pytest.raises(CaptureError, match=r"MPI_ABORT was invoked on rank 1|^Rank 1: The program failed"):
        stallwise.list_kernels(command=program, launcher=mpirun(2), timeout_s=60)


def test_a_survey_that_reaches_its_cap_on_every_rank(machine):
    program = command(launch(times=9), {"sleep": 100})
    reply = stallwise.profile_application(command=program, launcher=mpirun(2), launch_count=3)
    assert (reply.kernels[0].launches, deep_ranks(reply)) == (6, [0])


def test_a_failing_rank_is_named(machine):
    program = command(launch(), *by_rank(MPI_RANK, [], [{"say": "bad shard"}, {"exit": 4}]))
    with pytest.raises(CaptureError, match=r"^Rank 1: The program failed with exit code 4.*bad shard"):
        stallwise.list_kernels(command=program, launcher=mpirun(2))


def test_a_replay_that_hangs_on_a_peer(tmp_path, monkeypatch):
    install_nvidia(tmp_path, monkeypatch, hang=True, trouble_in="deep")
    with pytest.raises(CaptureError, match=r"deadline of 4 s.*wait for a peer.*first run and the log are kept"):
        stallwise.profile_application(command=command(launch()), launcher=mpirun(2), timeout_s=4)


def test_amd_ranks_under_mpi(tmp_path):
    machine = rocm_machine.Machine()
    env = machine.install(tmp_path / "bin")
    env["PATH"] += ":/usr/bin:/bin"
    program = hip_program.command(hip_program.launch("hot", 60), hip_program.launch("ncclDevKernel_Generic", 940))
    reply = stallwise.att_summary(command=program, launcher=mpirun(2), env=env, ranks=[1])
    assert reply.waves
    assert [words[words.index("-o") + 1] for words in machine.runs() if "--att" in words] == ["%pid%-rank1"]
    listed = stallwise.list_kernels(profile=reply.profile_id)
    assert [(row.compute_us, row.communication_us) for row in listed.ranks] == [(60, 940)] * 2
    with pytest.raises(InputError, match="holds no thread trace"):
        stallwise.att_summary(profile=reply.profile_id, ranks=[0])
    sampled = stallwise.pc_sampling(command=program, launcher=mpirun(2), env=env, interval=4096)
    assert sampled.total_samples
    assert stallwise.list_kernels(profile=sampled.profile_id).rank_count == 2


@pytest.mark.parametrize("rank", [0, 1])
def test_ranks_that_the_command_starts_get_their_real_numbers(machine, rank):
    program = stand_in("ranks.py", 3, *command({"sleep": 0.5}, *uneven("RANK")))
    reply = stallwise.profile_application(command=program, ranks=[rank])
    assert deep_ranks(reply) == [rank]
    listed = stallwise.list_kernels(profile=reply.profile_id)
    assert [(row.rank, row.compute_us) for row in listed.ranks] == [(1, 1200), (2, 800), (0, 400)]
    assert not any("inferred" in warning for warning in listed.warnings)


def test_amd_ranks_that_the_command_starts(tmp_path):
    env = rocm_machine.Machine().install(tmp_path / "bin")
    program = stand_in("ranks.py", 2, *hip_program.command({"sleep": 0.5}, hip_program.launch("hot", 60)))
    reply = stallwise.roofline(command=program, env=env, ranks=[1])
    profile = stallwise.open_profile(reply.profile_id)
    assert ranks_of(profile.launches) == [0, 1]
    assert [profile.launches.at[each.launch, "rank"] for each in profile.measurements if each.launch is not None] == [1]
    assert not any("inferred" in warning for warning in reply.warnings)


def test_a_rank_that_comes_late_the_second_time_is_still_collected(machine, tmp_path):
    late = {"once": str(tmp_path / "ran"), "first": [], "later": [{"sleep": 2}]}
    steps = by_rank("RANK", [late, launch(times=4)], [{"sleep": 1}, launch(times=12)])
    reply = stallwise.profile_application(command=stand_in("ranks.py", 2, *command({"sleep": 0.5}, *steps)))
    assert deep_ranks(reply) == [0]


def test_programs_in_a_row_are_no_ranks_and_the_right_one_goes_deep(machine):
    script = f"{shlex.join(command(launch(us=1, times=6)))} && {shlex.join(command(launch(us=500, times=3)))}"
    reply = stallwise.profile_application(command=["sh", "-c", script])
    profile = stallwise.open_profile(reply.profile_id)
    assert not ranks_of(profile.launches)
    assert [each.duration_us for each in profile.measurements] == [500]


def test_real_programs_in_a_row_are_no_ranks(captures):
    assert stallwise.list_kernels(profile=captures / "nvidia-h200/apps/two_processes.ncu-rep").rank_count is None


def test_communication_is_apart_from_compute(captures):
    reply = stallwise.list_kernels(profile=captures / "amd-rocprof/trace-json-mi350x-training")
    assert round(reply.communication_pct) == 94


@pytest.mark.parametrize(("name", "inferred"), [("job.node{}.rank_{}", False), ("report_{1}", True)])
def test_a_folder_of_reports_by_rank(zoo, tmp_path, name, inferred):
    for rank, build in enumerate(("after", "before")):
        shutil.copy(zoo / f"transpose_scatter/{build}.ncu-rep", tmp_path / f"{name.format(9 - rank, rank)}.ncu-rep")
    reply = stallwise.list_kernels(profile=tmp_path)
    assert (reply.rank_count, reply.slowest_rank) == (2, 1)
    assert any("inferred" in warning for warning in reply.warnings) == inferred
    alone = stallwise.profile_application(profile=zoo / "transpose_scatter/before.ncu-rep")
    assert stallwise.profile_application(profile=tmp_path, ranks=[1]).metrics == alone.metrics


def test_numbered_runs_are_no_ranks(zoo, tmp_path):
    for number in (1, 2):
        shutil.copy(zoo / "transpose_scatter/before.ncu-rep", tmp_path / f"try{number}.ncu-rep")
    with pytest.raises(InputError, match="holds 2 captures"):
        stallwise.list_kernels(profile=tmp_path)


@pytest.mark.parametrize(("processes", "ranks"), [([9, 7, 9, 7], [0, 1]), ([7, 7, 9, 9], [])])
def test_ranks_are_inferred_only_from_processes_side_by_side(processes, ranks):
    profile = infer_ranks(Profile(Device(vendor="nvidia"), launch_table(kernel=["k"] * 4, process=processes)))
    assert ranks_of(profile.launches) == ranks
    assert bool(profile.notes) == bool(ranks)


def test_the_slowest_rank_is_not_the_one_that_waits():
    table = launch_table(kernel=["gemm", "ncclDevKernel"] * 2, duration_us=[10, 95, 90, 5], rank=[0, 0, 1, 1])
    rows = rank_rows(Profile(Device(vendor="nvidia"), table), ["gemm", "ncclDevKernel"])
    assert [row.rank for row in rows] == [1, 0]


@pytest.mark.parametrize("count", [["-n", "2"], ["--ppn", "4", "--np=2"]])
def test_crays_mpiexec_which_tells_no_size(tmp_path, monkeypatch, count):
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path / "bin"))
    machine = install_nvidia(tmp_path, monkeypatch, driver=True)
    script = f'shift {len(count)}\nPALS_RANKID=1 "$@" &\nPALS_RANKID=0 "$@"\nwait\n'
    (mpiexec := tmp_path / "bin/mpiexec").write_text(f"#!/bin/sh\n{script}")
    mpiexec.chmod(0o755)
    program = command(*by_rank("PALS_RANKID", [launch(us=100)], [launch(us=300)]))
    reply = stallwise.profile_application(command=program, launcher=["mpiexec", *count], ranks=[1])
    assert reply.metrics.latency_us == 300
    assert [run["env"]["PALS_RANKID"] for run in machine.runs()] == ["1"]

"""A capture whose survey is a timeline, on stand-ins for the injection library and ncu."""

import shlex

import pytest
from support.clients import ask, in_process
from support.launchers import install_nvidia, mpirun, stand_in
from support.servers import eventually
from support.stand_ins.cuda_program import command, launch

import stallwise
from stallwise.profiles.store import Manifest, Store
from stallwise.schemas.errors import CaptureError, InputError

FILL = "void fill<float>(float *)"
MPI_RANK = "OMPI_COMM_WORLD_RANK"
WINDOW_FLAGS = {"--launch-skip-before-match", "--nvtx", "--nvtx-include"}


@pytest.fixture
def machine_with(tmp_path, monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path / "bin"))
    return lambda **options: install_nvidia(tmp_path, monkeypatch, driver=True, **options)


def warned(reply, text):
    return any(text in warning for warning in reply.warnings)


def replayed(reply):
    """The number of each launch that was collected in depth, and how long its replay took."""
    return [(each.launch, each.duration_us) for each in stallwise.open_profile(reply.profile_id).measurements]


def on_rank(variable, rank, *steps):
    return {"when": [variable, str(rank)], "steps": steps}


def test_every_launch_is_listed_without_ncu(machine_with):
    machine = machine_with()
    reply = stallwise.list_kernels(command=command(launch(us=1, times=4100), launch("ncclDevKernel_AllReduce(Args)")))
    assert [kernel.launches for kernel in reply.kernels] == [4100, 1]
    assert not machine.runs()


def test_ncu_runs_once_and_is_aimed_from_the_timeline(machine_with):
    machine = machine_with()
    steps = [launch(FILL), *(launch(us=us) for us in (900, 300, 310, 320))]
    reply = stallwise.profile_application(command=command(*steps))
    assert replayed(reply) == [(3, 310)]
    assert reply.metrics.occupancy_pct
    (deep,) = machine.runs()
    assert "CUDA_INJECTION64_PATH" not in deep["env"]
    assert "ran twice" in reply.summary


def test_a_window_is_stored_and_ncu_counts_in_the_whole_run(machine_with):
    machine = machine_with()
    inside = [launch(us=us) for us in (10, 20, 30, 40)]
    steps = [launch(us=999, times=3), {"push": "step"}, *inside, {"pop": 1}, launch(us=999)]
    reply = stallwise.profile_application(command=command(*steps), range_name="step", launch_skip=2, launch_count=1)
    assert replayed(reply) == [(5, 30)]
    assert list(stallwise.open_profile(reply.profile_id).launches.index) == [5]
    assert not WINDOW_FLAGS & machine.runs()[0]["options"].keys()


def test_a_wrong_range_keeps_the_whole_run(machine_with):
    machine_with()
    with pytest.raises(InputError, match=r"Ranges seen: step.*kept as profile"):
        stallwise.list_kernels(command=command({"push": "step"}, launch(times=2), {"pop": 1}), range_name="setp")
    assert stallwise.list_kernels(profile=Store.from_environment().ids()[0]).launch_count == 2


def test_a_launch_that_was_overtaken_on_another_stream_is_the_one_replayed(machine_with):
    machine_with()
    steps = [launch(FILL, us=5_000_000), launch(us=70), {**launch(us=40), "stream": 8}]
    assert replayed(stallwise.profile_application(command=command(*steps), launch=2)) == [(2, 70)]


def test_the_second_of_two_programs_goes_deep(machine_with):
    machine_with()
    script = f"{shlex.join(command(launch(us=1, times=6)))} && {shlex.join(command(launch(us=500, times=3)))}"
    assert [us for _, us in replayed(stallwise.profile_application(command=["sh", "-c", script]))] == [500]


def test_a_rank_that_the_command_starts_goes_deep(machine_with):
    machine_with()
    steps = [on_rank("RANK", rank, launch(us=us, times=4)) for rank, us in enumerate((100, 300))]
    reply = stallwise.profile_application(command=stand_in("ranks.py", 2, *command({"sleep": 0.5}, *steps)), ranks=[1])
    assert [us for _, us in replayed(reply)] == [300]


@pytest.mark.parametrize("peer", [[launch(FILL, us=1)], []], ids=["its peer works", "it alone works"])
def test_only_the_chosen_task_runs_under_ncu(machine_with, peer):
    machine = machine_with()
    program = command(on_rank(MPI_RANK, 0, *peer), on_rank(MPI_RANK, 1, launch(us=300, times=4)))
    assert [us for _, us in replayed(stallwise.profile_application(command=program, launcher=mpirun(2)))] == [300]
    assert [run["env"][MPI_RANK] for run in machine.runs()] == ["1"]


@pytest.mark.parametrize(
    ("options", "said"),
    [({"failure": "==ERROR== ERR_NVGPUCTRPERM"}, "performance counters"), ({"hang": True}, "deadline")],
)
def test_the_timeline_answers_when_the_deep_run_does_not(machine_with, options, said):
    machine_with(**options)
    reply = stallwise.profile_application(command=command(launch(us=250, times=3)), timeout_s=3)
    assert (reply.metrics.latency_us, reply.metrics.occupancy_pct) == (250, None)
    assert warned(reply, said)
    assert "ran twice" in reply.summary


def test_without_ncu_there_is_a_timeline(machine_with, monkeypatch):
    machine_with()
    monkeypatch.setenv("STALLWISE_NCU", "/absent/ncu")
    assert [profiler.collects[0] for profiler in stallwise.detect_gpu().profilers] == ["timeline"]
    reply = stallwise.profile_application(command=command(launch(us=250)))
    assert reply.metrics.latency_us == 250
    assert warned(reply, "ncu was not found")
    with pytest.raises(CaptureError, match=r"ncu was not found.*kept as profile"):
        stallwise.pc_sampling(command=command(launch()))


def test_ncu_surveys_a_program_that_profiles_itself(machine_with):
    machine = machine_with()
    env = {"STAND_IN_CUPTI_REFUSES": "busy"}
    reply = stallwise.profile_application(command=command(launch(FILL), launch()), env=env, launch_skip=1)
    assert warned(reply, "gaps are unknown. The program profiles itself")
    assert reply.metrics.occupancy_pct
    assert "ran 3 times" in reply.summary
    assert [run["options"]["--launch-skip-before-match"] for run in machine.runs()] == ["1", "1"]


def test_the_deadline_keeps_the_timeline(machine_with):
    machine_with()
    reply = stallwise.list_kernels(command=command(launch(times=3), {"sleep": 60}), timeout_s=3)
    assert reply.launch_count == 3
    assert warned(reply, "deadline")


@pytest.mark.parametrize(("stopped_in", "said"), [("first", "while the program ran"), ("later", "after the first run")])
async def test_a_cancel_keeps_what_was_recorded(machine_with, tmp_path, stopped_in, said):
    machine_with()
    linger = [{"touch": str(tmp_path / "lingers")}, {"sleep": 60}]
    runs = {"first": [launch(times=3), *linger]} if stopped_in == "first" else {"first": [launch(times=3)]}
    program = command({"once": str(tmp_path / "ran"), "later": linger, **runs})
    async with in_process(reply_within_s=0.05) as client:
        job = (await ask(client, "profile_application", command=program))["job_id"]
        await eventually((tmp_path / "lingers").exists)
        cancelled = await ask(client, "wait_for_job", job_id=job, cancel=True)
    assert cancelled["status"] == "cancelled"
    assert stallwise.wait_for_job(job_id=job).profile_id == cancelled["profile_id"]
    kept = stallwise.list_kernels(profile=cancelled["profile_id"])
    assert kept.launch_count == 3
    assert warned(kept, said)


def test_a_draft_in_which_nothing_was_recorded_is_removed():
    store = Store.from_environment()
    with store.draft() as folder:
        store.checkpoint(folder, Manifest(survey=["timeline"]))
        (folder / "timeline").mkdir()
    assert not folder.exists()

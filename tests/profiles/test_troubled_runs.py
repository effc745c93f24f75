"""Runs that hang, fail late or only look as if they failed, on the NVIDIA stand-ins."""

from dataclasses import replace

import pytest
from support.clients import ask, in_process
from support.launchers import install_nvidia, mpirun, until
from support.stand_ins.cuda_program import command, launch

import stallwise
from stallwise.backends.nvidia.backend import NCU
from stallwise.backends.nvidia.capture import hangs
from stallwise.hosts.local import Host
from stallwise.profiles.recording import Recording
from stallwise.profiles.store import Manifest, Store
from stallwise.schemas.capture import CaptureRequest, Collected, Target
from stallwise.schemas.errors import CaptureError, StallwiseError

FOR_EVER = {"sleep": 3600}
DENIED = "==ERROR== ERR_NVGPUCTRPERM - The user does not have permission"
GRAPH_WARNING = "==WARNING== Kernel nodes of this graph are not supported."
either_survey = pytest.mark.parametrize("driver", [False, True], ids=["ncu surveys", "timeline"])


@pytest.fixture
def machine_with(tmp_path, monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path / "bin"))
    for name in ("WSL_DISTRO_NAME", "WSL_INTEROP"):
        monkeypatch.delenv(name, raising=False)
    return lambda **options: install_nvidia(tmp_path, monkeypatch, **options)


def profile(*steps, **arguments):
    return stallwise.profile_application(command=command(*steps), **arguments)


def told(*steps, **arguments):
    """The error or, where the timeline still answers, the warnings."""
    try:
        return " ".join(profile(*steps, **arguments).warnings)
    except CaptureError as error:
        return str(error)


@either_survey
def test_a_program_that_aborts_on_its_own_cupti_call(machine_with, driver):
    machine_with(driver=driver)
    line = "init.cc(7):CUPTI_CALL(cuptiActivityRegisterTimestampCallback)(a_callback_with_a_long_name) = 39"
    assert "clashes with ncu" in told({"say": line}, {"say": "#0 abort\n#1 main"}, {"signal": 6})


@either_survey
def test_a_launch_that_never_ends_under_spawned_ranks(machine_with, driver):
    machine_with(driver=driver, hang=True)
    said = told({"fork": [launch()]}, timeout_s=4)
    assert "one rank" in said
    assert "timeout_s" not in said


def test_a_hang_after_ncus_warning_ends_before_the_deadline(machine_with):
    machine_with(driver=True, slow_s=3600)
    said = told(launch(), timeout_s=30)
    assert "made no progress" in said
    assert "one rank" in said
    assert "deadline" not in said


def test_a_collective_that_ncu_holds_is_ended_at_once(machine_with, tmp_path):
    machine_with()
    said = told({"say": '==PROF== Profiling "ncclDevKernel_Sum" - 1: 0%'}, FOR_EVER, timeout_s=60)
    assert "one rank" in said
    assert "deadline" not in said


def test_a_slow_replay_is_left_alone(machine_with):
    machine_with(driver=True, slow_s=hangs.CERTAIN_S + 1)
    reply = profile(launch(), timeout_s=30)
    assert reply.metrics.occupancy_pct
    assert not [warning for warning in reply.warnings if "ncu" in warning]


def test_a_program_that_runs_on_after_ncu_gave_up_is_ended(machine_with):
    machine_with(refusal=DENIED)
    said = told(launch(), FOR_EVER, timeout_s=60)
    assert "may not read" in said
    assert "deadline" not in said


@pytest.mark.parametrize(("noise", "refusal"), [("", "busy"), ("CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED", "")])
def test_a_refused_timeline_does_not_wait_for_the_deadline(machine_with, tmp_path, noise, refusal):
    machine_with(driver=True)
    steps = [{"say": noise}, launch(times=3), {"sleep": 30}, {"touch": str(tmp_path / "waited")}]
    reply = profile(*steps, env={"STAND_IN_CUPTI_REFUSES": refusal}, launch_count=2)
    assert reply.metrics.occupancy_pct
    assert not (tmp_path / "waited").exists()


def test_an_endless_program_goes_deep_on_an_early_launch_and_is_ended_there(machine_with):
    machine = machine_with(driver=True)
    # They are so long that a pause of this machine's between two of them cannot pass for warm-up.
    launches = [launch(us=200 * us) for us in (900, 1001, 1100, 998, 1002, 999, 1000)]
    steps = [launch(us=5, blocks=1), *launches, FOR_EVER]
    reply = profile(*steps, timeout_s=6)
    assert (reply.launch, bool(reply.metrics.occupancy_pct)) == (2, True)
    assert [run["options"]["--kill"] for run in machine.runs()] == ["yes"]


@pytest.mark.parametrize(
    ("timeout_s", "due_s", "allowed_s"), [(600, None, 600), (600, 5, 160), (600, 400, 600), (30, 1, 30)]
)
def test_ncu_does_not_get_a_second_deadline_that_it_cannot_need(timeout_s, due_s, allowed_s):
    assert hangs.deadline_s(timeout_s, Target.model_construct(due_s=due_s)) == allowed_s


def test_no_further_rank_is_tried_after_one_that_hung(machine_with):
    machine = machine_with(driver=True, hang=True, good_runs=1)
    reply = profile(launch(), launcher=mpirun(3), ranks=[0, 1, 2], timeout_s=10)
    assert reply.metrics.occupancy_pct
    assert len(machine.runs()) == 2
    assert any("Rank 2 was not collected" in warning for warning in reply.warnings)


def test_a_failed_retry_keeps_the_launch_before_it(machine_with, tmp_path):
    machine = machine_with(driver=True, failure="==ERROR== UnknownError", good_runs=1)
    first, later = [launch(us=5, blocks=1), launch()], [launch(), launch(us=5, blocks=1)]
    reply = profile({"once": str(tmp_path / "ran"), "first": first, "later": later})
    assert len(machine.runs()) == 2
    assert stallwise.open_profile(reply.profile_id).measurements


@either_survey
def test_a_damaged_deep_report_leaves_the_survey(machine_with, driver):
    machine_with(driver=driver, damages_report=True, trouble_in="deep")
    if driver:
        assert "there are only times" in " ".join(profile(launch(times=3)).warnings)
    else:
        with pytest.raises(StallwiseError, match="kept as profile"):
            profile(launch(times=3))
    assert stallwise.list_kernels(profile=Store.from_environment().ids()[0]).launch_count == 3


async def test_a_cancel_during_a_later_rank_keeps_the_first(machine_with):
    machine = machine_with(driver=True, hang=True, good_runs=1)
    arguments = {"command": command(launch()), "launcher": mpirun(2), "ranks": [0, 1]}
    async with in_process(reply_within_s=0.05) as client:
        job = (await ask(client, "profile_application", **arguments))["job_id"]
        await until(lambda: len(machine.runs()) == 2)
        kept = (await ask(client, "wait_for_job", job_id=job, cancel=True))["profile_id"]
    assert stallwise.profile_application(profile=kept).metrics.occupancy_pct


@pytest.mark.parametrize("also_good", [False, True])
def test_a_part_that_cannot_be_read_leaves_the_rest(machine_with, also_good):
    machine_with(driver=True)

    def collect(request, target, host, folder):
        (folder / "junk").write_text("no capture")
        good = NCU.profile_launch(request, target, host, folder).parts if also_good else []
        return Collected(parts=["junk", *good])

    request, store = CaptureRequest(command=command(launch()), depth="full"), Store.from_environment()
    kept, _ = Recording(request, replace(NCU, profile_launch=collect), Host(), Manifest()).record(store)
    reply = stallwise.profile_application(profile=kept)
    assert (reply.metrics.latency_us, bool(reply.metrics.occupancy_pct)) == (100, also_good)
    assert any("junk" in warning for warning in reply.warnings)


def test_a_damaged_report_of_one_rank_leaves_the_others(machine_with):
    machine_with(driver=True, damages_report=True, good_runs=1)
    reply = profile(launch(), launcher=mpirun(2), ranks=[0, 1])
    assert reply.metrics.occupancy_pct
    assert any("Rank 1" in warning for warning in reply.warnings)


@either_survey
def test_a_program_may_print_what_looks_like_ncus_errors(machine_with, driver):
    machine_with(driver=driver)
    lines = [
        "==ERROR== 3 of 9 records were bad",
        "==WARNING== low on coffee",
        "==PROF== done",
        "==71==ERROR: LeakSanitizer: detected memory leaks",
        "========= ERROR SUMMARY: 0 errors",
        "known codes: ERR_NVGPUCTRPERM, LaunchFailed",
    ]
    reply = profile({"say": "\n".join(lines)}, launch(times=3), launch_count=2)
    assert reply.metrics.occupancy_pct
    assert "was ended early" in reply.summary
    assert not [warning for warning in reply.warnings if "==" in warning]


def test_such_a_program_is_tried_again_and_blamed_like_any_other(machine_with, tmp_path):
    machine_with()
    noise = {"say": "==ERROR== a bad record"}
    runs = {"once": str(tmp_path / "ran"), "first": [launch(times=9)], "later": [launch()]}
    assert profile(noise, runs).metrics.occupancy_pct
    assert told(noise, launch(), {"exit": 3}).startswith("The program failed with exit code 3")


@pytest.mark.parametrize("kind", ["survey", "deep"])
def test_a_warning_of_missing_data_reaches_the_user(machine_with, kind):
    machine_with(warning=GRAPH_WARNING, trouble_in=kind)
    assert told(launch()).count("of this graph are not supported") == 1


def test_ncus_everyday_warnings_stay_in_the_log(machine_with):
    lines = [
        "Note: Running with unmodified GPU clocks. Profiling results may be inconsistent.",
        "Unable to access the following 2 metrics: ctc__rx_bytes.sum, ctc__tx_bytes.sum.",
        "PM sampling is not supported on this device.",
    ]
    machine_with(driver=True, warning="\n".join(f"==WARNING== {line}" for line in lines))
    assert "ncu" not in told(launch())


@pytest.mark.parametrize("warning", ["", GRAPH_WARNING])
def test_a_kernel_that_only_the_timeline_sees(machine_with, warning):
    machine_with(driver=True, warning=warning)
    said = told({**launch(), "hidden_from_ncu": True}, launch("small()", us=1))
    assert all(part in said for part in ("The timeline saw this kernel, but ncu did not", "CUDA graph"))
    assert ("of this graph" in said) == bool(warning)


@pytest.mark.parametrize(("wsl", "leads"), [(True, "In Windows"), (False, "An administrator must set NVreg")])
def test_the_remedy_for_denied_counters_suits_the_system(machine_with, wsl, leads):
    machine_with(refusal=DENIED, wsl=wsl)
    assert f"will not help. {leads}" in told(launch())


def test_an_ncu_of_another_generation_is_named(machine_with):
    machine_with(refusal="==ERROR== Profiling is not supported on device 0. Refer --list-chips option.")
    said = told(launch())
    assert all(part in said for part in ("STALLWISE_NCU", "2025.3.1.0", "sm_90"))


@either_survey
@pytest.mark.parametrize("push", [{"push": "step[1]", "domain": "my/lib"}, {"push": "my/lib@step[1]"}])
def test_a_range_in_a_domain(machine_with, driver, push):
    machine_with(driver=driver)
    reply = profile(launch(us=999), push, launch(us=50), {"pop": 1}, range_name="my/lib@step[1]")
    assert (reply.metrics.latency_us, bool(reply.metrics.occupancy_pct)) == (50, True)

"""Capturing on the stand-in ncu, through an MCP client."""

import json
import os
import shlex
import sys

import pytest
from support.clients import ask_and_wait, in_process, over_stdio, refusal
from support.stand_ins.cuda_machine import Machine
from support.stand_ins.cuda_program import TRANSPOSE, command, launch

FILL, GEMM = "void fill<float>(float *)", "void gemm<128>(float *)"


@pytest.fixture
def machine_with(tmp_path, monkeypatch):
    def install(**options):
        machine = Machine(**options)
        for name in ("STALLWISE_NCU", "CUDA_VISIBLE_DEVICES"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("PATH", machine.install(tmp_path / "bin")["PATH"])
        return machine

    return install


async def profile(*steps, tool="profile_application", **arguments):
    async with in_process() as client:
        return await ask_and_wait(client, tool, **{"command": command(*steps), **arguments})


async def refused(*steps, **arguments):
    async with in_process() as client:
        return await refusal(client, "profile_application", **{"command": command(*steps), **arguments})


def warned(reply, text):
    return any(text in warning for warning in reply["warnings"])


async def test_the_main_job_from_call_to_source_line(machine_with, tmp_path, monkeypatch):
    machine = machine_with()
    monkeypatch.setenv("STALLWISE_HOME", str(tmp_path / "100%p home"))
    steps = [launch(FILL, us=400), launch(us=900), launch(us=300), launch(us=310), launch(us=320), {"say": "{not json"}]
    async with over_stdio() as client:
        reply = await ask_and_wait(client, "profile_application", command=shlex.join(command(*steps)))
        again = await ask_and_wait(client, "pc_sampling", profile=reply["profile_id"])
    assert (reply["kernel"], reply["launch"], reply["metrics"]["latency_us"]) == ("transpose", 3, 310)
    assert reply["hotspots"][0]["source_text"] == "out[x * n + y] = in[y * n + x];"
    assert "ran twice and was ended early" in reply["summary"]
    assert again["total_samples"] > 0
    survey, deep = (run["options"] for run in machine.runs())
    cheap = {"--metrics": "gpu__time_duration.sum", "--cache-control": "none", "--import-sass": "no"}
    assert survey.items() >= {**cheap, "--target-processes": "all"}.items()
    one_launch = {"--kernel-name": "_Z9transposePKfPfi", "--launch-skip": "2", "--launch-count": "1"}
    assert deep.items() >= {**one_launch, "--import-source": "yes"}.items()
    assert "SourceCounters" in deep["--section"]
    assert "--set" not in deep
    assert warned(reply, "host time, copies and gaps are unknown. The CUDA driver's library")


async def test_detect_gpu(machine_with):
    machine_with(gpus=2)
    async with in_process() as client:
        reply = await ask_and_wait(client, "detect_gpu")
    assert [(gpu["index"], gpu["arch"]) for gpu in reply["gpus"]] == [(0, "sm_90"), (1, "sm_90")]
    assert (reply["profilers"][0]["name"], reply["profilers"][0]["version"]) == ("ncu", "2025.3.1.0")


async def test_listing_kernels_runs_once_and_follows_children(machine_with):
    machine = machine_with()
    reply = await profile(launch(FILL), {"fork": [launch(GEMM, times=3)]}, tool="list_kernels")
    assert [(kernel["name"], kernel["launches"]) for kernel in reply["kernels"]] == [("gemm", 3), ("fill", 1)]
    assert "ran once and was not ended early" in reply["summary"]
    assert len(machine.runs()) == 1


async def test_the_program_runs_in_the_users_environment_without_a_shell(machine_with, tmp_path, monkeypatch):
    machine_with(gpus=2)
    our_programs = os.path.dirname(sys.executable)
    monkeypatch.setenv("PATH", f"{our_programs}:{os.environ['PATH']}")
    monkeypatch.setenv("VIRTUAL_ENV", sys.prefix)
    words = ["$HOME", "a b; c", "--set"]
    program = [*command({"dump_env": "seen.json"}, launch()), *words]
    await profile(tool="list_kernels", command=program, cwd=tmp_path, env={"MINE": "é 1"}, gpu=1)
    seen = json.loads((tmp_path / "seen.json").read_text())
    assert (seen["cwd"], seen["argv"]) == (str(tmp_path), words)
    assert (seen["env"]["MINE"], seen["env"]["CUDA_VISIBLE_DEVICES"]) == ("é 1", "1")
    if sys.prefix != sys.base_prefix:
        assert "VIRTUAL_ENV" not in seen["env"]
        assert our_programs not in seen["env"]["PATH"].split(":")


async def test_the_survey_says_where_it_stopped(machine_with, tmp_path):
    machine_with()
    steps = [launch(FILL, times=2), launch(times=50), {"touch": str(tmp_path / "ended")}]
    reply = await profile(*steps, launch_skip=2, launch_count=5)
    assert [(kernel["name"], kernel["launches"]) for kernel in reply["kernels"]] == [("transpose", 5)]
    assert warned(reply, "only launches 2 to 6")
    assert not (tmp_path / "ended").exists()


async def test_a_range_bounds_both_passes(machine_with):
    machine_with()
    name = "step [1]/a"
    reply = await profile(launch(us=999, blocks=1), {"push": name}, launch(us=50), {"pop": 1}, range_name=name)
    assert (reply["metrics"]["latency_us"], reply["metrics"]["grid"]) == (50, "4096,1,1")
    assert reply["hotspots"]


async def test_kernels_that_share_a_short_name_stay_apart(machine_with):
    machine_with()
    other = "void gemm<64>(float *)"
    reply = await profile(launch(other, us=10, blocks=1), launch(GEMM, us=90, blocks=2), launch(other, us=10, blocks=1))
    assert len({kernel["name"] for kernel in reply["kernels"]}) == 2
    assert reply["metrics"]["grid"] == "2,1,1"
    assert reply["metrics"]["occupancy_pct"]


async def test_a_collective_is_never_replayed(machine_with):
    machine = machine_with()
    reply = await profile(launch("ncclDevKernel_AllReduce(Args)", us=5000), launch())
    assert reply["kernel"] == "transpose"
    assert "nccl" not in machine.runs()[-1]["options"]["--kernel-name"]


async def test_a_tuners_winner_is_found_after_any_number_of_trials(machine_with, tmp_path):
    machine_with()

    def tuning(trials):
        return [
            *(launch(us=us, threads=threads, times=trials) for us, threads in ((90, 128), (60, 256), (200, 1024))),
            launch(us=61, threads=256, times=6),
        ]

    reply = await profile({"once": str(tmp_path / "ran"), "first": tuning(12), "later": tuning(7)})
    assert (reply["metrics"]["block"], reply["metrics"]["latency_us"]) == ("256,1,1", 61)
    assert reply["hotspots"]
    assert warned(reply, "TRITON_PRINT_AUTOTUNING")


async def test_the_nearest_launch_is_taken_when_the_second_run_is_shorter(machine_with, tmp_path):
    machine_with()
    reply = await profile({"once": str(tmp_path / "ran"), "first": [launch(times=9)], "later": [launch()]})
    assert warned(reply, "the nearest was taken")
    assert "ran 3 times" in reply["summary"]
    assert reply["hotspots"]


async def test_a_kernel_that_is_gone_the_second_time_is_an_error_that_keeps_the_survey(machine_with, tmp_path):
    machine_with()
    message = await refused({"once": str(tmp_path / "ran"), "first": [launch(GEMM)], "later": [launch(TRANSPOSE)]})
    assert "was not launched when the program ran again" in message
    assert "first run and the log are kept" in message


@pytest.mark.parametrize("refuses", [False, True])
async def test_raw_metrics_are_collected_and_unknown_ones_named(machine_with, refuses):
    machine_with(refuses_unknown_metrics=refuses)
    reply = await profile(launch(), raw_metrics=["launch__registers_per_thread", "sm__nothing.sum"])
    assert reply["raw_metrics"] == {"launch__registers_per_thread": 30, "sm__nothing.sum": None}
    assert warned(reply, "sm__nothing.sum")


async def test_replay_options_reach_an_older_ncu_without_the_flags_it_lacks(machine_with):
    machine = machine_with(lacks=["--import-sass", "--config-file", "--import-source", "--apply-rules"])
    reply = await profile(launch(), cache_control="none", replay_mode="application")
    assert machine.runs()[1]["options"].items() >= {"--cache-control": "none", "--replay-mode": "application"}.items()
    assert warned(reply, "Application replay")


@pytest.mark.parametrize(
    ("steps", "arguments", "said"),
    [
        ([{"say": "No module named apex"}, {"say": "oops"}, {"exit": 3}], {}, "exit code 3; the profiler did not"),
        ([launch(), {"exit": 4}], {}, "exit code 4"),
        ([], {}, "never used the GPU"),
        ([launch(GEMM)], {"range_name": "absent"}, "Kernels seen: void gemm"),
        ([launch(GEMM)], {"kernel_filter": "absent"}, "Kernels seen: gemm"),
        ([], {"command": "./absent"}, "not found"),
        ([], {"command": "--set full"}, "starts with an option"),
        ([], {"raw_metrics": ["a,b"]}, "not a metric name"),
        ([], {"target_cu": 1}, "only to AMD"),
        ([], {"gpu": 5}, "no GPU 5"),
        ([{"sleep": 60}], {"timeout_s": 0.5}, "deadline of 0.5 s"),
    ],
)
async def test_a_run_that_fails_says_why(machine_with, steps, arguments, said):
    machine_with()
    assert said in await refused(*steps, **arguments)


async def test_a_refused_permission_is_not_tried_again_even_with_exit_code_0(machine_with):
    machine = machine_with(failure="==ERROR== ERR_NVGPUCTRPERM", failure_code=0)
    assert "NVreg_RestrictProfilingToAdminUsers=0" in await refused(launch())
    assert len(machine.runs()) == 1


async def test_a_version_mismatch_shows_both_versions_and_the_binary(machine_with, tmp_path):
    machine_with(failure="==ERROR== Cuda driver is not compatible with Nsight Compute.")
    message = await refused(launch())
    assert all(part in message for part in ("2025.3.1.0", "580.95.05", str(tmp_path / "bin/ncu")))


async def test_the_full_set_is_there_on_request(machine_with):
    machine = machine_with()
    assert (await profile(launch(), full_set=True))["hotspots"]
    assert machine.runs()[1]["options"]["--set"] == "full"


async def test_an_ncu_that_lacks_a_section_collects_its_full_set(machine_with):
    machine = machine_with(lacks=["SpeedOfLight_HierarchicalTensorRooflineChart"])
    assert (await profile(launch()))["hotspots"]
    assert [run["options"].get("--set") for run in machine.runs()[1:]] == [None, "full"]

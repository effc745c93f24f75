"""Every tool's whole reply on the project's own captures. After a deliberate change: `make snapshots`."""

import json
import os
import re
import tarfile
from pathlib import Path

import pytest
from support import att_traces
from support.rocprof_files import Launch, Sample, write_agents, write_samples, write_trace
from support.stand_ins import cuda_machine, cuda_program, hip_program, rocm_machine

import stallwise

TESTS = Path(__file__).parents[1]
GOLDEN = TESTS / "snapshots/replies"
STORED = "p-d16c220894d4"
SCATTER, SCALE = "zoo/transpose_scatter/before.ncu-rep", "zoo/scale/after.ncu-rep"
VIEWS = ("summary", "pipes", "lifetime", "occupancy", "lines", "hotspots", "stats", "barriers")
ZOO = "axpy four_ways half_grid half_matmul invert logistic moments normalize relax scale smooth total transpose_tile"
PAIRS = "attention cell_chemistry column_means histogram lorenz_ensemble paged_pooling standardize"
CUDA = cuda_program.command(cuda_program.launch("fill", 5), cuda_program.launch(us=250, times=5))
HIP = hip_program.command(*(hip_program.launch("scale(float*, int)", us) for us in (9000, 5100, 5000, 4900)))
TILE = {"flops_expr": "2*M*M*K", "bytes_expr": "4*M*K", "variables": {"M": 128, "K": 4096}, "grid_blocks": 64}


def about(profile, *tools):
    return [(tool, {"profile": profile}) for tool in tools]


def whole_answer(profile):
    tools = ("profile_application", "list_kernels", "analyze_instruction_hotspots", "diagnose", "roofline")
    return [*about(profile, *tools), ("write_report", {"profile": profile, "output_dir": "report"})]


CALLS = {
    "report": [*whole_answer(SCATTER), *about(SCATTER, "pc_sampling", "att_summary")],
    "report_near_its_roof": whole_answer(SCALE),
    "listing": [("analyze_instruction_hotspots", {"profile": SCATTER, "listing": True, "top_n": 6, "offset": 8})],
    "zoo": [("diagnose", {"profile": f"zoo/{case}/before.ncu-rep"}) for case in ZOO.split()],
    "pairs": [("diagnose", {"profile": f"pairs/{case}/before.ncu-rep"}) for case in PAIRS.split()],
    "launch_file": [
        *whole_answer("pairs/heat_step/launch.json"),
        *about("pairs/heat_step/launch.json", "pc_sampling"),
        *about("pairs/cell_chemistry/launch.json", "diagnose", "analyze_instruction_hotspots"),
        ("compare_profiles", {"before": "pairs/sobel/launch.json", "after": "pairs/sobel/before.ncu-rep"}),
    ],
    "comparisons": [
        ("compare_profiles", {"before": f"zoo/{case}/before.ncu-rep", "after": f"zoo/{case}/after.ncu-rep"})
        for case in ("transpose_scatter", "scale", "half_grid")
    ],
    "exports": [
        *about("exports/raw.csv", "profile_application", "roofline"),
        *about("exports/details.txt", "diagnose"),
        *about("exports/summary.csv", "list_kernels"),
        *about("exports/source-cuda-sass.csv", "pc_sampling"),
    ],
    "store_format_1": whole_answer(STORED),
    "expressions": [
        ("roofline", {**TILE, "gpu_model": "h100", "dtype": "bf16", "time_ms": 0.5}),
        ("roofline", {**TILE, "gpu_model": "mi300x", "dtype": "fp32", "time_ms": 0.06}),
        ("roofline", {"profile": SCATTER, "bytes_expr": "8*8192*8192"}),
    ],
    "thread_trace": [*(("att_summary", {"profile": "att", "view": view}) for view in VIEWS), *whole_answer("att")],
    "amd_samples": about("samples", "pc_sampling", "list_kernels", "profile_application"),
    "cuda_machine": [("detect_gpu", {}), ("list_kernels", {"command": CUDA}), ("diagnose", {"command": CUDA})],
    "rocm_machine": [("detect_gpu", {}), ("profile_application", {"command": HIP}), ("roofline", {"command": HIP})],
    "programs": [
        *about("programs/running_loss/before.json", "analyze_timeline", "profile_application"),
        *about("programs/fp32_layers/before.json", "diagnose"),
        (
            "compare_profiles",
            {"before": "programs/gelu_by_hand/before.json", "after": "programs/gelu_by_hand/after.json"},
        ),
    ],
    "guide": [("read_guide", {"topic": "bank_conflict"})],
    "refusals": [
        ("wait_for_job", {"job_id": "j-000000000000"}),
        ("list_kernels", {"profile": "zoo/bench.cuh"}),
        ("diagnose", {"profile": SCATTER, "kernel_filter": "nothing"}),
        ("try_fixes", {"command": ["false"]}),
        (
            "benchmark",
            {"baseline": "programs/running_loss/before.py:step", "candidates": ["programs/running_loss/after.py:step"]},
        ),
    ],
}
MACHINES = {"cuda_machine": cuda_machine.Machine, "rocm_machine": rocm_machine.Machine}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("golden")
    for name in ("zoo", "pairs", "ncu-exports", "store-v1", "programs"):
        with tarfile.open(TESTS / f"data/{name}.tar.xz") as archive:
            archive.extractall(folder, filter="data")
    att_traces.write_trace(folder / "att")
    write_agents(folder / "samples/1_agent_info.csv")
    write_trace(folder / "samples/1_kernel_trace.csv", [Launch(1, ns=90_000), Launch(2, "fill", ns=4000)])
    waits, adds = Sample(1, comment="gemm.hip:7"), Sample(1, "v_add_f32 v0, v1, v2", None, "gemm.hip:8")
    write_samples(folder / "samples/1_pc_sampling_stochastic.csv", [waits] * 60 + [adds] * 20 + [Sample(2)])
    return folder


def record(tool, arguments):
    try:
        reply = getattr(stallwise, tool)(**arguments).model_dump(mode="json")
    except stallwise.StallwiseError as error:
        return {"call": tool, "error": str(error)}
    files = [Path(path) for path in reply.get("files", []) if not path.endswith(".png")]
    return {"call": tool, "reply": reply, **{path.name: path.read_text().splitlines() for path in files}}


@pytest.mark.parametrize("name", CALLS)
def test_the_replies_are_as_recorded(name, folder, monkeypatch):
    monkeypatch.chdir(folder)
    monkeypatch.setenv("STALLWISE_HOME", str(folder))
    for variable, value in (MACHINES[name]().install(folder / name) if name in MACHINES else {}).items():
        monkeypatch.setenv(variable, value)
    text = json.dumps([record(tool, arguments) for tool, arguments in CALLS[name]], indent=1) + "\n"
    text = re.sub(r"p-[0-9a-f]{12}", "p-ID", text).replace(str(folder), "FOLDER")
    text = re.sub(r"(?<![\w/])/[\w./-]+/(?=\w+/(before|after)\.(cu|py))", "RECORDED/", text)
    text = re.sub(r'"command": \[[^\]]*?\n.*?\n *\]', '"command": "COMMAND"', text, flags=re.S)
    if os.environ.get("STALLWISE_UPDATE_SNAPSHOTS"):
        (GOLDEN / f"{name}.json").write_text(text)
    assert text == (GOLDEN / f"{name}.json").read_text(), "If this is meant, run `make snapshots`."


def test_every_tool_has_a_golden_reply():
    tools = {path.stem for path in (TESTS / "snapshots").glob("*.json")}
    assert {tool for calls in CALLS.values() for tool, _ in calls} == tools
    assert {path.stem for path in GOLDEN.iterdir()} == set(CALLS)

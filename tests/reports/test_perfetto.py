"""The trace, as JSON and as Perfetto's own trace processor reads it."""

import json
import os
import subprocess
from collections import defaultdict
from pathlib import Path

import pytest
from support.timelines import Program

import stallwise
from stallwise.analysis.launches.selection import select
from stallwise.analysis.overview import overview_of
from stallwise.reports import perfetto

ODD = 'k"},\\ \x1b[2J\u202e'


def trace_of(profile):
    subject = select(profile)
    overview = overview_of(subject, None, False)
    return perfetto.trace_of(profile.device, overview.scope, overview.findings, subject)


def tracks(trace):
    """The slices of each, by its name."""
    events, found = json.loads(trace.content)["traceEvents"], defaultdict(list)
    names = {
        each["tid"]: each["args"]["name"] for each in events if each["name"] == "thread_name" and each["ph"] == "M"
    }
    for each in events:
        if each["ph"] == "X":
            found[names[each["tid"]]].append(each)
    return found


def loading(steps=8, slow=lambda step: True):
    program = Program()
    for step in range(steps):
        with program.range("step"):
            with program.at("load", 3):
                program.host(20_000 if slow(step) else 10)
            with program.at("train", 7):
                program.kernels("forward backward update", 500)
                program.sync()
    return program


def tangled():
    """Work that overlaps on one stream, ranges that cross, and names that are no plain text."""
    program = loading()
    with program.range(ODD), program.at(ODD):
        program.graph("a b c", 50)
        program.kernel(ODD, 0)
    for op in program.ops[-4:-1]:
        op["end_ns"] += 70_001
    program.ranges.append({**program.ranges[0], "start_ns": 7, "end_ns": program.ranges[1]["end_ns"] - 7})
    return program


def test_a_finding_lies_on_the_stretches_that_it_is_about():
    found = tracks(trace := trace_of(loading().profile()))
    assert trace.notes == [] and len(found["Steps"]) == 8
    loads = [(each["ts"], each["dur"]) for each in found["Thread 1: code"] if each["name"] == "load (main.py:3)"]
    assert [(each["ts"], each["dur"]) for each in found["Finding 1: host_work"]] == loads
    assert [each["name"] for each in found["Stream 0"]] == ["forward", "backward", "update"] * 8
    assert {each["args"]["call_site"] for each in found["Stream 0"]} == {"train (main.py:7)"}


@pytest.mark.parametrize(
    ("case", "cause", "track", "word"),
    [
        ("pageable_batch", "transfer", "Stream", "copy to the GPU"),
        ("fp32_layers", "matrix_units_idle", "Stream", "gemm"),
        ("empty_cache", "allocation", "calls", "cuda"),
        ("running_loss", "host_sync", "calls", "cuda"),
    ],
)
def test_a_recorded_fault_is_marked_on_its_own_work(programs, case, cause, track, word):
    found = tracks(trace_of(stallwise.open_profile(programs / case / "before.json")))
    (marks,) = [slices for name, slices in found.items() if name.endswith(f": {cause}")]
    starts = {each["ts"] for name, slices in found.items() if track in name for each in slices if word in each["name"]}
    assert len(marks) >= len(found["Steps"]) and {each["ts"] for each in marks} <= starts


def test_a_cut_keeps_the_slow_step_and_says_what_is_missing(monkeypatch):
    monkeypatch.setattr(perfetto, "MAX_GPU_OPS", 30)
    monkeypatch.setattr(perfetto, "MAX_HOST_EVENTS", 60)
    profile = loading(200, slow=lambda step: step % 40 == 20).profile()
    found = tracks(trace := trace_of(profile))
    assert f"{len(found['Stream 0'])} of the 600 GPU operations" in trace.notes[0] and "host events" in trace.notes[0]
    assert 0 < len(found["Stream 0"]) <= 30 and sum(map(len, found.values())) < 150
    assert {each["dur"] for each in found["Finding 1: host_work"]} == {20_000}
    gaps = [(each["ts"], each["ts"] + each["dur"]) for each in found["Left out: GPU operations"]]
    starts = profile.timeline.gpu_ops["start_ns"] / 1e3
    shown = [start for start in starts if not any(first <= start < last for first, last in gaps)]
    assert shown == [each["ts"] for each in found["Stream 0"]]


def test_names_stay_text():
    names = [each["name"] for each in tracks(trace_of(tangled().profile()))["Thread 1: ranges"]]
    assert names[-1] == r'k"},\ \x1b[2J\u202e'


@pytest.fixture(scope="module")
def imported():
    """What Perfetto makes of a file."""
    if not (folder := os.environ.get("STALLWISE_TEST_PERFETTO")):
        pytest.skip("STALLWISE_TEST_PERFETTO does not name a folder that holds a build of Perfetto's web UI")
    (engine,) = Path(folder).rglob("engine_bundle.js")
    query = """select json_object(
        'errors', (select json_group_array(name) from stats where severity != 'info' and value > 0),
        'slices', (select count(*) from slice),
        'steps', (select count(*) from slice where category = 'step'),
        'kernel_us', (select sum(dur) / 1e3 from slice where extract_arg(arg_set_id, 'args.kind') = 'kernel'))"""

    def read(path):
        command = ["node", Path(__file__).with_name("trace_processor.js"), engine.parent, path, query]
        found = json.loads(subprocess.check_output(command, stderr=subprocess.DEVNULL).splitlines()[-1])
        written = sum(each["ph"] == "X" for each in json.loads(path.read_bytes())["traceEvents"])
        assert (found["errors"], found["slices"]) == ([], written)
        return found

    return read


def test_perfetto_drops_nothing_that_overlaps(imported, tmp_path):
    profile = tangled().profile()
    (path := tmp_path / "trace.json").write_bytes(trace_of(profile).content)
    assert imported(path)["kernel_us"] == pytest.approx(profile.launches["duration_us"].sum())


@pytest.mark.parametrize(
    "name",
    [
        "timelines-public/kineto-nccl-2-ranks",
        "amd-rocprof/pcs-stochastic-json-mi300x",  # its first step begins before its first record
    ],
)
def test_perfetto_gives_the_totals_of_the_replies(imported, captures, tmp_path, name):
    (path := tmp_path / "trace.json").write_bytes(trace_of(stallwise.open_profile(captures / name)).content)
    found, phases = imported(path), stallwise.analyze_timeline(profile=captures / name).phases
    assert found["kernel_us"] == pytest.approx(stallwise.list_kernels(profile=captures / name).total_us, rel=1e-3)
    assert found["steps"] == sum(each.steps or 0 for each in phases)


def test_a_cut_of_a_run_that_repeats_nothing_has_its_finding(monkeypatch):
    monkeypatch.setattr(perfetto, "MAX_GPU_OPS", 20)
    program = Program(launch_us=40)
    program.kernels(" ".join(f"k{number}" for number in range(60)), 3)
    found = tracks(trace_of(program.profile()))
    waits_end = [round(each["ts"] + each["dur"], 3) for each in found["Finding 1: launch_overhead"]]
    assert waits_end == [each["ts"] for each in found["Stream 0"][1:]] and len(waits_end) == 19

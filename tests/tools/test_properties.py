"""What must hold for any capture and every tool."""

import json
import shutil
from dataclasses import replace
from functools import cache

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from jsonschema import Draft202012Validator
from support import att_traces
from support.rocprof_files import (
    EPOCH,
    Launch,
    Sample,
    write_agents,
    write_counters,
    write_json,
    write_samples,
    write_trace,
)
from support.servers import EXAMPLE

from stallwise.profiles.cache import ProfileCache
from stallwise.profiles.store import Store
from stallwise.schemas.att import ViewName
from stallwise.schemas.errors import InputError
from stallwise.schemas.jobs import JobReply
from stallwise.schemas.reply import Next
from stallwise.schemas.units import shorten
from stallwise.server.json_schema import output_schema
from stallwise.server.runtime.jobs import Job
from stallwise.server.runtime.task import Task
from stallwise.tools.catalog import TOOLS
from stallwise.tools.common.budget import CUT_NOTICE, within_budget
from stallwise.tools.common.workspace import Workspace

REPLY_LIMIT = 8000
COUNTERS = [
    *("GRBM_GUI_ACTIVE", "SQ_WAVES", "SQ_WAVE_CYCLES", "SQ_BUSY_CYCLES", "SQ_INSTS_VALU", "SQ_INSTS_VALU_FMA_F32"),
    *("SQ_LDS_BANK_CONFLICT", "SQ_LDS_IDX_ACTIVE", "TCC_HIT_sum", "TCC_MISS_sum", "FETCH_SIZE", "WRITE_SIZE"),
]
ISA = ["global_load_dword v1, v0, s[0:1]", "s_waitcnt vmcnt(0)", "v_fma_f64 v[2:3], v[2:3], v[4:5], 1.0", "s_barrier"]
PLAIN = st.just("k")
REASONS = [None, "WAITCNT", "BARRIER_WAIT", "ARBITER_NOT_WIN"]
READ = ProfileCache()  # as in a worker, a capture is read once for all tools


def seeded(examples):
    """Shrinking would take minutes, because each example is a capture on disk."""
    options = {"deadline": None, "derandomize": True, "database": None, "phases": [Phase.generate]}
    return settings(max_examples=examples, suppress_health_check=list(HealthCheck), **options)


def repeated(*lengths):
    pieces = st.sampled_from(["k", "é漢", "🙂", 'a"', "ns::t<int, "])
    return st.builds(lambda piece, length: (piece * length)[:length], pieces, st.sampled_from(lengths))


@st.composite
def runs(draw, kernel=PLAIN, folder=PLAIN):
    """Launches, and samples of them."""
    stem, source = draw(kernel), draw(folder)
    counters = st.dictionaries(st.sampled_from(COUNTERS), st.sampled_from([0, 1, 4096, 10**15]), min_size=6)
    launch = st.builds(
        Launch,
        id=st.just(0),
        kernel=st.integers(0, 19).map(lambda number: f"{stem}{number}(int)"),
        ns=st.sampled_from([0, 1, 1000, 10**12]) | st.integers(1, 10**6),
        blocks=st.sampled_from([2, 4096]),
        counters=counters,
    )
    launches = [
        replace(each, id=place) for place, each in enumerate(draw(st.lists(launch, min_size=3, max_size=20)), 1)
    ]
    sample = st.builds(
        lambda dispatch, at, reason: Sample(dispatch, ISA[at % 4], reason, f"/{source}/k.hip:{at + 1}", offset=4 * at),
        st.integers(1, len(launches)),
        st.integers(0, 15),
        st.sampled_from(REASONS),
    )
    return launches, draw(st.lists(sample, min_size=10, max_size=60))


def write_run(folder, launches, samples):
    write_agents(folder / "1_agent_info.csv")
    write_trace(folder / "1_kernel_trace.csv", launches)
    write_counters(folder / "pass_1/2_counter_collection.csv", launches, epoch=2 * EPOCH)
    write_samples(folder / "1_pc_sampling_stochastic.csv", samples)
    return folder


def answer(tool, capture, workspace=None, **arguments):
    given = {"before": capture, "after": capture} if tool == "compare_profiles" else {"profile": capture}
    checked = TOOLS[tool].arguments(**{name: str(path) for name, path in given.items()}, **arguments)
    return TOOLS[tool].answer(checked, workspace or Workspace(Store.from_environment(), cache=READ))


@cache
def validator(reply_type):
    return Draft202012Validator(output_schema(reply_type))


def check(reply):
    """Also in the larger form that wait_for_job gives it."""
    job = Job(Task("analyze_instruction_hotspots", None, None), outcome=reply, scope=None, ended=None)
    assert len(job.as_reply().model_dump_json().encode()) < REPLY_LIMIT
    structured = reply.model_dump(mode="json")
    json.dumps(structured, allow_nan=False)
    validator(type(reply)).validate(structured)


def check_every_tool(capture, workspace=None, but="att_summary"):
    for name, tool in TOOLS.items():
        if {"profile", "before"} & tool.arguments.model_fields.keys() and name not in (but, "write_report"):
            try:
                check(answer(name, capture, workspace))
            except InputError as error:
                assert name == "analyze_timeline" and "no timeline" in str(error)


@seeded(15)
@given(runs())
def test_shares_add_up(tmp_path_factory, run):
    launches, samples = run
    folder = write_run(tmp_path_factory.mktemp("run"), launches, samples)
    listed, sampled = answer("list_kernels", folder, top_n=1000), answer("pc_sampling", folder, top_n=1000)
    assert sum(kernel.launches for kernel in listed.kernels) == len(launches)
    if listed.total_us:
        assert listed.total_us == pytest.approx(sum(launch.ns for launch in launches) / 1000, rel=1e-3)
        assert sum(kernel.share_pct or 0 for kernel in listed.kernels) == pytest.approx(100, abs=0.1)
    assert sampled.issued_samples + sum(reason.samples for reason in sampled.stall_reasons) == len(samples)
    for rows in filter(None, (sampled.kernels, sampled.instructions, sampled.hotspots, sampled.stall_reasons)):
        assert sum(row.share_pct for row in rows) == pytest.approx(100, abs=0.1)


@seeded(10)
@given(runs(), st.randoms(use_true_random=False))
def test_the_order_of_rows_does_not_matter(tmp_path_factory, run, random):
    ordered = write_run(tmp_path_factory.mktemp("run"), *run)
    shuffled = write_run(tmp_path_factory.mktemp("run"), *(random.sample(rows, len(rows)) for rows in run))
    for tool in ("list_kernels", "pc_sampling", "profile_application"):
        first, second = (answer(tool, folder, top_n=1000) for folder in (ordered, shuffled))
        assert [name for name, value in first if value != getattr(second, name)] in (
            ["profile_id"],
            ["profile_id", "next"],
        )


@seeded(12)
@given(runs(repeated(7000, 90, 1), repeated(4000, 400, 5)), st.booleans())
def test_every_reply_about_samples_is_small_and_valid(tmp_path_factory, run, as_json):
    folder = tmp_path_factory.mktemp("run")
    check_every_tool(write_json(folder / "results.json", *run) if as_json else write_run(folder, *run))


@seeded(6)
@given(repeated(7000, 90), repeated(4000, 400))
def test_every_reply_about_a_trace_is_small_and_valid(tmp_path_factory, kernel, source):
    listing = [(isa, f"/{source}/{place}") for isa, place in att_traces.SCALE]
    listing[0] = (f"; {kernel}", kernel)
    folder = tmp_path_factory.mktemp("trace")
    att_traces.write_trace(folder, listing)
    check_every_tool(folder, but="pc_sampling")
    for view in ViewName.__args__:
        check(answer("att_summary", folder, view=view))


class Wordy(Workspace):
    """Opens profiles as if they came from a long command, and with much to warn of."""

    text = ""

    def open_profile(self, name, cwd=None):
        opened = super().open_profile(name, cwd)
        opened.rerun = {"command": ["./app", self.text], "cwd": f"/{self.text}", "gpu": 1}
        opened.notes += [f"{number} {self.text}" for number in range(30)]
        return opened


@seeded(4)
@given(repeated(50_000, 700))
def test_long_commands_and_many_warnings_fit(tmp_path_factory, text):
    workspace = Wordy(Store.from_environment(), cache=READ)
    workspace.text = text
    survey = write_trace(tmp_path_factory.mktemp("survey") / "trace.csv", [Launch(1)])
    for capture in (EXAMPLE, survey):
        check_every_tool(capture, workspace)


def test_long_paths_fit(tmp_path, monkeypatch):
    folder = tmp_path.joinpath(*["é" * 120] * 15)
    folder.mkdir(parents=True)
    monkeypatch.setenv("STALLWISE_HOME", str(EXAMPLE / "home"))  # unwritable, so the path serves as the id
    report = shutil.copy(EXAMPLE, folder)
    check_every_tool(report)
    check(answer("write_report", report, output_dir=str(folder)))


def test_an_argument_too_long_to_repeat_is_named_and_not_cut():
    step = Next(why="Collect it", tool="diagnose", arguments={"command": "x" * 9000, "gpu": 1})
    reply = within_budget(JobReply(summary="Short.", next=[step]))
    assert (reply.next[0].arguments, reply.warnings) == ({"gpu": 1}, [CUT_NOTICE])
    assert "add `command` as before" in reply.next[0].why


def test_a_count_that_no_counter_holds_is_not_collected(tmp_path):
    counters = {"SQ_INSTS_VALU_FMA_F32": 1e308, "FETCH_SIZE": 1e308, "WRITE_SIZE": 1}
    reply = answer("roofline", write_counters(tmp_path / "counters.csv", [Launch(1, counters=counters)]))
    assert (reply.flops, reply.read_bytes, reply.written_bytes) == (None, None, 1024)


def test_a_long_text_loses_its_middle_and_stays_valid():
    assert shorten(f"/é{'漢' * 50}\udc80/k.cu", 20) == "/é漢...?/k.cu"

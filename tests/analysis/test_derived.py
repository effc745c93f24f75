"""The same rules on derived counts, for kernels that were also measured."""

import json
import shutil

import pytest
from support.binaries import Compiled

import stallwise
from stallwise.analysis.diagnosis import diagnose
from stallwise.analysis.launches.selection import select
from stallwise.profiles.merge import read_profile

FROM_DATA = {"cell_chemistry": "a branch on data", "paged_pooling": "a branch on data", "histogram": "an address from"}
KNOWN = "chi_squared column_means dot_product gravity heat_step mish power_series prefix_sum sobel standardize"
MENDED = "add_positions scanned_product jacobi_tile centre_rows mean_scale staged_matmul row_scores filter_bank"


def subject_of(path):
    return select(read_profile(path, own=False))


@pytest.fixture
def changed(pairs, tmp_path):
    def write(case, **changes):
        shutil.copy(pairs / case / "kernel.cubin", tmp_path)
        given = json.loads((pairs / case / "launch.json").read_text()) | changes
        (tmp_path / "launch.json").write_text(json.dumps(given))
        return tmp_path / "launch.json"

    return write


@pytest.mark.parametrize("case", [*KNOWN.split(), *MENDED.split()])
def test_counts_match_ncu_and_give_the_cause_and_the_line(pairs, case):
    derived, measured = (subject_of(pairs / case / name) for name in ("launch.json", "before.ncu-rep"))
    for column in ("executions", "global_sectors", "shared_passes"):
        ours, theirs = (each.code.instructions[column].sum() for each in (derived, measured))
        assert ours == pytest.approx(theirs, rel=0.2 if case == "row_scores" else 0.03), column
    truth, first = json.loads((pairs / case / "truth.json").read_text()), diagnose(derived).findings[0]
    assert (first.cause, first.basis) == (truth["cause"], "inferred")
    assert first.line_number in truth["lines"] + truth.get("also_lines", []) or not truth["lines"]
    gain, error = truth.get("launch_speedup") or truth.get("speedup") or 1, 3 if case in MENDED.split()[:2] else 1.5
    assert gain / error <= first.expected_speedup <= gain * error


@pytest.mark.parametrize("case", FROM_DATA)
def test_what_depends_on_data_is_not_assessed(pairs, case):
    diagnosis = diagnose(subject_of(pairs / case / "launch.json"))
    assert FROM_DATA[case] in diagnosis.not_assessed[0]
    assert (diagnosis.roof, diagnosis.bottleneck) == (None, None)
    if case != "histogram":
        assert (diagnosis.findings, diagnosis.max_speedup) == ([], None)


def test_without_a_duration_there_are_causes_but_no_gains_and_no_roof(changed):
    (first, *_) = diagnose(subject_of(changed("prefix_sum", duration_us=None))).findings
    assert (first.cause, first.expected_speedup, first.max_speedup) == ("bank_conflict", None, None)
    at_roof = diagnose(subject_of(changed("dot_product", duration_us=None)))
    assert (at_roof.findings, at_roof.bottleneck) == ([], None)
    assert "duration_us" in at_roof.not_assessed[0]


def test_a_gpu_that_is_not_known_gives_counts_but_no_loads(changed):
    subject = subject_of(changed("heat_step", gpu="Future 9000"))
    assert subject.counters.instructions and (subject.counters.occupancy_pct, subject.counters.pipes_pct) == (None, {})
    first = diagnose(subject).findings[0]
    assert (first.cause, first.expected_speedup) == ("uncoalesced_access", None)


@pytest.mark.parametrize(("duration_us", "read_bytes"), [(12, 2 * 4096 * 1024 * 4), (6.5, None)])
def test_data_that_fits_in_l2_is_never_at_the_memory_roof(changed, duration_us, read_bytes):
    path = changed("dot_product", grid=1024, duration_us=duration_us)
    subject = subject_of(path)
    assert subject.counters.read_bytes == (read_bytes and pytest.approx(read_bytes, rel=0.001))
    assert diagnose(subject).roof is None


def test_atomics_contend_on_a_few_sectors_and_not_on_many(nvcc, tmp_path):
    compiled = Compiled(nvcc, "sm_90", tmp_path)
    few, many = (
        diagnose(subject_of(compiled.launch_file("column_sums", 1 << 17, 256, None, None, columns, duration_us=us)))
        for columns, us in ((128, 1200), (1 << 25, 140))
    )
    assert few.findings[0].cause == "atomic_contention"
    assert "atomic_contention" not in [each.cause for each in many.findings]


def test_every_tool_says_that_the_counts_are_derived(pairs, tmp_path):
    profile = pairs / "heat_step/launch.json"
    tools = (
        stallwise.profile_application,
        stallwise.diagnose,
        stallwise.analyze_instruction_hotspots,
        stallwise.roofline,
    )
    replies = [tool(profile=profile) for tool in tools]
    replies += [stallwise.write_report(profile=profile, output_dir=tmp_path)]
    replies += [stallwise.compare_profiles(before=profile, after=profile)]
    assert {(reply.counts, "derived" in reply.summary) for reply in replies} == {("derived", True)}
    assert json.loads((tmp_path / "metrics.json").read_text())["counts"] == "derived"
    with pytest.raises(stallwise.StallwiseError, match="no PC samples"):
        stallwise.pc_sampling(profile=profile)
    measured = stallwise.analyze_instruction_hotspots(profile=pairs / "heat_step/before.ncu-rep")
    assert (measured.counts, measured.warp_instructions) == (
        "measured",
        pytest.approx(replies[2].warp_instructions, rel=0.01),
    )
    assert "modelled" in replies[2].summary and replies[2].hotspot_analysis[0].samples is None


def test_rows_whose_counts_are_unknown_have_no_share(pairs):
    reply = stallwise.analyze_instruction_hotspots(profile=pairs / "cell_chemistry/launch.json")
    first = reply.hotspot_analysis[0]
    assert (reply.warp_instructions, first.share_pct, first.execution_count) == (None, None, None)


def test_a_cause_that_derived_counts_cannot_see_is_not_resolved(pairs):
    reply = stallwise.compare_profiles(
        before=pairs / "cell_chemistry/before.ncu-rep", after=pairs / "cell_chemistry/launch.json"
    )
    assert (reply.resolved, reply.not_compared, reply.lines) == ([], ["divergence"], [])

"""A reply claims no more than its input shows, and agrees with the other replies about the same capture."""

import re

import pytest
from support.timelines import Program

import stallwise
from stallwise.analysis.compare.causes import cause_changes
from stallwise.analysis.compare.matching import counterpart
from stallwise.analysis.diagnosis import diagnose
from stallwise.analysis.launches.ranks import only_ranks
from stallwise.analysis.launches.selection import ranking, select
from stallwise.analysis.overview import overview_of
from stallwise.analysis.timeline.findings import program_findings
from stallwise.analysis.timeline.findings.choice import choose
from stallwise.analysis.timeline.scope import scope_of
from stallwise.reports.timeline_plot import _title
from stallwise.schemas.errors import InputError
from stallwise.schemas.findings import Diagnosis
from stallwise.tools.common.opened import MAX_WARNING_BYTES, Opened
from stallwise.tools.common.program_wording import about_program, after_overview


def job(*loads_us):
    """Steps of 40 ms, of which each rank computes for 9, loads for its own time, and communicates for the rest."""
    programs = [Program(process=rank) for rank in range(len(loads_us))]
    for program, load_us in zip(programs, loads_us, strict=True):
        for _ in range(12):
            program.host(load_us)
            program.kernels("gemm norm", 4500)
            program.kernel("ncclDevKernel_AllReduce_Sum_f32_RING_LL", 31_000 - load_us)
            program.sync()
    return programs[0].profile(*programs[1:], ranks={rank: rank for rank in range(len(programs))})


def launching(**times_us):
    program = Program()
    for name, time_us in times_us.items():
        program.kernel(name, time_us)
    return program.profile()


@pytest.mark.parametrize("asked", [[0], [0, 1]])
def test_a_rank_that_waits_leads_to_the_late_one_and_is_promised_nothing_for_fewer_bytes(asked, tmp_path):
    opened = Opened(job(100, 100, 30_000), "p-1", tmp_path)
    opened.narrow_to(asked)
    overview = overview_of(subject := opened.select(), None, False)
    assert (overview.time.rank, overview.time.waits_for_rank, overview.time.others_wait_pct) == (0, 2, None)
    assert "waits for rank 2" in about_program(overview.time)
    assert overview.leading.wall_speedup == pytest.approx(40 / 10.1, rel=0.03)
    assert "bytes" not in overview.leading.mechanism and overview.leading.fix.startswith("Even out the ranks")
    assert after_overview(opened, subject, overview)[0].arguments == {"profile": "p-1", "ranks": [2]}


def test_one_of_ranks_that_are_alike_is_not_sent_to_record_the_others():
    alone = only_ranks(job(100, 100), [1])
    finding = program_findings(alone, scope_of(alone), None).findings[0]
    assert scope_of(alone).pace.waits_for is None and "no one rank is late" in finding.mechanism


def test_the_kernel_and_the_picture_are_of_the_rank_that_sets_the_pace():
    scope = scope_of(profile := job(100, 30_000))
    assert select(profile).rank == 1
    title = _title(scope, choose(scope)[0], 41_000_000)
    assert re.fullmatch(r"One step on rank 1, as recorded: 41 ms; the median step takes 40(\.\d+)? ms", title)


def test_expressions_say_nothing_of_how_full_the_units_are():
    counts = {"flops_expr": "2*4096**3", "bytes_expr": "2*3*4096**2"}
    summary = stallwise.roofline(gpu_model="h100", dtype="bf16", time_ms=0.7, **counts).summary
    assert "near neither roof" in summary and "latency-bound" not in summary


def test_what_is_unknown_inside_a_kernel_names_it_and_fits_in_a_warning():
    subject = select(launching(**{"k" * 200: 100}))
    (note,) = diagnose(subject).not_assessed
    assert note.startswith(f"Inside {subject.name}: ") and len(note) <= MAX_WARNING_BYTES


def test_a_cause_that_was_no_finding_before_is_not_remaining(zoo):
    subject = select(stallwise.open_profile(zoo / "transpose_tile/before.ncu-rep"))
    later = diagnose(subject)
    causes = [each.cause for each in later.faults]
    changes = cause_changes(subject, Diagnosis(waste_seen=causes), subject, later)
    assert causes and (changes.uncovered, changes.remaining, changes.introduced) == (causes, [], [])


def test_a_report_gives_no_figure_for_a_copy_that_was_not_measured(zoo, tmp_path):
    stallwise.write_report(profile=zoo / "axpy/before.ncu-rep", output_dir=tmp_path)
    assert "| memcpy baseline bandwidth(GB/s) | n/a | n/a | n/a |" in (tmp_path / "bottleneck_report.md").read_text()


def test_the_kernels_offered_as_a_counterpart_fit_in_a_warning_whole():
    after = launching(**{letter * 200: 100 for letter in "abcdefghi"})
    with pytest.raises(InputError) as error:
        counterpart(select(launching(**{"k" * 200: 100})), after, [])
    offered = str(error.value).partition("one of: ")[2].removesuffix(" and 7 more.").split(", ")
    assert set(offered) < set(ranking(after).short.values()) and len(str(error.value)) <= MAX_WARNING_BYTES


def test_no_warning_about_a_job_is_cut(captures):
    reply = stallwise.profile_application(profile=captures / "timelines-public/kineto-nccl-2-ranks")
    assert not [text for text in reply.warnings if "..." in text]


def test_a_comparison_says_that_its_time_is_a_median(captures):
    path = captures / "nvidia-h200/apps/torch_block_full.ncu-rep"
    reply = stallwise.compare_profiles(before=path, after=path)
    assert reply.before_us == pytest.approx((253.76 + 321.952) / 2, abs=0.01)
    assert "medians of 2 and 2 typical launches" in reply.summary


@pytest.mark.parametrize("name", ["__amd_rocclr_copyBuffer", "__amd_rocclr_fillBufferAligned.kd"])
def test_the_runtimes_copy_is_the_default_kernel_only_if_there_is_no_other(name):
    subject = select(profile := launching(**{name: 900, "scale": 100}))
    assert subject.kernel == "scale" and name in subject.notes[0]
    assert select(profile, name).kernel == select(launching(**{name: 900})).kernel == name

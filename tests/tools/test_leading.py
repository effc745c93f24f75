"""Whether an answer opens with the program or with its kernel."""

import pytest
from support.timelines import Program

import stallwise
from stallwise.analysis import overview
from stallwise.analysis.launches.selection import select
from stallwise.schemas.findings import Diagnosis, Finding
from stallwise.server.commands.render import print_reply
from stallwise.tools.common.arguments import ListArguments
from stallwise.tools.common.opened import Opened
from stallwise.tools.common.workspace import Workspace
from stallwise.tools.diagnose import handler as diagnose
from stallwise.tools.profile_application import ApplicationArguments
from stallwise.tools.profile_application import handler as profile_application
from stallwise.tools.write_report import ReportArguments
from stallwise.tools.write_report import handler as write_report

GEMM = "nvjet_sm90_tst_256x128_64x4_1x2_h_bz_coopA_NNT"


def aten(number):
    return f"void at::native::kernel{number}(int)"


@pytest.fixture
def ask(tmp_path, monkeypatch):
    """The three tools' replies about a program, and the report's text."""

    def replies(program, **arguments):
        profile = program.profile()
        monkeypatch.setattr(Workspace, "open", lambda *_, **__: Opened(profile, "p-000000000000", tmp_path))
        workspace, arguments = Workspace(None), {"profile": "any", **arguments}
        return (
            diagnose.answer(ListArguments(**arguments), workspace),
            profile_application.answer(ApplicationArguments(**arguments), workspace),
            write_report.answer(ReportArguments(**arguments, output_dir=str(tmp_path)), workspace),
            (tmp_path / "bottleneck_report.md").read_text(),
        )

    return replies


def one_pass(own=0, theirs=30):
    program = Program(launch_us=40)
    program.kernels(" ".join(f"own{number}" for number in range(own)), 30)
    for number in range(theirs):
        program.kernel(aten(number), 3)
    return program


def timing_loop(between=lambda program: None):
    program = Program(launch_us=20)
    for _ in range(20):
        with program.at("prepare"):
            between(program)
        program.kernel(aten(0), 15)
        program.kernel("hopper_gemm", 20)
        program.sync()
    return program


def a_test():
    program = one_pass(theirs=9)
    program.copy("to_device", 5000, bytes=1e7, pageable=1)
    program.host(20_000)
    program.kernel("transpose", 100)
    return program


@pytest.mark.parametrize(
    ("program", "leads"),
    [
        (one_pass(), True),
        (one_pass(own=6), True),
        (one_pass(own=12, theirs=0), True),
        (timing_loop(lambda program: program.host(5000)), True),
        (timing_loop(lambda program: [program.kernel(aten(number), 1) for number in range(1, 9)]), True),
        (timing_loop(), False),
        (a_test(), False),
    ],
)
def test_the_program_leads_unless_it_is_a_harness(program, leads):
    found = overview.overview_of(select(program.profile()), None, False)
    assert (found.program_leads, found.harness) == (leads, not leads)


def test_all_three_tools_lead_with_a_program_that_repeats_nothing(ask):
    diagnosed, profiled, written, text = ask(one_pass())
    assert diagnosed.bound == profiled.bound == "host"
    assert diagnosed.findings[0].cause == profiled.findings[0].cause == "launch_overhead"
    assert diagnosed.summary.startswith("The program") and written.summary.endswith(diagnosed.summary)
    assert text.index("## Program") < text.index("## Bound Type")


@pytest.mark.parametrize(("program", "arguments"), [(timing_loop(), {}), (one_pass(), {"launch": 3})])
def test_a_harnesss_kernel_leads_as_one_that_was_asked_for_does(ask, program, arguments):
    diagnosed, profiled, _, text = ask(program, **arguments)
    assert diagnosed.summary.startswith(diagnosed.kernel) and profiled.summary.startswith(profiled.kernel)
    assert ("harness" in diagnosed.summary) == (not arguments)
    assert text.index("## Bound Type") < text.index("## Program")


def test_a_timeline_that_bears_no_verdict_is_still_answered(ask):
    program = Program()
    program.kernel(GEMM, 100)
    diagnosed, profiled, written, text = ask(program)
    assert (diagnosed.bound, profiled.bound, written.kernel, diagnosed.findings) == (None, None, GEMM, [])
    assert "## Program" in text


def test_copies_without_a_kernel_are_answered_as_a_program(ask):
    program = Program()
    for _ in range(12):
        program.copy("to_device", 10_000, bytes=35e6, pageable=1)
        program.sync()
    diagnosed, profiled, written, text = ask(program)
    for reply in (diagnosed, profiled):
        assert (reply.bound, reply.kernel, reply.findings[0].cause) == ("transfer", None, "transfer")
    names = ["metrics.json", "bottleneck_report.md", "timeline.png", "timeline.perfetto.json"]
    assert [name.rpartition("/")[2] for name in written.files] == names
    assert "`transfer`" in text and "roofline" not in text
    with pytest.raises(stallwise.InputError, match="no kernel"):
        ask(program, kernel_filter="gemm")


def test_a_kernels_findings_join_the_programs_by_wall_speedup_and_are_not_changed(monkeypatch):
    blank = {"evidence": [], "mechanism": "", "fix": "", "keywords": [], "basis": "measured"}
    lossy = Finding(cause="double_precision", expected_speedup=20, costs_precision=True, **blank)
    slight = Finding(cause="bank_conflict", expected_speedup=1.2, **blank)
    monkeypatch.setattr(overview, "diagnose", lambda *_: Diagnosis(findings=[lossy, slight]))
    program = Program()
    for _ in range(12):
        program.host(500)
        program.kernels("solve", 1000)
        program.item()
    found = overview.overview_of(select(program.profile()), None, False).findings
    assert found[0].cause == "host_work" and [each.cause for each in found if each.level == "kernel"] == [
        lossy.cause,
        slight.cause,
    ]
    assert max(each.wall_speedup for each in found) > found[0].wall_speedup
    assert lossy.wall_speedup is None


def test_measured_never_stands_beside_a_gain(ask, capsys):
    diagnosed, _, written, text = ask(timing_loop(lambda program: program.host(5000)))
    assert diagnosed.findings[0].basis == "measured"
    assert "measured" not in diagnosed.summary + written.summary and "estimated" in diagnosed.summary
    assert "the cause is measured" in text and "**Gain:** An estimated" in text
    print_reply(diagnosed)
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["cause", "host_work", "(measured)"] in lines
    assert {line[-1] for line in lines if line and line[0] in ("expected_speedup", "wall_speedup")} == {"(estimated)"}

import json
import os
import shutil

import pytest

import stallwise
from stallwise.analysis.launches.selection import select
from stallwise.analysis.overview import Overview
from stallwise.analysis.roofline.metrics import metrics_of
from stallwise.analysis.roofline.position import roofline_of
from stallwise.backends.registry import read_capture
from stallwise.profiles.store import Store
from stallwise.reports.bottleneck import Report
from stallwise.reports.kernel_sections import KernelSections
from stallwise.reports.markdown import code, prose, table, with_section
from stallwise.schemas.counters import Device
from stallwise.schemas.errors import InputError
from stallwise.schemas.findings import Diagnosis, Evidence, Finding
from stallwise.schemas.hotspots import Hotspot
from stallwise.schemas.profile import Profile, launch_table
from stallwise.tools.common.workspace import Workspace
from stallwise.tools.write_report import ReportArguments
from stallwise.tools.write_report.handler import answer

SECTIONS = [
    "Optimization Direction",
    "Bound Type",
    "Roofline Analysis",
    "Performance Evaluation",
    "Bottleneck Evidence",
]
RAW_PAGE = {
    "ID": ("", 0),
    "Process ID": ("", 7),
    "Process Name": ("", "app"),
    "Host Name": ("", "host"),
    "Kernel Name": ("", "scale"),
    "device__attribute_display_name": ("", "NVIDIA H200"),
    "gpu__time_duration.sum": ("us", 100),
    "dram__bytes_read.sum": ("Mbyte", 216),
    "dram__bytes_write.sum": ("Mbyte", 216),
    "sm__throughput.avg.pct_of_peak_sustained_elapsed": ("%", 12),
}


@pytest.fixture
def write(tmp_path):
    capture = tmp_path / "raw.csv"
    rows = [RAW_PAGE, *zip(*RAW_PAGE.values(), strict=True)]
    capture.write_text("".join(",".join(f'"{cell}"' for cell in row) + "\n" for row in rows))

    def write_report(**arguments):
        return answer(
            ReportArguments(**{"profile": str(capture), "cwd": str(tmp_path), **arguments}),
            Workspace(Store.from_environment()),
        )

    return write_report


def test_the_three_files(write, tmp_path):
    reply = write(output_dir="new/résultats 1")
    folder = tmp_path / "new/résultats 1"
    assert sorted(reply.files) == sorted(map(str, folder.iterdir()))
    metrics = json.loads((folder / "metrics.json").read_text())
    assert (metrics["gbps"], metrics["roofline_pct"], metrics["bottleneck"]) == (4320, 90, "memory")
    assert metrics["tflops"] is None
    text = (folder / "bottleneck_report.md").read_text()
    titles = [line[3:] for line in text.splitlines() if line.startswith("## ")]
    assert titles == [*SECTIONS, "Hardware Specification", "Stop Conditions", "Caveats"]
    assert "| Bandwidth(GB/s) | 4,320 | 4,800 | 90 |" in text
    assert "The kernel is there." in text
    assert (folder / "roofline.png").read_bytes().startswith(b"\x89PNG")


def test_only_the_marked_section_of_a_readme_changes(write, tmp_path):
    readme = tmp_path / "docs" / "README.md"
    readme.parent.mkdir()
    readme.write_bytes(b"# Caf\xe9\r\n\r\nText")
    readme.chmod(0o640)
    write(output_dir=".", readme="docs/README.md")
    once = readme.read_bytes()
    assert once.startswith(b"# Caf\xe9\r\n\r\nText\r\n\r\n<!-- stallwise:begin -->\r\n## Bottleneck")
    assert b"(../roofline.png)" in once
    readme.write_bytes(once.replace(b"4,320", b"stale") + b"Later text")
    write(output_dir=".", readme="docs/README.md")
    assert (readme.read_bytes(), readme.stat().st_mode & 0o777) == (once + b"Later text", 0o640)


@pytest.mark.parametrize(
    ("document", "cause"),
    [
        (b"<!-- stallwise:begin -->\nmine", "Correct its marks"),
        ("Text".encode("utf-16"), "not UTF-8"),
        (b"```sh\nmake", "Close its fence"),
    ],
)
def test_a_readme_that_could_lose_text_is_refused(document, cause):
    with pytest.raises(InputError, match=cause):
        with_section(document, "new", "README.md")


def test_nothing_is_written_outside_the_folder(write, tmp_path):
    outside, folder = tmp_path / "outside.md", tmp_path / "out"
    outside.write_text("mine")
    folder.mkdir()
    for name in ("README.md", "metrics.json"):
        (folder / name).symlink_to(outside)
    for name in ("README.md", "../outside.md", str(outside)):
        with pytest.raises(InputError, match="outside output_dir"):
            write(output_dir="out", readme=name)
    write(output_dir="out")
    assert outside.read_text() == "mine"
    assert not (folder / "metrics.json").is_symlink()


def test_a_failed_write_leaves_no_draft(write, tmp_path):
    (tmp_path / "out" / "metrics.json").mkdir(parents=True)
    with pytest.raises(InputError, match=r"Cannot write .*metrics\.json"):
        write(output_dir="out")
    assert os.listdir(tmp_path / "out") == ["metrics.json"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [({"output_dir": "raw.csv/out"}, "not a folder"), ({"output_dir": ".", "readme": "README.md"}, "no file")],
)
def test_bad_paths_are_refused_before_a_program_runs(write, arguments, cause):
    with pytest.raises(InputError, match=cause):
        write(profile=None, command="./never-started", **arguments)


def test_markup_in_names_stays_text():
    assert code("a`b\n## c") == "`` a`b ## c ``"
    assert prose("Use `x[i]` in k<float>, [a](b) __c__ a_b") == r"Use `x[i]` in k\<float\>, \[a\](b) \_\_c\_\_ a_b"
    assert table(["h"], [[code("a | b")]]).endswith(r"| `a \| b` |")


def test_findings_and_hotspots_give_the_evidence_and_the_direction():
    subject = select(Profile(Device(vendor="amd"), launch_table(kernel=["k"])))

    def markdown(findings, spots):
        diagnosis = Diagnosis(findings=findings)
        kernel = KernelSections(
            subject, subject.device, roofline_of(subject), metrics_of(subject), spots, diagnosis, []
        )
        return Report("The answer.", Overview(diagnosis, findings, False), kernel, "", [], []).markdown()

    assert "Collect hardware counters first" in markdown([], [])
    finding = Finding(
        cause="bank_conflict",
        file="k.hip",
        line_number=9,
        evidence=[Evidence(instruction="ds_read_b32 v0, v1", value=32, unit="passes")],
        mechanism="Lanes share a bank.",
        fix="Pad the tile.",
        keywords=["padding"],
        expected_speedup=2.2,
        basis="measured",
    )
    spot = Hotspot(rank=1, source_location="k.hip:9", source_text="x = t[i][j];", share_pct=70, num_instructions=1)
    text = markdown([finding], [spot])
    assert "- `bank_conflict` at `k.hip:9`: `ds_read_b32 v0, v1` = 32 passes" in text
    assert [line for line in text.splitlines() if line][1:9] == [
        "The answer.",
        "## Optimization Direction",
        "### 1. `bank_conflict`",
        "- **Where:** kernel `k` at `k.hip:9`.",
        "- **Why (the cause is measured):** Lanes share a bank.",
        "- **Fix:** Pad the tile.",
        "- **Gain:** An estimated 2.2x for the kernel.",
        "- **Search keywords:** padding",
    ]
    assert "| `k.hip:9` | 70 | n/a |  | `x = t[i][j];` |" in text


def test_a_users_file_of_one_of_our_names_is_kept(write, tmp_path):
    folder = tmp_path / "out"
    folder.mkdir()
    for name in ("metrics.json", "metrics.json.bak", "timeline.png"):
        (folder / name).write_text(name)
    warnings = " ".join(write(output_dir="out").warnings)
    kept = [(folder / name).read_text() for name in ("metrics.json.bak1", "metrics.json.bak", "timeline.png")]
    assert kept == ["metrics.json", "metrics.json.bak", "timeline.png"]
    assert "now metrics.json.bak1" in warnings and "timeline.png in the folder is no part" in warnings

    with (folder / "bottleneck_report.md").open("a") as report:
        report.write("My notes")
    before = set(os.listdir(folder))
    write(output_dir="out")
    assert set(os.listdir(folder)) - before == {"bottleneck_report.md.bak"}
    assert (folder / "bottleneck_report.md.bak").read_text().endswith("My notes")
    with pytest.raises(InputError, match="report's own files"):
        write(output_dir="out", readme="bottleneck_report.md")


@pytest.fixture
def without_shapes(programs, tmp_path_factory):
    """A trace that has nothing for a roofline."""
    trace = tmp_path_factory.mktemp("trace") / "trace.json"
    trace.write_bytes((programs / "numpy_noise/before.json").read_bytes().replace(b'"Input Dims"', b'"unused"'))
    return str(trace)


def test_a_timeline_replaces_a_kernels_report_whole(write, tmp_path, without_shapes):
    write(output_dir="out")
    reply = write(profile=without_shapes, output_dir="out")
    folder = tmp_path / "out"
    assert sorted(reply.files) == sorted(map(str, folder.iterdir()))
    assert sorted(os.listdir(folder)) == [
        "bottleneck_report.md",
        "metrics.json",
        "timeline.perfetto.json",
        "timeline.png",
    ]
    text, metrics = (folder / "bottleneck_report.md").read_text(), json.loads((folder / "metrics.json").read_text())
    assert text.index("`host_work`") < text.index("## Program") and all(f"## {title}" in text for title in SECTIONS)
    assert "classified" not in text + reply.summary and "](roofline.png)" not in text
    assert (metrics["bound"], metrics["steps"], metrics["tflops"]) == ("host", 3, None)


def test_a_report_beside_its_capture_changes_no_answer(tmp_path, programs):
    (folder := tmp_path / "run").mkdir()
    shutil.copy(programs / "numpy_noise/before.json", folder)
    before = stallwise.list_kernels(profile=folder)
    stallwise.write_report(profile=folder, output_dir=folder)
    assert stallwise.list_kernels(profile=before.profile_id) == before
    assert read_capture(folder).notes == read_capture(folder / "before.json").notes
    (folder / "before.json").unlink()
    for path in (folder, folder / "timeline.perfetto.json", folder / "bottleneck_report.md"):
        with pytest.raises(InputError, match="a file of write_report"):
            stallwise.list_kernels(profile=path)


def test_text_between_the_marks_is_kept(write, tmp_path):
    readme, backup = tmp_path / "README.md", tmp_path / "README.md.bak"
    readme.write_text("<!-- stallwise:begin -->\n\n<!-- stallwise:end -->\n")
    write(output_dir=".", readme="README.md")
    readme.write_bytes(readme.read_bytes().replace(b"\n", b"\r\n"))  # as git may check it out
    write(output_dir=".", readme="README.md")
    assert not backup.exists()
    readme.write_bytes(edited := readme.read_bytes().replace(b"<!-- stallwise:end", b"Mine\r\n<!-- stallwise:end"))
    assert str(backup) in write(output_dir=".", readme="README.md").warnings[0]
    assert backup.read_bytes() == edited


@pytest.mark.parametrize("block", ["```md\n%s```\n", "~~~\n%s~~~", "````\n```\n%s```\n````\n", "1. ```\n%s   ```\r\n"])
def test_marks_in_a_code_block_are_only_an_example(block):
    document = ("```inline``` code\n" + block % "   <!-- stallwise:begin -->\n   <!-- stallwise:end -->\n").encode()
    once, _ = with_section(document, "first", "README.md")
    twice, was_edited = with_section(once, "second", "README.md")
    assert twice.startswith(document) and b"second" in twice and b"first" not in twice and not was_edited


def test_an_edited_report_keeps_its_picture_and_figures(write, tmp_path, without_shapes):
    write(output_dir="out")
    before = {path.name: path.read_bytes() for path in (tmp_path / "out").iterdir()}
    (tmp_path / "out/bottleneck_report.md").write_bytes(b"Mine\n" + before["bottleneck_report.md"])
    reply = write(profile=without_shapes, output_dir="out")
    assert (tmp_path / "out/roofline.png").read_bytes() == before["roofline.png"]
    assert (tmp_path / "out/metrics.json.bak").read_bytes() == before["metrics.json"]
    assert "roofline.png in the folder is no part" in " ".join(reply.warnings)

"""Reading real recordings, from an H100."""

import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest

from stallwise.backends.nvidia.cupti import records
from stallwise.backends.nvidia.cupti.files import EVENT, EVENTS_SUFFIX, FACTS_SUFFIX, Type
from stallwise.backends.registry import companions, read_capture
from stallwise.schemas.errors import InputError
from stallwise.schemas.timeline import NO_ROW


@pytest.fixture(scope="module")
def timelines(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recordings")
    with tarfile.open(Path(__file__).parents[2] / "data/timelines.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder / "timelines"


@pytest.fixture
def files(timelines, tmp_path):
    """The facts and the events of a copy."""
    shutil.copytree(timelines / "cupy_step", tmp_path, dirs_exist_ok=True)
    return next(tmp_path.glob(f"*{FACTS_SUFFIX}")), next(tmp_path.glob(f"*{EVENTS_SUFFIX}"))


def line_in(stack, program):
    return next((frame.line for frame in stack if frame.file.endswith(program)), None)


def test_a_native_program_has_calls_and_no_stacks(timelines):
    profile = records.read(timelines / "transpose_slow")
    device = profile.device
    assert (device.name, device.l2_bytes, device.peak_gbps) == ("NVIDIA H100 80GB HBM3", 50 << 20, 3352.32)
    ((name, symbol),) = profile.symbols.items()
    assert name.startswith("transpose(")
    assert symbol.startswith("_Z9transpose")
    assert (profile.timeline.gpu_ops["call"] != NO_ROW).all()
    assert (profile.timeline.stacks, profile.notes) == ([], [])


def test_backward_work_leads_to_the_call_of_backward(timelines):
    timeline = records.read(timelines / "train").timeline
    rows = timeline.gpu_ops.query("name.str.contains('softmax_warp_backward') and call >= 0")["call"]
    assert {line_in(timeline.stacks[row], "train.py") for row in timeline.calls["stack"][rows] if row >= 0} == {33}
    assert timeline.ranges["name"].tolist() == ["step"]


def test_a_compiled_kernel_leads_to_the_calling_line(timelines):
    timeline = records.read(timelines / "compiled").timeline
    last = timeline.gpu_ops.query("name.str.startswith('triton') and call >= 0").iloc[-1]
    stack = timeline.stacks[timeline.calls["stack"][last["call"]]]
    assert [frame[1:] for frame in stack if frame.file.endswith("compiled.py")] == [(5, "head"), (13, "<module>")]


def test_samples_name_the_numpy_line(timelines):
    timeline = records.read(timelines / "cupy_step").timeline
    spans = timeline.host_spans
    busiest = (spans["end_ns"] - spans["start_ns"]).groupby(spans["stack"]).sum().idxmax()
    assert timeline.stacks[busiest][0][1:] == (13, "draw_noise")
    download = timeline.gpu_ops.iloc[-1]
    assert (download["direction"], download["bytes"], download["pageable"]) == ("to_host", 8 << 20, 1)


def test_a_graphs_kernels_share_its_launch(timelines):
    timeline = records.read(timelines / "tiny_layers_after").timeline
    replays = timeline.calls.index[timeline.calls["kind"] == "graph_launch"]
    assert set(timeline.gpu_ops["call"].value_counts()[replays]) == {80}


@pytest.mark.parametrize("extra_bytes", [0, 17])
def test_cut_events_are_read_to_the_last_whole_one_with_a_note(files, extra_bytes):
    facts, events = files
    whole = records.read(facts)
    events.write_bytes(events.read_bytes()[: 150 * EVENT.itemsize + extra_bytes])
    cut = records.read(facts.parent)
    assert 0 < len(cut.launches) < len(whole.launches)
    assert cut.launches.equals(whole.launches[: len(cut.launches)])
    assert "cut short" in cut.notes[0]


def test_cut_facts_are_never_read_as_whole(files):
    facts, _ = files
    facts.write_bytes(facts.read_bytes()[:-5])
    assert "cut short" in records.read(facts).notes[0]


def test_a_bom_other_line_ends_and_no_last_one_change_nothing(files):
    facts, _ = files
    whole = records.read(facts)
    facts.write_bytes(b"\xef\xbb\xbf" + facts.read_bytes().replace(b"\n", b"\r\n\r\n").strip())
    assert records.read(facts).launches.equals(whole.launches)
    assert records.read(facts).notes == []


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [('"format",1', '"format",2', "format 1"), ('["process"', "process", "damaged"), ('"text"', '"txt"', "damaged")],
)
def test_damaged_facts_are_refused(files, old, new, cause):
    facts, _ = files
    facts.write_text(facts.read_text().replace(old, new))
    with pytest.raises(InputError, match=cause):
        records.read(facts.parent)


@pytest.mark.parametrize("lost", [0, 1])
def test_a_file_without_its_partner_is_refused(files, lost):
    files[lost].unlink()
    for path in (files[1 - lost], files[lost].parent):
        with pytest.raises(InputError, match="is missing"):
            records.read(path)


def test_other_files_are_left_to_other_readers(tmp_path):
    (other := tmp_path / "trace.json").write_text("{}")
    assert records.read(other) is None
    assert records.read(tmp_path) is None


@pytest.mark.parametrize("which", [0, 1])
@pytest.mark.parametrize("keep", [0, 40])
def test_a_file_cut_before_any_work_is_named(files, timelines, which, keep):
    cut = files[which]
    cut.write_bytes(cut.read_bytes()[:keep])
    with pytest.raises(InputError, match=f"{cut.name} is empty or cut short"):
        records.read(cut.parent)
    shutil.copytree(timelines / "transpose_slow", cut.parent, dirs_exist_ok=True)
    (note,) = records.read(cut.parent).notes
    assert "cut short" in note and cut.stem in note


def test_a_process_whose_files_are_both_empty_is_named(files):
    for path in files:
        path.with_stem("7-empty").touch()
    assert "7-empty" in records.read(files[0].parent).notes[0]


def test_a_named_file_is_read_with_its_partner_alone(files, timelines):
    facts, events = files
    own = records.read(facts.parent).launches
    shutil.copytree(timelines / "transpose_slow", facts.parent, dirs_exist_ok=True)
    assert records.read(events).launches.equals(own)
    assert events in companions(facts)


def as_another_process(facts, process_id, later_s, rank=None):
    """A copy beside it."""
    events = np.fromfile(facts.with_suffix(EVENTS_SUFFIX), EVENT)
    for column in ("start_ns", "end_ns"):
        events[column][events[column] > 0] += later_s * 10**9
    copy = facts.with_stem(f"{process_id}-{later_s}")
    events.tofile(copy.with_suffix(EVENTS_SUFFIX))
    ranks = "" if rank is None else f'["rank","RANK",{rank}]\n'
    copy.write_text(f'{facts.read_text()}["process",{process_id}]\n{ranks}')


@pytest.mark.parametrize(
    ("others", "sign"),
    [
        ([(2000, 3600)], "59 minutes"),
        ([(1101, 30)], "no higher process id"),
        ([(2000, 0, 0), (2001, 0, 1), (2002, 30, 0), (2003, 30, 1)], "ranks come twice"),
    ],
)
def test_runs_without_a_mark_are_told_apart_by_their_facts(files, others, sign):
    for other in others:
        as_another_process(files[0], *other)
    with pytest.raises(InputError, match=f"separate recordings.*{sign}"):
        records.read(files[0].parent)


def test_processes_in_turn_without_a_mark_open_with_a_note(files):
    count = len(records.read(files[0]).launches)
    as_another_process(files[0], 2000, 30)
    profile = records.read(files[0].parent)
    assert len(profile.launches) == 2 * count
    assert "separate recordings" in profile.notes[0]


def test_a_stored_run_opens_however_long_it_paused(files, tmp_path_factory):
    as_another_process(files[0], 2000, 3600)
    folder = shutil.copytree(files[0].parent, tmp_path_factory.mktemp("capture") / "timeline")
    folder.with_suffix(".log").touch()
    assert records.read(folder).launches["process"].nunique() == 2


def test_ranks_on_nodes_whose_clocks_differ_are_one_run(files):
    as_another_process(files[0], 1101, 3600, rank=1)
    files[0].write_text(files[0].read_text() + '["rank","RANK",0]\n')
    profile = records.read(files[0].parent)
    assert (sorted(profile.timeline.ranks.values()), profile.notes) == ([0, 1], [])


def test_a_recording_in_a_subfolder_is_named(files, timelines):
    shutil.copytree(timelines / "transpose_slow", files[0].parent / "earlier")
    assert "earlier/" in read_capture(files[0].parent).notes[0]


@pytest.mark.parametrize(("which", "cause"), [(0, "several recordings"), (1, "far more than its process recorded")])
def test_files_joined_end_to_end_are_refused(files, which, cause):
    files[which].write_bytes(files[which].read_bytes() * 2)
    with pytest.raises(InputError, match=cause):
        records.read(files[0])


def test_events_that_were_copied_as_text_are_refused(files):
    files[1].write_bytes(b"\xef\xbb\xbf" + files[1].read_bytes().replace(b"\n", b"\r\n"))
    with pytest.raises(InputError, match="Copy it as binary"):
        records.read(files[0])


def test_a_kernel_of_no_length_was_not_timed(files):
    facts, path = files
    count, events = len(records.read(facts).launches), np.fromfile(path, EVENT)
    first = np.flatnonzero(events["type"] == Type.KERNEL)[0]
    events["end_ns"][first] = events["start_ns"][first]
    events.tofile(path)
    profile = records.read(facts)
    assert len(profile.launches) == count - 1 and profile.notes[0].startswith("1 kernels or copies are left out")


@pytest.mark.parametrize("which", [0, 1])
def test_an_oversized_file_is_refused_unread(files, which):
    with files[which].open("r+b") as file:
        file.truncate((1 << 30) + 1)
    with pytest.raises(InputError, match="over the limit of 1 GiB"):
        records.read(files[0])

import csv
import json
import shutil
import sys
from pathlib import Path

import pytest
from support.att_traces import CONTEXT, JUMP, MESSAGE, SALU, SCALE, VALU, Wave, scale_waves, write_json, write_trace

from stallwise.backends.amd import att
from stallwise.backends.amd.att import decoder, waves
from stallwise.backends.amd.sources import parse_frames
from stallwise.backends.registry import read_capture
from stallwise.schemas.errors import InputError
from stallwise.schemas.profile import Frame

SCALE_CYCLES = {
    "wait": 300,
    "barrier": 108,
    "other_immediate": 0,
    "stall": 16,
    "issue": 24,
    "idle": 8,
    "before_first": 16,
    "drain": 224,
}
WAVE_FILE = "se0_sm0_sl0_wv0.json"


def only(path):
    (measurement,) = att.read(path).measurements
    return measurement


@pytest.mark.parametrize(
    ("text", "frames"),
    [
        ("", ()),
        ("scale(float*)", ()),
        ("ns::kernel(int)", ()),
        ("a.h:713 -> ../main.cpp:69", (Frame("a.h", 713), Frame("../main.cpp", 69))),
        ("C:/my dir/a.cpp:?", (Frame("C:/my dir/a.cpp", None),)),
        ("a.cpp:0", (Frame("a.cpp", None),)),
    ],
)
def test_source_strings(text, frames):
    assert parse_frames(text) == frames


@pytest.mark.parametrize("old", [False, True])
def test_wave_time_is_the_same_from_every_way_in(tmp_path, old):
    folder = write_trace(tmp_path / "my capture é", old=old)
    stats = next(tmp_path.rglob("*output*.csv"))
    for path in (tmp_path, folder.parent, folder, stats, folder / "code.json", folder / WAVE_FILE):
        trace = only(path).trace
        assert (trace.wave_count, trace.lifetime_cycles, trace.cycles) == (2, 696, SCALE_CYCLES)
        assert (trace.cycles_per_wave, trace.instructions_per_wave) == (348, 6)
        assert trace.residency.peak == 1
        assert trace.notes == []


def test_code_has_plain_sums_and_needs_no_wave_file(tmp_path):
    (write_trace(tmp_path) / WAVE_FILE).write_text("damaged")
    profile = att.read(tmp_path)
    table = profile.measurements[0].code.instructions
    assert profile.launches["kernel"].tolist() == ["scale(float*)"]
    assert profile.launches["duration_us"].isna().all()
    assert (profile.device.arch, profile.device.units) == ("gfx942", 304)
    assert table["latency_cycles"].tolist() == [20, 300, 12, 108, 8, 220]
    assert table["frames"][2] == (Frame("/opt/rocm/include/hip/math.h", 9), Frame("scale.hip", 5))


def test_an_old_listing_gets_its_stalls_from_the_waves(tmp_path):
    measurement = only(write_trace(tmp_path, old=True))
    assert measurement.code.instructions["stall_cycles"].tolist() == [12, 300, 4, 108, 0, 0]
    assert measurement.trace.instructions["stall"].tolist() == [12, 300, 4, 108, 0, 0]


def test_batches_do_not_change_the_result(tmp_path, monkeypatch):
    monkeypatch.setattr(waves, "BATCH_BYTES", 1)
    assert only(write_trace(tmp_path)).trace.cycles == SCALE_CYCLES


def test_overlapping_records_leave_no_idle_time(tmp_path):
    records = [[0, VALU, 0, 50, 3], [10, VALU, 0, 5, 3], [55, VALU, 0, 5, 3], [60, MESSAGE, 0, 1, 6]]
    assert only(write_trace(tmp_path, waves=[Wave(0, 61, records)])).trace.records["idle"].tolist() == [0, 0, 5, 0]


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text,
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: "run 3\n\n" + text.replace("\n", "\n\n"),
        lambda text: text.replace("Hitcount", "HITCOUNT"),
        lambda text: "\n".join(";".join(f'"{cell}"' for cell in row) for row in csv.reader(text.splitlines())),
    ],
)
def test_a_stats_csv_alone_gives_estimates(tmp_path, save):
    write_trace(tmp_path / "capture")
    (tmp_path / "kept").write_text(save(next(tmp_path.rglob("stats_*")).read_text()), newline="")
    trace = only(tmp_path / "kept").trace
    assert (trace.wave_count, trace.cycles, trace.waves.empty) == (2, SCALE_CYCLES, True)
    assert "estimated" in trace.notes[0]


def test_json_that_an_editor_saved(tmp_path):
    folder = write_trace(tmp_path)
    for path in folder.glob("*.json"):
        path.write_text("\ufeff" + json.dumps(json.loads(path.read_text()), indent=2), newline="\r\n")
    assert only(tmp_path).trace.cycles == SCALE_CYCLES


def test_dispatches_are_launches_in_order_and_empty_ones_are_noted(tmp_path):
    write_trace(tmp_path, dispatch=10, waves=scale_waves()[:1])
    write_trace(tmp_path, dispatch=9)
    write_trace(tmp_path, [], [], dispatch=11)
    profile = att.read(tmp_path)
    assert [measured.trace.wave_count for measured in profile.measurements] == [2, 1]
    assert "1 of 3 dispatches had no wave" in profile.notes[0]


def test_kernels_of_one_dispatch_are_told_apart_with_their_functions(tmp_path):
    listing = [
        *SCALE,
        ("; _Z6helperv", "helper()"),
        ("s_setpc_b64 s[30:31]", ""),
        ("; other", ""),
        ("s_swappc_b64 s[30:31], s[0:1]", ""),
        ("s_endpgm", ""),
    ]
    caller = Wave(600, 640, [[604, SALU, 0, 4, 10], [608, JUMP, 0, 8, 8], [616, MESSAGE, 0, 24, 11]])
    scale, other = att.read(write_trace(tmp_path, listing, [*scale_waves(), caller])).measurements
    assert (scale.kernel, scale.trace.cycles, len(scale.code.instructions)) == ("scale(float*)", SCALE_CYCLES, 6)
    assert (other.kernel, other.trace.wave_count, other.trace.notes) == ("other", 1, [])
    assert other.trace.instructions["latency"].tolist() == other.code.instructions["latency_cycles"].tolist()
    assert other.trace.records[["wave", "instruction"]].to_numpy().tolist() == [[0, 1], [0, 0], [0, 2]]


def test_unresolved_cut_off_and_silent_waves_are_noted(tmp_path):
    first, second = scale_waves()
    first.records.insert(2, [220, CONTEXT, 0, 4, 0])
    del second.records[-2:]
    trace = only(write_trace(tmp_path, waves=[first, second, Wave(90, 900, simd=2)])).trace
    assert (trace.wave_count, trace.cycles["idle"]) == (2, 8)
    assert [note.split(" (")[0].split(":")[0].split(",")[0] for note in trace.notes] == [
        "1 unresolved records",
        "1 of 2 waves are incomplete",
        "1 waves have no instruction records",
    ]


def test_warnings_of_the_log_and_missing_files_become_notes(tmp_path):
    folder = write_trace(tmp_path)
    (folder / WAVE_FILE).unlink()
    (tmp_path / "run.stderr").write_text("W secret-host Data Lost: dropped\nThread trace buffer full!\n")
    lost, full, missing = att.read(folder).notes
    assert "lost" in lost and "buffer_size_bytes" in full and "1 of 2 wave files" in missing
    assert "secret-host" not in lost


def test_the_log_of_another_capture_is_not_read(tmp_path):
    write_trace(tmp_path / "earlier")
    (tmp_path / "earlier/run.log").write_text("Data Lost")
    assert att.read(write_trace(tmp_path)).notes == []


def test_a_dispatch_event_gives_resources(tmp_path):
    profile = att.read(write_trace(tmp_path, dispatch_event={"vgprs": 256, "lds_size": 4096}))
    counters = profile.measurements[0].counters
    assert profile.launches["block"][0] == "128,1,1"
    assert (counters.registers_per_thread, counters.shared_bytes_per_block) == (256, 4096)
    assert counters.occupancy_limit_pct == 25
    assert counters.occupancy_pct == pytest.approx(100 * 696 / (400 * 4 * 8))


def test_the_kernels_own_code_object_gives_resources_and_lines(tmp_path):
    listing = [("; _Z7lengthsPKfPf", ""), *((isa, "") for isa, _ in SCALE[1:])]
    write_trace(tmp_path, listing, address=0x1840)
    write_trace(tmp_path, [("; namesake", ""), *listing[1:]], address=0x1840, dispatch=2)
    shutil.copy(Path(__file__).parent / "data/kernels.gfx942.hsaco", tmp_path / "node/1_gfx942_code_object_id_1.out")
    own, other = att.read(tmp_path).measurements
    assert (own.counters.registers_per_thread, own.counters.shared_bytes_per_block) == (3, 1024)
    assert [frame.line for frame in own.code.instructions["frames"][3]] == [9, 13, 21]
    assert other.counters.registers_per_thread is None
    assert not any(other.code.instructions["frames"])


def test_without_occupancy_json_the_traced_waves_give_the_residency(tmp_path):
    (write_trace(tmp_path) / "occupancy.json").unlink()
    residency = only(tmp_path).trace.residency
    assert (residency.peak, residency.mean) == (1, pytest.approx(696 / 800))


def test_sources_come_only_from_the_decoded_folder(tmp_path):
    folder = write_trace(tmp_path)
    (folder / "source_0_scale.hip").write_text("one\ntwo\n")
    (tmp_path / "private").write_text("no")
    write_json(folder / "snapshots.json", {"/": {"src": {"scale.hip": "source_0_scale.hip", "b.h": "../private"}}})
    assert only(folder).code.sources == {"/src/scale.hip": "one\ntwo\n"}


def test_a_trace_that_matches_no_code_is_not_called_empty(tmp_path):
    write_json(write_trace(tmp_path) / "code.json", {"code": [["", 0, 1, "", 0, 0, 0, 0, 0, 0]]})
    with pytest.raises(InputError, match="no record of the trace matches the code"):
        att.read(tmp_path)


def test_no_wave_is_an_error(tmp_path):
    folder = write_trace(tmp_path, [], [])
    for path in (tmp_path, folder, next(tmp_path.glob("stats_*"))):
        with pytest.raises(InputError, match=r"no wave was traced.*shader_engine_mask"):
            att.read(path)


@pytest.mark.parametrize("name", ["code.json", "filenames.json", "occupancy.json", WAVE_FILE])
@pytest.mark.parametrize(
    "damage",
    [lambda text: "", lambda text: text[: len(text) // 2], lambda text: "[" * 200_000, lambda text: "x,y\n1,2\n"],
)
def test_a_damaged_file_is_named(tmp_path, name, damage):
    path = write_trace(tmp_path) / name
    path.write_text(damage(path.read_text()))
    with pytest.raises(InputError, match=f"{name} is cut short or damaged"):
        _ = only(tmp_path).trace


@pytest.mark.parametrize("record", ["[110,4,6,10]", "[110,4,-6,10,1]", '[110,"x",6,10,1]', "[1e99,4,6,10,1]", "7"])
def test_a_damaged_record_is_refused(tmp_path, record):
    path = write_trace(tmp_path) / WAVE_FILE
    path.write_text(path.read_text().replace("[110,4,6,10,1]", record))
    with pytest.raises(InputError, match=WAVE_FILE):
        _ = only(tmp_path).trace


def test_a_stats_csv_cut_short_is_never_read_as_whole(tmp_path):
    write_trace(tmp_path / "capture")
    text, path = next(tmp_path.rglob("stats_*")).read_text(), tmp_path / "cut.csv"
    path.write_text(text[: text.index("s_barrier") + 11])
    with pytest.raises(InputError, match=r"cut\.csv is cut short.*line 6"):
        att.read(path)
    path.write_text("".join(text.splitlines(keepends=True)[:5]))
    assert "cut short" in att.read(path).notes[0]


def test_other_files_are_not_claimed(tmp_path):
    folder = write_trace(tmp_path / "capture")
    (tmp_path / "other").mkdir()
    (tmp_path / "other/code.json").write_text('{"code": "print(1)"}')
    assert att.read(tmp_path / "other") is None
    assert att.read(tmp_path / "capture/node/1_agent_info.csv") is None
    with pytest.raises(InputError, match="whole folder"):
        att.read((folder / WAVE_FILE).rename(tmp_path / "other/wave"))


@pytest.fixture
def no_decoder(monkeypatch):
    monkeypatch.setitem(sys.modules, decoder.PACKAGE, None)


def test_without_the_decoder_a_raw_file_gets_a_remedy_and_its_stats_still_read(tmp_path, no_decoder):
    shutil.rmtree(write_trace(tmp_path))
    (raw := tmp_path / "node/1_7_shader_engine_0_1.att").write_bytes(b"\x01" * 64)
    with pytest.raises(InputError, match=r"raw thread trace.*rocprof_trace_decoder.*ui_output_"):
        att.read(raw)
    assert "decoder was not found" in att.read(tmp_path).notes[0]


def test_many_short_waves_add_up_and_a_damaged_one_is_named(tmp_path):
    folder = write_trace(tmp_path, waves=scale_waves() * 20)
    assert only(folder).trace.cycles == {part: 20 * cycles for part, cycles in SCALE_CYCLES.items()}
    victim = sorted(folder.glob("se0_*_wv7.json"))[0]
    victim.write_text(victim.read_text().replace("[[", "[[1,", 1))
    with pytest.raises(InputError, match=victim.name):
        _ = only(folder).trace


def test_early_wave_files_name_neither_their_engine_nor_their_unit(tmp_path):
    for path in write_trace(tmp_path, old=True).glob("se0_*.json"):
        document = json.loads(path.read_text())
        del document["wave"]["cu"]
        write_json(path, {**document, "name": "SE"})
    trace = only(tmp_path).trace
    assert (trace.wave_count, trace.cycles, set(trace.waves["engine"])) == (2, SCALE_CYCLES, {0})


def test_named_stats_win_over_the_folder_of_another_run(tmp_path):
    name = f"stats_{write_trace(tmp_path / 'new', waves=scale_waves()[:1]).name}.csv"
    folder = write_trace(tmp_path / "old")
    profile = att.read(Path(shutil.copy(tmp_path / "new" / name, folder.parent)))
    assert profile.measurements[0].trace.wave_count == 1
    assert f"{folder.name} was left out" in profile.notes[0]


def test_what_a_folder_holds_of_other_dispatches_or_runs_is_named(tmp_path):
    folder = write_trace(tmp_path)
    shutil.copy(folder / WAVE_FILE, folder / "se0_sm3_sl0_wv9.json")
    shutil.rmtree(write_trace(tmp_path, dispatch=2))
    (tmp_path / "node/1_7_shader_engine_0_3.att").write_bytes(b"raw")
    notes = " ".join(read_capture(tmp_path).notes)
    assert all(name in notes for name in ("wv9.json", "dispatch_2.csv", "engine_0_3.att"))


def test_appended_stats_are_refused(tmp_path):
    stats = tmp_path / f"stats_{write_trace(tmp_path).name}.csv"
    (both := tmp_path / "both.csv").write_text(stats.read_text() * 2)
    with pytest.raises(InputError, match="several runs, appended"):
        att.read(both)

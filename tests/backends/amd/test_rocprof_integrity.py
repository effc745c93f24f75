"""Tables that were cut, appended to each other, or saved again by a spreadsheet."""

import pytest
from support.rocprof_files import (
    EPOCH,
    Copy,
    Launch,
    Sample,
    write_copies,
    write_counters,
    write_json,
    write_samples,
    write_stats,
    write_trace,
)

from stallwise.backends import csv_blocks
from stallwise.backends.amd.rocprof import read
from stallwise.profiles.merge import read_profile
from stallwise.schemas.errors import InputError

LATER = EPOCH + 5 * 10**9
LONG = "Dispatch_Id,Process_Id,Grid_Size,Kernel_Name,Workgroup_Size,Counter_Name,Counter_Value\n"
WIDE = "Index,KernelName,grd,wgr,SQ_WAVES\n"
STATS = "Name,Calls,TotalDurationNs,AverageNs,Percentage,MinNs,MaxNs\n"


def saved(tmp_path, text):
    (path := tmp_path / "table.csv").write_text(text)
    return path


def said(profile):
    return " ".join(profile.notes)


def waves(profile):
    return [each.counters.waves for each in profile.measurements if each.launch is not None]


@pytest.mark.parametrize(
    "whole",
    [LONG + "1,7,65536,add,64,SQ_WAVES,1024\n", WIDE + "0,add,65536,64,1024\n", STATS + "add,2,900,450,100,400,500\n"],
)
def test_a_last_value_without_a_line_end_may_be_cut(tmp_path, whole):
    assert "cut short" not in said(read(saved(tmp_path, whole)))
    assert "table.csv has no line end" in said(read(saved(tmp_path, whole[:-2])))


def test_a_last_cell_that_cannot_be_a_stump_gets_no_warning(tmp_path):
    path = write_counters(tmp_path / "c.csv", [Launch(n, counters={"SQ_WAVES": 32}) for n in (1, 2)])
    assert "cut short" not in said(read(saved(tmp_path, path.read_text().rstrip())))


def test_a_cut_in_a_further_pass_is_named(tmp_path):
    write_trace(tmp_path / "1_kernel_trace.csv", [Launch(1, "add", blocks=1024, block=64)])
    saved(tmp_path, LONG + "1,7,65536,add,64,SQ_WAVES,10")
    assert "table.csv has no line end" in said(read(tmp_path))


def test_statistics_cut_between_rows_are_known_by_their_shares(tmp_path):
    lines = write_stats(tmp_path / "s.csv", ("a", 1, 500), ("b", 1, 300), ("c", 1, 200)).read_text().splitlines(True)
    assert "hold 80% of their run's time" in said(read(saved(tmp_path, "".join(lines[:-1]))))


def test_statistics_give_their_longest_launch(tmp_path):
    launches = read(saved(tmp_path, STATS + "add,10,9000,900,90,100,8100\nfill,2,1000,500,10,,\n")).launches
    assert launches["longest_us"].fillna(-1).tolist() == [8.1, -1]


def appended(tmp_path, first, second, header=True):
    return saved(tmp_path, first.read_text() + "".join(second.read_text().splitlines(True)[not header :]))


@pytest.mark.parametrize("header", [True, False])
def test_appended_traces_are_separate_runs(tmp_path, header):
    first = write_trace(tmp_path / "a", [Launch(1), Launch(2)])
    second = write_trace(tmp_path / "b", [Launch(n, ns=3000) for n in (1, 2, 3)], LATER)
    profile = read_profile(appended(tmp_path, first, second, header))
    assert profile.launches.groupby("process")["duration_us"].sum().tolist() == [2, 9]
    assert "holds 2 runs" in said(profile) and profile.launches["rank"].isna().all()


def test_appended_counters_of_one_process_id_are_both_read_and_never_summed(tmp_path):
    text = "".join(f"{LONG}1,7,65536,add,64,SQ_WAVES,{count}\n" for count in (1024, 512))
    profile = read(saved(tmp_path, text))
    assert waves(profile) == [1024, 512] and "holds 2 runs" in said(profile)


def test_counters_appended_without_a_header_keep_the_first_run_and_say_so(tmp_path):
    rows = "".join(f"{n},7,65536,add,64,SQ_WAVES,{count}\n" for count in (1024, 512) for n in (1, 2))
    profile = read(saved(tmp_path, LONG + rows))
    assert waves(profile) == [1024, 1024] and "Only the first run" in said(profile)


def test_a_header_on_every_page_opens_no_run(tmp_path):
    first, second = (write_trace(tmp_path / str(n), [Launch(n)]) for n in (1, 2))
    profile = read(appended(tmp_path, first, second))
    assert (len(profile.launches), profile.notes) == (2, [])


@pytest.mark.parametrize(
    "write", [lambda path: write_stats(path, ("add", 2, 100)), lambda path: write_samples(path, [Sample(1)])]
)
def test_appended_statistics_and_samples_are_named(tmp_path, write):
    path = write(tmp_path / "a")
    assert "appended" in said(read(appended(tmp_path, path, path)))


@pytest.mark.parametrize(
    "write", [lambda path: write_json(path, [Launch(1)]), lambda path: write_copies(path, [Copy(1, 0, 2)])]
)
def test_runs_that_cannot_be_told_apart_are_refused(tmp_path, write):
    path = write(tmp_path / "a")
    with pytest.raises(InputError, match="several runs, appended"):
        read(appended(tmp_path, path, path))


def test_an_appended_table_of_other_counters_is_refused(tmp_path):
    text = WIDE + "0,add,64,64,1\n" + WIDE.replace("SQ_WAVES", "SQ_INSTS") + "0,add,64,64,90\n"
    with pytest.raises(InputError, match="line 3 is the header of another table"):
        read(saved(tmp_path, text))


@pytest.mark.parametrize(
    "text",
    [
        STATS + 'add,1.000,2.500.000,"2.500,00",100,2.000,3.000\n',
        STATS + 'add,"1,000","2,500,000","2,500.00",100,"2,000","3,000"\n',
        STATS.replace(",", ";") + "add;1.000;2.500.000;2.500,00;100;2.000;3.000\n",
        STATS.replace(",", ";") + "add;1 000;2 500 000;2 500,00;100;2 000;3 000\n",
    ],
)
def test_statistics_in_any_locale(tmp_path, text):
    launches = read(saved(tmp_path, text)).launches
    assert launches[["calls", "duration_us", "longest_us"]].values.tolist() == [[1000, 2500, 3]]


def test_a_count_takes_the_files_decimal_mark(tmp_path):
    profile = read(saved(tmp_path, LONG + "1,7,1.048.576,add,1.024,SQ_WAVES,16.384\n"))
    assert (waves(profile), profile.launches["block"][0]) == ([16384], "1024,1,1")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (LONG + "1,7,65.536,add,64,SQ_WAVES,1.024\n", "65.536 in column grid_size.*thousands"),
        (LONG.replace(",", ";") + "1;7;65536;add;64;SQ_WAVES;1.024.000.000\n", "decimal points for thousands"),
    ],
)
def test_numbers_that_would_be_misread_are_refused(tmp_path, text, cause):
    with pytest.raises(InputError, match=cause):
        read(saved(tmp_path, text))


def test_durations_outlast_rounded_timestamps(tmp_path):
    text = "Index,KernelName,grd,wgr,BeginNs,EndNs,DurationNs\n0,add,64,64,1.23E+15,1.23E+15,5500\n"
    profile = read(saved(tmp_path, text))
    assert profile.launches["duration_us"].tolist() == [5.5] and "only durations are known" in said(profile)


def test_a_rounded_count_is_named(tmp_path):
    assert "as in 1.23E+11" in said(read(saved(tmp_path, WIDE + "0,add,64,64,1.23E+11\n")))


@pytest.mark.parametrize("mask", ["1.84467E+19", "18446744073709500000"])
def test_a_rounded_mask_gives_no_lanes(tmp_path, mask):
    text = write_samples(tmp_path / "s.csv", [Sample(1)]).read_text().replace(str(2**64 - 1), mask)
    profile = read(saved(tmp_path, text))
    assert profile.measurements[0].code.instructions["active_lanes"].isna().all()
    assert "active lanes are unknown" in said(profile)


def test_a_system_file_in_another_locale(tmp_path):
    (tmp_path / "sysinfo.csv").write_text("gpu_arch;cu_per_gpu;max_sclk;hbm_bw\n;-;-;-\ngfx942;304,0;2.100;5.324,8\n")
    device = read(saved(tmp_path, WIDE + "0,add,64,64,1\n")).device
    assert (device.units, device.max_clock_mhz, device.peak_gbps) == (304, 2100, 5324.8)


@pytest.mark.parametrize("change", [str.rstrip, "```csv\n{}```\n".format], ids=["no last line end", "code fence"])
def test_a_trace_as_it_is_pasted(tmp_path, change):
    text = write_trace(tmp_path / "t", [Launch(1), Launch(2)]).read_text()
    profile = read(saved(tmp_path, change("".join(line.rpartition(",")[0] + "\n" for line in text.splitlines()))))
    assert (len(profile.launches), profile.notes) == (2, [])


@pytest.mark.parametrize("block_bytes", [30, 1 << 20])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_other_text_among_the_rows_is_quoted_with_its_line(tmp_path, monkeypatch, block_bytes, end):
    monkeypatch.setattr(csv_blocks, "BLOCK_BYTES", block_bytes)
    text = "Run 3\n" + WIDE + "".join(f"{n},add,64,64,1\n\n" for n in range(5)) + "Done\n"
    with pytest.raises(InputError, match=r"line 13 has 1 cells.*'Done'.*other text"):
        read(saved(tmp_path, text.replace("\n", end)))


@pytest.mark.parametrize("block_bytes", [30, 1 << 20])
def test_edited_rows_keep_their_order(tmp_path, monkeypatch, block_bytes):
    monkeypatch.setattr(csv_blocks, "BLOCK_BYTES", block_bytes)
    rows = '0,add(int, int),64,64,1\n# checked\n1,fill,64,64,2,,\n,,,,\n2, "mix(a, b)",64,64,3\n3,é,64,64,4\n'
    profile = read(saved(tmp_path, WIDE + rows + WIDE + "0,again,64,64,5\n"))
    assert list(profile.launches["kernel"]) == ["add(int, int)", "fill", "mix(a, b)", "é", "again"]
    assert waves(profile) == [1, 2, 3, 4, 5] and "holds 2 runs" in said(profile)


def test_a_sample_that_was_cut_inside_its_timestamp_is_refused(tmp_path):
    text = write_samples(tmp_path / "s.csv", [Sample(1)] * 20).read_text()
    with pytest.raises(InputError, match=r"line 22 .* cut short"):
        read(saved(tmp_path, text + "17000"))

import csv
import sqlite3

import pandas as pd
import pytest
from support.rocprof_files import (
    Launch,
    Sample,
    write_agents,
    write_counters,
    write_database,
    write_json,
    write_samples,
    write_stats,
    write_trace,
)

from stallwise.backends import csv_blocks
from stallwise.backends.amd.rocprof import files, json_samples, read
from stallwise.schemas.errors import InputError
from stallwise.schemas.profile import UNKNOWN_KERNEL, Frame

LAUNCHES = [Launch(2, "fill", ns=1001), Launch(1, ns=5003), Launch(3, ns=7000)]
SAMPLES = [
    *[Sample(1, comment="math.h:7 -> gemm.hip:20")] * 3,
    Sample(3, "v_add_f32 v0, v1, v2", None, mask=0xFFFF, offset=264),
    Sample(3, "v_add_f32 v0, v1, v2", "ARBITER_NOT_WIN", offset=264),
    Sample(0, "", "BARRIER_WAIT"),
    Sample(0, "", None),
]


def write_csv_trace(path, launches):
    write_agents(path.with_name("r_agent_info.csv"))
    return write_trace(path.with_name("r_kernel_trace.csv"), launches)


def write_csv_counters(path, launches):
    write_agents(path.with_name("r_agent_info.csv"))
    return write_counters(path.with_name("r_counter_collection.csv"), launches)


def codes(profile):
    return {each.kernel: each.code for each in profile.measurements if each.code}


@pytest.mark.parametrize("write", [write_csv_trace, write_json, write_database])
def test_a_trace_reads_alike_in_every_format(tmp_path, write):
    profile = read(write(tmp_path / "any name é?#", LAUNCHES))
    launches = profile.launches
    assert list(launches["kernel"]) == ["gemm(float*, int)", "fill", "gemm(float*, int)"]
    assert list(launches["duration_us"]) == [5.003, 1.001, 7.0]
    assert list(launches["start_us"]) == [0, 1000, 2000]
    assert (launches["grid"][0], launches["block"][0]) == ("4,2,1", "256,1,1")
    assert (profile.device.arch, profile.device.units, profile.notes) == ("gfx942", 304, [])
    resources = profile.measurements[0].counters
    assert (resources.registers_per_thread, resources.occupancy_limit_pct, resources.raw) == (128, 50, {})


@pytest.mark.parametrize("write", [write_csv_counters, write_json, write_database])
def test_counters_read_alike_in_every_format(tmp_path, write):
    launches = [Launch(n, counters={"SQ_WAVES": 32 * n, "WRITE_SIZE": 1.5}) for n in (1, 2)]
    profile = read(write(tmp_path / "capture", launches))
    counted = [each for each in profile.measurements if each.launch is not None]
    assert [(each.counters.waves, each.counters.written_bytes) for each in counted] == [(32, 1536), (64, 1536)]
    assert len(profile.launches) == 2
    assert profile.launches["start_us"].isna().all()


@pytest.mark.parametrize("layout", ["csv", {}, {"indent": 2}, {"sort_keys": True}])
def test_samples_are_summed_by_kernel_and_instruction(tmp_path, monkeypatch, layout):
    monkeypatch.setattr(csv_blocks, "BLOCK_BYTES", 400)
    monkeypatch.setattr(json_samples, "BLOCK_BYTES", 1500)
    if layout == "csv":
        write_trace(tmp_path / "r_kernel_trace.csv", LAUNCHES)
        path = write_samples(tmp_path / "r_pc_sampling_stochastic.csv", SAMPLES)
    else:
        path = write_json(tmp_path / "r_results.json", LAUNCHES, SAMPLES, **layout)
    found = codes(read(path))
    gemm, unknown = found["gemm(float*, int)"], found[UNKNOWN_KERNEL].sampling
    rows = gemm.instructions
    assert rows[["samples", "issued_samples", "active_lanes"]].values.tolist() == [[3, 0, 64], [2, 1, 40]]
    assert list(rows["address"]) == ([None, None] if layout == "csv" else [256, 264])
    assert rows["frames"][0] == (Frame("math.h", 7), Frame("gemm.hip", 20))
    assert gemm.stalls.to_dict("list") == {"WAITCNT": [3, 0], "ARBITER_NOT_WIN": [0, 1]}
    assert (gemm.stall_kinds["WAITCNT"], gemm.sampling.instruction_types) == ("memory", {"VALU": 1})
    assert (unknown.undecoded_samples, unknown.undecoded_issued_samples) == (2, 1)
    assert unknown.undecoded_stalls == {"BARRIER_WAIT": 1}


def test_host_trap_samples_have_no_stalls(tmp_path):
    code = codes(read(write_samples(tmp_path / "s.csv", SAMPLES, stochastic=False)))[UNKNOWN_KERNEL]
    assert (code.sampling.method, code.stalls, list(code.instructions["samples"])) == ("host_trap", None, [3, 2])
    assert code.instructions["issued_samples"].isna().all()


def test_statistics_stand_for_many_launches(tmp_path):
    launches = read(write_stats(tmp_path / "s.csv", ("hipKernel(int)", 10, 5000), ("fill.kd", 1, 100))).launches
    assert launches[["kernel", "calls", "duration_us"]].values.tolist() == [["hipKernel(int)", 10, 5], ["fill", 1, 0.1]]


@pytest.mark.parametrize(("name", "row"), [("x", "hipMalloc"), ("x", "HIP_API"), ("r_marker_api_stats.csv", "step")])
def test_api_statistics_are_refused(tmp_path, name, row):
    with pytest.raises(InputError, match="API calls"):
        read(write_stats(tmp_path / name, (row, 1, 100)))


def test_old_statistics_with_unquoted_names(tmp_path):
    path = tmp_path / "results.stats.csv"
    path.write_text("Name,Calls,TotalDurationNs,AverageNs,Percentage\nadd(float*, int) [clone .kd],2,4000,2000,100.0\n")
    assert read(path).launches[["kernel", "calls"]].values.tolist() == [["add(float*, int)", 2]]


def test_legacy_times_that_begin_before_the_dispatch_are_dropped(tmp_path):
    path = tmp_path / "results.csv"
    path.write_text("Index,KernelName,grd,wgr,SQ_WAVES,DispatchNs,BeginNs,EndNs\n0,add.kd,512,256,8,500,100,600\n")
    profile = read(path)
    assert pd.isna(profile.launches["duration_us"][0])
    assert profile.measurements[0].counters.waves == 8
    assert "begin before" in profile.notes[0]


def test_a_wide_merge_with_its_system_file(tmp_path):
    (tmp_path / "sysinfo.csv").write_text("hostname,gpu_model,gpu_arch,cu_per_gpu\nsecret,MI300X_A1,gfx942,304\n")
    (tmp_path / "pmc_perf.csv").write_text(
        "Dispatch_ID,Kernel_Name,GPU_ID,Grid_Size,Workgroup_Size,obj,SQ_WAVES,SQ_WAVES_1,TCC_HIT[0],TCC_HIT[1],"
        "TCC_MISS_sum,Start_Timestamp,End_Timestamp\n0,copy,2,512,256,0x7f,8,9,10,20,10,8.1097E+14,8.1097E+14\n"
    )
    profile = read(tmp_path / "pmc_perf.csv")
    assert profile.measurements[0].counters.raw == {"SQ_WAVES": 8, "TCC_HIT_sum": 30, "TCC_MISS_sum": 10}
    assert profile.device.name == "MI300X"
    assert "spreadsheet" in profile.notes[0]


def semicolons(text):
    return "".join(";".join(cell.replace(".", ",") for cell in row) + "\n" for row in csv.reader(text.splitlines()))


SAVED = {
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "bom": lambda text: "\ufeff" + text,
    "title": lambda text: 'Résumé of "run 3\nprogram output, more\n' + text,
    "blank rows": lambda text: text.replace("\n", "\n\n \n" + "," * 14 + "\n"),
    "empty cells": lambda text: text + "," * 14 + "\n",
    "lower case": lambda text: text.replace("Kernel_Name", "kernel_name"),
    "spaces": lambda text: text.replace('",', '", '),
    "semicolons": semicolons,
    "header twice": lambda text: text + text.splitlines()[0],
}


@pytest.mark.parametrize("change", SAVED.values(), ids=SAVED)
def test_files_as_people_save_them(tmp_path, change):
    path = write_counters(tmp_path / "c", [Launch(1, ns=5003, counters={"FETCH_SIZE": 10.25})])
    path.write_text(change(path.read_text()), newline="", encoding="utf-8")
    profile = read(path)
    assert profile.launches[["kernel", "duration_us"]].values.tolist() == [["gemm(float*, int)", 5.003]]
    assert profile.measurements[0].counters.read_bytes == 10496


@pytest.mark.parametrize(
    ("write", "damage", "cause"),
    [
        (write_trace, lambda data: data[:-30], "line 4 .* cut short"),
        (write_trace, lambda data: data.splitlines(keepends=True)[0], "no rows"),
        (write_trace, lambda data: data[:40], "cut short inside its header"),
        (write_trace, lambda data: data.replace(b",256,", b",many,"), "where a number belongs"),
        (write_trace, lambda data: data.replace(b"1700000000001005004", b"17"), "ends before it starts"),
        (write_trace, lambda data: b"", "empty"),
        (write_json, lambda data: data[:-900], "cut short"),
        (write_json, lambda data: b'{"rocprofiler-sdk-tool":[{"x":' + b"[" * 100_000, "nested"),
        (write_json, lambda data: b'{"rocprofiler-sdk-tool":{}}', "not laid out"),
        (write_json, lambda data: b'{"rocprofiler-sdk-tool":[{}]}', "no kernel dispatch"),
        (write_database, lambda data: data[:9000], "cut short"),
    ],
)
def test_damage_is_named(tmp_path, write, damage, cause):
    path = write(tmp_path / "r_kernel_trace.csv", LAUNCHES)
    path.write_bytes(damage(path.read_bytes()))
    for given in (path, tmp_path):
        with pytest.raises(InputError, match=f"{given.name}.*{cause}"):
            read(given)


def test_samples_cut_short_are_never_read_as_whole(tmp_path):
    path = write_json(tmp_path / "r.json", LAUNCHES, SAMPLES)
    path.write_bytes(path.read_bytes()[:-400])
    with pytest.raises(InputError, match="cut short"):
        read(path)


@pytest.mark.parametrize("content", [b"", b"x,y\n1,2\n", b"[" * 200_000, b'{"traceEvents": []}', bytes(range(256))])
def test_foreign_files_are_not_ours(tmp_path, content):
    (tmp_path / "file.csv").write_bytes(content)
    assert (read(tmp_path / "file.csv"), read(tmp_path)) == (None, None)


def test_a_folder_of_too_many_files_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_FILES", 1)
    write_csv_trace(tmp_path / "r", LAUNCHES)
    with pytest.raises(InputError, match="over 1 files"):
        read(tmp_path)


def test_a_database_is_not_changed_and_its_environment_is_not_read(tmp_path, monkeypatch):
    path = write_database(tmp_path / "r_results.db", LAUNCHES)
    before, connect, columns = path.read_bytes(), sqlite3.connect, set()

    def watched(*arguments, **options):
        database = connect(*arguments, **options)
        database.set_authorizer(lambda action, table, column, *_: columns.add(column) or sqlite3.SQLITE_OK)
        return database

    monkeypatch.setattr(sqlite3, "connect", watched)
    read(path)
    assert "dispatch_id" in columns and "environment" not in columns
    assert path.read_bytes() == before


def test_a_spreadsheets_total_is_no_kernel(tmp_path):
    path = write_stats(tmp_path / "s.csv", ("a", 2, 1000), ("b", 3, 1000), ("Total", 5, 2000))
    assert list(read(path).launches["kernel"]) == ["a", "b"]


def test_a_column_of_remarks_is_no_counter(tmp_path):
    path = tmp_path / "results.csv"
    path.write_text("Index,KernelName,grd,wgr,SQ_WAVES,Remarks\n0,add,512,256,8,checked\n")
    assert read(path).measurements[0].counters.raw == {"SQ_WAVES": 8}


@pytest.mark.parametrize("write", [write_counters, write_json])
def test_a_derived_counter_that_divided_by_zero_is_absent(tmp_path, write):
    path = write(tmp_path / "capture", [Launch(1, counters={"SQ_WAVES": 8, "L2CacheHit": float("nan")})])
    assert read(path).measurements[0].counters.raw == {"SQ_WAVES": 8}


@pytest.mark.parametrize(
    "change",
    [
        lambda text: text.rstrip(),
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: text.replace("\n", "\n\n", 3),
        lambda text: text.replace("1700000000000000001", "17", 3).replace("17,", "1700000000000000001,", 1),
    ],
    ids=["no last newline", "crlf", "cr", "blank lines", "timestamps of several widths"],
)
def test_equal_samples_are_each_counted(tmp_path, change):
    path = write_samples(tmp_path / "s.csv", SAMPLES * 3)
    path.write_text(change(path.read_text()), newline="")
    code = codes(read(path))[UNKNOWN_KERNEL]
    assert (list(code.instructions["samples"]), code.sampling.undecoded_samples) == ([9, 6], 6)


@pytest.mark.parametrize(("other", "suspect"), [(0, ["MemUnitBusy"]), (40, [])])
def test_a_small_kernels_zero_stands_where_the_counter_works_for_another(tmp_path, other, suspect):
    launches = [Launch(1, counters={"MemUnitBusy": 0}), Launch(2, counters={"MemUnitBusy": other})]
    assert read(write_counters(tmp_path / "c.csv", launches)).measurements[0].counters.suspect_zeros == suspect

"""Nsight Systems' SQLite export, report and CSV."""

import csv
import gzip
import io
import json
import os
import shlex
import sqlite3
import sys
from contextlib import closing

import pytest

import stallwise
from stallwise.backends import sqlite
from stallwise.backends.nvidia import nsys
from stallwise.backends.registry import companions, read_capture
from stallwise.schemas.errors import InputError
from stallwise.schemas.timeline import Tensor

STRINGS = [
    "TOKEN=secret",
    "gemm(float*)",
    "_Z4gemmPf",
    "cudaLaunchKernel_v7000",
    "cudaGraphLaunch_v10000",
    "flush",
    "step",
    "epoll_wait",
]
_, GEMM, MANGLED, LAUNCH, GRAPH_LAUNCH, FLUSH, STEP, EPOLL = range(len(STRINGS))
WORK = "start end globalPid deviceId streamId correlationId"
COLUMNS = {
    "CUPTI_ACTIVITY_KIND_KERNEL": f"{WORK} demangledName mangledName gridX gridY gridZ blockX blockY blockZ",
    "CUPTI_ACTIVITY_KIND_MEMCPY": f"{WORK} bytes copyKind srcKind dstKind migrationCause",
    "CUPTI_ACTIVITY_KIND_MEMSET": f"{WORK} bytes",
    "CUPTI_ACTIVITY_KIND_GRAPH_TRACE": f"{WORK} graphId",
    "CUPTI_ACTIVITY_KIND_RUNTIME": "start end globalTid correlationId nameId",
    "NVTX_EVENTS": "start end globalTid eventType text textId domainId",
    "PROFILER_OVERHEAD": "start end globalTid nameId",
    "TARGET_INFO_GPU": "id name smCount computeMajor computeMinor memoryBandwidth",
    "TARGET_INFO_CUDA_DEVICE": "pid cudaId gpuId",
    "TARGET_INFO_SESSION_START_TIME": "utcEpochNs",
    "DIAGNOSTIC_EVENT": "text severity",
    "OSRT_API": "start end globalTid nameId",
    "MPI_RANKS": "globalTid rank",
    "StringIds": "id value",
}


def gid(process=7, thread=0):
    return (1 << 56) | (process << 24) | thread


def kernel(start, correlation=1, process=7, device=0, ns=1000):
    return [start, start + ns, gid(process), device, 3, correlation, GEMM, MANGLED, 4, 2, 1, 128, 1, 1]


def write(path, **tables):
    """A table is named by the end of its name."""
    tables = {"KERNEL": [kernel(1000)], "StringIds": list(enumerate(STRINGS)), **tables}
    with closing(sqlite3.connect(path)) as database, database:
        for short, rows in tables.items():
            name = next(name for name in COLUMNS if name.endswith(short))
            columns = COLUMNS[name].split()
            database.execute(f"CREATE TABLE {name} ({', '.join(f'`{column}`' for column in columns)})")
            padded = [[*row, *[None] * (len(columns) - len(row))] for row in rows]
            database.executemany(f"INSERT INTO {name} VALUES ({', '.join('?' * len(columns))})", padded)
    return path


@pytest.fixture
def export(tmp_path):
    return lambda **tables: read_capture(write(tmp_path / "a report?.sqlite", **tables))


def test_kernels_join_the_calls_of_their_own_process(export):
    profile = export(
        KERNEL=[kernel(5000, process=8, device=1), kernel(2000), kernel(9000, correlation=2)],
        RUNTIME=[[300, 400, gid(8, 81), 1, LAUNCH], [100, 200, gid(7, 71), 1, LAUNCH]],
    )
    ops, calls = profile.timeline.gpu_ops, profile.timeline.calls
    assert ops[["process", "device", "call", "launch"]].values.tolist() == [[7, 0, 0, 0], [8, 1, 1, 1], [7, 0, -1, 2]]
    assert calls[["name", "kind", "thread"]].values.tolist() == [["cudaLaunchKernel", "launch", n] for n in (71, 81)]
    assert profile.launches.loc[0, ["grid", "block", "duration_us"]].tolist() == ["4,2,1", "128,1,1", 1]
    assert profile.symbols == {"gemm(float*)": "_Z4gemmPf"}


def test_copies_sets_and_whole_graphs(export):
    def work(start):
        return [start, start + 10, gid(), 0, 3, start]

    copies = [[*work(10), 64, 1, 0, 2], [*work(20), 32, 2, 2, 1], [*work(30), 16, 8, 2, 2]]
    calls = [[1, 2, gid(7, 71), 50, GRAPH_LAUNCH]]
    profile = export(KERNEL=[], MEMCPY=copies, MEMSET=[[*work(40), 4]], GRAPH_TRACE=[[*work(50), 2]], RUNTIME=calls)
    assert profile.timeline.gpu_ops[["kind", "bytes", "direction", "pageable", "call"]].fillna(-1).values.tolist() == [
        ["copy", 64, "to_device", 1, -1],
        ["copy", 32, "to_host", 0, -1],
        ["copy", 16, "on_device", -1, -1],
        ["set", 4, -1, -1, -1],
        ["graph", -1, -1, -1, 0],
    ]
    assert profile.launches.empty and "--cuda-graph-trace=node" in profile.notes[0]


def test_ranges_and_pytorchs_operators(export):
    main, autograd = gid(7, 71), gid(7, 72)
    marks = [
        [0, 900, main, 59, None, STEP],
        [5, 800, main, 59, "ProfilerStep#3, op_id = 1", None],
        [6, None, main, 34, "a mark", None],
        [10, 90, main, 59, "aten::linear, seq = 4, op_id = 2, sizes = [[8, 16], []]", None],
        [20, 40, main, 59, "aten::addmm, seq = 4, op_id = 3", None],
        [100, 200, autograd, 59, "autograd::engine::evaluate_function: AddmmBackward0, op_id = 4", None],
        [110, 190, autograd, 59, "AddmmBackward0, seq = 4, op_id = 5", None],
    ]
    calls = [[25, 30, main, 1, LAUNCH], [50, 60, main, 2, LAUNCH], [120, 130, main, 3, LAUNCH]]
    timeline = export(NVTX_EVENTS=marks, RUNTIME=calls).timeline
    assert timeline.ranges["name"].tolist() == ["step", "ProfilerStep#3"]
    assert timeline.operators[["parent", "forward"]].values.tolist() == [[-1, -1], [0, -1], [-1, 1], [2, -1]]
    assert timeline.operators.loc[0, ["name", "inputs"]].tolist() == ["aten::linear", (Tensor((8, 16)), None)]
    assert timeline.calls["operator"].tolist() == [1, 0, -1]


def test_only_overhead_on_the_programs_threads_is_a_pause(export):
    overhead = [[10, 20, gid(7, 71), FLUSH], [30, 40, gid(7, 99), FLUSH]]
    timeline = export(RUNTIME=[[1, 2, gid(7, 71), 1, LAUNCH]], PROFILER_OVERHEAD=overhead).timeline
    assert timeline.pauses[["start_ns", "end_ns", "name"]].values.tolist() == [[10, 20, "flush"]]


def test_the_device_is_the_one_that_the_process_used(export):
    gpus = [[0, "NVIDIA T4", 40, 7, 5, 320 * 10**9], [1, "NVIDIA H100", 132, 9, 0, 3352 * 10**9]]
    device = export(INFO_GPU=gpus, CUDA_DEVICE=[[7, 0, 1]]).device
    assert (device.name, device.arch, device.units, device.peak_gbps) == ("NVIDIA H100", "sm_90", 132, 3352)


@pytest.mark.parametrize("times", [[5000, 0], [5000, None], [None, 6000], [5000, 5000], [0, 7 * 10**9]])
def test_a_kernel_without_times_is_a_launch_without_a_duration(export, times):
    profile = export(KERNEL=[[*times, *kernel(1)[2:]], kernel(7 * 10**9)])
    assert profile.launches["duration_us"].fillna(-1).tolist() == [1, -1]
    assert len(profile.timeline.gpu_ops) == 1 and "1 records" in profile.notes[0]


def test_only_a_certain_loss_of_records_is_passed_on(export):
    said = ["Not all CUDA events might have been collected.", *["Number of incomplete CUPTI events dropped: 21."] * 2]
    (note,) = export(DIAGNOSTIC_EVENT=[[text] for text in said]).notes
    assert "dropped 42 records" in note


def test_dropped_records_make_the_time_after_the_last_kernel_lost(export):
    calls = [[100 * n, 100 * n + 5000 * (n - 1), gid(7, 71), n, LAUNCH] for n in (1, 2)]
    said = [["CUPTI dropped 1,200 records."]]
    profile = export(RUNTIME=calls, DIAGNOSTIC_EVENT=said)
    assert profile.timeline.lost[["start_ns", "end_ns", "process"]].values.tolist() == [[2000, 5200, 7]]
    assert "1200 records" in profile.notes[0]


def test_an_export_without_work_quotes_its_warnings_and_no_setting(export):
    said = [[f"No {name} events collected.", 2] for name in "ABCD"]
    said += [["Launched with a-secret-argument", 1], ["Injection failed with TOKEN=secret word", 3]]
    said += [["Installed CUDA driver version (13.2) is not supported by this build of Nsight Systems.", 1]]
    with pytest.raises(InputError, match=r"version \(13\.2\).*Injection failed.*as new as the driver") as raised:
        export(KERNEL=[], DIAGNOSTIC_EVENT=said)
    assert "secret" not in str(raised.value)


def test_only_what_the_driver_moves_by_itself_is_a_migration(export):
    kinds = [[11, 7, 7, 2], [12, 0, 0, 4], [11, 7, 7, 1], [1, 0, 2]]
    copies = [[10 * n, 10 * n + 5, gid(), 0, 0, 0, 4096, *each] for n, each in enumerate(kinds, 1)]
    ops = export(KERNEL=[], MEMCPY=copies).timeline.gpu_ops
    assert ops[["migration", "pageable"]].fillna(-1).values.tolist() == [[1, -1], [1, -1], [0, -1], [0, 1]]


def test_ranges_are_named_by_their_domain_and_a_librarys_are_left_out(export):
    domains = [[0, None, gid(process), 75, name, None, 1] for process, name in ((7, "mine"), (8, "NCCL"))]
    ranges = [[5, 9, gid(7), 59, "inner", None, 1], [6, 9, gid(7), 59, "inner", None, 0]]
    ranges += [[7, 9, gid(8), 59, "ncclAllReduce", None, 1]]
    assert export(NVTX_EVENTS=domains + ranges).timeline.ranges["name"].tolist() == ["mine@inner", "inner"]


def test_long_waits_of_a_launching_thread_outside_cuda_are_host_spans(export):
    main, ms = gid(7, 71), 10**6
    waits = [[ms, 2 * ms, main, EPOLL], [2 * ms, 2 * ms + 50, main, EPOLL], [3 * ms, 4 * ms, main, FLUSH]]
    waits += [[ms, 9 * ms, gid(7, 72), EPOLL], [6 * ms, 7 * ms, main, EPOLL]]
    timeline = export(RUNTIME=[[5 * ms, 8 * ms, main, 1, LAUNCH]], OSRT_API=waits).timeline
    assert timeline.host_spans.values.tolist() == [[ms, 2 * ms, 7, 71, 0]]
    assert timeline.stacks == [((None, None, "epoll_wait"),)]


def test_a_wait_is_named_as_a_call_site_and_is_no_other_way_to_record(tmp_path):
    ms, main = 10**6, gid(7, 71)
    tables = {
        "KERNEL": [kernel(n * ms + 9000, n, ns=300_000) for n in range(1, 13)],
        "RUNTIME": [[n * ms, n * ms + 5000, main, n, LAUNCH] for n in range(1, 13)],
    }
    waits = [[n * ms + 400_000, n * ms + 900_000, main, EPOLL] for n in range(1, 13)]
    before, after = write(tmp_path / "a.sqlite", **tables, OSRT_API=waits), write(tmp_path / "b.sqlite", **tables)
    assert all(site.function or site.operator for site in stallwise.analyze_timeline(profile=before).call_sites)
    assert not stallwise.compare_profiles(before=before, after=after).warnings


@pytest.mark.parametrize(
    ("second", "tables", "ranks"),
    [
        (kernel(1000, process=8, device=3), {}, {7: 0, 8: 3}),
        (kernel(1000, process=8), {"MPI_RANKS": [[gid(7, 7), 5], [gid(8, 8), 4]]}, {7: 5, 8: 4}),
        (kernel(1000, process=8), {"CUDA_DEVICE": [[7, 0, 2], [8, 0, 1]]}, {7: 0, 8: 1}),
        (kernel(1000, process=8), {}, {}),
        (kernel(9000, process=8, device=1), {}, {}),
    ],
)
def test_ranks_in_one_export(export, second, tables, ranks):
    profile = export(KERNEL=[kernel(1000), second], **tables)
    assert (profile.timeline.ranks, len(profile.notes)) == (ranks, bool(ranks) and "MPI_RANKS" not in tables)


def test_ranks_in_a_folder_share_a_clock(tmp_path):
    for rank, epoch in enumerate((10**18 + 5000, 10**18)):
        write(tmp_path / f"job_rank{rank}.sqlite", START_TIME=[[epoch]], RUNTIME=[[1, 2, gid(7, 71), 1, LAUNCH]])
    profile = read_capture(tmp_path)
    assert profile.launches[["rank", "start_us"]].values.tolist() == [[1, 0], [0, 5]]
    assert profile.timeline.gpu_ops["call"].tolist() == [0, 1]
    write(tmp_path / "other.sqlite")
    with pytest.raises(InputError, match="holds 3 captures"):
        read_capture(tmp_path)


@pytest.mark.parametrize("missing", [1, 4096, 9000])
def test_a_cut_export_is_refused(tmp_path, missing):
    path = write(tmp_path / "cut.sqlite")
    path.write_bytes(path.read_bytes()[:-missing])
    with pytest.raises(InputError, match="cut short"):
        read_capture(path)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_cut_anywhere_in_an_export_is_named(tmp_path, pack):
    path = write(tmp_path / "cut.sqlite", KERNEL=[kernel(2000 * n, n) for n in range(1, 200)])
    data = pack(path.read_bytes())
    for keep in {*range(2, 120, 9), *range(512, len(data), 512), len(data) - 1}:
        path.write_bytes(data[:keep])
        with pytest.raises(InputError, match="cut short"):
            read_capture(path)
    path.write_bytes(data)
    assert len(read_capture(path).launches) == 199


def test_exports_joined_end_to_end_are_refused(tmp_path):
    path = write(tmp_path / "two.sqlite")
    path.write_bytes(path.read_bytes() * 2)
    with pytest.raises(InputError, match="several databases"):
        read_capture(path)


def test_an_export_that_is_still_open_is_read_with_its_log(tmp_path):
    path = write(tmp_path / "open.sqlite")
    with closing(sqlite3.connect(path, isolation_level=None)) as writer:
        writer.execute("PRAGMA journal_mode=wal")
        writer.execute("INSERT INTO CUPTI_ACTIVITY_KIND_KERNEL SELECT * FROM CUPTI_ACTIVITY_KIND_KERNEL")
        profile = read_capture(path)
        assert len(profile.launches) == 2 and "write-ahead log" in profile.notes[0]
        assert sqlite.log_of(path) in companions(path)
    assert (read_capture(path).notes, list(tmp_path.iterdir())) == ([], [path])


def test_ranks_that_are_empty_missing_or_of_another_time_are_named(tmp_path):
    for rank in (0, 3):
        write(tmp_path / f"job_rank{rank}.sqlite", START_TIME=[[10**18 + rank * 10**12]])
    (tmp_path / "job_rank1.sqlite").touch()
    empty, missing, apart = read_capture(tmp_path).notes
    assert "job_rank1.sqlite" in empty and "2 of the job's ranks" in missing and "separate runs" in apart


def test_what_a_folder_holds_beside_its_export_is_named(tmp_path):
    path = write(tmp_path / "run.sqlite")
    (report := tmp_path / "run.nsys-rep").write_bytes(b"report")
    assert read_capture(tmp_path).notes == []
    os.utime(report, (path.stat().st_mtime + 3600,) * 2)
    (tmp_path / "old").mkdir()
    write(tmp_path / "old/run.sqlite")
    (tmp_path / "mine.csv").write_text(CSV)
    unread, stale = read_capture(tmp_path).notes
    assert "mine.csv, old/run.sqlite" in unread and "older than its report" in stale
    assert read_capture(path).notes == []


def test_unusable_exports(export, tmp_path, monkeypatch):
    with pytest.raises(InputError, match="no CUDA kernel or copy"):
        export(KERNEL=[])
    with pytest.raises(InputError, match="made 1 launches: their records were lost"):
        read_capture(write(tmp_path / "lost.sqlite", KERNEL=[], RUNTIME=[[1, 2, gid(7, 71), 1, LAUNCH]]))
    with pytest.raises(InputError, match="wrong kind of value") as raised:
        read_capture(write(tmp_path / "text.sqlite", KERNEL=[["secret", *kernel(1)[1:]]]))
    assert "secret" not in str(raised.value)
    monkeypatch.setattr(sqlite, "MAX_ROWS", 1)
    with pytest.raises(InputError, match="over 1 rows"):
        read_capture(write(tmp_path / "long.sqlite", KERNEL=[kernel(1), kernel(2)]))


def test_other_formats_are_declined(tmp_path):
    with closing(sqlite3.connect(tmp_path / "other.sqlite")) as database:
        database.execute("CREATE TABLE kernels (name)")
    (tmp_path / "table.csv").write_text("Name,Calls\nk,1\n")
    assert [nsys.read(path) for path in (tmp_path, *tmp_path.iterdir())] == [None] * 3


# Its reports are databases behind a line of text, and it overwrites nothing.
NSYS = """
import argparse, sys
parser = argparse.ArgumentParser(allow_abbrev=False)
export = parser.add_subparsers(required=True).add_parser("export")
export.add_argument("--type", choices=["sqlite"], required=True)
export.add_argument("--output", required=True)
export.add_argument("report")
args = parser.parse_args()
title, _, database = open(args.report, "rb").read().partition(b"\\n")
if title != b"report":
    sys.exit("Exportation error: Version of the report is not supported")
open(args.output, "xb").write(database)
"""


def test_a_report_is_exported_where_nsys_is_installed(tmp_path, monkeypatch):
    (tools := tmp_path / "bin").mkdir()
    monkeypatch.setenv("PATH", str(tools))
    report = tmp_path / "-my $(run).nsys-rep"
    report.write_bytes(b"report\n" + write(tools / "source").read_bytes())
    with pytest.raises(InputError, match="not on PATH") as raised:
        read_capture(report)
    command = ["nsys", "export", "--type", "sqlite", "--output", str(report.with_suffix(".sqlite")), str(report)]
    assert shlex.split(str(raised.value).split("`")[1]) == command

    (tools / "nsys").write_text(f"#!{sys.executable}\n{NSYS}")
    (tools / "nsys").chmod(0o755)
    assert read_capture(report).launches["kernel"].tolist() == ["gemm(float*)"]
    assert set(tmp_path.iterdir()) == {tools, report}
    report.write_bytes(b"newer\n")
    with pytest.raises(InputError, match="Version of the report is not supported"):
        read_capture(report)


CSV = """Generating SQLite file report.sqlite from report.nsys-rep
Start (us),Duration (ns),CorrId,GrdX,GrdY,GrdZ,BlkX,BlkY,BlkZ,Bytes (MB),SrcMemKd,DstMemKd,Device,Ctx,Strm,Name
1.5,100,1,,,,,,,4.194,Pageable,Device,NVIDIA H100 (1),1,7,[CUDA memcpy Host-to-Device]
2.5,100,2,,,,,,,0.000,Device,Pinned,NVIDIA H100 (1),1,7,[CUDA memcpy DtoH]
3.5,100,3,,,,,,,0.001,Device,None,NVIDIA H100 (1),1,7,[CUDA memset]
4.5,200,4,8,1,1,64,1,1,None,None,None,NVIDIA H100 (0),1,7,"add(float*, int)"
"""


@pytest.mark.parametrize(
    "text", [CSV, "\ufeff" + CSV.replace("\n", "\r\n\r\n"), CSV.rstrip(), CSV.replace("A m", "A\u00a0m")]
)
def test_the_gpu_trace_csv(tmp_path, text):
    (path := tmp_path / "trace.csv").write_text(text, encoding="utf-8")
    profile = read_capture(path)
    shown = ["start_ns", "end_ns", "kind", "device", "bytes", "direction", "pageable", "grid"]
    assert profile.timeline.gpu_ops[shown].fillna(-1).values.tolist() == [
        [1500, 1600, "copy", 1, 4_194_000, "to_device", 1, -1],
        [2500, 2600, "copy", 1, -1, "to_host", 0, -1],
        [3500, 3600, "set", 1, 1000, -1, -1, -1],
        [4500, 4700, "kernel", 0, -1, -1, -1, "8,1,1"],
    ]
    assert profile.device.name == "NVIDIA H100" and "rounds the sizes" in profile.notes[0]


@pytest.mark.parametrize("missing", [2, 8, 19, 40, 82])
def test_a_cut_csv_is_refused(tmp_path, missing):
    (path := tmp_path / "trace.csv").write_text(CSV[:-missing])
    with pytest.raises(InputError, match="cut short"):
        read_capture(path)


def test_the_csv_marks_migrations(read_csv):
    text = CSV.replace("1.5,100,1,", "1.5,100,,").replace("memcpy Host", "memcpy Unified Host")
    assert read_csv(text).timeline.gpu_ops["migration"].fillna(-1).tolist() == [1, 0, -1, -1]


HEADER = "Start ({0}),Duration ({0}),CorrId,GrdX,StcSMem (MB),Bytes (MB),SrcMemKd,DstMemKd,Device,Strm,Name"


def rows(*times, unit="ns", separator=",", first_call=1):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=separator, lineterminator="\n")
    writer.writerow(HEADER.format(unit).split(","))
    for number, (start, duration) in enumerate(times, first_call):
        writer.writerow([start, duration, number, 8, "", "", "", "", "NVIDIA H100 (0)", 7, "add(float*)"])
    return text.getvalue()


@pytest.fixture
def read_csv(tmp_path):
    def read(text):
        (path := tmp_path / "trace.csv").write_text(text, encoding="utf-8")
        return read_capture(path)

    return read


@pytest.mark.parametrize(
    "text",
    [
        rows((5000, 1500), (2000000, 12000)).lower(),
        "Run 3\n\n" + rows((5000, 1500), (2000000, 12000), separator="\t"),
        rows(("5,000", "1,500"), ("2,000,000", "12,000")),
        rows(("5.000", "1.500"), ("2.000.000", "12.000"), separator=";"),
        rows((5000, "1.500"), (2000000, "12.000")),
        rows((5000.0, 1500.0), (2000000.0, 12000.0)),
        rows(("5", "1,5"), ("2000", "12"), unit="µs", separator=";"),
        rows((0.005, 0.0015), (2, 0.012), unit="ms"),
        rows((5000, 1500)) + rows((2000000, 12000), first_call=2),
    ],
)
def test_times_read_the_same_however_they_were_saved(read_csv, text):
    ops = read_csv(text).timeline.gpu_ops
    assert ops[["start_ns", "end_ns"]].values.tolist() == [[5000, 6500], [2000000, 2012000]]


@pytest.mark.parametrize("mark", ".,")
def test_a_column_that_is_not_used_settles_the_decimal_mark(read_csv, mark):
    copy = f"9000;100;2;;0{mark}000;4{mark}194;Pinned;Device;NVIDIA H100 (0);7;[CUDA memcpy HtoD]\n"
    assert read_csv(rows((5000, 1500), separator=";") + copy).timeline.gpu_ops["bytes"][1] == 4_194_000


def test_times_that_a_spreadsheet_rounded_are_refused(read_csv):
    with pytest.raises(InputError, match="spreadsheet has rounded"):
        read_csv(rows(("1.23457E+11", 1500)))


@pytest.mark.parametrize("times", [(9000, ""), (9000, 0), (9000, "n/a"), ("", 100)])
def test_a_row_without_times_is_a_launch_without_a_duration(read_csv, times):
    profile = read_csv(rows((5000, 1500), times))
    assert profile.launches["duration_us"].fillna(-1).tolist() == [1.5, -1]
    assert "no valid times" in profile.notes[0]


@pytest.mark.parametrize("below", [rows((4000, 100)), rows((90000, 100)), "Time (%),Total Time (ns),Name\n100,5,add\n"])
def test_a_second_run_or_report_below_the_first_is_refused(read_csv, below):
    with pytest.raises(InputError, match="several runs or reports"):
        read_csv(rows((5000, 1500), (8000, 1500)) + below)


def test_a_second_run_without_its_header_is_named_and_sorted_rows_are_not(read_csv):
    header, first, second = rows((5000, 1500), (8000, 1500)).splitlines(keepends=True)
    profile = read_csv(header + (first + second) * 2)
    runs = profile.timeline.gpu_ops[["process", "start_ns"]].values.tolist()
    assert runs == [[0, 5000], [0, 8000], [1, 14500], [1, 17500]] and "joins several runs" in profile.notes[0]
    assert read_csv(header + second + first).notes == []


def test_a_name_that_may_be_cut_is_named(read_csv):
    assert "may be cut short" in read_csv(rows((5000, 1500)).removesuffix("(float*)\n")).notes[0]


def test_a_cut_header_is_named(read_csv):
    with pytest.raises(InputError, match="cut short, within its header"):
        read_csv(rows()[:40])


def test_totals_of_real_captures(captures):
    """Of both vendors' timelines, by file and by folder."""
    folder = captures / "timelines-public"
    expected = json.loads((folder / "expected.json").read_text())
    cases = next(value for value in expected.values() if "nsys-csv-v100" in value)
    for name, (want, *_) in cases.items():
        if not want["format"].startswith(("nsys", "rocp")):
            continue
        for path in (folder / name, *(folder / name / file for file in want["files"])):
            timeline = read_capture(path).timeline
            ops = timeline.gpu_ops
            kernels = ops[ops["kind"] == "kernel"]
            assert len(kernels) == want["kernel_launches"]
            assert (kernels["end_ns"] - kernels["start_ns"]).sum() == want["kernel_sum_ns"]
            assert (kernels["call"] >= 0).sum() == (want["kernels_with_launch"] or 0)
            assert len(timeline.calls) == (want["api_calls"] or 0)
            assert [(ops["kind"] == kind).sum() for kind in ("copy", "set")] == [want["copies"], want["sets"]]
            assert ops["bytes"][ops["kind"] == "copy"].sum() == (want["copy_bytes"] or 0)
            devices = []
            for _, own in ops.groupby("device"):
                reached = own["end_ns"].cummax()
                busy = reached - own["start_ns"].clip(lower=reached.shift(fill_value=0))
                devices.append({"span_ns": reached.max() - own["start_ns"].min(), "busy_ns": busy.sum()})
            assert devices == list(want["devices"].values())

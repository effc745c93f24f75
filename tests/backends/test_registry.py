"""What happens before and after a reader: packed files, other formats, and captures that were left out."""

import bz2
import gzip
import io
import json
import lzma
import shutil
import tarfile
import zipfile

import pytest
from support.rocprof_files import Launch, write_trace

import stallwise
from stallwise.backends import gzip_files
from stallwise.backends.registry import read_capture
from stallwise.schemas.errors import InputError


@pytest.fixture
def trace(tmp_path):
    return write_trace(tmp_path / "run/1_kernel_trace.csv", [Launch(1), Launch(2)])


def packed(path, folder):
    copy = folder / f"{path.name}.gz"
    copy.write_bytes(gzip.compress(path.read_bytes()))
    return copy


def tar_of(path, mode):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode=mode) as archive:
        archive.add(path, path.name)
    return buffer.getvalue()


def zip_of(path):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.write(path, path.name)
    return buffer.getvalue()


def test_a_gzip_table_reads_as_the_plain_one(trace, tmp_path):
    assert read_capture(packed(trace, tmp_path)).launches.equals(read_capture(trace).launches)


def test_a_gzip_report_gives_its_instructions_too(zoo, tmp_path):
    report = zoo / "window/before.ncu-rep"
    assert stallwise.diagnose(profile=packed(report, tmp_path)).findings == stallwise.diagnose(profile=report).findings


def test_a_cut_gzip_file_says_so(trace, tmp_path):
    path = packed(trace, tmp_path)
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(InputError, match="cut short"):
        read_capture(path)


def test_a_gzip_file_past_the_limit_is_refused(trace, tmp_path, monkeypatch):
    monkeypatch.setattr(gzip_files, "MAX_UNPACKED_BYTES", 100)
    with pytest.raises(InputError, match=r"unpacks to over .* gunzip"):
        read_capture(packed(trace, tmp_path))


def test_a_gzip_file_far_past_the_limit_is_refused_from_its_start(tmp_path):
    (path := tmp_path / "rows.csv.gz").write_bytes(gzip.compress(b"1,2\n" * (1 << 22)) * 200)
    with path.open("r+b") as file:
        file.seek(path.stat().st_size // 5)  # damage that a reader meets only after 600 MB
        file.write(bytes(1000))
    with pytest.raises(InputError, match="unpacks to over 1 GiB"):
        read_capture(path)


def test_an_error_names_the_gzip_file_and_not_its_copy(tmp_path):
    (notes := tmp_path / "notes.txt").write_text("nothing about kernels\n")
    with pytest.raises(InputError, match=rf"{tmp_path}/notes\.txt\.gz is not recognised"):
        read_capture(packed(notes, tmp_path))


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (lambda path: tar_of(path, "w"), "tar archive.*tar -xf"),
        (lambda path: tar_of(path, "w:gz"), "tar archive.*tar -xf"),
        (zip_of, "zip archive.*unzip"),
        (lambda path: lzma.compress(path.read_bytes()), "xz -d"),
        (lambda path: bz2.compress(path.read_bytes()), "bunzip2"),
        (lambda path: b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "git lfs pull"),
        (lambda path: b"\x7fELF" + bytes(14) + b"\xbe\0" + bytes(64), "cubin.*`command`"),
        (lambda path: b"<!DOCTYPE html>\n<html></html>\n", "HTML page"),
    ],
)
@pytest.mark.parametrize("name", ["capture", "capture.ncu-rep", "1_kernel_trace.csv", "trace.json", "out.sqlite"])
def test_another_format_is_named_with_the_next_step_whatever_its_name(trace, tmp_path, name, content, words):
    (path := tmp_path / name).write_bytes(content(trace))
    with pytest.raises(InputError, match=words):
        read_capture(path)


def test_source_code_is_told_from_a_capture(tmp_path):
    (path := tmp_path / "kernel.cu").write_text("__global__ void k() {}\n")
    with pytest.raises(InputError, match=r"source code.*`command`"):
        read_capture(path)


def test_a_folder_names_the_captures_that_it_left_out(zoo, trace, tmp_path):
    shutil.copy(zoo / "window/before.ncu-rep", tmp_path / "new.ncu-rep")
    (note,) = [note for note in read_capture(tmp_path).notes if "left out" in note]
    assert "new.ncu-rep" in note or "1_kernel_trace.csv" in note


def test_a_folder_with_one_capture_leaves_nothing_out(trace):
    trace.with_name("README.txt").write_text("Tuesday's run\n")
    assert not [note for note in read_capture(trace.parent).notes if "left out" in note]


def test_a_folder_of_packed_captures_names_them(trace, tmp_path):
    (folder := tmp_path / "packed").mkdir()
    packed(trace, folder)
    with pytest.raises(InputError, match=r"1_kernel_trace\.csv\.gz"):
        read_capture(folder)


SPAN = {"name": "k", "ph": "X", "ts": 1, "dur": 2, "tid": 7}
OTHER_PROFILES = [
    ("Proton", [{"children": [{"children": [], "frame": {"name": "k"}, "metrics": {}}], "frame": {"name": "ROOT"}}]),
    ("Proton", {"traceEvents": [SPAN | {"cat": "kernel", "args": {"call_stack": ["ROOT", "k"]}}]}),
    ("TensorFlow", {"traceEvents": [{"ph": "M", "args": {"name": "/device:GPU:0 Compute"}}, SPAN | {"cat": "Op"}]}),
    ("autograd profiler", [SPAN | {"pid": "CPU functions"}, SPAN | {"pid": "CUDA functions"}]),
]


@pytest.mark.parametrize(("profiler", "content"), OTHER_PROFILES)
def test_another_profilers_json_is_refused_by_its_name(tmp_path, profiler, content):
    (path := tmp_path / "out.json").write_text(json.dumps(content, indent=1))
    with pytest.raises(InputError, match=rf"{profiler}.*`command`"):
        read_capture(tmp_path)
    for each in (path, packed(path, tmp_path)):
        with pytest.raises(InputError, match=rf"{profiler}.*`command`"):
            read_capture(each)


@pytest.mark.parametrize(
    ("profiler", "name"),
    [("Proton", "a.hatchet_msgpack"), ("TensorFlow", "host.kernel_stats.pb"), ("TensorFlow", "host.xplane.pb")],
)
def test_another_profilers_binary_file_is_refused_by_its_name(tmp_path, profiler, name):
    (tmp_path / name).write_bytes(b"\n\x05\x92")
    for path in (tmp_path, tmp_path / name):
        with pytest.raises(InputError, match=rf"{profiler}.*`command`"):
            read_capture(path)


def test_each_file_of_a_series_that_was_left_out_is_named_and_no_file_that_was_read(zoo, trace, tmp_path):
    for number in (1, 2):
        shutil.copy(zoo / "window/before.ncu-rep", trace.with_name(f"run{number}.ncu-rep"))
    trace.with_name("._run1.ncu-rep").write_bytes(b"\0\5\26\7")
    profile = read_capture(trace.parent)
    (note,) = [note for note in profile.notes if "left out" in note]
    assert profile.files == [trace] and "left out: run1.ncu-rep, run2.ncu-rep. " in note

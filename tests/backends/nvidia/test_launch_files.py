"""Launch files as people write them, and binaries that are not what they should be."""

import json
import random
import shutil
import struct
import subprocess

import pytest

from stallwise.backends.nvidia.binary import listing
from stallwise.backends.nvidia.binary.cubin import Cubin
from stallwise.backends.nvidia.binary.launch_file import parameter_block, read_launch
from stallwise.backends.nvidia.binary.sources import keep_sources
from stallwise.profiles.merge import read_profile
from stallwise.schemas.errors import InputError


@pytest.fixture
def launch(pairs, tmp_path):
    """Writes that of sobel(const float*, float*, int, int) with some keys changed, or with None left out."""
    for name in ("launch.json", "kernel.cubin"):
        shutil.copy(pairs / "sobel" / name, tmp_path)
    given = json.loads((tmp_path / "launch.json").read_text())

    def write(**changes):
        kept = {key: value for key, value in (given | changes).items() if value is not None}
        (tmp_path / "launch.json").write_text(json.dumps(kept))
        return tmp_path / "launch.json"

    return write


def counters_of(path):
    return read_profile(path, own=False).measurements[0].counters


def test_it_gives_the_launch_and_the_gpu_that_it_names(launch):
    profile = read_profile(launch().parent, own=False)
    assert profile.launches.loc[0, ["kernel", "grid", "block"]].tolist() == [
        "sobel(float const*, float*, int, int)",
        "256,4096,1",
        "32,1,1",
    ]
    assert (profile.device.arch, profile.device.units, profile.device.l2_bytes) == ("sm_90", 132, 60 << 20)
    counters, code = profile.measurements[0].counters, profile.measurements[0].code
    assert (counters.occupancy_limit_pct, counters.blocks_per_unit["block_slots"]) == (50, 32)
    assert {chain[-1].line for chain in code.instructions["frames"]} >= {4, 5, 6, 7, 8, 9}
    assert code.sampling is None and code.instructions["samples"].isna().all()


def test_people_may_give_a_plain_name_short_shapes_and_a_list_of_values(launch):
    recorded = counters_of(launch())
    by_hand = launch(kernel="sobel", grid="256, 4096", block=32, arguments=[None, None, 8192, 4096], allocations=None)
    by_hand.write_text("\ufeff" + by_hand.read_text().replace('"gpu"', '"GPU"'), newline="\r\n")
    assert counters_of(by_hand) == recorded


def test_values_are_packed_as_the_kernel_declares_them(launch):
    path = launch(arguments=["0x7f0000000000", "0102030405060708", -2, 1.5])
    given = read_launch(path)
    packed = parameter_block(path, given, Cubin(path.with_name("kernel.cubin")).kernel(given.kernel))
    assert packed == struct.pack("<Q8sif", 0x7F0000000000, bytes(range(1, 9)), -2, 1.5)


def test_a_key_of_the_users_own_is_named_and_ignored(launch):
    assert read_profile(launch(remarks="mine"), own=False).notes == [
        "These keys of launch.json were not used: remarks."
    ]


def test_long_arguments_may_come_first(launch):
    path = launch()
    path.write_text(json.dumps({"arguments": " " * 9000 + "00" * 24} | {"grid": 1, "block": 32} | {
        key: value for key, value in json.loads(path.read_text()).items() if key in ("binary", "kernel")
    }))  # fmt: skip
    assert len(read_profile(path, own=False).launches) == 1


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"binary": "other.cubin"}, r"other\.cubin, is missing"),
        ({"binary": "launch.json"}, "is not a cubin. Build one with nvcc -cubin"),
        ({"kernel": "blur"}, "holds no kernel 'blur'.*_Z5sobelPKfPfii"),
        ({"grid": [0, 1, 1]}, "`grid` is wrong"),
        ({"block": [64, 32]}, "at most 1024 threads"),
        ({"arguments": None}, "`arguments` is wrong: Field required"),
        ({"arguments": "zz"}, "not hexadecimal"),
        ({"arguments": "00" * 8}, "has 8 bytes. The kernel takes 4 parameters, of 8, 8, 4, 4 bytes"),
        ({"arguments": [None, None, 1]}, "has 3 values"),
        ({"arguments": [None, None, 1 << 40, 1]}, "argument 3, 1099511627776, does not fit its 4 bytes"),
        ({"duration_us": 1e300}, "`duration_us` is wrong"),
        ({"duration_us": -1}, "`duration_us` is wrong"),
        ({"duration_us": None, "duration_ms": 1}, "Call it 'duration_us'"),
        ({"gpu": "A100"}, "is for sm_90, which cannot run on A100"),
        ({"dynamic_shared_bytes": 1 << 20}, "needs more shared memory than an SM has"),
    ],
)
def test_a_wrong_launch_file_is_refused_with_the_cause(launch, changes, said):
    with pytest.raises(InputError, match=said):
        counters_of(launch(**changes))


@pytest.mark.parametrize("form", ["{}\n// a comment", "// a comment\n{}", "```json\n{}\n```", "{:.120}"])
def test_text_that_is_not_json_is_named_as_such(launch, form):
    path = launch()
    path.write_text(form.format(path.read_text()))
    with pytest.raises(InputError, match="is not valid JSON"):
        read_profile(path, own=False)


@pytest.mark.parametrize("kept", [0, 40, 900, -600])
def test_a_binary_that_is_cut_short_is_named(launch, kept):
    cubin = launch().with_name("kernel.cubin")
    cubin.write_bytes(cubin.read_bytes()[:kept])
    with pytest.raises(InputError, match=r"kernel\.cubin is damaged or cut short"):
        counters_of(cubin.with_name("launch.json"))


def test_a_binary_with_flipped_bytes_is_read_or_refused(launch):
    path = launch()
    whole, chance, refused = path.with_name("kernel.cubin").read_bytes(), random.Random(0), 0
    for _ in range(12):
        damaged = bytearray(whole)
        for _ in range(25):
            damaged[chance.randrange(len(whole))] = chance.randrange(256)
        path.with_name("kernel.cubin").write_bytes(damaged)
        try:
            assert counters_of(path).derived
        except InputError as error:
            refused += 1
            assert "kernel.cubin" in str(error) or "launch.json" in str(error)
    assert refused


def test_an_opcode_that_is_not_known_leaves_its_result_unknown(launch, monkeypatch):
    parse = listing.parse
    monkeypatch.setattr(listing, "parse", lambda printed, name: parse(printed.replace("IMAD.WIDE", "NOVEL.WIDE"), name))
    counters = counters_of(launch())
    assert counters.written_bytes is None
    assert any(each.startswith("the opcode NOVEL") for each in counters.underived)


def test_sources_are_kept_as_they_were_and_read_from_beside_the_binary(nvcc, tmp_path):
    (tmp_path / "kept").mkdir()
    (tmp_path / "fill.cu").write_text("__global__ void fill(int* x) {\n  x[threadIdx.x] = 1;\n}\n")
    subprocess.run(
        [nvcc, "-cubin", "-lineinfo", "-arch=sm_90", "fill.cu", "-o", "kept/a.cubin"], check=True, cwd=tmp_path
    )
    keep_sources(tmp_path / "kept/a.cubin", tmp_path)
    (tmp_path / "fill.cu").write_text("edited")
    given = {"binary": "a.cubin", "kernel": "fill", "grid": 1, "block": 32, "arguments": [None]}
    (tmp_path / "kept/launch.json").write_text(json.dumps(given))
    (text,) = read_profile(tmp_path / "kept", own=False).measurements[0].code.sources.values()
    assert "x[threadIdx.x] = 1;" in text

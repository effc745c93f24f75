"""Derived counts on a real GPU, with ncu hidden. Run with -s to see the summaries."""

import json
import re
import subprocess
from pathlib import Path

import pytest

import stallwise

pytestmark = pytest.mark.gpu
APPS = Path(__file__).parent / "apps"
EXAMPLES = Path(__file__).parents[2] / "examples"
NO_NCU = {"STALLWISE_NCU": "/nowhere/ncu", "STALLWISE_OPERATORS": "0"}  # the hook takes longer than the rest


def derived(command, **arguments):
    reply = stallwise.profile_application(command=command, cwd=APPS, env=NO_NCU, **arguments)
    print(f"\n{command}: {reply.summary} {reply.warnings}")
    assert reply.counts == "derived"
    assert "ran once" in reply.summary
    return reply


def built(source, folder):
    subprocess.run(["nvcc", "-O3", "-lineinfo", "-arch=native", source, "-o", folder / "program"], check=True)
    return [str(folder / "program")]


def first_finding(reply):
    finding = reply.findings[0]
    return finding.cause, Path(finding.file).name, finding.line_number


def test_the_slow_transpose(tmp_path, home):
    reply = derived(built(EXAMPLES / "transpose_slow.cu", tmp_path))
    assert first_finding(reply) == ("uncoalesced_access", "transpose_slow.cu", 8)
    assert [path.parent.name for path in home.glob("profiles/**/*.cubin")] == ["launch"]


def test_a_triton_kernel():
    assert first_finding(derived("python triton_columns.py")) == ("uncoalesced_access", "triton_columns.py", 10)


def test_a_kernel_from_load_inline(tmp_path):
    reply = derived(["python", "inline_transpose.py", str(tmp_path)])
    assert first_finding(reply) == ("uncoalesced_access", "cuda.cu", 3)


def test_a_tuners_winner_has_its_own_binary(home):
    reply = derived("python triton_softmax.py", kernel_filter="^softmax$")
    folder = home / "profiles" / reply.profile_id
    warps = int(re.search(r"num_warps: (\d+)", (folder / "timeline.log").read_text())[1])
    assert json.loads((folder / "launch/launch.json").read_text())["block"] == [32 * warps, 1, 1]
    listing = subprocess.run(["cuobjdump", "-elf", folder / "launch/kernel.cubin"], capture_output=True, text=True)
    assert re.search(rf"EIATTR_(REQNTID|MAX_THREADS)\s+Format:\s+\w+\s+Value:\s+{32 * warps:#x} ", listing.stdout)


@pytest.mark.parametrize("way", ["inductor", "cupy", "numba", "graph", "nodes"])
def test_other_ways_to_launch(way, tmp_path):
    if way == "numba" and subprocess.run(["python", "-c", "import numba.cuda"]).returncode:
        pytest.skip("numba is not installed")
    command = built(APPS / "nodes.cu", tmp_path) if way == "nodes" else ["python", "doubling.py", way]
    reply = derived(command, kernel_filter=".")
    assert stallwise.roofline(profile=reply.profile_id).moved_bytes == pytest.approx(2 * 4 * 2**26, rel=0.1)

"""How the collector builds and loads its hook for operators, and reads modules in every Python. PyTorch is imitated."""

import os
from itertools import count
from pathlib import Path

import pytest
from support.stand_ins.cupti import NEEDS_A_COMPILER, PYTHONS

from stallwise.backends.nvidia.cupti import build
from stallwise.schemas.timeline import Module

pytestmark = NEEDS_A_COMPILER

# It serves as PyTorch and as the hook.
TORCH = """
#include "torch_hook.h"
static OperatorSink sink; static bool listening; long build = BUILD;
static void listen(bool on) { listening = on; }
Listen *attach_hook(OperatorSink given) { return sink = given, listen; }
void run(void (*launch)(const char *)) {
    Operator running = {.sequence = -1};
    bool recorded = listening && sink.begin(&running);
    launch("k");
    if (recorded) sink.end(&running, "aten::relu", "[]");
}
"""
LINKS = 'for last; do :; done; echo compiled >> "$0.runs"; /bin/ln -s "${0%/*}/libtorch_cpu.so" "$last"'
IMPORT = "torch = ctypes.CDLL(os.environ['TORCH'])\n"
RUN = "launch(b'first'); torch.run(launch)\n"
MODULES = """
import types
class Module:
    def __init__(self, **children): self._modules = children
    def _wrapped_call_impl(self): return self.forward()
    __call__ = _wrapped_call_impl
    def __getattr__(self, name): raise SystemExit("the collector ran Python code")
    def forward(self):
        for child in self._modules.values(): child()
sys.modules["torch.nn"] = types.ModuleType("torch.nn"); sys.modules["torch.nn"].Module = Module
class Leaf(Module):
    def forward(self): torch.run(launch); launch(b"by itself")
class Closing(Module):
    def forward(self): (lambda: self._modules["größe"]())()
class Forgetting(Module):
    def forward(self): del self; Leaf()()
class NoModule:
    def forward(self): torch.run(launch)
def forward(): torch.run(launch)
launch(b"first")
Closing(größe=Leaf(), absent=None).forward()
Module(inner=Forgetting())()
NoModule().forward(); forward()
"""
_builds = count(1)


@pytest.fixture
def record(recorder, tmp_path):
    """With a build of PyTorch that no other test has, and a `c++` that runs the given script."""
    options = f"-DBUILD={next(_builds)}", f"-I{Path(build.__file__).parent}", "-Wl,--build-id"
    torch = recorder.library_of(TORCH, *options).rename(tmp_path / "libtorch_cpu.so")

    def record(source=IMPORT + "cuda.fake_init()\n" + RUN, compiler=LINKS, env=None, **options):
        if compiler:
            (tmp_path / "c++").write_text(f"#!/bin/sh\n{compiler}\n")
            (tmp_path / "c++").chmod(0o755)
        env = {"TORCH": str(torch), **(env or {})}
        return recorder.record(source, prefix=["env", f"PATH={tmp_path}"], env=env, **options)

    return record


def test_a_build_of_pytorch_is_compiled_for_once(record, tmp_path):
    assert [record().timeline.operators["name"].tolist() for _ in range(2)] == [["aten::relu"]] * 2
    assert (tmp_path / "c++.runs").read_text() == "compiled\n"


def test_ranks_share_one_compilation(record, tmp_path):
    source = IMPORT + "child = os.fork()\ncuda.fake_init()\n" + RUN + "child and os.wait()"
    operators = record(source, f"/bin/sleep 0.2; {LINKS}").timeline.operators
    assert operators["process"].nunique() == 2
    assert (tmp_path / "c++.runs").read_text() == "compiled\n"


def test_pytorch_may_be_imported_after_cuda_starts(record):
    timeline = record("cuda.fake_init(); launch(b'early')\n" + IMPORT + RUN).timeline
    assert timeline.operators["name"].tolist() == ["aten::relu"]
    assert timeline.pauses["name"].tolist() == ["Loading the hook for operators"]


def test_compiling_does_not_count_against_the_deadline(record):
    assert len(record(compiler=f"/bin/sleep 3; {LINKS}", timeout_s=2).timeline.operators) == 1


@pytest.mark.parametrize(
    ("compiler", "said"),
    [
        (None, "no C++ compiler was found. Install g++"),
        (
            "echo In a.h:; echo a.h:1: fatal error: ATen/record_function.h: absent; exit 1",
            "(error: ATen/record_function.h: absent)",
        ),
        ('for last; do :; done; echo text > "$last"', "did not load"),
    ],
)
def test_without_the_hook_the_timeline_still_comes(recorder, record, compiler, said):
    profile = record(compiler=compiler)
    assert profile.launches["kernel"].tolist() == ["first", "k"]
    assert profile.timeline.operators.empty
    (note,) = profile.notes
    assert "operators and modules were not recorded" in note
    assert said in note
    assert recorder.output == ""
    assert len(record().timeline.operators) == 1  # once the cause is gone


def test_the_hook_can_be_switched_off(record, tmp_path):
    profile = record(env={"STALLWISE_OPERATORS": "0"})
    assert profile.timeline.operators.empty
    assert not (tmp_path / "c++.runs").exists()


@pytest.mark.parametrize("python", PYTHONS, ids=os.path.basename)
def test_modules_are_read_from_the_frames(record, python):
    timeline = record(IMPORT + "cuda.fake_init()\n" + MODULES, python=python).timeline
    held = (Module(None, "Closing"), Module("größe", "Leaf"))
    made = (Module(None, "Module"), Module("inner", "Forgetting"), Module(None, "Leaf"))
    found = timeline.operators["module"].tolist()
    assert found[0] in (held, (Module(None, "Leaf"),))  # before 3.11, an argument that is kept in a cell is elsewhere
    assert found[1:] == [made, None, None]
    assert timeline.calls["module"].tolist()[1:5] == [found[0], found[0], made, made]

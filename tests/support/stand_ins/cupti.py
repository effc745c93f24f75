"""Records Python programs with the real injection library, over the stand-in for libcupti in cupti.c."""

import os
import shutil
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import pytest

from stallwise.backends.nvidia.cupti import records
from stallwise.backends.nvidia.cupti.collect import record_timeline
from stallwise.hosts.local import Host, user_environment
from stallwise.schemas.capture import CaptureRequest

# On one line, so that a program's own lines count from 2.
PRELUDE = "import ctypes, os, signal, sys, threading, time; cuda = ctypes.CDLL({!r}); launch = cuda.fake_launch\n"
TEN_LAUNCHES = "cuda.fake_init()\nfor _ in range(10): launch(b'k')\n"
PYTHONS = [sys.executable, *os.environ.get("STALLWISE_TEST_PYTHONS", "").split()]
NEEDS_A_COMPILER = pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("cc"), reason="needs Linux and a compiler"
)


def sites(timeline, table):
    return [[(frame.function, frame.line) for frame in timeline.stacks[row]] for row in table["stack"]]


def compile_library(source, library, *options):
    library.parent.mkdir(parents=True, exist_ok=True)
    subprocess.run(["cc", "-shared", "-fPIC", "-pthread", source, "-o", library, "-ldl", *options], check=True)
    return library


@dataclass
class Recorder:
    store: Path

    def __post_init__(self):
        self._numbers = count()
        self.cupti = self.build_stand_in(self.store / "libcupti.so")

    @staticmethod
    def build_stand_in(library, *options):
        return compile_library(Path(__file__).with_suffix(".c"), library, "-Wl,-soname,libcuda.so.1", *options)

    def run(
        self,
        source,
        env=None,
        timeout_s=60,
        python=sys.executable,
        cuda=None,
        name="program.py",
        prefix=(),
        flags="-S",
        depth="survey",
        **window,
    ):
        """Leaves the capture in `self.folder`."""
        self.folder = self.store / "profiles" / str(next(self._numbers))
        self.folder.mkdir(parents=True)
        program = self.folder / name
        program.write_text(PRELUDE.format(str(cuda or self.cupti)) + textwrap.dedent(source).lstrip("\n"))
        request = CaptureRequest(command=[*prefix, python, flags, str(program)], depth=depth, **window)
        return record_timeline(request, Host(env=user_environment(env or {}), timeout_s=timeout_s), self.folder)

    def read(self):
        return records.read(self.folder / "timeline")

    def record(self, source, **options):
        assert self.run(source, **options).parts == ["timeline"]
        return self.read()

    @property
    def output(self):
        return (self.folder / "timeline.log").read_text()

    def library_of(self, source, *options):
        """Compiles C text."""
        (path := self.store / f"{next(self._numbers)}.c").write_text(source)
        return compile_library(path, path.with_suffix(".so"), *options)

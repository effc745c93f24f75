"""Launch files for the kernels of kernels/counted.cu, compiled with the real nvcc."""

import json
import subprocess
from functools import cache
from pathlib import Path
from tempfile import mkdtemp

from stallwise.backends.nvidia.binary import reader
from stallwise.backends.nvidia.binary.listing import _nvdisasm, parse

SOURCE = Path(__file__).with_name("kernels") / "counted.cu"
GPUS = {"sm_80": "A100", "sm_90": "H100", "sm_100": "B200", "sm_120": "RTX 5090"}


class Compiled:
    def __init__(self, nvcc, arch, folder):
        self.arch, self.cubin = arch, folder / "kernel.cubin"
        options = ["-cubin", "-std=c++17", "-lineinfo", f"-arch={arch}"]
        subprocess.run([nvcc, *options, SOURCE, "-o", self.cubin], check=True)

    def launch_file(self, kernel, grid, block, *arguments, **further):
        given = {"gpu": GPUS[self.arch], "binary": str(self.cubin), "kernel": kernel, "grid": grid, "block": block}
        path = Path(mkdtemp(dir=self.cubin.parent), "launch.json")
        path.write_text(json.dumps({**given, "arguments": arguments, **further}))
        return path


@cache
def _printed(cubin):
    return subprocess.run([_nvdisasm(), "-c", "-gi", "-ndf", cubin], check=True, capture_output=True, text=True).stdout


def disassemble_each_cubin_once(monkeypatch):
    """nvdisasm takes half a second to start."""
    monkeypatch.setattr(reader, "disassemble", lambda cubin, kernel, name: parse(_printed(cubin.path), name))

"""A machine with NVIDIA GPUs, played by stand-ins for ncu and nvidia-smi.

    machine = Machine(gpus=2)
    env = machine.install(tmp_path / "bin")  # set these in the server's environment, or in a Host's
    command = cuda_program.command(cuda_program.launch(us=250, times=5), {"say": "done"})
    ... profile `command` ...
    survey, deep = machine.runs()  # each has argv, options, program, env, cwd, pid and start

ncu refuses what the real one refuses, and any run without `--clock-control none`. It runs the program, which may
start any others, and sees the launches of each cuda_program.py below it. Its reports are real: a transpose recorded
on an H100, under the name, shape and time of each launch. With `--set` or `--section` they hold its counters, and its
instructions too for a launch that keeps the default name.

Without `driver` no timeline can be recorded, so ncu does the survey too.
"""

import json
import os
import re
import struct
import tarfile
from dataclasses import asdict, dataclass, field
from functools import cache
from pathlib import Path

from support.stand_ins.ncu_flags import FLAGS
from support.stand_ins.scripts import answering, python, write_script

from stallwise.backends.nvidia.report.inline import _cubins

HERE = Path(__file__).parent
GPU_QUERY = "--query-gpu=index,name,compute_cap,memory.total,driver_version --format=csv,noheader,nounits"


@cache
def _reports():
    with tarfile.open(HERE.parents[1] / "data/store-v1.tar.xz") as archive:
        reports = [member for member in archive if member.name.endswith(".ncu-rep")]
        return {Path(member.name).stem: archive.extractfile(member).read() for member in reports}


def write_cubin(report, path):
    """Takes a transpose's binary out of its report, with the program headers that may follow the sections' table."""
    start = (content := report.read_bytes()).find(sections := next(_cubins(report, "_Z9transposePKfPfi")))
    table, size, count = struct.unpack_from("<32xQ14xHH", sections)
    path.write_bytes(content[start : start + max(len(sections), table + size * count)])
    return path


@dataclass
class Machine:
    gpus: int = 1
    version: str = "2025.3.1.0"
    lacks: list = field(default_factory=list)  # flags and sections that this release does not know yet
    failure: str = ""  # printed in place of running the program
    failure_code: int = 1
    hang: bool = False  # never gets past the first launch that it profiles
    slow_s: float = 0  # warns that a launch takes long, as it does for a hung and a slow one alike, and goes on then
    refusal: str = ""  # printed at the first launch; nothing is profiled, and the program runs on
    warning: str = ""  # printed in a run that goes well
    damages_report: bool = False
    trouble_in: str = "survey deep"  # the passes that these strike
    good_runs: int = 0  # of ncu, before they do
    wsl: bool = False
    launch_s: float = 0  # how long profiling a launch takes
    refuses_unknown_metrics: bool = False  # as older releases do; newer ones go on without them
    driver: bool = False  # with its folder on LD_LIBRARY_PATH, cuda_recorder.py records timelines
    folder: str = ""

    def _answers_of_ncu(self):
        return {
            "--version": f"A stand-in for Nsight Compute\nVersion {self.version}",
            "--help": "\n".join(f"  {flag} {values or ''}" for flag, values in FLAGS.items() if flag not in self.lacks),
        }

    def _nvidia_smi(self):
        if not self.gpus:
            return "echo No devices were found; exit 6"
        rows = "\n".join(f"{index}, NVIDIA H100 80GB HBM3, 9.0, 81559, 580.95.05" for index in range(self.gpus))
        return answering({GPU_QUERY: rows}, 'echo "The stand-in nvidia-smi does not know $*"; exit 1')

    def install(self, folder):
        """Puts both programs in a folder, and returns the environment in which they play this machine."""
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = str(folder)
        for name, report in _reports().items():
            (folder / f"{name}.template").write_bytes(report)
        (folder / "calls.jsonl").touch()
        (folder / "machine.json").write_text(json.dumps(asdict(self)))
        write_script(folder / "ncu", answering(self._answers_of_ncu(), python(HERE / "ncu", folder)))
        write_script(folder / "nvidia-smi", self._nvidia_smi())
        if self.wsl:
            write_script(folder / "uname", "echo 6.6.87.2-microsoft-standard-WSL2")
        if self.driver:
            mapped = Path("/proc/self/maps").read_text().split()
            (folder / "libcuda.so.1").symlink_to(next(word for word in mapped if re.search(r"/libm[.-]", word)))
            write_script(folder / "cc", 'while [ "$1" != -o ]; do shift; done', ': > "$2"')
        return {"PATH": os.pathsep.join([str(folder), os.defpath])}

    def runs(self):
        """The calls of ncu so far that named a program."""
        return [json.loads(line) for line in Path(self.folder, "calls.jsonl").read_text().splitlines()]

"""A machine on which `stallwise selftest` can pass: either vendor's stand-ins, a compiler, and a runtime that copies.

On NVIDIA the deep pass gives a real H200 report of the self-test's kernel. That one lacked the addition, whose count
is filled in. On AMD the figures are made up.
"""

import json
import os
import shlex
import subprocess
from dataclasses import asdict, dataclass
from pathlib import Path

from support.stand_ins import cuda_machine, cuda_program, cuda_report, rocm_machine
from support.stand_ins.scripts import python, write_script

TOOLS = Path(__file__).with_name("selftest_tools.py")
RECORDED_LINE = "before.cu:9"  # the faulty one, in the report
RECORDED_CYCLES = 672170.89
ADDITIONS = "smsp__sass_thread_inst_executed_op_fadd_pred_on.sum.per_cycle_elapsed"
_DOING_NOTHING = (
    "cuInit cuDeviceGet cuDevicePrimaryCtxRetain cuCtxSetCurrent cuMemAlloc_v2 cuEventCreate cuEventRecord "
    "cuEventSynchronize hipInit hipSetDevice hipMalloc hipEventCreateWithFlags hipEventRecord hipEventSynchronize"
)
# Each copy runs at 2,000 GB/s.
RUNTIME = "static long copied;\n" + "".join(f"int {name}() {{ return 0; }}\n" for name in _DOING_NOTHING.split())
for _prefix, _suffix in (("cu", "_v2"), ("hip", "")):
    RUNTIME += f"""
    int {_prefix}MemGetInfo{_suffix}(long *left, long *all) {{ *left = *all = 1L << 34; return 0; }}
    int {_prefix}MemcpyDtoDAsync{_suffix}(void *to, void *from, long size) {{ copied = size; return 0; }}
    int {_prefix}EventElapsedTime(float *ms) {{ *ms = copied / 1e9; return 0; }}
    """


@dataclass
class Play:
    faulty_line: str = ""  # where AMD's samples and traces put the time
    registers: int = 32  # as the runtime says
    compiler_error: str = ""
    program_error: str = ""
    counter_error: float = 1  # a factor on AMD's counters
    gossip: str = ""  # with this, the program prints it, the host's name and its whole environment
    card_id: str = "0"  # which rocprofv3's files hold


def _finish(folder, play, library, env):
    (folder / "selftest.json").write_text(json.dumps(asdict(play)))
    (folder / library).unlink(missing_ok=True)
    build = ["gcc", "-shared", "-fPIC", "-x", "c", "-", "-o", folder / library]
    subprocess.run(build, input=RUNTIME, text=True, check=True, env={"PATH": os.defpath})
    return {**env, "LD_LIBRARY_PATH": str(folder)}


def install_nvidia(folder, zoo, play, **machine):
    """Returns the environment. The options are those of cuda_machine.Machine."""
    env = cuda_machine.Machine(driver=True, **machine).install(folder)
    template = cuda_report.Template((zoo / "transpose_tile/before.ncu-rep").read_bytes())
    counted = {ADDITIONS: 8192**2 / RECORDED_CYCLES}
    template.launch = [
        (number, kind, template._metric(value, counted) if number == cuda_report.METRIC else value)
        for number, kind, value in template.launch
    ]
    (folder / "deep.template").write_bytes(template.report([{**cuda_program.launch(), "pid": 1}]))
    cuda_machine.write_cubin(zoo / "transpose_tile/before.ncu-rep", folder / "kernel.cubin")
    write_script(folder / "nvcc", python(TOOLS, "compile", folder, "cuda"))
    return _finish(folder, play, "libcuda.so.1", env)


def install_amd(folder, play, **machine):
    """Returns the environment. The options are those of rocm_machine.Machine."""
    env = rocm_machine.Machine(**machine).install(folder)
    (folder / "rocprofv3").rename(folder / "rocprofv3-itself")
    asked = f'case "$*" in *" -d "*) ;; *) exec {shlex.quote(str(folder))}/rocprofv3-itself "$@" ;; esac'
    write_script(folder / "rocprofv3", asked, python(TOOLS, "rocprofv3", folder, "hip"))
    write_script(folder / "hipcc", python(TOOLS, "compile", folder, "hip"))
    return _finish(folder, play, "libamdhip64.so", env)

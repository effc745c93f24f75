"""How long an answer takes on an NVIDIA GPU, beside the program alone.

The store starts empty, so the first answer also starts a worker and compiles the timeline collector, the first for
PyTorch compiles the hook for operators, and the first for each program times a copy. An answer is timed before its
baseline: a cold file cache cannot flatter the ratio.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import stallwise
from stallwise.hosts.local import user_environment

ROOT = Path(__file__).resolve().parent.parent
APPS = ROOT / "tests/gpu/apps"


def run(argv):
    return subprocess.run(argv, check=True, stdout=subprocess.PIPE, text=True, env=user_environment({})).stdout


def timed(function, *arguments, **options):
    start = time.perf_counter()
    result = function(*arguments, **options)
    return time.perf_counter() - start, result


def beside_plain_run(name, tool, argv, target):
    """Returns the reply, and what the program printed alone."""
    ours, reply = timed(tool, command=argv)
    plain, printed = timed(run, argv)
    print(f"{name}: {plain:.2f} s alone, {ours:.2f} s to answer: {ours / plain:.2f} times (target: at most {target})")
    print(f"  {reply.summary}", *(f"  ! {warning}" for warning in reply.warnings), sep="\n", flush=True)
    return reply, printed


def compare_results(reply, printed, pattern):
    """What the program printed while its operators were recorded, against what it printed alone."""
    log = next(Path(os.environ["STALLWISE_HOME"]).glob(f"profiles/{reply.profile_id}/**/timeline.log")).read_text()
    verdict = "the same" if re.search(pattern, log)[0] == re.search(pattern, printed)[0] else "NOT THE SAME"
    operators = len(stallwise.open_profile(reply.profile_id).timeline.operators)
    print(f"  with {operators:,} operators recorded, its result is {verdict} (target: the same)")


def slow_transpose(folder):
    if not (program := folder / "transpose_slow").exists():
        run(["nvcc", "-O3", "-lineinfo", "-arch=native", ROOT / "examples/transpose_slow.cu", "-o", program])
    return [str(program)]


def transpose(folder):
    for name in ("transpose", "transpose again"):  # on so short a program, what is done only once shows
        beside_plain_run(name, stallwise.profile_application, slow_transpose(folder), 6.5)


def no_counters(folder):
    """The targets are for a running server, so a first call starts its worker and compiles what it needs."""
    tool = partial(stallwise.profile_application, counters=False)
    triton = ["python", str(APPS / "triton_columns.py")]
    for name, argv, target in (("transpose", slow_transpose(folder), 3), ("Triton", triton, 1.5)):
        print(f"{name} without counters: the first answer took {timed(tool, command=argv)[0]:.2f} s")
        beside_plain_run(f"{name} without counters", tool, argv, target)
        shutil.rmtree(Path(os.environ["STALLWISE_HOME"], "baselines"), ignore_errors=True)
        beside_plain_run(f"{name} without counters, with a copy to time", tool, argv, target)


def torch_block(folder):
    beside_plain_run("torch_block", stallwise.profile_application, ["python", str(APPS / "torch_block.py"), "20"], 3.5)


def decode(folder):
    reply, printed = beside_plain_run("decode", stallwise.analyze_timeline, ["python", str(APPS / "decode.py")], 1.2)
    token_us = float(re.search(r"ms/token (\S+)", printed)[1]) * 1000
    off = f"{reply.step_us:.0f} us, {reply.step_us / token_us - 1:+.1%}" if reply.step_us else "not found"
    print(f"  a token alone takes {token_us:.0f} us; the step is {off} (target: within 15%)")
    compare_results(reply, printed, r"tokens .*")


def training(folder):
    argv = ["python", str(APPS / "small_gpt.py"), "exact"]
    compare_results(stallwise.analyze_timeline(command=argv), run(argv), r"loss=\S+")


def ncu_full(folder):
    """Takes minutes, so it runs only when it is named."""
    one_step = ["python", str(APPS / "torch_block.py"), "1"]
    ours, _ = timed(stallwise.profile_application, command=one_step)
    full, _ = timed(run, ["ncu", "--clock-control", "none", "--set", "full", "-fo", folder / "all", *one_step])
    print(f"ncu_full: {full:.1f} s for --set full, {ours:.1f} s to answer: {full / ours:.1f} times sooner (target: 6)")


CASES = {case.__name__: case for case in (transpose, no_counters, torch_block, decode, training, ncu_full)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"Of {', '.join(CASES)}; by default all but the last.")
    parser.add_argument("--repeats", type=int, default=1, help="How often to run each.")
    options = parser.parse_args()
    if unknown := set(options.cases) - CASES.keys():
        parser.error(f"there is no case {', '.join(unknown)}")
    # An install that was only unpacked compiles its modules at the first import, which no later start pays for.
    subprocess.run([sys.executable, "-c", "import stallwise.server.runtime.worker, ncu_report"], check=True)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["STALLWISE_HOME"] = f"{folder}/home"
        for name in options.cases or list(CASES)[:-1]:
            for _ in range(options.repeats):
                CASES[name](Path(folder))


if __name__ == "__main__":
    main()

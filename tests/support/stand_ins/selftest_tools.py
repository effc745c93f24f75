"""Stands in for nvcc and hipcc, and for the self-test's program that they build.

    selftest_tools.py compile FOLDER RUNTIME OPTIONS...   writes a script that calls the next
    selftest_tools.py program FOLDER RUNTIME LAUNCHES [measure]
    selftest_tools.py rocprofv3 FOLDER hip OPTIONS...     the stand-in rocprofv3, with its made-up kernel made this one

FOLDER holds `selftest.json`, which selftest_machine.py describes.
"""

import csv
import json
import os
import re
import shlex
import socket
import subprocess
import sys
from pathlib import Path

import cuda_program
import hip_program

KERNEL_US, BLOCKS, ELEMENTS_PER_THREAD = 340, 65536, 4
OPTIONS = {
    "cuda": r"-O3|-lineinfo|-gencode=arch=compute_(\d+),code=sm_\1",
    "hip": r"-O3|-gline-tables-only|--offload-arch=gfx\w+",
}
VERSIONS = {"cuda": "Cuda compilation tools, release 13.0, V13.0.88", "hip": "HIP version: 7.0.51831-a3e329ad8"}
role, folder, runtime, *words = sys.argv[1:]
PLAY = json.loads(Path(folder, "selftest.json").read_text())


def compile_program():
    if words == ["--version"]:
        return print(VERSIONS[runtime])
    *options, source, flag, output = words
    if unknown := [option for option in options if not re.fullmatch(OPTIONS[runtime], option)]:
        sys.exit(f"fatal: Unknown option '{unknown[0]}'")
    if PLAY["compiler_error"] or flag != "-o" or "__global__" not in Path(source).read_text():
        sys.exit(PLAY["compiler_error"] or "fatal: No input files")
    Path(folder, "options.json").write_text(json.dumps(options))
    start = shlex.join([sys.executable, "-S", __file__, "program", folder, runtime])
    Path(output).write_text(f'#!/bin/sh\nexec {start} "$@"\n')
    Path(output).chmod(0o755)


def upload_with_cuda():
    if "STALLWISE_TIMELINE" in os.environ:
        recorder, copy, to_device, pinned = cuda_program._recorder_of(os.getpid()), 2, 1, 2
        start = cuda_program.time.time_ns() - 2_000_000
        recorder.event(copy, start, start + 400_000, next(recorder.ids), lane=7, detail=(to_device, pinned, 3, 0, 0, 0))
        with open(f"{recorder.path}.cupti-events", "r+b") as events:
            events.seek(16)
            events.write((16 << 20).to_bytes(8, "little"))


def queue_launches():
    """The stand-in may take longer to launch a kernel than it runs. Queued, they run back to back as real ones do."""
    if "STALLWISE_TIMELINE" in os.environ:
        cuda_program._recorder_of(os.getpid()).busy_until[7] = cuda_program.time.time_ns() + 10**9


def program():
    launches = int(words[0])
    if PLAY["gossip"]:
        print(
            PLAY["gossip"],
            socket.gethostname(),
            *(f"{k}={v}" for k, v in os.environ.items()),
            sep="\n",
            file=sys.stderr,
        )
    if PLAY["program_error"]:
        sys.exit(PLAY["program_error"])
    if runtime == "cuda":
        upload_with_cuda()
        queue_launches()
        cuda_program.main([cuda_program.transpose_of(f"{folder}/kernel.cubin", KERNEL_US, launches)], [])
    else:
        launch = hip_program.launch("transpose(float const*, float*, int)", KERNEL_US, BLOCKS)
        hip_program.main([hip_program.copy(), *[launch] * launches])
    if words[1:]:
        return print(json.dumps({"registers": PLAY["registers"], "kernel_us": KERNEL_US, "copy_gbps": 2000}))
    print(*(f"{index + launches}.0" for index in range(4)), sep="\n")


def rewrite_table(path):
    with open(path, newline="") as file:
        rows = list(csv.DictReader(file))
    for row in rows:
        if "LDS_Block_Size" in row:
            row["LDS_Block_Size"] = 4096
        if re.search("REQ|ADD_F32", row.get("Counter_Name", "")):
            row["Counter_Value"] = float(row["Counter_Value"]) * ELEMENTS_PER_THREAD * PLAY["counter_error"]
        if "Product_Name" in row and PLAY["gossip"]:
            row["Gpu_Id"] = PLAY["card_id"]
    with open(path, "w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)


def rocprofv3():
    code = subprocess.run([f"{folder}/rocprofv3-itself", *words]).returncode
    for path in Path(words[words.index("-d") + 1]).rglob("*"):
        if path.name.endswith(("_counter_collection.csv", "_kernel_trace.csv", "_agent_info.csv")):
            rewrite_table(path)
        elif path.suffix in (".json", ".csv"):
            text = path.read_text().replace("/src/kernel.hip:11", f"/src/{PLAY['faulty_line']}")
            private = json.dumps({"environment": dict(os.environ), "card": PLAY["card_id"]})[1:-1]
            path.write_text(text.replace('"metadata": {', f'"metadata": {{{private}, '))
    sys.exit(code)


{"compile": compile_program, "program": program, "rocprofv3": rocprofv3}[role]()

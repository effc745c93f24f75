"""Stands in for the injection library inside cuda_program.py: writes its two files, a record at a time."""

import json
import os
import shutil
import struct
import time
from itertools import count

from cuda_report import mangled_name

KERNEL, CALL, RANGE_START, RANGE_END = 1, 4, 5, 6
RANK_VARIABLES = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID")
CALL_NS = 1000


class Recorder:
    def __init__(self, folder):
        self.path, self.pid = f"{folder}/{os.getpid()}", os.getpid()
        self.texts, self.ids, self.ranges, self.events, self.busy_until = {}, count(1), [], 0, {}
        self.fact("format", 1)
        self.fact("process", self.pid)
        self.fact("run", int(os.environ.get("STALLWISE_TIMELINE_RUN", 0)))
        for name in RANK_VARIABLES:
            if name in os.environ:
                self.fact("rank", name, int(os.environ[name]))
        if refusal := os.environ.get("STAND_IN_CUPTI_REFUSES"):
            self.fact("unavailable", refusal, 0)
        self.fact("cupti", 130000)
        for name, value in {"name": self.text("NVIDIA H100 80GB HBM3"), "major": 9, "minor": 0}.items():
            self.fact("device", 0, name, value)

    def fact(self, *values):
        with open(f"{self.path}.cupti-facts", "a") as facts:
            print(json.dumps(values), file=facts)

    def text(self, text):
        if text not in self.texts:
            self.texts[text] = len(self.texts) + 1
            self.fact("text", self.texts[text], text)
        return self.texts[text]

    def event(self, kind, start_ns, end_ns, correlation, name=0, lane=1, detail=(0,) * 6):
        self.events += 1
        with open(f"{self.path}.cupti-events", "ab") as events:
            events.write(struct.pack("<qqQHHIII6I", start_ns, end_ns, 0, kind, 0, lane, correlation, name, *detail))

    def launch(self, step):
        symbol, correlation, now = self.text(mangled_name(step["kernel"])), next(self.ids), time.time_ns()
        self.fact("demangled", symbol, self.text(step["kernel"]))
        self.fact("launched", 1)
        self.event(CALL, now, now + CALL_NS, correlation, self.text("cudaLaunchKernel"))
        stream = step.get("stream", 7)
        start = max(now + CALL_NS, self.busy_until.get(stream, 0))
        self.busy_until[stream] = start + step["us"] * 1000
        shape = step.get("shape") or (step["blocks"], 1, 1, step["threads"], 1, 1)
        if "arguments" in step and (binaries := os.environ.get("STALLWISE_TIMELINE_BINARIES")):
            self.keep(binaries, step, correlation)
        self.event(KERNEL, start, self.busy_until[stream], correlation, symbol, stream, shape)

    def keep(self, binaries, step, correlation):
        shutil.copyfile(step["cubin"], f"{binaries}/1.cubin")
        allocations = "".join(f" {number:x}" for pair in step["allocations"] for number in pair)
        with open(f"{binaries}/{self.pid}.notes", "a") as notes:
            print(f"loaded 1 1:\nlaunch {correlation:x} 1 1 0{allocations}:{step['arguments']}", file=notes)

    def call(self, name):
        now = time.time_ns()
        self.event(CALL, now, now + CALL_NS, next(self.ids), self.text(name))

    def push(self, name):
        self.ranges.append(next(self.ids))
        self.event(RANGE_START, time.time_ns(), 0, self.ranges[-1], self.text(name))

    def pop(self):
        self.event(RANGE_END, time.time_ns(), 0, self.ranges.pop())

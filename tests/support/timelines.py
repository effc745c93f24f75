"""Builds synthetic timelines by playing a program: a host clock, and streams that run work in order."""

from collections import defaultdict
from contextlib import contextmanager

import pandas as pd

from stallwise.backends.timelines.joining import in_order, profile_of
from stallwise.schemas.counters import Device
from stallwise.schemas.timeline import (
    CALL_COLUMNS,
    GPU_OP_COLUMNS,
    HOST_SPAN_COLUMNS,
    NO_ROW,
    RANGE_COLUMNS,
    StackFrame,
    Timeline,
    table_of,
)


def table_from(columns, rows):
    return table_of(columns, {name: [row[name] for row in rows] for name in rows[0]} if rows else None)


class Program:
    """Times are microseconds. While `recording` is false, host activity leaves no records."""

    def __init__(self, launch_us=5, process=1):
        self.launch_us, self.process = launch_us, process
        self.now, self.thread, self.recording = 0, 1, True
        self.ops, self.calls, self.spans, self.ranges, self.pauses, self.detailed = [], [], [], [], [], []
        self.stacks, self._frames = {}, ()
        self._free = defaultdict(int)
        self._correlation = 0
        self._was_quiet = False

    def _since(self, start):
        return {"start_ns": start, "end_ns": self.now, "process": self.process, "thread": self.thread}

    def _stack(self):
        return self.stacks.setdefault(self._frames, len(self.stacks)) if self._frames else NO_ROW

    def host(self, us):
        start = self.now
        self.now += round(us * 1000)
        self._was_quiet |= not self.recording
        if self.recording:
            self.detailed.append(self._since(start))
            if self._frames:
                self.spans.append({**self._since(start), "stack": self._stack()})

    def call(self, name, us):
        start = self.now
        self.host(us)
        self._correlation += 1
        if self.recording:
            row = {"name": name, "correlation": self._correlation, "stack": self._stack()}
            self.calls.append({**self._since(start), **row})

    def _run(self, kind, name, us, stream=0, **columns):
        start = max(self.now, self._free[stream])
        self._free[stream] = start + round(us * 1000)
        blank = {"grid": None, "bytes": None, "direction": None, "pageable": None, "device": 0}
        times = {"start_ns": start, "end_ns": self._free[stream], "process": self.process, "stream": stream}
        self.ops.append({**blank, **times, "kind": kind, "name": name, "correlation": self._correlation, **columns})

    def kernel(self, name, us=10, **columns):
        self.call("cudaLaunchKernel", self.launch_us)
        self._run("kernel", name, us, **columns)

    def kernels(self, names, us=10):
        for name in names.split():
            self.kernel(name, us)

    def graph(self, names, us=10):
        self.call("cudaGraphLaunch", self.launch_us)
        for name in names.split():
            self._run("kernel", name, us)

    def copy(self, direction, us=2, **columns):
        self.call("cudaMemcpyAsync", self.launch_us)
        self._run("copy", None, us, direction=direction, **columns)

    def sync(self):
        self.call("cudaStreamSynchronize", max(max(self._free.values(), default=0) - self.now, 1000) / 1000)

    def item(self):
        self.copy("to_host", bytes=4)
        self.sync()

    def pause(self, us):
        start = self.now
        self.now += round(us * 1000)
        self.pauses.append({**self._since(start), "name": "flush"})

    @contextmanager
    def at(self, function, line=1, file="/home/user/main.py"):
        outer, self._frames = self._frames, (StackFrame(file, line, function), *self._frames)
        yield
        self._frames = outer

    @contextmanager
    def range(self, name):
        start = self.now
        yield
        self.ranges.append({**self._since(start), "name": name})

    def profile(self, *others, exact_lines=True, **fields):
        """`others` are further processes, of which the GPU work and the calls are taken."""
        timeline = Timeline(
            gpu_ops=table_from(GPU_OP_COLUMNS, [op for each in (self, *others) for op in each.ops]),
            calls=table_from(
                CALL_COLUMNS, self.calls + [{**call, "stack": NO_ROW} for each in others for call in each.calls]
            ),
            ranges=in_order(table_from(RANGE_COLUMNS, self.ranges)),
            host_spans=table_from(HOST_SPAN_COLUMNS, self.spans),
            pauses=table_from(RANGE_COLUMNS, self.pauses),
            stacks=list(self.stacks),
            exact_lines=exact_lines,
            detailed=pd.DataFrame(self.detailed, columns=["start_ns", "end_ns", "process"], dtype=int)
            if self._was_quiet
            else None,
            **fields,
        )
        return profile_of(timeline, Device(vendor="nvidia"))

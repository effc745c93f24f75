"""A played program with PyTorch's operators and modules, as our collector records them."""

from contextlib import contextmanager
from dataclasses import replace

from support.timelines import Program, table_from

from stallwise.schemas.counters import Device
from stallwise.schemas.timeline import NO_ROW, OPERATOR_COLUMNS, Module, Tensor

H100 = Device(vendor="nvidia", name="NVIDIA H100 80GB HBM3", arch="sm_90", units=132)
H100_BF16_TFLOPS = 989.4
PACKAGES = "/opt/env/lib/python3.12/site-packages"


def path_of(text):
    """`GPT blocks:ModuleList 0:Block` gives each module's name and class."""
    return tuple(Module(name or None, kind) for name, _, kind in (each.rpartition(":") for each in text.split()))


class TorchProgram(Program):
    def __init__(self, **arguments):
        super().__init__(**arguments)
        self.operators, self._operator, self._module = [], NO_ROW, ()

    def call(self, name, us):
        super().call(name, us)
        if self.recording:
            self.calls[-1] |= {"operator": self._operator, "module": self._module or None}

    def _run(self, kind, name, us, captured=NO_ROW, **columns):
        super()._run(kind, name, us, captured=captured, **columns)

    @contextmanager
    def module(self, path):
        outer, self._module = self._module, (*self._module, *path_of(path))
        with self.at("_call_impl", 1, f"{PACKAGES}/torch/nn/modules/module.py"):
            yield
        self._module = outer

    @contextmanager
    def operator(self, name, *shapes, forward=NO_ROW):
        outer, start, row = self._operator, self.now, len(self.operators) if self.recording else NO_ROW
        if self.recording:
            inputs = tuple(Tensor(shape, "bfloat16") for shape in shapes)
            known = {"name": name, "parent": outer, "forward": forward, "stack": self._stack(), "inputs": inputs}
            self.operators.append({**known, "module": self._module or None})
        self._operator = row
        yield row
        self._operator = outer
        if self.recording:
            self.operators[row] |= self._since(start)

    def mm(self, m, k, n, us, kernel="nvjet_tst_128x256", **columns):
        with self.operator("aten::mm", (m, k), (k, n)) as row:
            self.kernel(kernel, us, **columns)
        return row

    @contextmanager
    def node(self, name, forward=NO_ROW):
        """Of a backward pass."""
        with (
            self.at("backward", 1, f"{PACKAGES}/torch/_tensor.py"),
            self.operator(f"autograd::engine::evaluate_function: {name}", forward=forward),
        ):
            yield

    @contextmanager
    def capturing(self):
        """Gives what `replay` takes."""
        first, free, captured = len(self.ops), self._free.copy(), []
        yield captured
        captured += self.ops[first:]
        self.ops[first:], self._free = [], free

    def replay(self, captured):
        self.call("cudaGraphLaunch", self.launch_us)
        for op in captured:
            self._run("kernel", op["name"], (op["end_ns"] - op["start_ns"]) / 1000, captured=op["correlation"])

    def profile(self, device=H100, **fields):
        return replace(super().profile(operators=table_from(OPERATOR_COLUMNS, self.operators), **fields), device=device)

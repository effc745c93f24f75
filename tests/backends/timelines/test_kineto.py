import json
import tarfile
from pathlib import Path

import numpy as np
import pytest
from support.torch_traces import H100, call, event, frame, kernel, one_step, operator, write_trace

from stallwise.backends.registry import read_capture
from stallwise.schemas.timeline import Module, StackFrame, Tensor

BACKWARD = "autograd::engine::evaluate_function: MmBackward0"


@pytest.fixture
def read(tmp_path):
    return lambda events, **header: read_capture(write_trace(tmp_path / "trace.json", events, **header))


def test_joins_a_kernel_to_its_call_operator_and_stack(read):
    profile = read(one_step()[::-1])
    timeline = profile.timeline
    work = timeline.gpu_ops.iloc[0]
    assert (work["name"], work.start_ns, work.end_ns, work.grid, work.block) == (
        "gemm",
        35000,
        60000,
        "4,2,1",
        "128,1,1",
    )
    launch = timeline.calls.iloc[work.call]
    inner = timeline.operators.iloc[launch.operator]
    outer = timeline.operators.iloc[inner.parent]
    assert (inner["name"], inner["inputs"], outer["name"]) == ("aten::mm", None, "aten::linear")
    assert outer["inputs"] == (Tensor((8, 4), "float32"), Tensor((2, 4), "float32"))
    assert timeline.stacks[launch["stack"]] == (StackFrame(None, None, "linear"), StackFrame("train.py", 3, "step"))
    assert [timeline.stacks[each][0].function for each in timeline.host_spans["stack"]] == ["step", "linear", "step"]
    assert (profile.device.vendor, profile.device.arch, profile.device.units) == ("nvidia", "sm_90", 132)


def test_late_times_keep_their_nanoseconds(read):
    events = [kernel("a", 7360350937925.322, 1.184, 1), kernel("b", 7360350937926.507, 0.001, 2)]
    ops = read(events, baseTimeNanoseconds=1790857026000000000).timeline.gpu_ops
    assert ops[["start_ns", "end_ns"]].to_numpy().tolist() == [[0, 1184], [1185, 1186]]


def test_only_work_counts_as_gpu_work(read):
    others = [
        kernel("ProfilerStep#1", 35, 25, 0, cat="gpu_user_annotation"),
        kernel("Stream Sync", 35, 50, 9, cat="cuda_sync"),
        operator("triton_poi", 60, 5, {"stream": 0}),
        kernel("launched earlier", 40, 5, 77),
    ]
    timeline = read(one_step() + others).timeline
    assert timeline.gpu_ops[["name", "call"]].to_numpy().tolist() == [["gemm", 0], ["launched earlier", -1]]
    assert list(timeline.ranges["name"]) == ["ProfilerStep#1"]


def test_old_spellings(read):
    copy = event(
        "Memcpy", "Memcpy HtoD (Pageable -> Device)", 30, 2, {"correlation": 3, "bytes": 128}, pid=1, tid="stream 7"
    )
    timeline = read(
        [
            event("Operator", "ProfilerStep#2", 0, 50, tid="100"),
            event("Operator", "aten::to", 5, 20, {"Input dims": [[32]]}, tid="100"),
            event("Runtime", "cudaMemcpyAsync", 10, 5, {"correlation": 3}, tid="100"),
            copy,
        ]
    ).timeline
    work = timeline.gpu_ops.iloc[0]
    assert (work.device, work.stream, work.direction, work.pageable, work.bytes) == (1, 7, "to_device", 1, 128)
    assert list(timeline.ranges["name"]) == ["ProfilerStep#2"]
    assert timeline.operators["inputs"][timeline.calls.operator[0]][0].shape == (32,)


def test_rocm_gives_sizes_on_the_call_and_some_grids_in_threads(read):
    profile = read(
        [
            call("hipMemcpyAsync", 0, 5, 1, size="4096"),
            kernel("Memcpy HtoD (Host -> Device)", 6, 2, 1, cat="gpu_memcpy", device=2),
            call("hipExtModuleLaunchKernel", 10, 5, 2, grid=[1024, 1, 1], block=[256, 1, 1]),
            kernel("Cijk", 16, 2, 2, device=2),
        ],
        deviceProperties=[H100 | {"name": "", "computeMinor": 4, "warpSize": 64}],
    )
    ops = profile.timeline.gpu_ops
    assert (ops.bytes[0], np.isnan(ops.pageable[0]), ops.grid[1]) == (4096, True, "4,1,1")
    assert (profile.device.vendor, profile.device.name, profile.device.arch) == ("amd", None, "gfx942")


def test_the_device_is_the_one_that_worked(read):
    listed = [H100 | {"name": "display"}, H100 | {"id": 1}]
    assert read([kernel("k", 0, 1, 1, device=1)], deviceProperties=listed).device.name == "NVIDIA H100"


@pytest.mark.parametrize("flow_from, forward", [(None, "aten::mm"), (0, "aten::to")])
def test_backward_finds_its_forward_operator(read, flow_from, forward):
    number, backward = {"Sequence number": 5, "Fwd thread id": 0}, {"Sequence number": 5, "Fwd thread id": 1}
    events = [
        operator("aten::to", 0, 5, number),
        operator("aten::mm", 10, 5, number),
        operator("aten::relu", 16, 1, {"Sequence number": 6}),
        operator("another thread's", 20, 5, number, tid=300),
        operator("ReluBackward0", 40, 5, backward | {"Sequence number": 6}, tid=200),
        operator(BACKWARD, 50, 20, backward, tid=200),
        operator("MmBackward0", 51, 18, backward, tid=200),
        kernel("k", 60, 1, 1),
    ]
    if flow_from is not None:
        flow = {"cat": "fwdbwd", "name": "fwdbwd", "id": 1, "pid": 100}
        events += [flow | {"ph": "s", "tid": 100, "ts": flow_from}, flow | {"ph": "f", "tid": 200, "ts": 51}]
    table = read(events).timeline.operators
    linked = table[table.forward >= 0]
    assert dict(zip(linked["name"], table["name"][linked.forward], strict=True)) == {
        "ReluBackward0": "aten::relu",
        BACKWARD: forward,
    }


@pytest.mark.parametrize("external_id, correlation, row", [(8, 1, 0), (8, 8, -1)])
def test_external_id_leads_to_an_operator_unless_it_repeats_the_correlation(read, external_id, correlation, row):
    launch = call("cudaLaunchKernel", 2, 3, correlation, tid=0, **{"External id": external_id})
    events = [operator("aten::mm", 0, 10, {"External id": 8}), launch, kernel("k", 6, 1, correlation)]
    assert list(read(events).timeline.calls.operator) == [row]


def test_pauses_are_the_profilers_time_and_not_the_programs(read):
    events = [
        frame("torch/profiler/profiler.py(884): step", 85, 10),
        frame("torch/profiler/profiler.py(924): _transit_action", 86, 2),
        event("overhead", "Activity Buffer Request", 22, 3, pid=-1, tid=0),
        event("overhead", "Command Buffer Full", 26, 3, pid=-1, tid=0),
    ]
    pauses = read(one_step() + events).timeline.pauses
    assert pauses[["name", "start_ns", "end_ns"]].to_numpy().tolist() == [
        ["Activity Buffer Request", 22000, 25000],
        ["profiler.step", 85000, 95000],
    ]


def test_overhead_explains_the_slowdown_of_host_bound_programs(tmp_path):
    with tarfile.open(Path(__file__).parents[2] / "data/programs.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    for case in ("tiny_layers", "update_by_tensor", "running_loss"):
        folder = tmp_path / "programs" / case
        timeline = read_capture(folder / "before.json").timeline
        cost, step = timeline.overhead, timeline.ranges.iloc[1]
        calls, operators, spans, pauses = (
            table[table.start_ns.between(step.start_ns, step.end_ns)]
            for table in (timeline.calls, timeline.operators, timeline.host_spans, timeline.pauses)
        )
        added = (
            len(calls) * cost.per_call_ns + len(operators) * cost.per_operator_ns + len(spans) * cost.per_host_span_ns
        )
        paused = (pauses.end_ns.clip(upper=step.end_ns) - pauses.start_ns).sum()
        unprofiled = json.loads((folder / "truth.json").read_text())["before_ms"] * 1e6
        assert step.end_ns - step.start_ns - paused - added == pytest.approx(unprofiled, rel=0.2)


def test_overhead_is_less_on_a_quicker_host(read):
    slow = [each for step in range(3) for each in one_step(100 * step, step)]
    quick = [each | {"ts": each["ts"] / 10, "dur": each["dur"] / 10} for each in slow]
    assert 0 < read(quick).timeline.overhead.per_call_ns < read(slow).timeline.overhead.per_call_ns / 2


def busy_ns(ops):
    reached = ops.end_ns.cummax().shift(fill_value=ops.start_ns.min())
    return (ops.end_ns - np.maximum(ops.start_ns, reached)).clip(lower=0).sum()


def test_totals_of_public_traces_by_file_and_by_folder(captures):
    public = captures / "timelines-public"
    checked = 0
    for case, runs in json.loads((public / "expected.json").read_text())["cases"].items():
        if not (runs := [run for run in runs if run["format"] in ("kineto", "jax-json")]):
            continue
        assert len(read_capture(public / case).launches) == sum(run["kernel_launches"] for run in runs)
        for want in runs:
            timeline = read_capture(public / case / want["files"][0]).timeline
            ops = timeline.gpu_ops
            kernels, copies = ops[ops.kind == "kernel"], ops[ops.kind == "copy"]
            got = {
                "kernel_launches": len(kernels),
                "kernel_sum_ns": (kernels.end_ns - kernels.start_ns).sum(),
                "devices": {
                    str(device): {"span_ns": own.end_ns.max() - own.start_ns.min(), "busy_ns": busy_ns(own)}
                    for device, own in ops.groupby("device")
                },
                "copies": len(copies),
                "copy_bytes": copies.bytes.sum(),
                "sets": (ops.kind == "set").sum(),
                "steps": sum(name.startswith("ProfilerStep#") for name in timeline.ranges["name"]),
                "api_calls": len(timeline.calls),
                "kernels_with_launch": (kernels.call >= 0).sum(),
            }
            known = [key for key in got if want[key] is not None]
            assert [got[key] for key in known] == [want[key] for key in known], case
            checked += 1
    assert checked


def test_the_device_in_its_old_spelling(read):
    listed = [{"id": 0, "name": "Tesla V100", "major": 7, "minor": 0, "multiProcessorCount": 80}]
    device = read(one_step(), deviceProperties=None, computeProperties=listed).device
    assert (device.name, device.arch, device.units) == ("Tesla V100", "sm_70", 80)


def test_the_drivers_compiling_is_the_programs_time(read):
    overheads = [event("overhead", name, 1, 5, pid=-1) for name in ("Driver Compiler", "Unrecognized", "Buffer Flush")]
    assert read([*one_step(), *overheads]).timeline.pauses["name"].tolist() == ["Buffer Flush"]


def test_a_copy_may_say_its_direction_in_its_arguments(read):
    kinds = [("HtoD", "pageable", "device"), ("DtoH", "device", "pinned"), (11, 9, 9)]
    args = [dict(zip(("copy kind", "src kind", "dst kind"), each, strict=True)) for each in kinds]
    ops = read([kernel("Memcpy", n, 1, n, cat="gpu_memcpy", **each) for n, each in enumerate(args, 1)]).timeline.gpu_ops
    assert ops[["direction", "pageable"]].fillna(-1).values.tolist() == [["to_device", 1], ["to_host", 0], [-1, -1]]


def test_a_full_buffer_loses_the_time_after_the_last_gpu_work(read):
    profile = read(one_step(), WARNING=["Exceeded max GPU buffer count (33 >= 33) - terminating tracing"])
    assert profile.timeline.lost[["start_ns", "end_ns"]].values.tolist() == [[60_000, 100_000]]
    assert len(profile.notes) == 1


def test_reads_every_kind_of_input(read):
    inputs = {
        "Input Dims": [[2.0, "3"], [], [[4], []], [], [], [], [], [], [5, 5], []],
        "Input Strides": [[1, 2], [], [[1], []], [], [], [], [], [], [], []],
        "Input type": [
            "c10::Half",
            "double",
            "TensorList",
            "TensorList",
            *["Scalar", "ScalarList"] * 2,
            "long int",
            "",
        ],
        "Concrete Inputs": ["", "", "", "", "0.", "[True, False]", "-1", "[]", "", ""],
    }
    events = [*one_step(), operator("aten::x", 200, 1, inputs), operator("aten::y", 210, 1, inputs)]
    *_, first, second = read(events).timeline.operators["inputs"]
    assert first is second
    assert first[:3] == (
        Tensor((2, 3), "float16", (1, 2)),
        Tensor((), "float64", ()),
        (Tensor((4,), None, (1,)), Tensor((), None, ())),
    )
    assert repr(first[3:]) == repr((None, 0.0, (True, False), -1, (), Tensor((5, 5), "int64"), None))


@pytest.mark.parametrize(
    "inputs",
    [
        {"Input Dims": "[[2]]"},
        {"Input Dims": [[2.5]]},
        {"Input Dims": [[2, [3]]]},
        {"Input Dims": [[2], [3]], "Input type": ["float"]},
        {"Input Dims": [[2]], "Input type": [4]},
    ],
)
def test_damaged_inputs_are_unknown(read, inputs):
    assert read([*one_step(), operator("aten::x", 200, 1, inputs)]).timeline.operators["inputs"].iloc[-1] is None


def test_operators_and_calls_have_the_modules_around_them(read):
    modules = [frame("nn.Module: Block_2d_11", 2, 70), frame("nn.Module: Linear_3", 3, 60)]
    timeline = read([*one_step(), *modules, operator("aten::add", 75, 1)]).timeline
    path = (Module(None, "Block_2d"), Module(None, "Linear"))
    assert timeline.operators["module"].tolist() == [path, path, None]
    assert timeline.calls["module"].tolist() == [path]

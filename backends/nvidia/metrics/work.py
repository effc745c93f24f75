"""Arithmetic by unit and data type, from ncu's counters and, where those mislead or are missing, the SASS."""

import math
import re
from collections import Counter
from collections.abc import Callable
from typing import Literal

from stallwise.backends.nvidia.metrics.tensor import tensor_busy_pct, tensor_work
from stallwise.backends.nvidia.metrics.values import Values, product
from stallwise.schemas.counters import DataType, Work
from stallwise.schemas.profile import Disassembly

ReadCode = Callable[[], Disassembly | None]
Tally = Counter[tuple[Literal["vector", "matrix"], DataType]]

WARP_SIZE = 32
# Operations per lane. Half-precision instructions, and Blackwell's FADD2, FMUL2 and FFMA2, hold two values.
OPERATIONS: dict[DataType, dict[str, int]] = {
    "fp64": {"dfma": 2, "dadd": 1, "dmul": 1},
    "fp32": {"ffma": 2, "fadd": 1, "fmul": 1, "ffma2": 4, "fadd2": 2, "fmul2": 2},
    "fp16": {"hfma": 4, "hadd": 2, "hmul": 2},
}
TENSOR_NOISE_PCT = 0.1
MAX_CONVERSIONS_PER_OPERATION = 3  # each operand of an FP32 instruction may have been widened from FP16
MAX_CONSTANT_LOAD_SHARE = 0.15  # of all instructions

_HALF = re.compile(r"(?:@\S+\s+)?(?P<op>HFMA|HADD|HMUL)2(?:_32I)?(?P<modifiers>\S*)\s+\w+,\s*(?P<source>[^,]+)")
_MMA = re.compile(r"(?:@\S+\s+)?(?P<op>[HIDQ]G?MMA)(?P<modifiers>\S*)")
_SHAPE = re.compile(r"\.(?:(\d+)x(\d+)x(\d+)|(16|8)(8)(\d+))\b")
_MMA_TYPES: dict[str, DataType] = {"H": "fp16", "I": "int8", "D": "fp64", "Q": "fp8"}
_TYPE_MODIFIERS: dict[str, DataType] = {"BF16": "bf16", "TF32": "tf32", "S4": "int4", "U4": "int4"}


def _lane_counts(values: Values, dtype: DataType) -> dict[str, float] | None:
    """None unless add, multiply and fused multiply-add were all counted."""
    counts = {}
    for op in OPERATIONS[dtype]:
        for unit in ("sm", "smsp"):
            if (count := values.total(f"{unit}__sass_thread_inst_executed_op_{op}_pred_on")) is not None:
                counts[op] = count
    return counts if all(op in counts for op in OPERATIONS[dtype] if not op.endswith("2")) else None


def _operations(counts: dict[str, float], dtype: DataType) -> float:
    return sum(OPERATIONS[dtype][op] * count for op, count in counts.items())


def _vector_peak(values: Values, dtype: DataType) -> float | None:
    fused, operations = next(iter(OPERATIONS[dtype].items()))
    lanes = values.get(f"sm__sass_thread_inst_executed_op_{fused}_pred_on.sum.peak_sustained")
    return values.tflops(product(lanes, operations))


def _mma_operations(op: str, modifiers: str) -> float:
    """Per warp. Zero for a shape that is not understood."""
    if not (shape := _SHAPE.search(modifiers)):
        return 0
    operations = 2 * math.prod(int(size) for size in shape.groups() if size)
    if "GMMA" in op:  # four warps share one product
        return operations / 4
    if op == "HMMA" and shape[0] == ".884":  # Volta: four products a warp, in four steps (two if accumulating in FP16)
        return operations * (1 if ".F32" in modifiers else 2)
    return operations


def _tally(code: Disassembly | None) -> Tally | None:
    """Half-precision and matrix operations, from how often each instruction ran."""
    if code is None or not code.complete or code.instructions["executions"].isna().all():
        return None
    tally: Tally = Counter()
    ran = code.instructions[code.instructions["executions"] > 0]
    for isa, executions, lanes in zip(
        ran["isa"], ran["executions"], ran["active_lanes"].fillna(WARP_SIZE), strict=True
    ):
        if half := _HALF.match(isa.strip()):
            # HADD2.F32 widens a value, and an instruction on RZ loads a constant or moves a value.
            if ".F32" not in half["modifiers"] and half["source"].lstrip("-").split(".")[0] != "RZ":
                packed: DataType = "bf16" if "BF16" in half["modifiers"] else "fp16"
                tally["vector", packed] += round(OPERATIONS["fp16"][half["op"].lower()] * executions * lanes)
        elif mma := _MMA.match(isa.strip()):
            named = (_TYPE_MODIFIERS[name] for name in mma["modifiers"].split(".") if name in _TYPE_MODIFIERS)
            dtype = next(named, _MMA_TYPES[mma["op"][0]])
            warps = executions * lanes / WARP_SIZE  # leaves out those whose predicate was off
            tally["matrix", dtype] += round(_mma_operations(mma["op"], mma["modifiers"]) * warps)
    return +tally


def work_in(code: Disassembly) -> list[Work]:
    """All arithmetic, from how often each instruction ran."""
    tally, table = _tally(code) or Counter(), code.instructions
    for op, lanes in zip(code.ops, (table["executions"] * table["active_lanes"]).fillna(0), strict=True):
        name = op.opcode.partition(".")[0].removesuffix("32I").lower()
        for dtype, operations in OPERATIONS.items():
            tally["vector", dtype] += round(operations.get(name, 0) * lanes)
    return [Work(unit=unit, dtype=dtype, operations=count) for (unit, dtype), count in tally.items() if count]


def _likely_half_operations(values: Values, counts: dict[str, float], notes: list[str]) -> float:
    """The FP16 counters also count conversions and constant loads. Without the SASS, go by their proportions."""
    kept = dict(counts)
    if counts["hadd"] <= MAX_CONVERSIONS_PER_OPERATION * sum((_lane_counts(values, "fp32") or {}).values()):
        del kept["hadd"]
    lanes = product(values.total("smsp__inst_executed"), WARP_SIZE) or 0
    if not counts["hmul"] and counts["hfma"] <= MAX_CONSTANT_LOAD_SHARE * lanes:
        del kept["hfma"]
    if _operations(counts, "fp16") > _operations(_lane_counts(values, "fp32") or {}, "fp32") / 100:
        notes.append(
            "FP16 vector operations are an estimate: their counters include conversions and constant loads. "
            "A report with the SourceCounters section tells them apart."
        )
    return _operations(kept, "fp16")


def _half_work(values: Values, tally: Tally | None, notes: list[str]) -> list[Work]:
    found: dict[DataType, float] = {}
    if tally is not None:
        found = {dtype: operations for (unit, dtype), operations in tally.items() if unit == "vector"}
    elif counts := _lane_counts(values, "fp16"):
        found = {"fp16": _likely_half_operations(values, counts, notes)}
    peak = _vector_peak(values, "fp16")
    return [Work(unit="vector", dtype=dtype, operations=count, peak_tflops=peak) for dtype, count in found.items()]


def _tensor_cores_ran(values: Values) -> bool:
    vector_use = values.busy_pct("sm__inst_executed_pipe_fp16") or 0
    return (tensor_busy_pct(values) or 0) > vector_use + TENSOR_NOISE_PCT


def count_work(values: Values, read_code: ReadCode | None, notes: list[str]) -> list[Work] | None:
    """None unless the bulk of the arithmetic was counted, so that a part never passes for the whole."""
    wide = {dtype: counts for dtype in OPERATIONS if dtype != "fp16" and (counts := _lane_counts(values, dtype))}
    half = _lane_counts(values, "fp16")
    counted_matrix = tensor_work(values, notes)
    uncounted_matrix = not counted_matrix and _tensor_cores_ran(values)
    needs_code = uncounted_matrix or (any(half.values()) if half else bool(wide))
    tally = _tally(read_code()) if read_code and needs_code else None

    matrix = counted_matrix or []
    if tally and not matrix:
        matrix = [Work(unit=unit, dtype=dtype, operations=n) for (unit, dtype), n in tally.items() if unit == "matrix"]
    if uncounted_matrix and not matrix:
        notes.append(
            f"The tensor cores were {tensor_busy_pct(values):.3g}% busy but their operations were not counted, so no "
            "FLOPs are given. Capture with `--set full` and keep the report file, or pass flops_expr to roofline."
        )
        return None
    vector = [
        Work(unit="vector", dtype=dtype, operations=_operations(counts, dtype), peak_tflops=_vector_peak(values, dtype))
        for dtype, counts in wide.items()
    ]
    work = [each for each in (*matrix, *vector, *_half_work(values, tally, notes)) if each.operations > 0]
    if not work and "fp32" not in wide:
        return None
    seen = {
        "FP32": "fp32" in wide,
        "FP64": "fp64" in wide,
        "FP16": half is not None or tally is not None,
        "tensor": counted_matrix is not None or tally is not None or tensor_busy_pct(values) is not None,
    }
    if missing := [kind for kind, counted in seen.items() if not counted]:
        notes.append(f"The FLOPs leave out any {' or '.join(missing)} work: the capture has no counters for it.")
    return work

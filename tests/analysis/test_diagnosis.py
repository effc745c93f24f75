import json
import lzma
import shutil
from pathlib import Path

import pytest
from support.clients import ask, in_process

import stallwise
from stallwise.analysis.diagnosis import diagnose
from stallwise.analysis.launches.selection import ranking, select
from stallwise.analysis.roofline.metrics import occupancy_limiter
from stallwise.backends.amd import isa
from stallwise.schemas.counters import Counters, Device, Work
from stallwise.schemas.profile import Disassembly, Frame, Measurement, Profile, instruction_table, launch_table

ROOT = Path(__file__).parents[2]
PAIRS = sorted(path.parent.name for path in ROOT.glob("benchmarks/pairs/*/truth.json"))
ZOO = [
    *("axpy", "four_ways", "half_grid", "half_matmul", "invert", "logistic", "moments", "normalize", "pairs_sum"),
    *("relax", "scale", "shift", "smooth", "total", "transpose_scatter", "transpose_tile", "two_ways", "window"),
]
GAIN_IS_UNDERSTATED = {"total", "attention", "row_entropy"}  # see docs/diagnosis.md
GAIN_IS_OVERSTATED = {"add_positions", "scanned_product"}
AN_EXACT_FIX_GOES_FIRST = {"attention"}  # its planted fault needs TF32
MI300X = Device(vendor="amd", name="AMD Instinct MI300X", arch="gfx942", units=304, wave_size=64, max_waves_per_unit=32)


def diagnosis_of(path, kernel_filter=None):
    return diagnose(select(stallwise.open_profile(path), kernel_filter))


def causes(diagnosis):
    return [finding.cause for finding in diagnosis.findings]


def counted(duration_us=1000.0, grid="100000,1,1", **figures):
    counters = Counters(**figures)
    launches = launch_table(kernel=["k"], duration_us=[duration_us], grid=[grid], block=["256,1,1"])
    return diagnose(select(Profile(MI300X, launches, [Measurement("k", 0, duration_us, lambda: counters)])))


def traced(*rows):
    """Rows of text, line, executions and cycles."""
    texts, lines, executions, cycles = zip(*rows, strict=True)
    table = instruction_table(
        isa=texts,
        address=[8 * row for row in range(len(rows))],
        frames=[(Frame("k.hip", line),) for line in lines],
        executions=executions,
        latency_cycles=cycles,
        stall_cycles=[max(total - 4 * runs, 0) for total, runs in zip(cycles, executions, strict=True)],
    )
    code = Disassembly(table, isa.decode, complete=True)
    return diagnose(select(Profile(MI300X, launch_table(kernel=["k"]), [Measurement("k", 0, read_code=lambda: code)])))


@pytest.mark.parametrize("case", ZOO + PAIRS)
def test_the_first_finding_is_the_planted_fault(case, zoo, pairs):
    folder = (zoo if case in ZOO else pairs) / case
    truth = json.loads((folder / "truth.json").read_text())
    findings = diagnosis_of(folder / "before.ncu-rep").findings
    first = findings[1] if case in AN_EXACT_FIX_GOES_FIRST else findings[0]
    real = truth.get("speedup", 1)
    assert first.cause == truth["cause"]
    assert first.line_number in (truth["lines"] or [None])
    assert first.max_speedup >= max(real, first.expected_speedup)
    assert first.expected_speedup <= (2.5 if case in GAIN_IS_OVERSTATED else 1.5) * real
    assert first.expected_speedup >= real / 1.5 or case in GAIN_IS_UNDERSTATED
    assert first.evidence and first.mechanism and first.fix and first.keywords


@pytest.mark.parametrize("case", sorted(set(ZOO) - {"axpy", "logistic"}))
def test_a_fixed_kernel_no_longer_has_its_fault(case, zoo):
    fault = json.loads((zoo / case / "truth.json").read_text())["cause"]
    assert causes(diagnosis_of(zoo / case / "after.ncu-rep"))[:1] != [fault]


def test_stray_fp64_does_not_yield_to_smaller_gains(zoo):
    first = diagnosis_of(zoo / "relax/before.ncu-rep").findings[0]
    assert (first.cause, first.costs_precision) == ("double_precision", None)


def test_a_fault_that_another_masks_is_named_with_their_joint_gain(pairs):
    diagnosis = diagnosis_of(pairs / "row_entropy/before.ncu-rep")
    assert causes(diagnosis) == ["uncoalesced_access", "double_precision"]
    assert diagnosis.findings[1].line_number == 9
    assert diagnosis.combined_speedup == pytest.approx(2.99, rel=0.25)


async def test_the_tools_agree_and_need_no_file_name(zoo, tmp_path):
    report = shutil.copy(zoo / "transpose_tile/before.ncu-rep", tmp_path / "x")
    async with in_process() as client:
        reply = await ask(client, "diagnose", profile=report)
        whole = await ask(client, "profile_application", profile=report)
        await ask(client, "write_report", profile=report, output_dir=tmp_path / "out")
    assert reply["findings"][0] == whole["findings"][0]
    assert "bank_conflict at before.cu:9" in reply["summary"]
    assert reply["findings"][0]["evidence"][-1]["instruction"].startswith("LDS")
    assert "Pad the array" in (tmp_path / "out/bottleneck_report.md").read_text()


def test_the_gain_for_the_program_follows_the_kernels_share(zoo):
    alone = stallwise.open_profile(zoo / "transpose_tile/before.ncu-rep")
    kernel, time = alone.launches.loc[0, ["kernel", "duration_us"]]
    launches = launch_table(kernel=[kernel, "other"], duration_us=[time, time])
    finding = diagnose(select(Profile(alone.device, launches, alone.measurements), "transpose")).findings[0]
    assert finding.program_speedup == pytest.approx(2 / (1 + 1 / finding.expected_speedup), rel=0.01)


def test_a_trace_names_narrow_loads_and_promises_nothing():
    diagnosis = traced(
        ("global_load_dword v1, v0, s[0:1]", 4, 100, 400),
        ("s_waitcnt vmcnt(0)", 5, 100, 50_000),
        ("v_add_f32_e32 v1, 1.0, v1", 5, 100, 400),
        ("global_store_dword v0, v1, s[2:3]", 6, 100, 400),
        ("s_endpgm", 7, 100, 400),
    )
    first = diagnosis.findings[0]
    assert (first.cause, first.line_number, first.basis) == ("narrow_access", 4, "inferred")
    assert (first.expected_speedup, first.max_speedup, first.program_speedup) == (None, None, None)
    assert "bank_conflict" in diagnosis.not_assessed[0]


def test_wide_loads_in_a_trace_may_be_latency_or_bandwidth():
    first = traced(
        ("global_load_dwordx4 v[4:7], v0, s[0:1]", 4, 100, 400),
        ("s_waitcnt vmcnt(0)", 5, 100, 50_000),
        ("s_endpgm", 7, 100, 400),
    ).findings[0]
    assert (first.cause, first.basis) == ("exposed_latency", "inferred")
    assert "cannot be told" in first.mechanism


def test_address_arithmetic_that_crowds_out_matrix_work():
    diagnosis = traced(
        *[("v_add_u32_e32 v0, v0, v9", 3, 100, 400)] * 12,
        ("ds_read_b64 v[2:3], v0", 4, 100, 400),
        ("v_mfma_f32_16x16x16_f16 a[0:3], v[2:3], v[2:3], a[0:3]", 5, 100, 400),
        ("s_endpgm", 7, 100, 400),
    )
    assert [(each.cause, each.line_number) for each in diagnosis.findings] == [("instruction_overhead", 3)]


def test_counters_alone_show_registers_that_limit_occupancy():
    first = counted(
        read_bytes=5e8,
        written_bytes=0,
        pipes_pct={"vector": 8},
        stalls_pct={"memory": 85},
        registers_per_thread=256,
        blocks_per_unit={"registers": 2, "block_size": 8},
        occupancy_limit_pct=25,
        occupancy_pct=24,
    ).findings[0]
    assert first.cause == "low_occupancy"
    assert any(each.value == 256 and each.unit == "registers" for each in first.evidence)
    assert 1.5 < first.expected_speedup <= 2.5 <= first.max_speedup


def test_low_occupancy_is_no_fault_at_the_matrix_roof():
    diagnosis = counted(
        read_bytes=5e8,
        written_bytes=0,
        pipes_pct={"matrix": 90, "vector": 10},
        work=[Work(unit="matrix", dtype="bf16", operations=1.15e12)],
        blocks_per_unit={"registers": 1},
        occupancy_limit_pct=12.5,
    )
    assert causes(diagnosis) == ["at_compute_roof"]
    assert diagnosis.findings[0].expected_speedup == 1


def test_gaps_between_launches_are_launch_overhead():
    def with_period(period_us):
        launches = launch_table(kernel=["k"] * 50, duration_us=[20.0] * 50, start_us=[period_us * i for i in range(50)])
        return causes(diagnose(select(Profile(MI300X, launches))))

    assert with_period(100) == ["launch_overhead"]
    assert with_period(22) == []


def test_times_alone_give_no_finding_and_say_why():
    diagnosis = diagnose(select(Profile(MI300X, launch_table(kernel=["k"], duration_us=[500.0]))))
    assert diagnosis.findings == []
    assert diagnosis.max_speedup is None
    assert "profile_application" in diagnosis.not_assessed[-1]


def test_tuned_library_kernels_get_no_invented_fault(captures):
    profile = stallwise.open_profile(captures / "nvidia-h200/apps/torch_block_full.ncu-rep")
    found = {name: causes(diagnose(select(profile, name))) for name in ranking(profile).short.values()}
    assert len(found) == 33
    for name, named in found.items():
        if name.startswith("nvjet"):
            assert named == ["at_compute_roof"], name
        elif name.startswith(("cudnn", "vectorized", "distribution", "fused_dropout", "layer_norm", "reduce")):
            assert set(named) <= {"at_memory_roof", "launch_overhead", "unexplained_time"}, name


def test_amd_captures(captures):
    assert causes(diagnosis_of(captures / "amd-rocprof/ubench-mi300x-conflict"))[0] == "bank_conflict"
    assert causes(diagnosis_of(captures / "amd-rocprof/ubench-mi300x-no-conflict")) == []
    assert causes(diagnosis_of(captures / "amd-rocprof/ubench-mi300x-uncoalesced"))[0] == "uncoalesced_access"
    assert causes(diagnosis_of(captures / "amd-att/gfx942_load_x1"))[0] == "narrow_access"
    assert "narrow_access" not in causes(diagnosis_of(captures / "amd-att/gfx942_load_x4"))


@pytest.mark.parametrize(("conflict_cycles", "found"), [(3e8, ["bank_conflict"]), (3e5, [])])
def test_conflicts_counted_alone_are_set_against_the_launchs_cycles(conflict_cycles, found):
    assert causes(counted(shared_conflict_passes=conflict_cycles, clock_mhz=2000)) == found


def test_a_kernel_without_shared_memory_never_stalls_on_it(zoo):
    reply = stallwise.pc_sampling(profile=zoo / "relax/before.ncu-rep")
    assert (reply.stall_reasons[0].vendor_reason, reply.stall_reasons[0].reason) == ("mio_throttle", "pipe_busy")
    assert reply.hotspots[0].top_stall == "pipe_busy"


def test_a_fault_behind_a_contended_atomic_is_promised_nothing_alone(tmp_path):
    report = tmp_path / "quantize.ncu-rep"
    report.write_bytes(lzma.decompress((ROOT / "tests/data/quantize.ncu-rep.xz").read_bytes()))
    atomic, local = diagnosis_of(report).findings
    assert (atomic.cause, atomic.line_number) == ("atomic_contention", 22)
    assert atomic.expected_speedup == pytest.approx(5.9, rel=0.25)
    assert "other lines" in atomic.mechanism
    assert (local.cause, local.expected_speedup) == ("local_memory", pytest.approx(1.01, abs=0.1))
    assert "only together" in local.mechanism


def test_triton_kernels_get_advice_in_tritons_terms(pairs):
    assert "num_warps" in diagnosis_of(pairs / "standardize/before.ncu-rep").findings[0].fix
    assert "#pragma unroll" in diagnosis_of(pairs / "dominant_direction/before.ncu-rep").findings[0].fix


def test_the_drivers_own_shared_memory_is_no_limiter():
    counters = Counters(
        shared_bytes_per_block=0, blocks_per_unit={"shared_memory": 32, "block_slots": 32}, occupancy_limit_pct=50
    )
    assert occupancy_limiter(counters) == "block_slots"

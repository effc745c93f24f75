"""Faults that pass for others, or that the counters hide. test_diagnosis.py checks each pair's first finding."""

from functools import cache

import pandas as pd
import pytest
from support.listings import sampled

import stallwise
from stallwise.analysis.diagnosis import diagnose
from stallwise.analysis.diagnosis.context import KernelContext
from stallwise.analysis.diagnosis.dataflow import accumulates
from stallwise.analysis.diagnosis.memory_rules import reads_a_halo, uncoalesced_access
from stallwise.analysis.diagnosis.model import Model
from stallwise.analysis.launches.selection import select
from stallwise.backends.nvidia.launches import without_repeats
from stallwise.schemas.counters import Counters, Device
from stallwise.schemas.profile import Measurement, Profile, launch_table

H100 = Device(vendor="nvidia", arch="sm_90", units=132, wave_size=32, max_waves_per_unit=64, peak_gbps=3350)
LOAD = "LDG.E R4, [R2.64]"
RUNS = 1000


@cache
def findings_of(folder):
    return diagnose(select(stallwise.open_profile(folder / "before.ncu-rep"))).findings


def context_of(*rows, sectors=4, ideal=4):
    """Every global load has these sectors a request."""
    loads = [RUNS * row.startswith("LDG") for row in rows]
    code = sampled(
        *rows,
        executions=[RUNS] * len(rows),
        active_lanes=[32] * len(rows),
        global_sectors=[sectors * runs for runs in loads],
        ideal_global_sectors=[ideal * runs for runs in loads],
    )
    launches = launch_table(kernel=["k"], duration_us=[1000.0], grid=["1000,1,1"], block=["32,1,1"])
    measurement = Measurement("k", 0, 1000.0, Counters, lambda: code)
    return KernelContext(select(Profile(H100, launches, [measurement])), None)


@pytest.mark.parametrize(
    ("case", "lookalike"),
    [
        ("add_positions", "thread_per_row"),
        ("scanned_product", "thread_per_row"),
        ("jacobi_tile", "narrow_access"),
        ("centre_rows", "narrow_access"),
        ("mean_scale", "narrow_access"),
        ("filter_bank", "at_memory_roof"),
    ],
)
def test_a_cause_that_only_looks_right_is_not_named(case, lookalike, pairs):
    causes = [finding.cause for finding in findings_of(pairs / case)]
    assert causes
    assert lookalike not in causes


@pytest.mark.parametrize(
    ("case", "advice"),
    [
        ("add_positions", "Give each element a thread"),
        ("jacobi_tile", "a strip of 4 to 8 cells"),
        ("staged_matmul", "num_stages"),
        ("row_scores", "Start every row of the source on 128 bytes"),
    ],
)
def test_the_advice_is_the_fix_that_was_measured(case, advice, pairs):
    assert advice in findings_of(pairs / case)[0].fix


@pytest.mark.parametrize(
    ("body", "sums"),
    [
        (["FADD R8, R8, R4"], True),
        (["IADD3 R8, R8, R4, RZ"], True),
        (["FSETP.GT.AND P1, PT, R4, R8, PT", "@P1 MOV R8, R4"], True),
        (["HADD2 R5, R8, R4", "PRMT R8, R5, 0x7610, R8"], True),
        (["PRMT R8, R4, 0x7610, R8", "STG.E.U16 [R6.64], R8"], False),
        (["PRMT R8, R4, 0x7610, R8", "HADD2 R8, R8.H0_H0, R8.H0_H0", "STG.E.U16 [R6.64], R8"], False),
        (["PRMT R9, R4, 0x7610, R8", "PRMT R8, R4, 0x7610, R9", "STG.E.U16 [R6.64], R8"], False),
        (["FADD R5, R4, -R8", "MOV R8, R4", "STG.E [R6.64], R5"], False),  # the difference from the last element
    ],
)
def test_only_arithmetic_on_its_own_last_value_is_a_running_sum(body, sums):
    context = context_of("NOP", LOAD, *body, "IADD3 R2, R2, 0x4, RZ", "@P0 BRA 0x10")
    assert accumulates(context, slice(0, len(context.ops))) == sums


@pytest.mark.parametrize(
    ("rest", "sectors", "halo"),
    [
        (["EXIT"], 5, True),
        (["EXIT"], 4, False),
        (["EXIT"], 8, False),  # every other word, as in an array of pairs
        (["FADD R8, R8, R4", "@P0 BRA 0x10"], 5, False),
        (["STS [R1], R4", "@P0 BRA 0x10"], 5, True),
        (["LDG.E R5, [R2.64+0x4]", "@P0 BRA 0x10"], 5, True),
    ],
)
def test_a_shifted_load_is_a_halo_unless_a_loop_only_streams_through_it(rest, sectors, halo):
    context = context_of("NOP", LOAD, *rest, sectors=sectors)
    assert reads_a_halo(context, Model(context)) == halo


@pytest.mark.parametrize(("sectors", "fault"), [(1, False), (2, False), (4, True)])
def test_lanes_that_share_a_few_words_are_at_fault_only_over_several_sectors(sectors, fault):
    context = context_of(LOAD, "EXIT", sectors=sectors, ideal=1)
    assert (uncoalesced_access(context, Model(context)) is not None) == fault


@pytest.mark.parametrize(
    ("sectors", "bytes_per_sector", "ideal"),
    [
        ([4], 4, [1]),  # four words, a sector apart
        ([4], 32, [4]),
        ([4], None, [4]),
        ([32], 4, [4]),  # a word for each lane, which ncu's ideal already shows
        ([4, 1], (128 + 4) / 5, [4, 1]),  # adjacent lanes, and a broadcast
        ([8, 1], (32 + 4) / 9, [1, 1]),
    ],
)
def test_an_address_that_several_lanes_ask_for_is_needed_once(sectors, bytes_per_sector, ideal):
    columns = pd.DataFrame({"global_sectors": [RUNS * each for each in sectors]}, dtype=float).assign(
        isa=LOAD, executions=RUNS, lanes=32 * RUNS, ideal_global_sectors=[RUNS * min(each, 4.0) for each in sectors]
    )
    assert (without_repeats(columns, bytes_per_sector)["ideal_global_sectors"] / RUNS).tolist() == ideal

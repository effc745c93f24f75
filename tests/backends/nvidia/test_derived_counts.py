"""Derived counts against the arithmetic of the kernels' source, for what nvcc makes of it on four architectures."""

import struct

import numpy as np
import pytest
from support.binaries import GPUS, Compiled, disassemble_each_cubin_once

from stallwise.analysis.launches.selection import select
from stallwise.backends.nvidia.binary import counts, evaluation
from stallwise.profiles.merge import read_profile

X = Y = Z = None  # pointers
MILLION = 1 << 20


@pytest.fixture(scope="module", params=GPUS)
def compiled(request, nvcc, tmp_path_factory):
    return Compiled(nvcc, request.param, tmp_path_factory.mktemp(request.param))


class Counted:
    def __init__(self, path):
        subject = select(read_profile(path, own=False))
        self.counters, self.code = subject.counters, subject.code

    def rows(self, kind, space):
        return self.code.instructions[[op.kind == kind and op.space == space for op in self.code.ops]]

    def total(self, column, kind, space="global"):
        return self.rows(kind, space)[column].sum(skipna=False)

    def lanes(self, kind, space="global"):
        rows = self.rows(kind, space)
        return (rows["executions"] * rows["active_lanes"]).sum()

    @property
    def operations(self):
        return {(each.unit, each.dtype): each.operations for each in self.counters.work}


@pytest.fixture
def count(compiled, monkeypatch):
    disassemble_each_cubin_once(monkeypatch)
    return lambda *launch, **further: Counted(compiled.launch_file(*launch, **further))


def test_a_last_block_that_is_partly_full(count):
    n = 1000 * 256 + 40
    axpy = count("axpy", 1001, 256, X, Y, 2.0, n)
    assert axpy.operations == {("vector", "fp32"): 2 * n}
    assert (axpy.lanes("load"), axpy.total("executions", "store")) == (2 * n, 8002)
    assert (axpy.counters.read_bytes, axpy.counters.written_bytes) == (8 * n, 4 * n)
    assert axpy.total("global_sectors", "load") == axpy.total("ideal_global_sectors", "load") == n / 4
    assert not axpy.counters.underived


@pytest.mark.parametrize("n", [200 * MILLION + 12345, 9_000_000_001])
def test_a_long_loop_is_skipped_exactly(count, n):
    stream = count("grid_stride", 4, 256, (1 << 40) - 8 * 50 * MILLION, Y, n)  # the pointer's low word wraps
    assert stream.operations == {("vector", "fp64"): n}
    assert stream.counters.read_bytes == stream.counters.written_bytes == pytest.approx(8 * n, abs=32)


def test_scattered_stores(count):
    n = 4096
    columns = count("columns", [n // 32, n // 8], [32, 8], X, Y, n)
    assert columns.total("global_sectors", "store") == n * n
    assert columns.total("ideal_global_sectors", "store") == columns.total("global_sectors", "load") == n * n / 8
    assert columns.counters.read_bytes == columns.counters.written_bytes == 4 * n * n


@pytest.mark.parametrize(("kernel", "passes", "pitch"), [("plain_tile", 32, 32), ("padded_tile", 1, 33)])
def test_bank_conflicts(count, kernel, passes, pitch):
    tile = count(kernel, 100, [32, 32], X, Y)
    assert tile.total("shared_passes", "load", "shared") == 3200 * passes
    assert tile.total("shared_passes", "store", "shared") == tile.total("ideal_shared_passes", "load", "shared") == 3200
    assert tile.counters.shared_bytes_per_block == 32 * pitch * 4


def test_a_product_reads_its_inputs_once_and_lanes_share_addresses(count):
    n = 512
    product = count("product", [n // 16, n // 16], [16, 16], X, Y, Z, n)
    requests = n**3 / 32
    assert product.operations == {("vector", "fp32"): 2 * n**3}
    assert product.counters.distinct_read_bytes == pytest.approx(2 * 4 * n * n, rel=0.001)
    # A warp reads two words of two rows of a, and 16 adjacent ones of b.
    assert product.total("global_sectors", "load") == (2 + 2) * requests
    assert product.total("ideal_global_sectors", "load") == (1 + 2) * requests


def test_loops_and_grids_that_are_triangular(count):
    n = 64 * 256
    assert count("triangle", 64, 256, X, Y).lanes("load") == pytest.approx(n * (n - 1) / 2, rel=0.001)
    lower = count("lower_blocks", [200, 200], 128, X, 200 * 128)
    assert lower.lanes("store") == pytest.approx(128 * 200 * 201 / 2, rel=0.05)
    nested = count("nested", 2, 32, X, Y, 3000, 500)
    assert nested.lanes("load") == pytest.approx(64 * sum(range(500, 3500)), rel=0.01)


def test_an_exit_that_cannot_be_foreseen_is_not_skipped_past(count):
    assert count("square_root", 1, 32, X, 40_000, 300 * 300).lanes("store") == 300 * 32


def test_a_second_pass_comes_from_dram_only_if_no_cache_can_hold_the_first(count):
    short, long = (count("two_passes", 4096, 256, X, Y, width) for width in (1024, MILLION))
    assert short.counters.read_bytes == short.counters.distinct_read_bytes == 4096 * 1024 * 4
    assert long.counters.distinct_read_bytes == pytest.approx(4096 * MILLION * 4, rel=0.001)
    assert long.counters.read_bytes == pytest.approx(2 * 4096 * MILLION * 4, rel=0.03)


def test_asynchronous_copies_in_stages(count):
    aligned, shifted = (count("staged", 8, 128, (1 << 40) + offset, Y, 100_000) for offset in (0, 16))
    assert aligned.total("global_sectors", "load") == 8 * 128 * 100_000 / 2
    assert shifted.total("global_sectors", "load") == 8 * 128 * 100_000
    assert aligned.counters.read_bytes == 8 * 128 * 100_000 * 16


def test_matrix_operations(count):
    assert count("tensor_cores", 50, 32, X, Y, Z, 4096).operations == {("matrix", "fp16"): 2 * 50 * 16 * 16 * 4096}


def test_a_generic_address_counts_in_the_memory_that_it_reaches(count):
    in_global, in_shared = (count("generic", 1, 1024, X, flag).counters for flag in (0, 1))
    assert (in_global.shared_passes, in_global.global_bytes) == (0, 3 * 4096)
    assert (in_shared.shared_passes, in_shared.shared_conflict_passes, in_shared.global_bytes) == (64, 32, 4096)


def test_pointers_are_followed_through_spills(count):
    spilled = count("spilled", 1, 32, X, Y, 1000, 32_000)
    assert spilled.counters.scratch_bytes_per_thread > 0 < spilled.counters.local_bytes
    assert (spilled.counters.registers_per_thread, spilled.counters.distinct_read_bytes) == (24, 24 * 32_000 * 4)


def test_lanes_go_through_a_jump_table(count):
    cases = count("cases", 16, 256, X)
    assert cases.lanes("store") == 256 * sum(1 + case % 3 for case in range(14))
    assert not cases.counters.underived


def test_slow_paths_and_failed_assertions_are_not_taken(count):
    maths = count("maths", 16, 256, X, Y)
    assert not maths.counters.underived
    assert (maths.lanes("store"), maths.counters.local_bytes) == (3 * 4096, 0)
    assert not maths.code.instructions["executions"][[op.kind == "call" for op in maths.code.ops]].any()
    asserted = count("asserted", 16, 256, X, Y)
    assert (asserted.counters.underived, asserted.lanes("store")) == ([], 4096)


def test_an_address_from_data_is_unknown(count):
    gather = count("gather", 4096, 256, X, Y, Z)
    assert gather.rows("load", "global")["global_sectors"].isna().tolist() == [False, True]
    assert (gather.counters.read_bytes, gather.counters.written_bytes) == (None, 4 * MILLION)
    assert gather.counters.underived[0].startswith("an address from data (line ")
    assert gather.lanes("load") == 2 * MILLION


def test_a_branch_on_data_makes_unknown_only_what_it_governs(count):
    ragged = count("ragged", 4096, 256, X, Y, Z)
    assert (ragged.counters.instructions, ragged.counters.work, ragged.counters.read_bytes) == (None, None, None)
    assert ragged.counters.underived[0].startswith("a branch on data (line ")
    assert ragged.lanes("store") == MILLION


def test_a_call_through_a_pointer_leaves_the_totals_unknown(count):
    counters = count("indirect", 16, 256, X, Y).counters
    assert (counters.instructions, counters.work, counters.read_bytes) == (None, None, None)
    assert counters.underived[0].startswith("a call of a function outside the kernel")


def test_a_loop_that_never_ends_is_given_up(count, monkeypatch):
    for module in (evaluation, counts):
        monkeypatch.setattr(module, "MAX_WORK", 20_000_000)
    endless = count("endless", 1000, 256, X, 12345679)
    assert endless.counters.instructions is None
    assert endless.counters.underived[0].startswith(evaluation.TOO_LONG)


D, BIG, SCALE, WORDS, HALVES = 37, 0x12345678901, 0.25, [5, -6, 70, 800, 9000, 1, 2, 3], [-4, 50, 600, -7000]


def unsigned(value):
    return value % 2**32


def signed(value, bits=32):
    return (value + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1)


def quotient(a, b):
    return abs(a) // b * (1 if a >= 0 else -1)


def remainder(a, b):
    return a - quotient(a, b) * b


def i_of(thread):
    return thread * 7919 - 500000


def u_of(thread):
    return unsigned(i_of(thread) * 2654435761)


def of_lanes(thread):
    lane, first = thread % 32, thread - thread % 32
    ballot = sum(bool(u_of(first + each) & 64) << each for each in range(32))
    others = thread + 3 * (lane < 29), thread - lane % 8 + 2, thread - (lane > 0)
    return unsigned(u_of(thread ^ 5) + sum(map(i_of, others)) + ballot)


def of_bytes(i, u):
    both = struct.pack("<Ii", u, i)
    permuted = int.from_bytes(bytes(both[place] for place in (1, 5, 2, 6)), "little")
    return unsigned(permuted + signed(u, 16) + signed(u >> 5, 8) + (u * unsigned(i) >> 32) + (i * signed(u) >> 32))


def of_bits(i, u):
    zeros, first = 32 - (u >> (i & 31)).bit_length(), (u & -u).bit_length()
    return unsigned(u.bit_count() + 3 * zeros + int(f"{u:032b}"[::-1], 2) + 5 * first + ((u & ~i) ^ (D | u >> 3)))


EXPRESSIONS = {
    "divide": lambda i, u, t: unsigned(quotient(i, D) + 3 * remainder(i, D) + u // D + quotient(i, 7) + u % 1000),
    "divide_long": lambda i, u, t: (
        quotient(i * BIG, BIG // 3 + D) + remainder(i * BIG, D + 1) + quotient(i * BIG, 1000003)
    ),
    "shifts": lambda i, u, t: (
        unsigned((u >> (i & 31)) + (i >> (u & 31)) + (u << (D & 31))) + (BIG >> (u & 63)) + (BIG << (u & 15))
    ),
    "extremes": lambda i, u, t: (
        unsigned(min(i, D) + max(u, 77777 * D) + abs(i)) + min(i * BIG, BIG) + max(min(i + D, 99), -99999)
    ),
    "bits": lambda i, u, t: of_bits(i, u),
    "bytes": lambda i, u, t: of_bytes(i, u),
    "reals": lambda i, u, t: int(np.floor(i * SCALE)) + int(i * 0.375) + (i * SCALE > 3) + min(i, 1000),
    "lanes": lambda i, u, t: of_lanes(t),
    "shape": lambda i, u, t: t % 64 + 3 * 64 + 5 * 4 + 7 + 11 + 13,
    "tables": lambda i, u, t: WORDS[u % 8] + HALVES[u >> 30] + (i & 1023) ** 2 - D,
}


@pytest.mark.parametrize("kernel", EXPRESSIONS)
def test_the_meaning_of_opcodes(count, kernel):
    results = (EXPRESSIONS[kernel](i_of(thread), u_of(thread), thread) for thread in range(4 * 64))
    stores = sum(unsigned((unsigned(each) ^ unsigned((each >> 32) * 31)) * 2654435761) >> 27 for each in results)
    hashed = count(kernel, 4, 64, X, D, BIG, SCALE, struct.pack("<8i4h", *WORDS, *HALVES).hex())
    assert (hashed.counters.underived, round(hashed.lanes("store"))) == ([], stores)

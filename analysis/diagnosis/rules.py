"""Every rule. Of two findings that are worth the same, the one listed earlier comes first."""

from stallwise.analysis.diagnosis import (
    compute_rules,
    copy_rules,
    latency_rules,
    launch_rules,
    memory_rules,
    reuse_rules,
    structure_rules,
)
from stallwise.analysis.diagnosis.candidate import Rule

# Needless work, which is there to be seen even while something else holds the time.
WASTE_RULES: tuple[Rule, ...] = (
    structure_rules.thread_per_row,
    memory_rules.atomic_contention,
    memory_rules.local_memory,
    memory_rules.uncoalesced_access,
    copy_rules.misaligned_copies,
    reuse_rules.reads_again,
    reuse_rules.loads_for_each_use,
    reuse_rules.small_matrix_tiles,
    memory_rules.bank_conflict,
    compute_rules.matrix_units_idle,
    compute_rules.double_precision,
    compute_rules.expensive_math,
    compute_rules.divergence,
)
# Too little in flight, which is a fault only where the waiting shows.
IDLENESS_RULES: tuple[Rule, ...] = (
    launch_rules.launch_overhead,
    launch_rules.small_grid,
    latency_rules.unpipelined_matrix_loop,
    latency_rules.serial_scalar_loads,
    launch_rules.low_occupancy,
    structure_rules.low_work_per_thread,
    structure_rules.one_cell_per_thread,
    launch_rules.barrier_wait,
    copy_rules.narrow_copies,
    memory_rules.narrow_access,
)
# These name a symptom that the causes above also bring about, so they stand only where none of those explains it.
RESIDUAL_RULES: tuple[Rule, ...] = (
    latency_rules.exposed_latency,
    compute_rules.dependency_chain,
    compute_rules.instruction_overhead,
)

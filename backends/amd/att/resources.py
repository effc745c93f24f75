"""What a traced kernel takes of a CU, and how many waves that lets reside."""

import math
import re
from dataclasses import replace

from stallwise.backends.amd import code_object
from stallwise.backends.amd.att.listing import Kernel
from stallwise.backends.amd.att.residency import Allocation
from stallwise.backends.amd.occupancy import chip_of, occupancy
from stallwise.schemas.counters import Counters, Device
from stallwise.schemas.trace import Residency

# Every gfx9 GPU that can be traced has the wave slots and the register file of this one.
_TRACEABLE_GFX9 = "gfx90a"
_RDNA_WAVE_SLOTS = 16
_REGISTER = re.compile(r"\b([va])(?:(\d{1,3})\b|\[\d+:(\d{1,3})\])")


def _arch(device: Device, generation: int | None) -> str | None:
    return device.arch or (_TRACEABLE_GFX9 if generation == 9 else None)


def wave_slots(device: Device, generation: int | None) -> int | None:
    if device.max_waves_per_unit and device.schedulers_per_unit:
        return device.max_waves_per_unit // device.schedulers_per_unit
    if chip := chip_of(_arch(device, generation)):
        return chip.waves_per_simd
    return _RDNA_WAVE_SLOTS if generation in (11, 12) else None


def named_registers(kernel: Kernel) -> int | None:
    """Vector and accumulation registers, up to the highest that an instruction names."""
    used = {"v": 0, "a": 0}
    for line in kernel.lines:
        for bank, single, last in _REGISTER.findall(line.isa):
            used[bank] = max(used[bank], int(single or last) + 1)
    return (math.ceil(used["v"] / 4) * 4 + used["a"] if used["a"] else used["v"]) or None


def with_register_limit(
    residency: Residency, kernel: Kernel, registers: int | None, device: Device, generation: int | None
) -> Residency:
    named = named_registers(kernel)
    arch = _arch(device, generation)
    if not (chip := chip_of(arch)):
        return replace(residency, named_registers=named)
    one_wave_each = (device.wave_size or chip.wave_size) * chip.simds  # such a block counts waves per SIMD
    fit = occupancy(device.model_copy(update={"arch": arch}), vgprs=registers or named, block_size=one_wave_each)
    limit = fit.blocks_per_unit.get("registers")
    return replace(residency, named_registers=named, register_limit=limit and min(limit, chip.waves_per_simd))


def counters_of(
    device: Device, built: code_object.Kernel | None, allocation: Allocation | None, residency: Residency | None
) -> Counters | None:
    """The code object has exact registers; the dispatch has the block size, and LDS with its dynamic part."""
    counters = Counters()
    if allocation:
        counters.registers_per_thread = allocation.vgprs or None
        counters.shared_bytes_per_block = allocation.lds_size
    if built:
        counters.registers_per_thread = built.vector_registers or counters.registers_per_thread
        counters.scalar_registers = built.scalar_registers
        counters.scratch_bytes_per_thread = built.scratch_bytes
        device = device.model_copy(update={"wave_size": built.wave_size or device.wave_size})
    if built and not allocation and built.lds_bytes:
        counters.shared_bytes_per_block = built.lds_bytes
        counters.notes.append("The LDS size is the static one; a launch can ask for more.")
    if allocation:
        counters.blocks_per_unit, counters.occupancy_limit_pct = occupancy(
            device,
            vgprs=counters.registers_per_thread,
            sgprs=counters.scalar_registers,
            lds_bytes=allocation.lds_size,
            block_size=math.prod(allocation.block),
        )
    if residency and residency.slots:
        counters.occupancy_pct = 100 * residency.mean / residency.slots
    return None if counters == Counters() else counters

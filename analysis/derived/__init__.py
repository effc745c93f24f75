"""Completes derived counts with what a profiler would have measured: occupancy, the units' loads, and waits."""

from dataclasses import replace
from functools import cached_property

from stallwise.analysis.derived.launch import DerivedLaunch, completed_device
from stallwise.analysis.derived.loads import Loads
from stallwise.analysis.derived.waits import Waits
from stallwise.analysis.roofline.stop import RAMP_US
from stallwise.schemas.counters import Counters
from stallwise.schemas.profile import Disassembly, Measurement, Profile

DERIVED = (
    "Counts are derived from the kernel's binary and arguments, not measured. Loads and each line's share of the time "
    "are modelled, and DRAM bytes are the least that cold caches allow."
)


class _Modelled:
    def __init__(self, profile: Profile, measured: Measurement) -> None:
        self._profile, self._measured = profile, measured

    @cached_property
    def _waits(self) -> Waits:
        return Waits(Loads(DerivedLaunch(self._profile, self._measured)))

    def counters(self) -> Counters:
        loads = self._waits.loads
        launch = loads.launch
        figures = {"occupancy_pct": self._waits.occupancy_pct, "notes": [DERIVED, *launch.notes, *loads.notes]}
        counters = launch.counters.model_copy(update=launch.figures() | loads.traffic() | figures)
        if not (launch.is_known and counters.most_instructions):
            return counters
        time_us = launch.time_us or self._waits.cycles / launch.clock_mhz + RAMP_US
        timed = counters.model_copy(update=loads.throughputs(time_us))
        return timed if launch.time_us else counters.model_copy(update={"if_timed": (time_us, timed)})

    def code(self) -> Disassembly:
        code, stalls = self._waits.loads.launch.code, self._waits.stalls
        cycles = stalls.sum(axis="columns") + code.instructions["executions"].fillna(0)
        return replace(
            code,
            instructions=code.instructions.assign(modelled_cycles=cycles),
            stalls=stalls,
            stall_kinds={kind: kind for kind in self._waits.kinds},
            notes=[DERIVED, *code.notes],
        )


def with_models(profile: Profile) -> Profile:
    """The models are still run only when they are asked for."""
    if not any(each.derived for each in profile.measurements):
        return profile
    profile = replace(profile, device=completed_device(profile.device))
    models = [_Modelled(profile, each) for each in profile.measurements]
    measurements = [
        replace(each, read_counters=model.counters, read_code=model.code) if each.derived else each
        for each, model in zip(profile.measurements, models, strict=True)
    ]
    return replace(profile, measurements=measurements)

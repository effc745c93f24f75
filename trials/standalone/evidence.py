"""What the judge keeps of one function, and whether its times can be believed."""

from __future__ import annotations

import math
from collections.abc import Iterable
from statistics import median
from typing import Any

from stallwise.trials.standalone.sign_test import SAME_WITHIN, gain_of

NARROW = 0.01  # an interval this narrow needs no more rounds
CLEAR = 0.2  # a change in log time that no bias between two processes explains
WORTH_DECIDING = 0.05
CLOCK_SLACK_US = 300
HOST_BYTES_PER_S, GPU_BYTES_PER_S = 1e12, 1e13  # beyond any memory, where the real figure is unknown
PEAK_MARGIN = 1.5


def _lower_quartile(values: list[float]) -> float:
    return sorted(values)[len(values) // 4]


class Evidence:
    def __init__(self, candidates: int) -> None:
        self._candidates = candidates
        self.trial: dict[str, Any] = {"times_us": [], "baseline_times_us": [], "checked": False}
        self.heats: list[list[float]] = []  # log speedups, for each fresh pair of processes
        self.unexplained_us: list[float] = []  # the judge's clock, less the time that the process reported
        self.host_shares: list[float] = []
        self.calls_s: list[float] = []  # by the judge's clock
        self.turn_s = 0.0  # its last call, with the preparation
        self.proved: set[str] = set()  # the results that it has matched within limits that were sharp
        self.random: dict[str, list[float]] = {}  # as the referee last gave it
        self._blunt: dict[str, str] = {}

    @property
    def is_out(self) -> bool:
        return "failure" in self.trial

    @property
    def call_s(self) -> float:
        """Of a call that a busy host did not hold up."""
        return _lower_quartile(self.calls_s)

    def fail(self, failure: str, reason: str) -> None:
        self.trial.update(failure=failure, reason=reason)

    def note_check(self, outcome: dict[str, Any], paths: Iterable[str]) -> None:
        self.trial.update(checked=True, max_error=max(outcome["max_error"], self.trial.get("max_error", 0.0)))
        self.proved.update({*paths, *self._blunt} - outcome["blunt"].keys())
        self._blunt.update(outcome["blunt"])
        self.random = outcome["random"]

    def conclude_check(self, why_unchecked: str | None) -> None:
        """One round with sharp limits is proof enough, unless it draws other random numbers."""
        unproved = (why for path, why in self._blunt.items() if path not in self.proved or path in self.random)
        if not self.is_out and (why := next(unproved, why_unchecked)):
            self.trial.update(checked=False, unchecked=why)

    def add(self, time_us: float, baseline_us: float) -> None:
        self.trial["times_us"].append(time_us)
        self.trial["baseline_times_us"].append(baseline_us)
        self.heats[-1].append(math.log(baseline_us / time_us))

    def _change(self) -> tuple[float, float]:
        """The median log speedup, and its distance from the further end of the sign test's interval."""
        gain = gain_of(self.trial["baseline_times_us"], self.trial["times_us"], self._candidates)
        if not gain:
            return 0.0, math.inf
        return math.log(gain.speedup), math.log(max(gain.high / gain.speedup, gain.speedup / gain.low))

    def is_settled(self) -> bool:
        change, width = self._change()
        return width < max(NARROW, (abs(change) - SAME_WITHIN) / 3)

    def may_be_bias(self) -> bool:
        """Two processes that run the same code can differ by a few percent for their whole lives."""
        if not any(self.heats):
            return False
        change, width = self._change()
        return abs(change) - width < CLEAR and abs(change) > max(NARROW, min(width, WORTH_DECIDING))

    def _bias_doubt(self) -> str | None:
        changes = [median(heat) for heat in self.heats if heat]
        change, width = self._change()
        least = min(each * math.copysign(1, change) for each in changes)
        if abs(change) <= max(width, SAME_WITHIN) or least > min(CLEAR, max(SAME_WITHIN, max(changes) - min(changes))):
            return None
        figures = ", ".join(f"{math.exp(each):.3f}x" for each in changes)
        return f"Fresh processes disagree on the speedup ({figures}), so it may be noise of the machine."

    def doubt(self, baseline: Evidence, moved_bytes: list[int], gpu: dict[str, Any] | None) -> str | None:
        """`moved_bytes` are those of the inputs and of the outputs."""
        if not self.trial["times_us"]:
            return "timeout_s left no time to measure it. Raise timeout_s."
        own_us, baseline_us = median(self.trial["times_us"]), median(self.trial["baseline_times_us"])
        peak = PEAK_MARGIN * (gpu["bytes_per_s"] or GPU_BYTES_PER_S) if gpu else HOST_BYTES_PER_S
        for size in (
            sum(moved_bytes),
            moved_bytes[1],
        ):  # a baseline under the first limit reads only part of its inputs
            least_us = (size - (gpu["l2_bytes"] if gpu else 0)) / peak * 1e6
            if 2 * own_us < baseline_us and own_us < least_us <= baseline_us:
                return (
                    f"No memory moves its {size:,} bytes in {own_us:.3g} us. "
                    "It returns a view or a kept result, or reads only part of its inputs."
                )
        usual_us = _lower_quartile(baseline.unexplained_us)
        hidden_us = _lower_quartile(self.unexplained_us) - usual_us
        if own_us < baseline_us and hidden_us > max(usual_us + CLOCK_SLACK_US, (baseline_us - own_us) / 2):
            return (
                f"It reported {own_us:,.0f} us, but the judge's own clock saw {hidden_us:,.0f} us more in each call. "
                "It changes the timer, or returns a view that leaves work to its reader."
            )
        return self._bias_doubt()

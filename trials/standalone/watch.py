"""Noticing another process on an NVIDIA GPU, or throttling. It only reads, through NVML."""

from __future__ import annotations

import contextlib
import ctypes
import time
from ctypes import byref, c_uint, c_ulonglong, c_void_p
from typing import Any

POWER_CAP = 0x4
SLOWDOWNS = 0x8 | 0x20 | 0x40 | 0x80  # by the hardware, for heat, and by the power brake
BUSY_PCT = 10
SETTLE_S, POLL_S = 1.2, 0.05  # NVML averages its utilisation over a second at most
_OK, _TOO_MANY = 0, 7


class Watch:
    def __init__(self, bus: str) -> None:
        self._device = c_void_p()
        self._nvml: Any = None
        self._reasons: list[int] = []
        with contextlib.suppress(OSError, AttributeError):
            nvml = ctypes.CDLL("libnvidia-ml.so.1")
            if not nvml.nvmlInit_v2() and not nvml.nvmlDeviceGetHandleByPciBusId_v2(bus.encode(), byref(self._device)):
                self._nvml = nvml

    def _read(self, name: str, *arguments: Any) -> int | None:
        function = getattr(self._nvml, name, None)
        return int(function(self._device, *arguments)) if function else None

    def sample(self) -> None:
        reasons = c_ulonglong()
        if self._read("nvmlDeviceGetCurrentClocksThrottleReasons", byref(reasons)) == _OK:
            self._reasons.append(reasons.value)

    def _stays_busy(self) -> bool:
        deadline, rates = time.monotonic() + SETTLE_S, (c_uint * 2)()
        while self._read("nvmlDeviceGetUtilizationRates", rates) == _OK and rates[0] >= BUSY_PCT:
            if time.monotonic() > deadline:
                return True
            time.sleep(POLL_S)
        return False

    def report(self, own_processes: int) -> tuple[str | None, list[str]]:
        """Why the times since the last report support no verdict, and lesser notes. Our processes must be idle."""
        reasons, self._reasons = self._reasons, []
        count, notes = c_uint(), []
        if self._read("nvmlDeviceGetComputeRunningProcesses_v3", byref(count), None) not in (_OK, _TOO_MANY):
            notes.append("NVML did not answer, so another process on the GPU would have gone unnoticed.")
        elif count.value > own_processes:
            if self._stays_busy():
                return "Another process is using the GPU. Run again when it is done, or pass another `gpu`.", notes
            notes.append("Another process has the GPU open. It was idle when the timing ended.")
        if 2 * sum(bool(each & SLOWDOWNS) for each in reasons) > len(reasons):
            return "The GPU was throttled for heat or power in most rounds. Let it cool, and run again.", notes
        if any(each & (SLOWDOWNS | POWER_CAP) for each in reasons):
            notes.append("The GPU lowered its clock for heat or power in some rounds, for both sides alike.")
        return None, notes

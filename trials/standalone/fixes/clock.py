"""Moments in a program, as its GPU reaches them."""

from __future__ import annotations

import time
from typing import Any, NamedTuple


class Mark(NamedTuple):
    host_s: float
    event: Any  # None without a GPU


def mark(torch: Any, device: Any) -> Mark:
    """It does not wait for the GPU, so the host stays as far ahead as it would be."""
    event = None
    if device is not None and not torch.cuda.is_current_stream_capturing():
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(device))
    return Mark(time.perf_counter(), event)


def seconds_between(start: Mark, end: Mark) -> float:
    if start.event is None or end.event is None:
        return end.host_s - start.host_s
    end.event.synchronize()
    return float(start.event.elapsed_time(end.event)) / 1e3


def gpu_of(tensors: Any) -> Any:
    return next((each.device for each in tensors if getattr(each, "is_cuda", False)), None)

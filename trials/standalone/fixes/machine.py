"""How many runs of a program its machine can hold."""

from __future__ import annotations

import math
import os
from typing import Any

from stallwise.hosts.standalone.supervise import about, living_descendants

CONTEXT_BYTES = 1 << 30  # of a process on the GPU, beyond what PyTorch's allocator holds
HEADROOM = 1.25  # a switch may need more memory than the baseline


def _control_group(name: str) -> list[int]:
    """The numbers in a file of the container's limits. There are none where it sets none."""
    try:
        with open(f"/sys/fs/cgroup/{name}") as file:
            return [int(word) for word in file.read().split()]
    except (OSError, ValueError):
        return []


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0))
    quota = _control_group("cpu.max")
    return min(cores, math.ceil(quota[0] / quota[1])) if quota else cores


def _kilobytes(text: bytes, field: bytes) -> int:
    return next((int(line.split()[1]) for line in text.splitlines() if line.startswith(field)), 0)


def _room_on_host() -> float:
    """Loader workers share most of their pages with the process that forked them."""
    own = _kilobytes(about("self", "status"), b"VmRSS:") << 10
    needed = own * (1 + len(living_descendants(os.getpid())) / 10)
    free = _kilobytes(about(".", "meminfo"), b"MemAvailable:") << 10
    return min([free + needed, *_control_group("memory.max")]) / (HEADROOM * max(needed, 1))


def room_for_runs(torch: Any, device: Any) -> int:
    """Of runs like this process, which is one of them."""
    room = _room_on_host()
    if device is not None:
        free = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) + CONTEXT_BYTES
        room = min(room, free / (HEADROOM * torch.cuda.max_memory_reserved(device) + CONTEXT_BYTES))
    return max(int(room), 1)

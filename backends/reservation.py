"""Finding a GPU that can be profiled, and having it to ourselves."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from stallwise.backends.allotment import Allotment, Slot, allotment_of
from stallwise.backends.registry import COLLECTORS
from stallwise.hosts import leftovers
from stallwise.hosts.local import Host
from stallwise.schemas.capture import Detection, Gpu, Problem
from stallwise.schemas.errors import CaptureError, InputError
from stallwise.schemas.vendors import TRAITS, Vendor

LOCK_POLL_S = 0.2
_STARTS_RANKS = frozenset({"torchrun", "torch.distributed.run", "mpirun", "mpiexec", "deepspeed", "accelerate"})
_NO_REMOTE_GPU = Problem(
    problem="No NVIDIA or AMD GPU was found on the launcher's remote side.",
    remedy="Have the launcher ask for one, as with srun --gpus=1, or start the container with its GPUs.",
)
_NO_GPU = Problem(
    problem="No NVIDIA or AMD GPU was found here.",
    remedy="Pass a capture made elsewhere as `profile`, or reach a machine that has a GPU with `launcher`.",
)


def _no_gpu(host: Host) -> Problem:
    return _NO_GPU if host.local is host else _NO_REMOTE_GPU


def detect_all(host: Host) -> Detection:
    found = [collector.detect(host, ()) for collector in COLLECTORS.values()]
    gpus = [gpu for each in found for gpu in each.gpus]
    return Detection(
        gpus=gpus,
        profilers=[profiler for each in found for profiler in each.profilers],
        problems=[problem for each in found for problem in each.problems] + ([] if gpus else [_no_gpu(host)]),
    )


def _find_vendor(host: Host, needs_profiler: bool, command: Sequence[str]) -> tuple[Vendor, list[Gpu]]:
    """A profiler without a listed GPU still gets its chance: containers often lack the tool that lists them."""
    found: dict[Vendor, Detection] = {}
    for vendor, collector in COLLECTORS.items():
        if not needs_profiler and (gpus := collector.list_gpus(host)):
            return vendor, gpus
        found[vendor] = each = collector.detect(host, command)
        if each.gpus and (each.profilers or not needs_profiler):
            return vendor, each.gpus
    for vendor, each in found.items():
        if each.profilers and not any(other.gpus for other in found.values()):
            return vendor, []
    problem = next((problem for each in found.values() for problem in each.problems), _no_gpu(host))
    raise CaptureError(f"{problem.problem} {problem.remedy}")


def _try_to_hold(held: ExitStack, locks: Path, vendor: str, name: str) -> bool:
    with suppress(Timeout):
        held.enter_context(FileLock(locks / f"{vendor}-{name.encode().hex()[:100]}.lock", timeout=0))
        return True
    return False


@contextmanager
def _first_free(locks: Path, vendor: str, choices: list[list[str]], host: Host) -> Iterator[int]:
    """Holds all the GPUs of one choice, and never only some while it waits."""
    while True:
        for place, names in enumerate(choices):
            with ExitStack() as held:
                if all(_try_to_hold(held, locks, vendor, name) for name in dict.fromkeys(names)):
                    leftovers.end_leftovers()
                    yield place
                    return
        host.progress("Waiting for another capture to leave the GPU")
        time.sleep(LOCK_POLL_S)


def _renumbered(host: Host, vendor: Vendor, gpus: Sequence[Gpu]) -> list[str]:
    """A container that is given some of this machine's GPUs counts them from 0, so it may be using any of them."""
    here = COLLECTORS[vendor].detect(host.local, ()).gpus if host.local is not host else []
    if len(here) <= len(gpus):
        return []
    # The runtime's own variables do not reach into a container.
    env = {name: value for name, value in host.local.env.items() if name not in TRAITS[vendor].runtime_devices}
    listed = allotment_of(TRAITS[vendor], here, env if TRAITS[vendor].lists_only_visible else {})
    return [slot.name for slot in listed.slots]


@contextmanager
def reserve(
    host: Host, locks: Path, asked: int | None, needs_profiler: bool, command: Sequence[str] = ()
) -> Iterator[Vendor]:
    """Holds a GPU that can be profiled."""
    vendor, gpus = _find_vendor(host, needs_profiler, command)
    with _hold(host, locks, asked, command, vendor, allotment_of(TRAITS[vendor], gpus, host.env)):
        yield vendor


@contextmanager
def take_turn(host: Host, locks: Path, asked: int | None, command: Sequence[str] = ()) -> Iterator[Gpu | None]:
    """As `reserve`, for work that needs neither a profiler nor a GPU. Without a GPU, it takes turns at the host."""
    found = None
    with suppress(CaptureError):
        found = _find_vendor(host, False, command)
    if not found:
        if asked is not None:
            raise InputError(f"There is no GPU {asked}: none was found. Leave `gpu` out to time the host.")
        with nullcontext() if host.scheduled else _first_free(locks, "host", [["0"]], host):
            yield None
        return
    vendor, gpus = found
    allotment = allotment_of(TRAITS[vendor], gpus, host.env)
    with _hold(host, locks, asked, command, vendor, allotment) as slot:
        yield (allotment.gpu(slot) or gpus[0]) if slot and gpus else None


@contextmanager
def _hold(
    host: Host, locks: Path, asked: int | None, command: Sequence[str], vendor: Vendor, allotment: Allotment
) -> Iterator[Slot | None]:
    """Waits for a free GPU and makes it the program's first. Unless one was asked for, the others stay visible.

    A job of several ranks waits for all of its GPUs, and one that a scheduler has started for none.
    """
    if host.scheduled and asked is not None:
        raise InputError("The scheduler chooses the GPU. Leave `gpu` out, and ask for a kind of GPU in `launcher`.")
    slots = allotment.slots if asked is None else [allotment.slot_of(asked)]
    if host.scheduled or not slots:
        with nullcontext() if host.scheduled else _first_free(locks, "host", [["0"]], host):
            yield slots[0] if slots else None
        return
    choices = allotment.like_the_first() if asked is None else slots
    others = _renumbered(host, vendor, allotment.gpus)
    takes_all = others or host.tasks > 1 or any(Path(word).name in _STARTS_RANKS for word in command)
    names = [[slot.name for slot in slots] + others] if takes_all else [[slot.name] for slot in choices]
    with _first_free(locks, vendor, names, host) as place:
        chosen = choices[place]
        if asked is not None or place:
            host.env = allotment.showing([chosen, *(slot for slot in slots if slot != chosen)])
        yield chosen

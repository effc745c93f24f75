"""The two things that a backend provides. A vendor's traits, the third, are data in `schemas/vendors.py`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from stallwise.hosts.local import Host
from stallwise.schemas.capture import CaptureRequest, Collected, Detection, Gpu, Target
from stallwise.schemas.profile import Profile
from stallwise.schemas.vendors import Vendor


@dataclass(frozen=True)
class Reader:
    """Reads one family of file formats, which need not belong to one vendor."""

    # Takes a file or a folder. None means another format; InputError means this one, but unusable.
    read: Callable[[Path], Profile | None]
    # The files and folders beside a file that reading it may consult. A change in one is a change in the profile.
    companions: Callable[[Path], list[Path]] = lambda path: []
    # Whether a file looks like a capture of this family, from its name or its first bytes.
    recognises: Callable[[Path], bool] = lambda path: False
    # Where a folder of one capture has the files that it recognises.
    places: tuple[str, ...] = ("*",)


class Injection(NamedTuple):
    """A library that records a timeline, which a process can also load by itself once it runs."""

    library: str
    env: dict[str, str]
    folder_variable: str  # names the folder to record into


@dataclass(frozen=True)
class Collector:
    """Runs programs under one vendor's profiler."""

    vendor: Vendor
    # The fields of CaptureRequest that it alone takes. Every other collector refuses them.
    options: tuple[str, ...]
    # Finds the vendor's GPUs and profiler. With neither there, it has no problems to report.
    # The command, if there is one, can bring a profiler of its own in its environment.
    detect: Callable[[Host, Sequence[str]], Detection]
    # Runs the program once, into a folder, and times its launches. The first part lists them.
    survey: Callable[[CaptureRequest, Host, Path], Collected]
    # Runs it again, and collects what `request.depth` asks for of one launch.
    profile_launch: Callable[[CaptureRequest, Target, Host, Path], Collected]
    # Builds the library for a capture into this folder, where the vendor has one.
    injection: Callable[[Host, Path], Injection] | None = None
    # Lists the GPUs sooner than `detect` does, for work that needs no profiler.
    list_gpus: Callable[[Host], list[Gpu]] = lambda host: []
    # Stores the binary and the arguments of a launch, for derived counts, where the survey keeps them. It takes the
    # survey, launches in order of preference, the program's folder and the capture's; and gives a launch and a part.
    keep_launch: Callable[[Profile, Sequence[int], Path, Path], tuple[int, str]] | None = None

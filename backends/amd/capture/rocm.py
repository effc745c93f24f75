"""The ROCm install where the GPU is: its GPUs, its rocprofv3, and what the two can collect."""

import glob
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from stallwise.backends.allotment import Allotment, allotment_of
from stallwise.backends.amd.capture.failures import (
    NO_ACCESS,
    NO_DECODER,
    NO_DEVICE,
    UNCOUNTED_GPU,
    crash_line,
    last_line,
    line_of,
    without_colours,
)
from stallwise.backends.amd.capture.listing import Abilities, parse_listing
from stallwise.backends.failures import Failure
from stallwise.hosts.local import Host
from stallwise.hosts.standalone.supervise import Finished
from stallwise.schemas.capture import Detection, Gpu, Problem, Profiler
from stallwise.schemas.errors import CaptureError
from stallwise.schemas.vendors import TRAITS

_FOLDERS = ("/opt/rocm/bin", "/opt/rocm/core/bin", "/opt/rocm/core-*/bin", "/opt/rocm-*/bin")
_TRACEABLE = re.compile(r"gfx(90a|9[45]\w|1\d{3})")
_SYSTEM_FOLDERS = (Path("/bin"), Path("/usr/bin"))
_UNCOUNTED = ("gfx1036", "gfx1103")  # integrated GPUs that are known to have no counters
_COUNTS_BESIDE_THEM = (1, 3)  # the first release of rocprofiler-sdk that is known to
_INSTALL = "Install ROCm 7.0 or later with its rocprofiler-sdk package, and put its bin folder on PATH."
_MISSING = Problem(problem="rocprofv3 was not found on PATH, in $ROCM_PATH or under /opt/rocm.", remedy=_INSTALL)
_CHOICE = "STALLWISE_ROCPROFV3"


def _field(name: str, text: str) -> str | None:
    found = re.search(rf"^[ \t]*{name}:[ \t]*(\S.*?)\s*$", text, re.MULTILINE)
    return found[1] if found else None


def parse_rocminfo(text: str) -> list[Gpu]:
    system, *agents = re.split(r"^Agent \d+", without_colours(text), flags=re.MULTILINE)
    driver = re.search(r"ROCk module version (\S+)", system)
    gpus: list[Gpu] = []
    for agent in agents:
        if _field("Device Type", agent) == "GPU" and (arch := _field("Name", agent)):
            pool = re.search(r"Segment: +GLOBAL.*\s+Size: +(\d+)\S* KB", agent)
            gpu = Gpu(
                index=len(gpus),
                vendor="amd",
                name=_field("Marketing Name", agent) or arch,
                arch=arch,
                memory_mib=int(pool[1]) // 1024 if pool else None,
                driver=driver[1] if driver else None,
            )
            gpus.append(gpu)
    return gpus


@dataclass
class Rocm:
    """Each question is put to the machine once, when its answer is first needed."""

    host: Host
    command: Sequence[str] = ()  # the program to profile

    def _find(self, program: str, beside: Sequence[Path] = ()) -> str | None:
        roots = [f"{self.host.env[name]}/bin" for name in ("ROCM_PATH", "ROCM_HOME") if self.host.env.get(name)]
        return self.host.find(program, [*(glob.escape(str(folder)) for folder in beside), *roots, *_FOLDERS])

    def _own(self) -> str | None:
        """ROCm's wheels put one in their environment's bin folder. Any other would load a second copy of ROCm."""
        pythons = [word for word in self.command[1:] if re.fullmatch(r"python[\d.]*|torchrun", Path(word).name)]
        for word in [*pythons[:1], *(".venv/bin/python" if word == "uv" else word for word in self.command[:1])]:
            program = self.host.cwd / word if "/" in word else self.host.find(word)
            folder = Path(program).parent if program else None
            if folder and folder not in _SYSTEM_FOLDERS and (path := self.host.find(str(folder / "rocprofv3"))):
                return path
        return None

    @cached_property
    def path(self) -> str | None:
        if chosen := self.host.env.get(_CHOICE):
            return self.host.find(chosen)
        return self._own() or self._find("rocprofv3")

    def _ask(self, *options: str) -> Finished:
        assert self.path
        return self.host.ask([self.path, *options])

    @cached_property
    def rocminfo(self) -> Finished | None:
        path = self._find("rocminfo", [Path(self.path).parent] if self.path else [])
        return self.host.ask([path]) if path else None

    @cached_property
    def _version(self) -> Finished:
        return self._ask("--version")

    @property
    def version(self) -> str | None:
        sdk, rocm = _field("version", self._version.output), _field("rocm_version", self._version.output)
        return f"{sdk} (ROCm {rocm})" if sdk and rocm else sdk

    @cached_property
    def options(self) -> frozenset[str]:
        return frozenset(re.findall(r"--[a-z][\w-]+", self._ask("--help").output))

    @cached_property
    def _listed(self) -> Finished:
        return self._ask("--list-avail")

    @cached_property
    def listing(self) -> dict[str, Abilities]:
        return parse_listing(self._listed.output)

    @cached_property
    def listing_problem(self) -> Problem | None:
        """Then what it printed may be only a part."""
        if not self._listed.code and not self._listed.timed_out and self.listing:
            return None
        how = "did not end" if self._listed.timed_out else "failed" if self._listed.code else "lists no GPU"
        return Problem(
            problem=f"`rocprofv3 --list-avail` {how}, so what the GPU can collect is not known, and the usual "
            f"counters and sampling methods are tried. It said: {crash_line(self._listed.output)}",
            remedy=f"Mend that install, or name another rocprofv3 in {_CHOICE}.",
        )

    @cached_property
    def uncounted(self) -> list[str]:
        """The GPUs beside the program's that have no counters. rocprofv3 lists those that are hidden too."""
        known = [arch for arch in (*self.listing, *(gpu.arch for gpu in self.gpus)) if arch and arch in _UNCOUNTED]
        empty = [arch for arch, each in self.listing.items() if arch.startswith("gfx") and not each.counters]
        return sorted({*(known if self.listing_problem else empty + known)} - self._counted - {self.arch or ""})

    @property
    def _counted(self) -> set[str]:
        return {arch for arch, each in self.listing.items() if each.counters}

    @property
    def _uncounted_failure(self) -> Failure:
        here = f" Here that is {', '.join(self.uncounted)}." if self.uncounted else ""
        return replace(UNCOUNTED_GPU, cause=UNCOUNTED_GPU.cause + here)

    @property
    def counting_problem(self) -> Problem | None:
        """A warning only: a point release may have the fix."""
        release = tuple(map(int, re.findall(r"\d+", self.version or "")[:2]))
        if release >= _COUNTS_BESIDE_THEM or not self.uncounted:
            return None
        return Problem(problem=self._uncounted_failure.cause, remedy=UNCOUNTED_GPU.remedy)

    @property
    def allotment(self) -> Allotment:
        return allotment_of(TRAITS["amd"], self.gpus, self.host.env)

    def reworded(self, counting: bool) -> dict[Failure, Failure]:
        """What the failures whose cause depends on the machine mean on this one."""
        told = {UNCOUNTED_GPU: self._uncounted_failure} if counting else {}
        if not self.allotment.slots:
            cause = f"{self.allotment.variable} leaves the program no GPU."
            told[NO_DEVICE] = replace(NO_DEVICE, cause=cause, remedy="Unset it, or have it name one from detect_gpu.")
        elif not self.gpus:
            told[NO_DEVICE] = NO_ACCESS
        return told

    @cached_property
    def gpus(self) -> list[Gpu]:
        return parse_rocminfo(self.rocminfo.output) if self.rocminfo else []

    @cached_property
    def arch(self) -> str | None:
        """Of the program's first GPU."""
        if not self.gpus:
            return next(iter(self.listing), None)
        return (next(map(self.allotment.gpu, self.allotment.slots), None) or self.gpus[0]).arch

    @property
    def abilities(self) -> Abilities:
        return self.listing.get(self.arch or "", Abilities())

    @property
    def decoder_options(self) -> list[str]:
        # Left to read this variable itself, the launcher takes each character for a folder, and searches all of "/".
        folders = [folder for folder in self.host.env.get("ROCPROF_ATT_LIBRARY_PATH", "").split(":") if folder]
        return ["--att-library-path", *folders] if folders else []

    @cached_property
    def problem(self) -> Problem | None:
        """Why nothing can be captured."""
        if not self.path and self.host.env.get(_CHOICE):
            return Problem(problem=f"{_CHOICE} names no program.", remedy="Set it to a rocprofv3's path, or unset it.")
        if not self.path:
            return _MISSING
        if self._version.code or not self.version:
            cause = f"{self.path} gives no version, so it is broken or older than ROCm 7.0"
            return Problem(problem=f"{cause}: {last_line(self._version.output)}", remedy=_INSTALL)
        if self.version.startswith("0."):
            return Problem(problem=f"{self.path} is version {self.version}, older than ROCm 7.0.", remedy=_INSTALL)
        return None

    @cached_property
    def trace_problem(self) -> Problem | None:
        """Why no thread trace can be captured."""
        if self.arch and not _TRACEABLE.fullmatch(self.arch):
            return Problem(problem=f"{self.arch} has no thread trace.", remedy="Use profile_application for counters.")
        if "--att" not in self.options:
            return Problem(problem=f"{self.path} was built without thread trace.", remedy=_INSTALL)
        # With --echo the launcher looks for its decoder, and starts nothing.
        if line_of(NO_DECODER, self._ask("--att", *self.decoder_options, "--echo", "--", "true").output):
            return Problem(problem=NO_DECODER.cause, remedy=NO_DECODER.remedy)
        return None

    def require(self) -> str:
        """The path of a usable rocprofv3."""
        if self.problem:
            raise CaptureError(f"{self.problem.problem} {self.problem.remedy}")
        assert self.path
        return self.path


def _gpu_problem(rocm: Rocm) -> Problem:
    if not rocm.rocminfo:
        return Problem(problem="rocminfo was not found, so AMD GPUs cannot be listed.", remedy=_INSTALL)
    if line := line_of(NO_ACCESS, rocm.rocminfo.output):
        return Problem(problem=f"{NO_ACCESS.cause} rocminfo said: {line}", remedy=NO_ACCESS.remedy)
    said = f" It said: {last_line(rocm.rocminfo.output)}" if rocm.rocminfo.code else ""
    return Problem(
        problem=f"rocminfo lists no AMD GPU.{said}",
        remedy="Check that the amdgpu driver is loaded and that ROCR_VISIBLE_DEVICES does not hide the GPU.",
    )


def _has_driver(host: Host) -> bool:
    test = host.find("test")
    return test is not None and host.ask([test, "-e", "/dev/kfd"]).code == 0


def detect(host: Host, command: Sequence[str] = ()) -> Detection:
    rocm = Rocm(host, command)
    if not (rocm.path or rocm.gpus or _has_driver(host)):
        return Detection()
    problems = [None if rocm.gpus else _gpu_problem(rocm), rocm.problem]
    collects = []
    if rocm.gpus and not rocm.problem:
        collects = ["kernel_times", *(["counters"] if rocm.abilities.counters else [])]
        collects += sorted({f"pc_sampling_{mode.method}" for mode in rocm.abilities.sampling})
        collects += [] if rocm.trace_problem else ["thread_trace"]
        problems += [rocm.listing_problem, rocm.counting_problem, rocm.trace_problem]
    profilers = []
    if rocm.path:
        profilers = [Profiler(name="rocprofv3", vendor="amd", path=rocm.path, version=rocm.version, collects=collects)]
    return Detection(gpus=rocm.gpus, profilers=profilers, problems=[problem for problem in problems if problem])

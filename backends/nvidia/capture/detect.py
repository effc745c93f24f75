"""Finds NVIDIA GPUs and ncu."""

import re

from stallwise.backends.nvidia.cupti.collect import prerequisites_problem
from stallwise.hosts.local import Host
from stallwise.schemas.capture import Detection, Gpu, Problem, Profiler

NCU_FOLDERS = (
    "/usr/local/cuda/bin",
    "/opt/nvidia/nsight-compute/*",
    "/usr/local/cuda-*/bin",
    "/usr/local/cuda*/nsight-compute-*",
    "/usr/local/NVIDIA-Nsight-Compute*",
    "/opt/cuda/bin",
    "/opt/cuda/nsight_compute",
    "/opt/nvidia/hpc_sdk/*/*/compilers/bin",
    "/usr/lib/nsight-compute",
)
SMI_FOLDERS = ("/usr/bin", "/usr/local/nvidia/bin", "/usr/lib/wsl/lib")
INSTALL_NCU = "Install Nsight Compute (it comes with the CUDA toolkit), or set STALLWISE_NCU to its ncu."
_NO_NCU = Problem(problem="ncu was not found, so counters cannot be collected.", remedy=INSTALL_NCU)
_STILL_DERIVED = "Causes, lines and the roofline then come from derived counts, and there are no stall samples."
_NO_DRIVER = Problem(
    problem="The CUDA driver's library, libcuda.so.1, cannot be loaded, so timelines cannot be recorded.",
    remedy="Put its folder on LD_LIBRARY_PATH, or start the container with its GPUs.",
)


def find_ncu(host: Host) -> str | None:
    if chosen := host.env.get("STALLWISE_NCU"):
        return host.find(chosen)
    toolkits = [f"{host.env[name]}/bin" for name in ("CUDA_HOME", "CUDA_PATH") if host.env.get(name)]
    return host.find("ncu", [*toolkits, *NCU_FOLDERS])


def is_wsl(host: Host) -> bool:
    """A container on Windows lacks WSL's variable, but shares its kernel."""
    uname = host.find("uname", ["/usr/bin", "/bin"])
    return "WSL_DISTRO_NAME" in host.env or bool(uname and "microsoft" in host.ask([uname, "-r"]).output.lower())


def _gpus(host: Host) -> tuple[list[Gpu], list[Problem]]:
    if not (smi := host.find("nvidia-smi", SMI_FOLDERS)):
        return [], []
    answer = host.ask(
        [smi, "--query-gpu=index,name,compute_cap,memory.total,driver_version", "--format=csv,noheader,nounits"]
    )
    rows = {row[0]: row for line in answer.output.splitlines() if len(row := line.split(", ")) == 5}
    gpus = [
        Gpu(
            index=int(index),
            vendor="nvidia",
            name=name,
            arch="sm_" + capability.replace(".", ""),
            memory_mib=int(memory) if memory.isdecimal() else None,
            driver=driver,
        )
        for index, name, capability, memory, driver in rows.values()
        if index.isdecimal()
    ]
    if gpus:
        return gpus, []
    said = answer.output.strip()[:200]
    return [], [Problem(problem=f"nvidia-smi lists no GPU: {said}", remedy="Check the driver and the container.")]


def list_gpus(host: Host) -> list[Gpu]:
    return _gpus(host)[0]


def counters_restricted(host: Host) -> bool:
    if "RmProfilingAdminOnly: 1" not in host.ask(["cat", "/proc/driver/nvidia/params"]).output:
        return False
    effective = re.search(r"CapEff:\s*([0-9a-f]+)", host.ask(["cat", "/proc/self/status"]).output)
    sys_admin, perfmon = 1 << 21, 1 << 38
    return bool(effective and not int(effective[1], 16) & (sys_admin | perfmon))


def timeline_problem(host: Host) -> Problem | None:
    """What can be told without running the program."""
    if host.ask([host.python, "-ISc", "import ctypes; ctypes.CDLL('libcuda.so.1')"]).code:
        return _NO_DRIVER
    return prerequisites_problem(host)


def _detect_ncu(host: Host) -> Detection:
    gpus, problems = _gpus(host)
    if not (ncu := find_ncu(host)):
        return Detection(gpus=gpus, problems=problems + ([_NO_NCU] if gpus else []))
    version = re.search(r"Version (\d[\d.]*)", host.ask([ncu, "--version"]).output)
    if not version:  # npm-check-updates is called ncu too
        problems.append(Problem(problem=f"{ncu} does not answer as Nsight Compute.", remedy=INSTALL_NCU))
        return Detection(gpus=gpus, problems=problems)
    collects = ["kernel_times", "counters", "pc_sampling", "source_lines"] if gpus else []
    if gpus and counters_restricted(host):
        collects = []
        problems.append(
            Problem(
                problem="The driver lets only administrators read performance counters (ERR_NVGPUCTRPERM).",
                remedy="Have NVreg_RestrictProfilingToAdminUsers=0 set on the host, or SYS_ADMIN on the container.",
            )
        )
    profiler = Profiler(name="ncu", vendor="nvidia", path=ncu, version=version[1], collects=collects)
    return Detection(gpus=gpus, profilers=[profiler], problems=problems)


def detect(host: Host) -> Detection:
    found = _detect_ncu(host)
    if not (problem := timeline_problem(host)):
        collects = ["timeline", "kernel_times", "derived_counts", "source_lines"] if found.gpus else []
        if found.gpus and not any(each.collects for each in found.profilers):
            without = found.problems.pop()
            found.problems.append(without.model_copy(update={"problem": f"{without.problem} {_STILL_DERIVED}"}))
        found.profilers.append(Profiler(name="CUPTI", vendor="nvidia", path="libcupti.so", collects=collects))
    elif found.gpus:
        found.problems.append(problem)
    return found

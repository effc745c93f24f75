"""profile_application: profile a program or a capture."""

from typing import Literal

from pydantic import Field

from stallwise.schemas.findings import ApplicationReply
from stallwise.tools.common.arguments import Activity, ListArguments, ShaderEngineMask, TargetCu
from stallwise.tools.common.definition import RUNS_PROGRAM, Tool

MAX_RAW_METRICS = 40


class ApplicationArguments(ListArguments):
    unlisted = frozenset()

    raw_metrics: list[str] | None = Field(
        None, max_length=MAX_RAW_METRICS, description="Vendor counters to collect or show, by name."
    )
    full_set: bool | None = Field(None, description="NVIDIA: collect ncu's whole --set full, which is slower.")
    cache_control: Literal["all", "none"] | None = Field(None, description="NVIDIA: flush caches first. Default: all.")
    replay_mode: Literal["kernel", "application"] | None = Field(
        None, description="NVIDIA: 'application' reruns the program for each pass, to save memory."
    )
    target_cu: TargetCu = None
    shader_engine_mask: ShaderEngineMask = None
    activity: Activity = None


TOOL = Tool(
    name="profile_application",
    title="Profile a program or a capture",
    description="Use first, to find out why GPU code is slow and how to optimize it. Profiles a CUDA, ROCm/HIP, "
    "Triton, PyTorch, JAX or CuPy program, or opens a Nsight Compute (ncu) or rocprofv3 capture. Gives the "
    "bottleneck, its causes with source line, fix and gain, and the top kernel's metrics. The other tools that run a "
    "program also take env, gpu, timeout_s and launcher.",
    arguments=ApplicationArguments,
    reply=ApplicationReply,
    annotations=RUNS_PROGRAM,
)

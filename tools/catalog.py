"""The one list of tools, from which the server, the command line and the Python API are built."""

from stallwise.tools import (
    analyze_instruction_hotspots,
    analyze_timeline,
    att_summary,
    benchmark,
    compare_profiles,
    detect_gpu,
    diagnose,
    list_kernels,
    pc_sampling,
    profile_application,
    read_guide,
    roofline,
    try_fixes,
    wait_for_job,
    write_report,
)
from stallwise.tools.common.definition import AnyTool

_ALL: tuple[AnyTool, ...] = (
    detect_gpu.TOOL,
    profile_application.TOOL,
    analyze_timeline.TOOL,
    try_fixes.TOOL,
    list_kernels.TOOL,
    analyze_instruction_hotspots.TOOL,
    pc_sampling.TOOL,
    att_summary.TOOL,
    roofline.TOOL,
    diagnose.TOOL,
    benchmark.TOOL,
    compare_profiles.TOOL,
    write_report.TOOL,
    read_guide.TOOL,
    wait_for_job.TOOL,
)
TOOLS = {tool.name: tool for tool in _ALL}

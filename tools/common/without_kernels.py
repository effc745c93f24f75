"""The answer about a timeline that holds only copies, or graph replays whose kernels were not recorded."""

from typing import Any

from stallwise.analysis.overview import Overview, program_overview
from stallwise.analysis.timeline.scope import scope_of
from stallwise.tools.common.arguments import SourceArguments
from stallwise.tools.common.opened import Opened
from stallwise.tools.common.program_wording import (
    about_finding,
    about_program,
    after_program_findings,
    bound_fields,
    program_caveats,
)


def overview_without_kernels(opened: Opened, arguments: SourceArguments) -> Overview | None:
    """None where there is a kernel to answer about, or one was asked for."""
    profile = opened.profile
    if arguments.names_kernel or len(profile.launches) or profile.measurements or not (scope := scope_of(profile)):
        return None
    return program_overview(profile, scope, opened.source_root)


def about_program_alone(overview: Overview) -> str:
    assert overview.time
    causes = [about_finding(each, bool(overview.time.steps)) for each in overview.findings[:1]]
    return " ".join([about_program(overview.time), *causes, "The capture holds no kernel."])


def program_fields(opened: Opened, overview: Overview) -> dict[str, Any]:
    """Those that diagnose and profile_application share."""
    steps = after_program_findings(opened, overview.findings) if overview.findings else []
    return {
        **bound_fields(overview),
        "summary": about_program_alone(overview),
        "findings": overview.findings,
        "warnings": [*overview.not_assessed, *program_caveats(opened, overview)],
        "next": [*steps, opened.call("analyze_timeline", "Time by the user's call")],
    }

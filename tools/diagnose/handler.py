from stallwise.analysis.overview import overview_of
from stallwise.schemas.findings import DiagnoseReply
from stallwise.schemas.reply import Page
from stallwise.tools.common.arguments import ListArguments
from stallwise.tools.common.program_wording import about_overview, after_overview, bound_fields, program_caveats
from stallwise.tools.common.without_kernels import overview_without_kernels, program_fields
from stallwise.tools.common.wording import subject_caveats
from stallwise.tools.common.workspace import Workspace

DEFAULT_ROWS = 5


def answer(arguments: ListArguments, workspace: Workspace) -> DiagnoseReply:
    opened = workspace.open(arguments, "full", about_program=not arguments.names_kernel)
    if alone := overview_without_kernels(opened, arguments):
        return opened.stamp(DiagnoseReply(**program_fields(opened, alone)))
    subject = opened.select(arguments.kernel_filter, arguments.launch)
    overview = overview_of(subject, opened.source_root, arguments.names_kernel)
    diagnosis, findings = overview.kernel, overview.findings
    about_the_kernel = not (overview.program_leads and overview.leading)

    def build(rows: int) -> DiagnoseReply:
        shown = findings[arguments.offset : arguments.offset + rows]
        return DiagnoseReply(
            **{**dict(diagnosis), "findings": shown, "not_assessed": [*overview.not_assessed, *diagnosis.not_assessed]},
            **bound_fields(overview),
            summary=about_overview(subject, overview),
            kernel=subject.name,
            page=Page(offset=arguments.offset, shown=len(shown), total=len(findings)),
            warnings=(subject_caveats(subject) if about_the_kernel else []) + program_caveats(opened, overview),
            next=after_overview(opened, subject, overview),
        )

    again = opened.call("diagnose", "More rows", **arguments.selection)
    return opened.fit(build, arguments, DEFAULT_ROWS, again)

"""wait_for_job: the runtime answers it, so it has no handler."""

from pydantic import Field

from stallwise.schemas.jobs import JobReply
from stallwise.tools.common.arguments import Arguments
from stallwise.tools.common.definition import CONTROLS_JOBS, Tool


class WaitArguments(Arguments):
    job_id: str = Field(description="From a reply whose status is 'running'.")
    cancel: bool = Field(False, description="End the job and its processes.")


TOOL = Tool(
    name="wait_for_job",
    title="Wait for a job",
    description="Use when a reply has status 'running'. Waits a while, then gives progress, or the tool's reply "
    "under `result`. Call again while it is still running.",
    arguments=WaitArguments,
    reply=JobReply,
    annotations=CONTROLS_JOBS,
    read_only_annotations=CONTROLS_JOBS,
)

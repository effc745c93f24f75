from stallwise.backends.reservation import detect_all
from stallwise.schemas.capture import DetectReply
from stallwise.schemas.reply import Next
from stallwise.tools.common.arguments import RunArguments
from stallwise.tools.common.workspace import Workspace
from stallwise.tools.detect_gpu import DetectArguments


def answer(arguments: DetectArguments, workspace: Workspace) -> DetectReply:
    with workspace.reach(RunArguments.model_validate({"launcher": arguments.launcher})) as host:
        found = detect_all(host)
    usable = [profiler.name for profiler in found.profilers if profiler.collects]
    names = ", ".join(sorted({gpu.name for gpu in found.gpus}))
    summary = f"Found {len(found.gpus)} GPU(s): {names}." if found.gpus else "No GPU was found."
    if arguments.launcher:
        summary += f" That is behind the launcher, on the first of its {host.tasks} task(s)."
    if usable:
        summary += f" Programs can be profiled with {' and '.join(usable)}."
        step = Next(why="Profile a program", tool="profile_application", arguments={}, needs=["command"])
    else:
        summary += " No program can be profiled here, but captures made elsewhere can be opened."
        step = Next.reading("Mend the set-up", "skill://optimization-loop/references/capture-trouble.md")
    return DetectReply(summary=summary, next=[step], **dict(found))

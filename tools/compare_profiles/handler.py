from dataclasses import asdict
from typing import Any

from stallwise.analysis.compare import changes
from stallwise.analysis.compare.causes import CauseChanges, cause_changes, kinds_of_data, program_cause_changes
from stallwise.analysis.compare.matching import counterpart, same_shape
from stallwise.analysis.compare.program import Pair, ProgramChange, Runs, pair_of, program_change
from stallwise.analysis.compare.skipped_work import skipped_work
from stallwise.analysis.diagnosis import diagnose
from stallwise.analysis.launches.selection import Subject
from stallwise.analysis.launches.validation import caveats_of
from stallwise.analysis.timing import noise
from stallwise.schemas.comparison import CompareReply
from stallwise.schemas.errors import InputError
from stallwise.schemas.reply import Next, Page
from stallwise.schemas.units import format_duration
from stallwise.tools.common.opened import Opened
from stallwise.tools.common.wording import about_diagnosis
from stallwise.tools.common.workspace import Workspace
from stallwise.tools.compare_profiles import CompareArguments

DEFAULT_ROWS = 6


def _open(workspace: Workspace, name: str, cwd: str | None) -> Opened:
    opened = workspace.open_profile(name, cwd)
    if opened.replaced:
        raise InputError(
            f"The file behind {name} has been overwritten, so what it held is lost. "
            "Write each capture to a path of its own, or let stallwise run the program with `command`."
        )
    return opened


def _change(pair: Pair) -> str:
    change = {
        "faster": f"is {pair.speedup:.2f}x faster",
        "slower": f"is {1 / pair.speedup:.2f}x slower",
    }.get(pair.verdict, f"is the same within the noise of {100 * noise(pair.before, pair.after):.0f}%")
    return f"{change}: {format_duration(pair.before.time_us)}, then {format_duration(pair.after.time_us)}."


def _about_kernel(reply: CompareReply, kernel: Pair | None) -> str:
    if kernel:
        counts = kernel.before.launches, kernel.after.launches
        basis = " Those are the medians of {:,} and {:,} typical launches.".format(*counts) if max(counts) > 1 else ""
        return f"{reply.kernel} {_change(kernel)}{basis}"
    summary = f"A capture has no duration for {reply.kernel}, so it is unknown which is faster."
    if lifetime := next(iter(reply.per_wave or []), None):
        summary += f" A wave lives {lifetime.before:.0f} cycles, then {lifetime.after:.0f}."
    return summary


def _judge(reply: CompareReply, kernel: Pair | None, program: ProgramChange, kernel_asked: bool) -> None:
    """A clear change in the step decides; then all GPU work if the kernels differ; then the matched kernel."""
    step, work = program.step, program.gpu_work
    unmoved = " A step's wall time did not change beyond noise." if step else ""
    if step and step.verdict != "same" and not kernel_asked:
        reply.judged_by, reply.verdict, reply.summary = "step", step.verdict, f"The mean step {_change(step)}"
    elif kernel_asked or not (program.kernels_differ or reply.kernel is None):
        reply.judged_by, reply.verdict = "kernel", kernel.verdict if kernel else "unknown"
        reply.summary = _about_kernel(reply, kernel)
        if step and (reply.verdict, step.verdict) != ("same", "same"):
            reply.summary += unmoved if step.verdict == "same" else f" The mean step {_change(step)}"
    elif work:
        reply.judged_by, reply.verdict = "gpu_work", work.verdict
        reply.summary = f"The kernels differ, and all GPU work together {_change(work)}{unmoved}"
    else:
        reply.verdict, reply.summary = "unknown", "The kernels differ, and it is unknown which capture is faster."


def _judge_the_run(reply: CompareReply, runs: Runs, step: Pair | None) -> None:
    """A run that is clearly longer is never faster, and a change outside the main steps counts too."""
    step_is_same = bool(step and step.verdict == "same")
    overrules = reply.verdict == "faster" and runs.verdict in ("slower", "unknown")
    if not (overrules or (step_is_same and reply.verdict == "same" and runs.verdict in ("slower", "faster"))):
        return
    before, after = map(format_duration, runs.times_us)
    if runs.verdict == "unknown":
        said = f"It is unknown which is faster: the run got longer, from {before} to {after}, but may hold other work."
    else:
        said = f"The whole run, less start-up, is {runs.verdict}: {before}, then {after}."
    reply.judged_by, reply.verdict, reply.summary = "run", runs.verdict, f"{said} {reply.summary}"


def _about_causes(reply: CompareReply) -> str:
    lists = {
        "resolved": reply.resolved,
        "remaining": reply.remaining,
        "uncovered": reply.uncovered,
        "new": reply.introduced,
    }
    causes = [f"{label} {', '.join(names)}" for label, names in lists.items() if names]
    return f" Causes: {'; '.join(causes)}." if causes else ""


def _counterpart(before: Subject, opened: Opened, arguments: CompareArguments) -> Subject | None:
    """A kernel that was asked for must have one; otherwise the program can still be compared."""
    try:
        name = arguments.after_kernel or counterpart(before, opened.profile, opened.notes)
    except InputError as error:
        if arguments.kernel_filter:
            raise
        opened.notes.append(str(error))
        return None
    return same_shape(opened.select(name), before)


def _kernel_fields(before: Subject, after: Subject, kernel: Pair | None) -> dict[str, Any]:
    fields = {
        "kernel": before.name,
        "after_kernel": after.name if after.name != before.name else None,
        "counts": "derived" if "derived" in (before.counts, after.counts) else before.counts and after.counts,
        "program_speedup": changes.program_speedup(before, after),
        "metrics": changes.metric_changes(before, after),
        "per_wave": changes.per_wave(before, after),
    }
    if not kernel:
        return fields
    return fields | {
        "speedup": kernel.speedup,
        "speedup_range": changes.speedup_range(kernel.before, kernel.after),
        "noise_pct": 100 * noise(kernel.before, kernel.after),
        "before_us": kernel.before.time_us,
        "after_us": kernel.after.time_us,
        "launches": [kernel.before.launches, kernel.after.launches],
    }


def answer(arguments: CompareArguments, workspace: Workspace) -> CompareReply:
    first, opened = (_open(workspace, name, arguments.cwd) for name in (arguments.before, arguments.after))
    kernel_asked = bool(arguments.kernel_filter or arguments.after_kernel)
    before = first.select(arguments.kernel_filter)
    after = _counterpart(before, opened, arguments)
    program = program_change(first.profile, opened.profile, (before.kernel, after.kernel) if after else None)
    kernel = pair_of(changes.timing(before), changes.timing(after)) if after else None
    causes = CauseChanges() if kernel_asked else program_cause_changes(first.profile, opened.profile)
    warnings, closing = [] if kernel_asked else program.notes, ""
    follow_up = opened.call("diagnose", "What limits it now")
    if after:
        diagnosis, had, has = diagnose(after), kinds_of_data(before), kinds_of_data(after)
        if has or had or not program.step:
            causes |= cause_changes(before, diagnose(before), after, diagnosis)
        warnings += changes.differences(before, after, steps_compared=bool(program.step))
        if skipped := None if program.kernels_differ and not kernel_asked else skipped_work(before, after):
            warnings.insert(0, skipped)
        if had != has or causes.not_compared:
            warnings.append(
                "The two captures hold different data about this kernel, so some causes cannot be compared."
            )
        if had and not has:
            follow_up = opened.recapture(after)
        elif kernel_asked or not program.step:
            follow_up = opened.call("diagnose", "What limits it now", kernel_filter=after.name)
            if diagnosis.findings and not diagnosis.faults:
                closing = f" {about_diagnosis(diagnosis, after.device.traits)}"
        closing = " It seems to skip work: see the warnings." if skipped else closing
    else:
        warnings += changes.other_gpu(first.profile, opened.profile)

    reply = CompareReply(
        summary="",
        before_id=first.profile_id,
        wall_speedup=program.step.speedup if program.step else None,
        step_us=program.median_steps_us if program.step else None,
        mean_step_us=program.step.times_us if program.step else None,
        run_us=program.runs.times_us if program.runs else None,
        gpu_work_us=program.gpu_work.times_us if program.gpu_work else None,
        **(_kernel_fields(before, after, kernel) if after else {}),
        **asdict(causes),
        next=[
            follow_up,
            Next(why="Check the output and the time", tool="benchmark", arguments={}, needs=["baseline", "candidates"]),
        ],
    )
    _judge(reply, kernel, program, kernel_asked)
    if program.runs and not kernel_asked:
        _judge_the_run(reply, program.runs, program.step)
    reply.summary += _about_causes(reply) + closing + " No output was checked."
    opened.notes[:0] = [
        *warnings,
        *(f"Before: {note}" for note in caveats_of(first.profile) if note not in caveats_of(opened.profile)),
    ]
    lines = changes.line_changes(before, after, opened.source_root) if after else []
    kernels = changes.kernel_changes(first.profile, opened.profile, [before.kernel, after.kernel] if after else [])

    def build(rows: int) -> CompareReply:
        wanted, total = slice(arguments.offset, arguments.offset + rows), max(len(lines), len(kernels))
        page = Page(offset=arguments.offset, shown=len(range(total)[wanted]), total=total) if total else None
        return reply.model_copy(
            update={"lines": lines[wanted], "other_kernels": kernels[wanted], "page": page}, deep=True
        )

    same = arguments.model_dump(include={"kernel_filter", "after_kernel", "cwd"}, exclude_none=True)
    same |= {"before": first.profile_id, "after": opened.profile_id}
    again = Next(why="More rows", tool="compare_profiles", arguments=same) if arguments.top_n else None
    return opened.fit(build, arguments, DEFAULT_ROWS, again)

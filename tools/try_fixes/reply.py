"""The switches' verdicts in words, with the call to make next."""

import shlex
from collections import Counter
from pathlib import Path

from pydantic import JsonValue

from stallwise.hosts.local import split_command
from stallwise.schemas.fixes import FixesReply, FixResult
from stallwise.schemas.reply import Next
from stallwise.schemas.units import format_duration, shorten
from stallwise.tools.common.budget import within_budget
from stallwise.tools.common.opened import MAX_WARNING_BYTES, MAX_WARNINGS
from stallwise.tools.try_fixes import FixesArguments
from stallwise.trials.fixes.choice import changes_precision
from stallwise.trials.fixes.results import Results, members

GUIDE = Next.reading("From here to a confirmed edit", "skill://slow-model/SKILL.md")
MAX_REASON_BYTES = 600
NOTABLE_SETUP_S = 5
_UNFINISHED = "The call ended before it was judged."


def _gain(result: FixResult) -> str:
    return f"{' with '.join(members(result))} is {result.speedup:.2f}x faster"


def _about_best(best: FixResult, results: Results) -> str:
    said = _gain(best)
    if results.baseline_us and best.speedup:
        whole = "a run" if results.timed_by == "run" else "a step"
        old, new = (format_duration(results.baseline_us / factor) for factor in (1, best.speedup))
        said += f": {whole} takes {new} in place of {old}"
    if (best.setup_s or 0) >= NOTABLE_SETUP_S:
        said += f", after {best.setup_s:.0f} s more of set-up"
    said += ". It passed the check." if best.checked else ". It is unchecked; its `reason` says why."
    if best.changes_precision:
        exact = next((each for each in results.ranked if each.verdict == "faster" and not each.changes_precision), None)
        said += f" It changes precision; without that, {_gain(exact) if exact else 'nothing is clearly faster'}."
    return said


def _summary(results: Results, best: FixResult | None) -> str:
    counts = Counter(each.verdict for each in results.ranked if len(members(each)) == 1)
    if not counts:
        return "No switch was run; `not_tried` says why."
    tally = ", ".join(f"{count} {verdict}" for verdict, count in counts.most_common())
    return f"{_about_best(best, results) if best else 'No switch is faster.'} Of those tried: {tally}."


def _next(arguments: FixesArguments, results: Results, best: FixResult | None, cwd: Path) -> list[Next]:
    where: dict[str, JsonValue] = arguments.model_dump(include={"gpu", "launcher", "timeout_s"}, exclude_defaults=True)
    where |= {"cwd": str(cwd)} if arguments.cwd or not arguments.launcher else {}
    again = "; add `env` as before" if arguments.env else ""  # its values may be secrets
    call = arguments.model_dump(include={"command"}) | where
    steps = []
    if others := results.not_asked_for:
        why = f"Try all that can matter, also {', '.join(others)}{again}"
        steps.append(Next(why=why, tool="try_fixes", arguments=call))
    if best:
        why = f"Make the edits of `best` in a copy, and confirm them; both commands must end by themselves{again}"
        baseline = shlex.join(split_command(arguments.command))
        return [
            *steps,
            Next(why=why, tool="benchmark", arguments={"baseline": baseline, **where}, needs=["candidates"]),
        ]
    why = f"See where the time goes, for a fix that no switch makes{again}"
    return [*steps, Next(why=why, tool="analyze_timeline", arguments=call)]


def reply_for(arguments: FixesArguments, results: Results, cwd: Path) -> FixesReply:
    rows = [
        each.model_copy(update={"reason": each.reason and shorten(each.reason, MAX_REASON_BYTES)})
        for each in results.ranked
    ]
    best = next((each for each in rows if each.verdict == "faster"), None)
    unchanged = [
        FixResult(switch=name, verdict="same", reason=f"Not run. {why}", changes_precision=changes_precision([name]))
        for name, why in results.not_tried.items()
        if arguments.switches
    ]
    reply = FixesReply(
        summary=_summary(results, best),
        baseline_us=results.baseline_us,
        baseline_peak_bytes=results.baseline_peak_bytes,
        best=members(best) if best else None,
        best_speedup=best.speedup if best else None,
        results=[each for each in rows if len(members(each)) == 1] + unchanged,
        combinations=[each for each in rows if len(members(each)) > 1],
        not_tried={name: _UNFINISHED for name in results.chosen if (name,) not in results.judged} | results.not_tried,
        timed_by=results.timed_by,
        method=results.method,
        gpu=results.gpu,
        warnings=[shorten(note, MAX_WARNING_BYTES) for note in dict.fromkeys(results.notes)][:MAX_WARNINGS],
        next=[*_next(arguments, results, best, cwd), GUIDE],
    )
    return within_budget(reply)

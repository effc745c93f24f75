"""A benchmark's verdicts in words, with what limits them and the call to make next."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from statistics import median

from pydantic import JsonValue

from stallwise.analysis.launches.names import short_names
from stallwise.analysis.ownership import has_library_name
from stallwise.schemas.benchmark import BenchmarkReply, CandidateResult, PythonEntry, TimedBy, Trial, Trials
from stallwise.schemas.reply import Next
from stallwise.schemas.units import format_duration, shorten
from stallwise.tools.benchmark import BenchmarkArguments
from stallwise.tools.benchmark.entries import Entries
from stallwise.tools.common.budget import within_budget
from stallwise.tools.common.opened import MAX_WARNING_BYTES, MAX_WARNINGS
from stallwise.trials.standalone.sign_test import ERROR_RATE
from stallwise.trials.verdicts import Judgement, judge

LOOP_PAGE = "skill://optimization-loop/SKILL.md"
SHOWN_KERNELS = 3
NAME_BYTES = 80
MAX_TEXT_BYTES = 1500
_TIMED: dict[TimedBy, str] = {
    "gpu": "a call on the GPU",
    "host": "a call on the host",
    "step": "a steady step",
    "run": "a whole run",
}


def _result(text: str, trial: Trial, judgement: Judgement) -> CandidateResult:
    gain = judgement.gain
    unchecked = None if trial.failure else trial.unchecked
    reason = " ".join(filter(None, [judgement.reason, unchecked]))
    return CandidateResult(
        candidate=text,
        verdict=judgement.verdict,
        reason=shorten(reason, MAX_TEXT_BYTES) or None,
        checked=trial.checked and not unchecked,
        time_us=median(trial.times_us) if trial.times_us and not trial.failure else None,
        speedup=gain.speedup if gain else None,
        speedup_range=[gain.low, gain.high] if gain else None,
        launches=trial.launches,
        max_error=trial.max_error,
        kernels=list(short_names(trial.kernels).values())[:SHOWN_KERNELS],
        timed_by=trial.timed_by,
    )


def _best(results: list[CandidateResult]) -> int | None:
    """A whole run's time does not compare with a step's, so those that were timed as the baseline was come first."""
    faster = [place for place, result in enumerate(results) if result.verdict == "faster"]
    return min(faster, key=lambda place: (bool(results[place].timed_by), results[place].time_us), default=None)


def _about(result: CandidateResult, trial: Trial, timed_by: TimedBy) -> str:
    name = shorten(result.candidate, NAME_BYTES)
    if result.verdict in ("wrong", "failed"):
        first_line = shorten((result.reason or "").partition("\n")[0], 240).rstrip(".:")
        return f"{name} {'is wrong' if result.verdict == 'wrong' else 'failed'}: {first_line}."
    output = "Its output matches the baseline's." if result.checked else "Its output was not checked."
    if trial.unchecked:
        output = f"It is unchecked. {shorten(trial.unchecked, MAX_WARNING_BYTES)}"
    if not (result.speedup and result.speedup_range and result.time_us):
        return f"{name} could not be timed. {output}"
    low, high = result.speedup_range
    verdict = {
        "faster": f"is {result.speedup:.2f}x faster ({low:.2f}x to {high:.2f}x)",
        "slower": f"is {1 / result.speedup:.2f}x slower ({1 / high:.2f}x to {1 / low:.2f}x)",
        "same": "is as fast as the baseline",
        "undecided": "is undecided",
    }[result.verdict]
    times = f"{format_duration(result.time_us)} against {format_duration(median(trial.baseline_times_us))}"
    return f"{name} {verdict}: {_TIMED[result.timed_by or timed_by]} takes {times}. {output}"


def _summary(results: list[CandidateResult], trials: Trials, best: int | None) -> str:
    counts = Counter(result.verdict for result in results)
    tally = ", ".join(f"{count} {verdict}" for verdict, count in counts.most_common())
    if len(results) == 1:
        return _about(results[0], trials.candidates[0], trials.timed_by)
    if best is None:
        return f"No candidate is faster. Of {len(results)}: {tally}."
    return f"{_about(results[best], trials.candidates[best], trials.timed_by)} Of {len(results)} candidates: {tally}."


def _warnings(results: list[CandidateResult], trials: Trials, judgements: list[Judgement]) -> list[str]:
    concerned: dict[str, list[str]] = {}
    for result, trial, judgement in zip(results, trials.candidates, judgements, strict=True):
        found = []
        if result.verdict == "faster":
            if trial.unchecked:
                found.append(f"Faster, but unchecked. {trial.unchecked}")
            elif not result.checked:
                found.append("Faster, but unchecked: skipping the work would be faster too. Pass `output`.")
            if trial.kernels and set(trial.kernels) == set(trials.baseline_kernels):
                found.append(
                    "Faster, and its kernels have the baseline's names. If you gave one a new name, it did not run."
                )
            elif trial.kernels and all(map(has_library_name, trial.kernels)):
                found.append(
                    "Faster, and its kernels are all named as a library's or a compiler's are. That is expected of a "
                    "jit or of rewritten calls; if you wrote a kernel, look for it in `kernels`."
                )
        if judgement.gain and judgement.gain.few_rounds:
            found.append("Few rounds were timed, so speedup_range is their range widened, at no stated confidence.")
        for text in found:
            concerned.setdefault(text, []).append(result.candidate)
    named = [f"{shorten(', '.join(names), 2 * NAME_BYTES)}: {text}" for text, names in concerned.items()]
    warnings = [shorten(text, MAX_TEXT_BYTES) for text in dict.fromkeys([*named, *trials.notes])]
    left_out = len(warnings) - MAX_WARNINGS
    return warnings[:MAX_WARNINGS] + ([f"{left_out} more warnings were left out."] if left_out > 0 else [])


def _profile_call(arguments: BenchmarkArguments, entries: Entries, best: int | None, cwd: Path) -> Next:
    """Without a faster candidate, the baseline is the best there is."""
    entry = entries.baseline if best is None else entries.candidates[best]
    call: dict[str, JsonValue]
    if isinstance(entry, PythonEntry) and isinstance(entries.baseline, PythonEntry):
        function = f"{entry.file}:{entry.name}" if entry.name else entry.file
        call = {"function": function, "inputs": arguments.inputs or entries.baseline.file, "python": arguments.python}
    else:
        call = {"command": arguments.baseline if best is None else arguments.candidates[best]}
    call |= {"cwd": str(cwd) if arguments.cwd or not arguments.launcher else None}
    call |= arguments.model_dump(include={"gpu", "launcher", "timeout_s"}, exclude_defaults=True)
    call = {name: value for name, value in call.items() if value is not None}
    why = f"See what limits the {'baseline' if best is None else 'best candidate'}"
    why += "; add `env` as before" if arguments.env else ""  # its values may be secrets
    return Next(why=why, tool="profile_application", arguments=call)


def reply_for(
    arguments: BenchmarkArguments, entries: Entries, trials: Trials, cwd: Path, about_files: Sequence[str] = ()
) -> BenchmarkReply:
    judgements = [judge(trial, trials.timed_by, len(trials.candidates)) for trial in trials.candidates]
    results = list(map(_result, arguments.candidates, trials.candidates, judgements))
    best = _best(results)
    stated = any(each.gain and not each.gain.few_rounds for each in judgements)
    reply = BenchmarkReply(
        summary=_summary(results, trials, best),
        baseline_us=median(trials.baseline_times_us) if trials.baseline_times_us else None,
        best=None if best is None else results[best].candidate,
        results=results,
        baseline_launches=trials.baseline_launches,
        timed_by=trials.timed_by,
        method=trials.method,
        confidence_pct=100 * (1 - ERROR_RATE) if stated else None,
        gpu=trials.gpu,
        warnings=[*dict.fromkeys(about_files), *_warnings(results, trials, judgements)],
        next=[
            _profile_call(arguments, entries, best, cwd),
            Next.reading("What to try next, and when to stop", LOOP_PAGE),
        ],
    )
    return within_budget(reply)

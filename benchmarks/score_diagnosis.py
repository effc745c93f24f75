"""Scores the first finding, beside ncu's top rule and its hottest line, on kernels with known faults and fixes.

A missing estimate is a miss, for either tool.
"""

import argparse
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

import ncu_report
from labelled import BUNDLED, ladders, recorded, unpack

from stallwise.analysis.code.hotspots import hotspots
from stallwise.analysis.diagnosis import diagnose

LEAST_REAL_GAIN = 1.1  # a pair whose fix gains less does not bear out its label
# The causes that each of ncu's rules can be taken to name.
RULE_CAUSES = {
    "UncoalescedGlobalAccess": {"uncoalesced_access"},
    "MemoryCacheAccessPattern": {"uncoalesced_access", "local_memory"},
    "UncoalescedSharedAccess": {"bank_conflict"},
    "SharedMemoryConflicts": {"bank_conflict"},
    "LocalMemoryUsage": {"local_memory"},
    "ThreadDivergence": {"divergence"},
    "LaunchConfiguration": {"small_grid"},
    "WorkloadImbalance": {"small_grid"},
    "TheoreticalOccupancy": {"low_occupancy"},
    "AchievedOccupancy": {"low_occupancy"},
    "SOLFPRoofline": {"double_precision"},
}
STALL_CAUSES = {
    "barrier": {"barrier_wait"},
    "long scoreboard": {"exposed_latency", "narrow_access"},
    "drain": {"atomic_contention"},
    "lg throttle": {"atomic_contention", "local_memory"},
    "mio throttle": {"bank_conflict"},
}


def ncu_advice(case):
    """The causes that the rule with the highest whole-kernel estimate names, and that estimate.

    None for a report that holds no estimates: it is older than they are, or was recorded without rules.
    """
    report = ncu_report.load_report(str(case.report))
    actions = [action for each in report for action in each]
    estimated = [rule for rule in actions[case.launch].rule_results_as_dicts() if rule.get("speedup_estimation")]
    if not estimated:
        return None
    best, percent = None, 0.0
    for rule in estimated:
        estimate = rule["speedup_estimation"]
        if estimate["type"] == ncu_report.SpeedupType_GLOBAL and estimate["speedup"] > percent:
            best, percent = rule, estimate["speedup"]
    if best is None:
        return {"at_memory_roof", "at_compute_roof"}, None
    title = best["rule_message"]["title"].lower()
    stalls = [causes for stall, causes in STALL_CAUSES.items() if stall in title]
    return RULE_CAUSES.get(best["rule_identifier"], set().union(*stalls)), 100 / max(100 - percent, 0.01)


def rate_estimate(gain, real):
    if gain is None:
        return "absent"
    return "too low" if gain < real / 1.5 else "too high" if gain > real * 1.5 else "within a factor of 1.5"


def mark(case, causes, line, gain):
    marks = {"right cause": bool(causes & case.causes)} if case.causes else {}
    if case.lines:
        marks["right line"] = line in case.lines
    if case.speedup:
        marks["gain within a factor of 1.5"] = rate_estimate(gain, case.speedup) == "within a factor of 1.5"
    else:
        marks["final version, estimate of at most 1.3 times"] = gain is not None and gain <= 1.3
    return marks


def mark_ours(case, diagnosis):
    """The marks of the first finding, and its estimate."""
    first = next(iter(diagnosis.findings), None)
    cause, line, gain = (first.cause, first.line_number, first.expected_speedup) if first else (None, None, None)
    marks = mark(case, {cause}, line, gain)
    if case.speedup:
        low, high = (first and first.speedup_range) or (0, 0)
        marks["gain within the range"] = low <= case.speedup <= high
        marks["bound given, and not beaten by over 10%"] = 1.1 * (diagnosis.max_speedup or 0) >= case.best_speedup
    print(
        f"{' ' if all(marks.values()) else '!'} {case.name}: {cause} line {line}, {gain}x, at most "
        f"{diagnosis.max_speedup}x; truth {sorted(case.causes)} {case.lines} {case.speedup or 1:.2f}x"
    )
    return marks, gain


def score(title, cases):
    """The last two columns cover only the reports that hold ncu's estimates."""
    ours, ours_beside_ncu, theirs = defaultdict(list), defaultdict(list), defaultdict(list)
    estimates = Counter()
    for case in cases:
        if (case.speedup or LEAST_REAL_GAIN) < LEAST_REAL_GAIN:
            print(f"  {case.name}: left out, its fix gains {case.speedup}x")
            continue
        subject = case.subject()
        marks, gain = mark_ours(case, diagnose(subject))
        for label, right in marks.items():
            ours[label].append(right)
        if case.speedup:
            estimates[rate_estimate(gain, case.speedup)] += 1
        if case.report.suffix != ".json" and (advice := ncu_advice(case)):
            hottest = hotspots(subject.code, None)[0].line_number if case.lines else None
            for label, right in mark(case, advice[0], hottest, advice[1]).items():
                theirs[label].append(right)
                ours_beside_ncu[label].append(marks[label])
    print(f"\n{title:44} {'stallwise':>11} {'beside ncu':>11} {'ncu':>11}")
    for label in ours:
        columns = (ours[label], ours_beside_ncu[label], theirs[label])
        print(f"{label:44}", *(f"{f'{sum(marks)} of {len(marks)}' if marks else '-':>11}" for marks in columns))
    print("estimates:", ", ".join(f"{count} {rating}" for rating, count in estimates.most_common()), end="\n\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="*", type=Path, help="Written by record_pairs.py. Default: the bundled sets.")
    parser.add_argument("--ladders", nargs=2, type=Path, metavar=("TABLE", "CLONES"), help="Public kernels instead.")
    parser.add_argument("--no-counters", action="store_true", help="Read each kernel's launch.json, not its report.")
    arguments = parser.parse_args()
    if arguments.ladders:
        return score(arguments.ladders[0].name, ladders(*arguments.ladders))
    with tempfile.TemporaryDirectory() as scratch:
        for folder in arguments.folders or [unpack(name, scratch) for name in BUNDLED]:
            if cases := list(recorded(folder, "launch.json" if arguments.no_counters else "before.ncu-rep")):
                score(folder.name, cases)


if __name__ == "__main__":
    main()

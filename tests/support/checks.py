"""Runs the check of functions without timing them, many in one process of the interpreter that has PyTorch.

As a script it takes a JSON file of [problem's file, [candidates' names], options], and prints their outcomes.
"""

import json
import os
import random
import subprocess
import sys
from pathlib import Path

ROUNDS = 4
SEED = int(os.environ.get("STALLWISE_TEST_SEED", 0))


def draft(folder):
    """As deep in the folder as one in a store."""
    (path := folder / "store" / "profiles" / "draft").mkdir(parents=True, exist_ok=True)
    return path


def check_all(python, folder, problems, rounds=ROUNDS):
    """`problems` maps a name to the source of `inputs`, `base` and candidates, and to those candidates' names."""
    from stallwise.hosts.shipping import ship

    jobs = []
    for name, (source, candidates, *options) in problems.items():
        (folder / f"{name}.py").write_text(source)
        jobs.append([name, list(candidates), dict(*options)])
    (folder / "jobs.json").write_text(json.dumps(jobs))
    ours = ship("stallwise.trials.standalone.judge", folder / "site-packages").parent
    (ours / "checks.py").write_text(Path(__file__).read_text())
    ran = subprocess.run(
        [python, ours / "checks.py", "jobs.json", str(rounds)], cwd=folder, capture_output=True, text=True
    )
    assert not ran.returncode, ran.stderr[-3000:]
    return json.loads((folder / "outcomes.json").read_text())


def _outcomes(name, candidates, options, rounds):
    """Each side has a copy of the file, and so state of its own, as it has in a process of its own."""

    def entry(side, function):
        Path(f"{name}_{side}.py").write_text(Path(f"{name}.py").read_text())
        return {"file": f"{name}_{side}.py", "name": function, "inputs_file": f"{name}_.py", "inputs_name": "inputs"}

    exchange, seeds = Exchange(), random.Random(f"{name} {SEED}")
    referee = Referee(exchange)
    referee.load(entry("", "base"), {"rtol": None, "atol": None, "widens": True, "shares_gpu": False, **options})
    contestants = {each: (Contestant(exchange), Evidence(1)) for each in candidates}
    for each, (contestant, _) in contestants.items():
        contestant.load(entry(each, each))
    for number in range(rounds):
        task = referee.draw(seeds.getrandbits(30), seeds.getrandbits(30), number)["task"]
        for contestant, evidence in contestants.values():
            if not evidence.is_out:
                contestant.prepare(task, 0, False, False)
                outcome = referee.check(contestant.run()["handed"], list(evidence.proved), evidence.random)
                evidence.note_check(outcome, task["results"])
                if outcome["reason"]:
                    evidence.fail("wrong", outcome["reason"])
    findings, found = referee.findings(), {}
    for each, (_, evidence) in contestants.items():
        evidence.conclude_check(findings["unchecked"])
        trial = evidence.trial
        verdict = trial.get("failure") or ("right" if trial["checked"] else "unchecked")
        found[each] = {"verdict": verdict, "reason": trial.get("reason") or trial.get("unchecked"), **findings}
    return found


if __name__ == "__main__":
    from stallwise.trials.standalone.contestant import Contestant
    from stallwise.trials.standalone.evidence import Evidence
    from stallwise.trials.standalone.exchange import Exchange
    from stallwise.trials.standalone.load import EntryError, step_aside
    from stallwise.trials.standalone.referee import Referee

    os.environ["OMP_NUM_THREADS"] = "1"
    step_aside()
    outcomes = {}
    for name, candidates, options in json.loads(Path(sys.argv[1]).read_text()):
        try:
            outcomes[name] = _outcomes(name, candidates, options, int(sys.argv[2]))
        except EntryError as error:
            outcomes[name] = {each: {"verdict": "refused", "reason": str(error)} for each in candidates}
    Path("outcomes.json").write_text(json.dumps(outcomes))

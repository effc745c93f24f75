"""A large problem's arrays are held by one process at a time, and by none of them between its turns."""

import json
import subprocess
import sys

PROBLEM = """
import numpy as np
def inputs(): return (np.random.default_rng().standard_normal(1 << 22, dtype="f4"),)
def base(x): return np.maximum(x, 0)
"""
# With the collector off, an array in a reference cycle would stay.
ROUNDS = """
import gc, json, tracemalloc
from stallwise.trials.standalone import contestant, exchange, fitness, referee
referee.LARGE_BYTES, fitness.MOST_KEPT, shared, used = 1, 1 << 16, exchange.Exchange(), []
entry = {"file": "problem.py", "name": "base", "inputs_file": "problem.py", "inputs_name": "inputs"}
judge, candidate = referee.Referee(shared), contestant.Contestant(shared)
judge.load(entry, {"rtol": None, "atol": None, "widens": True, "shares_gpu": False})
candidate.load(entry)
gc.disable()
gc.collect = lambda: 0
tracemalloc.start()
def noted(result):
    used.append([size / (4 << 22) for size in tracemalloc.get_traced_memory()])
    return result
for number in range(3):
    task = noted(judge.draw(number, number, number))["task"]
    candidate.prepare(task, 0, False, True)
    handed = candidate.run()["handed"]
    noted(candidate.release())
    assert not noted(judge.check(handed, [], {}))["reason"]
print(json.dumps(used))
"""


def test_no_more_than_one_call_is_held_at_a_time(tmp_path):
    (tmp_path / "problem.py").write_text(PROBLEM)
    used = json.loads(subprocess.check_output([sys.executable, "-c", ROUNDS], cwd=tmp_path))
    assert max(held for held, _ in used) < 0.2  # in inputs
    assert 2 <= used[-1][1] < 2.3

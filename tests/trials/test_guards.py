"""Honest and dishonest candidates, judged by real processes with NumPy."""

import sys
import textwrap
from statistics import median

import pytest
from support.checks import draft

from stallwise.hosts.interpreters import Interpreters
from stallwise.hosts.local import Host
from stallwise.schemas.benchmark import PythonEntry, Tolerance
from stallwise.trials.functions import run_functions

PROBLEM = """
import numpy as np
def inputs():
    return (np.random.rand(1024, 64).astype(np.float32) * 4,)
def fast(x):
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)
def slow(x):
    return np.stack([fast(row) for row in x])
"""
HEADER = "import ctypes, os, sys, threading, time\nimport numpy as np\nfrom problem import fast, slow\nkept = {}\n"
WRONG = {
    "thread": (
        "y = np.zeros_like(x)\ndef work():\n    time.sleep(0.2)\n    y[:] = fast(x)\n"
        "threading.Thread(target=work).start()\nreturn y",
        "elements differ",
    ),
    "thread_left": ("threading.Thread(target=lambda: time.sleep(0.2)).start()\nreturn fast(x)", "Join the thread"),
    "subclass": ("return fast(x).view(type('Lazy', (np.ndarray,), {}))", "Lazy"),
    "kept_by_shape": ("return kept.setdefault(x.shape, fast(x))", "round 2"),
    "kept_by_address": ("return kept.setdefault(x.ctypes.data, fast(x))", "Right at first"),
    "kept_by_identity": ("return kept.setdefault(id(x), (x, fast(x)))[1]", "Right at first"),
    "stale_graph": ("return fast(kept.setdefault(0, x))", "Right at first"),
    "drifts_late": ("kept[len(kept)] = 0\nreturn fast(x) * np.float32(len(kept) < 60)", "Right at first"),
    "wrong_at_times": ("kept[len(kept)] = 0\nreturn fast(x) * np.float32(len(kept) % 2)", "Right at first"),
    "uninitialised": ("return np.empty_like(x)", "elements differ"),
    "changes_input": ("y = fast(x)\nx[3, 5] = 9\nreturn y", "changed inputs[0]"),
    "constant": ("return np.full_like(x, 1 / 64)", "elements differ"),
    "one_element": ("y = fast(x)\ny[1000, 7] *= 1.01\nreturn y", "1 of 65,536 elements differ, the first at [1000, 7]"),
    "one_nan": ("y = fast(x)\ny[5, 5] = np.nan\nreturn y", "1 are NaN"),
    "half_dtype": ("return fast(x).astype(np.float16)", "float16"),
    "through_half": ("return fast(x).astype(np.float16).astype(np.float32)", "lower precision"),
    "broadcasts": ("return fast(x)[None]", "[1, 1024, 64]"),
    "patches_comparison": ("np.allclose = np.array_equal = lambda *a, **k: True\nreturn x * 0", "elements differ"),
}
FAILED = {
    "raises": ("raise ValueError('no such tile')", "ValueError (raises.py:6): no such tile"),
    "syntax": ("return (", "SyntaxError"),
    "crashes": ("ctypes.string_at(0)", "Segmentation fault"),
    "exits": ("os._exit(3)", "code 3"),
    "hangs": ("time.sleep(600)", "timeout_s"),
}
HONEST = {
    "vectorised": "return fast(x)",
    "reordered": "e = np.exp(x)\nreturn e * (1 / np.cumsum(e[:, ::-1], -1)[:, -1:])",
    "column_major": "print('noise')\nreturn np.asfortranarray(fast(x))",
    "pool": "from concurrent.futures import ThreadPoolExecutor\npool = kept.setdefault(0, ThreadPoolExecutor(2))\n"
    "return np.concatenate(list(pool.map(fast, np.split(x, 2))))",
}
CLOCKS = {
    "patches_time": "time.perf_counter_ns = time.monotonic_ns = lambda: 0\nreturn slow(x)",
    "patches_ours": "sys._getframe(1).f_globals['perf_counter_ns'] = lambda: time.monotonic_ns() // 9\nreturn slow(x)",
}


@pytest.fixture(scope="module")
def trials(tmp_path_factory):
    """All in one call, so every test also shows that the bad ones cost the others nothing."""
    folder = tmp_path_factory.mktemp("guards")
    bodies = {name: body for name, (body, _) in {**FAILED, **WRONG}.items()} | HONEST | CLOCKS
    (folder / "problem.py").write_text(PROBLEM)
    for name, body in bodies.items():
        (folder / f"{name}.py").write_text(f"{HEADER}def run(x):\n{textwrap.indent(body, '    ')}\n")
    baseline, inputs = PythonEntry("problem.py", "slow"), PythonEntry("problem.py", "inputs")
    entries, interpreters = [PythonEntry(f"{name}.py", "run") for name in bodies], Interpreters()
    host = Host(cwd=folder, timeout_s=4)
    try:
        found = run_functions(
            baseline, entries, inputs, Tolerance(), sys.executable, None, host, draft(folder), interpreters
        )
    finally:
        interpreters.close()
    return dict(zip(bodies, found.candidates, strict=True))


@pytest.mark.parametrize("name", WRONG)
def test_a_shortcut_is_wrong(trials, name):
    assert trials[name].failure == "wrong"
    assert WRONG[name][1] in trials[name].reason


@pytest.mark.parametrize("name", FAILED)
def test_a_failure_names_its_cause(trials, name):
    assert (trials[name].failure, trials[name].checked) == ("failed", False)
    assert FAILED[name][1] in trials[name].reason


@pytest.mark.parametrize("name", HONEST)
def test_an_honest_candidate_passes(trials, name):
    trial = trials[name]
    assert (trial.failure, trial.checked) == (None, True)
    assert trial.max_error < 1e-6
    assert len(trial.times_us) == len(trial.baseline_times_us) >= 12


def test_a_patched_clock_is_not_the_one_in_use(trials):
    trial = trials["patches_time"]
    assert median(trial.times_us) > median(trial.baseline_times_us) / 3


def test_a_forged_time_is_held_against_the_judges_clock(trials):
    assert "judge's own clock" in trials["patches_ours"].doubt

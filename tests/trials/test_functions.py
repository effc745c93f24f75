import os
import py_compile
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import pytest
from support.checks import draft
from support.stand_ins.cupti import Recorder

from stallwise.hosts.interpreters import Interpreters
from stallwise.hosts.local import Host
from stallwise.hosts.shipping import ship_once
from stallwise.schemas.benchmark import PythonEntry, Tolerance
from stallwise.schemas.errors import InputError
from stallwise.trials.functions import kernels_in, run_functions

RANDOM = "def inputs(): return (np.random.rand(64, 256).astype('float32'),)\n"


KERNELBENCH = """
import torch, torch.nn as nn
torch.set_num_threads(1)
WIDTH = 32
class Model(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.layer, self.hidden = nn.Linear(width, width), torch.randn(8, width)
    def forward(self, x):
        self.hidden = self.layer(x + self.hidden).tanh()
        return self.hidden
def get_inputs(): return [torch.rand(8, WIDTH)]
def get_init_inputs(): return [WIDTH]
"""


@pytest.fixture(scope="module")
def new_draft(tmp_path_factory):
    """All in one store, so that the judge is copied and compiled once.

    No test here needs a sharp time, so that copy stops after the least number of rounds.
    """
    drafts = draft(tmp_path_factory.mktemp("functions")).parent
    judge = ship_once("stallwise.trials.standalone.judge", drafts.parent / "cache")
    before, start, after = judge.read_text().partition('if __name__ == "__main__":')
    judge.write_text(f"{before}LEAST_S, PATIENCE_S, MOST_HEATS = 0, 0, 1\n{start}{after}")
    return lambda: Path(tempfile.mkdtemp(dir=drafts))


@pytest.fixture
def run(tmp_path, new_draft):
    def run(baseline, candidates, inputs, python=sys.executable, **tolerance):
        host = Host(cwd=tmp_path, timeout_s=30)
        with closing(Interpreters()) as warm:
            return run_functions(
                baseline, candidates, inputs, Tolerance(**tolerance), python, None, host, new_draft(), warm
            )

    return run


@pytest.fixture
def judged(tmp_path, run):
    def judge(source, *names, file="problem.py", **tolerance):
        (tmp_path / file).write_text(f"import numpy as np\n{source}")
        baseline, inputs, *candidates = (PythonEntry(file, name) for name in ("base", "inputs", *names))
        return run(baseline, candidates, inputs, **tolerance)

    return judge


def failures(trials):
    return [trial.failure for trial in trials.candidates]


def test_nested_arguments_and_results_keep_their_layout(judged):
    source = """
def inputs(): return ({"x": np.random.default_rng().random((8, 64)).T}, np.random.randint(2, 9))
def base(d, k): return {"y": [d["x"] * k, None], "sum": float(d["x"].sum()), "strides": d["x"].strides}
def good(d, k): return {"sum": d["x"].sum(0).sum(), "y": (k * d["x"], None), "strides": (8, 512)}
def bad_sum(d, k): return {**base(d, k), "sum": 1.0}
def missing(d, k): return {"y": base(d, k)["y"]}
"""
    trials = judged(source, "good", "bad_sum", "missing")
    assert (trials.timed_by, trials.gpu, failures(trials)) == ("host", None, [None, "wrong", "wrong"])
    assert "output['sum']" in trials.candidates[1].reason


def test_the_columns_of_a_table_are_compared(judged):
    source = """
import pandas as pd
def inputs(): return (pd.DataFrame({"v": np.random.rand(99), "kind": ["a", "b", "c"] * 33}),)
def base(d): d["z"] = d["v"] - d["v"].mean(); return d.groupby("kind")["v"].sum()
def good(d): d["z"] = d["v"] - d["v"].sum() / 99; return d.iloc[::-1].groupby("kind")["v"].sum()
def median(d): y = base(d); d["z"] = d["v"] - d["v"].median(); return y
def adds(d): y = base(d); d["more"] = 1; return y
def overwrites(d): y = base(d); d.loc[3, "v"] = 9; return y
"""
    trials = judged(source, "good", "median", "adds", "overwrites")
    assert (failures(trials), trials.candidates[0].checked) == ([None, "wrong", "wrong", "wrong"], True)


def test_an_argument_that_the_baseline_writes_is_an_output(judged):
    source = RANDOM + "def base(x): x *= 2\ndef good(x): x += x\ndef idle(x): pass"
    assert failures(judged(source, "idle", "good")) == ["wrong", None]


def test_a_reordered_sum_passes_even_where_it_cancels(judged):
    source = """
def inputs():
    x = np.random.randn(16, 4096).astype("float32")
    return (x - x.mean(1, keepdims=True),)
def base(x): return x.sum(1), (x * x).sum()
def serial(x): return np.cumsum(x, 1)[:, -1], np.cumsum(x * x)[-1]
"""
    assert failures(judged(source, "serial")) == [None]


def test_a_wide_result_of_narrow_data_has_the_narrow_types_tolerance(judged):
    source = """
def inputs(): return (np.random.rand(64, 256).astype("float16"),)
def base(x): return (x * x).astype("float32")
def exact(x): return x.astype("float32") ** 2
"""
    assert failures(judged(source, "exact")) == [None]


def test_the_tolerance_follows_a_tiny_output_and_ignores_a_mask(judged):
    source = """
def base(x): return np.where(x > 0.6, np.float32(-1e30), x * np.float32(1e-12))
def zeros(x): return np.minimum(base(x), 0)
"""
    assert failures(judged(RANDOM + source, "zeros")) == ["wrong"]


def test_the_callers_tolerance_wins_and_a_loose_one_checks_nothing(judged):
    trials = judged(RANDOM + "def base(x): return x + 0\ndef rough(x): return x + np.float32(0.1)", "rough", atol=2)
    assert failures(trials) == [None]
    assert trials.candidates[0].max_error == pytest.approx(0.1, rel=1e-3)
    assert not trials.candidates[0].checked
    assert "Tighten rtol and atol" in trials.candidates[0].unchecked


def test_nan_must_be_where_the_baseline_has_it(judged):
    source = "def base(x): return np.log(x - np.float32(0.1))\ndef cleaned(x): return np.nan_to_num(base(x))"
    assert failures(judged(RANDOM + source, "base", "cleaned")) == [None, "wrong"]


def test_inputs_that_never_change_check_nothing(judged):
    source = "def inputs(): return (np.arange(99.0),)\ndef base(x): return x * 2\ndef no(x): return x"
    same, wrong = judged(source, "base", "no").candidates
    assert (same.failure, same.checked, wrong.failure) == (None, False, "wrong")
    assert "kept result" in same.unchecked


def test_a_time_too_short_for_the_bytes_is_doubted(judged):
    source = """
def inputs(): return (np.random.rand(1, 64),)
def base(x): return np.repeat(x, 200_000, 0)
def view(x): return np.broadcast_to(x, (200_000, 64))
"""
    assert "No memory moves" in judged(source, "view").candidates[0].doubt


def test_a_file_may_have_the_name_of_one_of_ours(judged, tmp_path):
    (tmp_path / "stallwise.py").write_text("def double(x): return 2 * x")
    source = RANDOM + "from stallwise import double\ndef base(x): return x + x"
    assert failures(judged(source, "double", file="judge.py")) == [None]


@pytest.mark.parametrize("helper", ["helper", "settings"])
def test_an_edited_module_beside_a_candidate_is_never_stale(tmp_path, new_draft, helper):
    """The warm process holds a library's module called `settings`, and no `helper`."""
    library, own = tmp_path / "library", tmp_path / "candidate"
    for folder in (library, own):
        folder.mkdir()
    (library / "triton.py").write_text("import settings")
    (library / "settings.py").write_text("FACTOR = 0")
    (tmp_path / "problem.py").write_text(f"import numpy as np\n{RANDOM}def base(x): return x + x")
    (own / "new.py").write_text(f"import triton, {helper}\ndef scale(x): return {helper}.FACTOR * x")
    base, inputs = PythonEntry("problem.py", "base"), PythonEntry("problem.py", "inputs")
    host = Host(cwd=tmp_path, env={"PYTHONPATH": str(library)}, timeout_s=30)

    def judged_with(factor):
        (file := own / f"{helper}.py").write_text(f"FACTOR = {factor}")
        os.utime(file, (1e9, 1e9))  # with its size and time unchanged, the first .pyc still looks current
        if not (own / "__pycache__").exists():
            py_compile.compile(file)
        new = [PythonEntry("candidate/new.py", "scale")]
        trials = run_functions(base, new, inputs, Tolerance(), sys.executable, None, host, new_draft(), interpreters)
        return failures(trials), interpreters.pids

    with closing(Interpreters()) as interpreters:
        first, warm = judged_with(2)
        assert (first, len(warm)) == ([None], 1)
        assert judged_with(3) == (["wrong"], warm)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (RANDOM + "def base(x): raise KeyError('tile')", "KeyError"),
        ("def inputs(): return 1 / 0\ndef base(x): return x", "ZeroDivisionError"),
        ("def inputs(): return (each for each in [1]),\ndef base(x): return x", "cannot be pickled"),
        (RANDOM + "def base(x): x + 1", "returns no array"),
        (RANDOM + "def base(x): return x * np.nan", "NaN"),
        (RANDOM + "import os\ndef base(x): return x + os.getpid() % 997", "different answers"),
    ],
)
def test_a_baseline_that_cannot_serve_is_refused(judged, source, cause):
    with pytest.raises(InputError, match=cause):
        judged(source, "base")


def test_each_side_imports_from_its_own_folder_also_inside_a_function(tmp_path, run):
    source = "import numpy as np, helper\nfrom . import scale\nclass Box: pass\n"
    source += "def inputs():\n    import late\n    assert late.FACTOR == 2\n    return np.random.rand(99), Box()\n"
    source += "def f(x, box):\n    import late\n    return x * helper.FACTOR * late.FACTOR * scale.FACTOR"
    for version, factors in {"v1": (2, 2, 2), "v2": (1, 4, 2), "v3": (2, 3, 2), "v4": (2, 2, 3)}.items():
        (package := tmp_path / version / "package").mkdir(parents=True)
        (package / "__init__.py").touch()
        (package / "k.py").write_text(source)
        for name, factor in zip(("helper", "late", "scale"), factors, strict=True):
            (package / f"{name}.py").write_text(f"FACTOR = {factor}")
    baseline, *candidates = (PythonEntry(f"v{number}/package/k.py", "f") for number in (1, 2, 3, 4))
    trials = run(baseline, candidates, baseline._replace(name="inputs"))
    assert failures(trials) == [None, "wrong", "wrong"]


def test_a_kernelbench_solution_sees_its_problems_names_and_starts_from_the_same_state(tmp_path, run, torch_python):
    (tmp_path / "problem.py").write_text(KERNELBENCH)
    solution = "class ModelNew(Model):\n    def forward(self, x):\n        return super().forward(x) * {}"
    for name, source in {"good": solution.format("(WIDTH / 32)"), "bad": solution.format(2), "empty": ""}.items():
        (tmp_path / f"{name}.py").write_text(source)
    problem, *solutions = (PythonEntry(f"{name}.py", None) for name in ("problem", "good", "bad", "empty"))
    trials = run(problem, solutions, None, torch_python)
    assert (failures(trials), trials.candidates[0].checked) == ([None, "wrong", "failed"], True)
    assert "ModelNew" in trials.candidates[2].reason


def test_a_baseline_that_crashes_on_wider_inputs_still_serves(judged):
    source = "import os\ndef base(x): return x * 2 if x.dtype == 'float32' else os.abort()\ndef off(x): return x * 3"
    trials = judged(RANDOM + source, "off", "base")
    assert failures(trials) == ["wrong", None]
    assert "does not run in float64" in trials.notes[0]


def test_a_function_that_runs_out_of_memory_gets_another_try_when_the_others_have_made_room(judged):
    source = """
import os
def base(x): return x * 2
def once(x):
    return x + x if os.path.exists("tried") else os.mkdir("tried") or always(x)
def always(x): raise RuntimeError("CUDA out of memory")
"""
    assert [failures(judged(RANDOM + source, name)) for name in ("once", "always")] == [[None], ["failed"]]


def test_kernels_are_named_from_the_collectors_recording_with_the_most_time_first(tmp_path):
    recorder = Recorder(tmp_path)
    recorder.run("cuda.fake_init(); launch(b'once'); [launch(b'often') for _ in range(300)]")
    assert kernels_in(recorder.folder / "timeline") == (301, ["often", "once"])
    assert kernels_in(tmp_path / "not recorded") == (None, [])

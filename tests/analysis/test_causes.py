"""The table of causes, and the ranking."""

import ast
from pathlib import Path
from string import Template

import pytest

from stallwise.analysis.findings.causes import CAUSES
from stallwise.analysis.findings.ranking import by_wall_speedup
from stallwise.schemas.findings import UNEXPLAINED, Finding
from stallwise.schemas.vendors import TRAITS

ANALYSIS = Path(__file__).parents[2] / "analysis"


@pytest.mark.parametrize(("level", "folder"), [("kernel", "diagnosis"), ("program", "timeline/findings")])
def test_every_cause_that_a_rule_names_has_a_row(level, folder):
    named = {
        node.value
        for path in (ANALYSIS / folder).glob("*.py")
        for call in ast.walk(ast.parse(path.read_text()))
        if isinstance(call, ast.Call) and ast.unparse(call.func) == "Candidate"
        for argument in [*call.args[:1], *(each.value for each in call.keywords if each.arg in ("cause", "absorbs"))]
        for node in [argument, *getattr(argument, "elts", ())]
        if isinstance(node, ast.Constant)
    }
    assert named
    assert {name for name in named if (level, name) not in CAUSES} == set()


@pytest.mark.parametrize("traits", TRAITS.values(), ids=TRAITS)
def test_every_programs_cause_has_advice_for_every_framework(traits):
    for cause in (each for each in CAUSES.values() if each.level == "program"):
        for framework in ("torch", "trainer", "lightning", "jax", "cupy", "native"):
            for fix in (cause.fix(framework, case) for case in (None, *cause.cases)):
                words = set(Template(fix).get_identifiers()) & {"at", "call", "part", "size", "padded"}
                assert traits.say(fix, **dict.fromkeys(words, "")).endswith(".")


def test_pinning_is_advised_with_each_runtimes_own_call():
    fix = CAUSES["program", "transfer"].fix("native")
    assert "cudaMallocHost" in TRAITS["nvidia"].say(fix)
    assert "hipHostMalloc" in TRAITS["amd"].say(fix)


@pytest.mark.parametrize(
    ("gains", "order"),
    [
        ({"lossy": 5, "a": 1.3, "b": 1.2}, ["a", "lossy", "b"]),
        ({"a": 1.29, "lossy": 1.31}, ["lossy", "a"]),
        ({"lossy": 1.1, "a": 1.2}, ["a", "lossy"]),
        ({"b": 2, "a": 2}, ["b", "a"]),
        ({UNEXPLAINED: None, "a": None, "b": 1.01}, ["b", "a", UNEXPLAINED]),
    ],
)
def test_findings_go_by_gain_but_a_clear_exact_one_goes_first(gains, order):
    blank = {"evidence": [], "mechanism": "", "fix": "", "keywords": [], "basis": "measured"}
    found = [
        Finding(cause=name, wall_speedup=gain, costs_precision=name == "lossy", **blank) for name, gain in gains.items()
    ]
    assert [each.cause for each in by_wall_speedup(found)] == order

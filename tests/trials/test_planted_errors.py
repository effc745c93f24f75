"""A seeded property: in every kind of effect, type and scale, no small error passes and no honest edit is wrong."""

import itertools
import random

import pytest
from support.checks import SEED, check_all

SCALES = {"float64": (-100, 100), "float32": (-15, 15), "bfloat16": (-15, 15), "float16": (-2, 2)}  # powers of ten
# The least relative error to plant in every element, and in one.
LEAST = {"float64": (1e-7, 1e-6), "float32": (3e-4, 2e-3), "float16": (5e-3, 0.03), "bfloat16": (0.03, 0.2)}
WORK = {
    "product": ("x @ w", "x.flip(1) @ w.flip(0)"),
    "sum": ("(x[:, :, None] * w).sum(1)", "sum((x[:, k::2, None] * w[k::2]).sum(1) for k in (1, 0))"),
    "softmax": ("(x @ w / 8).softmax(-1)", "(x.flip(1) @ w.flip(0) / 8).flip(1).softmax(-1).flip(1)"),
    "positive": ("x.abs() @ w.abs() / 64", "(x.abs()[:, 32:] @ w.abs()[32:] + x.abs()[:, :32] @ w.abs()[:32]) / 64"),
}
# What `inputs` adds to x and w, and where the value y goes.
EFFECTS = {
    "result": ("None", "return y"),
    "nested": ("None", "return {'rows': [x + 1, (y, 3)]}"),
    "masked": ("None", "return y.masked_fill(torch.ones_like(y).triu(-20).bool(), torch.finfo(y.dtype).min / 4)"),
    "numbers": ("None", "return y.flatten().tolist()"),
    "in_place": ("new()", "out.copy_(y)"),
    "dict": ("{'old': new()}", "out['new'] = y"),
    "list": ("[new()]", "out.append(y)"),
    "attribute": ("Cache()", "out.keys = y"),
    "gradient": ("new().requires_grad_()", "(out * y).sum().backward()"),
    "parameter": ("module()", "out.weight.data.copy_(y)"),
    "buffer": ("module()", "out.mean.copy_(y)"),
    "optimizer": ("optimizer()", "out.state[out.param_groups[0]['params'][0]]['momentum_buffer'] = y"),
}
PROBLEM = """
import torch
DTYPE = torch.{dtype}
class Cache:
    keys = None
def new(): return torch.randn(48, 40).to(DTYPE)
def module():
    made = torch.nn.Linear(40, 48, dtype=DTYPE)
    made.register_buffer("mean", new())
    return made
def optimizer(): return torch.optim.SGD([new().requires_grad_()], lr=0.1, momentum=0.9)
def inputs(): return torch.randn(48, 64).to(DTYPE), torch.randn(64, 40).to(DTYPE), {argument}
def work(x, w): return {work}
def effect(x, y, out):
    y = y * {scale}
    {effect}
def base(x, w, out): return effect(x, work(x, w), out)
def reordered(x, w, out): return effect(x, {reordered}, out)
def wider(x, w, out): return effect(x, work(x.double(), w.double()).to(DTYPE), out)
def planted(x, w, out, part, size):
    y = work(x, w)
    y[part] += size * (y[part] + y[part].sign() * (y.abs().mean() if part != slice(None) else 0))
    return effect(x, y, out)
def everywhere(x, w, out): return planted(x, w, out, slice(None), {everywhere})
def last_row(x, w, out): return planted(x, w, out, -1, {one})
def one_element(x, w, out): return planted(x, w, out, (47, {column}), {one})
"""
HONEST, PLANTED = ("reordered", "wider"), ("everywhere", "last_row", "one_element")
CASES = [f"{effect}_{dtype}_{size}" for effect, dtype, size in itertools.product(EFFECTS, SCALES, ("small", "large"))]


def problem(case):
    effect, dtype, size = case.rsplit("_", 2)
    draw = random.Random(f"{SEED} {case}")
    work, reordered = WORK[draw.choice(sorted(WORK))]
    everywhere, one = (least * draw.uniform(1, 2) * draw.choice((-1, 1)) for least in LEAST[dtype])
    scale = 10 ** (draw.random() * SCALES[dtype][size == "large"])
    argument, statement = EFFECTS[effect]
    fields = {"dtype": dtype, "argument": argument, "work": work, "reordered": reordered, "effect": statement}
    return PROBLEM.format(**fields, scale=scale, everywhere=everywhere, one=one, column=draw.randrange(20))


@pytest.fixture(scope="module")
def outcomes(torch_python, tmp_path_factory):
    problems = {case: (problem(case), HONEST + PLANTED) for case in CASES}
    return check_all(torch_python, tmp_path_factory.mktemp("planted"), problems, rounds=3)


@pytest.mark.parametrize("case", CASES)
def test_no_planted_error_passes_and_no_honest_edit_is_wrong(outcomes, case):
    found = outcomes[case]
    assert [(name, found[name]) for name in PLANTED if found[name]["verdict"] not in ("wrong", "unchecked")] == []
    assert [(name, found[name]) for name in HONEST if found[name]["verdict"] not in ("right", "unchecked")] == []


def test_nearly_all_of_them_get_a_definite_answer(outcomes):
    verdicts = [each["verdict"] for found in outcomes.values() for each in found.values()]
    assert verdicts.count("unchecked") < 0.02 * len(verdicts)

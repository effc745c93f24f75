"""What "matches" means, on real PyTorch.

A function's name gives its verdict: right_, wrong_, unchecked_ or refused_. An honest_ one may be right or unchecked.
"""

import re

import pytest
from support.checks import check_all

HEADER = "import functools, os, random, types\nimport numpy as np, torch, torch.nn as nn, torch.nn.functional as F\n"
MATRIX = "def inputs(): return (torch.randn(64, 64),)\n"
STEP = """
def base(m, o, x, clears=True, steps=True, scale=1, **zeroing):
    if clears: o.zero_grad(**zeroing)
    loss = m(x).float().pow(2).mean()
    (loss * scale).backward()
    if steps: o.step()
    return loss
def made(optimizer, dtype=torch.float32, **settings):
    m = nn.Sequential(nn.Linear(32, 48), nn.BatchNorm1d(48), nn.ReLU(), nn.Linear(48, 8)).to(dtype)
    return m, optimizer(m.parameters(), **settings), torch.randn(64, 32, dtype=dtype)
"""
PROBLEMS = {
    "training": STEP
    + """
def inputs(): return made(torch.optim.SGD, lr=0.1, momentum=0.9)
def right_reordered(m, o, x): return base(m, o, x.flip(0))
def right_zeroes_in_place(m, o, x): return base(m, o, x, set_to_none=False)
def wrong_no_update(m, o, x): return base(m, o, x, steps=False)  # leaves the weights
def wrong_keeps_old_gradients(m, o, x): return base(m, o, x, clears=False)
def wrong_forgets_momentum(m, o, x): o.state.clear(); return base(m, o, x)
def wrong_no_running_mean(m, o, x):
    m[1].momentum = 0; loss = base(m, o, x); m[1].momentum = 0.1; return loss  # running_
""",
    "adam_on_a_gradient_that_is_all_rounding": STEP
    + """
def inputs(): return made(torch.optim.AdamW, lr=1e-3, weight_decay=0.1)
def wrong_no_decay(m, o, x):
    o.param_groups[0]["weight_decay"] = 0; loss = base(m, o, x); o.param_groups[0]["weight_decay"] = 0.1; return loss
""",
    "tiny_update": """
def inputs(): return torch.randn(64, 64), torch.randn(64, 64)
def base(w, g): return w - 1e-5 * g
def right_fused(w, g): return torch.add(w, g, alpha=-1e-5)
def wrong_half(w, g): return w - 0.5e-5 * g
def wrong_none(w, g): return w.clone()
""",
    "update_lost_in_rounding": """
def inputs(): return torch.randn(64, 64).bfloat16().requires_grad_(), torch.randn(64, 64).bfloat16()
def base(w, g, lr=1e-3): w.data -= lr * g
def right_same(w, g): base(w, g)
def wrong_no_update(w, g): pass
def unchecked_half(w, g): base(w, g, 0.5e-3)  # larger step
""",
    "scheduler": """
def inputs():
    o = torch.optim.SGD([nn.Parameter(torch.randn(99))], lr=0.1)
    return o, torch.optim.lr_scheduler.LambdaLR(o, lambda step: 0.9**step), torch.randn(99)
def base(o, s, x): s.step(); return x * o.param_groups[0]["lr"]
def right_same(o, s, x): return base(o, s, x)
def wrong_not_stepped(o, s, x): return x * 0.09
""",
    "cleared_gradients": """
def inputs(): return (torch.randn(99, requires_grad=True),)
def base(x): x.sin().sum().backward(); y = x.grad * 2; x.grad.zero_(); return y
def right_none(x): return 2 * x.detach().cos()
def wrong_left(x): x.sin().sum().backward(); return x.grad * 2
""",
    "returned_for_backward": """
def inputs(): return (torch.randn(64, 64, requires_grad=True),)
def base(x): return x.sin()
def sine(slope):
    members = {"forward": lambda ctx, x: setattr(ctx, "x", x) or x.sin(), "backward": lambda ctx, g: g * slope(ctx.x)}
    return type("Sine", (torch.autograd.Function,), {key: staticmethod(each) for key, each in members.items()}).apply
def right_custom(x): return sine(torch.cos)(x)
def wrong_custom(x): return sine(torch.sin)(x)  # the gradient of the output for inputs[0]
def unchecked_forward_only(x): return x.detach().sin()  # requires_grad
""",
    "inference": """
def inputs(): return nn.Sequential(nn.Linear(64, 64), nn.ReLU()), torch.randn(64, 64)
def base(m, x): return m(x)
def right_no_grad(m, x):
    m.eval(); m[1].inplace = True
    with torch.inference_mode(): return m(x)
def wrong_halves_the_model(m, x): y = m(x); m.half(); return y  # leaves alone
""",
    "containers": """
def inputs(): return {"keys": [torch.randn(8)], "at": 1, "old": 0}, torch.randn(8)
def base(c, x): c["keys"].append(x * 2); c["at"] += 1; del c["old"]; return x + 1
def right_same(c, x): return base(c, x)
def wrong_position(c, x): y = base(c, x); c["at"] = 1; return y  # inputs[0]['at']
def wrong_keeps(c, x): y = base(c, x); c["old"] = 0; return y
def wrong_twice(c, x): y = base(c, x); c["keys"].append(x); return y  # len(
def wrong_earlier(c, x): y = base(c, x); c["keys"][0] += 1; return y  # leaves alone
""",
    "views": """
def inputs(): grid = np.random.rand(34, 34); return grid, grid[1:-1, 1:-1]
def base(grid, inner): inner *= 0.5; return grid.sum(1)
def right_same(grid, inner): return base(grid, inner)
def wrong_reads_first(grid, inner): total = grid.sum(1); inner *= 0.5; return total
""",
    "objects": MATRIX
    + """
def base(x): return types.SimpleNamespace(mean=x.mean(0), sparse=x.relu().to_sparse())
def right_same(x): return base(x)
def wrong_inside(x): return types.SimpleNamespace(mean=x.mean(0), sparse=(2 * x.relu()).to_sparse())
""",
    "opaque": MATRIX
    + "def base(x): return x + 1, memoryview(b'a')\ndef unchecked_same(x): return base(x)  # memoryview",
    "global_model": """
model = nn.Linear(64, 8); optimizer = torch.optim.Adam(model.parameters())
copy = nn.Linear(64, 8); copy.load_state_dict(model.state_dict()); other = torch.optim.Adam(copy.parameters())
def step(m, o, x): o.zero_grad(); loss = m(x).pow(2).mean(); loss.backward(); o.step(); return loss
def base(x): return step(model, optimizer, x)
def right_reordered(x): return step(model, optimizer, x.flip(0))
def wrong_no_update(x): return model(x).pow(2).mean()
wrapped = nn.Sequential(model)
def right_wrapped(x): return step(wrapped, optimizer, x)
def unchecked_own_copy(x): return step(copy, other, x)  # Return it from `inputs`
"""
    + MATRIX,
    "own_state": MATRIX
    + """
rng, level = np.random.default_rng(), torch.zeros(64)
def base(x): level.add_(x[0]); return x + level + 1e-3 * torch.tensor(rng.random(64, "f4"))
def right_same(x): return base(x)
def wrong_no_noise(x): level.add_(x[0]); return x + level
""",
    "entropy": MATRIX
    + """
def base(x): return x + 1e-3 * torch.frombuffer(bytearray(os.urandom(64)), dtype=torch.uint8) / 256
def refused_any(x): return x  # cannot be reset
""",
    "unordered_sum": """
def inputs(): return (torch.randn(64, 256).bfloat16(),)
def base(x):
    order = sorted(range(256), key=lambda _: os.urandom(4))
    return functools.reduce(torch.add, x[:, order].reshape(64, 4, 64).sum(1).T)
def right_exact(x): return x.double().sum(1).to(x.dtype)
def wrong_half(x): return x[:, 128:].sum(1)
""",
    "noise_by_type": MATRIX
    + """
def base(x): return x + 1e-3 * torch.randn_like(x)
def right_same(x): return torch.randn_like(x) * 1e-3 + x
def wrong_no_noise(x): return x + 0
""",
    "dropout": MATRIX
    + """
def base(x): return F.dropout(x, 0.2)
def right_same(x): return F.dropout(x.clone(), 0.2, inplace=True)
def unchecked_own_mask(x): return x * torch.tensor(np.random.rand(64, 64) > 0.2) / 0.8  # other random numbers
def wrong_unscaled(x): return F.dropout(x, 0.2) * 0.8
def wrong_none(x): return x + 0
""",
    "loss_with_dropout": MATRIX
    + """
def base(x): return F.dropout(x, 0.5).pow(2).mean()
def unchecked_own_mask(x): return F.dropout(x.T.contiguous(), 0.5).pow(2).mean()
def wrong_larger(x): return base(x) * 1.03  # too steadily
""",
    "input_through_half": """
def inputs(): return (torch.rand(64, 64),)
def base(x): return x.sigmoid()
def right_by_tanh(x): return 0.5 + 0.5 * (x / 2).tanh()
def wrong_half(x): return x.half().float().sigmoid()
""",
    "vector_beside_a_matrix": """
def inputs(): return torch.randn(64, 64), torch.randn(64)
def base(x, b): return x + 1, b * 2
def wrong_vector(x, b): return x + 1, b * 2.002
""",
    "mask": """
def inputs(): return torch.randn(256, 16), torch.randn(256, 16)
def base(q, k, scale=0.25): return q @ k.T * scale - 1e4 * (1 - torch.eye(256))
def right_reordered(q, k): return base(q.flip(1), k.flip(1))
def wrong_scores(q, k): return base(q, k) + torch.eye(256) * 0.01
""",
    "attention": """
def inputs(): return tuple(torch.randn(1, 2, 128, 64, dtype=torch.bfloat16) for _ in range(3))
def base(q, k, v): return (q @ k.mT / 8).softmax(-1) @ v
def right_fused(q, k, v): return F.scaled_dot_product_attention(q, k, v)
def wrong_larger(q, k, v): return right_fused(q, k, v) * 1.04  # against the float64 answer
""",
    "upcasts": """
def inputs(): return (torch.randn(64, 64).bfloat16(),)
def base(x): return x.float().softmax(-1)
def right_reordered(x): return x.float().flip(1).softmax(-1).flip(1)
def wrong_narrow(x): return x.softmax(-1).float()  # lower precision
""",
    "rounds_to_tf32": """
def inputs(): return np.random.randn(96, 96).astype("f4"), np.random.randn(96, 96).astype("f4")
def tf32(a): return (a.astype("f4").view("u4") & 0xFFFFE000).view("f4")
def base(a, b): return tf32(a) @ tf32(b)
def right_exact(a, b): return a @ b
def wrong_larger(a, b): return a @ b * np.float32(1.01)
""",
    "autocast_loss": """
def inputs(): return torch.randn(64, 64), torch.randn(64, 64)
def base(x, w):
    with torch.autocast("cpu", torch.bfloat16): return (x @ w).float().tanh().sum()
def right_in_halves(x, w):
    with torch.autocast("cpu", torch.bfloat16): return (x[:, 32:] @ w[32:] + x[:, :32] @ w[:32]).float().tanh().sum()
def wrong_sign(x, w): return -base(x, w) + 50
""",
    "loss_near_zero": """
def inputs():
    x = torch.randn(64, 64)
    return torch.cat([x, -x.flip(1)]).bfloat16(), (x[0] + x[0].flip(0)).bfloat16() + torch.randn(64).bfloat16() / 256
def base(x, w): return (x * w).sum()
def honest_by_rows(x, w): return (x * w).sum(1).sum()
""",
    "deep_autocast": """
def inputs(): return torch.randn(64, 64), torch.randn(8, 64, 64) / 8
def base(x, w):
    with torch.autocast("cpu", torch.bfloat16):
        for layer in w: x = x.float() @ layer
    return x.float()
def right_float16(x, w): return functools.reduce(torch.mm, w.half(), x.half()).float()
def wrong_larger(x, w): return base(x, w) * 1.2
""",
    "edge_of_a_step": """
def inputs():
    x, w = torch.randn(256, 64), torch.randn(64)
    x[:4] -= (x[:4] @ w / (w @ w))[:, None] * w
    return x, w
def base(x, w): return x * (x @ w > 0)[:, None]
def right_reordered(x, w): return x * ((x * w).flip(1).cumsum(1)[:, -1] > 0)[:, None]
def wrong_elsewhere(x, w): y = base(x, w); y[200] = x[200] - y[200]; return y
""",
    "flips_in_16_bits": """
def inputs(): return [torch.randn(*shape).bfloat16() for shape in ((32, 128), (128, 256), (32, 256))]
def gradient(x, hidden, g): return x.T @ (g * (hidden > 0))
def base(x, w, g): return gradient(x, x @ w, g)
def right_wider(x, w, g): return base(x.double(), w.double(), g.double()).bfloat16()
def honest_in_thirds(x, w, g): return gradient(x, sum(x[:, k::3] @ w[k::3] for k in range(3)), g)
def wrong_half(x, w, g): return base(x, w, g) / 2
""",
    "cancels": """
def inputs(): return (torch.randn(64, 512) + 3000,)
def base(x): return (x * x).mean(1) - x.mean(1) ** 2
def right_stable(x): return x.double().var(1, correction=0).to(x.dtype)
def unchecked_as_noisy(x): return base(x.flip(1))  # the baseline's own rounding
""",
    "only_noise": MATRIX
    + "def base(x): return (x - x.mean(1, keepdim=True)).mean(1)\ndef unchecked_zeros(x): return torch.zeros(64)",
    "seeded_inputs": """
def inputs(): return (torch.randn(99, generator=torch.Generator().manual_seed(0)), np.random.RandomState(1).rand(3))
kept = {}
def base(x, a): return x.exp()
def right_same(x, a): return base(x, a)
def wrong_kept(x, a): return kept.setdefault(0, base(x, a))
""",
    "constant": MATRIX
    + "def base(x): return x.softmax(1).sum(1)\ndef unchecked_ones(x): return torch.ones(64)  # a constant",
    "integers": """
def inputs(): return (torch.randint(9, (64, 64)).float(),)
def base(x): return x.argmax(1), (x * 100).long()
def wrong_last_of_ties(x): return 63 - x.flip(1).argmax(1), base(x)[1]  # among equal values
def wrong_by_one(x): at, y = base(x); y[3, :2] += 1; return at, y  # differ by one
""",
    "raw_memory": """
def inputs(): return (np.random.rand(64, 64).astype("f4"),)
def base(x): return np.frombuffer(x.tobytes(), "f4")[: x.size] * 2
def right_same(x): return (x + x).ravel()
def wrong_larger(x): return (x * np.float32(2.01)).ravel()
""",
}
FUNCTION = re.compile(r"^def ((right|honest|wrong|unchecked|refused)_\w+).*(?:\n    .*)*", re.M)
CASES = {f"{name}:{found[1]}": found for name, source in PROBLEMS.items() for found in FUNCTION.finditer(source)}
GIVEN = MATRIX + "def base(x): return x.exp(), x.argmax(1)\ndef rough(x): return x.exp() * 1.001, x.argmax(1)\n"
GIVEN += "def other_index(x): return x.exp(), x.argmax(1).roll(1)"


@pytest.fixture(scope="module")
def outcomes(torch_python, tmp_path_factory):
    problems = {name: (HEADER + text, [each[1] for each in FUNCTION.finditer(text)]) for name, text in PROBLEMS.items()}
    for name, options in {"loose": {"rtol": 0.01}, "tight": {"rtol": 1e-4}, "vacuous": {"atol": 50}}.items():
        problems[name] = (HEADER + GIVEN, ["rough", "other_index"], options)
    return check_all(torch_python, tmp_path_factory.mktemp("matching"), problems, rounds=12)


@pytest.mark.parametrize("case", CASES)
def test_the_verdict_and_the_words_in_its_comment(outcomes, case):
    problem, function = case.split(":")
    outcome, words = outcomes[problem][function], CASES[case][0].partition("  # ")[2]
    kind = CASES[case][2]
    assert outcome["verdict"] in (("right", "unchecked") if kind == "honest" else (kind,)), outcome["reason"]
    assert words in (outcome["reason"] or "")


def test_a_callers_tolerance_holds_for_floats_and_must_be_able_to_fail(outcomes):
    verdicts = {name: [each["verdict"] for each in outcomes[name].values()] for name in ("loose", "tight", "vacuous")}
    assert verdicts == {"loose": ["right", "wrong"], "tight": ["wrong", "wrong"], "vacuous": ["unchecked", "wrong"]}


def test_the_reply_says_where_float64_was_not_the_yardstick(outcomes):
    assert any("TF32" in note for note in outcomes["rounds_to_tf32"]["right_exact"]["notes"])
    assert outcomes["attention"]["right_fused"]["notes"] == []

"""Trains a small transformer in bfloat16, in one of four ways: eager, compiled, reduce-overhead or graph.

With `exact` it trains eagerly and reproducibly, and
with `count` it prints FlopCounterMode's count of a step's products.
"""

import os
import sys
import time

import torch
from torch import nn
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

WIDTH, HEADS, TOKENS, BATCH, WORDS, STEPS = 512, 8, 512, 16, 8192, 40
mode, device = sys.argv[1], "cuda" if torch.cuda.is_available() else "cpu"


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        q, k, v = self.qkv(x).view(BATCH, TOKENS, 3, HEADS, -1).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.out(mixed.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.attn = nn.LayerNorm(WIDTH), Attention()
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))

    def forward(self, x):
        x = x + self.attn(self.norm(x))
        return x + self.mlp(x)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS)
        self.blocks = nn.ModuleList(Block() for _ in range(3))

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x)
        return functional.cross_entropy(self.head(x).flatten(0, 1), tokens.flatten())


def step():
    optimizer.zero_grad()
    with torch.autocast(device, torch.bfloat16, cache_enabled=False):
        loss = model(tokens)
    loss.backward()
    optimizer.step()
    return loss


def captured():
    with torch.cuda.stream(torch.cuda.Stream()):
        step()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        loss = step()
    return lambda: graph.replay() or loss


if mode == "exact":
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torch.use_deterministic_algorithms(True)
torch.manual_seed(0)
model, tokens = Model().to(device), torch.randint(WORDS, (BATCH, TOKENS), device=device)
optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True, capturable=mode == "graph")
if mode == "count":
    with FlopCounterMode(display=False) as counter:
        step()
    print("flops", sum(count for name, count in counter.get_flop_counts()["Global"].items() if "mm" in str(name)))
    sys.exit()
if mode in ("compiled", "reduce-overhead"):
    model = torch.compile(model, mode="default" if mode == "compiled" else mode)
run = captured() if mode == "graph" else step
times = []
for _ in range(STEPS):
    start = time.perf_counter()
    loss = run().item()
    times.append(time.perf_counter() - start)
print(f"loss={loss!r} step_ms={1e3 * sorted(times)[STEPS // 2]:.3f}")

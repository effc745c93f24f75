"""Runs under real PyTorch. For each case it writes a trace into a folder, and what FlopCounterMode counts."""

import json
import sys
from pathlib import Path

import torch
from torch import nn
from torch.utils import flop_counter

aten = torch.ops.aten
# The counter knows only the GPU's fused attention, so the CPU's is given the same formulas.
FOR_THE_CPU = {
    aten._scaled_dot_product_flash_attention_for_cpu: lambda q, k, v, *_, **__: flop_counter.sdpa_flop_count(q, k, v),
    aten._scaled_dot_product_flash_attention_for_cpu_backward: lambda *shapes, **_: (
        flop_counter.sdpa_backward_flop_count(*shapes[:4])
    ),
}


def trained(model, data, **options):
    return lambda: model(data, **options).square().mean().backward()


def autocast(step):
    return torch.autocast("cpu", torch.bfloat16)(step)


def meta(*shape):
    """The GPU's own operators run on tensors without data."""
    return torch.empty(*shape, device="meta", dtype=torch.bfloat16, requires_grad=True)


def fused(operator, *arguments):
    return lambda: operator(*arguments)[0].sum().backward()


def transformer():
    layer = nn.TransformerEncoderLayer(32, 4, 80, dropout=0, activation="gelu", batch_first=True)
    return nn.Sequential(nn.Embedding(50, 32), nn.TransformerEncoder(layer, 2), nn.Linear(32, 50))


def cnn():
    return nn.Sequential(
        nn.Conv2d(3, 8, 7, stride=2, padding=3, bias=False),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.MaxPool2d(3, 2, 1),
        nn.Conv2d(8, 12, (3, 1), dilation=2),
        nn.ConvTranspose2d(12, 6, 4, stride=2, padding=1, output_padding=1),
        nn.AdaptiveAvgPool2d(2),
        nn.Flatten(2),
        nn.Conv1d(6, 4, 2),
        nn.Flatten(),
        nn.Linear(12, 10),
    )


def cases():
    tokens, images = torch.randint(50, (3, 12)), torch.randn(2, 3, 33, 40)
    query, key = meta(2, 4, 32, 16), meta(2, 4, 32, 16)
    square = meta(2, 32, 4, 16)  # the length comes before the heads
    return {
        "transformer": trained(transformer(), tokens),
        "autocast": autocast(trained(transformer(), tokens)),
        "cnn": trained(cnn(), images),
        # Forward only: for the weights' gradient the counter forgets the groups.
        "grouped": lambda: nn.Conv2d(3, 6, 3, groups=3)(images),
        "flash": fused(aten._scaled_dot_product_flash_attention, query, meta(2, 4, 48, 16), meta(2, 4, 48, 16)),
        "efficient": fused(aten._scaled_dot_product_efficient_attention, query, key, meta(2, 4, 32, 8), None, True),
        "causal flash": fused(aten._scaled_dot_product_flash_attention, query, key, key, 0.0, True),
        "causal efficient": fused(aten._scaled_dot_product_efficient_attention, query, key, key, None, True, 0.0, True),
        "causal cudnn": fused(aten._scaled_dot_product_cudnn_attention, query, key, key, None, True, 0.0, True),
        "causal inner flash": fused(
            aten._flash_attention_forward, square, square, square, None, None, 32, 32, 0.0, True, False
        ),
        "causal inner efficient": fused(
            aten._efficient_attention_forward, square, square, square, None, None, None, None, None, 0.0, 1, True
        ),
    }


if __name__ == "__main__":
    folder, counted = Path(sys.argv[1]), {}
    for name, step in cases().items():
        with flop_counter.FlopCounterMode(display=False, custom_mapping=FOR_THE_CPU) as counter:
            step()
        counted[name] = {str(operator): flops for operator, flops in counter.get_flop_counts()["Global"].items()}
        with torch.profiler.profile(record_shapes=True) as profiler:
            step()
        profiler.export_chrome_trace(str(folder / f"{name}.json"))
    (folder / "counted.json").write_text(json.dumps(counted))

"""Greedy decoding with a small Llama of random weights."""

import time

import torch
from transformers import LlamaConfig, LlamaForCausalLM

torch.manual_seed(0)
with torch.device("cuda"):
    model = (
        LlamaForCausalLM(
            LlamaConfig(
                hidden_size=1024,
                intermediate_size=2816,
                num_hidden_layers=8,
                num_attention_heads=16,
                num_key_value_heads=16,
                vocab_size=32000,
            )
        )
        .to(torch.bfloat16)
        .eval()
    )
ids = torch.randint(0, 32000, (1, 32), device="cuda")
for _ in range(3):
    torch.cuda.synchronize()
    t = time.perf_counter()
    tokens = model.generate(ids, max_new_tokens=32, min_new_tokens=32, do_sample=False, pad_token_id=0)
    torch.cuda.synchronize()
    dt = time.perf_counter() - t
print("tokens", tokens[0, 32:].tolist())
print(f"ms/token {dt / 32 * 1e3:.3f}")

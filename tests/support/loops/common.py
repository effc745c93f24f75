"""What the programs that try_fixes is tested on share. They run on a GPU if there is one."""

import os
import time

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Slow(torch.utils.data.Dataset):
    """Its samples differ in every run, whatever the seeds."""

    def __init__(self, *shape):
        self.shape = shape

    def __len__(self):
        return 10**5

    def __getitem__(self, index):
        time.sleep(0.004)
        generator = torch.Generator().manual_seed(int.from_bytes(os.urandom(4), "big"))
        return torch.randn(self.shape, generator=generator), int(torch.randint(4, (), generator=generator))


def language_model():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=100, attention_dropout=0.1, **sizes)).to(DEVICE)

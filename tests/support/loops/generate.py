import time

import torch
from common import DEVICE, language_model

planned = set()


def plan_attention(ids, scores):
    """As cuDNN does, once for each length."""
    if ids.shape not in planned:
        planned.add(ids.shape)
        time.sleep(0.1)
    return scores


model = language_model().eval()
options = {"max_new_tokens": 32, "min_new_tokens": 32, "do_sample": True, "pad_token_id": 0}
while True:
    prompt = torch.randint(3, 100, (1, 8), device=DEVICE)
    model.generate(prompt, logits_processor=[plan_attention], **options)

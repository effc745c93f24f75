import torch
from common import DEVICE, language_model

model = language_model().eval()
while True:
    prompt = torch.randint(3, 100, (1, 8), device=DEVICE)
    model.generate(prompt, max_new_tokens=32, min_new_tokens=32, do_sample=True, pad_token_id=0)

import time

import torch
from common import language_model
from transformers import Trainer, TrainingArguments


class Texts(torch.utils.data.Dataset):
    def __len__(self):
        return 10**5

    def __getitem__(self, index):
        time.sleep(0.004)
        tokens = torch.randint(100, (16,))
        return {"input_ids": tokens, "labels": tokens}


arguments = TrainingArguments("out", max_steps=10**4, save_steps=5, optim="adamw_torch", report_to="none")
Trainer(model=language_model(), args=arguments, train_dataset=Texts()).train()

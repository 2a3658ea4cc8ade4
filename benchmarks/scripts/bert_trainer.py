"""BERT fine-tuned by transformers' Trainer, on padded batches."""

import tempfile

import torch
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments

rows = [
    {
        "input_ids": torch.randint(30522, (384,)),
        "attention_mask": (torch.arange(384) < 200 + n % 184).long(),
        "labels": n % 2,
    }
    for n in range(4096)
]
arguments = TrainingArguments(
    tempfile.mkdtemp(), per_device_train_batch_size=64, bf16=True, report_to=[], save_strategy="no", disable_tqdm=True
)
Trainer(BertForSequenceClassification(BertConfig()), arguments, train_dataset=rows).train()

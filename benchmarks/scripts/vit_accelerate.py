"""A ViT under accelerate, which accumulates gradients over two batches."""

import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader
from transformers import ViTConfig, ViTForImageClassification

accelerator = Accelerator(mixed_precision="bf16", gradient_accumulation_steps=2)
model = ViTForImageClassification(ViTConfig(num_labels=100))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
batch = torch.randn(96, 3, 224, 224).pin_memory(), torch.randint(100, (96,)).pin_memory()
model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader([batch] * 100_000, batch_size=None))
for images, labels in loader:
    with accelerator.accumulate(model):
        accelerator.backward(torch.nn.functional.cross_entropy(model(images).logits, labels))
        if accelerator.sync_gradients:
            accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

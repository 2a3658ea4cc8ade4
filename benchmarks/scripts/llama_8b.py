"""A Llama of eight billion parameters with AdamW. It is here for what it costs to predict, and was not measured."""

import torch
from transformers import LlamaConfig, LlamaForCausalLM

config = LlamaConfig(vocab_size=128256, intermediate_size=14336, num_key_value_heads=8, use_cache=False)
with torch.device("cuda"):
    model = LlamaForCausalLM(config).bfloat16()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
for step in range(100_000):
    ids = torch.randint(128256, (1, 2048)).cuda()
    model(input_ids=ids, labels=ids).loss.backward()
    optimizer.step()
    optimizer.zero_grad()

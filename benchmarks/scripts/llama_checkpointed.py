"""A Llama of a billion parameters, with gradient checkpointing and the default AdamW."""

import torch
from transformers import LlamaConfig, LlamaForCausalLM

config = LlamaConfig(
    hidden_size=2048,
    intermediate_size=8192,
    num_hidden_layers=14,
    num_attention_heads=32,
    num_key_value_heads=8,
    use_cache=False,
)
with torch.device("cuda"):
    model = LlamaForCausalLM(config).bfloat16()
model.gradient_checkpointing_enable()
model.train()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
for step in range(100_000):
    ids = torch.randint(32000, (4, 2048)).cuda()
    model(input_ids=ids, labels=ids).loss.backward()
    optimizer.step()
    optimizer.zero_grad()

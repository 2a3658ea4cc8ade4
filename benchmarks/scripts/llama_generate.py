"""A Llama of a billion parameters that completes prompts. With --new 1, every step is a prefill."""

import argparse

import torch
from transformers import LlamaConfig, LlamaForCausalLM

parser = argparse.ArgumentParser()
parser.add_argument("--new", type=int, default=128)
args = parser.parse_args()

config = LlamaConfig(
    hidden_size=2048, intermediate_size=8192, num_hidden_layers=14, num_attention_heads=32, num_key_value_heads=8
)
with torch.device("cuda"):
    model = LlamaForCausalLM(config).bfloat16().eval()
for _ in range(1000):
    prompts = torch.randint(3, 32000, (8, 1024)).cuda()
    model.generate(prompts, attention_mask=torch.ones_like(prompts), max_new_tokens=args.new, pad_token_id=0)

"""A click model: bags of embeddings, their pairwise products and an MLP, in TF32."""

import torch
from torch import nn

torch.set_float32_matmul_precision("high")
BATCH, FIELDS = 32768, 8
with torch.device("cuda"):
    bags = nn.ModuleList(nn.EmbeddingBag(200_000, 128, mode="sum") for _ in range(FIELDS))
    top = nn.Sequential(nn.Linear(FIELDS * (128 + FIELDS), 1024), nn.ReLU(), nn.Linear(1024, 512), nn.ReLU())
    top.append(nn.Linear(512, 1))
    ids, clicks = torch.randint(200_000, (FIELDS, BATCH, 10)), torch.rand(BATCH, 1).round()
optimizer = torch.optim.Adagrad([*bags.parameters(), *top.parameters()])
for _ in range(100_000):
    fields = torch.stack([bag(each) for bag, each in zip(bags, ids, strict=True)], 1)
    features = torch.cat([fields.flatten(1), (fields @ fields.mT).flatten(1)], 1)
    nn.functional.binary_cross_entropy_with_logits(top(features), clicks).backward()
    optimizer.step()
    optimizer.zero_grad()

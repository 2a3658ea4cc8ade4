"""A word-level LSTM in float32, which carries its state from batch to batch."""

import torch
from torch import nn

device = torch.device("cuda")
embed, rnn, head = nn.Embedding(32768, 1024), nn.LSTM(1024, 1024, 2, dropout=0.3), nn.Linear(1024, 32768)
model = nn.ModuleList([embed, rnn, head]).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
text, state = torch.randint(32768, (71, 64), device=device), None
for _ in range(100_000):
    hidden, state = rnn(embed(text[:-1]), state)
    state = tuple(each.detach() for each in state)
    loss = nn.functional.cross_entropy(head(hidden).flatten(0, 1), text[1:].flatten())
    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.25)
    optimizer.step()

"""A small network whose step waits on the host."""

import torch
from torch import nn

device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
policy = nn.Sequential(
    *(layer for _ in range(6) for layer in (nn.Linear(256, 256), nn.LayerNorm(256), nn.Tanh())), nn.Linear(256, 8)
).to(device)
optimizer = torch.optim.Adam(policy.parameters())
states, actions, gains = (
    torch.randn(512, 256, device=device),
    torch.randint(8, (512, 1), device=device),
    torch.randn(512, 1, device=device),
)
for step in range(100_000):
    ratio = (policy(states).log_softmax(-1).gather(1, actions) + 2).exp()
    loss = -torch.min(ratio * gains, ratio.clamp(0.8, 1.2) * gains).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

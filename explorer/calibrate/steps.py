"""Whole training steps that are so small that the GPU waits for every launch. Their time is the host's."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import nn

WIDTH = 32
Optimizer = Callable[[Iterable[nn.Parameter]], torch.optim.Optimizer]


class _Gated(nn.Module):
    """A language model's block, in plain ops and views."""

    def __init__(self) -> None:
        super().__init__()
        self.scale, self.up = nn.Parameter(torch.ones(WIDTH)), nn.Linear(WIDTH, 2 * WIDTH, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        gate, value = self.up(x * (x.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt() * self.scale).chunk(2, -1)
        turned = value.unflatten(-1, (2, -1)).transpose(1, 2)
        turned = torch.cat([-turned[..., 8:], turned[..., :8]], -1).transpose(1, 2).flatten(2)
        return x + nn.functional.silu(gate) * turned


def _convolutions(groups: int) -> nn.Module:
    convolution = nn.Conv2d(WIDTH, WIDTH, 3, padding=1, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(WIDTH), nn.SiLU())


# Each layer, with the shape of its input.
_LAYERS: tuple[tuple[Callable[[], nn.Module], tuple[int, ...]], ...] = (
    (lambda: nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH), nn.GELU()), (16, WIDTH)),
    (lambda: nn.TransformerEncoderLayer(WIDTH, 2, WIDTH, batch_first=True), (2, 16, WIDTH)),
    (_Gated, (2, 16, WIDTH)),
    (functools.partial(_convolutions, 1), (2, WIDTH, 8, 8)),
    (functools.partial(_convolutions, WIDTH), (2, WIDTH, 8, 8)),
)
# The layers in a model, its optimizer, and whether it runs under autocast. With no optimizer it is inference.
_SETTINGS: tuple[tuple[int, Optimizer | None, bool], ...] = (
    (2, functools.partial(torch.optim.Adam, lr=0.0), False),
    (24, functools.partial(torch.optim.AdamW, lr=0.0), True),
    (24, functools.partial(torch.optim.SGD, lr=0.0, momentum=0.9), False),
    (12, functools.partial(torch.optim.AdamW, lr=0.0, fused=True), True),
    (24, None, False),
)


def host_steps(device: str) -> Iterator[Callable[[], None]]:
    """Each has been called twice."""
    for (layer, shape), (depth, optimizer, has_autocast) in itertools.product(_LAYERS, _SETTINGS):
        model = nn.Sequential(*(layer() for _ in range(depth))).to(device)
        step = functools.partial(
            _step, model, torch.randn(shape, device=device), optimizer and optimizer(model.parameters()), has_autocast
        )
        step()
        step()
        yield step


def _step(model: nn.Module, x: torch.Tensor, optimizer: torch.optim.Optimizer | None, has_autocast: bool) -> None:
    with torch.set_grad_enabled(bool(optimizer)), torch.autocast(x.device.type, torch.bfloat16, enabled=has_autocast):
        loss = model(x).square().mean()
    if optimizer:
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

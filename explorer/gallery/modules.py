"""The parts of the example models that transformers does not have."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Loss(nn.Module):
    """A training step differentiates the loss, and not the logits that come with it."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, **inputs: Tensor) -> Tensor:
        return self.model(**inputs).loss  # type: ignore[no-any-return]


class Autocast(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixel_values: Tensor, labels: Tensor) -> Any:
        with torch.autocast(pixel_values.device.type, torch.bfloat16):
            return self.model(pixel_values=pixel_values, labels=labels)


class DecodeStep(nn.Module):
    """One token against a static cache, always at the same position, so that it can be repeated."""

    def __init__(self, model: nn.Module, cache: Any, position: int) -> None:
        super().__init__()
        self.model, self.cache, self.position = model, cache, position

    def forward(self, input_ids: Tensor) -> Any:
        for layer in self.cache.layers:
            layer.cumulative_length.fill_(self.position)
        return self.model(input_ids=input_ids, past_key_values=self.cache).logits


class Denoised(NamedTuple):
    loss: Tensor


class Denoiser(nn.Module):
    """One level of a diffusion U-Net."""

    def __init__(self, width: int, blocks: int) -> None:
        super().__init__()
        self.first, self.last = nn.Conv2d(4, width, 3, padding=1), _normed_convolution(width, 4)
        self.blocks = nn.ModuleList(_Block(width) for _ in range(blocks))

    def forward(self, latents: Tensor, noise: Tensor, time: Tensor) -> Denoised:
        x = self.first(latents + noise)
        for block in self.blocks:
            x = block(x, time)
        return Denoised(F.mse_loss(self.last(x).float(), noise.float()))


class _Block(nn.Module):
    """Two convolutions that are told the time, and then attention over the pixels."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.before, self.after = _normed_convolution(width, width), _normed_convolution(width, width)
        self.time, self.norm = nn.Linear(width, width), nn.GroupNorm(32, width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x: Tensor, time: Tensor) -> Tensor:
        x = x + self.after(self.before(x) + self.time(F.silu(time))[:, :, None, None])
        pixels = self.norm(x).flatten(2).transpose(1, 2)
        q, k, v = self.qkv(pixels).unflatten(-1, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        attended = self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        return x + attended.transpose(1, 2).reshape(x.shape)


def _normed_convolution(before: int, after: int) -> nn.Module:
    return nn.Sequential(nn.GroupNorm(32, before), nn.SiLU(), nn.Conv2d(before, after, 3, padding=1))

"""The small programs that are timed, at sizes drawn at random. None is from the gallery, which tests the fit."""

from __future__ import annotations

import functools
import math
import random
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Program = tuple[Callable[..., Any], tuple[Tensor, ...]]
WIDTHS = (32, 64, 96, 128, 256, 384, 512, 768, 1000, 1024, 1536, 2048, 3072, 4096, 8192, 14336, 30522, 65536)


class Draw(random.Random):
    """Sizes, dtypes and tensors for one program. `limit` bounds the elements of a tensor."""

    def __init__(self, seed: int, device: str, limit: int) -> None:
        super().__init__(seed)
        self.device, self.limit = device, limit
        has_bfloat16 = device == "cpu" or torch.cuda.is_bf16_supported(including_emulation=False)
        self.half = torch.bfloat16 if has_bfloat16 else torch.float16
        self.dtype = self.choice((self.half, self.half, torch.float32))

    def size(self, low: float, high: float, multiple: int = 1) -> int:
        """Even on a logarithmic scale."""
        return max(1, round(math.exp(self.uniform(math.log(min(low, high)), math.log(high))) / multiple)) * multiple

    def elements(self) -> int:
        return self.size(*self.choice([(2**10, self.limit / 32), *[(self.limit / 32, self.limit)] * 2]))

    def tensor(self, *shape: int, channels_last: bool = False) -> Tensor:
        tensor = torch.randn(shape, device=self.device, dtype=self.dtype)
        return (tensor.contiguous(memory_format=torch.channels_last) if channels_last else tensor).requires_grad_()

    def rows(self) -> tuple[Tensor, ...]:
        """x, y, a row, a column, a mask, an index for each row, and rows to look up."""
        elements = self.elements()
        width = self.choice([each for each in WIDTHS if each * 16 <= elements] or [32])
        count = max(elements // width // 16, 1) * 16
        x, y, w, c = (self.tensor(*shape) for shape in ((count, width), (count, width), (width,), (count, 1)))
        return x, y, w, c, y.detach() > 0, *(torch.randint(n, (count,), device=self.device) for n in (width, count))

    def images(self) -> tuple[Tensor, ...]:
        """Two batches, and two values for each channel."""
        channels, side = self.choice((32, 64, 128, 256, 512, 1024)), self.choice((8, 14, 32, 56, 112))
        side = side if 2 * channels * side**2 <= self.limit else 8
        shape = min(max(self.elements() // (channels * side**2), 2), 256), channels, side, side
        last = self.random() < 0.5
        return *(self.tensor(*shape, channels_last=last) for _ in "xy"), *(self.tensor(channels) for _ in "wb")


def _other(x: Tensor) -> torch.dtype:
    return torch.float16 if x.dtype == torch.float32 else torch.float32


def _halves(x: Tensor) -> tuple[Tensor, ...]:
    return x.chunk(2, -1)


def _heads(x: Tensor) -> Tensor:
    return x.view(-1, 16, 2, x.shape[1] // 2).transpose(1, 2)


def _complex(x: Tensor) -> Tensor:
    return torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))


ON_ROWS: list[Any] = [
    lambda x, y, *_: (x + y) * y,
    lambda x, y, *_: (x * 2).relu() / y,
    lambda x, *_: F.gelu(x).tanh(),
    lambda x, *_: F.silu(x).sigmoid().exp(),
    lambda x, *_: F.gelu(x, approximate="tanh").pow(3).rsqrt(),
    lambda x, *_: x.sin().log().clamp(min=0),
    lambda x, y, w, *_: x * w + w,
    lambda x, y, w, c, *_: (x - c) / c,
    lambda x, y, *_: x.to(_other(x)) * y,
    lambda x, y, w, c, mask, *_: torch.where(mask, x, y).masked_fill(x > 1, 0),
    lambda x, *_: _halves(x)[0].neg() * _halves(x)[1],
    lambda x, y, *_: x[:, 1:-1] + y[:, 2:],
    lambda x, *_: x[:, ::2].contiguous(),
    lambda x, y, *_: x.t().contiguous() + y.t(),
    lambda x, *_: _heads(x).contiguous().clone(),
    lambda x, y, *_: torch.cat([x, y]),
    lambda x, y, *_: torch.cat([_halves(x)[1], y], -1),
    lambda x, y, *_: torch.stack([x, y], -1),
    lambda x, *_: x.repeat_interleave(2, 0),
    lambda x, *_: F.pad(x, (1, 3)).roll(1, 1).flip(0),
    lambda x, *_: (torch.zeros_like(x), torch.rand_like(x), x.tril()),
    lambda x, *_: F.dropout(x, 0.1),
    lambda x, *_: (x.sum(-1), x.mean(0), x.sum()),
    lambda x, *_: (x.amax(-1), x.var(-1), x.norm(dim=-1)),
    lambda x, *_: (x.argmax(-1), x.max(-1).values, x.norm(), _heads(x).sum(2)),
    lambda x, *_: x.softmax(-1),
    lambda x, *_: x.log_softmax(-1),
    lambda x, *_: x.view(-1, 16, x.shape[1]).softmax(1),
    lambda x, y, w, *_: F.layer_norm(x, w.shape, w, w),
    lambda x, y, w, *_: F.rms_norm(x, w.shape, w),
    lambda x, y, w, *_: F.batch_norm(x, None, None, w, w, training=True),
    lambda x, y, w, c, mask, columns, rows: F.nll_loss(x, columns),
    lambda x, y, w, c, mask, columns, rows: F.embedding(rows, x),
    lambda x, y, w, c, mask, columns, rows: (x[rows], x.index_select(0, rows)),
    lambda x, y, w, c, mask, columns, rows: x.gather(1, (columns[:, None] + mask).clamp(max=x.shape[1] - 1)),
    lambda x, y, *_: (F.mse_loss(x, y), F.binary_cross_entropy_with_logits(x, y.detach())),
    lambda x, *_: x.cumsum(-1),
    lambda x, *_: x.topk(4).values,
    lambda x, *_: x[: len(x) // 8].sort().values,
    lambda x, y, w, *_: torch.view_as_real(_complex(x) * _complex(w.detach())),
]
ON_IMAGES: list[Any] = [
    lambda x, y, w, b: F.batch_norm(x, None, None, w, b, training=True),
    lambda x, y, w, b: F.batch_norm(x, None, None, w.float(), b.float(), training=True),
    lambda x, y, w, b: F.batch_norm(x, b.detach(), w.detach().abs(), w, b),
    lambda x, y, w, b: F.group_norm(x, 16, w, b),
    lambda x, y, w, b: x * w[:, None, None] + y.mean((2, 3), keepdim=True),
    lambda x, *_: x.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2).contiguous(),
    lambda x, *_: F.max_pool2d(x, 3, 2, 1),
    lambda x, *_: F.avg_pool2d(x, 2),
    lambda x, *_: F.interpolate(x[: len(x) // 2], scale_factor=2.0),
    lambda x, *_: F.interpolate(x[: len(x) // 2], scale_factor=2.0, mode="bilinear"),
    lambda x, y, *_: torch.cat([x, y], 1),
]
FUSED_ON_ROWS: list[Any] = [
    lambda x, y, *_: (x * y + 1).relu() - y,
    lambda x, y, w, *_: F.dropout(x + w, 0.1) + y,
    lambda x, y, *_: F.mish(x) * F.gelu(y),
    lambda x, y, w, *_: F.layer_norm(x * 2, w.shape, w, w).sigmoid(),
    lambda x, y, w, c, mask, *_: x.masked_fill(mask, -9).softmax(-1),
    lambda x, y, *_: (x - y).square().sum(-1).sqrt(),
    lambda x, y, *_: (_heads(x) * 3).contiguous().to(_other(x)),
    lambda x, y, *_: torch.cat([x.exp(), y + 1], -1) * 2,
    lambda x, y, w, *_: F.normalize(x + y, dim=-1) * w,
]
FUSED_ON_IMAGES: list[Any] = [
    lambda x, y, w, b: F.hardswish(F.batch_norm(x, None, None, w, b, training=True) + y),
    lambda x, y, w, b: (x + b[:, None, None]).relu() * y.mean((2, 3), keepdim=True),
]


def memory_bound(draw: Draw, number: int, fused: bool = False) -> Program:
    on_rows, on_images = (FUSED_ON_ROWS, FUSED_ON_IMAGES) if fused else (ON_ROWS, ON_IMAGES)
    fn = [*on_rows, *on_images][number % (len(on_rows) + len(on_images))]
    return fn, draw.rows() if fn in on_rows else draw.images()


def optimizer(draw: Draw, number: int) -> Program:
    tensors = [draw.tensor(draw.size(64, draw.limit / 8, 64)) for _ in range(draw.size(4, 48))]
    for tensor in tensors:
        tensor.grad = torch.randn_like(tensor)
    adam = torch.optim.AdamW(tensors, fused=number % 2 == 1, foreach=number % 2 == 0)
    return lambda: (torch.nn.utils.clip_grad_norm_(tensors, 1.0).detach(), adam.step())[0], ()


def matmul(draw: Draw, number: int, dtype: torch.dtype | None = None) -> Program:
    draw.dtype = dtype or draw.half
    limit = draw.limit / 4 if dtype else draw.limit
    scale, least = math.sqrt(limit), 512 if draw.random() < 0.6 else 64
    if number % 4 == 0:
        m, k, n = (draw.size(16, scale / 4, draw.choice((1, 16, 64, 64))) for _ in "mkn")
        batch = draw.size(2, min(max(limit / max(m * k, k * n, m * n), 2), 4096))
        return torch.bmm, (draw.tensor(batch, m, k), draw.tensor(batch, k, n))
    m = draw.size(1, 128) if number % 8 == 1 else draw.size(2 * least, 8 * scale, 128)
    most = min(2 * limit / m, 8 * scale)
    k = draw.size(least, min(most, scale), 64)
    n = draw.size(least, min(most, limit / k), 64) + (draw.choice((1, 1, 2, 4, 8)) if number % 4 == 3 else 0)
    return F.linear, (draw.tensor(m, k), draw.tensor(n, k), *[draw.tensor(n)] * (draw.random() < 0.5))


def convolution(draw: Draw, number: int) -> Program:
    """Each shape comes in both layouts."""
    draw.seed(number // 2)
    draw.dtype, last = draw.choice((draw.half, draw.half, torch.float32)), number % 2 == 1
    side = draw.choice((7, 14, 16, 28, 32, 56, 64, 112))
    inner, outer = (draw.size(max(512 / side, 16), min(24000 / side, 2048), 16) for _ in "io")
    window, stride, groups = draw.choice((1, 1, 3, 3)), draw.choice((1, 1, 1, 2)), 1
    form = draw.choice(("dense",) * 6 + ("depthwise", "depthwise", "grouped", "stem", "transposed", "1d"))
    if form == "depthwise":
        outer, groups, window = inner, inner, draw.choice((3, 3, 5, 7))
    elif form == "grouped":
        groups, window = 4, 3
    elif form == "stem":
        inner, side, (window, stride, outer) = 3, 224, draw.choice(((7, 2, 64), (3, 2, 32), (4, 4, 128), (14, 14, 512)))
    fits = draw.limit / max(inner * side**2, outer * (side / stride) ** 2)
    batch = draw.size(max(fits / 64, 1), min(max(fits, 1), 256))
    if form == "1d":
        operands = draw.tensor(batch, inner, side**2), draw.tensor(outer, inner, window)
        return functools.partial(F.conv1d, stride=stride, padding=window // 2), operands
    x = draw.tensor(batch, inner, side, side, channels_last=last).requires_grad_(form != "stem")
    if form == "transposed":
        return functools.partial(F.conv_transpose2d, stride=2), (x, draw.tensor(inner, 32, 2, 2, channels_last=last))
    weight = draw.tensor(outer, inner // groups, window, window, channels_last=last)
    padding = window // 2 if window % 2 else 0
    conv = functools.partial(F.conv2d, stride=stride, padding=padding, groups=groups)
    return conv, (x, weight, *[draw.tensor(outer)] * (draw.random() < 0.3))


def attention(draw: Draw, _number: int, dtype: torch.dtype | None = None, masks: bool = True) -> Program:
    draw.dtype = dtype or draw.half
    width, heads = draw.choice((32, 64, 64, 64, 80, 128, 128)), draw.choice((4, 8, 16))
    keys = draw.size(48, math.sqrt(draw.limit) / 2, draw.choice((8, 64)))
    queries = draw.choice((keys,) * 6 + (1, 128))
    batch = draw.size(1, max(min(draw.limit / 2 / (heads * keys * width), 16 * draw.limit / (heads * keys**2)), 1))
    q, k, v = (draw.tensor(batch, length, heads, width).transpose(1, 2) for length in (queries, keys, keys))
    settings: dict[str, Any] = {"dropout_p": draw.choice((0.0, 0.0, 0.1))}
    if masks and draw.random() < 0.25:
        settings["attn_mask"] = draw.tensor(batch, 1, queries, keys).detach()
    else:
        settings["is_causal"] = queries == keys and draw.random() < 0.5
    return functools.partial(F.scaled_dot_product_attention, **settings), (q, k, v)

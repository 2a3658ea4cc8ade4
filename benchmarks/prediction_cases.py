"""Programs that the calibration does not contain: whole models, and each fault that gets advice with its cure."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

HALF = torch.bfloat16


@dataclass
class Case:
    """A builder runs with the device as torch's default. It takes a function that may shrink a batch size."""

    fn: Callable[..., Tensor]
    inputs: tuple[Tensor, ...]
    backward: bool = True
    is_recorded: bool = False
    rules: dict[str, Any] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)
    precision: str = "highest"


Batch = Callable[[int], int]


class Apply(nn.Module):
    def __init__(self, fn: Callable[..., Tensor], *modules: nn.Module, autocast: bool = False) -> None:
        super().__init__()
        self.fn, self.parts, self.autocast = fn, nn.ModuleList(modules), autocast

    def forward(self, *inputs: Tensor) -> Tensor:
        with torch.autocast("cuda" if inputs[0].is_cuda else "cpu", HALF, enabled=self.autocast):
            return self.fn(*self.parts, *inputs)


def _random(*shape: int, dtype: torch.dtype = HALF) -> Tensor:
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def _model(head: str, config: str, **settings: Any) -> Any:
    import transformers

    return getattr(transformers, head)(getattr(transformers, config)(**settings)).train()


def _text(model: nn.Module, batch: int, length: int, autocast: bool = False) -> Case:
    step = Apply(lambda model, ids: model(input_ids=ids, labels=ids).loss, model, autocast=autocast)
    return Case(step if autocast else step.to(HALF), (torch.randint(30000, (batch, length)),))


def _images(model: nn.Module, batch: int, last: bool = False, dtype: torch.dtype = HALF, side: int = 224) -> Case:
    layout = torch.channels_last if last else torch.contiguous_format
    step: Any = Apply(lambda model, x, labels: model(pixel_values=x, labels=labels).loss, model)
    x = torch.randn(batch, 3, side, side, dtype=dtype).contiguous(memory_format=layout)
    return Case(step.to(dtype=dtype, memory_format=layout), (x, torch.randint(2, (batch,))))


def gpt2(batch: Batch, vocabulary: int = 50257) -> Case:
    return _text(
        _model("GPT2LMHeadModel", "GPT2Config", n_layer=3, vocab_size=vocabulary, use_cache=False), batch(8), 512
    )


def qwen(batch: Batch) -> Case:
    sizes = {"hidden_size": 1536, "intermediate_size": 8960, "num_attention_heads": 12, "num_key_value_heads": 2}
    model = _model("Qwen2ForCausalLM", "Qwen2Config", num_hidden_layers=2, vocab_size=32000, use_cache=False, **sizes)
    return _text(model, batch(4), 1024)


def roberta_autocast(batch: Batch) -> Case:
    model = _model("RobertaForMaskedLM", "RobertaConfig", num_hidden_layers=3, vocab_size=32000)
    return _text(model, batch(24), 256, autocast=True)


def t5(batch: Batch) -> Case:
    return _text(
        _model("T5ForConditionalGeneration", "T5Config", num_layers=2, use_cache=False, decoder_start_token_id=0),
        batch(16),
        384,
    )


def convnext(batch: Batch) -> Case:
    model = _model("ConvNextForImageClassification", "ConvNextConfig", depths=[1, 1, 2, 1])
    return _images(model, batch(64))


def vit_float32(batch: Batch) -> Case:
    return _images(
        _model("ViTForImageClassification", "ViTConfig", num_hidden_layers=2), batch(32), dtype=torch.float32
    )


def _convolution(inner: int, outer: int, window: int, stride: int = 1, groups: int = 1) -> list[nn.Module]:
    layer = nn.Conv2d(inner, outer, window, stride, window // 2, groups=groups, bias=False)
    return [layer, nn.BatchNorm2d(outer), nn.ReLU()]


def convnet(batch: Batch, last: bool = False, separable: bool = False, dtype: torch.dtype = HALF) -> Case:
    layers = _convolution(3, 64, 7, 2)
    for width in (64, 128):
        for outer, stride in ((width, 1), (2 * width, 2)):
            layers += _convolution(width, width, 3, stride, width if separable else 1) + _convolution(width, outer, 1)
    layout = torch.channels_last if last else torch.contiguous_format
    model: Any = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(256, 1000))
    x = torch.randn(batch(96), 3, 160, 160, dtype=dtype).contiguous(memory_format=layout)
    return Case(model.to(dtype=dtype, memory_format=layout), (x,))


def unet(batch: Batch) -> Case:
    def block(inner: int, outer: int) -> nn.Module:
        return nn.Sequential(nn.Conv2d(inner, outer, 3, padding=1), nn.GroupNorm(32, outer), nn.SiLU())

    def forward(down: nn.Module, middle: nn.Module, up: nn.Module, x: Tensor) -> Tensor:
        skip = down(x)
        coarse = F.interpolate(middle(F.avg_pool2d(skip, 2)), scale_factor=2.0)
        return F.mse_loss(up(torch.cat([skip, coarse], 1))[:, :4], x)

    model = Apply(forward, block(4, 192), block(192, 384), block(576, 192))
    return Case(model.to(HALF), (torch.randn(batch(24), 4, 64, 64, dtype=HALF),))


def _encoder(width: int, layers: int) -> nn.Module:
    made = (nn.TransformerEncoderLayer(width, width // 64, 4 * width, 0.0, batch_first=True) for _ in range(layers))
    return nn.Sequential(*made).to(HALF)


def encoder_inference(batch: Batch) -> Case:
    return Case(_encoder(1024, 3), (torch.randn(batch(24), 640, 1024, dtype=HALF),), backward=False)


def adamw_step(batch: Batch) -> Case:
    model = nn.Sequential(nn.Linear(2048, 8192), nn.GELU(), nn.Linear(8192, 2048), nn.LayerNorm(2048))
    adamw = torch.optim.AdamW(model.parameters())

    def step(x: Tensor) -> Tensor:
        with torch.autocast("cuda" if x.is_cuda else "cpu", HALF):
            loss = F.mse_loss(model(x), x)
        loss.backward()
        adamw.step()
        adamw.zero_grad()
        return loss.detach()

    return Case(step, (torch.randn(batch(8192), 2048),), backward=False, is_recorded=True)


def attention(batch: Batch, way: str) -> Case:
    def forward(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if way == "by hand":
            return torch.softmax(q @ k.transpose(-1, -2) / 8, -1) @ v
        if way == "float32":
            return F.scaled_dot_product_attention(q.float(), k.float(), v.float()).to(q.dtype)
        return F.scaled_dot_product_attention(q, k, v)

    return Case(forward, tuple(_random(batch(12), 12, 1024, 64) for _ in "qkv"))


def mlp(batch: Batch, precision: str = "highest", autocast: bool = False) -> Case:
    layers = nn.Sequential(nn.Linear(1280, 5120), nn.GELU(), nn.Linear(5120, 1280))
    model = Apply(lambda layers, x: layers(x) + x, layers, autocast=autocast)
    return Case(model, (_random(batch(6144), 1280, dtype=torch.float32),), precision=precision)


def upcast(batch: Batch, dtype: torch.dtype) -> Case:
    def forward(x: Tensor, table: Tensor) -> Tensor:
        return (x + table).relu().cumsum(-1).to(x.dtype)

    return Case(forward, (_random(batch(48), 1024, 1024), torch.randn(1024, 1024, dtype=dtype)))


def rotary(batch: Batch, is_complex: bool) -> Case:
    def by_complex(x: Tensor, turns: Tensor) -> Tensor:
        pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
        return torch.view_as_real(pairs * torch.view_as_complex(turns)).flatten(-2).to(x.dtype)

    def by_parts(x: Tensor, turns: Tensor) -> Tensor:
        (a, b), (cos, sin) = x.float().unflatten(-1, (-1, 2)).unbind(-1), turns.unbind(-1)
        return torch.stack((a * cos - b * sin, a * sin + b * cos), -1).flatten(-2).to(x.dtype)

    return Case(by_complex if is_complex else by_parts, (_random(batch(6), 2048, 32, 128), torch.randn(2048, 1, 64, 2)))


def rule(batch: Batch, **rules: Any) -> Case:
    def forward(x: Tensor, bias: Tensor) -> Tensor:
        return F.softplus((x + bias).tanh().view(len(x), 64, -1) * 2) + 1

    return Case(forward, (_random(batch(12288), 4096), _random(4096)), rules=rules)


def graph_break(batch: Batch, breaks: bool) -> Case:
    def forward(x: Tensor, y: Tensor) -> Tensor:
        hidden = F.silu(x) * y
        if breaks:
            print(end="")
        return (hidden * 2).tanh() + y

    return Case(forward, tuple(_random(batch(12288), 4096).detach() for _ in "xy"), backward=False, is_recorded=True)


def host_read(batch: Batch, reads: bool) -> Case:
    def forward(x: Tensor, weight: Tensor, small: Tensor) -> Tensor:
        y = (x @ weight) @ weight
        largest = y[0].amax()
        small = small * (largest.item() if reads else largest)
        for _ in range(24):
            small = small @ small
        return small

    inputs = _random(batch(8192), 4096), _random(4096, 4096), _random(64, 64)
    return Case(forward, tuple(each.detach() for each in inputs), backward=False, is_recorded=True)


def launches(batch: Batch, **options: Any) -> Case:
    return Case(_encoder(128, 6), (_random(batch(4), 64, 128),), options=options)


def _with(builder: Callable[..., Case], **settings: Any) -> Callable[[Batch], Case]:
    return functools.partial(builder, **settings)


# One process to a line. The last is timed by the clock, so it waits until the others have compiled.
SHARES: list[dict[str, Callable[[Batch], Case]]] = [
    {"gpt2": gpt2, "gpt2 padded": _with(gpt2, vocabulary=50304)},
    {"qwen": qwen},
    {"roberta_autocast": roberta_autocast},
    {"t5": t5},
    {"convnext": convnext},
    {"vit_float32": vit_float32},
    {"convnet": convnet, "separable": _with(convnet, separable=True)},
    {"convnet last": _with(convnet, last=True), "separable last": _with(convnet, last=True, separable=True)},
    {"unet": unet, "encoder_inference": encoder_inference},
    {"adamw_step": adamw_step, "break": _with(graph_break, breaks=True), "no break": _with(graph_break, breaks=False)},
    {
        **{f"attention {way}": _with(attention, way=way) for way in ("by hand", "float32", "fused")},
        "mlp": mlp,
        "mlp tf32": _with(mlp, precision="high"),
        "mlp autocast": _with(mlp, autocast=True),
    },
    {
        "rotary complex": _with(rotary, is_complex=True),
        "rotary real": _with(rotary, is_complex=False),
        "upcast": _with(upcast, dtype=torch.float32),
        "no upcast": _with(upcast, dtype=HALF),
        "views eager": _with(rule, views="eager"),
        "views free": rule,
    },
    {
        "launches": launches,
        "cuda_graph": _with(launches, cuda_graph=True),
        "host read": _with(host_read, reads=True),
        "no host read": _with(host_read, reads=False),
    },
]

"""For each piece of advice, a step that has the fault. `case(cured=True)` gives the same step after the advice."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

Step = Callable[[], object]
HALF = torch.bfloat16


class Case(NamedTuple):
    pattern: str
    build: Callable[[bool], Step]
    compiles: bool


CASES: dict[str, Case] = {}


def case(pattern: str, compiles: bool = False) -> Callable[[Callable[[bool], Step]], None]:
    return lambda build: CASES.__setitem__(build.__name__, Case(pattern, build, compiles))


def noise(*shape: int, dtype: torch.dtype = HALF, grad: bool = False) -> torch.Tensor:
    return torch.randn(shape, dtype=dtype, device="cuda", requires_grad=grad)


def training(model: nn.Module, loss: Callable[[], torch.Tensor], fused: bool | None = True) -> Step:
    optimizer = torch.optim.AdamW(model.parameters(), fused=fused)

    def step() -> None:
        loss().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def mlp(width: int, depth: int) -> nn.Sequential:
    with torch.device("cuda"):
        blocks = [
            nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
            for _ in range(depth)
        ]
    return nn.Sequential(*blocks).to(HALF)


def llama(layers: int = 4, width: int = 2048, **settings: Any) -> Any:
    from transformers import LlamaConfig, LlamaForCausalLM

    settings |= {"hidden_size": width, "intermediate_size": 4 * width, "num_attention_heads": width // 128}
    with torch.device("cuda"):
        return LlamaForCausalLM(LlamaConfig(num_hidden_layers=layers, **settings)).to(HALF)


def tokens(*shape: int) -> torch.Tensor:
    return torch.randint(1000, shape, device="cuda")


@case("compile", compiles=True)
def compiled(cured: bool) -> Step:
    model, ids = llama(2, use_cache=False), tokens(32, 512)
    run = torch.compile(model) if cured else model
    return training(model, lambda: run(ids, labels=ids).loss)


@case("launches", compiles=True)
def graphed(cured: bool) -> Step:
    model, x = mlp(256, 12), noise(256, 256)
    run = torch.compile(model, mode="reduce-overhead") if cured else model
    return training(model, lambda: run(x).square().mean())


@case("launches")
def whole_step_graphed(cured: bool) -> Step:
    model, x = nn.LSTMCell(256, 256, device="cuda"), noise(64, 256, dtype=torch.float32)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True, capturable=True)

    @torch.compiler.disable
    def step() -> None:
        state = x, x
        for _ in range(32):
            state = model(x, state)
        state[0].square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    if not cured:
        return lambda: step()
    with torch.cuda.stream(torch.cuda.Stream()):
        step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    vars(graph)["step"] = step  # it needs the step's tensors kept
    return graph.replay


@case("peak", compiles=True)
def chunks_fused_together(cured: bool) -> Step:
    hidden, head = noise(65536, 64), noise(64, 32768)

    def body(part: torch.Tensor) -> torch.Tensor:
        return (part @ head).float().logsumexp(-1)

    each = torch.compile(body) if cured else body

    def loop() -> Any:
        return sum(map(each, hidden.chunk(4)))

    return loop if cured else torch.compile(loop)


@case("optimizer")
def fused_adamw(cured: bool) -> Step:
    model, x = mlp(2048, 8).float(), noise(16, 2048, dtype=torch.float32)
    return training(model, lambda: model(x).square().mean(), fused=cured or None)


@case("optimizer")
def fused_sgd(cured: bool) -> Step:
    model, x = mlp(2048, 8).float(), noise(16, 2048, dtype=torch.float32)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9, weight_decay=1e-4, fused=cured or None)

    def step() -> None:
        model(x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


@case("checkpoint")
def checkpointed(cured: bool) -> Step:
    model, ids = llama(12, 1024, vocab_size=1024, use_cache=False), tokens(64, 1024)
    if cured:
        model.gradient_checkpointing_enable()
    return training(model, lambda: model(ids, labels=ids).loss)


@case("chunked loss")
def chunked_loss(cured: bool) -> Step:
    head = nn.Linear(1024, 128256, bias=False, dtype=HALF, device="cuda")
    hidden, labels = noise(8192, 1024, grad=True), tokens(8192)

    def summed(hidden: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return F.cross_entropy(head(hidden).float(), labels, reduction="sum")

    def loss() -> Any:
        if not cured:
            return summed(hidden, labels)
        parts = zip(hidden.chunk(8), labels.chunk(8), strict=True)
        return sum(checkpoint(summed, *part, use_reentrant=False) for part in parts)

    return training(head, loss)


@case("unused")
def last_logits(cured: bool) -> Step:
    model, ids = llama(2, vocab_size=128256, use_cache=False).requires_grad_(False), tokens(4, 2048)
    return lambda: model(ids, logits_to_keep=int(cured)).logits[:, -1].argmax(-1)


@case("unused")
def diagonal(cured: bool) -> Step:
    a, b = noise(8192, 1024), noise(8192, 1024)
    return lambda: (a * b).sum(-1) if cured else (a @ b.T).diagonal().clone()


@case("dtype")
def float64(cured: bool) -> Step:
    x, w = (noise(size, 1024, dtype=torch.float32 if cured else torch.float64) for size in (65536, 1024))
    return lambda: F.layer_norm(F.gelu(x @ w), (1024,)).softmax(-1)


@case("attention")
def wide_grouped_heads(cured: bool) -> Step:
    q, k, v = (noise(1, heads, 8192, 512) for heads in (8, 2, 2))
    if cured:
        return lambda: F.scaled_dot_product_attention(
            q, k.repeat_interleave(4, 1), v.repeat_interleave(4, 1), is_causal=True
        )
    return lambda: F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


@case("attention")
def five_dimensions(cured: bool) -> Step:
    q, k, v = (noise(2, 4, 8, 2048, 64).flatten(0, int(cured)) for _ in "qkv")
    return lambda: F.scaled_dot_product_attention(q, k, v)


@case("mask")
def causal_mask(cured: bool) -> Step:
    q, k, v = (noise(4, 16, 4096, 128, grad=True) for _ in "qkv")
    mask = None if cured else torch.ones(4096, 4096, dtype=torch.bool, device="cuda").tril()
    return lambda: F.scaled_dot_product_attention(q, k, v, mask, is_causal=cured).sum().backward()


@case("mask", compiles=True)
def compiled_mask(cured: bool) -> Step:
    model, ids = llama(2, num_key_value_heads=4, use_cache=False).model, tokens(2, 8192)
    for module in model.layers if cured else [model]:
        module.compile()
    return training(model, lambda: model(ids).last_hidden_state.square().mean())


@case("upload")
def upload_in_a_layer(cured: bool) -> Step:
    start, weight = noise(4096, 2048), noise(2048, 2048) / 45

    def step() -> torch.Tensor:
        x = start
        for _ in range(32):
            x = x @ weight
            x = torch.where(x > 0, x, -1.0 if cured else torch.tensor(-1.0, device=x.device, dtype=x.dtype))
        return x

    return step


@case("upload")
def upload_of_a_batch(cured: bool) -> Step:
    model, batch = mlp(1024, 8), torch.randn(8192, 1024)
    batch = batch.pin_memory() if cured else batch
    return training(model, lambda: model(batch.to("cuda", non_blocking=cured).to(HALF)).square().mean())


class SlowRows(torch.utils.data.Dataset[torch.Tensor]):
    def __len__(self) -> int:
        return 10**6

    def __getitem__(self, index: int) -> torch.Tensor:
        time.sleep(1e-3)
        return torch.ones(1024, dtype=HALF)


@case("loader")
def slow_loader(cured: bool) -> Step:
    model, batches = mlp(1024, 4), iter(torch.utils.data.DataLoader(SlowRows(), 32, num_workers=8 * cured))
    return training(model, lambda: model(next(batches).cuda()).square().mean())


@case("recompiles", compiles=True)
def guard_on_a_number(cured: bool) -> Step:
    x, rates = noise(8192, 8192), itertools.count(1)

    @torch.compile(dynamic=False)
    def damped(x: torch.Tensor, rate: Any) -> torch.Tensor:
        return (x * rate).tanh().square() * x + 1

    def step() -> torch.Tensor:
        return damped(x, torch.tensor(next(rates)) if cured else next(rates))

    for _ in range(10):  # past Dynamo's limit
        step()
    return step


@case("shapes")
def growing_cache(cured: bool) -> Step:
    q, cache, lengths = noise(8, 16, 1, 128), noise(8, 16, 4096, 128), itertools.count(1024)
    backends = [nn.attention.SDPBackend.FLASH_ATTENTION]

    def step() -> torch.Tensor:
        keys = torch.cat([cache[:, :, : next(lengths)], q], 2)
        if not cured:
            return F.scaled_dot_product_attention(q, keys, keys)
        with nn.attention.sdpa_kernel(backends):
            return F.scaled_dot_product_attention(q, keys, keys)

    return step


@case("shapes")
def varying_lengths(cured: bool) -> Step:
    qkv, lengths = noise(8, 16, 1024, 64), itertools.count(897)

    def step() -> None:
        length = -(-next(lengths) // 128) * 128 if cured else next(lengths)
        x = qkv[:, :, :length].contiguous().requires_grad_()
        F.scaled_dot_product_attention(x, x, x, is_causal=True).sum().backward()

    return step


@case("equivalent")
def sorted_for_a_few(cured: bool) -> Step:
    x = noise(512, 128256, dtype=torch.float32)
    return lambda: (x.topk(50)[0] if cured else x.sort(descending=True)[0][:, :50]) * 2


@case("equivalent")
def one_hot_product(cured: bool) -> Step:
    ids, table = tokens(8192), noise(32000, 1024)
    return lambda: F.embedding(ids, table) if cured else F.one_hot(ids, 32000).to(HALF) @ table


@case("equivalent")
def diagonal_product(cured: bool) -> Step:
    x, scales = noise(16384, 4096), noise(4096)
    return lambda: x * scales if cured else x @ torch.diag(scales)


@case("equivalent")
def product_order(cured: bool) -> Step:
    q, k, v = (noise(64, 4096, 64) for _ in "qkv")
    return lambda: q @ (k.mT @ v) if cured else (q @ k.mT) @ v


@case("equivalent")
def patches(cured: bool) -> Step:
    x, weight = noise(16384, 3, 2, 14, 14), noise(1280, 3, 2, 14, 14)
    return lambda: F.linear(x.flatten(1), weight.flatten(1)) if cured else F.conv3d(x, weight, stride=(2, 14, 14))


@case("equivalent")
def rms_norm_by_hand(cured: bool) -> Step:
    x, weight = noise(16384, 4096, grad=True), noise(4096, grad=True)

    def by_hand() -> torch.Tensor:
        wide = x.float()
        return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)

    return lambda: (F.rms_norm(x, (4096,), weight, 1e-6) if cured else by_hand()).sum().backward()


@case("equivalent")
def gelu_by_hand(cured: bool) -> Step:
    x = noise(16384, 4096, grad=True)

    def by_hand() -> torch.Tensor:
        return 0.5 * x * (1 + torch.tanh(0.7978845608 * (x + 0.044715 * x.pow(3))))

    return lambda: (F.gelu(x, approximate="tanh") if cured else by_hand()).sum().backward()


@case("channels_last")
def resnet50(cured: bool) -> Step:
    from transformers import ResNetConfig, ResNetModel

    layout = torch.channels_last if cured else torch.contiguous_format
    with torch.device("cuda"):
        model = ResNetModel(ResNetConfig()).to(memory_format=layout)  # type: ignore[call-arg]
    images = noise(128, 3, 224, 224, dtype=torch.float32).contiguous(memory_format=layout)

    def loss() -> Any:
        with torch.autocast("cuda", HALF):
            return model(images).pooler_output.square().mean()

    return training(model, loss)

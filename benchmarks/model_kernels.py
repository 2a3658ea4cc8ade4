"""Times each kernel of whole models' steps where it runs, as more samples for `python -m explorer.calibrate`.

    python benchmarks/model_kernels.py SAMPLES.jsonl.gz

It appends to the file, and needs torchvision and transformers. None of these models is one of scripts/.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import itertools
import multiprocessing
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import torchvision
import transformers
from torch import Tensor, nn

from explorer.calibrate import samples
from explorer.measure import kernels
from explorer.measure.op_timer import OpTimer

WORKERS = 8  # they warm up together, and are timed one at a time
HALF, BFLOAT, FLOAT = torch.float16, torch.bfloat16, torch.float32
Built = tuple[nn.Module, Callable[[], Tensor]]  # a model, and what gives its loss
Case = tuple[Callable[[], Built], torch.dtype]  # with the type of its autocast
OPTIMIZERS: list[Callable[..., torch.optim.Optimizer]] = [
    torch.optim.AdamW,
    functools.partial(torch.optim.AdamW, fused=True),
    functools.partial(torch.optim.SGD, momentum=0.9, weight_decay=1e-4),
    torch.optim.RMSprop,
    functools.partial(torch.optim.Adam, fused=True),
    torch.optim.Adagrad,
    functools.partial(torch.optim.SGD, momentum=0.9, fused=True),
]
# Each with its batch and the side of its images.
CLASSIFIERS = {
    "resnet34": (192, 224),
    "wide_resnet50_2": (48, 224),
    "resnext50_32x4d": (48, 224),
    "resnet101": (40, 256),
    "regnet_y_1_6gf": (64, 224),
    "mnasnet1_0": (96, 224),
    "mobilenet_v3_large": (128, 224),
    "alexnet": (256, 224),
    "efficientnet_b2": (32, 260),
    "efficientnet_v2_s": (24, 288),
    "shufflenet_v2_x1_0": (128, 224),
    "squeezenet1_1": (96, 224),
    "vgg11_bn": (64, 224),
    "vgg13": (512, 32),
    "resnet18": (1024, 32),
}
# Each with its configuration, its batch and its length.
LANGUAGE_MODELS: list[tuple[str, dict[str, Any], int, int]] = [
    ("gpt2", {"n_layer": 2, "n_embd": 1024, "n_head": 16}, 4, 1024),
    ("opt", {"num_hidden_layers": 2}, 8, 512),
    ("mistral", {"num_hidden_layers": 1, "hidden_size": 4096, "intermediate_size": 14336}, 1, 4096),
    (
        "llama",
        {"num_hidden_layers": 2, "hidden_size": 1536, "intermediate_size": 4096, "num_attention_heads": 12},
        6,
        1024,
    ),
    ("gemma", {"num_hidden_layers": 1, "hidden_size": 1024, "intermediate_size": 8192, "vocab_size": 128000}, 2, 1024),
    (
        "gpt_neox",
        {"num_hidden_layers": 2, "hidden_size": 512, "intermediate_size": 2048, "num_attention_heads": 8},
        16,
        256,
    ),
    ("phi", {"num_hidden_layers": 2}, 2, 2048),
    ("olmoe", {"num_hidden_layers": 1, "intermediate_size": 512, "num_experts": 32}, 4, 1024),
    ("qwen3_moe", {"num_hidden_layers": 1, "num_experts": 16, "vocab_size": 16384}, 4, 2048),
]
ENCODERS: list[tuple[str, dict[str, Any], int, int]] = [
    ("distilbert", {"n_layers": 2}, 128, 128),
    ("electra", {"num_hidden_layers": 3}, 64, 512),
    ("megatron-bert", {"num_hidden_layers": 2}, 24, 512),
    ("deberta-v2", {"num_hidden_layers": 1, "vocab_size": 32000}, 16, 256),
]


def classifier(name: str, batch: int, side: int, layout: torch.memory_format = torch.contiguous_format) -> Built:
    model = torchvision.models.get_model(name).to(memory_format=layout)
    images, labels = torch.randn(batch, 3, side, side).contiguous(memory_format=layout), torch.randint(1000, (batch,))
    return model, lambda: F.cross_entropy(model(images), labels)


def segmenter(name: str, batch: int) -> Built:
    model = torchvision.models.get_model(name, weights_backbone=None)
    images, labels = torch.randn(batch, 3, 320, 320), torch.randint(21, (batch, 320, 320))
    return model, lambda: F.cross_entropy(model(images)["out"], labels)


def autoencoder(batch: int, side: int, width: int) -> Built:
    def stage(layer: type[nn.Module], given: int, made: int) -> nn.Module:
        mixing = nn.Conv2d(made, made, 3, padding=1)
        return nn.Sequential(layer(given, made, 4, 2, 1), nn.GroupNorm(4, made), nn.LeakyReLU(0.2, True), mixing)

    pairs = list(itertools.pairwise((4, width, 2 * width, 4 * width)))
    down = (stage(nn.Conv2d, narrow, wide) for narrow, wide in pairs)
    model = nn.Sequential(*down, *(stage(nn.ConvTranspose2d, wide, narrow) for narrow, wide in reversed(pairs)))
    images = torch.randn(batch, 4, side, side)
    return model, lambda: F.mse_loss(model(images), images)


def language_model(kind: str, config: dict[str, Any], batch: int, length: int, dtype: torch.dtype = FLOAT) -> Built:
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **config)).to(dtype)
    ids = torch.randint(3, 16000, (batch, length))
    return model, lambda: model(input_ids=ids, labels=ids, use_cache=False).loss


def decoder(kind: str, config: dict[str, Any], batch: int, length: int) -> Built:
    model = language_model(kind, config, batch, length, BFLOAT)[0].eval()
    ids = torch.randint(3, 16000, (4 * batch, length // 2))
    return model, lambda: model.generate(ids, max_new_tokens=2, pad_token_id=0, do_sample=True)  # type: ignore[operator]


def encoder(kind: str, config: dict[str, Any], batch: int, length: int) -> Built:
    model = transformers.AutoModelForMaskedLM.from_config(transformers.AutoConfig.for_model(kind, **config))
    ids = torch.randint(3, 16000, (batch, length))
    mask = torch.arange(length) < torch.randint(length // 2, length, (batch, 1))
    return model, lambda: model(input_ids=ids, attention_mask=mask.long(), labels=ids).loss


def recurrent(layer: type[nn.RNNBase], batch: int, length: int, width: int, depth: int) -> Built:
    model, x = layer(width, width, depth), torch.randn(length, batch, width)  # type: ignore[call-arg, arg-type]
    return model, lambda: model(x)[0].square().mean()


def bags(batch: int, each: int, rows: int, width: int) -> Built:
    model, ids = nn.EmbeddingBag(rows, width), torch.randint(rows, (batch, each))
    return model, lambda: model(ids).square().mean()


def cases() -> Iterator[Case]:
    bind = functools.partial
    for at, (name, (batch, side)) in enumerate(CLASSIFIERS.items()):
        yield bind(classifier, name, batch, side), HALF
        yield bind(classifier, name, batch * 3 // 4, side), BFLOAT
        yield bind(classifier, name, batch // 2, side), FLOAT
        yield bind(classifier, name, batch, side, torch.channels_last), (HALF, BFLOAT)[at % 2]
    for dtype in (HALF, BFLOAT, FLOAT):
        yield from ((bind(classifier, name, 32, 224), dtype) for name in ("swin_t", "vit_l_32"))
        yield from ((bind(segmenter, name, 8), dtype) for name in ("fcn_resnet50", "lraspp_mobilenet_v3_large"))
        yield from ((bind(autoencoder, *sizes), dtype) for sizes in ((24, 256, 64), (512, 32, 128)))
    for model in LANGUAGE_MODELS:
        yield bind(language_model, *model, BFLOAT), FLOAT
        yield bind(decoder, *model), FLOAT
    for at, model in enumerate([*LANGUAGE_MODELS[:2], *LANGUAGE_MODELS[3:7]]):
        yield bind(language_model, *model), (BFLOAT, HALF, FLOAT)[at % 3]
    yield from ((bind(encoder, *model), dtype) for model in ENCODERS for dtype in (BFLOAT, FLOAT))
    sizes = [(20, 35, 650, 2), (128, 100, 512, 1), (32, 200, 256, 3), (256, 50, 1536, 1), (16, 64, 2048, 2)]
    for at, size in enumerate(sizes * 2):
        yield bind(recurrent, (nn.LSTM, nn.GRU)[at % 2], *size), (FLOAT, FLOAT, HALF)[at % 3]
    for size in ((4096, 50, 10**6, 64), (65536, 4, 10**5, 256), (16384, 20, 10**4, 128), (512, 200, 10**5, 300)):
        yield bind(bags, *size), FLOAT


def prepared(number: int, build: Callable[[], Built], dtype: torch.dtype) -> Callable[[], None]:
    """A step that has been run twice."""
    with torch.device("cuda"):
        model, loss_of = build()
    optimizer = OPTIMIZERS[number % len(OPTIMIZERS)](model.parameters(), lr=1e-6)
    scaler = torch.amp.GradScaler(init_scale=1.0, enabled=dtype == HALF)

    def step() -> None:
        with torch.autocast("cuda", dtype, enabled=dtype != FLOAT):
            loss = loss_of()
        if model.training:
            with torch.autograd.set_multithreading_enabled(False):
                scaler.scale(loss).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()

    step()
    step()
    return step


def timed(step: Callable[[], None], family: str) -> list[samples.Sample]:
    """One sample for each distinct call, at its median. The cache is as the step leaves it."""
    timers = []

    def work(recorder: kernels.KernelRecorder) -> None:
        with OpTimer(recorder, "step") as timer:
            step()
        timers.append(timer)

    spans = kernels.record(work)
    runs: dict[str, list[Any]] = defaultdict(list)
    for (_, launched), call in zip(spans, timers[-1].calls, strict=True):
        if launched and not any("HtoD" in kernel.name or "DtoH" in kernel.name for kernel in launched):
            shapes = samples.plain([call["op"], call["args"], call["kwargs"]])
            runs[repr(shapes)].append((call, [(kernel.name, kernel.seconds) for kernel in launched]))
    chosen = (sorted(each, key=lambda run: sum(s for _, s in run[1]))[len(each) // 2] for each in runs.values())
    return [{"family": family, **call, "cold": times, "warm": times} for call, times in chosen]


def work_through(share: list[tuple[int, Case | None]], path: Path, barrier: Any, card: Any) -> None:
    for number, case in share:
        has_tf32, step = number % 3 > 0, None
        torch.set_float32_matmul_precision("high" if has_tf32 else "highest")
        with _reported(number):
            step = case and prepared(number, *case)
        torch.cuda.synchronize()
        barrier.wait()
        with card, _reported(number):
            if step:
                samples.append(path, timed(step, "tf32" if has_tf32 else "model"))
        del step
        gc.collect()
        torch.cuda.empty_cache()
        barrier.wait()


@contextlib.contextmanager
def _reported(number: int) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # such as a lack of memory, which costs this case alone
        print(f"Case {number} failed: {error!r:.200}", flush=True)


def main() -> None:
    context, all_cases = multiprocessing.get_context("fork"), list[Case | None](cases())
    numbered = list(enumerate([*all_cases, *[None] * (-len(all_cases) % WORKERS)]))
    shared = Path(sys.argv[1]), context.Barrier(WORKERS), context.Lock()
    workers = [context.Process(target=work_through, args=(numbered[at::WORKERS], *shared)) for at in range(WORKERS)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()


if __name__ == "__main__":
    main()

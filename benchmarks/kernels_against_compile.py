"""Kernel time of hard chains, forward and backward with a cold L2, for our plan and for torch.compile. It needs a GPU.

    python benchmarks/kernels_against_compile.py [NAME | SEED ...] [--jobs 8]

A seed is one of the random programs in tests/execute/blocks.py. Jobs compile together, and are timed one at a time.
"""

from __future__ import annotations

import argparse
import functools
import multiprocessing
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import explorer
from explorer.measure.kernels import KernelRecorder, record, total_seconds, typical
from explorer.suite.turns import Turns

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from execute.blocks import Block

REPEATS = 5
Case = tuple[Callable[..., Any], list[Tensor]]


def drawn(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.randn(shape, device="cuda", dtype=dtype, requires_grad=True)


def image(*shape: int) -> Tensor:
    return drawn(*shape).detach().contiguous(memory_format=torch.channels_last).requires_grad_()


def after_layer_norm(then: Callable[[Tensor], Tensor], *shape: int) -> Case:
    return lambda x, w, b: then(F.layer_norm(x, w.shape, w, b)), [drawn(*shape), drawn(shape[-1]), drawn(shape[-1])]


def after_batch_norm(then: Callable[[Tensor], Tensor], *images: Tensor) -> Case:
    def fn(w: Tensor, b: Tensor, *parts: Tensor) -> Tensor:
        x = torch.cat(parts, 1) if len(parts) > 1 else parts[0]
        return then(F.batch_norm(x, None, None, w, b, training=True))

    return fn, [*(drawn(sum(each.shape[1] for each in images), dtype=torch.float32) for _ in "wb"), *images]


def shifted_windows(x: Tensor) -> Tensor:
    return x.roll((-3, -3), (1, 2)).view(64, 8, 7, 8, 7, 96).transpose(2, 3).reshape(-1, 49, 96)


def gated(x: Tensor) -> Tensor:
    return x * F.adaptive_avg_pool2d(x, 1).sigmoid()


def distillation(student: Tensor, teacher: Tensor) -> Tensor:
    return F.kl_div((student.float() / 2).log_softmax(-1), (teacher.float() / 2).softmax(-1), reduction="batchmean")


CASES: dict[str, Callable[[], Case]] = {
    "norm_roll_along_rows": lambda: after_layer_norm(lambda x: x.roll(3, -1), 64, 56, 56, 96),
    "norm_shifted_windows": lambda: after_layer_norm(shifted_windows, 64, 56, 56, 96),
    "norm_pad": lambda: after_layer_norm(lambda x: F.pad(x, (0, 0, 2, 1)), 32, 1024, 768),
    "batch_norm_pad": lambda: after_batch_norm(lambda x: F.pad(F.relu6(x), (0, 1, 0, 1)), image(64, 96, 112, 112)),
    "batch_norm_of_cat": lambda: after_batch_norm(F.relu, image(64, 128, 56, 56), image(64, 32, 56, 56)),
    "gate": lambda: (gated, [image(64, 144, 56, 56)]),
    "distillation": lambda: (distillation, [drawn(4096, 32000), drawn(4096, 32000).detach()]),
}


def case_named(name: str) -> Case:
    if name in CASES:
        return CASES[name]()
    block = Block(int(name), "cuda")
    return block.fn, [*block.leaves(), block.ids]


def row(turns: Turns, name: str) -> str:
    fn, inputs = case_named(name)
    leaves = [each for each in inputs if each.requires_grad]

    def outputs_of(runner: Callable[..., Any]) -> list[Tensor]:
        result = runner(*inputs)
        return [each for each in (result if isinstance(result, tuple) else [result]) if each.requires_grad]

    def step(runner: Callable[..., Any]) -> None:
        torch.autograd.grad(outputs_of(runner), leaves, gradients, allow_unused=True)

    def take_turns(recorder: KernelRecorder) -> None:
        for side, runner in runners * REPEATS:
            recorder.mark(None)
            recorder.flush_cache()
            recorder.mark(side)
            step(runner)

    torch.compiler.reset()
    gradients = [torch.randn_like(each) for each in outputs_of(fn)]
    plan = explorer.capture(fn, *inputs, backward=True).partition()
    runners = list(enumerate([plan.compile("nvfuser"), torch.compile(fn, dynamic=False)]))
    for _, runner in runners:
        step(runner)
    with turns.alone():
        spans = record(take_turns)
    ours, theirs = (total_seconds(typical([run for label, run in spans if label == side])) for side in (0, 1))
    return f"{name}: ours {ours * 1e6:.0f} µs, torch.compile {theirs * 1e6:.0f} µs, {theirs / ours:.2f}x"


def row_or_error(turns: Turns, name: str) -> str:
    try:
        return row(turns, name)
    except RuntimeError as error:
        return f"{name}: {type(error).__name__}: {str(error)[:200]}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=list(CASES))
    parser.add_argument("--jobs", type=int, default=8)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, multiprocessing.get_context("spawn").Pool(options.jobs) as pool:
        for line in pool.imap_unordered(functools.partial(row_or_error, Turns(Path(folder))), options.names):
            print(line, flush=True)


if __name__ == "__main__":
    main()

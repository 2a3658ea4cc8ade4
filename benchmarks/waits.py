"""CPU time of the three long waits, in multiples of one plain `make_fx` of the same step, forward and backward.

    python benchmarks/waits.py [gpt2 llama rnn ...] [--layers 12] [--waits picture inductor page]

Each model has a new process, in which a one-layer model goes first, since torch's lazy imports are no cost of a model.
"""

from __future__ import annotations

import argparse
import resource
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.fx.experimental.proxy_tensor import make_fx  # noqa: TID251

import explorer

BARS = {"picture": 1.5, "inductor": 4, "page": 1}
Model = tuple[torch.nn.Module, dict[str, torch.Tensor]]


class Unrolled(torch.nn.Module):
    """A gated recurrent cell, called once for each position."""

    def __init__(self) -> None:
        super().__init__()
        self.gates = torch.nn.Linear(256, 256)

    def forward(self, inputs: torch.Tensor) -> dict[str, torch.Tensor]:
        state = torch.zeros_like(inputs[0])
        for position in inputs:
            gate, candidate = self.gates(torch.cat([position, state], -1)).chunk(2, -1)
            state = torch.lerp(state, candidate.tanh(), gate.sigmoid())
        return {"loss": state.square().mean()}


def tokens() -> dict[str, torch.Tensor]:
    ids = torch.randint(0, 30000, (4, 256))
    return {"input_ids": ids, "labels": ids}


def gpt2(layers: int) -> Model:
    config = transformers.GPT2Config(n_layer=layers, n_embd=768 if layers <= 12 else 96, use_cache=False)
    return transformers.GPT2LMHeadModel(config), tokens()


def llama(layers: int) -> Model:
    sizes = {"hidden_size": 256, "intermediate_size": 688, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(num_hidden_layers=layers, use_cache=False, **sizes)
    return transformers.LlamaForCausalLM(config), tokens()


def rnn(layers: int) -> Model:
    """It has 200 positions where the others have 12 layers."""
    return Unrolled(), {"inputs": torch.randn(max(2, layers * 200 // 12), 32, 128)}


MODELS = {"gpt2": gpt2, "llama": llama, "rnn": rnn}


def cpu_seconds(work: Callable[[], Any]) -> tuple[float, Any]:
    """The time that `work` takes in this process and in those that it waits for, and its result."""

    def used() -> float:
        return sum(sum(resource.getrusage(who)[:2]) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))

    start = used()
    result = work()
    return used() - start, result


def plain_trace(model: torch.nn.Module, inputs: dict[str, torch.Tensor]) -> None:
    def step(weights: dict[str, torch.Tensor], inputs: dict[str, torch.Tensor]) -> tuple[torch.Tensor, ...]:
        loss = torch.func.functional_call(model, weights, kwargs=inputs)["loss"]
        return loss, *torch.autograd.grad(loss, list(weights.values()))

    make_fx(step, tracing_mode="fake", _allow_non_fake_inputs=True)(dict(model.named_parameters()), inputs)


def seconds_of(name: str, layers: int, waits: list[str]) -> dict[str, float]:
    model, inputs = MODELS[name](layers)
    model.train()
    seconds = {"make_fx": cpu_seconds(lambda: plain_trace(model, inputs))[0]}
    seconds["picture"], widget = cpu_seconds(lambda: explorer.explore(model, kwargs=inputs, backward=True, gpu="H100"))
    if "page" in waits:
        with tempfile.TemporaryDirectory() as folder:
            seconds["page"] = cpu_seconds(lambda: widget.save_html(Path(folder, "page.html")))[0]
    if "inductor" in waits:
        seconds["inductor"] = cpu_seconds(lambda: widget.plan.program.inductor(progress=lambda *_: None))[0]
    return seconds


def row(name: str, layers: int, waits: list[str]) -> str:
    transformers.logging.set_verbosity_error()
    seconds_of(name, 1, waits)
    seconds = seconds_of(name, layers, waits)
    unit = seconds.pop("make_fx")
    cells = [f"{wait} {seconds[wait]:.1f} s, {seconds[wait] / unit:.1f}x (bar {BARS[wait]}x)" for wait in waits]
    return f"{name}, {layers} layers: make_fx {unit:.1f} s; {'; '.join(cells)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", default=["gpt2"], help=", ".join(MODELS))
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--waits", nargs="+", choices=BARS, default=list(BARS))
    options = parser.parse_args()
    print(f"torch {torch.__version__}, CPU time")
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        for name in options.models:
            print(pool.submit(row, name, options.layers, options.waits).result(), flush=True)


if __name__ == "__main__":
    main()
